//! A job's standard streams, which are files in its lease's folder.

use std::{
    fs::File,
    io::{self, Seek, SeekFrom},
    os::fd::OwnedFd,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    thread,
    time::Duration,
};

use bytes::Bytes;
use gpumart_protocol::log::{MAX_FRAME_BYTES, Stream};
use tokio::io::AsyncWrite;
use wasmtime_wasi::{
    cli::{IsTerminal, StdoutStream},
    p2::{OutputStream, Pollable, StreamResult},
};

use super::Worker;
use crate::job::JobFolder;

const INPUT_POLL: Duration = Duration::from_millis(10);

/// Standard input, which waits at the end of what has arrived until the buyer says that is all.
pub(super) fn input(folder: &JobFolder, offset: u64) -> io::Result<OwnedFd> {
    let (mut arrived, end) = (File::open(folder.stdin())?, folder.stdin_end());
    arrived.seek(SeekFrom::Start(offset))?;
    let (reader, mut writer) = io::pipe()?;
    thread::spawn(move || {
        loop {
            let complete = end.exists();
            if io::copy(&mut arrived, &mut writer).is_err() || complete {
                return;
            }
            thread::sleep(INPUT_POLL);
        }
    });
    Ok(reader.into())
}

/// Standard output or error. It has no buffer, so a job that is cut off loses none of it.
#[derive(Clone)]
pub(super) struct Output(pub(super) Arc<Worker>, pub(super) Stream);

impl IsTerminal for Output {
    fn is_terminal(&self) -> bool {
        false
    }
}

impl StdoutStream for Output {
    fn p2_stream(&self) -> Box<dyn OutputStream> {
        Box::new(self.clone())
    }

    fn async_stream(&self) -> Box<dyn AsyncWrite + Send + Sync> {
        Box::new(self.clone())
    }
}

#[wasmtime_wasi::async_trait]
impl Pollable for Output {
    async fn ready(&mut self) {}
}

impl OutputStream for Output {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        self.0.print(self.1, &bytes);
        Ok(())
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        Ok(MAX_FRAME_BYTES)
    }
}

impl AsyncWrite for Output {
    fn poll_write(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.0.print(self.1, bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
