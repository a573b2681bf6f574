//! A remote job's standard streams, joined to ours.

use std::{
    io::{Seek, Write},
    time::Duration,
};

use anyhow::Context;
use axum::{body::Bytes, http::Method};
use futures::StreamExt;
use gpumart_protocol::{
    LeaseId,
    api::MAX_STDIN_CHUNK_BYTES,
    log::{Frame, Stream},
};
use tokio::{
    io::{self, AsyncRead, AsyncWrite, AsyncWriteExt},
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_util::io::ReaderStream;

use crate::client::{ANSWER_TIMEOUT, Client, RESTART_PATIENCE, has_code, retry};

const RECONNECT_PAUSE: Duration = Duration::from_millis(200);
const PIECES_IN_CHUNK: usize = 16;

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

/// A log as one JSON value, printed as it arrives. Standard error waits in a file for its turn.
pub(crate) struct JsonLog {
    /// What comes before the first of standard output.
    opening: String,
    stderr: std::fs::File,
    /// For each stream, since a frame can end within a character.
    decoders: [encoding_rs::Decoder; 2],
}

impl JsonLog {
    pub(crate) fn new(lease: LeaseId) -> io::Result<Self> {
        let decoders = [(); 2].map(|()| encoding_rs::UTF_8.new_decoder_without_bom_handling());
        Ok(Self {
            opening: format!(r#"{{"lease":"{lease}","stdout":""#),
            stderr: tempfile::tempfile()?,
            decoders,
        })
    }

    pub(crate) fn add(&mut self, frame: &Frame) -> io::Result<()> {
        self.write(frame.stream, &frame.bytes, false)
    }

    fn write(&mut self, stream: Stream, bytes: &[u8], is_last: bool) -> io::Result<()> {
        let decoder = &mut self.decoders[usize::from(stream == Stream::Stderr)];
        let mut text =
            String::with_capacity(decoder.max_utf8_buffer_length(bytes.len()).unwrap_or(0));
        let _ = decoder.decode_to_string(bytes, &mut text, is_last);
        let quoted = serde_json::to_string(&text)?;
        let escaped = &quoted[1..quoted.len() - 1];
        if stream == Stream::Stderr {
            return self.stderr.write_all(escaped.as_bytes());
        }
        let mut stdout = std::io::stdout().lock();
        write!(stdout, "{}{escaped}", std::mem::take(&mut self.opening))
            .and_then(|()| stdout.flush())
    }

    pub(crate) fn finish(mut self) -> io::Result<()> {
        [Stream::Stdout, Stream::Stderr]
            .into_iter()
            .try_for_each(|stream| self.write(stream, &[], true))?;
        let mut stdout = std::io::stdout().lock();
        stdout.write_all(br#"","stderr":""#)?;
        self.stderr.rewind()?;
        std::io::copy(&mut self.stderr, &mut stdout)?;
        stdout.write_all(b"\"}\n")
    }
}

/// Whether an error only says that the reader of our output has gone, as `head` does.
pub(crate) fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Sends a job's input as it arrives, until it ends or the job does.
pub(crate) async fn send_input(
    client: &Client,
    input: impl AsyncRead + Unpin,
) -> anyhow::Result<()> {
    // Reading goes on while a request is under way, so a pipe's small reads travel together.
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
            match retry(RESTART_PATIENCE, || client.call(Method::POST, &route, chunk.clone())).await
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
