//! Passes a WASI job's output to its worker.

use std::{fs::File, io, sync::Arc};

use bytes::Bytes;
use gpumart_protocol::log::{MAX_FRAME_BYTES, Stream};
use parking_lot::Mutex;
use tokio::io::AsyncWrite;
use wasmtime_wasi::{
    cli::{IsTerminal, StdoutStream},
    p2::{OutputStream, Pollable, StreamResult},
};

use super::report::JobReport;
use crate::{job::Outcome, task::exit_at_once};

pub(super) struct Reporter(Mutex<File>);

impl Reporter {
    /// A CUDA kernel can print to standard output, so the pipe is moved away from there.
    pub(super) fn take_stdout() -> io::Result<Self> {
        let pipe = rustix::stdio::stdout().try_clone_to_owned()?;
        rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?;
        Ok(Self(Mutex::new(pipe.into())))
    }

    /// Exits if the worker is gone, so that the job cannot run unmetered.
    pub(super) fn send(&self, report: &JobReport) {
        if report.write(&mut *self.0.lock()).is_err() {
            exit_at_once(true);
        }
    }

    pub(super) fn end(&self, outcome: Outcome) -> ! {
        self.send(&JobReport::Ended(outcome));
        exit_at_once(false)
    }
}

/// Standard output or error. It has no buffer, so a job that is cut off loses none of it.
#[derive(Clone)]
pub(super) struct Output(pub(super) Arc<Reporter>, pub(super) Stream);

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
        unreachable!("only WASI 0.3 asks for this stream, and it is not linked")
    }
}

#[wasmtime_wasi::async_trait]
impl Pollable for Output {
    async fn ready(&mut self) {}
}

impl OutputStream for Output {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        for chunk in bytes.chunks(MAX_FRAME_BYTES) {
            self.0.send(&JobReport::Output(self.1, chunk.into()));
        }
        Ok(())
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        Ok(MAX_FRAME_BYTES)
    }
}
