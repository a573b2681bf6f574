//! Gives a lease its job: the hardware's check, the secrets, the upload, the start and the input.

use std::{cell::Cell, fs, future::pending};

use anyhow::{Context, ensure};
use axum::{body::Bytes, http::Method};
use gpumart_attest::challenge::Inconclusive;
use gpumart_jobs::Entry;
use gpumart_net::clock::format_time;
use gpumart_protocol::api::{LeaseState, LeaseStatus};
use tokio::{fs::File, time::sleep};
use tokio_util::io::InspectReader;

use super::{
    Role,
    data::access_of,
    earlier::ResumeSource,
    supervise::{LeaseRun, PULL_PAUSE},
    work::{Step, Work},
};
use crate::{
    client::{RESTART_TIMEOUT, retry},
    event::Stage,
    examine::examine,
    files::{Manifest, Remote, is_worth_relisting},
    reputation,
    spec::{CheckpointFolder, Input},
    stdio::{self},
    text::{amount, human_bytes, show_finding},
};

/// A lease's files that say that some of a pipe has gone to it, and that all of its input has.
const PIPED: &str = "piped";
const INPUT_SENT: &str = "input-sent";

impl LeaseRun<'_> {
    /// Fills the work folder, starts the job, and sends it its input, as far as that is not done.
    pub(super) async fn feed(&self) -> anyhow::Result<()> {
        let (client, id, record) = (&self.session.client, self.session.id, &self.lease.record);
        let is_held = match &self.rented {
            Some(_) => self.session.sent().is_none(),
            None => self.status(0, None).await?.state == LeaseState::Held,
        };
        if is_held {
            let (work, step) = self.work().context("its command was stopped during the upload")?;
            if work.spec.verify.is_some() {
                let unverified = "the hardware is not verified, and no file or secret was sent";
                self.verify(work).await.context(unverified)?;
            }
            if let Some(secrets) = &step.resolved.withheld {
                let body = Bytes::from(serde_json::to_vec(secrets)?);
                retry(RESTART_TIMEOUT, || client.call(Method::PUT, "/secrets", body.clone()))
                    .await?;
            }
            Box::pin(self.session.attach_volumes(&work.spec, &step.resolved, &self.events)).await?;
            let filled = match self.fill(work, step).await {
                Err(error) if is_worth_relisting(&error) => self.fill(work, step).await?,
                filled => filled?,
            };
            self.session.save_uploaded(&filled, step.resolved.workdir.as_deref())?;
        }
        let work = record.image.as_ref().map_or("compiling".into(), |it| format!("pulling {it}"));
        let work = match record.plan.starts_at {
            Some(at) => format!("reserved from {}", format_time(at)),
            None if self.rented.as_ref().is_some_and(|it| it.was_waiting) => {
                format!("a spot job gives way, and then {work}")
            }
            None => work,
        };
        self.events.begin(Stage::Starting, format!("lease {id}: {work}"));
        if is_held {
            retry(RESTART_TIMEOUT, || client.start()).await?;
        }
        let pulls_now = record.image.is_some() && record.plan.starts_at.is_none();
        if pulls_now && self.follow_pull().await? == LeaseState::Ended {
            pending::<()>().await;
        }
        if let Some(name) = self
            .work()
            .and_then(|(work, _)| work.spec.restarts.as_ref().and(work.spec.name.as_ref()))
        {
            Box::pin(self.session.buyer.lock_volume(name).await?.forget_once_ended()).await;
        }
        // The host must have its URLs before this machine may sleep. A failure is tried again later.
        if let Err(error) = self.plan_snapshots().await {
            tracing::warn!("{error:#}");
        }
        self.has_begun.cancel();
        self.send_input().await
    }

    async fn send_input(&self) -> anyhow::Result<()> {
        let (session, has_pipe) = (&self.session, self.job.journal.header().has_pipe);
        let input = self
            .work()
            .filter(|(_, step)| step.resolved.job.stdin)
            .map(|(work, _)| &work.spec.stdin);
        if (input.is_none() && !self.job.journal.header().has_input)
            || session.read(INPUT_SENT).is_some()
        {
            return Ok(());
        }
        let is_noted = Cell::new(false);
        let note = |read: &[u8]| {
            if has_pipe && !read.is_empty() && !is_noted.replace(true) {
                let _ = session.file(PIPED).map(|it| fs::write(it, ""));
            }
        };
        match input
            .filter(|_| !has_pipe || (self.rented.is_some() && self.job.role != Role::Unattended))
        {
            Some(Input::File(file)) => {
                stdio::send_input(
                    &session.client,
                    InspectReader::new(File::open(file).await?, note),
                )
                .await?
            }
            Some(_) => {
                stdio::send_input(&session.client, InspectReader::new(tokio::io::stdin(), note))
                    .await?
            }
            // A job that took a part of its input for all of it would give a wrong result.
            None if !has_pipe || self.has_piped() => {
                anyhow::bail!("its command was stopped before all of its input was sent")
            }
            None => stdio::send_input(&session.client, tokio::io::empty()).await?,
        }
        Ok(fs::write(session.file(INPUT_SENT)?, "")?)
    }

    fn has_piped(&self) -> bool {
        self.session.read(PIPED).is_some()
    }

    /// Keeps the job from another lease, if this one has used up some of its input.
    pub(super) async fn bar_if_piped(&self) -> anyhow::Result<()> {
        if !self.has_piped() {
            return Ok(());
        }
        let why = "the job cannot resume: its input came from a pipe, and is gone\n  pass it with --stdin FILE";
        self.job.journal.record(Entry::Barred { error: anyhow::anyhow!(why).into() }).await
    }

    async fn verify(&self, work: &Work) -> anyhow::Result<()> {
        let rented = self.rented.as_ref().context("its check was cut off")?;
        self.events.begin(Stage::Checking, "reports, arithmetic and memory");
        let lease = [(rented, &self.session.client)];
        let findings = examine(&lease, self.session.buyer.network()).await;
        if findings.as_ref().is_err_and(|error| !error.is::<Inconclusive>()) {
            reputation::note_failure(&self.session.buyer.config.home, self.session.id);
        }
        let least = work.spec.selection.evidence.max(work.spec.verify);
        for finding in findings? {
            let asked = least.unwrap_or(finding.level);
            ensure!(finding.level >= asked, "it is {}, and not {asked}", finding.level);
            self.events.begin(Stage::Verified, show_finding(&finding));
        }
        Ok(())
    }

    /// Fills the work folder, and returns the entries that are not the job's own outputs.
    async fn fill(
        &self,
        work: &Work,
        Step { scan, resolved, data, .. }: &Step,
    ) -> anyhow::Result<Manifest> {
        let (checkpoint, events) = (self.checkpoint(), &self.events);
        let (client, access) = (&self.session.client, access_of(&self.job.folder));
        let mut uploads =
            data.list(&scan.uploads, self.lease.record.is_in_cluster, &access).await?;
        let mut carried = checkpoint.map(|it| it.add_to(&mut uploads)).unwrap_or_default();
        if let Some(CheckpointFolder(Some(folder))) = &work.spec.checkpoint
            && self.job.restore(self.step, folder, &mut uploads).await?
        {
            let paths = uploads.iter().map(|it| it.entry.path.clone());
            carried.extend(paths.filter(|it| it.below(folder).is_some()));
            self.job.change_history(|history| {
                history
                    .earlier
                    .iter_mut()
                    .for_each(|(path, it)| it.is_carried = carried.contains(path));
            })?;
        }
        let is_first = self.job.journal.read(|job| job.opened().count() == 1);
        let (mut present, mut earlier) = (Manifest::new(), None);
        if let Some(wanted) = work.spec.resume.as_ref().filter(|_| is_first) {
            let earlier = earlier.insert(ResumeSource::find(self.session.buyer, wanted).await?);
            present = earlier
                .take_over(client, &mut uploads, resolved.workdir.as_deref(), events)
                .await?;
        }
        let mut sent = Manifest::new();
        if !uploads.is_empty() {
            let bytes = uploads.iter().map(|it| it.entry.bytes).sum();
            let files = uploads.iter().filter(|it| it.entry.kind.is_file()).count();
            let what = match carried.is_empty() {
                true if uploads.len() > scan.uploads.len() => {
                    format!("{}, with the data", amount(files, bytes))
                }
                true => scan.describe(),
                false => format!("{}, with the checkpoint", amount(files, bytes)),
            };
            let bar = events.begin_transfer(Stage::Uploading, what, bytes);
            let remote = Remote::of(client);
            sent = remote.upload(&uploads, self.session.cache_key, &bar).await?;
            if let had @ 1.. = remote.resumed_bytes() {
                events.notice("cached", format!("the host had {} of it", human_bytes(had)));
            }
        }
        self.session.save_mounts(data, &uploads, &sent)?;
        sent.retain(|path, _| !carried.contains(path));
        // A source may have put its own file in the place of a local one.
        data.sources.is_empty().then(|| scan.remember(&sent));
        if let Some(checkpoint) = checkpoint {
            checkpoint.base.borrow_mut().extend(sent.clone());
            checkpoint.store()?;
            self.job.change_history(|history| {
                history
                    .earlier
                    .values_mut()
                    .for_each(|it| it.is_carried = checkpoint.carries(&it.entry));
            })?;
        }
        if let Some(earlier) = &earlier {
            let left = present.values().filter(|it| !sent.contains_key(&it.path));
            let copied = left.filter_map(|it| Some((it, earlier.source_of(&it.path)?)));
            self.session.save_copied(copied)?;
        }
        present.extend(sent);
        Ok(present)
    }

    async fn follow_pull(&self) -> anyhow::Result<LeaseState> {
        loop {
            let LeaseStatus { state, pull, .. } =
                self.status(1, Some(LeaseState::Starting)).await?;
            if state > LeaseState::Starting {
                return Ok(state);
            }
            if let Some(pull) = pull.filter(|pull| pull.total_bytes > 0) {
                self.events.progress(pull.bytes, pull.total_bytes);
            }
            sleep(PULL_PAUSE).await;
        }
    }
}
