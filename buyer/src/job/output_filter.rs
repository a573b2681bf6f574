//! Decides which of the files that a job has written are its outputs.

use std::{collections::BTreeSet, path::Path};

use anyhow::{Context, ensure};
use gpumart_protocol::{
    Job, WorkPath,
    api::{FileEntry, FileKind},
    printable,
};
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::files::{Manifest, parents};

/// Folders that tools fill with what they can make or download again.
pub(super) const CACHES: [&str; 8] = [
    ".cache",
    ".mypy_cache",
    ".nv",
    ".pytest_cache",
    ".ruff_cache",
    ".tox",
    ".triton",
    "__pycache__",
];
/// Hugging Face's libraries keep each download in a folder whose name begins so.
const DOWNLOADS: [&str; 2] = ["models--", "datasets--"];
/// The file by which a program marks a folder as a cache.
const CACHE_TAG: &str = "CACHEDIR.TAG";
const MAX_PATTERNS: usize = 64;

pub(super) struct OutputFilter {
    patterns: Vec<String>,
    matcher: Gitignore,
    /// The rules of the folder that the job was run from.
    ignored: Gitignore,
}

impl OutputFilter {
    pub(super) fn new(patterns: &[String], workdir: Option<&Path>) -> anyhow::Result<Self> {
        ensure!(patterns.len() <= MAX_PATTERNS, "--outputs takes up to {MAX_PATTERNS} patterns");
        let mut matcher = GitignoreBuilder::new("");
        for pattern in patterns {
            let (sign, glob) = pattern.strip_prefix('!').map_or(("", &**pattern), |it| ("!", it));
            let cannot = || format!("--outputs `{}`", printable(pattern));
            ensure!(!glob.trim().is_empty(), "{} is empty", cannot());
            ensure!(!glob.split('/').any(|it| it == ".."), "{} leaves the work folder", cannot());
            let inside = [Job::WORK_FOLDER, Job::SKY_WORKDIR, "."].into_iter().find_map(|start| {
                glob.strip_prefix(start).filter(|it| it.is_empty() || it.starts_with('/'))
            });
            let glob = inside.map_or(glob, |it| if it.len() > 1 { it } else { "*" });
            // A line that begins with `#` would be a comment.
            let escape = if glob.starts_with('#') { "\\" } else { "" };
            matcher.add_line(None, &format!("{sign}{escape}{glob}")).with_context(cannot)?;
        }
        let mut ignored = GitignoreBuilder::new("");
        workdir.and_then(|it| ignored.add(it.join(".gitignore")));
        let ignored = ignored.build().unwrap_or_else(|_| Gitignore::empty());
        Ok(Self { patterns: patterns.into(), matcher: matcher.build()?, ignored })
    }

    /// Whether only the files that match a pattern are wanted.
    pub(super) fn is_selective(&self) -> bool {
        self.matcher.num_ignores() > 0
    }

    /// Whether an entry is wanted, by the innermost pattern that it or a folder above it matches.
    pub(super) fn wants(&self, entry: &FileEntry) -> bool {
        let is_folder = entry.kind == FileKind::Folder;
        let found = self.matcher.matched_path_or_any_parents(entry.path.as_str(), is_folder);
        found.is_ignore() || (found.is_none() && !self.is_selective())
    }

    fn names(&self, folder: &str) -> bool {
        self.patterns.iter().any(|it| !it.starts_with('!') && it.split('/').any(|it| it == folder))
    }

    /// The names of the caches that need not even be listed.
    pub(super) fn unlisted(&self, sent: &Manifest) -> Vec<&'static str> {
        let is_wanted = |name: &str| self.names(name) || sent.keys().any(|it| it.name() == name);
        CACHES.into_iter().filter(|name| !is_wanted(name)).collect()
    }

    /// The caches in a listing. A folder that was uploaded is none, nor is one that a pattern names.
    pub(super) fn caches(&self, listing: &[FileEntry], sent: &Manifest) -> BTreeSet<WorkPath> {
        let cache_of = |FileEntry { path, kind, .. }: &FileEntry| {
            let name = path.name();
            if name == CACHE_TAG {
                return parents(path).last();
            }
            let is_cache = *kind == FileKind::Folder
                && (CACHES.contains(&name)
                    || DOWNLOADS.iter().any(|start| name.starts_with(start))
                    || (name.to_ascii_lowercase().contains("cache")
                        && self
                            .ignored
                            .matched_path_or_any_parents(path.as_str(), true)
                            .is_ignore()));
            is_cache.then(|| path.clone())
        };
        let caches = listing.iter().filter_map(cache_of);
        caches.filter(|it| !sent.contains_key(it) && !self.names(it.name())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::files::manifest;

    fn entry(path: &str) -> FileEntry {
        let kind = if path.ends_with('/') { FileKind::Folder } else { FileKind::File };
        FileEntry::new(path.trim_end_matches('/').parse().unwrap(), kind, 0, 0, 0)
    }

    fn filter(patterns: &[&str], workdir: Option<&Path>) -> anyhow::Result<OutputFilter> {
        OutputFilter::new(&Vec::from_iter(patterns.iter().map(ToString::to_string)), workdir)
    }

    #[test]
    fn patterns_choose_as_in_a_gitignore() {
        let all = ["a.csv", "model/a.pt", "model/last.pt", "runs/model/b.csv", "#1"];
        for (patterns, expected) in [
            (&[][..], &all[..]),
            (&["."], &all),
            (&["*.csv"], &["a.csv", "runs/model/b.csv"]),
            (&["model"], &all[1..4]),
            (&["./model/"], &all[1..3]),
            (&["/work/model", "!a.pt"], &["model/last.pt"]),
            (&["!*.pt", "!runs"], &["a.csv", "#1"]),
            (&["*.{csv,txt}", "#1"], &["a.csv", "runs/model/b.csv", "#1"]),
        ] {
            let filter = filter(patterns, None).unwrap();
            let wanted = Vec::from_iter(all.into_iter().filter(|it| filter.wants(&entry(it))));
            assert_eq!(wanted, expected, "{patterns:?}");
        }
        for bad in ["", "!", "../out", "{a"] {
            assert!(filter(&[bad], None).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_cache_is_told_from_results_that_git_ignores_too() {
        let workdir = tempfile::tempdir().unwrap();
        std::fs::write(workdir.path().join(".gitignore"), "hf_cache/\ncheckpoints/\n").unwrap();
        let listing = [
            "hf_cache/",
            "checkpoints/",
            "kv_cache/",
            "a/.cache/",
            "b/.cache/",
            "hub/models--a--b/",
            "uv/CACHEDIR.TAG",
        ];
        let caches = |patterns| {
            let filter = filter(patterns, Some(workdir.path())).unwrap();
            let found = filter.caches(&listing.map(entry), &manifest([entry("b/.cache/")]));
            Vec::from_iter(found.iter().map(ToString::to_string)).join(" ")
        };
        assert_eq!(caches(&[]), "a/.cache hf_cache hub/models--a--b uv");
        assert_eq!(caches(&["hf_cache/*.json", "*"]), "a/.cache hub/models--a--b uv");
    }
}
