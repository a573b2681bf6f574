//! Records what was sent to a lease, so that the job's own changes can be identified.

use std::{
    fs::{self, File},
    hash::{DefaultHasher, Hash, Hasher},
    io::Write,
    path::{Path, PathBuf},
};

use gpumart_net::replace_file;
use gpumart_protocol::{LeaseId, api::FileEntry};

use crate::{
    buyer::Buyer,
    files::{Manifest, manifest},
    session::Session,
};

/// The manifest of the work folder when the job started.
const UPLOADED: &str = "uploaded.json";
const WORKDIR: &str = "workdir";
/// A line for each entry that `cp` has sent since, with its source.
const COPIED: &str = "copied.jsonl";
/// A digest of the last lines that were added, so that a repeated copy adds none.
const LAST_COPIED: &str = "copied.last";

impl Buyer {
    /// The local folder that a lease was run from.
    pub(crate) fn workdir_of(&self, lease: LeaseId) -> Option<PathBuf> {
        fs::read_to_string(self.file(lease, WORKDIR).ok()?).ok().map(PathBuf::from)
    }
}

impl Session<'_> {
    pub(crate) fn save_uploaded(
        &self,
        files: &Manifest,
        workdir: Option<&Path>,
    ) -> anyhow::Result<()> {
        if let Some(text) = workdir.and_then(Path::to_str) {
            fs::write(self.file(WORKDIR)?, text)?;
        }
        let json = serde_json::to_vec(&Vec::from_iter(files.values()))?;
        Ok(replace_file(&self.file(UPLOADED)?, json)?)
    }

    pub(crate) fn save_copied<'a>(
        &self,
        copied: impl Iterator<Item = (&'a FileEntry, &'a Path)>,
    ) -> anyhow::Result<()> {
        let (copied, mut hasher) = (Vec::from_iter(copied), DefaultHasher::new());
        for (FileEntry { path, mode, hash, target, .. }, source) in &copied {
            (path.as_str(), mode, hash, target, source.as_os_str()).hash(&mut hasher);
        }
        let digest = hasher.finish().to_string();
        if self.read(LAST_COPIED).is_some_and(|last| last == digest) {
            return Ok(());
        }
        let _ = fs::remove_file(self.file(LAST_COPIED)?);
        let mut file = File::options().create(true).append(true).open(self.file(COPIED)?)?;
        for some in copied.chunks(1000) {
            let lines = some.iter().filter_map(|it| Some(serde_json::to_string(it).ok()? + "\n"));
            file.write_all(lines.collect::<String>().as_bytes())?;
        }
        Ok(fs::write(self.file(LAST_COPIED)?, digest)?)
    }

    pub(crate) fn workdir(&self) -> Option<PathBuf> {
        self.buyer.workdir_of(self.id)
    }

    /// Lists what `cp` has sent, oldest first.
    pub(crate) fn copied(&self) -> Vec<(FileEntry, PathBuf)> {
        let text = self.read(COPIED).unwrap_or_default();
        text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    /// The newest entry sent to each path, or `None` if the work folder was never filled.
    pub(crate) fn sent(&self) -> Option<Manifest> {
        let uploaded: Vec<FileEntry> = serde_json::from_str(&self.read(UPLOADED)?).ok()?;
        let copied = self.copied().into_iter().map(|(entry, _)| entry);
        Some(manifest(uploaded.into_iter().chain(copied)))
    }
}
