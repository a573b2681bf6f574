//! `gpumart ps`, `logs` and `down`.

use std::time::Duration;

use clap::Args;
use futures::{StreamExt, TryStreamExt, stream};
use gpumart_node::clock;
use gpumart_protocol::{
    EndReason, Label, LeaseId, PeerKey, Receipt, Signed, Usdc,
    api::{LeaseState, LeaseStatus},
    log::{Frame, Stream},
};
use serde::Serialize;
use serde_json::json;

use super::Context;
use crate::{
    buyer::{Buyer, Lease},
    client::{Client, RESTART_PATIENCE, SHORT_PATIENCE, retry, within},
    settle, stdio,
    terminal::{describe, or_dash, print, print_json, show_receipt, table},
};

/// As long as providers keep an ended lease's logs.
const RECENT_S: u64 = 24 * 3600;
const PROVIDERS_AT_ONCE: usize = 16;
const STATUS_TIMEOUT: Duration = Duration::from_secs(10);

/// List your open leases, and those that ended in the last day
#[derive(Debug, Args)]
pub struct Ps {
    /// List every lease
    #[arg(short, long)]
    all: bool,
}

#[derive(Serialize)]
struct Row {
    lease: LeaseId,
    name: Option<Label>,
    /// A lease's state, or `unknown` if its provider does not say.
    state: String,
    provider: PeerKey,
    gpu: Label,
    slice: Option<Label>,
    count: u32,
    price_per_hour: Usdc,
    seconds: Option<u64>,
    charged: Option<Usdc>,
    end_reason: Option<EndReason>,
    exit_code: Option<i32>,
}

impl Ps {
    /// Runs the command.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let buyer = Buyer::open(&context.home, &context.network).await?;
        let since = if self.all { 0 } else { clock::now().saturating_sub(RECENT_S) };
        let rows = stream::iter(buyer.ledger.list(since).await?).map(|lease| row(&buyer, lease));
        let rows: Vec<Option<Row>> = rows.buffered(PROVIDERS_AT_ONCE).try_collect().await?;
        let rows: Vec<Row> = rows.into_iter().flatten().collect();
        if context.json {
            return print_json(&rows);
        }
        let head = ["LEASE", "NAME", "STATE", "HARDWARE", "USDC/H", "SECONDS", "CHARGED", "END"];
        let lines = rows.into_iter().map(|row| {
            let code = row.exit_code.map(|code| format!(" ({code})")).unwrap_or_default();
            [
                row.lease.to_string(),
                or_dash(row.name),
                row.state,
                describe(row.count, &row.gpu, row.slice.as_ref()),
                row.price_per_hour.to_string(),
                or_dash(row.seconds),
                or_dash(row.charged),
                or_dash(row.end_reason) + &code,
            ]
        });
        print(&table([head.map(str::to_owned)].into_iter().chain(lines)));
        Ok(())
    }
}

/// A lease as it is now, or `None` for a payment that never became one.
async fn row(buyer: &Buyer, mut lease: Lease) -> anyhow::Result<Option<Row>> {
    let (id, mut status) = (lease.channel.lease(), None);
    if lease.settled.is_none() {
        status = refresh(buyer, &mut lease).await;
        lease = buyer.reload(id).await?;
    }
    let money = lease.settled.map(|(_, money)| money);
    let deposited = money.map_or(lease.channel.deposited(), |money| money.deposited);
    if lease.record.token.is_none() && deposited == Usdc::ZERO {
        return Ok(None);
    }
    let record = lease.record;
    let receipt: Option<Signed<Receipt>> =
        record.receipt.and_then(|document| document.open(&buyer.network().id).ok());
    let state = money.map(|_| LeaseState::Ended).or(status.as_ref().map(|status| status.state));
    Ok(Some(Row {
        lease: id,
        name: record.name,
        state: state.map_or("unknown".to_owned(), |state| state.to_string()),
        provider: record.provider,
        gpu: record.gpu,
        slice: record.slice,
        count: record.tariff.count,
        price_per_hour: record.tariff.price_per_hour,
        seconds: receipt.as_ref().map(|r| r.seconds).or(status.map(|status| status.seconds)),
        charged: money.map(|money| money.charged),
        end_reason: receipt.as_ref().map(|receipt| receipt.end_reason.clone()),
        exit_code: receipt.and_then(|receipt| receipt.exit_code),
    }))
}

/// Asks an open lease's provider, or failing that the chain, and closes the lease if it is over.
async fn refresh(buyer: &Buyer, lease: &mut Lease) -> Option<LeaseStatus> {
    let (id, client) = (lease.channel.lease(), Client::of_lease(&buyer.visitor.peer, lease));
    let warn = |error: anyhow::Error| tracing::warn!("lease {id}: {error:#}");
    let mut status = None;
    if lease.record.token.is_some() {
        let asking = retry(SHORT_PATIENCE, || client.status(0, None));
        status = within(STATUS_TIMEOUT, asking).await.map_err(warn).ok();
    }
    match status.as_ref().map(|status| status.receipt.clone()) {
        Some(Some(receipt)) => drop(settle::accept(buyer, id, receipt).await.map_err(warn)),
        Some(None) => {}
        None => drop(settle::close_if_settled(buyer, lease).await.map_err(warn)),
    }
    status
}

/// Print what a job has printed
#[derive(Debug, Args)]
pub struct Logs {
    /// The lease's name, or the start of its id
    lease: String,
    /// Keep printing until the lease ends
    #[arg(short, long)]
    follow: bool,
}

impl Logs {
    /// Runs the command.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let buyer = Buyer::open(&context.home, &context.network).await?;
        let lease = buyer.find(&self.lease).await?;
        let client = Client::of_lease(&buyer.visitor.peer, &lease);
        let waits = self.follow && lease.settled.is_none();
        let patience = if waits { RESTART_PATIENCE } else { SHORT_PATIENCE };

        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        let each = async |frame: Frame| {
            match frame.stream {
                _ if !context.json => stdio::print(frame, false).await?,
                Stream::Stdout => stdout.extend(frame.bytes),
                Stream::Stderr => stderr.extend(frame.bytes),
            }
            Ok(())
        };
        match stdio::read_log(&client, self.follow, patience, each).await {
            Err(error) if stdio::is_closed_pipe(&error) => return Ok(()),
            read => read?,
        }
        if context.json {
            let [stdout, stderr] = [&stdout, &stderr].map(|bytes| String::from_utf8_lossy(bytes));
            let id = lease.channel.lease();
            print_json(&json!({ "lease": id, "stdout": stdout, "stderr": stderr }))?;
        }
        Ok(())
    }
}

/// End a lease, and print its receipt
#[derive(Debug, Args)]
pub struct Down {
    /// The lease's name, or the start of its id
    lease: String,
}

impl Down {
    /// Runs the command.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let buyer = Buyer::open(&context.home, &context.network).await?;
        let lease = buyer.find(&self.lease).await?;
        let (id, client) = (lease.channel.lease(), Client::of_lease(&buyer.visitor.peer, &lease));
        let receipt = match lease.record.receipt {
            Some(receipt) => settle::accept(&buyer, id, receipt).await?,
            None => {
                retry(SHORT_PATIENCE, || client.end()).await?;
                settle::finish(&buyer, &client, id).await?
            }
        };
        if context.json {
            return print_json(&receipt.document());
        }
        print(&show_receipt(&receipt));
        Ok(())
    }
}
