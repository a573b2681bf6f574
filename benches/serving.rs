//! What a service's address adds to a request, and what many open streams cost the engine.
//!
//! Replicas are `tests/outside/replica.py` in real containers, and each figure is one line of JSON.
//! It runs under `scripts/with-engine`; see docs/performance.md.

mod rig;

use std::{
    env,
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    process::Command,
    thread,
    time::Instant,
};

use rig::{
    harness::{Market, Process, installed, peak_mib, text, until},
    *,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};

const REQUESTS: usize = 2000;
const REPLICAS: usize = 10;
const STREAMS: usize = 2000;
const OPENERS: usize = 20;
/// Each stream has an event a second.
const EVENTS: usize = 60;

fn rig(name: &str) -> String {
    env::var(format!("GPUMART_TEST_{name}")).expect("scripts/with-engine sets it")
}

/// A client's connection, which stays open.
struct Client(BufReader<TcpStream>, String);

impl Client {
    fn of(service: &Value) -> Self {
        let address = &text(&service["url"])["http://".len()..];
        let stream = TcpStream::connect(address).unwrap();
        stream.set_nodelay(true).unwrap();
        let head =
            format!("Host: {address}\r\nAuthorization: Bearer {}", text(&service["api_key"]));
        Self(BufReader::new(stream), head)
    }

    /// Sends a chat of 2 KB, and gives the answer's head.
    fn ask(&mut self, path: &str) -> String {
        let body =
            json!({"messages": [{"role": "user", "content": "word ".repeat(400)}]}).to_string();
        let request = format!(
            "POST {path} HTTP/1.1\r\n{}\r\nContent-Length: {}\r\n\r\n{body}",
            self.1,
            body.len()
        );
        self.0.get_mut().write_all(request.as_bytes()).unwrap();
        self.read_until("\r\n\r\n").to_lowercase()
    }

    fn read_until(&mut self, end: &str) -> String {
        let mut read = String::new();
        while !read.ends_with(end) {
            assert_ne!(self.0.read_line(&mut read).unwrap(), 0, "{read}");
        }
        read
    }

    /// The milliseconds to a whole answer, which must have this status.
    fn time(&mut self, status: &str) -> f64 {
        let began = Instant::now();
        let head = self.ask("/v1/chat/completions");
        let length = head.split_once("content-length: ").unwrap().1.lines().next().unwrap();
        self.0.read_exact(&mut vec![0; length.parse().unwrap()]).unwrap();
        assert_eq!(&head[9..12], status, "{head}");
        began.elapsed().as_secs_f64() * 1000.0
    }
}

fn percentiles(mut times: Vec<f64>) -> Value {
    times.sort_by(f64::total_cmp);
    let at = |percent: usize| (times[times.len() * percent / 100] * 100.0).round() / 100.0;
    json!({"median": at(50), "p99": at(99)})
}

fn serve(market: &Market, name: &str, count: usize, flags: &str) -> Value {
    let what = format!("--image {}/tools --workdir app --port 8000", rig("REGISTRY"));
    let line =
        format!("serve --name {name} --replicas {count} --budget 40 --grace 0 {what} {flags}");
    let service = market.json("buyer", &format!("{line} -- python3 replica.py"));
    until("the replicas", || {
        let status = market.json("buyer", &format!("top {name}"));
        (status["replicas"].as_array()?.iter().filter(|it| it["state"] == "ready").count() == count)
            .then_some(())
    });
    service
}

fn selling(cards: &str) -> (Market, harness::Daemon) {
    let (market, host) = Market::selling(&format!(
        "--simulate {cards} --price 1 --engine '{}' --cdi-dir '{}'",
        rig("ENGINE"),
        rig("CDI")
    ));
    market.write("app/replica.py", include_str!("../tests/outside/replica.py"));
    (market, host)
}

fn latency() {
    let (market, _host) = selling("L4");
    let service = serve(&market, "one", 1, "--gpu L4");
    let mut python = Command::new(installed("venv/bin/python"));
    python.args(["app/replica.py", "18000"]);
    let _direct = Process::spawn(python, market.scratch.path());
    until("the direct server", || TcpStream::connect("127.0.0.1:18000").ok());
    let direct = json!({"url": "http://127.0.0.1:18000", "api_key": "none"});
    let mut clients = [&direct, &service].map(|it| (Client::of(it), Vec::new()));
    for _ in 0..REQUESTS {
        clients.iter_mut().for_each(|(client, times)| times.push(client.time("200")));
    }
    let [direct, served] = clients.map(|it| percentiles(it.1));
    println!("{}", json!({"request_ms": {"direct": direct, "served": served}}));
    market.json("buyer", "down one");
}

fn streams() {
    let (market, host) = selling(&format!("L4:{REPLICAS}"));
    let flags = format!("--gpu L4 --concurrency {} --max-requests {STREAMS}", STREAMS / REPLICAS);
    let service = serve(&market, "many", REPLICAS, &flags);
    let engine = market.json("buyer", "engine")["pid"].as_u64().unwrap() as u32;
    let (idle_mib, began) = (peak_mib(engine), Instant::now());
    let stream = |_| {
        let mut client = Client::of(&service);
        let head = client.ask(&format!("/stream/{EVENTS}"));
        assert!(head.starts_with("http/1.1 200"), "{head}");
        client
    };
    // One client at a time could take longer than the first stream lasts.
    let mut open = thread::scope(|scope| {
        let share = || Vec::from_iter((0..STREAMS / OPENERS).map(stream));
        let openers = Vec::from_iter((0..OPENERS).map(|_| scope.spawn(share)));
        Vec::from_iter(openers.into_iter().flat_map(|it| it.join().unwrap()))
    });
    let opening_s = began.elapsed().as_secs_f64();
    until("all to be counted", || {
        (market.json("buyer", "top many")["in_flight"] == STREAMS).then_some(())
    });
    let refusals = Vec::from_iter((0..200).map(|_| Client::of(&service).time("429")));
    let events: usize =
        open.iter_mut().map(|it| it.read_until("\r\n0\r\n\r\n").matches("word").count()).sum();
    assert_eq!(events, STREAMS * EVENTS);
    let mib = json!({"engine_idle": idle_mib, "engine": peak_mib(engine), "provider": peak_mib(host.process.id())});
    println!(
        "{}",
        json!({"streams": STREAMS, "opening_s": opening_s, "peak_mib": mib, "refusal_ms": percentiles(refusals)})
    );
    market.json("buyer", "down many");
}

fn main() {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    latency();
    streams();
}
