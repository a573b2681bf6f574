//! A lease's work folder: uploads while it is held, and downloads for as long as it is kept.

use std::{io, time::Duration};

use axum::{
    Json,
    body::{Body, HttpBody},
    extract::Request,
    http::{StatusCode, header, request::Parts},
    response::{IntoResponse, Response},
};
use futures::StreamExt;
use gpumart_node::http::ApiError;
use gpumart_protocol::{
    WorkPath,
    api::{FileList, LeaseState},
};
use tokio::{
    fs::File,
    io::{AsyncReadExt, AsyncWriteExt},
    time::timeout,
};
use tokio_util::io::ReaderStream;

use super::{Lease, blocking, folder_error, path_part};
use crate::workdir::{Usage, WorkDir};

/// An upload that sends nothing for this long is dropped.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const CHUNK_BYTES: usize = 256 * 1024;

fn work_dir(lease: &Lease) -> Result<WorkDir, ApiError> {
    WorkDir::open(&lease.job.folder.work()).map_err(folder_error)
}

fn work_path(text: &str) -> Result<WorkPath, ApiError> {
    text.parse().map_err(|error| ApiError::bad_request("bad_path", error))
}

pub(super) async fn list(lease: Lease) -> Result<Json<FileList>, ApiError> {
    blocking(move || Ok(Json(work_dir(&lease)?.list()))).await
}

pub(super) async fn download(lease: Lease, mut parts: Parts) -> Result<Response, ApiError> {
    let path = work_path(&path_part(&mut parts, "path").await?)?;
    let missing = |_| ApiError::new(StatusCode::NOT_FOUND, "not_found", format!("no file {path}"));
    let (file, bytes) = work_dir(&lease)?.read(&path).map_err(missing)?;
    let body = ReaderStream::with_capacity(File::from_std(file).take(bytes), CHUNK_BYTES);
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::CONTENT_LENGTH, bytes.to_string()),
    ];
    Ok((headers, Body::from_stream(body)).into_response())
}

/// Writes a file, or makes a folder if the path ends in `/`.
pub(super) async fn upload(lease: Lease, request: Request) -> Result<Response, ApiError> {
    let (mut parts, body) = request.into_parts();
    let text = path_part(&mut parts, "path").await?;
    let folder = text.strip_suffix('/');
    let path = work_path(folder.unwrap_or(&text))?;
    if lease.state() != LeaseState::Held {
        return Err(ApiError::conflict("not_held", "files are uploaded while the lease is held"));
    }
    let bytes = body.size_hint().exact().ok_or_else(|| {
        ApiError::new(StatusCode::LENGTH_REQUIRED, "no_length", "an upload needs Content-Length")
    })?;
    let cannot = |error: io::Error| ApiError::bad_request("bad_upload", format!("{path}: {error}"));

    let work = work_dir(&lease)?;
    let mut uploads = lease.uploads.lock().await;
    *uploads = Some(reserve(&lease, *uploads, &path, bytes).await?);
    if folder.is_some() {
        work.create_folder(&path).map_err(cannot)?;
        return Ok(StatusCode::NO_CONTENT.into_response());
    }
    let file = File::from_std(work.create(&path, bytes).map_err(cannot)?);
    drop(uploads);

    if let Err(error) = receive(body, file).await {
        let _ = work.remove(&path);
        return Err(cannot(error));
    }
    Ok(Json(work.entry(&path).map_err(cannot)?).into_response())
}

/// The folder's usage with one more upload in it, if that is within the limits.
///
/// `counted` is too high after a file was replaced or a folder shared, so before a refusal the
/// folder is measured.
async fn reserve(
    lease: &Lease,
    counted: Option<Usage>,
    path: &WorkPath,
    bytes: u64,
) -> Result<Usage, ApiError> {
    let add = move |usage: Usage, entries| Usage {
        bytes: usage.bytes.saturating_add(bytes),
        entries: usage.entries + entries,
        ..usage
    };
    let (limits, most_entries) = (lease.terms.limits, path.as_str().split('/').count());
    let quick = counted.map(|usage| add(usage, most_entries));
    if let Some(usage) = quick.filter(|usage| usage.excess(&limits).is_none()) {
        return Ok(usage);
    }
    let (work, path) = (work_dir(lease)?, path.clone());
    blocking(move || {
        let mut usage = add(work.usage(), 1);
        usage.bytes -= work.entry(&path).map_or(0, |replaced| replaced.bytes).min(usage.bytes);
        usage.excess(&limits).map_or(Ok(usage), |why| Err(ApiError::oversized(why)))
    })
    .await
}

async fn receive(body: Body, mut file: File) -> io::Result<()> {
    let mut chunks = body.into_data_stream();
    while let Some(chunk) = timeout(STALL_TIMEOUT, chunks.next()).await? {
        file.write_all(&chunk.map_err(io::Error::other)?).await?;
    }
    file.flush().await
}
