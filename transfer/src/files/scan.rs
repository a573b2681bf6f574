//! Lists the files to upload, and checks before anything is paid that all of them can be sent.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{Component, Path, PathBuf},
    process::{Command, Stdio},
    sync::Arc,
};

use anyhow::{Context, ensure};
use axum::body::Bytes;
use gpumart_net::Home;
use gpumart_protocol::{
    Limits, WorkPath,
    api::{FileEntry, FileKind},
};
use gpumart_storage::{Listed, Object, Source};
use ignore::WalkBuilder;

use super::{
    Manifest,
    credentials::{is_credential, is_for_credentials},
    inspect::{Inspected, inspect, inspect_all},
    known::{self, KnownFiles, Stamp},
    local,
};
use crate::text::{amount, remark, some_of};

const INSPECTED_AT_ONCE: usize = 16_384;

#[derive(Clone)]
pub struct Upload {
    /// A file's entry has a hash if that is known already.
    pub entry: FileEntry,
    pub content: Content,
    /// The stamp under which to remember the hash, once the upload has worked that out.
    stamp: Option<Stamp>,
}

impl Upload {
    pub fn new(entry: FileEntry, content: Content) -> Self {
        Self { entry, content, stamp: None }
    }
}

#[derive(Clone)]
pub enum Content {
    Local(PathBuf),
    Memory(Bytes),
    /// The host fetches it.
    Remote(Arc<Object>),
}

impl From<Listed> for Upload {
    fn from(Listed { entry, source }: Listed) -> Self {
        Self::new(
            entry,
            match source {
                Source::Remote(object) => Content::Remote(object.into()),
                Source::Inline(content) => Content::Memory(content.into()),
            },
        )
    }
}

#[derive(Default)]
pub struct Scan {
    pub uploads: Vec<Upload>,
    /// The paths that ignore files excluded. A folder is listed without its contents.
    pub skipped: Vec<String>,
    /// Credentials that are left out because the user did not name them.
    pub withheld: Vec<String>,
    /// Special files, and names that no work folder can have.
    pub refused: Vec<String>,
    /// Links that are sent even though their targets are not.
    loose_links: Vec<String>,
    pub sources: Vec<PathBuf>,
    /// The name of the ignore file that was applied.
    rules: &'static str,
    /// Folders from which nothing is sent.
    excluded: Vec<PathBuf>,
    /// Paths that the user named, which are sent even if they are ignored or are credentials.
    included: Vec<PathBuf>,
    /// The folder with the lists of [`KnownFiles`].
    lists: Option<PathBuf>,
}

impl Scan {
    /// Nothing is sent from gpumart's own folders, nor from `outputs`. All paths are canonical.
    pub fn new(home: &Home, outputs: Vec<PathBuf>, included: Vec<PathBuf>) -> Self {
        let lists = home.folder("buyer/hashes").ok();
        let roles = ["buyer", "provider", "node", "members"].into_iter();
        let own = roles.filter_map(|role| home.path().join(role).canonicalize().ok());
        Self { excluded: own.chain(outputs).collect(), included, lists, ..Self::default() }
    }

    /// Uploads that were listed earlier.
    pub fn of(uploads: Vec<Upload>, sources: Vec<PathBuf>) -> Self {
        Self { uploads, sources, ..Self::default() }
    }

    pub fn files(&self) -> usize {
        self.uploads.iter().filter(|upload| upload.entry.kind != FileKind::Folder).count()
    }

    pub fn bytes(&self) -> u64 {
        self.uploads.iter().map(|upload| upload.entry.bytes).sum()
    }

    pub fn describe(&self) -> String {
        let sources: Vec<_> = self.sources.iter().map(|it| it.display().to_string()).collect();
        let from =
            (!sources.is_empty()).then(|| format!(" from {}", some_of(&sources, sources.len())));
        amount(self.files(), self.bytes()) + &from.unwrap_or_default()
    }

    /// Returns a topic and a text for each kind of omission. `naming` says how to include a path.
    pub fn remarks(&self, naming: &str) -> Vec<(&'static str, String)> {
        let ignored = format!("by {}; {naming} sends one, and --no-ignore all", self.rules);
        let secret = format!("credentials go only when named; {naming} sends one");
        let all = [
            ("skipped", &self.skipped, ignored.as_str()),
            ("withheld", &self.withheld, secret.as_str()),
            ("refused", &self.refused, "a special file, or a name that a work folder cannot have"),
            ("links", &self.loose_links, "what these lead to is not in the upload"),
        ];
        all.into_iter().filter_map(|(head, names, why)| Some((head, remark(names, why)?))).collect()
    }

    /// Adds a file or a whole folder under the name `to`, replacing any upload of that name.
    pub fn add(
        &mut self,
        source: &Path,
        to: Option<&WorkPath>,
        obeys_rules: bool,
    ) -> anyhow::Result<()> {
        let mut add = || {
            let root = fs::canonicalize(source)?;
            ensure!(root.is_dir() || to.is_some(), "it is not a folder");
            ensure!(!self.is_excluded(&root), "gpumart keeps keys there");
            let kept = self.walk(&root, obeys_rules)?;
            self.sources.push(root.clone());
            let mut known = KnownFiles::load(self.list().unwrap_or_default());
            self.uploads.reserve(kept.len());
            let mut withheld_folder: Option<&Path> = None;
            for paths in Vec::from_iter(&kept).chunks(INSPECTED_AT_ONCE) {
                for (path, found) in paths.iter().zip(inspect_all(paths, &known)) {
                    let withheld_parent = withheld_folder.filter(|it| path.starts_with(it));
                    if withheld_parent.is_some_and(|it| !self.is_included(path, it)) {
                        continue;
                    }
                    let added = self.add_one(&root, (path, found), to, &kept, &mut known);
                    let is_sent = added.with_context(|| format!("cannot read {path:?}"))?;
                    if !is_sent && withheld_parent.is_none() {
                        withheld_folder = Some(path);
                    }
                }
            }
            known.save();
            anyhow::Ok(())
        };
        add().with_context(|| format!("cannot upload {}", source.display()))
    }

    /// All of a scan's sources share the list of its first.
    fn list(&self) -> Option<PathBuf> {
        Some(KnownFiles::list_of(self.lists.as_ref()?, self.sources.first()?))
    }

    /// Remembers the hashes that an upload has worked out.
    pub fn remember(&self, sent: &Manifest) {
        let record = |it: &Upload| Some((it.stamp?, sent.get(&it.entry.path)?.hash?));
        self.list().inspect(|list| known::append(list, self.uploads.iter().filter_map(record)));
    }

    fn is_excluded(&self, path: &Path) -> bool {
        self.excluded.iter().any(|it| path.starts_with(it))
    }

    /// Whether the user included `path`, or a parent of it, by a path inside `folder`.
    fn is_included(&self, path: &Path, folder: &Path) -> bool {
        self.included.iter().any(|it| path.starts_with(it) && it.starts_with(folder))
    }

    /// Returns whether the entry will be sent.
    fn add_one(
        &mut self,
        root: &Path,
        (source, found): (&Path, io::Result<Inspected>),
        to: Option<&WorkPath>,
        kept: &BTreeSet<PathBuf>,
        known: &mut KnownFiles,
    ) -> anyhow::Result<bool> {
        let name = &source.as_os_str().as_bytes()[root.as_os_str().len()..];
        let name = OsStr::from_bytes(name.strip_prefix(b"/").unwrap_or(name));
        let (is_root, shown) = (name.is_empty(), || name.to_string_lossy().into_owned());
        let path = match to {
            Some(to) if is_root => Some(to.clone()),
            None if is_root => return Ok(true),
            Some(to) => name.to_str().and_then(|name| format!("{to}/{name}").parse().ok()),
            None => name.to_str().and_then(|name| name.parse().ok()),
        };
        let Some(path) = path.filter(|_| !found.as_ref().is_ok_and(Inspected::is_special)) else {
            self.refused.push(if is_root { root.display().to_string() } else { shown() });
            return Ok(false);
        };
        let Inspected { metadata, is_secret, hash, mut stamp } = found?;
        if let Some(hash) = hash {
            stamp.take().inspect(|stamp| known.put(*stamp, hash));
        }

        let mut target = None;
        if metadata.is_symlink() {
            let real = fs::canonicalize(source).ok();
            target = match real.filter(|it| it.starts_with(root) && kept.contains(it)) {
                Some(real) => Some(link_within(source, &real, root)?),
                None => {
                    self.loose_links.push(shown());
                    Some(fs::read_link(source)?)
                }
            };
        }
        let is_named = || {
            is_root
                || self.included.iter().any(|it| it == source)
                || is_for_credentials(root)
                || self.included.iter().any(|it| source.starts_with(it) && is_for_credentials(it))
        };
        if is_secret && !is_named() {
            self.withheld.push(shown() + if metadata.is_dir() { "/" } else { "" });
            return Ok(false);
        }
        let target = target.map(|it| it.to_string_lossy().into_owned());
        let entry = FileEntry { target, hash, ..local::entry(path, &metadata) };
        self.uploads.push(Upload { entry, content: Content::Local(source.to_owned()), stamp });
        Ok(true)
    }

    /// In the returned set, each folder comes just before its contents.
    fn walk(&mut self, root: &Path, obeys_rules: bool) -> anyhow::Result<BTreeSet<PathBuf>> {
        let (mut walk, mut tracked) = (self.walker(root, obeys_rules), Vec::new());
        if obeys_rules && root.join(".skyignore").exists() {
            walk.add_custom_ignore_filename(".skyignore");
            self.rules = ".skyignore";
        } else if obeys_rules {
            // Parent folders' rules apply only where git would read them.
            let in_repository = root.ancestors().any(|folder| folder.join(".git").exists());
            walk.git_ignore(true).git_exclude(true);
            walk.require_git(in_repository).parents(in_repository).git_global(in_repository);
            self.rules = ".gitignore";
            tracked.extend(in_repository.then(|| tracked_files(root)).into_iter().flatten());
        }
        let included = self.included.iter().filter(|it| it.starts_with(root));
        let mut found = Vec::new();
        for walk in included.map(|it| self.walker(it, false)).chain([walk]) {
            for entry in walk.build() {
                found.push(entry?.into_path());
                let count = found.len();
                ensure!(count < Limits::MAX_CONTAINER_FILES, "it has {count} files or more");
            }
        }
        let mut kept = BTreeSet::from_iter(found);
        // Ignore rules do not apply to files that git tracks.
        let is_there = |path: &PathBuf| {
            path.symlink_metadata().is_ok()
                && path.parent().is_some_and(|it| it.canonicalize().is_ok_and(|real| real == it))
        };
        tracked.retain(|path| !kept.contains(path) && is_there(path) && !self.is_excluded(path));
        for path in tracked.iter().chain(&self.included) {
            kept.extend(path.ancestors().take_while(|it| it.starts_with(root)).map(Path::to_owned));
        }

        if obeys_rules {
            let folders =
                kept.iter().filter(|it| it.symlink_metadata().is_ok_and(|it| it.is_dir()));
            let all = folders.flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path());
            let unkept = all.filter(|it| !kept.contains(it) && !self.excluded.contains(it));
            for path in unkept.filter(|it| !it.ends_with(".git")) {
                let mark = if path.is_dir() { "/" } else { "" };
                self.skipped.push(format!("{}{mark}", path.strip_prefix(root)?.display()));
            }
            self.skipped.sort();
        }
        Ok(kept)
    }

    fn walker(&self, root: &Path, skips_git: bool) -> WalkBuilder {
        let (mut walk, excluded) = (WalkBuilder::new(root), self.excluded.clone());
        walk.standard_filters(false).filter_entry(move |entry| {
            let path = entry.path();
            !(excluded.iter().any(|it| it.as_os_str() == path)
                || (skips_git && path.ends_with(".git")))
        });
        walk
    }
}

/// Whether a canonical path is a credential or one of gpumart's own files, or lies among such.
pub fn is_withheld(home: &Home, path: &Path) -> bool {
    let is_secret =
        inspect(path, &KnownFiles::default()).map_or(is_credential(path, &[]), |it| it.is_secret);
    is_secret
        || path.ancestors().any(is_for_credentials)
        || Scan::new(home, Vec::new(), Vec::new()).is_excluded(path)
}

/// Returns nothing if git is not installed.
fn tracked_files(root: &Path) -> Vec<PathBuf> {
    let mut git = Command::new("git");
    // Turn off fsmonitor, by which a repository's settings could name a program to run.
    git.args(["-c", "core.fsmonitor=false", "ls-files", "-z", "--recurse-submodules"]);
    git.current_dir(root).stdin(Stdio::null());
    let listed = git.output().map(|it| it.stdout).unwrap_or_default();
    let names = listed.split(|byte| *byte == 0).filter(|it| !it.is_empty());
    names.map(|name| root.join(OsStr::from_bytes(name))).collect()
}

/// Returns a link's target, rewritten as a path inside `root` if it is absolute or leaves `root`.
fn link_within(link: &Path, real: &Path, root: &Path) -> anyhow::Result<PathBuf> {
    let (text, depth) = (fs::read_link(link)?, link.strip_prefix(root)?.components().count() - 1);
    let step = |depth: usize, part| match part {
        Component::ParentDir => depth.checked_sub(1),
        Component::Normal(_) => Some(depth + 1),
        Component::CurDir => Some(depth),
        _ => None,
    };
    if text.components().try_fold(depth, step).is_some() {
        return Ok(text);
    }
    let climb = if depth == 0 { "./".to_owned() } else { "../".repeat(depth) };
    Ok(PathBuf::from(climb).join(real.strip_prefix(root)?))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_folder_goes_without_what_is_ignored_and_without_what_its_links_lead_to_outside() {
        let outer = tempfile::tempdir().unwrap();
        let root = fs::canonicalize(outer.path()).unwrap().join("project");
        for folder in ["src", "data", "empty", "home", ".git", ".aws"] {
            fs::create_dir_all(root.join(folder)).unwrap();
        }
        let keys = ["home/wallet.key", "../secret", ".aws/a", ".aws/b"];
        for file in ["src/a.py", "src/a.log", "data/big", ".git/HEAD"].into_iter().chain(keys) {
            fs::write(root.join(file), "123").unwrap();
        }
        fs::write(root.join(".gitignore"), "\u{feff}data/\r\n*.log\r\n").unwrap();
        symlink("../secret", root.join("out")).unwrap();
        symlink("src/a.py", root.join("in")).unwrap();
        symlink("home/wallet.key", root.join("key")).unwrap();
        symlink("data/big", root.join("copy")).unwrap();
        symlink(root.join("empty"), root.join("src/absolute")).unwrap();
        let new = |included: &[&str]| Scan {
            excluded: vec![root.join("home")],
            included: included.iter().map(|it| root.join(it)).collect(),
            ..Scan::default()
        };
        let scan = |obeys_rules, included| {
            let mut scan = new(included);
            scan.add(&root, None, obeys_rules).unwrap();
            let show = |Upload { entry, .. }: &Upload| match &entry.target {
                Some(target) => format!("{}>{target}", entry.path),
                None => entry.path.to_string(),
            };
            (scan.uploads.iter().map(show).collect::<Vec<_>>().join(" "), scan)
        };
        let (sent, found) = scan(true, &[]);
        assert_eq!(
            sent,
            ".gitignore copy>data/big empty in>src/a.py key>home/wallet.key out>../secret \
             src src/a.py src/absolute>../empty"
        );
        assert_eq!(
            [found.skipped, found.withheld, found.loose_links],
            [&["data/", "src/a.log"][..], &[".aws/"], &["copy", "key", "out"]]
        );
        let all = scan(false, &[]).0;
        assert!(all.contains(".git/HEAD") && all.contains("copy>data/big"), "{all}");
        assert!(!all.contains(".aws"), "{all}");
        let included = scan(true, &[".aws/b", "data"]).0;
        assert!(included.starts_with(".aws/b .gitignore copy>data/big data data/big"));
        fs::create_dir_all(root.join("src/.aws")).unwrap();
        fs::write(root.join("src/.aws/cache"), "").unwrap();
        assert!(!scan(true, &["src"]).0.contains(".aws"));
        let key = root.join("home/wallet.key");
        assert!(new(&[]).add(&key, "k".parse().ok().as_ref(), false).is_err());
    }
}
