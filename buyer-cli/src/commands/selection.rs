//! The flags that choose hardware, which `offers` and `run` share.

use std::{fmt::Write, str::FromStr};

use anyhow::{Context, ensure};
use clap::Args;
use gpumart_market::{Demand, Miss, Query};
use gpumart_protocol::{Label, Usdc, parse_mib, printable};

use super::parse_price;

const WHOLE_CARDS: &str = "slice=none";

#[derive(Debug, Clone)]
struct Gpus {
    model: Label,
    count: u32,
}

impl FromStr for Gpus {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (model, count) = text.split_once(':').unwrap_or((text, "1"));
        let count = count.trim().parse().ok().filter(|count| *count > 0);
        let count = count.context("the count after `:` is a whole number, as in H100:8")?;
        Ok(Self { model: model.trim().parse()?, count })
    }
}

#[derive(Debug, Clone, Args)]
#[command(next_help_heading = "Hardware")]
pub(super) struct Selection {
    /// A model and a count, such as H100 or A100-80GB:8. Alone, it means whole cards
    #[arg(long, value_name = "MODEL[:N]")]
    gpu: Option<Gpus>,
    /// A MIG slice of this profile, such as 1g.10gb
    #[arg(long, value_name = "PROFILE")]
    slice: Option<Label>,
    /// The cheapest card or slice with this much memory, such as 9GB
    #[arg(long, value_name = "SIZE", allow_negative_numbers = true)]
    #[arg(value_parser = |text: &str| parse_mib(text).map(|_| text.replace(' ', "")))]
    vram: Option<String>,
    /// Rank by the cost of a unit of this score, such as tflops
    #[arg(long, value_name = "UNIT")]
    pub(super) per: Option<Label>,
    /// The most USDC for a GPU-hour, or for a unit of --per
    #[arg(long, value_name = "PRICE", value_parser = parse_price, allow_negative_numbers = true)]
    max_price: Option<Usdc>,
}

impl Selection {
    /// The demand that these flags and a query make. With `to_rent`, or with `--gpu`, it is for
    /// whole cards unless something in it asks for a slice or a size.
    pub(super) fn demand(&self, query: Option<&str>, to_rent: bool) -> anyhow::Result<Demand> {
        let conditions = [
            ("gpu=", self.gpu.as_ref().map(|gpus| &*gpus.model)),
            ("slice=", self.slice.as_deref()),
            ("vram>=", self.vram.as_deref()),
        ];
        let mut all = Query::default();
        for (test, value) in conditions.iter().filter_map(|(test, value)| Some((test, (*value)?))) {
            ensure!(!value.contains('"'), "`{value}` cannot hold a quotation mark");
            let quote = if value.contains([' ', '[', '\'']) { "\"" } else { "" };
            all.and(format!("{test}{quote}{value}{quote}").parse()?);
        }
        all.and(query.unwrap_or_default().parse()?);
        if (to_rent || self.gpu.is_some()) && !all.admits_slices() {
            all.and(WHOLE_CARDS.parse()?);
        }
        let count = self.gpu.as_ref().map_or(1, |gpus| gpus.count);
        ensure!(count == 1 || self.slice.is_none(), "a lease has one slice, or whole cards");
        Ok(Demand { query: all, count, seconds: 0, per: self.per.clone(), limit: self.max_price })
    }
}

/// Says why nothing matched, and what to try. The explanation is a node's, and only advice.
pub(super) fn explain(demand: &Demand, miss: Option<Miss>) -> String {
    let mut text = match demand.query.to_string() {
        query if query.is_empty() => "no offer matches".to_owned(),
        query => format!("no offer matches {query}"),
    };
    let Some(Miss { condition, offers, instead, limit }) = miss else { return text };
    let Some(condition) = condition else {
        return text + "\n  nothing is on offer now: every card is leased, or no provider is up";
    };
    let left = if offers == 1 {
        "the last offer fails".into()
    } else {
        format!("the last {offers} offers fail")
    };
    let _ = write!(text, "\n  {left} on {}", printable(&condition));
    if !instead.is_empty() {
        let _ = write!(text, "; on offer: {}", printable(&instead.join(", ")));
    }
    if let Some(limit) = limit {
        let _ = write!(text, "\n  try --max-price {limit}");
    } else if condition == WHOLE_CARDS {
        text.push_str("\n  those are MIG slices: ask for one with --slice or --vram");
    }
    text
}
