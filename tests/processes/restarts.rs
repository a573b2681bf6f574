//! Daemons die, and jobs and money do not.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::harness::{Market, ONE_SLICED_H100, text, until};

#[test]
fn a_job_outlives_its_providers_daemon() {
    let (market, host) = Market::selling(ONE_SLICED_H100);
    let mut run = market.run("cat", "");
    run.send("one\n");
    run.expect("one\n");
    drop(host);

    // It comes back on other ports, and must not offer the adopted job's slice.
    run.send("two\n");
    let _host = market.provide("host", ONE_SLICED_H100);
    assert_eq!(market.offers("--slice 1g.10gb")[0]["available"], 6);
    run.expect("two\n");
    let exit = run.finish();
    assert_eq!(exit.stderr.matches("one\n").count(), 1);
    market.assert_billed(&exit.json(0));
}

#[test]
fn a_job_that_ends_while_its_daemon_is_away_is_billed_only_for_its_own_time() {
    let flags = "--simulate H100 --price 360";
    let (market, host) = Market::selling(flags);
    let mut run = market.run("spin", "--for 3s");
    run.expect("spinning");
    drop((host, run));
    until("the time limit", || worker_status(&market)["outcome"].is_object().then_some(()));

    let _host = market.provide("host", flags);
    let lease = until("the receipt", || {
        Some(market.json("buyer", "ps")[0].clone()).filter(|lease| lease["charged"].is_string())
    });
    assert_eq!(json!([lease["seconds"], lease["charged"]]), json!([3, "0.30"]));
    assert_eq!(market.json("buyer", "wallet")["free"], "99.70");
    assert_eq!(
        market.call("buyer", &format!("logs {}", text(&lease["lease"]))).stdout,
        "spinning\n"
    );
}

#[test]
fn a_worker_that_dies_ends_its_lease_as_the_providers_failure() {
    let (market, _host) = Market::selling(ONE_SLICED_H100);
    let mut run = market.run("spin", "");
    run.expect("spinning");
    let pid = worker_status(&market)["pid"].as_i64().unwrap() as i32;
    kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
    let receipt = run.finish().json(125);
    assert_eq!(receipt["end_reason"], "provider_failed");
    market.assert_billed(&receipt);
}

#[test]
fn the_devnet_comes_back_with_its_money_and_a_lease_settles_on_it() {
    let mut market = Market::with("");
    let mut host = market.provide("host", ONE_SLICED_H100);
    market.json("buyer", "wallet fund 100");
    let mut run = market.run("cat", "");
    run.send("one\n");
    run.expect("one\n");
    market.advance(3600);
    let before = market.ready.clone();
    drop(market.devnet.take());

    run.signal(Signal::INT);
    host.process.expect("not settled yet: cannot reach the chain");
    market.start_devnet("");
    assert_eq!(market.ready, before);
    market.assert_billed(&run.finish().json(130));

    // The chain's clock is still an hour ahead, and payments allow for that.
    until("the offers", || (!market.offers("").is_empty()).then_some(()));
    market.assert_billed(&market.run("hello", "").finish().json(0));
    assert_eq!(market.json("buyer", "wallet")["free"], "99.98");
}

/// What the worker of the host's only lease last wrote.
fn worker_status(market: &Market) -> Value {
    let lease = fs::read_dir(market.path("host/provider/leases")).unwrap().next().unwrap().unwrap();
    serde_json::from_slice(&fs::read(lease.path().join("status.json")).unwrap()).unwrap()
}
