//! A full disk, in a small tmpfs that only one process sees.

use std::{fs, io::Write, process::Command};

use gpumart_node::clock;
use gpumart_protocol::Usdc;
use reqwest::Method;

use crate::{
    agent::{Agent, DEPOSIT},
    harness::{Daemon, Market, Process, program, text},
};

/// Runs a script, in which `$0` is gpumart, with a home of 8 MiB.
fn on_a_small_disk(market: &Market, home: &str, script: &str) -> Process {
    fs::create_dir(market.path(home)).unwrap();
    let mut command = Command::new("unshare");
    let script = format!("mount -t tmpfs -o size=8m none {home} || exit; {script}");
    command.args([
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        &script,
        env!("CARGO_BIN_EXE_gpumart"),
    ]);
    command
        .env("GPUMART_HOME", market.path(home))
        .env("GPUMART_NETWORK", text(&market.ready["network"]));
    Process::spawn(command, market.scratch.path())
}

#[test]
#[ignore = "needs a mount namespace: run scripts/wider-tests"]
fn a_provider_with_a_full_disk_refuses_a_payment_and_takes_it_later() {
    let market = Market::start();
    let host = Daemon::start(on_a_small_disk(
        &market,
        "host",
        "exec \"$0\" provide --simulate H100 --mig --price 252 --http 0",
    ));
    let filler =
        format!("/proc/{}/root{}", host.process.id(), market.path("host/filler").display());
    let agent = Agent::of(market, host, None);
    let mut order = agent.order("hello", 10);
    order["hold"] = true.into();
    let (mut channel, payment) = agent.sign(&order, DEPOSIT, clock::now());
    let lease = agent.create(&order, &payment).json(201);
    let (_, second) = agent.sign(&order, DEPOSIT, clock::now());

    let mut file = fs::File::create(&filler).unwrap();
    while file.write_all(&[0; 4096]).is_ok() {}
    let more = agent.pay(&mut channel, Usdc::from_micros(50_000), DEPOSIT, clock::now());
    let extend = || agent.call(&lease, Method::POST, "/extend", Some(&more), r#"{"seconds":5}"#);
    assert_eq!(extend().refusal(503), "not_recorded");
    assert_eq!(agent.create(&order, &second).refusal(409), "no_disk");
    assert_eq!(agent.market.balance(crate::chain::ESCROW), DEPOSIT.micros());

    file.set_len(0).unwrap();
    assert_eq!(extend().json(200)["paid_seconds"], 15);
    agent.call(&lease, Method::POST, "/start", None, "").json(200);
    agent.market.assert_billed(&agent.receipt(&lease));
}

#[test]
#[ignore = "needs a mount namespace: run scripts/wider-tests"]
fn a_buyer_with_a_full_disk_signs_nothing() {
    let (market, _host) = Market::selling("--simulate H100 --price 1");
    let script = format!(
        "\"$0\" wallet fund 1 >&2; cat /dev/zero > poor/filler; \"$0\" run '{}' >&2; echo $? >&2; rm poor/filler; \"$0\" wallet --json",
        program("hello")
    );
    let exit = on_a_small_disk(&market, "poor", &script).finish();
    assert!(exit.stderr.contains("\n125\n") && exit.stderr.contains("error: "), "{exit:?}");
    assert_eq!(exit.json(0)["free"], "1.00");
}
