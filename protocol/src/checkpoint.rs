//! Tells a job's saved state from a save in progress, and defines a checkpoint in a bucket.
//!
//! A host writes such a checkpoint while its buyer may be away, so its URLs are signed in advance,
//! before any file's name is known. They are numbered slots and an index. New files go, end to end,
//! into slots that the last two indexes do not use, and writing the index then commits them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Hidden, WorkPath, api::FileEntry};

const LOG_EXTENSIONS: [&str; 9] =
    ["csv", "err", "jsonl", "log", "ndjson", "out", "tsv", "txt", "wandb"];

/// A folder's entries, by their paths.
pub type Manifest = BTreeMap<WorkPath, FileEntry>;

/// Whether a file's name suggests a log that a job appends to, rather than state that it loads.
pub fn is_log(path: &WorkPath) -> bool {
    let name = path.name().to_ascii_lowercase();
    name == "log"
        || name.contains("tfevents")
        || name.rsplit_once('.').is_some_and(|(_, it)| LOG_EXTENSIONS.contains(&it))
}

/// The files that a job would load on a restart, which excludes logs.
pub fn state_files(entries: &Manifest) -> impl Iterator<Item = &FileEntry> {
    entries.values().filter(|it| it.kind.is_file() && !is_log(&it.path))
}

/// The state files of `these` that are missing or different in `those`.
pub fn not_in<'a>(these: &'a Manifest, those: &'a Manifest) -> impl Iterator<Item = &'a FileEntry> {
    state_files(these)
        .filter(|it| !those.get(&it.path).is_some_and(|other| it.has_content_of(other)))
}

/// Whether the job has deleted or rewritten clearly more than it has put in its place.
pub fn has_shrunk(old: &Manifest, new: &Manifest) -> bool {
    let bytes = |these, those| not_in(these, those).map(|it| u128::from(it.bytes)).sum::<u128>();
    bytes(new, old) * 10 < bytes(old, new) * 9
        || (new.values().all(|it| !it.kind.is_file()) && old.values().any(|it| it.kind.is_file()))
}

/// Has a host copy a folder to a bucket, again and again.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SnapshotPlan {
    /// The folder.
    pub folder: WorkPath,
    /// The time between copies.
    pub every_ms: u64,
    /// Where to `PUT` the [`Snapshot`].
    pub index: Hidden,
    /// Where to `PUT` content: [`SLOTS`](Self::SLOTS) URLs.
    pub slots: Vec<Hidden>,
}

impl SnapshotPlan {
    /// The most slots that one snapshot uses.
    pub const SLOTS_EACH: usize = 64;
    /// Enough for a new snapshot beside the last two.
    pub const SLOTS: usize = 3 * Self::SLOTS_EACH;
}

/// How a host's copies are going.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct SnapshotStatus {
    /// Why the last try made no copy, if it failed.
    pub failure: Option<String>,
}

/// The index of one copy.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Snapshot {
    /// [`VERSION`](Self::VERSION).
    pub version: u32,
    /// Each entry, with a path from the folder, and the pieces of a file in order.
    pub entries: Vec<(FileEntry, Vec<Extent>)>,
}

impl Snapshot {
    /// The format's version.
    pub const VERSION: u32 = 1;
    /// The most entries.
    pub const MAX_ENTRIES: usize = 100_000;
}

/// A range of a slot.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Extent {
    /// The slot's number.
    pub slot: usize,
    /// The range's start.
    pub offset: u64,
    /// Its length.
    pub bytes: u64,
}
