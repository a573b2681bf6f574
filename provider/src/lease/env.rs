//! All that a lease needs from outside itself: a clock, a ledger, a chain and a place to run.
//!
//! The daemon gives it the real ones. The simulation gives it ones that crash, lag and lose things.

use std::{io, time::Duration};

use gpumart_payments::{
    ChainError, Channel, Close, LedgerEntry, Mined, OnChainState, PaidResponse, PaymentMethod,
    Transfer, TransferDryRun, VerifiedPayment,
};
use gpumart_protocol::{B256, LeaseId, Units, Usdc};
use gpumart_runtime::job::{Outcome, Spec};

use super::LeaseRecord;

/// A future that a task can hold.
pub trait Later<T>: Future<Output = T> + Send {}

impl<T, F: Future<Output = T> + Send> Later<T> for F {}

/// A provider's world.
pub trait LeaseEnv: Send + Sync + 'static {
    /// Where a job runs.
    type Job: JobProcess;
    /// How often a lease looks at its job.
    const TICK: Duration;
    /// The same while it is held, or its job runs and [tells of its end](JobProcess::exited).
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
    /// Whether this machine's disk has room for a job that asks for this much, and has this limit.
    fn has_disk(&self, asked_mib: Option<u64>, limit_mib: u64) -> bool;

    /// One card's share of the disk on which ended leases' files are kept.
    fn disk_per_card_mib(&self, offered_mib: u64, _cards: u64) -> u64 {
        offered_mib
    }
    /// Sets that aside, for a lease that has its hardware.
    fn reserve_disk(&self, _: LeaseId, _mib: u64, _is_held: bool) -> impl Later<io::Result<()>> {
        async { Ok(()) }
    }
    /// Gives it back. A lease that has ended names how much of its files is sure to be kept.
    fn release_disk(&self, _: LeaseId, _sure_bytes: Option<u64>) {}

    /// Puts a lease on disk, with the answer to its newest payment.
    fn write(
        &self,
        entry: &LedgerEntry<LeaseRecord>,
        answer: Option<PaidResponse>,
    ) -> impl Later<anyhow::Result<()>>;
    /// One lease.
    fn entry(&self, id: LeaseId) -> impl Later<anyhow::Result<Option<LedgerEntry<LeaseRecord>>>>;
    /// The leases that are not final.
    fn open_entries(&self) -> impl Later<anyhow::Result<Vec<LedgerEntry<LeaseRecord>>>>;
    /// What a paid request was answered.
    fn answer(
        &self,
        id: LeaseId,
        request: B256,
    ) -> impl Later<anyhow::Result<Option<PaidResponse>>>;

    /// How a channel is paid.
    fn method(&self, channel: &Channel) -> PaymentMethod {
        channel.scheme().into()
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
pub trait JobProcess: Clone + Send + Sync + 'static {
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
