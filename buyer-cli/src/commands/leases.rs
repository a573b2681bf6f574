//! `gpumart ps`, `logs` and `down`.

use std::collections::BTreeMap;

use anyhow::Context as _;
use clap::Args;
use futures::{StreamExt, TryStreamExt, stream};
use gpumart_node::clock;
use gpumart_payments::{OnChainState, Statement};
use gpumart_protocol::{
    EndReason, Image, Label, LeaseId, PeerKey, Receipt, Signed, Terms, Usdc, api::LeaseState,
    log::Frame,
};
use serde::Serialize;

use super::Context;
use crate::{
    buyer::{Buyer, Lease},
    client::{RESTART_PATIENCE, SHORT_PATIENCE, retry},
    settle::{Probes, Recovered},
    stdio::{self, JsonLog},
    terminal::{describe, fitted_table, note, or_dash, print, print_json, show_receipt, time},
};

/// As long as providers keep an ended lease's logs.
const RECENT_S: u64 = 24 * 3600;
const PROVIDERS_AT_ONCE: usize = 16;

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
    labels: BTreeMap<Label, Label>,
    /// A lease's state, or `unknown` if its provider does not say.
    state: String,
    /// When a reservation begins.
    starts_at: Option<u64>,
    provider: PeerKey,
    gpu: Label,
    slice: Option<Label>,
    image: Option<Image>,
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
        let leases = recover_all(&buyer, since).await?.into_iter();
        let rows: Vec<Row> = leases.map(|(lease, found)| row(&buyer, lease, found)).collect();
        if context.json {
            return print_json(&rows);
        }
        let head = ["LEASE", "NAME", "STATE", "HARDWARE", "USDC/H", "SECONDS", "CHARGED", "END"];
        let lines = rows.into_iter().map(|row| {
            let code = row.exit_code.map(|code| format!(" ({code})")).unwrap_or_default();
            [
                row.lease.to_string(),
                or_dash(row.name),
                match row.starts_at.filter(|at| *at > clock::now() && row.charged.is_none()) {
                    Some(at) => format!("from {}", time(at)),
                    None => row.state,
                },
                describe(row.count, &row.gpu, row.slice.as_ref()),
                row.price_per_hour.to_string(),
                or_dash(row.seconds),
                or_dash(row.charged),
                or_dash(row.end_reason) + &code,
            ]
        });
        let rows = [head.map(str::to_owned)].into_iter().chain(lines).map(Vec::from).collect();
        print(&fitted_table(rows, &["USDC/H", "SECONDS"]))
    }
}

/// The leases that are open or were settled at `since` or later, each brought up to date. A
/// payment that never became a lease is left out.
async fn recover_all(buyer: &Buyer, since: u64) -> anyhow::Result<Vec<(Lease, Recovered)>> {
    let probes = Probes::default();
    let recovering = stream::iter(buyer.ledger.list(since).await?).map(|mut lease: Lease| async {
        let found = buyer.recover_quickly(&mut lease, &probes).await?;
        let money =
            found.holdings.as_ref().map(OnChainState::flows).or(lease.settled.map(|s| s.money));
        let is_lease =
            lease.record.token.is_some() || money.is_some_and(|m| m.deposited > Usdc::ZERO);
        anyhow::Ok(is_lease.then_some((lease, found)))
    });
    let all: Vec<_> = recovering.buffered(PROVIDERS_AT_ONCE).try_collect().await?;
    Ok(all.into_iter().flatten().collect())
}

fn receipt_of(buyer: &Buyer, lease: &Lease) -> Option<Signed<Receipt>> {
    lease.record.receipt.as_ref()?.open(&buyer.network().id).ok()
}

fn row(buyer: &Buyer, lease: Lease, Recovered { status, .. }: Recovered) -> Row {
    let (receipt, record) = (receipt_of(buyer, &lease), lease.record);
    let charged = lease.settled.map(|s| s.money.charged).or(receipt.as_ref().map(|r| r.charged));
    let state = charged.map(|_| LeaseState::Ended).or(status.as_ref().map(|status| status.state));
    Row {
        lease: lease.channel.lease(),
        name: record.name,
        labels: record.labels,
        state: state.map_or("unknown".to_owned(), |state| state.to_string()),
        starts_at: record.plan.starts_at,
        provider: record.provider,
        gpu: record.gpu,
        slice: record.slice,
        image: record.image,
        count: record.plan.tariff.count,
        price_per_hour: record.plan.tariff.price_per_hour,
        seconds: receipt.as_ref().map(|r| r.seconds).or(status.map(|status| status.seconds)),
        charged,
        end_reason: receipt.as_ref().map(|receipt| receipt.end_reason.clone()),
        exit_code: receipt.and_then(|receipt| receipt.exit_code),
    }
}

/// A statement for each settled lease that this wallet paid for.
pub async fn costs(context: &Context) -> anyhow::Result<Vec<Statement>> {
    let buyer = Buyer::open(&context.home, &context.network).await?;
    let statement = |(lease, _): (Lease, _)| {
        let settled = lease.settled.filter(|_| lease.record.voucher_key.is_none())?;
        let terms = lease.record.terms.as_ref().map(|it| it.open::<Terms>(&buyer.network().id));
        Some(Statement {
            tenant: terms.and_then(|terms| terms.ok()?.addition()),
            opened_at: lease.opened_at,
            seconds: receipt_of(&buyer, &lease).map_or(0, |receipt| receipt.seconds),
            party: lease.record.provider.to_string(),
            gpu: lease.record.gpu,
            slice: lease.record.slice,
            labels: lease.record.labels,
            charged: settled.money.charged,
            gas_wei: 0,
        })
    };
    Ok(recover_all(&buyer, 0).await?.into_iter().filter_map(statement).collect())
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
        let (lease, session) = buyer.reach(&self.lease).await?;
        let waits = self.follow && lease.settled.is_none();
        let patience = if waits { RESTART_PATIENCE } else { SHORT_PATIENCE };

        let mut json = context.json.then(|| JsonLog::new(session.id)).transpose()?;
        let each = async |frame: Frame| match &mut json {
            Some(json) => json.add(&frame),
            None => stdio::print(frame, false).await,
        };
        let read = stdio::read_log(&session.client, self.follow, patience, each).await;
        match read.and_then(|()| Ok(json.map_or(Ok(()), JsonLog::finish)?)) {
            Err(error) if stdio::is_closed_pipe(&error) => Ok(()),
            read => read,
        }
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
        let (lease, session) = buyer.reach(&self.lease).await?;
        if lease.record.receipt.is_none() {
            session.cancel()?;
            let unheard = || {
                format!(
                    "lease {} is paid for no further, and ends when its paid time does",
                    session.id
                )
            };
            retry(SHORT_PATIENCE, || session.client.end()).await.with_context(unheard)?;
        }
        let receipt = session.finish().await?;
        if context.json {
            return print_json(&receipt.document());
        }
        print(&show_receipt(&receipt))?;
        note(&format!(
            "While the host keeps its files, `gpumart attach {}` saves them.",
            session.id
        ));
        Ok(())
    }
}
