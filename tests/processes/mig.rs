//! A daemon making and destroying MIG instances, in the fake driver.
#![cfg(target_os = "linux")]

use gpumart_nvml_sim::NvmlStatus;

use crate::{
    driver::{H100, Rig, SAXPY, Z9, machine},
    harness::{Market, program, until},
};

const SMALL: &str = "--slice 1g.10gb";

fn market() -> Market {
    let market = Market::start();
    market.json("buyer", "wallet fund 100");
    market
}

#[test]
fn each_lease_computes_in_a_fresh_and_full_slice_that_goes_with_it() {
    let market = market();
    let rig = Rig::new(&market, "host", &machine(&[H100], &[0]));
    let _host = rig.provide("");
    assert_eq!(rig.instances(), []);

    let saxpy = market.call("buyer", &format!("run '{SAXPY}' --slice 3g.40gb -- 1000"));
    assert_eq!(saxpy.stdout, "saxpy: 1000 results are right\n", "{saxpy:?}");
    let lease = market.occupy("small", SMALL);
    let slice = until("one slice", || {
        rig.with(|it| <[_; 1]>::try_from(it.cards[0].instances.clone()).ok())
    });
    // The first was to try CUDA. Of the two compute profiles with one slice, only 7 has all of the multiprocessors.
    assert_eq!((slice[0].serial, slice[0].profile, slice[0].compute), (3, 19, Some(7)));

    let spec: serde_json::Value =
        serde_json::from_slice(&market.read(&market.at_host(&lease, "spec.json"))).unwrap();
    let nodes =
        spec["hardware"]["instance"]["nodes"].as_array().unwrap().iter().map(|it| &it["path"]);
    let minor = 3 + 9 * slice[0].id;
    let caps = [minor, minor + 1].map(|minor| format!("/dev/nvidia-caps/nvidia-cap{minor}"));
    assert!(nodes.eq(["/dev/nvidia0", &caps[0], &caps[1]].iter()), "{spec}");

    market.json("buyer", "down small");
    until("no slice", || rig.instances().is_empty().then_some(()));
}

#[test]
fn a_restart_destroys_our_leftovers_and_spares_the_owners_and_a_running_leases() {
    let market = market();
    let rig = Rig::new(&market, "host", &machine(&[H100], &[0]));
    // The owner has a slice, and half of another that no list of devices shows.
    rig.with(|it| {
        it.create(0, 14, 0).unwrap().compute = Some(1);
        it.create(0, 20, 2).unwrap();
    });
    let (owners, host) = (rig.instances(), rig.provide(""));
    market.await_free(SMALL, 4);
    market.occupy("stays", SMALL);
    market.occupy("ends", SMALL);
    let all = rig.instances();

    // "In use" outlasts the job, so the slice is held back, and the daemon dies before it is free.
    rig.with(|it| it.cards[0].instances[3].in_use = u32::MAX);
    market.json("buyer", "down ends");
    until("the slice to be held back", || {
        market
            .call("host", "provide cards")
            .stdout
            .contains("has ended is still in use")
            .then_some(())
    });
    market.await_free(SMALL, 2);
    drop(host);
    rig.with(|it| it.cards[0].instances[3].in_use = 0);

    let _host = rig.provide("");
    assert_eq!(rig.instances(), all[..3]);
    market.await_free(SMALL, 3);
    assert_eq!(market.json("buyer", "down stays")["end_reason"], "stopped");
    until("only the owner's", || (rig.instances() == owners).then_some(()));
}

#[test]
fn a_slice_that_cannot_be_made_costs_nothing_leaves_nothing_and_rests_its_card() {
    let market = market();
    let rig = Rig::new(&market, "host", &machine(&[H100], &[0]));
    let _host = rig.provide("");
    let run = || market.call("buyer", &format!("run '{}' {SMALL}", program("hello")));
    let refuse = |call: &str, status| rig.with(|it| it.refusals.push((call.to_owned(), status)));

    // Someone else is quicker, which says nothing against the card.
    refuse("CreateGpuInstance", NvmlStatus::InsufficientResources);
    run().assert_refused(125, "cannot make a 1g.10gb slice: the card has no room for it");
    market.await_free(SMALL, 7);

    refuse("CreateComputeInstance", NvmlStatus::NoPermission);
    run().assert_refused(125, "mig/config capability; nothing was taken");
    until("no half-made slice", || rig.instances().is_empty().then_some(()));
    market.await_free(SMALL, 0);
    assert_eq!(rig.with(|it| it.made), 2, "one was to try CUDA");
    assert_eq!(market.json("buyer", "wallet")["free"], "100.00");
}

#[test]
fn without_the_rights_no_slice_is_offered_and_the_daemon_says_why() {
    let (market, mut machine) = (Market::start(), machine(&[H100, Z9], &[0]));
    machine.unprivileged = true;
    let mut host = Rig::new(&market, "host", &machine).provide("");
    host.process
        .expect("card 0 is not listed: it is in MIG mode, and has no slice to sell: it takes root");
    assert_eq!(market.offers("").len(), 1);
}

#[test]
fn after_a_reboot_a_leases_slice_is_gone_and_a_lookalike_is_the_owners() {
    let market = market();
    let rig = Rig::new(&market, "host", &machine(&[H100], &[0]));
    let host = rig.provide("");
    market.occupy("job", SMALL);
    drop(host);
    market.write("host-driver/proc/sys/kernel/random/boot_id", "another boot\n");

    let (lookalike, _host) = (rig.instances(), rig.provide(""));
    let receipt = market.call("buyer", "--json attach job").json(125);
    assert_eq!(receipt["end_reason"], "hardware_fault");
    market.await_free(SMALL, 6);
    assert_eq!(rig.instances(), lookalike);
}
