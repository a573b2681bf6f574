//! Keeps a job's checkpoint in a bucket, at `PLACE/JOB/LEASE`, where its host writes it.
//!
//! Each lease has a folder of its own, since a host that was given up may still be writing.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, bail};
use axum::http::Method;
use gpumart_jobs::JobStatus;
use gpumart_protocol::{LeaseId, WorkPath, checkpoint::SnapshotStatus, printable};
use gpumart_storage::{Bucket, checkpoint};

use super::{JobRun, data::access_of};
use crate::{
    files::{Remote, Upload},
    session::Session,
};

/// How long a host's URLs last: as long as a keeper's deposit, or a short while if there is none.
const KEPT_URL_TIME: Duration = Duration::from_secs(13 * 3600);
const URL_TIME: Duration = Duration::from_secs(2 * 3600);
pub(super) const RENEW_EVERY: Duration = Duration::from_secs(15 * 60);

impl JobRun<'_> {
    /// The job's folder in the bucket, if that is where its checkpoint is.
    async fn checkpoint_bucket(&self) -> anyhow::Result<Option<Bucket>> {
        let Some(url) = &self.journal.header().checkpoint_to else { return Ok(None) };
        Bucket::open(&url.parse()?, &access_of(&self.folder))
            .await?
            .join(self.journal.id())
            .map(Some)
    }

    /// The leases of a step, newest first.
    fn leases_of(&self, step: usize) -> Vec<LeaseId> {
        self.journal
            .read(|job| job.opened().rev().filter(|it| it.step == step).map(|it| it.id).collect())
    }

    /// Puts the newest checkpoint in the place of what `uploads` has in its folder, if there is one.
    pub(super) async fn restore(
        &self,
        step: usize,
        folder: &WorkPath,
        uploads: &mut Vec<Upload>,
    ) -> anyhow::Result<bool> {
        let Some(bucket) = self.checkpoint_bucket().await? else { return Ok(false) };
        let mut leases = self.leases_of(step).into_iter();
        while let Some(lease) = leases.next() {
            let Some(listed) =
                checkpoint::list(&Arc::new(bucket.join(&lease.to_string())?), folder).await?
            else {
                continue;
            };
            uploads.retain(|it| it.entry.path.below(folder).is_none_or(str::is_empty));
            uploads.extend(listed.into_iter().map(Upload::from));
            // One older checkpoint stays, in case this one is a save that was cut short.
            for older in leases.skip(1).take(2) {
                let _ = checkpoint::delete(&bucket.join(&older.to_string())?).await;
            }
            return Ok(true);
        }
        Ok(false)
    }

    /// Deletes the checkpoints of a job that has succeeded. For any other, returns the newest.
    pub(super) async fn wrap_up_bucket(&self) -> anyhow::Result<Option<PathBuf>> {
        let Some(bucket) = self.checkpoint_bucket().await? else { return Ok(None) };
        let (status, last) =
            self.journal.read(|job| (job.status(), job.opened().next_back().map(|it| it.step)));
        if status == JobStatus::Succeeded {
            return checkpoint::delete(&bucket).await.map(|()| None);
        }
        for lease in self.leases_of(last.unwrap_or(0)) {
            let place = bucket.join(&lease.to_string())?;
            if checkpoint::exists(&place).await? {
                self.events.notice(
                    "kept",
                    format!("the last checkpoint: `gpumart cp {place} DIR` fetches it"),
                );
                return Ok(Some(place.to_string().into()));
            }
        }
        Ok(None)
    }

    /// Gives the host newly signed URLs. If the lease has ended, the host then takes its last copy.
    pub(super) async fn plan_snapshots(
        &self,
        session: &Session<'_>,
        is_kept: bool,
    ) -> anyhow::Result<()> {
        let (Some(bucket), Some(work)) = (self.checkpoint_bucket().await?, self.work) else {
            return Ok(());
        };
        let folder = work
            .spec
            .checkpoint
            .clone()
            .and_then(|it| it.0)
            .context("the checkpoint has no folder")?;
        let time = if is_kept { KEPT_URL_TIME } else { URL_TIME };
        let place = bucket.join(&session.id.to_string())?;
        let plan = checkpoint::plan(&place, folder, work.spec.checkpoint_every(), time).await?;
        let (remote, body) = (Remote::of(&session.client), serde_json::to_vec(&plan)?);
        match remote.slow_call(Method::PUT, "/snapshots", body.into()).await? {
            SnapshotStatus { failure: Some(why) } => {
                bail!("no checkpoint was written to {place}: {}", printable(&why))
            }
            SnapshotStatus { failure: None } => Ok(()),
        }
    }
}
