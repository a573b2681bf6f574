//! How `run` and `attach` end: the job's files, the receipt, and the exit code.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use anyhow::Context as _;
use gpumart_protocol::{Document, EndReason, MIB, Receipt, Sales, Signed, Terms, api::FileEntry};
use serde::Serialize;
use serde_json::json;

use super::Context;
use crate::{
    buyer::Lease,
    files::{Download, Listing, Remote},
    session::Session,
    terminal::{Stages, amount, facts, note, print, print_json, show_receipt, some_of},
};

/// What `run` exits with when gpumart, and not the job, has failed.
pub const FAILURE_EXIT_CODE: u8 = 125;
/// As `timeout` exits.
const TIME_LIMIT_EXIT_CODE: u8 = 124;
/// As a shell shows a process that was killed.
const KILLED_EXIT_CODE: u8 = 137;
/// As a shell shows one that was told to end.
const STOPPED_EXIT_CODE: u8 = 143;
/// Folders that tools fill, and that hold code which this machine would run unasked. A WASI job's
/// outputs lack only the first.
const NOT_OUTPUTS: [&str; 4] = [".git", ".venv", "__pycache__", "node_modules"];
const FILES_SHOWN: usize = 5;
pub(super) const DEFAULT_OUT: &str = "gpumart-out";

/// A lease that was settled. Its JSON is the receipt, with the files that were saved.
#[derive(Debug, Serialize)]
pub struct Finished {
    #[serde(flatten)]
    document: Document,
    files: Vec<PathBuf>,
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
    out: Option<&Path>,
    stages: &Stages,
) -> anyhow::Result<Finished> {
    let how = match session.buyer.network().is_chainless() {
        true => "the charge is counted",
        false => "the charge is claimed, and the rest refunded",
    };
    stages.begin("settling", how);
    let out = out.map_or_else(|| format!("{DEFAULT_OUT}/{}", session.id).into(), Path::to_owned);
    let (receipt, saved) =
        tokio::join!(session.finish(), save_outputs(session, terms, &out, stages));
    stages.end();
    let (files, fault) = match saved.with_context(|| {
        format!(
            "cannot save the job's files (`gpumart attach {} --out DIR` tries again)",
            session.id
        )
    }) {
        Ok(files) => (files, None),
        Err(fault) => (Vec::new(), Some(fault)),
    };
    if let Ok(receipt) = &receipt {
        note(&format!("\n{}", show_receipt(receipt)));
    }
    if !files.is_empty() {
        let shown =
            files.iter().take(FILES_SHOWN).map(|path| ("saved", path.display().to_string()));
        let more = Some(files.len().saturating_sub(FILES_SHOWN)).filter(|more| *more > 0);
        note(&facts(shown.chain(more.map(|more| ("", format!("and {more} more"))))));
    }

    let (receipt, plan) = (receipt?, session.buyer.reload(session.id).await?.record.plan);
    if receipt.end_reason == EndReason::TimeLimit
        && plan.job_seconds == plan.tariff.seconds_for(plan.budget)
    {
        note(&format!("The budget of {} USDC bought no more time: see --budget.", plan.budget));
    }
    let exit_code = exit_code(&receipt);
    let (document, earlier) = (receipt.document(), Vec::new());
    let is_saved = fault.is_none() && session.uploaded().is_some();
    Ok(Finished { document, files, earlier, receipt, is_saved, exit_code }.with(fault, None))
}

/// Saves the files that differ from what was uploaded, up to the lease's disk limit.
async fn save_outputs(
    session: &Session<'_>,
    terms: &Terms,
    out: &Path,
    stages: &Stages,
) -> anyhow::Result<Vec<PathBuf>> {
    let Some(uploaded) = session.uploaded() else { return Ok(Vec::new()) };
    let remote = Remote::of(&session.client).await?;
    let Listing { files, mut omitted, mut omitted_names } =
        remote.list(None).await?.unwrap_or_default();
    let (mut wanted, mut room) = (Vec::new(), terms.limits.disk_mib.saturating_mul(MIB));
    let is_container = session.buyer.reload(session.id).await?.record.image.is_some();
    let mut caches = BTreeSet::new();
    let is_output =
        |it: &FileEntry| !uploaded.contains(it) && it.path.as_str() != Sales::NOTICE_FILE;
    for file in files.into_iter().filter(is_output) {
        let is_in =
            |folder: &&str| file.path.as_str().split('/').any(|it| it.eq_ignore_ascii_case(folder));
        let left_out = if is_container { &NOT_OUTPUTS[..] } else { &NOT_OUTPUTS[..1] };
        if let Some(folder) = left_out.iter().copied().find(is_in) {
            caches.insert(folder);
        } else if let Some(left) = room.checked_sub(file.bytes) {
            room = left;
            wanted.push(Download { to: file.path.as_str().into(), file });
        } else {
            omitted = omitted.saturating_add(1);
            omitted_names.push(file.path.to_string());
        }
    }
    let remarks = [
        (omitted > 0).then(|| {
            format!(
                "{}: links, odd names or files past the disk limit",
                some_of(&omitted_names, omitted)
            )
        }),
        (!caches.is_empty())
            .then(|| format!("{}: see `gpumart cp`", Vec::from_iter(caches).join(", "))),
    ];
    for remark in remarks.into_iter().flatten() {
        stages.end();
        note(&facts([("left", format!("not brought back: {remark}"))]));
    }
    if wanted.is_empty() {
        return Ok(Vec::new());
    }
    let bytes = Download::total_bytes(&wanted);
    let bar = stages.begin_bar("fetching", &amount(wanted.len(), bytes), bytes);
    remote.download(&wanted, &terms.limits, out, &bar).await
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
