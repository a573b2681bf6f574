//! `gpumart run`: its flags, and a run's stages from the match to the receipt.

mod attend;
mod prepare;

use std::{path::PathBuf, time::Duration};

use anyhow::{Context as _, bail, ensure};
use clap::Args;
use gpumart_market::Demand;
use gpumart_node::{ask, clock};
use gpumart_protocol::{Document, EndReason, Label, Limits, Receipt, Signed, Usdc, parse_mib};
use serde::Serialize;

use self::attend::Attended;
use super::{
    Context, parse_duration,
    selection::{Selection, explain},
};
use crate::{
    buyer::{Buyer, Record},
    client::Client,
    files,
    interrupt::Interrupts,
    rent::{Rented, Wish, rent},
    settle,
    terminal::{Stages, facts, note, print_json, show_receipt},
};

/// What `run` exits with when gpumart, and not the job, has failed.
pub const FAILURE_EXIT_CODE: u8 = 125;
/// As `timeout` exits.
const TIME_LIMIT_EXIT_CODE: u8 = 124;
/// As a shell shows a process that was killed.
const KILLED_EXIT_CODE: u8 = 137;
/// As a shell shows one that was told to end.
const STOPPED_EXIT_CODE: u8 = 143;
/// The match and its fallbacks.
const MATCHES: usize = 16;
const FILES_SHOWN: usize = 5;
const DEFAULT_OUT: &str = "gpumart-out";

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

/// A run that was settled. Its JSON is the receipt, with the files that were saved.
#[derive(Debug, Serialize)]
pub struct Finished {
    #[serde(flatten)]
    document: Document,
    /// Where the job's files were saved.
    pub files: Vec<PathBuf>,
    /// The receipt.
    #[serde(skip)]
    pub receipt: Signed<Receipt>,
    /// What the command exits with.
    #[serde(skip)]
    pub exit_code: u8,
}

impl Run {
    /// Runs the command, and gives its exit code.
    pub async fn run(self, context: &Context) -> anyhow::Result<u8> {
        let finished = self.finish(context).await?;
        if context.json {
            print_json(&finished)?;
        }
        Ok(finished.exit_code)
    }

    /// Runs the job, with its stages and its receipt on standard error.
    pub async fn finish(&self, context: &Context) -> anyhow::Result<Finished> {
        let mut demand = self.selection.demand(self.query.as_deref(), true)?;
        let (wish, uploads) = self.prepare(demand.count)?;
        demand.seconds = wish.job.limits.seconds.unwrap_or(0);
        ensure!(demand.seconds <= Limits::MAX_SECONDS, "--for is limited to 30 days");
        let buyer = Buyer::open(&context.home, &context.network).await?;
        let stages = Stages::default();
        let (rented, mut interrupts) = self.acquire(&buyer, demand, &wish, &stages).await?;
        let (id, client) =
            (rented.terms.lease, Client::of_lease(&buyer.visitor.peer, &rented.lease));

        let job = attend::Job { buyer: &buyer, client: &client, rented: &rented, stages: &stages };
        let settled = async {
            let attended = job.attend(&uploads, context.json, &mut interrupts).await?;
            stages.begin("settling", "the charge is claimed, and the rest refunded");
            anyhow::Ok((attended, settle::finish(&buyer, &client, id).await))
        };
        let unsettled =
            || format!("lease {id} is not settled; see `gpumart ps` and `gpumart down`");
        let (Attended { uploaded, mut fault }, receipt) = settled.await.with_context(unsettled)?;

        // The files are paid for, whatever is wrong with the receipt.
        let out = self.out.clone().unwrap_or_else(|| format!("{DEFAULT_OUT}/{id}").into());
        let mut saved = Vec::new();
        if let Some(uploaded) = uploaded {
            match files::download(&client, &uploaded, &rented.terms.limits, &out).await {
                Ok(files) => saved = files,
                Err(error) => fault = fault.or(Some(error.context("cannot save the job's files"))),
            }
        }
        stages.end();
        let receipt = receipt?;
        self.report(&receipt, &saved);

        let mut exit_code = exit_code(&receipt, interrupts.exit_code());
        if let Some(fault) = fault {
            note(&format!("error: {fault:#}"));
            exit_code = FAILURE_EXIT_CODE;
        }
        Ok(Finished { document: receipt.document(), files: saved, receipt, exit_code })
    }

    /// Matches and pays. Until a payment is near, Ctrl-C simply ends the process.
    async fn acquire(
        &self,
        buyer: &Buyer,
        mut demand: Demand,
        wish: &Wish,
        stages: &Stages,
    ) -> anyhow::Result<(Rented, Interrupts)> {
        if let Some(name) = &self.name {
            let open = buyer.ledger.list::<Record>(u64::MAX).await?;
            let same = |record: &Record| record.token.is_some() && record.name == self.name;
            let taken = open.iter().any(|lease| same(&lease.record));
            ensure!(!taken, "an open lease is named `{name}`\n  end it with `gpumart down {name}`");
        }

        stages.begin("matching", &demand.query.to_string());
        let shown = demand.clone();
        demand.query.and("runtime=wasm".parse()?);
        let found =
            ask::bid(&buyer.visitor.peer, &buyer.visitor.identity, &demand, MATCHES).await?;
        let matches = found.book.matches(&demand, MATCHES, clock::now());
        if matches.is_empty() {
            bail!(explain(&shown, found.miss));
        }
        let address = buyer.wallet.address();
        if buyer.chain().await?.balance(address).await? == Usdc::ZERO {
            let faucet = buyer.network().faucet.as_ref();
            let how =
                faucet.map_or("send it some", |_| "get test money with `gpumart wallet fund 10`");
            bail!("the wallet is empty: {address} has no USDC\n  {how}");
        }

        let interrupts = Interrupts::catch()?;
        let cancelled = || interrupts.exit_code().is_some();
        Ok((rent(buyer, &matches, wish, self.budget, stages, cancelled).await?, interrupts))
    }

    fn report(&self, receipt: &Receipt, saved: &[PathBuf]) {
        note(&format!("\n{}", show_receipt(receipt)));
        let shown =
            saved.iter().take(FILES_SHOWN).map(|path| ("saved", path.display().to_string()));
        let more =
            saved.len().checked_sub(FILES_SHOWN + 1).map(|n| ("", format!("and {} more", n + 1)));
        if !saved.is_empty() {
            note(&facts(shown.chain(more)));
        }
        let short = self.time.is_none_or(|time| receipt.seconds < time.as_secs());
        if receipt.end_reason == EndReason::TimeLimit && short {
            note(&format!("The budget of {} USDC bought no more time: see --budget.", self.budget));
        }
    }
}

fn exit_code(receipt: &Receipt, interrupted: Option<u8>) -> u8 {
    match (receipt.exit_code, &receipt.end_reason) {
        // A shell keeps a code's low byte, and 256 must not pass for success.
        (Some(code), _) => (code as u8).max((code != 0).into()),
        (None, EndReason::Stopped) => interrupted.unwrap_or(STOPPED_EXIT_CODE),
        (None, EndReason::TimeLimit) => TIME_LIMIT_EXIT_CODE,
        (None, EndReason::MemoryLimit | EndReason::DiskLimit | EndReason::OutputLimit) => {
            KILLED_EXIT_CODE
        }
        (None, _) => FAILURE_EXIT_CODE,
    }
}
