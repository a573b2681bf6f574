//! An operation that runs on a thread of its own, and the means to follow and to stop it.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use anyhow::Context;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    error::Error,
    event::{Event, Events},
};

const STACK_BYTES: usize = 8 << 20;

/// An operation under way. Dropping it [stops](Stopper::stop) the operation.
#[must_use]
pub struct Handle<T> {
    events: mpsc::Receiver<Event>,
    result: oneshot::Receiver<anyhow::Result<T>>,
    stopper: Stopper,
    _stop_on_drop: DropGuard,
}

impl<T: Send + 'static> Handle<T> {
    /// The operation may block, as when it lists a large folder. It uses the caller's tokio runtime.
    pub(crate) fn spawn(
        operation: impl AsyncFnOnce(Events, Stopper) -> anyhow::Result<T> + Send + 'static,
    ) -> Self {
        let ((sender, events), (done, result)) = (Events::channel(), oneshot::channel());
        let (runtime, stopper) = (tokio::runtime::Handle::current(), Stopper::default());
        let own = stopper.clone();
        let run = move || drop(done.send(runtime.block_on(operation(sender, own))));
        // If no thread can be had, `wait` says so.
        let _ = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(run);
        Self { events, result, _stop_on_drop: stopper.token.clone().drop_guard(), stopper }
    }

    /// The next event, or `None` once the operation is over.
    pub async fn next_event(&mut self) -> Option<Event> {
        self.events.recv().await
    }

    /// Stops the operation from anywhere.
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
    /// Ends its lease or cancels its bid. Returns whether it may have either: if so, wait for its
    /// result, so that the lease is settled. If not, it will pay nothing.
    pub fn stop(&self) -> bool {
        self.token.cancel();
        self.is_committed()
    }

    /// Call it before a bid or a payment, and before looking at `is_stopped` for the last time.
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
}
