//! x402's `exact` scheme: plain transfers, with no escrow.

use alloy::{
    consensus::Transaction,
    primitives::{Address, B256, U256},
    signers::{SignerSync, local::PrivateKeySigner},
    sol_types::{SolCall, SolStruct, eip712_domain},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use gpumart_contracts_sim::{CHAIN_ID, TOKEN, admin_key};
use gpumart_net::clock;
use reqwest::Method;
use serde_json::{Value, json};

use crate::{
    agent::{Agent, KEY, request},
    harness::{text, until, usdc},
};

alloy::sol! {
    struct TransferWithAuthorization {
        address from; address to; uint256 value; uint256 validAfter; uint256 validBefore; bytes32 nonce;
    }
    struct CancelAuthorization { address authorizer; bytes32 nonce; }
    function transferWithAuthorization(address from, address to, uint256 value, uint256 validAfter, uint256 validBefore, bytes32 nonce, bytes signature);
    function cancelAuthorization(address authorizer, bytes32 nonce, bytes signature);
}

pub(crate) fn digest(what: &impl SolStruct) -> B256 {
    let domain = eip712_domain! { name: "USDC", version: "2", chain_id: CHAIN_ID, verifying_contract: TOKEN, };
    what.eip712_signing_hash(&domain)
}

fn sign(what: &impl SolStruct) -> Vec<u8> {
    let key = PrivateKeySigner::from_slice(&KEY).unwrap();
    key.sign_hash_sync(&digest(what)).unwrap().as_bytes().to_vec()
}

/// Pays a quote's last way, after `change` has had its say.
pub(crate) fn pay(
    agent: &Agent,
    quote: &Value,
    nonce: u8,
    change: impl Fn(&mut TransferWithAuthorization),
) -> Value {
    let accepted = quote["accepts"].as_array().unwrap().last().unwrap();
    let mut paid = TransferWithAuthorization {
        from: agent.wallet.address(),
        to: text(&accepted["payTo"]).parse().unwrap(),
        value: text(&accepted["amount"]).parse().unwrap(),
        validAfter: U256::ZERO,
        validBefore: U256::from(clock::now() + 120),
        nonce: B256::repeat_byte(nonce),
    };
    change(&mut paid);
    let authorization = json!({
        "from": paid.from, "to": paid.to, "value": paid.value.to_string(), "nonce": paid.nonce,
        "validAfter": "0", "validBefore": paid.validBefore.to_string(),
    });
    let payload = json!({ "authorization": authorization, "signature": alloy::hex::encode_prefixed(sign(&paid)) });
    json!({ "x402Version": 2, "accepted": accepted, "payload": payload })
}

/// Has someone else send a payment to the chain.
pub(crate) fn send_first(agent: &Agent, payment: &Value) {
    let (signed, signature) =
        (&payment["payload"]["authorization"], &payment["payload"]["signature"]);
    let names = ["from", "to", "value", "validAfter", "validBefore", "nonce"];
    let fields = Vec::from_iter(names.iter().map(|name| &signed[name]).chain([signature]));
    let call = transferWithAuthorizationCall::new(serde_json::from_value(json!(fields)).unwrap());
    let input = call.abi_encode().into();
    agent.market.send_raw(
        &PrivateKeySigner::from_slice(&admin_key()).unwrap(),
        TOKEN.into(),
        input,
    );
}

pub(crate) fn header(payment: &Value) -> String {
    BASE64_STANDARD.encode(payment.to_string())
}

pub(crate) fn held(agent: &Agent) -> (Value, Value) {
    let mut order = agent.order("hello", 10);
    order["hold"] = true.into();
    let quote = agent.send(Method::POST, "", &[], order.to_string()).quote();
    (order, quote)
}

#[test]
fn an_exact_lease_is_extended_in_kind_and_refunds_nothing() {
    let agent = Agent::start();
    let (order, quote) = held(&agent);
    let first = pay(&agent, &quote, 1, |_| {});
    let lease = agent.create(&order, &header(&first)).json(201);
    assert_eq!(agent.create(&order, &header(&first)).json(201), lease);
    let extend = |payment: Option<&Value>, seconds: u64| {
        agent.call(
            &lease,
            Method::POST,
            "/extend",
            payment.map(header).as_deref(),
            json!({ "seconds": seconds }).to_string(),
        )
    };
    assert_eq!(extend(None, 601).refusal(400), "bad_request");
    assert_eq!(extend(Some(&first), 10).refusal(402), "nonce_already_used");
    let second = pay(&agent, &extend(None, 10).quote(), 2, |_| {});
    assert_eq!(extend(Some(&second), 10).json(200)["paid_seconds"], 20);
    assert_eq!(agent.create(&order, &header(&second)).refusal(402), "nonce_already_used");

    agent.call(&lease, Method::POST, "/start", None, "").json(200);
    let receipt = agent.receipt(&lease);
    assert_eq!(
        json!([receipt["scheme"], receipt["charged"], receipt["refunded"]]),
        json!(["exact", "0.20", "0.00"])
    );
    assert_eq!(agent.market.balance(text(&agent.host.ready["pay_to"])), 200_000);
}

#[test]
fn a_bad_exact_payment_gets_the_protocols_error_and_changes_nothing() {
    let agent = Agent::start();
    let (order, quote) = held(&agent);
    let edited = |pointer, value: Value| {
        let mut payment = pay(&agent, &quote, 1, |_| {});
        *payment.pointer_mut(pointer).unwrap() = value;
        payment
    };
    for (payment, code) in [
        (
            pay(&agent, &quote, 1, |paid| paid.value -= U256::ONE),
            "payload_authorization_value_mismatch",
        ),
        (
            pay(&agent, &quote, 1, |paid| paid.to = Address::repeat_byte(1)),
            "payload_recipient_mismatch",
        ),
        (pay(&agent, &quote, 1, |paid| paid.from = Address::repeat_byte(1)), "payload_signature"),
        (
            pay(&agent, &quote, 1, |paid| paid.validBefore = U256::from(clock::now())),
            "payload_authorization_valid_before",
        ),
        (edited("/accepted/network", json!("eip155:8453")), "network_mismatch"),
        (edited("/accepted/asset", json!(Address::repeat_byte(1))), "token_mismatch"),
        (edited("/payload/authorization", json!(7)), "invalid_payload"),
    ] {
        assert_eq!(agent.create(&order, &header(&payment)).refusal(402), code);
    }
    agent.assert_untouched();
}

#[test]
fn a_nonce_that_its_payer_cancels_under_the_provider_proves_nothing() {
    let agent = Agent::behind_proxy("");
    let (order, quote) = held(&agent);
    let (authorizer, nonce) = (agent.wallet.address(), B256::repeat_byte(1));
    let proxy = agent.proxy.as_ref().unwrap();
    proxy.hold_transactions(true);
    std::thread::scope(|scope| {
        let creating =
            scope.spawn(|| agent.create(&order, &header(&pay(&agent, &quote, 1, |_| {}))));
        until("the provider's transaction", || (proxy.held() > 0).then_some(()));
        let signature = sign(&CancelAuthorization { authorizer, nonce }).into();
        agent.as_admin(cancelAuthorizationCall { authorizer, nonce, signature }.abi_encode());
        proxy.hold_transactions(false);
        assert_eq!(creating.join().unwrap().refusal(402), "nonce_already_used");
    });
    assert_eq!(
        agent
            .market
            .json("host", "earnings")
            .as_array()
            .unwrap()
            .iter()
            .filter(|row| row["charged"] != "0.00")
            .count(),
        0
    );
}

const SHARED: &str = "0x00000000000000000000000000000000000c01d0";

#[test]
fn a_payment_that_another_sends_first_is_served() {
    for flags in [String::new(), format!("--pay-to {SHARED}")] {
        let agent = Agent::behind_proxy(&flags);
        let ((order, quote), proxy) = (held(&agent), agent.proxy.as_ref().unwrap());
        proxy.hold_transactions(true);
        let lease = std::thread::scope(|scope| {
            let creating =
                scope.spawn(|| agent.create(&order, &header(&pay(&agent, &quote, 1, |_| {}))));
            until("the provider's transaction", || (proxy.held() > 0).then_some(()));
            let call = proxy.script.lock().unwrap().seen[0].input().to_vec();
            agent.as_admin(call);
            proxy.hold_transactions(false);
            creating.join().unwrap().json(201)
        });
        agent.call(&lease, Method::POST, "/start", None, "").json(200);
        assert_eq!(agent.receipt(&lease)["charged"], "0.10");
        assert_eq!(agent.market.balance(text(&agent.host.ready["pay_to"])), 100_000);
    }
}

#[test]
fn hosts_that_share_a_payee_do_not_both_serve_one_payment() {
    let agent = Agent::behind_proxy(&format!("--pay-to {SHARED}"));
    let (mut order, quote) = held(&agent);
    let payment = header(&pay(&agent, &quote, 1, |_| {}));
    agent.create(&order, &payment).json(201);

    let flags = format!("--simulate L4 --price 36 --http 0 --pay-to {SHARED}");
    let twin = agent.market.provide("twin", &flags);
    order["offer"] = agent.market.offers("--gpu L4")[0]["id"].clone();
    let url = format!("{}/v1/leases", text(&twin.ready["http"]));
    let answer = request(Method::POST, &url, &[("payment-signature", &payment)], order.to_string());
    assert_eq!(answer.refusal(402), "payload_recipient_mismatch");
}

#[test]
fn time_that_a_provider_does_not_serve_is_paid_back() {
    for flags in [String::new(), format!("--pay-to {SHARED}")] {
        let mut agent = Agent::behind_proxy(&flags);
        let order = agent.order("spin", 100);
        let quote = agent.send(Method::POST, "", &[], order.to_string()).quote();
        let lease = agent.create(&order, &header(&pay(&agent, &quote, 1, |_| {}))).json(201);
        let log = || agent.call(&lease, Method::GET, "/logs", None, "").body;
        until("the job", || log().contains("spinning").then_some(()));
        agent.market.json("host", &format!("provide evict {}", text(&lease["id"])));
        agent.host.process.expect("settled after");

        let receipt = agent.receipt(&lease);
        let charged = usdc(&receipt["charged"]);
        assert_eq!(charged, receipt["seconds"].as_u64().unwrap().max(1) * 10_000);
        let owners = [text(&agent.host.ready["pay_to"]), &agent.wallet.address().to_string()];
        assert_eq!(owners.map(|it| agent.market.balance(it)), [charged, 2_000_000 - charged]);
        assert_eq!(usdc(&receipt["refunded"]), 1_000_000 - charged);
    }
}

#[test]
fn a_payment_that_was_sent_first_and_is_refused_is_paid_back_unless_it_is_served_later() {
    let mut agent = Agent::behind_proxy(&format!("--pay-to {SHARED}"));
    let (order, quote) = held(&agent);
    let soon = U256::from(clock::now() + 40);
    let payments = [1, 2].map(|nonce| pay(&agent, &quote, nonce, |paid| paid.validBefore = soon));
    agent.market.json("host", "provide drain");
    for payment in &payments {
        send_first(&agent, payment);
        assert_eq!(agent.create(&order, &header(payment)).refusal(503), "paused");
    }
    agent.market.json("host", "provide resume");
    let lease = agent.create(&order, &header(&payments[0])).json(201);
    agent.call(&lease, Method::POST, "/start", None, "").json(200);
    agent.receipt(&lease);

    agent.host.process.expect("paid 0.10 USDC back");
    let notes = agent.market.path("host/provider/unserved");
    until("no note", || notes.read_dir().unwrap().next().is_none().then_some(()));
    let owners = [SHARED, &agent.wallet.address().to_string()];
    assert_eq!(owners.map(|it| agent.market.balance(it)), [100_000, 1_900_000]);
}
