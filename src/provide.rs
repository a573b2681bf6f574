//! `gpumart provide`.

mod actions;
mod containers;
mod kubernetes;
mod set;
mod show;

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Context as _, ensure};
use clap::Args;
use gpumart_buyer_cli::{
    commands::{Context, parse_address, parse_duration},
    terminal::describe,
};
use gpumart_net::{Home, Network, server::Listener};
use gpumart_protocol::{Address, Host, Score, ScoreBasis, Tariff, Usdc};
use gpumart_provider::{Config, Inventory, Provider, Settings, SimulatedCards, Supply};
use libp2p::Multiaddr;
use serde_json::json;
use url::Url;

pub(crate) use self::containers::EngineFlags;
use crate::{daemon, selling::SellingFlags};

pub(crate) const DEFAULT_PORT: u16 = 7421;

/// List this host's GPUs, and run the leases that buyers pay for
#[derive(Debug, Args)]
#[command(subcommand_negates_reqs = true)]
pub(crate) struct ProvideCommand {
    #[command(subcommand)]
    pub(crate) action: Option<actions::Action>,
    #[command(flatten)]
    pub(crate) daemon: Provide,
}

#[derive(Debug, Args)]
pub(crate) struct Provide {
    /// USDC for an hour of one card, or `auto`. A slice costs the share of the card that it blocks
    #[arg(long, value_parser = set::price_or_auto, allow_negative_numbers = true)]
    #[arg(required_unless_present_any = ["config", "spot_price"])]
    price: Option<set::Price>,
    /// The least that an automatic price can be
    #[arg(long, value_name = "PRICE", value_parser = asking_price, requires = "price")]
    floor: Option<Usdc>,
    /// Sell spot leases too, from this bid up. Higher bids and other leases pre-empt them
    #[arg(long, value_name = "PRICE", value_parser = asking_price, allow_negative_numbers = true)]
    spot_price: Option<Usdc>,
    /// Take reservations too, at this price
    #[arg(long, value_name = "PRICE", value_parser = asking_price, allow_negative_numbers = true)]
    reserved_price: Option<Usdc>,
    /// Quotas, and prices by model, profile and pool, which override flags. Edits apply at once
    #[arg(long, value_name = "FILE.toml")]
    config: Option<PathBuf>,
    /// Offer cards that do not exist, such as H100:8, on a network that allows it
    #[arg(long, value_name = "MODEL[:N]", value_delimiter = ',')]
    simulate: Vec<SimulatedCards>,
    /// Put the simulated cards in MIG mode. A real card's mode is never changed
    #[arg(long, requires = "simulate")]
    mig: bool,
    /// Keep this card off the market, by its index in nvidia-smi or its UUID
    #[arg(long, value_name = "CARD", value_delimiter = ',')]
    keep: Vec<String>,
    /// Sell this card even while other processes use it
    #[arg(long, value_name = "CARD", value_delimiter = ',')]
    sell_in_use: Vec<String>,
    /// Run this shell command on each whole card that has no lease. A lease stops it at once
    #[arg(long, value_name = "JOB", conflicts_with_all = ["kubernetes", "mig"])]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    when_idle: Option<String>,
    /// Post faults, low gas and lost reachability to this webhook
    #[arg(long, value_name = "URL", env = "GPUMART_NOTIFY", hide_env_values = true)]
    notify: Option<String>,
    #[command(flatten)]
    selling: SellingFlags,
    /// Declare one card's benchmark result, such as octanebench=1300
    #[arg(long, value_name = "NAME=VALUE", value_parser = score)]
    score: Vec<Score>,
    /// Serve the lease API on this TCP address too
    #[arg(long, value_name = "ADDR")]
    http: Option<String>,
    /// Where clients reach that address, if it is behind a TLS proxy
    #[arg(long, value_name = "URL", requires = "http", value_parser = daemon::public_url)]
    public_url: Option<Url>,
    /// Serve /metrics, /healthz and /readyz on this TCP address, to whoever reaches it
    #[arg(long, value_name = "ADDR")]
    metrics: Option<String>,
    /// How often to claim the metered charges of running leases
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = parse_duration)]
    claim_every: Duration,
    /// A libp2p address to listen on [default: TCP and QUIC on port 7421, or any on a devnet]
    #[arg(long, value_name = "MULTIADDR")]
    listen: Vec<Multiaddr>,
    /// When this host leaves the market, and its leases end: 12h, or 2027-01-31T18:00Z
    #[arg(long, value_name = "TIME", value_parser = set::parse_until)]
    until: Option<(u64, String)>,
    /// The most disk space for buyers' uploads, kept for their next jobs [default: a fifth]
    #[arg(long, value_name = "SIZE", value_parser = cache_size)]
    file_cache: Option<u64>,
    /// The most disk space for buyers' volumes and stopped boxes, or 0 for none [default: 30%]
    #[arg(long, value_name = "SIZE", value_parser = cache_size)]
    storage: Option<u64>,
    /// The price of a volume, in USDC for a GB-day
    #[arg(long, value_name = "USDC", default_value = "0.005", value_parser = Usdc::parse_price)]
    storage_price: Usdc,
    /// Give this wallet no lease
    #[arg(long, value_name = "ADDR", value_parser = parse_address, value_delimiter = ',')]
    refuse_payer: Vec<Address>,
    #[command(flatten)]
    containers: EngineFlags,
    #[command(flatten)]
    cluster: kubernetes::KubernetesFlags,
}

impl Provide {
    pub(crate) async fn run(self, context: &Context) -> anyhow::Result<()> {
        let (provider, [http, metrics]) = self.start(&context.home, &context.network).await?;
        let pay_to = provider.pay_to().to_string();
        let mut banner = match context.network.is_chainless() {
            true => "Prices are only counted. ".to_owned(),
            false => format!("Payments go to {pay_to}. "),
        };
        banner += &summary(&provider);
        let Host { runtimes, internet, .. } = provider.host();
        let names: Vec<&str> = runtimes.iter().map(|runtime| &**runtime).collect();
        let reach = if internet { "Containers reach" } else { "No job reaches" };
        banner += &format!("\nRuntimes: {}. {reach} the internet.", names.join(", "));
        let line = json!({
            "peer_id": provider.key(), "pay_to": pay_to, "http": http, "metrics": metrics,
            "runtimes": runtimes,
        });
        daemon::ready(&line, &banner, context.json)?.await;
        provider.stop().await;
        Ok(())
    }

    /// Starts the provider, and returns the URLs of its lease API and its metrics, if served.
    pub(crate) async fn start(
        self,
        home: &Home,
        network: &Network,
    ) -> anyhow::Result<(Provider, [Option<String>; 2])> {
        let (until, until_flag) = self.until.unzip();
        let settings = Settings {
            price: self.price.map(|it| it.with_floor(self.floor)).transpose()?,
            spot_price: self.spot_price,
            reserved_price: self.reserved_price,
            until,
            ..Settings::default()
        };
        let is_http = |url: &Url| matches!(url.scheme(), "http" | "https");
        // The address is a secret, which clap's own error would repeat.
        let webhook = |text: String| {
            text.parse().ok().filter(is_http).context("--notify takes an http or https address")
        };
        let notify = self.notify.map(webhook).transpose()?;
        let supply = if self.cluster.kubernetes {
            let containers = self.containers.for_pods(network.loopback_only)?;
            Supply::Cluster(self.cluster.config(containers))
        } else {
            let inventory = match self.simulate.is_empty() {
                true => Inventory::of_this_host()?,
                false => Inventory::simulated(&self.simulate, self.mig)?,
            };
            let containers = self.containers.config(!self.simulate.is_empty(), Some(network))?;
            Supply::Cards(inventory.keep(&self.keep)?.sell_in_use(&self.sell_in_use)?, containers)
        };
        let mut listener = bind(self.http, network).await?;
        if let Some(listener) = &mut listener {
            listener.public_url = self.public_url;
        }
        let least = if network.is_chainless() { Usdc::ZERO } else { Tariff::DEFAULT_MIN_CHARGE };
        let listen = Some(self.listen).filter(|addresses| !addresses.is_empty());
        let config = Config {
            gas: self.selling.gas(network, least),
            claim_every: self.claim_every,
            supply,
            settings,
            until_flag: until_flag.unwrap_or_default(),
            price_file: self.config,
            idle_job: self.when_idle,
            notify,
            refused_payers: self.refuse_payer,
            file_cache_mib: self.file_cache,
            storage_mib: self.storage,
            storage_price: self.storage_price,
            scores: self.score,
            country: self.selling.country,
            pay_to: self.selling.pay_to,
            listen: listen.unwrap_or_else(|| network.default_listen(DEFAULT_PORT)),
            worker: std::env::current_exe().context("cannot find the gpumart executable")?,
        };
        let metrics = bind(self.metrics, network).await?;
        let origins = [&listener, &metrics].map(|it| it.as_ref().map(Listener::origin));
        Ok((Provider::start(home, network, config, (listener, metrics)).await?, origins))
    }
}

async fn bind(address: Option<String>, network: &Network) -> anyhow::Result<Option<Listener>> {
    let Some(address) = address else { return Ok(None) };
    Listener::bind(&address, network).await.map(Some)
}

/// Lists each kind of offer on a line, with the number that is free across all hosts.
fn summary(provider: &Provider) -> String {
    let (hosts, mut kinds, mut count) = (provider.offers(), BTreeMap::<_, u32>::new(), 0);
    for (offers, sales) in &hosts {
        let spot = sales.spot.iter().map(|tier| (&tier.offer, ", spot"));
        let reserved = sales.reserved.iter().map(|offer| (offer, ", reserved"));
        for (offer, how) in offers.iter().map(|it| (it, "")).chain(spot).chain(reserved) {
            let what = describe(1, &offer.gpu, offer.slice.as_ref());
            let kind = (how, what, offer.price_per_hour, offer.evidence.to_string());
            *kinds.entry(kind).or_default() += offer.available;
            count += 1;
        }
    }
    let on = if hosts.len() > 1 { format!(", on {} hosts", hosts.len()) } else { String::new() };
    let line = |((how, what, price, evidence), free)| {
        format!("\n  {what} at {price} an hour{how}, {free} free, {evidence}")
    };
    format!("Offers listed: {count}{on}.{}", String::from_iter(kinds.into_iter().map(line)))
}

fn asking_price(text: &str) -> anyhow::Result<Usdc> {
    let price = Usdc::parse_price(text)?;
    ensure!(price > Usdc::ZERO, "a price must be above zero");
    Ok(price)
}

fn score(text: &str) -> anyhow::Result<Score> {
    let (name, value) = text.split_once('=').context("a score is NAME=VALUE")?;
    let value = value.trim().parse::<f64>().ok().filter(|value| (0.001..1e12).contains(value));
    let millis = (value.context("the value must be at least 0.001")? * 1000.0).round() as u64;
    Ok(Score { name: name.trim().to_lowercase().parse()?, millis, basis: ScoreBasis::Declared })
}

/// Unlike other sizes, this one may be zero.
fn cache_size(text: &str) -> anyhow::Result<u64> {
    Ok(if text.trim() == "0" { 0 } else { gpumart_protocol::parse_mib(text)? })
}
