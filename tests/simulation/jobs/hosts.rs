//! A model of the host of one lease, and of that lease's escrow.

use std::collections::BTreeMap;

use anyhow::{Context, bail};
use gpumart_jobs::{Assignment, LeaseEnd};
use gpumart_net::http::ApiError;
use gpumart_payments::{PaymentPlan, UnsignedPayment};
use gpumart_protocol::{
    B256, EndReason, LeaseId, Tariff, Usdc,
    api::{LeaseState, LeaseStatus, TaskStatus},
};

use super::{Scene, TERMS, rules};
use crate::world::{CALM_MS, Sim};

/// How long a host waits for a held lease to be started, and for a sweep's next task.
const IDLE_MS: u64 = 120_000;
pub(super) const WITHDRAWAL_MS: u64 = 900_000;

/// One run of a task, or of a job that has no tasks.
#[derive(Debug, Clone, Copy)]
pub(super) struct TaskRun {
    pub(super) assignment: Assignment,
    began_ms: u64,
    pub(super) ends_ms: u64,
    pub(super) exit_code: i32,
}

#[derive(Debug)]
pub(super) struct HostedLease {
    tariff: Tariff,
    runs_tasks: bool,
    opened_ms: u64,
    pub(super) started_ms: Option<u64>,
    pub(super) limit_s: u64,
    pub(super) paid_s: u64,
    deposits: BTreeMap<B256, Usdc>,
    pub(super) run: Option<TaskRun>,
    /// When it is pre-empted, and when its buyer ended it.
    preempted_ms: u64,
    stopped_ms: u64,
    /// When its host stops answering, and answers again. A host that never does takes the job along.
    pub(super) outage_ms: (u64, u64),
    pub(super) withdrawn_ms: Option<u64>,
}

impl HostedLease {
    pub(super) fn new(sim: &Sim, plan: &PaymentPlan, runs_tasks: bool) -> Self {
        let now_ms = sim.now_ms();
        let maybe = |many| {
            if now_ms < CALM_MS && sim.one_in(many) {
                now_ms + sim.between(0, 100_000)
            } else {
                u64::MAX
            }
        };
        let (down_ms, length_ms) =
            (maybe(4), [5000, 60_000, 400_000, u64::MAX][sim.between(0, 3) as usize]);
        Self {
            tariff: plan.tariff,
            runs_tasks,
            opened_ms: now_ms,
            started_ms: None,
            limit_s: plan.job_seconds,
            paid_s: 0,
            deposits: BTreeMap::new(),
            run: None,
            preempted_ms: maybe(6),
            stopped_ms: u64::MAX,
            outage_ms: (down_ms, down_ms.saturating_add(length_ms)),
            withdrawn_ms: None,
        }
    }

    pub(super) fn vanishes(&self) -> bool {
        self.outage_ms.0 < u64::MAX && self.outage_ms.1 == u64::MAX
    }

    /// When and why it ends, unless something is done about it.
    pub(super) fn fate(&self) -> (u64, EndReason) {
        let after = |seconds: u64| self.started_ms.map_or(u64::MAX, |at| at + seconds * 1000);
        let own = match (self.started_ms, self.run) {
            (None, _) => (self.opened_ms + IDLE_MS, EndReason::Abandoned),
            (_, Some(run)) if !self.runs_tasks => (run.ends_ms, EndReason::Exited),
            (Some(at), run) => (run.map_or(at, |it| it.ends_ms) + IDLE_MS, EndReason::Idle),
        };
        let ends = [
            own,
            (after(self.limit_s), EndReason::TimeLimit),
            (after(self.paid_s), EndReason::Unpaid),
            (self.preempted_ms, EndReason::Preempted),
            (self.stopped_ms, EndReason::Stopped),
            (if self.vanishes() { self.outage_ms.0 } else { u64::MAX }, EndReason::ProviderFailed),
        ];
        ends.into_iter().min_by_key(|it| it.0).unwrap()
    }

    pub(super) fn has_ended(&self, now_ms: u64) -> bool {
        self.fate().0 <= now_ms
    }

    fn seconds(&self, now_ms: u64) -> u64 {
        now_ms.min(self.fate().0).saturating_sub(self.started_ms.unwrap_or(u64::MAX)).div_ceil(1000)
    }

    /// The last run, if it has exited by itself.
    pub(super) fn finished(&self, now_ms: u64) -> Option<TaskRun> {
        self.run.filter(|it| it.ends_ms <= now_ms.min(self.fate().0))
    }

    pub(super) fn deposited(&self) -> Usdc {
        self.deposits.values().copied().sum()
    }

    /// The charge on the chain, once the escrow is empty. A host that vanishes takes all it can.
    pub(super) fn settlement(&self, now_ms: u64) -> Option<Usdc> {
        let (at_ms, (down_ms, up_ms)) = (self.fate().0, self.outage_ms);
        let closed_ms = if (down_ms..up_ms).contains(&at_ms) { up_ms } else { at_ms };
        let is_withdrawn = self.withdrawn_ms.is_some_and(|at| at + WITHDRAWAL_MS <= now_ms);
        let taken = self.tariff.charge(self.paid_s).min(self.deposited());
        let is_free = self.started_ms.is_none() && self.fate().1.is_providers_fault();
        match closed_ms <= now_ms {
            true if is_free => Some(Usdc::ZERO),
            true => Some(self.tariff.charge(self.seconds(now_ms)).min(taken)),
            false => is_withdrawn.then_some(taken),
        }
    }

    pub(super) fn receipt(&self, now_ms: u64) -> Option<LeaseEnd> {
        let exit_code = self.finished(now_ms).filter(|_| !self.runs_tasks).map(|it| it.exit_code);
        let (reason, seconds) = (self.fate().1, self.seconds(now_ms));
        Some(LeaseEnd {
            reason,
            exit_code,
            seconds,
            charged: self.settlement(now_ms)?,
            fault: None,
            detail: None,
        })
    }

    pub(super) fn take(&mut self, promise: &UnsignedPayment, now_ms: u64) -> anyhow::Result<()> {
        if self.paid_s > 0 && self.has_ended(now_ms) {
            bail!(ApiError::ended());
        }
        self.deposits.extend(promise.deposit.iter().map(|it| (it.salt, it.amount)));
        if promise.total > self.deposited() {
            bail!(ApiError::bad_request("insufficient_funds", "the deposit is too small"));
        }
        self.paid_s = self.paid_s.max(self.tariff.seconds_for(promise.total));
        Ok(())
    }

    pub(super) fn begin(&mut self, sim: &Sim, assignment: Assignment) {
        let longest_ms = if self.runs_tasks { 40_000 } else { 200_000 };
        let (began_ms, exit_code) = (sim.now_ms(), sim.one_in(6).into());
        self.run = Some(TaskRun {
            assignment,
            began_ms,
            ends_ms: began_ms + sim.between(1, longest_ms),
            exit_code,
        });
    }

    pub(super) fn stop(&mut self, now_ms: u64) {
        self.stopped_ms = self.stopped_ms.min(now_ms);
    }

    pub(super) fn task_status(&self, now_ms: u64) -> TaskStatus {
        let (number, ms) =
            self.run.map_or((0, 0), |it| (it.assignment.number, it.ends_ms - it.began_ms));
        TaskStatus {
            number,
            log_offset: 0,
            exit_code: self.finished(now_ms).map(|it| it.exit_code),
            ms,
        }
    }
}

impl Scene {
    /// A request to a lease's host, which is given the time.
    pub(super) async fn on_host<T>(
        &self,
        id: LeaseId,
        serve: impl FnOnce(&mut HostedLease, u64) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        self.call(|| {
            let (mut hosts, now_ms) = (self.hosts.borrow_mut(), self.sim.now_ms());
            let lease = hosts.get_mut(&id).context(ApiError::not_found("no such lease"))?;
            anyhow::ensure!(
                !(lease.outage_ms.0..lease.outage_ms.1).contains(&now_ms),
                "it is down"
            );
            serve(lease, now_ms)
        })
        .await
    }

    pub(super) async fn pay(&self, id: LeaseId, promise: &UnsignedPayment) -> anyhow::Result<()> {
        rules::when_a_payment_leaves(self, id, promise.total);
        self.on_host(id, |lease, now_ms| lease.take(promise, now_ms)).await
    }

    /// Like a real host's long poll, it returns early if the lease ends.
    pub(super) async fn status(&self, id: LeaseId, wait_s: u64) -> anyhow::Result<LeaseStatus> {
        let ends_ms = self.hosts.borrow().get(&id).map_or(0, |it| it.fate().0);
        let left_ms = ends_ms.checked_sub(self.sim.now_ms()).unwrap_or(u64::MAX);
        self.sim.sleep_ms(left_ms.min(wait_s * 1000)).await;
        self.on_host(id, |lease, now_ms| {
            let running = lease.started_ms.map_or(LeaseState::Held, |_| LeaseState::Running);
            Ok(LeaseStatus {
                writer: None,
                id,
                token: None,
                state: if lease.has_ended(now_ms) { LeaseState::Ended } else { running },
                seconds: lease.seconds(now_ms),
                paid_seconds: lease.paid_s,
                waiting: false,
                preempted: false,
                ends_at: None,
                pull: None,
                mean_utilization: None,
                peak_memory_mib: None,
                terms: TERMS.with(Clone::clone),
                receipt: None,
            })
        })
        .await
    }
}
