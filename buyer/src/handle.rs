//! Runs an operation on its own thread, with a handle to follow and stop it.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use anyhow::Context;
use gpumart_jobs::Error;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::event::{Event, Events};

const STACK_BYTES: usize = 16 << 20;

/// An operation under way. Dropping it [stops](Stopper::stop) the operation.
#[must_use]
pub struct Handle<T> {
    events: mpsc::Receiver<Event>,
    result: oneshot::Receiver<anyhow::Result<T>>,
    stopper: Stopper,
    _stop_on_drop: DropGuard,
}

impl<T: Send + 'static> Handle<T> {
    /// Runs `operation` on a new thread, since it may block. It uses the caller's tokio runtime.
    pub(crate) fn spawn(
        operation: impl AsyncFnOnce(Events, Stopper) -> anyhow::Result<T> + Send + 'static,
    ) -> Self {
        let ((sender, events), (done, result)) = (Events::channel(), oneshot::channel());
        let (runtime, stopper) = (tokio::runtime::Handle::current(), Stopper::default());
        let own = stopper.clone();
        let run = move || drop(done.send(runtime.block_on(operation(sender, own))));
        // If the thread cannot be started, `wait` returns an error.
        let _ = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(run);
        Self { events, result, _stop_on_drop: stopper.token.clone().drop_guard(), stopper }
    }

    /// The next event, or `None` once the operation is over.
    pub async fn next_event(&mut self) -> Option<Event> {
        self.events.recv().await
    }

    /// Whether the operation has ended. Some of its events may still be unread.
    pub fn is_finished(&self) -> bool {
        self.events.is_closed()
    }

    /// Returns a [`Stopper`], which can stop the operation from another task.
    pub fn stopper(&self) -> Stopper {
        self.stopper.clone()
    }

    /// Waits for the result, and discards the events that have not been read.
    pub async fn wait(mut self) -> Result<T, Error> {
        while self.next_event().await.is_some() {}
        Ok(self.result.await.context("the operation crashed").flatten()?)
    }
}

/// Asks an operation to stop.
#[derive(Debug, Clone, Default)]
pub struct Stopper {
    token: CancellationToken,
    is_committed: Arc<AtomicBool>,
}

impl Stopper {
    /// Ends the operation's lease or cancels its bid. Returns `true` if it may have either: then
    /// wait for its result, so that the lease is settled. After `false`, it will pay nothing.
    pub fn stop(&self) -> bool {
        self.token.cancel();
        self.is_committed()
    }

    /// Must be called before a bid or a payment, and before the last check of `is_stopped`.
    pub(crate) fn commit(&self) {
        self.is_committed.store(true, SeqCst);
    }

    pub(crate) fn is_committed(&self) -> bool {
        self.is_committed.load(SeqCst)
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.token.is_cancelled()
    }

    pub(crate) async fn stopped(&self) {
        self.token.cancelled().await;
    }

    /// Returns `None` if the operation is stopped before `work` is done.
    pub(crate) async fn until_stopped<F: Future>(&self, work: F) -> Option<F::Output> {
        self.token.run_until_cancelled(work).await
    }
}
