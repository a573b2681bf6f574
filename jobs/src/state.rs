//! A job's state machine: what its journal comes to.

mod ending;
mod service;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use gpumart_payments::PaymentPlan;
use gpumart_protocol::{LeaseId, PeerKey, Usdc, api::TaskStatus};
use serde::{Deserialize, Serialize};

use self::ending::is_own_failure;
pub(crate) use self::ending::was_left_unpaid;
pub use self::service::{ReplicaFailure, ServiceState};
use crate::entry::{Assignment, Entry, LeaseEnd, Recovery, ReplicaKind, Rules, StepRules};
use crate::error::{Error, ErrorKind};

const MAX_LEASES: usize = 10_000;

/// Where a job stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum JobStatus {
    /// It waits for a lease.
    Queued,
    /// It has a lease, or is a service that needs none now.
    Running,
    /// It waits for a lease in place of one that ended too soon.
    Recovering,
    /// Each of its tasks exited with 0, and their outputs are saved.
    Succeeded,
    /// It cannot go on.
    Failed,
    /// Its owner ended it.
    Cancelled,
}

impl JobStatus {
    /// Whether the job has ended.
    pub fn is_over(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Cancelled)
    }
}

/// What has become of one of a job's leases.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Phase {
    /// It is being opened or served.
    Live,
    /// Its first payment opened nothing.
    Refused,
    /// It was given up, with this much in escrow for its keepers.
    Lost(Usdc),
    /// It has a checked receipt.
    Ended(LeaseEnd),
}

/// One of a job's leases.
#[derive(Debug, Clone)]
#[allow(missing_docs, reason = "the rest are as in the journal's entries")]
pub struct LeaseUse {
    pub id: LeaseId,
    pub provider: PeerKey,
    pub plan: PaymentPlan,
    pub phase: Phase,
    /// The step of a pipeline that it runs, or else 0.
    pub step: usize,
    pub opened_at: u64,
    pub ended_at: Option<u64>,
    pub charged: Option<Usdc>,
    /// The highest voucher that anyone is known to have signed, once it is refused or lost.
    pub signed: Usdc,
    /// The keepers that may be paying for it, and those that have stopped.
    pub keepers: Vec<String>,
    pub dismissed: Vec<String>,
    /// The time limit that its provider has agreed to, and why it would not raise that.
    pub granted_s: u64,
    pub denial: Option<String>,
    /// When its host has said that it will end it.
    pub recalled_at: Option<u64>,
    /// Its current task, and when that was assigned.
    pub running: Option<(Assignment, u64)>,
    pub is_withdrawing: bool,
    pub replica: Option<ReplicaKind>,
    /// Whether it passes its probe, and when it first did.
    pub is_ready: bool,
    pub ready_at: Option<u64>,
    /// Whether it gets no more tasks or requests.
    pub is_retired: bool,
    /// Each task that it has run, with its time in milliseconds.
    pub(crate) runs: Vec<(u32, u64)>,
    pub(crate) tasks_sent: u64,
    /// Whether the job's limits have been raised since its plan was.
    pub(crate) is_outdated: bool,
}

impl LeaseUse {
    /// The most that it can cost, whoever signs for it.
    pub fn at_most(&self) -> Usdc {
        self.charged.unwrap_or(match self.phase {
            Phase::Live => self.plan.budget,
            Phase::Lost(deposited) if !self.keepers.is_empty() => deposited.max(self.signed),
            _ => self.signed,
        })
    }
}

/// A step of a pipeline, or a task of a sweep. Any other job is one such task.
#[derive(Debug, Clone, Default)]
pub struct TaskState {
    /// Whether it will not run again.
    pub is_done: bool,
    /// Whether its last run did what it should.
    pub is_good: bool,
    /// The exit code of its last run.
    pub exit_code: Option<i32>,
    /// How many of its runs have failed by themselves.
    pub failures: u32,
    /// The lease and the number of its last run, if that passed one of the lease's limits.
    pub killed_in: Option<(LeaseId, u64)>,
    /// The running time of a step, over all of its leases.
    pub(crate) seconds: u64,
}

/// A job, as far as its journal has been read.
#[derive(Debug, Clone, Default)]
pub struct JobState {
    /// What was asked, with any raised limits.
    pub rules: Rules,
    /// Its leases, oldest first.
    pub leases: Vec<LeaseUse>,
    /// Its tasks.
    pub tasks: Vec<TaskState>,
    /// The tasks that are done, in the order in which they ended.
    pub done: Vec<u32>,
    /// The rest of its state, if it is a service.
    pub service: Option<ServiceState>,
    /// When it ended.
    pub ended_at: Option<u64>,
    /// Why it cannot go on, unless its last receipt says that.
    pub error: Option<Error>,
    /// Its last checkpoint, if that was kept.
    pub checkpoint: Option<PathBuf>,
    /// How many entries have been read.
    pub version: u64,
    /// The number of consecutive refused payments.
    pub refusals: usize,
    pub(crate) submitted_at: u64,
    places: BTreeMap<LeaseId, usize>,
    pub(crate) live: BTreeSet<usize>,
    /// The refused and lost leases whose cost is not known yet.
    pub(crate) unsettled: BTreeSet<usize>,
    pub(crate) charged: Usdc,
    pub(crate) pending: BTreeSet<u32>,
    good: usize,
    pub(crate) is_cancelled: bool,
    pub(crate) has_failed: bool,
    pub(crate) bar: Option<Error>,
    /// The lease after which the current task is to run again.
    pub(crate) recovers_from: Option<usize>,
    pub(crate) avoided: Vec<PeerKey>,
    /// Whether the last try to rent failed, and the job went on without that lease.
    pub(crate) is_short: bool,
    fruitless: u32,
    setup_failures: u32,
    pub(crate) is_wrapped_up: bool,
    pub(crate) is_notified: bool,
}

fn other(message: impl Into<String>) -> Error {
    Error { kind: ErrorKind::Other, message: message.into() }
}

impl JobState {
    /// A job with an empty journal.
    pub fn new(rules: Rules, submitted_at: u64) -> Self {
        let count = rules.sweep.map_or(rules.steps.len() as u32, |it| it.tasks);
        let tasks = vec![TaskState::default(); count as usize];
        let service = rules.service.map(ServiceState::new);
        Self {
            rules,
            service,
            submitted_at,
            tasks,
            pending: (0..count).collect(),
            ..Self::default()
        }
    }

    /// One of its leases.
    pub fn lease(&self, id: LeaseId) -> Option<&LeaseUse> {
        self.leases.get(*self.places.get(&id)?)
    }

    /// The leases that are being opened or served.
    pub fn live(&self) -> impl Iterator<Item = &LeaseUse> {
        self.live.iter().map(|at| &self.leases[*at])
    }

    /// Its leases, without the payments that opened none.
    pub fn opened(&self) -> impl DoubleEndedIterator<Item = &LeaseUse> {
        self.leases.iter().filter(|it| it.phase != Phase::Refused)
    }

    /// Whether it is to get no more leases, and those that it has are to end.
    pub fn is_stopping(&self) -> bool {
        self.is_cancelled || self.has_failed
    }

    /// Whether its last lease left it wanting another.
    pub fn is_recovering(&self) -> bool {
        self.recovers_from.is_some()
    }

    /// Where it stands.
    pub fn status(&self) -> JobStatus {
        if !self.live.is_empty() {
            JobStatus::Running
        } else if self.good == self.tasks.len() {
            JobStatus::Succeeded
        } else if self.is_cancelled {
            JobStatus::Cancelled
        } else if self.has_failed || self.pending.is_empty() {
            JobStatus::Failed
        } else if self.service.as_ref().is_some_and(|it| it.target() == 0) {
            JobStatus::Running
        } else if self.recovers_from.is_some() {
            JobStatus::Recovering
        } else {
            JobStatus::Queued
        }
    }

    pub(crate) fn step_rules(&self, step: usize) -> StepRules {
        self.rules.steps.get(step).copied().unwrap_or_default()
    }

    /// The step that the next lease would run.
    pub(crate) fn next_step(&self) -> usize {
        self.pending.first().filter(|_| self.rules.sweep.is_none()).map_or(0, |it| *it as usize)
    }

    /// Whether a sweep's task would run again after it exits with this code.
    pub fn retries(&self, task: u32, exit_code: i32) -> bool {
        exit_code != 0 && self.tasks[task as usize].failures < self.step_rules(0).retries
    }

    /// Takes in an entry that was written `at` that time. One that repeats another does nothing.
    pub fn apply(&mut self, entry: Entry, at: u64) {
        self.version = self.version.saturating_add(1);
        let before = self.status();
        match entry {
            Entry::Opening { lease, provider, plan, replica } => {
                self.open(lease, provider, plan, replica, at)
            }
            Entry::Scaled { .. }
            | Entry::Updated { .. }
            | Entry::Shared { .. }
            | Entry::Expired => self.apply_to_service(entry, at),
            Entry::NotRented { error } => self.miss(error),
            Entry::Barred { error } => _ = self.bar.get_or_insert(error),
            Entry::Failed { error } if !before.is_over() => self.fail(Some(error)),
            Entry::Cancelled if !before.is_over() => self.is_cancelled = true,
            Entry::Failed { .. } | Entry::Cancelled => {}
            Entry::Extended { budget, time_s } => {
                self.rules.budget = self.rules.budget.max(budget.unwrap_or_default());
                self.rules.time_s = self.rules.time_s.max(time_s);
                for lease in &mut self.leases {
                    (lease.is_outdated, lease.denial) = (true, None);
                }
            }
            Entry::WrappedUp { checkpoint } => {
                (self.is_wrapped_up, self.checkpoint) = (true, checkpoint)
            }
            Entry::Notified => self.is_notified = true,
            Entry::Refused { lease, .. }
            | Entry::Enlisted { lease, .. }
            | Entry::Dismissed { lease, .. }
            | Entry::Raised { lease, .. }
            | Entry::Granted { lease, .. }
            | Entry::Denied { lease, .. }
            | Entry::Assigned { lease, .. }
            | Entry::TaskEnded { lease, .. }
            | Entry::Retired { lease }
            | Entry::Ready { lease }
            | Entry::Unready { lease }
            | Entry::Unfit { lease, .. }
            | Entry::Recalled { lease, .. }
            | Entry::Ended { lease, .. }
            | Entry::Lost { lease, .. }
            | Entry::Withdrawing { lease }
            | Entry::Settled { lease, .. } => {
                if let Some(&place) = self.places.get(&lease) {
                    self.apply_to(place, entry, at);
                }
            }
        }
        if let Some(error) =
            self.bar.clone().filter(|_| self.live.is_empty() && !self.status().is_over())
        {
            self.fail(Some(error));
        }
        let after = self.status();
        if after.is_over() && after != before {
            (self.ended_at, self.is_notified) = (Some(at), false);
            self.error.take_if(|_| after == JobStatus::Succeeded);
        }
    }

    fn apply_to(&mut self, place: usize, entry: Entry, at: u64) {
        let lease = &mut self.leases[place];
        let is_live = lease.phase == Phase::Live;
        match entry {
            Entry::Enlisted { keeper, .. } if !lease.keepers.contains(&keeper) => {
                lease.dismissed.retain(|it| *it != keeper);
                lease.keepers.push(keeper);
            }
            Entry::Dismissed { keeper, signed, .. } => {
                lease.signed = lease.signed.max(signed);
                lease.dismissed.extend(lease.keepers.extract_if(.., |it| *it == keeper));
            }
            Entry::Raised { plan, .. } if is_live => {
                (lease.plan, lease.is_outdated) = (plan, false)
            }
            Entry::Granted { seconds, .. } => lease.granted_s = lease.granted_s.max(seconds),
            Entry::Denied { why, .. } => {
                (lease.plan.job_seconds, lease.denial) = (lease.granted_s, Some(why));
            }
            Entry::Assigned { assignment, .. } if is_live && lease.running.is_none() => {
                let is_open = assignment.task.is_none_or(|task| self.pending.remove(&task));
                if is_open {
                    (lease.running, lease.tasks_sent) = (Some((assignment, at)), assignment.number);
                }
            }
            Entry::TaskEnded { number, exit_code, ms, .. } => {
                if let Some((assignment, _)) = lease.running.take_if(|it| it.0.number == number) {
                    self.end_task(place, assignment, exit_code, ms);
                }
            }
            Entry::Retired { .. } => lease.is_retired = true,
            Entry::Ready { .. } if is_live && !lease.is_retired => self.note_ready(place, at),
            Entry::Unready { .. } => lease.is_ready = false,
            Entry::Unfit { fault, .. } if is_live => {
                let is_preempted = fault.is_none();
                self.lose_replica(place, fault, is_preempted, at);
            }
            Entry::Recalled { ends_at, .. } => lease.recalled_at = ends_at,
            Entry::Withdrawing { .. } => lease.is_withdrawing = true,
            Entry::Refused { signed, .. } if is_live => {
                (lease.phase, lease.signed, lease.ended_at) = (Phase::Refused, signed, Some(at));
                self.pending.extend(self.rules.sweep.is_none().then_some(lease.step as u32));
                self.refusals = self.refusals.saturating_add(1);
                self.live.remove(&place);
                self.unsettled.insert(place);
                self.end_replica(place, None, at);
            }
            Entry::Lost { signed, deposited, seconds, error, .. } if is_live => {
                (lease.phase, lease.signed) = (Phase::Lost(deposited), lease.signed.max(signed));
                self.unsettled.insert(place);
                self.leave(place, seconds, at);
                self.cut_short(place, None, Some(error));
            }
            Entry::Ended { end, .. } if lease.charged.is_none() => {
                let step = lease.step;
                lease.phase = Phase::Ended(end.clone());
                self.settle(place, end.charged);
                if is_live {
                    self.end_lease(place, end, at);
                } else if self.is_good(&end) && self.awaits_only(step) {
                    // Its host came back, and the job had finished there.
                    self.recovers_from = None;
                    self.finish_task(step as u32, end.exit_code, true);
                }
            }
            Entry::Settled { charged, .. } if !is_live && lease.charged.is_none() => {
                self.settle(place, charged);
            }
            _ => {}
        }
    }

    /// Whether a step is the job's last, and has no lease. A search for one may be under way, which
    /// must not turn into a search for a later step.
    fn awaits_only(&self, step: usize) -> bool {
        self.rules.is_serial() && self.live.is_empty() && step.saturating_add(1) == self.tasks.len()
    }

    fn open(
        &mut self,
        id: LeaseId,
        provider: PeerKey,
        plan: PaymentPlan,
        replica: Option<ReplicaKind>,
        at: u64,
    ) {
        if self.places.contains_key(&id) {
            return;
        }
        let (step, place) = (self.next_step(), self.leases.len());
        if self.rules.is_serial() {
            self.pending.remove(&(step as u32));
        }
        self.leases.push(LeaseUse {
            id,
            provider,
            plan,
            phase: Phase::Live,
            step,
            opened_at: at,
            ended_at: None,
            charged: None,
            signed: Usdc::ZERO,
            keepers: Vec::new(),
            dismissed: Vec::new(),
            granted_s: plan.job_seconds,
            denial: None,
            recalled_at: None,
            running: None,
            is_withdrawing: false,
            replica,
            is_ready: false,
            ready_at: None,
            runs: Vec::new(),
            tasks_sent: 0,
            is_retired: false,
            is_outdated: false,
        });
        self.places.insert(id, place);
        self.live.insert(place);
        (self.is_short, self.ended_at) = (false, None);
        if self.leases.len() >= MAX_LEASES {
            self.bar.get_or_insert(other(format!("the job has had {MAX_LEASES} leases")));
        }
    }

    /// A sweep goes on with the leases that it has. A job whose budget is held for a lost lease's
    /// keepers waits, since most of that will come free.
    pub(crate) fn outlasts_a_miss(&self) -> bool {
        !self.live.is_empty() || self.awaits_keepers()
    }

    /// Whether a lost lease's deposit counts as spent, because a keeper of it does not answer.
    pub fn awaits_keepers(&self) -> bool {
        self.unsettled.iter().any(|at| !self.leases[*at].keepers.is_empty())
    }

    fn miss(&mut self, error: Error) {
        if self.outlasts_a_miss() {
            self.is_short = true;
        } else if !self.status().is_over() {
            // A job that was only being tried again ends as its last lease did.
            let waits = self.step_rules(self.next_step()).recovery == Recovery::Always;
            let last = self.recovers_from.map(|at| &self.leases[at].phase);
            let has_result =
                matches!(last, Some(Phase::Ended(end)) if !waits || is_own_failure(end));
            self.fail((!has_result || self.rules.sweep.is_some()).then_some(error));
        }
    }

    fn fail(&mut self, error: Option<Error>) {
        if !self.is_stopping() {
            (self.has_failed, self.error) = (true, error);
        }
    }

    fn settle(&mut self, place: usize, charged: Usdc) {
        self.leases[place].charged = Some(charged);
        self.charged = self.charged.saturating_add(charged);
        self.unsettled.remove(&place);
    }

    fn finish_task(&mut self, task: u32, exit_code: Option<i32>, is_good: bool) {
        let state = &mut self.tasks[task as usize];
        self.done.extend((!state.is_done).then_some(task));
        self.good = self.good.saturating_add((is_good && !state.is_good).into());
        (state.is_done, state.is_good, state.exit_code) = (true, is_good, exit_code);
        self.pending.remove(&task);
    }

    fn end_task(&mut self, place: usize, assignment: Assignment, exit_code: i32, ms: u64) {
        let lease = &mut self.leases[place];
        let Some(task) = assignment.task else {
            lease.is_retired |= exit_code != 0;
            self.setup_failures = self.setup_failures.saturating_add((exit_code != 0).into());
            if self.setup_failures > self.step_rules(0).retries {
                self.bar.get_or_insert(other(format!("`setup` exited with {exit_code}")));
            }
            return;
        };
        lease.runs.push((task, ms));
        // A task that passes its time limit takes its lease with it.
        lease.is_retired |= exit_code == TaskStatus::TIMED_OUT && self.rules.time_s.is_some();
        let runs_again = self.retries(task, exit_code);
        let state = &mut self.tasks[task as usize];
        state.failures = state.failures.saturating_add((exit_code != 0).into());
        (state.exit_code, state.killed_in) = (Some(exit_code), None);
        match runs_again {
            true => _ = self.pending.insert(task),
            false => self.finish_task(task, Some(exit_code), exit_code == 0),
        }
    }

    /// How long a step has run on the leases that it has left.
    pub fn ran_s(&self, step: usize) -> u64 {
        self.tasks[step].seconds
    }

    /// The time that a step's next or current lease may run for. A sweep's leases have no limit.
    pub(crate) fn time_left_s(&self, step: usize) -> Option<u64> {
        let limit_s = self.rules.time_s.filter(|_| self.rules.sweep.is_none())?;
        Some(limit_s.saturating_sub(self.ran_s(step)))
    }
}
