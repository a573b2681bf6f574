//! Describes local files as manifest entries.

use std::{
    fs::{File, Metadata},
    io::{self, Read},
    os::unix::fs::MetadataExt,
    time::UNIX_EPOCH,
};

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
    FileEntry::new(
        path,
        kind,
        metadata.len(),
        modified.unwrap_or_default().as_micros() as u64,
        metadata.mode(),
    )
}

pub(super) async fn hash(file: io::Result<File>, bytes: u64) -> Option<B256> {
    let hash = move || {
        Some(B256::new(
            blake3::Hasher::new().update_reader(file.ok()?.take(bytes)).ok()?.finalize().into(),
        ))
    };
    tokio::task::spawn_blocking(hash).await.ok()?
}
