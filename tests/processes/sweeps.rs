//! Many tasks under one budget, on leases that they share.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Market, text, until, usdc};

/// A hundredth of a USDC a second.
const HOST: &str = "--simulate H100:2 --price 36";

fn tasks(job: &Value) -> &[Value] {
    job["tasks"].as_array().unwrap()
}

#[test]
fn each_combination_is_a_task_with_its_log_and_its_part_of_the_bill() {
    let (market, _host) = Market::selling(HOST);
    let job = market
        .run("args", "--each lr=1e-3,1e-4 --each seed=1..3 --parallel 2 --name grid --out out")
        .finish()
        .json(0);
    let values = Vec::from_iter(
        tasks(&job)
            .iter()
            .map(|it| format!("{} {}", text(&it["env"]["lr"]), text(&it["env"]["seed"]))),
    );
    assert_eq!(values, ["1e-3 1", "1e-3 2", "1e-3 3", "1e-4 1", "1e-4 2", "1e-4 3"]);
    for task in tasks(&job) {
        let log = String::from_utf8(market.read(text(&task["log"]))).unwrap();
        let seeds = Vec::from_iter(log.lines().filter(|it| it.starts_with("seed=")));
        assert_eq!(seeds, [format!("seed={}", text(&task["env"]["seed"]))]);
        assert_eq!(task["exit_code"], 0);
    }
    let leases = job["leases"].as_array().unwrap();
    assert!((1..=2).contains(&leases.len()), "{job}");
    let charged = usdc(&job["charged"]);
    assert_eq!(tasks(&job).iter().map(|it| usdc(&it["charged"])).sum::<u64>(), charged);
    assert_eq!(usdc(&market.json("buyer", "wallet")["free"]), 100_000_000 - charged);
    assert_eq!(market.call("buyer", "logs grid").stdout.matches("==> ").count(), 6);

    // Another sweep into the same folder keeps the first one's logs.
    let first = market.read("out/1-lr=1e-3,seed=1.log");
    market.run("args", "--each lr=1e-3 --each seed=1 --out out -- other").finish().json(0);
    assert_eq!(market.read("out/1-lr=1e-3,seed=1.1.log"), first);
    assert_ne!(market.read("out/1-lr=1e-3,seed=1.log"), first);
}

#[test]
fn each_task_gets_the_folder_as_it_was_and_its_own_outputs() {
    let (market, _host) = Market::selling(HOST);
    market.write("work/in.txt", "same");
    let job = market.run("copy", "--each n=1..3 --parallel 1 --workdir work").finish().json(0);
    // A task that found the last one's out.txt would leave nothing new.
    for task in tasks(&job) {
        assert_eq!(market.read(&format!("{}/out.txt", text(&task["out"]))), b"same");
        assert_eq!(fs::read_dir(market.path(text(&task["out"]))).unwrap().count(), 1);
    }
    assert_eq!(job["leases"].as_array().unwrap().len(), 1);
}

#[test]
fn failed_tasks_are_retried_and_reported_and_the_budget_ends_a_sweep() {
    let (market, _host) = Market::selling(HOST);
    let exit = market.run("exit7", "--each n=1..3 --retries 1").finish();
    assert!(exit.stderr.contains("2-n=2 exited with 7: see "), "{}", exit.stderr);
    for task in tasks(&exit.json(1)) {
        assert_eq!(
            json!([task["state"], task["exit_code"], task["failures"]]),
            json!(["failed", 7, 2])
        );
    }
    let slow = market.run("sleep", "--each n=1,2 --for 1s -- 600").finish().json(1);
    assert!(tasks(&slow).iter().all(|it| it["exit_code"] == 124), "{slow}");

    let poor = market.run("sleep", "--each n=1..50 --budget 0.10 -- 2").finish().json(125);
    let done = tasks(&poor).iter().filter(|it| it["state"] == "succeeded").count();
    assert!((1..=5).contains(&done) && usdc(&poor["charged"]) <= 100_000, "{poor}");
}

#[test]
fn a_task_that_fills_its_leases_log_fails_and_keeps_that_log() {
    let (market, _host) = Market::selling(HOST);
    let job = market.run("flood", "--each n=1,2 --parallel 1").finish().json(1);
    for task in tasks(&job) {
        assert_eq!(task["exit_code"], 137);
        assert!(market.path(text(&task["log"])).exists(), "{task}");
    }
}

#[test]
fn a_detached_sweep_survives_its_engine_and_runs_no_task_twice() {
    let (market, _host) = Market::selling(HOST);
    let exit = market.run("sleep", "-d --each n=1..12 --parallel 2 --out out -- 1").finish();
    let job = exit.json(0);
    assert!(exit.stderr.contains("5.00 USDC is in escrow, and up to 10.00 will be"), "{exit:?}");
    let (id, done) =
        (text(&job["job"]), |n| market.path(&format!("out/{n:02}-n={n}.log")).exists());
    for number in [2, 6] {
        until("a task", || done(number).then_some(()));
        market.signal_engine("buyer", Signal::KILL);
        until("a new engine", || {
            market
                .json("buyer", "jobs")
                .is_array()
                .then(|| market.json("buyer", "engine")["pid"].as_u64())?
        });
    }
    let ended = market.json("buyer", &format!("attach {id}"));
    assert!(tasks(&ended).iter().all(|it| it["state"] == "succeeded"), "{ended}");
    let log = |it: &Value| market.call("buyer", &format!("logs {}", text(it))).stdout;
    assert_eq!(
        String::from_iter(ended["leases"].as_array().unwrap().iter().map(log))
            .matches("asleep")
            .count(),
        12
    );
}

#[test]
fn a_lease_that_waits_for_a_sleeping_engine_ends_as_idle_and_the_sweep_goes_on() {
    let (market, _host) = Market::selling(HOST);
    let job = market
        .run("sleep", "-d --name it --each n=1..4 --parallel 1 --idle 5s --out out -- 2")
        .finish()
        .json(0);
    until("a task", || market.path("out/1-n=1.log").exists().then_some(()));
    let engine = market.signal_engine("buyer", Signal::STOP);
    until("the host to end it", || {
        (market.json("host", "earnings")[0]["leases"] == 1).then_some(())
    });
    rustix::process::kill_process(engine, Signal::CONT).unwrap();
    assert_eq!(market.await_job("it", "succeeded")["leases"].as_array().unwrap().len(), 2);
    assert_eq!(market.json("buyer", "ps")[0]["lease"], job["lease"]);
    assert_eq!(market.json("buyer", "ps")[0]["end_reason"], "idle");
}

#[test]
fn a_bad_or_oversized_sweep_is_refused_before_anything_is_paid() {
    let (market, host) = Market::selling(HOST);
    for (flags, cause) in [
        ("--each lr", "write NAME=A,B,C"),
        ("--each lr=", "has an empty value"),
        ("--each lr=1,,2", "has an empty value"),
        ("--each 1x=a", "cannot name a variable"),
        ("--each n=5..1", "is empty"),
        ("--each lr=0.1..0.5", "not a range of whole numbers"),
        ("--each n=1..99999999999", "at most 10000 tasks"),
        ("--each a=1..101 --each b=1..100", "10000"),
        ("--each n=1 --each n=2", "names `n` twice"),
        ("--each n=1,2 --env n=3", "also given by --env"),
        ("--each n=1,2 --parallel 65", "--parallel is 1 to 64"),
        ("--parallel 2", "--parallel needs --each"),
    ] {
        market.run("hello", flags).finish().assert_refused(125, cause);
    }
    assert_eq!((market.json("buyer", "jobs --all"), market.transactions_of(&host)), (json!([]), 0));
}
