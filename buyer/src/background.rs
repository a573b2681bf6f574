//! The process that pays for a lease while no command attends it.

use std::{
    fs::{File, TryLockError},
    process::Stdio,
};

use anyhow::Context as _;
use gpumart_protocol::LeaseId;

use crate::{buyer::Buyer, context::Context};

/// The right to pay for one lease from this home, until this is dropped or its process dies.
pub(crate) struct Turn(File);

impl Turn {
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

/// Starts `gpumart pay` for a lease, unless some process is paying for it. The new process
/// inherits the turn as its standard error, so that the turn is held with no gap.
pub(crate) fn keep_paying(context: &Context, buyer: &Buyer, id: LeaseId) -> anyhow::Result<()> {
    let Some(Turn(log)) = Turn::take(buyer, id)? else { return Ok(()) };
    let mut command = context.command()?;
    command.arg("pay").arg(id.to_string()).current_dir("/").process_group(0);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
    command.spawn().map(drop).context("cannot start paying in the background")
}
