//! A pod's output, kept on its disk so that a worker can read it from any offset.

use std::{
    fs::{self, File},
    io,
    iter::zip,
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
    time::Instant,
};

use gpumart_protocol::{
    MIB,
    exec::Packet,
    log::{Frame, MAX_FRAME_BYTES, Stream},
};
use tokio::{
    io::AsyncWriteExt,
    sync::{mpsc, watch},
};

use crate::link;

const MAX_LINE_BYTES: usize = 8192;

#[derive(Clone, Copy, Default)]
pub(super) struct SpoolState {
    pub(super) bytes: u64,
    pub(super) exit: Option<(u8, Instant)>,
}

pub(super) struct Spool {
    file: File,
    state: watch::Sender<SpoolState>,
}

impl Spool {
    /// The file is unlinked at once, so that the job cannot damage it.
    pub(super) fn open(path: &Path) -> io::Result<Arc<Self>> {
        let file = File::create_new(path)?;
        fs::remove_file(path)?;
        Ok(Arc::new(Self { file, state: watch::Sender::default() }))
    }

    pub(super) fn state(&self) -> watch::Receiver<SpoolState> {
        self.state.subscribe()
    }

    /// Stores the output, up to slightly more than the limit so that the worker sees it exceeded.
    pub(super) async fn fill(
        self: Arc<Self>,
        mut output: mpsc::Receiver<Packet>,
        prefix: Option<String>,
        most_mib: u64,
    ) {
        let (mut lines, mut kept) = ([Vec::new(), Vec::new()], 0);
        while let Some(packet) = output.recv().await {
            match packet {
                Packet::Output(stream, bytes) if kept <= most_mib * MIB => {
                    let line = &mut lines[usize::from(stream == Stream::Stderr)];
                    let bytes =
                        prefix.as_ref().map(|it| whole_lines(line, &bytes, it)).unwrap_or(bytes);
                    kept += bytes.len() as u64;
                    self.write(stream, &bytes);
                }
                Packet::Exit(code) => {
                    for (stream, line) in zip([Stream::Stdout, Stream::Stderr], &mut lines) {
                        if let Some(prefix) = prefix.as_ref().filter(|_| !line.is_empty()) {
                            self.write(stream, &whole_lines(line, b"\n", prefix));
                        }
                    }
                    self.state.send_modify(|state| state.exit = Some((code, Instant::now())));
                }
                _ => {}
            }
        }
    }

    /// Output is dropped if the disk is full.
    fn write(&self, stream: Stream, bytes: &[u8]) {
        for chunk in bytes.chunks(MAX_FRAME_BYTES) {
            let frame = Frame { stream, bytes: chunk.into() }.encode();
            self.state.send_modify(|state| {
                if self.file.write_all_at(&frame, state.bytes).is_ok() {
                    state.bytes += frame.len() as u64;
                }
            });
        }
    }

    pub(super) async fn follow(&self, mut offset: u64, to: &mut link::Stream) -> io::Result<()> {
        let (mut state, mut bytes) = (self.state(), vec![0; MAX_FRAME_BYTES]);
        while let Ok(end) = state.wait_for(|it| it.bytes > offset).await.map(|it| it.bytes) {
            let bytes = &mut bytes[..(end - offset).min(MAX_FRAME_BYTES as u64) as usize];
            self.file.read_exact_at(bytes, offset)?;
            to.write_all(bytes).await?;
            to.flush().await?;
            offset += bytes.len() as u64;
        }
        Ok(())
    }
}

/// Returns the lines that `bytes` completes, each with `prefix`. The remainder stays in `line`.
fn whole_lines(line: &mut Vec<u8>, bytes: &[u8], prefix: &str) -> Vec<u8> {
    let mut whole = Vec::new();
    for piece in bytes.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
        line.extend(piece);
        if line.len() >= MAX_LINE_BYTES || matches!(line.last(), Some(b'\n' | b'\r')) {
            whole.extend(prefix.bytes().chain(line.drain(..)));
        }
    }
    whole
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_line_gets_one_prefix_however_the_output_is_cut() {
        for size in 1..12 {
            let mut line = Vec::new();
            let pieces = b"one\ntwo\rthr".chunks(size).map(|it| whole_lines(&mut line, it, "> "));
            assert_eq!(Vec::from_iter(pieces).concat(), b"> one\n> two\r");
            assert_eq!(line, b"thr");
        }
    }
}
