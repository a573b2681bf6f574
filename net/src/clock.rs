//! Reads the clocks. The crates that do no I/O take the time as an argument instead.

use std::time::{Duration, SystemTime};

/// Unix milliseconds.
pub fn now_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as u64)
}

/// Unix seconds.
pub fn now() -> u64 {
    now_ms() / 1000
}

/// Seconds since boot, which setting the clock does not affect. It restarts at each boot, so the
/// difference of two readings is never more than the time between them.
pub fn uptime_s() -> u64 {
    #[cfg(target_os = "linux")]
    let clock = rustix::time::ClockId::Boottime;
    #[cfg(not(target_os = "linux"))]
    let clock = rustix::time::ClockId::Monotonic;
    rustix::time::clock_gettime(clock).tv_sec.unsigned_abs()
}

/// Formats Unix seconds as RFC 3339.
pub fn format_time(seconds: u64) -> String {
    const END_OF_9999: u64 = 253_402_300_799;
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.min(END_OF_9999));
    humantime::format_rfc3339_seconds(time).to_string()
}

/// How many seconds this clock is ahead of another.
#[derive(Debug, Clone, Copy)]
pub struct ClockError(pub i64);

impl ClockError {
    /// Whether it is at most half of the skew that nodes tolerate.
    pub fn is_harmless(self) -> bool {
        self.0.unsigned_abs() <= gpumart_protocol::MAX_CLOCK_SKEW_S / 2
    }
}

impl std::fmt::Display for ClockError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} s {}", self.0.unsigned_abs(), if self.0 < 0 { "behind" } else { "ahead of" })
    }
}
