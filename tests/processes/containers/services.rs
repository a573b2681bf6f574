//! Services whose replicas are a small stand-in server: the address, scaling and failures.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use reqwest::Method;
use rustix::process::Signal;
use serde_json::json;

use super::*;
use crate::{
    agent::{Answer, request},
    harness::{installed, until, usdc},
};

const SMALL: &str = "--slice 1g.6gb";

/// A service, by what `serve` printed.
pub(super) struct Served(pub(super) Value);

impl Served {
    fn call(&self, method: Method, path: &str, body: &str) -> Answer {
        let key = format!("Bearer {}", text(&self.0["api_key"]));
        request(
            method,
            &format!("{}{path}", text(&self.0["url"])),
            &[("authorization", &key)],
            body,
        )
    }

    pub(super) fn get(&self, path: &str) -> Answer {
        self.call(Method::GET, path, "")
    }

    /// Asks for a stream, and reads nothing yet.
    fn open(&self, events: u32) -> TcpStream {
        let (address, prefix) =
            text(&self.0["url"])["http://".len()..].split_at("127.0.0.1:00000".len());
        let (mut stream, key) = (TcpStream::connect(address).unwrap(), text(&self.0["api_key"]));
        let head = format!("Host: {address}\r\nAuthorization: Bearer {key}\r\nConnection: close");
        write!(stream, "POST {prefix}/stream/{events} HTTP/1.1\r\n{head}\r\n\r\n").unwrap();
        stream
    }
}

fn words_in(mut stream: TcpStream) -> usize {
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.1 200") && answer.ends_with("0\r\n\r\n"), "{answer}");
    answer.matches("word").count()
}

impl Market {
    fn serve_line(&self, flags: &str) -> String {
        if !self.path("app").exists() {
            self.write("app/replica.py", include_str!("../../outside/replica.py"));
        }
        format!(
            "serve {SMALL} --name api --image {} --workdir app --port 8000 {flags}",
            image("tools")
        )
    }

    fn serve(&self, flags: &str) -> Served {
        Served(self.json("buyer", &self.serve_line(&format!("{flags} -- python3 replica.py"))))
    }

    /// Waits until the service has this many leases, all ready, and returns them.
    #[track_caller]
    pub(super) fn await_replicas(&self, name: &str, count: usize) -> Vec<Value> {
        until("the replicas", || {
            let all =
                self.json("buyer", &format!("top {name}"))["replicas"].as_array().unwrap().clone();
            (all.len() == count && all.iter().all(|it| it["state"] == "ready")).then_some(all)
        })
    }

    /// Ends a service, and checks that the wallet has lost exactly what its receipts say.
    fn end_service(&self, name: &str) -> Value {
        let job = self.json("buyer", &format!("down {name}"));
        let receipts = job["leases"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| self.json("buyer", &format!("down {}", text(it))));
        let charged: u64 =
            receipts.inspect(|it| self.assert_billed(it)).map(|it| usdc(&it["charged"])).sum();
        assert_eq!(
            [usdc(&job["charged"]), 100_000_000 - usdc(&self.json("buyer", "wallet")["free"])],
            [charged; 2]
        );
        job
    }
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_burst_scales_from_zero_to_three_and_back_and_nothing_is_paid_at_zero() {
    let (market, first) = selling("");
    let second = market.provide("second", &host_flags("").replace("--price 36", "--price 48"));
    until("both offers", || (market.offers(SMALL).len() == 2).then_some(()));
    let api = market.serve(
        "--replicas 0..5 --concurrency 2 --up-delay 1s --down-delay 3s --max-hourly 35 --budget 20",
    );
    assert_eq!(market.await_job("api", "running")["leases"], json!([]));
    assert_eq!(usdc(&market.json("buyer", "wallet")["free"]), 100_000_000);

    // The load asks for five, and the cap has room for 9 + 12 + 9 an hour.
    let burst = Vec::from_iter((0..12).map(|_| api.open(600)));
    let replicas = market.await_replicas("api", 3);
    let hosts = [&first, &second]
        .map(|host| replicas.iter().filter(|it| it["provider"] == host.ready["peer_id"]).count());
    assert_eq!(hosts, [2, 1]);
    until("the cap", || {
        market.json("buyer", "jobs api")[0]["detail"]
            .as_str()?
            .contains("leaves 5.00")
            .then_some(())
    });
    let is_full =
        |it: &Value| json!([it["in_flight"], it["waiting"], it["target"]]) == json!([6, 6, 5]);
    until("full replicas", || Some(market.json("buyer", "top api")).filter(is_full));

    drop(burst);
    market.await_replicas("api", 0);
    let idle = market.await_job("api", "running");
    assert_eq!(idle["estimate"], idle["charged"]);
    assert_eq!(usdc(&market.json("buyer", "wallet")["free"]), 100_000_000 - usdc(&idle["charged"]));
    assert_eq!(words_in(api.open(2)), 2);
    assert_eq!(market.end_service("api")["leases"].as_array().unwrap().len(), 4);
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn the_address_has_a_key_and_limits_and_outlasts_the_engine_and_an_update() {
    let (market, _host) = selling("");
    let api = market.serve("--max-requests 3 -e VERSION=1");
    let url = text(&api.0["url"]);
    assert_eq!(
        request(Method::GET, url, &[("authorization", "Bearer no")], "").refusal(401),
        "invalid_api_key"
    );
    let seen = api.call(Method::POST, "/a%20b?c=d", "held").json(200);
    assert_eq!(
        json!([seen["path"], seen["body"], seen["headers"]["authorization"]]),
        json!(["/a%20b?c=d", "held", null])
    );
    assert_eq!(market.files_holding("host", text(&api.0["api_key"])), "");

    let streams = [api.open(600), api.open(600)];
    until("the streams", || (api.get("/open").json(200) == 2).then_some(()));
    let third = api.open(600);
    until("the third", || (market.json("buyer", "top api")["in_flight"] == 3).then_some(()));
    assert_eq!(api.get("/").refusal(429), "rate_limit_exceeded");
    drop((streams, third));
    until("the cancels", || (api.get("/open").body == "0").then_some(()));
    let metrics = until("the metrics", || {
        Some(api.get("/metrics").body).filter(|it| it.contains("usdc_per_million_tokens "))
    });
    assert!(
        metrics.contains("first_token_seconds{quantile=\"0.95\"}")
            && metrics.contains("replicas{state=\"ready\"} 1"),
        "{metrics}"
    );

    // A newer build replaces the engine only once it has no request open.
    let (old, held) = (market.json("buyer", "engine")["pid"].take(), api.open(600));
    held.peek(&mut [0]).unwrap();
    market.install_copy("newer", 1);
    market.run_copy("newer");
    assert_eq!(market.json("buyer", "engine")["pid"], old);
    drop(held);
    until("another engine", || {
        market.run_copy("newer");
        market.json("buyer", "engine")["pid"].as_u64().filter(|it| old != *it)
    });

    market.signal_engine("buyer", Signal::KILL);
    let replica = market.await_replicas("api", 1);
    assert_eq!(api.get("/").json(200)["VERSION"], "1");

    // The old replica finishes its stream.
    let mut long = api.open(15);
    long.peek(&mut [0]).unwrap();
    market
        .call("buyer", &market.serve_line("-- true"))
        .assert_refused(1, "`serve --update` changes it");
    assert_eq!(market.serve("--update -e VERSION=2").0, api.0);
    assert_eq!(api.get("/").json(200)["VERSION"], "2");
    assert_eq!(words_in(long), 15);
    let updated = market.await_replicas("api", 1);
    assert_ne!(updated[0]["lease"], replica[0]["lease"]);

    let bad = market
        .call("buyer", &market.serve_line("--update -- sh -c 'echo no such weights; exit 3'"));
    bad.assert_refused(1, "version 2 serves on");
    assert!(bad.stderr.contains("exited with 3\n    no such weights"), "{}", bad.stderr);
    market.serve("--update -e VERSION=2 --max-requests 9");
    assert_eq!(market.await_replicas("api", 1)[0]["lease"], updated[0]["lease"]);

    long = api.open(5);
    long.peek(&mut [0]).unwrap();
    assert_eq!(market.end_service("api")["budget"], "10.00");
    assert_eq!(words_in(long), 5);
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_shared_service_wakes_drains_and_outlasts_its_gateways_restart() {
    let (mut market, _host) = selling("");
    let local = market.serve("--replicas 0..1 --down-delay 20s");
    let url = market.json("buyer", "share api")["url"].clone();
    let shared = Served(json!({ "url": url, "api_key": local.0["api_key"] }));
    assert_eq!(request(Method::GET, text(&url), &[], "").status, 401);
    let seen = shared.get("/x?y").json(200);
    assert_eq!(json!([seen["path"], seen["headers"]["authorization"]]), json!(["/x?y", null]));
    assert!(text(&url).ends_with(text(&seen["headers"]["x-forwarded-prefix"])));
    let head = market.shell(&format!(
        "curl -sI -X GET -H 'X-Api-Key: {}' {}/moved",
        text(&local.0["api_key"]),
        text(&url)
    ));
    assert!(head.finish().output().contains(&format!("location: {}/here", text(&url))));

    let long = shared.open(12);
    long.peek(&mut [0]).unwrap();
    market.serve("--update --no-api-key -e VERSION=2");
    assert_eq!(words_in(long), 12);
    market.await_replicas("api", 1);
    for address in [&local.0["url"], &url] {
        let client = format!(
            "{} {} {}",
            installed("venv/bin/python"),
            installed("websocket_client.py"),
            text(address)
        );
        assert_eq!(market.shell(&client).finish().output(), "one 3\ntwo 300000\n");
    }

    market.json("buyer", "engine stop");
    market.devnet.take().unwrap().stop();
    market.start_devnet("");
    let is_back = |it: &Answer| it.status == 200;
    let back =
        until("the gateway", || Some(request(Method::GET, text(&url), &[], "")).filter(is_back));
    assert_eq!(back.json(200)["VERSION"], "2");

    assert_eq!(market.json("buyer", "share api")["url"], url);
    market.json("buyer", "share api --revoke");
    assert_eq!(shared.get("/").status, 404);
    assert_ne!(market.json("buyer", "share api")["url"], url);
    market.end_service("api");
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_service_that_never_gets_ready_stops_spending_and_shows_its_log() {
    let (market, _host) = selling("");
    let hanging = market
        .serve_line("--start-timeout 2s --grace 0 -- sh -c 'echo loading for ever >&2; sleep 600'");
    market
        .call("buyer", &hanging.replace("--port", "--budget 0.001 --port"))
        .assert_refused(1, "the least charge is 0.01");
    market
        .call("buyer", &hanging.replace("--port", "--gpu B200 --port"))
        .assert_refused(1, "no offer matches");
    assert_eq!(market.json("buyer", "jobs"), json!([]));

    let api = Served(market.json("buyer", &hanging));
    let held = api.get("/");
    assert!(
        held.refusal(503) == "no_replica" && held.body.contains("2 replicas in a row have failed"),
        "{held:?}"
    );
    let followed = market.call("buyer", "attach api");
    assert!(
        followed.code == Some(125) && followed.stdout.contains("\n    loading for ever"),
        "{followed:?}"
    );
    let job = market.await_job("api", "failed");
    assert!(text(&job["detail"]).contains("failed its probe for 2s"), "{job}");
    assert!(market.call("buyer", "logs api").output().contains("loading for ever"));
    assert_eq!(market.end_service("api")["leases"].as_array().unwrap().len(), 2);
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_skypilot_service_is_probed_as_its_file_says_and_ends_with_its_budget() {
    let (market, _host) = selling("--internet");
    market.write("app/replica.py", include_str!("../../outside/replica.py"));
    let file = format!(
        "name: sky\nworkdir: app\nenvs: {{MODEL: small}}\nsecrets: {{KEY: }}\nrun: exec python3 replica.py 8081\n\
         resources: {{accelerators: 'A30:0.25', ports: 8081, image_id: 'docker:{}'}}\n\
         service:\n  replicas: 2\n  load_balancing_policy: round_robin\n  readiness_probe:\n    path: /probe\n    \
         headers: {{Authorization: Bearer $KEY}}\n    post_data: {{model: $MODEL, max_tokens: 1}}\n",
        image("tools")
    );
    market.write("sky.yaml", file);
    let api =
        Served(market.json("buyer", "serve sky.yaml --secret KEY=sesame --budget 0.32 --grace 0"));
    assert_eq!(json!([api.0["name"], api.0["api_key"]]), json!(["sky", "sesame"]));
    market.await_replicas("sky", 2);
    let mut numbers =
        [(); 2].map(|()| api.get("/").json(200)["SKYPILOT_SERVE_REPLICA_ID"].to_string());
    numbers.sort();
    assert_eq!(numbers, ["\"1\"", "\"2\""]);
    let logs = market.call("buyer", "logs sky");
    assert!(
        logs.output().contains("POST /probe") && logs.output().contains("\"model\":\"small\""),
        "{logs:?}"
    );
    assert_eq!(market.lease("sky")["slice"], "1g.6gb");

    let job = market.await_job("sky", "failed");
    assert_eq!(job["detail"], "its budget of 0.32 USDC is spent");
    assert!((270_000..=320_000).contains(&usdc(&market.end_service("sky")["charged"])));
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_server_keeps_its_lease_in_the_background_and_while_a_request_blocks_its_probes() {
    let (market, _host) = selling("--internet");
    market.write("app/replica.py", include_str!("../../outside/replica.py"));
    let file = format!(
        "name: sky\nworkdir: app\nrun: python3 replica.py &\n\
         resources: {{accelerators: 'A30:0.25', ports: 8000, image_id: 'docker:{}'}}\n\
         service:\n  readiness_probe: {{path: /, timeout_seconds: 1, endpoint_probe_interval_seconds: 1, \
         consecutive_failure_threshold_timeout: 4}}\n",
        image("tools")
    );
    market.write("sky.yaml", file);
    let api = Served(market.json("buyer", "serve sky.yaml --grace 0"));
    assert_eq!(api.get("/block/9").json(200), json!(null));
    assert_eq!(api.get("/").json(200)["SKYPILOT_SERVE_REPLICA_ID"], "1");
    market
        .call("buyer", "serve sky.yaml --grace 0 --update --max-hourly 0.001")
        .assert_refused(1, "would leave no replica");
    assert_eq!(market.end_service("sky")["leases"].as_array().unwrap().len(), 1);
}
