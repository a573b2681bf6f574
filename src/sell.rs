//! `gpumart sell`.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context as _, ensure};
use clap::Args;
use gpumart_buyer_cli::commands::{Context, PriceFlags, parse_duration, parse_tokens};
use gpumart_net::{Home, Network};
use gpumart_protocol::{Label, TokenOffer, Usdc};
use gpumart_seller::quota::Rule;
use gpumart_tokens::{
    ModelServer, TokenizerFolder,
    sell::{SellConfig, TokenSeller},
};
use libp2p::Multiaddr;
use serde_json::json;

use crate::{daemon, selling::SellingFlags};

const MAX_IDLE: Duration = Duration::from_secs(3600);

/// Sell the tokens of an OpenAI-style server, such as vLLM or llama.cpp
#[derive(Debug, Args)]
#[command(mut_arg("input_price", |it| it.required(true)), mut_arg("output_price", |it| it.required(true)))]
#[command(mut_arg("min_charge", |it| it.help("The least that a tab costs, which covers your gas [default: up to 0.10, depending on the price of gas]")))]
#[command(
    after_help = "Example:\n  gpumart sell --url http://127.0.0.1:8000 --model Qwen/Qwen3-8B --input-price 0.05 --output-price 0.20"
)]
pub(crate) struct Sell {
    /// The server's address. Buyers reach only its chat, completions and embeddings
    #[arg(long)]
    url: String,
    /// The model's name on the market. Use its id on Hugging Face, so that buyers find its tokenizer
    #[arg(long, value_name = "NAME")]
    model: Label,
    #[command(flatten)]
    prices: PriceFlags,
    /// The folder with the model's tokenizer.json and chat template, or `none` to trust others' counts [default: from Hugging Face]
    #[arg(long, value_name = "DIR")]
    tokenizer: Option<PathBuf>,
    /// The model's commit, branch or tag
    #[arg(long)]
    revision: Option<Label>,
    /// How its weights are stored, such as bf16 or q4_k_m. An audit fails 4-bit weights that are offered as more
    #[arg(long, value_name = "Q")]
    quantization: Option<Label>,
    /// The most tokens of a prompt with its answer [default: what the server says, or 4096]
    #[arg(long, value_name = "TOKENS", value_parser = parse_tokens)]
    context: Option<u64>,
    /// How many calls the server gets at once [default: what it says, or 16]
    #[arg(long, value_name = "N")]
    concurrency: Option<u32>,
    /// The server's own name for the model, if it has several and none has that of --model
    #[arg(long, value_name = "NAME")]
    served_as: Option<String>,
    /// The server's API key
    #[arg(long, value_name = "KEY", env = "GPUMART_SERVER_KEY", hide_env_values = true)]
    server_key: Option<String>,
    /// Say that a stand-in answers and no model, on a network that allows it
    #[arg(long)]
    simulated: bool,
    /// Settle a tab that has had no call for this long
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = parse_duration)]
    idle: Duration,
    /// Limit each buyer's or team's spending, by the quota tables of a file like that of `provide --config`
    #[arg(long, value_name = "FILE.toml")]
    quotas: Option<PathBuf>,
    #[command(flatten)]
    selling: SellingFlags,
    /// A libp2p address to listen on [default: TCP and QUIC on free ports]
    #[arg(long, value_name = "MULTIADDR")]
    listen: Vec<Multiaddr>,
}

impl Sell {
    pub(crate) async fn run(self, context: &Context) -> anyhow::Result<()> {
        let seller = self.start(&context.home, &context.network).await?;
        let (TokenOffer { model, context: tokens, concurrency, prices, .. }, pay_to) =
            (seller.offer(), seller.pay_to().to_string());
        let paid = if context.network.is_chainless() {
            "Prices are only counted".into()
        } else {
            format!("Payments go to {pay_to}")
        };
        let banner = format!(
            "{model} is on sale, at {} USDC for a million tokens in and {} for a million out.\nIt takes {concurrency} calls at once, of up to {tokens} tokens. {paid}.",
            prices.input_price, prices.output_price
        );
        let line = json!({ "peer_id": seller.key(), "pay_to": pay_to, "model": model, "context": tokens, "concurrency": concurrency });
        daemon::ready(&line, &banner, context.json)?.await;
        seller.stop().await;
        Ok(())
    }

    pub(crate) async fn start(self, home: &Home, network: &Network) -> anyhow::Result<TokenSeller> {
        let prices = self.prices.prices().context("name --input-price and --output-price")?;
        prices.validate()?;
        ensure!(
            self.idle <= MAX_IDLE,
            "--idle is at most an hour, which is as long as a tab lasts"
        );
        let usual = SellConfig::new(
            ModelServer::new(&self.url, self.server_key)?,
            self.model,
            prices,
            network,
        );
        let config = SellConfig {
            served_as: self.served_as,
            revision: self.revision,
            quantization: self.quantization,
            context: self.context,
            concurrency: self.concurrency,
            tokenizer: self.tokenizer.map(|path| TokenizerFolder { model: None, path }),
            simulated: self.simulated,
            idle_s: self.idle.as_secs(),
            quotas: self.quotas.as_deref().map(Rule::read_file).transpose()?.unwrap_or_default(),
            gas: self.selling.gas(network, Usdc::ZERO),
            country: self.selling.country,
            pay_to: self.selling.pay_to,
            listen: if self.listen.is_empty() { usual.listen.clone() } else { self.listen },
            ..usual
        };
        TokenSeller::start(home, network, config).await
    }
}
