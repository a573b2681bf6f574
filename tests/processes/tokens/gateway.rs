//! An agent that pays by itself, through a gateway.

use gpumart_payments::{
    Channel, Secret, Wallet,
    x402::{Header, PaymentRequired},
};
use gpumart_protocol::{B256, Usdc};

use super::*;

struct Agent {
    wallet: Wallet,
    base_url: String,
}

impl Agent {
    fn of(market: &Market) -> Self {
        let wallet = Wallet::new(Secret::from([7; 32]), market.network().paid_on().unwrap());
        market.json("anyone", &format!("wallet fund 100 --to {}", wallet.address()));
        let offers = request(
            Method::GET,
            &format!("{}/v1/token-offers?model=m", text(&market.ready["http"])),
            &[],
            "",
        );
        Self { wallet, base_url: text(&offers.json(200)["items"][0]["base_url"]).into() }
    }

    fn ask(&self, call: &Value, payment: Option<&str>) -> Answer {
        let headers = Vec::from_iter(payment.map(|it| ("payment-signature", it)));
        request(
            Method::POST,
            &format!("{}/chat/completions", self.base_url),
            &headers,
            call.to_string(),
        )
    }

    /// Signs for `total` millionths, with a deposit of 1 USDC, on the channel that a call is quoted.
    fn pay(&self, call: &Value, total: u64) -> (Channel, String) {
        let asked = self.ask(call, None);
        let (way, quote) = (
            &asked.quote()["accepts"][0],
            PaymentRequired::decode(asked.headers["payment-required"].as_bytes()).unwrap(),
        );
        let amount = Usdc::from_micros(text(&way["amount"]).parse().unwrap());
        let mut channel = self
            .wallet
            .open(&quote, text(&way["payTo"]).parse().unwrap(), amount, B256::ZERO)
            .unwrap();
        let deposit = channel.authorize(Usdc::from_micros(1_000_000), gpumart_net::clock::now());
        let promise = channel.promise(Usdc::ZERO, Usdc::from_micros(total), Some(deposit));
        let payment =
            self.wallet.sign(&channel, &promise, &self.wallet.voucher_key(&channel)).encode();
        (channel, payment)
    }
}

#[test]
fn a_buyer_that_stops_paying_gets_no_more_than_it_has_signed_for() {
    let (market, server) = (Market::start(), StandIn::start());
    let (seller, agent) = (market.sell_words("seller", &server, ""), Agent::of(&market));
    // Each call may cost 110 millionths, so this voucher covers three.
    let (channel, payment) = agent.pay(&chat(10), 330);
    server.knobs().holds_at = Some(5);
    let statuses = thread::scope(|scope| {
        let calls = [(); 8].map(|()| scope.spawn(|| agent.ask(&chat(10), Some(&payment)).status));
        until("the refusals", || {
            (calls.iter().filter(|it| it.is_finished()).count() == 5).then_some(())
        });
        server.knobs().holds_at = None;
        calls.map(|it| it.join().unwrap())
    });
    assert_eq!(
        [200, 402].map(|status| statuses.iter().filter(|it| **it == status).count()),
        [3, 5]
    );
    assert_eq!(agent.ask(&chat(1), Some(&payment)).refusal(402), "cumulative_below_claimed");

    let closed = request(Method::DELETE, agent.base_url.trim_end_matches("/v1"), &[], "");
    assert_eq!(closed.json(200), json!({ "charged": "0.00033" }));
    until("the refund", || (market.balance(ESCROW) == 0).then_some(()));
    assert_eq!(agent.ask(&chat(1), Some(&payment)).refusal(402), "channel_busy");
    assert_eq!((server.knobs().calls, market.balance(text(&seller.ready["pay_to"]))), (3, 330));
    // The same base URL now names a tab with another authorizer.
    assert_ne!(agent.pay(&chat(1), 20).0.id(), channel.id());
}

#[test]
fn tabs_that_were_served_nothing_are_free_and_a_wallet_gets_only_so_many() {
    let (market, server) = (Market::start(), StandIn::start());
    let (_seller, agent) =
        (market.sell_words("seller", &server, "--min-charge 0.01"), Agent::of(&market));
    server.knobs().fails = true;
    let charges =
        [(); 8].map(|()| {
            assert_eq!(
                agent.ask(&chat(1), Some(&agent.pay(&chat(1), 10_000).1)).refusal(502),
                "server_failed"
            );
            usdc(
                &request(Method::DELETE, agent.base_url.trim_end_matches("/v1"), &[], "").json(200)
                    ["charged"],
            )
        });
    assert_eq!(charges, [0; 8]);
    assert_eq!(agent.ask(&chat(1), Some(&agent.pay(&chat(1), 10_000).1)).refusal(503), "paused");
    server.knobs().fails = false;
    market.buy_words("--budget 1").ask(&chat(1)).json(200);
}

#[test]
fn a_seller_exposes_only_inference_and_refuses_a_bad_call_before_any_payment() {
    let (market, server) = (Market::start(), StandIn::start());
    let (_seller, agent) = (market.sell_words("seller", &server, ""), Agent::of(&market));
    server.knobs().other_paths.clear();
    for path in ["/slots", "/load_lora_adapter", "/%2e%2e/props", "/chat/completions/x"] {
        let answer = request(Method::POST, &format!("{}{path}", agent.base_url), &[], "{}");
        assert_eq!(answer.status, 404, "{path}");
    }
    let long = json!([{ "role": "user", "content": "word ".repeat(3000) }]);
    assert_eq!(
        agent.ask(&with(chat(1), "messages", long), None).refusal(400),
        "context_length_exceeded"
    );
    assert_eq!(
        agent.ask(&with(chat(1), "model", json!("other")), None).refusal(404),
        "model_not_found"
    );
    assert_eq!(
        request(Method::GET, &format!("{}/models", agent.base_url), &[], "").json(200)["data"][0]["id"],
        "m"
    );
    let knobs = server.knobs();
    assert_eq!((knobs.calls, knobs.other_paths.len()), (0, 0));
}
