//! Closes a connection whose client has stopped reading.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Sleep, sleep},
};

use crate::http::ConnPriority;

const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// This is long because a user may leave a lease's output in a pager overnight.
const LONG_STALL_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

type Polled<T> = Poll<io::Result<T>>;

pub(super) struct StallTimeout<T> {
    io: T,
    priority: ConnPriority,
    /// Runs while a write makes no progress.
    deadline: Option<Pin<Box<Sleep>>>,
}

impl<T> StallTimeout<T> {
    pub(super) fn new(io: T, priority: ConnPriority) -> Self {
        Self { io, priority, deadline: None }
    }

    fn watch<R>(&mut self, context: &mut Context<'_>, polled: Polled<R>) -> Polled<R> {
        if polled.is_ready() {
            self.deadline = None;
            return polled;
        }
        let limit = if self.priority.allows_stall() { LONG_STALL_TIMEOUT } else { STALL_TIMEOUT };
        ready!(self.deadline.get_or_insert_with(|| Box::pin(sleep(limit))).as_mut().poll(context));
        Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, "the caller has stopped reading")))
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for StallTimeout<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Polled<()> {
        Pin::new(&mut self.io).poll_read(context, buffer)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for StallTimeout<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Polled<usize> {
        let polled = Pin::new(&mut self.io).poll_write(context, bytes);
        self.watch(context, polled)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled<()> {
        let polled = Pin::new(&mut self.io).poll_flush(context);
        self.watch(context, polled)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled<()> {
        let polled = Pin::new(&mut self.io).poll_shutdown(context);
        self.watch(context, polled)
    }
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt, duplex},
        time::Instant,
    };

    use super::*;

    /// Returns the seconds spent writing to a reader that pauses, and whether the write succeeded.
    async fn write(priority: ConnPriority, pause_s: u64) -> (u64, bool) {
        let ((ours, mut theirs), began) = (duplex(8), Instant::now());
        tokio::spawn(async move {
            loop {
                sleep(Duration::from_secs(pause_s)).await;
                let _ = theirs.read(&mut [0; 8]).await;
            }
        });
        let written = StallTimeout::new(ours, priority).write_all(&[0; 32]).await;
        (began.elapsed().as_secs(), written.is_ok())
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_reader_is_served_and_only_a_paid_one_may_stop() {
        assert_eq!(write(ConnPriority::default(), 50).await, (150, true));
        assert_eq!(write(ConnPriority::default(), 3600).await, (60, false));
        let paid = ConnPriority::default();
        paid.mark_paid();
        assert_eq!(write(paid.clone(), 3600).await, (3 * 3600, true));
        assert_eq!(write(paid, 100_000).await, (24 * 3600, false));
    }
}
