//! Paths in a work folder.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Invalid, printable, text::is_control};

/// A relative path of plain names joined by `/`, which cannot escape its folder.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
#[derive(derive_more::Display)]
pub struct WorkPath(String);

impl WorkPath {
    /// The most names in a path.
    pub const MAX_DEPTH: usize = 32;
    const MAX_BYTES: usize = 1024;

    /// The path as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the path relative to `folder`, or `None` if it is neither `folder` nor inside it.
    pub fn below(&self, folder: &Self) -> Option<&str> {
        let rest = self.0.strip_prefix(&folder.0)?;
        if rest.is_empty() { Some(rest) } else { rest.strip_prefix('/') }
    }

    /// Its last name.
    pub fn name(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }
}

impl TryFrom<String> for WorkPath {
    type Error = Invalid;

    fn try_from(path: String) -> Result<Self, Invalid> {
        let why = if path.len() > Self::MAX_BYTES || path.split('/').count() > Self::MAX_DEPTH {
            "is too long or too deep"
        } else if path.split('/').any(|name| matches!(name, "" | "." | "..")) {
            "is not a plain path inside the work folder"
        } else if path.contains(|c| c == '\\' || is_control(c)) {
            "holds a backslash or a control character"
        } else {
            return Ok(Self(path));
        };
        Err(Invalid(format!("`{}` {why}", printable(&path))))
    }
}

impl FromStr for WorkPath {
    type Err = Invalid;

    fn from_str(path: &str) -> Result<Self, Invalid> {
        path.to_owned().try_into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_work_path_cannot_leave_its_folder() {
        for path in ["", "/etc/passwd", "..", "a/../../b", "a//b", "./a", "a\\b", "a\x1b", "a/"] {
            assert!(path.parse::<WorkPath>().is_err(), "{path:?}");
        }
        assert!("out/frame 1..2 é.png".parse::<WorkPath>().is_ok());
    }
}
