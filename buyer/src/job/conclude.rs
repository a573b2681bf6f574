//! Ends a lease: saves the job's files, and checks the receipt.

use std::path::{Path, PathBuf};

use anyhow::anyhow;
use gpumart_payments::x402::Scheme;
use gpumart_protocol::{Document, EndReason, Receipt, Signed, Terms};
use serde::Serialize;

use super::outputs;
use crate::{
    error::Error,
    event::{Event, Events, Stage},
    files::{FileHistory, Saved},
    session::Session,
};

/// The default folder for outputs, which has a subfolder for each job.
pub const DEFAULT_OUT: &str = "gpumart-out";

/// A lease that was settled. Its JSON is the receipt, with the files that were saved.
#[derive(Debug, Serialize)]
pub struct Finished {
    #[serde(flatten)]
    pub(super) document: Document,
    /// The outputs that were saved.
    pub files: Vec<PathBuf>,
    /// Where two files of one name were both kept: the one that was saved, and the other.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub kept_both: Vec<[PathBuf; 2]>,
    /// The local copy of the job's last state, if it has been kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<PathBuf>,
    #[serde(skip)]
    pub(super) saved: Vec<Saved>,
    /// The leases that the job had before this one.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub earlier: Vec<serde_json::Value>,
    /// The receipt.
    #[serde(skip)]
    pub receipt: Signed<Receipt>,
    /// Whether the job got its upload, and all of its outputs were saved.
    #[serde(skip)]
    pub(super) is_saved: bool,
    /// What failed on the buyer's side, such as saving the files.
    #[serde(skip)]
    pub fault: Option<Error>,
}

impl Finished {
    pub(super) fn with(mut self, fault: Option<anyhow::Error>, events: &Events) -> Self {
        if let Some(error) = fault.map(Error::from) {
            events.send(Event::Fault { error: error.clone() });
            self.fault = Some(error);
        }
        self
    }
}

pub(super) fn default_out(session: &Session<'_>) -> PathBuf {
    format!("{DEFAULT_OUT}/{}", session.id).into()
}

impl Session<'_> {
    /// Saves an ended lease's files while it is being settled.
    pub(super) async fn conclude(
        &self,
        terms: &Terms,
        out: &Path,
        history: FileHistory,
        events: &Events,
    ) -> anyhow::Result<Finished> {
        let how = match self.buyer.rail.method(Scheme::BatchSettlement).moves_money() {
            false => "the charge is counted",
            true => "the charge is claimed, and the rest refunded",
        };
        events.begin(Stage::Settling, how);
        let saving = outputs::save(self, terms, out, history, events);
        let (receipt, outputs) = tokio::join!(self.finish(), saving);

        let trimmed = || anyhow!("the host had deleted some of the job's files to make room");
        let unsaved = format!(
            "cannot save the job's files (`gpumart attach {} --out DIR` tries again)",
            self.id
        );
        let (saved, is_saved, fault) = match outputs {
            Ok(it) => (it.saved, it.is_whole, it.were_trimmed.then(trimmed)),
            Err(fault) => (Vec::new(), false, Some(fault.context(unsaved))),
        };
        let files = Vec::from_iter(saved.iter().map(|it| out.join(&it.at)));
        let both = |it: &Saved| Some([out.join(&it.at), out.join(it.other.as_ref()?)]);
        let kept_both = Vec::from_iter(saved.iter().filter_map(both));
        events.send(Event::Ended {
            receipt: receipt.as_ref().ok().map(Signed::document),
            files: files.clone(),
            kept_both: kept_both.clone(),
        });
        let (receipt, plan) = (receipt?, self.buyer.reload(self.id).await?.record.plan);
        if receipt.end_reason == EndReason::TimeLimit && plan.is_bound_by_budget() {
            let budget = plan.budget;
            events.say(format!("The budget of {budget} USDC bought no more time: see --budget."));
        }
        let finished = Finished {
            document: receipt.document(),
            files,
            kept_both,
            checkpoint: None,
            saved,
            earlier: Vec::new(),
            receipt,
            is_saved,
            fault: None,
        };
        Ok(finished.with(fault, events))
    }
}
