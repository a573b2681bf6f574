//! What is known to fail is refused before anything is paid, and nobody pays for the other side's trouble.

use std::fs::File;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Market, ONE_SLICED_H100, text, until, usdc};

impl Market {
    fn paid_seconds(&self, lease: &serde_json::Value) -> u64 {
        String::from_utf8(self.read(&self.at_host(lease, "paid"))).unwrap().parse().unwrap()
    }
}

#[test]
fn time_that_the_money_cannot_buy_is_refused_with_its_sum() {
    let (market, _host) = Market::selling("--simulate H100:8 --price 2.10");
    market.json("poor", "wallet fund 0.49");
    let run = |home, flags: &str| {
        market.call(
            home,
            &format!("run '{}' --json {flags} -- 999", crate::harness::program("sleep")),
        )
    };
    run("buyer", "--gpu H100:8 --for 10h -d").assert_refused(125, "pass --budget 168.00");
    run("poor", "--gpu H100 --for 4h -d")
        .assert_refused(125, "comes to 8.40 USDC, and the wallet has 0.49: add 7.91");
    assert_eq!([market.json("buyer", "ps"), market.json("poor", "ps")], [json!([]), json!([])]);

    // Two jobs cannot count on the same money.
    run("buyer", "--gpu H100:3 --for 10h --budget 70 -d --no-keeper").json(0);
    run("buyer", "--gpu H100:3 --for 10h --budget 70 -d")
        .assert_refused(125, "your other leases need");

    for (home, line) in [
        ("poor", "the wallet's 0.49 USDC runs out in 14m"),
        ("buyer", "the --budget of 10.00 USDC runs out in 4h 45m"),
    ] {
        let exit = run(home, "--gpu H100 -d");
        assert!(exit.stderr.contains(line), "{exit:?}");
    }
}

#[test]
fn a_file_past_its_bound_is_refused_before_anything_is_paid() {
    let (market, _host) = Market::selling(ONE_SLICED_H100);
    File::create(market.path("large")).unwrap().set_len(300 << 20).unwrap();
    market.write("large.wat", format!("(module {})", " ".repeat(17 << 20)));
    market.write("password", "secret");
    market.write(
        "slow.json",
        json!({ "crypto": { "kdfparams": { "n": 1u64 << 31, "r": 8, "p": 1 } } }).to_string(),
    );
    market.run("cat", "--stdin large").finish().assert_refused(125, "limited to 256 MiB");
    for (line, code, why) in [
        ("attach --handoff large", 125, "it is over 67108864 bytes"),
        ("wallet import large --password-file password", 1, "it is over 65536 bytes"),
        ("wallet import slow.json --password-file password", 1, "too much memory or time"),
        ("wallet export new.json --password-file large", 1, "it is over 65536 bytes"),
        ("run large.wat", 125, "as text it is over"),
        ("run --image a --env-file /dev/zero", 125, "it is over 1048576 bytes"),
        (
            "provide --simulate L4 --price 1 --engine /none --registry-login /dev/zero",
            1,
            "it is over 1048576 bytes",
        ),
    ] {
        market.call("buyer", line).assert_refused(code, why);
    }
    assert_eq!(market.json("buyer", "ps"), json!([]));
}

#[test]
fn a_slice_that_blocks_twice_the_card_costs_twice_as_much() {
    let (market, _host) = Market::selling(ONE_SLICED_H100);
    let prices = ["1g.10gb", "1g.20gb", "2g.20gb", "3g.40gb", "7g.80gb"]
        .map(|slice| market.offers(&format!("--slice {slice}"))[0]["price_per_hour"].clone());
    assert_eq!(prices, ["0.30", "0.60", "0.60", "0.90", "2.10"]);
}

#[test]
fn a_stalled_provider_and_a_down_that_it_did_not_hear_cost_nobody() {
    let (market, host) = Market::selling("--simulate H100:2 --price 36");
    let stopped = market.run("sleep", "-d --name stopped -- 999").finish().json(0);
    let (run, work) = market.begin_cat("--name job");
    let signed_s = market.paid_seconds(&stopped);

    host.process.signal(Signal::STOP);
    let down = market.call("buyer", "down stopped");
    let ran_ms = || {
        serde_json::from_slice::<serde_json::Value>(
            &std::fs::read(work.with_file_name("status.json")).unwrap(),
        )
        .unwrap()["ran_ms"]
            .as_u64()
    };
    until("the paid time to pass", || ran_ms().filter(|ms| *ms > 80_000));
    host.process.signal(Signal::CONT);

    let job = market.lease("job");
    until("the next payment", || {
        (market.paid_seconds(&job) > 100 || market.lease("job")["state"] == "ended").then_some(())
    });
    let receipt = run.finish().json(0);
    market.assert_billed(&receipt);

    down.assert_refused(1, "is paid for no further");
    let charged =
        until("the end", || market.lease("stopped")["charged"].as_str().map(|it| usdc(&it.into())));
    // It may have signed once more while `down` was starting.
    assert!(charged <= (signed_s + 15) * 10_000, "{charged} for {signed_s} s");
}

#[test]
fn a_clock_that_steps_back_does_not_make_an_honest_bill_look_false() {
    let (market, _host) = Market::selling("--simulate H100 --price 3600");
    let lease = market.run("sleep", "-d --budget 100 --name job -- 999").finish().json(0);
    // To the buyer, that looks as if the lease had been opened later.
    let ledger = rusqlite::Connection::open(market.path("buyer/buyer/ledger.sqlite")).unwrap();
    until("some seconds", || market.lease("job")["seconds"].as_u64().filter(|it| *it > 4));
    assert_eq!(ledger.execute("UPDATE leases SET opened_at = opened_at + 10", []), Ok(1));
    let receipt = market.json("buyer", "down job");
    assert_eq!(receipt["lease"], lease["lease"]);
    market.assert_billed(&receipt);
}

#[test]
fn reclaim_and_the_lists_leave_a_restarting_provider_its_lease() {
    let (market, host) = Market::selling(ONE_SLICED_H100);
    let (run, _) = market.begin_cat("--name job");
    drop(host);
    let reclaim = market.call("buyer", "wallet reclaim --json");
    assert_eq!(reclaim.json(0)["reclaims"], json!([]), "{}", reclaim.stderr);
    assert_eq!(market.lease("job")["state"], "unknown");
    let _host = market.provide("host", ONE_SLICED_H100);
    market.assert_billed(&run.finish().json(0));
}

#[test]
fn a_bid_waits_for_the_wallets_own_deposits() {
    let (market, _host) = Market::selling("--simulate H100:2 --price 36");
    market.json("poor", "wallet fund 5");
    let line = |name, flags| format!("run '{}' --json {flags}", crate::harness::program(name));
    market.call("poor", &line("sleep", "-d --name first -- 999")).json(0);
    assert_eq!(market.json("poor", "wallet")["free"], "0.00");
    let mut waiting = market.spawn("poor", &line("hello", "--wait 10m"));
    waiting.expect("a bid stands");
    market.json("poor", "down first");
    waiting.finish().json(0);
}

#[test]
fn a_log_in_json_is_printed_as_it_comes() {
    let (market, _host) = Market::selling(ONE_SLICED_H100);
    let (mut run, _) = market.begin_cat("--name job");
    let mut logs = market.spawn("buyer", "logs job --json --follow");
    logs.expect(r"the job has begun\n");
    let rest = "\"é€\\".repeat(50_000);
    run.send(&rest);
    run.finish().json(0);
    assert!(text(&logs.finish().json(0)["stdout"]) == format!("the job has begun\n{rest}"));
}
