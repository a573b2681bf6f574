//! Lets a handler exempt its connection from eviction and from the short write timeout.

use std::sync::{
    Arc,
    atomic::{AtomicU8, Ordering::Relaxed},
};

use axum::extract::Request;

const PATIENT: u8 = 1;
const PAID: u8 = 2;

/// A connection's priority. The server puts it in each request's extensions.
#[derive(Debug, Clone, Default)]
pub struct Pass(Arc<AtomicU8>);

impl Pass {
    /// Marks the caller as having paid, so that a flood of other requests cannot evict this one.
    pub fn grant(&self) {
        self.0.store(PAID, Relaxed);
    }

    /// Lets the caller stop reading for a long time, even though it has shown no lease token.
    pub fn be_patient_with(request: &Request) {
        if let Some(Self(earned)) = request.extensions().get() {
            earned.fetch_max(PATIENT, Relaxed);
        }
    }

    pub(crate) fn is_granted(&self) -> bool {
        self.0.load(Relaxed) == PAID
    }

    pub(crate) fn is_patient(&self) -> bool {
        self.0.load(Relaxed) >= PATIENT
    }
}
