//! Gets content from a work folder: small files in batches, and a large file either as a stream or,
//! where a similar one is at hand, as the chunks that differ.

use std::{
    cell::Cell,
    collections::VecDeque,
    fs::File,
    io,
    os::unix::fs::FileExt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use anyhow::{Context, bail, ensure};
use axum::{
    body::{Bytes, HttpBody},
    http::Method,
    response::Response,
};
use futures::{StreamExt, TryStreamExt, stream};
use gpumart_net::{
    chunks::{self, Basis},
    http::{
        ApiError,
        frames::Frames,
        transfer::{self, FileRange, HASH_BYTES},
    },
};
use gpumart_protocol::{
    B256,
    api::FileEntry,
    batch::{Chunk, Get, Got, Recipe, write_frame},
};
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use tokio::task::spawn_blocking;

use super::{
    BATCHES_AT_ONCE, Fatal, FileProgress, Remote, batches, escaped, has_code, local, unreadable,
};
use crate::progress::ByteCounter;

/// Of a large file, about this many chunks are looked for at a time.
const WINDOW_CHUNKS: usize = 1000;
/// No honest host cuts a file into chunks that are smaller than this on average.
const LEAST_CHUNK_BYTES: u64 = 4096;

/// The bytes by which files may have grown since they were listed.
pub(super) struct Room(pub(super) AtomicU64);

impl Room {
    pub(super) fn take(&self, file: &FileEntry, bytes: u64) -> Result<(), Fatal> {
        let take = |room: u64| room.checked_sub(bytes.saturating_sub(file.bytes));
        let taken = self.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take);
        taken
            .map(drop)
            .map_err(|_| Fatal("it is longer than it was listed, and does not fit".into()))
    }
}

pub(super) fn is_mismatch(error: &anyhow::Error) -> bool {
    has_code(error, "bad_offset") || error.downcast_ref().is_some_and(transfer::is_mismatch)
}

fn mismatch() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it changed while it was fetched")
}

impl Remote<'_> {
    /// Asks for a batch of about `bytes`, and gives each answer to `take` with its place in the
    /// batch. If the host refuses the batch, its parts are unavailable.
    pub(super) async fn fetch_batch(
        &self,
        wanted: &[Get],
        bytes: u64,
        take: impl AsyncFn(usize, Got, Bytes) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let (progress, done) = (FileProgress::of(&ByteCounter::default()), Cell::new(0));
        let attempt = async || {
            let mut body = Vec::new();
            wanted[done.get()..].iter().for_each(|it| write_frame(&mut body, it, &[]));
            if body.is_empty() {
                return Ok(());
            }
            let _permit = self.reserve_buffer(bytes).await;
            let mut answer =
                Answer::of(self.client.call(Method::POST, "/fetch", body.into()).await)?;
            for at in done.get()..wanted.len() {
                let (got, content) = match &mut answer {
                    Some(answer) => answer.next().await?,
                    None => (Got::Unavailable, Bytes::new()),
                };
                take(at, got, content).await.map_err(|why| Fatal(format!("{why:#}")))?;
                done.set(at + 1);
                progress.advance_to(done.get() as u64);
            }
            Ok(())
        };
        progress.retry_transfer(|_| false, attempt).await
    }

    /// Streams a file into a draft that holds its start, and returns its hash.
    pub(super) async fn receive(
        &self,
        file: &FileEntry,
        draft: File,
        room: &Room,
        progress: &FileProgress,
    ) -> anyhow::Result<B256> {
        let (offset, _permit) = (draft.metadata()?.len(), self.reserve_buffer(file.bytes).await);
        let route = format!("/transfers/{}?offset={offset}", escaped(&file.path));
        let body = self.client.get(&route).await?.into_body();
        let rest = body.size_hint().exact().and_then(|bytes| bytes.checked_sub(HASH_BYTES));
        let end = offset.saturating_add(rest.context(Fatal("the provider sent no length".into()))?);
        room.take(file, end)?;
        let part = FileRange { offset, end, checked: true };
        let hash = match transfer::receive(body, draft, part, |at| progress.advance_to(at)).await {
            Err(error) if error.raw_os_error().is_some() => return Err(unreadable(error).into()),
            received => received?,
        };
        self.note_resumed(offset);
        Ok(hash)
    }

    /// Builds a file in a draft from the chunks of `bases`, fetches the rest, and returns its hash.
    pub(super) async fn patch(
        &self,
        file: &FileEntry,
        (draft, bases): (File, Vec<File>),
        room: &Room,
        progress: &FileProgress,
    ) -> anyhow::Result<B256> {
        let answer = self.client.get(&format!("/chunks/{}", escaped(&file.path))).await;
        let mut recipe = Answer::of(answer)?.ok_or_else(mismatch)?;
        let Recipe::Length(bytes) = recipe.next().await?.0 else { bail!(mismatch()) };
        room.take(file, bytes)?;
        draft.set_len(bytes).map_err(unreadable)?;
        let (draft, bases) = (Arc::new(draft), Vec::from_iter(bases.into_iter().map(Basis::new)));
        let (bases, mut position, mut had_bytes, mut count) =
            (Arc::new(Mutex::new(bases)), 0, 0, 0);
        let (mut window, mut hash) = (Vec::<Chunk>::new(), None);
        while hash.is_none() {
            match recipe.next().await?.0 {
                Recipe::Chunks(more) if !more.is_empty() => window.extend(more),
                Recipe::Hash(whole) => hash = Some(whole),
                _ => bail!(mismatch()),
            }
            if window.len() < WINDOW_CHUNKS && hash.is_none() {
                continue;
            }
            count += window.len() as u64;
            let is_sound =
                window.iter().all(|it| it.fits(bytes)) && count <= bytes / LEAST_CHUNK_BYTES + 1;
            ensure!(is_sound, mismatch());
            let (chunks, own, bases) = (std::mem::take(&mut window), draft.clone(), bases.clone());
            let all_bytes: u64 = chunks.iter().map(|it| u64::from(it.bytes)).sum();
            let assemble = move || {
                let missing = chunks::assemble(&own, &chunks, &mut bases.lock(), |_| None)?;
                Ok(Vec::from_iter(missing.into_iter().map(|at| chunks[at])))
            };
            let missing = spawn_blocking(assemble).await?.map_err(unreadable)?;
            had_bytes += all_bytes - missing.iter().map(|it| u64::from(it.bytes)).sum::<u64>();
            self.fetch_chunks(file, missing, &draft).await?;
            position = bytes.min(position + all_bytes);
            progress.advance_to(position);
        }
        let whole = local::hash(draft.try_clone(), bytes).await.filter(|it| Some(*it) == hash);
        Ok(whole.inspect(|_| self.note_resumed(had_bytes)).ok_or_else(mismatch)?)
    }

    /// A chunk that has changed meanwhile is found out by the hash of the whole file.
    async fn fetch_chunks(
        &self,
        file: &FileEntry,
        all: Vec<Chunk>,
        draft: &File,
    ) -> anyhow::Result<()> {
        let fetch = async |chunks: Vec<Chunk>| {
            let wanted = Vec::from_iter(chunks.iter().map(|it| Get::Chunk(file.path.clone(), *it)));
            let write = async |at: usize, _, content: Bytes| {
                let fitted = &content[..content.len().min(chunks[at].bytes as usize)];
                Ok(draft.write_all_at(fitted, chunks[at].offset)?)
            };
            self.fetch_batch(&wanted, chunks.iter().map(|it| u64::from(it.bytes)).sum(), write)
                .await
        };
        let all = stream::iter(batches(all.into_iter(), |it| it.bytes.into()));
        all.map(&fetch).buffer_unordered(BATCHES_AT_ONCE).try_collect().await
    }
}

/// An answer's frames, one at a time.
struct Answer<T> {
    frames: Frames,
    arrived: VecDeque<(T, Bytes)>,
}

impl<T: Serialize + DeserializeOwned> Answer<T> {
    /// Returns `None` if the host has refused the request.
    fn of(answer: anyhow::Result<Response>) -> anyhow::Result<Option<Self>> {
        match answer {
            Err(error) if ApiError::is_refusal(&error) => Ok(None),
            answer => {
                Ok(Some(Self { frames: Frames::of(answer?.into_body()), arrived: [].into() }))
            }
        }
    }

    async fn next(&mut self) -> anyhow::Result<(T, Bytes)> {
        if self.arrived.is_empty() {
            self.arrived.extend(self.frames.next(0).await?);
        }
        self.arrived.pop_front().context("the provider's answer is cut short")
    }
}
