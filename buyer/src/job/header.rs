//! What the ledger keeps of a job's submission, and where the job's outputs go.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use gpumart_jobs::{JobState, Rules};
use gpumart_protocol::{Label, LeaseId};
use serde::{Deserialize, Serialize};

use crate::{
    spec::is_in_bucket,
    sweep::{self, Axis},
};

/// The default folder for outputs, which has a subfolder for each job.
pub const DEFAULT_OUT: &str = "gpumart-out";

/// It holds no secret, and no variable but a sweep's.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Header {
    pub(crate) rules: Rules,
    pub(crate) labels: BTreeMap<Label, Label>,
    /// The hardware that was asked for, in words.
    pub(crate) hardware: String,
    /// An absolute path, or `None` if no outputs are saved unasked.
    pub(crate) out: Option<Out>,
    /// The patterns of `--outputs`.
    #[serde(default)]
    pub(crate) outputs: Vec<String>,
    /// The folder of a sweep's logs, if its outputs go to a bucket.
    pub(crate) logs: Option<PathBuf>,
    /// The place in a bucket for its checkpoint.
    pub(crate) checkpoint_to: Option<String>,
    pub(crate) each: Vec<Axis>,
    /// The folder name of each step of a pipeline.
    pub(crate) steps: Vec<String>,
    /// The address of a service.
    pub(crate) listen: Option<SocketAddr>,
    /// How long a provider may be silent, if not for as long as a restart may take.
    pub(crate) patience_s: Option<u64>,
    /// Whether it has standard input, and whether that is a pipe, which only its command can read.
    pub(crate) has_input: bool,
    pub(crate) has_pipe: bool,
    pub(crate) is_detached: bool,
    /// Whether it was made for a lease that had no job, as one from a handoff file has none.
    pub(crate) is_adopted: bool,
    /// The absolute path of its [tie](crate::JobSpec::tie).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) tie: Option<PathBuf>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Out {
    /// The folder itself.
    Folder(PathBuf),
    /// The folder in which the job gets one of its own.
    Parent(PathBuf),
}

impl Out {
    pub(super) fn absolute(&self) -> std::io::Result<Self> {
        Ok(match self {
            Self::Folder(path) => Self::Folder(absolute(path)?),
            Self::Parent(path) => Self::Parent(std::path::absolute(path)?),
        })
    }

    /// A job's own folder is named after its first lease, or after the job if it has many tasks.
    pub(super) fn of(&self, job: &str, state: &JobState) -> Option<PathBuf> {
        match self {
            Self::Folder(path) => Some(path.clone()),
            Self::Parent(path) if has_tasks(&state.rules) => Some(path.join(job)),
            Self::Parent(path) => Some(path.join(state.opened().next()?.id.to_string())),
        }
    }
}

/// Makes a folder for outputs absolute, unless it is in a bucket.
pub(super) fn absolute(out: &Path) -> std::io::Result<PathBuf> {
    if is_in_bucket(out) { Ok(out.into()) } else { std::path::absolute(out) }
}

/// Whether a job is a sweep or a pipeline.
pub(super) fn has_tasks(rules: &Rules) -> bool {
    rules.sweep.is_some() || rules.steps.len() > 1
}

impl Header {
    pub(super) fn task_name(&self, task: u32) -> String {
        match self.rules.sweep {
            Some(_) => sweep::name(&self.each, task),
            None => self.steps.get(task as usize).cloned().unwrap_or_default(),
        }
    }

    /// The folder of one task's outputs, given the job's.
    pub(super) fn task_out(&self, out: &Path, task: u32) -> PathBuf {
        if has_tasks(&self.rules) { out.join(self.task_name(task)) } else { out.to_owned() }
    }

    /// The file with the output of a sweep's task. A run that was `cut` short, or is followed by
    /// another, has a file of its own, named after its lease and its number there.
    pub(super) fn task_log(&self, out: &Path, task: u32, cut: Option<(LeaseId, u64)>) -> PathBuf {
        let run = cut.map(|(lease, number)| format!(".{lease}-{number}")).unwrap_or_default();
        self.log_folder(out).join(format!("{}{run}.log", self.task_name(task)))
    }

    pub(super) fn log_folder<'a>(&'a self, out: &'a Path) -> &'a Path {
        self.logs.as_deref().unwrap_or(out)
    }
}
