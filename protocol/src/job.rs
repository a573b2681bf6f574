//! The work that a lease runs.

use std::{collections::BTreeMap, fmt, str::FromStr};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};

use crate::{Invalid, Offer, printable, require, text::is_control};

/// Arguments and environment together, as on a small Unix.
const MAX_ARGUMENT_BYTES: usize = 128 * 1024;

/// A WASI program, and what it starts with.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Job {
    /// The program.
    pub wasm: Wasm,
    /// Its arguments, after its own name.
    #[serde(default)]
    pub args: Vec<String>,
    /// Its whole environment.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// Whether standard input stays open for the buyer to write to. Otherwise it is empty.
    #[serde(default)]
    pub stdin: bool,
    /// Limits other than the defaults.
    #[serde(default)]
    pub limits: RequestedLimits,
}

/// Where a job's program is.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wasm {
    /// In the request, for a small program.
    Base64(String),
    /// In the work folder, uploaded while the lease is held.
    Path(WorkPath),
}

impl Wasm {
    /// The largest program that a request can carry.
    pub const MAX_INLINE_BYTES: usize = 512 * 1024;

    /// A program to carry in the request.
    pub fn inline(program: &[u8]) -> Self {
        Self::Base64(BASE64_STANDARD.encode(program))
    }

    /// The program, if the request carries it.
    pub fn inline_bytes(&self) -> Result<Option<Vec<u8>>, Invalid> {
        let Self::Base64(text) = self else { return Ok(None) };
        let bytes = BASE64_STANDARD
            .decode(text)
            .map_err(|error| Invalid(format!("the program is not in base64: {error}")))?;
        require(bytes.len() <= Self::MAX_INLINE_BYTES, || {
            format!("a program of over {} bytes must be uploaded", Self::MAX_INLINE_BYTES)
        })?;
        Ok(Some(bytes))
    }
}

impl Job {
    /// Checks the arguments and the environment.
    pub fn validate(&self) -> Result<(), Invalid> {
        let texts = || self.args.iter().chain(self.env.keys()).chain(self.env.values());
        let bytes: usize = texts().map(|text| text.len() + 1).sum();
        require(bytes <= MAX_ARGUMENT_BYTES, || {
            format!("arguments and environment take {bytes} bytes, over {MAX_ARGUMENT_BYTES}")
        })?;
        require(!texts().any(|text| text.contains('\0')), || {
            "an argument or variable holds a NUL byte".to_owned()
        })?;
        match self.env.keys().find(|name| name.is_empty() || name.contains('=')) {
            Some(name) => Err(Invalid(format!("`{}` cannot name a variable", printable(name)))),
            None => Ok(()),
        }
    }
}

/// The limits that a buyer asks for. What it leaves out takes the default.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[allow(missing_docs, reason = "the fields are those of `Limits`")]
pub struct RequestedLimits {
    pub seconds: Option<u64>,
    pub memory_mib: Option<u64>,
    pub disk_mib: Option<u64>,
    pub output_mib: Option<u64>,
}

/// The limits that a job runs under. Past any of them, it ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// Running time.
    pub seconds: u64,
    /// All of its wasm memories and tables.
    pub memory_mib: u64,
    /// Its work folder.
    pub disk_mib: u64,
    /// Standard output and standard error together.
    pub output_mib: u64,
}

impl Limits {
    /// The longest lease: 30 days.
    pub const MAX_SECONDS: u64 = 30 * 24 * 3600;
    /// The most files and folders in a work folder.
    pub const MAX_FILES: usize = 10_000;
    /// All that a 32-bit program can address.
    const DEFAULT_MEMORY_MIB: u64 = 4096;
    const DEFAULT_DISK_MIB: u64 = 1024;
    const MAX_OUTPUT_MIB: u64 = 64;
}

impl RequestedLimits {
    /// The limits of a job on `count` of an offer's cards, whose share of the host caps them.
    pub fn grant(&self, offer: &Offer, count: u32) -> Result<Limits, Invalid> {
        let grant = |name: &str, asked: Option<u64>, default: u64, most: u64| {
            let limit = asked.unwrap_or(default.min(most));
            require((1..=most).contains(&limit), || {
                format!("a limit of {limit} {name} is outside this offer's 1 to {most}")
            })?;
            Ok(limit)
        };
        let [ram, disk] = [offer.ram_mib, offer.disk_mib].map(|n| n.saturating_mul(count.into()));
        let (time, output) = (Limits::MAX_SECONDS, Limits::MAX_OUTPUT_MIB);
        Ok(Limits {
            seconds: grant("seconds", self.seconds, time, time)?,
            memory_mib: grant("MiB of memory", self.memory_mib, Limits::DEFAULT_MEMORY_MIB, ram)?,
            disk_mib: grant("MiB of disk", self.disk_mib, Limits::DEFAULT_DISK_MIB, disk)?,
            output_mib: grant("MiB of output", self.output_mib, output, output)?,
        })
    }
}

/// A path that stays inside the folder that it is joined to: plain names with `/` between them.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct WorkPath(String);

impl WorkPath {
    /// The most names in a path.
    pub const MAX_DEPTH: usize = 32;
    const MAX_BYTES: usize = 1024;

    /// The path as text.
    pub fn as_str(&self) -> &str {
        &self.0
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

impl fmt::Display for WorkPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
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

    #[test]
    fn a_job_names_the_key_that_it_cannot_honour() {
        let error = serde_json::from_str::<Job>(r#"{"image": "ubuntu"}"#).unwrap_err();
        assert!(error.to_string().contains("`image`"), "{error}");
    }
}
