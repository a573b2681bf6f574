//! Measures and trims the files of one ended lease.

use std::{cmp::Reverse, fs, time::Duration};

use gpumart_guest::workdir::{Bounds, ListQuery, WorkDir};
use gpumart_runtime::job::JobFolder;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

const FILE: &str = "kept.json";
/// The space counted for an empty file or a folder.
const ENTRY_BYTES: u64 = 512;
/// Files that are this new, or were read this recently, are probably being fetched.
const FRESH: Duration = Duration::from_secs(600);

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Kept {
    pub(super) bytes: u64,
    /// The bytes that its terms promise to keep.
    pub(super) sure_bytes: u64,
}

/// Measures a live lease's files. This blocks.
pub(super) fn allocated(folder: &JobFolder) -> u64 {
    let folders = [folder.work(), folder.drafts(), folder.mounts()].map(|it| WorkDir::open(&it));
    folders.iter().flatten().map(|it| it.usage(Bounds::CONTAINER).allocated).sum()
}

impl Kept {
    pub(super) fn load(folder: &JobFolder) -> Option<Self> {
        folder.read(FILE)
    }

    pub(super) fn unload(folder: &JobFolder) {
        let _ = fs::remove_file(folder.join(FILE));
    }

    /// Measures an ended lease's files, and saves the result. This blocks.
    pub(super) fn measure(folder: &JobFolder, sure_bytes: u64) -> Self {
        let work = WorkDir::open(&folder.work());
        let usage = work.map(|it| it.usage(Bounds::CONTAINER)).unwrap_or_default();
        let log_bytes = fs::metadata(folder.log()).map_or(0, |it| it.len());
        let bytes = usage.allocated + usage.entries as u64 * ENTRY_BYTES + log_bytes;
        let kept = Self { bytes, sure_bytes };
        // Without this file, the next daemon measures again.
        let _ = folder.replace(FILE, &kept);
        kept
    }

    /// The eviction order, lowest first. Tiny folders go last. Of the rest, those already fetched
    /// go first, then those already trimmed, then those not being fetched, then those that have paid least for their room.
    pub(super) fn rank(&self, folder: &JobFolder, small_bytes: u64) -> impl Ord + use<> {
        let age = |path| fs::metadata(path).ok()?.modified().ok()?.elapsed().ok();
        let marks = [folder.active(), folder.join("status.json")];
        let is_fresh = marks.into_iter().filter_map(age).any(|it| it < FRESH);
        let excess = self.bytes.saturating_mul(1000) / self.sure_bytes.max(1);
        let [is_unfetched, is_whole] = [folder.fetched(), folder.trimmed()].map(|it| !it.exists());
        (self.bytes < small_bytes, is_unfetched, is_whole, is_fresh, Reverse(excess))
    }

    /// Frees `wanted` bytes, or all that is not promised. The largest files go first, but a file
    /// that would cut into the promised bytes is spared if smaller files are enough.
    pub(super) async fn trim(self, folder: JobFolder, wanted: u64) -> Self {
        let (Self { bytes, sure_bytes }, own) = (self, folder.clone());
        let most_bytes = bytes.saturating_sub(wanted).max(sure_bytes);
        let trim = move || {
            let has_more = delete_largest(&own, bytes - most_bytes, bytes - sure_bytes);
            (Self::measure(&own, sure_bytes), has_more)
        };
        let (left, has_more) = spawn_blocking(trim).await.unwrap_or((self, true));
        if has_more || left.bytes <= most_bytes {
            return left;
        }
        // What is left is only folders, or files whose names cannot be listed.
        JobFolder::at(folder.work()).remove().await;
        let _ = fs::File::create(folder.trimmed());
        spawn_blocking(move || Self::measure(&folder, sure_bytes)).await.unwrap_or(left)
    }
}

/// Deletes the largest files until `wanted` bytes are freed. Returns whether any file is left.
fn delete_largest(folder: &JobFolder, mut wanted: u64, mut spare: u64) -> bool {
    let work = WorkDir::open(&folder.work()).ok();
    // `None` is the log.
    let mut files = vec![(fs::metadata(folder.log()).map_or(0, |it| it.len()), None)];
    let mut selection = ListQuery::default();
    while let Some((work, Ok(list))) = work.as_ref().map(|work| (work, work.list(&selection))) {
        let paths = list.page.items.into_iter().map(|file| file.path);
        files.extend(paths.map(|path| (work.freed_by_removing(&path), Some(path))));
        selection.cursor = list.page.next.and_then(|next| next.parse().ok());
        if selection.cursor.is_none() {
            break;
        }
    }
    files.sort();
    let is_unpromised =
        |(bytes, _): &(u64, _)| spare.checked_sub(*bytes).inspect(|left| spare = *left).is_some();
    let (unpromised, others): (Vec<_>, Vec<_>) =
        files.iter().rev().cloned().partition(is_unpromised);
    if unpromised.iter().map(|(bytes, _)| bytes).sum::<u64>() >= wanted {
        files = unpromised.into_iter().chain(others).rev().collect();
    }
    while wanted > 0
        && let Some((bytes, path)) = files.pop()
    {
        let freed = match work.as_ref().zip(path) {
            Some((work, path)) => {
                let freed = work.freed_by_removing(&path) + ENTRY_BYTES;
                // Mark the files as trimmed. On a full disk, that works only after a deletion.
                let is_marked = fs::File::create(folder.trimmed()).is_ok();
                work.prune(&path);
                let _ = is_marked || fs::File::create(folder.trimmed()).is_ok();
                freed
            }
            None => fs::remove_file(folder.log()).map_or(0, |()| bytes),
        };
        wanted = wanted.saturating_sub(freed);
    }
    files.iter().any(|(_, path)| path.is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_trim_keeps_to_the_promise_where_smaller_files_are_enough() {
        let cases = [(10, 800, [true, false, true]), (600, 400, [false, true, true])];
        for (wanted_kib, sure_kib, left) in cases {
            let root = tempfile::tempdir().unwrap();
            let folder = JobFolder::at(root.path().to_owned());
            fs::create_dir(folder.work()).unwrap();
            fs::File::create(folder.work().join("sparse")).unwrap().set_len(350 << 10).unwrap();
            let files = [("model", 900), ("cache", 300), ("metrics", 8)].map(|(name, kib)| {
                let path = folder.work().join(name);
                fs::write(&path, vec![1; kib << 10]).unwrap();
                path
            });
            Kept::measure(&folder, sure_kib << 10).trim(folder.clone(), wanted_kib << 10).await;
            assert_eq!(files.map(|it| it.exists()), left);
            assert!(folder.trimmed().exists());
        }
    }
}
