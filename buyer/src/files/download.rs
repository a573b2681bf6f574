//! Downloads files from a work folder. The provider's listing is not trusted: a path cannot leave
//! the destination folder, and the total size cannot exceed the lease's disk.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, SystemTime},
};

use anyhow::{Context, ensure};
use axum::body::HttpBody;
use cap_std::{
    ambient_authority,
    fs::{Dir, MetadataExt, OpenOptions, OpenOptionsExt},
};
use futures::{StreamExt, TryStreamExt, stream};
use gpumart_net::http::{
    ApiError,
    transfer::{self, FileRange, HASH_BYTES},
};
use gpumart_protocol::{
    B256, Limits, MIB,
    api::{FileEntry, FileKind},
};

use super::{
    Existing, Fatal, FileProgress, Remote, TRANSFERS_AT_ONCE, escaped, has_code, local,
    local_target, short_hash, unreadable,
};
use crate::{event::ByteCounter, text::human_bytes};

/// The disk space that a download leaves free, since the ledger may be on the same disk.
const SPARE_BYTES: u64 = 16 << 20;

pub(crate) struct Download {
    pub(crate) file: FileEntry,
    /// The path relative to the destination folder.
    pub(crate) to: PathBuf,
    /// A file on this machine that may have the same content.
    pub(crate) nearby: Option<PathBuf>,
}

#[derive(Debug)]
pub(crate) struct Saved {
    /// Includes the hash of the content that was received.
    pub(crate) entry: FileEntry,
    /// The path relative to the destination folder.
    pub(crate) at: PathBuf,
    /// The other file, if two files of the same name were both kept.
    pub(crate) other: Option<PathBuf>,
}

impl Download {
    pub(crate) fn of(file: FileEntry) -> Self {
        Self { to: file.path.as_str().into(), file, nearby: None }
    }

    fn draft(&self) -> PathBuf {
        let digits = short_hash(self.file.path.as_str());
        self.to.with_file_name(format!(".gpumart-{digits}.part"))
    }

    /// Creates its folders, and returns the paths of the file and of its draft.
    fn make_room(&self, folder: &Dir, existing: Existing<'_>) -> anyhow::Result<[PathBuf; 2]> {
        let (to, is_link) = (&self.to, self.file.kind == FileKind::Link);
        let parent = existing.make_folders(folder, to.parent().unwrap_or(to), is_link)?;
        Ok([to, &self.draft()].map(|it| parent.join(it.file_name().unwrap_or_default())))
    }

    /// The disk space that it needs beyond its partial file or the file that it replaces.
    fn missing_bytes(&self, folder: &Dir) -> u64 {
        let length = |path: &Path| folder.symlink_metadata(path).map_or(0, |it| it.len());
        self.file.bytes.saturating_sub(length(&self.draft()).max(length(&self.to)))
    }

    pub(crate) fn total_bytes(all: &[Self]) -> u64 {
        all.iter().fold(0, |total, download| total.saturating_add(download.file.bytes))
    }
}

impl Remote<'_> {
    /// Saves entries in `out`. Each link must have a [`local_target`].
    pub(crate) async fn download(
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
        let needed: u64 = wanted.iter().map(|download| download.missing_bytes(folder)).sum();
        let [need, have] = [needed, free].map(human_bytes);
        ensure!(
            needed <= free,
            "the files need {need}, and {} has only {have} free",
            out.display()
        );
        let room = &AtomicU64::new(room.min(free - needed));
        let of_kind = |kind| wanted.iter().filter(move |it| it.file.kind == kind);
        let cannot = |it: &Download| format!("cannot fetch {}", it.file.path);
        let mut new_folders = Vec::new();
        for download in of_kind(FileKind::Folder) {
            let is_new = folder.symlink_metadata(&download.to).is_err();
            let made = existing.make_folders(folder, &download.to, false);
            let made = made.with_context(|| cannot(download))?;
            if is_new && made.iter().count() > 0 {
                new_folders.push((made, &download.file));
            }
        }
        let fetching = stream::iter(of_kind(FileKind::File)).map(|download| async move {
            let _permit = self.reserve_buffer(download.file.bytes).await;
            let is_snapshot = matches!(existing, Existing::Snapshot);
            match self.fetch(download, folder, existing, room, &FileProgress::of(bar)).await {
                Err(why) if is_snapshot && (why.is::<ApiError>() || is_mismatch(&why)) => Ok(None),
                fetched => fetched.map(Some).with_context(|| cannot(download)),
            }
        });
        let fetched: Vec<_> = fetching.buffered(TRANSFERS_AT_ONCE).try_collect().await?;
        let mut saved = Vec::from_iter(fetched.into_iter().flatten());
        for download in of_kind(FileKind::Link) {
            saved.push(link(download, folder, existing).await.with_context(|| cannot(download))?);
        }
        for (made, entry) in new_folders {
            set_attributes(&folder.open(made)?.into_std(), entry, None)?;
        }
        Ok(saved)
    }

    /// A file is renamed into place only when complete, so a failure damages no existing file.
    async fn fetch(
        &self,
        download @ Download { file, nearby, .. }: &Download,
        folder: &Dir,
        existing: Existing<'_>,
        room: &AtomicU64,
        progress: &FileProgress,
    ) -> anyhow::Result<Saved> {
        let [to, draft] = download.make_room(folder, existing)?;
        let ours = folder.symlink_metadata(&to).ok();
        let is_free =
            matches!(existing, Existing::Keep(..)) || ours.as_ref().is_none_or(|it| !it.is_dir());
        ensure!(is_free, "{} is there, and is a folder", to.display());
        let old_mode = ours.as_ref().filter(|it| it.is_file()).map(|it| it.mode());
        if ours.is_some_and(|it| it.is_file() && it.len() == file.bytes)
            && let (hash @ Some(_), theirs) =
                tokio::join!(local::hash_in(folder, &to, u64::MAX), self.hash(file))
            && hash == theirs
        {
            // The file may belong to another user, so setting its mode may fail.
            let _ = set_attributes(&folder.open(&to)?.into_std(), file, old_mode);
            progress.advance_to(file.bytes);
            self.resumed.fetch_add(file.bytes, Ordering::Relaxed);
            return Ok(Saved { entry: FileEntry { hash, ..file.clone() }, at: to, other: None });
        }

        let mut options = OpenOptions::new();
        options.read(true).write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        let open =
            || folder.open_with(&draft, &options).map(|it| it.into_std()).map_err(unreadable);
        if let Some(Ok(mut near)) = nearby.as_ref().filter(|it| it.is_file()).map(File::open)
            && near.metadata()?.len() == file.bytes
        {
            // Used as the partial file, it is checked by hash and deleted if it differs.
            io::copy(&mut near, &mut open()?)?;
        }
        let attempt = async |_| {
            let received =
                self.receive(file, open()?, open()?.metadata()?.len(), room, progress).await;
            received.inspect_err(|error| _ = is_mismatch(error).then(|| folder.remove_file(&draft)))
        };
        let hash = progress.retry_transfer(is_mismatch, attempt).await.inspect_err(|_| {
            if folder.metadata(&draft).is_ok_and(|draft| draft.len() == 0) {
                let _ = folder.remove_file(&draft);
            }
        })?;

        let whole = open()?;
        let entry = FileEntry { hash: Some(hash), bytes: whole.metadata()?.len(), ..file.clone() };
        set_attributes(&whole, file, old_mode)?;
        // Sync before replacing a file, so that a power cut cannot lose both versions.
        old_mode.map(|_| whole.sync_data()).transpose()?;
        let (at, other) = existing.place(folder, &draft, &entry, &to).await?;
        Ok(Saved { entry, at, other })
    }

    /// A file may have grown since it was listed. The growth is taken out of `room`.
    async fn receive(
        &self,
        file: &FileEntry,
        into: File,
        offset: u64,
        room: &AtomicU64,
        progress: &FileProgress,
    ) -> anyhow::Result<B256> {
        let route = format!("/transfers/{}?offset={offset}", escaped(&file.path));
        let body = self.client.get(&route).await?.into_body();

        let rest = body.size_hint().exact().and_then(|bytes| bytes.checked_sub(HASH_BYTES));
        let end = offset.saturating_add(rest.context(Fatal("the provider sent no length".into()))?);
        let take = |room: u64| room.checked_sub(end.saturating_sub(file.bytes));
        let fits = room.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).is_ok();
        ensure!(fits, Fatal("it is longer than it was listed, and does not fit".into()));

        let part = FileRange { offset, end, checked: true };
        let hash = match transfer::receive(body, into, part, |at| progress.advance_to(at)).await {
            Err(error) if error.raw_os_error().is_some() => return Err(unreadable(error).into()),
            received => received?,
        };
        self.resumed.fetch_add(offset, Ordering::Relaxed);
        Ok(hash)
    }
}

fn is_mismatch(error: &anyhow::Error) -> bool {
    has_code(error, "bad_offset") || error.downcast_ref().is_some_and(transfer::is_mismatch)
}

async fn link(download: &Download, folder: &Dir, existing: Existing<'_>) -> anyhow::Result<Saved> {
    let entry = download.file.clone();
    let target = local_target(&entry, &download.to).context("it leads out of the folder")?;
    let [to, draft] = download.make_room(folder, existing)?;
    let _ = folder.remove_file(&draft);
    folder.symlink_contents(target, &draft)?;
    let placed = existing.place(folder, &draft, &entry, &to).await;
    let (at, other) = placed.inspect_err(|_| _ = folder.remove_file(&draft))?;
    Ok(Saved { entry, at, other })
}

/// Never makes a download world-writable, and keeps a private file private.
fn set_attributes(opened: &File, entry: &FileEntry, old_mode: Option<u32>) -> io::Result<()> {
    let mode = entry.mode.unwrap_or(if entry.executable { 0o755 } else { 0o644 }) & 0o775;
    let mode = if old_mode.is_some_and(|old| old & 0o077 == 0) { mode & 0o700 } else { mode };
    let least = if entry.kind.is_file() { 0o400 } else { 0o700 };
    opened.set_permissions(Permissions::from_mode(mode | least))?;
    opened.set_modified(SystemTime::UNIX_EPOCH + Duration::from_micros(entry.modified_us))
}
