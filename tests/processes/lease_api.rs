//! The lease API on its TCP port, as a program that pays by itself would use it.

use alloy::sol_types::SolCall;
use gpumart_net::clock;
use gpumart_protocol::Usdc;
use reqwest::Method;
use serde_json::json;

use crate::{
    agent::{Agent, DEPOSIT},
    chain::ESCROW,
};

#[test]
fn a_repeated_request_gets_its_answer_and_a_replayed_payment_gets_nothing() {
    let agent = Agent::start();
    let mut order = agent.order("hello", 10);
    order["hold"] = true.into();
    let (mut channel, payment) = agent.sign(&order, DEPOSIT, clock::now());
    let twins = std::thread::scope(|scope| {
        [(); 2].map(|()| scope.spawn(|| agent.create(&order, &payment))).map(|t| t.join().unwrap())
    });
    let lease = twins[0].json(201);
    assert_eq!(twins[1].json(201), lease);
    let other = agent.order("spin", 10);
    assert_eq!(agent.create(&other, &payment).refusal(402), "cumulative_amount_mismatch");

    let more = agent.pay(&mut channel, Usdc::from_micros(50_000), Usdc::ZERO, 0);
    let extend = |body| agent.call(&lease, Method::POST, "/extend", Some(&more), body);
    assert_eq!(extend(r#"{"seconds":6}"#).refusal(402), "cumulative_amount_mismatch");
    for _ in 0..2 {
        assert_eq!(extend(r#"{"seconds":5}"#).json(200)["paid_seconds"], 15);
    }
    let replay = extend(r#"{"seconds": 5}"#);
    assert_eq!(replay.refusal(402), "cumulative_amount_mismatch");
    let extra = &replay.quote()["accepts"][0]["extra"];
    assert_eq!(extra["channelState"]["chargedCumulativeAmount"], "150000");
    assert_eq!(extra["voucherState"]["signedMaxClaimable"], "150000");

    agent.call(&lease, Method::POST, "/start", None, "").json(200);
    let receipt = agent.receipt(&lease);
    agent.market.assert_billed(&receipt);
    assert_eq!(agent.market.deposits(&receipt["channel"]).len(), 1);
    assert_eq!(agent.create(&order, &payment).json(201), lease);
    assert_eq!(agent.create(&other, &payment).refusal(402), "cumulative_amount_mismatch");
    assert_eq!(agent.call(&lease, Method::GET, "/logs", None, "").body, "hello\nto stderr\n");
    assert_eq!(agent.call(&lease, Method::GET, "/logs?stream=stdout", None, "").body, "hello\n");
}

#[test]
fn a_bad_order_or_payment_changes_nothing() {
    let agent = Agent::start();
    let mut order = agent.order("hello", 10);
    order["min_api_version"] = json!(4);
    for (pointer, value, status, code) in [
        ("/min_api_version", json!(5), 400, "bad_request"),
        ("/offer", json!("0000000000000000"), 404, "no_such_offer"),
        ("/seconds", json!(0), 400, "bad_request"),
        ("/job", json!({ "image": "ubuntu" }), 400, "bad_request"),
        ("/job/wasm", json!({ "path": "../a" }), 400, "bad_request"),
        ("/job/wasm/base64", json!("aGVsbG8="), 400, "bad_program"),
        ("/job/wasm/base64", json!("A".repeat(1 << 20)), 413, "oversized"),
    ] {
        let mut bad = order.clone();
        *bad.pointer_mut(pointer).unwrap() = value;
        assert_eq!(agent.send(Method::POST, "", &[], bad.to_string()).refusal(status), code);
    }

    let now = clock::now();
    for (payment, code) in [
        ("bm8=".to_owned(), "invalid_payload"),
        (agent.sign(&order, DEPOSIT, now - 200).1, "payload_authorization_valid_before"),
        (agent.sign(&agent.order("hello", 9), DEPOSIT, now).1, "cumulative_amount_mismatch"),
        (agent.sign(&order, Usdc::ZERO, now).1, "cumulative_exceeds_balance"),
        (agent.sign(&order, Usdc::from_micros(2_000_001), now).1, "insufficient_balance"),
    ] {
        assert_eq!(agent.create(&order, &payment).refusal(402), code);
    }
    agent.assert_untouched();
}

#[test]
fn a_held_lease_takes_files_from_its_own_buyer_within_its_limits() {
    let agent = Agent::start();
    let mut order = agent.order("hello", 10);
    order["hold"] = true.into();
    order["job"] = json!({ "wasm": { "path": "job.wasm" }, "limits": { "disk_mib": 1 } });
    let (lease, neighbour) = (agent.lease(&order), agent.lease(&order));
    let put = |lease, path, body: &str| agent.call(lease, Method::PUT, path, None, body);

    let borrowed = json!({ "id": lease["id"], "token": neighbour["token"] });
    assert_eq!(put(&borrowed, "/files/job.wasm", "x").refusal(401), "unauthorized");
    assert_eq!(put(&lease, "/files/..%2Fspec.json", "x").refusal(400), "bad_path");
    assert_eq!(put(&lease, "/files/%2Ftmp%2Fx", "x").refusal(400), "bad_path");
    for _ in 0..2 {
        assert_eq!(
            put(&lease, "/files/job.wasm", &"x".repeat(1 << 20)).json(200)["bytes"],
            1 << 20
        );
    }
    assert_eq!(put(&lease, "/files/more", "x").refusal(413), "oversized");

    agent.call(&lease, Method::POST, "/start", None, "").json(200);
    assert_eq!(put(&lease, "/files/late", "x").refusal(409), "not_held");
    let receipt = agent.receipt(&lease);
    assert_eq!(json!([receipt["end_reason"], receipt["seconds"]]), json!(["bad_program", 0]));
    agent.market.assert_billed(&receipt);
}

#[test]
fn a_job_that_is_not_paid_for_stops_and_costs_what_was_signed() {
    let agent = Agent::start();
    let receipt = agent.receipt(&agent.lease(&agent.order("spin", 2)));
    assert_eq!(json!([receipt["end_reason"], receipt["charged"]]), json!(["unpaid", "0.02"]));
    agent.market.assert_on_chain(&receipt);
}

#[test]
fn output_is_cut_at_its_limit() {
    let agent = Agent::start();
    let mut order = agent.order("flood", 40);
    order["job"]["limits"] = json!({ "output_mib": 1 });
    let lease = agent.lease(&order);
    assert_eq!(agent.receipt(&lease)["end_reason"], "output_limit");
    assert_eq!(agent.call(&lease, Method::GET, "/logs", None, "").body.len(), 1 << 20);
}

#[test]
fn a_refund_that_the_token_refuses_does_not_block_the_claim() {
    alloy::sol! {
        function blacklist(address account);
        function unBlacklist(address account);
    }
    let mut agent = Agent::start();
    let mut order = agent.order("hello", 10);
    order["hold"] = true.into();
    let (lease, account) = (agent.lease(&order), agent.wallet.address());
    agent.as_admin(blacklistCall { account }.abi_encode());
    agent.call(&lease, Method::POST, "/start", None, "").json(200);
    agent.host.process.expect("the token refuses the refund");
    let claims =
        agent.market.events("Claimed(bytes32,address,uint128,uint128)", &lease["terms"]["channel"]);
    assert_eq!(claims.len(), 1);

    agent.as_admin(unBlacklistCall { account }.abi_encode());
    agent.market.assert_billed(&agent.receipt(&lease));
    assert_eq!(agent.market.balance(ESCROW), 0);
}

#[test]
fn of_two_requests_with_one_payment_one_is_served_and_a_twin_host_serves_none() {
    let agent = Agent::start();
    let orders = ["hello", "exit7"].map(|name| agent.order(name, 10));
    let (_, payment) = agent.sign(&orders[0], DEPOSIT, clock::now());
    let mut statuses = std::thread::scope(|scope| {
        let racing = orders.each_ref().map(|order| scope.spawn(|| agent.create(order, &payment)));
        racing.map(|request| request.join().unwrap().status)
    });
    statuses.sort_unstable();
    assert_eq!(statuses, [201, 402]);

    let (market, key) = (&agent.market, "provider/wallet.key");
    std::fs::create_dir_all(market.path("twin/provider")).unwrap();
    std::fs::copy(market.path("host").join(key), market.path("twin").join(key)).unwrap();
    let twin = market.provide("twin", "--simulate L4 --price 36 --http 0");
    let mut order = orders[0].clone();
    order["offer"] = market.offers("--gpu L4")[0]["id"].clone();
    let url = format!("{}/v1/leases", crate::harness::text(&twin.ready["http"]));
    let answer = crate::agent::request(
        Method::POST,
        &url,
        &[("payment-signature", &payment)],
        order.to_string(),
    );
    assert_eq!(answer.refusal(402), "receiver_authorizer_mismatch");
}
