//! Listing what to upload, and checking that all of it can be sent, before anything is paid.

use std::{
    collections::HashSet,
    fs,
    io::Read,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use axum::body::Bytes;
use gpumart_node::Home;
use gpumart_protocol::{Limits, WorkPath};
use ignore::WalkBuilder;

use crate::terminal::{amount, some_of};

/// How a handoff file, a key file and an invitation begin.
const SECRET_STARTS: [&[u8]; 3] =
    [br#"{"version":1,"network":"#, br#"{"version":1,"secret":"#, b"version = 1\nkey = \""];

/// Something to put in the work folder.
#[derive(Clone)]
pub(crate) struct Upload {
    pub(crate) path: WorkPath,
    pub(crate) content: Content,
}

#[derive(Clone)]
pub(crate) enum Content {
    /// One with something in it comes with that.
    EmptyFolder,
    File {
        local: PathBuf,
        bytes: u64,
        executable: bool,
    },
    Memory(Bytes),
}

impl Upload {
    pub(crate) fn bytes(&self) -> u64 {
        match &self.content {
            Content::EmptyFolder => 0,
            Content::File { bytes, .. } => *bytes,
            Content::Memory(content) => content.len() as u64,
        }
    }
}

#[derive(Default)]
pub(crate) struct Scan {
    pub(crate) uploads: Vec<Upload>,
    /// What was left out on purpose. Of a folder, only the folder is named.
    pub(crate) skipped: Vec<String>,
    /// Links that lead out of the folder or to another, special files, and gpumart's own secrets.
    pub(crate) refused: Vec<String>,
    /// Where it all comes from.
    pub(crate) sources: Vec<PathBuf>,
    /// Files and folders together.
    pub(crate) entries: usize,
    /// The kind of file whose rules did the skipping.
    rules: &'static str,
}

impl Scan {
    /// The folders that hold keys, for `never`.
    pub(crate) fn key_folders(home: &Home) -> Vec<PathBuf> {
        let roles = ["buyer", "provider", "node", "members"].into_iter();
        roles.filter_map(|role| home.path().join(role).canonicalize().ok()).collect()
    }

    pub(crate) fn files(&self) -> usize {
        self.uploads.iter().filter(|upload| !matches!(upload.content, Content::EmptyFolder)).count()
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.uploads.iter().map(Upload::bytes).sum()
    }

    pub(crate) fn describe(&self) -> String {
        let sources: Vec<_> = self.sources.iter().map(|it| it.display().to_string()).collect();
        let from =
            (!sources.is_empty()).then(|| format!(" from {}", some_of(&sources, sources.len())));
        amount(self.files(), self.bytes()) + &from.unwrap_or_default()
    }

    /// Lines for people, each with its heading.
    pub(crate) fn remarks(&self) -> Vec<(&'static str, String)> {
        let line = |names: &[String], why: &str| {
            (!names.is_empty()).then(|| format!("{}: {why}", some_of(names, names.len())))
        };
        let skipped = line(&self.skipped, &format!("by {}; --no-ignore sends them", self.rules));
        let refused = line(
            &self.refused,
            "a link that leads outside or to a folder, a special file, a key, an invitation or a handoff file is not uploaded",
        );
        [("skipped", skipped), ("refused", refused)]
            .into_iter()
            .filter_map(|(head, line)| Some((head, line?)))
            .collect()
    }

    /// Adds a file, or all of a folder, under the name `to`. Nothing in `never` is sent.
    pub(crate) fn add(
        &mut self,
        source: &Path,
        to: Option<&WorkPath>,
        obeys_rules: bool,
        never: &[PathBuf],
    ) -> anyhow::Result<()> {
        let mut add = || {
            let root = fs::canonicalize(source)?;
            ensure!(root.is_dir() || to.is_some(), "it is not a folder");
            ensure!(!never.iter().any(|it| root.starts_with(it)), "gpumart keeps keys there");
            let kept = self.walk(&root, obeys_rules, never)?;
            self.entries += kept.len();
            self.sources.push(root.clone());
            let parents: HashSet<&Path> = kept.iter().filter_map(|path| path.parent()).collect();
            for local in &kept {
                let name = local
                    .strip_prefix(&root)?
                    .to_str()
                    .with_context(|| format!("{local:?} is not UTF-8"))?;
                let names = [to.map_or("", WorkPath::as_str), name]
                    .map(|it| Some(it).filter(|it| !it.is_empty()));
                let path = names.into_iter().flatten().collect::<Vec<_>>().join("/");
                if path.is_empty() || parents.contains(&**local) {
                    continue;
                }
                match content(local, &root, never)
                    .with_context(|| format!("cannot read {local:?}"))?
                {
                    Some(content) => self.uploads.push(Upload { path: path.parse()?, content }),
                    None => self.refused.push(if name.is_empty() { path } else { name.to_owned() }),
                }
            }
            anyhow::Ok(())
        };
        add().with_context(|| format!("cannot upload {}", source.display()))
    }

    fn walk(
        &mut self,
        root: &Path,
        obeys_rules: bool,
        never: &[PathBuf],
    ) -> anyhow::Result<Vec<PathBuf>> {
        let mut walk = WalkBuilder::new(root);
        walk.standard_filters(false).sort_by_file_name(Ord::cmp);
        if obeys_rules && root.join(".skyignore").exists() {
            walk.add_custom_ignore_filename(".skyignore");
            self.rules = ".skyignore";
        } else if obeys_rules {
            // The rules of the folders above count only as far as git would read them.
            let in_repository = root.ancestors().any(|folder| folder.join(".git").exists());
            walk.git_ignore(true)
                .git_exclude(true)
                .require_git(in_repository)
                .parents(in_repository)
                .git_global(in_repository);
            self.rules = ".gitignore";
        }
        let never = never.to_vec();
        let is_sent = move |path: &Path| {
            !(never.iter().any(|it| it == path) || (obeys_rules && path.ends_with(".git")))
        };
        let filter = is_sent.clone();
        let mut kept = Vec::new();
        for entry in walk.filter_entry(move |entry| filter(entry.path())).build() {
            kept.push(entry?.into_path());
            ensure!(
                kept.len() < Limits::MAX_CONTAINER_FILES,
                "it has {} files or more",
                kept.len()
            );
        }
        if obeys_rules {
            let known: HashSet<&PathBuf> = kept.iter().collect();
            let folders = kept.iter().filter(|path| !path.is_symlink());
            let all =
                folders.flat_map(|folder| fs::read_dir(folder).into_iter().flatten().flatten());
            for path in
                all.map(|entry| entry.path()).filter(|it| !known.contains(it) && is_sent(it))
            {
                let mark = if path.is_dir() { "/" } else { "" };
                self.skipped.push(format!("{}{mark}", path.strip_prefix(root)?.display()));
            }
            self.skipped.sort();
        }
        Ok(kept)
    }
}

/// A link to a file in the same folder is sent as a copy of that file.
fn content(local: &Path, root: &Path, never: &[PathBuf]) -> std::io::Result<Option<Content>> {
    let is_inside = |to: &PathBuf| {
        to.starts_with(root) && to.is_file() && !never.iter().any(|it| to.starts_with(it))
    };
    if local.is_symlink() && fs::canonicalize(local).ok().filter(is_inside).is_none() {
        return Ok(None);
    }
    let metadata = fs::metadata(local)?;
    if !metadata.is_file() {
        return Ok(metadata.is_dir().then_some(Content::EmptyFolder));
    }
    let mut start = Vec::new();
    fs::File::open(local)?.take(64).read_to_end(&mut start)?;
    if SECRET_STARTS.iter().any(|secret| start.starts_with(secret)) {
        return Ok(None);
    }
    let executable = metadata.permissions().mode() & 0o100 != 0;
    Ok(Some(Content::File { local: local.to_owned(), bytes: metadata.len(), executable }))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_folder_goes_without_what_is_ignored_and_without_links_that_leave_it() {
        let outer = tempfile::tempdir().unwrap();
        let root = fs::canonicalize(outer.path()).unwrap().join("project");
        for folder in ["src", "data", "empty", "home", ".git"] {
            fs::create_dir_all(root.join(folder)).unwrap();
        }
        for file in
            ["src/a.py", "src/a.log", "data/big", "home/wallet.key", ".git/HEAD", "../secret"]
        {
            fs::write(root.join(file), "123").unwrap();
        }
        fs::write(root.join(".gitignore"), "\u{feff}data/\r\n*.log\r\n").unwrap();
        for (target, link) in [("../secret", "out"), ("src/a.py", "in"), ("home/wallet.key", "key")]
        {
            symlink(target, root.join(link)).unwrap();
        }

        let scan = |obeys_rules| {
            let mut scan = Scan::default();
            scan.add(&root, None, obeys_rules, &[root.join("home")]).unwrap();
            (scan.uploads.iter().map(|upload| upload.path.to_string()).collect::<Vec<_>>(), scan)
        };
        let (sent, found) = scan(true);
        assert_eq!(sent, [".gitignore", "empty", "in", "src/a.py"]);
        assert_eq!(found.skipped, ["data/", "src/a.log"]);
        assert_eq!(found.refused, ["key", "out"]);
        assert_eq!(scan(false).0.len(), 7);
        let (key, name) = (root.join("home/wallet.key"), "k".parse().ok());
        assert!(Scan::default().add(&key, name.as_ref(), false, &[root.join("home")]).is_err());
    }
}
