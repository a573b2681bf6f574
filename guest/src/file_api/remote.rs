//! Moves files between a work folder and the URLs that its buyer gives, such as a bucket's.
//!
//! The work lasts only as long as its request, and nothing is retried here: the buyer can sign anew.

use std::{
    fs,
    io::{ErrorKind, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{
    Extension,
    body::Body,
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
};
use futures::{StreamExt, future::join_all, stream};
use gpumart_net::{
    checksum,
    chunks::hash_file,
    http::{ApiError, blocking, read_body},
};
use gpumart_protocol::{
    B256,
    api::{FileEntry, LeaseState},
    remote::{Export, Failure, FailureKind, Import, MAX_TRANSFERS, Transferred},
};
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use tokio::{task::spawn_blocking, time::timeout};

use super::{
    Files,
    files::{reserve, root_dir, work_dir},
    folder_error, run_scan,
    transfers::activity,
};
use crate::{
    internet::Internet,
    workdir::{Bounds, Reader, Verified, Writer},
};

const MAX_BODY_BYTES: usize = 4 << 20;
const KEEP_ALIVE_EVERY: Duration = Duration::from_secs(5);
/// Nobody pays for an ended lease's requests, so they may send its files only this many times.
const ENDED_COPIES: u64 = 4;
/// What a request counts for besides its content.
const REQUEST_BYTES: u64 = 16 << 10;
/// The file with the bytes that an ended lease may still send.
const ALLOWANCE: &str = "allowance";

pub(super) async fn json_body<T: DeserializeOwned>(body: Body) -> Result<T, ApiError> {
    serde_json::from_slice(&read_body(body, MAX_BODY_BYTES).await?)
        .map_err(|error| ApiError::bad_request("bad_request", error))
}

async fn list_body<T: DeserializeOwned>(body: Body) -> Result<Vec<T>, ApiError> {
    let too_many = || ApiError::oversized(format!("a request has at most {MAX_TRANSFERS} files"));
    Some(json_body::<Vec<T>>(body).await?)
        .filter(|it| it.len() <= MAX_TRANSFERS)
        .ok_or_else(too_many)
}

/// The leases that have ended share one set of limits.
pub(super) async fn internet(files: &Files) -> Result<Internet, ApiError> {
    let none = || ApiError::conflict("no_internet", "this host gives its leases no internet");
    let shared = files.holder.internet().ok_or_else(none)?;
    if files.holder.state() == LeaseState::Ended {
        return Ok(shared);
    }
    Ok(files.uploads.lock().await.internet.get_or_insert_with(|| shared.for_one_lease()).clone())
}

/// Answers with the work's result as JSON, after a space now and then to keep the client waiting.
pub fn when_done(
    files: &Files,
    work: impl Future<Output = impl Serialize> + Send + 'static,
) -> Response {
    let pieces = stream::unfold(Some((Box::pin(work), activity(files))), async |state| {
        let (mut work, note_activity) = state?;
        note_activity(0);
        Some(match timeout(KEEP_ALIVE_EVERY, &mut work).await {
            Ok(result) => (serde_json::to_vec(&result), None),
            Err(_) => (Ok(vec![b' ']), Some((work, note_activity))),
        })
    });
    ([(CONTENT_TYPE, "application/json")], Body::from_stream(pieces)).into_response()
}

fn fatal(why: impl std::fmt::Display) -> Failure {
    FailureKind::Fatal.because(format!("on the host: {why}"))
}

/// Fetches files, or parts of them, from URLs.
#[utoipa::path(
    post, path = "/v1/leases/{id}/import", security(("lease" = [])),
    params(("id" = gpumart_protocol::LeaseId, Path)),
    request_body = Vec<Import>,
    responses((status = OK, body = Vec<Transferred>)),
)]
pub(super) async fn import(
    Extension(files): Extension<Files>,
    body: Body,
) -> Result<Response, ApiError> {
    let (imports, internet) = (list_body::<Import>(body).await?, internet(&files).await?);
    if files.holder.state() == LeaseState::Ended {
        return Err(ApiError::ended());
    }
    let fits = |Import { file, part, .. }: &Import| {
        let end = part.as_ref().map_or(Some(0), |it| it.offset.checked_add(it.bytes));
        file.kind.is_file() && end.is_some_and(|end| end <= file.bytes)
    };
    if !imports.iter().all(fits) {
        return Err(ApiError::bad_request("bad_request", "a part does not fit its file"));
    }
    // Each draft gets its full length while the lock is held, and so counts in full from then on.
    let (writer, mut uploads) =
        (Writer::open(&files.folder).map_err(folder_error)?, files.uploads.lock().await);
    let is_new = |it: &&FileEntry| {
        writer.drafts.entry(&it.path).ok().is_none_or(|draft| draft.bytes != it.bytes)
    };
    let new = Vec::from_iter(imports.iter().map(|it| &it.file).filter(is_new).cloned());
    let bytes = new.iter().fold(0_u64, |all, it| all.saturating_add(it.bytes));
    reserve(&files, &mut uploads, new.iter().map(|it| it.path.clone()).collect(), bytes).await?;
    let create = move || {
        let created =
            new.iter().try_for_each(|it| writer.drafts.create(&it.path, it.bytes).map(drop));
        created.map_err(|why| ApiError::bad_request("bad_upload", why))
    };
    blocking(create).await?;
    drop(uploads);

    let own = files.clone();
    Ok(when_done(&files, async move {
        let one = |import| async {
            match import_one(&own, &internet, import).await {
                Ok(hash) => Transferred { hash, ..Transferred::default() },
                Err(failure) => Transferred { failure: Some(failure), ..Transferred::default() },
            }
        };
        join_all(imports.into_iter().map(one)).await
    }))
}

async fn import_one(
    files: &Files,
    internet: &Internet,
    import: Import,
) -> Result<Option<B256>, Failure> {
    let Import { file, part, is_last, checksum } = import;
    if let Some(part) = &part {
        let write = |offset: u64, piece: Vec<u8>| {
            let (files, path, offset) = (files.clone(), file.path.clone(), part.offset + offset);
            // The draft is opened each time, so that a straggler cannot write into a finished file.
            let write = move || match files.holder.state() {
                LeaseState::Ended => Err(std::io::Error::other("the lease has ended")),
                _ => {
                    let drafts = Writer::open(&files.folder)?.drafts;
                    let written = drafts.rewrite(&path)?.write_all_at(&piece, offset);
                    // The host needs the room back, to settle the lease.
                    written.inspect_err(|it| {
                        _ = (it.kind() == ErrorKind::StorageFull).then(|| drafts.remove(&path))
                    })
                }
            };
            async { spawn_blocking(write).await? }
        };
        internet.get(part, write).await?;
    }
    if !is_last {
        return Ok(None);
    }
    let mut writer = Writer::open(&files.folder).map_err(fatal)?;
    let commit = move || {
        let (draft, bytes) = writer.drafts.read(&file.path)?;
        let hash = hash_file(&draft, bytes)?;
        let is_right = file.hash.is_none_or(|it| it == hash)
            && checksum.map_or(Ok(true), |it| checksum::matches(&draft, &it))?;
        match is_right {
            true => writer.place(&draft, file.path.as_str(), &file, &mut Verified::default())?,
            false => writer.drafts.remove(&file.path)?,
        }
        std::io::Result::Ok(is_right.then_some(hash))
    };
    let hash = spawn_blocking(commit).await.map_err(fatal)?.map_err(fatal)?;
    hash.map(Some).ok_or_else(|| FailureKind::Mismatch.because("its content has the wrong hash"))
}

/// Sends files, or parts of them, to URLs.
#[utoipa::path(
    post, path = "/v1/leases/{id}/export", security(("lease" = [])),
    params(("id" = gpumart_protocol::LeaseId, Path)),
    request_body = Vec<Export>,
    responses((status = OK, body = Vec<Transferred>)),
)]
pub(super) async fn export(
    Extension(files): Extension<Files>,
    body: Body,
) -> Result<Response, ApiError> {
    let (exports, internet) = (list_body::<Export>(body).await?, internet(&files).await?);
    if !exports
        .iter()
        .all(|it| it.offset.checked_add(it.bytes).is_some_and(|end| end <= it.file.bytes))
    {
        return Err(ApiError::bad_request("bad_request", "a part does not fit its file"));
    }
    let bytes = exports
        .iter()
        .fold(0_u64, |all, it| all.saturating_add(it.bytes).saturating_add(REQUEST_BYTES));
    let (own, meter) = (files.clone(), Meter::open(&files, bytes).await?);
    Ok(when_done(&files, async move {
        let one = |export| async {
            match export_one(&own, &internet, export, &meter).await {
                Ok(etag) => Transferred { etag, ..Transferred::default() },
                Err(failure) => Transferred { failure: Some(failure), ..Transferred::default() },
            }
        };
        join_all(exports.into_iter().map(one)).await
    }))
}

async fn export_one(
    files: &Files,
    internet: &Internet,
    Export { root, file, offset, bytes, url }: Export,
    meter: &Meter,
) -> Result<Option<String>, Failure> {
    let folder = root_dir(files, root.as_ref()).map_err(|why| FailureKind::Changed.because(why))?;
    let range = (bytes > 0).then_some((FileEntry { hash: None, ..file }, offset..offset + bytes));
    let content = Reader::take(&Reader::new(folder, range.into_iter().collect()), bytes);
    internet.put(&url, bytes, meter.count(content)).await
}

/// Takes what a request sends out of its lease's allowance, if that lease has ended.
pub(super) struct Meter {
    allowance: Option<PathBuf>,
    reserved: u64,
    sent: Arc<AtomicU64>,
}

/// Changes the allowance in a file, unless `change` refuses.
fn update(path: &Path, change: impl FnOnce(u64) -> Option<u64>) -> Option<()> {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let left = change(fs::read_to_string(path).ok()?.parse().ok()?)?;
    gpumart_net::replace_file(path, left.to_string()).ok()
}

impl Meter {
    /// Sets `reserved` bytes aside until the request is over, so that no other can use them too.
    pub(super) async fn open(files: &Files, reserved: u64) -> Result<Self, ApiError> {
        if files.holder.state() != LeaseState::Ended {
            return Ok(Self { allowance: None, reserved, sent: Arc::default() });
        }
        let (path, work) = (files.folder.join(ALLOWANCE), work_dir(files)?);
        if !path.exists() {
            let usage = run_scan(move || Ok(work.usage(Bounds::CONTAINER))).await?;
            let once = usage.bytes.saturating_add((usage.entries as u64 + 256) * REQUEST_BYTES);
            let all = once.saturating_mul(ENDED_COPIES);
            let _ = fs::File::create_new(&path).and_then(|mut it| write!(it, "{all}"));
        }
        update(&path, |left| left.checked_sub(reserved).filter(|left| *left > 0)).ok_or_else(
            || {
                let why = format!(
                    "an ended lease may send its files {ENDED_COPIES} times; fetch them with `cp`"
                );
                ApiError::conflict("no_allowance", why)
            },
        )?;
        Ok(Self { allowance: Some(path), reserved, sent: Arc::default() })
    }

    pub(super) fn count<S>(&self, content: S) -> impl stream::Stream<Item = S::Item> + use<S>
    where
        S: stream::Stream<Item = Result<Vec<u8>, Failure>>,
    {
        let sent = self.sent.clone();
        sent.fetch_add(REQUEST_BYTES, Relaxed);
        content.inspect(move |piece| {
            _ = sent.fetch_add(piece.as_ref().map_or(0, Vec::len) as u64, Relaxed)
        })
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        if let Some(path) = &self.allowance {
            update(path, |left| {
                Some((left + self.reserved).saturating_sub(self.sent.load(Relaxed)))
            });
        }
    }
}
