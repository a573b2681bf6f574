//! What a failure costs, and what it says.

use std::{fs, net::TcpListener, time::Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use super::*;
use crate::harness::until;

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_job_goes_on_through_a_kill_of_its_provider_with_no_gap_and_the_right_bill() {
    let (market, host) = selling("");
    let began = Instant::now();
    let script = "cut -d' ' -f1 /proc/uptime >began; n=0; until [ -e stop ]; do echo line $((n += 1)); echo $n >count; sleep 0.02; done; cut -d' ' -f1 /proc/uptime >ended";
    let mut run = market.script("--name box --out saved", script);
    run.expect("line 20\n");
    let lease = market.json("buyer", "ps")[0].clone();
    drop(host);

    let number =
        |name: &str| String::from_utf8(market.read(name)).unwrap().trim().parse::<f64>().ok();
    let count = || number(&market.at_host(&lease, "work/count"));
    let at_kill = until("the count", count);
    until("more lines with no daemon", || count().filter(|count| *count > at_kill + 100.0));
    let _host = market.provide("host", &host_flags(""));
    assert_eq!(market.offers(SLICE)[0]["available"], 1);
    market.exec("buyer", "(sleep 0.5; touch stop) >/dev/null 2>&1 &").output();

    let exit = run.finish();
    let (receipt, lines) = (exit.json(0), number("saved/count").unwrap() as usize);
    let logged: Vec<_> = exit.stderr.lines().filter(|line| line.starts_with("line ")).collect();
    assert_eq!(logged, (1..=lines).map(|n| format!("line {n}")).collect::<Vec<_>>());
    market.assert_billed(&receipt);
    let (ran, billed) = (
        number("saved/ended").unwrap() - number("saved/began").unwrap(),
        receipt["seconds"].as_f64().unwrap(),
    );
    assert!(
        ran - 0.02 <= billed && billed <= began.elapsed().as_secs_f64().ceil(),
        "ran {ran}, billed {billed}"
    );
    market.assert_cleared(&receipt);
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_container_does_not_outlive_its_worker_nor_a_lease_its_container() {
    let (market, _host) = selling("--internet");
    for kills_worker in [true, false] {
        let mut run = market.script("", "echo running now; sleep 999");
        run.expect("running now");
        let lease = market.json("host", "provide leases")["leases"][0].clone();
        if kills_worker {
            let status: Value =
                serde_json::from_slice(&market.read(&market.at_host(&lease, "status.json")))
                    .unwrap();
            kill_process(
                Pid::from_raw(status["pid"].as_i64().unwrap() as i32).unwrap(),
                Signal::KILL,
            )
            .unwrap();
        } else {
            market
                .shell(&format!("docker kill gpumart-{}", text(&lease["lease"])))
                .finish()
                .output();
        }
        let receipt = run.finish().json(125);
        assert_eq!(receipt["end_reason"], "provider_failed");
        market.assert_billed(&receipt);
        market.assert_cleared(&receipt);
    }
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_failed_pull_or_start_costs_the_minimum_or_nothing_and_tells_why() {
    let cdi = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(rig("CDI"), cdi.path().join("specs")).unwrap();
    let flags = host_flags("--pull-deadline 8s")
        .replace(&rig("CDI"), &format!("{}/specs", cdi.path().display()));
    let (market, host) = Market::selling(&flags);
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let check = |image: &str, rest: &str, (code, reason, charged), why: &str| {
        let exit =
            market.call("buyer", &format!("run --json {SLICE} --no-upload --image {image} {rest}"));
        let receipt = exit.json(code);
        assert_eq!(
            json!([receipt["end_reason"], receipt["charged"]]),
            json!([reason, charged]),
            "{receipt}"
        );
        assert!(text(&receipt["detail"]).contains(why) && exit.stderr.contains(why), "{exit:?}");
        market.assert_on_chain(&receipt);
        market.assert_cleared(&receipt);
    };
    let (buyers, providers) = ((125, "bad_image", "0.01"), (125, "provider_failed", "0.00"));
    let unknown = "manifest unknown";
    check(&image("busybox:nope"), "", buyers, unknown);
    check(&image("nope"), "-d", buyers, unknown);
    check(&image("busybox"), "-- pyhton", (127, "bad_program", "0.01"), "cannot run `pyhton`");
    // A registry that the buyer chose is the buyer's risk, and one that the operator listed is not.
    let silent = silent.local_addr().unwrap();
    check(&format!("{closed}/a"), "", buyers, "connection refused");
    host.stop();
    let _host =
        market.provide("host", &format!("{flags} --allow-image {silent}/*,{}", image("busybox")));
    check(&format!("{silent}/a"), "", providers, "it made no progress for 8 s");

    // The engine no longer looks where the specs are written, so the device cannot arrive.
    fs::remove_file(cdi.path().join("specs")).unwrap();
    check(&image("busybox"), "-- true", providers, "unresolvable CDI devices");
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_job_past_its_memory_or_its_disk_says_so() {
    let (market, _host) = selling("");
    let fill = |folder: &str| {
        format!(
            "for n in 1 2 3 4; do dd if=/dev/zero of={folder}/$n bs=1M count=3 || exit; done; sleep 999"
        )
    };
    for (flags, script, reason, why) in [
        ("--memory 64MiB", "tail /dev/zero".to_owned(), "memory_limit", "killed for using more than its 64 MiB"),
        ("--disk 8MiB", fill("/work"), "disk_limit", "limited to 8 MiB"),
        ("--disk 8MiB", fill("/tmp"), "disk_limit", "limited to 8 MiB"),
        ("--disk 8MiB", "cat /dev/zero >/tmp/one".into(), "disk_limit", "limited to 8 MiB"),
        ("--disk 8MiB", "exec 3>a 4>b; rm a b; for n in 3 4; do head -c 6000000 /dev/zero >&$n; done; sleep 999".into(), "disk_limit", "limited to 8 MiB"),
    ] {
        let receipt = market.script(flags, &script).finish().json(137);
        assert!(receipt["end_reason"] == reason && text(&receipt["detail"]).contains(why), "{script}: {receipt}");
        market.assert_billed(&receipt);
    }
    let line = format!(
        "run --json {SLICE} --no-upload --disk 8MiB --image {} -- sh -c {}",
        image("user"),
        quoted(&fill("/data"))
    );
    assert_eq!(market.call("buyer", &line).json(137)["end_reason"], "disk_limit");
    // A job that kills itself was not killed for memory.
    assert_eq!(market.script("", "kill -9 $$").finish().json(137)["end_reason"], "exited");
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn containers_are_offered_only_while_the_engine_answers() {
    let link = tempfile::tempdir().unwrap();
    let socket = link.path().join("engine.sock");
    let plug_in = || std::os::unix::fs::symlink(rig("ENGINE"), &socket).unwrap();
    plug_in();
    let (market, _host) =
        Market::selling(&host_flags("").replace(&rig("ENGINE"), socket.to_str().unwrap()));
    let is_offered = || !market.offers("runtime=container").is_empty();
    assert!(is_offered());
    fs::remove_file(&socket).unwrap();
    until("the runtime to go", || (!is_offered()).then_some(()));
    plug_in();
    until("the runtime to come back", || is_offered().then_some(()));
}
