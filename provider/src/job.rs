//! A lease's folder, through which the daemon and the worker speak.
//!
//! They share nothing else, so either can die and the other goes on. Each file has one writer.
//!
//! | file | writer | |
//! |---|---|---|
//! | `spec.json` | daemon | the job and its limits |
//! | `paid` | daemon | the seconds that are paid for |
//! | `stdin`, `stdin.end` | daemon | standard input so far, and that there is no more |
//! | `stop` | daemon | the job must stop |
//! | `worker.lock` | | locked for as long as the worker lives |
//! | `status.json` | worker | the running time, and how the job ended |
//! | `log` | worker | the output, in frames |
//! | `work/` | uploads, then the job | the only folder that the job sees |

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    process::Stdio,
    sync::Arc,
};

use anyhow::ensure;
use gpumart_protocol::{EndReason, Job, LeaseId, Limits, printable};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

use crate::lease;

/// The format of the whole folder.
const VERSION: u32 = 1;

/// A job and its limits.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Spec {
    version: u32,
    pub(crate) job: Job,
    /// What it is held to.
    pub limits: Limits,
}

impl Spec {
    pub(crate) fn new(job: Job, limits: Limits) -> Self {
        Self { version: VERSION, job, limits }
    }
}

/// How a job or a lease ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    pub(crate) reason: EndReason,
    pub(crate) exit_code: Option<i32>,
    pub(crate) detail: Option<String>,
}

impl Outcome {
    pub(crate) fn because(reason: EndReason, detail: &str) -> Self {
        Self { reason, exit_code: None, detail: Some(printable(detail)) }
    }
}

impl From<EndReason> for Outcome {
    fn from(reason: EndReason) -> Self {
        Self { reason, exit_code: None, detail: None }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Status {
    pub(crate) pid: i32,
    /// By the worker's monotonic clock, from the job's first instruction.
    pub(crate) ran_ms: Option<u64>,
    pub(crate) outcome: Option<Outcome>,
}

#[derive(Debug, Clone)]
pub(crate) struct JobFolder(pub(crate) PathBuf);

impl JobFolder {
    pub(crate) fn of(leases: &Path, id: LeaseId) -> Self {
        Self(leases.join(id.to_string()))
    }

    pub(crate) fn work(&self) -> PathBuf {
        self.0.join("work")
    }

    pub(crate) fn log(&self) -> PathBuf {
        self.0.join("log")
    }

    pub(crate) fn stdin(&self) -> PathBuf {
        self.0.join("stdin")
    }

    pub(crate) fn stdin_end(&self) -> PathBuf {
        self.0.join("stdin.end")
    }

    pub(crate) async fn remove(&self) {
        if let Err(error) = tokio::fs::remove_dir_all(&self.0).await {
            tracing::warn!("cannot delete {}: {error}", self.0.display());
        }
    }

    pub(crate) fn spec(&self) -> anyhow::Result<Spec> {
        let spec: Spec = serde_json::from_slice(&fs::read(self.0.join("spec.json"))?)?;
        ensure!(spec.version == VERSION, "the job has version {}, not {VERSION}", spec.version);
        Ok(spec)
    }

    /// If we cannot tell, as when we are out of file descriptors, it counts as alive.
    fn worker_lives(&self) -> bool {
        match File::open(self.0.join("worker.lock")) {
            Ok(lock) => lock.try_lock().is_err(),
            Err(error) => error.kind() != io::ErrorKind::NotFound,
        }
    }

    fn status(&self) -> Status {
        self.read("status.json").unwrap_or_default()
    }

    pub(crate) fn write_status(&self, status: &Status) -> io::Result<()> {
        self.replace("status.json", status)
    }

    pub(crate) fn stop_requested(&self) -> bool {
        self.0.join("stop").exists()
    }

    pub(crate) fn paid_seconds(&self) -> Option<u64> {
        self.read("paid")
    }

    fn read<T: serde::de::DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_slice(&fs::read(self.0.join(name)).ok()?).ok()
    }

    /// A reader sees the old content or the new, and never a part.
    fn replace(&self, name: &str, value: &impl Serialize) -> io::Result<()> {
        let draft = self.0.join(format!("{name}.draft"));
        fs::write(&draft, serde_json::to_vec(value)?)?;
        fs::rename(draft, self.0.join(name))
    }
}

/// A job as the daemon runs it.
#[derive(Debug, Clone)]
pub(crate) struct WorkerJob {
    pub(crate) folder: JobFolder,
    pub(crate) worker: Arc<PathBuf>,
}

impl lease::Job for WorkerJob {
    async fn create(&self, spec: Spec) -> io::Result<()> {
        let folder = self.folder.clone();
        let create = move || {
            fs::create_dir_all(folder.work())?;
            File::create(folder.log())?;
            File::create(folder.stdin())?;
            if !spec.job.stdin {
                File::create(folder.stdin_end())?;
            }
            folder.replace("spec.json", &spec)
        };
        tokio::task::spawn_blocking(create).await?
    }

    /// Starts the worker in a process group of its own, out of reach of the daemon's Ctrl-C.
    fn launch(&self) -> io::Result<()> {
        // The worker inherits the lock as its standard input, so it is held with no gap.
        let lock = File::create(self.folder.0.join("worker.lock"))?;
        lock.try_lock()?;
        let mut command = tokio::process::Command::new(&*self.worker);
        command.arg("worker").arg(&self.folder.0).env_clear().current_dir("/").process_group(0);
        command
            .stdin(lock)
            .stdout(Stdio::null())
            .stderr(File::create(self.folder.0.join("worker.log"))?);
        command.spawn().map(drop)
    }

    fn observe(&self) -> (Option<u64>, Option<Outcome>) {
        // The lock is looked at first: a worker's last status is written before it lets go.
        let (alive, status) = (self.folder.worker_lives(), self.folder.status());
        let lost = || Outcome::because(EndReason::ProviderFailed, "the job's worker died");
        (status.ran_ms, (!alive).then(|| status.outcome.unwrap_or_else(lost)))
    }

    fn request_stop(&self) -> io::Result<()> {
        File::create(self.folder.0.join("stop")).map(drop)
    }

    /// While the lock is held, the id in the status is still the worker's.
    fn kill(&self) {
        if let Some(pid) =
            Pid::from_raw(self.folder.status().pid).filter(|_| self.folder.worker_lives())
        {
            let _ = kill_process(pid, Signal::KILL);
        }
    }

    fn note_paid(&self, seconds: u64) -> io::Result<()> {
        self.folder.replace("paid", &seconds)
    }
}
