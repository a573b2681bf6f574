//! The host's disk: what is reserved for running leases, and the pool of ended leases' files.
//!
//! Of the space that leases could use, 45% is sold with the cards and 10% stays free. Ended leases
//! keep their files in whatever is not reserved, and are evicted when a new lease needs the room.
//! What their terms promise is never evicted, and totals at most half of what is sold.
//! Volumes, and uploads that wait for their hardware, have room in the rest.
//! The cache of uploads has what is then left, and gives way before any of those files.

mod pool;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::PathBuf,
    sync::Arc,
};

use gpumart_guest::{file_cache::FileCache, workdir::free_bytes};
use gpumart_protocol::{LeaseId, MIB, Retention};
use gpumart_runtime::job::JobFolder;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use self::pool::Kept;

const SOLD_PERCENT: u64 = 45;
/// For logs, the ledger, and what a job writes past its limit before it is stopped.
const HEADROOM_PERCENT: u64 = 10;
const CACHE_PERCENT: u64 = 20;
const STORAGE_PERCENT: u64 = 30;

pub(crate) fn too_little() -> io::Error {
    io::Error::new(io::ErrorKind::QuotaExceeded, "the host has too little free disk")
}

/// The rate at which a lease earns kept storage, if `share_mib` of disk goes with its hardware.
///
/// The leases that end on a card within a day have earned for two days at most, since the first
/// of them may have begun a day earlier. So they are promised at most half of the card's share.
pub(crate) fn retention(share_mib: u64) -> Retention {
    Retention { bytes_per_hour: share_mib.saturating_mul(MIB) / (4 * Retention::MAX_HOURS) }
}

#[derive(Default)]
pub(crate) struct Disk {
    /// Holds one folder for each lease.
    folder: PathBuf,
    account: Mutex<Account>,
    pub(crate) cache: Arc<FileCache>,
    /// The operator's limit on the cache, if it is lower than the usual share.
    most_cache_bytes: u64,
    /// Held while files are deleted, so that no lease takes over their folder meanwhile.
    pub(crate) evictions: tokio::sync::Mutex<()>,
    /// Notified when a lease ends, since it may have written past its limit.
    pub(crate) ended: tokio::sync::Notify,
}

#[derive(Default)]
struct Account {
    /// The limit of each lease that has its hardware.
    reserved: BTreeMap<LeaseId, u64>,
    /// The reserved leases that are held and have no files yet. Nothing is evicted for such a
    /// lease, since it may be about to take over an ended lease's folder.
    unclaimed: BTreeSet<LeaseId>,
    /// The size of each volume, and what each lease that waits for its hardware may have uploaded.
    waiting: BTreeMap<LeaseId, u64>,
    /// Our last measurement of each live lease's folder, with what its worker reported then.
    measured: BTreeMap<LeaseId, (u64, u64)>,
    kept: BTreeMap<LeaseId, Kept>,
    /// The promised bytes of each ended lease that has not been measured yet.
    unmeasured: BTreeMap<LeaseId, u64>,
}

/// The disk at one moment, in bytes.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Balance {
    free: u64,
    /// The limits of the running leases, and what they have used of those.
    reserved: u64,
    used: u64,
    /// The part of `reserved` that belongs to unclaimed leases.
    unclaimed: u64,
    /// The uploads of waiting leases: the bytes that have arrived, and those still to come.
    waiting: u64,
    coming: u64,
    kept: u64,
    /// The part of `kept` that is not promised.
    evictable: u64,
    /// The cache of uploads. It counts as `free`, since it shrinks whenever its space is needed.
    cached: u64,
}

impl Balance {
    fn percent(self, percent: u64) -> u64 {
        (self.free + self.used + self.kept + self.waiting) / 100 * percent
    }

    pub(crate) fn sold_mib(self) -> u64 {
        self.percent(SOLD_PERCENT) / MIB
    }

    /// What volumes may take in all, unless the operator says otherwise.
    pub(crate) fn storage_mib(self) -> u64 {
        self.percent(STORAGE_PERCENT) / MIB
    }

    /// What a new volume could have.
    pub(crate) fn spare_mib(self) -> u64 {
        let kept_free =
            self.percent(SOLD_PERCENT).max(self.reserved) + self.percent(HEADROOM_PERCENT);
        (self.used + self.free + self.evictable).saturating_sub(kept_free + self.coming) / MIB
    }

    /// The bytes that must be freed before leases can use `reserved` in total.
    fn shortage(self, reserved: u64) -> u64 {
        let needed = reserved.saturating_add(self.coming + self.percent(HEADROOM_PERCENT));
        needed.saturating_sub(self.used + self.free)
    }

    /// The most that the cache may hold, if leases are to be able to use `reserved` in total.
    fn cache_room(self, reserved: u64) -> u64 {
        let needed = reserved.saturating_add(self.coming + self.percent(HEADROOM_PERCENT));
        (self.used + self.free).saturating_sub(needed).min(self.percent(CACHE_PERCENT))
    }

    /// Whether the running leases and a new one of this size could all reach their limits.
    pub(crate) fn has_room(self, bytes: u64) -> bool {
        // A lease that waits for hardware replaces another, so the total has an upper bound.
        let most = self.percent(SOLD_PERCENT).max(self.reserved).max(bytes);
        let needed = self.reserved.saturating_add(bytes).min(most);
        // Ignore pending uploads: they leave this much room, and may have arrived unmeasured.
        self.free > self.cached && Self { coming: 0, ..self }.shortage(needed) <= self.evictable
    }
}

impl Disk {
    pub(crate) fn open(folder: PathBuf, cache: FileCache, most_cache_bytes: u64) -> Self {
        let disk = Self { folder, cache: cache.into(), most_cache_bytes, ..Self::default() };
        let kept = disk.leases().into_iter().filter_map(|id| Some((id, Kept::load(&disk.of(id))?)));
        disk.account.lock().kept = kept.collect();
        disk
    }

    pub(crate) fn leases(&self) -> Vec<LeaseId> {
        let folders = std::fs::read_dir(&self.folder).into_iter().flatten().flatten();
        folders.filter_map(|folder| folder.file_name().to_str()?.parse().ok()).collect()
    }

    fn of(&self, id: LeaseId) -> JobFolder {
        JobFolder::of(&self.folder, id)
    }

    pub(crate) fn balance(&self) -> Balance {
        let (account, free) = (self.account.lock(), free_bytes(&self.folder).unwrap_or(0));
        let used = |id: &LeaseId| {
            let reported = self.of(*id).status().disk_bytes;
            let measured = account.measured.get(id).filter(|(_, then)| *then == reported);
            measured.map_or(reported, |(bytes, _)| *bytes)
        };
        let with_use = |(id, bytes): (&LeaseId, &u64)| (used(id), *bytes);
        let uploads = Vec::from_iter(account.waiting.iter().map(with_use));
        let kept = account.kept.values().map(|it| (it.bytes, it.sure_bytes));
        let kept = Vec::from_iter(kept.chain(account.unmeasured.iter().map(with_use)));
        let cached = self.cache.bytes();
        Balance {
            free: free + cached,
            cached,
            reserved: account.reserved.values().sum(),
            used: account.reserved.iter().map(|(id, limit)| used(id).min(*limit)).sum(),
            unclaimed: account.unclaimed.iter().filter_map(|id| account.reserved.get(id)).sum(),
            waiting: uploads.iter().map(|(arrived, _)| arrived).sum(),
            coming: uploads.iter().map(|(arrived, all)| all.saturating_sub(*arrived)).sum(),
            kept: kept.iter().map(|(bytes, _)| bytes).sum(),
            evictable: kept.iter().map(|(bytes, sure)| bytes.saturating_sub(*sure)).sum(),
        }
    }

    /// Whether waiting leases could upload this much more, and leave room for all that is sold.
    pub(crate) async fn has_spare(&self, bytes: u64) -> bool {
        self.fits(|it| it.percent(SOLD_PERCENT).max(it.reserved).saturating_add(bytes)).await
    }

    /// Whether evictions could make room for leases to use the `needed` bytes in total.
    async fn fits(&self, needed: impl Fn(Balance) -> u64) -> bool {
        let fits = |balance: Balance| balance.shortage(needed(balance)) <= balance.evictable;
        if !fits(self.balance()) {
            self.measure_live().await;
        }
        fits(self.balance())
    }

    /// Lets a waiting lease upload `bytes` in total, if there is that much to spare.
    pub(crate) async fn lend(&self, id: LeaseId, bytes: u64) -> bool {
        let before = self.account.lock().waiting.insert(id, bytes);
        if self.has_spare(0).await {
            self.make_room(0).await;
            return true;
        }
        self.restore_waiting(id, before.unwrap_or(0));
        false
    }

    pub(crate) fn restore_waiting(&self, id: LeaseId, bytes: u64) {
        self.account.lock().waiting.insert(id, bytes);
    }

    /// Records a reservation without checking it, as for a lease that ran before a restart.
    pub(crate) fn restore(&self, id: LeaseId, bytes: u64) {
        let mut account = self.account.lock();
        account.waiting.remove(&id);
        account.reserved.insert(id, bytes);
    }

    /// Reserves a lease's disk limit. Unless the lease is held, evicts kept files to make room.
    pub(crate) async fn reserve(&self, id: LeaseId, bytes: u64, is_held: bool) -> io::Result<()> {
        self.restore(id, bytes);
        self.account.lock().unclaimed.insert(id);
        if self.fits(|it| it.reserved).await && (is_held || self.claim(id).await) {
            return Ok(());
        }
        self.release(id);
        Err(too_little())
    }

    /// Makes room before a lease's first write, and returns whether there is enough.
    pub(crate) async fn claim(&self, id: LeaseId) -> bool {
        let is_first = self.account.lock().unclaimed.remove(&id);
        !is_first || self.make_room(0).await
    }

    pub(crate) fn release(&self, id: LeaseId) {
        let mut account = self.account.lock();
        account.reserved.remove(&id);
        account.unclaimed.remove(&id);
        account.waiting.remove(&id);
        account.measured.remove(&id);
    }

    /// Adds an ended lease's folder to the pool, unless it is there already.
    pub(crate) fn keep(&self, id: LeaseId, sure_bytes: u64) {
        self.release(id);
        let mut account = self.account.lock();
        if !account.kept.contains_key(&id) {
            account.unmeasured.insert(id, sure_bytes);
            self.ended.notify_one();
        }
    }

    /// Lets all of an ended lease's files give way, now that its terms' time is over.
    pub(crate) fn end_promise(&self, id: LeaseId) {
        let mut account = self.account.lock();
        account.kept.entry(id).and_modify(|kept| kept.sure_bytes = 0);
        account.unmeasured.entry(id).and_modify(|sure_bytes| *sure_bytes = 0);
    }

    /// Forgets a folder that was deleted, or whose files another lease has taken over.
    pub(crate) fn forget(&self, id: LeaseId) {
        let mut account = self.account.lock();
        account.kept.remove(&id);
        account.unmeasured.remove(&id);
        Kept::unload(&self.of(id));
    }

    /// Trims the cache and then the pool until the reservations and `more` fit, and returns whether
    /// they do.
    pub(crate) async fn make_room(&self, more: u64) -> bool {
        let wanted = |it: Balance| (it.reserved - it.unclaimed).saturating_add(more);
        let (cache, balance) = (self.cache.clone(), self.balance());
        let room = balance.cache_room(wanted(balance)).min(self.most_cache_bytes);
        let _ = spawn_blocking(move || cache.resize(room)).await;
        let shortage = || {
            let balance = self.balance();
            balance.shortage(wanted(balance))
        };
        if shortage() == 0 {
            return true;
        }
        let _turn = self.evictions.lock().await;
        self.measure().await;
        self.measure_live().await;
        let mut order = Vec::from_iter(self.account.lock().kept.clone());
        let small_bytes = self.balance().percent(1) / 10;
        order.sort_by_cached_key(|(id, kept)| kept.rank(&self.of(*id), small_bytes));
        for (id, kept) in order.into_iter().filter(|(_, kept)| kept.bytes > kept.sure_bytes) {
            let wanted = shortage();
            if wanted == 0 {
                return true;
            }
            tracing::warn!(lease = %id, "some of its kept files are deleted, to make room");
            let kept = kept.trim(self.of(id), wanted).await;
            self.account.lock().kept.insert(id, kept);
        }
        shortage() == 0
    }

    /// Measures live leases' folders. A worker measures only when its job may be past its limit,
    /// and until then its writes look like lost disk. So call this before any eviction or refusal.
    pub(crate) async fn measure_live(&self) {
        let live = {
            let account = self.account.lock();
            Vec::from_iter(account.reserved.keys().chain(account.waiting.keys()).copied())
        };
        for id in live {
            let folder = self.of(id);
            let measure = move || {
                let reported = folder.status().disk_bytes;
                (pool::allocated(&folder).max(reported), reported)
            };
            let Ok(found) = spawn_blocking(measure).await else { continue };
            let mut account = self.account.lock();
            if account.reserved.contains_key(&id) || account.waiting.contains_key(&id) {
                account.measured.insert(id, found);
            }
        }
    }

    pub(crate) async fn measure(&self) {
        let unmeasured = self.account.lock().unmeasured.clone();
        for (id, sure_bytes) in unmeasured {
            let folder = self.of(id);
            let measure = move || Kept::measure(&folder, sure_bytes);
            let Ok(kept) = spawn_blocking(measure).await else { continue };
            let mut account = self.account.lock();
            if account.unmeasured.remove(&id).is_some() {
                account.kept.insert(id, kept);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_pool_gives_way_and_what_others_have_filled_does_not() {
        let pool = Balance { free: 100, kept: 900, evictable: 700, ..Balance::default() };
        assert!(pool.has_room(450) && pool.shortage(450) == 450);
        assert!(!Balance { evictable: 400, ..pool }.has_room(450));
        let taken = Balance { free: 300, reserved: 450, used: 100, ..Balance::default() };
        assert!(!taken.has_room(1));
        // A lease that will take another's place needs no room of its own.
        assert!(Balance { free: 500, ..taken }.has_room(450));
    }

    #[test]
    fn the_cache_has_a_fifth_of_the_disk_and_none_of_what_is_reserved() {
        let disk = Balance { free: 700, kept: 300, ..Balance::default() };
        assert_eq!([0, 450, 650].map(|reserved| disk.cache_room(reserved)), [200, 150, 0]);
    }

    #[test]
    fn the_leases_of_any_day_are_promised_at_most_half_of_their_share() {
        let (share_mib, day_s) = (96_000, 24 * 3600);
        for seconds in [1, 600, day_s, 30 * day_s] {
            let ended = day_s / seconds + 1;
            let promised = ended * retention(share_mib).bytes(seconds);
            assert!(promised <= share_mib * MIB / 2, "{seconds}");
        }
        assert_eq!(retention(share_mib).bytes(3600), 1000 * MIB);
    }
}
