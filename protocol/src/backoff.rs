//! The one retry policy: a pause that doubles after each failure, up to a cap.

use std::time::Duration;

/// How long to pause between tries.
#[derive(Debug, Clone, Copy)]
pub struct Backoff(Duration, Duration);

impl Backoff {
    /// From `first_ms` up to `max_ms`.
    pub const fn new(first_ms: u64, max_ms: u64) -> Self {
        Self(Duration::from_millis(first_ms), Duration::from_millis(max_ms))
    }

    /// The pause before the next try, after `earlier_failures` and one more.
    pub fn pause(self, earlier_failures: u32) -> Duration {
        self.0.saturating_mul(2_u32.saturating_pow(earlier_failures)).min(self.1)
    }
}
