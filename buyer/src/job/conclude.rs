//! How `run` and `attach` end: the job's files, the receipt, and the exit code.

use std::path::{Path, PathBuf};

use anyhow::Context as _;
use gpumart_protocol::{Document, EndReason, Receipt, Signed, Terms};
use serde::Serialize;
use serde_json::json;

use super::{
    Context,
    outputs::{self, Outputs},
};
use crate::{
    buyer::Lease,
    files::{History, Saved},
    session::Session,
    terminal::{Stages, facts, note, print, print_json, show_receipt},
};

/// What `run` exits with when gpumart, and not the job, has failed.
pub const FAILURE_EXIT_CODE: u8 = 125;
/// As `timeout` exits.
const TIME_LIMIT_EXIT_CODE: u8 = 124;
/// As a shell shows a process that was killed.
const KILLED_EXIT_CODE: u8 = 137;
/// As a shell shows one that was told to end.
const STOPPED_EXIT_CODE: u8 = 143;
const FILES_SHOWN: usize = 5;
pub(super) const DEFAULT_OUT: &str = "gpumart-out";

/// A lease that was settled. Its JSON is the receipt, with the files that were saved.
#[derive(Debug, Serialize)]
pub struct Finished {
    #[serde(flatten)]
    document: Document,
    files: Vec<PathBuf>,
    /// Where two files of one name were both kept: the one that was saved, and the other.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    kept_both: Vec<[PathBuf; 2]>,
    /// Our last copy of the job's state, if that has been kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) checkpoint: Option<PathBuf>,
    #[serde(skip)]
    pub(super) saved: Vec<Saved>,
    /// The leases on which the job ran before it went back to the market.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) earlier: Vec<serde_json::Value>,
    /// The receipt.
    #[serde(skip)]
    pub receipt: Signed<Receipt>,
    /// Whether the job was given its files, and all that it made has been saved.
    #[serde(skip)]
    pub(super) is_saved: bool,
    /// What the command exits with.
    #[serde(skip)]
    pub exit_code: u8,
}

impl Finished {
    /// Allows for what went wrong on our side, and for a signal that stopped the job.
    pub(super) fn with(mut self, fault: Option<anyhow::Error>, interrupted: Option<u8>) -> Self {
        if self.exit_code == STOPPED_EXIT_CODE && self.receipt.end_reason == EndReason::Stopped {
            self.exit_code = interrupted.unwrap_or(STOPPED_EXIT_CODE);
        }
        if let Some(fault) = fault {
            note(&format!("error: {fault:#}"));
            self.exit_code = FAILURE_EXIT_CODE;
        }
        self
    }

    pub(super) fn print(&self, context: &Context) -> anyhow::Result<u8> {
        if context.json {
            print_json(self)?;
        }
        Ok(self.exit_code)
    }
}

/// Saves an ended lease's files while it is being settled, and shows its receipt.
pub(super) async fn conclude(
    session: &Session<'_>,
    terms: &Terms,
    (out, history): (Option<&Path>, &History),
    stages: &Stages,
) -> anyhow::Result<Finished> {
    let how = match session.buyer.network().is_chainless() {
        true => "the charge is counted",
        false => "the charge is claimed, and the rest refunded",
    };
    stages.begin("settling", how);
    let out = out.map_or_else(|| format!("{DEFAULT_OUT}/{}", session.id).into(), Path::to_owned);
    let (receipt, saved) =
        tokio::join!(session.finish(), outputs::save(session, terms, (&out, history), stages));
    stages.end();
    let (outputs, fault) = match saved.with_context(|| {
        format!(
            "cannot save the job's files (`gpumart attach {} --out DIR` tries again)",
            session.id
        )
    }) {
        Ok(outputs) if outputs.were_trimmed => (
            outputs,
            Some(anyhow::anyhow!("the host had deleted some of the job's files to make room")),
        ),
        Ok(outputs) => (outputs, None),
        Err(fault) => (Outputs::default(), Some(fault)),
    };
    let Outputs { saved, is_whole: is_saved, .. } = outputs;
    let files = Vec::from_iter(saved.iter().map(|it| out.join(&it.at)));
    let kept_both = Vec::from_iter(
        saved.iter().filter_map(|it| Some([&it.at, it.other.as_ref()?].map(|it| out.join(it)))),
    );
    if let Ok(receipt) = &receipt {
        note(&format!("\n{}", show_receipt(receipt)));
    }
    show("saved", files.iter().map(|path| path.display().to_string()));
    show(
        "kept both",
        kept_both.iter().map(|[new, other]| {
            format!(
                "this lease's is {}, and the one that was here is {}",
                new.display(),
                other.display()
            )
        }),
    );
    let (receipt, plan) = (receipt?, session.buyer.reload(session.id).await?.record.plan);
    if receipt.end_reason == EndReason::TimeLimit && plan.is_bound_by_budget() {
        note(&format!("The budget of {} USDC bought no more time: see --budget.", plan.budget));
    }
    let exit_code = exit_code(&receipt);
    let (document, earlier) = (receipt.document(), Vec::new());

    Ok(Finished {
        document,
        files,
        kept_both,
        checkpoint: None,
        saved,
        earlier,
        receipt,
        is_saved,
        exit_code,
    }
    .with(fault, None))
}

fn show(head: &'static str, lines: impl ExactSizeIterator<Item = String>) {
    let more = Some(lines.len().saturating_sub(FILES_SHOWN)).filter(|more| *more > 0);
    let rows = lines
        .take(FILES_SHOWN)
        .map(|line| (head, line))
        .chain(more.map(|more| ("", format!("and {more} more"))));
    rows.for_each(|row| note(&facts([row])));
}

fn exit_code(receipt: &Receipt) -> u8 {
    match (receipt.exit_code, &receipt.end_reason) {
        // A shell keeps a code's low byte, and 256 must not pass for success.
        (Some(code), _) => (code as u8).max((code != 0).into()),
        (None, EndReason::Stopped | EndReason::Idle) => STOPPED_EXIT_CODE,
        (None, EndReason::TimeLimit) => TIME_LIMIT_EXIT_CODE,
        (None, EndReason::MemoryLimit | EndReason::DiskLimit | EndReason::OutputLimit) => {
            KILLED_EXIT_CODE
        }
        (None, _) => FAILURE_EXIT_CODE,
    }
}

/// The result of a command that leaves its lease to the background.
pub(super) fn announce_detached(context: &Context, lease: &Lease) -> anyhow::Result<()> {
    let (id, record) = (lease.channel.lease(), &lease.record);
    let name = record.name.as_ref().map_or(id.to_string(), ToString::to_string);
    note(&format!(
        "Paying in the background, up to {} USDC. See `gpumart attach {name}`.",
        record.plan.most()
    ));
    if !context.json {
        return print(&id.to_string());
    }
    print_json(&json!({
        "lease": id,
        "name": record.name,
        "provider": record.provider,
        "gpu": record.gpu,
        "slice": record.slice,
        "count": record.plan.tariff.count,
        "price_per_hour": record.plan.tariff.price_per_hour,
    }))
}
