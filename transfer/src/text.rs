//! Formats sizes and lists of files for people.

use gpumart_protocol::printable;

/// Joins the first few of `total` names, made safe to print.
pub fn some_of(names: &[String], total: usize) -> String {
    const SHOWN: usize = 8;
    let shown: Vec<_> = names.iter().take(SHOWN).map(|name| printable(name)).collect();
    match total.saturating_sub(shown.len()) {
        0 => shown.join(", "),
        more if shown.is_empty() => format!("{more} names"),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// Names a few of `names` and says `why`, unless there are none.
pub fn remark(names: &[String], why: &str) -> Option<String> {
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
