//! A full disk, in a small tmpfs that only one process sees.

use std::{fs, io::Write, process::Command};

use gpumart_net::clock;
use gpumart_protocol::Usdc;
use reqwest::Method;

use crate::{
    agent::{Agent, DEPOSIT},
    harness::{Daemon, Market, Process, program, text, until},
};

/// Runs a script, in which `$0` is gpumart, with a home of 8 MiB.
fn on_a_small_disk(market: &Market, home: &str, script: &str) -> Process {
    fs::create_dir(market.path(home)).unwrap();
    let mut command = Command::new("unshare");
    let script = format!("mount -t tmpfs -o size=8m none {home} || exit; {script}");
    command
        .args(["--map-root-user", "--mount", "sh", "-c", &script])
        .arg(crate::harness::gpumart("").get_program());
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

#[test]
#[ignore = "needs a mount namespace: run scripts/wider-tests"]
fn cheap_leases_neither_fill_a_host_nor_end_their_neighbour() {
    let market = Market::start();
    let script =
        "mount -o remount,size=256m host; exec \"$0\" provide --json --simulate H100:2 --price 1";
    let host = Daemon::start(on_a_small_disk(&market, "host", script));
    market.json("buyer", "wallet fund 100");
    let share = market.offers("")[0]["disk_mib"].as_u64().unwrap();
    let neighbour = market.run("sleep", "-d --name neighbour -- 999").finish().json(0);

    let mut ended = Vec::new();
    for _ in 0..6 {
        market.await_free("", 1);
        market.run("fill", "-d --name cheap").finish().json(0);
        ended.push(until("its end", || {
            Some(market.lease("cheap")).filter(|it| !it["end_reason"].is_null())
        }));
        assert_eq!(ended.last().unwrap()["end_reason"], "disk_limit");
    }
    market.write("data", crate::harness::noise((share as usize - 1) << 20));
    market.json("buyer", "cp data neighbour:");
    assert_eq!(market.lease("neighbour")["state"], "running");

    // Some files are there. Of the others, a buyer is told that they are not. A new folder makes
    // `attach` ask the host, whether or not the engine has saved the files in time.
    let attach = |lease: &serde_json::Value| {
        market.call("buyer", &format!("attach --json {0} --out {0}", text(&lease["lease"])))
    };
    let told = Vec::from_iter(
        ended
            .iter()
            .map(|it| attach(it).stderr.contains("deleted some of the job's files to make room")),
    );
    assert!(told.contains(&true) && told.contains(&false), "{told:?}");
    let ledger = rusqlite::Connection::open(market.path("buyer/buyer/ledger.sqlite")).unwrap();
    let record: String = ledger
        .query_row("SELECT record FROM leases WHERE id = ?1", [text(&neighbour["lease"])], |row| {
            row.get(0)
        })
        .unwrap();
    let terms = &serde_json::from_str::<serde_json::Value>(&record).unwrap()["terms"];
    assert_eq!(terms["keep_bytes_per_hour"], (share << 20) / 96);
    drop(host);
}

fn small_host(market: &Market, flags: &str) -> Daemon {
    let script = format!(
        "mount -o remount,size=200m host; exec \"$0\" provide --json --simulate H100 --price 1 {flags}"
    );
    let host = Daemon::start(on_a_small_disk(market, "host", &script));
    market.json("buyer", "wallet fund 100");
    host
}

/// Starts a job, and copies that many MiB to it.
fn job_with(market: &Market, name: &str, mib: usize) {
    market.await_free("", 1);
    market.run("sleep", &format!("-d --name {name} -- 999")).finish().json(0);
    market.write("data", crate::harness::noise(mib << 20));
    market.json("buyer", &format!("cp data {name}:"));
}

#[test]
#[ignore = "needs a mount namespace: run scripts/wider-tests"]
fn no_room_is_made_for_a_lease_out_of_the_files_that_it_resumes() {
    let market = Market::start();
    let _host = small_host(&market, "");
    for (name, mib) in [("first", 60), ("second", 40)] {
        job_with(&market, name, mib);
        market.json("buyer", &format!("down {name}"));
    }
    market.await_free("", 1);
    market.run("sleep", "-d --name third --resume first -- 999").finish().json(0);
    market.json("buyer", "cp third:data resumed");
    market.json("buyer", "cp second:data kept");
    assert_eq!(["resumed", "kept"].map(|it| market.read(it).len() >> 20), [60, 40]);
}

#[test]
#[ignore = "needs a mount namespace: run scripts/wider-tests"]
fn uploads_to_bookings_leave_a_running_lease_its_disk() {
    let market = Market::start();
    let _host = small_host(&market, "--reserved-price 1");
    let share = market.offers("")[0]["disk_mib"].as_u64().unwrap() as usize;
    market.run("sleep", "-d --name running --for 10m -- 999").finish().json(0);
    let book = |start, mib: usize| {
        market.write("upload/data", crate::harness::noise(mib << 20));
        market.run("sleep", &format!("-d --start {start} --for 10m --workdir upload -- 1")).finish()
    };
    book("2h", 70).json(0);
    book("3h", 50).assert_refused(125, "no room to store that upload");
    market.write("data", crate::harness::noise((share - 1) << 20));
    market.json("buyer", "cp data running:");
    assert_eq!(market.lease("running")["state"], "running");
}
