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
};

use anyhow::ensure;
use gpumart_protocol::{EndReason, Job, LeaseId, Limits, printable};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

/// The format of the whole folder.
const VERSION: u32 = 1;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Spec {
    version: u32,
    pub(crate) job: Job,
    pub(crate) limits: Limits,
}

impl Spec {
    pub(crate) fn new(job: Job, limits: Limits) -> Self {
        Self { version: VERSION, job, limits }
    }
}

/// How a job or a lease ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Outcome {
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

    pub(crate) async fn create(&self, spec: Spec) -> io::Result<()> {
        let folder = self.clone();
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

    /// Starts the worker in a process group of its own, out of reach of the daemon's Ctrl-C.
    pub(crate) fn launch(&self, worker: &Path) -> io::Result<()> {
        // The worker inherits the lock as its standard input, so it is held with no gap.
        let lock = File::create(self.0.join("worker.lock"))?;
        lock.try_lock()?;
        let mut command = tokio::process::Command::new(worker);
        command.arg("worker").arg(&self.0).env_clear().current_dir("/").process_group(0);
        command.stdin(lock).stdout(Stdio::null()).stderr(File::create(self.0.join("worker.log"))?);
        command.spawn().map(drop)
    }

    /// The job's running time if it has started, and its outcome once the worker is gone.
    pub(crate) fn observe(&self) -> (Option<u64>, Option<Outcome>) {
        // The lock is looked at first: a worker's last status is written before it lets go.
        let (alive, status) = (self.worker_lives(), self.status());
        let lost = || Outcome::because(EndReason::ProviderFailed, "the job's worker died");
        (status.ran_ms, (!alive).then(|| status.outcome.unwrap_or_else(lost)))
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

    pub(crate) fn request_stop(&self) -> io::Result<()> {
        File::create(self.0.join("stop")).map(drop)
    }

    pub(crate) fn stop_requested(&self) -> bool {
        self.0.join("stop").exists()
    }

    /// While the lock is held, the id in the status is still the worker's.
    pub(crate) fn kill(&self) {
        if let Some(pid) = Pid::from_raw(self.status().pid).filter(|_| self.worker_lives()) {
            let _ = kill_process(pid, Signal::KILL);
        }
    }

    pub(crate) fn note_paid(&self, seconds: u64) -> io::Result<()> {
        self.replace("paid", &seconds)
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
