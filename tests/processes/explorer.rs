//! The explorer's API and its page.

use std::process::Command;

use gpumart_net::{Peer, PeerEvent, Role, Topic, clock};
use gpumart_payments::Secret;
use gpumart_protocol::{Additions, CardUse, Identity, Label, Layout, Signed, sample};
use reqwest::Method;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::{
    agent::{Agent, Answer, request},
    chain::{block_on, http},
    harness::{Daemon, Market, ONE_SLICED_H100, Process, gpumart, installed, text, until},
    tokens::stand_in::StandIn,
};

const HOSTILE: &str = r#"<img src=x onerror="window.hacked=1">'&"#;

pub(crate) fn get(daemon: &Value, route: &str) -> Answer {
    request(Method::GET, &format!("{}{route}", text(&daemon["http"])), &[], "")
}

impl Market {
    /// Waits until a route's answer is as wished.
    pub(crate) fn shows(&self, route: &str, holds: impl Fn(&Value) -> bool) -> Value {
        until(route, || Some(get(&self.ready, route).json(200)).filter(&holds))
    }

    /// An H100 of which one slice is leased, and four RTX 4090s.
    fn lively() -> (Self, [Daemon; 2]) {
        let (market, sliced) = Self::selling(&format!("{ONE_SLICED_H100} --country DE --http 0"));
        let whole = market.provide("whole", "--simulate RTX4090:4 --price 0.34 --country SE");
        market.run("hello", "--gpu H100").finish().json(0);
        market.shows("/v1/capacity", |it| it["leased"] == 0.0 && it["cards"] == 5.0);
        market.run("sleep", "-d --gpu H100 -- 600").finish().json(0);
        market.shows("/v1/capacity", |it| it["leased"] == 0.125 && it["cards"] == 5.0);
        (market, [sliced, whole])
    }

    /// It answers the node, as a provider must to count in the prices, while the runtime lasts.
    fn announce_hostile_names(&self) -> (Runtime, Peer) {
        let (network, key, runtime) = (self.network(), Secret::random(), Runtime::new().unwrap());
        let peer = runtime.block_on(async {
            let listen = network.default_listen(0);
            let (peer, mut inbox) =
                Peer::start(&network, &key, Role::Provider, &listen).await.unwrap();
            while !matches!(inbox.events.recv().await.unwrap(), PeerEvent::NodeConnected(_)) {}
            tokio::spawn(inbox.streams.serve(axum::Router::new()));

            let mut it = sample::announcement(1, vec![sample::offer(HOSTILE, None, "9.99")]);
            (it.issued_at, it.expires_at) = (clock::now(), clock::now() + 600);
            it.host.addresses = vec![Label::lossy(&peer.addresses()[0].to_string())];
            it.host.name = Label::lossy(HOSTILE);
            let card = CardUse { gpu: it.host.name.clone(), slice: None, size: 1, parts: vec![] };
            let more = Additions::default().and(Some(&Layout(vec![card])));
            let signed =
                Signed::sign_with(&it, more, &network.id, &Identity::from_seed(key.bytes()));
            peer.publish(Topic::Announcements, signed.unwrap().bytes()).await;
            peer
        });
        self.shows("/v1/prices", |it| it["items"].as_array().unwrap().len() == 3);
        (runtime, peer)
    }
}

#[test]
fn the_api_shows_prices_slices_trades_and_depth() {
    let (market, [sliced, _whole]) = Market::lively();
    let node = &market.ready;
    let prices = get(node, "/v1/prices").json(200);
    let row = |at: usize| ["gpu", "index", "cards"].map(|name| prices["items"][at][name].clone());
    assert_eq!(
        json!([row(0), row(1)]),
        json!([["RTX 4090", "0.34", 4.0], ["H100 SXM 80GB", "2.10", 1.0]])
    );
    let history = market.shows("/v1/prices/history?gpu=RTX%204090", |it| it["items"] != json!([]));
    assert_eq!(history["items"][0]["index"], "0.34");

    let provider =
        get(node, &format!("/v1/providers/{}", text(&sliced.ready["peer_id"]))).json(200);
    let card = &provider["hosts"][0]["cards"][0];
    let part = &card["parts"][0];
    assert_eq!(
        json!([card["slice"], card["size"], part["slice"], part["size"], part["state"]]),
        json!([null, 8, "1g.10gb", 1, "leased"])
    );

    let trades = market.shows("/v1/trades", |it| it["items"] != json!([]));
    let (trade, buyer) = (&trades["items"][0], &market.json("buyer", "wallet")["address"]);
    assert_eq!(json!([trade["price_per_hour"], trade["self_reported"]]), json!(["0.30", true]));
    assert!(!trades.to_string().to_lowercase().contains(&text(buyer)[2..].to_lowercase()));

    let _bidder = market.run("hello", "--gpu RTX4090:2 --max-price 0.20 --wait 1h");
    let depth = market.shows("/v1/depth?gpu=rtx4090", |it| it["bids"] != json!([]));
    assert_eq!(
        json!([depth["asks"], depth["bids"]]),
        json!([[{ "price": "0.34", "cards": 4.0 }], [{ "price": "0.20", "cards": 2.0 }]])
    );
}

#[test]
fn cursors_lead_through_each_list_once() {
    let (market, _providers) = Market::lively();
    for list in ["offers?sort=price-&", "offers?", "providers?", "prices?"] {
        let page = |rest: &str| get(&market.ready, &format!("/v1/{list}{rest}")).json(200);
        let name = |item: &Value| json!([item["id"], item["provider"], item["gpu"]]);
        let (mut seen, mut at) = (Vec::new(), page("limit=1"));
        loop {
            seen.extend(at["items"].as_array().unwrap().iter().map(name));
            let Some(next) = at["next"].as_str() else { break };
            at = page(&format!("limit=1&cursor={}", next.replace(' ', "%20")));
        }
        assert!(seen.len() > 1, "{list}");
        assert_eq!(seen, Vec::from_iter(page("")["items"].as_array().unwrap().iter().map(name)));
    }
}

#[test]
fn the_stream_tells_of_a_new_host() {
    let market = Market::start();
    block_on(async {
        let url = format!("{}/v1/events", text(&market.ready["http"]));
        let (mut stream, mut heard) = (http().get(url).send().await.unwrap(), String::new());
        let host = market.provide("host", ONE_SLICED_H100);
        while !heard.contains(text(&host.ready["peer_id"])) {
            heard += &String::from_utf8_lossy(&stream.chunk().await.unwrap().unwrap());
        }
        assert!(heard.contains("event: host\n"), "{heard}");
    });
}

#[test]
fn an_address_that_asks_too_often_is_refused_and_no_other() {
    let market = Market::start();
    let node = Daemon::start(market.spawn("node", "node --json --rate-limit 1"));
    let url = format!("{}/v1/capacity", text(&node.ready["http"]));
    let ask = |client| request(Method::GET, &url, &[("x-forwarded-for", client)], "");
    let refused = (0..100).map(|_| ask("192.0.2.1")).find(|it| it.status != 200).unwrap();
    assert_eq!(refused.refusal(429), "rate_limited");
    assert_eq!(refused.headers["retry-after"], "1");
    assert_eq!(ask("192.0.2.2").status, 200);
    assert_eq!(request(Method::DELETE, &url, &[], "").refusal(405), "bad_method");
}

#[test]
fn one_address_cannot_take_all_the_streams() {
    let market = Market::start();
    let url = format!("{}/v1/events", text(&market.ready["http"]));
    block_on(async {
        let mut open = Vec::new();
        // A proxy on an IPv6 socket writes IPv4 addresses in the longer way.
        let last = ["::ffff:192.0.2.1", "192.0.2.1:4711", "::ffff:192.0.2.2"];
        for client in [["192.0.2.1"; 8].as_slice(), &last].concat() {
            open.push(http().get(&url).header("x-forwarded-for", client).send().await.unwrap());
        }
        assert_eq!(
            Vec::from_iter(open[7..].iter().map(|it| it.status().as_u16())),
            [200, 429, 429, 200]
        );
    });
}

#[test]
#[ignore = "needs Chromium: run scripts/wider-tests"]
fn a_browser_filters_sorts_opens_a_provider_and_sees_a_new_offer() {
    let (market, _providers) = Market::lively();
    let _hostile = market.announce_hostile_names();
    let mut browser = Command::new("node");
    browser.arg(installed("explorer.mjs")).arg(text(&market.ready["http"]));
    let mut browser = Process::spawn(browser, market.scratch.path());
    browser.expect("waiting for a new offer");
    let _new = market.provide("new", "--simulate L4 --price 0.11");
    let exit = browser.finish();
    assert_eq!(exit.code, Some(0), "{}", exit.stderr);
}

/// Runs a script that starts a market of its own.
fn browse(script: &str) {
    let (scratch, mut browser) = (tempfile::tempdir().unwrap(), Command::new("node"));
    browser.arg(installed(script)).arg(gpumart("").get_program());
    browser.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs"));
    let output = browser.current_dir(scratch.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
#[ignore = "needs Chromium: run scripts/wider-tests"]
fn a_browser_shows_true_prices_history_and_depth() {
    browse("explorer_figures.mjs");
}

#[test]
#[ignore = "needs Chromium: run scripts/wider-tests"]
fn a_browser_keeps_its_place_and_copies_commands_that_work() {
    browse("explorer_navigation.mjs");
}

#[test]
#[ignore = "needs Chromium: run scripts/wider-tests"]
fn a_browser_sees_token_sellers_come_and_go() {
    let (market, stand_in) = (Market::start(), StandIn::start());
    let mut browser = Command::new("node");
    browser.arg(installed("explorer.mjs")).args([text(&market.ready["http"]), "--tokens"]);
    let mut browser = Process::spawn(browser, market.scratch.path());
    browser.expect("waiting for token sellers");
    let sell = |home, flags: &str| market.sell(home, &stand_in, flags);
    let small = "--simulated --context 1024 --concurrency 2 --min-charge 0";
    let dearer = sell(
        "dearer",
        &format!("--model Acme/Chat --input-price 0.10 --output-price 0.40 --country SE {small}"),
    );
    let _cheaper = sell(
        "cheaper",
        "--model acme/chat --revision v2 --quantization q4_k_m --input-price 0.05 \
         --cached-input-price 0.01 --output-price 0.20 --min-charge 0.02 --country DE \
         --simulated --context 2048 --concurrency 8",
    );
    let name = shlex::try_quote(HOSTILE).unwrap();
    let names = format!("--model {name} --revision {name} --quantization {name}");
    let _hostile = sell("hostile", &format!("{names} --input-price 9 --output-price 9.99 {small}"));
    browser.expect("waiting for a seller to leave");
    dearer.stop();
    let exit = browser.finish();
    assert_eq!(exit.code, Some(0), "{}", exit.stderr);
}

#[test]
#[ignore = "needs schemathesis: run scripts/wider-tests"]
fn schemathesis_finds_no_fault_at_a_node_or_a_provider() {
    let (market, [sliced, _whole]) = Market::lively();
    let _hostile = market.announce_hostile_names();
    // With a lease, its routes get past the token. It has ended, so that none of them waits.
    let agent = Agent::start();
    let lease = agent.lease(&agent.order("hello", 10));
    agent.receipt(&lease);
    let held = format!(
        "headers = {{ Authorization = 'Bearer {}' }}\n[parameters]\nid = '{}'\n",
        text(&lease["token"]),
        text(&lease["terms"]["lease"]),
    );
    let known = format!("[parameters]\nprovider = '{}'\n", text(&sliced.ready["peer_id"]));
    for (daemon, settings) in [(&market.ready, known), (&agent.host.ready, held)] {
        market.write("schemathesis.toml", settings);
        let mut run = Command::new(installed("venv/bin/schemathesis"));
        run.arg("run").arg(format!("{}/openapi.json", text(&daemon["http"])));
        run.args(["--seed", "1", "--max-examples", "25", "--phases", "examples,coverage,fuzzing"]);
        // The stream has no end.
        run.args(["--exclude-path-regex", "/events$", "--checks"]).arg(
            "not_a_server_error,status_code_conformance,content_type_conformance,\
             response_headers_conformance,response_schema_conformance",
        );
        let exit = Process::spawn(run, market.scratch.path()).finish();
        assert_eq!(exit.code, Some(0), "{}{}", exit.stdout, exit.stderr);
    }
}
