//! The operator's prices for each model, profile and pool, and the file of prices and quotas.

pub(crate) mod auto;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use gpumart_market::{is_within, matches_model};
use gpumart_net::read_text;
use gpumart_protocol::{Label, Offer, Sales, Usdc};
use serde::{Deserialize, Deserializer, Serialize, de::Error};

use gpumart_seller::quota;

const VERSION: i64 = 1;
const MAX_FILE_BYTES: u64 = 256 * 1024;
const DEFAULT_BOOKING_PERCENT: u8 = 10;
const POLL_EVERY: Duration = Duration::from_millis(500);

/// Prices in USDC an hour. A type of lease that has no price is not sold.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Rates {
    /// The on-demand price.
    pub(crate) price: Option<Usdc>,
    /// The minimum spot bid.
    pub(crate) spot: Option<Usdc>,
    /// The price by reservation.
    pub(crate) reserved: Option<Usdc>,
}

impl Rates {
    fn or(self, other: Self) -> Self {
        Self {
            price: self.price.or(other.price),
            spot: self.spot.or(other.spot),
            reserved: self.reserved.or(other.reserved),
        }
    }

    fn share(self, parts: u64, whole: u64) -> Self {
        let [price, spot, reserved] = [self.price, self.spot, self.reserved]
            .map(|rate| rate.map(|rate| rate.share(parts, whole)));
        Self { price, spot, reserved }
    }
}

/// The prices of an hour of one card or slice. A type of lease with none is not sold.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct PriceRow {
    pub gpu: Label,
    pub slice: Option<Label>,
    pub price: Option<Usdc>,
    pub spot_price: Option<Usdc>,
    pub reserved_price: Option<Usdc>,
}

/// A price as it is typed, in quotes or as a number.
#[derive(Debug, Clone, Copy)]
struct Price(Usdc);

impl<'de> Deserialize<'de> for Price {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let text = match toml::Value::deserialize(from)? {
            toml::Value::String(text) => text,
            // A float prints as the shortest text that parses back to it, which is what was typed.
            toml::Value::Float(number) => number.to_string(),
            other => other.to_string(),
        };
        match Usdc::parse_price(&text).map_err(D::Error::custom)? {
            Usdc::ZERO => Err(D::Error::custom("a price is above zero")),
            price => Ok(Self(price)),
        }
    }
}

fn percent(value: toml::Value) -> anyhow::Result<u8> {
    let (text, most) = (value.to_string(), Sales::MAX_BOOKING_PERCENT);
    let number = value.as_str().unwrap_or(&text).trim_end_matches('%').trim().parse().ok();
    let number = number.filter(|number| *number <= most);
    number.with_context(|| format!("booking_percent is at most {most}, and whole: {text} is not"))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PriceFile {
    #[serde(rename = "version")]
    _version: Option<i64>,
    price: Option<Price>,
    spot_price: Option<Price>,
    reserved_price: Option<Price>,
    booking_percent: Option<toml::Value>,
    #[serde(default)]
    gpu: Vec<GpuEntry>,
    #[serde(default)]
    pool: Vec<PoolEntry>,
    #[serde(default)]
    quota: Vec<quota::RuleEntry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PoolEntry {
    nodes: Label,
    price: Option<Price>,
    spot_price: Option<Price>,
    reserved_price: Option<Price>,
}

pub(crate) type NodeLabels = BTreeMap<String, String>;

/// The nodes that have all of some labels, and their prices.
#[derive(Debug, Clone, PartialEq, Eq)]
struct Pool {
    name: Label,
    labels: NodeLabels,
    rates: Rates,
}

impl Pool {
    fn new(name: Label, rates: Rates) -> anyhow::Result<Self> {
        let pair = |pair: &str| {
            let (key, value) = pair.split_once('=').filter(|it| !it.0.ends_with('!'))?;
            Some((key.trim().to_owned(), value.trim_start_matches('=').trim().to_owned()))
        };
        let labels = name.split(',').map(pair).collect::<Option<_>>();
        let labels =
            labels.with_context(|| format!("a pool's nodes are KEY=VALUE,…: not `{name}`"))?;
        ensure!(rates != Rates::default(), "the pool `{name}` has no price");
        Ok(Self { name, labels, rates })
    }

    fn has(&self, node: &NodeLabels) -> bool {
        self.labels.iter().all(|(key, value)| node.get(key) == Some(value))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct GpuEntry {
    model: Label,
    slice: Option<Label>,
    price: Option<Price>,
    spot_price: Option<Price>,
    reserved_price: Option<Price>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
struct PriceRule {
    model: Label,
    slice: Option<Label>,
    rates: Rates,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Prices {
    any_card: Rates,
    rules: Vec<PriceRule>,
    pools: Vec<Pool>,
    pub(crate) booking_percent: u8,
    pub(crate) quotas: Vec<quota::Rule>,
    /// The automatic price of each model, for what the file leaves out.
    pub(crate) auto: BTreeMap<Label, Usdc>,
    /// For what is still left out.
    pub(crate) flags: Rates,
}

impl From<Rates> for Prices {
    fn from(flags: Rates) -> Self {
        let (any_card, rules, pools, quotas, auto) = Default::default();
        Self {
            any_card,
            rules,
            pools,
            booking_percent: DEFAULT_BOOKING_PERCENT,
            quotas,
            auto,
            flags,
        }
    }
}

impl Prices {
    fn parse(text: &str) -> anyhow::Result<Self> {
        let version = text.parse::<toml::Table>()?.get("version").and_then(|it| it.as_integer());
        if let Some(version) = version.filter(|version| *version != VERSION) {
            bail!("it has version {version}, and this gpumart reads version {VERSION}");
        }
        let file: PriceFile = toml::from_str(text)?;
        let rates = |all: [Option<Price>; 3]| {
            let [price, spot, reserved] = all.map(|price| price.map(|Price(price)| price));
            Rates { price, spot, reserved }
        };
        let mut rules: Vec<PriceRule> = Vec::new();
        for GpuEntry { model, slice, price, spot_price, reserved_price } in file.gpu {
            let slice = slice.map(|slice| Label::lossy(&slice.trim().to_lowercase()));
            let rule =
                PriceRule { model, slice, rates: rates([price, spot_price, reserved_price]) };
            let is_same = |it: &PriceRule| {
                it.slice == rule.slice && it.is_within(&rule) && rule.is_within(it)
            };
            ensure!(!rules.iter().any(is_same), "{} has two entries", rule.name());
            ensure!(rule.rates != Rates::default(), "the entry for {} has no price", rule.name());
            // A variant comes before its model, wherever it stands in the file.
            let at = rules.iter().position(|wider| rule.is_within(wider)).unwrap_or(rules.len());
            rules.insert(at, rule);
        }
        let booking_percent = file.booking_percent.map_or(Ok(DEFAULT_BOOKING_PERCENT), percent)?;
        let any_card = rates([file.price, file.spot_price, file.reserved_price]);
        let pool = |it: PoolEntry| {
            Pool::new(it.nodes, rates([it.price, it.spot_price, it.reserved_price]))
        };
        let pools = file.pool.into_iter().map(pool).collect::<Result<_, _>>()?;
        let quotas = quota::Rule::read_all(file.quota)?;
        Ok(Self { any_card, rules, pools, booking_percent, quotas, ..Rates::default().into() })
    }

    /// Like [`rates`](Self::rates), but overridden by the first pool that the node is in.
    pub(crate) fn rates_at(&self, node: &NodeLabels, offer: &Offer, share: (u64, u64)) -> Rates {
        let (parts, whole) = share;
        let pool = self.pools.iter().find(|pool| pool.has(node)).map(|pool| pool.rates);
        let otherwise = self.rates(&offer.gpu, offer.slice.as_ref(), parts, whole);
        pool.unwrap_or_default().share(parts, whole).or(otherwise)
    }

    pub(crate) fn empty_pools(&self, nodes: &[&NodeLabels]) -> impl Iterator<Item = &Label> {
        let is_empty = |pool: &&Pool| !nodes.iter().any(|node| pool.has(node));
        self.pools.iter().filter(is_empty).map(|pool| &pool.name)
    }

    /// A slice that has no entry of its own costs its share of the card.
    fn rates(&self, gpu: &str, slice: Option<&Label>, parts: u64, whole: u64) -> Rates {
        let of = |slice: Option<&Label>| {
            let rules = self.rules.iter().filter(|rule| rule.is_for(gpu, slice));
            rules.fold(Rates::default(), |rates, rule| rates.or(rule.rates))
        };
        let price = self.auto.iter().find(|it| **it.0 == *gpu).map(|it| *it.1);
        let auto = Rates { price, ..Rates::default() };
        let share = of(None).or(self.any_card).or(auto).or(self.flags).share(parts, whole);
        slice.map_or(share, |_| of(slice).or(share))
    }

    /// Names the entries that match none of these models and slices, as after a typo.
    pub(crate) fn unused(&self, shapes: &[(&Label, Option<&Label>)]) -> Vec<String> {
        let is_used = |rule: &PriceRule| {
            shapes.iter().any(|(gpu, slice)| rule.is_for(gpu, None) || rule.is_for(gpu, *slice))
        };
        self.rules.iter().filter(|rule| !is_used(rule)).map(PriceRule::name).collect()
    }
}

impl PriceRule {
    fn is_for(&self, gpu: &str, slice: Option<&Label>) -> bool {
        self.slice.as_ref() == slice && matches_model(gpu, &self.model)
    }

    fn is_within(&self, other: &Self) -> bool {
        is_within(&self.model, &other.model)
    }

    fn name(&self) -> String {
        format!("{} {}", self.model, self.slice.as_deref().unwrap_or_default()).trim().to_owned()
    }
}

impl Prices {
    pub(crate) fn load(file: Option<&Path>) -> anyhow::Result<Self> {
        let Some(path) = file else { return Ok(Rates::default().into()) };
        let read = read_text(path, MAX_FILE_BYTES).and_then(|it| Self::parse(&it));
        read.with_context(|| format!("cannot read the prices in {}", path.display()))
    }

    /// Applies each change to the file once two reads agree, since an editor empties a file before
    /// it fills it. After an error, the earlier prices stay.
    pub(crate) async fn watch(self, path: PathBuf, apply: impl Fn(&Self) -> anyhow::Result<()>) {
        let (mut handled, mut seen) = (Ok(self.clone()), Ok(self));
        loop {
            tokio::time::sleep(POLL_EVERY).await;
            let now = Self::load(Some(&path)).map_err(|error| format!("{error:#}"));
            if now == seen && now != handled {
                match now.clone().and_then(|it| apply(&it).map_err(|error| error.to_string())) {
                    Ok(()) => tracing::info!("the prices in {} now hold", path.display()),
                    Err(why) => tracing::error!("the earlier prices stay: {why}"),
                }
                handled = now.clone();
            }
            seen = now;
        }
    }
}

#[cfg(test)]
mod tests;
