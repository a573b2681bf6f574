//! A work folder as a manifest: listing its entries, and making them.

use std::{
    fs::{File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use cap_std::fs::{Metadata, MetadataExt, OpenOptions, OpenOptionsExt};
use gpumart_protocol::{
    Limits, WorkPath,
    api::{FileEntry, FileKind, FileList, Page},
    printable,
};
use rustix::fs::{AtFlags, Gid, Timespec, Timestamps, Uid, chownat, utimensat};
use serde::Deserialize;
use utoipa::IntoParams;

use super::{WorkDir, entry};

const OMITTED_NAMED: usize = 8;
const MAX_TARGET_BYTES: usize = 1024;

/// What to list.
#[derive(Clone, Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(default)]
pub struct ListQuery {
    /// List this folder or mount in place of the work folder, with paths that start from it.
    pub(crate) root: Option<WorkPath>,
    /// Only this file, or what is in this folder.
    pub(crate) under: Option<WorkPath>,
    /// Continue after this path, which is the previous page's `next`.
    pub cursor: Option<WorkPath>,
    /// Whether to list folders and links too.
    pub(crate) tree: bool,
    /// Whether to give each file's hash. The answer then begins with spaces, while files are read.
    pub(crate) hashes: bool,
    /// The names of folders not to look into, with commas between them.
    pub(crate) skip: String,
}

impl WorkDir {
    /// A page of entries, from the one after the cursor.
    pub fn list(&self, selection: &ListQuery) -> io::Result<FileList> {
        self.page(selection, Limits::MAX_FILES)
    }

    pub(super) fn page(&self, selection: &ListQuery, most: usize) -> io::Result<FileList> {
        let ListQuery { under, cursor, tree, skip, .. } = selection;
        let after = Path::new(cursor.as_ref().map_or("", WorkPath::as_str));
        let (mut items, mut next) = (Vec::<FileEntry>::new(), None);
        let (mut omitted, mut omitted_names) = (0, Vec::new());
        let mut waiting = match under.as_ref().map(WorkPath::as_str) {
            Some(path) => self.0.symlink_metadata(path).map(|_| vec![PathBuf::from(path)])?,
            None => self.children(Path::new("")),
        };
        // Paths compare name by name, which is the order of this walk.
        while let Some(path) = waiting.pop() {
            if path <= after && !after.starts_with(&path) {
                continue;
            }
            let Ok(metadata) = self.0.symlink_metadata(&path) else { continue };
            // A symlink that is requested by name is followed, if its target is inside the folder.
            let is_asked = under.as_ref().is_some_and(|under| path == Path::new(under.as_str()));
            let metadata =
                is_asked.then(|| self.0.metadata(&path).ok()).flatten().unwrap_or(metadata);
            let found = self.describe(&path, &metadata);
            let folder = found.as_ref().filter(|it| it.kind == FileKind::Folder);
            if folder.is_some_and(|it| skip.split(',').all(|name| name != it.path.name())) {
                waiting.extend(self.children(&path));
            }
            match found.filter(|it| *tree || it.kind != FileKind::Link) {
                _ if path <= after => {}
                Some(found) if found.kind == FileKind::Folder && !tree => {}
                Some(_) if items.len() == most => {
                    next = items.last().map(|last| last.path.to_string());
                    break;
                }
                Some(found) => items.push(found),
                None => {
                    omitted += 1;
                    if omitted <= OMITTED_NAMED {
                        omitted_names.push(printable(&path.to_string_lossy()));
                    }
                }
            }
        }
        items.sort_by(|one, other| one.path.cmp(&other.path));
        Ok(FileList { page: Page { items, next }, omitted, omitted_names, trimmed: false })
    }

    fn describe(&self, path: &Path, metadata: &Metadata) -> Option<FileEntry> {
        let found = entry(path.to_str()?.parse().ok()?, metadata);
        if metadata.is_symlink() {
            let target = self.0.read_link_contents(path).ok()?;
            let target = target.to_str().filter(|it| it.len() <= MAX_TARGET_BYTES)?;
            return Some(FileEntry { target: Some(target.to_owned()), ..found });
        }
        (metadata.is_file() || metadata.is_dir()).then_some(found)
    }

    /// Returns them in reverse order, for use as a stack.
    fn children(&self, folder: &Path) -> Vec<PathBuf> {
        let entries = self.0.read_dir(Path::new(".").join(folder)).into_iter().flatten().flatten();
        let entries = entries.take(Limits::MAX_CONTAINER_FILES);
        let mut paths: Vec<_> = entries.map(|entry| folder.join(entry.file_name())).collect();
        paths.sort_by(|a, b| b.cmp(a));
        paths
    }

    /// Deletes a file, a link or an empty folder, if that is what is there.
    pub fn prune(&self, path: &WorkPath) {
        let _ = self.remove(path).or_else(|_| self.0.remove_dir(path.as_str()));
    }

    /// Creates a folder or a symlink, and sets any entry's mode and time.
    pub(crate) fn apply(&self, entry: &FileEntry) -> io::Result<()> {
        let modified = Duration::from_micros(entry.modified_us);
        // The owner keeps the permissions that are needed to fetch or delete the entry.
        let (opened, kept_bits) = match entry.kind {
            FileKind::Link => return self.link(&entry.path, entry.target.as_deref(), modified),
            FileKind::File => (self.read(&entry.path)?.0, 0o400),
            FileKind::Folder => {
                self.create_folders(entry.path.as_str())?;
                (self.open_folder(entry.path.as_str())?, 0o700)
            }
        };
        if let Some(mode) = entry.mode {
            opened.set_permissions(Permissions::from_mode(mode & 0o777 | kept_bits))?;
        }
        opened.set_modified(SystemTime::UNIX_EPOCH + modified)
    }

    pub(super) fn open_folder(&self, path: &str) -> io::Result<File> {
        let mut options = OpenOptions::new();
        options.read(true).custom_flags(libc::O_DIRECTORY);
        Ok(self.0.open_with(Path::new(".").join(path), &options)?.into_std())
    }

    /// Any target is safe: the job could make the same link, and the host never follows one out.
    fn link(&self, path: &WorkPath, target: Option<&str>, modified: Duration) -> io::Result<()> {
        let Some(target) = target.filter(|it| it.len() <= MAX_TARGET_BYTES) else {
            return Err(io::Error::other("a link needs a `target` of up to 1,024 bytes"));
        };
        let parent = path.as_str().rsplit_once('/').unwrap_or_default().0;
        self.create_folders(parent)?;
        let _ = self.remove(path);
        self.0.symlink_contents(target, path.as_str())?;

        let (parent, owner) = (self.open_folder(parent)?, self.0.dir_metadata()?);
        let (uid, gid) = (Uid::from_raw(owner.uid()), Gid::from_raw(owner.gid()));
        chownat(&parent, path.name(), Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
        let time = Timespec::try_from(modified).map_err(io::Error::other)?;
        let times = Timestamps { last_access: time, last_modification: time };
        Ok(utimensat(&parent, path.name(), &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    /// Moves a file or a folder to another work folder. A link is refused.
    pub fn move_to(&self, path: &WorkPath, other: &Self, name: &WorkPath) -> io::Result<()> {
        self.0.rename(path.as_str(), &other.0, name.as_str())?;
        let moved = other.0.symlink_metadata(name.as_str())?;
        match moved.is_file() || moved.is_dir() {
            true => Ok(()),
            false => Err(io::Error::other("it is neither a file nor a folder")),
        }
    }
}
