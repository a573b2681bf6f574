//! What is listed of a cluster, what that costs its API server, and why nothing is.

use std::{
    thread,
    time::{Duration, Instant},
};

use super::{gate::Gate, *};

#[test]
#[ignore = "needs a cluster: run scripts/wider-tests"]
fn a_thousand_nodes_are_listed_by_pool_and_then_only_watched() {
    let market = Market::for_cluster();
    let has = json!({ "cpu": "96", "memory": "1Ti", "ephemeral-storage": "4Ti", "pods": "110", "nvidia.com/gpu": "8" });
    let node = |number: usize| {
        let tier = if number < 100 { "fast" } else { "plain" };
        let labels = json!({ "pool": "paper", "tier": tier, "nvidia.com/gpu.product": "NVIDIA-L40S", "nvidia.com/gpu.memory": "46068" });
        json!({
            "apiVersion": "v1", "kind": "Node", "metadata": { "name": format!("paper-{number}"), "labels": labels },
            "status": { "capacity": has, "allocatable": has, "conditions": [{ "type": "Ready", "status": "True" }] },
        })
    };
    market.write(
        "nodes.json",
        json!({ "apiVersion": "v1", "kind": "List", "items": Vec::from_iter((0..1000).map(node)) })
            .to_string(),
    );
    market.kubectl("create --validate=false -f nodes.json");
    market.write("prices.toml", "price = 1\n[[pool]]\nnodes = 'tier=fast'\nprice = 1.5\n");

    let began = Instant::now();
    // No pod can start on these, so none can prove a policy.
    let flags = "--config prices.toml --selector pool=paper --allow-open-network";
    let host = Daemon::start(market.spawn_cluster(&rig("KUBECONFIG"), flags));
    let page = |query: &str| {
        let url = format!("{}/v1/{query}&limit=1000", text(&market.ready["http"]));
        crate::agent::request(reqwest::Method::GET, &url, &[], "").json(200)["items"]
            .as_array()
            .unwrap()
            .len()
    };
    until("all of the hosts", || {
        thread::sleep(Duration::from_millis(200));
        (page("announcements?") == 1000).then_some(())
    });
    println!(
        "1,000 hosts were in the node's book {:.1?} after the daemon's start",
        began.elapsed()
    );
    assert_eq!(page("offers?q=price%3E1"), 100);

    // The server counts a watch only when it ends.
    let calls = || {
        let is_poll = |line: &&str| {
            let has = |all: [&str; 2]| all.iter().any(|it| line.contains(it));
            line.starts_with("apiserver_request_total")
                && has([r#"resource="nodes""#, r#"resource="pods""#])
                && line.contains(r#"verb="LIST""#)
        };
        let metrics = market.kubectl("get --raw /metrics");
        metrics
            .lines()
            .filter(is_poll)
            .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
            .sum::<u64>()
    };
    let before = calls();
    thread::sleep(Duration::from_secs(12));
    market.kubectl(r#"patch node paper-0 -p '{"spec": {"unschedulable": true}}'"#);
    until("the cordoned node to go", || (page("offers?q=price%3E1") == 99).then_some(()));
    assert!(before > 0 && calls() == before);
    let cards = market.call("host", "provide cards").stdout;
    let reasons = Vec::from_iter(cards.lines().filter(|line| line.contains("is held back")));
    assert!(matches!(reasons[..], [one] if one.contains("paper-0")), "{reasons:?}");

    // An offer lasts for 90 s, and is renewed every 28 s or a little later.
    let first_expiry = Instant::now() + Duration::from_secs(55);
    host.stop();
    until("the withdrawals", || (page("offers?") == 0).then_some(()));
    assert!(Instant::now() < first_expiry, "the offers have only expired");
    market.kubectl("delete --raw '/api/v1/nodes?labelSelector=pool%3Dpaper' >/dev/null");
}

#[test]
#[ignore = "needs a cluster: run scripts/wider-tests"]
fn no_server_no_rights_and_an_unknown_label_are_each_explained() {
    let market = Market::for_cluster();
    let refused = |kubeconfig: &str, flags: &str, why: &str| {
        market
            .spawn_cluster(kubeconfig, &format!("{PRICE} {flags}"))
            .finish()
            .assert_refused(1, why);
    };
    let (own, gate) = (rig("KUBECONFIG"), Gate::to_api_server(&market));
    gate.shut(true);
    refused(&gate.kubeconfig, "", "cannot reach the Kubernetes API server at https://127.0.0.1:");
    refused("missing.yaml", "", "no kubeconfig can be read");
    refused(&own, "--context other", "cannot use the kubeconfig");
    refused(
        &own,
        "--namespace default",
        "may not create pods in default, delete pods in default, get pods/exec",
    );
    refused(&own, "--selector pol=real", "none has `pol=real`; the nearest is `pool=real`");
    let manifest = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/kubernetes/provider.yaml");
    market.kubectl(&format!(
        "--namespace gpumart --warnings-as-errors apply --dry-run=server -f '{manifest}'"
    ));
    refused(&own, "--selector 'a b'", "Kubernetes refuses");
    refused(&own, "--oci-runtime kata", "RuntimeClass \"kata\" not found");
    market.kubectl("label node rig nvidia.com/gpu.memory-");
    refused(&own, "", "Node rig: it has no label nvidia.com/gpu.memory");
    market.kubectl("label node rig nvidia.com/gpu.memory=81559");
}
