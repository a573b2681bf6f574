//! `gpumart ps`, `logs` and `down`.

use clap::Args;
use gpumart_buyer::{Event, describe, is_closed_pipe};
use gpumart_net::clock::{self, format_time};
use gpumart_protocol::log::Frame;

use crate::{
    context::Context,
    terminal::{
        JsonLog, fitted_table, note, or_dash, print, print_frame, print_json, show_receipt,
    },
};

/// Matches how long providers keep an ended lease's logs.
const RECENT_S: u64 = 24 * 3600;

/// List your open leases, and those that ended in the last day
#[derive(Debug, Args)]
pub struct Ps {
    /// List every lease
    #[arg(short, long)]
    all: bool,
}

impl Ps {
    /// Runs the command.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let since = if self.all { 0 } else { clock::now().saturating_sub(RECENT_S) };
        let rows = context.buyer().await?.leases(since).await?;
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
                    Some(at) => format!("from {}", format_time(at)),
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

/// Print what a job has printed
#[derive(Debug, Args)]
pub struct Logs {
    /// The lease's name, or the start of its id
    lease: String,
    /// Keep printing until the lease ends
    #[arg(short, long)]
    follow: bool,
}

/// End a lease, and print its receipt
#[derive(Debug, Args)]
pub struct Down {
    /// The lease's name, or the start of its id
    lease: String,
}

impl Logs {
    /// Runs the command.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let buyer = context.buyer().await?;
        let id = buyer.find(&self.lease).await?.channel.lease();
        let mut logs = buyer.logs(id.to_string(), self.follow);
        let mut json = context.json.then(|| JsonLog::new(id)).transpose()?;
        let print = async {
            while let Some(Event::Output { stream, bytes }) = logs.next_event().await {
                let frame = Frame { stream, bytes };
                match &mut json {
                    Some(json) => json.add(&frame)?,
                    None => print_frame(frame, false).await?,
                }
            }
            logs.wait().await?;
            anyhow::Ok(json.map_or(Ok(()), JsonLog::finish)?)
        };
        print.await.or_else(|error| if is_closed_pipe(&error) { Ok(()) } else { Err(error) })
    }
}

impl Down {
    /// Runs the command.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let receipt = context.buyer().await?.end(&self.lease).await?;
        if context.json {
            return print_json(&receipt.document());
        }
        print(&show_receipt(&receipt))?;
        let id = receipt.lease;
        note(&format!("While the host keeps its files, `gpumart attach {id}` saves them."));
        Ok(())
    }
}
