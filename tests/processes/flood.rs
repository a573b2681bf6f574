//! Peers that send rubbish, and keys that lead nowhere.

use std::{env, fs, net::TcpListener, time::Duration};

use gpumart_net::{Network, Peer, Role, Topic, clock};
use gpumart_payments::Secret;
use gpumart_protocol::{Announcement, Identity, Label, Signed, sample};
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::{
    chain::{block_on, http},
    harness::{Market, text, until},
};

/// As docs/limits.md states it.
const MEMORY_CAP_KIB: u64 = 1 << 20;
/// Two fit in one peer's share of a node's queue, since the last may not have left it yet.
const BURST: usize = 250;

async fn sender(network: &Network) -> Peer {
    let (peer, mut inbox) =
        Peer::start(network, &Secret::random(), Role::Provider, &[]).await.unwrap();
    inbox.events.recv().await;
    peer
}

/// A cheap offer that any job of these tests matches, from a new key.
fn bait(network: &Network, port: u16) -> Signed<Announcement> {
    let mut it = sample::announcement(1, vec![sample::offer("L4", None, "0.01")]);
    (it.issued_at, it.expires_at) = (clock::now(), clock::now() + 600);
    it.host.addresses = vec![Label::lossy(&format!("/ip4/127.0.0.1/tcp/{port}"))];
    Signed::sign(&it, &network.id, &Identity::from_seed(Secret::random().bytes())).unwrap()
}

fn get(market: &Market, route: &str) -> Value {
    let request = http().get(format!("{}{route}", text(&market.ready["http"])));
    block_on(async { request.send().await?.json().await }).unwrap()
}

fn is_listed(market: &Market, it: &Signed<Announcement>) -> Option<()> {
    get(market, &format!("/v1/providers/{}", it.signer()))["hosts"].get(0).map(drop)
}

#[test]
fn an_honest_lease_goes_through_a_flood_of_cheaper_offers_that_lead_nowhere() {
    let keys: usize = env::var("GPUMART_FLOOD").map_or(2000, |keys| keys.parse().unwrap());
    let (market, _early) = Market::selling("--simulate L4 --price 2");
    let (network, runtime) = (market.network(), Runtime::new().unwrap());
    // It takes connections and says nothing, which costs a caller most.
    let nowhere = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = nowhere.local_addr().unwrap().port();
    let flooder = runtime.block_on(sender(&network));
    for sent in (BURST..=keys).step_by(BURST) {
        for it in Vec::from_iter((0..BURST).map(|_| bait(&network, port))) {
            runtime.block_on(flooder.publish(Topic::Announcements, it.bytes()));
        }
        // A node checks on several threads, so a burst's last offer may be listed before others.
        // The honest offer makes one more.
        let last = format!("/v1/offers?limit=1&cursor={sent}");
        until("the whole burst", || get(&market, &last)["items"].get(0).map(drop));
    }

    let (replayed, rubbish) = (bait(&network, port), network.clone());
    let noise = runtime.spawn(async move {
        loop {
            let peer = sender(&rubbish).await;
            for _ in 0..20 {
                let mut forged = bait(&rubbish, port).bytes().to_vec();
                forged[40] ^= 1;
                let valid = bait(&rubbish, port);
                for message in [valid.bytes(), replayed.bytes(), &forged, &forged.repeat(99)] {
                    peer.publish(Topic::Announcements, message).await;
                }
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        }
    });
    let late = market.provide("late", "--simulate L4 --price 1");
    let late_route = format!("/v1/providers/{}", text(&late.ready["peer_id"]));
    until("its vetting", || (get(&market, &late_route)["reachable"] == true).then_some(()));
    let receipt = market.run("hello", "").finish().json(0);
    assert_eq!(receipt["price_per_hour"], "1.00");
    let offers = until("its card to be listed again", || {
        Some(market.offers("--limit 3")).filter(|all| all[0]["price_per_hour"] == "1.00")
    });
    assert!(!noise.is_finished());
    assert_eq!(
        Vec::from_iter(offers.iter().map(|it| it["reachable"] == true)),
        [true, true, false]
    );

    let status = format!("/proc/{}/status", market.devnet.as_ref().unwrap().process.id());
    let status = fs::read_to_string(status).unwrap();
    let peak = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
    println!("With {keys} keys, the node's memory peaked at {peak} KiB.");
    assert!(peak.parse::<u64>().unwrap() < MEMORY_CAP_KIB);
}

#[test]
fn a_forger_is_ignored_and_a_newer_peer_is_not() {
    let (market, runtime) = (Market::start(), Runtime::new().unwrap());
    let network = market.network();
    let [forger, newer] = [(); 2].map(|()| runtime.block_on(sender(&network)));
    let send =
        |peer: &Peer, bytes: &[u8]| runtime.block_on(peer.publish(Topic::Announcements, bytes));
    let changed = |at: usize, by: u8| {
        let mut bytes = bait(&network, 1).bytes().to_vec();
        bytes[at] ^= by;
        bytes
    };
    (0..15).for_each(|_| send(&forger, &changed(40, 1)));
    let log = &market.devnet.as_ref().unwrap().process;
    until("the refusals", || (log.stderr().matches("forged").count() >= 9).then_some(()));
    // Another version, and another kind.
    (0..40).for_each(|turn| send(&newer, &changed(turn % 2, 0x40)));

    let [first, ignored, last] = [(); 3].map(|()| bait(&network, 1));
    send(&newer, first.bytes());
    until("the newer peer's offer", || is_listed(&market, &first));
    send(&forger, ignored.bytes());
    send(&newer, last.bytes());
    until("its next", || is_listed(&market, &last));
    assert_eq!(is_listed(&market, &ignored), None);
}
