//! Uploads files to a work folder.

use std::{collections::BTreeMap, fs::File, io::Write, sync::atomic::Ordering};

use anyhow::Context;
use axum::{
    body::Bytes,
    http::{Method, header},
};
use futures::{StreamExt, TryStreamExt, stream};
use gpumart_net::http::{
    read_json,
    transfer::{self, FileRange},
};
use gpumart_protocol::{
    WorkPath,
    api::{ChangeTree, FileEntry, FileKind},
};

use super::{
    Content, DRAIN_TIME, FileProgress, MAX_LIST_BYTES, Manifest, Remote, TRANSFER_TIMEOUT,
    TRANSFERS_AT_ONCE, Upload, escaped, has_code, local, manifest, retry, unreadable,
};
use crate::event::ByteCounter;

impl Remote<'_> {
    /// Uploads whatever `present` lacks, and returns the manifest of all the uploads.
    pub(crate) async fn upload(
        &self,
        uploads: &[Upload],
        present: &Manifest,
        bar: &ByteCounter,
    ) -> anyhow::Result<Manifest> {
        let drafts = &self.drafts().await?;
        let sending = stream::iter(uploads).map(|upload| async move {
            let entry @ FileEntry { path, bytes, .. } = &upload.entry;
            let progress = &FileProgress::of(bar);
            if !entry.kind.is_file() {
                return Ok(entry.clone());
            }
            if let (Content::Local(source), Some(there)) = (&upload.content, present.get(path))
                && (there.kind, there.bytes) == (FileKind::File, *bytes)
                && let (hash @ Some(_), theirs) =
                    tokio::join!(local::hash(File::open(source), u64::MAX), self.hash(there))
                && hash == theirs
            {
                progress.advance_to(*bytes);
                self.resumed.fetch_add(*bytes, Ordering::Relaxed);
                return Ok(FileEntry { hash, ..entry.clone() });
            }
            let _permit = self.reserve_buffer(*bytes).await;
            let attempt = async |is_first| {
                let offset = match is_first {
                    true => drafts.get(path).copied(),
                    false => self.drafts().await?.get(path).copied(),
                };
                let offset = offset.filter(|offset| offset <= bytes).unwrap_or(0);
                self.send(upload, offset, progress).await
            };
            let is_mismatch = |it: &_| has_code(it, "mismatch") || has_code(it, "bad_offset");
            let sent = progress.retry_transfer(is_mismatch, attempt).await;
            let sent = sent.with_context(|| format!("cannot upload {path}"))?;
            // The file may have changed since it was listed.
            anyhow::Ok(match sent.hash {
                Some(_) => FileEntry { hash: sent.hash, bytes: sent.bytes, ..entry.clone() },
                None => FileEntry { path: path.clone(), ..sent },
            })
        });
        let sent =
            manifest(sending.buffer_unordered(TRANSFERS_AT_ONCE).try_collect::<Vec<_>>().await?);

        // Creating an entry changes its folder's time, so folders come after their contents.
        for entries in Vec::from_iter(sent.values().rev().cloned()).chunks(ChangeTree::MAX_PATHS) {
            self.change(&ChangeTree { entries: entries.into(), remove: Vec::new() }).await?;
        }
        Ok(sent)
    }

    /// Deletes files and links, and the folders that are then empty.
    pub(crate) async fn remove(&self, mut paths: Vec<WorkPath>) -> anyhow::Result<()> {
        paths.sort_by(|one, other| other.cmp(one));
        for remove in paths.chunks(ChangeTree::MAX_PATHS) {
            self.change(&ChangeTree { remove: remove.into(), entries: Vec::new() }).await?;
        }
        Ok(())
    }

    async fn change(&self, change: &ChangeTree) -> anyhow::Result<()> {
        let body = Bytes::from(serde_json::to_vec(change)?);
        let call = || self.client.call(Method::POST, "/tree", body.clone());
        let changed = retry(TRANSFER_TIMEOUT, call).await;
        changed.map(drop).context("cannot make the upload's folders and links")
    }

    /// Lists the bytes that have arrived of each interrupted upload.
    async fn drafts(&self) -> anyhow::Result<BTreeMap<WorkPath, u64>> {
        let drafts = self.page("/transfers").await?.page.items;
        Ok(drafts.into_iter().map(|draft| (draft.path, draft.bytes)).collect())
    }

    async fn send(
        &self,
        upload: &Upload,
        offset: u64,
        progress: &FileProgress,
    ) -> anyhow::Result<FileEntry> {
        let file = match &upload.content {
            Content::Local(path) => File::open(path),
            Content::Memory(content) => {
                tempfile::tempfile().and_then(|mut file| file.write_all(content).map(|()| file))
            }
        };
        let file = file.map_err(unreadable)?;
        let end = file.metadata().map_err(unreadable)?.len();
        let part = FileRange { offset: offset.min(end), end, checked: true };
        let FileEntry { path, executable, .. } = &upload.entry;
        let route =
            format!("/transfers/{}?offset={}&executable={executable}", escaped(path), part.offset);
        let request = self.client.request(Method::PUT, &route);
        let request = request.header(header::CONTENT_LENGTH, part.body_bytes());
        let moved = progress.clone();
        let sending = async {
            let body = transfer::send(file, part, move |position| moved.advance_to(position));
            read_json(self.client.send(request, body).await?, MAX_LIST_BYTES).await
        };
        let entry = tokio::select! {
            entry = sending => entry?,
            () = progress.stalled(part) => anyhow::bail!("the upload has stalled"),
        };
        self.resumed.fetch_add(part.offset, Ordering::Relaxed);
        Ok(entry)
    }
}

impl FileProgress {
    /// Returns once an upload has made no progress for the receiver's timeout plus the time that
    /// its buffers take to drain.
    async fn stalled(&self, part: FileRange) {
        loop {
            let before = self.steps.load(Ordering::Relaxed);
            tokio::time::sleep(part.start_timeout() + DRAIN_TIME).await;
            if self.steps.load(Ordering::Relaxed) == before {
                return;
            }
        }
    }
}
