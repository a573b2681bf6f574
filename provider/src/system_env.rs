//! The real [`LeaseEnv`]: this machine's clock and disk, SQLite, the chain, and workers.

use std::{path::PathBuf, sync::Arc, time::Duration};

use gpumart_guest::internet::Internet;
use gpumart_payments::{Channel, Ledger, PaidResponse, Payee, Rail, Secret};
use gpumart_protocol::{B256, LeaseId, MIB, Usdc};
use gpumart_runtime::{RuntimeConfig, job::Place};
use gpumart_seller::LiveSeller;

use crate::{
    devices::Devices,
    disk::Disk,
    idle::IdleJobs,
    lease::{LeaseEntry, LeaseEnv},
    worker_job::WorkerJob,
};

/// The free disk that a cluster's daemon needs for a job that names no disk limit.
pub(crate) const REMOTE_DISK_MIB: u64 = 10 * 1024;

pub(crate) struct SystemEnv {
    pub(crate) secret: Secret,
    pub(crate) payee: Payee,
    pub(crate) rail: Rail,
    pub(crate) ledger: Ledger,
    /// Holds a folder for each lease.
    pub(crate) folder: PathBuf,
    pub(crate) disk: Arc<Disk>,
    pub(crate) internet: Option<Internet>,
    pub(crate) config: Arc<RuntimeConfig>,
    pub(crate) devices: Arc<dyn Devices>,
    pub(crate) idle: Arc<IdleJobs>,
}

impl SystemEnv {
    /// A lease's bearer token. It is derived, so it is never stored.
    pub(crate) fn token(&self, id: LeaseId) -> String {
        self.secret.derive("lease token", id.to_string().as_bytes()).to_hex().to_string()
    }
}

impl LiveSeller for SystemEnv {
    fn payee(&self) -> &Payee {
        &self.payee
    }

    fn rail(&self) -> &Rail {
        &self.rail
    }

    fn ledger(&self) -> &Ledger {
        &self.ledger
    }
}

impl LeaseEnv for SystemEnv {
    type Job = WorkerJob;
    const TICK: Duration = Duration::from_millis(25);
    const QUIET_TICK: Duration = Duration::from_secs(2);

    fn job(&self, id: LeaseId) -> WorkerJob {
        WorkerJob::new(id, &self.folder, self.config.clone(), self.devices.clone())
    }

    fn has_disk(&self, asked_mib: Option<u64>, limit_mib: u64) -> bool {
        let of_remote = asked_mib.unwrap_or(limit_mib.min(REMOTE_DISK_MIB));
        let mib = if self.config.is_remote() { of_remote } else { limit_mib };
        self.disk.balance().has_room(mib.saturating_mul(MIB))
    }

    fn disk_per_card_mib(&self, offered_mib: u64, cards: u64) -> u64 {
        // A remote job's files are kept on the daemon's disk, and not on that of its node.
        let share_here = || self.disk.balance().sold_mib() / cards.max(1);
        if self.config.is_remote() { share_here() } else { offered_mib }
    }

    async fn reserve_disk(&self, id: LeaseId, mib: u64, is_held: bool) -> std::io::Result<()> {
        if !self.config.is_remote() {
            return self.disk.reserve(id, mib.saturating_mul(MIB), is_held).await;
        }
        self.disk.release(id);
        // A pod writes to its node's disk, and its files come here only at the end.
        self.disk.make_room(mib.min(REMOTE_DISK_MIB) * MIB).await;
        Ok(())
    }

    async fn vacate(&self, places: &[Place]) -> std::io::Result<()> {
        self.idle.vacate(&Vec::from_iter(places.iter().map(|it| it.card.clone()))).await
    }

    async fn has_spare_disk(&self, mib: u64) -> bool {
        self.disk.has_spare(mib.saturating_mul(MIB)).await
    }

    async fn lend_disk(&self, id: LeaseId, mib: u64) -> std::io::Result<()> {
        self.disk
            .lend(id, mib.saturating_mul(MIB))
            .await
            .then_some(())
            .ok_or_else(crate::disk::too_little)
    }

    fn release_disk(&self, id: LeaseId, sure_bytes: Option<u64>) {
        match sure_bytes {
            Some(bytes) => self.disk.keep(id, bytes),
            None => self.disk.release(id),
        }
    }

    async fn write(&self, entry: &LeaseEntry, answer: Option<PaidResponse>) -> anyhow::Result<()> {
        Ok(self.ledger.write(entry, answer).await?)
    }

    async fn entry(&self, id: LeaseId) -> anyhow::Result<Option<LeaseEntry>> {
        Ok(self.ledger.get(id).await?)
    }

    async fn open_entries(&self) -> anyhow::Result<Vec<LeaseEntry>> {
        Ok(self.ledger.list(u64::MAX).await?)
    }

    async fn answer(&self, id: LeaseId, request: B256) -> anyhow::Result<Option<PaidResponse>> {
        Ok(self.ledger.answer(id, request).await?)
    }

    async fn claim(&self, claims: &[(Channel, Usdc)]) {
        let Ok(sender) = self.rail.sender() else { return };
        for (batch, sent) in sender.claim(&self.payee, claims).await {
            for (channel, _) in batch {
                self.record_gas(channel, &sent, batch.len()).await;
            }
        }
    }

    fn acknowledge(&self, channel: &Channel, amount: Usdc, mined: Option<B256>) -> String {
        self.payee.acknowledge(channel, amount, mined)
    }
}
