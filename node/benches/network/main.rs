//! Real nodes on loopback, all in this process. See docs/performance.md for the method.

mod load;

use std::{
    env, fs,
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use ed25519_dalek::{Signature, VerifyingKey};
use gpumart_market::Demand;
use gpumart_net::{Home, Network, Peer, Role, Topic, clock, node_client, server::Listener};
use gpumart_node::Node;
use gpumart_payments::Secret;
use gpumart_protocol::{Identity, Label, Signed, sample};
use tempfile::TempDir;
use tokio::{
    task::spawn_blocking,
    time::{interval, sleep},
};

const SWARMS: usize = 100;
const MESSAGES: usize = 20;
const HOSTS: usize = 100_000;
const TURNS: usize = 20;
/// About the rate at which `HOSTS` hosts announce.
const GOSSIP_PER_S: u32 = 400;

/// A host with one offer, from a new key. Its address leads nowhere.
fn announcement() -> Vec<u8> {
    let price = format!("0.{}", rand::random_range(100..999));
    let mut it = sample::announcement(1, vec![sample::offer("H100", None, &price)]);
    (it.issued_at, it.expires_at) = (clock::now(), clock::now() + rand::random_range(400..600));
    it.host.country = ["DE", "SE", "US"].get(rand::random_range(0..4)).map(|it| Label::lossy(it));
    let identity = Identity::from_seed(Secret::random().bytes());
    Signed::sign(&it, &sample::network(), &identity).unwrap().bytes().to_vec()
}

async fn node(network: &Network) -> (Node, TempDir) {
    let folder = TempDir::new().unwrap();
    let home = Home::new(Some(folder.path().into())).unwrap();
    (
        Node::start(&home, network, &network.default_listen(0), Default::default()).await.unwrap(),
        folder,
    )
}

async fn first_node() -> (Network, (Node, TempDir)) {
    let mut network = Network::new(sample::network(), true);
    let first = node(&network).await;
    network.peers = first.0.addresses();
    (network, first)
}

async fn until(holds: impl Fn() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(120), "timed out waiting");
        sleep(Duration::from_millis(2)).await;
    }
}

fn median_and_worst(mut times: Vec<Duration>) -> String {
    times.sort();
    format!("median {:.0?}, worst {:.0?}", times[times.len() / 2], times[times.len() - 1])
}

fn resident_mib() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let kib = status.split_once("VmRSS:").unwrap().1.split_whitespace().next().unwrap();
    kib.parse::<u64>().unwrap() / 1024
}

async fn spread() {
    let (network, first) = first_node().await;
    let (mut nodes, began) = (vec![first], Instant::now());
    while nodes.len() < SWARMS {
        nodes.push(node(&network).await);
    }
    println!("{SWARMS} nodes join, one after another, in {:.1?}", began.elapsed());
    let (provider, _inbox) =
        Peer::start(&network, &Secret::random(), Role::Provider, &[]).await.unwrap();
    node_client::discover(&provider).await;
    // Wait until the connections that Kademlia made have been closed.
    sleep(Duration::from_secs(35)).await;
    let (counts, mut times) = (|| nodes.iter().map(|(node, _)| node.counts()), Vec::new());
    for sent in 1..=MESSAGES {
        let (message, began) = (announcement(), Instant::now());
        provider.publish(Topic::Announcements, &message).await;
        until(|| counts().filter(|it| it.hosts >= sent).count() * 100 >= SWARMS * 99).await;
        times.push(began.elapsed());
        sleep(Duration::from_millis(500)).await;
    }
    let copies =
        counts().map(|it| it.gossip_copies).sum::<u64>() as f64 / (SWARMS * MESSAGES) as f64;
    println!("An offer reaches 99% of {SWARMS} nodes: {}", median_and_worst(times));
    println!("Copies of each that a node receives: {copies:.1}");
}

/// Times `verify_strict` alone, with each key and preimage prepared beforehand.
fn bare_checks(messages: &[Vec<u8>]) -> Duration {
    let prepare = |message: &Vec<u8>| {
        let key = VerifyingKey::try_from(&message[2..34]).unwrap();
        let network = sample::network();
        let preimage =
            [b"gpumart\0", &message[..2], network.as_bytes(), b"\0", &message[98..]].concat();
        (key, preimage, Signature::from_slice(&message[34..98]).unwrap())
    };
    let (all, began) = (Vec::from_iter(messages.iter().map(prepare)), Instant::now());
    all.iter()
        .for_each(|(key, preimage, signature)| key.verify_strict(preimage, signature).unwrap());
    began.elapsed()
}

async fn book() {
    let messages = Vec::from_iter((0..HOSTS).map(|_| announcement()));
    let bytes: usize = messages.iter().map(Vec::len).sum();
    let ((network, (full, _folder)), empty_mib) = (first_node().await, resident_mib());
    let (mut bare, mut ours) = (Duration::ZERO, Duration::ZERO);
    for part in messages.chunks(HOSTS / TURNS) {
        bare += bare_checks(part);
        let began = Instant::now();
        part.iter().for_each(|message| full.take(message).unwrap());
        ours += began.elapsed();
    }
    let (rate, ratio) = (HOSTS as f64 / ours.as_secs_f64(), bare.div_duration_f64(ours));
    let percent = ratio * 100.0;
    println!("Ingest on one thread: {rate:.0} a second, {percent:.0}% of bare verify_strict");
    sleep(Duration::from_secs(15)).await;
    println!("{HOSTS} hosts of {} bytes take {} MiB", bytes / HOSTS, resident_mib() - empty_mib);

    let began = Instant::now();
    let (fresh, _folder) = node(&network).await;
    until(|| fresh.counts().hosts == HOSTS).await;
    let (took, ratio) = (began.elapsed(), began.elapsed().div_duration_f64(bare));
    println!(
        "A fresh node's sync: {took:.1?}, {ratio:.2} times the signature checks on one thread"
    );

    sleep(Duration::from_secs(15)).await;
    let before = fresh.counts().reconciled_bytes;
    (0..100).for_each(|_| full.take(&announcement()).unwrap());
    until(|| fresh.counts().hosts == HOSTS + 100).await;
    let spent = fresh.counts().reconciled_bytes - before;
    let percent = spent as f64 * 100.0 / bytes as f64;
    println!("100 scattered differences: {spent} bytes, {percent:.2}% of the book");

    let mut times = Vec::new();
    for _ in 0..TURNS {
        let (key, began, demand) = (Secret::random(), Instant::now(), Demand::default());
        let (buyer, _) = Peer::start(&network, &key, Role::Buyer, &[]).await.unwrap();
        let identity = Identity::from_seed(key.bytes());
        let found = node_client::bid(&buyer, &identity, &demand, 100).await.unwrap();
        assert_eq!(found.book.matches(&demand, 100, clock::now()).len(), 100);
        times.push(began.elapsed());
    }
    println!("A new buyer's best 100, checked: {}", median_and_worst(times));

    match env::var_os("GPUMART_BINARY") {
        Some(binary) => cold_offers(binary.as_ref(), &network).await,
        None => println!("A cold `gpumart offers` is not timed: GPUMART_BINARY is not set"),
    }
}

/// Times `gpumart offers`, each time in a new process with a new home.
async fn cold_offers(binary: &Path, network: &Network) {
    let mut times = Vec::new();
    for _ in 0..TURNS {
        let (home, mut offers) = (TempDir::new().unwrap(), Command::new(binary));
        network.save(&home.path().join("network.toml")).unwrap();
        offers.args(["offers", "--json", "--limit", "20", "--network", "network.toml"]);
        offers.current_dir(home.path()).env("GPUMART_HOME", home.path());
        let began = Instant::now();
        let output = spawn_blocking(move || offers.output()).await.unwrap().unwrap();
        times.push(began.elapsed());
        let listed = serde_json::from_slice::<Vec<serde_json::Value>>(&output.stdout);
        assert_eq!(listed.map(|all| all.len()).ok(), Some(20), "{output:?}");
    }
    println!("A cold `gpumart offers`: {}", median_and_worst(times));
}

async fn explorer() {
    let (network, (mut node, _folder)) = first_node().await;
    (0..HOSTS).for_each(|_| node.take(&announcement()).unwrap());
    let listener = Listener::bind("0", &network).await.unwrap();
    let url = listener.url.clone();
    node.serve(listener, Default::default(), None);
    let (provider, _inbox) =
        Peer::start(&network, &Secret::random(), Role::Provider, &[]).await.unwrap();
    sleep(Duration::from_secs(15)).await;

    let gossip = Vec::from_iter((0..GOSSIP_PER_S * load::SECONDS).map(|_| announcement()));
    let (sent, address) = (gossip.len(), url.socket_addrs(|| None).unwrap()[0]);
    let loading = spawn_blocking(move || load::run(address));
    let mut pace = interval(Duration::from_secs(1) / GOSSIP_PER_S);
    for message in gossip {
        pace.tick().await;
        provider.publish(Topic::Announcements, &message).await;
    }
    println!("{}", loading.await.unwrap());
    sleep(Duration::from_secs(1)).await;
    println!("Meanwhile it took {} of {sent} gossiped offers", node.counts().hosts - HOSTS);

    let Some(tools) = env::var_os("GPUMART_TEST_TOOLS") else {
        return println!("The page is not timed: GPUMART_TEST_TOOLS is not set");
    };
    let mut browser = Command::new("node");
    browser.current_dir(tools).args(["explorer.mjs", url.as_str(), "--time"]);
    let output = spawn_blocking(move || browser.output()).await.unwrap().unwrap();
    assert!(output.status.success(), "{output:?}");
    let median = String::from_utf8_lossy(&output.stdout);
    println!("The page's first offers: median {} ms", median.trim());
}

fn main() {
    gpumart_net::raise_file_limit();
    let only = env::args().skip(1).find(|it| !it.starts_with('-'));
    let is_wanted = |part| only.as_deref().is_none_or(|only| only == part);
    if is_wanted("book") {
        tokio::runtime::Runtime::new().unwrap().block_on(book());
    }
    if is_wanted("explorer") {
        tokio::runtime::Runtime::new().unwrap().block_on(explorer());
    }
    if is_wanted("spread") {
        tokio::runtime::Runtime::new().unwrap().block_on(spread());
    }
}
