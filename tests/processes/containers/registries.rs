//! Images from a registry that behaves as Docker Hub does, and what an image asks of a card.
//!
//! Each test has its own image, since an engine keeps parts of one that it has pulled.

use base64::{Engine, prelude::BASE64_STANDARD};
use reqwest::Method;
use serde_json::json;

use super::*;
use crate::{agent::request, harness::until};

/// Sets the knobs of one of the hub's namespaces, and gives its counts.
fn hub(namespace: &str, knobs: &str) -> Value {
    let url = format!("http://{}/control/{namespace}?{knobs}", rig("HUB"));
    request(Method::GET, &url, &[], "").json(200)
}

fn run(market: &Market, image: &str) -> Exit {
    market.call("buyer", &format!("run --json {SLICE} --no-upload --image {image} -- true"))
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_job_goes_only_to_a_card_that_can_run_its_image() {
    let market = Market::start();
    let mut machine = crate::driver::machine(&["NVIDIA B200"], &[]);
    (machine.cuda, machine.cards[0].capability) = (12_080, (10, 0));
    "GPU-01000100-0000-0000-0000-000000000000".clone_into(&mut machine.cards[0].uuid);
    let host = crate::driver::Rig::new(&market, "host", &machine);
    host.install_toolkit(&toolkit::recorded("1.20.0"));
    let _daemon = host.sell_containers("");
    market.json("buyer", "wallet fund 100");
    let run = |name, more| {
        market.call("buyer", &format!("run --no-upload --image {} {more} -- true", image(name)))
    };
    for (name, why) in [
        ("arm-only", "the image is built only for arm64"),
        ("cuda-13", "the image needs a driver for CUDA 13.0 or later"),
        ("cuda-12.4", "has no kernels for compute capability 10.0 or later"),
    ] {
        run(name, "").assert_refused(125, why);
    }
    assert_eq!(market.json("buyer", "wallet")["free"], "100.00");
    run("cuda-13", "--no-image-check").output();

    market.write("task.yaml", "resources:\n  accelerators: B200\nrun: python train.py\n");
    market.await_free("", 1);
    // There is no Docker Hub here, so the pull fails.
    let exit = market.call("buyer", "run task.yaml --offline --name default");
    assert!(text(&market.lease("default")["image"]).contains("cuda12.8"), "{exit:?}");
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_listed_registrys_fault_is_free_and_the_job_goes_on_to_a_host_with_a_mirror() {
    let listed = format!("--allow-image {}/*", rig("HUB"));
    let (market, _cheap) = selling(&listed);
    let name = format!("{}/failing/hub-a", rig("HUB"));
    for knobs in ["token=503", "token=0&cdn=403"] {
        hub("failing", knobs);
        let receipt = run(&market, &name).json(125);
        assert_eq!(
            json!([receipt["end_reason"], receipt["charged"]]),
            json!(["provider_failed", "0.00"])
        );
        market.assert_on_chain(&receipt);
        until("its slice", || (market.offers(SLICE)[0]["available"] == 2).then_some(()));
    }

    // A new buyer has no grudge against the cheaper host.
    let mirror = format!("{listed} --registry-mirror {0}={0}/mirror", rig("HUB"));
    let dear = market.provide("dear", &host_flags(&mirror).replace("--price 36", "--price 72"));
    market.json("new", "wallet fund 10");
    let line = format!("run --json {SLICE} --no-upload --image {name} -- true");
    let exit = market.call("new", &line);
    assert!(exit.stderr.contains("that host has failed, and cost nothing"), "{exit:?}");
    assert_eq!(exit.json(0)["provider"], dear.ready["peer_id"]);
    assert_eq!(market.json("new", "costs")[0]["charged"], exit.json(0)["charged"]);
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_buyers_own_registry_waives_nothing_by_failing() {
    let (market, _host) = selling("");
    hub("own", "token=503");
    let receipt = run(&market, &format!("{}/own/hub-a", rig("HUB"))).json(125);
    assert_eq!(json!([receipt["end_reason"], receipt["charged"]]), json!(["bad_image", "0.01"]));
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn an_operators_login_lifts_a_rate_limit_and_opens_no_private_image() {
    let market = Market::start();
    let auth = json!({ "auth": BASE64_STANDARD.encode("tester:open-sesame") });
    market.write(
        "config.json",
        json!({ "auths": { rig("HUB"): auth, rig("PRIVATE_REGISTRY"): auth } }).to_string(),
    );
    let _host = market.provide("host", &host_flags("--registry-login config.json"));
    market.json("buyer", "wallet fund 100");
    hub("limited", "login=1");
    run(&market, &format!("{}/limited/hub-b", rig("HUB"))).json(0);
    assert!(hub("limited", "")["with_login"].as_u64() > Some(0));
    // A login that has expired is no fault of the buyer's.
    let expired = json!({ "auths": { rig("HUB"): { "username": "tester", "password": "old" } } });
    let logins = market.read("config.json");
    market.write("config.json", expired.to_string());
    run(&market, &format!("{}/open/busybox", rig("HUB"))).json(0);
    market.write("config.json", logins);
    let private = run(&market, &format!("{}/private", rig("PRIVATE_REGISTRY")));
    assert_eq!(private.json(125)["end_reason"], "bad_image");
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_pull_that_moves_is_given_its_time_and_a_host_too_slow_for_an_image_is_not_paid() {
    let limits = format!("--pull-deadline 10s --pull-limit 40s --allow-image {}/*", rig("HUB"));
    let (market, host) = selling(&limits);
    // It takes 16 s or more. The next is eight times as large.
    hub("slow", "rate=500000");
    let receipt = run(&market, &format!("{}/slow/hub-8m", rig("HUB"))).json(0);
    assert!(receipt["seconds"].as_u64() < Some(16), "the pull was billed: {receipt}");
    let sent = market.transactions_of(&host);
    run(&market, &format!("{}/slow/hub-64m", rig("HUB")))
        .assert_refused(125, "this host would take about");
    assert_eq!(market.transactions_of(&host), sent);
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn the_image_cache_counts_an_image_as_it_is_unpacked() {
    // Each is 1 MB to pull, and 28 MB on disk.
    let (market, _host) = selling("--image-cache 40MiB");
    for name in ["airy-a", "airy-b"] {
        run(&market, &image(name)).json(0);
        let kept =
            market.shell("docker images --format '{{.Repository}}' | grep -o 'airy-.'").finish();
        assert_eq!(kept.output().trim(), name);
    }
}
