//! Leases that are booked ahead.

use gpumart_net::clock;
use serde_json::{Value, json};

use crate::harness::{Market, text, until, usdc};

const HOST: &str = "--simulate H100 --price 72 --reserved-price 36";

#[test]
fn a_reservation_is_honoured_across_a_restart() {
    let (market, host) = Market::selling(HOST);
    let start = clock::now() + 45;
    let flags = format!("--start {start} --for 10m -d --name booked -- 1");
    market.run("sleep", &flags).finish().json(0);
    drop(host);
    let _host = market.provide("host", HOST);

    // The card is either still to be had by the reservation, or has been.
    let other = market.run("hello", "").finish();
    assert!(other.code == Some(125) || clock::now() > start, "{other:?}");
    let exit = market.call("buyer", "attach booked --json");
    let receipt = exit.json(0);
    assert!(exit.stderr.contains("awake") && receipt["ended_at"].as_u64().unwrap() > start);
    assert!(receipt["seconds"].as_u64().unwrap() < 45);
    assert_eq!(json!([receipt["price_per_hour"], receipt["charged"]]), json!(["36.00", "0.60"]));
    market.assert_on_chain(&receipt);
}

#[test]
fn reservations_overlap_nothing_and_sign_only_their_fee() {
    let (market, _host) = Market::selling(HOST);
    let now = clock::now();
    let book = |lead_s: u64, flags: &str| {
        market.run("hello", &format!("--start {} --for 10m -d {flags}", now + lead_s)).finish()
    };
    book(7200, "--budget 5").assert_refused(125, "the reserved time comes to 6.00");
    let first = book(7200, "");
    assert!(first.stderr.contains("a fee of 0.60 USDC is signed now"), "{first:?}");
    book(7799, "").assert_refused(125, "for some of that time");
    let second = book(7800, "").json(0);

    // A lease on demand must end in time for them, and then holds its own time against others.
    market.run("hello", "--for 2h").finish().assert_refused(125, "a host that stays for 7200 s");
    let filler = market.run("sleep", "--budget 500 -d --no-keeper -- 600").finish();
    assert!(filler.stderr.contains("a reservation follows"), "{filler:?}");
    book(3600, "").assert_refused(125, "for some of that time");

    let down = |lease: &Value| market.json("buyer", &format!("down {}", text(&lease["lease"])));
    let bills = [&first.json(0), &second, &filler.json(0)].map(down);
    assert_eq!(json!([bills[0]["charged"], bills[0]["seconds"]]), json!(["0.60", 0]));
    let spent: u64 = bills.iter().map(|receipt| usdc(&receipt["charged"])).sum();
    assert_eq!(usdc(&market.json("buyer", "wallet")["free"]), 100_000_000 - spent);
}

#[test]
fn a_reservation_ends_a_spot_lease_that_was_there_first() {
    let (market, _host) = Market::selling(&format!("{HOST} --spot-price 3.60"));
    let mut spot = market.run("resume", "--spot");
    spot.expect("begun");
    let start = clock::now() + 5;
    let receipt = market.run("hello", &format!("--start {start} --for 10m")).finish().json(0);
    let earlier = &spot.finish().json(0)["earlier"][0];
    assert_eq!(earlier["end_reason"], "preempted");
    assert!(earlier["seconds"].as_u64() >= Some(30) && receipt["seconds"].as_u64() < Some(30));
}

#[test]
fn a_provider_that_comes_back_too_late_to_earn_its_fee_takes_none() {
    let flags = "--simulate L4 --price 1 --reserved-price 0.36 --min-charge 0.10";
    let (market, host) = Market::selling(flags);
    let start = clock::now() + 20;
    market.run("hello", &format!("--start {start} --for 10m -d --name late")).finish().json(0);
    drop(host);
    until("the start, and 15 s more", || (clock::now() > start + 15).then_some(()));
    let _host = market.provide("host", flags);
    let receipt = market.call("buyer", "attach late --json").json(125);
    assert_eq!(
        json!([receipt["end_reason"], receipt["charged"]]),
        json!(["provider_failed", "0.00"])
    );
}
