//! Plain HTTP file routes: uploads while a lease is held, and downloads while its files are kept.

use std::io;

use axum::{
    Extension, Json,
    body::{Body, HttpBody},
    extract::Request,
    http::{StatusCode, header, request::Parts},
    response::{IntoResponse, Response},
};
use gpumart_net::http::{
    ApiError, Params, blocking, path_part, read_body,
    transfer::{self, FileRange},
};
use gpumart_protocol::{
    WorkPath,
    api::{ChangeTree, FileList, LeaseState},
};

use super::{Files, folder_error, not_held, run_scan};
use crate::workdir::{FolderUsage, HashCache, Hashing, ListQuery, Uploads, WorkDir};

/// An upload of this size remeasures the folder first, because the job may have filled it.
const LARGE_BYTES: u64 = 16 << 20;
const MAX_CHANGE_BYTES: usize = 4 << 20;

pub(super) fn work_dir(files: &Files) -> Result<WorkDir, ApiError> {
    WorkDir::open(&files.folder.work()).map_err(folder_error)
}

/// Opens the work folder, or a folder in it. That may be a mount, which a running job has elsewhere.
pub(super) fn root_dir(files: &Files, root: Option<&WorkPath>) -> Result<WorkDir, ApiError> {
    let Some(root) = root else { return work_dir(files) };
    let mounted = files.holder.mounted(root);
    match mounted.and_then(|(mount, rest)| Some((WorkDir::open(&mount).ok()?, rest))) {
        Some((mount, None)) => Ok(mount),
        Some((mount, Some(rest))) => mount.folder(&rest),
        None => work_dir(files)?.folder(root),
    }
    .map_err(|_| no_file(root))
}

pub(super) fn work_path(text: &str) -> Result<WorkPath, ApiError> {
    text.parse().map_err(|error| ApiError::bad_request("bad_path", error))
}

pub(super) fn no_file(path: &WorkPath) -> ApiError {
    ApiError::not_found(format!("no file {path}"))
}

pub(super) fn bad_upload(path: &WorkPath, error: &io::Error) -> ApiError {
    match error.kind() {
        io::ErrorKind::TimedOut => ApiError::interrupted(format!("{path}: no more of it arrived")),
        _ => ApiError::bad_request("bad_upload", format!("{path}: {error}")),
    }
}

pub(super) fn length_of(body: &Body) -> Result<u64, ApiError> {
    body.size_hint().exact().ok_or_else(|| {
        ApiError::new(StatusCode::LENGTH_REQUIRED, "no_length", "an upload needs Content-Length")
    })
}

pub(super) fn file_answer(part: FileRange, body: Body) -> Response {
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::CONTENT_LENGTH, part.body_bytes().to_string()),
    ];
    (headers, body).into_response()
}

/// Lists the files of the work folder.
#[utoipa::path(
    get, path = "/v1/leases/{id}/files", operation_id = "files", security(("lease" = [])),
    params(("id" = gpumart_protocol::LeaseId, Path), ListQuery),
    responses((status = OK, body = FileList)),
)]
pub(super) async fn list(
    Extension(files): Extension<Files>,
    Params(selection): Params<ListQuery>,
) -> Result<Response, ApiError> {
    // Rehash an ended lease's files, because writes through mmap need not update a file's ctime.
    let known = match files.holder.state() {
        LeaseState::Ended => HashCache::default(),
        _ => files.uploads.lock().await.hashes.clone(),
    };
    let has_hashes = selection.hashes;
    let (work, list) = run_scan(move || {
        let work = root_dir(&files, selection.root.as_ref())?;
        let list = work.list(&selection).map_err(|error| {
            selection.under.as_ref().map_or_else(|| folder_error(error), no_file)
        })?;
        Ok((work, FileList { trimmed: files.folder.trimmed().exists(), ..list }))
    })
    .await?;
    if !has_hashes {
        return Ok(Json(list).into_response());
    }

    // JSON allows leading spaces, so one is sent after each step to keep the client waiting.
    let steps =
        futures::stream::try_unfold(Some(Hashing::new(work, list, known)), |hashing| async {
            let Some(mut hashing) = hashing else { return Ok(None) };
            run_scan(move || {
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
    post, path = "/v1/leases/{id}/tree", security(("lease" = [])),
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
        let why = format!("a request may have at most {} paths", ChangeTree::MAX_PATHS);
        return Err(ApiError::oversized(why));
    }
    if files.holder.state() == LeaseState::Ended {
        return Err(ApiError::ended());
    }
    let (work, mut uploads) = (work_dir(&files)?, files.uploads.lock().await);
    let new = entries.iter().map(|it| it.path.clone()).filter(|it| work.entry(it).is_err());
    reserve(&files, &mut uploads, new.collect(), 0).await?;
    blocking(move || {
        remove.iter().for_each(|path| work.prune(path));
        for entry in &entries {
            work.apply(entry).map_err(|error| bad_upload(&entry.path, &error))?;
        }
        Ok(StatusCode::NO_CONTENT)
    })
    .await
}

/// Downloads one file.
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
    let part = FileRange { offset: 0, end, checked: false };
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
    if files.holder.state() != LeaseState::Held {
        work_path(text.trim_end_matches('/'))?;
        return Err(not_held());
    }
    let end = length_of(&body)?;
    if let Some(folder) = text.strip_suffix('/') {
        return create_folder(&files, &work_path(folder)?).await;
    }
    let (path, work) = (work_path(&text)?, work_dir(&files)?);
    let mut uploads = files.uploads.lock().await;
    reserve(&files, &mut uploads, vec![path.clone()], end).await?;
    let file = work.create(&path, end).map_err(|error| bad_upload(&path, &error))?;
    drop(uploads);

    let whole = FileRange { offset: 0, end, checked: false };
    let received = transfer::receive(body, file, whole, drop).await;
    let entry = received.and_then(|_| work.entry(&path)).inspect_err(|_| drop(work.remove(&path)));
    Ok(Json(entry.map_err(|error| bad_upload(&path, &error))?).into_response())
}

pub(super) async fn create_folder(files: &Files, path: &WorkPath) -> Result<Response, ApiError> {
    reserve(files, &mut *files.uploads.lock().await, vec![path.clone()], 0).await?;
    work_dir(files)?.create_folders(path.as_str()).map_err(|error| bad_upload(path, &error))?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

/// Reserves space for new entries, if they fit the limits. The running count overestimates after a
/// file is replaced or a folder is shared, so the folder is measured before a refusal.
pub(super) async fn reserve(
    files: &Files,
    uploads: &mut Uploads,
    paths: Vec<WorkPath>,
    bytes: u64,
) -> Result<(), ApiError> {
    if paths.is_empty() {
        return Ok(());
    }
    let limits = files.limits;
    let bounds = uploads.bounds.map_or_else(|| files.holder.bounds(), Ok)?;
    uploads.bounds = Some(bounds);
    uploads.in_flight.retain(|_, (_, ended)| !ended.is_cancelled());
    let with_parents = paths.iter().map(|it| it.as_str().split('/').count()).sum();
    let quick = uploads.counted.map(|usage| usage.plus(bytes, with_parents));
    let is_current = bytes < LARGE_BYTES || files.holder.state() == LeaseState::Held;
    if let Some(usage) = quick.filter(|it| is_current && it.excess(&limits, bounds).is_none()) {
        files.holder.make_room(usage.bytes).await?;
        uploads.counted = quick;
        return Ok(());
    }
    let (work, drafts) = (work_dir(files)?, files.folder.drafts());
    let promised = Vec::from_iter(uploads.in_flight.iter().map(|(path, it)| (path.clone(), it.0)));
    let measure = move || {
        let drafts = WorkDir::open(&drafts).ok();
        let length = |folder: Option<&WorkDir>, path| {
            folder.and_then(|folder| folder.entry(path).ok()).map_or(0, |entry| entry.bytes)
        };
        let drafted = drafts.as_ref().map_or(FolderUsage::default(), |drafts| drafts.usage(bounds));
        let mut usage = work.usage(bounds).plus(drafted.bytes, drafted.entries);
        for (path, bytes) in &promised {
            usage = usage.plus(bytes.saturating_sub(length(drafts.as_ref(), path)), 0);
        }
        for path in &paths {
            let replaced = length(Some(&work), path).saturating_add(length(drafts.as_ref(), path));
            usage.bytes = usage.bytes.saturating_sub(replaced);
        }
        let usage = usage.plus(bytes, paths.iter().filter(|it| work.entry(it).is_err()).count());
        usage.excess(&limits, bounds).map_or(Ok(usage), |why| Err(ApiError::oversized(why)))
    };
    let usage = run_scan(measure).await?;
    files.holder.make_room(usage.bytes).await?;
    uploads.counted = Some(usage);
    Ok(())
}
