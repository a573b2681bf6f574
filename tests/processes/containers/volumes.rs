//! Volumes, and boxes that are stopped into them.

use std::time::Instant;

use rustix::process::Signal;
use serde_json::json;

use super::*;
use crate::harness::{until, usdc};

/// A GB costs 0.01 a second.
const DEAR: &str = "--storage-price 864";
const SURVEY: &str = "cd /; find etc/mine root/* opt data work bin/ln bin/vi -exec stat -c '%N %F %a %u %h %s' {} + 2>&1 \
                      | grep -v directory\\ [0-9] | sort; cat root/.profile work/notes; echo $PLAIN $HIDDEN";

impl Market {
    fn volume(&self, name: &str) -> Value {
        let all = self.json("buyer", "volumes");
        all.as_array().unwrap().iter().find(|it| it["name"] == name).cloned().unwrap_or_default()
    }

    fn said(&self, flags: &str, script: &str) -> String {
        let exit = self.script(flags, script).finish();
        assert_eq!(exit.code, Some(0), "{exit:?}");
        exit.stderr
    }

    /// The receipt of an ended lease, from its row in the ledger's listing.
    fn storage_cost(&self) -> u64 {
        let costs = self.json("buyer", "costs --by gpu");
        let rows = costs["rows"].as_array().or(costs.as_array()).unwrap();
        usdc(&rows.iter().find(|it| it.to_string().contains("storage")).unwrap()["charged"])
    }
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_stopped_box_comes_back_whole_after_its_host_restarts_and_its_storage_is_billed() {
    let (market, host) = selling(DEAR);
    market.write("upload/input", "given");
    market.rent("buyer", "busybox", "--workdir upload -e PLAIN=1 --secret HIDDEN=2 -- sleep 999");
    let work = "mkdir -p /root /opt/env/bin /data; echo alias >/root/.profile; echo 1 >notes; rm /bin/vi
        head -c 30000000 /dev/urandom >/opt/env/lib; ln /opt/env/lib /opt/env/same; ln -s /bin/sh /opt/env/bin/python
        echo 1 >/etc/mine; chown 1234 /etc/mine; chmod 640 /etc/mine; touch /root/$(printf '\\377')
        (trap 'echo saved >/root/last; exit' TERM; while :; do sleep 0.1; done) >/dev/null 2>&1 &";
    market.exec("buyer", work).output();
    let sum = market.exec("buyer", "md5sum /opt/env/lib").stdout;
    let before = market.exec("buyer", SURVEY).stdout;

    let began = Instant::now();
    let stopped = market.json("buyer", "stop box --for 1h --budget 5");
    let made = Instant::now();
    assert_eq!((text(&stopped["state"]), stopped["size_mib"].as_u64()), ("stopped", Some(45)));
    market.await_free(SLICE, 2);
    market.exec("buyer", "true").assert_refused(125, "`box` is stopped");
    market.script("--name box", "true").finish().assert_refused(125, "a stopped box is named");
    drop(host);
    market.signal_engine("buyer", Signal::KILL);
    std::thread::sleep(std::time::Duration::from_secs(25));
    let _host = market.provide("host", &host_flags(DEAR));

    let least_s = made.elapsed().as_secs();
    market.json("buyer", "start box");
    assert_eq!(market.exec("buyer", "cat /root/last; rm /root/last").output(), "saved\n");
    assert_eq!(market.exec("buyer", SURVEY).stdout, before);
    assert_eq!(market.exec("buyer", "md5sum /opt/env/lib").stdout, sum);
    until("the volume's end", || market.volume("box").is_null().then_some(()));
    let cost = |seconds: u64| (seconds * 10_000 * 45).div_ceil(1024);
    let charged = market.storage_cost();
    assert!((least_s..=began.elapsed().as_secs() + 1).any(|it| cost(it) == charged), "{charged}");

    // What was restored is saved again, and `down` deletes a stopped box.
    market.json("buyer", "stop box --for 1h");
    market.json("buyer", "start box");
    assert_eq!(market.exec("buyer", SURVEY).stdout, before);
    let lease = market.json("buyer", "stop box --for 1h");
    market.assert_billed(&market.json("buyer", "down box"));
    until("its deletion", || {
        (!market.path(&market.at_host(&lease, "work")).exists()).then_some(())
    });
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_lapsed_box_says_so_can_be_fetched_and_moves_when_its_host_is_busy() {
    let (market, _host) = selling("--storage-price 8640");
    market.rent("buyer", "user", "");
    market
        .exec("buyer", "echo 1 >notes; echo 2 >/tmp/kept; echo 3 >/data/in-image-volume")
        .output();
    market.exec("buyer", "head -c 20000000 /dev/zero >first; ln first linked").output();
    market.call("buyer", "stop box").assert_refused(1, "its --budget has 10.00");
    market.json("buyer", "stop box --for 15s");
    assert!(market.call("buyer", "ps").stderr.contains("the disk of box `box` lapses in"));
    until("the lapse", || (market.volume("box")["state"] == "lapsed").then_some(()));
    market.call("buyer", "start box").assert_refused(125, "the disk of box `box` lapsed at");
    market.json("buyer", "cp box: saved");
    assert_eq!(market.read("saved/work/notes"), b"1\n");
    assert_eq!(market.read("saved/work/linked").len(), 20_000_000);
    assert_eq!(market.json("buyer", "volumes extend box --for 10m")["state"], "stopped");

    market.json("other", "wallet fund 100");
    market.json("other", &format!("rent --slice 4g.24gb --image {}", image("busybox")));
    market.call("buyer", "start box").assert_refused(125, "cannot take the job, and no other can");
    // This ends the job that waits, and leaves the disk.
    market.json("buyer", "start box --wait 1h");
    market.json("buyer", "down box");
    assert_eq!(market.volume("box")["state"], "stopped");
    let second = market.provide("second", &host_flags(""));
    assert_eq!(market.json("buyer", "start box")["provider"], second.ready["peer_id"]);
    let kept = market.exec("buyer", "echo 4 >>notes; cat notes /tmp/kept /data/in-image-volume");
    assert_eq!(kept.output(), "1\n4\n2\n3\n");
    assert_eq!(market.exec("buyer", "stat -c %h linked").output(), "2\n");
    assert_eq!(market.json("host", "provide leases")["leases"].as_array().unwrap().len(), 1);
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_stop_that_is_killed_leaves_its_box_up_or_stopped_and_an_unnamed_box_gets_a_name() {
    let (market, _host) = selling("");
    let line = format!("rent {SLICE} --image {} -- sh -c 'echo kept >/etc/mine'", image("busybox"));
    let lease = market.json("buyer", &line)["lease"].take();
    let name = format!("box-{:.8}", text(&lease));
    assert_eq!(market.json("buyer", &format!("stop {}", text(&lease)))["name"], name);
    market.json("buyer", &format!("start {name}"));
    for pause_ms in [0, 100] {
        let mut stop = market.spawn("buyer", &format!("stop {name}"));
        stop.expect("is paid for");
        std::thread::sleep(std::time::Duration::from_millis(pause_ms));
        drop(stop);
        let is_stopped = until("the engine", || match market.volume(&name) {
            Value::Null => Some(false),
            it => (it["state"] == "stopped" && it["problem"].is_null()).then_some(true),
        });
        if is_stopped {
            market.json("buyer", &format!("start {name}"));
        }
        assert_eq!(
            market.call("buyer", &format!("exec {name} -- cat /etc/mine")).output(),
            "kept\n"
        );
    }
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_volume_has_one_writer_draws_its_jobs_and_keeps_to_its_size() {
    let (market, host) = selling("");
    assert_eq!(market.offers(SLICE)[0]["storage_per_gb_day"], "0.005");
    market.said(
        "--volume data:/data:8MiB",
        "echo 1 >/data/a; ln -s /etc/passwd /data/link; mkdir /data/empty",
    );
    let cheaper = market.provide("cheaper", &host_flags("").replace("--price 36", "--price 9"));
    market.write("b", "2\n");
    market.json("buyer", "cp b data:");
    let lease = market.rent("buyer", "busybox", "--volume data:/mnt");
    assert_eq!(lease["provider"], host.ready["peer_id"]);
    assert_eq!(market.exec("buyer", "cat /mnt/a /mnt/b").output(), "1\n2\n");
    assert_eq!(market.volume("data")["writer"], lease["lease"]);
    market.script("--volume data:/data", "true").finish().assert_refused(125, "has one writer");
    market.call("buyer", "cp b data:c").assert_refused(1, "is using the volume");
    market.call("buyer", "volumes delete data").assert_refused(1, "is using volume");
    market.call("buyer", "down data").assert_refused(1, "is a volume");
    market.json("buyer", "down box");

    let full =
        market.script("--volume data:/data", "head -c 9000000 /dev/zero >/data/big; sleep 999");
    assert!(
        text(&full.finish().json(137)["detail"])
            .contains("the volume at /data is limited to 8 MiB")
    );
    market.said("--volume data:/data:32MiB", "head -c 9000000 /dev/zero >/data/more");

    market.json("host", "provide drain --wait");
    until("the drain", || (market.offers(SLICE).len() == 1).then_some(()));
    let said = market.said("--volume data:/data", "cat /data/a; readlink /data/link; ls /data");
    assert!(
        said.contains("moving") && said.contains("1\n/etc/passwd\na\nb\nbig\nempty\nlink\nmore\n"),
        "{said}"
    );
    assert_eq!(market.volume("data")["provider"], cheaper.ready["peer_id"]);
    assert_eq!(market.json("host", "provide leases")["leases"], json!([]));
    market.json("host", "provide resume");
    until("its offers", || (market.offers(SLICE).len() == 2).then_some(()));
    assert_eq!(market.json("buyer", "volumes move data")["provider"], host.ready["peer_id"]);
    market.assert_billed(&market.json("buyer", "volumes delete data"));
    assert_eq!(market.json("buyer", "volumes"), json!([]));
    until("the engine to leave", || market.json("buyer", "engine")["pid"].is_null().then_some(()));
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_volume_is_paid_a_week_at_a_time_within_its_budget_and_the_rest_is_refunded() {
    const DAY_S: u64 = 24 * 3600;
    let (market, _host) = selling("--storage-price 0.24 --storage 3GiB");
    let days =
        |it: &Value| (it["paid_until"].as_u64().unwrap() + 600 - gpumart_net::clock::now()) / DAY_S;
    assert_eq!(days(&market.json("buyer", "volumes create week --size 1GiB")), 7);
    market.call("buyer", "volumes create large --size 4GiB").assert_refused(1, "MiB of storage");
    market
        .script("--volume new:/new:1MiB", "true")
        .finish()
        .assert_refused(125, "pays 0.05 at most");
    assert_eq!(
        days(&market.json("buyer", "volumes create short --size 1GiB --for 1d --budget 0.6")),
        1
    );
    assert_eq!(days(&market.json("buyer", "volumes extend short --for 90d")), 2);
    assert!(
        text(&market.volume("short")["problem"]).contains("its --budget of 0.60 USDC is spent")
    );
    assert!(market.call("buyer", "jobs").stderr.contains("volume `short` lapses in 2days"));
    assert_eq!(days(&market.json("buyer", "volumes extend short --budget 50")), 9);
    assert_eq!(market.call("buyer", "jobs").stderr, "");

    for (name, deposited) in [("week", "1.68"), ("short", "2.28")] {
        let receipt = market.json("buyer", &format!("volumes delete {name}"));
        assert_eq!([&receipt["deposited"], &receipt["charged"]], [deposited, "0.01"]);
        market.assert_billed(&receipt);
    }
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn job_files_name_volumes_and_a_mount_with_no_bucket_is_one() {
    let (mut market, _host) = selling("");
    market.buyer_env.insert("HOME", market.path("user").display().to_string());
    let task = "volumes:\n  /mnt/a: first\nfile_mounts:\n  /b: {name: second}\n  ~/c: {name: third, store: s3}\n\
                run: for it in /mnt/a /b ~/c; do echo x >>$it/log; cat $it/log >>seen; done";
    let sdl = format!(
        "services: {{db: {{image: '{}', command: [sh, -c, 'echo x >>/db/log; cp /db/log /work/seen'], params: {{storage: {{data: {{mount: /db}}}}}}}}}}
profiles: {{compute: {{db: {{resources: {{storage: [{{name: data, size: 20Mi, attributes: {{persistent: true}}}}]}}}}}}}}
deployment: {{db: {{any: {{profile: db}}}}}}",
        image("busybox")
    );
    for name in ["first", "second", "third"] {
        market.json("buyer", &format!("volumes create {name} --size 10MiB"));
    }
    for (file, lines) in [(task, 6), (&sdl, 2)] {
        market.write("task.yaml", file);
        let line = format!("run task.yaml {SLICE} --image {} --offline", image("busybox"));
        let files = [1, 2].map(|_| market.json("buyer", &line)["files"][0].take());
        assert_eq!(market.read(text(&files[1])), b"x\n".repeat(lines));
    }
    assert_eq!(market.volume("db-data")["size_mib"], 20);
}
