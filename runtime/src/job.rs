//! A lease's folder, through which the daemon and the worker communicate.
//!
//! They share nothing else, so either can die and the other goes on. Each file has one writer at a
//! time: the daemon writes `status.json` only for a worker that is gone.
//!
//! | file | writer | |
//! |---|---|---|
//! | `spec.json` | daemon | the job without its secrets, its limits and its hardware |
//! | `secrets.json` | daemon | deleted once the worker has read it, or in a cluster, at the end |
//! | `site.json` | daemon | the host's settings when the job was launched |
//! | `paid` | daemon | the seconds that are paid for |
//! | `stdin`, `stdin.end` | daemon | standard input so far, and its EOF marker |
//! | `stop` | daemon | the job must stop |
//! | `wake.sock` | worker | a connection makes it check `stop` at once |
//! | `worker.lock` | | locked for as long as the worker lives |
//! | `status.json` | worker | the running time, the units finished, and how the job ended |
//! | `log` | worker | the output, in frames |
//! | `worker.log` | worker | its own standard error, which no buyer sees |
//! | `container` | worker | the engine or cluster may still hold resources of this job |
//! | `pods.json`, `offsets.json` | worker | how its pods were started, and their log offsets |
//! | `door.sock` | worker | each connection becomes a stream into the container |
//! | `kit/`, `kit.tar` | worker | the agent bundle |
//! | `work/` | uploads and the job | the only folder that the job sees |
//! | `drafts/`, `shares/` | daemon | unfinished uploads, and the key of each shared port |
//! | `mounts/` | worker | the uploads that a running container has outside its work folder |
//! | `cpus` | worker | the processors that its container runs on |
//! | `kept.json`, `trimmed` | daemon | an ended lease's disk use, and whether files were deleted |
//! | `taken` | daemon | the lease that `work/` came from |
//! | `active` | daemon | its mtime is the last transfer or GPU activity |

mod hardware;
mod volume;

use std::{
    collections::BTreeMap,
    fmt::Display,
    fs::{self, File},
    io::{self, Seek, SeekFrom},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::ensure;
use gpumart_guest::DataFolder;
use gpumart_protocol::{
    EndReason, Hidden, Job, LeaseId, Limits, Login, Units,
    api::{Pull, TaskRequest, TaskStatus},
    printable,
};
use serde::{Deserialize, Serialize};

pub use self::{
    hardware::{DeviceFile, Hardware, Instance, MAX_CARDS, Place, Span, device_list},
    volume::Attached,
};

const VERSION: u32 = 1;

/// A job and its limits.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Spec {
    version: u32,
    /// The buyer's job.
    pub job: Job,
    /// The limits that are enforced on it.
    pub limits: Limits,
    /// The devices and CPU share that it has.
    #[serde(default)]
    pub hardware: Hardware,
    /// Whether it is a volume, and so has no job to run.
    #[serde(default)]
    pub is_volume: bool,
    /// The volumes that its job uses.
    #[serde(default)]
    pub volumes: Vec<Attached>,
}

#[derive(Serialize, Deserialize)]
struct Secrets {
    variables: BTreeMap<String, Hidden>,
    registry: Option<Login>,
}

impl Spec {
    /// Creates a spec in the current format version.
    pub fn new(job: Job, limits: Limits, hardware: Hardware) -> Self {
        Self { version: VERSION, job, limits, hardware, is_volume: false, volumes: Vec::new() }
    }
}

/// How a job or a lease ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    /// Why it ended.
    pub reason: EndReason,
    /// The exit code, if the job has one.
    pub exit_code: Option<i32>,
    /// A message for the buyer.
    pub detail: Option<String>,
    /// Whether the job never had working hardware, so that its running time is not billed.
    #[serde(default)]
    pub is_void: bool,
}

impl Outcome {
    /// Creates an outcome with a message, which is made safe to print.
    pub fn because(reason: EndReason, detail: &str) -> Self {
        Self { detail: Some(printable(detail)), ..reason.into() }
    }

    pub(crate) fn exited(code: i32) -> Self {
        Self { exit_code: Some(code), ..EndReason::Exited.into() }
    }

    pub(crate) fn bad_program(why: impl Display) -> Self {
        Self::because(EndReason::BadProgram, &format!("{why:#}"))
    }

    pub(crate) fn provider_failed(why: &str) -> Self {
        Self::because(EndReason::ProviderFailed, why)
    }
}

impl From<EndReason> for Outcome {
    fn from(reason: EndReason) -> Self {
        Self { reason, exit_code: None, detail: None, is_void: false }
    }
}

/// The worker's latest report, kept in `status.json`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Status {
    /// The worker's process id.
    pub pid: i32,
    /// The running time since the job's first instruction, by the worker's monotonic clock.
    pub ran_ms: Option<u64>,
    /// How the job ended, once it has.
    pub outcome: Option<Outcome>,
    /// The progress of the image pull, during one.
    pub pull: Option<Pull>,
    /// The units that the job last reported as finished.
    pub units: Option<Units>,
    /// The job's disk use at the last measurement.
    #[serde(default)]
    pub disk_bytes: u64,
}

/// The pause before polling a file that last grew at `since`. It grows while the job is quiet.
pub fn poll_pause(since: Instant) -> Duration {
    (since.elapsed() / 20).clamp(Duration::from_millis(10), Duration::from_millis(500))
}

/// A lease's folder on its host.
#[derive(Debug, Clone, derive_more::Deref)]
pub struct JobFolder(DataFolder);

impl JobFolder {
    /// The folder at this path.
    pub fn at(path: PathBuf) -> Self {
        Self(DataFolder(path))
    }

    /// A lease's folder in the folder of all leases.
    pub fn of(leases: &Path, id: LeaseId) -> Self {
        Self::at(leases.join(id.to_string()))
    }

    /// The standard input received so far.
    pub fn stdin(&self) -> PathBuf {
        self.join("stdin")
    }

    /// Exists once standard input is complete.
    pub fn stdin_end(&self) -> PathBuf {
        self.join("stdin.end")
    }

    /// Exists while the engine or cluster may hold resources of this job.
    pub fn container(&self) -> PathBuf {
        self.join("container")
    }

    /// The socket that leads into the container.
    pub fn agent_socket(&self) -> PathBuf {
        self.join("door.sock")
    }

    /// The socket that wakes the worker.
    pub fn wake(&self) -> PathBuf {
        self.join("wake.sock")
    }

    /// The folder with the key of each shared port.
    pub fn shares(&self) -> PathBuf {
        self.join("shares")
    }

    /// The file that names the lease whose work folder this one took over.
    pub fn taken(&self) -> PathBuf {
        self.join("taken")
    }

    /// The folder of uploads that are mounted outside the work folder.
    pub fn mounts(&self) -> PathBuf {
        self.join("mounts")
    }

    /// The file with the job's secrets.
    pub fn secrets(&self) -> PathBuf {
        self.join("secrets.json")
    }

    /// Exists once the buyer has saved the job's outputs.
    pub fn fetched(&self) -> PathBuf {
        self.join("fetched")
    }

    /// The time since the last transfer of a file.
    pub(crate) fn since_transfer(&self) -> Option<Duration> {
        fs::metadata(self.active()).ok()?.modified().ok()?.elapsed().ok()
    }

    /// The newest task that the buyer has sent.
    pub fn task(&self) -> Option<TaskRequest> {
        self.read("task.json")
    }

    /// Gives the worker its next task.
    pub fn put_task(&self, task: &TaskRequest) -> io::Result<()> {
        self.replace("task.json", task)
    }

    /// The newest task that the worker has started.
    pub fn task_status(&self) -> TaskStatus {
        self.read("task-status.json").unwrap_or_default()
    }

    pub(crate) fn put_task_status(&self, status: &TaskStatus) -> io::Result<()> {
        self.replace("task-status.json", status)
    }

    /// The lease's id.
    pub(crate) fn name(&self) -> String {
        self.path().file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// Deletes the folder with `rm`, since deep nesting would overflow std's recursive removal.
    pub async fn remove(&self) {
        match tokio::process::Command::new("rm").arg("-rf").arg(self.path()).status().await {
            Ok(status) if status.success() => {}
            failed => tracing::warn!("cannot delete {}: {failed:?}", self.path().display()),
        }
    }

    /// Reads the spec, and checks its format version.
    pub fn spec(&self) -> anyhow::Result<Spec> {
        let spec: Spec = serde_json::from_slice(&fs::read(self.join("spec.json"))?)?;
        ensure!(spec.version == VERSION, "the job has version {}, not {VERSION}", spec.version);
        Ok(spec)
    }

    /// Edits the spec under a lock. It is written only if `edit` succeeds.
    pub fn change_spec<E>(
        &self,
        edit: impl FnOnce(&mut Spec) -> Result<(), E>,
    ) -> io::Result<Result<(), E>> {
        let turn = File::open(self.path())?;
        turn.lock()?;
        let mut spec = self.spec().map_err(io::Error::other)?;
        match edit(&mut spec) {
            Ok(()) => self.replace("spec.json", &spec).map(Ok),
            refused => Ok(refused),
        }
    }

    /// Moves a job's secrets into a file that only its owner can read.
    pub fn put_secrets(&self, job: &mut Job) -> io::Result<()> {
        let (variables, registry) = (std::mem::take(&mut job.secrets), job.registry.take());
        if variables.is_empty() && registry.is_none() {
            return Ok(());
        }
        let secrets = serde_json::to_vec(&Secrets { variables, registry })?;
        gpumart_payments::write_private(&self.secrets(), &secrets)
    }

    /// Restores a job's secrets, and deletes their file unless `keep` is set.
    pub(crate) fn take_secrets(&self, job: &mut Job, keep: bool) -> io::Result<()> {
        let Some(Secrets { variables, registry }) = self.read("secrets.json") else {
            return Ok(());
        };
        (job.secrets, job.registry) = (variables, registry);
        if keep { Ok(()) } else { fs::remove_file(self.secrets()) }
    }

    /// Whether the worker holds its lock. If we cannot tell, as with no free descriptors, it does.
    pub fn worker_lives(&self) -> bool {
        match File::open(self.join("worker.lock")) {
            Ok(lock) => lock.try_lock().is_err(),
            Err(error) => error.kind() != io::ErrorKind::NotFound,
        }
    }

    /// Reads the worker's status, or returns the default if there is none.
    pub fn status(&self) -> Status {
        self.read("status.json").unwrap_or_default()
    }

    /// Replaces the status atomically.
    pub fn write_status(&self, status: &Status) -> io::Result<()> {
        self.replace("status.json", status)
    }

    /// Whether the daemon has asked the job to stop.
    pub fn stop_requested(&self) -> bool {
        self.join("stop").exists()
    }

    /// The job's time limit, if its buyer has raised that.
    pub fn raised_limit_s(&self) -> Option<u64> {
        self.read("limit")
    }

    pub(crate) fn paid_seconds(&self) -> Option<u64> {
        self.read("paid")
    }

    /// Reads a JSON file, or returns `None` if it is missing or invalid.
    pub fn read<T: serde::de::DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_slice(&fs::read(self.join(name)).ok()?).ok()
    }

    /// Replaces a JSON file atomically.
    pub fn replace(&self, name: &str, value: &impl Serialize) -> io::Result<()> {
        gpumart_net::replace_file(&self.join(name), serde_json::to_vec(value)?)
    }
}

/// Returns a pipe that follows the `stdin` file from `offset`, until the buyer ends the input.
pub(super) fn job_input(folder: &JobFolder, offset: u64) -> io::Result<OwnedFd> {
    let (mut arrived, end) = (File::open(folder.stdin())?, folder.stdin_end());
    arrived.seek(SeekFrom::Start(offset))?;
    let (reader, mut writer) = io::pipe()?;
    thread::spawn(move || {
        let mut grown = Instant::now();
        loop {
            let complete = end.exists();
            match io::copy(&mut arrived, &mut writer) {
                Ok(0) if !complete => {}
                Ok(_) if !complete => grown = Instant::now(),
                _ => return,
            }
            thread::sleep(poll_pause(grown));
        }
    });
    Ok(reader.into())
}

pub(crate) fn job_variables(job: &Job) -> impl Iterator<Item = (&String, &String)> {
    let plain = job.env.iter().filter(|(name, _)| !job.secrets.contains_key(*name));
    plain.chain(job.secrets.iter().map(|(name, secret)| (name, &secret.0)))
}
