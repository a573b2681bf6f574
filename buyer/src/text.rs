//! Formats hardware, sizes and lists for people.

use gpumart_net::clock::format_time;
use gpumart_protocol::{Finding, Label, Level, volume::HARDWARE};
pub use gpumart_transfer::text::{amount, human_bytes};
pub(crate) use gpumart_transfer::text::{remark, some_of};

/// Hardware in words, such as `2 × H100 PCIe` or `1g.10gb slice of H200`.
pub fn describe(count: u32, gpu: &Label, slice: Option<&Label>) -> String {
    match slice {
        Some(slice) => format!("{slice} slice of {gpu}"),
        None if **gpu == *HARDWARE => HARDWARE.into(),
        None => format!("{count} × {gpu}"),
    }
}

/// Describes checked devices and their measured speed in one line.
pub fn show_finding(finding: &Finding) -> String {
    let Finding { gpu, slice, count, level, gops, .. } = finding;
    let several =
        if slice.is_some() && *count > 1 { format!("{count} × ") } else { String::new() };
    let rate = match level {
        Level::Simulated => "a processor did a token amount of work".to_owned(),
        _ => format!("at least {} int8 TOPS each", *gops as f64 / 1000.0),
    };
    format!("{several}{}, {level}: {rate}", describe(*count, gpu, slice.as_ref()))
}

/// A length of time, in whole minutes once it is long, and in days from a month on.
pub fn rough_time(seconds: u64) -> String {
    if let days @ 30.. = seconds / 86_400 {
        return format!("{days} days");
    }
    let rounded_s = if seconds < 600 { seconds } else { seconds / 60 * 60 };
    humantime::format_duration(std::time::Duration::from_secs(rounded_s)).to_string()
}

/// Says when a host's owner will end a lease, or that this is called off.
pub fn recall_notice(at: Option<u64>) -> String {
    match at.map(format_time) {
        Some(time) => format!("the host's owner will end this lease at {time}"),
        None => "the host's owner no longer plans to end this lease".to_owned(),
    }
}

/// A random key for the clients of a service or a proxy.
pub fn new_api_key() -> String {
    format!("gm-{}", hex::encode(rand::random::<[u8; 24]>()))
}
