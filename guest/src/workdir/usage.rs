//! Measuring what a job has on disk.

use std::{
    collections::{BTreeMap, HashSet},
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use cap_std::fs::MetadataExt as _;
use gpumart_net::chunks::Basis;
use gpumart_protocol::{Limits, MIB, WorkPath};
use tokio_util::sync::CancellationToken;

use super::{HashCache, Room, Verified, WorkDir};
use crate::{file_cache::BuyerCache, internet::Internet};

const BLOCK_BYTES: u64 = 512;

/// Limits on a folder's entry count and depth, which keep it cheap to measure.
#[derive(Debug, Clone, Copy)]
pub struct Bounds {
    entries: usize,
    depth: usize,
    counts_blocks: bool,
}

impl Bounds {
    /// The bounds for a WASI job.
    pub const WASI: Self =
        Self { entries: Limits::MAX_FILES, depth: WorkPath::MAX_DEPTH, counts_blocks: false };
    /// The bounds for a container.
    pub const CONTAINER: Self =
        Self { entries: Limits::MAX_CONTAINER_FILES, depth: 128, counts_blocks: true };
}

/// A folder's measured size.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct FolderUsage {
    /// The bytes that count against the disk limit.
    pub bytes: u64,
    /// The bytes in its files' blocks, which is what deleting them frees.
    pub allocated: u64,
    /// The number of files, folders and links.
    pub entries: usize,
    depth: usize,
}

impl FolderUsage {
    /// Adds bytes and entries.
    pub fn plus(self, bytes: u64, entries: usize) -> Self {
        Self { bytes: self.bytes.saturating_add(bytes), entries: self.entries + entries, ..self }
    }

    /// Whether all of the folder was measured.
    pub fn is_whole(&self, bounds: Bounds) -> bool {
        self.entries <= bounds.entries && self.depth <= bounds.depth
    }

    /// Returns the room left under the limits, or a message naming the limit that is exceeded.
    pub fn room(&self, limits: &Limits, bounds: Bounds) -> Result<Room, String> {
        self.excess(limits, bounds).map_or(Ok(()), Err)?;
        let bytes = limits.disk_mib.saturating_mul(MIB) - self.bytes;
        Ok(Room { bytes, entries: (bounds.entries - self.entries) as u64 })
    }

    /// Returns a message naming the limit that is exceeded, if any.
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

/// The disk space that a lease's uploads have reserved.
#[derive(Default)]
pub struct Uploads {
    /// Cached, because it comes from the spec, which may hold a whole program.
    pub(crate) bounds: Option<Bounds>,
    /// The last measurement, plus all reservations since.
    pub counted: Option<FolderUsage>,
    pub(crate) hashes: HashCache,
    /// Each transfer's full length, until its token is cancelled.
    pub(crate) in_flight: BTreeMap<WorkPath, (u64, CancellationToken)>,
    /// Locked while part of a batch is written, so that no draft changes once it has been checked.
    pub(crate) batches: Arc<tokio::sync::Mutex<Batches>>,
    pub(crate) internet: Option<Internet>,
    /// Whether a task takes the lease's snapshots.
    pub(crate) takes_snapshots: bool,
}

/// What a lease's batches keep between requests.
#[derive(Default)]
pub(crate) struct Batches {
    pub(crate) verified: Verified,
    pub(crate) cache: Option<BuyerCache>,
    /// The file that each unfinished large one will replace.
    pub(crate) bases: BTreeMap<WorkPath, Vec<Basis>>,
}

impl WorkDir {
    /// The bytes that deleting a file would free, which is none if it has other hard links.
    pub fn freed_by_removing(&self, path: &WorkPath) -> u64 {
        let file = self.0.symlink_metadata(path.as_str()).ok().filter(|it| it.nlink() == 1);
        file.map_or(0, |it| it.blocks() * BLOCK_BYTES)
    }

    /// What a volume's files count for. One that is too large to measure is past any limit.
    pub fn volume_bytes(&self) -> u64 {
        let usage = self.usage(Bounds::CONTAINER);
        if usage.is_whole(Bounds::CONTAINER) { usage.bytes } else { u64::MAX }
    }

    /// Measures the folder, stopping just past the bounds and following no symlinks. Entries that
    /// vanish are skipped. A sparse file counts at its full length, as a download of it would.
    pub fn usage(&self, bounds: Bounds) -> FolderUsage {
        let (mut usage, mut folders) = (FolderUsage::default(), Vec::from_iter(self.0.entries()));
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

/// Sums the files that are deleted but still open, which use disk space but are in no folder.
/// `tables` are the `/proc` folders that list processes' open or mapped files.
pub fn deleted_but_open_bytes(tables: impl Iterator<Item = PathBuf>) -> u64 {
    let mut deleted = BTreeMap::new();
    for open in tables.flat_map(|table| fs::read_dir(table).into_iter().flatten().flatten()) {
        let Ok(metadata) = fs::metadata(open.path()) else { continue };
        if metadata.is_file() && metadata.nlink() == 0 && !is_memory(&open.path()) {
            let bytes = metadata.len().max(metadata.blocks() * BLOCK_BYTES);
            deleted.insert((metadata.dev(), metadata.ino()), bytes);
        }
    }
    deleted.into_values().fold(0, u64::saturating_add)
}

/// Shared memory appears as deleted files. A job can fake the name, so tmpfs is checked too.
fn is_memory(open: &Path) -> bool {
    const TMPFS: u32 = 0x0102_1994;
    let name = fs::read_link(open).unwrap_or_default();
    let starts = ["/memfd:", "/dev/shm/", "/dev/zero", "/SYSV"];
    starts.iter().any(|start| name.to_string_lossy().starts_with(start))
        && rustix::fs::statfs(open).is_ok_and(|disk| disk.f_type as u32 == TMPFS)
}
