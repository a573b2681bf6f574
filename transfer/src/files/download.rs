//! Downloads files from a work folder. The provider's listing is not trusted: a path cannot leave
//! the destination folder, and the total size cannot exceed the lease's disk.

use std::{
    cell::{Cell, RefCell},
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    rc::Rc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, ensure};
use axum::body::Bytes;
use cap_std::{
    ambient_authority,
    fs::{Dir, Metadata, MetadataExt, OpenOptions, OpenOptionsExt},
};
use futures::{StreamExt, TryStreamExt, stream};
use gpumart_net::{chunks, http::ApiError};
use gpumart_protocol::{
    B256, Limits, MIB,
    api::{FileEntry, FileKind},
    batch::{Get, Got, SMALL_FILE_BYTES},
};
use tokio::task::spawn_blocking;

use super::{
    BATCHES_AT_ONCE, Existing, FileProgress, Remote, TRANSFERS_AT_ONCE, batches,
    fetch::{Room, is_mismatch},
    local, local_target,
    lookalike::{self, Candidate, Lookalike, Source},
    short_hash, unreadable,
};
use crate::{progress::ByteCounter, text::human_bytes};

/// The disk space that a download leaves free, since the ledger may be on the same disk.
const SPARE_BYTES: u64 = 16 << 20;

pub struct Download {
    pub file: FileEntry,
    /// The path relative to the destination folder.
    pub to: PathBuf,
    /// A file on this machine that may have the same content, or much of it.
    pub nearby: Option<PathBuf>,
}

#[derive(Debug)]
pub struct Saved {
    /// Includes the hash of the content that was received.
    pub entry: FileEntry,
    /// The path relative to the destination folder.
    pub at: PathBuf,
    /// The other file, if two files of the same name were both kept.
    pub other: Option<PathBuf>,
}

impl Download {
    pub fn of(file: FileEntry) -> Self {
        Self { to: file.path.as_str().into(), file, nearby: None }
    }

    fn draft(&self) -> PathBuf {
        let digits = short_hash(self.file.path.as_str());
        self.to.with_file_name(format!(".gpumart-{digits}.part"))
    }

    fn cannot(&self) -> String {
        format!("cannot fetch {}", self.file.path)
    }

    fn candidate(&self) -> Candidate {
        Candidate::new(&self.file, &self.to, self.nearby.clone())
    }

    /// The disk space that it needs beyond its partial file or the file that it replaces.
    fn missing_bytes(&self, folder: &Dir) -> u64 {
        let length = |path: &Path| folder.symlink_metadata(path).map_or(0, |it| it.len());
        self.file.bytes.saturating_sub(length(&self.draft()).max(length(&self.to)))
    }

    pub fn total_bytes(all: &[Self]) -> u64 {
        all.iter().fold(0, |total, download| total.saturating_add(download.file.bytes))
    }
}

impl Remote<'_> {
    /// Saves entries in `out`. Each link must have a [`local_target`].
    pub async fn download(
        &self,
        wanted: &[Download],
        limits: &Limits,
        out: &Path,
        existing: Existing<'_>,
        bar: &ByteCounter,
    ) -> anyhow::Result<Vec<Saved>> {
        let (total, disk_mib) = (Download::total_bytes(wanted), limits.disk_mib);
        let room = disk_mib.saturating_mul(MIB).checked_sub(total).with_context(|| {
            format!("the provider lists {}, over the lease's {disk_mib} MiB", human_bytes(total))
        })?;
        fs::create_dir_all(out).with_context(|| format!("cannot make {}", out.display()))?;
        let folder = &Dir::open_ambient_dir(out, ambient_authority())?;
        let disk = rustix::fs::statvfs(out)?;
        let free = disk.f_bavail.saturating_mul(disk.f_frsize).saturating_sub(SPARE_BYTES);
        let missing_bytes = || wanted.iter().map(|download| download.missing_bytes(folder)).sum();
        let needed = if total <= free / 2 { total } else { missing_bytes() };
        let [need, have] = [needed, free].map(human_bytes);
        ensure!(
            needed <= free,
            "the files need {need}, and {} has only {have} free",
            out.display()
        );
        let room = Room(room.min(free - needed).into());
        let saver =
            &Saver { remote: self, folder, existing, room, bar, parent: RefCell::default() };

        let of_kind = |kind| wanted.iter().filter(move |it| it.file.kind == kind);
        let mut new_folders = Vec::new();
        for download in of_kind(FileKind::Folder) {
            let is_new = folder.symlink_metadata(&download.to).is_err();
            let made = existing.make_folders(folder, &download.to, false);
            let made = made.with_context(|| download.cannot())?;
            if is_new && made.iter().count() > 0 {
                new_folders.push((made, &download.file));
            }
        }
        let (small, mut single): (Vec<_>, Vec<_>) =
            of_kind(FileKind::File).partition(|it| it.file.bytes <= SMALL_FILE_BYTES);
        let all = stream::iter(batches(small.into_iter(), |it| it.file.bytes));
        let mut outcomes = all.map(|it| saver.save_small(it)).buffer_unordered(BATCHES_AT_ONCE);
        let mut saved = Vec::new();
        while let Some((done, left)) = outcomes.try_next().await? {
            saved.extend(done);
            single.extend(left);
        }
        let fetching = stream::iter(single).map(|download| async move {
            let is_snapshot = matches!(existing, Existing::Snapshot);
            match saver.save_single(download).await {
                Err(why) if is_snapshot && (why.is::<ApiError>() || is_mismatch(&why)) => Ok(None),
                fetched => fetched.map(Some).with_context(|| download.cannot()),
            }
        });
        let fetched: Vec<_> = fetching.buffer_unordered(TRANSFERS_AT_ONCE).try_collect().await?;
        saved.extend(fetched.into_iter().flatten());
        saved.sort_by(|one, other| one.entry.path.cmp(&other.entry.path));
        for download in of_kind(FileKind::Link) {
            saved.push(saver.link(download).await.with_context(|| download.cannot())?);
        }
        for (made, entry) in new_folders {
            set_attributes(&folder.open(made)?.into_std(), entry, None)?;
        }
        Ok(saved)
    }
}

/// One download's settings.
struct Saver<'a> {
    remote: &'a Remote<'a>,
    folder: &'a Dir,
    existing: Existing<'a>,
    room: Room,
    bar: &'a ByteCounter,
    /// The folder of the last file, which is likely that of the next.
    parent: RefCell<Option<Rc<Parent>>>,
}

struct Parent {
    /// The path that was asked for, and the one that was made, within the destination.
    asked: PathBuf,
    made: PathBuf,
    opened: Dir,
}

/// Where one entry goes. It is written as a draft, and renamed only when it is complete.
struct Place<'a> {
    download: &'a Download,
    parent: Rc<Parent>,
    name: &'a Path,
    /// The regular file that has its name now.
    old: Option<Metadata>,
}

impl Place<'_> {
    fn draft(&self) -> PathBuf {
        self.download.draft().file_name().unwrap_or_default().into()
    }

    fn open_draft(&self, is_emptied: bool) -> anyhow::Result<File> {
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(true).truncate(is_emptied);
        options.mode(0o600).custom_flags(libc::O_NOFOLLOW);
        Ok(self.parent.opened.open_with(self.draft(), &options).map_err(unreadable)?.into_std())
    }

    fn open_old(&self) -> Option<File> {
        self.old
            .as_ref()
            .and_then(|_| self.parent.opened.open(self.name).ok())
            .map(|it| it.into_std())
    }

    /// Accepts the file that is there, which has the right content.
    fn keep_old(&self, hash: B256) -> Saved {
        let (file, mode) = (&self.download.file, self.old.as_ref().map(Metadata::mode));
        let is_set =
            |old: &Metadata| old.mode() & 0o7777 == mode_of(file, mode) && has_time_of(old, file);
        if !self.old.as_ref().is_some_and(is_set) {
            // The file may belong to another user, so setting its mode may fail.
            let _ = self.open_old().map(|it| set_attributes(&it, file, mode));
        }
        let entry = FileEntry { hash: Some(hash), ..file.clone() };
        Saved { entry, at: self.parent.made.join(self.name), other: None }
    }
}

impl Saver<'_> {
    /// Creates the entry's folders.
    fn place<'a>(&self, download: &'a Download) -> anyhow::Result<Place<'a>> {
        let (to, is_link) = (&download.to, download.file.kind == FileKind::Link);
        let (asked, name) =
            (to.parent().unwrap_or(to), Path::new(to.file_name().unwrap_or_default()));
        let parent = match self.parent.take().filter(|it| it.asked == asked && !is_link) {
            Some(last) => last,
            None => {
                let made = self.existing.make_folders(self.folder, asked, is_link)?;
                let opened = self.folder.open_dir(Path::new(".").join(&made))?;
                Rc::new(Parent { asked: asked.into(), made, opened })
            }
        };
        self.parent.replace(Some(parent.clone()));
        let old = parent.opened.symlink_metadata(name).ok();
        let is_free = matches!(self.existing, Existing::Keep(..))
            || old.as_ref().is_none_or(|it| !it.is_dir());
        ensure!(is_free, "{} is there, and is a folder", to.display());
        Ok(Place { download, parent, name, old: old.filter(Metadata::is_file) })
    }

    /// Gives a complete draft its attributes and its name.
    async fn finish(
        &self,
        place: &Place<'_>,
        draft: Option<&File>,
        entry: FileEntry,
    ) -> anyhow::Result<Saved> {
        let (Parent { made, opened, .. }, old_mode) =
            (&*place.parent, place.old.as_ref().map(Metadata::mode));
        if let Some(draft) = draft {
            set_attributes(draft, &entry, old_mode)?;
            // Sync before replacing a file, so that a power cut cannot lose both versions.
            if old_mode.is_some() {
                let draft = draft.try_clone()?;
                spawn_blocking(move || draft.sync_data()).await??;
            }
        }
        let (at, other) =
            self.existing.place(opened, &place.draft(), &entry, &made.join(place.name)).await?;
        Ok(Saved { entry, at, other })
    }

    /// Saves a batch of small files. Returns those that were saved, and those that did not come.
    async fn save_small<'a>(
        &self,
        batch: Vec<&'a Download>,
    ) -> anyhow::Result<(Vec<Saved>, Vec<&'a Download>)> {
        let (mut saved, mut asked) = (Vec::new(), Vec::new());
        let (folder, candidates) =
            (self.folder.try_clone()?, Vec::from_iter(batch.iter().map(|it| it.candidate())));
        let found = spawn_blocking(move || lookalike::find(&folder, &candidates)).await?;
        for (download, maybe) in batch.into_iter().zip(found) {
            let reused = match maybe.as_ref().filter(|_| download.file.hash.is_some()) {
                Some(same) => {
                    self.reuse(download, same).await.with_context(|| download.cannot())?
                }
                None => None,
            };
            match reused {
                Some(done) => saved.push(done),
                None => asked.push((download, maybe.filter(|_| download.file.hash.is_none()))),
            }
        }
        let get = |(download, maybe): &(&Download, Option<Lookalike>)| {
            Get::File(download.file.path.clone(), maybe.as_ref().map(|it| it.hash))
        };
        let (saved, left) = (RefCell::new(saved), RefCell::new(Vec::new()));
        let take = async |at: usize, got, content: Bytes| {
            let (download, maybe) = &asked[at];
            let done = match (got, maybe) {
                (Got::Content, _) => self.write(download, &content).await.map(Some),
                (Got::Same, Some(same)) => self.reuse(download, same).await,
                _ => Ok(None),
            };
            match done.with_context(|| download.cannot())? {
                Some(done) => saved.borrow_mut().push(done),
                None => left.borrow_mut().push(*download),
            }
            Ok(())
        };
        let bytes = asked.iter().map(|it| it.0.file.bytes).sum();
        self.remote.fetch_batch(&Vec::from_iter(asked.iter().map(get)), bytes, take).await?;
        Ok((saved.take(), left.take()))
    }

    /// Returns `None` if the file that was read is no longer the one at the destination.
    async fn reuse(&self, download: &Download, same: &Lookalike) -> anyhow::Result<Option<Saved>> {
        let saved = match &same.source {
            Source::Nearby(content) => self.write(download, content).await?,
            Source::InPlace(version) => {
                let place = self.place(download)?;
                if place.old.as_ref().map(lookalike::version) != Some(*version) {
                    return Ok(None);
                }
                self.bar.inc(download.file.bytes);
                place.keep_old(same.hash)
            }
        };
        self.remote.note_resumed(download.file.bytes);
        Ok(Some(saved))
    }

    async fn write(&self, download: &Download, content: &[u8]) -> anyhow::Result<Saved> {
        // The job's payments are made on this thread too.
        tokio::task::coop::consume_budget().await;
        let (place, bytes) = (self.place(download)?, content.len() as u64);
        self.room.take(&download.file, bytes)?;
        let entry = FileEntry { hash: Some(chunks::hash(content)), bytes, ..download.file.clone() };
        let mut draft = place.open_draft(true)?;
        let written = async {
            draft.write_all(content)?;
            self.finish(&place, Some(&draft), entry).await
        };
        self.bar.inc(bytes);
        written.await.inspect_err(|_| _ = place.parent.opened.remove_file(place.draft()))
    }

    /// Saves a file by itself. A draft that an earlier try left is continued.
    async fn save_single(&self, download: &Download) -> anyhow::Result<Saved> {
        let (place, file, remote) = (self.place(download)?, &download.file, self.remote);
        let (folder, progress) = (&place.parent.opened, &FileProgress::of(self.bar));
        // With no hash in the listing, both sides have to read the file, so it must look unchanged.
        let may_be_same = |old: &Metadata| {
            old.len() == file.bytes && (file.hash.is_some() || has_time_of(old, file))
        };
        if place.old.as_ref().is_some_and(may_be_same)
            && let (Some(hash), theirs) =
                tokio::join!(local::hash_in(folder, place.name, u64::MAX), remote.hash(file))
            && Some(hash) == theirs
        {
            progress.advance_to(file.bytes);
            remote.note_resumed(file.bytes);
            return Ok(place.keep_old(hash));
        }

        let may_patch = Cell::new(file.bytes > SMALL_FILE_BYTES);
        let attempt = async || {
            let (draft, bases) = (
                place.open_draft(false)?,
                [place.open_old(), download.nearby.as_deref().and_then(local::open_regular)],
            );
            let bases = Vec::from_iter(bases.into_iter().flatten());
            let received = match may_patch.get() && !bases.is_empty() {
                true => remote.patch(file, (draft, bases), &self.room, progress).await,
                false => remote.receive(file, draft, &self.room, progress).await,
            };
            if received.as_ref().is_err_and(is_mismatch) {
                may_patch.set(false);
                let _ = folder.remove_file(place.draft());
            }
            received
        };
        let hash = progress.retry_transfer(is_mismatch, attempt).await.inspect_err(|_| {
            if folder.metadata(place.draft()).is_ok_and(|draft| draft.len() == 0) {
                let _ = folder.remove_file(place.draft());
            }
        })?;
        let whole = place.open_draft(false)?;
        let entry = FileEntry { hash: Some(hash), bytes: whole.metadata()?.len(), ..file.clone() };
        self.finish(&place, Some(&whole), entry).await
    }

    async fn link(&self, download: &Download) -> anyhow::Result<Saved> {
        let target =
            local_target(&download.file, &download.to).context("it leads out of the folder")?;
        let place = self.place(download)?;
        let (folder, draft) = (&place.parent.opened, place.draft());
        let _ = folder.remove_file(&draft);
        folder.symlink_contents(target, &draft)?;
        let placed = self.finish(&place, None, download.file.clone()).await;
        placed.inspect_err(|_| _ = folder.remove_file(&draft))
    }
}

fn modified(entry: &FileEntry) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_micros(entry.modified_us)
}

fn has_time_of(file: &Metadata, entry: &FileEntry) -> bool {
    file.modified().is_ok_and(|it| it.into_std() == modified(entry))
}

/// Never makes a download world-writable, and keeps a private file private.
fn mode_of(entry: &FileEntry, old_mode: Option<u32>) -> u32 {
    let mode = entry.mode.unwrap_or(if entry.executable { 0o755 } else { 0o644 }) & 0o775;
    let mode = if old_mode.is_some_and(|old| old & 0o077 == 0) { mode & 0o700 } else { mode };
    mode | if entry.kind.is_file() { 0o400 } else { 0o700 }
}

fn set_attributes(opened: &File, entry: &FileEntry, old_mode: Option<u32>) -> io::Result<()> {
    opened.set_permissions(Permissions::from_mode(mode_of(entry, old_mode)))?;
    opened.set_modified(modified(entry))
}
