//! How fast a lease starts, what it costs in gas, and how many renewals a provider takes a second.
//!
//! `GPUMART_TEST_TOOLS=$(scripts/install-test-tools) cargo bench --bench payments`, with
//! `GPUMART_TEST_DATA` set. `GPUMART_BINARY` names another executable to measure.
//!
//! The last line is JSON.

mod rig;

use std::{
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use alloy::primitives::{Address, B256, U256};
use base64::{Engine, prelude::BASE64_STANDARD};
use futures::future::join_all;
use gpumart_net::clock;
use gpumart_payments::{
    Channel, Secret, Wallet,
    x402::{Header, PaymentRequired},
};
use gpumart_protocol::Usdc;
use harness::{Daemon, Market, Process, installed, program, text};
use rig::*;
use serde_json::{Value, json};

const RUNS: u32 = 15;
const CHANNELS: usize = 64;
const RENEWALS: u32 = 50;
/// The first is a warm-up.
const ROUNDS: usize = 4;
/// A second of a card at 3.60 an hour, and the stock server's price.
const STEP: Usdc = Usdc::from_micros(1000);

fn main() {
    if std::env::args().any(|word| word == "renewals") {
        let [ours, stock] = renewals();
        return println!(
            "{}",
            json!({ "gpumart": ours.round(), "stock": stock.round(), "ratio": ours / stock })
        );
    }
    let [instant, slow] = ["", "--block-time 2s"].map(|flags| starts(&Market::with(flags)));
    let early = starts(&Market::on_anvil(&[], Some("flash=1")));
    let [ours, stock] = renewals();
    let figures = json!({
        "instant_blocks": instant,
        "two_second_blocks": slow,
        "early_receipts": early,
        "renewals_per_second": { "gpumart": ours.round(), "stock": stock.round(), "ratio": ours / stock },
    });
    println!("{figures}");
}

/// Runs leases one after another, each begun at another moment of a block.
fn starts(market: &Market) -> Value {
    let host = market.provide("host", "--simulate H100 --mig --price 2.10");
    market.json("buyer", "wallet fund 100");
    let (mut times, mut before_start, mut gas) = (Vec::new(), 0, Vec::new());
    let count_calls = || market.anvil.as_ref().map(anvil::Anvil::calls);
    count_calls();
    for number in 0..RUNS {
        sleep(Duration::from_secs(2) * number / RUNS);
        let (sent, began) = (market.transactions_of(&host), Instant::now());
        let mut run = market.run("cat", "");
        run.send("first output\n");
        while !run.stderr().contains("first output") {
            assert!(!run.has_exited(), "{}", run.stderr());
            sleep(Duration::from_millis(1));
        }
        times.push(began.elapsed().as_millis());
        before_start = before_start.max(market.transactions_of(&host) - sent);

        let channel = run.finish().json(0)["channel"].clone();
        let logs =
            market.rpc("eth_getLogs", json!([{ "fromBlock": "0x0", "topics": [null, channel] }]));
        let mut hashes: Vec<_> =
            logs.as_array().unwrap().iter().map(|log| &log["transactionHash"]).collect();
        hashes.dedup();
        let used = |hash| {
            text(&market.rpc("eth_getTransactionReceipt", json!([hash]))["gasUsed"])
                .parse::<U256>()
                .unwrap()
                .to::<u64>()
        };
        gas = hashes.into_iter().map(used).collect();
    }
    times.sort_unstable();
    // A provider's reads of gas on a timer are counted too.
    let calls = count_calls();
    let counts = calls.iter().flat_map(|calls| calls.as_object().unwrap().values());
    let total: f64 = counts.filter_map(Value::as_f64).sum();
    json!({
        "first_output_ms": { "median": times[times.len() / 2], "worst": times.last() },
        "transactions_before_start": before_start,
        "transactions_per_lease": market.transactions_of(&host) as f64 / f64::from(RUNS),
        "gas": gas,
        "calls_per_lease": calls.is_some().then_some(total / f64::from(RUNS)),
        "calls": calls,
    })
}

/// An open channel, and how to renew it.
struct Customer {
    wallet: Wallet,
    channel: Channel,
    url: String,
    token: String,
}

impl Customer {
    /// Opens a channel at `url`, whichever server that is.
    async fn open(wallet: &Wallet, url: &str, body: &str) -> Self {
        let post = || chain::http().post(url).body(body.to_owned());
        let asked = post().send().await.unwrap().headers()["payment-required"].clone();
        let way = &serde_json::from_slice::<Value>(&BASE64_STANDARD.decode(&asked).unwrap())
            .unwrap()["accepts"][0];
        let (pay_to, amount): (Address, _) = (
            text(&way["payTo"]).parse().unwrap(),
            Usdc::from_micros(text(&way["amount"]).parse().unwrap()),
        );
        let quote = PaymentRequired::decode(asked.as_bytes()).unwrap();
        let mut channel = wallet.open(&quote, pay_to, amount, B256::new(rand::random())).unwrap();
        let deposit = channel.authorize(Usdc::from_micros(1_000_000), clock::now());
        let promise = channel.promise(Usdc::ZERO, amount, Some(deposit));
        let payment = wallet.sign(&channel, &promise, &wallet.voucher_key(&channel)).encode();
        let answer = post().header("payment-signature", payment).send().await.unwrap();
        let lease: Value = answer.error_for_status().unwrap().json().await.unwrap_or_default();
        let url = lease["id"].as_str().map_or(url.to_owned(), |id| format!("{url}/{id}/extend"));
        Self {
            wallet: wallet.clone(),
            channel,
            url,
            token: lease["token"].as_str().unwrap_or_default().to_owned(),
        }
    }

    fn sign_next(&mut self) -> String {
        let taken = self.channel.signed();
        let promise = self.channel.promise(taken, taken.saturating_add(STEP), None);
        self.wallet.sign(&self.channel, &promise, &self.wallet.voucher_key(&self.channel)).encode()
    }
}

/// The median rate of each server. They take turns, with the same load and vouchers signed before.
fn renewals() -> [f64; 2] {
    let market = Market::with("");
    let host = market.provide("host", &format!("--simulate H100:{CHANNELS} --price 3.60 --http 0"));
    // A provider holds 32 leases at most for one payer.
    let wallets = [(); 2].map(|()| Wallet::new(Secret::random(), market.network().chain.unwrap()));
    for wallet in &wallets {
        market.json("faucet", &format!("wallet fund 1000 --to {}", wallet.address()));
    }
    let mut stock = Command::new("node");
    stock
        .arg(installed("stock-server.mjs"))
        .args(["rpc", "token"].map(|name| text(&market.ready[name])))
        .arg("stock");
    let stock = Daemon::start(Process::spawn(stock, market.scratch.path()));

    let wasm =
        json!({ "base64": BASE64_STANDARD.encode(std::fs::read(program("hello")).unwrap()) });
    let order = json!({ "offer": market.offers("")[0]["id"], "seconds": 10, "hold": true, "job": { "wasm": wasm } });
    let urls =
        [format!("{}/v1/leases", text(&host.ready["http"])), text(&stock.ready["url"]).to_owned()];
    chain::block_on(async {
        let mut servers = [Vec::new(), Vec::new()];
        for (customers, url) in servers.iter_mut().zip(&urls) {
            for wallet in wallets.iter().cycle().take(CHANNELS) {
                customers.push(Customer::open(wallet, url, &order.to_string()).await);
            }
        }
        let mut rates = [Vec::new(), Vec::new()];
        for _ in 0..ROUNDS {
            for (customers, rates) in servers.iter_mut().zip(&mut rates) {
                rates.push(round(customers).await);
            }
        }
        rates.map(|mut rates| {
            rates[1..].sort_by(f64::total_cmp);
            rates[ROUNDS / 2]
        })
    })
}

async fn round(customers: &mut [Customer]) -> f64 {
    let sign = |customer: &mut Customer| (0..RENEWALS).map(|_| customer.sign_next()).collect();
    let payments: Vec<Vec<String>> = customers.iter_mut().map(sign).collect();
    let (client, began) = (&chain::http(), Instant::now());
    let renew = |(customer, payments): (&Customer, Vec<String>)| {
        let request =
            client.post(&customer.url).bearer_auth(&customer.token).body(r#"{"seconds":1}"#);
        async move {
            for payment in payments {
                let answer =
                    request.try_clone().unwrap().header("payment-signature", payment).send().await;
                answer.unwrap().error_for_status().unwrap().bytes().await.unwrap();
            }
        }
    };
    join_all(customers.iter().zip(payments).map(renew)).await;
    customers.len() as f64 * f64::from(RENEWALS) / began.elapsed().as_secs_f64()
}
