//! Measuring what a job has on disk.

use std::{
    collections::{BTreeMap, HashSet},
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use cap_std::fs::MetadataExt as _;
use gpumart_protocol::{Limits, MIB, WorkPath};
use tokio_util::sync::CancellationToken;

use super::{KnownHashes, Room, WorkDir};

const BLOCK_BYTES: u64 = 512;

/// The shape that a folder must keep, so that it can be measured.
#[derive(Debug, Clone, Copy)]
pub struct Bounds {
    entries: usize,
    depth: usize,
    /// Whether the job can take blocks that a file's length does not show.
    counts_blocks: bool,
}

impl Bounds {
    pub const WASI: Self =
        Self { entries: Limits::MAX_FILES, depth: WorkPath::MAX_DEPTH, counts_blocks: false };
    pub const CONTAINER: Self =
        Self { entries: Limits::MAX_CONTAINER_FILES, depth: 128, counts_blocks: true };
}

/// What a folder holds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    pub bytes: u64,
    /// The blocks of its files, which is what deleting them frees.
    pub allocated: u64,
    pub entries: usize,
    depth: usize,
}

impl Usage {
    pub fn plus(self, bytes: u64, entries: usize) -> Self {
        Self { bytes: self.bytes.saturating_add(bytes), entries: self.entries + entries, ..self }
    }

    /// Whether all of the folder was measured.
    pub fn is_whole(&self, bounds: Bounds) -> bool {
        self.entries <= bounds.entries && self.depth <= bounds.depth
    }

    /// What is left under the limits, or else which of them this is past.
    pub fn room(&self, limits: &Limits, bounds: Bounds) -> Result<Room, String> {
        self.excess(limits, bounds).map_or(Ok(()), Err)?;
        Ok(Room {
            bytes: limits.disk_mib.saturating_mul(MIB) - self.bytes,
            entries: (bounds.entries - self.entries) as u64,
        })
    }

    /// Which limit this is past, if any.
    pub fn excess(&self, limits: &Limits, bounds: Bounds) -> Option<String> {
        if self.bytes > limits.disk_mib.saturating_mul(MIB) {
            Some(format!("the job's files are limited to {} MiB", limits.disk_mib))
        } else if self.entries > bounds.entries {
            Some(format!("the work folder is limited to {} files", bounds.entries))
        } else if self.depth > bounds.depth {
            Some(format!("the work folder is limited to {} levels", bounds.depth))
        } else {
            None
        }
    }
}

/// What a lease's uploads have taken of its disk.
#[derive(Default)]
pub struct Uploads {
    /// Read once, since the spec that tells them may hold a whole program.
    pub(crate) bounds: Option<Bounds>,
    /// The last measure, and all that was promised since.
    pub counted: Option<Usage>,
    pub(crate) hashes: KnownHashes,
    /// Each transfer's full length, until its token is cancelled.
    pub(crate) under_way: BTreeMap<WorkPath, (u64, CancellationToken)>,
}

impl WorkDir {
    pub fn freed_by_removing(&self, path: &WorkPath) -> u64 {
        let file = self.0.symlink_metadata(path.as_str()).ok().filter(|it| it.nlink() == 1);
        file.map_or(0, |it| it.blocks() * BLOCK_BYTES)
    }

    /// Follows no link, and stops just past the bounds. What vanishes meanwhile is passed over. A
    /// sparse file counts at its full length, which is what a download of it would take.
    pub fn usage(&self, bounds: Bounds) -> Usage {
        let (mut usage, mut folders) = (Usage::default(), Vec::from_iter(self.0.entries()));
        let mut linked = HashSet::new();
        while let Some(entries) = folders.last_mut() {
            let Some(Ok(entry)) = entries.next() else {
                folders.pop();
                continue;
            };
            usage.entries += 1;
            usage.depth = usage.depth.max(folders.len());
            match entry.metadata() {
                _ if usage.entries > bounds.entries => break,
                Ok(file) if !file.is_dir() && file.nlink() > 1 && !linked.insert(file.ino()) => {}
                Ok(file) if !file.is_dir() => {
                    usage.allocated += file.blocks() * BLOCK_BYTES;
                    let blocks = if bounds.counts_blocks { file.blocks() } else { 0 };
                    usage = usage.plus(file.len().max(blocks * BLOCK_BYTES), 0);
                }
                Ok(_) if folders.len() <= bounds.depth => {
                    folders.extend(entry.open_dir().and_then(|folder| folder.entries()));
                }
                _ => {}
            }
        }
        usage
    }
}

/// A file that a job deletes and keeps open takes disk, and is in no folder. `tables` are the
/// folders that list processes' open or mapped files.
pub fn deleted_but_open_bytes(tables: impl Iterator<Item = PathBuf>) -> u64 {
    let mut deleted = BTreeMap::new();
    for open in tables.flat_map(|table| fs::read_dir(table).into_iter().flatten().flatten()) {
        let Ok(metadata) = fs::metadata(open.path()) else { continue };
        if metadata.is_file() && metadata.nlink() == 0 && !is_memory(&open.path()) {
            deleted.insert(
                (metadata.dev(), metadata.ino()),
                metadata.len().max(metadata.blocks() * BLOCK_BYTES),
            );
        }
    }
    deleted.into_values().fold(0, u64::saturating_add)
}

/// Shared memory is made of deleted files, and counts as memory. A job can give any file such a name.
fn is_memory(open: &Path) -> bool {
    const TMPFS: u32 = 0x0102_1994;
    let name = fs::read_link(open).unwrap_or_default();
    let starts = ["/memfd:", "/dev/shm/", "/dev/zero", "/SYSV"];
    starts.iter().any(|start| name.to_string_lossy().starts_with(start))
        && rustix::fs::statfs(open).is_ok_and(|disk| disk.f_type as u32 == TMPFS)
}
