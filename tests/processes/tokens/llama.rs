//! Stock clients buying from real llama.cpp servers. `scripts/wider-tests` installs and runs these.

use std::{fs, process::Command};

use super::{
    llama_server::{Llama, smollm2},
    *,
};
use crate::harness::{Process, installed};

const TEMPLATE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/outside/tools.jinja");
const AGENT_KEY: [u8; 32] = [0x42; 32];

impl Market {
    fn sell_llama(&self, home: &str, server: &Llama, flags: &str) -> Daemon {
        Daemon::start(
            self.spawn(home, &format!("sell --json --url {} {PRICES} {flags}", server.url)),
        )
    }

    /// Runs a client's script in each language, one after the other.
    fn run_clients(&self, script: &str, args: &[&str]) -> [Value; 2] {
        [(installed("venv/bin/python"), "py"), ("node".into(), "mjs")].map(|(runtime, ending)| {
            let mut command = Command::new(runtime);
            command.arg(installed(&format!("{script}.{ending}"))).args(args);
            Process::spawn(command, self.scratch.path()).finish().json(0)
        })
    }

    /// Has both OpenAI clients buy through one proxy, which must accuse nobody. Returns their tokens in and out.
    fn buy_with_openai(&self, tokenizer: &str, args: &[&str]) -> [u64; 2] {
        self.json("buyer", "wallet fund 100");
        let proxy = self.proxy("buyer", &format!("--budget 50 {tokenizer}"));
        let ready = &proxy.0.ready;
        let seen = self.run_clients(
            "tokens_openai",
            &[&[text(&ready["url"]), text(&ready["api_key"]), "m"], args].concat(),
        );
        proxy.0.process.signal(rustix::process::Signal::TERM);
        let log = proxy.0.process.finish().stderr;
        assert!(!log.contains("WARN") && !log.contains("tried last"), "{log}");
        sums(&seen)
    }
}

fn sums(seen: &[Value]) -> [u64; 2] {
    ["input_tokens", "output_tokens"]
        .map(|name| seen.iter().map(|it| it[name].as_u64().unwrap()).sum())
}

fn buy_from_two_sellers(calls: u32) {
    let (market, tokenizer) = (Market::public(), format!("--tokenizer '{}'", smollm2()));
    let servers = ["Q8_0", "Q4_0"].map(|weights| Llama::start(&market, weights, ""));
    // The second has no tokenizer, so it bills what llama.cpp itself counts.
    let sellers =
        [market.sell_llama("a", &servers[0], &tokenizer), market.sell_llama("b", &servers[1], "")];
    let used = market.buy_with_openai(&tokenizer, &[&(calls / 2).to_string()]);
    market.assert_paid(&[("a", &sellers[0]), ("b", &sellers[1])], used);
    assert_eq!(sellers.each_ref().map(|it| market.transactions_of(it)), [2, 2]);
    println!("{calls} calls had {used:?} tokens in and out.");
}

fn buy_through_a_gateway(calls: u32) {
    let market = Market::public();
    let server = Llama::start(&market, "Q8_0", "");
    let seller = market.sell_llama("seller", &server, &format!("--tokenizer '{}'", smollm2()));
    let agent = gpumart_payments::Secret::from(AGENT_KEY).address().to_string();
    market.json("buyer", "wallet fund 100");
    market.json("buyer", &format!("wallet send 20 --to {agent}"));
    let [gateway, token] = ["http", "token"].map(|name| text(&market.ready[name]));
    let seen = market.run_clients(
        "tokens_x402",
        &[gateway, token, &alloy::hex::encode_prefixed(AGENT_KEY), "m", &calls.to_string()],
    );
    let [input, output] = sums(&seen);
    let charged = 2 * input + 10 * output;
    assert_eq!(seen.iter().map(|it| usdc(&it["charged"])).sum::<u64>(), charged);
    until("the seller's ledger", || {
        (market.tokens_by("seller", "earnings") == [input, output, charged]).then_some(())
    });
    let balances = [&agent, text(&seller.ready["pay_to"]), ESCROW].map(|it| market.balance(it));
    assert_eq!(
        (balances, market.transactions_of(&seller)),
        ([20_000_000 - charged, charged, 0], 4)
    );
}

#[test]
#[ignore = "needs llama.cpp: run scripts/wider-tests"]
fn the_stock_openai_clients_buy_from_two_sellers() {
    buy_from_two_sellers(80);
}

#[test]
#[ignore = "needs llama.cpp: run scripts/wider-tests"]
fn the_stock_x402_clients_buy_through_a_gateway() {
    buy_through_a_gateway(40);
}

#[test]
#[ignore = "takes minutes: run scripts/slow-tests tokens"]
fn long_a_thousand_calls_take_two_transactions_for_each_tab() {
    buy_from_two_sellers(1000);
    buy_through_a_gateway(500);
}

#[test]
#[ignore = "needs llama.cpp: run scripts/wider-tests"]
fn tool_calls_and_embeddings_are_billed_as_llama_cpp_counts_them() {
    for (mode, flags) in [
        ("extras", format!("--chat-template-file '{TEMPLATE}'")),
        ("embeddings", "--embeddings --pooling mean".into()),
    ] {
        let market = Market::with("");
        market.write("tools/chat_template.jinja", fs::read(TEMPLATE).unwrap());
        for name in ["tokenizer.json", "tokenizer_config.json"] {
            market.write(
                &format!("tools/{name}"),
                fs::read(format!("{}/{name}", smollm2())).unwrap(),
            );
        }
        let server = Llama::start(&market, "Q8_0", &flags);
        let seller = market.sell_llama("seller", &server, "");
        let used = market.buy_with_openai("--tokenizer tools", &["6", mode]);
        market.assert_paid(&[("seller", &seller)], used);
        assert!(
            !seller.process.stderr().contains("could be billed"),
            "{}",
            seller.process.stderr()
        );
    }
}

#[test]
#[ignore = "takes minutes: run scripts/slow-tests tokens"]
fn long_an_audit_tells_f16_from_q4_and_from_another_model() {
    crate::turns::run_alone();
    let market = Market::with("");
    let reference = Llama::start(&market, "F16", "");
    market.json("buyer", "wallet fund 100");
    for (weights, found, code) in [
        ("F16", "same", 0),
        ("Q8_0", "8-bit", 0),
        ("Q4_0", "4-bit", 1),
        ("base-F16", "other model", 1),
    ] {
        let server = Llama::start(&market, weights, "");
        let seller = market.sell_llama(weights, &server, "--quantization f16");
        let line = format!(
            "audit --json {} --reference {}",
            text(&seller.ready["peer_id"]),
            reference.url
        );
        for _ in 0..2 {
            let report = market.call("buyer", &line).json(code);
            assert_eq!(report["model"]["weights"], found, "{report}");
            println!("{weights} is {} millionths from F16.", report["model"]["distance_micros"]);
        }
    }
}
