//! Ends a lease: saves the job's files, and checks the receipt.

use std::{
    cell::Cell,
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow, bail};
use axum::{body::Bytes, http::Method};
use gpumart_jobs::{Concluded, Error, JobState, LeaseEnd, LeaseOutcome};
use gpumart_net::{clock, replace_file};
use gpumart_payments::{ChainError, LedgerError, x402::Scheme};
use gpumart_protocol::{Document, EndReason, LeaseId, Receipt, Signed, Terms, printable};
use serde::{Deserialize, Serialize};

use super::{HISTORY, JobRun, Role, outputs, supervise::LeaseRun};
use crate::{
    buyer::Buyer,
    client::{SHORT_TIMEOUT, within},
    event::{Event, Events, Stage},
    files::{EarlierOutput, FileHistory, Saved, manifest, write_durably},
    reputation,
    session::Session,
    stdio,
};

/// A lease's files with what was saved of it, and with its log.
pub(super) const SAVED: &str = "saved.json";
const LOG: &str = "output";
/// A lease's file with the time at which its outputs were saved.
pub(crate) const FETCHED: &str = "fetched";
/// A longer log stays on its host only.
const MAX_LOG_BYTES: u64 = 16 << 20;
/// How often an unattended job's outputs are tried for while their provider answers.
const SAVE_TRIES: u32 = 8;

/// The file with a lease's log in frames, if the engine has saved it.
pub(super) fn saved_log(buyer: &Buyer, lease: LeaseId) -> Option<PathBuf> {
    buyer.file(lease, LOG).ok().filter(|it| it.exists())
}

/// A lease that was settled. Its JSON is the receipt, with the files that were saved.
#[derive(Debug, Serialize)]
pub struct Finished {
    #[serde(flatten)]
    pub(super) document: Document,
    /// The id of its job.
    pub job: Option<String>,
    /// The outputs that were saved.
    pub files: Vec<PathBuf>,
    /// Where two files of one name were both kept: the one that was saved, and the other.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub kept_both: Vec<[PathBuf; 2]>,
    /// The local copy of the job's last state, if it has been kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<PathBuf>,
    /// The leases that the job had before this one.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub earlier: Vec<serde_json::Value>,
    /// The receipt.
    #[serde(skip)]
    pub receipt: Signed<Receipt>,
    /// What failed on the buyer's side, such as saving the files.
    #[serde(skip)]
    pub fault: Option<Error>,
}

/// What was saved of a lease, with paths relative to the folder of its outputs.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct SavedFiles {
    pub(super) files: Vec<PathBuf>,
    kept_both: Vec<[PathBuf; 2]>,
    /// A line for each kind of file that was not brought back.
    pub(super) left: Vec<String>,
}

impl SavedFiles {
    pub(super) fn load(path: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(path).ok()?).ok()
    }

    pub(super) fn finished(
        &self,
        receipt: Signed<Receipt>,
        out: &Path,
        fault: Option<Error>,
    ) -> Finished {
        Finished {
            document: receipt.document(),
            job: None,
            files: self.files.iter().map(|it| out.join(it)).collect(),
            kept_both: self
                .kept_both
                .iter()
                .map(|both| both.each_ref().map(|it| out.join(it)))
                .collect(),
            checkpoint: None,
            earlier: Vec::new(),
            receipt,
            fault,
        }
    }
}

impl Finished {
    pub(super) fn report(&self, events: &Events) {
        let (files, kept_both) = (self.files.clone(), self.kept_both.clone());
        events.send(Event::Ended { receipt: Some(self.document.clone()), files, kept_both });
        self.fault.clone().into_iter().for_each(|error| events.send(Event::Fault { error }));
    }
}

/// An ended lease's outputs and its receipt, either of which may have failed.
pub(super) struct Conclusion {
    pub(super) receipt: anyhow::Result<Signed<Receipt>>,
    pub(super) files: SavedFiles,
    saved: Vec<Saved>,
    /// Whether the job got its upload, and all of its outputs were saved.
    is_whole: bool,
    /// Why the outputs are not saved, and whether another try could save them.
    pub(super) fault: Option<(anyhow::Error, bool)>,
}

impl Conclusion {
    /// Reports the lease's end, and gives its result.
    pub(super) fn finish(
        self,
        out: &Path,
        fault: Option<anyhow::Error>,
        events: &Events,
    ) -> anyhow::Result<Finished> {
        let own = self.fault.map(|(error, _)| Error::from(error));
        let receipt = self.receipt.inspect_err(|_| {
            let files = self.files.files.iter().map(|it| out.join(it)).collect();
            events.send(Event::Ended { receipt: None, files, kept_both: Vec::new() });
        })?;
        let mut finished = self.files.finished(receipt, out, own);
        finished.report(events);
        if let Some(error) = fault.map(Error::from) {
            events.send(Event::Fault { error: error.clone() });
            finished.fault = Some(error);
        }
        Ok(finished)
    }
}

impl Session<'_> {
    /// Saves an ended lease's files in `out`, if there is one, while the lease is being settled.
    pub(super) async fn conclude(
        &self,
        terms: &Terms,
        out: Option<&Path>,
        history: FileHistory,
        events: &Events,
    ) -> Conclusion {
        let how = match self.buyer.rail.method(Scheme::BatchSettlement).moves_money() {
            false => "the charge is counted",
            true => "the charge is claimed, and the rest refunded",
        };
        events.begin(Stage::Settling, how);
        let saving = async {
            let written =
                if self.sent().is_some() { self.write_back(terms, true).await } else { Ok(()) };
            let Some(out) = out else { return Ok((Default::default(), written)) };
            let outputs = outputs::save(self, terms, out, history, events).await?;
            if outputs.is_whole && !outputs.matched_nothing && written.is_ok() {
                self.mark_fetched().await;
            }
            anyhow::Ok((outputs, written))
        };
        let (receipt, outputs) = tokio::join!(self.finish(), saving);
        let unsaved = format!(
            "cannot save the job's files (`gpumart attach {} --out DIR` tries again)",
            self.id
        );
        let (outputs, fault) = match outputs {
            Ok((it, Err(fault))) => {
                let id = self.id;
                let how = format!(
                    "a mount is not all saved (`gpumart attach {id}` tries again, and `cp` fetches it)"
                );
                (it, Some((fault.context(how), true)))
            }
            Ok((it, _)) if it.were_trimmed => (
                it,
                Some((anyhow!("the host had deleted some of the job's files to make room"), false)),
            ),
            Ok((it, _)) => (it, None),
            Err(fault) => (Default::default(), Some((fault.context(unsaved), true))),
        };
        let files = SavedFiles {
            files: outputs.saved.iter().map(|it| it.at.clone()).collect(),
            kept_both: outputs
                .saved
                .iter()
                .filter_map(|it| Some([it.at.clone(), it.other.clone()?]))
                .collect(),
            left: outputs.left,
        };
        Conclusion { receipt, files, saved: outputs.saved, is_whole: outputs.is_whole, fault }
    }

    /// Lets the host delete the lease's files after a day. If this fails, they only stay longer.
    pub(super) async fn mark_fetched(&self) {
        let _ =
            within(SHORT_TIMEOUT, self.client.call(Method::POST, "/fetched", Bytes::new())).await;
        let _ = self.file(FETCHED).map(|it| fs::write(it, clock::now().to_string()));
    }

    /// Keeps a copy of the log, since nobody may read it before its host deletes it.
    async fn save_log(&self) -> anyhow::Result<()> {
        let (path, offset) = (self.file(LOG)?, Cell::new(0));
        let mut draft = tempfile::NamedTempFile::new_in(path.with_file_name(""))?;
        let write = async |frame: gpumart_protocol::log::Frame| match offset.get() > MAX_LOG_BYTES {
            true => Err(io::ErrorKind::FileTooLarge.into()),
            false => draft.write_all(&frame.encode()),
        };
        stdio::read_log(&self.client, &offset, false, SHORT_TIMEOUT, write).await?;
        Ok(draft.persist(path).map(drop)?)
    }
}

impl JobRun<'_> {
    pub(super) fn change_history(
        &self,
        change: impl FnOnce(&mut FileHistory),
    ) -> anyhow::Result<()> {
        let mut history = self.history.borrow_mut();
        let was_empty = history.earlier.is_empty();
        change(&mut history);
        if (was_empty && history.earlier.is_empty()) || !self.journal.header().rules.is_captured {
            return Ok(());
        }
        write_durably(&self.folder.join(HISTORY), &*history)
    }

    /// The folder of the job's outputs, if it saves any.
    pub(super) fn out(&self) -> Option<PathBuf> {
        self.journal.read(|job| self.out.as_ref()?.of(self.journal.id(), job))
    }
}

impl LeaseRun<'_> {
    pub(super) async fn conclude(&self) -> anyhow::Result<Concluded> {
        let (job, session, id) = (self.job, &self.session, self.session.id);
        let (header, checkpoint) = (job.journal.header(), self.checkpoint());
        // A sweep's outputs have been saved task by task.
        let out = job
            .out()
            .filter(|_| header.rules.sweep.is_none())
            .map(|it| header.task_out(&it, self.step as u32));
        let sent = checkpoint.map(|it| it.base.borrow().clone()).unwrap_or_default();
        let copy = checkpoint.and_then(|it| it.root());
        let history = FileHistory { sent, checkpoint: copy, ..job.history.borrow().clone() };
        let mut ended = session.conclude(&self.terms, out.as_deref(), history, &self.events).await;

        if job.role == Role::Unattended
            && let Some((error, _)) = ended.fault.take_if(|(_, may_mend)| *may_mend)
        {
            let tries = job.unsaved.get().filter(|it| it.0 == id).map_or(1, |it| it.1 + 1);
            if !self.answers().await {
                return Err(error);
            } else if tries < SAVE_TRIES {
                job.unsaved.set(Some((id, tries)));
                return Err(error);
            }
            ended.fault = Some((error, true));
        }
        if let Err(error) = &ended.receipt
            && (error.is::<ChainError>() || error.is::<LedgerError>() || !self.answers().await)
        {
            bail!("lease {id} has no receipt yet: {error:#}");
        }
        if out.is_some() && ended.fault.is_none() {
            replace_file(&session.file(SAVED)?, serde_json::to_vec(&ended.files)?)
                .context("cannot list the saved files")?;
        }
        // A replica's log is wanted only if it has failed.
        let has_failed = |job: &JobState| {
            let Some(service) = &job.service else { return false };
            job.replicas().any(|it| it.id == id)
                || service.failure.as_ref().is_some_and(|it| it.lease == id)
        };
        if job.role == Role::Unattended && (out.is_some() || job.journal.read(has_failed)) {
            let _ = session.save_log().await;
        }
        let (saved, is_whole) = (std::mem::take(&mut ended.saved), ended.is_whole);
        // An upload that fails because the lease was cut short is no fault of its own.
        let was_cut = ended.receipt.as_ref().is_ok_and(|it| {
            it.end_reason.is_providers_fault()
                || matches!(it.end_reason, EndReason::Unpaid | EndReason::Abandoned)
        });
        let fault = self.fault.take().filter(|_| !was_cut);
        // A trial's receipt is shown as a row of the comparison.
        let is_trial = job.narrowed.is_some();
        let events = if is_trial { &Events::muted() } else { &self.events };
        let Finished { receipt, fault, .. } =
            match ended.finish(out.as_deref().unwrap_or(Path::new("")), fault, events) {
                Ok(finished) => finished,
                Err(error) => return Ok(Concluded::Disputed(error.into())),
            };
        let Receipt { exit_code, seconds, charged, .. } = *receipt;
        let (reason, detail) =
            (receipt.end_reason.clone(), receipt.detail.as_deref().map(printable));
        let end = LeaseEnd { reason, exit_code, seconds, charged, fault, detail };
        let plan = job.journal.read(|job| job.lease(id).map(|it| it.plan));
        if let Some(plan) = plan
            .filter(|it| !is_trial && end.reason == EndReason::TimeLimit && it.is_bound_by_budget())
        {
            self.events.say(format!(
                "The budget of {} USDC bought no more time: see --budget.",
                plan.budget
            ));
        }
        match header.rules.sweep {
            Some(_)
                if job.journal.read(|job| job.lease(id).is_some_and(|it| it.running.is_none())) =>
            {
                session.mark_fetched().await
            }
            Some(_) => {}
            None if job.service.is_some() => session.mark_fetched().await,
            None => self.carry_over(&end, out.as_deref(), &saved, is_whole).await?,
        }
        Ok(Concluded::Ended(end))
    }

    /// Keeps what the job's next lease will need, or else drops what its outputs make needless.
    async fn carry_over(
        &self,
        end: &LeaseEnd,
        out: Option<&Path>,
        saved: &[Saved],
        is_whole: bool,
    ) -> anyhow::Result<()> {
        let (job, id, checkpoint) = (self.job, self.session.id, self.checkpoint());
        if !job.journal.read(|job| job.goes_on_after(id, end, clock::now())) {
            if let Some(checkpoint) = checkpoint.filter(|_| is_whole) {
                // A job that failed may have left less state than the checkpoint has.
                match end.exit_code {
                    Some(0) => checkpoint.discard(),
                    _ => checkpoint
                        .discard_if_among(&manifest(saved.iter().map(|it| it.entry.clone()))),
                }
                checkpoint.store()?;
            }
            return job.change_history(|history| history.earlier.clear());
        }
        if let Some(checkpoint) = checkpoint.filter(|_| end.seconds > 0)
            && let Err(error) = checkpoint.pull(&self.session, &self.terms.limits, out).await
        {
            tracing::warn!("the job's last state was not fetched: {error:#}");
        }
        // A pod takes no last copy.
        if end.seconds > 0
            && !self.lease.record.is_in_cluster
            && let Err(error) = self.plan_snapshots().await
        {
            tracing::warn!("the job's last state was not saved: {error:#}");
        }
        job.change_history(|history| {
            for Saved { entry, .. } in
                saved.iter().filter(|it| it.at == Path::new(it.entry.path.as_str()))
            {
                let earlier = EarlierOutput { entry: entry.clone(), lease: id, is_carried: false };
                history.earlier.insert(entry.path.clone(), earlier);
            }
        })?;
        self.bar_if_piped().await
    }

    /// Gives up on a lease. All that was signed to it counts as spent, until the chain says less.
    pub(super) async fn abandon(&self, why: &Error) -> anyhow::Result<LeaseOutcome> {
        let (buyer, id, journal) = (self.job.buyer, self.session.id, &self.job.journal);
        let mut lease = buyer.reload(id).await?;
        let signed = lease.channel.signed();
        let deposited = if lease.record.plan.is_kept {
            lease.channel.authorized().min(lease.record.plan.budget)
        } else {
            signed
        };
        // The rest of the budget goes to the next lease, even if this one comes back.
        if !lease.is_final() {
            lease.record.plan.stop_at(signed);
            buyer.store(&lease).await?;
        }
        self.bar_if_piped().await?;
        if !journal.read(|job| job.is_stopping()) {
            reputation::note_failure(&buyer.config.home, id);
            let cause = why.message.rsplit(": ").next().unwrap_or_default();
            self.job.events.notice("lost", format!("lease {id}: {cause}"));
            self.job.events.notice(
                "",
                format!("it may cost {signed} USDC; the rest of its deposit is taken back"),
            );
        }
        let passed_s = clock::now().saturating_sub(lease.opened_at);
        let ran_s = passed_s.saturating_sub(journal.header().patience_s.unwrap_or(0));
        Ok(LeaseOutcome { signed, deposited, seconds: ran_s })
    }
}
