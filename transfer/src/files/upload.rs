//! Uploads files to a work folder. Content is first named by its hash, and sent only if the host
//! lacks it. So an attempt that is repeated sends only what the last one did not.

use std::{
    fs::File,
    io::{self, Read},
    sync::Arc,
};

use anyhow::{Context, bail, ensure};
use axum::{
    body::{Body, Bytes},
    http::{Method, header},
};
use futures::{StreamExt, TryStreamExt, stream};
use gpumart_net::{
    chunks::{self, Chunker},
    http::{read_json, transfer::reading_timeout},
};
use gpumart_protocol::{
    B256, WorkPath,
    api::{ChangeTree, FileEntry},
    batch::{CACHE_KEY_HEADER, Chunk, MAX_FRAMES, Missing, Put, SMALL_FILE_BYTES, write_frame},
};
use tokio::task::spawn_blocking;

use super::{
    BATCH_BYTES, BATCHES_AT_ONCE, Content, Fatal, FileProgress, MAX_LIST_BYTES, Manifest, Remote,
    TRANSFER_TIMEOUT, TRANSFERS_AT_ONCE, Upload, batches, has_code, retry,
};
use crate::progress::ByteCounter;

/// How much of a large file is named in one request, and how many such parts are under way.
const WINDOW_BYTES: u64 = 64 << 20;
const WINDOWS_AT_ONCE: usize = 3;
const PIECE_BYTES: usize = 256 << 10;

fn is_mismatch(error: &anyhow::Error) -> bool {
    has_code(error, "mismatch")
}

fn unreadable(path: &WorkPath) -> impl Fn(io::Error) -> Fatal {
    move |error| Fatal(format!("cannot upload {path}: {error}"))
}

impl Content {
    fn open(&self) -> io::Result<File> {
        match self {
            Self::Local(path) => File::open(path),
            Self::Remote(_) => Err(io::ErrorKind::Unsupported.into()),
            Self::Memory(content) => tempfile::tempfile()
                .and_then(|mut file| io::Write::write_all(&mut file, content).map(|()| file))
                .and_then(|mut file| io::Seek::rewind(&mut file).map(|()| file)),
        }
    }
}

impl Upload {
    fn is_unhashed(&self) -> bool {
        self.entry.hash.is_none() && self.entry.bytes <= SMALL_FILE_BYTES
    }

    /// What it counts for in a batch of names. A file that need not be read first counts for less.
    fn weight(&self) -> u64 {
        self.entry.bytes.min(SMALL_FILE_BYTES) / if self.is_unhashed() { 1 } else { 32 }
    }

    /// Reads a file into `content`, and corrects its entry, since it may have changed since it was
    /// listed. Returns `false` if it is no longer small.
    fn read_small(&mut self, content: &mut Vec<u8>) -> Result<bool, Fatal> {
        content.clear();
        let read =
            self.content.open().and_then(|it| it.take(SMALL_FILE_BYTES + 1).read_to_end(content));
        self.entry.bytes = read.map_err(unreadable(&self.entry.path))? as u64;
        self.entry.hash = Some(chunks::hash(content));
        Ok(self.entry.bytes <= SMALL_FILE_BYTES)
    }
}

/// What became of a batch of files.
#[derive(Default)]
struct Outcome {
    sent: Vec<FileEntry>,
    /// The files that have to go in chunks.
    large: Vec<Upload>,
}

impl Remote<'_> {
    /// Uploads whatever the host lacks, and returns the manifest of all the uploads.
    pub async fn upload(
        &self,
        uploads: &[Upload],
        cache_key: B256,
        bar: &ByteCounter,
    ) -> anyhow::Result<Manifest> {
        let uploader = Uploader { remote: self, cache_key, bar };
        let is_here =
            |it: &&Upload| it.entry.kind.is_file() && !matches!(it.content, Content::Remote(_));
        let files = uploads.iter().filter(is_here);
        let all = stream::iter(batches(files, |it| it.weight()));
        let mut outcomes = all.map(|it| uploader.send_small(it)).buffered(BATCHES_AT_ONCE);
        let (mut sent, mut large) = (Manifest::new(), Vec::new());
        let mut note =
            |all: Vec<FileEntry>| sent.extend(all.into_iter().map(|it| (it.path.clone(), it)));
        while let Some(outcome) = outcomes.try_next().await? {
            note(outcome.sent);
            large.extend(outcome.large);
        }
        let all = stream::iter(&large).map(|it| uploader.send_large(it));
        note(all.buffer_unordered(TRANSFERS_AT_ONCE).try_collect().await?);
        note(self.import(uploads, bar).await?);

        // Creating an entry changes its folder's time, so folders come after their contents.
        let rest = uploads.iter().map(|it| &it.entry).filter(|it| !it.kind.is_file());
        let mut rest = Vec::from_iter(rest.cloned());
        rest.sort_by(|one, other| other.path.cmp(&one.path));
        for entries in rest.chunks(MAX_FRAMES) {
            let body = naming(entries.iter().cloned().map(Put::Entry));
            retry(TRANSFER_TIMEOUT, || uploader.post(body.clone(), 0, drop)).await?;
        }
        note(rest);
        Ok(sent)
    }

    /// Deletes files and links, and the folders that are then empty.
    pub async fn remove(&self, mut paths: Vec<WorkPath>) -> anyhow::Result<()> {
        paths.sort_by(|one, other| other.cmp(one));
        for remove in paths.chunks(ChangeTree::MAX_PATHS) {
            let change = ChangeTree { remove: remove.into(), entries: Vec::new() };
            let body = Bytes::from(serde_json::to_vec(&change)?);
            let call = || self.client.call(Method::POST, "/tree", body.clone());
            retry(TRANSFER_TIMEOUT, call).await.context("cannot delete files on the host")?;
        }
        Ok(())
    }
}

/// A body of frames with no content.
fn naming(heads: impl IntoIterator<Item = Put>) -> Bytes {
    let mut body = Vec::new();
    heads.into_iter().for_each(|head| write_frame(&mut body, &head, &[]));
    body.into()
}

struct Uploader<'a> {
    remote: &'a Remote<'a>,
    cache_key: B256,
    bar: &'a ByteCounter,
}

impl Uploader<'_> {
    /// Sends a batch, for which the host may have to read `disk_bytes`. `progress` is called with
    /// the share of it that has left, in thousandths.
    async fn post(
        &self,
        body: Bytes,
        disk_bytes: u64,
        progress: impl Fn(u64) + Send + 'static,
    ) -> anyhow::Result<Vec<usize>> {
        let (client, steps) = (self.remote.client, FileProgress::of(&ByteCounter::default()));
        let request = client.request(Method::POST, "/batch");
        let request = request.header(CACHE_KEY_HEADER, self.cache_key.to_string());
        let request = request.header(header::CONTENT_LENGTH, body.len());
        let moved = steps.clone();
        let pieces = stream::iter((0..body.len()).step_by(PIECE_BYTES)).map(move |start| {
            let end = body.len().min(start + PIECE_BYTES);
            moved.advance_to(end as u64);
            progress((end * 1000 / body.len()) as u64);
            io::Result::Ok(body.slice(start..end))
        });
        let sending = async {
            read_json(client.send(request, Body::from_stream(pieces)).await?, MAX_LIST_BYTES).await
        };
        tokio::select! {
            answer = sending => answer.map(|Missing { missing }| missing),
            () = steps.stalled(reading_timeout(disk_bytes)) => bail!("the upload has stalled"),
        }
    }

    /// Sends content in several batches at once, each of which `pack` makes into a body. Meanwhile
    /// `progress` goes up from `position`. Returns what else `pack` gave.
    async fn post_content<T: Send + 'static, U: Send + 'static>(
        &self,
        (items, bytes_of): (Vec<T>, fn(&T) -> u64),
        pack: impl Fn(Vec<T>) -> Result<(Vec<u8>, U), Fatal> + Clone + Send + 'static,
        progress: &FileProgress,
        mut position: u64,
    ) -> anyhow::Result<Vec<U>> {
        progress.advance_to(position);
        let send = |part: Vec<T>| {
            let (from, bytes) = (position, part.iter().map(bytes_of).sum::<u64>());
            let (pack, moved) = (pack.clone(), progress.clone());
            position += bytes;
            async move {
                let _permit = self.remote.reserve_buffer(bytes).await;
                let (body, rest) = spawn_blocking(move || pack(part)).await??;
                let advance = move |share| moved.advance_to(from + bytes * share / 1000);
                let missing = self.post(body.into(), bytes, advance).await?;
                ensure!(missing.is_empty(), Fatal("the provider refuses some content".into()));
                Ok(rest)
            }
        };
        let parts = stream::iter(batches(items.into_iter(), bytes_of));
        parts.map(send).buffer_unordered(BATCHES_AT_ONCE).try_collect().await
    }

    /// Sends the small files of a batch, and finds out which of its large ones are in place.
    async fn send_small(&self, batch: Vec<&Upload>) -> anyhow::Result<Outcome> {
        let mut batch = Vec::from_iter(batch.into_iter().cloned());
        let hash = move || {
            let mut content = Vec::new();
            for upload in batch.iter_mut().filter(|it| it.is_unhashed()) {
                upload.read_small(&mut content)?;
            }
            Ok::<_, Fatal>(batch.into_iter().partition(|it| it.entry.hash.is_some()))
        };
        let (named, unnamed): (Vec<_>, Vec<_>) = spawn_blocking(hash).await??;
        let (progress, all_bytes) = (FileProgress::of(self.bar), bytes_of(&named));
        let attempt = async || {
            let body = naming(named.iter().map(|it| Put::Entry(it.entry.clone())));
            let missing = if named.is_empty() {
                Vec::new()
            } else {
                self.post(body, all_bytes, drop).await?
            };
            let (mut outcome, mut lacked) = (Outcome::default(), Vec::new());
            for (at, upload) in named.iter().enumerate() {
                match missing.binary_search(&at) {
                    Err(_) => outcome.sent.push(upload.entry.clone()),
                    Ok(_) if upload.entry.bytes > SMALL_FILE_BYTES => {
                        outcome.large.push(upload.clone())
                    }
                    Ok(_) => lacked.push(upload.clone()),
                }
            }
            let had_bytes = outcome.sent.iter().map(|it| it.bytes).sum();
            for Outcome { sent, large } in
                self.post_content((lacked, |it| it.entry.bytes), pack, &progress, had_bytes).await?
            {
                outcome.sent.extend(sent);
                outcome.large.extend(large);
            }
            self.remote.note_resumed(had_bytes);
            Ok(outcome)
        };
        let mut outcome = progress.retry_transfer(is_mismatch, attempt).await?;
        outcome.large.extend(unnamed);
        Ok(outcome)
    }

    /// Starts over once, if the file changes while it is sent.
    async fn send_large(
        &self,
        Upload { entry, content, .. }: &Upload,
    ) -> anyhow::Result<FileEntry> {
        let (path, mut is_first) = (&entry.path, true);
        loop {
            let file = content.open().map_err(unreadable(path))?;
            let bytes = file.metadata().map_err(unreadable(path))?.len();
            let bar = if is_first { self.bar } else { &ByteCounter::default() };
            let (hash, had_bytes) = self.send_chunks(path, file, bytes, bar).await?;
            let entry = FileEntry { bytes, hash: Some(hash), ..entry.clone() };
            // A file that has been emptied has no chunk that would make its draft.
            let body = naming([if bytes == 0 { Put::Entry } else { Put::Commit }(entry.clone())]);
            match retry(TRANSFER_TIMEOUT, || self.post(body.clone(), bytes, drop)).await {
                Err(error) if is_mismatch(&error) && is_first => is_first = false,
                Err(error) if is_mismatch(&error) => {
                    bail!("cannot upload {path}: it keeps changing")
                }
                committed => {
                    return committed.map(|_| self.remote.note_resumed(had_bytes)).map(|()| entry);
                }
            }
        }
    }

    /// Returns the file's hash, and how much of it the host had.
    async fn send_chunks(
        &self,
        path: &WorkPath,
        file: File,
        bytes: u64,
        bar: &ByteCounter,
    ) -> anyhow::Result<(B256, u64)> {
        let chunker = Arc::new(parking_lot::Mutex::new(Chunker::new(file.try_clone()?, bytes)));
        let (draft, file) = (&Put::Draft(path.clone(), bytes), &Arc::new(file));
        let windows = stream::try_unfold(chunker.clone(), async |chunker| {
            let own = chunker.clone();
            let chunks = spawn_blocking(move || own.lock().cut(WINDOW_BYTES)).await?;
            let chunks = chunks.map_err(unreadable(path))?;
            anyhow::Ok((!chunks.is_empty()).then_some((chunks, chunker)))
        });
        let send_window = async |chunks: Vec<Chunk>| {
            let progress = FileProgress::of(bar);
            let attempt = async || {
                let heads =
                    [draft.clone()].into_iter().chain(chunks.iter().copied().map(Put::Chunk));
                let missing = self.post(naming(heads), 2 * bytes, drop).await?;
                let is_lacked = |(at, _): &(usize, _)| missing.binary_search(&(at + 1)).is_ok();
                let lacked = Vec::from_iter(
                    chunks.iter().copied().enumerate().filter(is_lacked).map(|it| it.1),
                );
                let had_bytes = length_of(&chunks) - length_of(&lacked);
                let (draft, file, path) = (draft.clone(), file.clone(), path.clone());
                let pack = move |part: Vec<Chunk>| {
                    Ok((pack_chunks(&draft, &file, &part).map_err(unreadable(&path))?, ()))
                };
                self.post_content((lacked, |it| it.bytes.into()), pack, &progress, had_bytes)
                    .await?;
                Ok(had_bytes)
            };
            progress.retry_transfer(is_mismatch, attempt).await
        };
        let sending = windows.map_ok(&send_window).try_buffer_unordered(WINDOWS_AT_ONCE);
        let had_bytes = sending.try_fold(0, async |all, bytes| Ok(all + bytes)).await?;
        Ok((chunker.lock().hash(), had_bytes))
    }
}

fn bytes_of(files: &[Upload]) -> u64 {
    files.iter().map(|it| it.entry.bytes).sum()
}

fn length_of(chunks: &[Chunk]) -> u64 {
    chunks.iter().map(|it| u64::from(it.bytes)).sum()
}

/// Reads small files into a body.
fn pack(files: Vec<Upload>) -> Result<(Vec<u8>, Outcome), Fatal> {
    let mut outcome = Outcome::default();
    let (mut body, mut content) = (Vec::with_capacity(bytes_of(&files) as usize), Vec::new());
    for mut upload in files {
        // Files that have grown must not swell the batch.
        if body.len() as u64 > 2 * BATCH_BYTES.end || !upload.read_small(&mut content)? {
            outcome.large.push(upload);
            continue;
        }
        write_frame(&mut body, &Put::Entry(upload.entry.clone()), &content);
        outcome.sent.push(upload.entry);
    }
    Ok((body, outcome))
}

fn pack_chunks(draft: &Put, file: &File, chunks: &[Chunk]) -> io::Result<Vec<u8>> {
    let mut body = Vec::with_capacity(length_of(chunks) as usize + PIECE_BYTES);
    write_frame(&mut body, draft, &[]);
    for chunk in chunks {
        write_frame(&mut body, &Put::Chunk(*chunk), &chunks::read_at(file, chunk.offset, chunk)?);
    }
    Ok(body)
}
