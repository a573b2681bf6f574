//! What buying a call costs in time, beside calling the seller's server directly.
//!
//! Buyer and seller both count with SmolLM2's tokenizer, and write each payment to disk. Each figure
//! is one line of JSON; see docs/performance.md.

#[path = "../tests/processes/tokens/llama_server.rs"]
mod llama_server;
mod rig;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/processes/tokens/stand_in.rs"]
mod stand_in;

use std::{
    fs::File,
    io::{BufRead, BufReader, Write},
    net::TcpStream,
    thread,
    time::{Duration, Instant},
};

use llama_server::{Llama, smollm2};
use rig::{
    harness::{Daemon, Market, text},
    *,
};
use serde_json::{Value, json};
use stand_in::StandIn;

const CALLS: usize = 2000;
const CLIENTS: usize = 64;
const LOAD_TIME: Duration = Duration::from_secs(10);

/// A client's connection, which stays open.
struct Client(BufReader<TcpStream>);

/// When an answer's first token came and its last, and how many there were.
struct Timing {
    first: Duration,
    last: Duration,
    tokens: usize,
}

impl Client {
    fn of(url: &str) -> Self {
        let stream = TcpStream::connect(url["http://".len()..].trim_end_matches("/v1")).unwrap();
        stream.set_nodelay(true).unwrap();
        Self(BufReader::new(stream))
    }

    /// Streams the answer to a chat of 400 words.
    fn ask(&mut self, tokens: usize) -> Timing {
        let messages = json!([{ "role": "user", "content": "word ".repeat(400) }]);
        let body = json!({ "model": "m", "messages": messages, "max_tokens": tokens, "stream": true, "ignore_eos": true, "temperature": 0 }).to_string();
        let head = "Host: localhost\r\nAuthorization: Bearer key\r\nContent-Type: application/json";
        let request = format!(
            "POST /v1/chat/completions HTTP/1.1\r\n{head}\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        let (began, mut line, mut times) = (Instant::now(), String::new(), Vec::new());
        self.0.get_mut().write_all(request.as_bytes()).unwrap();
        while line != "0\r\n" {
            line.clear();
            assert_ne!(self.0.read_line(&mut line).unwrap(), 0);
            assert!(!line.starts_with("HTTP/1.1") || line.contains(" 200 "), "{line}");
            if line.contains("\"content\":\"") && !line.contains("\"content\":\"\"") {
                times.push(began.elapsed());
            }
        }
        Timing { first: times[0], last: times[times.len() - 1], tokens: times.len() }
    }
}

fn round(value: f64) -> f64 {
    (value * 100.0).round() / 100.0
}

fn percentiles(mut times: Vec<Duration>) -> Value {
    times.sort();
    let at = |percent: usize| round(times[times.len() * percent / 100].as_secs_f64() * 1000.0);
    json!({ "median": at(50), "p99": at(99) })
}

/// Starts a seller of a server, and a proxy that has opened its tab.
fn trade(market: &Market, server: &str, concurrency: usize) -> (Daemon, Daemon) {
    let start = |home, line: String| {
        Daemon::start(market.spawn(home, &format!("{line} --json --tokenizer '{}'", smollm2())))
    };
    let seller = start(
        "seller",
        format!(
            "sell --url {server} --model m --input-price 0.05 --output-price 0.2 --concurrency {concurrency}"
        ),
    );
    market.json("buyer", "wallet fund 100");
    let proxy = start("buyer", "proxy --budget 50 --api-key key".into());
    Client::of(text(&proxy.ready["url"])).ask(1000.min(concurrency * 16));
    (seller, proxy)
}

/// Tokens a second after the first, over several answers that are asked for in turn.
fn speeds(urls: [&str; 2], answers: usize, tokens: usize) -> Value {
    let mut sums = [(0, Duration::ZERO); 2];
    for turn in 0..2 * answers {
        let (timing, sum) = (Client::of(urls[turn % 2]).ask(tokens), &mut sums[turn % 2]);
        *sum = (sum.0 + timing.tokens - 1, sum.1 + timing.last - timing.first);
    }
    let [direct, paid] = sums.map(|(tokens, time)| tokens as f64 / time.as_secs_f64());
    json!({ "direct": round(direct), "paid": round(paid), "percent": round(100.0 * paid / direct) })
}

fn calls_a_second(url: &str) -> f64 {
    let began = Instant::now();
    let client = || {
        let mut client = Client::of(url);
        (0..)
            .take_while(|_| began.elapsed() < LOAD_TIME)
            .map(|_| client.ask(1).tokens)
            .sum::<usize>()
    };
    let calls: usize = thread::scope(|scope| {
        [(); CLIENTS].map(|()| scope.spawn(client)).map(|it| it.join().unwrap()).iter().sum()
    });
    (calls as f64 / began.elapsed().as_secs_f64()).round()
}

fn with_a_stand_in() {
    let (market, server) = (Market::with(""), StandIn::start());
    let (seller, proxy) = trade(&market, &server.url, CLIENTS);
    let urls = [&*server.url, text(&proxy.ready["url"])];
    let (mut file, mut syncs) = (File::create(market.path("sync")).unwrap(), Vec::new());
    let mut clients = urls.map(|it| (Client::of(it), Vec::new()));
    for _ in 0..CALLS {
        clients.iter_mut().for_each(|(client, times)| times.push(client.ask(1).first));
        let began = Instant::now();
        file.write_all(&[0; 4096]).and_then(|()| file.sync_data()).unwrap();
        syncs.push(began.elapsed());
    }
    let [direct, paid] = clients.map(|it| percentiles(it.1));
    println!(
        "{}",
        json!({ "first_token_ms": { "direct": direct, "paid": paid }, "disk_sync_ms": percentiles(syncs) })
    );
    let [direct, paid] = urls.map(calls_a_second);
    println!("{}", json!({ "calls_a_second": { "direct": direct, "paid": paid } }));
    server.knobs().token_time = Duration::from_millis(1);
    println!("{}", json!({ "stand_in_tokens_a_second": speeds(urls, 5, 1000) }));
    proxy.stop();
    println!("{}", json!({ "transactions": market.transactions_of(&seller) }));
}

fn with_llama_cpp() {
    let market = Market::with("");
    let server = Llama::start(&market, "Q8_0", "");
    let (_seller, proxy) = trade(&market, &server.url, 4);
    println!(
        "{}",
        json!({ "llama_cpp_tokens_a_second": speeds([&server.url, text(&proxy.ready["url"])], 8, 64) })
    );
    proxy.stop();
}

fn main() {
    let parts: [(&str, fn()); 2] = [("stand-in", with_a_stand_in), ("llama", with_llama_cpp)];
    let named = std::env::args().skip(1).find(|it| !it.starts_with('-'));
    parts
        .into_iter()
        .filter(|it| named.as_deref().is_none_or(|name| name == it.0))
        .for_each(|it| it.1());
}
