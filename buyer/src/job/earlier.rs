//! Implements `--resume`: takes over an ended lease's work folder, and syncs local changes to it.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use axum::{body::Bytes, http::Method};
use gpumart_jobfile::MOUNTS;
use gpumart_protocol::{
    PeerKey, WorkPath,
    api::{FileEntry, FileKind, LeaseState, TakeWork},
};

use crate::{
    buyer::Buyer,
    client::{LeaseClient, RESTART_TIMEOUT, SHORT_TIMEOUT, retry},
    event::{Events, Stage},
    files::{Manifest, Remote, Upload, manifest, parents},
    text::remark,
};

pub(super) struct ResumeSource {
    pub(super) provider: PeerKey,
    pub(super) bytes: u64,
    take: TakeWork,
    sent: Manifest,
    /// The local folder that the earlier lease was run from.
    workdir: Option<PathBuf>,
    /// The local source of each entry that `cp` sent to it.
    copied: BTreeMap<WorkPath, PathBuf>,
}

impl ResumeSource {
    pub(super) async fn find(buyer: &Buyer, wanted: &str) -> anyhow::Result<Self> {
        let (lease, session) = buyer.connect(wanted).await?;
        let (id, client) = (session.id, &session.client);
        let state = retry(SHORT_TIMEOUT, || client.status(0, None)).await?.state;
        let has_ended = state == LeaseState::Ended;
        ensure!(has_ended, "lease {id} has not ended\n  end it with `gpumart down {id}`");
        let cannot = || format!("cannot resume lease {id}");
        let kept = Remote::of(client).list(None).await.with_context(cannot)?.unwrap_or_default();
        let why =
            "its host has deleted some of its files to make room; `gpumart cp` fetches the rest";
        ensure!(!kept.trimmed, "{}: {why}", cannot());
        let copied = session.copied().into_iter().map(|(entry, source)| (entry.path, source));
        Ok(Self {
            provider: lease.record.provider,
            bytes: kept.files.iter().fold(0, |total, file| total.saturating_add(file.bytes)),
            take: TakeWork { lease: id, token: lease.record.token.unwrap_or_default() },
            sent: session.sent().unwrap_or_default(),
            workdir: session.workdir(),
            copied: copied.collect(),
        })
    }

    /// Moves the work folder to a new lease, and returns the uploaded entries that are unchanged.
    ///
    /// Files that the earlier lease created or changed are removed from `uploads`, and count as the
    /// new lease's outputs too. All other files follow `workdir`, including its deletions.
    pub(super) async fn take_over(
        &self,
        client: &LeaseClient,
        uploads: &mut Vec<Upload>,
        workdir: Option<&Path>,
        events: &Events,
    ) -> anyhow::Result<Manifest> {
        events.begin(Stage::Resuming, format!("the work folder of lease {}", self.take.lease));
        let (body, remote) = (Bytes::from(serde_json::to_vec(&self.take)?), Remote::of(client));
        retry(RESTART_TIMEOUT, || client.call(Method::POST, "/take", body.clone())).await?;
        let files = remote.manifest(None, &[]).await?.files.into_iter();
        let (made, unchanged): (Vec<_>, Vec<_>) = files.partition(|it| {
            it.kind != FileKind::Folder
                && !self.sent.get(&it.path).is_some_and(|sent| it.has_content_of(sent))
        });
        let (made, mut unchanged) = (manifest(made), manifest(unchanged));

        // Keep a mode that the job has set, unless the local mode has changed too.
        for Upload { entry, .. } in uploads.iter_mut() {
            if let Some((there, sent)) = unchanged.get(&entry.path).zip(self.sent.get(&entry.path))
                && (entry.kind, entry.mode) == (there.kind, sent.mode)
            {
                (entry.mode, entry.executable) = (there.mode, there.executable);
            }
        }
        let holds_work = |path: &WorkPath| {
            made.range(path.clone()..)
                .take_while(|(it, _)| it.as_str().starts_with(path.as_str()))
                .any(|(it, _)| it.below(path).is_some())
        };
        let is_in_the_way = |FileEntry { path, kind, .. }: &FileEntry| {
            made.contains_key(path)
                || parents(path).any(|it| made.contains_key(&it))
                || (*kind != FileKind::Folder && holds_work(path))
        };
        let kept = uploads.extract_if(.., |it| is_in_the_way(&it.entry));
        let kept = Vec::from_iter(kept.map(|it| it.entry.path.to_string()));

        let kinds: BTreeMap<_, _> =
            uploads.iter().map(|it| (&it.entry.path, it.entry.kind)).collect();
        let is_mount = |path: WorkPath| {
            path.as_str().starts_with(MOUNTS)
                && path.as_str() != MOUNTS
                && kinds.contains_key(&path)
        };
        let is_deleted = |path: &WorkPath| {
            parents(path).any(is_mount) || workdir.is_some_and(|it| self.is_deleted_here(path, it))
        };
        let is_stale = |it: &&FileEntry| match kinds.get(&it.path) {
            Some(kind) => *kind != it.kind,
            None => self.sent.contains_key(&it.path) && is_deleted(&it.path),
        };
        let stale = manifest(unchanged.values().filter(is_stale).cloned());
        remote.remove(stale.keys().cloned().collect()).await?;
        unchanged.retain(|path, _| !stale.contains_key(path) && self.sent.contains_key(path));

        let deleted = stale
            .values()
            .filter(|it| it.kind != FileKind::Folder && !kinds.contains_key(&it.path));
        let deleted = Vec::from_iter(deleted.map(|it| it.path.to_string()));
        if let Some(text) = remark(&kept, "changed in that lease, and so not replaced by yours") {
            events.notice("kept", text);
        }
        if let Some(text) = remark(&deleted, "because they were deleted locally") {
            events.notice("deleted", text);
        }
        Ok(unchanged)
    }

    /// Whether a path was sent from `workdir` or the earlier lease's, and is gone from both.
    fn is_deleted_here(&self, path: &WorkPath, workdir: &Path) -> bool {
        let is_gone_from = |root: &Path| root.join(path.as_str()).symlink_metadata().is_err();
        let old_workdir = self.workdir.as_deref().filter(|it| it.is_dir());
        let was_sent_from_here = match self.copied.get(path) {
            Some(source) => *source == workdir.join(path.as_str()),
            None => !path.as_str().starts_with(MOUNTS) && old_workdir.is_some_and(is_gone_from),
        };
        was_sent_from_here && is_gone_from(workdir)
    }

    pub(super) fn source_of(&self, path: &WorkPath) -> Option<&Path> {
        self.copied.get(path).map(PathBuf::as_path)
    }
}
