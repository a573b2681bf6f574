//! `gpumart run`: its flags, and a run's stages from the match to the receipt.

mod attend;
mod prepare;

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context as _, bail, ensure};
use clap::Args;
use gpumart_market::Demand;
use gpumart_node::{ask, clock};
use gpumart_protocol::{Label, Limits, Usdc, parse_mib};

use super::{
    Context,
    conclude::{Finished, announce_detached, conclude},
    handoff, parse_duration, parse_label,
    selection::{Selection, explain},
};
use crate::{
    background,
    buyer::Buyer,
    interrupt::Interrupts,
    rent::{Rented, Wish, rent},
    session::Session,
    terminal::{Stages, note},
};

/// The match and its fallbacks.
const MATCHES: usize = 16;

/// Rent hardware, run a WASI program on it, and settle
#[derive(Debug, Args)]
pub struct Run {
    /// A preview 1 module or a preview 2 component, binary or text
    #[arg(value_name = "PROGRAM.wasm")]
    program: PathBuf,
    /// The program's arguments
    #[arg(last = true)]
    args: Vec<String>,
    /// Set a variable for the job. With no value, yours is passed on
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// Upload this folder as the job's work folder [default: an empty one]
    #[arg(long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// Save the files that the job writes here [default: gpumart-out/LEASE]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// A name for ps, logs and down
    #[arg(long)]
    name: Option<Label>,
    /// File the cost under this, for `gpumart costs`
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_label)]
    label: Vec<(Label, Label)>,
    /// The job's standard input [default: yours, if it is a pipe or a file]
    #[arg(long, value_name = "FILE")]
    stdin: Option<PathBuf>,
    /// Return once the job has started, and keep paying in the background
    #[arg(short, long, conflicts_with = "out")]
    detach: bool,
    /// Like -d, and write a file with which another machine can pay: see attach
    #[arg(long, value_name = "FILE", conflicts_with = "out")]
    handoff: Option<PathBuf>,
    /// Sign for this long at once, so that this machine can sleep. A dishonest host can keep it
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    prepay: Option<Duration>,
    /// The most USDC to spend
    #[arg(long, value_name = "USDC", default_value = "10", allow_negative_numbers = true)]
    budget: Usdc,
    /// The job's time limit, such as 90s or 10h [default: what the budget buys]
    #[arg(long = "for", value_name = "TIME", value_parser = parse_duration)]
    #[arg(allow_hyphen_values = true)]
    time: Option<Duration>,
    /// The job's memory limit [default: 4GiB, or the lease's share of its host]
    #[arg(long, value_name = "SIZE", value_parser = parse_mib)]
    memory: Option<u64>,
    /// The work folder's limit [default: 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_mib)]
    disk: Option<u64>,
    #[command(flatten)]
    selection: Selection,
    /// More conditions, such as 'country in [DE,SE]'
    #[arg(long = "where", value_name = "QUERY")]
    query: Option<String>,
}

impl Run {
    /// Runs the command, and gives its exit code.
    pub async fn run(self, context: &Context) -> anyhow::Result<u8> {
        match self.finish(context).await? {
            Some(finished) => finished.print(context),
            None => Ok(0),
        }
    }

    fn is_detached(&self) -> bool {
        self.detach || self.handoff.is_some()
    }

    /// A pipe or a file is the job's input. A terminal is not, so that a run can go to the background.
    fn has_input(&self) -> bool {
        self.stdin.is_some() || !(self.is_detached() || io::stdin().is_terminal())
    }

    /// Runs the job, with its stages and its receipt on standard error. A detached run has no
    /// receipt yet.
    pub async fn finish(&self, context: &Context) -> anyhow::Result<Option<Finished>> {
        let mut demand = self.selection.demand(self.query.as_deref().unwrap_or_default(), true)?;
        let (wish, uploads) = self.prepare(demand.count)?;
        demand.seconds = wish.job.limits.seconds.unwrap_or(0);
        ensure!(demand.seconds <= Limits::MAX_SECONDS, "--for is limited to 30 days");
        let buyer = Buyer::open(&context.home, &context.network).await?;
        let stages = Stages::default();
        let (rented, mut interrupts) = self.acquire(&buyer, demand, &wish, &stages).await?;
        self.state_risks(&rented, &stages);

        let session = Session::new(&buyer, &rented.lease)?;
        let job = attend::Job { run: self, session: &session, rented: &rented, stages: &stages };
        let attended =
            job.attend(&uploads, context.json, &mut interrupts).await.with_context(|| {
                format!(
                    "lease {0} may still run and cost money; end it with `gpumart down {0}`",
                    session.id
                )
            })?;
        if let attend::Attended::Ended(fault) = attended {
            let ending = conclude(&session, &rented.terms, self.out.as_deref(), &stages).await?;
            return Ok(Some(ending.with(fault, interrupts.exit_code())));
        }

        stages.end();
        let lease = buyer.reload(session.id).await?;
        drop(rented);
        background::keep_paying(context, &buyer, session.id)?;
        if let Some(file) = &self.handoff {
            handoff::export(&session, &lease, file)?;
        }
        announce_detached(context, &lease).map(|()| None)
    }

    /// Matches and pays. Until a payment is near, Ctrl-C simply ends the process.
    async fn acquire(
        &self,
        buyer: &Buyer,
        mut demand: Demand,
        wish: &Wish,
        stages: &Stages,
    ) -> anyhow::Result<(Rented, Interrupts)> {
        for mut lease in buyer.open_leases().await? {
            let Some(name) =
                self.name.as_ref().filter(|name| lease.record.name.as_ref() == Some(name))
            else {
                continue;
            };
            buyer.recover(&mut lease).await?;
            let is_open = lease.record.token.is_some()
                && lease.record.receipt.is_none()
                && lease.settled.is_none();
            ensure!(
                !is_open,
                "an open lease is named `{name}`\n  end it with `gpumart down {name}`"
            );
        }

        stages.begin("matching", &demand.query.to_string());
        let shown = demand.clone();
        demand.query.and("runtime=wasm".parse()?);
        let address = buyer.wallet.address();
        let (found, free) = tokio::join!(
            ask::bid(&buyer.visitor.peer, &buyer.visitor.identity, &demand, MATCHES),
            async { anyhow::Ok(buyer.chain().await?.balance(address).await?) }
        );
        let found = found?;
        let matches = found.book.matches(&demand, MATCHES, clock::now());
        if matches.is_empty() {
            bail!(explain(&shown, found.miss));
        }
        if free? == Usdc::ZERO {
            let faucet = buyer.network().faucet.as_ref();
            let how =
                faucet.map_or("send it some", |_| "get test money with `gpumart wallet fund 10`");
            bail!("the wallet is empty: {address} has no USDC\n  {how}");
        }

        let interrupts = Interrupts::catch()?;
        let cancelled = || interrupts.exit_code().is_some();
        Ok((rent(buyer, &matches, wish, self.budget, stages, cancelled).await?, interrupts))
    }

    fn state_risks(&self, rented: &Rented, stages: &Stages) {
        let plan = rented.lease.record.plan;
        if self.prepay.is_some() {
            stages.end();
            note(&format!(
                "  {:<10} {} USDC is signed in advance. An honest host refunds what is not used; a dishonest one can keep all of it",
                "prepaid",
                plan.first_payment()
            ));
        }
    }
}
