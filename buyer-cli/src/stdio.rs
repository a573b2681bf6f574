//! A remote job's standard streams, joined to ours.

use std::{io::IsTerminal, time::Duration};

use anyhow::Context;
use axum::{body::Bytes, http::Method};
use futures::StreamExt;
use gpumart_node::http::ApiError;
use gpumart_protocol::{
    api::MAX_STDIN_CHUNK_BYTES,
    log::{Frame, Stream},
};
use tokio::{
    io::{self, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    time::{sleep, timeout},
};

use crate::client::{ANSWER_TIMEOUT, Client, RESTART_PATIENCE, retry};

const RECONNECT_PAUSE: Duration = Duration::from_millis(200);

/// Hands each frame of a job's log to `each`, once and in order, across lost connections.
pub(crate) async fn read_log(
    client: &Client,
    follow: bool,
    patience: Duration,
    mut each: impl AsyncFnMut(Frame) -> io::Result<()>,
) -> anyhow::Result<()> {
    let mut offset = 0;
    loop {
        let route = format!("/logs?frames=true&follow={follow}&offset={offset}");
        let answer = retry(patience, || client.call(Method::GET, &route, Bytes::new())).await?;
        let (mut chunks, mut unframed) = (answer.into_body().into_data_stream(), Vec::new());
        // A quiet job cannot be told from a dead connection, so silence means asking again.
        loop {
            match timeout(ANSWER_TIMEOUT, chunks.next()).await {
                Ok(Some(Ok(chunk))) => unframed.extend(chunk),
                Ok(None) => return Ok(()),
                Ok(Some(Err(_))) | Err(_) => break,
            }
            for frame in Frame::drain(&mut unframed)? {
                offset += frame.encoded_len();
                each(frame).await.context("cannot write the job's output")?;
            }
        }
        sleep(RECONNECT_PAUSE).await;
    }
}

/// Prints a frame where the job did, or on standard error if standard output is kept for JSON.
pub(crate) async fn print(frame: Frame, json: bool) -> io::Result<()> {
    async fn write(mut to: impl AsyncWrite + Unpin, bytes: &[u8]) -> io::Result<()> {
        to.write_all(bytes).await?;
        to.flush().await
    }
    match frame.stream {
        Stream::Stdout if !json => write(io::stdout(), &frame.bytes).await,
        _ => write(io::stderr(), &frame.bytes).await,
    }
}

/// Whether an error only says that the reader of our output has gone, as `head` does.
pub(crate) fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// A pipe or a file is the job's input. A terminal is not, so that a run can go to the background.
pub(crate) fn has_input() -> bool {
    !std::io::stdin().is_terminal()
}

/// Sends our standard input as it arrives, until it ends or the job does.
pub(crate) async fn send_input(client: &Client) -> anyhow::Result<()> {
    if !has_input() {
        return Ok(());
    }
    let (mut input, mut offset) = (io::stdin(), 0);
    let mut buffer = vec![0; MAX_STDIN_CHUNK_BYTES];
    loop {
        let length = input.read(&mut buffer).await.context("cannot read standard input")?;
        let chunk = Bytes::copy_from_slice(&buffer[..length]);
        let route = format!("/stdin?offset={offset}&end={}", length == 0);
        match retry(RESTART_PATIENCE, || client.call(Method::POST, &route, chunk.clone())).await {
            Ok(_) if length > 0 => offset += length,
            Err(error) if error.downcast_ref().is_none_or(|e: &ApiError| e.code != "ended") => {
                return Err(error.context("cannot send standard input"));
            }
            _ => return Ok(()),
        }
    }
}
