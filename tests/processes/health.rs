//! Cards that fail, and jobs that only crash.
#![cfg(target_os = "linux")]

use gpumart_nvml_sim::{Machine, NvmlStatus, Xid};
use serde_json::Value;

use crate::{
    driver::{H100, Rig, Z9, machine},
    harness::{Market, text, until},
};

fn raise(rig: &Rig<'_>, card: usize, number: u64, instance: Option<u32>) {
    rig.with(|it| it.xids.push(Xid { card, number, instance }));
    until("the XID to be read", || rig.with(|it| it.xids.is_empty()).then_some(()));
}

#[track_caller]
fn failed(market: &Market, name: &str, why: &str) -> Value {
    let receipt = market.call("buyer", &format!("--json attach {name}")).json(125);
    assert_eq!(receipt["end_reason"], "hardware_fault");
    assert!(text(&receipt["detail"]).contains(why), "{receipt}");
    market.assert_on_chain(&receipt);
    receipt
}

#[test]
fn a_fault_delists_its_card_until_the_operator_relists_it_and_a_crash_delists_nothing() {
    let market = Market::start();
    let rig = Rig::new(&market, "host", &Machine::of(&[Z9; 3]));
    let host = rig.provide("");
    market.json("buyer", "wallet fund 100");
    ["first", "second"].into_iter().for_each(|name| _ = market.occupy(name, "--gpu Z9-Ultra"));
    for number in [13, 31, 43, 45, 68, 109] {
        (0..3).for_each(|card| rig.with(|it| it.xids.push(Xid { card, number, instance: None })));
    }

    raise(&rig, 0, 48, None);
    failed(&market, "first", "XID 48");
    assert_eq!(market.lease("second")["state"], "running");
    market.json("buyer", "down second");
    market.await_free("", 2);

    drop(host);
    let _host = rig.provide("");
    market.await_free("", 2);
    assert!(
        market
            .call("host", "provide cards")
            .stdout
            .contains("delisted: the driver reported XID 48")
    );
    market.call("host", "provide relist 1").assert_refused(1, "no delisted card");
    market.json("host", "provide relist 0");
    market.await_free("", 3);
}

#[test]
fn a_lost_card_ends_its_lease_even_if_it_went_while_the_daemon_was_away() {
    let market = Market::start();
    let rig = Rig::new(&market, "host", &Machine::of(&[Z9; 3]));
    let host = rig.provide("");
    market.json("buyer", "wallet fund 100");
    let leases = ["first", "second"].map(|name| market.occupy(name, "--gpu Z9-Ultra"));

    rig.with(|it| it.cards[0].lost = true);
    failed(&market, "first", "fallen off the bus");
    market.await_free("", 1);

    drop(host);
    rig.with(|it| it.cards[1].lost = true);
    let ran_ms = || {
        let status = market.read(&market.at_host(&leases[1], "status.json"));
        serde_json::from_slice::<Value>(&status).unwrap()["ran_ms"].as_u64().unwrap()
    };
    let lost_at_ms = ran_ms();
    until("the job to run on", || (ran_ms() > lost_at_ms + 3000).then_some(()));
    let _host = rig.provide("");
    let billed_s = failed(&market, "second", "is gone")["seconds"].as_u64().unwrap();
    assert!(billed_s <= lost_at_ms / 1000 + 2, "{billed_s} s, of {lost_at_ms} ms");
}

#[test]
fn an_error_within_one_slice_ends_only_its_lease_and_delists_the_card() {
    let market = Market::start();
    let rig = Rig::new(&market, "host", &machine(&[H100], &[0]));
    let _host = rig.provide("");
    market.json("buyer", "wallet fund 100");
    ["spared", "hit"].into_iter().for_each(|name| _ = market.occupy(name, "--slice 2g.20gb"));

    raise(&rig, 0, 94, Some(rig.with(|it| it.cards[0].instances[1].id)));
    failed(&market, "hit", "XID 94");
    market.await_free("", 0);
    assert_eq!(market.lease("spared")["state"], "running");
    raise(&rig, 0, 95, None);
    failed(&market, "spared", "XID 95");
}

#[test]
fn a_card_that_the_driver_cannot_read_is_delisted_only_if_that_lasts() {
    let market = Market::start();
    let rig = Rig::new(&market, "host", &Machine::of(&[Z9]));
    let _host = rig.provide("");
    let refuse = |times| {
        rig.with(|it| it.refusals = vec![("GetMemoryInfo".to_owned(), NvmlStatus::Unknown); times]);
        until("the refusals", || rig.with(|it| it.refusals.is_empty()).then_some(()));
        market.json("host", "provide cards")["cards"][0]["held_back"].clone()
    };
    assert_eq!(refuse(3), Value::Null);
    assert_eq!(refuse(25), "it is delisted: the driver can no longer read it");
}
