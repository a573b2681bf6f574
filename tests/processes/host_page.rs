//! What tells a host's owner how it is doing: its page, and its webhook.
#![cfg(target_os = "linux")]

use std::{
    process::Command,
    sync::{Arc, Mutex},
};

use axum::{Json, Router, http::StatusCode, routing::post};
use gpumart_nvml_sim::{Machine, Xid};
use serde_json::{Value, json};
use tokio::{net::TcpListener, runtime::Runtime};

use crate::{
    driver::{H100, Rig, Z9},
    explorer::get,
    harness::{Daemon, Market, Process, installed, program, text, until},
};

#[test]
fn a_webhook_hears_of_a_fault_and_of_its_end_even_if_it_fails_at_first() {
    let (market, runtime) = (Market::start(), Runtime::new().unwrap());
    let posts = Arc::new(Mutex::new(Vec::<Value>::new()));
    let heard = posts.clone();
    let hook = post(async move |Json(body)| {
        heard.lock().unwrap().push(body);
        if heard.lock().unwrap().len() > 1 { StatusCode::OK } else { StatusCode::BAD_GATEWAY }
    });
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("http://{}/s3cret", listener.local_addr().unwrap());
    runtime.spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let router = Router::new().route("/s3cret", hook.clone());
            tokio::spawn(gpumart_net::server::serve_one(stream, router));
        }
    });
    let nth = |number: usize| {
        let post = until("a post", || posts.lock().unwrap().get(number).cloned());
        (json!([post["event"], post["resolved"]]), text(&post["text"]).to_owned())
    };

    let rig = Rig::new(&market, "host", &Machine::of(&[Z9]));
    let host = rig.provide(&format!("--notify {url}"));
    rig.with(|it| it.xids.push(Xid { card: 0, number: 48, instance: None }));
    assert_eq!(nth(1), nth(0));
    assert!(nth(1).0 == json!(["fault", false]) && nth(1).1.contains("XID 48"), "{:?}", nth(1));
    assert!(market.call("host", "provide status").stdout.contains("Problem: "));
    market.json("host", "provide relist 0");
    assert_eq!(nth(2).0, json!(["fault", true]));
    assert!(!host.process.stderr().contains("s3cret"));

    let mut market = market;
    market.devnet = None;
    let is_unreachable = |it: &Value| it["event"] == "unreachable";
    until("the lost node", || posts.lock().unwrap().iter().any(is_unreachable).then_some(()));
}

/// A host with a settled lease, an open one, a delisted card, a rival, and two bids that it misses.
fn busy_host(market: &Market) -> (Vec<Daemon>, Vec<Process>, String) {
    let mut machine = Machine::of(&[H100; 4]);
    machine.cards.iter_mut().for_each(|card| card.milliwatts = Some(71_000));
    let rig = Rig::new(market, "host", &machine);
    let hosts =
        vec![rig.provide("--keep 3"), market.provide("rival", "--simulate H100 --price 2.90")];
    market.json("buyer", "wallet fund 100");
    market.run("hello", "").finish().json(0);
    market.run("sleep", "-d -- 600").finish().json(0);
    rig.with(|it| it.xids.push(Xid { card: 2, number: 48, instance: None }));
    let waiting = |flags: &str| {
        market.spawn("buyer", &format!("run '{}' --wait 10m {flags}", program("hello")))
    };
    let mut others =
        vec![waiting("--gpu H100 --max-price 1.50"), waiting(r#"--where 'gpu="<b>B200"'"#)];
    market.shows("/v1/capacity", |it| it["bids"] == 2);
    let mut page = market.spawn("host", "provide page --json --power-price 0.30");
    let url = serde_json::from_str::<Value>(&page.first_line()).unwrap()["url"].take();
    others.push(page);
    (hosts, others, text(&url).to_owned())
}

#[test]
fn the_page_shows_the_host_to_whoever_has_its_address_and_a_strangers_text_as_text() {
    let market = Market::start();
    market.call("host", "provide page").assert_refused(1, "no provider is running");
    let (hosts, _others, url) = busy_host(&market);
    let fetch = |url: &str| get(&json!({ "http": url }), "");
    let page = || fetch(&url).body;
    for words in [
        "XID 48",
        "its owner keeps it",
        "1 lease",
        " kWh",
        "2.10 to 2.90",
        "Your price is 2.10",
        "&lt;b&gt;B200",
    ] {
        until(words, || page().contains(words).then_some(()));
    }
    assert!(!page().contains("<b>"));
    assert_eq!(fetch(&format!("{url}0")).status, 404);
    drop(hosts);
    assert!(page().contains("The daemon does not answer"));
}

#[test]
#[ignore = "needs Chromium: run scripts/wider-tests"]
fn a_browser_shows_each_part_of_the_page_at_desktop_and_phone_widths() {
    let market = Market::start();
    let (_hosts, _others, url) = busy_host(&market);
    let mut browser = Command::new("node");
    browser.arg(installed("host_page.mjs")).arg(url);
    let exit = Process::spawn(browser, market.scratch.path()).finish();
    assert_eq!(exit.code, Some(0), "{}", exit.stderr);
}
