//! An operator's say: draining, evicting, refusing, and leaving.

use serde_json::json;

use crate::harness::{Market, ONE_SLICED_H100, text, until};

#[test]
fn a_drained_host_sells_nothing_even_after_a_crash_and_lets_its_lease_finish() {
    let (market, host) = Market::selling(ONE_SLICED_H100);
    let mut run = market.run("cat", "");
    run.send("one\n");
    run.expect("one\n");
    let report = market.json("host", "provide drain");
    assert_eq!(json!([report["draining"], report["leases"][0]["state"]]), json!([true, "running"]));
    until("the withdrawal", || market.offers("").is_empty().then_some(()));

    drop(host);
    market.call("host", "provide leases").assert_refused(1, "no provider is running");
    let _host = market.provide("host", ONE_SLICED_H100);
    market.run("hello", "").finish().assert_refused(125, "no offer matches");
    let mut waiting = market.spawn("host", "provide drain --wait --json");
    run.send("two\n");
    run.expect("two\n");
    assert!(!waiting.has_exited());
    market.assert_billed(&run.finish().json(0));
    assert_eq!(waiting.finish().json(0)["leases"], json!([]));

    market.json("host", "provide resume");
    until("the offers", || (!market.offers("").is_empty()).then_some(()));
}

#[test]
fn an_evicted_lease_is_billed_for_its_time_and_a_refused_payer_for_nothing() {
    let market = Market::start();
    market.json("buyer", "wallet fund 100");
    let banned = market.json("banned", "wallet fund 1")["address"].clone();
    let _host =
        market.provide("host", &format!("{ONE_SLICED_H100} --refuse-payer {}", text(&banned)));
    let mut run = market.run("spin", "");
    run.expect("spinning");
    let lease = market.json("host", "provide leases")["leases"][0]["lease"].clone();
    market.json("host", &format!("provide evict {} --reason 'mining\x1b[2J'", text(&lease)));
    let exit = run.finish();
    let receipt = exit.json(125);
    assert_eq!(
        json!([receipt["end_reason"], receipt["detail"]]),
        json!(["evicted", "mining\u{fffd}[2J"])
    );
    assert!(!exit.stderr.contains('\x1b'));
    market.assert_billed(&receipt);
    market
        .call("host", &format!("provide evict {}", text(&lease)))
        .assert_refused(1, "is not open");

    let line = format!("run '{}' --vram 1GB", crate::harness::program("hello"));
    market.call("banned", &line).assert_refused(125, "does not lease to");
    assert_eq!(market.json("banned", "wallet")["free"], "1.00");
}

#[test]
fn only_a_host_that_stays_is_rented_and_at_its_time_it_leaves() {
    let (market, host) = Market::selling(&format!("{ONE_SLICED_H100} --until 1h"));
    assert!(market.offers("")[0]["available_until"].is_u64());
    market.run("spin", "--for 2h").finish().assert_refused(125, "a host that stays for 7200 s");
    let mut run = market.run("spin", "--for 30m");
    run.expect("spinning");

    drop(host);
    let _host = market.provide("host", &format!("{ONE_SLICED_H100} --until 2s"));
    let receipt = run.finish().json(125);
    assert!(text(&receipt["detail"]).contains("has left the market"), "{receipt}");
    market.assert_billed(&receipt);
    until("the withdrawal", || market.offers("").is_empty().then_some(()));
    market
        .call("late", "provide --simulate L4 --price 1 --until 2020-01-01T10:00Z")
        .assert_refused(1, "has passed");
}

#[test]
fn an_engine_that_is_not_there_is_named_and_not_offered() {
    let (market, mut host) =
        Market::selling(&format!("{ONE_SLICED_H100} --engine nothing.sock --internet"));
    host.process.expect("containers are not offered");
    assert_eq!(host.ready["runtimes"], json!(["wasm", "wasm-cuda"]));
    assert_eq!(market.offers("")[0]["internet"], false);
    market
        .call("buyer", "run --image 127.0.0.1:1/ubuntu --vram 1GB --no-upload")
        .assert_refused(125, "fail on runtime=container");
}
