//! Runs a short trial of one job on several kinds of card.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Context, bail, ensure};
use gpumart_jobs::{ErrorKind, JobState};
use gpumart_market::Demand;
use gpumart_net::{clock, node_client::MAX_OFFERS};
use gpumart_protocol::{EndReason, Label, LeaseId, Measured, Receipt, Signed, Units, Usdc};
use serde::Serialize;

use super::{JobRun, draft, journal::Journal, prepare_work, view::JobResult, work::Work};
use crate::{
    buyer::Buyer,
    event::{Event, Events},
    handle::{Handle, Stopper},
    market, measured,
    spec::{JobSpec, Mode},
    text::describe,
};

const DEFAULT_TRIAL: Duration = Duration::from_secs(60);

/// A GPU model or MIG profile, and the demand that found it.
struct GpuKind {
    gpu: Label,
    slice: Option<Label>,
    least: Usdc,
    demand: Demand,
}

/// The result of a trial on one kind of card.
#[derive(Debug, Serialize)]
pub struct Trial {
    /// The GPU model.
    pub gpu: Label,
    /// The MIG profile, for a slice.
    pub slice: Option<Label>,
    /// The number of devices.
    pub count: u32,
    /// The lease's id, if it has a receipt.
    pub lease: Option<LeaseId>,
    /// The price of one device for an hour.
    pub price_per_hour: Option<Usdc>,
    /// The metered time.
    pub seconds: Option<u64>,
    /// The charge, or the most that the trial may have cost if it has no receipt.
    pub charged: Usdc,
    /// The number of units of work that the job reported.
    pub units: Option<u64>,
    /// The name of the unit, such as `frames`.
    pub unit: Option<Label>,
    /// The cost of a unit in a long run, so without the minimum charge.
    pub cost_per_unit: Option<String>,
    /// Why the trial has no result.
    pub error: Option<String>,
    /// The thousandths of a unit that one card does in an hour.
    #[serde(skip)]
    millis: Option<u64>,
}

impl Buyer {
    /// Tries a job briefly on the best `most` kinds of card, within one budget, and returns the
    /// results with the cheapest first. Later jobs can rank offers by the unit that it counts.
    pub fn compare(self: &Arc<Self>, spec: JobSpec, most: usize) -> Handle<Vec<Trial>> {
        let buyer = self.clone();
        let spec = JobSpec { mode: Mode::Trial, time: spec.time.or(Some(DEFAULT_TRIAL)), ..spec };
        Handle::spawn(async move |events, stopper| {
            let is_short = spec.prepay.or(spec.wait).is_none() && spec.start.is_none();
            let is_plain = spec.name.is_none()
                && spec.handoff.is_none()
                && spec.checkpoint.is_none()
                && spec.resume.is_none()
                && spec.each.is_empty()
                && spec.retries.is_none();
            let why = "a trial takes no --name, --handoff, --prepay, --wait, --start, \
                       --checkpoint, --resume, --each or --retries";
            ensure!(is_short && is_plain, ErrorKind::InvalidSpec.because(why));
            let mut spec = spec;
            spec.labels.insert(Label::lossy("purpose"), Label::lossy("compare"));
            let budget = spec.budget;
            let mut work = prepare_work(spec, &buyer, &events, &stopper).await?;
            let kinds = kinds(&buyer, &work, most).await?;
            let (mut trials, mut left) = (Vec::new(), budget);
            for (untried, kind) in (1..=kinds.len() as u64).rev().zip(kinds) {
                if stopper.is_stopped() {
                    break;
                }
                // If the budget cannot cover every trial, the earlier ones get it.
                let share = Usdc::from_micros(left.micros() / untried).max(kind.least).min(left);
                work.spec.budget = share;
                let trial = try_on(&buyer, &mut work, kind, &events, &stopper).await;
                left = left.saturating_sub(trial.charged);
                trials.push(trial);
            }
            if let Some(unit) = rank(&mut trials) {
                let results = trials.iter().filter_map(Trial::measured).collect();
                // The trials are paid for, so their results are returned even if they cannot be kept.
                if let Err(error) = measured::save(&buyer.config.home, &unit, results) {
                    events.send(Event::Fault { error: error.into() });
                }
            }
            Ok(trials)
        })
    }
}

async fn kinds(buyer: &Buyer, work: &Work, most: usize) -> anyhow::Result<Vec<GpuKind>> {
    let mut search = work.steps[0].search.clone();
    search.implied = work.steps[0].image_needs(&work.spec, buyer).await.conditions;
    let plain_demands = search.demands.clone();
    market::add_local_data(&mut search.demands, &buyer.config).await?;
    let (mut all, mut seen) = (Vec::new(), BTreeSet::new());
    for (plain, mut asked) in plain_demands.iter().zip(search.asked(None)?) {
        // One model can fill a whole response, so each query excludes the models already found.
        for _ in 0..most {
            let (found, known) = (buyer.market.search(&asked, MAX_OFFERS).await?, all.len());
            let listings = found.book.matches(&asked, MAX_OFFERS, clock::now());
            for listing in listings.iter().filter(|it| it.standing.flag.is_none()) {
                let (gpu, slice) = (listing.offer.gpu.clone(), listing.offer.slice.clone());
                let least = listing.offer.tariff(listing.host(), asked.count).charge(1);
                if all.len() < known + most && seen.insert((gpu.clone(), slice.clone())) {
                    let kind = GpuKind { gpu, slice, least, demand: plain.clone() };
                    all.push((asked.lease_rank(listing, work.spec.bid), kind));
                }
            }
            if listings.len() < MAX_OFFERS || all.len() == known {
                break;
            }
            let others = all[known..].iter().map(|(_, kind)| condition("gpu!=", &kind.gpu));
            others.flatten().for_each(|other| asked.query.and(other));
        }
    }
    if all.is_empty() {
        search.ask(buyer, None).await?.matches()?;
    }
    all.sort_by(|(one, _), (other, _)| one.cmp(other));
    Ok(all.into_iter().map(|(_, kind)| kind).take(most).collect())
}

/// Builds a condition. Returns `None` if the provider's text would break out of its quotes.
fn condition(test: &str, value: &str) -> Option<gpumart_market::Query> {
    format!("{test}\"{value}\"").parse().ok().filter(|_| !value.contains('"'))
}

async fn try_on(
    buyer: &Buyer,
    work: &mut Work,
    kind: GpuKind,
    events: &Events,
    stopper: &Stopper,
) -> Trial {
    let GpuKind { gpu, slice, mut demand, .. } = kind;
    let (count, mut charged) = (demand.count, Usdc::ZERO);

    events.notice("trying", describe(count, &gpu, slice.as_ref()));
    let receipt = async {
        for (test, value) in [("gpu=", &*gpu), ("slice=", slice.as_deref().unwrap_or("none"))] {
            demand.query.and(condition(test, value).context("its name is invalid in a query")?);
        }
        let (journal, lock) = draft(buyer, work).await?;
        let (id, job) = (
            journal.id().to_owned(),
            JobRun::submitted(buyer, work, journal, events.clone(), stopper.clone())?,
        );
        let result = JobRun { narrowed: Some(demand), ..job }.attend(lock).await;
        charged =
            Journal::find(buyer, &id).await?.map_or(Usdc::ZERO, |it| it.read(JobState::committed));
        match result? {
            JobResult::Finished(finished) => {
                finished.fault.map_or(Ok(finished.receipt), |it| Err(it.into()))
            }
            _ => bail!("it gave no receipt"),
        }
    };
    let receipt = receipt.await;
    let mut trial = Trial {
        gpu,
        slice,
        count,
        lease: None,
        price_per_hour: None,
        seconds: None,
        charged,
        units: None,
        unit: None,
        cost_per_unit: None,
        error: None,
        millis: None,
    };
    trial.error =
        receipt.and_then(|receipt| trial.read(&receipt)).err().map(|it| format!("{it:#}"));
    trial
}

impl Trial {
    fn measured(&self) -> Option<Measured> {
        Some(Measured { gpu: self.gpu.clone(), slice: self.slice.clone(), millis: self.millis? })
    }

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
        let millis = u128::from(units.count) * 3_600_000 / card_seconds;
        let millis = u64::try_from(millis).unwrap_or(u64::MAX).max(1);
        let in_1000_hours = Units { count: millis, ..units.clone() };
        self.cost_per_unit = in_1000_hours.cost_of_each(price_per_hour.share(1000, 1));
        (self.units, self.unit, self.millis) = (Some(units.count), Some(units.name), Some(millis));
        Ok(())
    }
}

/// Sorts the cheapest first, and returns the unit. A result in another unit becomes an error.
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
