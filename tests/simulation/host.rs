//! The provider's surroundings: a disk, jobs that outlive it, and restarts.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use futures::channel::oneshot;
use gpumart_payments::{
    ChainError, Channel, Close, LedgerEntry, Mined, OnChainState, PaidResponse, Rejection,
    Transfer, TransferDryRun, VerifiedPayment, x402::Scheme,
};
use gpumart_protocol::{B256, EndReason, Label, LeaseId, Usdc};
use gpumart_provider::{
    Inventory,
    simulation::{self, LeaseEnv, LeaseRecord, Leases},
};
use gpumart_runtime::job::{Hardware, Outcome, Spec};
use gpumart_seller::{SellerEnv, SendFuture};

use crate::{
    chain::Call,
    rules,
    world::{Bug, EPOCH, Process, Sim},
};

/// As the real worker does with no daemon.
const ORPHAN_GRACE_S: u64 = 600;
const CLAIM_EVERY_MS: u64 = 100_000;

#[derive(Default)]
pub(crate) struct Host {
    /// How much of each offer is free when nothing is leased.
    pub(crate) capacity: Vec<u32>,
    pub(crate) ledger: BTreeMap<LeaseId, LedgerEntry<LeaseRecord>>,
    answers: BTreeMap<B256, PaidResponse>,
    pub(crate) jobs: BTreeMap<LeaseId, Run>,
    /// The daemon, while it is up, and since when.
    pub(crate) daemon: Option<(Arc<Leases<Daemon>>, Process, u64)>,
    pub(crate) has_vanished: bool,
}

/// What really happened to a job.
#[derive(Debug, Clone, Default)]
pub(crate) struct Run {
    /// Its cards, each with a bit for each memory slice that it has.
    pub(crate) places: Vec<(Label, u8)>,
    /// When it got its hardware, was launched, was pre-empted, was told so, and gave the hardware back.
    pub(crate) equipped_ms: Option<u64>,
    pub(crate) launched_ms: Option<u64>,
    pub(crate) preempted_ms: Option<u64>,
    pub(crate) warned_ms: Option<u64>,
    pub(crate) closed_ms: Option<u64>,
    pub(crate) paid_s: u64,
    is_prepared: bool,
    limit_ms: u64,
    /// When its first instruction runs, once it is launched.
    pub(crate) starts_ms: Option<u64>,
    /// When it exits by itself or is stopped, and how.
    end: Option<(u64, EndReason)>,
}

impl Run {
    /// When and how it ends, unless something is done about it.
    pub(crate) fn fate(&self) -> Option<(u64, EndReason)> {
        let start = self.starts_ms?;
        let orphaned = (start + (self.paid_s + ORPHAN_GRACE_S) * 1000, EndReason::Unpaid);
        let ends = [self.end.clone()?, (start + self.limit_ms, EndReason::TimeLimit), orphaned];
        ends.into_iter().min_by_key(|(at, _)| *at)
    }

    pub(crate) fn is_alive(&self, now_ms: u64) -> bool {
        self.fate().is_some_and(|(at, _)| now_ms < at)
    }

    pub(crate) fn ran_ms(&self, now_ms: u64) -> Option<u64> {
        now_ms.min(self.fate()?.0).checked_sub(self.starts_ms?)
    }
}

/// Starts the provider, and starts it again after each crash, unless it has gone for good.
pub(crate) async fn live(sim: Sim) {
    let price = Usdc::from_micros([360_000, 2_100_000, 98_765_432][sim.between(0, 2) as usize]);
    let has_slices = sim.is_varied && sim.one_in(3);
    let cards = if has_slices { "H100:1" } else { "H100:2" };
    let inventory = Inventory::simulated(&[cards.parse().unwrap()], has_slices).unwrap();
    let skew_s = sim.between(0, 60);
    loop {
        let (daemon, process, on_crash) = Daemon::start(&sim, skew_s);
        let leases = simulation::host(daemon, &inventory, price);
        let capacity = leases.offers().iter().map(|offer| offer.available).collect();
        sim.state().host.capacity = capacity;
        if !sim.has(Bug::RestartForgetsLeases) {
            leases.adopt().await.unwrap();
        }
        let up = (leases.clone(), process.clone(), sim.now_ms());
        sim.state().host.daemon = Some(up);
        let claimer = sim.clone();
        drop(process.spawn(&sim, async move {
            for _ in 0..8 {
                claimer.sleep_ms(CLAIM_EVERY_MS).await;
                let _ = leases.claim_metered().await;
            }
        }));

        if sim.mishap(4) {
            futures::future::select(on_crash, Box::pin(sim.sleep_ms(sim.between(0, 200_000))))
                .await;
        } else {
            let _ = on_crash.await;
        }
        process.crash();
        let daemon = sim.state().host.daemon.take();
        drop(daemon);
        sim.note("provider down");
        if sim.one_in(20) {
            sim.state().host.has_vanished = true;
            return;
        }
        sim.sleep_ms(sim.between(0, if sim.one_in(4) { 200_000 } else { 5000 })).await;
        sim.tell(|| "provider up".to_owned());
    }
}

pub(crate) struct Daemon {
    pub(crate) sim: Sim,
    process: Process,
    crashed: std::sync::Mutex<Option<oneshot::Sender<()>>>,
    skew_s: u64,
    /// The block of each channel's latest receipt.
    receipts: std::sync::Mutex<BTreeMap<B256, u64>>,
}

impl Daemon {
    /// Returns it with its process, and what tells of its crash at a write.
    pub(crate) fn start(sim: &Sim, skew_s: u64) -> (Self, Process, oneshot::Receiver<()>) {
        let (process, (crashed, on_crash)) = (Process::default(), oneshot::channel());
        let (crashed, receipts) = (Some(crashed).into(), Default::default());
        (
            Self { sim: sim.clone(), process: process.clone(), crashed, skew_s, receipts },
            process,
            on_crash,
        )
    }

    pub(crate) fn crash(&self) {
        self.process.crash();
        self.crashed.lock().unwrap().take().map(|crashed| crashed.send(()));
    }

    async fn send(&self, channel: &Channel, call: Call) -> Result<Mined, ChainError> {
        let mined = self.sim.send(channel.id(), call).await?;
        self.receipts.lock().unwrap().insert(channel.id(), mined.block);
        Ok(mined)
    }
}

impl SellerEnv for Daemon {
    fn now(&self) -> u64 {
        let early_s = if self.sim.has(Bug::ReservationStartsEarly) { 60 } else { 0 };
        EPOCH + self.sim.now_ms() / 1000 + self.skew_s + early_s - 30
    }

    fn uptime(&self) -> Duration {
        Duration::from_millis(self.sim.now_ms())
    }

    async fn sleep(&self, time: Duration) {
        self.sim.sleep(time).await;
    }

    fn spawn(&self, task: impl SendFuture<()> + 'static) {
        drop(self.process.spawn(&self.sim, task));
    }

    async fn holdings(&self, channel: &Channel) -> Result<OnChainState, ChainError> {
        let mut holdings = self.sim.holdings(channel).await?;
        if self.sim.has(Bug::UnminedDepositCounts) {
            let unmined = holdings.pending.drain(..).map(|deposit| deposit.amount).sum();
            holdings.balance = holdings.balance.saturating_add(unmined);
        }
        Ok(holdings)
    }

    async fn dry_run_transfer(
        &self,
        payment: &VerifiedPayment,
        transfer: &Transfer,
    ) -> Result<TransferDryRun, ChainError> {
        let holdings = self.sim.holdings(&payment.channel).await?;
        let account = self.sim.account_at(payment.channel.id(), holdings.block);
        let is_unsent = account.after(&Call::Deposit(transfer.clone()), holdings.time).is_some();
        let is_sound = is_unsent || holdings.balance > Usdc::ZERO;
        let refusal = Rejection::new(Scheme::BatchSettlement, "deposit_simulation_failed", "");
        Ok(TransferDryRun {
            holdings,
            is_unsent,
            transaction: None,
            refusal: (!is_sound).then_some(refusal),
        })
    }

    async fn relay(
        &self,
        channel: &Channel,
        transfer: &Transfer,
        _: bool,
    ) -> Result<Mined, ChainError> {
        let mined = self.send(channel, Call::Deposit(transfer.clone())).await?;
        if channel.deposited() >= channel.transfers().iter().map(|transfer| transfer.amount).sum() {
            self.sim.note("lost deposit sent again");
        } else if channel.transfers().len() > 1 {
            self.sim.note("top-up");
        }
        Ok(mined)
    }

    async fn close(
        &self,
        channel: &Channel,
        mut close: Close,
        seen: &OnChainState,
    ) -> Result<Mined, ChainError> {
        let last_receipt = self.receipts.lock().unwrap().get(&channel.id()).copied();
        self.sim.require(Some(seen.block) >= last_receipt, || {
            format!("{}: it was closed by a read from before a receipt", channel.lease())
        });
        let one = Usdc::from_micros(1);
        if self.sim.has(Bug::ClaimsAllThatWasSigned) {
            close.claim = Some(channel.signed());
        } else if self.sim.has(Bug::ClaimsOneMillionthLess) {
            close = Close {
                claim: close.claim.map(|total| total.saturating_sub(one)),
                refund: Some(Usdc::MAX),
            };
        } else if self.sim.has(Bug::RefundIsForgotten) {
            close.refund = None;
        }
        self.send(channel, Call::Close(close, channel.signed(), seen.refund_nonce)).await
    }
}

impl LeaseEnv for Daemon {
    type Job = Job;
    const TICK: Duration = Duration::from_secs(2);

    fn job(&self, id: LeaseId) -> Job {
        Job(self.sim.clone(), id)
    }

    fn has_disk(&self, _: Option<u64>, _: u64) -> bool {
        true
    }

    async fn write(
        &self,
        entry: &LedgerEntry<LeaseRecord>,
        answer: Option<PaidResponse>,
    ) -> anyhow::Result<()> {
        if answer.is_some() && self.sim.has(Bug::ProviderAcknowledgesBeforeWriting) {
            return Ok(());
        }
        // As from a real disk, what is not stored does not come back.
        let mut record = serde_json::to_value(&entry.record)?;
        if self.sim.has(Bug::RestartForgetsASecondCard) {
            record["places"].as_array_mut().unwrap().truncate(1);
        }
        let has_notice = !record["life"]["notice_ms"].is_null();
        let record = serde_json::from_value(record)?;
        let (id, entry) = (entry.channel.lease(), LedgerEntry { record, ..entry.clone() });
        self.sim
            .write(
                "provider",
                || self.crash(),
                |state| {
                    state.host.ledger.insert(id, entry);
                    if let Some(run) = state.host.jobs.get_mut(&id).filter(|_| has_notice) {
                        run.preempted_ms.get_or_insert(state.now_ms);
                    }
                    state.host.answers.extend(answer.map(|answer| (answer.request, answer)));
                },
            )
            .await
    }

    async fn entry(&self, id: LeaseId) -> anyhow::Result<Option<LedgerEntry<LeaseRecord>>> {
        Ok(self.sim.state().host.ledger.get(&id).cloned())
    }

    async fn open_entries(&self) -> anyhow::Result<Vec<LedgerEntry<LeaseRecord>>> {
        Ok(self
            .sim
            .state()
            .host
            .ledger
            .values()
            .filter(|entry| !entry.is_final())
            .cloned()
            .collect())
    }

    async fn answer(&self, _: LeaseId, request: B256) -> anyhow::Result<Option<PaidResponse>> {
        Ok(self.sim.state().host.answers.get(&request).cloned())
    }

    async fn claim(&self, claims: &[(Channel, Usdc)]) {
        for (channel, total) in claims {
            self.sim.note("claim while running");
            let claim = Close { claim: Some(*total), refund: None };
            let _ = self
                .sim
                .send(channel.id(), Call::Close(claim, channel.signed(), Default::default()))
                .await;
        }
    }

    fn acknowledge(&self, _: &Channel, _: Usdc, _: Option<B256>) -> String {
        String::new()
    }
}

#[derive(Clone)]
pub(crate) struct Job(Sim, LeaseId);

impl Job {
    /// Changes the job if it exists, and has not ended.
    fn change(&self, change: impl FnOnce(&mut Run, u64)) -> io::Result<()> {
        let state = &mut *self.0.state();
        let run = state.host.jobs.get_mut(&self.1).ok_or(io::ErrorKind::NotFound)?;
        if run.starts_ms.is_none() || run.is_alive(state.now_ms) {
            change(run, state.now_ms);
        }
        Ok(())
    }
}

impl simulation::JobProcess for Job {
    async fn create(&self, spec: Spec) -> io::Result<()> {
        let Hardware { devices, slice, .. } = spec.hardware;
        let places = match slice {
            Some((place, _)) => vec![(place.card, place.span)],
            None => devices.into_iter().map(|card| (card, u8::MAX)).collect(),
        };
        let run = Run { places, limit_ms: spec.limits.seconds * 1000, ..Run::default() };
        self.0.state().host.jobs.insert(self.1, run);
        Ok(())
    }

    fn is_prepared(&self) -> bool {
        self.0.state().host.jobs.get(&self.1).is_some_and(|run| run.is_prepared)
    }

    async fn equip(&self) -> io::Result<()> {
        // Making a slice takes time, in which the daemon may crash.
        let is_slice = self.0.state().host.jobs[&self.1].places[0].1 != u8::MAX;
        if is_slice {
            self.0.sleep_ms(1500).await;
        }
        self.change(|run, now_ms| _ = run.equipped_ms.get_or_insert(now_ms))
    }

    fn warn(&self) -> io::Result<()> {
        if self.0.has(Bug::NoticeIsNotGiven) {
            return Ok(());
        }
        self.0.note("notice given");
        self.change(|run, now_ms| _ = run.warned_ms.get_or_insert(now_ms))
    }

    fn launch(&self) -> io::Result<()> {
        let Self(sim, id) = self;
        rules::at_a_launch(sim, *id);
        let has_image = rules::order(sim, *id).image.is_some();
        let (compile_ms, length_ms) = (
            if has_image { sim.startup_ms() } else { sim.between(0, 3000) },
            sim.between(1, if sim.one_in(8) { 900_000 } else { 90_000 }),
        );
        sim.tell(|| format!("{id} is launched, for {compile_ms} and {length_ms} ms"));
        self.change(|run, now_ms| {
            (run.launched_ms, run.starts_ms) = (Some(now_ms), Some(now_ms + compile_ms));
            run.end = Some((now_ms + compile_ms + length_ms, EndReason::Exited));
        })
    }

    fn observe(&self) -> (Option<u64>, Option<Outcome>) {
        let (Self(sim, id), now_ms) = (self, self.0.now_ms());
        let run = sim.state().host.jobs.get(id).cloned().unwrap_or_default();
        rules::while_a_job_runs(sim, *id, &run);
        let reason = run.fate().map_or(EndReason::ProviderFailed, |(_, reason)| reason);
        let ran_ms = if sim.has(Bug::MeterRunsOnAfterTheJob) {
            now_ms.checked_sub(run.starts_ms.unwrap_or(u64::MAX))
        } else if sim.has(Bug::PullIsBilled) && rules::order(sim, *id).image.is_some() {
            Run { starts_ms: run.launched_ms, ..run.clone() }.ran_ms(now_ms)
        } else {
            run.ran_ms(now_ms)
        };
        (ran_ms, (!run.is_alive(now_ms)).then(|| reason.into()))
    }

    fn note_paid(&self, seconds: u64) -> io::Result<()> {
        self.change(|run, _| (run.paid_s, run.is_prepared) = (seconds, true))
    }

    fn note_limit(&self, seconds: u64) -> io::Result<()> {
        self.change(|run, _| run.limit_ms = seconds * 1000)
    }

    fn request_stop(&self) -> io::Result<()> {
        self.kill();
        Ok(())
    }

    fn close(&self) {
        let state = &mut *self.0.state();
        state.host.jobs.entry(self.1).and_modify(|run| run.closed_ms = Some(state.now_ms));
    }

    fn kill(&self) {
        if !self.0.has(Bug::StopIsIgnored) {
            let _ = self.change(|run, now_ms| run.end = Some((now_ms, EndReason::Stopped)));
        }
    }
}
