//! Hashes a page of files in bounded steps, so that one large folder cannot starve other requests.

use std::{
    collections::HashMap,
    fs::File,
    io::{Read, Take},
    os::unix::fs::MetadataExt,
    sync::Arc,
};

use cap_std::fs::OpenOptions;
use gpumart_net::clock;
use gpumart_protocol::{B256, MIB, api::FileList};
use parking_lot::Mutex;

use super::{WorkDir, entry};

const STEP_BYTES: u64 = 64 * MIB;
/// The cost of opening a file, charged against a step's budget.
const OPEN_BYTES: u64 = 16 * 1024;
/// Smaller files are not cached, since they are quick to read again.
const LEAST_KNOWN_BYTES: u64 = MIB;
const MAX_KNOWN: usize = 10_000;
/// A file changed more recently is not cached: it could change again within one ctime tick.
const SETTLED_S: u64 = 2;

/// A file's inode, length and ctime. A job cannot change the file and keep all of them.
type Stamp = (u64, u64, i64, i64);

/// Hashes from earlier listings, so that a periodic checkpoint reads only what has changed.
pub(crate) type HashCache = Arc<Mutex<HashMap<Stamp, B256>>>;

pub(crate) struct Hashing {
    work: WorkDir,
    known: HashCache,
    pub(crate) list: FileList,
    next: usize,
    reading: Option<PartialHash>,
}

struct PartialHash {
    rest: Take<File>,
    hasher: blake3::Hasher,
    stamp: Option<Stamp>,
}

impl Hashing {
    pub(crate) fn new(work: WorkDir, list: FileList, known: HashCache) -> Self {
        Self { work, known, list, next: 0, reading: None }
    }

    /// Hashes one step's worth, and returns whether all are done. An unreadable file gets no hash.
    pub(crate) fn step(&mut self) -> bool {
        let mut left = STEP_BYTES;
        while left > 0 && self.next < self.list.page.items.len() {
            left = left.saturating_sub(OPEN_BYTES);
            if let Some(mut reading) = self.reading.take().or_else(|| self.open()) {
                let before = reading.hasher.count();
                let is_read =
                    reading.hasher.update_reader(reading.rest.by_ref().take(left)).is_ok();
                left -= reading.hasher.count() - before;
                if is_read && left == 0 && reading.rest.limit() > 0 {
                    self.reading = Some(reading);
                    break;
                }
                if is_read {
                    self.finish(&reading);
                }
            }
            self.next += 1;
        }
        self.next == self.list.page.items.len()
    }

    fn open(&mut self) -> Option<PartialHash> {
        let listed = Some(&mut self.list.page.items[self.next]).filter(|it| it.kind.is_file())?;
        let (file, metadata) =
            self.work.open_file(&listed.path, OpenOptions::new().read(true)).ok()?;
        *listed = entry(listed.path.clone(), &metadata);
        let it = file.metadata().ok()?;
        let stamp = (it.ino(), listed.bytes, it.ctime(), it.ctime_nsec());
        listed.hash = self.known.lock().get(&stamp).copied();
        let lasts = listed.bytes >= LEAST_KNOWN_BYTES
            && it.ctime().unsigned_abs() + SETTLED_S < clock::now();
        let (rest, stamp) = (file.take(listed.bytes), lasts.then_some(stamp));
        listed.hash.is_none().then(|| PartialHash { rest, hasher: blake3::Hasher::new(), stamp })
    }

    fn finish(&mut self, PartialHash { hasher, stamp, .. }: &PartialHash) {
        let (hash, mut known) = (B256::new(hasher.finalize().into()), self.known.lock());
        self.list.page.items[self.next].hash = Some(hash);
        if known.len() >= MAX_KNOWN {
            known.clear();
        }
        known.extend(stamp.map(|stamp| (stamp, hash)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workdir::ListQuery;

    #[test]
    fn a_file_that_spans_steps_has_its_own_hash_and_so_have_its_neighbours() {
        let folder = tempfile::tempdir().unwrap();
        let sizes = [0, STEP_BYTES - 2 * OPEN_BYTES, STEP_BYTES + 5, 3];
        for (name, bytes) in sizes.iter().enumerate() {
            File::create(folder.path().join(name.to_string())).unwrap().set_len(*bytes).unwrap();
        }
        let work = WorkDir::open(folder.path()).unwrap();
        let list = work.list(&ListQuery::default()).unwrap();
        let mut hashing = Hashing::new(work, list, HashCache::default());
        assert!(!hashing.step());
        while !hashing.step() {}
        let expected =
            sizes.map(|bytes| Some(B256::new(blake3::hash(&vec![0; bytes as usize]).into())));
        assert!(hashing.list.page.items.iter().map(|it| it.hash).eq(expected));
    }
}
