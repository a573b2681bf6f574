//! A program that pays by itself over HTTP, for tests to steer.

use alloy::primitives::{B256, U256};
use base64::{Engine, prelude::BASE64_STANDARD};
use gpumart_contracts_sim::{TOKEN, admin_key};
use gpumart_net::clock;
use gpumart_payments::{
    Chain, Channel, Sender, Wallet,
    x402::{Header, PaymentRequired},
};
use gpumart_protocol::Usdc;
use reqwest::{Method, header::HeaderMap};
use serde_json::{Value, json};

use crate::{
    chain::{block_on, http},
    harness::{Daemon, Market, program, text, until},
    proxy::Proxy,
};

pub(crate) const HOST: &str = "--simulate H100 --mig --price 252";
pub(crate) const KEY: [u8; 32] = [0x77; 32];
pub(crate) const DEPOSIT: Usdc = Usdc::from_micros(500_000);

/// A client of one provider, whose slices cost a hundredth of a USDC a second.
pub(crate) struct Agent {
    pub(crate) host: Daemon,
    pub(crate) market: Market,
    pub(crate) wallet: Wallet,
    pub(crate) proxy: Option<Proxy>,
    offer: Value,
    url: String,
}

#[derive(Debug)]
pub(crate) struct Answer {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) body: String,
}

impl Answer {
    #[track_caller]
    pub(crate) fn json(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    #[track_caller]
    pub(crate) fn refusal(&self, status: u16) -> String {
        text(&self.json(status)["error"]["code"])
            .replace("invalid_batch_settlement_evm_", "")
            .replace("invalid_exact_evm_", "")
    }

    /// What a 402 asks for.
    pub(crate) fn quote(&self) -> Value {
        serde_json::from_slice(&BASE64_STANDARD.decode(&self.headers["payment-required"]).unwrap())
            .unwrap()
    }
}

pub(crate) fn request(
    method: Method,
    url: &str,
    headers: &[(&str, &str)],
    body: impl AsRef<[u8]>,
) -> Answer {
    let mut request = http().request(method, url).body(body.as_ref().to_owned());
    for (name, value) in headers {
        request = request.header(*name, *value);
    }
    block_on(async {
        let answer = request.send().await.unwrap();
        let (status, headers) = (answer.status().as_u16(), answer.headers().clone());
        Answer { status, headers, body: answer.text().await.unwrap() }
    })
}

impl Agent {
    pub(crate) fn start() -> Self {
        let market = Market::start();
        let host = market.provide("host", &format!("{HOST} --http 0"));
        Self::of(market, host, None)
    }

    pub(crate) fn through_gateway() -> Self {
        let market = Market::start();
        let host = market.provide("host", HOST);
        Self::of(market, host, None)
    }

    /// Its provider reaches the chain through a proxy.
    pub(crate) fn behind_proxy(flags: &str) -> Self {
        let market = Market::start();
        let proxy = Proxy::to(&market);
        let host = market.provide("host", &format!("{HOST} --http 0 --rpc {} {flags}", proxy.url));
        Self::of(market, host, Some(proxy))
    }

    pub(crate) fn of(market: Market, host: Daemon, proxy: Option<Proxy>) -> Self {
        let wallet = Wallet::new(KEY.into(), market.network().chain.unwrap());
        market.json("faucet", &format!("wallet fund 2 --to {}", wallet.address()));
        let quotes = format!("{}/v1/quotes", text(&market.ready["http"]));
        let quote =
            &request(Method::POST, &quotes, &[], r#"{"slice": "1g.10gb"}"#).json(200)["items"][0];
        let direct = host.ready["http"].as_str().map(|http| format!("{http}/v1/leases"));
        let url = direct.unwrap_or(text(&quote["lease_url"]).to_owned());
        Self { offer: quote["id"].clone(), url, host, market, wallet, proxy }
    }

    pub(crate) fn send(
        &self,
        method: Method,
        route: &str,
        headers: &[(&str, &str)],
        body: impl AsRef<[u8]>,
    ) -> Answer {
        request(method, &format!("{}{route}", self.url), headers, body)
    }

    /// The provider has sent no transaction, and has stored nothing.
    pub(crate) fn assert_untouched(&self) {
        assert_eq!(self.market.transactions_of(&self.host), 0);
        assert_eq!(self.market.path("host/provider/leases").read_dir().unwrap().count(), 0);
        assert_eq!(self.market.offers("--slice 1g.10gb")[0]["available"], 7);
    }

    pub(crate) fn call(
        &self,
        lease: &Value,
        method: Method,
        route: &str,
        payment: Option<&str>,
        body: impl AsRef<[u8]>,
    ) -> Answer {
        let bearer = format!("Bearer {}", text(&lease["token"]));
        let mut headers = vec![("authorization", &*bearer)];
        headers.extend(payment.map(|payment| ("payment-signature", payment)));
        self.send(method, &format!("/{}{route}", text(&lease["id"])), &headers, body)
    }

    pub(crate) fn order(&self, name: &str, seconds: u64) -> Value {
        let wasm =
            json!({ "base64": BASE64_STANDARD.encode(std::fs::read(program(name)).unwrap()) });
        json!({ "offer": self.offer, "seconds": seconds, "job": { "wasm": wasm } })
    }

    /// Asks for a quote, and signs its first payment.
    pub(crate) fn sign(&self, order: &Value, deposit: Usdc, now: u64) -> (Channel, String) {
        let quote = self.send(Method::POST, "", &[], order.to_string());
        assert_eq!(quote.refusal(402), "payment_required");
        let quote = PaymentRequired::decode(quote.headers["payment-required"].as_bytes()).unwrap();
        let amount = Usdc::from_micros(order["seconds"].as_u64().unwrap() * 10_000);
        let pay_to = text(&self.host.ready["pay_to"]).parse().unwrap();
        let mut channel = self.wallet.open(&quote, pay_to, amount, B256::ZERO).unwrap();
        let payment = self.pay(&mut channel, amount, deposit, now);
        (channel, payment)
    }

    pub(crate) fn pay(
        &self,
        channel: &mut Channel,
        amount: Usdc,
        deposit: Usdc,
        now: u64,
    ) -> String {
        let deposit = (deposit > Usdc::ZERO).then(|| channel.authorize(deposit, now));
        let promise =
            channel.promise(channel.signed(), channel.signed().saturating_add(amount), deposit);
        self.wallet.sign(channel, &promise, &self.wallet.voucher_key(channel)).encode()
    }

    pub(crate) fn create(&self, order: &Value, payment: &str) -> Answer {
        self.send(Method::POST, "", &[("payment-signature", payment)], order.to_string())
    }

    pub(crate) fn lease(&self, order: &Value) -> Value {
        self.create(order, &self.sign(order, DEPOSIT, clock::now()).1).json(201)
    }

    pub(crate) fn receipt(&self, lease: &Value) -> Value {
        until("the receipt", || {
            self.call(lease, Method::GET, "?wait=10", None, "").json(200).get("receipt").cloned()
        })
    }

    pub(crate) fn as_admin(&self, call: Vec<u8>) {
        block_on(async {
            let chain = Chain::connect(self.market.network().chain.unwrap()).await.unwrap();
            Sender::new(chain, &admin_key().into())
                .send(TOKEN, U256::ZERO, call.into())
                .await
                .unwrap()
        });
    }
}
