//! What users stored with version 1 opens whole.

use std::{fs, process::Command};

use gpumart_protocol::Label;
use serde_json::{Value, json};

use crate::harness::{Market, Process, gpumart, text, until};

#[test]
fn version_1_ledgers_open_and_add_up() {
    let market = Market::with("");
    let mut network = market.network();
    network.id = Label::lossy("devnet-91fb3428");
    network.save(&market.path("old.toml")).unwrap();
    for (role, sql) in [
        ("buyer", include_str!("fixtures/buyer-ledger-1.sql")),
        ("provider", include_str!("fixtures/provider-ledger-1.sql")),
    ] {
        let folder = market.path("old").join(role);
        fs::create_dir_all(&folder).unwrap();
        rusqlite::Connection::open(folder.join("ledger.sqlite"))
            .unwrap()
            .execute_batch(sql)
            .unwrap();
    }
    assert_eq!(
        market.json("old", "costs --network old.toml --by day,label"),
        json!([{ "day": "2026-12-25", "label": "team=a", "leases": 1, "seconds": 4, "charged": "0.01" }])
    );
    assert_eq!(
        market.json("old", "earnings --network old.toml"),
        json!([{ "day": "2026-12-25", "leases": 2, "seconds": 5, "charged": "0.02", "gas_eth": "0.000631947316" }])
    );
}

/// The homes that 8fd06b2 wrote, and what it said of them.
fn released() -> (Market, Value) {
    let market = Market::empty();
    let archive =
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/processes/fixtures/homes-8fd06b2.tar.gz");
    assert!(
        Command::new("tar")
            .args(["xzf", archive])
            .current_dir(market.scratch.path())
            .status()
            .unwrap()
            .success()
    );
    (market, serde_json::from_str(include_str!("fixtures/homes-8fd06b2.json")).unwrap())
}

#[test]
fn the_released_homes_open_whole_and_carry_on() {
    let (mut market, said) = released();
    market.start_devnet("");
    assert_eq!(market.json("buyer", "wallet")["address"], said["address"]);
    assert_eq!(market.json("buyer", "costs --by label:team,gpu"), said["costs"]);
    assert_eq!(market.json("host", "earnings --by gpu"), said["earnings"]);

    // The lease that a power cut left open is settled, for the time that it had run.
    let host = market.provide("host", "--simulate H100 --config prices.toml");
    let _sliced = market.provide("sliced", "--simulate A100-80GB --mig --price 2.10");
    assert_eq!(host.ready["peer_id"], said["peer_id"]);
    let open = text(&said["open_lease"]);
    let receipt = market.call("other", "attach --json --handoff handoff.json").json(125);
    assert_eq!(
        json!([receipt["lease"], receipt["end_reason"], receipt["seconds"]]),
        json!([open, "provider_failed", 3])
    );
    market.assert_billed(&receipt);
    let leases = market.json("buyer", "ps --all");
    assert!(
        leases.as_array().unwrap().len() == 4
            && leases.as_array().unwrap().iter().all(|it| it["state"] == "ended"),
        "{leases}"
    );
    assert_eq!(market.json("buyer", "wallet")["escrowed"], "0.00");

    until("the offer", || {
        market.offers("--gpu H100").first().filter(|it| it["price_per_hour"] == "72.00").map(drop)
    });
    market.assert_billed(&market.run("hello", "").finish().json(0));
}

#[test]
fn a_lease_that_the_release_left_open_is_adopted() {
    let (mut market, said) = released();
    market.start_devnet("");
    let _host = market.provide("host", "--simulate H100 --config prices.toml");
    // Any command starts the engine, which finds the lease.
    market.json("buyer", "offers");
    until("an engine", || market.json("buyer", "engine")["pid"].as_u64());
    until("its end", || market.json("buyer", "engine")["pid"].is_null().then_some(()));
    let jobs = market.json("buyer", "jobs --all");
    let [job] = &jobs.as_array().unwrap()[..] else { panic!("{jobs}") };
    assert_eq!(json!([job["leases"], job["state"]]), json!([[said["open_lease"]], "failed"]));
    let receipt = market.json("buyer", &format!("down {}", text(&job["job"])));
    assert_eq!(job["charged"], receipt["charged"]);
    market.assert_billed(&receipt);
}

#[test]
fn the_released_private_network_keeps_its_members_and_their_costs() {
    let (market, said) = released();
    // Its node's ports are in its members' papers, and another test may have them. So none is started.
    let call = |line: &str| {
        Process::spawn(gpumart(&format!("--json --home {line}")), market.scratch.path())
            .finish()
            .json(0)
    };
    assert_eq!(call("ada costs --by team"), said["showback"]);
    assert_eq!(call("rack earnings --by team")[0]["charged"], said["showback"][0]["charged"]);
    assert_eq!(call("owner network members").as_array().unwrap().len(), 2);
    assert!(call("ada network token")["token"].is_string());
}
