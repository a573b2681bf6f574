//! Jobs whose data, checkpoints and outputs are in a real S3 server.

use rustix::process::Signal;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{far::*, *};
use crate::harness::{noise, until};

fn with_keys() -> (Market, Daemon) {
    let (mut market, host) = selling("--internet");
    market.give_keys("owner");
    (market, host)
}

fn sha256(content: &[u8]) -> String {
    alloy_primitives::hex::encode(Sha256::digest(content))
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_job_loses_its_host_and_goes_on_elsewhere_from_the_bucket_with_no_key_on_either() {
    let ((market, first), bucket) = (with_keys(), Bucket::make("training"));
    bucket.put("set/a/rows", noise(40 << 20));
    bucket.put("set/labels", "cat dog");
    let script = "mkdir -p state; env >env; cat /data/labels >labels; sha256sum /data/a/rows >sum
        [ ! -e state/step ] || { cmp state/model /data/a/rows && cp state/step resumed; exit; }
        cp /data/a/rows state/model; echo 1 >state/step; echo saved; until [ -e go ]; do sleep 0.1; done
        echo 2 >state/step; sleep 999";
    let flags = "--name it --data s3://training/set:/data --out s3://training/out --patience 5s \
                 --checkpoint state --checkpoint-to s3://training/saves --checkpoint-every 1s -d";
    let lease = market.script(flags, script).finish().json(0);
    let index = || {
        let key = bucket.keys().into_iter().find(|it| it.ends_with("gpumart-checkpoint.json"))?;
        bucket.get(&key)
    };
    let earlier =
        until("a checkpoint", || index().filter(|it| it.windows(4).any(|it| it == b"step")));

    // The second save is made while the buyer's machine sleeps.
    market.signal_engine("buyer", Signal::KILL);
    market.write(&market.at_host(&lease, "work/go"), "");
    until("the next checkpoint", || index().filter(|it| *it != earlier));
    let engines_view = "docker inspect $(docker ps -q) >inspected";
    market.shell(engines_view).finish();
    assert_eq!(market.files_holding("host inspected", SECRET), "");
    assert_ne!(market.files_holding("host", "X-Amz-Signature"), "");
    drop(first);

    let second = market.provide("second", &host_flags("--internet"));
    let ended = market.call("buyer", "attach --json it").json(0);
    assert_eq!(ended["provider"], second.ready["peer_id"]);
    let names = ["env", "labels", "resumed", "state/model", "state/step", "sum"];
    assert_eq!(bucket.keys()[..6], names.map(|it| format!("out/{it}")));
    assert_eq!(bucket.keys()[6..], ["set/a/rows", "set/labels"]);
    let saved =
        |name: &str| String::from_utf8(bucket.get(&format!("out/{name}")).unwrap()).unwrap();
    assert_eq!([saved("resumed"), saved("labels")], ["2\n", "cat dog"]);
    assert!(saved("sum").starts_with(&sha256(&noise(40 << 20))));
    assert_eq!(market.files_holding("host second", SECRET), "");
    assert!(!market.path("buyer/buyer/checkpoints").read_dir().is_ok_and(|it| it.count() > 0));
    market.shell(&format!("docker rm -f gpumart-{}", text(&lease["lease"]))).finish();
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_failed_job_leaves_its_checkpoint_for_cp_and_outputs_replace_nothing() {
    let ((market, _host), bucket) = (with_keys(), Bucket::make("results"));
    bucket.put("out/notes", "mine");
    let flags = "--name box --out s3://results/out \
                 --checkpoint state --checkpoint-to s3://results/saves --checkpoint-every 1s";
    let script = "mkdir -p state/a; echo 7 >state/a/step; chmod 755 state/a/step; echo job >notes; : >'odd #name?'
        head -c 70000000 /dev/urandom >big; sha256sum big >sum
        until [ -e go ]; do sleep 0.1; done; exit 3";
    // One of the large file's parts is lost on its way.
    spoil(S3, "results/out/big", "cut", 1);
    let run = market.script(flags, script);
    until("a checkpoint", || bucket.keys().into_iter().find(|it| it.ends_with(".json")));
    market.write(&market.at_host(&market.lease("box"), "work/go"), "");
    let ended = run.finish().json(3);
    let saved = |name: &str| {
        bucket.get(&format!("out/{name}")).unwrap_or_else(|| panic!("{name}: {:?}", bucket.keys()))
    };
    assert!(saved("sum").starts_with(sha256(&saved("big")).as_bytes()));
    assert_eq!(seen(S3, "results/out/big"), 3);
    assert_eq!(saved("notes"), b"mine");
    assert_eq!(saved(&format!("notes.{}", text(&ended["lease"]))), b"job\n");
    assert!(bucket.keys().contains(&"out/odd #name?".into()));

    market.json("buyer", &format!("cp {} back", text(&ended["checkpoint"])));
    assert_eq!(market.read("back/a/step"), b"7\n");
    market.shell("test -x back/a/step").finish().output();
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn skypilots_mounts_are_copied_in_and_written_back_as_the_job_runs() {
    let ((mut market, _host), bucket) = (with_keys(), Bucket::make("mounted"));
    let named = Bucket::make("by-name");
    bucket.put("given", "given");
    bucket.put("spare", "spare");
    let task = format!(
        "file_mounts:
  /copy: {{source: 's3://mounted', mode: COPY}}
  /live: {{source: 's3://mounted'}}
  ~/saves: {{name: by-name, mode: MOUNT_CACHED}}
  /one: s3://mounted/given
  web.txt: {SITE}/hello
run: |
  cat /copy/given /live/given /one web.txt >seen
  echo no >/copy/kept-here; echo 1 >/live/old; rm /live/spare; echo 1 >~/saves/a
  until [ -e go ]; do sleep 0.1; done
  echo again >/live/spare; until [ -e on ]; do sleep 0.1; done
  rm /live/old /live/spare; echo 2 >/live/new"
    );
    market.write("task.yaml", task);
    let line = format!("run task.yaml --json {SLICE} --image {} --name box", image("busybox"));
    let run = market.spawn("buyer", &format!("{line} --out out --checkpoint-every 1s"));
    until("a write-back", || bucket.get("old").and(named.get("a")));
    market.exec("buyer", "touch /work/go").output();
    until("another", || bucket.get("spare").filter(|it| it == b"again\n"));
    market.write(&market.at_host(&market.lease("box"), "work/on"), "");
    run.finish().json(0);
    assert_eq!(market.read("out/seen"), b"givengivengivenhello");
    // Only what the job itself made is ever deleted.
    assert_eq!(bucket.keys(), ["given", "new", "spare"]);

    market.give_keys("reader");
    let exit =
        market.script("--data s3://mounted:./live:rw --out read", "echo 3 >live/new").finish();
    assert!(exit.stderr.contains("you may not write to it"), "{exit:?}");
    assert_eq!(
        (market.read("read/live/new"), bucket.get("new")),
        (b"3\n".into(), Some(b"2\n".into()))
    );
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn write_back_sends_what_the_job_changed_and_no_more_and_its_failure_loses_no_output() {
    let ((market, _host), bucket) = (with_keys(), Bucket::make("exact"));
    for key in ["a/same", "b/folder/inner", "c/given"] {
        bucket.put(key, "old");
    }
    market.write("project/a/local", "mine");
    let task = "workdir: project
file_mounts:
  /b: {source: 's3://exact/b'}
  a: {source: 's3://exact/a'}
  /c: {source: 's3://exact/c', config: {mount: {read_only: true}}}
run: |
  touch -r a/same /tmp/time; printf new >a/same; touch -r /tmp/time a/same
  rm -r /b/folder; echo file >/b/folder; echo 1 >/c/new; echo done >result";
    market.write("task.yaml", task);
    let line = format!("run task.yaml {SLICE} --image {} --out out", image("busybox"));
    // This server cannot have an object with the name of a folder.
    market.call("buyer", &line).assert_refused(125, "cannot write back to s3://exact/b");
    assert_eq!(market.read("out/result"), b"done\n");
    assert_eq!(bucket.keys(), ["a/same", "b/folder/inner", "c/given"]);
    assert_eq!(bucket.get("a/same").unwrap(), b"new");
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn what_is_missing_or_forbidden_is_found_before_paying() {
    let ((mut market, _host), bucket) = (with_keys(), Bucket::make("guarded"));
    bucket.put("there", "yes");
    let refused = |market: &Market, flags: &str, cause: &str| {
        market.script(flags, "true").finish().assert_refused(125, cause);
    };
    for (flags, cause) in [
        ("--data s3://guarded/missing", "there is nothing at s3://guarded/missing"),
        ("--data s3://no-such-bucket", "there is no such bucket"),
        ("--out s3://no-such-bucket/out", "there is no such bucket"),
        ("--out s3:/guarded", "two slashes"),
        (&format!("--data {SITE}/missing"), "404"),
        ("--data http://10.9.8.7:8080/hello", "a private address"),
        ("--data hf://nobody/nothing", "it does not exist"),
    ] {
        refused(&market, flags, cause);
    }
    market.give_keys("reader");
    refused(&market, "--out s3://guarded/out", "cannot write to the bucket");
    market.give_keys("stranger");
    refused(&market, "--data s3://guarded/there", "InvalidAccessKeyId");
    market.write("user/.aws/credentials", "");
    refused(&market, "--data s3://guarded/there", "it is not public");
    assert_eq!(market.json("host", "provide leases")["leases"], json!([]));
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_spoiled_transfer_is_tried_again_or_named_and_leaves_no_half_of_a_file() {
    let ((market, host), bucket) = (with_keys(), Bucket::make("spoiled"));
    let content = noise(3 << 20);
    let check = format!("echo '{}  rows' | sha256sum -c", sha256(&content));
    for fault in ["expire", "cut"] {
        bucket.put(&format!("{fault}/rows"), &content);
        spoil(S3, &format!("spoiled/{fault}"), fault, 2);
        market.script(&format!("--data s3://spoiled/{fault}/rows"), &check).finish().json(0);
        assert_eq!(seen(S3, &format!("spoiled/{fault}")), 3);
    }

    let wrong = format!("--no-restart --data '{SITE}/hello#sha256={}'", sha256(b"other"));
    let exit = market.script(&wrong, "echo begun").finish();
    assert!(exit.code == Some(125) && exit.stderr.contains("the wrong hash"), "{exit:?}");
    assert_eq!(market.shell("find host -name hello").finish().output(), "");
    let small = market.script("--disk 1MiB --data s3://spoiled/cut", "true");
    small.finish().assert_refused(125, "--disk");

    bucket.put("stall/rows", &content);
    spoil(S3, "spoiled/stall", "stall", 1);
    let run = market.script("--data s3://spoiled/stall/rows", &check);
    until("the transfer", || (seen(S3, "spoiled/stall") == 1).then_some(()));
    let lease = market.json("host", "provide leases")["leases"][0].take();
    drop(host);
    assert!(!market.path(&market.at_host(&lease, "work/rows")).exists());
    spoil(S3, "spoiled/stall", "none", 0);
    let _host = market.provide("host", &host_flags("--internet"));
    run.finish().json(0);
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_git_workdir_is_checked_out_at_its_ref() {
    let (market, _host) = selling("");
    let make = "git init -q repo; cd repo; save() { echo $1 >version; git add .
        git -c user.name=test -c user.email=test@example.org commit -qm $1; git tag $1; }
        save v1; save v2";
    market.shell(make).finish().output();
    let run = |reference: &str| {
        let source =
            format!("{{url: 'file://{}', ref: {reference}}}", market.path("repo").display());
        market.write("task.yaml", format!("workdir: {source}\nrun: cp version seen"));
        let flags = format!("{SLICE} --image {} --offline --out out", image("busybox"));
        market.call("buyer", &format!("run task.yaml --json {flags}"))
    };
    run("v1").json(0);
    assert_eq!(market.read("out/seen"), b"v1\n");
    run("v3").assert_refused(125, "cannot check out");
}
