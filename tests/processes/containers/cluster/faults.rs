//! Pods that are deleted or never start, daemons that die, and an API server that goes away.

use std::sync::atomic::Ordering::Relaxed;

use gpumart_net::clock;
use rustix::process::{Pid, Signal, kill_process};

use super::{gate::Gate, *};
use crate::harness::usdc;

fn seconds(receipt: &Value) -> u64 {
    receipt["seconds"].as_u64().unwrap()
}

#[test]
#[ignore = "needs a cluster: run scripts/wider-tests"]
fn deleting_the_pod_ends_the_bill_at_that_moment_and_keeps_its_files() {
    let market = Market::for_cluster();
    let _host = market.sell_cluster(&rig("KUBECONFIG"));
    // It runs on after the signal, and then claims success.
    let save = "trap 'sleep 5; echo saving; echo $USER >saved; exit 0' TERM";
    let mut run = market.in_pod(
        "--out out",
        &format!("{save}; date +%s >began; sleep 3; echo going; sleep 999 & wait"),
    );
    run.expect("going");
    market.kubectl("delete pods -l gpumart/lease --wait=false");
    let deleted_at = clock::now();
    let exit = run.finish();
    let receipt = exit.json(125);
    assert_eq!(receipt["end_reason"], "evicted");
    assert!(exit.stderr.contains("saving") && market.read("out/saved") == b"job\n", "{exit:?}");
    let began: u64 = String::from_utf8(market.read("out/began")).unwrap().trim().parse().unwrap();
    assert!((3..=deleted_at - began + 2).contains(&seconds(&receipt)), "{receipt}");
    market.assert_billed(&receipt);
    market.assert_nothing_is_left();
}

#[test]
#[ignore = "needs a cluster: run scripts/wider-tests"]
fn a_job_past_its_disk_limit_ends_and_keeps_the_files_that_fit() {
    let market = Market::for_cluster();
    let _host = market.sell_cluster(&rig("KUBECONFIG"));
    let job = "echo r >result; chmod 0 result; truncate -s 300G sparse; sleep 999";
    let exit = market.in_pod("--out out --disk 20MiB", job).finish();
    assert_eq!(exit.json(137)["end_reason"], "disk_limit");
    assert_eq!(market.read("out/result"), b"r\n");
    market.assert_nothing_is_left();
}

#[test]
#[ignore = "needs a cluster: run scripts/wider-tests"]
fn outputs_whose_fetch_is_broken_off_are_fetched_again() {
    let market = Market::for_cluster();
    let gate = Gate::to_api_server(&market);
    let _host = market.sell_cluster(&gate.kubeconfig);
    gate.cuts_one.store(true, Relaxed);
    let job = "head -c 8000000 /dev/urandom >big; sha256sum big >sum";
    let receipt = market.in_pod("--out out", job).finish().json(0);
    assert!(!gate.cuts_one.load(Relaxed));
    assert_eq!(market.shell("cd out && sha256sum --check sum").finish().output(), "big: OK\n");
    market.assert_billed(&receipt);
    market.assert_nothing_is_left();
}

#[test]
#[ignore = "needs a cluster: run scripts/wider-tests"]
fn the_wait_for_a_slow_api_server_is_not_billed() {
    let market = Market::for_cluster();
    let gate = Gate::to_api_server(&market);
    let _host = market.sell_cluster(&gate.kubeconfig);
    gate.delay_s.store(4, Relaxed);
    let receipt = market.in_pod("", "true").finish().json(0);
    assert!(seconds(&receipt) <= 4, "{receipt}");
    market.assert_nothing_is_left();
}

#[test]
#[ignore = "needs a cluster: run scripts/wider-tests"]
fn other_pods_are_subtracted_and_if_one_of_two_stays_pending_nothing_is_billed() {
    let market = Market::for_cluster();
    let host = market.sell_cluster(&rig("KUBECONFIG"));
    market.until_free(4);
    // The daemon is paid before it sees the other pod.
    market.write("project/input", "");
    let line = format!(
        "run --json --gpu H100 --nodes 2 --workdir project --image {} -- echo ran",
        image("busybox")
    );
    let container = json!({ "name": "other", "image": image("pause"), "resources": { "limits": { "nvidia.com/gpu": 3 } } });
    let spec = json!({ "containers": [container], "automountServiceAccountToken": false, "schedulingGates": [{ "name": "test/wait" }] });
    market.write(
        "other.json",
        json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "other" }, "spec": spec })
            .to_string(),
    );
    market.kubectl("--namespace default apply -f other.json");
    // The worker's first step waits for the registry.
    let registry = market.shell("pgrep -f 'docker-registry serve .*open.yml' | head -n 1").finish();
    let registry = Pid::from_raw(registry.output().trim().parse().unwrap()).unwrap();
    kill_process(registry, Signal::STOP).unwrap();
    let mut run = market.spawn("buyer", &line);
    run.expect("starting");
    market
        .kubectl(r#"--namespace default patch pod other -p '{"spec": {"schedulingGates": null}}'"#);
    market.kubectl("--namespace default wait pod/other --for condition=PodScheduled");
    kill_process(registry, Signal::CONT).unwrap();

    let exit = run.finish();
    let receipt = exit.json(125);
    assert!(
        text(&receipt["detail"]).contains("no room for its pod") && !exit.stderr.contains("ran\n"),
        "{exit:?}"
    );
    assert_eq!((usdc(&receipt["charged"]), seconds(&receipt)), (0, 0));
    market.assert_on_chain(&receipt);
    market.assert_nothing_is_left();
    market.until_free(1);
    let cards = market.json("host", "provide cards")["cards"].clone();
    assert_eq!(
        cards[3]["held_back"],
        "its node has too little nvidia.com/gpu left",
        "{}",
        host.process.stderr()
    );
    market.kubectl("--namespace default delete pod other --now");
    market.until_free(4);
}

#[test]
#[ignore = "needs a cluster: run scripts/wider-tests"]
fn a_lease_outlasts_the_api_server_and_then_its_daemon_and_worker_and_loses_no_output() {
    let market = Market::for_cluster();
    let gate = Gate::to_api_server(&market);
    let mut host = market.sell_cluster(&gate.kubeconfig);
    let script = "date +%s >began; (n=0; while :; do echo line $((n += 1)); sleep 0.2; done) & read word; date +%s >ended; echo got $word";
    let mut run = market.in_pod("--out out", script);
    run.expect("line 3\n");

    gate.shut(true);
    host.process
        .expect("selling is paused, and leases go on: cannot reach the Kubernetes API server");
    market.until_free(0);
    std::thread::sleep(std::time::Duration::from_secs(12));
    gate.shut(false);
    host.process.expect("the cluster is back");
    market.until_free(3);
    run.expect("line 80\n");

    // As when the daemon's own pod is replaced.
    let lease = market.json("buyer", "ps")[0].clone();
    let status: Value =
        serde_json::from_slice(&market.read(&market.at_host(&lease, "status.json"))).unwrap();
    drop(host);
    kill_process(Pid::from_raw(status["pid"].as_i64().unwrap() as i32).unwrap(), Signal::KILL)
        .unwrap();
    let _host = market.sell_cluster(&gate.kubeconfig);
    market.until_free(3);
    run.send("stop\n");
    let exit = run.finish();
    let receipt = exit.json(0);
    let mut lines = Vec::from_iter(
        exit.stderr.lines().filter_map(|it| it.strip_prefix("line ")?.parse::<usize>().ok()),
    );
    // A worker that is killed between a line and its note of that repeats the line.
    lines.dedup();
    assert!(
        exit.stderr.contains("got stop") && lines == Vec::from_iter(1..=lines.len()),
        "{}",
        exit.stderr
    );
    let [began, ended] = ["out/began", "out/ended"]
        .map(|it| String::from_utf8(market.read(it)).unwrap().trim().parse::<u64>().unwrap());
    assert!(seconds(&receipt).abs_diff(ended - began) <= 3, "{receipt} for {}", ended - began);
    market.assert_billed(&receipt);
}

#[test]
#[ignore = "needs a cluster: run scripts/wider-tests"]
fn a_lost_node_stops_the_meter_at_its_last_pulse() {
    let market = Market::for_cluster();
    let _host = market.sell_cluster(&rig("KUBECONFIG"));
    let mut run = market.in_pod("", "echo began $(date +%s); sleep 999");
    run.expect("began ");
    let kubelet = market.shell("pgrep -x kubelet").finish().output().trim().parse().unwrap();
    let kubelet = Pid::from_raw(kubelet).unwrap();
    kill_process(kubelet, Signal::STOP).unwrap();
    let lost_at = clock::now();
    // As the controller manager would.
    let condition =
        |status| json!({ "status": { "conditions": [{ "type": "Ready", "status": status }] } });
    market.kubectl(&format!("patch node rig --subresource status -p '{}'", condition("Unknown")));
    let exit = run.finish();
    kill_process(kubelet, Signal::CONT).unwrap();
    market.kubectl(&format!("patch node rig --subresource status -p '{}'", condition("True")));

    let receipt = exit.json(125);
    assert_eq!(
        json!([receipt["end_reason"], receipt["detail"]]),
        json!(["hardware_fault", "its node is lost"])
    );
    let began: u64 = exit.stderr.split_once("began ").unwrap().1[..10].parse().unwrap();
    assert!(seconds(&receipt) <= lost_at - began + 2, "{receipt}");
    market.assert_billed(&receipt);
    market.assert_nothing_is_left();
}
