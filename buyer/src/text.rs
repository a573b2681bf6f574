//! Formats hardware, sizes and lists for people.

use gpumart_protocol::{Finding, Label, Level, printable, volume::HARDWARE};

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

/// Joins the first few of `total` names, made safe to print.
pub(crate) fn some_of(names: &[String], total: usize) -> String {
    const SHOWN: usize = 8;
    let shown: Vec<_> = names.iter().take(SHOWN).map(|name| printable(name)).collect();
    match total.saturating_sub(shown.len()) {
        0 => shown.join(", "),
        more if shown.is_empty() => format!("{more} names"),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// Names a few of `names` and says `why`, unless there are none.
pub(crate) fn remark(names: &[String], why: &str) -> Option<String> {
    (!names.is_empty()).then(|| format!("{}: {why}", some_of(names, names.len())))
}

/// Formats a count of files and their size, such as `3 files, 1.20 MiB`.
pub fn amount(files: usize, bytes: u64) -> String {
    format!("{files} file{}, {}", if files == 1 { "" } else { "s" }, human_bytes(bytes))
}

/// Formats a size, such as `1.20 MiB`.
pub fn human_bytes(bytes: u64) -> String {
    format!("{:.2}", bytesize::ByteSize(bytes).display().iec())
}

/// A length of time, in whole minutes once it is long.
pub fn rough_time(seconds: u64) -> String {
    let rounded_s = if seconds < 600 { seconds } else { seconds / 60 * 60 };
    humantime::format_duration(std::time::Duration::from_secs(rounded_s)).to_string()
}
