//! Downloads in [batches](gpumart_protocol::batch): many small files at once, and the chunks of a
//! large one.

use std::io::Read;

use axum::{
    BoxError, Extension,
    body::{Body, Bytes},
    http::{header::CONTENT_TYPE, request::Parts},
    response::{IntoResponse, Response},
};
use futures::{TryStream, stream::try_unfold};
use gpumart_net::{
    chunks::{self, Chunker},
    http::{ApiError, blocking, frames::Frames, path_part},
};
use gpumart_protocol::batch::{Get, Got, MAX_FRAMES, Recipe, SMALL_FILE_BYTES, write_frame};

use super::{
    Files,
    files::{no_file, work_dir, work_path},
    transfers::activity,
};
use crate::workdir::WorkDir;

/// How much is read at a time: of an answer's content, and of a file that is being cut.
const PIECE_BYTES: usize = 512 << 10;
const CUT_BYTES: u64 = 16 << 20;

/// An answer of raw bytes, sent as they come.
pub fn binary_stream(
    pieces: impl TryStream<Ok: Into<Bytes>, Error: Into<BoxError>> + Send + 'static,
) -> Response {
    ([(CONTENT_TYPE, "application/octet-stream")], Body::from_stream(pieces)).into_response()
}

/// Downloads small files and chunks. The answer has a frame for each frame of the request.
#[utoipa::path(
    post, path = "/v1/leases/{id}/fetch", security(("lease" = [])),
    params(("id" = gpumart_protocol::LeaseId, Path)),
    request_body(content = Vec<u8>, content_type = "application/octet-stream"),
    responses((status = OK, body = Vec<u8>, content_type = "application/octet-stream")),
)]
pub(super) async fn fetch(
    Extension(files): Extension<Files>,
    body: Body,
) -> Result<Response, ApiError> {
    let (mut frames, mut wanted) = (Frames::of(body), Vec::<Get>::new());
    while let more = frames.next(0).await?
        && !more.is_empty()
    {
        wanted.extend(more.into_iter().map(|(head, _)| head));
        if wanted.len() > MAX_FRAMES {
            return Err(ApiError::oversized(format!("a batch has at most {MAX_FRAMES} frames")));
        }
    }
    let state = (work_dir(&files)?, wanted.into_iter(), activity(&files));
    Ok(binary_stream(try_unfold(state, |(work, mut wanted, note_activity)| {
        blocking(move || {
            let mut piece = Vec::new();
            while piece.len() < PIECE_BYTES
                && let Some(next) = wanted.next()
            {
                let (got, content) = read(&work, &next).unwrap_or((Got::Unavailable, Vec::new()));
                write_frame(&mut piece, &got, &content);
            }
            note_activity(0);
            Ok((!piece.is_empty()).then_some((piece, (work, wanted, note_activity))))
        })
    })))
}

fn read(work: &WorkDir, wanted: &Get) -> Option<(Got, Vec<u8>)> {
    match wanted {
        Get::File(path, unless) => {
            let (file, bytes) = work.read(path).ok().filter(|it| it.1 <= SMALL_FILE_BYTES)?;
            let mut content = Vec::with_capacity(bytes as usize);
            file.take(bytes).read_to_end(&mut content).ok()?;
            let is_same = unless.is_some_and(|it| it == chunks::hash(&content));
            Some(if is_same { (Got::Same, Vec::new()) } else { (Got::Content, content) })
        }
        Get::Chunk(path, chunk) => {
            let (file, _) = work.read(path).ok().filter(|it| chunk.fits(it.1))?;
            Some((Got::Content, chunks::read_at(&file, chunk.offset, chunk).ok()?))
        }
    }
}

/// Lists a file's length, its chunks and its hash.
#[utoipa::path(
    get, path = "/v1/leases/{id}/chunks/{path}", security(("lease" = [])),
    params(("id" = gpumart_protocol::LeaseId, Path), ("path" = String, Path)),
    responses((status = OK, body = Vec<u8>, content_type = "application/octet-stream")),
)]
pub(super) async fn recipe(
    Extension(files): Extension<Files>,
    mut parts: Parts,
) -> Result<Response, ApiError> {
    let path = work_path(&path_part(&mut parts, "path").await?)?;
    let (file, bytes) = work_dir(&files)?.read(&path).map_err(|_| no_file(&path))?;
    let mut start = Vec::new();
    write_frame(&mut start, &Recipe::Length(bytes), &[]);
    let state = Some((start, Chunker::new(file, bytes), activity(&files)));
    Ok(binary_stream(try_unfold(state, |state| {
        blocking(move || {
            let Some((mut piece, mut chunker, note_activity)) = state else { return Ok(None) };
            note_activity(0);
            let chunks = chunker.cut(CUT_BYTES).map_err(ApiError::interrupted)?;
            let is_last = chunks.is_empty();
            let head = if is_last { Recipe::Hash(chunker.hash()) } else { Recipe::Chunks(chunks) };
            write_frame(&mut piece, &head, &[]);
            Ok(Some((piece, (!is_last).then_some((Vec::new(), chunker, note_activity)))))
        })
    })))
}
