//! The node's gateway, for programs that speak only HTTP.

use std::{io::Write, net::TcpStream, process::Command};

use base64::{Engine, prelude::BASE64_STANDARD};
use gpumart_net::{clock, raise_file_limit};
use gpumart_protocol::Usdc;
use reqwest::Method;
use serde_json::{Value, json};

use crate::{
    agent::{Agent, DEPOSIT, HOST, request},
    harness::{Daemon, Market, ONE_SLICED_H100, Process, text, until},
};

#[test]
fn a_whole_lease_goes_through_the_gateway_to_a_provider_with_no_http_port() {
    let agent = Agent::through_gateway();
    let mut order = agent.order("hello", 10);
    (order["hold"], order["job"]["wasm"]) = (true.into(), json!({ "path": "job.wat" }));
    let lease = agent.lease(&order);
    let program = std::fs::read_to_string(crate::harness::program("hello")).unwrap();
    agent.call(&lease, Method::PUT, "/files/job.wat", None, &program).json(200);
    agent.call(&lease, Method::POST, "/start", None, "").json(200);
    let logs = agent.call(&lease, Method::GET, "/logs?follow=true&stream=stdout", None, "");
    assert_eq!(
        (&*logs.body, &logs.headers["content-security-policy"]),
        ("hello\n", &"sandbox; default-src 'none'".parse().unwrap())
    );
    agent.market.assert_billed(&agent.receipt(&lease));
}

#[test]
fn quotes_and_the_catalogue_carry_the_public_address_and_nothing_else_is_forwarded() {
    let (market, host) = Market::selling(ONE_SLICED_H100);
    let node =
        Daemon::start(market.spawn("node", "node --public-url https://gpus.example/market/"));
    let ask = |method, route: &str, body: Value| {
        request(method, &format!("{}{route}", text(&node.ready["http"])), &[], body.to_string())
    };
    let provider = format!("/v1/providers/{}", text(&host.ready["peer_id"]));
    let lease_url = format!("https://gpus.example/market{provider}/v1/leases");

    let quotes = ask(Method::POST, "/v1/quotes", json!({ "vram": "30GB", "limit": 2 })).json(200);
    let quote = &quotes["items"][0];
    assert_eq!(
        json!([quote["slice"], quotes["items"][1]["slice"], quote["lease_url"]]),
        json!(["3g.40gb", "4g.40gb", lease_url])
    );
    let signed = gpumart_protocol::Signed::<gpumart_protocol::Announcement>::open_base64(
        text(&quote["signed"]),
        &market.network().id,
    );
    assert_eq!(signed.unwrap().signer().to_string(), host.ready["peer_id"]);
    assert_eq!(
        ask(Method::POST, "/v1/quotes", json!({ "colour": "red" })).refusal(400),
        "bad_request"
    );

    let catalogue = ask(Method::GET, "/discovery/resources?limit=1&offset=2", json!({})).json(200);
    let (item, ways) = (&catalogue["items"][0], &catalogue["items"][0]["accepts"]);
    assert_eq!(json!([item["resource"], catalogue["pagination"]["total"]]), json!([lease_url, 6]));
    assert_eq!(
        json!([ways[0]["scheme"], ways[1]["scheme"], ways[1]["amount"]]),
        json!(["batch-settlement", "exact", "10000"])
    );

    let wasm = json!({ "base64": BASE64_STANDARD.encode(r#"(module (func (export "_start")))"#) });
    let order = json!({ "offer": quote["id"], "seconds": 1, "job": { "wasm": wasm } });
    assert_eq!(
        ask(Method::POST, &format!("{provider}/v1/leases"), order).quote()["resource"]["url"],
        lease_url
    );
    let stranger = gpumart_protocol::sample::identity(9).key();
    for (route, status, code) in [
        (format!("{provider}/v1/offers"), 404, "not_found"),
        (format!("{provider}/v1/leasesX"), 404, "not_found"),
        (format!("/v1/providers/{stranger}/v1/leases"), 404, "no_such_provider"),
        ("/v1/providers/localhost/v1/leases".to_owned(), 400, "bad_path"),
    ] {
        assert_eq!(ask(Method::GET, &route, json!({})).refusal(status), code, "{route}");
    }
    market.call("other", "node --public-url http://gpus.example").assert_refused(2, "use https");
}

#[test]
fn requests_that_stall_hold_up_no_payment_even_at_a_node_that_starts_with_few_files() {
    const MORE_THAN_ITS_STREAMS: usize = 800;
    raise_file_limit();
    let mut market = Market::start();
    let host = market.provide("host", HOST);
    let mut node = Command::new("sh");
    node.args(["-c", r#"ulimit -Sn 256 && exec "$0" node --json --home gateway --network "$1""#]);
    node.args([env!("CARGO_BIN_EXE_gpumart"), text(&market.ready["network"])]);
    let node = Daemon::start(Process::spawn(node, market.scratch.path()));
    market.ready["http"] = node.ready["http"].clone();
    let agent = Agent::of(market, host, None);
    let mut order = agent.order("hello", 10);
    order["hold"] = true.into();
    let (mut channel, payment) = agent.sign(&order, DEPOSIT, clock::now());
    let lease = agent.create(&order, &payment).json(201);

    let (address, provider) =
        (text(&node.ready["http"]).replace("http://", ""), text(&agent.host.ready["peer_id"]));
    let stall = |route: &str| {
        let line = format!("POST /v1/providers/{provider}/v1/leases{route} HTTP/1.1");
        let head = format!("{line}\r\nhost: {address}\r\ncontent-length: 9\r\n\r\n");
        let mut stream = TcpStream::connect(&address).unwrap();
        stream.write_all(head.as_bytes()).map(|()| stream).unwrap()
    };
    let mut extend = || {
        let more = agent.pay(&mut channel, Usdc::from_micros(50_000), Usdc::ZERO, 0);
        let answer = agent.call(&lease, Method::POST, "/extend", Some(&more), r#"{"seconds":5}"#);
        answer.json(200)["paid_seconds"].clone()
    };

    // A probe may take a stream just as a stalled request asks for it, so each is followed by one more.
    let mut orders = Vec::from_iter((0..MORE_THAN_ITS_STREAMS).map(|_| stall("")));
    until("the streams to run out", || {
        let answer = agent.send(Method::POST, "", &[], "{}");
        orders.push(stall(""));
        answer.body.contains("streams to it are open").then_some(())
    });
    assert_eq!(extend(), 15);
    drop(orders);
    let route = format!("/{}/extend", text(&lease["id"]));
    let _payments = Vec::from_iter((0..MORE_THAN_ITS_STREAMS).map(|_| stall(&route)));
    assert_eq!(extend(), 20);
}
