//! `gpumart ps`, `logs` and `down`.

use anyhow::ensure;
use clap::Args;
use futures::{StreamExt, stream};
use gpumart_buyer::{
    BOX_WARNING_S, Ended, Event, JobStatus, LeaseRow, is_closed_pipe, recall_notice, rough_time,
};
use gpumart_net::clock::{self, format_time};
use gpumart_protocol::{Label, log::Frame};
use serde_json::{Value, json};

use super::{parse_label, run::advise, warning::box_warning};
use crate::{
    context::Context,
    terminal::{
        JsonLog, fitted_table, note, or_dash, print, print_frame, print_json, show_job,
        show_receipt, with_head,
    },
};

/// Matches how long providers keep an ended lease's logs.
const RECENT_S: u64 = 24 * 3600;
const ENDED_AT_ONCE: usize = 16;

/// The earliest end of what a listing shows.
pub(super) fn listed_since(shows_all: bool) -> u64 {
    if shows_all { 0 } else { clock::now().saturating_sub(RECENT_S) }
}

/// List your open leases and queued jobs, and the leases that ended in the last day
#[derive(Debug, Args)]
pub struct Ps {
    /// List only those of this job, by its name or its id, or this lease
    name: Option<String>,
    /// List every lease
    #[arg(short, long)]
    all: bool,
    /// List only those with this label
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_label)]
    label: Vec<(Label, Label)>,
}

impl Ps {
    /// Runs the command.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let buyer = context.buyer().await?;
        let mut rows = buyer.leases(listed_since(self.all || self.name.is_some())).await?;
        if let Some(name) = &self.name {
            rows.retain(|row| {
                let lease = row.lease.map(|it| it.to_string());
                [&row.name, &row.job, &lease].iter().any(|it| it.as_ref() == Some(name))
            });
            anyhow::ensure!(!rows.is_empty(), "no lease has the name or the id `{name}`");
        }
        rows.retain(|row| self.label.iter().all(|(key, value)| row.labels.get(key) == Some(value)));
        if context.json { print_json(&rows) } else { print(&show_leases(&rows)) }?;
        for id in
            rows.iter().filter(|it| it.is_box && it.charged.is_none()).filter_map(|it| it.lease)
        {
            let end =
                buyer.box_end(id).await.filter(|it| it.is_by_host || it.left_s <= BOX_WARNING_S);
            end.inspect(|it| note(&box_warning(id, *it)));
        }
        Ok(())
    }
}

fn show_leases(rows: &[LeaseRow]) -> String {
    let head = ["LEASE", "NAME", "STATE", "HARDWARE", "USDC/H", "SECONDS", "CHARGED", "END"];
    let lines = rows.iter().map(|row| {
        let code = row.exit_code.map(|code| format!(" ({code})")).unwrap_or_default();
        [
            or_dash(row.lease.map(|it| it.to_string()).or(row.job.clone())),
            or_dash(row.name.as_ref()),
            match row.starts_at.filter(|at| *at > clock::now() && row.charged.is_none()) {
                Some(at) => format!("from {}", format_time(at)),
                None => row.state.clone(),
            },
            row.hardware.clone(),
            or_dash(row.price_per_hour),
            or_dash(row.seconds),
            or_dash(row.charged),
            or_dash(row.end_reason.as_ref()) + &code,
        ]
    });
    let table = fitted_table(with_head(head, lines), &["USDC/H", "SECONDS"]);
    let recall = |row: &LeaseRow| {
        Some(format!("{}: {}", short_name(row, rows)?, recall_notice(Some(row.recalled_at?))))
    };
    let remarks =
        Vec::from_iter(rows.iter().flat_map(|it| [recall(it), remark(it, rows)]).flatten());
    if remarks.is_empty() { table } else { format!("{table}\n\n{}", remarks.join("\n")) }
}

/// An open lease's name, or its id if another open one has that name too.
fn short_name(row: &LeaseRow, rows: &[LeaseRow]) -> Option<String> {
    let is_unique =
        rows.iter().filter(|it| it.name == row.name && it.paid_until.is_some()).count() == 1;
    row.name.clone().filter(|_| is_unique).or(row.lease.map(|id| id.to_string()))
}

/// Who pays for an open lease and until when, or how long an ended one's files wait.
fn remark(row: &LeaseRow, rows: &[LeaseRow]) -> Option<String> {
    let id = row.lease?;
    if let Some(until) = row.files_until {
        return Some(format!("`gpumart attach {id}` saves its files until {}", format_time(until)));
    }
    let (until, name) = (row.paid_until?, short_name(row, rows)?);
    let payer = match row.payer.as_deref() {
        Some("engine") => "the engine pays",
        Some(_) => "its command pays",
        None => "nothing on this machine pays",
    };
    let away = match row.keepers.len() {
        0 => "with no keeper it is paid".into(),
        1 => "if this machine is away, 1 keeper does".into(),
        count => format!("if this machine is away, {count} keepers do"),
    };
    let left = rough_time(until.saturating_sub(clock::now()));
    Some(format!("{name}: {payer}; {away} until {} ({left})", format_time(until)))
}

/// Print what a job has printed
#[derive(Debug, Args)]
pub struct Logs {
    /// The job's name or id, or the start of a lease's id
    lease: String,
    /// Keep printing until the job ends
    #[arg(short, long)]
    follow: bool,
}

/// End a job or a lease, or delete a stopped box, and print its receipt
#[derive(Debug, Args)]
pub struct Down {
    /// The job's name or id, or the start of a lease's id
    #[arg(required_unless_present = "all")]
    lease: Option<String>,
    /// End every job that is running or queued
    #[arg(short, long, conflicts_with = "lease")]
    all: bool,
}

impl Logs {
    /// Runs the command.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let buyer = context.buyer().await?;
        let id = match buyer.job(&self.lease).await {
            Ok(job) if job.job == self.lease || job.name.as_ref() == Some(&self.lease) => {
                job.leases.last().copied()
            }
            _ => Some(buyer.find(&self.lease).await?.channel.lease()),
        };
        let mut logs = buyer.logs(self.lease, self.follow);
        let mut json = context.json.then(|| JsonLog::new(id)).transpose()?;
        let print = async {
            while let Some(event) = logs.next_event().await {
                let Event::Output { stream, bytes } = event else { continue };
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
        let buyer = context.buyer().await?;
        if let Some(wanted) = self.lease {
            let ended = buyer.end(&wanted).await?;
            if context.json { print_json(&to_json(&ended)) } else { show_ended(&ended) }?;
            let last = match &ended {
                Ended::Lease(receipt, _) => Some(receipt.lease),
                Ended::Job(job) => {
                    job.leases.last().copied().filter(|_| job.state != JobStatus::Failed)
                }
                Ended::Volume(_) => None,
            };
            if let Some(lease) = last {
                advise(&buyer, lease).await;
            }
            return Ok(());
        }
        let open = buyer.jobs(u64::MAX).await?.into_iter().filter(|it| !it.state.is_over());
        let ending = stream::iter(open)
            .map(async |it| (buyer.end(&it.job).await, it.name.unwrap_or(it.job)));
        let (mut ending, mut results, mut failures) =
            (ending.buffered(ENDED_AT_ONCE), Vec::new(), 0);
        while let Some((ended, name)) = ending.next().await {
            match ended {
                Ok(ended) => {
                    results.push(to_json(&ended));
                    (!context.json).then(|| show_ended(&ended)).transpose()?;
                }
                Err(error) => {
                    note(&format!("error: {name}: {error}"));
                    failures += 1;
                }
            }
        }
        if context.json {
            print_json(&results)?;
        } else if results.is_empty() && failures == 0 {
            note("No job is open.");
        }
        ensure!(failures == 0, "{failures} of your jobs did not end cleanly");
        Ok(())
    }
}

fn to_json(ended: &Ended) -> Value {
    match ended {
        Ended::Lease(receipt, _) | Ended::Volume(receipt) => json!(receipt.document()),
        Ended::Job(job) => json!(job),
    }
}

fn show_ended(ended: &Ended) -> anyhow::Result<()> {
    let (receipt, out) = match ended {
        Ended::Lease(receipt, out) => (receipt, out),
        Ended::Volume(receipt) => {
            note("The stopped box's disk is deleted.");
            return print(&show_receipt(receipt));
        }
        Ended::Job(job) => return print(&show_job(job)),
    };
    print(&show_receipt(receipt))?;
    note(&match out {
        Some(out) => format!("The engine saves any files that it wrote in {}.", out.display()),
        None => format!(
            "While the host keeps its files, `gpumart attach {}` saves them.",
            receipt.lease
        ),
    });
    Ok(())
}
