//! A lease's life as its buyer sees it: matching, renewals, `ps`, `logs`, `down` and Ctrl-C.

use rustix::process::Signal;
use serde_json::json;

use crate::{
    chain::ESCROW,
    harness::{Market, ONE_SLICED_H100, text, until, usdc},
};

#[test]
fn offers_are_filtered_and_ranked_across_providers() {
    let market = Market::start();
    let sliced = market.provide("a", &format!("{ONE_SLICED_H100} --country de"));
    let _whole = market.provide("b", "--simulate H100:8,A100 --price 1.90 --score octane=900");
    let _cheap = market.provide("c", "--simulate rtx_4090:2 --price $0.40/h --score octane=1300");
    let listed = |flags: &str| -> Vec<String> {
        let line = |offer: &serde_json::Value| {
            let name = offer["slice"].as_str().unwrap_or(text(&offer["gpu"]));
            format!("{name} {}", text(&offer["unit_cost"]))
        };
        market.offers(flags).iter().map(line).collect()
    };
    assert_eq!(listed("--gpu H100"), ["H100 SXM 80GB 1.90"]);
    assert_eq!(listed("--vram 21GB --limit 3"), ["RTX 4090 0.40", "2g.20gb 0.60", "1g.20gb 0.60"]);
    assert_eq!(
        listed("slice=none --per tflops --max-price 0.003"),
        ["H100 SXM 80GB 0.001922", "RTX 4090 0.002425"]
    );
    assert_eq!(listed("--per octane --limit 1"), ["RTX 4090 0.000308"]);
    assert_eq!(listed("--gpu H100:9"), [""; 0]);

    let offer = &market.offers("country=DE --slice 1g.10gb")[0];
    assert_eq!(offer["provider"], sliced.ready["peer_id"]);
    let fields = ["vram_mib", "available", "price_per_hour", "country", "evidence"];
    assert_eq!(json!(fields.map(|name| &offer[name])), json!([9984, 7, "0.30", "DE", "simulated"]));
}

#[test]
fn another_terminal_can_watch_a_lease_and_end_it() {
    let (market, _host) = Market::selling(ONE_SLICED_H100);
    let mut run = market.run("sleep", "--name nap -- 1000");
    run.expect("asleep");
    let open = &market.json("buyer", "ps")[0];
    assert_eq!((text(&open["state"]), text(&open["name"])), ("running", "nap"));
    let wallet = market.json("buyer", "wallet");
    assert_eq!((text(&wallet["free"]), text(&wallet["escrowed"])), ("99.95", "0.05"));
    market.run("hello", "--name nap").finish().assert_refused(125, "an open lease is named `nap`");

    let mut follower = market.spawn("buyer", &format!("logs -f {}", &text(&open["lease"])[..4]));
    follower.expect("asleep");
    let receipt = market.json("buyer", "down nap");
    assert_eq!(receipt["end_reason"], "stopped");
    market.assert_billed(&receipt);
    assert_eq!(run.finish().json(143)["signed"], receipt["signed"]);
    assert_eq!(follower.finish().stdout, "asleep\n");

    assert_eq!(market.json("buyer", "down nap"), receipt);
    assert_eq!(market.json("buyer", "ps")[0]["state"], "ended");
    assert_eq!(market.json("buyer", "wallet")["free"], "99.99");
    market.call("buyer", "logs nobody").assert_refused(1, "you have no lease `nobody`");
}

#[test]
fn ctrl_c_stops_the_lease_and_settles_it() {
    let pay_to = "0x00000000000000000000000000000000000c01d0";
    let (market, _host) = Market::selling(&format!("{ONE_SLICED_H100} --pay-to {pay_to}"));
    let mut run = market.run("spin", "");
    run.expect("spinning");
    run.signal(Signal::INT);
    let receipt = run.finish().json(130);
    assert_eq!(receipt["end_reason"], "stopped");
    market.assert_billed(&receipt);
    assert_eq!((market.balance(pay_to), market.balance(ESCROW)), (usdc(&receipt["charged"]), 0));
    until("the slice to be offered again", || {
        (market.offers("--slice 1g.10gb")[0]["available"] == 7).then_some(())
    });
}

#[test]
fn a_lease_is_renewed_and_topped_up_on_a_chain_with_slow_blocks() {
    let market = Market::with("--block-time 500ms");
    let _host = market.provide("host", "--simulate H100 --price 36");
    // Enough for the first minute and no more, so the first renewal needs a second deposit.
    market.json("buyer", "wallet fund 0.60");
    let mut run = market.run("cat", "");
    run.expect("cannot pay past 60 s: the wallet has only 0.00 USDC");
    market.json("buyer", "wallet fund 20");
    until("a second deposit", || (market.balance(ESCROW) > 600_000).then_some(()));

    let receipt = run.finish().json(0);
    assert_eq!(market.deposits(&receipt["channel"]), [600_000, 6_000_000]);
    assert!(receipt["seconds"].as_u64().unwrap() >= 10);
    market.assert_billed(&receipt);
}
