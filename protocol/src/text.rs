//! Makes untrusted text from peers safe to print.

use std::str::FromStr;

use derive_more::{Deref, Display};
use serde::{Deserialize, Serialize};

use crate::{Invalid, require};

const MAX_LABEL_BYTES: usize = 128;
const MAX_PRINTABLE_CHARS: usize = 400;

/// A short name, such as a GPU model: 1 to 128 bytes with no control characters.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
#[derive(Deref, Display)]
#[deref(forward)]
pub struct Label(String);

impl Label {
    /// Makes a label of any text, by replacing and cutting what a label cannot hold.
    pub fn lossy(text: &str) -> Self {
        let mut text = printable(text);
        text.truncate(text.floor_char_boundary(MAX_LABEL_BYTES));
        Self(if text.is_empty() { "?".to_owned() } else { text })
    }
}

impl TryFrom<String> for Label {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        let fits = (1..=MAX_LABEL_BYTES).contains(&text.len());
        require(fits && !text.contains(is_control), || {
            let shown = printable(&text);
            format!("`{shown}` is not a name of 1 to {MAX_LABEL_BYTES} printable bytes")
        })?;
        Ok(Self(text))
    }
}

impl FromStr for Label {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        text.to_owned().try_into()
    }
}

/// Control characters, and the marks that break a line or reverse its direction.
pub(crate) fn is_control(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}')
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// A peer's text as one bounded line that is safe to print.
pub fn printable(text: &str) -> String {
    let safe = |c: char| match c {
        '\n' | '\t' => ' ',
        c if is_control(c) => char::REPLACEMENT_CHARACTER,
        c => c,
    };
    let mut chars = text.chars().map(safe);
    let mut line: String = chars.by_ref().take(MAX_PRINTABLE_CHARS).collect();
    line.extend(chars.next().map(|_| '…'));
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_cannot_drive_a_terminal() {
        for text in ["", "H100\x1b[2J", "a\nb", "\u{202e}001H", &"x".repeat(129)] {
            assert!(text.parse::<Label>().is_err(), "{text:?}");
            assert!(Label::lossy(text).parse::<Label>().is_ok(), "{text:?}");
        }
    }

    #[test]
    fn printable_text_is_one_short_line() {
        assert_eq!(printable("a\nb\x1b[0m"), "a b\u{fffd}[0m");
        assert_eq!(printable(&"é".repeat(999)).chars().count(), 401);
    }
}
