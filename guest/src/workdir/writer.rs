//! Puts many files into a work folder, each whole or not at all, and knows which are there already.

use std::{
    collections::HashSet,
    fs::{File, Permissions},
    hash::BuildHasher,
    io::{self, Write},
    os::unix::fs::{PermissionsExt, fchown},
    time::{Duration, SystemTime},
};

use cap_std::fs::{Dir, Metadata, MetadataExt, OpenOptions};
use gpumart_net::chunks::hash_file;
use gpumart_protocol::{Limits, WorkPath, api::FileEntry};

use super::{WorkDir, entry};
use crate::folder::DataFolder;

/// The files that are known to have a hash, so that a repeated upload reads none of them.
///
/// Only a file that still has its upload's modification time is noted. Any write changes that time.
#[derive(Default)]
pub(crate) struct Verified(HashSet<u64>);

impl Verified {
    fn mark(&self, file: &Metadata, wanted: &FileEntry) -> u64 {
        let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
        self.0.hasher().hash_one((file.ino(), file.len(), times, wanted.hash))
    }

    fn note(&mut self, file: &Metadata, wanted: &FileEntry) {
        if self.0.len() >= Limits::MAX_CONTAINER_FILES {
            self.0.clear();
        }
        if has_attributes(file, wanted) {
            self.0.insert(self.mark(file, wanted));
        }
    }
}

/// The owner keeps the permission that is needed to fetch a file.
fn mode_of(file: &FileEntry) -> u32 {
    file.mode.unwrap_or(if file.executable { 0o755 } else { 0o644 }) & 0o777 | 0o400
}

fn has_attributes(file: &Metadata, wanted: &FileEntry) -> bool {
    let found = entry(wanted.path.clone(), file);
    (found.modified_us, found.mode) == (wanted.modified_us, Some(mode_of(wanted)))
}

fn set_attributes(file: &File, wanted: &FileEntry) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(mode_of(wanted)))?;
    file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_micros(wanted.modified_us))
}

pub(crate) struct Writer {
    pub(crate) work: WorkDir,
    pub(crate) drafts: WorkDir,
    /// The work folder, opened so that its quota can be read.
    root: File,
    /// The folder of the last file, which is likely that of the next.
    parent: Option<(String, Dir)>,
    /// The name in `drafts` under which each small file is written.
    draft_name: String,
}

impl Writer {
    pub(crate) fn open(folder: &DataFolder) -> io::Result<Self> {
        let work = WorkDir::open(&folder.work())?;
        std::fs::create_dir_all(folder.drafts())?;
        let drafts = WorkDir::open(&folder.drafts())?;
        let (root, draft_name) =
            (work.open_folder("")?, format!(".gpumart-{:016x}", rand::random::<u64>()));
        Ok(Self { work, drafts, root, parent: None, draft_name })
    }

    fn parent_of(&mut self, path: &WorkPath, creates: bool) -> io::Result<&Dir> {
        let name = path.as_str().rsplit_once('/').map_or(".", |it| it.0);
        let parent = match self.parent.take().filter(|it| it.0 == name) {
            Some(last) => last,
            None => {
                creates.then(|| self.work.create_folders(name)).transpose()?;
                (name.to_owned(), self.work.0.open_dir(name)?)
            }
        };
        Ok(&self.parent.insert(parent).1)
    }

    /// Whether a file with this content is in place. If so, it gets the entry's mode and time.
    pub(crate) fn has(&mut self, wanted: &FileEntry, verified: &mut Verified) -> io::Result<bool> {
        let found = self
            .parent_of(&wanted.path, false)
            .and_then(|it| it.symlink_metadata(wanted.path.name()));
        let Some(found) = found.ok().filter(|it| it.is_file() && it.len() == wanted.bytes) else {
            return Ok(false);
        };
        let is_known = verified.0.contains(&verified.mark(&found, wanted));
        if is_known && has_attributes(&found, wanted) {
            return Ok(true);
        }
        let Ok((file, found)) = self.work.open_file(&wanted.path, OpenOptions::new().read(true))
        else {
            return Ok(false);
        };
        if found.len() != wanted.bytes || hash_file(&file, wanted.bytes).ok() != wanted.hash {
            return Ok(false);
        }
        verified.note(&found, wanted);
        (!has_attributes(&found, wanted)).then(|| set_attributes(&file, wanted)).transpose()?;
        Ok(true)
    }

    /// Writes a small file, whose content has been checked.
    pub(crate) fn write(
        &mut self,
        wanted: &FileEntry,
        content: &[u8],
        verified: &mut Verified,
    ) -> io::Result<()> {
        let name = self.draft_name.clone();
        let draft = self.drafts.0.open_with(&name, OpenOptions::new().write(true).create_new(true));
        let mut draft = draft?.into_std();
        let placed =
            draft.write_all(content).and_then(|()| self.place(&draft, &name, wanted, verified));
        placed.inspect_err(|_| _ = self.drafts.0.remove_file(&name))
    }

    /// Moves a large file's draft into place. If that has another hash, it is deleted.
    pub(crate) fn commit(
        &mut self,
        wanted: &FileEntry,
        verified: &mut Verified,
    ) -> io::Result<bool> {
        let Ok((draft, bytes)) = self.drafts.read(&wanted.path) else {
            // The request is a repeat.
            return self.has(wanted, verified);
        };
        let is_right = bytes == wanted.bytes && Some(hash_file(&draft, bytes)?) == wanted.hash;
        match is_right {
            true => self.place(&draft, wanted.path.as_str(), wanted, verified)?,
            false => self.drafts.remove(&wanted.path)?,
        }
        self.drafts.remove_empty_parents(&wanted.path);
        Ok(is_right)
    }

    /// Moves a complete draft of this name into place.
    pub(crate) fn place(
        &mut self,
        draft: &File,
        name: &str,
        wanted: &FileEntry,
        verified: &mut Verified,
    ) -> io::Result<()> {
        let owner = Metadata::from_file(&self.root)?;
        fchown(draft, Some(owner.uid()), Some(owner.gid()))?;
        crate::disk_quota::join(draft, &self.root);
        set_attributes(draft, wanted)?;
        self.parent_of(&wanted.path, true)?;
        if let Some((_, parent)) = &self.parent {
            self.drafts.0.rename(name, parent, wanted.path.name())?;
        }
        verified.note(&Metadata::from_file(draft)?, wanted);
        Ok(())
    }
}
