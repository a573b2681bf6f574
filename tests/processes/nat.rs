//! Routers, relays and partitions, on the small internet of tests/engine/with-routers.

use std::{fs, time::Instant};

use serde_json::Value;

use crate::{
    harness::{Daemon, Market, Process, noise, program, text, until},
    namespaces::{is_inside, shell},
    tokens::stand_in::StandIn,
};

const UPLOAD_BYTES: usize = 100_000_000;

fn is_among_routers() -> bool {
    is_inside("with-routers", "GPUMART_TEST_ROUTERS")
}

/// What a node has received, by its port of the bridge.
fn bytes_to(node: &str) -> u64 {
    let link: Value = serde_json::from_str(&shell(&format!("ip -s -j link show {node}"))).unwrap();
    link[0]["stats64"]["tx"]["bytes"].as_u64().unwrap()
}

/// A market whose chain is the devnet's, and whose only first node is `n1`.
struct Internet(Market);

impl Internet {
    fn start(nodes: usize) -> (Self, Vec<Daemon>) {
        let internet = Self(Market::with(""));
        internet.0.json("office", "wallet fund 100");
        let (mut network, file) = (internet.0.go_public(), internet.0.path("net/network.toml"));
        let start = |number| internet.daemon(&format!("n{number}"), "node");
        let mut all = vec![start(1)];
        network.peers = ["tcp/7420", "udp/7420/quic-v1"]
            .map(|port| format!("/ip4/198.51.100.11/{port}/p2p/{}", text(&all[0].ready["peer_id"])))
            .map(|address| address.parse().unwrap())
            .into();
        network.save(&file).unwrap();
        all.extend((2..=nodes).map(start));
        (internet, all)
    }

    fn spawn(&self, place: &str, line: &str) -> Process {
        self.0.spawn_in(place, &format!("--json {line}"))
    }

    fn daemon(&self, place: &str, line: &str) -> Daemon {
        Daemon::start(self.spawn(place, line))
    }

    fn port_check(&self, place: &str) -> String {
        let report: Value =
            serde_json::from_str(&self.spawn(place, "doctor").finish().stdout).unwrap();
        let mut checks = report["checks"].as_array().unwrap().iter();
        text(&checks.find(|it| it["name"] == "port").unwrap()["detail"]).to_owned()
    }

    /// A job at home for the office, with a large upload.
    fn run(&self) -> Process {
        self.0.write("work/large", noise(UPLOAD_BYTES));
        self.spawn("office", &format!("run '{}' --workdir work", program("hello")))
    }

    fn assert_delivered(&self, run: Process) {
        let receipt = run.finish().json(0);
        let large = format!("home/provider/leases/{}/work/large", text(&receipt["lease"]));
        assert!(self.0.read(&large) == self.0.read("work/large"));
        assert_eq!(receipt["end_reason"], "exited");
    }

    fn prices(&self, node: &Daemon, place: &str) -> Vec<String> {
        let url = format!("{}/v1/offers", text(&node.ready["http"]));
        let page: Value = serde_json::from_str(&shell(&format!(
            "ip netns exec {place} curl -sf --noproxy '*' {url}"
        )))
        .unwrap();
        let prices = page["items"].as_array().unwrap().iter().map(|it| text(&it["price_per_hour"]));
        let mut prices = Vec::from_iter(prices.map(str::to_owned));
        prices.sort();
        prices
    }
}

#[test]
#[ignore = "needs network namespaces: run scripts/wider-tests"]
fn a_lease_between_two_routers_goes_through_a_punched_hole() {
    if !is_among_routers() {
        return;
    }
    let (internet, _nodes) = Internet::start(1);
    // `doctor` waits only a few seconds to be dialed back.
    let told = |place, how| until(how, || internet.port_check(place).contains(how).then_some(()));
    told("n2", "directly, at /ip4/198.51.100.12/");
    told("home", "through 1 relay");
    let mut host = internet.daemon("home", "provide --simulate L4 --price 1");
    host.process.expect("this host is reachable through 1 relay");
    told("home", "provider is reachable through relays");

    internet.assert_delivered(internet.run());
    println!("The relay carried {} bytes.", bytes_to("n1"));
    assert!(bytes_to("n1") < UPLOAD_BYTES as u64 / 2);
}

#[test]
#[ignore = "needs network namespaces: run scripts/wider-tests"]
fn with_no_hole_a_lease_is_relayed_and_outlives_its_relay() {
    if !is_among_routers() {
        return;
    }
    let (internet, mut nodes) = Internet::start(2);
    shell("ip netns exec home-router nft add rule router through ip saddr 198.51.100.22 drop");
    shell("ip netns exec home-router nft add rule router through ip daddr 198.51.100.22 drop");
    let mut host = internet.daemon("home", "provide --simulate L4 --price 1");
    host.process.expect("this host is reachable through 2 relays");

    let (mut run, places) = (internet.run(), ["n1", "n2"]);
    run.expect("uploading");
    let used =
        until("a fifth of the upload", || places.iter().position(|it| bytes_to(it) > 20_000_000));
    drop(nodes.remove(used));
    assert!(!run.has_exited());
    internet.assert_delivered(run);
    assert!(bytes_to(places[1 - used]) > 20_000_000);
}

#[test]
#[ignore = "needs network namespaces: run scripts/wider-tests"]
fn tokens_are_sold_from_behind_a_router() {
    if !is_among_routers() {
        return;
    }
    let ((internet, _nodes), server) = (Internet::start(1), StandIn::start());
    let url = crate::namespaces::publish(&server.url.parse().unwrap());
    let mut seller = internet
        .daemon("home", &format!("sell --url {url} --model m --input-price 2 --output-price 10"));
    seller.process.expect("this host is reachable through 1 relay");
    let proxy = internet.daemon("office", "proxy --budget 1 --port 8400 --api-key key");
    let call = r#"{"model": "m", "prompt": "one two", "max_tokens": 300, "stream": true}"#;
    let ask = format!(
        "ip netns exec office curl -sf --noproxy '*' -H 'Authorization: Bearer key' -d '{call}' 127.0.0.1:8400/v1/completions"
    );
    (0..20).for_each(|_| assert_eq!(shell(&ask).matches(" word").count(), 300));
    proxy.stop();
    assert_eq!(internet.0.balance(text(&seller.ready["pay_to"])), 20 * (2 * 2 + 10 * 300));
}

#[test]
#[ignore = "needs network namespaces: run scripts/wider-tests"]
fn books_agree_once_a_partition_heals() {
    if !is_among_routers() {
        return;
    }
    let (internet, nodes) = Internet::start(4);
    let provide =
        |place, price| internet.daemon(place, &format!("provide --simulate L4 --price {price}"));
    let await_books = |sides: [&[&str]; 2]| {
        let began = Instant::now();
        for (at, node) in nodes.iter().enumerate() {
            until("a book", || {
                (internet.prices(node, &format!("n{}", at + 1)) == sides[at / 2]).then_some(())
            });
        }
        began.elapsed()
    };
    // The far side holds together only if its nodes have met, and its providers read their notes.
    for (place, other) in [("n3", &nodes[3]), ("n4", &nodes[2])] {
        until("a note of the other node", || {
            let files = fs::read_dir(internet.0.path(place)).unwrap().flatten();
            let mut notes = files.filter_map(|it| fs::read_to_string(it.path()).ok());
            notes.find(|note| note.contains(text(&other.ready["peer_id"])))
        });
    }
    let leaving = provide("n4", 1);
    await_books([&["1.00"], &["1.00"]]);

    // Each side keeps the chain, which is on the bridge itself.
    let cut = |verb| {
        for place in ["n3", "n4"] {
            shell(&format!("ip netns exec {place} nft '{verb}'"));
        }
    };
    cut(
        "table ip cut { chain in { type filter hook input priority 0; ip saddr 198.51.100.11-198.51.100.12 drop; }; chain out { type filter hook output priority 0; ip daddr 198.51.100.11-198.51.100.12 drop; }; }",
    );
    // Killed, they say nothing more, so only reconciliation can carry their offers across.
    let (west, east) = (provide("n2", 2), provide("n3", 3));
    leaving.stop();
    await_books([&["1.00", "2.00"], &["3.00"]]);
    drop((west, east));
    // Long enough for QUIC to give up, and for TCP to retry only seldom.
    let cut_at = Instant::now();
    until("twenty seconds", || (cut_at.elapsed().as_secs() >= 20).then_some(()));

    cut("delete table ip cut");
    println!(
        "The books agreed {:?} after the cut was mended.",
        await_books([&["2.00", "3.00"]; 2])
    );
    let host = provide("n1", 4);
    await_books([&["2.00", "3.00", "4.00"]; 2]);
    let began = Instant::now();
    host.stop();
    await_books([&["2.00", "3.00"]; 2]);
    println!("A withdrawal was in every book {:?} after the signal.", began.elapsed());
}
