//! Deletes old leases' folders, and keeps the offered disk in line with the free space.

use std::{
    fs, mem,
    time::{Duration, UNIX_EPOCH},
};

use gpumart_net::clock;
use gpumart_protocol::{MIB, Terms, api::LeaseState, volume::KEEP_LAPSED_S};
use gpumart_runtime::job::JobFolder;

use crate::{
    lease::{KEEP_FILES_S, Leases},
    system_env::SystemEnv,
};

const CHECK_EVERY: Duration = Duration::from_secs(5);
const CHECKS_PER_SWEEP: u32 = 120;
/// When a job was last seen using a lapsed volume, whose three days begin only then.
const LAST_USE: &str = "last-use";

/// Accounts for the folders that an earlier daemon left. Call it once the leases are adopted.
pub(super) async fn restore(leases: &Leases<SystemEnv>) {
    let SystemEnv { disk, config, .. } = &leases.env;
    let present = leases.allocator.borrow().grants.leased();
    for (id, lease) in leases.live.lock().iter() {
        let bytes = lease.terms.limits.disk_mib.saturating_mul(MIB);
        if lease.is_volume && lease.state() != LeaseState::Ended {
            disk.restore_waiting(*id, bytes);
        } else if lease.status.borrow().waiting && !config.is_remote() {
            disk.restore_waiting(*id, 0);
        } else if present.contains_key(id) && !config.is_remote() {
            disk.restore(*id, bytes);
        }
    }
    for id in disk.leases() {
        let Ok(Some(entry)) = leases.entry(id).await else { continue };
        entry.record.sure_bytes(&leases.seller.network).inspect(|sure| disk.keep(id, *sure));
    }
}

/// Announces the storage that is unsold, if that has changed by over a tenth.
pub(super) fn offer_storage(leases: &Leases<SystemEnv>) {
    let free_mib = leases.unsold_storage_mib().min(leases.env.disk.balance().spare_mib());
    leases.allocator.send_if_modified(|allocator| {
        let stale = allocator
            .selling
            .storage
            .as_mut()
            .filter(|it| it.free_mib.abs_diff(free_mib) > it.free_mib / 10);
        stale.map(|it| it.free_mib = free_mib).is_some()
    });
}

/// Sweeps and measures the disk in a loop. `sold_mib` is the size that the first offers assumed.
pub(super) async fn keep_checking(leases: &Leases<SystemEnv>, sold_mib: u64) {
    let (disk, mut offered_mib) = (&leases.env.disk, sold_mib);
    loop {
        sweep(leases).await;
        for _ in 0..CHECKS_PER_SWEEP {
            let _ = tokio::time::timeout(CHECK_EVERY, disk.ended.notified()).await;
            disk.measure().await;
            // Images and the operator's own files take from the same disk.
            let is_full = !disk.make_room(0).await;
            offer_storage(leases);
            let mut now_mib = disk.balance().sold_mib();
            if now_mib < offered_mib - offered_mib / 5 {
                disk.measure_live().await;
                now_mib = disk.balance().sold_mib();
            }
            let has_moved =
                now_mib.abs_diff(offered_mib) > offered_mib / 5 && !leases.env.config.is_remote();
            leases.allocator.send_if_modified(|allocator| {
                if has_moved {
                    allocator.pools.scale_disk(now_mib, sold_mib);
                    offered_mib = now_mib;
                }
                let is_full = is_full || now_mib == 0;
                mem::replace(&mut allocator.selling.is_disk_full, is_full) != is_full || has_moved
            });
        }
    }
}

async fn sweep(leases: &Leases<SystemEnv>) {
    let SystemEnv { disk, folder, .. } = &leases.env;
    for id in disk.leases() {
        let Ok(Some(entry)) = leases.entry(id).await else { continue };
        let Some(settled) = entry.settled else { continue };
        let (folder, now) = (JobFolder::of(folder, id), clock::now());
        let fetched = fs::metadata(folder.fetched()).and_then(|it| it.modified()).ok();
        let fetched_at = fetched.and_then(|it| it.duration_since(UNIX_EPOCH).ok());
        let is_volume = entry.record.is_volume();
        let is_over = match is_volume {
            true if leases.writer_of(&folder).is_some() => {
                let _ = fs::write(folder.join(LAST_USE), now.to_string());
                false
            }
            true => {
                folder.deleted().exists()
                    || settled.at.max(folder.read(LAST_USE).unwrap_or(0)) + KEEP_LAPSED_S < now
            }
            false => kept_until(settled.at, fetched_at.map(|it| it.as_secs())) < now,
        };
        if is_over && leases.delete_claim(&folder).await {
            folder.remove().await;
            disk.forget(id);
        } else if !is_volume && settled.at + KEEP_FILES_S < now {
            let _ = fs::remove_file(folder.join(JobFolder::LAYER));
            disk.end_promise(id);
        }
    }
}

/// Files stay for a day after they are fetched, and for a week at most.
fn kept_until(settled_at: u64, fetched_at: Option<u64>) -> u64 {
    let last = settled_at + Terms::KEEP_UNFETCHED_S;
    fetched_at.map_or(last, |at| last.min(at.max(settled_at) + KEEP_FILES_S))
}
