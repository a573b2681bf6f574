//! Checks out a job file's git `workdir` on this machine, so that the user's logins stay here.

use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use gpumart_jobfile::GitSource;
use gpumart_protocol::printable;
use tempfile::TempDir;

/// Names a repository without any login in its URL.
pub(super) fn shown(GitSource { url, reference }: &GitSource) -> String {
    let at = reference.as_ref().map(|it| format!(" at {it}")).unwrap_or_default();
    printable(&format!("{}{at}", without_login(url)))
}

fn without_login(url: &str) -> String {
    let Some(mut url) = url::Url::parse(url).ok().filter(|it| it.scheme().starts_with("http"))
    else {
        return url.into();
    };
    let _ = (url.set_username(""), url.set_password(None));
    url.into()
}

/// Fetches one commit, with no history.
pub(super) fn check_out(source: &GitSource) -> anyhow::Result<TempDir> {
    let folder = TempDir::with_prefix("gpumart-")?;
    let git = |words: &[&str]| {
        let mut git = Command::new("git");
        git.arg("--git-dir").arg(folder.path().join(".git")).arg("--work-tree").arg(folder.path());
        let output = git.args(words).stdin(Stdio::null()).output().context("cannot run git")?;
        let said = String::from_utf8_lossy(&output.stderr)
            .replace(&source.url, &without_login(&source.url));
        ensure!(output.status.success(), "{}", printable(said.lines().next().unwrap_or_default()));
        Ok(())
    };
    let check_out = || {
        let reference = source.reference.as_deref().unwrap_or("HEAD");
        git(&["init", "--quiet", "--template="])?;
        git(&["fetch", "--quiet", "--depth=1", "--", &source.url, reference])?;
        git(&[
            "-c",
            "core.logAllRefUpdates=false",
            "checkout",
            "--quiet",
            "--detach",
            "FETCH_HEAD",
        ])?;
        // The folder has another path on the host.
        let _ = git(&["config", "--unset", "core.worktree"]);
        git(&["remote", "add", "--", "origin", &without_login(&source.url)])?;
        anyhow::Ok(std::fs::remove_file(folder.path().join(".git/FETCH_HEAD"))?)
    };
    check_out().with_context(|| format!("cannot check out {}", shown(source)))?;
    Ok(folder)
}
