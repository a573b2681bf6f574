//! Parses sizes of memory and disk as people type them.

use bytesize::ByteSize;

use crate::{Invalid, printable};

/// Bytes in a mebibyte.
pub const MIB: u64 = 1 << 20;

/// Reads `24GB`, `24 GiB`, `24Gi` or `512MB` as MiB, rounded up. A bare number is GB.
///
/// A GB is 10⁹ bytes, so that a card sold as "24 GB", which reports 24,564 MiB, has `24GB`.
pub fn parse_mib(text: &str) -> Result<u64, Invalid> {
    let text = text.trim();
    let unit = if text.ends_with(|last: char| last.is_ascii_digit()) { "GB" } else { "" };
    let size = format!("{text}{unit}").parse::<ByteSize>();
    let hint = "write one such as 9GB, 24GiB or 512MB";
    let refuse = |_| Invalid(format!("`{}` is not a size: {hint}", printable(text)));
    size.map(|size| size.as_u64().div_ceil(MIB)).map_err(refuse)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_decimal_and_binary_units() {
        for (text, mib) in [
            ("24GB", 22_889),
            ("24", 22_889),
            ("24 GiB", 24_576),
            ("24gi", 24_576),
            ("1.5Gi", 1536),
        ] {
            assert_eq!(parse_mib(text), Ok(mib), "{text}");
        }
        for text in ["", "-1", "lots", "9 apples"] {
            assert!(parse_mib(text).is_err(), "{text}");
        }
    }
}
