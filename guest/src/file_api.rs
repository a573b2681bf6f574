//! A lease's work folder, for any HTTP client: plain uploads while it is held, and lists and
//! downloads for as long as it is kept.

use std::{fs, io, sync::Arc};

use axum::{
    Extension, Json,
    body::{Body, HttpBody},
    extract::{Request, State},
    http::{StatusCode, header, request::Parts},
    response::{IntoResponse, Response},
};
use gpumart_node::http::{
    ApiError, Params, read_body,
    transfer::{self, Part},
};
use gpumart_protocol::{
    Sales, WorkPath,
    api::{ChangeTree, FileList, LeaseState, TakeWork},
};

use super::{
    Files, Lease, Leases, blocking, folder_error, is_same_secret, json_body, path_part, walking,
};
use crate::{
    lease::has_ended,
    workdir::{Bounds, Hashing, KnownHashes, Selection, Uploads, Usage, WorkDir},
};

/// Before an upload of this size, the folder is measured even if it seems to have room: the job may
/// have filled it since.
const LARGE_BYTES: u64 = 16 << 20;
const MAX_CHANGE_BYTES: usize = 4 << 20;

pub(super) fn work_dir(files: &Files) -> Result<WorkDir, ApiError> {
    WorkDir::open(&files.folder.work()).map_err(folder_error)
}

fn bounds(files: &Files) -> Result<Bounds, ApiError> {
    Ok(files.folder.spec().map_err(ApiError::internal)?.bounds())
}

pub(super) fn work_path(text: &str) -> Result<WorkPath, ApiError> {
    text.parse().map_err(|error| ApiError::bad_request("bad_path", error))
}

pub(super) fn no_file(path: &WorkPath) -> ApiError {
    ApiError::not_found(format!("no file {path}"))
}

pub(super) fn bad_upload(path: &WorkPath, error: &io::Error) -> ApiError {
    ApiError::bad_request("bad_upload", format!("{path}: {error}"))
}

pub(super) fn length_of(body: &Body) -> Result<u64, ApiError> {
    body.size_hint().exact().ok_or_else(|| {
        ApiError::new(StatusCode::LENGTH_REQUIRED, "no_length", "an upload needs Content-Length")
    })
}

pub(super) fn file_answer(part: Part, body: Body) -> Response {
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::CONTENT_LENGTH, part.body_bytes().to_string()),
    ];
    (headers, body).into_response()
}

/// The files of the work folder.
#[utoipa::path(
    get, path = "/v1/leases/{id}/files", operation_id = "files", security(("lease" = [])),
    params(("id" = gpumart_protocol::LeaseId, Path), Selection),
    responses((status = OK, body = FileList)),
)]
pub(super) async fn list(
    Extension(files): Extension<Files>,
    Params(selection): Params<Selection>,
) -> Result<Response, ApiError> {
    // An ended lease's files are read afresh, since a mapped file can change with no new stamp.
    let known = match files.state() {
        LeaseState::Ended => KnownHashes::default(),
        _ => files.uploads.lock().await.hashes.clone(),
    };
    let has_hashes = selection.hashes;
    let (work, list) = walking(move || {
        let work = work_dir(&files)?;
        let list = work.list(&selection).map_err(|error| {
            selection.under.as_ref().map_or_else(|| folder_error(error), no_file)
        })?;
        Ok((work, FileList { trimmed: files.folder.trimmed().exists(), ..list }))
    })
    .await?;
    if !has_hashes {
        return Ok(Json(list).into_response());
    }

    // JSON may begin with spaces, and one after each step shows the client that we are at work.
    let steps =
        futures::stream::try_unfold(Some(Hashing::new(work, list, known)), |hashing| async {
            let Some(mut hashing) = hashing else { return Ok(None) };
            walking(move || {
                Ok(Some(match hashing.step() {
                    true => (serde_json::to_vec(&hashing.list).map_err(ApiError::internal)?, None),
                    false => (vec![b' '], Some(hashing)),
                }))
            })
            .await
        });
    Ok(([(header::CONTENT_TYPE, "application/json")], Body::from_stream(steps)).into_response())
}

/// Deletes entries, makes folders and links, and sets modes and times.
#[utoipa::path(
    post,
    path = "/v1/leases/{id}/tree",
    security(("lease" = [])),
    params(("id" = gpumart_protocol::LeaseId, Path)),
    request_body = ChangeTree,
    responses((status = NO_CONTENT)),
)]
pub(super) async fn change(
    Extension(files): Extension<Files>,
    body: Body,
) -> Result<StatusCode, ApiError> {
    let ChangeTree { remove, entries } =
        serde_json::from_slice(&read_body(body, MAX_CHANGE_BYTES).await?)
            .map_err(|error| ApiError::bad_request("bad_request", error))?;
    if remove.len() + entries.len() > ChangeTree::MAX_PATHS {
        return Err(ApiError::oversized(format!(
            "a request has up to {} paths",
            ChangeTree::MAX_PATHS
        )));
    }
    if files.state() == LeaseState::Ended {
        return Err(has_ended());
    }
    let (work, mut uploads) = (work_dir(&files)?, files.uploads.lock().await);
    let new = Vec::from_iter(entries.iter().filter(|it| work.entry(&it.path).is_err()));
    if let Some(first) = new.first() {
        reserve_many(&files, &mut uploads, &first.path, 0, new.len()).await?;
    }
    blocking(move || {
        remove.iter().for_each(|path| work.prune(path));
        entries
            .iter()
            .try_for_each(|it| work.apply(it).map_err(|error| bad_upload(&it.path, &error)))?;
        Ok(StatusCode::NO_CONTENT)
    })
    .await
}

/// One file.
#[utoipa::path(
    get, path = "/v1/leases/{id}/files/{path}", security(("lease" = [])),
    params(("id" = gpumart_protocol::LeaseId, Path), ("path" = String, Path)),
    responses((status = OK, body = Vec<u8>, content_type = "application/octet-stream")),
)]
pub(super) async fn download(
    Extension(files): Extension<Files>,
    mut parts: Parts,
) -> Result<Response, ApiError> {
    let path = work_path(&path_part(&mut parts, "path").await?)?;
    let (file, end) = work_dir(&files)?.read(&path).map_err(|_| no_file(&path))?;
    let part = Part { offset: 0, end, checked: false };
    Ok(file_answer(part, transfer::send(file, part, drop)))
}

/// Writes a file, or makes a folder if the path ends in `/`.
#[utoipa::path(
    put, path = "/v1/leases/{id}/files/{path}", security(("lease" = [])),
    params(("id" = gpumart_protocol::LeaseId, Path), ("path" = String, Path)),
    request_body(content = Vec<u8>, content_type = "application/octet-stream"),
    responses((status = OK, body = gpumart_protocol::api::FileEntry), (status = NO_CONTENT)),
)]
pub(super) async fn upload(
    Extension(files): Extension<Files>,
    request: Request,
) -> Result<Response, ApiError> {
    let (mut parts, body) = request.into_parts();
    let text = path_part(&mut parts, "path").await?;
    if files.state() != LeaseState::Held {
        work_path(text.trim_end_matches('/'))?;
        return Err(not_held());
    }
    let end = length_of(&body)?;
    if let Some(folder) = text.strip_suffix('/') {
        return create_folder(&files, &work_path(folder)?).await;
    }
    let (path, work) = (work_path(&text)?, work_dir(&files)?);
    let mut uploads = files.uploads.lock().await;
    reserve(&files, &mut uploads, &path, end).await?;
    let file = work.create(&path, end).map_err(|error| bad_upload(&path, &error))?;
    drop(uploads);

    let received =
        transfer::receive(body, file, Part { offset: 0, end, checked: false }, drop).await;
    let entry = received.and_then(|_| work.entry(&path)).inspect_err(|_| drop(work.remove(&path)));
    Ok(Json(entry.map_err(|error| bad_upload(&path, &error))?).into_response())
}

fn not_held() -> ApiError {
    ApiError::conflict("not_held", "files are uploaded while the lease is held")
}

pub(super) async fn create_folder(files: &Files, path: &WorkPath) -> Result<Response, ApiError> {
    reserve(files, &mut *files.uploads.lock().await, path, 0).await?;
    work_dir(files)?.create_folders(path.as_str()).map_err(|error| bad_upload(path, &error))?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

/// Counts one more upload, if that is within the limits.
///
/// The count is too high after a file was replaced or a folder shared, so before a refusal the
/// folder is measured.
pub(super) async fn reserve(
    files: &Files,
    uploads: &mut Uploads,
    path: &WorkPath,
    bytes: u64,
) -> Result<(), ApiError> {
    reserve_many(files, uploads, path, bytes, 1).await
}

async fn reserve_many(
    files: &Files,
    uploads: &mut Uploads,
    path: &WorkPath,
    bytes: u64,
    entries: usize,
) -> Result<(), ApiError> {
    let (limits, bounds) = (files.limits, uploads.bounds.map_or_else(|| bounds(files), Ok)?);
    uploads.bounds = Some(bounds);
    uploads.under_way.retain(|_, (_, ended)| !ended.is_cancelled());
    let quick = uploads
        .counted
        .map(|usage| usage.plus(bytes, entries - 1 + path.as_str().split('/').count()));
    let is_current = bytes < LARGE_BYTES || files.state() == LeaseState::Held;
    if let Some(usage) = quick.filter(|usage| is_current && usage.excess(&limits, bounds).is_none())
    {
        files.make_room(usage.bytes).await?;
        uploads.counted = quick;
        return Ok(());
    }
    let (work, path, drafts) = (work_dir(files)?, path.clone(), files.folder.drafts());
    let promised: Vec<_> =
        uploads.under_way.iter().map(|(path, it)| (path.clone(), it.0)).collect();
    let measure = move || {
        let drafts = WorkDir::open(&drafts).ok();
        let length = |folder: Option<&WorkDir>, path| {
            folder.and_then(|folder| folder.entry(path).ok()).map_or(0, |entry| entry.bytes)
        };
        let drafted = drafts.as_ref().map_or(Usage::default(), |drafts| drafts.usage(bounds));
        let mut usage = work.usage(bounds).plus(drafted.bytes, drafted.entries);
        for (path, bytes) in &promised {
            usage = usage.plus(bytes.saturating_sub(length(drafts.as_ref(), path)), 0);
        }
        let replaced = length(Some(&work), &path).saturating_add(length(drafts.as_ref(), &path));
        usage.bytes = usage.bytes.saturating_sub(replaced);
        let usage = usage.plus(bytes, entries);
        usage.excess(&limits, bounds).map_or(Ok(usage), |why| Err(ApiError::oversized(why)))
    };
    let usage = walking(measure).await?;
    files.make_room(usage.bytes).await?;
    uploads.counted = Some(usage);
    Ok(())
}

/// Moves an ended lease's work folder to a held one that has no files yet.
#[utoipa::path(
    post, path = "/v1/leases/{id}/take", security(("lease" = [])),
    params(("id" = gpumart_protocol::LeaseId, Path)),
    request_body = TakeWork,
    responses((status = NO_CONTENT)),
)]
pub(super) async fn take(
    State(leases): State<Arc<Leases>>,
    lease: Lease,
    body: Body,
) -> Result<StatusCode, ApiError> {
    let TakeWork { lease: id, token } = json_body(body).await?;
    let earlier = match is_same_secret(&token, &leases.world.token(id)) {
        true => leases.find(id).await?,
        false => None,
    };
    let unknown = || ApiError::not_found("no lease has that token");
    let (earlier, mut uploads) = (earlier.ok_or_else(unknown)?, lease.uploads.lock().await);
    let (taker, note) = (lease.clone(), lease.job.folder.taken());
    if fs::read_to_string(&note).is_ok_and(|taken| taken == id.to_string()) {
        return Ok(StatusCode::NO_CONTENT);
    }
    if earlier.state() != LeaseState::Ended {
        return Err(ApiError::conflict("not_ended", format!("lease {id} has not ended")));
    }
    uploads.counted = None;
    let (_no_eviction, disk) =
        (leases.world.disk.evictions.lock().await, leases.world.disk.clone());
    if earlier.job.folder.trimmed().exists() {
        return Err(ApiError::new(
            StatusCode::GONE,
            "gone",
            "some of that lease's files were deleted to make room",
        ));
    }
    walking(move || {
        let bounds = bounds(&Files::of(&taker))?;
        let usage = work_dir(&Files::of(&earlier))?.usage(bounds);
        if let Some(why) = usage.excess(&taker.terms.limits, bounds) {
            return Err(ApiError::oversized(why));
        }
        if taker.state() != LeaseState::Held {
            return Err(not_held());
        }
        // A rename replaces a folder only if that is empty.
        fs::rename(earlier.job.folder.work(), taker.job.folder.work()).map_err(
            |error| match error.kind() {
                io::ErrorKind::DirectoryNotEmpty => {
                    ApiError::conflict("not_empty", "this lease has files already")
                }
                _ => folder_error(error),
            },
        )?;
        disk.forget(id);
        if taker.status.borrow().waiting {
            disk.restore_waiting(taker.terms.lease, usage.bytes);
        }
        // That notice was the earlier lease's.
        let _ = fs::remove_file(taker.job.folder.work().join(Sales::NOTICE_FILE));
        fs::write(note, id.to_string()).map_err(folder_error)?;
        Ok(StatusCode::NO_CONTENT)
    })
    .await
}
