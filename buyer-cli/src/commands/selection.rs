//! The flags that choose hardware, which `offers` and `run` share.

use std::fmt::Write;

use clap::Args;
use gpumart_market::{Demand, Hardware, Miss, WHOLE_CARDS};
use gpumart_protocol::{Label, Usdc, printable};

use super::parse_price;

#[derive(Debug, Clone, Args)]
#[command(next_help_heading = "Hardware")]
pub(super) struct Selection {
    /// A model and a count, such as H100 or A100-80GB:8. Alone, it means whole cards
    #[arg(long, value_name = "MODEL[:N]")]
    gpu: Option<String>,
    /// A MIG slice of this profile, such as 1g.10gb
    #[arg(long, value_name = "PROFILE")]
    slice: Option<String>,
    /// The cheapest card or slice with this much memory, such as 9GB
    #[arg(long, value_name = "SIZE", allow_negative_numbers = true)]
    vram: Option<String>,
    /// Rank by the cost of a unit of this score, such as tflops
    #[arg(long, value_name = "UNIT")]
    pub(super) per: Option<Label>,
    /// The most USDC for a GPU-hour, or for a unit of --per
    #[arg(long, value_name = "PRICE", value_parser = parse_price, allow_negative_numbers = true)]
    max_price: Option<Usdc>,
}

impl Selection {
    pub(super) fn names_hardware(&self) -> bool {
        self.gpu.is_some() || self.slice.is_some() || self.vram.is_some()
    }

    /// In capitals.
    pub(super) fn model(&self) -> Option<String> {
        Some(self.gpu.as_ref()?.split(':').next()?.trim().to_ascii_uppercase())
    }

    /// The demand that these flags and a query make.
    pub(super) fn demand(&self, query: &str, to_rent: bool) -> anyhow::Result<Demand> {
        let [gpu, slice, vram] = [&self.gpu, &self.slice, &self.vram].map(Option::as_deref);
        let (query, count) = Hardware { gpu, slice, vram, query }.read(to_rent)?;
        Ok(Demand { query, count, seconds: 0, per: self.per.clone(), limit: self.max_price })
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
        let _ = write!(text, "; they have: {}", printable(&instead.join(", ")));
    }
    if let Some(limit) = limit {
        let _ = write!(text, "\n  try --max-price {limit}");
    } else if condition == "internet=true" {
        text.push_str("\n  a job file asks for the internet, unless you pass --offline");
    } else if condition == WHOLE_CARDS {
        text.push_str("\n  those are MIG slices: ask for one with --slice or --vram");
    }
    text
}
