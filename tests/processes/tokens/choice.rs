//! Which seller gets a call.

use std::time::Duration;

use super::*;

struct Pair {
    servers: [StandIn; 2],
    /// The cheap one, and the dear one.
    sellers: [Daemon; 2],
    market: Market,
}

fn await_reach(market: &Market) {
    until("both to be reached", || {
        market
            .json("anyone", "models")
            .as_array()?
            .iter()
            .all(|it| it["reachable"] == true)
            .then_some(())
    });
}

fn pair() -> Pair {
    let (market, servers) = (Market::start(), [(); 2].map(|()| StandIn::start()));
    let cheap = format!(
        "--model m --input-price 1 --output-price 3 --quantization q4_0 --country US {}",
        market.words()
    );
    let sellers = [
        market.sell("cheap", &servers[0], &cheap),
        market.sell_words("dear", &servers[1], "--country DE"),
    ];
    await_reach(&market);
    Pair { servers, sellers, market }
}

#[test]
fn a_call_fails_over_before_its_first_token_and_its_conversation_stays_there() {
    let Pair { servers, sellers, market } = pair();
    let ([cheap, dear], proxy) =
        (sellers.each_ref().map(|it| it.ready["peer_id"].clone()), market.buy_words("--budget 1"));
    let turn = |texts: &[&str]| {
        let roles = ["user", "assistant"].iter().cycle();
        with(
            streamed(2),
            "messages",
            texts
                .iter()
                .zip(roles)
                .map(|(text, role)| json!({ "role": role, "content": text }))
                .collect(),
        )
    };
    assert_eq!(proxy.seller_of(&turn(&["one"])), cheap);
    assert_eq!(
        proxy.seller_of(&with(turn(&["two"]), "provider", json!({ "ignore": [cheap] }))),
        dear
    );
    assert_eq!(proxy.seller_of(&turn(&["two", "word word", "more"])), dear);
    assert_eq!(proxy.seller_of(&turn(&["one", "word word", "more"])), cheap);

    servers[0].knobs().fails = true;
    assert_eq!(proxy.seller_of(&turn(&["three"])), dear);
    servers[0].knobs().fails = false;
    until("the cheap one's next turn", || (proxy.seller_of(&chat(1)) == cheap).then_some(()));
    let [killed, _dear] = sellers;
    drop(killed);
    assert_eq!(proxy.seller_of(&turn(&["one", "word word", "more", "word word", "again"])), dear);
}

#[test]
fn a_proxy_keeps_within_its_price_its_latency_and_its_countries() {
    let Pair { servers, sellers, market } = pair();
    let [cheap, dear] = sellers.each_ref().map(|it| it.ready["peer_id"].clone());
    let why = |proxy: &Proxy, call: &Value| {
        text(&proxy.ask(call).json(503)["error"]["message"]).to_owned()
    };
    assert!(
        why(&market.buy_words("--budget 1 --max-price 2.5"), &chat(1))
            .contains("the cheapest asks 3.00")
    );
    let in_europe = market.buy_words("--budget 1 --region EU");
    assert_eq!(in_europe.seller_of(&chat(1)), dear);

    let proxy = market.buy_words("--budget 1 --max-latency 3s");
    assert_eq!(proxy.seller_of(&streamed(1)), cheap);
    servers[0].knobs().holds_at = Some(0);
    assert_eq!(proxy.seller_of(&streamed(1)), dear);
    until("the late call to be cancelled", || (servers[0].knobs().streams_open == 0).then_some(()));
    assert!(
        why(&proxy, &with(chat(1), "provider", json!({ "quantizations": ["Q4_0"] })))
            .contains("over --max-latency")
    );
    proxy.0.stop();
}

#[test]
fn with_no_max_price_a_call_does_not_fail_over_to_a_seller_that_is_far_dearer() {
    let (market, server) = (Market::start(), StandIn::start());
    let cheap = market.sell_words("cheap", &server, "");
    let dear = market.sell(
        "dear",
        &server,
        &format!("--model m --input-price 500 --output-price 500 {}", market.words()),
    );
    let proxy = market.buy_words("--budget 1");
    await_reach(&market);
    assert_eq!(proxy.seller_of(&chat(1)), cheap.ready["peer_id"]);
    cheap.stop();
    until("the refusal", || {
        let answer = proxy.ask(&chat(1));
        assert_ne!(answer.status, 200);
        answer.body.contains("which only --max-price allows").then_some(())
    });
    assert_eq!(
        market.buy_words("--budget 1 --max-price 500").seller_of(&chat(1)),
        dear.ready["peer_id"]
    );
}

#[test]
fn a_seller_that_is_far_slower_loses_to_one_that_is_a_little_dearer() {
    let (market, [slow, fast]) = (Market::start(), [(); 2].map(|()| StandIn::start()));
    slow.knobs().token_time = Duration::from_millis(100);
    let _slow = market.sell(
        "slow",
        &slow,
        &format!("--model m --input-price 2 --output-price 9 {}", market.words()),
    );
    let (fast, proxy) = (market.sell_words("fast", &fast, ""), market.buy_words("--budget 1"));
    let only_fast = with(streamed(40), "provider", json!({ "only": [fast.ready["peer_id"]] }));
    let by_price = with(streamed(40), "provider", json!({ "sort": "price" }));
    // A tab's first call waits for its deposit, and so is not timed. Speed is a median, and so
    // one stall of the fast seller does not count.
    let opening = with(by_price.clone(), "max_tokens", json!(1));
    for call in [&only_fast; 4].into_iter().chain([&opening, &by_price]) {
        assert_eq!(proxy.seller_of(call) == fast.ready["peer_id"], *call == only_fast);
    }
    assert_eq!(proxy.seller_of(&chat(40)), fast.ready["peer_id"]);
}
