//! A host's own job on the cards that nobody has rented.
#![cfg(target_os = "linux")]

use std::fs;

use gpumart_nvml_sim::Machine;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::{
    driver::{Rig, Z9},
    harness::{Market, until},
};

/// It ignores `SIGTERM`, and leaves an orphan in a session of its own.
const STUBBORN: &str = r#"trap '' TERM
(setsid sh -c 'echo $$ > orphan.$GPUMART_CARD; exec sleep 300' &)
echo "on $CUDA_VISIBLE_DEVICES"
echo $$ > shell.$GPUMART_CARD
exec sleep 300"#;

impl Market {
    /// Waits for the job on a card, and returns the folders of its processes in `/proc`.
    fn idle_job(&self, card: u32) -> [String; 2] {
        ["shell", "orphan"].map(|name| {
            until("the idle job", || {
                let pid = fs::read_to_string(self.path(&format!("{name}.{card}"))).ok()?;
                Some(format!("/proc/{}", pid.strip_suffix('\n')?)).filter(|it| is_alive(it))
            })
        })
    }
}

fn is_alive(process: &str) -> bool {
    // An orphan stays a zombie where the first process reaps nothing.
    fs::read_to_string(format!("{process}/stat")).is_ok_and(|it| !it.contains(") Z "))
}

fn signal(process: &str, signal: Signal) {
    let pid = Pid::from_raw(process["/proc/".len()..].parse().unwrap());
    kill_process(pid.unwrap(), signal).unwrap();
}

#[test]
fn a_lease_finds_nothing_of_the_idle_job_which_comes_back_and_dies_with_the_daemon() {
    let market = Market::start();
    market.write("job.sh", STUBBORN);
    market.json("buyer", "wallet fund 100");
    let host =
        market.provide("host", "--simulate L4:3 --keep 2 --price 36 --when-idle 'sh job.sh'");
    let [first, second] = [0, 1].map(|card| market.idle_job(card));
    assert_eq!(market.read("host/provider/idle/1.log"), b"on GPU-simulated-1\n");
    market.await_offers("", json!([["36.00", 2]]));

    let mut run = market.run("cat", "");
    run.send("started\n");
    run.expect("started\n");
    assert_eq!(
        [&first, &second].map(|it| it.each_ref().map(|it| is_alive(it))),
        [[false; 2], [true; 2]]
    );
    let cards = market.json("host", "provide cards")["cards"].take();
    assert_eq!([0, 1, 2].map(|card| cards[card]["idle_job"] == true), [false, true, false]);
    run.finish().json(0);

    let again = market.idle_job(0);
    market.json("host", "provide set --keep 1");
    until("the kept card to clear", || (!second.iter().any(|it| is_alive(it))).then_some(()));
    drop(host);
    until("the job to follow its daemon", || (!again.iter().any(|it| is_alive(it))).then_some(()));
}

#[test]
fn a_signal_to_the_supervisor_ends_the_job_and_sigterm_reaches_each_of_its_groups() {
    let market = Market::start();
    // `timeout` leads a process group of its own.
    let inner =
        "trap 'echo > termed; exit' TERM; echo $$ > orphan.0; while :; do sleep 1 & wait; done";
    market.write("inner.sh", inner);
    market
        .write("job.sh", "trap : TERM; timeout 300 sh inner.sh & echo $PPID > shell.0; wait; wait");
    let _host = market.provide("host", "--simulate L4 --price 36 --when-idle 'exec sh job.sh'");
    let [supervisor, inner] = market.idle_job(0);
    signal(&supervisor, Signal::TERM);
    until("the job to end", || (!is_alive(&inner)).then_some(()));
    assert!(market.path("termed").exists());
}

#[test]
fn the_job_of_a_killed_supervisor_is_ended_by_its_daemon_or_else_by_the_next() {
    let market = Market::start();
    market.write("job.sh", format!("echo $PPID > supervisor.$GPUMART_CARD\n{STUBBORN}"));
    let host = market.provide("host", "--simulate L4:2 --price 36 --when-idle 'exec sh job.sh'");
    let [first, second] = [0, 1].map(|card| market.idle_job(card));
    let [first_supervisor, second_supervisor] = [0, 1].map(|card| {
        let pid = fs::read_to_string(market.path(&format!("supervisor.{card}"))).unwrap();
        format!("/proc/{}", pid.trim())
    });
    signal(&first_supervisor, Signal::KILL);
    until("the first job to end", || (!first.iter().any(|it| is_alive(it))).then_some(()));

    // As if both were killed at once: neither can end the job.
    signal(&second_supervisor, Signal::STOP);
    drop(host);
    assert!(second.iter().all(|it| is_alive(it)));
    let _host = market.provide("host", "--simulate L4:2 --price 36");
    until("the second job to end", || (!second.iter().any(|it| is_alive(it))).then_some(()));
}

#[test]
fn a_card_on_which_the_idle_job_leaves_something_behind_gets_no_lease_until_that_is_gone() {
    let market = Market::start();
    market.write("job.sh", STUBBORN);
    market.json("buyer", "wallet fund 100");
    let rig = Rig::new(&market, "host", &Machine::of(&[Z9]));
    let _host = rig.provide("--when-idle 'sh job.sh'");
    market.idle_job(0);
    // As a container would, which is no descendant of the job.
    rig.with(|it| it.cards[0].processes = 1);
    market.run("hello", "").finish().assert_refused(125, "has not left");
    assert_eq!(market.json("host", "provide status")["earned"], "0.00");
    market.await_offers("", json!([]));

    rig.with(|it| it.cards[0].processes = 0);
    market.await_offers("", json!([["2.10", 1]]));
    market.run("hello", "").finish().json(0);
}
