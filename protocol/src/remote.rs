//! The requests by which a buyer has its host read and write URLs, such as a bucket's signed ones.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{B256, Hidden, WorkPath, api::FileEntry};

/// The most imports or exports in one request.
pub const MAX_TRANSFERS: usize = 256;

/// A hash that a source gives for a file, in hex.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Checksum {
    /// SHA-256 of its content.
    Sha256(String),
    /// The id that git gives its content.
    GitBlob(String),
}

/// Fetches a part of a file into its draft, gives the draft its name, or does both.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Import {
    /// The whole file. If it has a hash, the content must too.
    pub file: FileEntry,
    /// What to fetch.
    pub part: Option<Part>,
    /// Whether the draft is then complete.
    pub is_last: bool,
    /// Another hash that the whole file must have.
    pub checksum: Option<Checksum>,
}

/// A range of a file, and where it comes from.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Part {
    /// Its start in the file.
    pub offset: u64,
    /// Its length.
    pub bytes: u64,
    /// What to `GET`.
    pub url: Hidden,
    /// Its start in the object, unless it is all of the object.
    pub from: Option<u64>,
    /// The `ETag` that the object must still have.
    pub etag: Option<String>,
}

/// Sends a range of a file to a URL.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Export {
    /// The folder that the file's path starts from, unless that is the work folder.
    pub root: Option<WorkPath>,
    /// The file, which must still have this length and time. A log may have grown.
    pub file: FileEntry,
    /// The range's start.
    pub offset: u64,
    /// Its length.
    pub bytes: u64,
    /// Where to `PUT` it.
    pub url: Hidden,
}

/// What became of an import or an export.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Transferred {
    /// The BLAKE3 hash of a file that an import has completed.
    #[schema(value_type = Option<String>)]
    pub hash: Option<B256>,
    /// The `ETag` that an export was answered with.
    pub etag: Option<String>,
    /// Why it failed.
    pub failure: Option<Failure>,
}

/// Why a URL could not be read or written.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// What kind of failure it is.
    pub kind: FailureKind,
    /// The cause in words. It never holds the URL.
    pub message: String,
}

/// What can be done about a [`Failure`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FailureKind {
    /// The server or the way to it failed, or the URL has expired. A new try may work.
    Transient,
    /// The file or the object is no longer the one that was listed.
    Changed,
    /// The content has another hash than it should.
    Mismatch,
    /// Another try would end the same way.
    Fatal,
}

impl FailureKind {
    /// A failure of this kind.
    pub fn because(self, why: impl std::fmt::Display) -> Failure {
        Failure { kind: self, message: crate::printable(&why.to_string()) }
    }
}
