//! Resumable, checksummed uploads and downloads: see [`transfer`].
//!
//! An upload is written to a drafts folder that the job cannot see, and moved once it is complete.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Extension, Json,
    extract::Request,
    http::request::Parts,
    response::{IntoResponse, Response},
};
use gpumart_net::http::{
    ApiError, Params, blocking, path_part,
    transfer::{self, FileRange, HASH_BYTES},
};
use gpumart_protocol::api::{FileEntry, FileList, LeaseState};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio_util::sync::CancellationToken;
use utoipa::IntoParams;

use super::{
    Files,
    files::{
        bad_upload, create_folder, file_answer, length_of, no_file, reserve, work_dir, work_path,
    },
    folder_error, run_scan,
};
use crate::workdir::{ListQuery, WorkDir};

const NOTE_ACTIVITY_EVERY: Duration = Duration::from_millis(500);

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Resume {
    offset: u64,
    /// Whether the uploaded file is executable.
    executable: bool,
}

/// Returns a progress callback that marks the lease as active, for the worker's idle check.
pub(super) fn activity(files: &Files) -> impl Fn(u64) + Clone + Send + 'static {
    let (marker, last) = (files.folder.active(), Arc::new(Mutex::new(None::<Instant>)));
    move |_| {
        let mut last = last.lock();
        if last.is_none_or(|at| at.elapsed() > NOTE_ACTIVITY_EVERY) {
            *last = Some(Instant::now());
            let _ = fs::write(&marker, ".");
        }
    }
}

fn bad_offset(bytes: u64) -> ApiError {
    ApiError::conflict("bad_offset", format!("the offset is past the file's {bytes} bytes"))
}

/// Lists interrupted uploads, with the bytes received of each.
#[utoipa::path(
    get, path = "/v1/leases/{id}/transfers", security(("lease" = [])),
    params(("id" = gpumart_protocol::LeaseId, Path)),
    responses((status = OK, body = FileList)),
)]
pub(super) async fn drafts(Extension(files): Extension<Files>) -> Result<Json<FileList>, ApiError> {
    let list = move || WorkDir::open(&files.folder.drafts())?.list(&ListQuery::default());
    run_scan(move || Ok(Json(list().unwrap_or_default()))).await
}

/// Downloads a file from an offset, followed by its BLAKE3 hash.
#[utoipa::path(
    get, path = "/v1/leases/{id}/transfers/{path}", security(("lease" = [])),
    params(("id" = gpumart_protocol::LeaseId, Path), ("path" = String, Path), Resume),
    responses((status = OK, body = Vec<u8>, content_type = "application/octet-stream")),
)]
pub(super) async fn send(
    Extension(files): Extension<Files>,
    Params(Resume { offset, .. }): Params<Resume>,
    mut parts: Parts,
) -> Result<Response, ApiError> {
    let path = work_path(&path_part(&mut parts, "path").await?)?;
    let (file, end) = work_dir(&files)?.read(&path).map_err(|_| no_file(&path))?;
    if offset > end {
        return Err(bad_offset(end));
    }
    let part = FileRange { offset, end, checked: true };
    Ok(file_answer(part, transfer::send(file, part, activity(&files))))
}

/// Uploads a file from an offset, followed by its BLAKE3 hash.
#[utoipa::path(
    put, path = "/v1/leases/{id}/transfers/{path}", security(("lease" = [])),
    params(("id" = gpumart_protocol::LeaseId, Path), ("path" = String, Path), Resume),
    request_body(content = Vec<u8>, content_type = "application/octet-stream"),
    responses((status = OK, body = gpumart_protocol::api::FileEntry), (status = NO_CONTENT)),
)]
pub(super) async fn receive(
    Extension(files): Extension<Files>,
    Params(Resume { offset, executable }): Params<Resume>,
    request: Request,
) -> Result<Response, ApiError> {
    let (mut parts, body) = request.into_parts();
    let text = path_part(&mut parts, "path").await?;
    let path = work_path(text.strip_suffix('/').unwrap_or(&text))?;
    if files.holder.state() == LeaseState::Ended {
        return Err(ApiError::ended());
    }
    if text.ends_with('/') {
        return create_folder(&files, &path).await;
    }
    let end = length_of(&body)?.checked_sub(HASH_BYTES).and_then(|rest| rest.checked_add(offset));
    let end = end.ok_or_else(|| ApiError::bad_request("bad_upload", "the body has no checksum"))?;
    let cannot = |error: io::Error| bad_upload(&path, &error);

    // A killed client can still appear to be sending, so a new upload of the path replaces it.
    let (ended, folder) = (CancellationToken::new(), files.folder.drafts());
    let _ending = ended.clone().drop_guard();
    let mut uploads = files.uploads.lock().await;
    uploads.in_flight.remove(&path).inspect(|(_, earlier)| earlier.cancel());
    reserve(&files, &mut uploads, vec![path.clone()], end).await?;
    uploads.in_flight.insert(path.clone(), (end, ended.clone()));
    let drafts = fs::create_dir_all(&folder).and_then(|()| WorkDir::open(&folder));
    let drafts = drafts.map_err(folder_error)?;
    let draft = drafts.reopen(&path).map_err(cannot)?;
    drop(uploads);

    let draft = blocking(move || rewind(draft, offset, executable)).await?;
    let receiving =
        transfer::receive(body, draft, FileRange { offset, end, checked: true }, activity(&files));
    let received = ended.run_until_cancelled(receiving).await;
    let _turn = files.uploads.lock().await;
    let replaced = || ApiError::conflict("replaced", "another upload of this file has begun");
    match received.filter(|_| !ended.is_cancelled()).ok_or_else(replaced)? {
        Err(error) if transfer::is_mismatch(&error) => {
            let _ = drafts.remove(&path);
            Err(ApiError::conflict("mismatch", format!("{path}: {error}")))
        }
        received => {
            let work = work_dir(&files)?;
            let hash = Some(received.map_err(cannot)?);
            let entry = drafts.entry(&path).map_err(cannot)?;
            work.commit(&drafts, &path).map_err(cannot)?;
            Ok(Json(FileEntry { hash, ..entry }).into_response())
        }
    }
}

fn rewind(draft: File, offset: u64, executable: bool) -> Result<File, ApiError> {
    let bytes = draft.lock().and_then(|()| draft.metadata()).map_err(ApiError::internal)?.len();
    if offset > bytes {
        return Err(bad_offset(bytes));
    }
    let mode = Permissions::from_mode(if executable { 0o755 } else { 0o644 });
    draft.set_len(offset).and_then(|()| draft.set_permissions(mode)).map_err(ApiError::internal)?;
    Ok(draft)
}
