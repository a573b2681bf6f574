//! Buying and selling tokens. The stand-in's tokens are words, so every bill can be worked out by hand.

mod choice;
mod failures;
mod gateway;
mod llama;
pub(crate) mod llama_server;
mod offers;
pub(crate) mod stand_in;

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpStream,
    thread,
};

use reqwest::Method;
use serde_json::{Value, json};

use self::stand_in::StandIn;
use crate::{
    agent::{Answer, request},
    chain::ESCROW,
    harness::{Daemon, Market, text, until, usdc},
};

/// A token in costs 2 millionths of a USDC, and one out costs 10.
const PRICES: &str = "--model m --input-price 2 --output-price 10";
/// With the template's two, a chat of this has 5 tokens.
const PROMPT: &str = "a secret prompt";
const FUNDS: u64 = 100_000_000;

fn chat(max_tokens: u64) -> Value {
    json!({ "model": "m", "messages": [{ "role": "user", "content": PROMPT }], "max_tokens": max_tokens })
}

fn with(mut call: Value, name: &str, value: Value) -> Value {
    call[name] = value;
    call
}

fn streamed(max_tokens: u64) -> Value {
    with(chat(max_tokens), "stream", json!(true))
}

/// A running `gpumart proxy`.
pub(crate) struct Proxy(pub(crate) Daemon);

impl Proxy {
    fn post(&self, route: &str, call: &Value) -> Answer {
        let key = format!("Bearer {}", text(&self.0.ready["api_key"]));
        request(
            Method::POST,
            &format!("{}{route}", text(&self.0.ready["url"])),
            &[("authorization", &key)],
            call.to_string(),
        )
    }

    fn ask(&self, call: &Value) -> Answer {
        self.post("/chat/completions", call)
    }

    /// The seller that answers a call.
    #[track_caller]
    pub(crate) fn seller_of(&self, call: &Value) -> Value {
        let answer = self.ask(call);
        assert_eq!(answer.status, 200, "{}", answer.body);
        json!(answer.headers["gpumart-provider"].to_str().unwrap())
    }

    /// Asks for a stream, and reads its first `words`.
    fn begin(&self, max_tokens: u64, words: usize) -> BufReader<TcpStream> {
        let address = text(&self.0.ready["url"])["http://".len()..].trim_end_matches("/v1");
        let (mut stream, body) =
            (TcpStream::connect(address).unwrap(), streamed(max_tokens).to_string());
        let head = format!(
            "Authorization: Bearer {}\r\nContent-Length: {}",
            text(&self.0.ready["api_key"]),
            body.len()
        );
        write!(stream, "POST /v1/chat/completions HTTP/1.0\r\n{head}\r\n\r\n{body}").unwrap();
        let mut stream = BufReader::new(stream);
        assert_eq!(
            (&mut stream)
                .lines()
                .filter(|it| it.as_ref().unwrap().contains(" word"))
                .take(words)
                .count(),
            words
        );
        stream
    }
}

fn events(stream: &str) -> Vec<Value> {
    let data = stream.lines().filter_map(|it| it.strip_prefix("data: "));
    data.map(|it| serde_json::from_str(it).unwrap_or(json!(it))).collect()
}

impl Market {
    pub(crate) fn proxy(&self, home: &str, flags: &str) -> Proxy {
        Proxy(Daemon::start(self.spawn(home, &format!("proxy --json {flags}"))))
    }

    /// A seller that counts words, at the usual prices.
    fn sell_words(&self, home: &str, server: &StandIn, flags: &str) -> Daemon {
        self.sell(home, server, &format!("{PRICES} {} {flags}", self.words()))
    }

    /// Funds `buyer`, and starts its proxy.
    fn buy_words(&self, flags: &str) -> Proxy {
        self.json("buyer", "wallet fund 100");
        self.proxy("buyer", &format!("{} {flags}", self.words()))
    }

    /// The tokens in and out and the charge, by a home's `costs` or `earnings`.
    fn tokens_by(&self, home: &str, report: &str) -> [u64; 3] {
        let rows = self.json(home, &format!("{report} --by model"));
        let row = rows.get(0).filter(|it| it["tabs"].is_u64());
        row.map_or([0; 3], |it| {
            [
                it["input_tokens"].as_u64().unwrap(),
                it["output_tokens"].as_u64().unwrap(),
                usdc(&it["charged"]),
            ]
        })
    }

    /// Waits for the escrow to be empty, and checks both ledgers and the chain against the sellers' usage.
    #[track_caller]
    fn assert_paid(&self, sellers: &[(&str, &Daemon)], [input, output]: [u64; 2]) {
        let expected = [input, output, 2 * input + 10 * output];
        until("the refunds", || (self.balance(ESCROW) == 0).then_some(()));
        let mut earned = [0; 3];
        for (home, seller) in sellers {
            let paid = self.balance(text(&seller.ready["pay_to"]));
            let own = until("the seller's ledger", || {
                Some(self.tokens_by(home, "earnings")).filter(|it| it[2] == paid)
            });
            earned = [0, 1, 2].map(|at| earned[at] + own[at]);
        }
        assert_eq!(earned, expected);
        until("the buyer's ledger", || {
            (self.tokens_by("buyer", "costs")[2] == expected[2]).then_some(())
        });
        assert_eq!(self.tokens_by("buyer", "costs"), expected);
        let wallet = self.json("buyer", "wallet");
        assert_eq!(self.balance(text(&wallet["address"])), FUNDS - expected[2]);
    }
}

#[test]
fn many_calls_at_once_take_two_transactions_for_each_seller() {
    let (market, server) = (Market::public(), StandIn::start());
    let sellers = ["a", "b"].map(|home| market.sell_words(home, &server, "--concurrency 4"));
    let proxy = market.buy_words("--budget 5");
    thread::scope(|scope| {
        for client in 0..16 {
            let proxy = &proxy;
            scope.spawn(move || {
                for length in 1..=10 {
                    let answer = proxy.ask(&with(chat(length), "stream", json!(client % 2 == 0)));
                    assert_eq!(
                        (answer.status, answer.body.matches(" word").count() as u64),
                        (200, length),
                        "{}",
                        answer.body
                    );
                }
            });
        }
    });
    proxy.0.stop();
    market.assert_paid(&[("a", &sellers[0]), ("b", &sellers[1])], [160 * 5, 16 * 55]);
    assert_eq!(sellers.each_ref().map(|it| market.transactions_of(it)), [2, 2]);
}

#[test]
fn each_route_is_answered_in_openais_form_with_its_bill() {
    let (market, server) = (Market::start(), StandIn::start());
    let (seller, proxy) =
        (market.sell_words("seller", &server, ""), market.buy_words("--budget 1"));
    let usage = json!({ "prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 7, "prompt_tokens_details": { "cached_tokens": 0 }, "cost": 0.00003 });
    let choice = json!({ "index": 0, "message": { "role": "assistant", "content": " word word" }, "finish_reason": "length" });
    let whole = proxy.ask(&with(chat(2), "user", json!("ada@example.org"))).json(200);
    assert_eq!(
        whole,
        json!({ "id": "1", "object": "answer", "model": "m", "choices": [choice], "usage": usage })
    );
    assert_eq!(server.knobs().last_call, with(chat(2), "model", json!("/srv/weights.gguf")));

    let plain = events(&proxy.ask(&streamed(2)).body);
    assert!(plain[..plain.len() - 1].iter().all(|it| it["choices"][0].is_object()), "{plain:?}");
    let counted = events(
        &proxy.ask(&with(streamed(2), "stream_options", json!({ "include_usage": true }))).body,
    );
    assert_eq!(
        json!([counted[4]["choices"], counted[4]["usage"], counted[5]]),
        json!([[], usage, "[DONE]"])
    );
    let completion = proxy
        .post("/completions", &json!({ "model": "M", "prompt": PROMPT, "max_tokens": 4 }))
        .json(200);
    assert_eq!(completion["choices"][0]["text"], " word".repeat(4));
    let embedding = proxy.post("/embeddings", &json!({ "model": "m", "input": PROMPT })).json(200);
    assert_eq!(embedding["data"][0]["embedding"], json!([0.25, -1.0]));

    let models = format!("{}/models", text(&proxy.0.ready["url"]));
    assert_eq!(
        request(Method::GET, &models, &[("authorization", "Bearer wrong")], "").refusal(401),
        "invalid_api_key"
    );
    let key = format!("Bearer {}", text(&proxy.0.ready["api_key"]));
    assert_eq!(
        request(Method::GET, &models, &[("authorization", &key)], "").json(200)["data"][0]["id"],
        "m"
    );
    proxy.0.stop();
    market.assert_paid(&[("seller", &seller)], [3 * 5 + 2 * 3, 3 * 2 + 4]);
}

#[test]
fn refused_calls_get_openais_errors_and_cost_nothing_and_no_log_has_a_prompt() {
    let (mut market, server) = (Market::start(), StandIn::start());
    market.buyer_env.insert("GPUMART_LOG", "debug".into());
    let mut selling = market.command(
        "seller",
        &format!("sell --json --url {} {PRICES} {}", server.url, market.words()),
    );
    selling.env("GPUMART_LOG", "debug");
    let seller = Daemon::start(crate::harness::Process::spawn(selling, market.scratch.path()));
    let proxy = market.buy_words("--budget 0.002");
    let refused = |call: Value, status| {
        let error = proxy.ask(&call).json(status)["error"].take();
        assert!(error["message"].is_string(), "{error}");
        json!([error["type"], error["param"], error["code"]])
    };
    let long = json!([{ "role": "user", "content": format!("{PROMPT} ").repeat(20_000) }]);
    assert_eq!(
        refused(with(chat(1), "messages", long), 400),
        json!(["invalid_request_error", "messages", "context_length_exceeded"])
    );
    assert_eq!(
        refused(with(chat(1), "model", json!("other")), 404),
        json!(["invalid_request_error", "model", "model_not_found"])
    );
    assert_eq!(
        refused(with(chat(1), "n_predict", json!(-1)), 400),
        json!(["invalid_request_error", "n_predict", "unknown_parameter"])
    );
    assert_eq!(refused(chat(200), 429), json!(["insufficient_quota", null, "insufficient_quota"]));
    assert_eq!((server.knobs().calls, market.transactions_of(&seller)), (0, 0));

    server.knobs().fails = true;
    assert_eq!(refused(chat(1), 502), json!(["server_error", null, "server_failed"]));
    server.knobs().fails = false;
    // A call with no limit of its own gets what the budget has left.
    proxy.ask(&chat(99)).json(200);
    assert_eq!(
        proxy.ask(&with(chat(1), "max_tokens", Value::Null)).json(200)["usage"]["completion_tokens"],
        98
    );
    let spent = proxy.ask(&chat(1));
    assert_eq!(
        (spent.refusal(429), spent.headers["x-should-retry"].as_bytes()),
        ("insufficient_quota".into(), &b"false"[..])
    );

    proxy.0.stop();
    market.assert_paid(&[("seller", &seller)], [10, 197]);
    for file in walkdir::WalkDir::new(market.scratch.path())
        .into_iter()
        .map(Result::unwrap)
        .filter(|it| it.file_type().is_file())
    {
        let content = std::fs::read(file.path()).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&content).contains("secret prompt"), "{file:?}");
    }
}

#[test]
fn a_seller_that_inflates_by_a_tenth_is_left_and_stays_left() {
    let (market, [cheating, honest]) = (Market::start(), [(); 2].map(|()| StandIn::start()));
    cheating.knobs().inflation_percent = 10;
    // With no tokenizer, it bills what its server states.
    let cheat = market.sell("cheat", &cheating, "--model m --input-price 1 --output-price 5");
    let (dear, mut proxy) =
        (market.sell_words("honest", &honest, ""), market.buy_words("--budget 1"));
    let call = with(chat(110), "provider", json!({ "sort": "price" }));
    let by_cheat =
        (0..20).take_while(|_| proxy.seller_of(&call) == cheat.ready["peer_id"]).count() as u64;
    assert_eq!(by_cheat, 5);
    proxy.0.process.expect(
        "is dropped for inflating its bills: it billed 550 output tokens, where 500 were counted",
    );
    proxy.0.stop();
    let (honest_bill, ceiling) = (by_cheat * (5 + 5 * 100), 5 + 5 * 110);
    assert!(market.balance(text(&cheat.ready["pay_to"])) <= honest_bill + ceiling);

    let proxy = market.proxy("buyer", &format!("--budget 1 {}", market.words()));
    assert_eq!(proxy.seller_of(&call), dear.ready["peer_id"]);
    let named = proxy.ask(&with(chat(1), "provider", json!({ "only": [cheat.ready["peer_id"]] })));
    assert!(text(&named.json(503)["error"]["message"]).contains("inflates its bills"));

    // A seller with the tokenizer corrects its server's figures.
    honest.knobs().inflation_percent = 10;
    assert!((0..10).all(|_| proxy.ask(&call).json(200)["usage"]["completion_tokens"] == 100));
}

#[test]
fn a_private_market_counts_each_teams_tokens_within_its_quota() {
    let (market, server) = (Market::private(), StandIn::start());
    market.admit("ada", "--team vision");
    market.admit("bo", "--team speech");
    market.write("quotas.toml", "[[quota]]\nteam = 'vision'\nspend_per_day = 0.002\n");
    let _seller = market.sell_words("host", &server, "--quotas quotas.toml");
    let [ada, bo] =
        ["ada", "bo"].map(|home| market.proxy(home, &format!("--budget 1 {}", market.words())));
    ada.ask(&chat(99)).json(200);
    let refused = ada.ask(&chat(100)).json(403);
    assert!(
        text(&refused["error"]["message"]).contains("team vision has spent 0.001 today"),
        "{refused}"
    );
    bo.ask(&chat(299)).json(200);
    [ada, bo].into_iter().for_each(|it| it.0.stop());
    let by_team = |home, report| {
        let rows = market.json(home, &format!("{report} --by team"));
        json!(Vec::from_iter(rows.as_array().unwrap().iter().map(|it| [
            &it["team"],
            &it["output_tokens"],
            &it["charged"]
        ])))
    };
    until("both", || {
        (by_team("host", "earnings") == json!([["speech", 299, "0.003"], ["vision", 99, "0.001"]]))
            .then_some(())
    });
    assert_eq!(by_team("ada", "costs"), json!([["vision", 99, "0.001"]]));
    market.call("ada", &format!("sell --url {} {PRICES}", server.url)).assert_refused(1, "sell");
}

#[test]
#[ignore = "needs the official MCP client: run scripts/wider-tests"]
fn an_mcp_agent_buys_tokens_out_of_the_budget_for_its_jobs() {
    let (market, server) = (Market::start(), StandIn::start());
    let seller = market.sell_words("seller", &server, "");
    market.json("buyer", "wallet fund 100");
    let exit = market.mcp_agent("mcp_tokens.mjs", "");
    assert_eq!(exit.code, Some(0), "{exit:?}");
    market.assert_paid(&[("seller", &seller)], [4 * 5, 4 * 99]);
    assert_eq!(market.json("buyer", "costs --label mcp=agent")[0]["charged"], "0.004");
}
