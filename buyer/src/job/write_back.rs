//! Writes what a job changes in a bucket's mount back to that bucket, while it runs and at its end.
//!
//! An object is deleted only if this job made it, so a job that tidies up erases no data set.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    time::Duration,
};

use anyhow::{Context, ensure};
use gpumart_protocol::{
    LeaseId, MIB, Terms, WorkPath,
    api::FileEntry,
    checkpoint::{is_log, not_in},
};
use gpumart_storage::Bucket;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::{
    data::{Data, DataSource},
    journal::Journal,
};
use crate::{
    buyer::Buyer,
    event::ByteCounter,
    files::{Content, Manifest, Remote, Upload, manifest, write_durably},
    session::Session,
};

/// A lease's file with its [`Mount`]s.
const MOUNTS: &str = "mounts.json";
/// How long a file must stay unchanged to count as written.
const QUIET_TIME: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
struct Mount {
    url: String,
    root: WorkPath,
    /// The files that the bucket has as the host does, by their paths from the root.
    synced: Manifest,
    /// The objects that this lease has made.
    made: BTreeSet<WorkPath>,
    /// The other names that may be objects of the user's.
    spared: BTreeSet<WorkPath>,
}

fn load(buyer: &Buyer, lease: LeaseId) -> anyhow::Result<Vec<Mount>> {
    match fs::read(buyer.file(lease, MOUNTS)?) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(Vec::new()),
        text => serde_json::from_slice(&text?).context("the list of the lease's mounts is damaged"),
    }
}

impl Session<'_> {
    /// Notes what a lease's mounts began with. Local files go to a bucket only if they are its source.
    pub(super) fn save_mounts(
        &self,
        data: &Data,
        uploads: &[Upload],
        sent: &Manifest,
    ) -> anyhow::Result<()> {
        let mount = |source: &DataSource| {
            let mut mount = Mount {
                url: source.url.clone(),
                root: source.upload.clone(),
                synced: Manifest::new(),
                made: [].into(),
                spared: [].into(),
            };
            for Upload { entry, content, .. } in uploads.iter().filter(|it| it.entry.kind.is_file())
            {
                let Some(path): Option<WorkPath> =
                    entry.path.below(&mount.root).and_then(|it| it.parse().ok())
                else {
                    continue;
                };
                if source.has_local_files && matches!(content, Content::Local(_)) {
                    mount.spared.insert(path);
                } else {
                    let entry = sent.get(&entry.path).unwrap_or(entry).clone();
                    mount.synced.insert(path.clone(), FileEntry { path, ..entry });
                }
            }
            mount
        };
        let all = Vec::from_iter(data.sources.iter().filter(|it| it.writes_back).map(mount));
        if all.is_empty() { Ok(()) } else { write_durably(&self.file(MOUNTS)?, &all) }
    }

    /// The folders whose files go to their buckets, and so are no outputs.
    pub(super) fn written_back(&self) -> anyhow::Result<Vec<WorkPath>> {
        Ok(load(self.buyer, self.id)?.into_iter().map(|it| it.root).collect())
    }

    /// Sends each file that has changed and is now still. At the lease's end, that must be all, and
    /// contents are compared as well as times.
    pub(super) async fn write_back(&self, terms: &Terms, has_ended: bool) -> anyhow::Result<()> {
        let mut mounts = load(self.buyer, self.id)?;
        let roots = Vec::from_iter(mounts.iter().map(|it| it.root.clone()));
        let mut result = Ok(());
        for at in 0..mounts.len() {
            let mount = &mut mounts[at];
            let written = self.write_mount(mount, &roots, terms, has_ended).await;
            match written.with_context(|| format!("cannot write back to {}", mount.url)) {
                Ok(true) => write_durably(&self.file(MOUNTS)?, &mounts)?,
                written => result = result.and(written.map(drop)),
            }
        }
        result
    }

    /// Returns whether anything was done.
    async fn write_mount(
        &self,
        mount: &mut Mount,
        roots: &[WorkPath],
        terms: &Terms,
        has_ended: bool,
    ) -> anyhow::Result<bool> {
        let (remote, root) = (Remote::of(&self.client), &mount.root.clone());
        let inner =
            Vec::from_iter(roots.iter().filter_map(|it| it.below(root)?.parse::<WorkPath>().ok()));
        let list = async || {
            let Some(listing) = remote.list_root(root, has_ended).await? else { return Ok(None) };
            ensure!(!listing.trimmed, "the host has deleted some of the job's files to make room");
            let is_own = |it: &FileEntry| {
                it.kind.is_file() && inner.iter().all(|other| it.path.below(other).is_none())
            };
            Ok(Some(manifest(listing.files.into_iter().filter(is_own))))
        };
        let Some(now) = list().await? else { return Ok(false) };
        let is_new =
            |it: &&FileEntry| !mount.synced.get(&it.path).is_some_and(|old| old.has_content_of(it));
        let mut changed =
            Vec::from_iter(now.values().filter(is_new).map(|it| (it.clone(), it.path.to_string())));
        let gone = Vec::from_iter(mount.synced.keys().filter(|it| !now.contains_key(*it)).cloned());
        if changed.is_empty() && gone.is_empty() {
            return Ok(false);
        }
        let mut moving = BTreeMap::new();
        if !has_ended {
            sleep(QUIET_TIME).await;
            let later = list().await?.unwrap_or_default();
            moving = manifest(not_in(&now, &later).chain(not_in(&later, &now)).cloned());
            changed.retain(|(it, _)| is_log(&it.path) || !moving.contains_key(&it.path));
        }
        let bytes = changed.iter().fold(0_u64, |all, it| all.saturating_add(it.0.bytes));
        ensure!(
            bytes / MIB <= terms.limits.disk_mib.saturating_mul(2),
            "the host lists more than the lease's disk"
        );

        let bucket = Bucket::open(&mount.url.parse()?, &self.access().await?).await?;
        let are_sent =
            remote.export(Some(root), &changed, &bucket, &ByteCounter::default()).await?;
        let is_complete = moving.is_empty() && !are_sent.contains(&false);
        ensure!(is_complete || !has_ended, "the host did not send some of the files");
        for ((file, _), _) in changed.into_iter().zip(are_sent).filter(|(_, is_sent)| *is_sent) {
            let is_new = mount.synced.insert(file.path.clone(), file.clone()).is_none();
            if is_new && !mount.spared.contains(&file.path) {
                mount.made.insert(file.path);
            }
        }
        // An old save goes only once the one that replaces it is there.
        if is_complete && !gone.is_empty() {
            let made = &self.made_by_job(mount).await?;
            bucket.delete(gone.iter().filter(|it| made.contains(it)).map(WorkPath::as_str)).await?;
            gone.iter().for_each(|path| _ = (mount.synced.remove(path), mount.made.remove(path)));
            mount.spared.extend(gone.into_iter().filter(|it| !made.contains(it)));
        }
        Ok(true)
    }

    /// The objects of a mount that this lease or an earlier one of its job has made.
    async fn made_by_job(&self, mount: &Mount) -> anyhow::Result<BTreeSet<WorkPath>> {
        let (job, mut made) = (self.buyer.reload(self.id).await?.record.job, mount.made.clone());
        let Some(journal) = Journal::find(self.buyer, &job.unwrap_or_default()).await? else {
            return Ok(made);
        };
        for lease in journal.read(|job| Vec::from_iter(job.opened().map(|it| it.id))) {
            made.extend(
                load(self.buyer, lease)?
                    .into_iter()
                    .filter(|it| it.url == mount.url)
                    .flat_map(|it| it.made),
            );
        }
        Ok(made)
    }
}
