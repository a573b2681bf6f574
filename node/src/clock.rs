//! The wall clock, which the pure crates are handed as a number.

use std::time::SystemTime;

/// Unix milliseconds.
pub fn now_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as u64)
}

/// Unix seconds.
pub fn now() -> u64 {
    now_ms() / 1000
}
