//! What a request has earned from its listener.

use std::sync::{
    Arc,
    atomic::{AtomicU8, Ordering::Relaxed},
};

use axum::extract::Request;

const PATIENT: u8 = 1;
const PAID: u8 = 2;

/// In each request's extensions.
#[derive(Debug, Clone, Default)]
pub struct Pass(Arc<AtomicU8>);

impl Pass {
    /// For a caller who has paid: no flood of other requests ends this one.
    pub fn grant(&self) {
        self.0.store(PAID, Relaxed);
    }

    /// For a request whose caller may stop reading for long, though it has shown no lease's token.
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
