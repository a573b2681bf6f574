//! Defines a folder's manifest: its files with their content hashes, its folders and its links.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{B256, WorkPath};

/// The type of a [`FileEntry`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    /// A regular file.
    #[default]
    File,
    /// A folder. What it holds has entries of its own.
    Folder,
    /// A symbolic link.
    Link,
}

impl FileKind {
    /// Whether it is a regular file.
    pub fn is_file(&self) -> bool {
        *self == Self::File
    }
}

/// One entry of a manifest.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct FileEntry {
    /// Its path.
    pub path: WorkPath,
    /// Its type. Folders and links are listed only with `tree`.
    #[serde(default, skip_serializing_if = "FileKind::is_file")]
    pub kind: FileKind,
    /// A file's length.
    pub bytes: u64,
    /// When it was last written, in Unix microseconds.
    pub modified_us: u64,
    /// Whether it is a file that may be run.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub executable: bool,
    /// The nine permission bits of a file or a folder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<u32>,
    /// The BLAKE3 hash of a file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>, pattern = "^0x[0-9a-f]{64}$")]
    pub hash: Option<B256>,
    /// A link's target.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
}

impl FileEntry {
    /// An entry with no hash and no target, from what `stat` says.
    pub fn new(path: WorkPath, kind: FileKind, bytes: u64, modified_us: u64, mode: u32) -> Self {
        Self {
            path,
            kind,
            bytes: if kind.is_file() { bytes } else { 0 },
            modified_us,
            executable: kind.is_file() && mode & 0o100 != 0,
            mode: (kind != FileKind::Link).then_some(mode & 0o777),
            hash: None,
            target: None,
        }
    }

    /// Whether both have the same content. Length and time decide only if one has no hash.
    pub fn has_content_of(&self, other: &Self) -> bool {
        let is_same_file = match self.hash.zip(other.hash) {
            Some((ours, theirs)) => ours == theirs,
            None => (self.bytes, self.modified_us) == (other.bytes, other.modified_us),
        };
        (self.kind, &self.target) == (other.kind, &other.target)
            && (is_same_file || !self.kind.is_file())
    }
}
