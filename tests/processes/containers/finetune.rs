//! The main job: examples/finetune, on real PyTorch, behind a public endpoint.

use super::*;
use crate::{
    chain::ESCROW,
    driver::{Rig, machine},
    harness::{installed, until, usdc},
};

fn losses(log: &str) -> Vec<f64> {
    let steps = log.lines().filter(|line| line.starts_with("step "));
    steps.filter_map(|line| line.split(' ').nth(3)?.parse().ok()).collect()
}

#[test]
#[ignore = "needs PyTorch: run scripts/slow-tests"]
fn long_the_example_learns_on_a_slice_and_its_weights_come_home() {
    let market = Market::public();
    let host = Rig::new(&market, "host", &machine(&["NVIDIA A30"], &[0]));
    host.install_toolkit(&toolkit::recorded("1.20.0"));
    let daemon = host.sell_containers("");
    let wallet = market.json("buyer", "wallet fund 100");
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/finetune");
    market.shell(&format!("cp -r '{example}' finetune")).finish().output();

    let line = format!(
        "run task.yaml --json {SLICE} --image {} --offline --budget 50 --out ../saved",
        image("pytorch")
    );
    let mut run = market.spawn_after("cd finetune", &line);
    until("a pull", || (run.has_exited() || run.stderr().contains("running")).then_some(()));
    let mut printed = Vec::new();
    while !run.has_exited() {
        let count = losses(&run.stderr()).len();
        until("a step", || (run.has_exited() || losses(&run.stderr()).len() > count).then_some(()));
        printed.push(count);
    }
    let exit = run.finish();
    let (receipt, losses) = (exit.json(0), losses(&exit.stderr));
    println!("{}{receipt}", exit.stderr);
    assert!(printed.len() > losses.len() / 2, "the steps came in bursts: {printed:?}");
    let [first, last] =
        [&losses[..5], &losses[losses.len() - 5..]].map(|it| it.iter().sum::<f64>());
    assert!(last < first / 2.0, "{losses:?}");

    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/slow/load_weights.py");
    let loaded =
        market.shell(&format!("'{}' '{script}' saved", installed("pytorch/python"))).finish();
    println!("{}", loaded.output());
    market.assert_billed(&receipt);
    let charged = usdc(&receipt["charged"]);
    let owners = [text(&wallet["address"]), text(&daemon.ready["pay_to"]), ESCROW];
    assert_eq!(owners.map(|it| market.balance(it)), [100_000_000 - charged, charged, 0]);
    until("no slice", || host.instances().is_empty().then_some(()));
}

#[test]
#[ignore = "needs PyTorch: run scripts/slow-tests"]
fn long_a_detached_spot_job_that_is_preempted_and_loses_a_host_learns_the_same_weights() {
    let flags = host_flags("--spot-price 3.60");
    let (market, _first) = Market::selling(&flags);
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/finetune");
    market.shell(&format!("cp -r '{example}' finetune")).finish().output();
    let start = |name: &str| {
        let job = format!(
            "run task.yaml --json --slice 4g.24gb --image {} --offline --env STEPS=400",
            image("pytorch")
        );
        let line = format!(
            "{job} -d --spot --checkpoint-every 5s --patience 15s --name {name} --out ../{name}"
        );
        market.spawn_after("cd finetune", &line).finish().json(0)
    };
    // Waits until the job's lease of this number has trained for a while, and returns its id.
    let await_steps = |name: &str, number: usize| {
        let leases = || market.json("buyer", &format!("jobs {name}"))[0]["leases"].take();
        let lease = until("a lease", || leases()[number].as_str().map(str::to_owned));
        let steps = || losses(&market.call("buyer", &format!("logs {lease}")).stdout).len();
        until("its steps", || {
            std::thread::sleep(std::time::Duration::from_secs(1));
            (steps() > 40).then_some(lease.clone())
        })
    };
    let finish = |name: &str| {
        let mut attached = market.spawn("buyer", &format!("attach --json {name}"));
        while !attached.has_exited() {
            let seen = attached.stderr().len();
            until("a step", || {
                (attached.has_exited() || attached.stderr().len() > seen).then_some(())
            });
        }
        attached.finish()
    };
    start("calm");
    finish("calm").json(0);

    start("rough");
    await_steps("rough", 0);
    let second = market.provide("second", &host_flags("--spot-price 7.20"));
    market.json("other", "wallet fund 100");
    market.json("second", "provide drain");
    until("one host", || (market.offers("--slice 4g.24gb").len() == 1).then_some(()));
    let sleep = crate::harness::program("sleep");
    market.json("other", &format!("run '{sleep}' --slice 4g.24gb -d --name firm -- 9999"));
    market.json("second", "provide resume");
    let lease = await_steps("rough", 1);
    // As in a power cut, the daemon and the container both go.
    drop(second);
    market.shell(&format!("docker rm -f $(docker ps -q --filter name={lease})")).finish().output();
    market.json("other", "down firm");
    await_steps("rough", 2);

    let exit = finish("rough");
    let receipt = exit.json(0);
    let ends = Vec::from_iter(
        receipt["earlier"].as_array().unwrap().iter().map(|it| text(&it["end_reason"])),
    );
    assert_eq!(ends, ["preempted", "lost"]);
    let resumed = exit.stderr.lines().find(|it| it.starts_with("resuming after step")).unwrap();
    let [calm, rough] = ["calm", "rough"]
        .map(|it| blake3::hash(&market.read(&format!("{it}/model/model.safetensors"))));
    println!("{resumed}; the weights are {calm} and {rough}");
    assert_eq!(calm, rough);
    market.assert_billed(&receipt);
}
