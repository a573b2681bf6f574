//! Leases that nodes pay for while their buyer is away, and deposits that nodes help to get back.

use gpumart_payments::Ledger;
use gpumart_protocol::api::keeper_token;
use reqwest::Method;
use rustix::process::{Signal, kill_process};
use serde_json::{Value, json};

use crate::{
    agent::Agent,
    chain::block_on,
    harness::{Daemon, Market, text, until, usdc},
};

/// A hundredth of a USDC a second.
const HOST: &str = "--simulate H100:2 --price 36";

/// Starts two nodes, and makes them the ones that the network file names.
fn two_keepers(market: &Market, flags: &str) -> [Daemon; 2] {
    let nodes =
        ["one", "two"].map(|it| Daemon::start(market.spawn(it, &format!("node --json {flags}"))));
    let addresses = nodes.iter().flat_map(|it| it.ready["addresses"].as_array().unwrap());
    let mut network = market.network();
    network.peers = addresses.map(|it| text(it).parse().unwrap()).collect();
    network.save(text(&market.ready["network"]).as_ref()).unwrap();
    nodes
}

fn leases_in(market: &Market, file: &str) -> Vec<gpumart_payments::LedgerEntry<Value>> {
    block_on(Ledger::open(&market.path(file), &market.network().id).unwrap().list(0)).unwrap()
}

/// Whether the node of this home has stopped paying for its one lease, and dropped its keys.
fn has_stopped(market: &Market, home: &str) -> bool {
    let kept = leases_in(market, &format!("{home}/node/kept.sqlite")).remove(0);
    kept.is_final() && kept.record["secrets"].is_null()
}

#[test]
fn a_job_outlives_its_sleeping_buyer_and_a_keeper_and_its_files_come_home() {
    let market = Market::start();
    let [one, two] = two_keepers(&market, "");
    let _host = market.provide("host", HOST);
    market.json("buyer", "wallet fund 100");
    let exit = market.run("late", "-d --name night --budget 3 --out results").finish();
    let job = exit.json(0);
    assert!(exit.stderr.contains("3.00 USDC is in escrow"), "{}", exit.stderr);
    assert_eq!(job["keepers"].as_array().unwrap().len(), 2);
    let listed = market.call("buyer", "ps").stdout;
    assert!(
        listed.contains("night: the engine pays; if this machine is away, 2 keepers do until"),
        "{listed}"
    );

    let engine = market.signal_engine("buyer", Signal::STOP);
    // The keeper that would pay first is killed for good, and the other is killed and restarted.
    let is_first = job["keepers"][0] == one.ready["peer_id"];
    let (home, other) = if is_first { ("two", &two) } else { ("one", &one) };
    let listen = text(&other.ready["addresses"][0]).split("/p2p/").next().unwrap().to_owned();
    drop((one, two));
    let _other = Daemon::start(market.spawn(home, &format!("node --json --listen {listen}")));
    until("the job's end", || has_stopped(&market, home).then_some(()));
    assert_eq!(
        leases_in(&market, "buyer/buyer/ledger.sqlite")[0].channel.signed().micros(),
        600_000
    );
    assert!(!market.path("results/out.txt").exists());

    kill_process(engine, Signal::CONT).unwrap();
    until("the outputs", || market.path("results/out.txt").exists().then_some(()));
    let ended = market.await_job("night", "succeeded");
    assert_eq!(market.read("results/out.txt"), b"asleep\n");
    let receipt = market.json("buyer", "down night");
    assert!(receipt["seconds"].as_u64().unwrap() >= 80 && receipt["charged"] == ended["charged"]);
    market.assert_billed(&receipt);
    assert_eq!(market.json("buyer", "wallet")["escrowed"], "0.00");
}

#[test]
fn a_keepers_token_reads_the_status_and_extends_and_nothing_else() {
    let agent = Agent::start();
    let mut order = agent.order("sleep", 20);
    order["job"]["args"] = json!(["600"]);
    let (mut channel, payment) =
        agent.sign(&order, crate::agent::DEPOSIT, gpumart_net::clock::now());
    let lease = agent.create(&order, &payment).json(201);
    let kept = json!({ "id": lease["id"], "token": keeper_token(text(&lease["token"])) });
    for (method, route) in [
        (Method::DELETE, ""),
        (Method::GET, "/logs"),
        (Method::GET, "/files"),
        (Method::GET, "/metrics"),
        (Method::GET, "/task"),
        (Method::GET, "/ssh"),
        (Method::GET, "/shares"),
        (Method::PUT, "/secrets"),
        (Method::POST, "/exec"),
        (Method::POST, "/stdin"),
        (Method::POST, "/start"),
        (Method::POST, "/limit"),
        (Method::POST, "/fetched"),
    ] {
        assert_eq!(
            agent.call(&kept, method, route, None, "{}").refusal(403),
            "keeper_token",
            "{route}"
        );
    }
    let payment = agent.pay(&mut channel, "0.10".parse().unwrap(), Default::default(), 0);
    let extended =
        agent.call(&kept, Method::POST, "/extend", Some(&payment), r#"{"seconds":10}"#).json(200);
    let status = agent.call(&kept, Method::GET, "", None, "").json(200);
    assert_eq!(
        json!([status["paid_seconds"], status["token"], extended["token"]]),
        json!([30, null, null])
    );
    assert_ne!(status["state"], "ended");
}

#[test]
fn a_node_keeps_no_more_than_its_bound_and_stops_when_a_provider_does() {
    let market = Market::start();
    let _nodes = two_keepers(&market, "--max-kept 1");
    let _host = market.provide("host", "--simulate H100:3 --price 36");
    market.json("buyer", "wallet fund 100");
    let start =
        |flags: &str| market.run("sleep", &format!("-d --no-restart {flags} -- 600")).finish();
    let kept = start("").json(0);
    let (unkept, declined) = (start(""), start("--no-keeper").json(0));
    assert!(unkept.stderr.contains("no keeper took the lease"), "{unkept:?}");
    assert_eq!([&unkept.json(0)["keepers"], &declined["keepers"]], [&json!([]); 2]);
    assert_eq!([&kept["deposit"], &declined["deposit"]], ["10.00", "6.00"]);

    market.signal_engine("buyer", Signal::KILL);
    market.json("host", &format!("provide evict {} --reason test", text(&kept["lease"])));
    until("both keepers to stop", || {
        ["one", "two"].iter().all(|it| has_stopped(&market, it)).then_some(())
    });
    market.json("buyer", "down --all");
    assert_eq!(market.json("buyer", "wallet")["escrowed"], "0.00");
}

#[test]
fn a_vanished_providers_deposit_comes_back_unasked_to_a_wallet_with_no_eth() {
    let (market, host) = Market::selling(HOST);
    let address = market.json("poor", "wallet")["address"].clone();
    market.json("buyer", &format!("wallet send 20 --to {}", text(&address)));
    let line =
        format!("run '{}' -d --name it --patience 5s -- 600", crate::harness::program("sleep"));
    market.json("poor", &line);
    assert_eq!(market.json("poor", "wallet")["eth"], "0.00");
    drop(host);

    // No command of the buyer's runs from here on.
    until("the deposit", || {
        market.advance(600);
        std::thread::sleep(std::time::Duration::from_millis(300));
        (market.balance(text(&address)) == 20_000_000).then_some(())
    });
    let job = until("its cost", || {
        Some(market.json("poor", "jobs it")[0].take()).filter(|it| it["estimate"] == "0.00")
    });
    assert_eq!((text(&job["state"]), usdc(&job["charged"])), ("failed", 0));
    assert_eq!(market.json("poor", "wallet")["eth"], "0.00");
}
