//! `gpumart audit`.

use std::time::Duration;

use anyhow::ensure;
use clap::Args;
use gpumart_buyer::AuditTarget;
use gpumart_protocol::{Usdc, Verdict};

use super::{follow::follow_paid, values::parse_duration};
use crate::{context::Context, terminal::print_json};

/// Rent a provider's free cards for a moment, check them, and publish a signed verdict
#[derive(Debug, Args)]
#[command(
    after_help = "Examples:\n  gpumart audit Xk3w9TqB\n  gpumart audit --watch --where gpu=H100 --budget 2"
)]
pub struct Audit {
    /// Its peer id, or the end of it that `offers` shows
    #[arg(required_unless_present = "watch", conflicts_with = "watch")]
    provider: Option<String>,
    /// Keep auditing providers at random times, until the budget is spent or Ctrl-C
    #[arg(long)]
    watch: bool,
    /// The mean time between audits
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = parse_duration)]
    #[arg(conflicts_with = "provider")]
    every: Duration,
    /// Audit only providers with such an offer
    #[arg(long = "where", value_name = "QUERY", conflicts_with = "provider")]
    query: Option<String>,
    /// The most USDC to spend. Each lease costs its host's minimum charge
    #[arg(long, value_name = "USDC", default_value = "10", allow_negative_numbers = true)]
    budget: Usdc,
    /// How long a verdict is valid, up to 7 days
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = parse_lifetime)]
    valid: u64,
}

fn parse_lifetime(text: &str) -> anyhow::Result<u64> {
    let seconds = parse_duration(text)?.as_secs();
    ensure!((1..=Verdict::MAX_LIFETIME_S).contains(&seconds), "a verdict lasts from 1 s to 7 days");
    Ok(seconds)
}

impl Audit {
    /// Runs the command. A single audit exits with 1 unless the host passed.
    pub async fn run(self, context: &Context) -> anyhow::Result<u8> {
        let market = AuditTarget::Market(self.query.unwrap_or_default(), self.every);
        let target = self.provider.map_or(market, AuditTarget::Provider);
        let audit = context.buyer().await?.audit(target, self.budget, self.valid);
        let followed = follow_paid(audit, context).await?;
        followed.output_error.map_or(Ok(()), Err)?;
        let reports = followed.result?;
        let only = reports.first().filter(|_| !self.watch);
        if context.json {
            only.map_or_else(|| print_json(&reports), print_json)?;
        }
        Ok(only.is_some_and(|report| !report.ok).into())
    }
}
