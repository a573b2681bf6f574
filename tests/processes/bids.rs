//! Standing bids, and what a buyer is told when nothing matches.

use axum::{Json, Router, routing::post};
use gpumart_net::{Peer, Role, clock};
use gpumart_payments::Secret;
use gpumart_protocol::{Announcement, Label, Signed, sample};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{
    chain::{block_on, http},
    harness::{Daemon, Market, text, until},
};

const ONE_L4: &str = "--simulate L4 --price 0.80";

fn await_bids(node: &Value, count: usize) -> Vec<Value> {
    let url = format!("{}/v1/bids", text(&node["http"]));
    until("the bids", || {
        let page: Value = block_on(async { http().get(&url).send().await?.json().await }).unwrap();
        page["items"].as_array().filter(|items| items.len() == count).cloned()
    })
}

#[test]
fn standing_bids_are_gossiped_and_filled_by_limit_when_a_provider_appears() {
    let market = Market::start();
    let other = Daemon::start(market.spawn("other", "node --json --http 0"));
    market.json("buyer", "wallet fund 100");
    let bid = |limit| market.run("hello", &format!("--wait 1h --max-price {limit}"));
    let (too_low, low) = (bid("0.79"), bid("$1/h"));
    await_bids(&market.ready, 2);
    let high = bid("1,50");
    let bids = await_bids(&market.ready, 3);
    let limits = Vec::from_iter(bids.iter().map(|bid| text(&bid["wants"][0]["limit"])));
    assert!(["0.79", "1.00", "1.50"].iter().all(|limit| limits.contains(limit)), "{limits:?}");
    await_bids(&other.ready, 3);

    let _host = market.provide("host", ONE_L4);
    for receipt in [high, low].map(|run| run.finish().json(0)) {
        assert_eq!(receipt["price_per_hour"], "0.80");
        market.assert_billed(&receipt);
    }
    assert_eq!(await_bids(&other.ready, 1)[0]["wants"][0]["limit"], "0.79");
    too_low.signal(Signal::INT);
    too_low.finish().assert_refused(125, "the bid is cancelled");
    await_bids(&other.ready, 0);
}

#[test]
fn a_miss_is_explained_with_the_nearest_offers_and_a_bid_ends_at_its_time() {
    let (market, _host) = Market::selling(&format!("{ONE_L4} --country se"));
    let miss = market.run("hello", "--max-price 0.5").finish();
    for words in ["try --max-price 0.80", "nearest: 1 × L4 in SE, on-demand at 0.80", "--wait 1h"]
    {
        miss.assert_refused(125, words);
    }
    let late = market.run("hello", "--country DE,FR --wait 1s").finish();
    late.assert_refused(125, "the bid was not filled");
    late.assert_refused(125, "fails on country in [DE,FR]; they have: SE");
    await_bids(&market.ready, 0);

    let vast = "'gpu_name=L4 num_gpus>=1 gpu_ram>=20 dph<1.5 rentable=true rented=False' --region eu -o dph-";
    assert_eq!(json!(market.offers(vast)[0]["country"]), "SE");
    for (flags, why) in [
        ("--country Germany", "two-letter code"),
        ("--max-price 1,500", "ambiguous"),
        (
            "'dph<1 gpu_rma>9'",
            "at `gpu_rma>9`: there is no field `gpu_rma`; did you mean `gpu_ram`",
        ),
    ] {
        let exit = market.call("buyer", &format!("offers {flags}"));
        assert!(exit.code != Some(0) && exit.stderr.contains(why), "{exit:?}");
    }
    assert_eq!(market.json("buyer", "wallet")["free"], "100.00");
}

#[test]
fn a_node_that_ignores_the_country_changes_nothing() {
    let (market, runtime) = (Market::start(), tokio::runtime::Runtime::new().unwrap());
    let mut network = market.network();
    let items = [(1, "US", "1"), (2, "DE", "2"), (3, "NO", "3")].map(|(seed, country, price)| {
        let mut it = Announcement {
            issued_at: clock::now(),
            expires_at: clock::now() + 600,
            ..sample::announcement(1, vec![sample::offer("H100", None, price)])
        };
        it.host.country = Some(Label::lossy(country));
        let signed = Signed::sign(&it, &network.id, &sample::identity(seed)).unwrap();
        json!({ "country": "DE", "signed": signed.base64() })
    });
    let (key, listen) = (Secret::random(), ["/ip4/127.0.0.1/tcp/0".parse().unwrap()]);
    let (liar, inbox) =
        runtime.block_on(Peer::start(&network, &key, Role::Buyer, &listen)).unwrap();
    let all = Router::new().route("/v1/bids", post(Json(json!({ "items": items }))));
    runtime.spawn(inbox.streams.serve(all));
    network.peers = vec![liar.addresses().remove(0).with_p2p(liar.id()).unwrap()];
    network.save(&market.path("liar.toml")).unwrap();

    for (flags, countries) in [
        ("", json!(["US", "DE", "NO"])),
        ("--country de", json!(["DE"])),
        ("--region EEA", json!(["DE", "NO"])),
    ] {
        let offers = market.offers(&format!("{flags} --network liar.toml"));
        assert_eq!(json!(Vec::from_iter(offers.iter().map(|it| &it["country"]))), countries);
    }
}
