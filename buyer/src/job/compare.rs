//! `gpumart compare`: a short trial of one job on several kinds of card.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context as _, bail, ensure};
use clap::Args;
use gpumart_market::Demand;
use gpumart_node::{ask, clock};
use gpumart_protocol::{EndReason, Label, LeaseId, Measured, Receipt, Signed, Units, Usdc};
use serde::Serialize;

use super::{Run, attend::Attended, errand::Errand, flags::Flags};
use crate::{
    budget::Budget,
    buyer::Buyer,
    commands::Context,
    market, measured,
    session::Session,
    terminal::{describe, facts, note, or_dash, print, print_json, table},
};

const DEFAULT_TRIAL: Duration = Duration::from_secs(60);
/// Flags of `run` that make no sense in a trial.
const HIDDEN: [&str; 10] = [
    "wait",
    "name",
    "handoff",
    "prepay",
    "dry_run",
    "start",
    "checkpoint",
    "checkpoint_every",
    "patience",
    "resume",
];

/// Try a job briefly on the best few kinds of card, and rank them by the cost of its units
#[derive(Debug, Args)]
#[command(mut_args(|arg| if HIDDEN.contains(&arg.get_id().as_str()) { arg.hide(true) } else { arg }))]
#[command(mut_arg("time", |time| time.help("How long each trial may run [default: 60s]")))]
#[command(mut_arg("budget", |budget| budget.help("The most USDC to spend on all trials")))]
#[command(after_help = "The job prints its count so far, as in `gpumart-units: 120 frames`.\n\
Afterwards, `gpumart run --per frames` ranks by the result.")]
pub struct Compare {
    /// How many kinds to try
    #[arg(long, value_name = "N", default_value_t = 3)]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=16))]
    kinds: u8,
    #[command(flatten)]
    flags: Flags,
}

/// A model or a profile, and the demand that found it.
struct Kind {
    gpu: Label,
    slice: Option<Label>,
    /// The least that a lease on its best offer costs.
    least: Usdc,
    demand: Demand,
}

#[derive(Serialize)]
struct Trial {
    gpu: Label,
    slice: Option<Label>,
    count: u32,
    lease: Option<LeaseId>,
    price_per_hour: Option<Usdc>,
    seconds: Option<u64>,
    /// What the trial may have cost, if it has no receipt.
    charged: Usdc,
    units: Option<u64>,
    unit: Option<Label>,
    /// In a long run, so with no minimum charge in it.
    cost_per_unit: Option<String>,
    error: Option<String>,
    /// Thousandths of a unit in an hour of one card.
    #[serde(skip)]
    millis: Option<u64>,
}

impl Compare {
    /// Runs the command. It fails unless some trial has a result.
    pub async fn run(mut self, context: &Context) -> anyhow::Result<u8> {
        let (flags, market) = (&self.flags, &self.flags.market);
        ensure!(
            flags.name.is_none()
                && flags.handoff.is_none()
                && flags.prepay.is_none()
                && !flags.dry_run
                && market.wait.is_none()
                && market.start.is_none()
                && market.checkpoint.is_none()
                && flags.files.resume.is_none(),
            "a trial takes no --name, --handoff, --prepay, --dry-run, --wait, --start, --checkpoint or --resume"
        );
        self.flags.time.get_or_insert(DEFAULT_TRIAL);
        let run = Run {
            detach: false,
            is_box: false,
            is_trial: true,
            ..super::Rent { flags: self.flags }.into()
        };
        let prepared = run.prepare(context).await?;
        let buyer = Buyer::open(&context.home, &context.network).await?;
        let mut errand = Errand::new(&run, &buyer, prepared).await?;
        errand.wish.name = None;
        errand.wish.labels.insert(Label::lossy("purpose"), Label::lossy("compare"));

        let kinds = kinds(&mut errand, self.kinds.into()).await?;
        let (mut trials, mut left) = (Vec::new(), run.flags.budget);
        for (untried, kind) in (1..=kinds.len() as u64).rev().zip(kinds) {
            if errand.interrupted().is_none() {
                // A budget that is too small for all goes to the first.
                let share = Usdc::from_micros(left.micros() / untried).max(kind.least).min(left);
                let trial = try_on(&mut errand, kind, share).await;
                left = left.saturating_sub(trial.charged);
                trials.push(trial);
            }
        }
        errand.stages.end();
        let unit = rank(&mut trials);
        if context.json { print_json(&trials) } else { print(&show(&trials)) }?;
        note(&format!("The trials cost {} USDC.", run.flags.budget.saturating_sub(left)));
        let Some(unit) = unit else { return Ok(errand.interrupted().unwrap_or(1)) };
        let result = |it: &Trial| {
            Some(Measured { gpu: it.gpu.clone(), slice: it.slice.clone(), millis: it.millis? })
        };
        measured::save(&context.home, &unit, trials.iter().filter_map(result).collect())?;
        note(&format!("`--per {}` now ranks by these results.", shlex::try_quote(&unit)?));
        Ok(errand.interrupted().unwrap_or(0))
    }
}

/// The kinds of the best offers, in their order.
async fn kinds(errand: &mut Errand<'_>, most: usize) -> anyhow::Result<Vec<Kind>> {
    let buyer = errand.buyer;
    market::inform(&mut errand.search.demands, &buyer.home, buyer.network()).await?;
    let (mut all, mut seen) = (Vec::new(), BTreeSet::new());
    for (plain, mut asked) in errand.search.demands.iter().zip(errand.search.asked(None)?) {
        // One model can fill a whole answer, so those that are known are left out of the next.
        for _ in 0..most {
            let found = buyer.visitor.look(&asked, ask::MAX_OFFERS).await?;
            let (listings, known) =
                (found.book.matches(&asked, ask::MAX_OFFERS, clock::now()), all.len());
            for listing in listings.iter().filter(|it| it.standing.flag.is_none()) {
                let (gpu, slice) = (listing.offer.gpu.clone(), listing.offer.slice.clone());
                let least = listing.offer.tariff(listing.host(), asked.count).charge(1);
                if all.len() < known + most && seen.insert((gpu.clone(), slice.clone())) {
                    all.push((
                        asked.lease_rank(listing, errand.run.flags.market.bid),
                        Kind { gpu, slice, least, demand: plain.clone() },
                    ));
                }
            }
            if listings.len() < ask::MAX_OFFERS || all.len() == known {
                break;
            }
            let others = all[known..].iter().map(|(_, kind)| condition("gpu!=", &kind.gpu));
            others.flatten().for_each(|other| asked.query.and(other));
        }
    }
    if all.is_empty() {
        errand.search.ask(buyer, None).await?.matches()?;
    }
    all.sort_by(|(one, _), (other, _)| one.cmp(other));
    Ok(all.into_iter().map(|(_, kind)| kind).take(most).collect())
}

/// `None` for a provider's text that would not stay one value.
fn condition(test: &str, value: &str) -> Option<gpumart_market::Query> {
    format!("{test}\"{value}\"").parse().ok().filter(|_| !value.contains('"'))
}

async fn try_on(errand: &mut Errand<'_>, kind: Kind, budget: Usdc) -> Trial {
    let Kind { gpu, slice, mut demand, .. } = kind;
    let count = demand.count;
    errand.stages.end();
    note(&facts([("trying", describe(count, &gpu, slice.as_ref()))]));
    errand.budget = Budget::new(budget);
    let receipt = async {
        for (test, value) in [("gpu=", &*gpu), ("slice=", slice.as_deref().unwrap_or("none"))] {
            demand.query.and(condition(test, value).context("its name cannot be asked for")?);
        }
        errand.search.demands = vec![demand];
        lease(errand).await
    };
    let receipt = receipt.await;
    let (lease, price_per_hour, seconds, units, unit, cost_per_unit, error, millis) =
        Default::default();
    let charged = budget.saturating_sub(errand.budget.left(clock::now()));
    let mut trial = Trial {
        gpu,
        slice,
        count,
        lease,
        price_per_hour,
        seconds,
        charged,
        units,
        unit,
        cost_per_unit,
        error,
        millis,
    };
    trial.error =
        receipt.and_then(|receipt| trial.read(&receipt)).err().map(|it| format!("{it:#}"));
    trial
}

async fn lease(errand: &mut Errand<'_>) -> anyhow::Result<Signed<Receipt>> {
    let rented = errand.acquire().await?;
    let session = Session::new(errand.buyer, &rented.lease)?;
    let attended = errand.attend(&session, &rented, true).await;
    let receipt = match &attended {
        Ok(_) => session.finish().await,
        Err(error) => Err(anyhow::anyhow!("{error:#}")),
    };
    let signed = errand.buyer.reload(session.id).await?.channel.signed();
    errand
        .budget
        .settle(&rented.lease.record.plan, receipt.as_ref().map_or(signed, |it| it.charged));
    match attended {
        Ok(Attended::Ended(Some(fault))) => Err(fault),
        _ => receipt,
    }
}

impl Trial {
    fn read(&mut self, receipt: &Signed<Receipt>) -> anyhow::Result<()> {
        let Receipt { lease, seconds, price_per_hour, count, .. } = **receipt;
        (self.gpu, self.lease) = (receipt.gpu.clone(), Some(lease));
        (self.price_per_hour, self.seconds) = (Some(price_per_hour), Some(seconds));
        match (&receipt.end_reason, receipt.exit_code) {
            (EndReason::TimeLimit, _) | (EndReason::Exited, Some(0)) => {}
            (EndReason::Exited, Some(code)) => {
                bail!("it exited with {code}: see `gpumart logs {lease}`")
            }
            (reason, _) => bail!("its lease ended as `{reason}`: see `gpumart logs {lease}`"),
        }
        let units = receipt.addition::<Units>().filter(|units| units.count > 0 && seconds > 0);
        let units = units
            .with_context(|| format!("it printed no line such as `{} 12 frames`", Units::PREFIX))?;
        let card_seconds = u128::from(seconds) * u128::from(count.max(1));
        let millis =
            u64::try_from(u128::from(units.count) * 3_600_000 / card_seconds).unwrap_or(u64::MAX);
        let in_1000_hours = Units { count: millis.max(1), ..units.clone() };
        self.cost_per_unit = in_1000_hours.cost_of_each(price_per_hour.share(1000, 1));
        (self.units, self.unit, self.millis) =
            (Some(units.count), Some(units.name), Some(millis.max(1)));
        Ok(())
    }
}

/// Puts the cheapest first, and gives the unit. A result in another unit is none.
fn rank(trials: &mut [Trial]) -> Option<Label> {
    let unit = trials.iter().find_map(|trial| trial.unit.clone());
    for other in trials.iter_mut().filter(|it| it.unit.is_some() && it.unit != unit) {
        (other.millis, other.cost_per_unit) = (None, None);
        other.error = Some("it counted in another unit".to_owned());
    }
    let cost = |it: &Trial| Some(it.price_per_hour?.micros() as f64 / it.millis? as f64);
    trials.sort_by_key(|trial| cost(trial).unwrap_or(f64::INFINITY).to_bits());
    unit
}

fn show(trials: &[Trial]) -> String {
    let head = ["HARDWARE", "USDC/H", "SECONDS", "FINISHED", "USDC EACH"].map(str::to_owned);
    let what = |trial: &Trial| describe(trial.count, &trial.gpu, trial.slice.as_ref());
    let rows = trials.iter().map(|it| {
        let units = it.units.zip(it.unit.as_ref()).map(|(count, unit)| format!("{count} {unit}"));
        [
            what(it),
            or_dash(it.price_per_hour),
            or_dash(it.seconds),
            or_dash(units),
            or_dash(it.cost_per_unit.as_ref()),
        ]
    });
    let errors =
        trials.iter().filter_map(|it| Some(format!("\n{}: {}", what(it), it.error.as_ref()?)));
    table([head].into_iter().chain(rows)) + &errors.collect::<String>()
}
