//! `gpumart audit`.

use std::time::Duration;

use anyhow::ensure;
use clap::Args;
use gpumart_buyer::{AuditTarget, ProxySpec};
use gpumart_protocol::{Usdc, Verdict};
use gpumart_tokens::{ModelServer, TokenizerFolder};

use super::{follow::follow_paid, values::parse_duration};
use crate::{context::Context, terminal::print_json};

/// Check a provider's free cards, or a token seller's model, and publish a signed verdict
#[derive(Debug, Args)]
#[command(
    after_help = "Examples:\n  gpumart audit Xk3w9TqB\n  gpumart audit --watch --where gpu=H100 --budget 2\n  gpumart audit Xk3w9TqB --reference http://127.0.0.1:8000/v1"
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
    /// For a token seller: a server of your own with the same model, at full precision
    #[arg(long, value_name = "URL", requires = "provider")]
    reference: Option<String>,
    /// The API key of that server
    #[arg(long, value_name = "KEY", env = "GPUMART_SERVER_KEY", hide_env_values = true)]
    reference_key: Option<String>,
    /// The folder with that model's tokenizer.json [default: from Hugging Face]
    #[arg(long, value_name = "DIR", requires = "reference")]
    tokenizer: Vec<TokenizerFolder>,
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
        let reference =
            self.reference.map(|url| ModelServer::new(&url, self.reference_key)).transpose()?;
        let (buyer, budget) = (context.buyer().await?, self.budget);
        let audit = match (self.provider, reference) {
            (Some(seller), Some(reference)) => {
                let spec = ProxySpec { budget, tokenizer: self.tokenizer, ..ProxySpec::default() };
                buyer.audit_model(seller, reference, spec, self.valid)
            }
            (provider, _) => {
                buyer.audit(provider.map_or(market, AuditTarget::Provider), budget, self.valid)
            }
        };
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
