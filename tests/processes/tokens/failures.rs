//! Calls that are cut off, and sides that die.

use std::{io::Read, time::Duration};

use rustix::process::Signal;

use super::*;

fn holding_at(tokens: u64) -> StandIn {
    let server = StandIn::start();
    server.knobs().holds_at = Some(tokens);
    server
}

#[test]
fn a_client_that_hangs_up_pays_for_what_it_got_and_the_tab_goes_on() {
    let (market, server) = (Market::start(), holding_at(7));
    let (seller, proxy) =
        (market.sell_words("seller", &server, ""), market.buy_words("--budget 1"));
    drop(proxy.begin(1000, 7));
    until("the server to be freed", || (server.knobs().streams_open == 0).then_some(()));
    proxy.ask(&chat(3)).json(200);
    proxy.0.stop();
    market.assert_paid(&[("seller", &seller)], [10, 10]);
    assert_eq!(market.transactions_of(&seller), 2);
}

#[test]
fn a_seller_that_stops_settles_with_a_client_that_has_stopped_reading() {
    let (market, server) = (Market::start(), StandIn::start());
    server.knobs().padding = 100_000;
    let (seller, proxy) =
        (market.sell_words("seller", &server, ""), market.buy_words("--budget 1"));
    let _unread = proxy.begin(2000, 1);
    seller.stop();
    assert_eq!(market.balance(ESCROW), 0);
    assert!((1..2000).contains(&market.tokens_by("seller", "earnings")[1]));
}

#[test]
fn calls_with_no_limit_share_a_small_budget() {
    let (market, server) = (Market::start(), StandIn::start());
    server.knobs().stops_at = Some(10);
    let (_seller, proxy) =
        (market.sell_words("seller", &server, ""), market.buy_words("--budget 0.005"));
    let call = with(chat(1), "max_tokens", Value::Null);
    assert_eq!(
        thread::scope(|scope| [(); 4]
            .map(|()| scope.spawn(|| proxy.ask(&call).status))
            .map(|it| it.join().unwrap())),
        [200; 4]
    );
}

#[test]
fn a_seller_that_is_killed_in_mid_stream_is_paid_for_what_it_delivered() {
    let (market, server) = (Market::start(), holding_at(7));
    let (seller, proxy) =
        (market.sell_words("seller", &server, ""), market.buy_words("--budget 1"));
    proxy.ask(&chat(3)).json(200);
    let (mut stream, mut rest) = (proxy.begin(1000, 7), String::new());
    drop(seller);
    stream.read_to_string(&mut rest).unwrap();
    let last = events(&rest);
    assert_eq!(
        json!([last[0]["usage"]["completion_tokens"], last[1]["error"]["code"]]),
        json!([7, "broke_off"])
    );

    let seller = market.sell_words("seller", &server, "");
    proxy.ask(&chat(2)).json(200);
    proxy.0.stop();
    market.assert_paid(&[("seller", &seller)], [15, 12]);
}

#[test]
fn the_tab_of_a_proxy_that_is_killed_in_mid_stream_is_settled_unasked() {
    let (market, server) = (Market::start(), holding_at(7));
    let (seller, proxy) =
        (market.sell_words("seller", &server, "--idle 2s"), market.buy_words("--budget 1"));
    let _stream = proxy.begin(1000, 7);
    drop(proxy);
    until("the refund", || (market.balance(ESCROW) == 0).then_some(()));
    assert_eq!(market.balance(text(&seller.ready["pay_to"])), 2 * 5 + 10 * 7);
    until("the buyer's ledger", || (market.tokens_by("buyer", "costs")[2] == 80).then_some(()));
}

#[test]
fn a_buyer_that_goes_silent_is_billed_for_nothing_more_unless_it_comes_back() {
    let (market, server) = (Market::start(), StandIn::start());
    let (seller, proxy) =
        (market.sell_words("seller", &server, "--idle 5s"), market.buy_words("--budget 1"));
    // A stopped process keeps its connections open and answers nothing, like a link that is lost.
    let finish_in_silence = || {
        server.knobs().holds_at = Some(7);
        let stream = proxy.begin(100, 7);
        proxy.0.process.signal(Signal::STOP);
        thread::sleep(Duration::from_secs(3));
        server.knobs().holds_at = None;
        until("the server's last token", || (server.knobs().streams_open == 0).then_some(()));
        stream
    };
    let (mut stream, mut rest) = (finish_in_silence(), String::new());
    proxy.0.process.signal(Signal::CONT);
    stream.read_to_string(&mut rest).unwrap();
    assert_eq!(rest.matches(" word").count(), 93);

    let _stream = finish_in_silence();
    drop(proxy);
    until("the refund", || (market.balance(ESCROW) == 0).then_some(()));
    assert_eq!(market.balance(text(&seller.ready["pay_to"])), 2 * 10 + 10 * 107);
}

#[test]
fn a_deposit_comes_back_when_both_sides_have_died() {
    let (market, server) = (Market::start(), holding_at(7));
    let (seller, proxy) =
        (market.sell_words("seller", &server, ""), market.buy_words("--budget 1"));
    let _stream = proxy.begin(1000, 7);
    let in_use = market.call("buyer", "wallet reclaim --json --since-block 0");
    assert_eq!(
        json!([in_use.json(0)["reclaims"], in_use.json(0)["escrowed"]]),
        json!([[], "1.00"])
    );
    assert!(in_use.stderr.contains("is in use by a proxy"), "{in_use:?}");

    drop((seller, proxy));
    assert!(market.json("buyer", "wallet reclaim")["reclaims"][0]["ready_at"].is_u64());
    market.advance(6 * 3600);
    let wallet = market.json("buyer", "wallet reclaim");
    assert_eq!([usdc(&wallet["free"]), usdc(&wallet["escrowed"])], [FUNDS, 0]);
    market.call("buyer", "engine stop");
}

#[test]
fn a_tab_that_its_seller_has_closed_or_that_is_used_up_is_followed_by_another() {
    let (market, server) = (Market::start(), StandIn::start());
    let flags =
        format!("--model m --input-price 2000 --output-price 10000 --idle 1s {}", market.words());
    let (seller, proxy) = (market.sell("seller", &server, &flags), market.buy_words("--budget 90"));
    proxy.ask(&chat(1)).json(200);
    until("the idle tab to close", || (market.transactions_of(&seller) == 2).then_some(()));
    // The first of these brings a deposit of 10, and each of the others costs 4.
    for tokens in [1, 399, 399, 399] {
        proxy.ask(&chat(tokens)).json(200);
    }
    proxy.0.stop();
    until("the refunds", || (market.balance(ESCROW) == 0).then_some(()));
    assert_eq!(market.tokens_by("buyer", "costs"), [25, 1199, 12_040_000]);
    assert!(market.transactions_of(&seller) >= 6);
}
