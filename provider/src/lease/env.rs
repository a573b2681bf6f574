//! All that a lease needs from outside itself: a clock, a ledger, a chain and a place to run.
//!
//! The daemon gives it the real ones. The simulation gives it ones that crash, lag and lose things.

use std::{io, time::Duration};

use gpumart_payments::{
    ChainError, Channel, Close, LedgerEntry, Mined, OnChainState, PaidResponse, Transfer,
    TransferDryRun, VerifiedPayment,
};
use gpumart_protocol::{B256, LeaseId, Units, Usdc};

use super::Record;
use crate::job::{Outcome, Spec};

/// A future that a task can hold.
pub trait Later<T>: Future<Output = T> + Send {}

impl<T, F: Future<Output = T> + Send> Later<T> for F {}

/// A provider's world.
pub trait Surroundings: Send + Sync + 'static {
    /// Where a job runs.
    type Job: Job;
    /// How often a lease looks at its job.
    const TICK: Duration;
    /// The same while it is held, or its job runs and [tells of its end](Job::exited).
    const QUIET_TICK: Duration = Self::TICK;

    /// Unix seconds.
    fn now(&self) -> u64;
    /// A clock that never jumps.
    fn uptime(&self) -> Duration;
    /// Waits.
    fn sleep(&self, time: Duration) -> impl Later<()>;
    /// Runs a task for as long as the daemon lives.
    fn spawn(&self, task: impl Later<()> + 'static);

    /// A lease's job, which need not exist yet.
    fn job(&self, id: LeaseId) -> Self::Job;
    /// Whether a job could fill a work folder of this size.
    fn has_disk(&self, mib: u64) -> bool;
    /// Sets that aside, for a lease that has its hardware.
    fn reserve_disk(&self, _: LeaseId, _mib: u64, _is_held: bool) -> impl Later<io::Result<()>> {
        async { Ok(()) }
    }
    /// Gives it back. A lease that has ended names how much of its files is sure to be kept.
    fn release_disk(&self, _: LeaseId, _sure_bytes: Option<u64>) {}
    /// The part of this machine's disk that is for running leases.
    fn sold_disk_mib(&self) -> u64 {
        0
    }

    /// Puts a lease on disk, with the answer to its newest payment.
    fn write(
        &self,
        entry: &LedgerEntry<Record>,
        answer: Option<PaidResponse>,
    ) -> impl Later<anyhow::Result<()>>;
    /// One lease.
    fn entry(&self, id: LeaseId) -> impl Later<anyhow::Result<Option<LedgerEntry<Record>>>>;
    /// The leases that are not final.
    fn open_entries(&self) -> impl Later<anyhow::Result<Vec<LedgerEntry<Record>>>>;
    /// What a paid request was answered.
    fn answer(
        &self,
        id: LeaseId,
        request: B256,
    ) -> impl Later<anyhow::Result<Option<PaidResponse>>>;

    /// Without a chain, a deposit counts once it is promised, and nothing is claimed or refunded.
    fn has_chain(&self) -> bool {
        true
    }
    /// What the chain holds for a channel, at its floor or above.
    fn holdings(&self, channel: &Channel) -> impl Later<Result<OnChainState, ChainError>>;
    /// Tries a payment's transfer, at no cost.
    fn dry_run_transfer(
        &self,
        payment: &VerifiedPayment,
        transfer: &Transfer,
    ) -> impl Later<Result<TransferDryRun, ChainError>>;
    /// Sends a transfer, and returns at its first receipt. After an error it may still be mined.
    fn relay(
        &self,
        channel: &Channel,
        transfer: &Transfer,
        passed_dry_run: bool,
    ) -> impl Later<Result<Mined, ChainError>>;
    /// Has a channel's close mined.
    fn close(
        &self,
        channel: &Channel,
        close: Close,
        seen: &OnChainState,
    ) -> impl Later<Result<Mined, ChainError>>;
    /// Raises each channel's claim to its total.
    fn claim(&self, claims: &[(Channel, Usdc)]) -> impl Later<()>;
    /// The header that acknowledges a payment.
    fn acknowledge(&self, channel: &Channel, amount: Usdc, mined: Option<B256>) -> String;
}

/// One lease's job. It runs on whether or not the daemon does.
pub trait Job: Clone + Send + Sync + 'static {
    /// Prepares it.
    fn create(&self, spec: Spec) -> impl Later<io::Result<()>>;
    /// Gives it its slice, once that place is its own. One that cannot be made is a busy resource.
    fn equip(&self) -> impl Later<io::Result<()>> {
        async { Ok(()) }
    }
    /// Tells it that it has been pre-empted.
    fn warn(&self) -> io::Result<()> {
        Ok(())
    }
    /// What it has said that it finished.
    fn units(&self) -> Option<Units> {
        None
    }
    /// Starts it.
    fn launch(&self) -> io::Result<()>;
    /// Its running time if it has started, and its outcome once it is gone.
    fn observe(&self) -> (Option<u64>, Option<Outcome>);
    /// Returns when its worker has exited, if that can be known without looking.
    fn exited(&self) -> impl Later<()> {
        std::future::pending()
    }
    /// Whether that time can stand still while the job runs, and then catch up.
    fn can_leap(&self) -> bool {
        false
    }
    /// How busy its devices are now, in percent, if that is known.
    fn utilization(&self) -> Option<u8> {
        None
    }
    /// Tells it how much time is paid for.
    fn note_paid(&self, seconds: u64) -> io::Result<()>;
    /// Asks it to stop.
    fn request_stop(&self) -> io::Result<()>;
    /// Makes it stop.
    fn kill(&self);
    /// Deletes what only a job that might still run has a use for.
    fn close(&self);
}
