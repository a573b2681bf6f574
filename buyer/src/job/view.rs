//! What a job's journal says to its owner: its row, its tasks, and its result.

use std::{cell::Cell, collections::BTreeMap, fs, path::PathBuf, time::Duration};

use anyhow::Context;
use gpumart_jobs::{ErrorKind, JobState, JobStatus, LeaseUse, Phase};
use gpumart_net::clock;
use gpumart_protocol::{EndReason, Label, LeaseId, PeerKey, Tariff, Usdc};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    conclude::{Finished, SAVED, SavedFiles},
    header::{Out, has_tasks},
    journal::{Journal, WAITING},
    service_view::{self, ServiceView, shortfall},
};
use crate::{
    buyer::{Buyer, RentalRecord},
    event::{Event, Events, SweepProgress},
    sweep,
};

const REPORT_EVERY: Duration = Duration::from_millis(250);

/// The outcome of a submitted job.
#[derive(Debug)]
pub enum JobResult {
    /// Its last lease is settled.
    Finished(Box<Finished>),
    /// It is a sweep, a pipeline or a service, and has ended.
    Tasks(Box<JobView>),
    /// It has started or is queued, and the engine has it.
    Detached(Box<Detached>),
}

/// A job that goes on in the background. While it is queued, it has no lease and no hardware.
#[derive(Debug, Default, Serialize)]
pub struct Detached {
    /// The job's id.
    pub job: Option<String>,
    /// The lease's id.
    pub lease: Option<LeaseId>,
    /// The name that the buyer gave it.
    pub name: Option<String>,
    /// The provider's key.
    pub provider: Option<PeerKey>,
    /// The GPU model.
    pub gpu: Option<Label>,
    /// The MIG profile, for a slice.
    pub slice: Option<Label>,
    /// The number of devices.
    pub count: Option<u32>,
    /// The price of one device for an hour.
    pub price_per_hour: Option<Usdc>,
    /// The lease's deposit so far.
    pub deposit: Option<Usdc>,
    /// The nodes that pay for it while this machine is away.
    pub keepers: Vec<String>,
    /// The folder that its outputs will be saved in.
    pub out: Option<PathBuf>,
    /// The address of a service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// The key that its clients must send.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub api_key: Option<String>,
    /// The name of the model that it serves.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// The most that it can cost.
    #[serde(skip)]
    pub most: Usdc,
    /// Whether it is a sweep or a pipeline.
    #[serde(skip)]
    pub has_tasks: bool,
    /// The ports that its job file exposes.
    #[serde(skip)]
    pub ports: Vec<u16>,
}

/// A job, as `gpumart jobs` lists it.
#[derive(Debug, Clone, Serialize)]
pub struct JobView {
    /// Its id.
    pub job: String,
    /// The name that the buyer gave it.
    pub name: Option<String>,
    /// The labels that its cost is reported under.
    pub labels: BTreeMap<Label, Label>,
    /// Where it stands.
    pub state: JobStatus,
    /// Whether it is a box.
    #[serde(rename = "box", skip_serializing_if = "std::ops::Not::not")]
    pub is_box: bool,
    /// When it was submitted, in Unix seconds.
    pub submitted_at: u64,
    /// When it ended.
    pub ended_at: Option<u64>,
    /// The earliest time at which a host's owner will end one of its open leases.
    pub recalled_at: Option<u64>,
    /// The most that it may cost.
    pub budget: Usdc,
    /// What its settled leases have cost.
    pub charged: Usdc,
    /// That, and about what its open leases have cost so far.
    pub estimate: Usdc,
    /// Its newest open lease.
    pub lease: Option<LeaseId>,
    /// All of its leases, oldest first.
    pub leases: Vec<LeaseId>,
    /// The exit code of its last run. A sweep has one for each task instead.
    pub exit_code: Option<i32>,
    /// Why it has failed, or why it waits.
    pub detail: Option<String>,
    /// The folder of its outputs.
    pub out: Option<PathBuf>,
    /// The local copy of its last state, if that has been kept.
    pub checkpoint: Option<PathBuf>,
    /// The tasks of a sweep, or the steps of a pipeline.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tasks: Vec<TaskView>,
    /// The rest, if it is a service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<ServiceView>,
    /// The hardware that was asked for, in words.
    #[serde(skip)]
    pub hardware: String,
    /// Whether gpumart, and not a task, is why it has failed.
    #[serde(skip)]
    pub has_fault: bool,
}

/// A task of a sweep, or a step of a pipeline.
#[derive(Debug, Clone, Serialize)]
pub struct TaskView {
    /// Its name, which is also that of its folder.
    pub name: String,
    /// Its values of the sweep's variables.
    pub env: BTreeMap<String, String>,
    /// Where it stands. One that the job ended without is `cancelled`.
    pub state: JobStatus,
    /// The exit code of its last run.
    pub exit_code: Option<i32>,
    /// How many of its runs have failed.
    pub failures: u32,
    /// Its share of what the settled leases have cost.
    pub charged: Usdc,
    /// The folder of its outputs.
    pub out: Option<PathBuf>,
    /// The file with all that a sweep's task printed.
    pub log: Option<PathBuf>,
}

fn tasks(journal: &Journal, job: &JobState, out: Option<&PathBuf>) -> Vec<TaskView> {
    let (header, is_over) = (journal.header(), job.status().is_over());
    let task_of = |it: &LeaseUse| {
        if job.rules.sweep.is_some() { it.running?.0.task } else { Some(it.step as u32) }
    };
    let running = Vec::from_iter(job.live().filter_map(task_of));
    let view = |((number, task), charged): ((u32, &gpumart_jobs::TaskState), _)| TaskView {
        name: header.task_name(number),
        env: sweep::env(&header.each, number),
        state: match (task.is_done, task.is_good) {
            (true, true) => JobStatus::Succeeded,
            (true, false) => JobStatus::Failed,
            _ if running.contains(&number) => JobStatus::Running,
            _ if is_over => JobStatus::Cancelled,
            _ => JobStatus::Queued,
        },
        exit_code: task.exit_code,
        failures: task.failures,
        charged,
        out: out.map(|it| header.task_out(it, number)),
        log: out
            .filter(|_| job.rules.sweep.is_some() && task.is_done)
            .map(|it| header.task_log(it, number, task.killed_in)),
    };
    (0..).zip(&job.tasks).zip(job.task_costs()).map(view).collect()
}

pub(super) fn job(buyer: &Buyer, journal: &Journal, out: Option<&Out>) -> JobView {
    let (row, header) = (&journal.row, journal.header());
    journal.read(|job| {
        let (state, out) = (job.status(), out.and_then(|it| it.of(&row.id, job)));
        let last = job.opened().next_back().filter(|_| job.rules.is_serial());
        let end =
            last.and_then(|it| if let Phase::Ended(end) = &it.phase { Some(end) } else { None });
        let fault = job.error.as_ref().or(end.and_then(|it| it.fault.as_ref()));
        let detail = match state {
            JobStatus::Recovering if job.awaits_keepers() && job.free() == Usdc::ZERO => Some(
                "a silent keeper could still spend the budget; `extend --budget` adds to it".into(),
            ),
            JobStatus::Running if job.service.is_some() => {
                buyer.job_folder(&row.id).ok().and_then(|it| shortfall(&it, job))
            }
            JobStatus::Failed if job.service.is_some() => fault.map(ToString::to_string),
            JobStatus::Queued | JobStatus::Recovering => buyer
                .job_folder(&row.id)
                .ok()
                .and_then(|it| fs::read_to_string(it.join(WAITING)).ok()),
            JobStatus::Failed => {
                let is_spent = last.is_some_and(|it| it.plan.is_bound_by_budget());
                let reason = end.and_then(|end| match end.reason {
                    EndReason::TimeLimit if is_spent => {
                        Some(format!("its budget of {} USDC bought no more time", job.rules.budget))
                    }
                    EndReason::Exited => None,
                    _ => Some(format!("its lease {}", end.describe())),
                });
                let is_lost = last.is_some_and(|it| matches!(it.phase, Phase::Lost(_)));
                let cut =
                    if is_lost { Some("its host fell silent".into()) } else { reason.clone() };
                match (fault, cut.filter(|_| job.is_recovering())) {
                    (Some(miss), Some(cut)) => Some(format!("{cut}, and then: {miss}")),
                    (fault, _) => fault.map(ToString::to_string).or(reason),
                }
            }
            _ => None,
        };
        JobView {
            job: row.id.clone(),
            name: row.name.clone(),
            labels: header.labels.clone(),
            state,
            is_box: job.rules.is_box,
            submitted_at: row.submitted_at,
            ended_at: job.ended_at,
            recalled_at: job.live().filter_map(|it| it.recalled_at).min(),
            budget: job.rules.budget,
            charged: job.charged(),
            estimate: job.estimate(clock::now()),
            lease: job.live().last().map(|it| it.id),
            leases: job.opened().map(|it| it.id).collect(),
            exit_code: end.and_then(|it| it.exit_code),
            detail,
            checkpoint: job.checkpoint.clone(),
            tasks: if has_tasks(&job.rules) {
                tasks(journal, job, out.as_ref())
            } else {
                Vec::new()
            },
            out,
            service: service_view::of(buyer, journal, job),
            hardware: header.hardware.clone(),
            has_fault: state == JobStatus::Failed && fault.is_some(),
        }
    })
}

/// Describes a job in the background, by the lease that is `named` or else by its newest.
pub(super) async fn detached(
    buyer: &Buyer,
    journal: &Journal,
    named: Option<LeaseId>,
) -> anyhow::Result<Detached> {
    let (newest, mut detached) = journal.read(|job| {
        let lease = named
            .and_then(|it| job.lease(it))
            .or(job.live().last().filter(|_| job.service.is_none()));
        let lease = lease.or(job.opened().next_back().filter(|_| job.status().is_over()));
        let is_alone = !has_tasks(&job.rules) && job.rules.steps.iter().all(|it| it.retries == 0);
        let most = lease
            .filter(|it| it.phase != Phase::Live || is_alone)
            .map(|it| it.at_most().min(it.plan.most()));
        let detached = Detached {
            job: Some(journal.id().to_owned()),
            name: journal.row.name.clone(),
            keepers: lease.map(|it| it.keepers.clone()).unwrap_or_default(),
            out: journal.header().out.as_ref().and_then(|it| it.of(journal.id(), job)),
            most: most.unwrap_or(job.rules.budget),
            has_tasks: has_tasks(&job.rules),
            url: service_view::url(journal),
            ..Detached::default()
        };
        (lease.map(|it| it.id), detached)
    });
    if let Some(id) = newest {
        detached.describe(&buyer.reload(id).await?);
    }
    Ok(detached)
}

impl Detached {
    pub(super) fn describe(&mut self, lease: &crate::buyer::Lease) {
        let RentalRecord { provider, gpu, slice, plan, .. } = lease.record.clone();
        let Tariff { count, price_per_hour, .. } = plan.tariff;
        (self.lease, self.provider, self.gpu, self.slice) =
            (Some(lease.channel.lease()), Some(provider), Some(gpu), slice);
        (self.count, self.price_per_hour, self.deposit) =
            (Some(count), Some(price_per_hour), Some(lease.channel.authorized()));
    }
}

async fn past_lease(buyer: &Buyer, lease: &LeaseUse) -> anyhow::Result<Value> {
    let receipt = buyer
        .receipt(&buyer.reload(lease.id).await?)
        .filter(|_| matches!(lease.phase, Phase::Ended(_)));
    let lost = || json!({ "lease": lease.id, "provider": lease.provider, "end_reason": "lost", "at_most": lease.at_most() });
    Ok(receipt.map_or_else(lost, |it| json!(it)))
}

/// The result of a job that has finished, with its outputs' paths under `out`.
pub(super) async fn result(
    buyer: &Buyer,
    journal: &Journal,
    out: Option<&Out>,
    events: &Events,
) -> anyhow::Result<JobResult> {
    let state = journal.read(JobState::clone);
    let (mut leases, view) = (Vec::from_iter(state.opened()), job(buyer, journal, out));
    if has_tasks(&state.rules) && !leases.is_empty() {
        return Ok(JobResult::Tasks(view.into()));
    }
    let is_cut = |end: &gpumart_jobs::LeaseEnd| {
        state.status() == JobStatus::Cancelled && state.is_recovering() && end.exit_code != Some(0)
    };
    let last = leases.pop_if(|it| {
        state.error.is_none() && matches!(&it.phase, Phase::Ended(end) if !is_cut(end))
    });
    let mut earlier = Vec::new();
    for lease in &leases {
        earlier.push(past_lease(buyer, lease).await?);
    }
    let Some(LeaseUse { id, phase: Phase::Ended(end), .. }) = last else {
        if !earlier.is_empty() && (earlier.len() > 1 || state.is_recovering()) {
            events.send(Event::GaveUp { earlier, checkpoint: state.checkpoint.clone() });
        }
        let stopped = || {
            ErrorKind::Stopped.because(
                match (view.leases.is_empty(), journal.header().rules.wait_s) {
                    (true, None) => "interrupted before any payment",
                    (false, _) if !state.is_recovering() => {
                        "the job is cancelled, and its host has given no receipt"
                    }
                    _ => "the bid is cancelled",
                },
            )
        };
        return Err(state.error.clone().map_or_else(stopped, Into::into));
    };
    if !earlier.is_empty() {
        let cost: Usdc = state.opened().map(LeaseUse::at_most).sum();
        events.say(format!("In all, {} leases cost {cost} USDC.", earlier.len() + 1));
    }
    let receipt = buyer.receipt(&buyer.reload(*id).await?).context("the lease has no receipt")?;
    let saved = SavedFiles::load(&buyer.file(*id, SAVED)?).unwrap_or_default();
    let finished = saved.finished(
        receipt.open(&buyer.network().id)?,
        &view.out.unwrap_or_default(),
        end.fault.clone(),
    );
    Ok(JobResult::Finished(
        Finished { job: Some(view.job), earlier, checkpoint: view.checkpoint, ..finished }.into(),
    ))
}

/// Turns the changes of a sweep's journal into events.
pub(super) struct TaskReport<'a> {
    journal: &'a Journal,
    out: Option<&'a Out>,
    events: &'a Events,
    /// How many ended tasks have been reported, and how many of those succeeded.
    told: Cell<(usize, usize)>,
}

impl<'a> TaskReport<'a> {
    pub(super) fn new(journal: &'a Journal, out: Option<&'a Out>, events: &'a Events) -> Self {
        let told =
            journal.read(|job| (job.done.len(), job.tasks.iter().filter(|it| it.is_good).count()));
        Self { journal, out, events, told: told.into() }
    }

    pub(super) async fn keep_reporting<T>(&self) -> T {
        self.journal.until(|job| job.rules.sweep.is_some() && job.live().next().is_some()).await;
        loop {
            tokio::time::sleep(REPORT_EVERY).await;
            self.report();
        }
    }

    pub(super) fn report(&self) {
        let (header, now) = (self.journal.header(), clock::now());
        self.journal.read(|job| {
            if job.rules.sweep.is_none() || job.opened().next().is_none() {
                return;
            }
            let (out, (told, mut succeeded)) =
                (self.out.and_then(|it| it.of(self.journal.id(), job)), self.told.get());
            for &number in &job.done[told..] {
                let task = &job.tasks[number as usize];
                let log = out.as_ref().map(|it| header.task_log(it, number, task.killed_in));
                succeeded += usize::from(task.is_good);
                self.events.send(Event::TaskEnded {
                    name: header.task_name(number),
                    exit_code: task.exit_code,
                    log,
                });
            }
            self.told.set((job.done.len(), succeeded));
            let doing = |(task, since): (gpumart_jobs::Assignment, u64)| {
                (
                    task.task.map_or("setup".into(), |it| header.task_name(it)),
                    now.saturating_sub(since),
                )
            };
            self.events.send(Event::Sweep(SweepProgress {
                tasks: job.tasks.len(),
                succeeded,
                failed: job.done.len() - succeeded,
                estimate: job.estimate(now),
                leases: job.live().map(|it| (it.id, it.running.map(doing))).collect(),
            }));
        });
    }
}
