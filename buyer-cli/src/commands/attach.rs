//! `gpumart attach`, and the hidden `pay` that it leaves running.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context as _, bail};
use clap::Args;
use gpumart_protocol::{LeaseId, Terms, api::LeaseState};
use tokio::{
    signal::unix::{SignalKind, signal},
    time::sleep,
};

use super::{
    Context,
    conclude::{announce_detached, conclude},
    handoff,
};
use crate::{
    background,
    buyer::Buyer,
    client::{RESTART_PATIENCE, retry},
    files::History,
    payer,
    session::Session,
    stdio,
    terminal::{Stages, note},
};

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
    /// Only see to it that the lease is being paid for
    #[arg(short, long, conflicts_with = "out")]
    detach: bool,
    /// Save the files that the job wrote here [default: gpumart-out/LEASE]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

impl Attach {
    /// Runs the command, and gives its exit code, which is `run`'s.
    pub async fn run(self, context: &Context) -> anyhow::Result<u8> {
        let buyer = Buyer::open(&context.home, &context.network).await?;
        let wanted = match &self.handoff {
            Some(file) => handoff::import(&buyer, file).await?.to_string(),
            None => self.lease.unwrap_or_default(),
        };
        let (lease, session) = buyer.reach(&wanted).await?;
        if lease.record.receipt.is_none() {
            background::keep_paying(context, &buyer, session.id)?;
        }
        if self.detach {
            return announce_detached(context, &lease).map(|()| 0);
        }

        let print = async |frame| stdio::print(frame, context.json).await;
        stdio::read_log(&session.client, true, RESTART_PATIENCE, print).await?;
        let terms = lease.record.terms.context("the lease has no terms")?;
        let terms = terms.open::<Terms>(&context.network.id)?;
        conclude(&session, &terms, (self.out.as_deref(), &History::default()), &Stages::default())
            .await?
            .print(context)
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
        // It outlives the terminal that started it, but not its ledger.
        let _hangups = signal(SignalKind::hangup())?;
        let deleted = async {
            while !matches!(context.home.path().try_exists(), Ok(false)) {
                sleep(HOME_CHECK_EVERY).await;
            }
        };
        tokio::select! {
            paid = self.pay(context) => paid,
            () = deleted => bail!("{} has been deleted", context.home.path().display()),
        }
    }

    async fn pay(&self, context: &Context) -> anyhow::Result<()> {
        note(&format!("paying, as process {}", std::process::id()));
        let buyer = Buyer::open(&context.home, &context.network).await?;
        let mut lease = buyer.reload(self.lease).await?;
        let session = Session::find(&buyer, &lease).await?;
        // Its run died during the upload, and nobody else can start the job.
        if retry(RESTART_PATIENCE, || session.client.status(0, None)).await?.state
            == LeaseState::Held
        {
            session.client.end().await?;
        }
        payer::until_ended(&session, &mut lease, drop).await?;
        session.finish().await.map(drop)
    }
}
