//! Leases as pods, on the real cluster of `scripts/with-engine kubernetes`. Each daemon has only
//! the rights of the shipped manifest. The tests take turns, since they share its four cards.

mod claims;
mod faults;
mod gate;
mod listing;
mod proofs;

use serde_json::json;

use super::*;
use crate::harness::{noise, until};

const PRICE: &str = "--price 36";

impl Market {
    fn for_cluster() -> Self {
        crate::turns::run_alone();
        let market = Self::start();
        market.json("buyer", "wallet fund 100");
        market
    }

    fn kubectl(&self, line: &str) -> String {
        self.shell(&format!("kubectl --namespace gpumart-leases {line}"))
            .finish()
            .output()
            .to_owned()
    }

    fn spawn_cluster(&self, kubeconfig: &str, flags: &str) -> Process {
        let line =
            format!("provide --json --kubernetes --helper-image {} {flags}", image("busybox"));
        let mut command = self.command("host", &line);
        command.env("KUBECONFIG", kubeconfig);
        Process::spawn(command, self.scratch.path())
    }

    fn sell_cluster(&self, kubeconfig: &str) -> Daemon {
        Daemon::start(self.spawn_cluster(kubeconfig, &format!("{PRICE} --selector pool=real")))
    }

    fn in_pod(&self, flags: &str, script: &str) -> Process {
        let (image, script) = (image("busybox"), quoted(script));
        self.spawn(
            "buyer",
            &format!("run --json --gpu H100 --no-upload --image {image} {flags} -- sh -c {script}"),
        )
    }

    fn until_free(&self, cards: u64) {
        let free = || self.offers("").iter().filter_map(|it| it["available"].as_u64()).sum::<u64>();
        until("the offers", || (free() == cards).then_some(()));
    }

    #[track_caller]
    fn assert_nothing_is_left(&self) {
        assert_eq!(self.kubectl("get pods,secrets,networkpolicies -l gpumart/lease -o name"), "");
    }
}

#[test]
#[ignore = "needs a cluster: run scripts/wider-tests"]
fn a_pod_is_reached_by_the_ordinary_commands_is_confined_and_is_paid() {
    let market = Market::for_cluster();
    let _host = market.sell_cluster(&rig("KUBECONFIG"));
    market.write("project/input", "uploaded");
    market.write("big", noise(20 << 20));
    let script = quoted("cat input; echo $TOKEN >&2; echo made >output; exec httpd -f -p 8080");
    let (login, private) =
        ("GPUMART_REGISTRY_PASSWORD", format!("{}/private", rig("PRIVATE_REGISTRY")));
    let line = format!(
        "run --json --gpu H100:2 --workdir project --image {private} --secret TOKEN=swordfish"
    );
    let mut run = market.command(
        "buyer",
        &format!("{line} --registry-user tester -d --name box -- sh -c {script}"),
    );
    run.env(login, "open-sesame");
    let lease = Process::spawn(run, market.scratch.path()).finish().json(0);
    let mut logs = market.spawn("buyer", "logs -f box");
    logs.expect("uploaded");
    logs.expect("***");
    market.until_free(2);

    let facts = "id -u; grep CapEff /proc/self/status; ls /var/run/secrets 2>/dev/null; touch ~/mine; echo $TOKEN";
    assert_eq!(
        market.exec("buyer", facts).output(),
        "1000\nCapEff:\t0000000000000000\nswordfish\n"
    );
    let all = market.kubectl(&format!(
        "get pods,networkpolicies -l gpumart/lease={} -o json",
        text(&lease["lease"])
    ));
    let [pod, policy] =
        &serde_json::from_str::<Value>(&all).unwrap()["items"].as_array().unwrap().clone()[..]
    else {
        panic!("{all}")
    };
    assert_eq!(pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"], "2");
    assert_eq!(
        policy["spec"]["egress"],
        json!([{ "to": [{ "podSelector": policy["spec"]["podSelector"] }] }])
    );
    assert!(!all.contains("swordfish"));

    market.json("buyer", "cp big box:");
    market.json("buyer", "cp box:big back");
    assert!(market.read("back") == market.read("big"));
    let mut forward = market.spawn("buyer", "forward --json box 0:8080");
    let url =
        serde_json::from_str::<Value>(&forward.first_line()).unwrap()["ports"][0]["url"].clone();
    assert_eq!(
        market.shell(&format!("curl -sS {}/output", text(&url))).finish().output(),
        "made\n"
    );
    assert_eq!(market.call("buyer", "ssh box -- cat output").output(), "made\n");

    market.assert_billed(&market.json("buyer", "down box"));
    market.assert_nothing_is_left();
    market.json("buyer", "cp box:output kept");
    assert_eq!(market.read("kept"), b"made\n");
    // The node still has the image.
    let refused = market.call("buyer", &format!("{line} -- true")).json(125);
    assert_eq!(refused["end_reason"], "bad_image");
}

#[test]
#[ignore = "needs a cluster with AMD's cards: run scripts/slow-tests amd"]
fn long_an_amd_pod_gets_its_own_nodes_and_not_nvidias_runtime() {
    let market = Market::for_cluster();
    let _host = market.sell_cluster(&rig("KUBECONFIG"));
    let image = image("busybox");
    let refused = market.call("buyer", &format!("run --no-upload --image {image} -- true"));
    assert_eq!(refused.code, Some(125), "an image that may need CUDA was matched: {refused:?}");
    market.json("buyer", &format!("rent --gpu MI300X:2 --name box --image {image}"));
    market.until_free(2);
    let nodes = "test -r /dev/kfd -a -w /dev/kfd && ls /dev/dri | grep -c renderD";
    assert_eq!(market.exec("buyer", nodes).output(), "2\n");
    let pods: Value = serde_json::from_str(&market.kubectl("get pods -o json")).unwrap();
    let spec = &pods["items"][0]["spec"];
    assert_eq!(spec["containers"][0]["resources"]["limits"]["amd.com/gpu"], "2");
    assert!(spec["runtimeClassName"].is_null(), "{spec}");
    market.assert_billed(&market.json("buyer", "down box"));
    market.assert_nothing_is_left();
}

#[test]
#[ignore = "needs a cluster: run scripts/wider-tests"]
fn two_pods_exchange_a_message_and_one_that_fails_ends_both() {
    let market = Market::for_cluster();
    let _host = market.sell_cluster(&rig("KUBECONFIG"));
    let task = json!({
        "num_nodes": 2, "file_mounts": { "/dataset": "data", "/etc/app/one": "data/a" },
        "resources": { "accelerators": "H100:2", "image_id": format!("docker:{}", image("busybox")) },
        "run": r#"
            [ "$(find /dataset -type f) $(cat /etc/app/one)" = "/dataset/a given" ] || exit 9
            if [ $SKYPILOT_NODE_RANK = 0 ]; then
              echo "from 0 of $SKYPILOT_NUM_NODES" | nc -l -p 7000 >heard
              cat
            else
              until echo "from 1, with $SKYPILOT_NUM_GPUS_PER_NODE" | nc $(echo "$SKYPILOT_NODE_IPS" | head -n 1) 7000; do sleep 0.2; done
            fi"#,
    });
    market.write("data/a", "given");
    market.write("task.yaml", task.to_string());
    let mut run = market.spawn("buyer", "run task.yaml --json --offline --out out");
    run.send("typed\n");
    let exit = run.finish();
    let receipt = exit.json(0);
    assert!(exit.stderr.contains("(rank 1) from 0 of 2\n"), "{}", exit.stderr);
    assert_eq!(
        (market.read("out/heard"), &receipt["count"]),
        (b"from 1, with 2\n".into(), &json!(4))
    );
    market.assert_billed(&receipt);

    market.until_free(4);
    market.in_pod("--nodes 5", "true").finish().assert_refused(125, "the most is 4");
    let failed =
        market.in_pod("--nodes 2", "[ $SKYPILOT_NODE_RANK = 0 ] && sleep 999; exit 7").finish();
    market.assert_billed(&failed.json(7));
    market.assert_nothing_is_left();
}
