//! A lease's folder, through which the daemon and the worker speak.
//!
//! They share nothing else, so either can die and the other goes on. Each file has one writer at a
//! time: the daemon writes `status.json` only for a worker that is gone.
//!
//! | file | writer | |
//! |---|---|---|
//! | `spec.json` | daemon | the job without its secrets, its limits and its hardware |
//! | `secrets.json` | daemon | deleted once the worker has read it, or in a cluster, at the end |
//! | `config.json` | daemon | the host's settings when the job was launched |
//! | `paid` | daemon | the seconds that are paid for |
//! | `stdin`, `stdin.end` | daemon | standard input so far, and that there is no more |
//! | `stop` | daemon | the job must stop |
//! | `wake.sock` | worker | a connection has it look for `stop` at once |
//! | `worker.lock` | | locked for as long as the worker lives |
//! | `status.json` | worker | the running time, the units finished, and how the job ended |
//! | `log` | worker | the output, in frames |
//! | `worker.log` | worker | its own standard error, which no buyer sees |
//! | `container` | worker | the engine may have something of this job |
//! | `pods.json`, `offsets.json` | worker | how its pods' job was begun, and how far each one's output is logged |
//! | `agent_socket.sock` | worker | each connection becomes a stream into the container |
//! | `kit/`, `kit.tar` | worker | what the container's first process needs |
//! | `work/` | uploads and the job | the only folder that the job sees |
//! | `drafts/`, `shares/` | daemon | unfinished uploads, and the key of each shared port |
//! | `mounts/` | worker | the uploads that a running container has outside its work folder |
//! | `cpus` | worker | the processors that its container runs on |
//! | `kept.json`, `trimmed` | daemon | what an ended lease takes of the disk, and that some of it was deleted |
//! | `taken` | daemon | the lease that `work/` came from |
//! | `active` | daemon | dated by the last transfer, or work on the GPU |

mod hardware;

use std::{
    collections::BTreeMap,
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
    EndReason, Hidden, Job, LeaseId, Limits, Login, Units, api::Pull, printable,
};
use serde::{Deserialize, Serialize};

pub use self::hardware::{DeviceFile, Hardware, Instance, MAX_CARDS, Place, Span, device_list};

/// The format of the whole folder.
const VERSION: u32 = 1;

/// A job and its limits.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Spec {
    version: u32,
    pub job: Job,
    /// What it is held to.
    pub limits: Limits,
    #[serde(default)]
    pub hardware: Hardware,
}

#[derive(Serialize, Deserialize)]
struct Secrets {
    variables: BTreeMap<String, Hidden>,
    registry: Option<Login>,
}

impl Spec {
    pub fn new(job: Job, limits: Limits, hardware: Hardware) -> Self {
        Self { version: VERSION, job, limits, hardware }
    }
}

/// How a job or a lease ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    pub reason: EndReason,
    pub exit_code: Option<i32>,
    pub detail: Option<String>,
    /// Whether the job never had working hardware, so that the time that it ran is worth nothing.
    #[serde(default)]
    pub is_void: bool,
}

impl Outcome {
    pub fn because(reason: EndReason, detail: &str) -> Self {
        Self { detail: Some(printable(detail)), ..reason.into() }
    }
}

impl From<EndReason> for Outcome {
    fn from(reason: EndReason) -> Self {
        Self { reason, exit_code: None, detail: None, is_void: false }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Status {
    pub pid: i32,
    /// By the worker's monotonic clock, from the job's first instruction.
    pub ran_ms: Option<u64>,
    pub outcome: Option<Outcome>,
    pub pull: Option<Pull>,
    pub units: Option<Units>,
    /// What the job had on disk at the last measure.
    #[serde(default)]
    pub disk_bytes: u64,
}

/// How long to wait for more of a file that has not grown `since` then. A quiet job costs little.
pub fn poll_pause(since: Instant) -> Duration {
    (since.elapsed() / 20).clamp(Duration::from_millis(10), Duration::from_millis(500))
}

#[derive(Debug, Clone)]
pub struct JobFolder(DataFolder);

impl std::ops::Deref for JobFolder {
    type Target = DataFolder;

    fn deref(&self) -> &DataFolder {
        &self.0
    }
}

impl JobFolder {
    /// The folder at this path.
    pub fn at(path: PathBuf) -> Self {
        Self(DataFolder(path))
    }

    /// A lease's folder in the folder of all leases.
    pub fn of(leases: &Path, id: LeaseId) -> Self {
        Self::at(leases.join(id.to_string()))
    }

    pub fn stdin(&self) -> PathBuf {
        self.join("stdin")
    }

    pub fn stdin_end(&self) -> PathBuf {
        self.join("stdin.end")
    }

    pub fn container(&self) -> PathBuf {
        self.join("container")
    }

    pub fn agent_socket(&self) -> PathBuf {
        self.join("door.sock")
    }

    pub fn wake(&self) -> PathBuf {
        self.join("wake.sock")
    }

    pub fn shares(&self) -> PathBuf {
        self.join("shares")
    }

    pub fn taken(&self) -> PathBuf {
        self.join("taken")
    }

    pub fn mounts(&self) -> PathBuf {
        self.join("mounts")
    }

    pub fn secrets(&self) -> PathBuf {
        self.join("secrets.json")
    }

    /// The lease's id.
    pub(crate) fn name(&self) -> String {
        self.path().file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// A job can nest folders deeper than the standard library's recursion survives.
    pub async fn remove(&self) {
        match tokio::process::Command::new("rm").arg("-rf").arg(self.path()).status().await {
            Ok(status) if status.success() => {}
            failed => tracing::warn!("cannot delete {}: {failed:?}", self.path().display()),
        }
    }

    pub fn spec(&self) -> anyhow::Result<Spec> {
        let spec: Spec = serde_json::from_slice(&fs::read(self.join("spec.json"))?)?;
        ensure!(spec.version == VERSION, "the job has version {}, not {VERSION}", spec.version);
        Ok(spec)
    }

    /// Edits the spec, one editor at a time. It is written only if `edit` succeeds.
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

    /// Puts a job's secrets back into it, and takes them off the disk unless a later worker may need them.
    pub(crate) fn take_secrets(&self, job: &mut Job, keep: bool) -> io::Result<()> {
        let Some(Secrets { variables, registry }) = self.read("secrets.json") else {
            return Ok(());
        };
        (job.secrets, job.registry) = (variables, registry);
        if keep { Ok(()) } else { fs::remove_file(self.secrets()) }
    }

    /// If we cannot tell, as when we are out of file descriptors, it counts as alive.
    pub fn worker_lives(&self) -> bool {
        match File::open(self.join("worker.lock")) {
            Ok(lock) => lock.try_lock().is_err(),
            Err(error) => error.kind() != io::ErrorKind::NotFound,
        }
    }

    pub fn status(&self) -> Status {
        self.read("status.json").unwrap_or_default()
    }

    pub fn write_status(&self, status: &Status) -> io::Result<()> {
        self.replace("status.json", status)
    }

    pub fn stop_requested(&self) -> bool {
        self.join("stop").exists()
    }

    pub(crate) fn paid_seconds(&self) -> Option<u64> {
        self.read("paid")
    }

    pub fn read<T: serde::de::DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_slice(&fs::read(self.join(name)).ok()?).ok()
    }

    /// A reader sees the old content or the new, and never a part.
    pub fn replace(&self, name: &str, value: &impl Serialize) -> io::Result<()> {
        let draft = self.join(&format!("{name}.draft"));
        fs::write(&draft, serde_json::to_vec(value)?)?;
        fs::rename(draft, self.join(name))
    }
}

/// Standard input, which waits at the end of what has arrived until the buyer says that is all.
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

/// A job's variables, with its secrets.
pub(crate) fn job_variables(job: &Job) -> impl Iterator<Item = (&String, &String)> {
    let plain = job.env.iter().filter(|(name, _)| !job.secrets.contains_key(*name));
    plain.chain(job.secrets.iter().map(|(name, secret)| (name, &secret.0)))
}
