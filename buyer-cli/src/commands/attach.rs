//! `gpumart attach`, and the hidden `pay` command that pays for a lease in the background.

use std::{path::PathBuf, time::Duration};

use anyhow::bail;
use clap::Args;
use gpumart_protocol::LeaseId;
use tokio::{
    signal::unix::{SignalKind, signal},
    time::sleep,
};

use super::{
    Context,
    follow::follow,
    run::{exit_code, print_detached},
};
use crate::terminal::{note, print_json};

const HOME_CHECK_EVERY: Duration = Duration::from_secs(2);

/// Follow a lease to its end, and save its files. Ctrl-C leaves it running and paid for
#[derive(Debug, Args)]
pub struct Attach {
    /// The lease's name, or the start of its id
    #[arg(required_unless_present = "handoff")]
    lease: Option<String>,
    /// Take over a lease from the file that `run --handoff` wrote
    #[arg(long, value_name = "FILE", conflicts_with = "lease")]
    handoff: Option<PathBuf>,
    /// Only make sure that the lease is being paid for
    #[arg(short, long, conflicts_with = "out")]
    detach: bool,
    /// Save the files that the job wrote here [default: gpumart-out/LEASE]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

impl Attach {
    /// Runs the command, and returns the exit code that `run` would.
    pub async fn run(self, context: &Context) -> anyhow::Result<u8> {
        let buyer = context.buyer().await?;
        let wanted = match &self.handoff {
            Some(file) => buyer.import_handoff(file).await?.to_string(),
            None => self.lease.unwrap_or_default(),
        };
        if self.detach {
            return print_detached(&buyer.detach(&wanted).await?, context).map(|()| 0);
        }
        let followed = follow(buyer.attach(wanted, self.out), context, None).await?;
        followed.output_error.map_or(Ok(()), Err)?;
        let finished = followed.result?;
        if context.json {
            print_json(&finished)?;
        }
        Ok(exit_code(&finished, None))
    }
}

/// Pay for a lease until it ends. Only `run -d` and `attach` start this
#[derive(Debug, Args)]
pub struct Pay {
    lease: LeaseId,
}

impl Pay {
    /// Runs the command.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        // Keep paying after the terminal closes, but stop if the home and its ledger are deleted.
        let _hangups = signal(SignalKind::hangup())?;
        let deleted = async {
            while !matches!(context.home.path().try_exists(), Ok(false)) {
                sleep(HOME_CHECK_EVERY).await;
            }
        };
        note(&format!("paying, as process {}", std::process::id()));
        let buyer = context.buyer().await?;
        tokio::select! {
            paid = buyer.pay(self.lease) => Ok(paid?),
            () = deleted => bail!("{} has been deleted", context.home.path().display()),
        }
    }
}
