//! The process that pays for a lease while no command attends it.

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

/// The right to pay for one lease from this home, until this is dropped or its process dies.
pub(crate) struct PayerLock(File);

impl PayerLock {
    /// `None` if another process has it.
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
}

/// A lease that is paid for in the background.
#[derive(Debug, Serialize)]
#[allow(missing_docs)]
pub struct Detached {
    pub lease: LeaseId,
    pub name: Option<Label>,
    pub provider: PeerKey,
    pub gpu: Label,
    pub slice: Option<Label>,
    pub count: u32,
    pub price_per_hour: Usdc,
    /// The most that it can cost.
    #[serde(skip)]
    pub most: Usdc,
    /// The ports that its job file exposes.
    #[serde(skip)]
    pub ports: Vec<u16>,
}

impl Buyer {
    /// Sees to it that a lease is paid for in the background.
    pub async fn detach(&self, lease: &str) -> Result<Detached, Error> {
        Ok(keep_paying(self, &self.reach(lease).await?.0)?)
    }

    /// Pays for a lease until it is settled. This is what the background process runs.
    pub async fn pay(&self, id: LeaseId) -> Result<(), Error> {
        let mut lease = self.reload(id).await?;
        let session = Session::find(self, &lease).await?;
        // Its run died during the upload, and nobody else can start the job.
        if retry(RESTART_TIMEOUT, || session.client.status(0, None)).await?.state
            == LeaseState::Held
        {
            session.client.end().await?;
        }
        payer::until_ended(&session, &mut lease, drop).await?;
        Ok(session.finish().await.map(drop)?)
    }
}

/// Starts `gpumart pay` for a lease, unless some process is paying for it. The new process
/// inherits the turn as its standard error, so that the turn is held with no gap.
pub(crate) fn keep_paying(buyer: &Buyer, lease: &Lease) -> anyhow::Result<Detached> {
    let (id, RentalRecord { name, provider, gpu, slice, plan, receipt, .. }) =
        (lease.channel.lease(), lease.record.clone());
    if receipt.is_none()
        && let Some(PayerLock(log)) = PayerLock::take(buyer, id)?
    {
        let mut command = buyer.config.command()?;
        command.arg("pay").arg(id.to_string()).current_dir("/").process_group(0);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
        command.spawn().context("cannot start paying in the background")?;
    }
    let (Tariff { count, price_per_hour, .. }, most) = (plan.tariff, plan.most());
    Ok(Detached {
        lease: id,
        name,
        provider,
        gpu,
        slice,
        count,
        price_per_hour,
        most,
        ports: Vec::new(),
    })
}
