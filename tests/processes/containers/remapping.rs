//! A container's root is not the host's, and an image reaches nothing of the host's.

use std::{fs, net::TcpListener, os::unix::fs::MetadataExt};

use serde_json::json;

use super::*;

fn remaps() -> bool {
    rig("ENGINE_KIND") != "docker-containerd"
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_remapped_job_has_its_device_its_copies_and_an_earlier_leases_files() {
    let (market, _host) = selling("");
    market.write("data/sub/given", "given");
    let lease = market.rent("buyer", "busybox", "");
    market.json("buyer", "cp data box:");
    let script = "head -c1 /dev/gpumart-* >made; echo more >>data/sub/given; stat -c %u made data/sub data/sub/given";
    assert_eq!(market.exec("buyer", script).output(), "0\n0\n0\n");
    let made = fs::metadata(market.path(&market.at_host(&lease, "work/made"))).unwrap();
    assert_eq!((made.len(), made.uid() != 0), (1, remaps()));
    market.json("buyer", "cp box:made .");
    market.json("buyer", "down box");

    let script = quoted("echo last >>data/sub/given && rm made && cat data/sub/given");
    let line =
        format!("run {SLICE} --resume box --no-upload --image {} -- sh -c {script}", image("user"));
    assert_eq!(market.call("buyer", &line).output(), "givenmore\nlast\n");
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_public_network_gets_containers_with_the_hosts_root_only_by_its_owners_choice() {
    let market = Market::start();
    let mut network = market.network();
    network.loopback_only = false;
    network.save(&market.path("public.toml")).unwrap();
    let provide = |home, more| {
        market.provide(
            home,
            &host_flags(&format!("--network public.toml --listen /ip4/127.0.0.1/tcp/0 {more}")),
        )
    };
    let has_containers = |host: &Daemon| host.ready["runtimes"][2] == "container";
    let host = provide("host", "");
    assert_eq!(has_containers(&host), remaps(), "{}", host.process.stderr());
    assert!(has_containers(&provide("bold", "--allow-host-root")));

    let doctor = market
        .call(
            "host",
            &format!(
                "doctor --json --network public.toml --engine '{}' --cdi-dir '{}'",
                rig("ENGINE"),
                rig("CDI")
            ),
        )
        .json(1);
    let engine =
        doctor["checks"].as_array().unwrap().iter().find(|it| it["name"] == "engine").unwrap();
    assert_eq!(
        engine["remedy"].as_str().is_some_and(|it| it.contains("userns-remap")),
        !remaps(),
        "{engine}"
    );
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn an_image_gets_neither_roots_login_nor_a_call_to_the_hosts_network() {
    let (market, _host) = selling("");
    // The rig's image names this address.
    let private = TcpListener::bind("127.0.0.1:5099").unwrap();
    private.set_nonblocking(true).unwrap();
    for (name, why) in [
        (format!("{}/private", rig("PRIVATE_REGISTRY")), "needs a login"),
        (image("elsewhere"), "outside its registry"),
    ] {
        let receipt = market
            .call("buyer", &format!("run --json {SLICE} --no-upload --image {name} -- true"))
            .json(125);
        assert!(
            receipt["end_reason"] == "bad_image" && text(&receipt["detail"]).contains(why),
            "{receipt}"
        );
    }
    assert!(private.accept().is_err());
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn an_image_that_cannot_start_is_its_buyers_fault() {
    // The operator has listed the registry, so that its own failures would be free.
    let (market, _host) = selling(&format!("--allow-image {}/*", rig("REGISTRY")));
    let ends = ["bad-user", "bad-volume", "bad-workdir", "bad-layer"].map(|name| {
        let receipt = market
            .call("buyer", &format!("run --json {SLICE} --no-upload --image {}", image(name)))
            .json(125);
        market.assert_cleared(&receipt);
        json!([name, receipt["end_reason"], receipt["charged"], receipt["detail"]])
    });
    assert!(ends.iter().all(|it| it[1] == "bad_image" && it[2] == "0.01"), "{}", json!(ends));
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_job_preallocates_what_nccl_needs_and_no_whole_disk() {
    let (market, _host) = selling("");
    let python = quoted(
        "import ctypes; fd = lambda name: __import__('os').open(name, 66); size = ctypes.c_long; \
         print('gives', *(ctypes.CDLL(None).fallocate(fd(name), 0, size(0), size(mib << 20)) for name, mib in [('/dev/shm/nccl', 10), ('/tmp/f', 257)]))",
    );
    let line = format!("run {SLICE} --no-upload --image {} -- python3 -c {python}", image("tools"));
    assert_eq!(market.call("buyer", &line).output(), "gives 0 -1\n");
}
