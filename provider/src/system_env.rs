//! A lease's real surroundings: this machine's clock and disk, SQLite, the chain, and workers.

use std::{path::PathBuf, sync::Arc, time::Duration};

use gpumart_node::clock;
use gpumart_payments::{
    Chain, ChainError, Channel, Close, Ledger, LedgerEntry, Mined, OnChainState, PaidResponse,
    Payee, Rejection, Secret, Sender, Transfer, TransferDryRun, VerifiedPayment,
};
use gpumart_protocol::{B256, LeaseId, MIB, Usdc};
use tokio::time::Instant;

use crate::{
    disk::Disk,
    launch::WorkerJob,
    lease::{CLUSTER_DISK_MIB, Later, Record, Surroundings},
    rack::Rack,
    site::Site,
};

/// A chain, and the key that pays for gas on it.
pub(crate) struct Rail {
    pub(crate) chain: Chain,
    pub(crate) sender: Sender,
}

pub(crate) struct Machine {
    pub(crate) secret: Secret,
    pub(crate) payee: Payee,
    /// `None` on a network with no chain.
    pub(crate) rail: Option<Rail>,
    pub(crate) ledger: Ledger,
    /// Holds a folder for each lease.
    pub(crate) folder: PathBuf,
    pub(crate) disk: Arc<Disk>,
    pub(crate) site: Arc<Site>,
    /// `None` for simulated cards.
    pub(crate) rack: Option<Arc<Rack>>,
    pub(crate) started: Instant,
}

impl Machine {
    /// A lease's bearer token. It is derived, so it is never stored.
    pub(crate) fn token(&self, id: LeaseId) -> String {
        self.secret.derive("lease token", id.to_string().as_bytes()).to_hex().to_string()
    }

    fn sender(&self) -> Result<&Sender, ChainError> {
        let none = || ChainError::Refused("this network has none".to_owned());
        self.rail.as_ref().map(|rail| &rail.sender).ok_or_else(none)
    }

    /// Books a transaction's gas to a lease, and logs its failure.
    async fn book(&self, channel: &Channel, sent: &Result<Mined, ChainError>, shared_by: usize) {
        if let Err(error) = sent {
            tracing::warn!(lease = %channel.lease(), "{error}");
        }
        let (Ok(mined) | Err(ChainError::Failed(mined))) = sent else { return };
        let booked = self.ledger.add_gas(channel.lease(), mined.fee_wei / shared_by as u64).await;
        if let Err(error) = booked {
            tracing::warn!(lease = %channel.lease(), "its gas is not recorded: {error}");
        }
    }
}

impl Surroundings for Machine {
    type Job = WorkerJob;
    const TICK: Duration = Duration::from_millis(25);
    const QUIET_TICK: Duration = Duration::from_secs(2);

    fn now(&self) -> u64 {
        clock::now()
    }

    fn uptime(&self) -> Duration {
        self.started.elapsed()
    }

    async fn sleep(&self, time: Duration) {
        tokio::time::sleep(time).await;
    }

    fn spawn(&self, task: impl Later<()> + 'static) {
        tokio::spawn(task);
    }

    fn job(&self, id: LeaseId) -> WorkerJob {
        WorkerJob::new(id, &self.folder, self.site.clone(), self.rack.clone())
    }

    fn has_disk(&self, mib: u64) -> bool {
        self.disk.balance().has_room(mib.saturating_mul(MIB))
    }

    async fn reserve_disk(&self, id: LeaseId, mib: u64, is_held: bool) -> std::io::Result<()> {
        if self.site.cluster.is_none() {
            return self.disk.reserve(id, mib.saturating_mul(MIB), is_held).await;
        }
        self.disk.release(id);
        // A pod writes to its node's disk, and its files come here only at the end.
        self.disk.make_room(mib.min(CLUSTER_DISK_MIB) * MIB).await;
        Ok(())
    }

    fn release_disk(&self, id: LeaseId, sure_bytes: Option<u64>) {
        match sure_bytes {
            Some(bytes) => self.disk.keep(id, bytes),
            None => self.disk.release(id),
        }
    }

    fn sold_disk_mib(&self) -> u64 {
        self.disk.balance().sold_mib()
    }

    async fn write(
        &self,
        entry: &LedgerEntry<Record>,
        answer: Option<PaidResponse>,
    ) -> anyhow::Result<()> {
        Ok(self.ledger.write(entry, answer).await?)
    }

    async fn entry(&self, id: LeaseId) -> anyhow::Result<Option<LedgerEntry<Record>>> {
        Ok(self.ledger.get(id).await?)
    }

    async fn open_entries(&self) -> anyhow::Result<Vec<LedgerEntry<Record>>> {
        Ok(self.ledger.list(u64::MAX).await?)
    }

    async fn answer(&self, id: LeaseId, request: B256) -> anyhow::Result<Option<PaidResponse>> {
        Ok(self.ledger.answer(id, request).await?)
    }

    fn has_chain(&self) -> bool {
        self.rail.is_some()
    }

    async fn holdings(&self, channel: &Channel) -> Result<OnChainState, ChainError> {
        let Some(Rail { chain, .. }) = &self.rail else { return Ok(channel.promised()) };
        chain.holdings(channel).await
    }

    async fn dry_run_transfer(
        &self,
        payment: &VerifiedPayment,
        transfer: &Transfer,
    ) -> Result<TransferDryRun, ChainError> {
        let Ok(sender) = self.sender() else { return Ok(TransferDryRun::default()) };
        let (mut dry_run, channel) =
            (sender.dry_run_transfer(payment, transfer).await?, &payment.channel);
        // A payment that is already mined counts only if no other lease has had it.
        if dry_run.transaction.is_some()
            && self.ledger.has_transfer(channel.payer(), transfer.salt).await.unwrap_or(false)
        {
            dry_run.refusal = Some(Rejection::spent(channel.scheme()));
        }
        Ok(dry_run)
    }

    async fn relay(
        &self,
        channel: &Channel,
        transfer: &Transfer,
        passed_dry_run: bool,
    ) -> Result<Mined, ChainError> {
        let sent = self.sender()?.relay(channel, transfer, passed_dry_run).await;
        self.book(channel, &sent, 1).await;
        sent
    }

    async fn close(
        &self,
        channel: &Channel,
        close: Close,
        seen: &OnChainState,
    ) -> Result<Mined, ChainError> {
        let sent = self.sender()?.close(&self.payee, channel, close, seen).await;
        self.book(channel, &sent, 1).await;
        sent
    }

    async fn claim(&self, claims: &[(Channel, Usdc)]) {
        let Ok(sender) = self.sender() else { return };
        for (batch, sent) in sender.claim(&self.payee, claims).await {
            for (channel, _) in batch {
                self.book(channel, &sent, batch.len()).await;
            }
        }
    }

    fn acknowledge(&self, channel: &Channel, amount: Usdc, mined: Option<B256>) -> String {
        self.payee.acknowledge(channel, amount, mined)
    }
}
