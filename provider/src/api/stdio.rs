//! A job's log and its standard input.

use std::{
    fs,
    io::{self, SeekFrom},
    os::unix::fs::FileExt,
    time::Instant,
};

use axum::{
    body::Body,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use gpumart_guest::file_api::folder_error;
use gpumart_net::http::{ApiError, Params, blocking, read_body};
use gpumart_protocol::{
    api::{LeaseState, MAX_STDIN_BYTES, MAX_STDIN_CHUNK_BYTES},
    log::{Frame, Stream},
};
use gpumart_runtime::job::poll_pause;
use serde::Deserialize;
use tokio::{
    fs::File,
    io::{AsyncReadExt, AsyncSeekExt},
};
use utoipa::IntoParams;

use super::{ApiResult, Lease};

const READ_BYTES: usize = 256 * 1024;

#[derive(Clone, Copy, Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(default, deny_unknown_fields)]
pub(super) struct LogView {
    /// Only this stream.
    stream: Option<Stream>,
    /// Whether to keep the answer open until the lease ends.
    follow: bool,
    /// Whether to send frames, which tell the streams apart and give offsets to resume at.
    frames: bool,
    /// Where in the framed log to begin.
    offset: u64,
}

/// The job's output.
#[utoipa::path(
    get, path = "/v1/leases/{id}/logs", security(("lease" = [])),
    params(("id" = gpumart_protocol::LeaseId, Path), LogView),
    responses((status = OK, content((String = "text/plain"), (Vec<u8> = "application/octet-stream")))),
)]
pub(super) async fn logs(lease: Lease, Params(view): Params<LogView>) -> ApiResult<Response> {
    let mut file = File::open(lease.job.folder.log()).await.map_err(folder_error)?;
    let bad_offset = |_| ApiError::bad_request("bad_parameter", "the offset is too large");
    file.seek(SeekFrom::Start(view.offset)).await.map_err(bad_offset)?;
    let mut first = Vec::new();
    (&mut file).take(READ_BYTES as u64).read_to_end(&mut first).await.map_err(folder_error)?;
    let no_frame = |_| ApiError::bad_request("bad_parameter", "no frame begins at that offset");
    Frame::drain(&mut first).map_err(no_frame)?;
    file.seek(SeekFrom::Start(view.offset)).await.map_err(bad_offset)?;
    let tail = Tail { lease, view, file, unframed: Vec::new() };
    let chunks = futures::stream::try_unfold(tail, |mut tail| async {
        io::Result::Ok(tail.next().await?.map(|chunk| (chunk, tail)))
    });
    let kind = if view.frames { "application/octet-stream" } else { "text/plain; charset=utf-8" };
    let headers = [(header::CONTENT_TYPE, kind), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((headers, Body::from_stream(chunks)).into_response())
}

struct Tail {
    lease: Lease,
    view: LogView,
    file: File,
    unframed: Vec<u8>,
}

impl Tail {
    async fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        let began = Instant::now();
        loop {
            // Check before reading, since the log is complete only once the lease has ended.
            let is_last = !self.view.follow || self.lease.state() == LeaseState::Ended;
            self.unframed.reserve(READ_BYTES);
            if self.file.read_buf(&mut self.unframed).await? == 0 {
                if is_last {
                    return Ok(None);
                }
                let mut status = self.lease.status.clone();
                let ended = async {
                    if status.wait_for(|it| it.state == LeaseState::Ended).await.is_err() {
                        std::future::pending().await
                    }
                };
                let _ = tokio::time::timeout(poll_pause(began), ended).await;
                continue;
            }
            let mut chunk = Vec::new();
            for frame in Frame::drain(&mut self.unframed).map_err(io::Error::other)? {
                if self.view.stream.is_none_or(|stream| stream == frame.stream) {
                    chunk.append(&mut if self.view.frames { frame.encode() } else { frame.bytes });
                }
            }
            if !chunk.is_empty() {
                return Ok(Some(chunk));
            }
        }
    }
}

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(default, deny_unknown_fields)]
pub(super) struct StdinQuery {
    /// Where the body goes in the whole input, so that a repeated request adds nothing.
    offset: u64,
    /// Whether this is the end of the input.
    end: bool,
}

/// Adds to the job's standard input.
#[utoipa::path(
    post, path = "/v1/leases/{id}/stdin", security(("lease" = [])),
    params(("id" = gpumart_protocol::LeaseId, Path), StdinQuery),
    request_body(content = Vec<u8>, content_type = "application/octet-stream"),
    responses((status = NO_CONTENT)),
)]
pub(super) async fn stdin(
    lease: Lease,
    Params(input): Params<StdinQuery>,
    body: Body,
) -> ApiResult<StatusCode> {
    let bytes = read_body(body, MAX_STDIN_CHUNK_BYTES).await?;
    let end = input.offset.saturating_add(bytes.len() as u64);
    if end > MAX_STDIN_BYTES {
        return Err(ApiError::oversized(format!("input is limited to {MAX_STDIN_BYTES} bytes")));
    }
    if lease.state() == LeaseState::Ended {
        return Err(ApiError::ended());
    }
    let (folder, _turn) = (lease.job.folder.clone(), lease.uploads.lock().await);
    blocking(move || {
        let file = fs::File::options().write(true).open(folder.stdin()).map_err(folder_error)?;
        let length = file.metadata().map_err(folder_error)?.len();
        if input.offset > length {
            return Err(ApiError::conflict("bad_offset", format!("{length} bytes have arrived")));
        }
        if end > length {
            if folder.stdin_end().exists() {
                return Err(ApiError::conflict("closed", "the job's standard input is closed"));
            }
            let new = &bytes[(length - input.offset) as usize..];
            file.write_all_at(new, length).map_err(folder_error)?;
        }
        if input.end {
            fs::File::create(folder.stdin_end()).map_err(folder_error)?;
        }
        Ok(StatusCode::NO_CONTENT)
    })
    .await
}
