//! Reads a remote job's output, and sends it its input.

use std::{cell::Cell, time::Duration};

use anyhow::Context;
use axum::{body::Bytes, http::Method};
use futures::StreamExt;
use gpumart_protocol::{api::MAX_STDIN_CHUNK_BYTES, log::Frame};
use tokio::{
    io::{self, AsyncRead},
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_util::io::ReaderStream;

use crate::client::{ANSWER_TIMEOUT, BACKOFF, LeaseClient, RESTART_TIMEOUT, has_code, retry};

const PIECES_IN_CHUNK: usize = 16;

/// Hands each frame of a job's log to `each`, once and in order, across lost connections. It
/// begins at `offset`, and moves that on.
pub(crate) async fn read_log(
    client: &LeaseClient,
    offset: &Cell<u64>,
    follow: bool,
    limit: Duration,
    mut each: impl AsyncFnMut(Frame) -> io::Result<()>,
) -> anyhow::Result<()> {
    loop {
        let route = format!("/logs?frames=true&follow={follow}&offset={}", offset.get());
        let answer = retry(limit, || client.get(&route)).await?;
        let (mut chunks, mut unframed) = (answer.into_body().into_data_stream(), Vec::new());
        // A quiet job looks the same as a dead connection, so ask again after a silence.
        loop {
            match timeout(ANSWER_TIMEOUT, chunks.next()).await {
                Ok(Some(Ok(chunk))) => unframed.extend(chunk),
                Ok(None) => return Ok(()),
                Ok(Some(Err(_))) | Err(_) => break,
            }
            for frame in Frame::drain(&mut unframed)? {
                offset.update(|it| it + frame.encoded_len());
                each(frame).await.context("cannot write the job's output")?;
            }
        }
        sleep(BACKOFF.pause(0)).await;
    }
}

/// Whether an error only means that the reader of the output has closed it, as `head` does.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe)
}

pub(crate) async fn send_input(
    client: &LeaseClient,
    input: impl AsyncRead + Unpin,
) -> anyhow::Result<()> {
    // Keep reading during a request, so that a pipe's small reads are sent together.
    let (pieces, mut arrived) = mpsc::channel(PIECES_IN_CHUNK);
    let read = async move {
        let mut input = ReaderStream::with_capacity(input, MAX_STDIN_CHUNK_BYTES / PIECES_IN_CHUNK);
        while let Some(piece) = input.next().await {
            let _ = pieces.send(piece.context("cannot read the job's input")?).await;
        }
        anyhow::Ok(())
    };
    let send = async {
        let (mut offset, mut pieces) = (0, Vec::new());
        loop {
            let end = arrived.recv_many(&mut pieces, PIECES_IN_CHUNK).await == 0;
            let chunk = Bytes::from(std::mem::take(&mut pieces).concat());
            let route = format!("/stdin?offset={offset}&end={end}");
            match retry(RESTART_TIMEOUT, || client.call(Method::POST, &route, chunk.clone())).await
            {
                Ok(_) if !end => offset += chunk.len(),
                Err(error) if !has_code(&error, "ended") => {
                    return Err(error.context("cannot send the job's input"));
                }
                _ => return Ok(()),
            }
        }
    };
    tokio::select! {
        Err(error) = read => Err(error),
        sent = send => sent,
    }
}
