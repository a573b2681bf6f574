//! Describes, hashes and syncs local files.

use std::{
    collections::BTreeSet,
    fs::{File, Metadata},
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::Path,
    time::UNIX_EPOCH,
};

use anyhow::Context;
use cap_std::fs::Dir;
use gpumart_net::chunks::hash_file;
use gpumart_protocol::{
    B256, WorkPath,
    api::{FileEntry, FileKind},
};

pub(super) fn entry(path: WorkPath, metadata: &Metadata) -> FileEntry {
    let kind = match metadata.file_type() {
        kind if kind.is_dir() => FileKind::Folder,
        kind if kind.is_symlink() => FileKind::Link,
        _ => FileKind::File,
    };
    let modified = metadata.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let modified_us = modified.unwrap_or_default().as_micros() as u64;
    FileEntry::new(path, kind, metadata.len(), modified_us, metadata.mode())
}

pub(super) fn open_regular(path: &Path) -> Option<File> {
    path.is_file().then(|| File::open(path).ok())?
}

pub(super) async fn hash(file: io::Result<File>, bytes: u64) -> Option<B256> {
    tokio::task::spawn_blocking(move || hash_file(&file.ok()?, bytes).ok()).await.ok()?
}

pub(super) async fn hash_in(folder: &Dir, path: &Path, bytes: u64) -> Option<B256> {
    hash(folder.open(path).map(|it| it.into_std()), bytes).await
}

/// Waits until files that were just written would outlast a power cut.
pub fn sync_files(paths: &[impl AsRef<Path>]) -> io::Result<()> {
    // Beyond this many, one sync of everything is quicker.
    const MAX_ONE_BY_ONE: usize = 256;
    if paths.len() > MAX_ONE_BY_ONE {
        rustix::fs::sync();
        return Ok(());
    }
    let files = paths.iter().map(AsRef::as_ref).filter(|it| !it.is_symlink());
    let folders = BTreeSet::from_iter(paths.iter().filter_map(|it| it.as_ref().parent()));
    files.chain(folders).filter(|it| it.exists()).try_for_each(|it| File::open(it)?.sync_all())
}

/// Replaces a private JSON file, so that a power cut leaves either version whole.
pub fn write_durably(path: &Path, value: &impl serde::Serialize) -> anyhow::Result<()> {
    let write = || {
        let folder = path.parent().unwrap_or(path);
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(&serde_json::to_vec(value)?)?;
        draft.as_file().sync_all()?;
        draft.persist(path)?;
        File::open(folder)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
