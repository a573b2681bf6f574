//! The folders that an agent was given, and the check that keeps a path within them.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, ensure};
use gpumart_buyer::{DEFAULT_OUT, is_withheld};
use gpumart_net::Home;

/// A hook or a setting in one of these would run a program on this machine, or change the agent's
/// own limits.
const SETTINGS: [&str; 8] =
    [".claude", ".codex", ".cursor", ".gemini", ".git", ".idea", ".vscode", ".zed"];

pub(super) struct Folders {
    /// Canonical. A relative path starts in the first.
    pub(super) given: Vec<PathBuf>,
    /// The folder of its jobs' outputs, which it may read.
    pub(super) out: PathBuf,
    home: Home,
    network_file: PathBuf,
}

/// Follows the links in as much of an absolute path as exists.
fn resolve(path: &Path) -> PathBuf {
    let real = |start: &Path| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?));
    path.ancestors().find_map(real).unwrap_or_default().components().collect()
}

impl Folders {
    pub(super) fn new(
        given: &[PathBuf],
        out: Option<PathBuf>,
        home: &Home,
        network_file: &Path,
    ) -> anyhow::Result<Self> {
        let real = |path: &PathBuf| {
            let found = path.canonicalize().ok().filter(|it| it.is_dir());
            found.with_context(|| format!("--folder {}: there is no such folder", path.display()))
        };
        let given: Vec<_> = given.iter().map(real).collect::<anyhow::Result<_>>()?;
        let out =
            out.unwrap_or_else(|| given.first().cloned().unwrap_or_default().join(DEFAULT_OUT));
        let (out, network_file) = (resolve(&std::path::absolute(out)?), resolve(network_file));
        Ok(Self { given, out, home: home.clone(), network_file })
    }

    /// The real path of what the agent may read or upload.
    pub(super) fn readable(&self, path: &Path) -> anyhow::Result<PathBuf> {
        self.within(path, Some(&self.out))
    }

    /// The real path of what it may write.
    pub(super) fn writable(&self, path: &Path) -> anyhow::Result<PathBuf> {
        let real = self.within(path, None)?;
        let is_setting = real == self.network_file
            || self.given.iter().filter_map(|it| real.strip_prefix(it).ok()).any(|within| {
                within.iter().any(|part| SETTINGS.iter().any(|it| part.eq_ignore_ascii_case(it)))
            });
        let owners = "git, an editor, an agent or gpumart";
        ensure!(!is_setting, "{} holds settings of {owners}", path.display());
        Ok(real)
    }

    /// Its error is the same whether or not anything is at a path outside.
    fn within(&self, path: &Path, also: Option<&PathBuf>) -> anyhow::Result<PathBuf> {
        let (shown, allowed) = (path.display(), Vec::from_iter(self.given.iter().chain(also)));
        let real = resolve(&self.given.first().unwrap_or(&self.out).join(path));
        let climbs = path.components().any(|it| it == Component::ParentDir);
        let names = match &self.given[..] {
            [] => "it has none, and only its owner can add one, with --folder".into(),
            _ => Vec::from_iter(allowed.iter().map(|it| it.display().to_string())).join(", "),
        };
        ensure!(
            !climbs && allowed.iter().any(|it| real.starts_with(it)),
            "{shown} is outside this agent's folders, or has a `..`: {names}"
        );
        ensure!(
            !is_withheld(&self.home, &real),
            "{shown} holds credentials; a job gets those through `secrets`"
        );
        Ok(real)
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use super::*;

    #[test]
    fn no_spelling_or_link_leads_outside_or_to_a_key() {
        let scratch = tempfile::tempdir().unwrap();
        let top = scratch.path().canonicalize().unwrap();
        for file in [
            "given/a.py",
            "given/.env",
            "given/.ssh/config",
            "given/home/buyer/ledger",
            "given2/b",
            "out/c",
        ] {
            fs::create_dir_all(top.join(file).parent().unwrap()).unwrap();
            fs::write(top.join(file), "text").unwrap();
        }
        fs::write(top.join("given/notes"), "-----BEGIN PRIVATE KEY-----\n").unwrap();
        for (link, to) in [("away", "../given2"), ("alias", ".env"), ("near", "a.py")] {
            symlink(to, top.join("given").join(link)).unwrap();
        }
        let home = Home::new(Some(top.join("given/home"))).unwrap();
        let folders = Folders::new(
            &[top.join("given")],
            Some(top.join("out")),
            &home,
            &top.join("given/net.toml"),
        )
        .unwrap();
        let allows = |path: &str| {
            let path = PathBuf::from(path.replace('^', top.to_str().unwrap()));
            [folders.readable(&path).is_ok(), folders.writable(&path).is_ok()]
        };
        for path in ["a.py", "./near", "new/deep/file", "^/given", "."] {
            assert_eq!(allows(path), [true; 2], "{path}");
        }
        for path in [
            "^/out/c",
            ".git/hooks/pre-commit",
            "sub/.GIT/config",
            ".claude/settings.json",
            "net.toml",
        ] {
            assert_eq!(allows(path), [true, false], "{path}");
        }
        let outside =
            ["^/given2/b", "../given2/b", "new/../../given2/b", "away/b", "away/new", "/"];
        let keys = [
            ".env",
            "alias",
            "notes",
            ".ssh/config",
            "sub/.env",
            "home/buyer/ledger",
            ".mcp.json",
            ".cursor/mcp.json",
        ];
        for path in outside.into_iter().chain(keys) {
            assert_eq!(allows(path), [false; 2], "{path}");
        }
    }
}
