//! One stream of a link, whose other end always learns that it was dropped.
//!
//! yamux resets a dropped stream only if it was not half-closed. Otherwise the other end writes on
//! until its window is full, and then waits forever. So yamux's half-close is never used: bytes
//! travel in length-prefixed chunks, and an empty chunk ends a direction.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures::{SinkExt, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::{
    bytes::{Bytes, BytesMut},
    codec::{Framed, LengthDelimitedCodec},
    compat::{Compat, FuturesAsyncReadCompatExt},
};

const MAX_CHUNK_BYTES: usize = 128 * 1024;

/// One stream of a link. What is written is sent by the next flush at the latest.
pub struct Stream {
    chunks: Framed<Compat<yamux::Stream>, LengthDelimitedCodec>,
    unread: BytesMut,
    has_read_end: bool,
    has_written_end: bool,
}

impl Stream {
    pub(super) fn new(stream: yamux::Stream) -> Self {
        let mut codec = LengthDelimitedCodec::builder();
        let chunks = codec.max_frame_length(MAX_CHUNK_BYTES).new_framed(stream.compat());
        Self { chunks, unread: BytesMut::new(), has_read_end: false, has_written_end: false }
    }

    fn poll_send(&mut self, context: &mut Context<'_>, chunk: &[u8]) -> Poll<io::Result<()>> {
        ready!(SinkExt::<Bytes>::poll_ready_unpin(&mut self.chunks, context))?;
        Poll::Ready(self.chunks.start_send_unpin(Bytes::copy_from_slice(chunk)))
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        to: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.unread.is_empty() && !self.has_read_end {
            let chunk = ready!(self.chunks.poll_next_unpin(context)).transpose()?;
            self.unread = chunk.unwrap_or_default();
            self.has_read_end = self.unread.is_empty();
        }
        let length = self.unread.len().min(to.remaining());
        to.put_slice(&self.unread.split_to(length));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let chunk = &bytes[..bytes.len().min(MAX_CHUNK_BYTES)];
        if chunk.is_empty() || self.has_written_end {
            return Poll::Ready(Ok(0));
        }
        self.poll_send(context, chunk).map_ok(|()| chunk.len())
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        SinkExt::<Bytes>::poll_flush_unpin(&mut self.chunks, context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.has_written_end {
            ready!(self.poll_send(context, &[]))?;
            self.has_written_end = true;
        }
        self.poll_flush(context)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        sync::mpsc,
        time::timeout,
    };

    use super::*;
    use crate::link::{Link, accept};

    /// The link, and a stream's two ends, of which the first has written `hello` and half-closed.
    async fn half_closed() -> (Link, Stream, Stream) {
        let ((worker, guest), (sender, mut accepted)) = (tokio::io::duplex(4096), mpsc::channel(1));
        tokio::spawn(accept(guest, move |stream| drop(sender.try_send(stream))));
        let link = Link::over(worker);
        let mut near = link.open().await.unwrap();
        near.write_all(b"hello").await.unwrap();
        near.shutdown().await.unwrap();
        (link, near, accepted.recv().await.unwrap())
    }

    async fn read_all(stream: &mut Stream) -> Vec<u8> {
        let mut bytes = Vec::new();
        stream.read_to_end(&mut bytes).await.unwrap();
        bytes
    }

    #[tokio::test]
    async fn a_half_closed_stream_still_carries_the_answer() {
        let (_link, mut near, mut far) = half_closed().await;
        assert_eq!(read_all(&mut far).await, b"hello");
        let answer = Vec::from_iter((0..1_000_000u32).map(|n| (n % 251) as u8));
        let send = async {
            assert_eq!(far.write(&[]).await.unwrap(), 0);
            far.write_all(&answer).await.unwrap();
            far.shutdown().await.unwrap();
        };
        assert!(tokio::join!(send, read_all(&mut near)).1 == answer);
    }

    #[tokio::test]
    async fn dropping_a_half_closed_stream_fails_its_writer_and_loses_nothing() {
        let (_link, near, mut far) = half_closed().await;
        drop(near);
        let written = timeout(Duration::from_secs(60), far.write_all(&vec![0; 1 << 20])).await;
        assert!(written.expect("the writer waits forever").is_err());
        assert_eq!(read_all(&mut far).await, b"hello");
    }
}
