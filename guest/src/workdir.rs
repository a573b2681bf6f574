//! Safe access to a job's work folder from outside the job.
//!
//! A job can create symlinks to anywhere, and swap them at any moment. So every path is opened
//! through `cap-std`, which cannot escape the folder, and with `O_NONBLOCK`, so that a named pipe
//! cannot block us for ever.

mod hashing;
mod pack;
mod reader;
mod tree;
mod usage;
mod watch;
mod writer;

use std::{
    fs::File,
    io,
    os::unix::fs::{fchown, lchown},
    path::{Path, PathBuf},
};

use cap_std::{
    ambient_authority,
    fs::{Dir, Metadata, MetadataExt, OpenOptions, OpenOptionsExt},
};
use gpumart_protocol::{
    WorkPath,
    api::{FileEntry, FileKind},
};
use rustix::fs::{AtFlags, Gid, Uid, chownat};

pub(crate) use self::{
    hashing::{HashCache, Hashing},
    reader::Reader,
    usage::{Batches, FolderUsage},
    writer::{Verified, Writer},
};
pub use self::{
    pack::{pack, unpack},
    tree::ListQuery,
    usage::{Bounds, Uploads, deleted_but_open_bytes},
    watch::{Room, free_bytes, wait_for_growth},
};

/// A handle to a folder. No path that is opened through it can lead outside.
pub struct WorkDir(Dir);

impl WorkDir {
    /// Opens an existing folder.
    pub fn open(path: &Path) -> io::Result<Self> {
        Dir::open_ambient_dir(path, ambient_authority()).map(Self)
    }

    /// Opens a folder inside this one.
    pub(crate) fn folder(&self, path: &WorkPath) -> io::Result<Self> {
        self.0.open_dir(path.as_str()).map(Self)
    }

    fn open_file(&self, path: &WorkPath, how: &mut OpenOptions) -> io::Result<(File, Metadata)> {
        let file = self.0.open_with(path.as_str(), how.custom_flags(libc::O_NONBLOCK))?;
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        Ok((file.into_std(), metadata))
    }

    /// Opens a regular file, and returns it with its length.
    pub fn read(&self, path: &WorkPath) -> io::Result<(File, u64)> {
        let (file, metadata) = self.open_file(path, OpenOptions::new().read(true))?;
        Ok((file, metadata.len()))
    }

    /// Opens a file for writing without truncating it, and creates it if needed.
    pub fn reopen(&self, path: &WorkPath) -> io::Result<File> {
        self.create_folders(path.as_str().rsplit_once('/').unwrap_or_default().0)?;
        Ok(self.open_file(path, OpenOptions::new().read(true).write(true).create(true))?.0)
    }

    /// Opens an existing file for writing.
    pub(crate) fn rewrite(&self, path: &WorkPath) -> io::Result<File> {
        Ok(self.open_file(path, OpenOptions::new().write(true))?.0)
    }

    /// Makes a file at its final length, so that it counts in full while it is being written.
    pub(crate) fn create(&self, path: &WorkPath, bytes: u64) -> io::Result<File> {
        let file = self.reopen(path)?;
        file.set_len(0).and_then(|()| file.set_len(bytes)).map(|()| file)
    }

    /// Creates a folder and its parents.
    pub fn create_folders(&self, path: &str) -> io::Result<()> {
        let ends = path.match_indices('/').map(|(at, _)| at).chain([path.len()]);
        for folder in ends.map(|end| &path[..end]).filter(|folder| !folder.is_empty()) {
            match self.0.create_dir(folder) {
                Err(_) if self.0.is_dir(folder) => {}
                Err(error) => return Err(error),
                Ok(()) => self.chown_to_owner(&self.open_folder(folder)?)?,
            }
        }
        Ok(())
    }

    pub(crate) fn commit(&self, drafts: &Self, path: &WorkPath) -> io::Result<()> {
        let (draft, _) = drafts.read(path)?;
        self.chown_to_owner(&draft)?;
        // Our own handle is `O_PATH`, which does not support `ioctl`.
        crate::disk_quota::join(&draft, self.0.open(".")?);
        self.create_folders(path.as_str().rsplit_once('/').unwrap_or_default().0)?;
        drafts.0.rename(path.as_str(), &self.0, path.as_str())?;
        drafts.remove_empty_parents(path);
        Ok(())
    }

    fn remove_empty_parents(&self, path: &WorkPath) {
        let mut folders = Path::new(path.as_str()).ancestors().skip(1);
        let _ = folders.try_for_each(|folder| self.0.remove_dir(folder));
    }

    fn chown_to_owner(&self, file: &File) -> io::Result<()> {
        let folder = self.0.dir_metadata()?;
        fchown(file, Some(folder.uid()), Some(folder.gid()))
    }

    pub(crate) fn remove(&self, path: &WorkPath) -> io::Result<()> {
        self.0.remove_file(path.as_str())
    }

    /// Describes one entry, without following a symlink.
    pub fn entry(&self, path: &WorkPath) -> io::Result<FileEntry> {
        Ok(entry(path.clone(), &self.0.symlink_metadata(path.as_str())?))
    }
}

/// Changes a whole folder's owner. No symlink leads it outside, even one that appears meanwhile.
pub fn chown_all(folder: &Path, (uid, gid): (u32, u32)) -> io::Result<()> {
    let (WorkDir(root), owner) =
        (WorkDir::open(folder)?, (Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid))));
    // The folder comes first, since uploads copy its owner. Every entry is looked at, since an
    // earlier change may have been interrupted.
    if root.dir_metadata()?.uid() != uid {
        lchown(folder, Some(uid), Some(gid))?;
    }
    let mut left = vec![PathBuf::from(".")];
    while let Some(path) = left.pop() {
        let parent = root.open_dir(&path)?;
        for entry in parent.entries()? {
            let (name, found) = entry.and_then(|it| Ok((it.file_name(), it.metadata()?)))?;
            if found.uid() != uid {
                chownat(&parent, &name, owner.0, owner.1, AtFlags::SYMLINK_NOFOLLOW)?;
            }
            left.extend(found.is_dir().then(|| path.join(name)));
        }
    }
    Ok(())
}

fn entry(path: WorkPath, metadata: &Metadata) -> FileEntry {
    let kind = match metadata.file_type() {
        kind if kind.is_dir() => FileKind::Folder,
        kind if kind.is_symlink() => FileKind::Link,
        _ => FileKind::File,
    };
    let modified = metadata.modified().ok().map(|time| time.into_std());
    let since_epoch = modified.and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
    let modified_us = since_epoch.unwrap_or_default().as_micros() as u64;
    FileEntry::new(path, kind, metadata.len(), modified_us, metadata.mode())
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use gpumart_protocol::Limits;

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
        let list = folder.list(&ListQuery::default()).unwrap();
        let listed: Vec<_> = list.page.items.iter().map(|f| (f.path.as_str(), f.bytes)).collect();
        assert_eq!((listed, list.omitted), (vec![("a/kept", 5)], 3));
    }

    #[test]
    fn a_pipe_is_refused_and_not_waited_for() {
        let work = tempfile::tempdir().unwrap();
        let (kind, mode) = (rustix::fs::FileType::Fifo, 0o666.into());
        rustix::fs::mknodat(rustix::fs::CWD, work.path().join("pipe"), kind, mode, 0).unwrap();
        let (folder, path) = (WorkDir::open(work.path()).unwrap(), "pipe".parse().unwrap());
        assert!(folder.read(&path).is_err() && folder.create(&path, 0).is_err());
    }

    #[test]
    fn an_interrupted_change_of_owner_is_not_taken_as_done() {
        let work = tempfile::tempdir().unwrap();
        // Each change fails part way, at a path that is too long to open.
        let long = format!("{}/", "x".repeat(250)).repeat(10);
        let [outer, inner] = ["a", "b"].map(|name| work.path().join(name).join(&long));
        fs::create_dir_all(&outer).and_then(|()| fs::create_dir_all(inner)).unwrap();
        fs::rename(work.path().join("b"), outer.join("b")).unwrap();
        for id in [7, 7, 0] {
            assert!(chown_all(work.path(), (id, id)).is_err(), "{id}");
        }
    }

    #[test]
    fn pages_list_each_file_once() {
        let work = tempfile::tempdir().unwrap();
        let paths = ["a/b/1", "a/b/2", "a/c", "a.txt", "a0/d", "z"];
        for path in paths.map(|path| work.path().join(path)) {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "").unwrap();
        }
        let folder = WorkDir::open(work.path()).unwrap();
        let all = |under: Option<&str>, most, tree| {
            let under = under.map(|it| it.parse().unwrap());
            let (mut query, mut listed) = (ListQuery { under, tree, ..Default::default() }, vec![]);
            loop {
                let page = folder.page(&query, most).unwrap().page;
                listed.extend(page.items.iter().map(|file| file.path.to_string()));
                let Some(next) = page.next else { return listed };
                query.cursor = next.parse().ok();
            }
        };
        assert_eq!(all(None, 1, false), paths);
        let tree = ["a", "a/b", "a/b/1", "a/b/2", "a/c", "a.txt", "a0", "a0/d", "z"];
        assert_eq!(all(None, 1, true), tree);
        assert_eq!(all(Some("a"), 2, false), paths[..3]);
        assert_eq!(all(Some("a/c"), 2, false), ["a/c"]);
    }

    #[test]
    fn a_container_is_charged_for_its_blocks_and_once_for_a_linked_file() {
        let work = tempfile::tempdir().unwrap();
        let bytes = || WorkDir::open(work.path()).unwrap().usage(Bounds::CONTAINER).bytes >> 20;
        fs::write(work.path().join("a"), vec![1; 3 << 20]).unwrap();
        fs::hard_link(work.path().join("a"), work.path().join("b")).unwrap();
        assert_eq!(bytes(), 3);
        let empty = File::create(work.path().join("c")).unwrap();
        rustix::fs::fallocate(empty, rustix::fs::FallocateFlags::KEEP_SIZE, 0, 4 << 20).unwrap();
        assert_eq!(bytes(), 7);
    }

    #[test]
    fn a_folder_too_deep_to_measure_is_past_the_limit() {
        let work = tempfile::tempdir().unwrap();
        let limits = Limits { seconds: 1, memory_mib: 1, disk_mib: 1, output_mib: 1 };
        let usage = || WorkDir::open(work.path()).unwrap().usage(Bounds::WASI);
        let excess = || usage().excess(&limits, Bounds::WASI);
        fs::create_dir_all(work.path().join("d/".repeat(32))).unwrap();
        assert_eq!(excess(), None);
        fs::create_dir_all(work.path().join("d/".repeat(40))).unwrap();
        assert!(excess().unwrap().contains("32 levels"));
    }
}
