//! Uploads in [batches](gpumart_protocol::batch). The buyer first names content by its hash, and then
//! sends what neither the work folder nor its cache has.

use std::{io, os::unix::fs::FileExt};

use axum::{
    Extension, Json,
    body::{Body, Bytes},
    http::HeaderMap,
};
use gpumart_net::{
    chunks::{self, Basis, id_of},
    http::{ApiError, blocking, frames::Frames},
};
use gpumart_protocol::{
    B256, WorkPath,
    api::{FileEntry, LeaseState},
    batch::{CACHE_KEY_HEADER, Chunk, MAX_FRAMES, Missing, Put, SMALL_FILE_BYTES},
};
use tokio::sync::OwnedMutexGuard;

use super::{Files, files::reserve, folder_error, transfers::activity};
use crate::workdir::{Batches, Writer};

/// Frames are written in groups of this size.
const GROUP_BYTES: usize = 1 << 20;
/// Bounds the open files and the indexes of large uploads that were never finished.
const MAX_BASES: usize = 16;

/// Puts folders, links, small files and chunks of large files, and lists those that it lacks.
#[utoipa::path(
    post, path = "/v1/leases/{id}/batch", security(("lease" = [])),
    params(("id" = gpumart_protocol::LeaseId, Path)),
    request_body(content = Vec<u8>, content_type = "application/octet-stream"),
    responses((status = OK, body = Missing)),
)]
pub(super) async fn put(
    Extension(files): Extension<Files>,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Missing>, ApiError> {
    let key = headers.get(CACHE_KEY_HEADER).and_then(|it| it.to_str().ok()?.parse().ok());
    let (mut frames, note_activity) = (Frames::of(body), activity(&files));
    let mut request =
        Request { files: files.clone(), key, count: 0, draft: None, missing: Vec::new() };
    while let group = frames.next(GROUP_BYTES).await?
        && !group.is_empty()
    {
        if files.holder.state() == LeaseState::Ended {
            return Err(ApiError::ended());
        } else if request.count + group.len() > MAX_FRAMES {
            return Err(ApiError::oversized(format!("a batch has at most {MAX_FRAMES} frames")));
        }
        note_activity(0);
        let batches = files.uploads.lock().await.batches.clone();
        let batches = batches.lock_owned().await;
        let mut plan = blocking(move || Plan::of(request, batches, group)).await?;
        let new = std::mem::take(&mut plan.new);
        reserve(&files, &mut *files.uploads.lock().await, new, plan.new_bytes).await?;
        request = blocking(move || plan.carry_out()).await?;
    }
    request.missing.sort_unstable();
    Ok(Json(Missing { missing: request.missing }))
}

struct Request {
    files: Files,
    key: Option<B256>,
    /// The number of frames so far.
    count: usize,
    /// The large file that chunks belong to, and its length.
    draft: Option<(WorkPath, u64)>,
    missing: Vec<usize>,
}

/// What a group of frames will change. Each file and chunk has its frame's number and content.
enum Step {
    Entry(usize, FileEntry, Bytes),
    Chunks(WorkPath, u64, Vec<(usize, Chunk, Bytes)>),
    Commit(FileEntry),
}

struct Plan {
    request: Request,
    batches: OwnedMutexGuard<Batches>,
    writer: Writer,
    steps: Vec<Step>,
    /// The entries that need room, and their size.
    new: Vec<WorkPath>,
    new_bytes: u64,
}

fn cannot(path: &WorkPath) -> impl Fn(io::Error) -> ApiError {
    move |error| ApiError::bad_request("bad_upload", format!("cannot upload {path}: {error}"))
}

fn mismatch(path: &WorkPath) -> ApiError {
    ApiError::conflict("mismatch", format!("cannot upload {path}: its checksum is wrong"))
}

impl Plan {
    fn of(
        request: Request,
        mut batches: OwnedMutexGuard<Batches>,
        frames: Vec<(Put, Bytes)>,
    ) -> Result<Self, ApiError> {
        let (files, key) = (&request.files, request.key);
        if batches.cache.as_ref().map(|it| it.key()) != key {
            batches.cache = key.and_then(|key| files.holder.cache(key));
        }
        let writer = Writer::open(&files.folder).map_err(folder_error)?;
        let (steps, new, new_bytes) = Default::default();
        let mut plan = Self { request, batches, writer, steps, new, new_bytes };
        for (head, content) in frames {
            plan.add(head, content)?;
            plan.request.count += 1;
        }
        Ok(plan)
    }

    fn need(&mut self, path: &WorkPath, bytes: u64) {
        self.new.push(path.clone());
        self.new_bytes = self.new_bytes.saturating_add(bytes);
    }

    fn add(&mut self, head: Put, content: Bytes) -> Result<(), ApiError> {
        let (number, bad) = (self.request.count, |why| ApiError::bad_request("bad_frame", why));
        match head {
            Put::Entry(entry) if !entry.kind.is_file() => {
                if self.writer.work.entry(&entry.path).is_err() {
                    self.need(&entry.path, 0);
                }
                self.steps.push(Step::Entry(number, entry, content));
            }
            Put::Entry(entry) => {
                let id = id_of(entry.hash.ok_or_else(|| bad("a file needs its hash"))?);
                let is_sent = content.len() as u64 == entry.bytes;
                let Batches { verified, cache, .. } = &mut *self.batches;
                if self.writer.has(&entry, verified).map_err(cannot(&entry.path))? {
                    return Ok(());
                } else if entry.bytes > SMALL_FILE_BYTES
                    || !(is_sent || cache.as_ref().is_some_and(|it| it.may_have(&id)))
                {
                    self.request.missing.push(number);
                    return Ok(());
                }
                self.need(&entry.path, entry.bytes);
                self.steps.push(Step::Entry(number, entry, content));
            }
            Put::Draft(path, bytes) => self.request.draft = Some((path, bytes)),
            Put::Chunk(chunk) => {
                let is_whole = [0, chunk.bytes as usize].contains(&content.len());
                let draft = self.request.draft.as_ref().filter(|it| is_whole && chunk.fits(it.1));
                let (path, bytes) = draft.ok_or_else(|| bad("a chunk does not fit its file"))?;
                match self.steps.last_mut() {
                    Some(Step::Chunks(last, its, chunks)) if (&*last, &*its) == (path, bytes) => {
                        chunks.push((number, chunk, content));
                    }
                    _ => {
                        let (path, bytes) = (path.clone(), *bytes);
                        if self.writer.drafts.entry(&path).ok().is_none_or(|it| it.bytes != bytes) {
                            self.need(&path, bytes);
                        }
                        self.steps.push(Step::Chunks(path, bytes, vec![(number, chunk, content)]));
                    }
                }
            }
            Put::Commit(entry) => self.steps.push(Step::Commit(entry)),
        }
        Ok(())
    }

    fn carry_out(mut self) -> Result<Request, ApiError> {
        let (steps, mut arrived) = (std::mem::take(&mut self.steps), Vec::new());
        for step in &steps {
            match step {
                Step::Entry(_, entry, _) if !entry.kind.is_file() => {
                    self.writer.work.apply(entry).map_err(cannot(&entry.path))?;
                }
                Step::Entry(number, entry, content) => {
                    self.write_file(*number, entry, content)?;
                    arrived.extend(entry.hash.map(|hash| (id_of(hash), &content[..])));
                }
                Step::Chunks(path, bytes, chunks) => {
                    self.write_chunks(path, *bytes, chunks).map_err(cannot(path))?;
                    arrived.extend(chunks.iter().map(|(_, chunk, it)| (chunk.id, &it[..])));
                }
                Step::Commit(entry @ FileEntry { path, .. }) => {
                    self.batches.bases.remove(path);
                    let is_right = self.writer.commit(entry, &mut self.batches.verified);
                    is_right.map_err(cannot(path))?.then_some(()).ok_or_else(|| mismatch(path))?;
                }
            }
        }
        if let Some(cache) = &mut self.batches.cache {
            cache.store(&arrived);
            cache.close();
        }
        Ok(self.request)
    }

    fn write_file(&mut self, number: usize, file: &FileEntry, sent: &[u8]) -> Result<(), ApiError> {
        let Batches { verified, cache, .. } = &mut *self.batches;
        let written = if sent.len() as u64 == file.bytes {
            if Some(chunks::hash(sent)) != file.hash {
                return Err(mismatch(&file.path));
            }
            self.writer.write(file, sent, verified)
        } else if let Some(content) = cache.as_mut().and_then(|it| it.read(&id_of(file.hash?)))
            && content.len() as u64 == file.bytes
        {
            self.writer.write(file, &content, verified)
        } else {
            self.request.missing.push(number);
            Ok(())
        };
        written.map_err(cannot(&file.path))
    }

    /// A draft has its full length from the start, and so counts in full against the disk limit.
    fn write_chunks(
        &mut self,
        path: &WorkPath,
        bytes: u64,
        all: &[(usize, Chunk, Bytes)],
    ) -> io::Result<()> {
        let draft = self.writer.drafts.reopen(path)?;
        (draft.metadata()?.len() != bytes).then(|| draft.set_len(bytes)).transpose()?;
        let (named, sent): (Vec<_>, Vec<_>) = all.iter().partition(|it| it.2.is_empty());
        sent.iter()
            .try_for_each(|(_, chunk, content)| draft.write_all_at(content, chunk.offset))?;

        let Batches { bases, cache, .. } = &mut *self.batches;
        if bases.len() >= MAX_BASES && !bases.contains_key(path) {
            bases.clear();
        }
        let older = || Vec::from_iter(self.writer.work.read(path).map(|it| Basis::new(it.0)));
        let (bases, chunks) = (
            bases.entry(path.clone()).or_insert_with(older),
            Vec::from_iter(named.iter().map(|it| it.1)),
        );
        let missing = chunks::assemble(&draft, &chunks, bases, |id| cache.as_mut()?.read(id))?;
        self.request.missing.extend(missing.into_iter().map(|at| named[at].0));
        Ok(())
    }
}
