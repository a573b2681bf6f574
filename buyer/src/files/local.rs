//! Describes local files as manifest entries.

use std::{
    fs::{File, Metadata},
    io::{self, Read},
    os::unix::fs::MetadataExt,
    path::Path,
    time::UNIX_EPOCH,
};

use cap_std::fs::Dir;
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

pub(super) async fn hash(file: io::Result<File>, bytes: u64) -> Option<B256> {
    let hash = move || {
        let hash = blake3::Hasher::new().update_reader(file.ok()?.take(bytes)).ok()?.finalize();
        Some(B256::new(hash.into()))
    };
    tokio::task::spawn_blocking(hash).await.ok()?
}

pub(super) async fn hash_in(folder: &Dir, path: &Path, bytes: u64) -> Option<B256> {
    hash(folder.open(path).map(|it| it.into_std()), bytes).await
}
