//! Lets a handler exempt its connection from eviction and from the short write timeout.

use std::sync::{
    Arc,
    atomic::{AtomicU8, Ordering::Relaxed},
};

use axum::extract::Request;

const SLOW_READER: u8 = 1;
const PAID: u8 = 2;

/// A connection's priority. The server puts it in each request's extensions.
#[derive(Debug, Clone, Default)]
pub struct ConnPriority(Arc<AtomicU8>);

impl ConnPriority {
    /// Marks the caller as having paid, so that a flood of other requests cannot evict this one.
    pub fn mark_paid(&self) {
        self.0.store(PAID, Relaxed);
    }

    /// Lets the caller stop reading for a long time, even though it has shown no lease token.
    pub fn allow_stall(request: &Request) {
        if let Some(Self(earned)) = request.extensions().get() {
            earned.fetch_max(SLOW_READER, Relaxed);
        }
    }

    pub(crate) fn is_paid(&self) -> bool {
        self.0.load(Relaxed) == PAID
    }

    pub(crate) fn allows_stall(&self) -> bool {
        self.0.load(Relaxed) >= SLOW_READER
    }
}
