//! Records what was sent to a lease, so that the job's own changes can be identified.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use gpumart_net::replace_file;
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
            fs::write(self.file(WORKDIR)?, text)?;
        }
        let json = serde_json::to_vec(&Vec::from_iter(files.values()))?;
        Ok(replace_file(&self.file(UPLOADED)?, json)?)
    }

    pub(crate) fn save_copied<'a>(
        &self,
        copied: impl Iterator<Item = (&'a FileEntry, &'a Path)>,
    ) -> anyhow::Result<()> {
        let lines = copied.filter_map(|it| Some(serde_json::to_string(&it).ok()? + "\n"));
        let mut file = File::options().create(true).append(true).open(self.file(COPIED)?)?;
        Ok(file.write_all(lines.collect::<String>().as_bytes())?)
    }

    pub(crate) fn workdir(&self) -> Option<PathBuf> {
        self.read(WORKDIR).map(PathBuf::from)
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
