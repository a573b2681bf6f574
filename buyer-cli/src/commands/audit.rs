//! `gpumart audit`.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Context as _, ensure};
use clap::Args;
use gpumart_market::{Demand, Listing};
use gpumart_node::{VerdictView, ask, clock};
use gpumart_protocol::{PeerKey, Usdc, Verdict};
use rand::seq::IteratorRandom;
use serde::Serialize;

use super::{Context, parse_duration};
use crate::{
    audit::{Audited, Auditor, least_cost},
    budget::Budget,
    buyer::Buyer,
    interrupt::Interrupts,
    terminal::{hanging, note, print, print_json, show_finding, time},
    trust,
};

/// Fewer could name a provider by chance.
const SHORTEST_END: usize = 6;

/// Rent a provider's free cards for a moment, check them, and publish a signed verdict
#[derive(Debug, Args)]
#[command(
    after_help = "Examples:\n  gpumart audit Xk3w9TqB\n  gpumart audit --watch --where gpu=H100 --budget 2"
)]
pub struct Audit {
    /// Its peer id, or the end of it that `offers` shows
    #[arg(required_unless_present = "watch", conflicts_with = "watch")]
    provider: Option<String>,
    /// Go round the market at random times, until the budget is spent or Ctrl-C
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
    /// How long a verdict holds, up to 7 days
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = verdict_life)]
    valid: u64,
}

fn verdict_life(text: &str) -> anyhow::Result<u64> {
    let life_s = parse_duration(text)?.as_secs();
    ensure!((1..=Verdict::MAX_LIFETIME_S).contains(&life_s), "a verdict holds for 1 s to 7 days");
    Ok(life_s)
}

#[derive(Serialize)]
struct Row {
    /// Whether the checks were made, and passed.
    ok: bool,
    unanswered: Option<String>,
    /// Whether the verdict is an earlier one, which this audit has left standing.
    earlier: bool,
    charged: Usdc,
    #[serde(flatten)]
    verdict: VerdictView,
}

impl Audit {
    /// Runs the command. A single audit exits with 1 unless it has passed.
    pub async fn run(self, context: &Context) -> anyhow::Result<u8> {
        let query = self.query.as_deref().unwrap_or_default().parse()?;
        let (buyer, mut demand) = (
            Buyer::open(&context.home, &context.network).await?,
            Demand { query, ..Demand::default() },
        );
        let mut auditor = Auditor {
            buyer: &buyer,
            verifier: trust::verifier(&context.home)?,
            budget: Budget::new(self.budget),
            life_s: self.valid,
            interrupts: Interrupts::catch()?,
        };
        demand.trust.push(auditor.verifier.key());
        let Some(wanted) = &self.provider else {
            let rows = self.watch(&mut auditor, &demand, context.json).await?;
            return if context.json { print_json(&rows) } else { Ok(()) }.map(|()| 0);
        };
        let provider = find(&buyer, wanted, &demand).await?;
        let row = audit(&mut auditor, provider, context.json).await?;
        if context.json {
            print_json(&row)?;
        }
        Ok((!row.ok).into())
    }

    /// Each provider once in a round, in a random order. Gives the newest verdict on each.
    async fn watch(
        &self,
        auditor: &mut Auditor<'_>,
        demand: &Demand,
        json: bool,
    ) -> anyhow::Result<Vec<Row>> {
        let (mut newest, mut visited, mut is_due) = (BTreeMap::new(), BTreeSet::new(), true);
        while auditor.interrupts.exit_code().is_none() {
            let (market, is_spent) = match affordable(auditor, demand).await {
                Ok(found) => found,
                Err(error) if newest.is_empty() => return Err(error),
                Err(error) => {
                    tracing::warn!("{error:#}");
                    Default::default()
                }
            };
            if let Some(why) = is_spent {
                note(&why);
                break;
            }
            if !std::mem::take(&mut is_due) {
                is_due = true;
                // Exponential, so that the time since the last audit says nothing of the next.
                let pause = self.every.mul_f64(-(1.0 - rand::random::<f64>()).ln());
                note(&format!("The next audit is in {} s.", pause.as_secs()));
                let _ = tokio::time::timeout(pause, auditor.interrupts.first()).await;
                continue;
            }
            if market.is_subset(&visited) {
                visited.clear();
            }
            let Some(provider) = market.difference(&visited).copied().choose(&mut rand::rng())
            else {
                note("No offer matches now.");
                continue;
            };
            visited.insert(provider);
            match audit(auditor, provider, json).await {
                Ok(row) => drop(newest.insert(provider, row)),
                Err(error) => tracing::warn!("{provider} is not audited: {error:#}"),
            }
        }
        Ok(newest.into_values().collect())
    }
}

/// The matching providers whose audit can be paid for, and why to stop if there are only others.
async fn affordable(
    auditor: &Auditor<'_>,
    demand: &Demand,
) -> anyhow::Result<(BTreeSet<PeerKey>, Option<String>)> {
    let (buyer, budget) = (auditor.buyer, auditor.budget.left(clock::now()));
    let (all, free) = (providers(buyer, demand).await?, buyer.free().await?);
    let (what, left) = if free < budget { ("wallet", free) } else { ("budget", budget) };
    let found: BTreeSet<_> =
        all.iter().filter(|(_, cost)| **cost <= left).map(|(key, _)| *key).collect();
    let is_spent = found.is_empty() && (!all.is_empty() || left == Usdc::ZERO);
    Ok((
        found,
        is_spent
            .then(|| format!("The {what} has {left} USDC left, which pays for no more audits.")),
    ))
}

/// The providers that have a matching offer, each with what its audit costs at least.
async fn providers(buyer: &Buyer, demand: &Demand) -> anyhow::Result<BTreeMap<PeerKey, Usdc>> {
    let visitor = &buyer.visitor;
    let found = ask::bid(&visitor.peer, &visitor.identity, demand, ask::MAX_OFFERS).await?;
    let cost = |it: Listing<'_>| (it.announcement.signer(), least_cost(it.announcement));
    Ok(found.book.matches(demand, usize::MAX, clock::now()).into_iter().map(cost).collect())
}

async fn find(buyer: &Buyer, wanted: &str, anything: &Demand) -> anyhow::Result<PeerKey> {
    let end = wanted.trim().trim_start_matches(['…', '.']);
    if let Ok(provider) = end.parse() {
        return Ok(provider);
    }
    ensure!(
        end.len() >= SHORTEST_END,
        "a provider is its peer id, or the last {SHORTEST_END} or more characters of it"
    );
    let mut found = providers(buyer, anything).await?;
    found.retain(|provider, _| provider.to_string().ends_with(end));
    let shown = gpumart_protocol::printable(wanted);
    ensure!(found.len() <= 1, "more than one provider's id ends in `{shown}`: type more of it");
    let missing = || {
        format!(
            "no provider with an offer has an id that ends in `{shown}`\n  see `gpumart offers`"
        )
    };
    found.into_keys().next().with_context(missing)
}

async fn audit(auditor: &mut Auditor<'_>, provider: PeerKey, json: bool) -> anyhow::Result<Row> {
    let hosts = ask::hosts(&auditor.buyer.visitor.peer, provider).await?;
    let chosen = hosts.iter().filter(|host| !host.offers.is_empty()).choose(&mut rand::rng());
    let host = chosen.with_context(|| format!("provider {provider} has nothing on offer now"))?;
    let Audited { verdict, unanswered, is_earlier, charged } = auditor.audit(host).await?;

    let mut rows = Vec::from_iter(unanswered.clone().map(|why| ("unchecked", why)));
    if is_earlier {
        let why = if unanswered.is_some() { "" } else { ", which was on more than was free now" };
        rows.push(("standing", format!("your verdict of {}{why}", time(verdict.issued_at))));
    }
    match &verdict.failure {
        Some(why) => rows.push(("FAILED", why.clone())),
        None if unanswered.is_some() => {}
        None => rows.extend(verdict.findings.iter().map(|it| ("passed", show_finding(it)))),
    }
    rows.extend([
        ("until", time(verdict.expires_at)),
        ("charged", format!("{charged} USDC")),
        ("verifier", verdict.signer().to_string()),
    ]);
    let lines: Vec<_> =
        rows.iter().map(|(name, text)| hanging(&format!("  {name:<10} "), text)).collect();
    let text = format!("\nVerdict on {provider}\n{}", lines.join("\n"));
    if json {
        note(&text)
    } else {
        print(&text)?
    }
    let ok = verdict.failure.is_none() && unanswered.is_none();
    Ok(Row { ok, unanswered, earlier: is_earlier, charged, verdict: VerdictView::from(&verdict) })
}
