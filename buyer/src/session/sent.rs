//! Records what was sent to a lease, so that the job's own changes can be identified.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use gpumart_protocol::api::FileEntry;

use crate::{
    files::{Manifest, manifest},
    session::Session,
};

/// The manifest of the work folder when the job started.
const UPLOADED: &str = "uploaded.json";
const WORKDIR: &str = "workdir";
/// A line for each entry that `cp` has sent since, with its source.
const COPIED: &str = "copied.jsonl";

impl Session<'_> {
    pub(crate) fn save_uploaded(
        &self,
        files: &Manifest,
        workdir: Option<&Path>,
    ) -> anyhow::Result<()> {
        if let Some(text) = workdir.and_then(Path::to_str) {
            fs::write(self.buyer.file(self.id, WORKDIR)?, text)?;
        }
        let (path, draft) =
            (self.buyer.file(self.id, UPLOADED)?, self.buyer.file(self.id, "draft")?);
        fs::write(&draft, serde_json::to_vec(&Vec::from_iter(files.values()))?)?;
        Ok(fs::rename(draft, path)?)
    }

    pub(crate) fn save_copied<'a>(
        &self,
        copied: impl Iterator<Item = (&'a FileEntry, &'a Path)>,
    ) -> anyhow::Result<()> {
        let lines: String = copied
            .filter_map(|it| serde_json::to_string(&it).ok())
            .map(|line| line + "\n")
            .collect();
        Ok(File::options()
            .create(true)
            .append(true)
            .open(self.buyer.file(self.id, COPIED)?)?
            .write_all(lines.as_bytes())?)
    }

    fn read(&self, kind: &str) -> Option<String> {
        fs::read_to_string(self.buyer.file(self.id, kind).ok()?).ok()
    }

    pub(crate) fn workdir(&self) -> Option<PathBuf> {
        self.read(WORKDIR).map(PathBuf::from)
    }

    /// Lists what `cp` has sent, oldest first.
    pub(crate) fn copied(&self) -> Vec<(FileEntry, PathBuf)> {
        self.read(COPIED)
            .unwrap_or_default()
            .lines()
            .filter_map(|line| serde_json::from_str(line).ok())
            .collect()
    }

    /// The newest entry sent to each path, or `None` if the work folder was never filled.
    pub(crate) fn sent(&self) -> Option<Manifest> {
        let uploaded: Vec<FileEntry> = serde_json::from_str(&self.read(UPLOADED)?).ok()?;
        Some(manifest(
            uploaded.into_iter().chain(self.copied().into_iter().map(|(entry, _)| entry)),
        ))
    }
}
