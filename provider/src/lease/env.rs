//! All that a lease needs from outside itself: a clock, a ledger, a chain and a place to run.
//!
//! The daemon supplies real ones. The simulation supplies ones that crash, lag and lose data.

use std::{io, time::Duration};

use gpumart_payments::{Channel, PaidResponse};
use gpumart_protocol::{B256, LeaseId, Units, Usdc};
use gpumart_runtime::job::{Outcome, Place, Spec};
use gpumart_seller::{SellerEnv, SendFuture};

use super::LeaseEntry;

/// The disk and the ledger that leases use, beside a seller's clock and chain.
pub trait LeaseEnv: SellerEnv {
    /// The handle to a lease's job.
    type Job: JobProcess;
    /// The shortest interval at which a lease polls its job.
    const TICK: Duration;
    /// The longest, for a lease that is held or whose job [signals its exit](JobProcess::exited).
    const QUIET_TICK: Duration = Self::TICK;

    /// A lease's job, which need not exist yet.
    fn job(&self, id: LeaseId) -> Self::Job;
    /// Whether the disk has room for a job that asks for `asked_mib` and is limited to `limit_mib`.
    fn has_disk(&self, asked_mib: Option<u64>, limit_mib: u64) -> bool;

    /// One card's share of the disk on which ended leases' files are kept.
    fn disk_per_card_mib(&self, offered_mib: u64, _cards: u64) -> u64 {
        offered_mib
    }
    /// Reserves disk for a lease that has its hardware.
    fn reserve_disk(
        &self,
        _: LeaseId,
        _mib: u64,
        _is_held: bool,
    ) -> impl SendFuture<io::Result<()>> {
        async { Ok(()) }
    }
    /// Returns once the owner's idle job has left the cards that a lease has been granted.
    fn vacate(&self, _: &[Place]) -> impl SendFuture<io::Result<()>> {
        async { Ok(()) }
    }
    /// Whether a volume of this size would leave room for all the disk that is sold with hardware.
    fn has_spare_disk(&self, _mib: u64) -> impl SendFuture<bool> {
        async { true }
    }
    /// Sets that room aside.
    fn lend_disk(&self, _: LeaseId, _mib: u64) -> impl SendFuture<io::Result<()>> {
        async { Ok(()) }
    }
    /// Releases a lease's disk. An ended lease passes the bytes that it is promised to keep.
    fn release_disk(&self, _: LeaseId, _sure_bytes: Option<u64>) {}

    /// Writes a lease to the ledger, with the response to its newest payment.
    fn write(
        &self,
        entry: &LeaseEntry,
        answer: Option<PaidResponse>,
    ) -> impl SendFuture<anyhow::Result<()>>;
    /// Reads a lease from the ledger.
    fn entry(&self, id: LeaseId) -> impl SendFuture<anyhow::Result<Option<LeaseEntry>>>;
    /// Reads the leases that are not final.
    fn open_entries(&self) -> impl SendFuture<anyhow::Result<Vec<LeaseEntry>>>;
    /// Reads the stored response to a paid request.
    fn answer(
        &self,
        id: LeaseId,
        request: B256,
    ) -> impl SendFuture<anyhow::Result<Option<PaidResponse>>>;

    /// Raises each channel's claim to its total.
    fn claim(&self, claims: &[(Channel, Usdc)]) -> impl SendFuture<()>;
    /// The header that acknowledges a payment.
    fn acknowledge(&self, channel: &Channel, amount: Usdc, mined: Option<B256>) -> String;
}

/// One lease's job. It runs on whether or not the daemon does.
pub trait JobProcess: Clone + Send + Sync + 'static {
    /// Prepares the job's folder.
    fn create(&self, spec: Spec) -> impl SendFuture<io::Result<()>>;
    /// Whether `note_paid` has been called, which a lease first does once its job is prepared.
    fn is_prepared(&self) -> bool;
    /// Makes the job's MIG slice, once its place is free. A failure is `ResourceBusy`.
    fn equip(&self) -> impl SendFuture<io::Result<()>> {
        async { Ok(()) }
    }
    /// Tells the job that it has been pre-empted.
    fn warn(&self) -> io::Result<()> {
        Ok(())
    }
    /// The units of work that the job has reported as finished.
    fn units(&self) -> Option<Units> {
        None
    }
    /// Starts the job.
    fn launch(&self) -> io::Result<()>;
    /// Its running time if it has started, and its outcome once it is gone.
    fn observe(&self) -> (Option<u64>, Option<Outcome>);
    /// Returns when the job's worker has exited, if that can be known without polling.
    fn exited(&self) -> impl SendFuture<()> {
        std::future::pending()
    }
    /// Whether it runs on another machine. Its reported time can then stall, and jump ahead.
    fn is_remote(&self) -> bool {
        false
    }
    /// How busy its devices are now, in percent, if that is known.
    fn utilization(&self) -> Option<u8> {
        None
    }
    /// The most memory that any one of the job's devices has in use, if that is known.
    fn memory_used_mib(&self) -> Option<u64> {
        None
    }
    /// Tells the job's worker how much time is paid for.
    fn note_paid(&self, seconds: u64) -> io::Result<()>;
    /// Tells the job's worker of a higher time limit.
    fn note_limit(&self, seconds: u64) -> io::Result<()>;
    /// Asks the job to stop.
    fn request_stop(&self) -> io::Result<()>;
    /// Kills the job's worker.
    fn kill(&self);
    /// Deletes what the job needed only while it could still run.
    fn close(&self);
}
