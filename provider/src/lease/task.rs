//! The task that owns one lease: it feeds the state machine, and carries out its effects.

use std::{sync::Arc, time::Duration};

use gpumart_payments::{Answer, Entry};
use gpumart_protocol::{
    EndReason, Signed, Terms,
    api::{LeaseState, LeaseStatus},
};
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::JoinSet,
    time::{Instant, MissedTickBehavior, interval, sleep},
};

use super::{
    Leases, Purchase, Record, Refusal,
    life::{Effect, Event},
    status_of,
};
use crate::job::{JobFolder, Outcome, Spec};

/// Commands that may wait for one lease.
pub(super) const QUEUE: usize = 16;
/// How often the worker's files are read.
const TICK: Duration = Duration::from_millis(50);
/// A longer gap between ticks means that this daemon was not serving, and is not billed.
const LONGEST_TICK: Duration = Duration::from_secs(5);
/// How long a worker gets to stop by itself.
const KILL_AFTER: Duration = Duration::from_secs(5);
/// Well inside the escrow's withdrawal delay.
const WITHDRAWAL_CHECK_EVERY: Duration = Duration::from_secs(60);

pub(crate) enum Command {
    Pay(Box<Purchase>, oneshot::Sender<Result<Answer, Refusal>>),
    Apply(Event),
}

pub(super) struct Task {
    pub(super) leases: Arc<Leases>,
    pub(super) entry: Entry<Record>,
    pub(super) terms: Signed<Terms>,
    pub(super) folder: JobFolder,
    pub(super) status: watch::Sender<LeaseStatus>,
    /// The job, for as long as nothing of this lease is on disk.
    pub(super) new: Option<Spec>,
    pub(super) stop_sent: Option<Instant>,
}

impl Task {
    pub(super) async fn run(mut self, mut commands: mpsc::Receiver<Command>) {
        if self.new.is_none() {
            self.apply(Event::Restarted).await;
        }
        let mut withdrawal = JoinSet::new();
        withdrawal.spawn(withdrawal_begun(self.leases.clone(), self.entry.channel.clone()));
        let (mut ticks, mut last_tick) = (interval(TICK), Instant::now());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);

        while self.entry.record.life.outcome().is_none() {
            tokio::select! {
                command = commands.recv() => match command {
                    Some(Command::Pay(purchase, reply)) => drop(reply.send(self.pay(&purchase).await)),
                    Some(Command::Apply(event)) => self.apply(event).await,
                    None => break,
                },
                Some(_) = withdrawal.join_next() => {
                    let why = Outcome::because(EndReason::Unpaid, "the payer began a withdrawal");
                    self.apply(Event::End(why)).await;
                }
                _ = ticks.tick() => {
                    let ms = last_tick.elapsed().min(LONGEST_TICK).as_millis() as u64;
                    last_tick = Instant::now();
                    self.watch_job().await;
                    self.apply(Event::Tick { ms }).await;
                }
            }
        }
        drop((commands, withdrawal));

        self.leases.release(self.terms.lease);
        if self.new.is_none() {
            self.settle().await;
        }
        self.leases.live().remove(&self.terms.lease);
    }

    async fn watch_job(&mut self) {
        if !matches!(self.entry.record.life.state(), LeaseState::Starting | LeaseState::Running) {
            return;
        }
        let (ran_ms, outcome) = self.folder.observe();
        if let Some(ms) = ran_ms {
            self.apply(Event::Ran { ms }).await;
        }
        match outcome {
            Some(outcome) => self.apply(Event::JobEnded(outcome)).await,
            None if self.stop_sent.is_some_and(|at| at.elapsed() > KILL_AFTER) => {
                self.folder.kill()
            }
            None => {}
        }
    }

    pub(super) async fn apply(&mut self, event: Event) {
        let effect = self.entry.record.life.handle(event);
        // Without this write a restart would only repeat the effect, so a failure stops nothing.
        if effect.is_some()
            && self.new.is_none()
            && let Err(error) = self.leases.ledger.write(&self.entry, None).await
        {
            tracing::error!(lease = %self.terms.lease, "{error}");
        }
        self.carry_out(effect);
    }

    pub(super) fn carry_out(&mut self, effect: Option<Effect>) {
        let done = match effect {
            Some(Effect::Launch) => self.folder.launch(&self.leases.worker),
            Some(Effect::Stop) => {
                self.stop_sent.get_or_insert_with(Instant::now);
                self.folder.request_stop()
            }
            // Before the end is shown, so that whoever sees it can rent the hardware again.
            Some(Effect::Close) => {
                self.leases.release(self.terms.lease);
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

    pub(super) fn publish(&self) {
        let life = &self.entry.record.life;
        let now = (life.state(), life.seconds(), life.paid_seconds(), self.entry.settled.is_some());
        self.status.send_if_modified(|shown| {
            let changed =
                now != (shown.state, shown.seconds, shown.paid_seconds, shown.receipt.is_some());
            if changed {
                *shown = status_of(&self.entry);
            }
            changed
        });
    }
}

/// Returns once the payer has begun to withdraw, which would in time beat our unclaimed vouchers.
async fn withdrawal_begun(leases: Arc<Leases>, channel: gpumart_payments::Channel) {
    while !leases.chain.holdings(&channel).await.is_ok_and(|holdings| holdings.withdrawing) {
        sleep(WITHDRAWAL_CHECK_EVERY).await;
    }
}
