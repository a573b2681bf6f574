//! Finding nodes, and going on without some.

use std::fs;

use axum::{Json, Router, http::header::DATE};
use gpumart_net::{Peer, Role, Topic, clock};
use gpumart_payments::Secret;
use gpumart_protocol::{Announcement, Identity, Label, Signed, sample};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{
    chain::{block_on, http},
    gossip::prices,
    harness::{Daemon, Market, text, until},
};

fn node(market: &Market, home: &str, flags: &str) -> Daemon {
    Daemon::start(market.spawn(home, &format!("node --json {flags}")))
}

fn tcp_address(node: &Daemon) -> &str {
    node.ready["addresses"]
        .as_array()
        .unwrap()
        .iter()
        .map(text)
        .find(|it| it.contains("tcp"))
        .unwrap()
}

fn neighbours(node: &Daemon) -> usize {
    let request = http().get(format!("{}/v1/nodes", text(&node.ready["http"])));
    let page: Value = block_on(async { request.send().await?.json().await }).unwrap();
    page["items"].as_array().unwrap().len()
}

#[test]
fn the_market_goes_on_when_its_first_node_dies() {
    // The devnet is only the chain here.
    let market = Market::start();
    let mut network = market.network();
    network.peers.clear();
    network.save(&market.path("net/network.toml")).unwrap();
    let first = node(&market, "first", "");
    network.peers =
        vec![tcp_address(&first).replace("/ip4/127.0.0.1", "/dns4/localhost").parse().unwrap()];
    network.save(&market.path("net/network.toml")).unwrap();

    let [second, third] = ["second", "third"].map(|home| node(&market, home, ""));
    until("Kademlia", || {
        [&first, &second, &third].iter().all(|it| neighbours(it) == 2).then_some(())
    });
    let host = market.provide("host", "--simulate L4 --price 1");
    market.json("buyer", "wallet fund 10");
    let remembers = |home| {
        fs::read_dir(market.path(home))
            .unwrap()
            .flatten()
            .any(|it| it.path().extension() == Some("json".as_ref()))
    };
    until("the notes of other nodes", || (remembers("host") && remembers("third")).then_some(()));
    until("the buyer's note", || {
        market.json("buyer", "offers");
        remembers("buyer").then_some(())
    });
    drop((first, host, third));

    let third = node(&market, "third", "");
    let host = market.provide("host", "--simulate L4 --price 2");
    let receipt = market.run("hello", "").finish().json(0);
    assert_eq!(receipt["price_per_hour"], "2.00");
    market.call("stranger", "offers").assert_refused(1, "no node of network");
    let ask_second = format!("offers --peer {}", tcp_address(&second));
    until("the freed card", || {
        (market.json("stranger", &ask_second)[0]["reachable"] == true).then_some(())
    });

    host.stop();
    until("the withdrawal", || {
        [&second, &third].iter().all(|it| prices(&it.ready).is_empty()).then_some(())
    });
}

#[test]
fn a_node_that_hangs_changes_nothing_for_a_buyer() {
    let (market, _host) = Market::selling("--simulate L4 --price 1");
    let hung = node(&market, "hung", "");
    hung.process.signal(Signal::STOP);
    let receipt = market.run("hello", &format!("--peer {}", tcp_address(&hung))).finish().json(0);
    market.assert_billed(&receipt);
}

#[test]
fn a_node_whose_store_is_damaged_rebuilds_it() {
    let market = Market::start();
    drop(market.provide("host", "--simulate L4 --price 1"));
    node(&market, "node", "").stop();
    for damage in [&b"neither a log nor a setting"[..], &[0xa5; 70_000]] {
        for file in ["db", "conf"] {
            market.write(&format!("node/node/book/{file}"), damage);
        }
        let mended = node(&market, "node", "");
        assert_eq!(prices(&mended.ready), ["1.00"]);
        mended.stop();
    }
}

#[test]
fn a_provider_whose_clock_was_put_back_still_replaces_its_offers() {
    let (market, runtime) = (Market::start(), tokio::runtime::Runtime::new().unwrap());
    market.provide("host", "--simulate L4 --price 1").stop();
    let key = Secret::load_or_create(&market.path("host/provider/identity.key")).unwrap();
    let mut early = Announcement {
        issued_at: clock::now(),
        expires_at: clock::now() + 600,
        ..sample::announcement(clock::now_ms() + 3_600_000, vec![sample::offer("L4", None, "9")])
    };
    early.host.name = Label::lossy("main");
    let network = market.network();
    let early = Signed::sign(&early, &network.id, &Identity::from_seed(key.bytes())).unwrap();
    let _peer = runtime.block_on(async {
        let (peer, mut inbox) =
            Peer::start(&network, &Secret::random(), Role::Provider, &[]).await.unwrap();
        inbox.events.recv().await;
        peer.publish(Topic::Announcements, early.bytes()).await;
        peer
    });
    until("the early offer", || (prices(&market.ready) == ["9.00"]).then_some(()));
    let _host = market.provide("host", "--simulate L4 --price 2");
    assert_eq!(prices(&market.ready), ["2.00"]);
}

#[test]
fn a_provider_that_hangs_is_passed_over_and_the_buyer_is_told() {
    let (market, hung) = Market::selling("--simulate L4 --price 1");
    let _next = market.provide("next", "--simulate L4 --price 1.10");
    hung.process.signal(Signal::STOP);
    let exit = market.run("hello", "").finish();
    assert_eq!(exit.json(0)["price_per_hour"], "1.10");
    assert!(exit.stderr.contains("at 1.00 an hour: it is slow to answer"), "{}", exit.stderr);
}

#[test]
fn a_killed_provider_leaves_every_book_at_its_expiry() {
    let market = Market::start();
    let other = node(&market, "other", "");
    drop(market.provide("host", "--simulate L4 --price 1"));
    until("the offer", || (!prices(&other.ready).is_empty()).then_some(()));
    let expiry = |ready: &Value| {
        let request = http().get(format!("{}/v1/offers", text(&ready["http"])));
        let page: Value = block_on(async { request.send().await?.json().await }).unwrap();
        let signed = page["items"][0]["signed"].as_str()?;
        Some(Signed::<Announcement>::open_base64(signed, &market.network().id).unwrap().expires_at)
    };
    let mut held = [&market.ready, &other.ready].map(|ready| (ready, expiry(ready)));
    until("the expiry", || {
        for (ready, held) in &mut held {
            let (before, found) = (clock::now(), expiry(ready));
            assert!(found.is_none_or(|at| before < at), "it outlived its expiry");
            assert!(found.is_some() || held.is_none_or(|at| clock::now() >= at), "it left early");
            *held = found;
        }
        std::thread::sleep(std::time::Duration::from_millis(300));
        held.iter().all(|(_, held)| held.is_none()).then_some(())
    });
}

#[test]
fn a_provider_and_doctor_say_when_the_clock_is_wrong() {
    let (market, runtime) = (Market::start(), tokio::runtime::Runtime::new().unwrap());
    let mut network = market.network();
    network.peers.clear();
    let (key, listen) = (Secret::random(), network.default_listen(0));
    let role = Role::Node { relays: false };
    let (behind, inbox) = runtime.block_on(Peer::start(&network, &key, role, &listen)).unwrap();
    let lists_nobody = async || {
        (
            [(DATE, "Sat, 01 Jan 2000 00:00:00 GMT")],
            Json(json!({ "hosts": [], "reachable": false })),
        )
    };
    let router = Router::new().route("/{*any}", axum::routing::get(lists_nobody));
    runtime.spawn(inbox.streams.serve(router));
    network.peers = vec![format!("{}/p2p/{}", behind.addresses()[0], behind.id()).parse().unwrap()];
    network.save(&market.path("net/network.toml")).unwrap();

    let mut host = market.provide("host", "--simulate L4 --price 1");
    host.process.expect(" s ahead of a node's");
    let report = market.call("host", "doctor --engine none");
    assert!(report.stdout.contains(" s ahead of the nearest node's"), "{report:?}");
}

#[test]
fn a_first_node_with_another_id_is_named() {
    let market = Market::start();
    let (other, wrong) = (node(&market, "other", ""), sample::identity(1).key());
    let id = text(&other.ready["peer_id"]);
    let flag = format!("--peer {}", tcp_address(&other).replace(id, &wrong.to_string()));
    node(&market, "node", &flag).process.expect(&format!("is {id}, and not {wrong}"));
}
