//! What a buyer asks to have run.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use gpumart_protocol::{Hidden, Image, Label, Level, Login, Usdc, WorkPath};
use serde::{Deserialize, Serialize};

use crate::{ports::Mapping, selection::Selection};

/// A job. Each field does what the flag of `gpumart run` with its name does, and overrules `file`.
/// Its serialized form holds the job's secrets.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[allow(missing_docs, reason = "the manual describes the flags")]
pub struct JobSpec {
    pub mode: Mode,
    /// A SkyPilot task, an Akash SDL, or a WASI program.
    pub file: Option<PathBuf>,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub secrets: BTreeMap<String, Hidden>,
    pub stdin: Input,
    pub name: Option<Label>,
    pub labels: BTreeMap<Label, Label>,
    /// The most to spend. The default of zero rents nothing.
    pub budget: Usdc,
    /// `--for`.
    pub time: Option<Duration>,
    pub prepay: Option<Duration>,
    pub handoff: Option<PathBuf>,
    pub verify: Option<Level>,
    pub selection: Selection,
    /// `--where`.
    pub query: Option<String>,
    pub memory_mib: Option<u64>,
    pub disk_mib: Option<u64>,
    pub wait: Option<Duration>,
    pub bid: Option<Usdc>,
    /// In Unix seconds.
    pub start: Option<u64>,
    pub checkpoint: Option<CheckpointFolder>,
    pub checkpoint_every: Option<Duration>,
    pub patience: Option<Duration>,
    pub image: Option<Image>,
    pub registry: Option<Login>,
    pub nodes: Option<u32>,
    pub entrypoint: Option<String>,
    pub cwd: Option<String>,
    pub idle: Option<Duration>,
    pub grace: Option<Duration>,
    pub internet: bool,
    pub offline: bool,
    pub no_image_check: bool,
    pub ports: Vec<Mapping>,
    /// Nothing is uploaded unless this or `file` names it.
    pub workdir: Option<PathBuf>,
    pub no_upload: bool,
    pub include: Vec<PathBuf>,
    pub no_ignore: bool,
    pub resume: Option<String>,
    pub out: Option<PathBuf>,
}

/// How far a buyer follows its job.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// To its receipt, with its output and its files, as `run` does.
    #[default]
    Attended,
    /// Until it has started. A process in the background pays for the rest, as for `run -d`.
    Detached,
    /// The same for a container that stays up after its command, as for `rent`.
    Box,
    /// To its receipt, with no output and no files, as `compare` does.
    Trial,
}

/// A job's standard input.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    /// It is empty.
    #[default]
    None,
    /// A file, which is read again if the job moves to another host.
    File(PathBuf),
    /// This process's own, which can be read only once.
    Inherit,
}

/// The part of its work folder that a job resumes with. `None` is all that it has written.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CheckpointFolder(pub Option<WorkPath>);

impl JobSpec {
    pub(crate) fn is_detached(&self) -> bool {
        matches!(self.mode, Mode::Detached | Mode::Box) || self.handoff.is_some()
    }

    pub(crate) fn is_attended(&self) -> bool {
        self.mode == Mode::Attended && self.handoff.is_none()
    }

    pub(crate) fn checkpoint_every(&self) -> Duration {
        self.checkpoint_every.unwrap_or(Duration::from_secs(300))
    }

    pub(crate) fn patience(&self) -> Duration {
        self.patience.unwrap_or(Duration::from_secs(120))
    }
}
