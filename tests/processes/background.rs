//! Leases that go on without the command that began them.

use std::{fs, os::unix::fs::PermissionsExt};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Market, text, until, usdc};

/// A hundredth of a USDC a second.
const HOST: &str = "--simulate H100:2 --price 36 --http 0";

/// What the provider has been paid for, as the ledger of `home` can ask it.
fn signed(market: &Market, home: &str) -> u64 {
    let path = market.path(home).join("buyer/ledger.sqlite");
    let ledger = gpumart_payments::Ledger::open(&path, &market.network().id).unwrap();
    crate::chain::block_on(ledger.list::<Value>(0)).unwrap()[0].channel.signed().micros()
}

#[test]
fn a_detached_run_is_paid_for_and_attach_brings_its_results() {
    let (market, _host) = Market::selling(HOST);
    fs::create_dir(market.path("work")).unwrap();
    fs::write(market.path("work/in.txt"), "carried").unwrap();
    let copy = market.run("copy", "-d --workdir work --name copy").finish().json(0);
    let receipt = market.json("buyer", "attach copy --out results");
    assert_eq!(
        (&receipt["lease"], &receipt["files"]),
        (&copy["lease"], &json!(["results/out.txt"]))
    );

    market.json("other", "wallet fund 10");
    let line = format!("run '{}' -d --name nap -- 1000", crate::harness::program("sleep"));
    market.call("other", &format!("--json {line}")).json(0);
    until("a renewal in the background", || (signed(&market, "other") > 600_000).then_some(()));
    let mut watcher = market.spawn("other", "attach nap");
    watcher.expect("asleep");
    watcher.signal(Signal::TERM);
    watcher.finish();
    assert_eq!(market.json("other", "ps")[0]["state"], "running");
    market.assert_billed(&market.json("other", "down nap"));
}

#[test]
fn another_machine_pays_with_only_the_leases_key() {
    let (market, _host) = Market::selling(HOST);
    let run =
        market.run("sleep", "--handoff lease.json --no-keeper --budget 7 -- 1000").finish().json(0);
    market.signal_engine("buyer", Signal::KILL);
    let (file, key) = (market.path("lease.json"), market.path("buyer/buyer/wallet.key"));
    let wallet: Value = serde_json::from_slice(&fs::read(key).unwrap()).unwrap();
    assert!(!fs::read_to_string(&file).unwrap().contains(text(&wallet["secret"])));
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);

    let mut server = market.spawn("server", "attach --json --handoff lease.json");
    server.expect("asleep");
    until("a renewal by the other machine", || {
        (signed(&market, "server") >= 700_000).then_some(())
    });
    let receipt = market.json("buyer", &format!("down {}", text(&run["lease"])));
    assert_eq!(server.finish().json(143)["signed"], receipt["signed"]);
    assert_eq!(receipt["deposited"], "7.00");
    market.assert_billed(&receipt);
    assert_eq!(market.json("server", "costs"), json!([]));
}

#[test]
fn a_prepaid_lease_states_its_risk_and_refunds_what_was_not_used() {
    let (market, _host) = Market::selling(HOST);
    market.run("hello", "--prepay 1h").finish().assert_refused(125, "--prepay comes to 36.00");
    let mut run = market.run("sleep", "--prepay 1h --budget 40 --name laptop -- 1000");
    run.expect("36.00 USDC is signed in advance");
    run.expect("asleep");
    drop(run);
    assert_eq!(signed(&market, "buyer"), 36_000_000);
    let receipt = market.json("buyer", "down laptop");
    assert!(usdc(&receipt["refunded"]) > 30_000_000, "{receipt}");
    market.assert_billed(&receipt);
}

#[test]
fn a_lease_whose_first_answer_was_lost_is_found_and_can_be_ended() {
    let market = Market::with("--block-time 1h");
    let mine = |process: &mut crate::harness::Process, words: &str| {
        until(words, || {
            market.rpc("evm_mine", json!([]));
            (process.stdout() + &process.stderr()).contains(words).then_some(())
        });
    };
    let mut host = market.spawn("host", &format!("provide {HOST}"));
    mine(&mut host, "peer_id");
    mine(&mut market.spawn("buyer", "wallet fund 10"), "free");

    // With no block, the deposit waits, and the run dies before it is answered.
    let run = market.run("sleep", "--name lost -- 1000");
    until("the provider to take the card", || {
        (market.offers("")[0]["available"] == 1).then_some(())
    });
    drop(run);
    mine(&mut host, "leased 1");
    assert_eq!(market.json("buyer", "ps")[0]["name"], "lost");
    let mut down = market.spawn("buyer", "down --json lost");
    mine(&mut down, "end_reason");
    market.assert_billed(&down.finish().json(0));
}
