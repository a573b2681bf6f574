//! Quotas at a provider.

use reqwest::Method;
use serde_json::json;

use crate::{
    agent::{Agent, HOST},
    harness::{Market, text, until, usdc},
    private::CARDS,
};

#[test]
fn twenty_requests_at_once_get_only_what_a_quota_allows_even_after_a_restart() {
    let market = Market::private();
    ["ada", "bo"].into_iter().for_each(|name| market.admit(name, "--team vision"));
    market.admit("cy", "--team speech");
    market.write("host.toml", "[[quota]]\nteam = 'vision'\ngpus = 3\n");
    let flags = format!("{CARDS} --config host.toml");
    let host = market.provide("host", &flags);
    let mut buyers =
        Vec::from_iter((0..20).map(|n| market.run_as(["ada", "bo"][n % 2], "cat", "")));
    buyers.iter_mut().for_each(|buyer| buyer.send("echo\n"));
    until("each to run or give up", || {
        buyers.iter_mut().all(|it| it.has_exited() || it.stderr().contains("echo\n")).then_some(())
    });

    drop(host);
    let _host = market.provide("host", &flags);
    let why = "team vision has 3, asks for 1, and may have 3 GPUs at once";
    market.run_as("ada", "hello", "").finish().assert_refused(125, why);
    market.run_as("cy", "hello", "--gpu H100:5").finish().json(0);
    let (ran, refused): (Vec<_>, Vec<_>) =
        buyers.into_iter().map(|it| it.finish()).partition(|it| it.code == Some(0));
    assert_eq!(ran.len(), 3);
    refused.iter().for_each(|exit| exit.assert_refused(125, why));
    market.run_as("bo", "hello", "--gpu H100:3").finish().json(0);
}

#[test]
fn a_lease_is_cut_to_its_longest_and_a_days_spending_outlasts_a_restart() {
    let market = Market::start();
    let wallet = market.json("buyer", "wallet fund 100")["address"].clone();
    let quota = |limit: &str| {
        market.write("host.toml", format!("[[quota]]\nbuyer = '{}'\n{limit}", text(&wallet)))
    };
    quota("lease_length = '2s'");
    let flags = format!("{CARDS} --config host.toml");
    let mut host = market.provide("host", &flags);
    market.run("spin", "--for 3s").finish().assert_refused(125, "may lease for 2 s at a time");
    let cut = market.run("spin", "").finish().json(124);
    assert_eq!(json!([cut["end_reason"], cut["seconds"]]), json!(["time_limit", 2]));

    // The first payment of a lease of 3 s is 0.03, and the lease above has cost 0.02.
    let day = || gpumart_net::clock::now() / 86_400;
    let is_today = cut["ended_at"].as_u64().unwrap().saturating_sub(60) / 86_400;
    quota("spend_per_day = 0.049");
    host.process.expect("now hold");
    host.stop();
    let _host = market.provide("host", &flags);
    let exit = market.run("spin", "--for 3s").finish();
    if day() == is_today {
        exit.assert_refused(125, "has spent 0.02 today");
        assert_eq!(usdc(&market.json("buyer", "wallet")["free"]), 99_980_000);
    }
    market.write("team.toml", "[[quota]]\nteam = 'vision'\ngpus = 3\n");
    market
        .call("other", &format!("provide {CARDS} --config team.toml"))
        .assert_refused(1, "needs a private network");
}

#[test]
fn a_hold_cannot_be_paid_past_the_longest_lease() {
    let market = Market::start();
    market.write("host.toml", "[[quota]]\nbuyer = '*'\nlease_length = '20s'\n");
    let host = market.provide("host", &format!("{HOST} --http 0 --config host.toml"));
    let agent = Agent::of(market, host, None);
    let mut order = agent.order("hello", 21);
    (order["hold"], order["job"]["limits"]) = (true.into(), json!({ "seconds": 5 }));
    assert_eq!(agent.send(Method::POST, "", &[], order.to_string()).refusal(403), "quota");

    order["seconds"] = 20.into();
    let lease = agent.lease(&order);
    let extend = |body| agent.call(&lease, Method::POST, "/extend", None, body).status;
    assert_eq!([r#"{"seconds": 120}"#, r#"{"seconds": 121}"#].map(extend), [402, 403]);
}
