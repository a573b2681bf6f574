//! A job's work folder, as the host touches it.
//!
//! A job can make links that point anywhere, and swap them while we look. So every path is opened
//! through `cap-std`, which cannot be led out of the folder.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
};

use cap_std::{
    ambient_authority,
    fs::{Dir, Metadata},
};
use gpumart_protocol::{
    Limits, MIB, WorkPath,
    api::{FileEntry, FileList, Page},
};

/// What a folder holds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Usage {
    pub(crate) bytes: u64,
    pub(crate) entries: usize,
    pub(crate) depth: usize,
}

impl Usage {
    /// Which limit this is past, if any.
    pub(crate) fn excess(&self, limits: &Limits) -> Option<String> {
        if self.bytes > limits.disk_mib.saturating_mul(MIB) {
            Some(format!("the work folder is limited to {} MiB", limits.disk_mib))
        } else if self.entries > Limits::MAX_FILES {
            Some(format!("the work folder is limited to {} files", Limits::MAX_FILES))
        } else if self.depth > WorkPath::MAX_DEPTH {
            Some(format!("the work folder is limited to {} levels", WorkPath::MAX_DEPTH))
        } else {
            None
        }
    }
}

pub(crate) struct WorkDir(Dir);

impl WorkDir {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        Dir::open_ambient_dir(path, ambient_authority()).map(Self)
    }

    /// A sparse file counts at its full length, which is what a download of it would take.
    pub(crate) fn usage(&self) -> Usage {
        let mut bytes = 0u64;
        let usage = self.walk(|_, metadata| bytes = bytes.saturating_add(metadata.len()));
        Usage { bytes, ..usage }
    }

    pub(crate) fn list(&self) -> FileList {
        let (mut items, mut omitted) = (Vec::new(), 0);
        self.walk(|path, metadata| {
            match path.to_str().and_then(|path| path.parse().ok()).filter(|_| metadata.is_file()) {
                Some(path) => items.push(entry(path, metadata)),
                None => omitted += 1,
            }
        });
        items.sort();
        FileList { page: Page { items, next: None }, omitted }
    }

    /// Visits all but folders, following no link, and stops just past the limits on count and
    /// depth. What vanishes meanwhile is passed over.
    fn walk(&self, mut visit: impl FnMut(&Path, &Metadata)) -> Usage {
        let (mut usage, mut folders) = (Usage::default(), Vec::new());
        folders.extend(self.0.entries().ok().map(|entries| (PathBuf::new(), entries)));
        while let Some((folder, entries)) = folders.last_mut() {
            let Some(Ok(entry)) = entries.next() else {
                folders.pop();
                continue;
            };
            let path = folder.join(entry.file_name());
            usage.entries += 1;
            usage.depth = usage.depth.max(folders.len());
            match entry.metadata() {
                _ if usage.entries > Limits::MAX_FILES => break,
                Ok(metadata) if !metadata.is_dir() => visit(&path, &metadata),
                Ok(_) if folders.len() <= WorkPath::MAX_DEPTH => {
                    let entries = entry.open_dir().and_then(|folder| folder.entries());
                    folders.extend(entries.ok().map(|entries| (path, entries)));
                }
                _ => {}
            }
        }
        usage
    }

    /// Opens a regular file, and gives its length.
    pub(crate) fn read(&self, path: &WorkPath) -> io::Result<(File, u64)> {
        let file = self.0.open(path.as_str())?;
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        Ok((file.into_std(), metadata.len()))
    }

    /// Makes a file at its final length, so that it counts in full while it is being written.
    pub(crate) fn create(&self, path: &WorkPath, bytes: u64) -> io::Result<File> {
        if let Some((parent, _)) = path.as_str().rsplit_once('/') {
            self.0.create_dir_all(parent)?;
        }
        let file = self.0.create(path.as_str())?;
        file.set_len(bytes)?;
        Ok(file.into_std())
    }

    pub(crate) fn create_folder(&self, path: &WorkPath) -> io::Result<()> {
        self.0.create_dir_all(path.as_str())
    }

    pub(crate) fn remove(&self, path: &WorkPath) -> io::Result<()> {
        self.0.remove_file(path.as_str())
    }

    pub(crate) fn entry(&self, path: &WorkPath) -> io::Result<FileEntry> {
        Ok(entry(path.clone(), &self.0.symlink_metadata(path.as_str())?))
    }
}

fn entry(path: WorkPath, metadata: &Metadata) -> FileEntry {
    let modified = metadata.modified().map(|time| time.into_std());
    let since_epoch =
        modified.ok().and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
    let modified_us = since_epoch.unwrap_or_default().as_micros() as u64;
    FileEntry { path, bytes: metadata.len(), modified_us }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use super::*;

    #[test]
    fn a_link_leads_nowhere_outside() {
        let outer = tempfile::tempdir().unwrap();
        let work = outer.path().join("work");
        fs::create_dir_all(work.join("a")).unwrap();
        fs::write(outer.path().join("wallet.key"), "secret").unwrap();
        fs::write(work.join("a/kept"), "12345").unwrap();
        fs::write(work.join("a/\x1b[2J"), "").unwrap();
        symlink("../wallet.key", work.join("key")).unwrap();
        symlink(outer.path(), work.join("up")).unwrap();

        let folder = WorkDir::open(&work).unwrap();
        for path in ["key", "up/wallet.key"].map(|path| path.parse().unwrap()) {
            assert!(folder.read(&path).is_err() && folder.create(&path, 0).is_err(), "{path}");
        }
        assert_eq!(fs::read(outer.path().join("wallet.key")).unwrap(), b"secret");
        let list = folder.list();
        let listed: Vec<_> = list.page.items.iter().map(|f| (f.path.as_str(), f.bytes)).collect();
        assert_eq!((listed, list.omitted), (vec![("a/kept", 5)], 3));
    }

    #[test]
    fn a_folder_too_deep_to_measure_is_past_the_limit() {
        let work = tempfile::tempdir().unwrap();
        let limits = Limits { seconds: 1, memory_mib: 1, disk_mib: 1, output_mib: 1 };
        let excess = || WorkDir::open(work.path()).unwrap().usage().excess(&limits);
        fs::create_dir_all(work.path().join("d/".repeat(32))).unwrap();
        assert_eq!(excess(), None);
        fs::create_dir_all(work.path().join("d/".repeat(40))).unwrap();
        assert!(excess().unwrap().contains("32 levels"));
    }
}
