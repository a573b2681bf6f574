//! Remembers the hashes of local files, so that a repeated upload reads only those that changed.
//!
//! A list has a record for each file that was found to be no credential: its stamp, and its hash.

use std::{
    collections::HashMap,
    fs::{self, File, Metadata},
    io::Write,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
    sync::{
        LazyLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use gpumart_net::{chunks::id_of, clock, replace_file};
use gpumart_protocol::B256;

use super::short_hash;

const RECORD_BYTES: usize = 48;
/// A file that changed more recently could change again, and keep its times. FAT's are this coarse.
const SETTLED_S: i64 = 2;
/// A list is rewritten once it has this many more records than twice those that are in use.
const SPARE_RECORDS: usize = 50_000;
const MAX_LISTS: usize = 256;

/// Other rules for credentials give other stamps, so that each file is then looked at again.
static RULES: LazyLock<[u8; 32]> =
    LazyLock::new(|| blake3::hash(include_bytes!("credentials.rs")).into());

/// A hash of a file's path, inode, length and times. No change to the file keeps all of them.
pub(super) type Stamp = [u8; 16];

/// Returns `None` for a file that has only just changed.
pub(super) fn stamp(path: &Path, file: &Metadata) -> Option<Stamp> {
    let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
    let mut hasher = blake3::Hasher::new_keyed(&RULES);
    hasher.update([file.ino(), file.len()].map(u64::to_le_bytes).as_flattened());
    hasher.update(times.map(i64::to_le_bytes).as_flattened()).update(path.as_os_str().as_bytes());
    (file.ctime() + SETTLED_S < clock::now().cast_signed())
        .then(|| id_of(B256::new(hasher.finalize().into())))
}

/// The list of one source folder. It is only a cache, so failures to read or write it are ignored.
#[derive(Default)]
pub(super) struct KnownFiles {
    path: PathBuf,
    /// Each hash, and whether its file has been seen since the list was read.
    hashes: HashMap<Stamp, (B256, AtomicBool)>,
    new: Vec<(Stamp, B256)>,
}

impl KnownFiles {
    pub(super) fn list_of(lists: &Path, source: &Path) -> PathBuf {
        lists.join(short_hash(&source.to_string_lossy()))
    }

    pub(super) fn load(path: PathBuf) -> Self {
        let text = fs::read(&path).unwrap_or_default();
        let read = |it: &[u8; RECORD_BYTES]| {
            (std::array::from_fn(|at| it[at]), (B256::from_slice(&it[16..]), false.into()))
        };
        // A write that was cut off would shift every later record.
        let (records, rest) = text.as_chunks();
        if !rest.is_empty() {
            let _ = fs::remove_file(&path);
        }
        Self { path, hashes: records.iter().map(read).collect(), new: Vec::new() }
    }

    pub(super) fn get(&self, stamp: &Stamp) -> Option<B256> {
        let (hash, is_seen) = self.hashes.get(stamp)?;
        is_seen.store(true, Relaxed);
        Some(*hash)
    }

    pub(super) fn put(&mut self, stamp: Stamp, hash: B256) {
        self.new.push((stamp, hash));
    }

    pub(super) fn save(self) {
        let seen = || {
            self.hashes.iter().filter(|it| it.1.1.load(Relaxed)).map(|(stamp, it)| (*stamp, it.0))
        };
        if self.hashes.len() > 2 * seen().count() + SPARE_RECORDS {
            let _ = replace_file(&self.path, records(seen()));
        }
        append(&self.path, self.new.into_iter());
    }
}

fn records(all: impl Iterator<Item = (Stamp, B256)>) -> Vec<u8> {
    all.flat_map(|(stamp, hash)| stamp.into_iter().chain(hash.0)).collect()
}

pub(super) fn append(list: &Path, new: impl Iterator<Item = (Stamp, B256)>) {
    let (records, folder) = (records(new), list.with_file_name(""));
    if records.is_empty() {
        return;
    }
    if !list.exists() {
        let all = fs::read_dir(&folder).into_iter().flatten().flatten();
        let mut all = Vec::from_iter(all.map(|it| it.path()));
        all.sort_by_cached_key(|it| fs::metadata(it).and_then(|it| it.modified()).ok());
        all.iter().rev().skip(MAX_LISTS - 1).for_each(|oldest| _ = fs::remove_file(oldest));
    }
    let opened = File::options().create(true).append(true).open(list);
    let _ = opened.and_then(|mut list| list.write_all(&records));
}
