//! Prints a job's output.

use std::io::{Seek, Write};

use gpumart_protocol::{
    LeaseId,
    log::{Frame, Stream},
};
use tokio::io::{self, AsyncWrite, AsyncWriteExt};

/// Prints a frame on the job's stream, or on standard error if standard output is kept for JSON.
pub(crate) async fn print_frame(frame: Frame, json: bool) -> io::Result<()> {
    async fn write(mut to: impl AsyncWrite + Unpin, bytes: &[u8]) -> io::Result<()> {
        to.write_all(bytes).await?;
        to.flush().await
    }
    match frame.stream {
        Stream::Stdout if !json => write(io::stdout(), &frame.bytes).await,
        _ => write(io::stderr(), &frame.bytes).await,
    }
}

/// Streams a log as one JSON object. Standard error is buffered in a file and printed last.
pub(crate) struct JsonLog {
    /// The start of the JSON object, until it has been printed.
    opening: String,
    stderr: std::fs::File,
    /// One decoder per stream, since a frame can end in the middle of a character.
    decoders: [encoding_rs::Decoder; 2],
}

impl JsonLog {
    pub(crate) fn new(lease: Option<LeaseId>) -> io::Result<Self> {
        let decoders = [(); 2].map(|()| encoding_rs::UTF_8.new_decoder_without_bom_handling());
        let opening = format!(r#"{{"lease":{},"stdout":""#, serde_json::json!(lease));
        Ok(Self { opening, stderr: tempfile::tempfile()?, decoders })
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
        self.write(Stream::Stdout, &[], true)?;
        self.write(Stream::Stderr, &[], true)?;
        let mut stdout = std::io::stdout().lock();
        stdout.write_all(br#"","stderr":""#)?;
        self.stderr.rewind()?;
        std::io::copy(&mut self.stderr, &mut stdout)?;
        stdout.write_all(b"\"}\n")
    }
}
