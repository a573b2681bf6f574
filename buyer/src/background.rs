//! The background process that pays for a lease while no foreground command does.

use std::{
    fs::{File, TryLockError},
    process::Stdio,
};

use anyhow::Context;
use gpumart_protocol::{Label, LeaseId, PeerKey, Tariff, Usdc, api::LeaseState};
use serde::Serialize;

use crate::{
    buyer::{Buyer, Lease, RentalRecord},
    client::{RESTART_TIMEOUT, retry},
    error::Error,
    payer,
    session::Session,
};

/// A lock that lets only one process in this home pay for a lease. It is freed on drop or exit.
pub(crate) struct PayerLock(File);

impl PayerLock {
    /// Returns `None` if another process holds the lock.
    pub(crate) fn take(buyer: &Buyer, id: LeaseId) -> anyhow::Result<Option<Self>> {
        let path = buyer.file(id, "log")?;
        let file = File::options().create(true).append(true).open(&path);
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }

    /// Unlocks at once. Closing alone may not, while another thread's new child shares the file.
    pub(crate) fn release(self) -> std::io::Result<()> {
        self.0.unlock()
    }
}

/// A lease that is paid for in the background.
#[derive(Debug, Serialize)]
pub struct Detached {
    /// The lease's id.
    pub lease: LeaseId,
    /// The name that the buyer gave it.
    pub name: Option<Label>,
    /// The provider's key.
    pub provider: PeerKey,
    /// The GPU model.
    pub gpu: Label,
    /// The MIG profile, for a slice.
    pub slice: Option<Label>,
    /// The number of devices.
    pub count: u32,
    /// The price of one device for an hour.
    pub price_per_hour: Usdc,
    /// The most that it can cost.
    #[serde(skip)]
    pub most: Usdc,
    /// The ports that its job file exposes.
    #[serde(skip)]
    pub ports: Vec<u16>,
}

impl Buyer {
    /// Starts a background process that pays for a lease, unless one is already paying.
    pub async fn detach(&self, lease: &str) -> Result<Detached, Error> {
        Ok(keep_paying(self, &self.connect(lease).await?.0)?)
    }

    /// Pays for a lease until it is settled. This is what the background process runs.
    pub async fn pay(&self, id: LeaseId) -> Result<(), Error> {
        let mut lease = self.reload(id).await?;
        let session = Session::find(self, &lease).await?;
        // A held lease's `run` died during the upload, and no other process can start the job.
        let status = retry(RESTART_TIMEOUT, || session.client.status(0, None)).await?;
        if status.state == LeaseState::Held {
            session.client.end().await?;
        }
        payer::until_ended(&session, &mut lease, drop).await?;
        Ok(session.finish().await.map(drop)?)
    }
}

/// Starts `gpumart pay` for a lease, unless some process is paying for it. The child inherits the
/// locked file as its standard error, so the lock is held with no gap.
pub(crate) fn keep_paying(buyer: &Buyer, lease: &Lease) -> anyhow::Result<Detached> {
    let RentalRecord { name, provider, gpu, slice, plan, receipt, .. } = lease.record.clone();
    let id = lease.channel.lease();
    if receipt.is_none()
        && let Some(PayerLock(log)) = PayerLock::take(buyer, id)?
    {
        let mut command = buyer.config.command()?;
        command.arg("pay").arg(id.to_string()).current_dir("/").process_group(0);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
        command.spawn().context("cannot start paying in the background")?;
    }
    let (Tariff { count, price_per_hour, .. }, most) = (plan.tariff, plan.most());
    let ports = Vec::new();
    Ok(Detached { lease: id, name, provider, gpu, slice, count, price_per_hour, most, ports })
}
