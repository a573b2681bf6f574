//! Decides when a job's files must be measured again, without reading any folder.
//! A job cannot have grown by more than its disks' loss of free space, which takes one syscall.

use std::{
    io,
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant},
};

/// The fastest that a job is assumed to write.
const BYTES_PER_MS: u64 = 4 << 20;
const LONGEST_PAUSE_MS: u64 = 4000;
/// While a disk loses less than this between polls, polling slows down. A job that then starts
/// writing can use at most a tenth of the free space, which is the headroom that a host keeps.
const QUIET_BYTES: u64 = 1 << 20;
const SHORTEST_PAUSE_MS: u64 = 20;
/// With less free space than this, one short pause could be enough to fill the disk.
const SCARCE_BYTES: u64 = 1 << 30;
const SCARCE_PAUSE_MS: u64 = 2;
/// Sparse files and depth take no space, so a folder is measured now and then in any case.
const LEAST_REST: Duration = Duration::from_secs(20);
const REST_PER_MEASURE: u32 = 20_000;
/// This limits measuring to a fifth of a processor.
const PAUSE_PER_MEASURE: u32 = 4;

/// The space that a job or a disk has left.
#[derive(Clone, Copy, Default)]
pub struct Room {
    /// The free bytes.
    pub bytes: u64,
    /// How many more files and folders fit.
    pub entries: u64,
}

impl Room {
    fn of_disk(folder: &Path) -> io::Result<Self> {
        let disk = rustix::fs::statvfs(folder)?;
        Ok(Self { bytes: disk.f_bavail.saturating_mul(disk.f_frsize), entries: disk.f_ffree })
    }
}

/// The free bytes on a folder's disk, for an unprivileged user.
pub fn free_bytes(folder: &Path) -> io::Result<u64> {
    Room::of_disk(folder).map(|room| room.bytes)
}

/// Calls `measure`, and returns once the room that it reported may be used up. `disks` has a folder
/// on each disk that the job writes to, and `has_moved` returns whether that set has changed.
/// `written` is when one of the disks last lost space.
pub fn wait_for_growth<E>(
    disks: &[PathBuf],
    written: &mut Instant,
    measure: impl FnOnce() -> Result<Room, E>,
    has_moved: impl Fn() -> bool,
) -> Result<(), E> {
    let look = || Vec::from_iter(disks.iter().map(|it| Room::of_disk(it).unwrap_or_default()));
    let (mut free, began) = (look(), Instant::now());
    let (room, took) = (measure()?, began.elapsed());
    let mut lost = Room::default();
    while began.elapsed() < LEAST_REST.max(took * REST_PER_MEASURE) && !has_moved() {
        let is_scarce = free.iter().any(|it| it.bytes < SCARCE_BYTES);
        let least_ms = if is_scarce { SCARCE_PAUSE_MS } else { SHORTEST_PAUSE_MS };
        let safe_ms = room.bytes.saturating_sub(lost.bytes) / BYTES_PER_MS;
        let spare_ms = free.iter().map(|it| it.bytes / 10 / BYTES_PER_MS).min().unwrap_or(0);
        let quiet_ms = spare_ms.min(written.elapsed().as_millis() as u64 / 2);
        sleep(Duration::from_millis(safe_ms.max(quiet_ms).clamp(least_ms, LONGEST_PAUSE_MS)));

        // Only losses count, so that another job's deletions can hide little of this job's growth.
        let before = std::mem::replace(&mut free, look());
        for (before, now) in before.iter().zip(&free) {
            lost.bytes += before.bytes.saturating_sub(now.bytes);
            if before.bytes > now.bytes + QUIET_BYTES {
                *written = Instant::now();
            }
            lost.entries += before.entries.saturating_sub(now.entries);
        }
        let has_rested = is_scarce || began.elapsed() > took * (1 + PAUSE_PER_MEASURE);
        if (lost.bytes > room.bytes || lost.entries > room.entries) && has_rested {
            break;
        }
    }
    Ok(())
}
