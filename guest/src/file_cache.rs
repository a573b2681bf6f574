//! A host's cache of the chunks and small files that buyers have uploaded.
//!
//! Each owner has a folder of segments, which are only appended to and are evicted whole. A segment
//! is a file of content and a file that indexes it. Content is filed under a hash of its id with the
//! buyer's secret key, and is checked against the id when it is read. So nothing is synced, and
//! whoever lacks the key can neither find content nor plant any. Everything here blocks.

use std::{
    collections::{BTreeMap, HashMap},
    fs::{self, File},
    io::{self, IoSlice, Write},
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::{Arc, Weak},
    time::{Duration, SystemTime},
};

use gpumart_net::chunks::{hash, id_of};
use gpumart_protocol::{
    B256,
    batch::{ChunkId, MAX_CONTENT_BYTES},
};
use parking_lot::Mutex;

const SEGMENT_BYTES: u64 = 64 << 20;
/// What a segment counts for besides its content, which bounds their number.
const OVERHEAD_BYTES: u64 = 64 << 10;
/// A record of an index is a slot, and its content's offset and length as little-endian `u32`s.
const RECORD_BYTES: usize = 24;
/// Bounds the memory of one owner's index.
const MAX_RECORDS: u64 = 1_500_000;
const KEEP_TIME: Duration = Duration::from_secs(7 * 24 * 3600);
/// New content evicts nothing that was used this recently. Otherwise an upload that is larger than
/// the cache would push out its own start, and a rerun would find none of it.
const PROTECTED_TIME: Duration = Duration::from_secs(3600);
const NOTE_USE_EVERY: Duration = Duration::from_secs(600);

/// The caches of all owners. One owner has at most half of the limit.
#[derive(Default)]
pub struct FileCache {
    folder: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    limit_bytes: u64,
    segments: BTreeMap<u32, Segment>,
    next_number: u32,
    /// The indexes that are in memory, because a lease uses them.
    indexes: HashMap<Arc<str>, Weak<Mutex<Index>>>,
}

struct Segment {
    owner: Arc<str>,
    bytes: u64,
    records: u64,
    used: SystemTime,
}

impl Segment {
    fn age(&self) -> Duration {
        self.used.elapsed().unwrap_or_default()
    }
}

#[derive(Default)]
struct Index {
    /// The segment, offset and length of each slot's content.
    places: HashMap<ChunkId, [u32; 3]>,
    /// The segment that is being filled, and its length.
    tail: Option<(u32, u64)>,
}

impl FileCache {
    /// Opens the cache in a folder. It takes nothing new until it is [resized](Self::resize).
    pub fn open(folder: PathBuf) -> Self {
        let read = |file: walkdir::DirEntry| {
            let (path, metadata) = (file.path(), file.metadata().ok()?);
            let number = path.file_name()?.to_str()?.strip_suffix(".index")?.parse().ok()?;
            let content = fs::metadata(path.with_extension("content")).map_or(0, |it| it.len());
            let segment = Segment {
                owner: path.parent()?.file_name()?.to_str()?.into(),
                bytes: OVERHEAD_BYTES + metadata.len() + content,
                records: metadata.len() / RECORD_BYTES as u64,
                used: metadata.modified().ok()?,
            };
            Some((number, segment))
        };
        let files = walkdir::WalkDir::new(&folder).min_depth(2).into_iter().flatten();
        let segments: BTreeMap<u32, _> = files.filter_map(read).collect();
        let next_number = segments.last_key_value().map_or(0, |(last, _)| last.wrapping_add(1));
        Self { folder, state: Mutex::new(State { segments, next_number, ..State::default() }) }
    }

    /// The disk space that it takes.
    pub fn bytes(&self) -> u64 {
        self.state.lock().segments.values().map(|it| it.bytes).sum()
    }

    /// Sets the limit, and evicts what is past it or has gone unused for a week.
    pub fn resize(&self, limit_bytes: u64) {
        let mut state = self.state.lock();
        state.limit_bytes = limit_bytes;
        state.indexes.retain(|_, index| index.strong_count() > 0);
        let mut bytes: u64 = state.segments.values().map(|it| it.bytes).sum();
        let mut all = Vec::from_iter(state.segments.iter().map(|(at, it)| (it.age(), *at)));
        all.sort();
        while let Some((_, number)) = all.pop_if(|it| bytes > limit_bytes || it.0 > KEEP_TIME) {
            bytes -= self.evict(&mut state, number);
        }
    }

    /// One owner's cache, as it looks to the holder of `key`.
    pub fn of(self: &Arc<Self>, owner: &str, key: B256) -> BuyerCache {
        let (owner, mut state) = (Arc::<str>::from(owner), self.state.lock());
        let loaded = state.indexes.get(&owner).and_then(Weak::upgrade);
        let index = loaded.clone().unwrap_or_default();
        let cache = BuyerCache { all: self.clone(), owner: owner.clone(), key, index, open: None };
        if loaded.is_none() {
            let own = state.segments.iter().filter(|(_, it)| it.owner == owner);
            let (numbers, mut index) = (Vec::from_iter(own.map(|it| *it.0)), cache.index.lock());
            state.indexes.insert(owner.clone(), Arc::downgrade(&cache.index));
            drop(state);
            for number in numbers {
                let records = fs::read(self.path(&owner, number, "index")).unwrap_or_default();
                index.add(number, &records);
            }
        }
        cache
    }

    fn path(&self, owner: &str, number: u32, kind: &str) -> PathBuf {
        self.folder.join(owner).join(format!("{number}.{kind}"))
    }

    /// Returns the bytes that were freed.
    fn evict(&self, state: &mut State, number: u32) -> u64 {
        let Some(Segment { owner, bytes, .. }) = state.segments.remove(&number) else { return 0 };
        let _ = ["content", "index"].map(|kind| fs::remove_file(self.path(&owner, number, kind)));
        let _ = fs::remove_dir(self.folder.join(&*owner));
        bytes
    }

    /// Evicts old segments until an owner can add this much, and returns whether it can.
    fn make_room(&self, state: &mut State, owner: &str, bytes: u64, records: u64) -> bool {
        loop {
            let own = || state.segments.values().filter(|it| *it.owner == *owner);
            let is_over_share = own().map(|it| it.bytes).sum::<u64>() + bytes
                > state.limit_bytes / 2
                || own().map(|it| it.records).sum::<u64>() + records > MAX_RECORDS;
            let all_bytes = state.segments.values().map(|it| it.bytes).sum::<u64>() + bytes;
            if !is_over_share && all_bytes <= state.limit_bytes {
                return true;
            }
            let may_go = |(_, it): &(_, &Segment)| !is_over_share || *it.owner == *owner;
            let oldest = state.segments.iter().filter(may_go).min_by_key(|(_, it)| it.used);
            match oldest.filter(|(_, it)| it.age() > PROTECTED_TIME).map(|(number, _)| *number) {
                Some(number) => self.evict(state, number),
                None => return false,
            };
        }
    }
}

impl Index {
    fn add(&mut self, number: u32, records: &[u8]) {
        for record in records.as_chunks::<RECORD_BYTES>().0 {
            let word = |at: usize| u32::from_le_bytes(std::array::from_fn(|it| record[at + it]));
            self.places.insert(std::array::from_fn(|at| record[at]), [number, word(16), word(20)]);
        }
    }
}

/// What one buyer can see of the cache.
pub struct BuyerCache {
    all: Arc<FileCache>,
    owner: Arc<str>,
    key: B256,
    index: Arc<Mutex<Index>>,
    /// The segment that was read last.
    open: Option<(u32, File)>,
}

impl BuyerCache {
    fn slot(&self, id: &ChunkId) -> ChunkId {
        id_of(B256::new(blake3::keyed_hash(&self.key.0, id).into()))
    }

    pub(crate) fn key(&self) -> B256 {
        self.key
    }

    /// Lets go of the open segment, whose space an eviction could not free otherwise.
    pub(crate) fn close(&mut self) {
        self.open = None;
    }

    pub(crate) fn may_have(&self, id: &ChunkId) -> bool {
        self.index.lock().places.contains_key(&self.slot(id))
    }

    pub(crate) fn read(&mut self, id: &ChunkId) -> Option<Vec<u8>> {
        let slot = self.slot(id);
        let place = *self.index.lock().places.get(&slot)?;
        let content = self.read_place(place).filter(|it| id_of(hash(it)) == *id);
        if content.is_none() {
            self.index.lock().places.remove(&slot);
        }
        content
    }

    fn read_place(&mut self, [number, offset, bytes]: [u32; 3]) -> Option<Vec<u8>> {
        if self.open.as_ref().is_none_or(|(open, _)| *open != number) {
            let (mut state, path) =
                (self.all.state.lock(), |kind| self.all.path(&self.owner, number, kind));
            let segment = state.segments.get_mut(&number)?;
            if segment.age() > NOTE_USE_EVERY {
                segment.used = SystemTime::now();
                let _ = File::open(path("index")).and_then(|it| it.set_modified(segment.used));
            }
            self.open = Some((number, File::open(path("content")).ok()?));
        }
        let mut content = vec![0; (bytes as usize).min(MAX_CONTENT_BYTES)];
        self.open.as_ref()?.1.read_exact_at(&mut content, offset.into()).ok().map(|()| content)
    }

    /// Adds content, as far as there is room.
    pub(crate) fn store(&self, all: &[(ChunkId, &[u8])]) {
        let mut index = self.index.lock();
        let slots = all.iter().map(|(id, content)| (self.slot(id), *content));
        let is_new =
            |(slot, content): &(_, &[u8])| !content.is_empty() && !index.places.contains_key(slot);
        let new = Vec::from_iter(slots.filter(is_new));
        if !new.is_empty() && self.append(&mut index, &new).is_err() {
            index.tail = None;
        }
    }

    fn append(&self, index: &mut Index, new: &[(ChunkId, &[u8])]) -> io::Result<()> {
        let (all, count) = (&self.all, new.len() as u64);
        let bytes: u64 = new.iter().map(|(_, it)| (it.len() + RECORD_BYTES) as u64).sum();
        let mut state = all.state.lock();
        if !all.make_room(&mut state, &self.owner, bytes + OVERHEAD_BYTES, count) {
            return Ok(());
        }
        let is_open =
            |(at, end): &(u32, u64)| *end < SEGMENT_BYTES && state.segments.contains_key(at);
        let (number, mut end) = index.tail.filter(is_open).unwrap_or_else(|| {
            index.places.retain(|_, [number, ..]| state.segments.contains_key(number));
            (state.next_number, 0)
        });
        state.next_number = state.next_number.max(number + 1);
        let (owner, used) = (self.owner.clone(), SystemTime::now());
        let empty = Segment { owner, bytes: OVERHEAD_BYTES, records: 0, used };
        let segment = state.segments.entry(number).or_insert(empty);
        (segment.bytes, segment.records) = (segment.bytes + bytes, segment.records + count);
        segment.used = used;
        // The files are opened under the lock, so that none is made after its eviction.
        fs::create_dir_all(all.folder.join(&*self.owner))?;
        let open = |kind| {
            File::options().create(true).append(true).open(all.path(&self.owner, number, kind))
        };
        let (mut index_file, mut content_file) = (open("index")?, open("content")?);
        drop(state);

        let mut records = Vec::new();
        for (slot, content) in new {
            records.extend(slot);
            records.extend([end as u32, content.len() as u32].map(u32::to_le_bytes).as_flattened());
            end += content.len() as u64;
        }
        let mut slices = Vec::from_iter(new.iter().map(|(_, content)| IoSlice::new(content)));
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            let written = content_file.write_vectored(rest)?;
            IoSlice::advance_slices(&mut rest, written);
        }
        index_file.write_all(&records)?;
        index.add(number, &records);
        index.tail = Some((number, end));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn open(folder: &tempfile::TempDir, limit_mib: u64) -> Arc<FileCache> {
        let cache = Arc::new(FileCache::open(folder.path().into()));
        cache.resize(limit_mib << 20);
        cache
    }

    fn store(cache: &BuyerCache, content: &[u8]) -> ChunkId {
        let id = id_of(hash(content));
        cache.store(&[(id, content)]);
        id
    }

    #[test]
    fn content_outlasts_a_restart_and_only_its_owner_with_its_key_finds_it() {
        let (folder, [key, other]) = (tempfile::tempdir().unwrap(), [1, 2].map(B256::repeat_byte));
        let id = store(&open(&folder, 8).of("ann", key), b"secret");
        let cache = open(&folder, 8);
        for mut stranger in [cache.of("bob", key), cache.of("ann", other)] {
            assert!(!stranger.may_have(&id) && stranger.read(&id).is_none());
            stranger.store(&[(id, b"poison")]);
            assert_eq!(stranger.read(&id), None);
        }
        assert_eq!(cache.of("ann", key).read(&id).unwrap(), b"secret");
    }

    #[test]
    fn damaged_content_is_missing_and_can_be_stored_again() {
        let folder = tempfile::tempdir().unwrap();
        let mut cache = open(&folder, 8).of("ann", B256::ZERO);
        let id = store(&cache, b"right");
        fs::write(folder.path().join("ann/0.content"), "wrong").unwrap();
        assert_eq!(cache.read(&id), None);
        store(&cache, b"right");
        assert_eq!(cache.read(&id).unwrap(), b"right");
    }

    #[test]
    fn an_owner_gets_half_and_only_old_content_gives_way() {
        let folder = tempfile::tempdir().unwrap();
        let all = open(&folder, 5);
        let mut ann = all.of("ann", B256::ZERO);
        let ids = [1, 2, 3].map(|byte| store(&ann, &vec![byte; MIB]));
        assert_eq!(ids.map(|id| ann.read(&id).is_some()), [true, true, false]);
        let mut bob = all.of("bob", B256::ZERO);
        let bobs = store(&bob, &vec![4; MIB]);

        let age = |time| all.state.lock().segments.values_mut().for_each(|it| it.used -= time);
        ann.close();
        age(2 * PROTECTED_TIME);
        store(&ann, &vec![3; MIB]);
        assert_eq!(ids.map(|id| ann.read(&id).is_some()), [false, false, true]);
        assert!(bob.read(&bobs).is_some() && all.bytes() < 3 << 20);

        age(KEEP_TIME + NOTE_USE_EVERY);
        all.resize(5 << 20);
        assert_eq!((all.bytes(), fs::read_dir(folder.path()).unwrap().count()), (0, 0));
    }
}
