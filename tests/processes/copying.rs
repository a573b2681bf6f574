//! `cp`, and taking up a work folder. A WASI job's folder serves, so no engine is needed.

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
};

use reqwest::Method;
use serde_json::{Value, json};

use crate::{
    agent::Agent,
    harness::{Daemon, Market, ONE_SLICED_H100, noise, program, until},
};

fn with_a_box(flags: &str) -> (Market, Daemon, Value) {
    let (market, host) = Market::selling(ONE_SLICED_H100);
    let lease = market.run("sleep", &format!("-d --name box {flags} -- 999")).finish().json(0);
    (market, host, lease)
}

#[test]
fn folders_go_both_ways_whole_and_a_second_copy_sends_nothing() {
    let (market, _host, _) = with_a_box("");
    market.write("data/deep/big.bin", noise(3_000_000));
    market.write("data/go 50% é.sh", "#!/bin/sh");
    market.write("data/empty", "");
    fs::set_permissions(market.path("data/go 50% é.sh"), fs::Permissions::from_mode(0o755))
        .unwrap();
    let cp = |line: &str| {
        let copied = market.json("buyer", &format!("cp {line}"));
        json!([copied["files"], copied["bytes"], copied["resumed_bytes"]])
    };
    for line in ["data box:", "box:data back/"] {
        assert_eq!(
            (cp(line), cp(line)),
            (json!([3, 3_000_009, 0]), json!([3, 3_000_009, 3_000_009]))
        );
    }
    assert!(market.read("back/data/deep/big.bin") == noise(3_000_000));
    assert_ne!(
        fs::metadata(market.path("back/data/go 50% é.sh")).unwrap().permissions().mode() & 0o100,
        0
    );

    // A copy under a new name is resumed, and not nested. Any other folder is copied into.
    for line in ["data box:input", "box:input renamed-folder"] {
        cp(line);
        assert_eq!(cp(line), json!([3, 3_000_009, 3_000_009]));
    }
    cp("data/deep box:input");
    cp("data/deep/. box:flat/");
    cp("box:flat/. back");
    assert!(market.path("back/big.bin").exists() && market.path("renamed-folder/deep").exists());

    // The same length is not the same file.
    market.write("other", "#!/bin/XX");
    cp("other 'box:data/go 50% é.sh'");
    cp("other box:data");
    cp("'box:data/go 50% é.sh' box:data/other back/data");
    cp("box:data/other renamed");
    for name in ["back/data/go 50% é.sh", "back/data/other", "renamed"] {
        assert_eq!(market.read(name), b"#!/bin/XX", "{name}");
    }
}

#[test]
fn a_copy_that_was_killed_resumes_and_a_wrong_start_is_sent_again() {
    let (market, _host, lease) = with_a_box("");
    let content = noise(48 << 20);
    market.write("big", &content);
    let draft = market.at_host(&lease, "drafts/big");
    let begun = |name: &str| {
        fs::metadata(market.path(name)).is_ok_and(|it| it.blocks() * 512 > 3 << 20).then_some(())
    };
    let resumed = |line| market.json("buyer", line)["resumed_bytes"].as_u64().unwrap();

    let sending = market.spawn("buyer", "cp big box:");
    until("a part of the upload", || begun(&draft).or(begun(&market.at_host(&lease, "work/big"))));
    drop(sending);
    assert!(resumed("cp big box:") > 1 << 20);
    assert!(market.read(&market.at_host(&lease, "work/big")) == content);

    let fetching = market.spawn("buyer", "cp box:big back/");
    until("a part of the download", || {
        begun(fs::read_dir(market.path("back")).ok()?.next()?.ok()?.path().to_str()?)
    });
    drop(fetching);
    assert!(resumed("cp box:big back/") > 1 << 20);
    assert!(market.read("back/big") == content);
    assert_eq!(fs::read_dir(market.path("back")).unwrap().count(), 1);

    let other = Vec::from_iter(content[..2 << 20].iter().map(|byte| !byte));
    market.write("other", &other);
    market.write(&market.at_host(&lease, "drafts/other"), &content[..2 << 20]);
    assert_eq!(resumed("cp other box:"), 0);
    assert!(market.read(&market.at_host(&lease, "work/other")) == other);
}

#[test]
fn paths_links_and_sizes_that_leave_the_folder_are_refused() {
    let (market, _host, lease) = with_a_box("--disk 1MiB");
    market.write("project/kept", "fine");
    market.write("large", noise(2 << 20));
    market.write("half", noise(600_000));
    symlink("../buyer/buyer/wallet.key", market.path("project/key")).unwrap();
    symlink(market.path("host/provider"), market.path(&market.at_host(&lease, "work/up"))).unwrap();
    market.json("buyer", "cp half box:");
    // A link goes as it is, and what it leads to stays here.
    assert!(
        market
            .call("buyer", "cp project box:")
            .stderr
            .contains("key: what these lead to is not in the upload")
    );
    for (line, cause) in [
        ("large box:../large", "not a plain path"),
        ("box:a/../../x .", "not a plain path"),
        ("box:/etc/passwd .", "is absolute"),
        ("large box:", "over the lease's disk of 1 MiB"),
        ("half box:second", "limited to 1 MiB"),
        ("box:up/wallet.key stolen", "the lease has no up/wallet.key"),
        ("box:up stolen", "not copied: 1 links that lead outside"),
        ("project/kept box:up/planted", "cannot upload up/planted"),
        ("buyer/buyer/wallet.key box:", "gpumart keeps keys there"),
        ("half project/../half box:", "would both be copied"),
        ("box:nothing .", "the lease has no nothing"),
        ("large half", "LEASE:PATH"),
    ] {
        market.call("buyer", &format!("cp {line}")).assert_refused(1, cause);
    }
    for name in
        ["stolen/wallet.key", "host/provider/planted", &market.at_host(&lease, "work/project/key")]
    {
        assert!(!market.path(name).exists(), "{name}");
    }
    assert_eq!(market.json("buyer", "ps")[0]["state"], "running");
}

#[test]
fn the_provider_checks_what_any_client_sends() {
    let agent = Agent::start();
    let mut order = agent.order("sleep", 40);
    order["job"]["args"] = json!(["999"]);
    let lease = agent.lease(&order);
    let hash = "0".repeat(32);
    for (method, route, body, status, code) in [
        (Method::PUT, "/transfers/..%2Fspec.json", &*hash, 400, "bad_path"),
        (Method::PUT, "/transfers/%2Fetc%2Fx", &hash, 400, "bad_path"),
        (Method::GET, "/transfers/..%2Fspec.json", "", 400, "bad_path"),
        (Method::GET, "/files?under=..", "", 400, "bad_parameter"),
        (Method::POST, "/batch", "\0\x01\0\0\0\0\x09", 400, "bad_frame"),
        (Method::POST, "/batch", "\0\x01\0", 408, "interrupted"),
        (Method::GET, "/chunks/..%2Fspec.json", "", 400, "bad_path"),
        (Method::PUT, "/transfers/a", "short", 400, "bad_upload"),
        (Method::PUT, "/transfers/a", &hash, 409, "mismatch"),
        (Method::PUT, "/transfers/a?offset=5", &hash, 409, "bad_offset"),
        (Method::PUT, "/transfers/a?offset=18446744073709551615", &hash, 413, "oversized"),
        (
            Method::POST,
            "/take",
            &json!({ "lease": lease["id"], "token": "guess" }).to_string(),
            404,
            "not_found",
        ),
        (
            Method::POST,
            "/take",
            &json!({ "lease": lease["id"], "token": lease["token"] }).to_string(),
            409,
            "not_ended",
        ),
        (Method::POST, "/exec", "{}", 409, "no_container"),
        (Method::GET, "/ports/80", "", 426, "upgrade_required"),
    ] {
        assert_eq!(agent.call(&lease, method, route, None, body).refusal(status), code, "{route}");
    }
    assert_eq!(agent.call(&lease, Method::GET, "/files", None, "").json(200)["items"], json!([]));
}

#[test]
fn a_new_lease_takes_up_an_ended_ones_folder_on_its_host() {
    let (market, _host, lease) = with_a_box("");
    let _cheaper = market.provide("other", "--simulate H100 --mig --price 0.70");
    market.write("state", "epoch 3");
    market.json("buyer", "cp state box:");
    let resume =
        format!("run '{}' --vram 1GB --resume box -d --name next -- 999", program("sleep"));
    market.call("buyer", &resume).assert_refused(125, "has not ended");

    market.json("buyer", "down box");
    assert_eq!(market.json("buyer", &resume)["provider"], lease["provider"]);
    market.json("buyer", "cp next:state back");
    assert_eq!(market.read("back"), b"epoch 3");
    market.call("buyer", &resume.replace("next", "third")).assert_refused(125, "no longer kept");
}
