//! What a host's owner does while tenants' containers run, and containers on AMD cards.
#![cfg(target_os = "linux")]

use std::fs;

use super::{image, quoted, rig};
use crate::{
    amd::{MI210, MI300X},
    harness::{Daemon, Market, text, until},
};

fn engine() -> String {
    format!("--engine '{}' --cdi-dir '{}'", rig("ENGINE"), rig("CDI"))
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn an_ssh_session_stays_up_while_a_price_changes_and_a_recalled_cards_job_moves() {
    let (market, _host) = Market::selling(&format!("--simulate L4:2 --price 36 {}", engine()));
    market.json("tenant", "wallet fund 100");
    market.json(
        "tenant",
        &format!("rent --gpu L4 --budget 50 --name box --image {}", image("busybox")),
    );
    let mut ssh = market.spawn("tenant", "ssh box -- cat");
    ssh.send("before\n");
    ssh.expect("before\n");

    let script = "mkdir -p state; [ -e state/step ] && exec cat state/step
        trap 'echo saved > state/step; exit 1' TERM; echo working; sleep 600 & wait";
    let flags = format!("--gpu L4 --no-upload --checkpoint state --image {}", image("busybox"));
    let mut job = market.spawn("buyer", &format!("run {flags} -- sh -c {}", quoted(script)));
    job.expect("working");
    let _other = market.provide("other", &format!("--simulate L4 --price 50 {}", engine()));
    market.json("host", "provide set --price 72");
    market.json("host", "provide set --keep 1 --deadline 1h");
    job.expect("the host's owner will end this lease at");
    market.json("host", "provide set --keep 1 --deadline 2s");
    assert_eq!(job.finish().output(), "working\nsaved\n");

    ssh.send("after\n");
    ssh.expect("after\n");
    assert!(!market.call("tenant", "ps").stderr.contains("hardware back"));
    market.json("host", "provide drain --deadline 10m");
    until("the warning", || {
        market.call("tenant", "ps").stderr.contains("hardware back").then_some(())
    });
    assert_eq!(ssh.finish().output(), "before\nafter\n");
    assert_eq!(market.json("tenant", "down box")["price_per_hour"], "36.00");
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_container_on_amd_cards_gets_only_its_own_nodes_and_no_cuda_image_goes_there() {
    for (recording, hardware, count) in
        [(MI210, "--gpu MI210:2", 2), (MI300X, "--gpu MI300X --vram 20GB", 1)]
    {
        let market = Market::start();
        market.install_amd(recording);
        market.json("buyer", "wallet fund 100");
        let host =
            Daemon::start(market.spawn_on_amd(&format!("provide --json --price 36 {}", engine())));
        assert_eq!(
            host.ready["runtimes"],
            serde_json::json!(["wasm", "container"]),
            "{}",
            host.process.stderr()
        );
        let nodes = |name: &str| {
            let line = format!("rent {hardware} --name {name} --image {}", image("busybox"));
            market.json("buyer", &line);
            let listed =
                market.call("buyer", &format!("exec {name} -- sh -c 'ls /dev/kfd /dev/dri/*'"));
            Vec::from_iter(listed.output().lines().map(str::to_owned))
        };
        let [first, second] = ["first", "second"].map(nodes);
        assert_eq!((first.len(), second.len()), (count + 1, count + 1), "{first:?} {second:?}");
        assert!(
            first.iter().filter(|it| second.contains(it)).eq(["/dev/kfd"]),
            "{first:?} {second:?}"
        );
        for name in ["first", "second"] {
            let lease = market.json("buyer", &format!("down {name}"));
            assert!(
                !fs::exists(format!("{}/gpumart-{}.json", rig("CDI"), text(&lease["lease"])))
                    .unwrap()
            );
        }

        let run = |flags: String| market.call("buyer", &format!("run --no-upload {flags} -- true"));
        run(format!("--vram 20GB --image {}", image("busybox")))
            .assert_refused(125, "gpu_arch=nvidia");
        run(format!("{hardware} --image {}", image("pytorch:2.9.1-cuda12.8")))
            .assert_refused(125, "needs a driver for CUDA");
    }
}
