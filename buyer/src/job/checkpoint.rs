//! Keeps a local copy of a job's state: all that it has written, or one folder.
//!
//! The copy is not replaced while the job seems to be in the middle of saving. That shows either as
//! files that change while they are fetched, or as less state than the job had before.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet, HashSet},
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::ensure;
use gpumart_jobfile::MOUNTS;
use gpumart_protocol::{
    Limits, Sales, WorkPath,
    api::{FileEntry, FileKind},
    checkpoint::{has_shrunk, is_log, not_in, state_files},
};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;
use tokio::time::{Instant, sleep_until};

use super::output_filter::CACHES;
use crate::{
    event::{ByteCounter, Events},
    files::{
        Content, Download, Existing, Manifest, Remote, Upload, is_changed, local_target, manifest,
        parents, sync_files, write_durably,
    },
    session::Session,
};

/// How many times a pull fetches the files if the job keeps writing them.
const ROUNDS: usize = 3;
/// How long the files must stay unchanged to count as saved.
const QUIET_TIME: Duration = Duration::from_millis(500);
/// After this many pulls, accept the state of a job that never stops writing or has shrunk.
const MAX_REJECTS: usize = 3;

/// The copy outlasts this process. It stays on disk until it is [discarded](Self::discard).
pub(super) struct Checkpoint {
    /// `None` for the whole work folder.
    folder: Option<WorkPath>,
    /// Holds each copy, in a folder whose name begins with the job's id.
    store: PathBuf,
    job: String,
    /// The file that names the copies.
    index: PathBuf,
    /// The uploads that each lease gets with or without a checkpoint.
    pub(super) base: RefCell<Manifest>,
    newest: RefCell<Option<LocalCopy>>,
    /// An older copy, which has files that the job deleted and did not replace.
    older: RefCell<Option<LocalCopy>>,
    /// The number of consecutive pulls during which the job wrote.
    busy_pulls: Cell<usize>,
    /// The last state that was smaller than the copy, and how many such states have been seen.
    shrunk: RefCell<(Manifest, usize)>,
}

#[derive(Serialize, Deserialize)]
struct LocalCopy {
    root: PathBuf,
    state: SavedState,
}

#[derive(Clone, Serialize, Deserialize)]
struct SavedState {
    entries: Manifest,
    removed: BTreeSet<WorkPath>,
}

fn without_digits(name: &str) -> String {
    name.replace(|c: char| c.is_ascii_digit(), "")
}

/// The size of the files that have no successor in `new`. A successor has the same content, or is
/// at least 90% as large and has a name that differs only in its digits.
fn lost_bytes(old: &Manifest, new: &Manifest) -> u64 {
    let pattern = |it: &FileEntry| without_digits(it.path.as_str());
    let hashes: HashSet<_> = new.values().filter_map(|it| it.hash).collect();
    let mut largest = BTreeMap::<_, u64>::new();
    for file in new.values() {
        let bytes = largest.entry(pattern(file)).or_insert(0);
        *bytes = file.bytes.max(*bytes);
    }
    let is_replaced = |it: &FileEntry| {
        it.hash.is_some_and(|hash| hashes.contains(&hash))
            || largest.get(&pattern(it)).is_some_and(|bytes| *bytes >= it.bytes - it.bytes / 10)
    };
    let lost = old.values().filter(|it| it.kind.is_file() && !is_replaced(it));
    lost.fold(0, |sum, it| sum.saturating_add(it.bytes))
}

impl Checkpoint {
    /// Opens a job's checkpoint, with the copies that an earlier process made.
    pub(super) fn open(
        folder: Option<WorkPath>,
        store: PathBuf,
        job: &str,
        index: PathBuf,
    ) -> Self {
        let stored = fs::read(&index).ok().and_then(|it| serde_json::from_slice(&it).ok());
        let ((base, newest, older), (busy_pulls, shrunk)) =
            (stored.unwrap_or_default(), Default::default());
        Self { folder, store, job: job.to_owned(), index, base, newest, older, busy_pulls, shrunk }
    }

    /// Writes which copies there are, and only then deletes the job's others.
    pub(super) fn store(&self) -> anyhow::Result<()> {
        write_durably(&self.index, &(&self.base, &self.newest, &self.older))?;
        let kept =
            [&self.newest, &self.older].map(|it| it.borrow().as_ref().map(|it| it.root.clone()));
        let all = fs::read_dir(&self.store)?.flatten();
        for copy in all.filter(|it| it.file_name().to_string_lossy().starts_with(&self.job)) {
            if !kept.contains(&Some(copy.path())) {
                let _ = fs::remove_dir_all(copy.path());
            }
        }
        Ok(())
    }

    fn held(&self) -> Manifest {
        self.newest.borrow().as_ref().map(|it| it.state.entries.clone()).unwrap_or_default()
    }

    async fn list(
        &self,
        remote: &Remote<'_>,
        in_buckets: &[WorkPath],
    ) -> anyhow::Result<SavedState> {
        // A cache is state only if the checkpoint's own folder is in it.
        let is_around =
            |name: &str| self.folder.iter().any(|it| it.as_str().split('/').any(|it| it == name));
        let caches = Vec::from_iter(CACHES.into_iter().filter(|name| !is_around(name)));
        let listing = remote.manifest(self.folder.as_ref(), &caches).await?;
        ensure!(!listing.trimmed, "its host has deleted some of it");
        let (mut entries, base) = (manifest(listing.files), self.base.borrow());
        let is_state = |path: &WorkPath| {
            path.as_str() != Sales::NOTICE_FILE
                && in_buckets.iter().all(|root| path.below(root).is_none())
                && !path.as_str().split('/').any(|it| caches.contains(&it))
        };
        // A mount is moved out of the work folder while the job runs, so it is not deleted.
        let is_gone = |path: &&WorkPath| {
            !entries.contains_key(*path) && is_state(path) && !path.as_str().starts_with(MOUNTS)
        };
        let is_asked =
            |path: &&WorkPath| self.folder.as_ref().is_none_or(|it| path.below(it).is_some());
        let removed = base.keys().filter(is_gone).filter(is_asked).cloned().collect();
        entries.retain(|path, entry| is_state(path) && is_changed(entry, &base));
        self.carry_over(&mut entries);
        Ok(SavedState { entries, removed })
    }

    /// Adds the copy's version of each file or folder that is gone entirely, if the state shrank.
    /// It may have been the only save or just a download. Either way, newer saves can then count.
    fn carry_over(&self, entries: &mut Manifest) {
        let family = |path: &WorkPath| {
            let depth = self.folder.as_ref().map_or(0, |it| it.as_str().split('/').count());
            without_digits(path.as_str().split('/').nth(depth).unwrap_or_default())
        };
        let (held, present) =
            (self.held(), BTreeSet::from_iter(state_files(entries).map(|it| family(&it.path))));
        let is_less = has_shrunk(&held, entries);
        let is_carried = |(path, _): &(WorkPath, _)| {
            (is_less || path.as_str().starts_with(MOUNTS)) && !present.contains(&family(path))
        };
        for (path, entry) in held.into_iter().filter(is_carried) {
            entries.entry(path).or_insert(entry);
        }
    }

    /// Fetches a consistent snapshot of the job's state. A failure leaves the last copy unchanged.
    /// `saved_in` is the folder with the outputs, if the lease has ended.
    pub(super) async fn pull(
        &self,
        session: &Session<'_>,
        limits: &Limits,
        saved_in: Option<&Path>,
    ) -> anyhow::Result<()> {
        let (remote, held) = (Remote::of(&session.client), self.held());
        let in_buckets = session.written_back()?;
        let mut state = self.list(&remote, &in_buckets).await?;
        let removed = self.newest.borrow().as_ref().map(|it| it.state.removed.clone());
        if state.entries == held && state.removed == removed.unwrap_or_default() {
            return Ok(());
        }
        self.reject_if_shrunk(&held, &state.entries, saved_in.is_some())?;

        let (root, mut fetched) =
            (TempDir::with_prefix_in(format!("{}-", self.job), &self.store)?, Manifest::new());
        let mut moving = BTreeSet::new();
        for round in 1..=ROUNDS {
            let listed_at = Instant::now();
            self.fetch(&remote, limits, &state.entries, &mut fetched, root.path(), saved_in)
                .await?;
            // Any copy is better than none.
            let is_taken_as_is = saved_in.is_some() || held.is_empty();
            if !is_taken_as_is && not_in(&state.entries, &held).next().is_some() {
                sleep_until(listed_at + QUIET_TIME).await;
            }
            let after = if is_taken_as_is {
                state.clone()
            } else {
                self.list(&remote, &in_buckets).await?
            };
            let differing =
                not_in(&after.entries, &fetched).chain(not_in(&state.entries, &after.entries));
            moving = differing.map(|it| it.path.clone()).collect();
            if moving.is_empty() || round == ROUNDS {
                // A growing file is half written, and a shrunken one is being rewritten.
                let is_torn = |it: &FileEntry| {
                    moving.contains(&it.path)
                        && (after.entries.get(&it.path).is_some_and(|now| now.bytes > it.bytes)
                            || held.get(&it.path).is_some_and(|old| it.bytes < old.bytes))
                };
                fetched.retain(|path, it| state.entries.contains_key(path) && !is_torn(it));
                break;
            }
            state = after;
        }
        self.busy_pulls.update(|pulls| if moving.is_empty() { 0 } else { pulls + 1 });
        ensure!(
            moving.is_empty() || held.is_empty() || self.busy_pulls.get() >= MAX_REJECTS,
            "the job is in the middle of writing it"
        );

        let torn = Vec::from_iter(moving.iter().filter(|path| !fetched.contains_key(*path)));
        for file in torn.into_iter().filter_map(|path| held.get(path)) {
            fetched.extend(self.link(file, root.path()).then(|| (file.path.clone(), file.clone())));
        }
        state.entries.retain(|_, it| !it.kind.is_file());
        state.entries.extend(fetched);
        if self.shrunk.borrow().1 < MAX_REJECTS {
            self.reject_if_shrunk(&held, &state.entries, true)?;
        }
        self.commit(&remote, limits, root, state).await
    }

    /// Rejects a shrunken state until `MAX_REJECTS` different ones are seen. A last one adds none.
    fn reject_if_shrunk(
        &self,
        held: &Manifest,
        new: &Manifest,
        is_last: bool,
    ) -> anyhow::Result<()> {
        if !has_shrunk(held, new) {
            return Ok(());
        }
        let (last, count) = &mut *self.shrunk.borrow_mut();
        *count += usize::from(!is_last && (*count == 0 || not_in(new, last).next().is_some()));
        last.clone_from(new);
        ensure!(
            *count >= MAX_REJECTS && state_files(new).next().is_some(),
            "the job's state has shrunk, so it may be in the middle of saving"
        );
        Ok(())
    }

    /// Fetches the files of `wanted` that `fetched` lacks. A log is fetched only once.
    async fn fetch(
        &self,
        remote: &Remote<'_>,
        limits: &Limits,
        wanted: &Manifest,
        fetched: &mut Manifest,
        root: &Path,
        saved_in: Option<&Path>,
    ) -> anyhow::Result<()> {
        // A save is often much like the last, which has the same name or another number.
        let (mut missing, held, held_root) = (Vec::new(), self.held(), self.root());
        let numbered = BTreeMap::from_iter(held.keys().map(|it| (without_digits(it.as_str()), it)));
        let forerunner = |FileEntry { path, .. }: &FileEntry| {
            let same = held.contains_key(path).then_some(path);
            let last = same.or_else(|| numbered.get(&without_digits(path.as_str())).copied())?;
            Some(held_root.as_ref()?.join(last.as_str()))
        };
        for file in wanted.values().filter(|it| it.kind.is_file()) {
            let earlier = fetched.get(&file.path);
            if earlier.is_some_and(|it| is_log(&it.path) || it.has_content_of(file)) {
                continue;
            }
            if self.link(file, root) {
                fetched.insert(file.path.clone(), file.clone());
            } else {
                let output =
                    saved_in.map(|it| it.join(file.path.as_str())).filter(|it| it.exists());
                let nearby = output.or_else(|| forerunner(file));
                missing.push(Download { nearby, ..Download::of(file.clone()) });
            }
        }
        let existing = if saved_in.is_some() { Existing::Replace } else { Existing::Snapshot };
        let saved =
            remote.download(&missing, limits, root, existing, &ByteCounter::default()).await?;
        fetched.extend(manifest(saved.into_iter().map(|it| it.entry)));
        Ok(())
    }

    /// Hard-links an unchanged file from the last copy, and returns whether that worked.
    fn link(&self, file: &FileEntry, into: &Path) -> bool {
        let (newest, to) = (self.newest.borrow(), into.join(file.path.as_str()));
        newest.as_ref().filter(|_| self.carries(file)).is_some_and(|copy| {
            let _ = fs::remove_file(&to);
            to.parent().is_some_and(|parent| fs::create_dir_all(parent).is_ok())
                && fs::hard_link(copy.root.join(file.path.as_str()), &to).is_ok()
        })
    }

    /// Makes `copy` the newest, after making its folder match its state, as the user may get it.
    async fn commit(
        &self,
        remote: &Remote<'_>,
        limits: &Limits,
        draft: TempDir,
        state: SavedState,
    ) -> anyhow::Result<()> {
        let (root, entries) = (draft.path(), &state.entries);
        let is_listed = |path: &Path| {
            let name = path.strip_prefix(root).ok().and_then(|it| it.to_str()?.parse().ok());
            name.is_some_and(|it: WorkPath| entries.contains_key(&it))
        };
        let all = ignore::WalkBuilder::new(root).standard_filters(false).build().flatten();
        all.filter(|it| !is_listed(it.path())).for_each(|it| _ = fs::remove_file(it.path()));
        let is_safe = |it: &&FileEntry| {
            it.kind == FileKind::Folder || local_target(it, it.path.as_str().as_ref()).is_some()
        };
        let rest = Vec::from_iter(entries.values().filter(is_safe).cloned().map(Download::of));
        remote.download(&rest, limits, root, Existing::Snapshot, &ByteCounter::default()).await?;
        sync_files(&Vec::from_iter(entries.keys().map(|it| root.join(it.as_str()))))?;
        let copy = LocalCopy { root: draft.keep(), state };
        self.shrunk.take();
        let lost = |it: &LocalCopy| lost_bytes(&it.state.entries, &copy.state.entries);
        let former = [self.newest.take(), self.older.take()].into_iter().flatten();
        self.older.replace(former.filter(|it| lost(it) > 0).max_by_key(lost));
        self.newest.replace(Some(copy));
        self.store()
    }

    /// The folder of the newest copy, which is laid out like the work folder.
    pub(super) fn root(&self) -> Option<PathBuf> {
        self.newest.borrow().as_ref().map(|it| it.root.clone())
    }

    pub(super) fn path(&self) -> Option<PathBuf> {
        self.newest.borrow().as_ref().or(self.older.borrow().as_ref()).map(|it| self.path_of(it))
    }

    fn path_of(&self, LocalCopy { root, .. }: &LocalCopy) -> PathBuf {
        self.folder.as_ref().map_or(root.to_owned(), |folder| root.join(folder.as_str()))
    }

    pub(super) fn bytes(&self) -> Option<u64> {
        Some(self.newest.borrow().as_ref()?.state.entries.values().map(|file| file.bytes).sum())
    }

    pub(super) fn carries(&self, entry: &FileEntry) -> bool {
        let newest = self.newest.borrow();
        let held = newest.as_ref().and_then(|it| it.state.entries.get(&entry.path));
        held.is_some_and(|it| it.has_content_of(entry))
    }

    /// Deletes each copy that has nothing beyond these outputs.
    pub(super) fn discard_if_among(&self, outputs: &Manifest) {
        let has_more = |it: &LocalCopy| lost_bytes(&it.state.entries, outputs) > 0;
        let differs = |it: &LocalCopy| not_in(&it.state.entries, outputs).next().is_some();
        self.newest.borrow_mut().take_if(|it| !has_more(it) && !differs(it));
        self.older.borrow_mut().take_if(|it| !has_more(it));
    }

    /// Adds the copy to `uploads` in place of what it supersedes, and returns its paths.
    pub(super) fn add_to(&self, uploads: &mut Vec<Upload>) -> BTreeSet<WorkPath> {
        let newest = self.newest.borrow();
        let Some(LocalCopy { root, state }) = &*newest else { return BTreeSet::new() };
        let SavedState { entries, removed } = state;
        let is_no_folder =
            |path: WorkPath| entries.get(&path).is_some_and(|it| it.kind != FileKind::Folder);
        uploads.retain(|Upload { entry: FileEntry { path, .. }, .. }| {
            !(entries.contains_key(path)
                || removed.contains(path)
                || parents(path).any(is_no_folder))
        });
        let source = |entry: &FileEntry| Content::Local(root.join(entry.path.as_str()));
        uploads.extend(entries.values().map(|entry| Upload::new(entry.clone(), source(entry))));
        entries.keys().cloned().collect()
    }

    pub(super) fn discard(&self) {
        self.base.take();
        self.older.take();
        self.newest.take();
    }

    /// Tells the user where the copies are that were not discarded.
    pub(super) fn report(&self, events: &Events) {
        for (which, copy) in [("the last", &self.newest), ("an earlier", &self.older)] {
            if let Some(path) = copy.borrow().as_ref().map(|it| self.path_of(it)) {
                events.notice("kept", format!("{which} checkpoint, in {}", path.display()));
            }
        }
    }
}
