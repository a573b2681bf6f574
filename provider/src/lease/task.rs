//! The task that owns one lease: it feeds the state machine, and carries out its effects.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use gpumart_net::http::ApiError;
use gpumart_payments::{PaidResponse, Rejection, TransferDryRun, VerifiedPayment};
use gpumart_protocol::{
    B256, EndReason, Label, Signed, Tenure, Terms, Trade,
    api::{LeaseState, LeaseStatus},
};
use gpumart_runtime::job::{Outcome, Spec};
use gpumart_seller::funding::{self, Lapse};
use tokio::sync::{mpsc, oneshot, watch};

use super::{
    LeaseEntry, LeaseEnv, LeaseRecord, Leases,
    env::JobProcess,
    state::{Effect, Event},
    status_of,
};
use crate::allocator::Claim;

pub(super) const QUEUE: usize = 16;
/// A longer gap between ticks means that this daemon was not serving, and is not billed.
const LONGEST_TICK: Duration = Duration::from_secs(5);
/// How long a lease polls its job quickly, after its worker has exited or been told to stop.
const FAST_POLL: Duration = Duration::from_secs(2);
/// How long a worker gets to stop by itself, beyond its job's grace.
const KILL_AFTER: Duration = Duration::from_secs(5);
/// The most metered time that a power cut can lose.
const WRITE_EVERY_S: u64 = 10;
/// A volume's meter is read from the clock, so none of its time can be lost.
const WRITE_VOLUME_EVERY_S: u64 = 3600;

pub(crate) enum Command {
    Pay(Box<Purchase>, oneshot::Sender<Result<PaidResponse, PayError>>),
    Apply(Event),
    RaiseLimit(u64, oneshot::Sender<Result<(), ApiError>>),
}

pub(crate) struct Purchase {
    /// A digest of its route, body and payment.
    pub(super) request: B256,
    pub(super) payment: VerifiedPayment,
    pub(super) seconds: u64,
    /// Whether it opens the lease, as opposed to extending it.
    pub(super) is_opening: bool,
    /// A new lease's transfer is dry-run before the lease gets its hardware.
    pub(super) dry_run: Option<TransferDryRun>,
}

/// Why a paid request failed.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub enum PayError {
    /// The payment is at fault, which calls for a 402.
    Payment(#[from] Rejection),
    /// Any other failure.
    Other(#[from] ApiError),
}

pub(super) struct LeaseTask<E: LeaseEnv> {
    pub(super) leases: Arc<Leases<E>>,
    pub(super) entry: LeaseEntry,
    pub(super) terms: Arc<Signed<Terms>>,
    pub(super) claim: Claim,
    pub(super) job: E::Job,
    pub(super) status: watch::Sender<LeaseStatus>,
    /// The job's spec, until the lease is first written to the ledger.
    pub(super) new: Option<Spec>,
    pub(super) written_seconds: u64,
    pub(super) last_tick: Duration,
    pub(super) stop_sent: Option<Duration>,
    pub(super) fast_until: Duration,
    /// How long it has waited for hardware that was due.
    pub(super) overdue_ms: u64,
}

impl<E: LeaseEnv> LeaseTask<E> {
    pub(super) async fn run(mut self, mut commands: mpsc::Receiver<Command>) {
        let (leases, job) = (self.leases.clone(), self.job.clone());
        if self.new.is_none() {
            // A crash may have come before the job had its folder and slice. Nothing is paid by then.
            if self.entry.record.state.is_funding() && !job.is_prepared() {
                let why = Outcome::because(EndReason::ProviderFailed, "the job was not prepared");
                self.apply(Event::End(why)).await;
            }
            // Or between a payment's write and telling the worker of it.
            if self.entry.record.state.phase() != LeaseState::Ended {
                self.note_paid();
            }
            self.apply(Event::Restarted).await;
        }
        let (mut is_sealed, floor) = (true, AtomicU64::new(0));
        let next_audit = |channel, sealed| funding::audit(&leases.env, channel, sealed, &floor);
        let mut audit = Box::pin(next_audit(self.entry.channel.clone(), is_sealed));
        while self.entry.record.state.outcome().is_none() {
            let Some(pause) = self.until_tick() else {
                self.tick().await;
                continue;
            };
            tokio::select! {
                biased;
                Some(command) = commands.recv() => match command {
                    Command::Pay(purchase, reply) => {
                        let deposited = self.entry.channel.deposited();
                        let _ = reply.send(self.pay(&purchase).await);
                        if self.entry.channel.deposited() != deposited {
                            is_sealed = false;
                            audit.set(next_audit(self.entry.channel.clone(), is_sealed));
                        }
                    }
                    Command::RaiseLimit(seconds, reply) => _ = reply.send(self.raise_limit(seconds).await),
                    Command::Apply(event) => self.apply(self.waive_if_late(event)).await,
                },
                audited = &mut audit => {
                    self.entry.channel.raise_floor(floor.load(Relaxed));
                    match audited {
                        Ok(Some(holdings)) => {
                            is_sealed = true;
                            self.entry.channel.note_read(&holdings);
                        }
                        Ok(None) => {}
                        Err(Lapse(reason, why)) => self.apply(Event::End(Outcome::because(reason, why))).await,
                    }
                    audit.set(next_audit(self.entry.channel.clone(), is_sealed));
                }
                () = job.exited() => self.fast_until = leases.env.uptime() + FAST_POLL,
                () = leases.env.sleep(pause) => {}
            }
        }
        drop((commands, audit));
        self.entry.channel.raise_floor(floor.into_inner());

        if self.new.is_none() {
            self.settle().await;
        }
        leases.live.lock().remove(&self.terms.lease);
    }

    /// Awaits `slow`, and keeps ticking meanwhile so that an unpaid job is still stopped.
    pub(super) async fn tick_during<T>(&mut self, slow: impl Future<Output = T>) -> T {
        let (leases, mut slow) = (self.leases.clone(), pin!(slow));
        while !self.entry.record.state.is_funding() {
            tokio::select! {
                biased;
                done = &mut slow => return done,
                () = leases.env.sleep(self.until_tick().unwrap_or_default()) => self.tick().await,
            }
        }
        let done = slow.await;
        self.last_tick = leases.env.uptime();
        done
    }

    fn until_tick(&self) -> Option<Duration> {
        let state = &self.entry.record.state;
        let is_starting = state.has_worker() && state.phase() == LeaseState::Starting;
        // Tick more often for a lease that is short, has notice, or waits for hardware.
        let most = if is_starting || self.last_tick < self.fast_until {
            E::TICK
        } else if state.has_notice() || state.is_waiting() {
            E::QUIET_TICK / 4
        } else {
            Duration::from_secs(state.paid_seconds()) / 20
        };
        let due = self.last_tick + most.clamp(E::TICK, E::QUIET_TICK);
        due.checked_sub(self.leases.env.uptime()).filter(|pause| !pause.is_zero())
    }

    async fn tick(&mut self) {
        let now = self.leases.env.uptime();
        let passed = now - std::mem::replace(&mut self.last_tick, now);
        let ms = passed.min(LONGEST_TICK).as_millis() as u64;
        // The buyer could not pay while this daemon was stalled, so it gets time to catch up.
        let state = &self.entry.record.state;
        if passed > LONGEST_TICK && !state.is_funding() && state.seconds() <= state.paid_seconds() {
            self.apply(Event::Restarted).await;
        }
        let grace = Duration::from_secs(self.entry.record.state.grace_s);

        // Check for faults first, so the buyer is not billed for them or blamed for the crash.
        let fault = self.leases.allocator.borrow().fault(self.terms.lease);
        let record = &mut self.entry.record;
        if let Some(why) = fault.filter(|_| !record.state.has_fault()) {
            self.apply(Event::End(Outcome::because(EndReason::HardwareFault, &why))).await;
        } else if record.state.phase() == LeaseState::Running {
            let usage = &mut record.usage;
            self.job.utilization().into_iter().for_each(|percent| usage.add(percent, ms));
            usage.peak_memory_mib = usage.peak_memory_mib.max(self.job.memory_used_mib());
        }
        if self.entry.record.state.has_worker() {
            let (ran_ms, outcome) = self.job.observe();
            if let Some(ms) = ran_ms {
                // The buyer had no chance to pay for time that the cluster reported late.
                let state = &self.entry.record.state;
                let jumps =
                    self.job.is_remote() && ms > state.ran_ms() + LONGEST_TICK.as_millis() as u64;
                if jumps && state.seconds() <= state.paid_seconds() {
                    self.apply(Event::Restarted).await;
                }
                self.apply(Event::Ran { ms }).await;
            }
            if let Some(outcome) = outcome {
                self.apply(Event::JobEnded(outcome)).await;
            } else if self.stop_sent.is_some_and(|at| now > at + grace + KILL_AFTER) {
                self.job.kill();
            }
        }
        self.apply(Event::Tick { ms }).await;
        self.hand_over(ms).await;
    }

    pub(super) async fn apply(&mut self, event: Event) {
        let record = &mut self.entry.record;
        // A lease that waits must start after a restart too, if its buyer has asked for that.
        let must_last =
            record.state.is_waiting() && matches!(event, Event::Start | Event::Equipped);
        let (mut effect, seconds) = (record.state.handle(event), record.state.seconds());
        if effect == Some(Effect::Close) {
            record.ended_at = Some(self.leases.env.now());
        }
        let every_s = if record.is_volume() { WRITE_VOLUME_EVERY_S } else { WRITE_EVERY_S };
        let is_due = effect.is_some() || must_last || seconds >= self.written_seconds + every_s;
        if self.new.is_none() && is_due {
            self.written_seconds = seconds;
            if let Err(error) = self.leases.env.write(&self.entry, None).await {
                tracing::error!(lease = %self.terms.lease, "{error}");
                // A restart may repeat any other effect, but would run the job twice. With no
                // worker, the next tick ends the lease as the provider's fault.
                effect.take_if(|it| *it == Effect::Launch);
            }
        }
        self.carry_out(effect);
    }

    pub(super) fn carry_out(&mut self, effect: Option<Effect>) {
        let done = match effect {
            Some(Effect::Launch) => self.job.launch(),
            Some(Effect::Warn) => self.job.warn(),
            Some(Effect::Stop) => {
                self.stop_sent.get_or_insert(self.leases.env.uptime());
                self.fast_until = self.leases.env.uptime() + FAST_POLL;
                self.job.request_stop()
            }
            // Release before publishing the end, so that whoever sees it can rent the hardware
            // again. The nodes learn of it a moment later.
            Some(Effect::Close) => {
                self.report_trade();
                let sure_bytes = self.entry.record.sure_bytes(&self.leases.seller.network);
                self.leases.release(self.terms.lease, sure_bytes);
                self.count();
                self.job.close();
                Ok(())
            }
            None => Ok(()),
        };
        // The next tick finds a worker that was not launched, and kills one that was not stopped.
        if let Err(error) = done {
            tracing::error!(lease = %self.terms.lease, "cannot {effect:?} the worker: {error}");
        }
        self.publish();
    }

    /// Records the trade without waking the announcer, since the release that follows does that.
    fn report_trade(&self) {
        let Terms { gpu, slice, count, price_per_hour, offer, .. } = Terms::clone(&self.terms);
        let (at_ms, seconds) = (self.leases.env.now() * 1000, self.entry.record.state.seconds());
        let lease_type = Label::lossy(Tenure::name(self.terms.addition()));
        let trade = Trade { at_ms, gpu, slice, count, lease_type, price_per_hour, seconds };
        self.leases.allocator.send_if_modified(|allocator| {
            (seconds > 0 && !self.entry.record.is_volume())
                .then(|| allocator.pools.note_trade(offer, trade));
            false
        });
    }

    pub(super) fn note_paid(&self) {
        let lease = self.terms.lease;
        if let Err(error) = self.job.note_paid(self.entry.record.state.paid_seconds()) {
            tracing::error!(%lease, "cannot tell the worker what is paid: {error}");
        }
    }

    pub(super) fn publish(&self) {
        let LeaseRecord { state, receipt, .. } = &self.entry.record;
        let now = (state.phase(), state.seconds(), state.paid_seconds(), receipt);
        let deadline = self.leases.allocator.borrow().deadline(self.terms.lease);
        let ends_at = deadline.map(|it| it.0).filter(|_| state.outcome().is_none());
        self.status.send_if_modified(|shown| {
            let changed = ends_at != shown.ends_at
                || now != (shown.state, shown.seconds, shown.paid_seconds, &shown.receipt)
                || (state.is_waiting(), state.has_notice()) != (shown.waiting, shown.preempted);
            if changed {
                *shown = LeaseStatus { ends_at, ..status_of(&self.entry) };
            }
            changed
        });
    }
}
