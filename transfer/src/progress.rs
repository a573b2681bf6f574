//! Counts the bytes of a transfer.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

/// Reports a transfer's progress. The default counter reports nothing.
#[derive(Clone, Default)]
pub struct ByteCounter {
    report: Option<Arc<dyn Fn(u64) + Send + Sync>>,
    bytes: Arc<AtomicU64>,
}

impl ByteCounter {
    /// `report` is called with each new total.
    pub fn new(report: impl Fn(u64) + Send + Sync + 'static) -> Self {
        Self { report: Some(Arc::new(report)), bytes: Arc::default() }
    }

    pub(crate) fn inc(&self, more: u64) {
        let bytes = self.bytes.fetch_add(more, Relaxed) + more;
        self.report.iter().for_each(|report| report(bytes));
    }
}
