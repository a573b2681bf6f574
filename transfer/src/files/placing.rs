//! Decides where a downloaded file goes, and what happens to a local file of the same name.

use std::{
    collections::BTreeMap,
    io,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use cap_std::fs::Dir;
use gpumart_protocol::{
    Job, LeaseId, WorkPath,
    api::{FileEntry, FileKind},
    checkpoint::is_log,
};
use serde::{Deserialize, Serialize};

use super::{Manifest, local};

const MAX_COPIES: usize = 100;

/// What to do when a local file has the same name as a download, and different content.
#[derive(Clone, Copy)]
pub enum Existing<'a> {
    /// Overwrite it, as `cp` does.
    Replace,
    /// Overwrite it, in a checkpoint folder. Skip any file that the running job changes too fast.
    Snapshot,
    /// Replace it only if the job was given it and it has not changed since. Otherwise keep both.
    Keep(LeaseId, &'a FileHistory),
}

/// What a job has been sent, and the outputs of its earlier leases.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct FileHistory {
    pub sent: Manifest,
    pub earlier: BTreeMap<WorkPath, EarlierOutput>,
    /// The folder with the job's last checkpoint, which has much of what its outputs hold.
    #[serde(skip)]
    pub checkpoint: Option<PathBuf>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct EarlierOutput {
    pub entry: FileEntry,
    pub lease: LeaseId,
    /// Whether the next lease started with this file, from the checkpoint.
    pub is_carried: bool,
}

/// Returns the target for a link to be created at `to`, unless it could lead out of the folder.
///
/// All `..` parts must come first, since a `..` after a name could climb out through another link.
pub fn local_target(link: &FileEntry, to: &Path) -> Option<PathBuf> {
    let text =
        link.target.as_ref().filter(|it| !it.is_empty() && !it.contains(char::is_control))?;
    let mut target = PathBuf::from(text);
    if let Ok(rest) =
        target.strip_prefix(Job::WORK_FOLDER).or(target.strip_prefix(Job::SKY_WORKDIR))
    {
        let folder = Path::new(link.path.as_str()).parent()?;
        let shared = folder.iter().zip(rest).take_while(|(one, other)| one == other).count();
        let climb = folder.iter().skip(shared).map(|_| "..".as_ref());
        let relative = PathBuf::from_iter(climb.chain(rest.iter().skip(shared)));
        target = if relative.iter().count() > 0 { relative } else { ".".into() };
    }
    let mut parts = target.components().filter(|it| *it != Component::CurDir).peekable();
    let climbs = std::iter::from_fn(|| parts.next_if_eq(&Component::ParentDir)).count();
    let descends = parts.all(|it| matches!(it, Component::Normal(_)));
    (descends && climbs < to.components().count()).then_some(target)
}

fn name(path: &Path) -> &Path {
    path.file_name().unwrap_or_default().as_ref()
}

fn beside(path: &Path, suffix: impl std::fmt::Display) -> PathBuf {
    format!("{}.{suffix}", path.display()).into()
}

impl Existing<'_> {
    /// Creates the folders of a path, and returns the path that was used. A job's outputs are never
    /// written through a link, which could lead into `.git`.
    pub(super) fn make_folders(
        self,
        root: &Dir,
        path: &Path,
        is_for_link: bool,
    ) -> anyhow::Result<PathBuf> {
        let mut made = PathBuf::new();
        for name in path {
            made.push(name);
            let is_blocked = |path: &Path| root.symlink_metadata(path).is_ok_and(|it| !it.is_dir());
            match self {
                Self::Keep(lease, _) if is_blocked(&made) => made = beside(&made, lease),
                Self::Replace if !is_for_link && root.is_dir(&made) => continue,
                _ => {}
            }
            let Err(error) = root.create_dir(&made) else { continue };
            ensure!(!is_blocked(&made), "{} is there, and is not a folder", made.display());
            ensure!(error.kind() == io::ErrorKind::AlreadyExists, error);
        }
        Ok(made)
    }

    /// Moves a complete `draft` into place. Returns its path, and the other file if both are kept.
    /// `root` is the folder that holds both the draft and `to`.
    pub(super) async fn place(
        self,
        root: &Dir,
        draft: &Path,
        new: &FileEntry,
        to: &Path,
    ) -> anyhow::Result<(PathBuf, Option<PathBuf>)> {
        let rename = |from: &Path, to: &Path| {
            root.rename(name(from), root, name(to))
                .with_context(|| format!("cannot write {}", to.display()))
        };
        let replace = |other| rename(draft, to).map(|()| (to.to_owned(), other));
        let Self::Keep(lease, FileHistory { sent, earlier, .. }) = self else {
            return replace(None);
        };
        let Some(ours) = describe(root, to, new).await else { return replace(None) };
        let is_ours = |it: &FileEntry| is_same(&ours, it, to);

        if let Some(earlier) = earlier.get(&new.path).filter(|it| is_ours(&it.entry)) {
            // New state replaces carried state. A log does only if it starts with the old one.
            let start = async || local::hash_in(root, draft, ours.bytes).await;
            let is_continued =
                earlier.is_carried && (!is_log(&new.path) || start().await == ours.hash);
            let aside = (!is_continued).then(|| beside(to, earlier.lease));
            aside.iter().try_for_each(|aside| rename(to, aside))?;
            return replace(aside);
        }
        if is_ours(new) || sent.get(&new.path).is_some_and(is_ours) {
            return replace(None);
        }
        for copy in 1..=MAX_COPIES {
            let other =
                beside(to, if copy == 1 { lease.to_string() } else { format!("{lease}.{copy}") });
            if describe(root, &other, new).await.is_none_or(|it| is_same(&it, new, &other)) {
                return rename(draft, &other).map(|()| (other, Some(to.into())));
            }
        }
        bail!("{} has {MAX_COPIES} other copies", to.display())
    }
}

/// Whether the local entry at `at` is known to equal `entry`. A file with no hash never is.
pub(super) fn is_same(ours: &FileEntry, entry: &FileEntry, at: &Path) -> bool {
    match (ours.kind, entry.kind) {
        (FileKind::File, FileKind::File) => ours.hash.is_some() && ours.hash == entry.hash,
        (FileKind::Link, FileKind::Link) => {
            ours.target == entry.target
                || ours.target.as_ref().map(PathBuf::from) == local_target(entry, at)
        }
        _ => false,
    }
}

async fn describe(root: &Dir, at: &Path, like: &FileEntry) -> Option<FileEntry> {
    let at = name(at);
    let metadata = root.symlink_metadata(at).ok()?;
    let kind = match metadata.file_type() {
        kind if kind.is_file() => FileKind::File,
        kind if kind.is_symlink() => FileKind::Link,
        _ => FileKind::Folder,
    };
    let target = root.read_link_contents(at).ok().map(|it| it.to_string_lossy().into_owned());
    let hash = if kind.is_file() { local::hash_in(root, at, u64::MAX).await } else { None };
    let entry = FileEntry::new(like.path.clone(), kind, metadata.len(), 0, 0);
    Some(FileEntry { hash, target, ..entry })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_comes_home_only_if_it_stays_in_the_folder() {
        for (path, target, expected) in [
            ("out/latest", "step-5", Some("step-5")),
            ("app/common", "../common", Some("../common")),
            ("out/a/latest", "/work/out/b/5", Some("../b/5")),
            ("here", "/work", Some(".")),
            ("up", "..", None),
            ("a/up", "../../x", None),
            ("a/chain", "other/../..", None),
            ("a/b", "/work/../etc", None),
            ("python", "/usr/bin/python3", None),
            ("near", "/workspace/a", None),
        ] {
            let mut link = FileEntry::new(path.parse().unwrap(), FileKind::Link, 0, 0, 0);
            link.target = Some(target.into());
            let found = local_target(&link, path.as_ref());
            assert_eq!(found, expected.map(PathBuf::from), "{path} -> {target}");
        }
    }
}
