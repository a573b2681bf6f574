//! Only what the other side lacks is sent, and a buyer's cache is nobody else's.

use std::{fs, thread::sleep, time::Duration};

use gpumart_net::chunks::hash;
use gpumart_protocol::{
    api::{FileEntry, FileKind},
    batch::{Chunk, Put, write_frame},
};
use reqwest::Method;
use serde_json::{Value, json};

use crate::{
    agent::Agent,
    harness::{Market, ONE_SLICED_H100, noise, program, text},
};

const LARGE_BYTES: usize = 6 << 20;
const ALL_BYTES: u64 = LARGE_BYTES as u64 + 200 * 8;

impl Market {
    fn write_project(&self) {
        self.write("project/large", noise(LARGE_BYTES));
        (0..200).for_each(|it| self.write(&format!("project/{}/{it}", it % 7), format!("{it:8}")));
    }

    fn open_box(&self, home: &str, name: &str) -> Value {
        self.json(home, &format!("run '{}' --vram 1GB -d --name {name} -- 999", program("sleep")))
    }

    /// Copies, and returns the bytes that had to travel.
    fn sent_by(&self, home: &str, paths: &str) -> u64 {
        let copied = self.json(home, &format!("cp {paths}"));
        copied["bytes"].as_u64().unwrap() - copied["resumed_bytes"].as_u64().unwrap()
    }
}

#[test]
fn a_rerun_sends_only_its_edits_even_after_the_host_has_restarted() {
    let (market, host) = Market::selling(ONE_SLICED_H100);
    market.write_project();
    let (run, work) = market.begin_cat("--workdir project");
    // What a job does to its files does not reach the cache.
    fs::write(work.join("0/0"), "spoiled!").unwrap();
    assert!(!run.finish().stderr.contains("the host had"));
    host.stop();
    let _host = market.provide("host", ONE_SLICED_H100);

    let (run, work) = market.begin_cat("--workdir project --name again");
    assert!(run.stderr().contains("the host had 6.00 MiB of it"), "{}", run.stderr());
    assert_eq!(fs::read(work.join("0/0")).unwrap(), b"       0");

    let content = [&b"shifted"[..], &noise(LARGE_BYTES)].concat();
    market.write("project/large", &content);
    market.write("project/1/1", "edited 1");
    assert!((8..300_000).contains(&market.sent_by("buyer", "project again:elsewhere")));
    assert!(fs::read(work.join("elsewhere/large")).unwrap() == content);
    assert_eq!(fs::read(work.join("elsewhere/1/1")).unwrap(), b"edited 1");
    assert_eq!(run.finish().json(0)["files"], json!([]));
}

#[test]
fn with_no_cache_a_large_file_is_patched_in_both_directions() {
    let (market, _host) = Market::selling(&format!("{ONE_SLICED_H100} --file-cache 0"));
    market.write_project();
    let lease = market.open_box("buyer", "box");
    assert_eq!(market.sent_by("buyer", "project box:"), ALL_BYTES);
    assert_eq!(market.sent_by("buyer", "box:project back/"), ALL_BYTES);

    let mut content = noise(LARGE_BYTES);
    content.splice(1000..1001, *b"longer");
    content[5_000_000] ^= 1;
    market.write("project/large", &content);
    for paths in ["project box:", "box:project back/"] {
        assert!((1..600_000).contains(&market.sent_by("buyer", paths)), "{paths}");
    }
    assert!(market.read("back/project/large") == content);
    assert_eq!(fs::read_dir(market.path("host/provider/cache")).unwrap().count(), 0);
    assert_eq!(fs::read_dir(market.path(&market.at_host(&lease, "drafts"))).unwrap().count(), 0);
}

#[test]
fn a_remembered_hash_outlasts_no_edit_on_either_side() {
    let (market, _host) = Market::selling(ONE_SLICED_H100);
    market.write_project();
    let lease = market.open_box("buyer", "box");
    // Only files that have been still for a while are remembered.
    sleep(Duration::from_millis(3100));
    market.sent_by("buyer", "project box:");
    let list = fs::read_dir(market.path("buyer/buyer/hashes")).unwrap().next().unwrap().unwrap();
    assert_eq!(list.metadata().unwrap().len(), 201 * 48);

    let edit_in_secret = |name: &str, content: &[u8]| {
        let time = fs::metadata(market.path(name)).unwrap().modified().unwrap();
        market.write(name, content);
        fs::File::open(market.path(name)).unwrap().set_modified(time).unwrap();
    };
    let there = |name: &str| market.at_host(&lease, &format!("work/project/{name}"));
    edit_in_secret("project/0/0", b"at home.");
    edit_in_secret(&there("1/1"), b"by a job");
    edit_in_secret(&there("large"), &vec![0; LARGE_BYTES]);
    market.sent_by("buyer", "project box:");
    for name in ["0/0", "1/1", "large"] {
        assert!(market.read(&there(name)) == market.read(&format!("project/{name}")), "{name}");
    }
}

#[test]
fn another_buyer_finds_nothing_and_a_damaged_cache_is_not_believed() {
    let (market, _host) = Market::selling(ONE_SLICED_H100);
    market.json("other", "wallet fund 100");
    market.write_project();
    market.open_box("buyer", "box");
    market.open_box("other", "box");
    assert_eq!(market.sent_by("buyer", "project box:first"), ALL_BYTES);
    assert_eq!(market.sent_by("buyer", "project box:second"), 0);
    assert_eq!(market.sent_by("other", "project box:first"), ALL_BYTES);

    let files = walkdir::WalkDir::new(market.path("host/provider/cache")).into_iter().flatten();
    for file in files.filter(|it| it.path().extension().is_some_and(|it| it == "content")) {
        fs::write(file.path(), vec![7; file.metadata().unwrap().len() as usize]).unwrap();
    }
    assert_eq!(market.sent_by("buyer", "project box:third"), ALL_BYTES);
    market.json("buyer", "cp box:third/large back");
    assert!(market.read("back") == noise(LARGE_BYTES));
}

#[test]
fn content_with_a_wrong_hash_never_gets_its_name() {
    let agent = Agent::start();
    let mut order = agent.order("sleep", 40);
    order["job"]["args"] = json!(["999"]);
    let lease = agent.lease(&order);
    let file = FileEntry::new("a".parse().unwrap(), FileKind::File, 5, 0, 0o644);
    let file = FileEntry { hash: Some(hash(b"right")), ..file };
    let (draft, chunk) =
        (Put::Draft(file.path.clone(), 5), Chunk { offset: 0, bytes: 5, id: [0; 16] });
    let post = |frames: &[(Put, &[u8])]| {
        let mut body = Vec::new();
        frames.iter().for_each(|(head, content)| write_frame(&mut body, head, content));
        agent.call(&lease, Method::POST, "/batch", None, body)
    };
    assert_eq!(post(&[(Put::Entry(file.clone()), b"")]).json(200), json!({ "missing": [0] }));
    assert_eq!(post(&[(Put::Entry(file.clone()), b"wrong")]).refusal(409), "mismatch");
    let forged = [
        (draft.clone(), &b""[..]),
        (Put::Chunk(chunk), b"wrong"),
        (Put::Commit(file.clone()), b""),
    ];
    assert_eq!(post(&forged).refusal(409), "mismatch");
    let beyond = Put::Chunk(Chunk { offset: u64::MAX, ..chunk });
    assert_eq!(post(&[(draft, b""), (beyond, b"wrong")]).refusal(400), "bad_frame");
    let huge = Put::Draft(file.path.clone(), 1 << 50);
    assert_eq!(post(&[(huge, b""), (Put::Chunk(chunk), b"")]).refusal(413), "oversized");
    assert_eq!(agent.call(&lease, Method::GET, "/files", None, "").json(200)["items"], json!([]));
}

#[test]
fn outputs_are_chosen_by_pattern_and_caches_stay_behind() {
    let (market, _host) = Market::selling(ONE_SLICED_H100);
    market.write("project/.gitignore", "hf_cache\nmodel\n");
    let saved_with = |flags: &str| {
        let (run, work) = market.begin_cat(&format!("--workdir project {flags}"));
        for name in ["model/a.pt", "loss.csv", "hf_cache/big", ".cache/pip/x.csv"] {
            fs::create_dir_all(work.join(name).parent().unwrap()).unwrap();
            fs::write(work.join(name), name).unwrap();
        }
        let exit = run.finish();
        let (receipt, is_fetched) = (exit.json(0), work.with_file_name("fetched").exists());
        let files = receipt["files"].as_array().unwrap().iter();
        let names = Vec::from_iter(files.map(|it| text(it).splitn(3, '/').last().unwrap()));
        (names.join(" "), exit.stderr, is_fetched)
    };
    let (names, said, _) = saved_with("");
    assert_eq!(names, "loss.csv model/a.pt");
    assert!(said.contains("not brought back: .cache, hf_cache: see `gpumart cp`"), "{said}");
    assert_eq!(saved_with("--outputs '*.csv'").0, "loss.csv");
    let (names, _, is_fetched) = saved_with("--outputs hf_cache --outputs /work/model/");
    assert_eq!((&*names, is_fetched), ("hf_cache/big model/a.pt", true));

    // After a typo, the host keeps the files for as long as it would if nobody had come for them.
    let (names, said, is_fetched) = saved_with("--outputs modle");
    assert!(names.is_empty() && !is_fetched && said.contains("matches no file"), "{said}");
    market.run("hello", "--outputs '{a'").finish().assert_refused(125, "--outputs `{a`");
}
