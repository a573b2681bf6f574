//! Transfers folders, each described by a [`Manifest`], to and from a lease's work folder.
//!
//! `scan` lists what to `upload`, and `inspect` finds `credentials`, reading no file that is `known`.
//! Only what the other side lacks is sent: small files in batches, and large ones in chunks. A
//! `download` gets those through `fetch`. `placing` decides where each goes, so that no local file
//! is lost and no link leads outside the folder. What is in `buckets` goes straight to or from the host.

mod buckets;
mod credentials;
mod download;
mod fetch;
mod inspect;
mod known;
mod local;
mod lookalike;
mod placing;
mod scan;
#[cfg(test)]
mod tests;
mod upload;

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, anyhow, ensure};
use axum::{
    body::{Bytes, to_bytes},
    http::Method,
};
use futures::{FutureExt, StreamExt};
use gpumart_net::http::{
    ApiError,
    transfer::{FileRange, HASH_BYTES},
};
use gpumart_protocol::{
    B256, Limits, WorkPath,
    api::{FileEntry, FileKind, FileList},
    batch::MAX_FRAMES,
    printable,
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, sleep, timeout},
};

pub use gpumart_protocol::checkpoint::Manifest;

pub use self::{
    buckets::is_worth_relisting,
    download::{Download, Saved},
    local::{sync_files, write_durably},
    placing::{EarlierOutput, Existing, FileHistory, local_target},
    scan::{Content, Scan, Upload, is_withheld},
};
use crate::{
    client::{ANSWER_TIMEOUT, BACKOFF, LeaseClient, has_code, retry, within},
    progress::ByteCounter,
};

const TRANSFERS_AT_ONCE: usize = 8;
const BATCHES_AT_ONCE: usize = 12;
/// Each batch has a random size in this range. Batches of one size would share the link evenly, end
/// together, and leave it idle for the two round trips in which the next ones begin.
const BATCH_BYTES: Range<u64> = 256 << 10..2 << 20;
/// The bytes in flight on one stream, and on all streams. A QUIC connection buffers 10 MB, and
/// beyond that some streams starve for minutes on a slow link.
const STREAM_BUFFER_BYTES: u32 = 4 << 20;
const ALL_BUFFERS_BYTES: u32 = 8 << 20;
/// How long those buffers take to drain at 500 kbit/s. A sender sees no progress meanwhile.
const DRAIN_TIME: Duration = Duration::from_secs(135);
/// How long a transfer is retried while it makes no progress.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(60);
/// Large enough for a full page of files with the longest paths.
const MAX_LIST_BYTES: usize = 32 << 20;
/// The limit on the total length of all paths in a listing.
const MAX_PATHS_BYTES: usize = 256 << 20;
/// What is never downloaded, in words.
pub const OMITTED: &str = "links that lead outside, special files or odd names";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/');

pub fn manifest(entries: impl IntoIterator<Item = FileEntry>) -> Manifest {
    entries.into_iter().map(|entry| (entry.path.clone(), entry)).collect()
}

/// Whether a job has created or changed an entry since `sent`. Modification times are ignored.
pub fn is_changed(entry: &FileEntry, sent: &Manifest) -> bool {
    sent.get(&entry.path).is_none_or(|sent| {
        let mode_differs =
            entry.mode.zip(sent.mode).is_some_and(|(now, then)| (now ^ then) & !0o700 != 0);
        !entry.has_content_of(sent) || entry.executable != sent.executable || mode_differs
    })
}

pub fn parents(path: &WorkPath) -> impl Iterator<Item = WorkPath> {
    path.as_str().match_indices('/').filter_map(|(at, _)| path.as_str()[..at].parse().ok())
}

/// Groups items in order, so that each group fits one request.
fn batches<T>(
    items: impl Iterator<Item = T>,
    bytes_of: impl Fn(&T) -> u64,
) -> impl Iterator<Item = Vec<T>> {
    let mut items = items.fuse();
    std::iter::from_fn(move || {
        let (mut batch, mut bytes, enough) = (Vec::new(), 0, rand::random_range(BATCH_BYTES));
        // One frame is kept for the name of a large file.
        while bytes < enough
            && batch.len() < MAX_FRAMES - 1
            && let Some(item) = items.next()
        {
            bytes += bytes_of(&item);
            batch.push(item);
        }
        (!batch.is_empty()).then_some(batch)
    })
}

pub struct Remote<'a> {
    client: &'a LeaseClient,
    /// Bytes that did not have to be sent again.
    resumed: AtomicU64,
    /// Holds a permit for each byte that may be in flight.
    buffers: Semaphore,
}

#[derive(Clone, Default)]
pub struct RemoteListing {
    pub files: Vec<FileEntry>,
    /// The number of special files and invalid names that the host left out.
    pub omitted: usize,
    pub omitted_names: Vec<String>,
    /// Whether the host has deleted some files to make room.
    pub trimmed: bool,
}

fn escaped(path: &WorkPath) -> impl std::fmt::Display {
    utf8_percent_encode(path.as_str(), ESCAPED)
}

/// Hashes any text to sixteen hex digits, for use in a file name.
pub fn short_hash(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..8])
}

impl<'a> Remote<'a> {
    pub fn of(client: &'a LeaseClient) -> Self {
        let buffers = Semaphore::new(ALL_BUFFERS_BYTES as usize);
        Self { client, resumed: AtomicU64::new(0), buffers }
    }

    pub fn resumed_bytes(&self) -> u64 {
        self.resumed.load(Ordering::Relaxed)
    }

    fn note_resumed(&self, bytes: u64) {
        self.resumed.fetch_add(bytes, Ordering::Relaxed);
    }

    /// Waits until a file of this size can be transferred without starving the others.
    async fn reserve_buffer(&self, bytes: u64) -> Option<SemaphorePermit<'_>> {
        self.buffers.acquire_many(bytes.min(STREAM_BUFFER_BYTES.into()) as u32).await.ok()
    }

    async fn hash(&self, file: &FileEntry) -> Option<B256> {
        if file.hash.is_some() {
            return file.hash;
        }
        // A transfer that starts at the end of the file returns only its hash.
        let route = format!("/transfers/{}?offset={}", escaped(&file.path), file.bytes);
        let body = self.client.get(&route).await.ok()?.into_body();
        let range = FileRange { offset: file.bytes, end: file.bytes, checked: true };
        let hash = timeout(range.start_timeout(), to_bytes(body, HASH_BYTES as usize)).await;
        B256::try_from(&hash.ok()?.ok()?[..]).ok()
    }

    /// Makes a call that may be slow, during which the provider sends spaces before its JSON.
    pub async fn slow_call<T: DeserializeOwned>(
        &self,
        method: Method,
        route: &str,
        body: Bytes,
    ) -> anyhow::Result<T> {
        // Retry a body that is cut off, but not one that is malformed.
        let get = || async {
            let answer = self.client.call(method.clone(), route, body.clone()).await?;
            let mut pieces = answer.into_body().into_data_stream();
            let mut body = Vec::new();
            while let Some(piece) = within(ANSWER_TIMEOUT, pieces.next().map(Ok)).await? {
                body.extend(piece.context("the provider's answer was cut off")?);
                if body.len() > MAX_LIST_BYTES {
                    break;
                }
            }
            Ok(body)
        };
        serde_json::from_slice(&retry(TRANSFER_TIMEOUT, get).await?).map_err(|error| {
            anyhow!("the provider's answer is invalid: {}", printable(&error.to_string()))
        })
    }

    /// Lists the entries at or below a path, or returns `None` if the path does not exist.
    pub async fn list(&self, under: Option<&WorkPath>) -> anyhow::Result<Option<RemoteListing>> {
        self.list_with(under, "").await
    }

    /// Lists a folder or a mount, with paths that start from it. Returns `None` if it is gone.
    pub async fn list_root(
        &self,
        root: &WorkPath,
        hashes: bool,
    ) -> anyhow::Result<Option<RemoteListing>> {
        match self.list_with(None, &format!("hashes={hashes}&root={}&", escaped(root))).await {
            Err(error) if has_code(&error, "not_found") => Ok(None),
            listing => listing,
        }
    }

    /// Whether a path is a folder, or a link to one.
    pub async fn is_folder(&self, path: &WorkPath) -> anyhow::Result<bool> {
        let options = format!("skip={}&", utf8_percent_encode(path.name(), ESCAPED));
        let listing = self.list_with(Some(path), &options).await?.unwrap_or_default();
        Ok(listing.files.first().is_some_and(|it| it.kind == FileKind::Folder))
    }

    /// Lists the whole folder, without the contents of the `skipped` folders.
    pub async fn list_all(&self, skipped: &[&str]) -> anyhow::Result<RemoteListing> {
        let options = format!("skip={}&", skipped.join(","));
        Ok(self.list_with(None, &options).await?.unwrap_or_default())
    }

    /// Like `list`, with each file's hash, and without the contents of the `skipped` folders.
    pub async fn manifest(
        &self,
        under: Option<&WorkPath>,
        skipped: &[&str],
    ) -> anyhow::Result<RemoteListing> {
        let options = format!("hashes=true&skip={}&", skipped.join(","));
        Ok(self.list_with(under, &options).await?.unwrap_or_default())
    }

    async fn list_with(
        &self,
        under: Option<&WorkPath>,
        options: &str,
    ) -> anyhow::Result<Option<RemoteListing>> {
        let asked = under.map(|under| format!("under={}&", escaped(under))).unwrap_or_default();
        let (mut listing, mut cursor) = (RemoteListing::default(), String::new());
        let mut path_bytes = 0;
        loop {
            let route = format!("/files?tree=true&{options}{asked}{cursor}");
            let FileList { page, omitted, omitted_names, trimmed } = match self
                .slow_call(Method::GET, &route, Bytes::new())
                .await
            {
                Err(error) if under.is_some() && has_code(&error, "not_found") => return Ok(None),
                page => page?,
            };
            // A provider could list files that were not asked for, or list files without end.
            let is_whole_page = page.items.len() >= Limits::MAX_FILES;
            let is_asked = |file: &FileEntry| under.is_none_or(|it| file.path.below(it).is_some());
            for FileEntry { path, target, .. } in &page.items {
                path_bytes += path.as_str().len() + target.as_ref().map_or(0, String::len);
            }
            listing.files.extend(page.items.into_iter().filter(is_asked));
            if listing.omitted == 0 {
                listing.omitted_names = omitted_names;
            }
            listing.trimmed |= trimmed;
            listing.omitted = listing.omitted.saturating_add(omitted);
            let fits =
                listing.files.len() <= Limits::MAX_CONTAINER_FILES && path_bytes <= MAX_PATHS_BYTES;
            ensure!(fits, "the provider lists more files than a work folder can have");
            let Some(next) = page.next else { return Ok(Some(listing)) };
            ensure!(is_whole_page, "the provider's list of files is cut short");
            cursor = format!("cursor={}", escaped(&next.parse()?));
        }
    }
}

#[derive(Clone)]
struct FileProgress {
    bar: ByteCounter,
    reached: Arc<AtomicU64>,
    /// Counts every advance, even over bytes that an earlier attempt already sent.
    steps: Arc<AtomicU64>,
}

impl FileProgress {
    fn of(bar: &ByteCounter) -> Self {
        Self { bar: bar.clone(), reached: Arc::default(), steps: Arc::default() }
    }

    fn advance_to(&self, position: u64) {
        self.steps.fetch_add(1, Ordering::Relaxed);
        self.bar.inc(position.saturating_sub(self.reached.fetch_max(position, Ordering::Relaxed)));
    }

    /// Returns once there has been no progress for the receiver's `timeout`, plus the time that
    /// the buffers take to drain.
    async fn stalled(&self, timeout: Duration) {
        loop {
            let before = self.steps.load(Ordering::Relaxed);
            sleep(timeout + DRAIN_TIME).await;
            if self.steps.load(Ordering::Relaxed) == before {
                return;
            }
        }
    }

    /// Retries an interrupted transfer for as long as it makes progress. A partial file that does
    /// not match the source has been deleted by then, so the transfer starts over, but only once.
    async fn retry_transfer<T, F>(
        &self,
        is_mismatch: impl Fn(&anyhow::Error) -> bool,
        attempt: impl Fn() -> F,
    ) -> anyhow::Result<T>
    where
        F: Future<Output = anyhow::Result<T>>,
    {
        let (mut mismatches, mut best) = (0, 0);
        let mut deadline = Instant::now() + TRANSFER_TIMEOUT;
        loop {
            let error = match attempt().await {
                Ok(done) => return Ok(done),
                Err(error) => error,
            };
            let (now, reached) = (Instant::now(), self.reached.load(Ordering::Relaxed));
            if reached > best {
                (best, deadline) = (reached, now + TRANSFER_TIMEOUT);
            }
            if is_mismatch(&error) {
                mismatches += 1;
            } else if ApiError::is_refusal(&error) || error.is::<Fatal>() {
                return Err(error);
            }
            if mismatches > 1 || now > deadline {
                return Err(error);
            }
            sleep(BACKOFF.pause(0)).await;
        }
    }
}

/// Marks an error that a retry would not fix.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Fatal(String);

fn unreadable(error: std::io::Error) -> Fatal {
    Fatal(error.to_string())
}
