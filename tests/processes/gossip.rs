//! What nodes take into the book, forward, keep and refuse.

use gpumart_net::{Peer, PeerEvent, Role, clock};
use gpumart_payments::Secret;
use gpumart_protocol::{Announcement, Bid, Label, Message, Signed, sample};
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::{
    chain::{block_on, http},
    harness::{Daemon, Market, ONE_SLICED_H100, text, until},
};

pub(crate) fn prices(node: &Value) -> Vec<String> {
    let request = http().get(format!("{}/v1/offers?q=slice%3Dnone", text(&node["http"])));
    let page: Value = block_on(async { request.send().await?.json().await }).unwrap();
    let items = page["items"].as_array().unwrap().iter();
    items.map(|offer| text(&offer["price_per_hour"]).to_owned()).collect()
}

fn signed<T: Message>(message: &T, network: &Label) -> Vec<u8> {
    Signed::sign(message, network, &sample::identity(1)).unwrap().bytes().to_vec()
}

#[test]
fn a_forged_expired_replayed_or_oversized_announcement_is_refused_by_name() {
    let mut market = Market::start();
    let (network, runtime) = (market.network(), Runtime::new().unwrap());
    let peer = runtime.block_on(async {
        let (peer, mut inbox) =
            Peer::start(&network, &Secret::random(), Role::Provider, &[]).await.unwrap();
        assert!(matches!(inbox.events.recv().await, Some(PeerEvent::NodeConnected(_))));
        peer
    });
    let offering = |sequence, price, age_s| Announcement {
        issued_at: clock::now() - age_s,
        expires_at: clock::now() - age_s + 600,
        ..sample::announcement(sequence, vec![sample::offer("H100", None, price)])
    };
    runtime.block_on(
        peer.publish(
            gpumart_net::Topic::Announcements,
            &signed(&offering(5, "2.00", 0), &network.id),
        ),
    );
    until("the offer", || (prices(&market.ready) == ["2.00"]).then_some(()));

    let mut forged = signed(&offering(6, "1.00", 0), &network.id);
    *forged.last_mut().unwrap() ^= 1;
    for (message, cause) in [
        (forged, "the message is forged"),
        (signed(&offering(7, "1.00", 700), &network.id), "the message expired"),
        (
            signed(&offering(4, "1.00", 0), &network.id),
            "replayed: its sequence is 4, and the book has 5",
        ),
        (vec![1; 20_000], "the message is oversized: 20000 bytes"),
        (vec![1, 1, 1], "the message is malformed"),
    ] {
        runtime.block_on(peer.publish(gpumart_net::Topic::Announcements, &message));
        market.devnet.as_mut().unwrap().process.expect(cause);
    }
    assert_eq!(prices(&market.ready), ["2.00"]);
}

#[test]
fn a_bad_bid_is_refused_by_name() {
    let market = Market::start();
    let (id, now) = (market.network().id, clock::now());
    let bid = |query: &str, expires_at| Bid {
        issued_at: now - 100,
        expires_at,
        query: query.to_owned(),
        count: 1,
        seconds: 0,
        per: None,
        limit: None,
    };
    for (body, status, cause) in [
        (signed(&bid("", now + 900), &sample::network()), 400, "forged"),
        (signed(&bid("", now - 1), &id), 400, "expired"),
        (signed(&bid("colour=red", now + 900), &id), 400, "no field `colour`"),
        (vec![1; 20_000], 413, "oversized"),
    ] {
        let request = http().post(format!("{}/v1/bids", text(&market.ready["http"]))).body(body);
        let (got, answer) = block_on(async {
            let answer = request.send().await.unwrap();
            (answer.status().as_u16(), answer.json::<Value>().await.unwrap())
        });
        assert!(got == status && text(&answer["error"]["message"]).contains(cause), "{answer}");
    }
}

#[test]
fn a_late_node_gets_a_snapshot_then_gossip_and_keeps_its_book() {
    let mut market = Market::start();
    // Killed, it says nothing more, so only a snapshot can bring its offer.
    drop(market.provide("early", "--simulate L4 --price 1"));
    let node = Daemon::start(market.spawn("node", "node --json"));
    assert_eq!(prices(&node.ready), ["1.00"]);

    let late = market.provide("late", "--simulate L4 --price 2");
    until("gossip through the first node", || (prices(&node.ready).len() == 2).then_some(()));
    late.stop();
    until("the withdrawal", || (prices(&node.ready) == ["1.00"]).then_some(()));

    node.stop();
    market.devnet.take().unwrap().stop();
    assert_eq!(prices(&Daemon::start(market.spawn("node", "node --json")).ready), ["1.00"]);
}

#[test]
fn each_transport_carries_a_lease_alone() {
    for address in ["/ip4/127.0.0.1/tcp/0", "/ip4/127.0.0.1/udp/0/quic-v1"] {
        let (market, _host) = Market::selling(&format!("{ONE_SLICED_H100} --listen {address}"));
        market.assert_billed(&market.run("hello", "").finish().json(0));
    }
}

/// Over QUIC, nothing tells the node that the killed provider's connection is dead.
#[test]
fn a_provider_that_is_killed_and_comes_straight_back_is_heard_again() {
    let market = Market::start();
    let mut quic_only = market.network();
    quic_only.peers.retain(|address| address.to_string().contains("quic"));
    quic_only.save(&market.path("quic.toml")).unwrap();
    drop(market.provide("host", "--simulate L4 --price 1 --network quic.toml"));
    let _host = market.provide("host", "--simulate L4 --price 2 --network quic.toml");
    until("the new price", || (prices(&market.ready) == ["2.00"]).then_some(()));
}
