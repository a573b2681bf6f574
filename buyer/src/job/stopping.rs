//! Stops a box into a volume of its name, and starts it from there.

use std::{fs, sync::Arc, time::Duration};

use anyhow::{Context, bail, ensure};
use axum::{body::Bytes, http::Method};
use gpumart_jobs::ErrorKind;
use gpumart_protocol::{Job, Label, MIB, Usdc, printable, volume::SavedDisk};

use super::{journal::Journal, view::JobResult, work::Work};
use crate::{
    buyer::Buyer,
    event::{Event, Events, Stage},
    files::Remote,
    handle::Handle,
    session::Session,
    spec::{JobSpec, StoppedBox},
    volumes::{Offered, VolumeLimits, VolumeView},
};

/// The file in a box's folder with the spec that would start it again.
pub(super) const SETTINGS: &str = "box.json";
/// What a volume has beyond the disk that was measured.
const SPARE_MIB: u64 = 16;

impl Work {
    /// The spec that starts this box again: with no command, and no upload.
    pub(super) fn settings(&self) -> JobSpec {
        let (spec, step) = (&self.spec, &self.steps[0]);
        let mut job = Job { command: Vec::new(), args: Vec::new(), ..step.resolved.job.clone() };
        if let Some(withheld) = step.resolved.withheld.clone() {
            (job.env, job.secrets, job.registry) =
                (withheld.env, withheld.secrets, withheld.registry);
        }
        let hardware = step
            .search
            .demands
            .iter()
            .map(|it| (it.query.to_string(), it.count, it.limit))
            .collect();
        JobSpec {
            mode: spec.mode,
            labels: spec.labels_with(&step.resolved),
            budget: spec.budget,
            time: spec.time,
            verify: spec.verify,
            selection: spec.selection.clone(),
            bid: spec.bid,
            offline: spec.offline,
            no_image_check: spec.no_image_check,
            no_keeper: spec.no_keeper,
            notify: spec.notify.clone(),
            restarts: Some(StoppedBox {
                job,
                volumes: step.resolved.file.volumes.clone(),
                hardware,
                bytes: 0,
            }),
            ..JobSpec::default()
        }
    }
}

impl Buyer {
    /// Ends a box, and keeps its disk in a volume of its name. If that fails, the box stays up.
    pub fn stop(self: &Arc<Self>, wanted: String, limits: VolumeLimits) -> Handle<VolumeView> {
        let buyer = self.clone();
        Handle::spawn(async move |events, stopper| {
            let session = buyer.connect_running(&wanted).await?;
            let (lease, id) = (buyer.reload(session.id).await?, session.id.to_string());
            let journal = Journal::find(&buyer, &lease.record.job.unwrap_or_default()).await?;
            let journal = journal
                .filter(|it| it.header().rules.is_box)
                .context("only a box, which `rent` makes, can be stopped")?;
            let text = fs::read(buyer.job_folder(journal.id())?.join(SETTINGS)).ok();
            let spec = text.and_then(|it| serde_json::from_slice::<JobSpec>(&it).ok());
            let mut spec =
                spec.context("an older gpumart rented this box, and kept none of its settings")?;
            ensure!(
                session.written_back()?.is_empty(),
                "a box that writes back to a bucket cannot be stopped"
            );

            let name = journal.row.name.clone().unwrap_or(format!("box-{id:.8}"));
            let mut volume = buyer.lock_volume(&name).await?;
            volume.tend(&events).await?;
            let is_again = volume.record.lease.is_some() && volume.record.stopped.is_some();
            ensure!(!is_again, "`{}` has just been stopped or started", printable(&name));
            ensure!(volume.record.lease.is_none(), "a volume is named `{}` too", printable(&name));
            let offered =
                Offered::at(&buyer, lease.record.provider).await.context("cannot stop the box")?;
            ensure!(
                offered.storage.keeps_boxes,
                "cannot stop the box: its host keeps no boxes' disks"
            );
            offered.check(1, limits, buyer.free().await?).context("cannot stop the box")?;

            stopper.commit();
            let keep = async {
                let saved = stopper.until_stopped(session.save_disk(&events)).await;
                let SavedDisk { bytes, digest, .. } =
                    saved.ok_or_else(|| ErrorKind::Stopped.because("interrupted"))??;
                if let Some((stopped, image)) = spec.restarts.as_mut().zip(lease.record.image) {
                    let pinned =
                        digest.and_then(|it| format!("{}@{it}", image.repository()).parse().ok());
                    (stopped.job.image, stopped.bytes) = (Some(pinned.unwrap_or(image)), bytes);
                }
                spec.name = Some(Label::lossy(&name));
                (volume.record.limits, volume.record.stopped) = (limits, Some(spec));
                volume
                    .create(
                        &offered,
                        bytes.div_ceil(MIB).saturating_add(SPARE_MIB),
                        Some(session.id),
                        &events,
                    )
                    .await
            };
            keep.await.context("the box is still up, though its processes have been ended")?;
            session.cancel()?;
            buyer.revive_engine().await?;
            buyer.end(journal.id()).await?;
            let receipt = buyer.receipt(&buyer.reload(session.id).await?);
            events.send(Event::Ended { receipt, files: Vec::new(), kept_both: Vec::new() });
            volume.fill().await.with_context(|| format!("its disk is not in its volume yet; `gpumart cp {id}: DIR` fetches its work folder"))?;
            session.mark_fetched().await;
            volume.report(&events).await
        })
    }

    /// Starts a stopped box: on its host, or on another if that is busy and there is no `wait`.
    pub fn start(
        self: &Arc<Self>,
        name: &str,
        budget: Option<Usdc>,
        [time, wait]: [Option<Duration>; 2],
    ) -> anyhow::Result<Handle<JobResult>> {
        let spec =
            self.config.volume(name)?.and_then(|it| it.stopped.filter(|_| it.lease.is_some()));
        let Some(spec) = spec else {
            bail!("you have no stopped box `{}`\n  `gpumart volumes` lists them", printable(name))
        };
        Ok(self.submit(JobSpec {
            budget: budget.unwrap_or(spec.budget),
            time: time.or(spec.time),
            wait,
            ..spec
        }))
    }
}

impl Session<'_> {
    async fn save_disk(&self, events: &Events) -> anyhow::Result<SavedDisk> {
        events.begin(
            Stage::Saving,
            "its processes are ended, and its changes to its image are saved",
        );
        match Remote::of(&self.client).slow_call(Method::POST, "/save", Bytes::new()).await? {
            SavedDisk { failure: Some(why), .. } => {
                bail!("cannot save its disk: {}", printable(&why))
            }
            saved => Ok(saved),
        }
    }
}
