//! The volumes that a job names, and where each is mounted.

use anyhow::{Context, ensure};
use gpumart_protocol::{Job, Label, WorkPath, parse_mib, printable};
use serde::{Deserialize, Serialize};

use crate::JobFile;

/// Where a volume is mounted if SkyPilot's start script then links it to its place.
const LINKED: &str = "/mnt/gpumart-volumes";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeMount {
    pub name: String,
    /// Its path in the container.
    pub path: String,
    /// The least size that it must have.
    pub size_mib: Option<u64>,
}

/// Reads a volume's name, which must also serve in `cp NAME:PATH` and in a path.
pub fn volume_name(text: &str) -> anyhow::Result<Label> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let is_name =
        text.starts_with(|c: char| c.is_ascii_alphanumeric()) && text.chars().all(is_plain);
    let name = text.parse().ok().filter(|_| is_name);
    name.with_context(|| {
        format!("`{}` cannot name a volume: use letters, digits, `-`, `_` and `.`", printable(text))
    })
}

impl VolumeMount {
    /// Chooses its mount. A place that only the start script can make is added to that `command`.
    pub(crate) fn place(&mut self, command: Option<&mut Vec<String>>) -> anyhow::Result<()> {
        volume_name(&self.name)?;
        self.path = self.path.trim_end_matches('/').into();
        ensure!(
            !["", "/etc"].contains(&&*self.path),
            "a volume needs a path other than / and /etc"
        );
        let is_in =
            |folder: &str| self.path.strip_prefix(folder).is_some_and(|it| it.starts_with('/'));
        if let Some(command) =
            command.filter(|_| !is_in("") || is_in(Job::WORK_FOLDER) || is_in(Job::SKY_WORKDIR))
        {
            let target = std::mem::replace(&mut self.path, format!("{LINKED}/{}", self.name));
            command.extend([format!("{}/", self.path), target]);
        }
        Ok(())
    }

    /// Takes the place of one of the `file_mounts`, which was to be uploaded.
    pub fn replace(&mut self, upload: &WorkPath, job: &mut Job) -> anyhow::Result<()> {
        job.mounts.retain(|_, it| it != upload);
        let source = format!("{}/{upload}", Job::WORK_FOLDER);
        if let Some(at) = job.command.iter().rposition(|it| it.trim_end_matches('/') == source) {
            job.command.drain(at..job.command.len().min(at + 2));
        }
        self.place(Some(&mut job.command))
    }
}

impl JobFile {
    /// Adds the volume of `--volume NAME:PATH[:SIZE]`. Call it before [`Self::fill`].
    pub fn add_volume(&mut self, typed: &str) -> anyhow::Result<()> {
        let mut parts = typed.trim().splitn(3, ':');
        let (name, path) = parts.next().zip(parts.next()).context("--volume takes NAME:/PATH")?;
        ensure!(
            !name.starts_with(['/', '.', '~']),
            "--volume takes a volume's name; a folder is uploaded with --workdir"
        );
        let size_mib =
            parts.next().map(parse_mib).transpose().context("--volume takes NAME:/PATH[:SIZE]")?;
        self.volumes.retain(|it| it.path != path);
        self.volumes.push(VolumeMount { name: name.into(), path: path.into(), size_mib });
        Ok(())
    }
}
