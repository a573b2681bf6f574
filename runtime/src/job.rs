//! A lease's folder, through which the daemon and the worker speak.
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
//! | `stdin`, `stdin.end` | daemon | standard input so far, and that there is no more |
//! | `stop` | daemon | the job must stop |
//! | `wake.sock` | worker | a connection has it look for `stop` at once |
//! | `worker.lock` | | locked for as long as the worker lives |
//! | `status.json` | worker | the running time, the units finished, and how the job ended |
//! | `log` | worker | the output, in frames |
//! | `worker.log` | worker | its own standard error, which no buyer sees |
//! | `container` | worker | the engine may have something of this job |
//! | `pods.json`, `offsets.json` | worker | how its pods' job was begun, and how far each one's output is logged |
//! | `door.sock` | worker | each connection becomes a stream into the container |
//! | `kit/`, `kit.tar` | worker | what the container's first process needs |
//! | `work/` | uploads and the job | the only folder that the job sees |
//! | `drafts/`, `shares/` | daemon | unfinished uploads, and the key of each shared port |
//! | `mounts/` | worker | the uploads that a running container has outside its work folder |
//! | `cpus` | worker | the processors that its container runs on |
//! | `kept.json`, `trimmed` | daemon | what an ended lease takes of the disk, and that some of it was deleted |
//! | `taken` | daemon | the lease that `work/` came from |
//! | `active` | daemon | dated by the last transfer, or work on the GPU |

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::ensure;
use gpumart_protocol::{
    EndReason, Hidden, Job, Label, LeaseId, Limits, Login, PeerKey, Units, api::Pull, printable,
};
use serde::{Deserialize, Serialize};

use crate::{rack::Instance, stock::Place, workdir::Bounds};

/// The format of the whole folder.
const VERSION: u32 = 1;

/// A job and its limits.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Spec {
    version: u32,
    pub(crate) job: Job,
    /// What it is held to.
    pub limits: Limits,
    #[serde(default)]
    pub(crate) hardware: Hardware,
}

/// What a lease has of its host.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Hardware {
    /// As the terms name them.
    pub(crate) devices: Vec<Label>,
    /// How many of them each of its pods has.
    #[serde(default)]
    pub(crate) per_node: Option<usize>,
    /// Of each.
    pub(crate) vram_mib: u64,
    pub(crate) cpu_millis: u32,
    /// Whose it is.
    #[serde(default)]
    pub(crate) provider: Option<PeerKey>,
    /// The place and the profile, if it is a slice.
    #[serde(default)]
    pub(crate) slice: Option<(Place, Label)>,
    /// What was made there, on a real card.
    #[serde(default)]
    pub(crate) instance: Option<Instance>,
}

impl Hardware {
    pub(crate) fn is_simulated(&self) -> bool {
        self.devices.iter().any(|device| device.starts_with("GPU-simulated"))
    }

    /// The devices' UUIDs, as CUDA knows them.
    pub(crate) fn cuda_devices(&self) -> Vec<Label> {
        self.instance.as_ref().map_or_else(|| self.devices.clone(), |it| vec![it.uuid.clone()])
    }
}

/// Devices as a variable lists them.
pub(crate) fn device_list(devices: &[Label]) -> String {
    devices.iter().map(|device| &**device).collect::<Vec<_>>().join(",")
}

#[derive(Serialize, Deserialize)]
struct Secrets {
    variables: BTreeMap<String, Hidden>,
    registry: Option<Login>,
}

impl Spec {
    pub(crate) fn new(job: Job, limits: Limits, hardware: Hardware) -> Self {
        Self { version: VERSION, job, limits, hardware }
    }

    pub(crate) fn bounds(&self) -> Bounds {
        if self.job.image.is_some() { Bounds::CONTAINER } else { Bounds::WASI }
    }
}

/// How a job or a lease ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    pub(crate) reason: EndReason,
    pub(crate) exit_code: Option<i32>,
    pub(crate) detail: Option<String>,
    /// Whether the job never had working hardware, so that the time that it ran is worth nothing.
    #[serde(default)]
    pub(crate) is_void: bool,
}

impl Outcome {
    pub(crate) fn because(reason: EndReason, detail: &str) -> Self {
        Self { detail: Some(printable(detail)), ..reason.into() }
    }
}

impl From<EndReason> for Outcome {
    fn from(reason: EndReason) -> Self {
        Self { reason, exit_code: None, detail: None, is_void: false }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Status {
    pub(crate) pid: i32,
    /// By the worker's monotonic clock, from the job's first instruction.
    pub(crate) ran_ms: Option<u64>,
    pub(crate) outcome: Option<Outcome>,
    #[serde(default)]
    pub(crate) pull: Option<Pull>,
    #[serde(default)]
    pub(crate) units: Option<Units>,
    /// What the job had on disk at the last measure.
    #[serde(default)]
    pub(crate) disk_bytes: u64,
}

/// How long to wait for more of a file that has not grown `since` then. A quiet job costs little.
pub(crate) fn poll_pause(since: Instant) -> Duration {
    (since.elapsed() / 20).clamp(Duration::from_millis(10), Duration::from_millis(500))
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

    pub(crate) fn container(&self) -> PathBuf {
        self.0.join("container")
    }

    pub(crate) fn door(&self) -> PathBuf {
        self.0.join("door.sock")
    }

    pub(crate) fn wake(&self) -> PathBuf {
        self.0.join("wake.sock")
    }

    pub(crate) fn drafts(&self) -> PathBuf {
        self.0.join("drafts")
    }

    pub(crate) fn shares(&self) -> PathBuf {
        self.0.join("shares")
    }

    pub(crate) fn taken(&self) -> PathBuf {
        self.0.join("taken")
    }

    pub(crate) fn active(&self) -> PathBuf {
        self.0.join("active")
    }

    pub(crate) fn mounts(&self) -> PathBuf {
        self.0.join("mounts")
    }

    pub(crate) fn trimmed(&self) -> PathBuf {
        self.0.join("trimmed")
    }

    pub(crate) fn secrets(&self) -> PathBuf {
        self.0.join("secrets.json")
    }

    /// The lease's id.
    pub(crate) fn name(&self) -> String {
        self.0.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// A job can nest folders deeper than the standard library's recursion survives.
    pub(crate) async fn remove(&self) {
        match tokio::process::Command::new("rm").arg("-rf").arg(&self.0).status().await {
            Ok(status) if status.success() => {}
            failed => tracing::warn!("cannot delete {}: {failed:?}", self.0.display()),
        }
    }

    pub(crate) fn spec(&self) -> anyhow::Result<Spec> {
        let spec: Spec = serde_json::from_slice(&fs::read(self.0.join("spec.json"))?)?;
        ensure!(spec.version == VERSION, "the job has version {}, not {VERSION}", spec.version);
        Ok(spec)
    }

    /// Edits the spec, one editor at a time. It is written only if `edit` succeeds.
    pub(crate) fn change_spec<E>(
        &self,
        edit: impl FnOnce(&mut Spec) -> Result<(), E>,
    ) -> io::Result<Result<(), E>> {
        let turn = File::open(&self.0)?;
        turn.lock()?;
        let mut spec = self.spec().map_err(io::Error::other)?;
        match edit(&mut spec) {
            Ok(()) => self.replace("spec.json", &spec).map(Ok),
            refused => Ok(refused),
        }
    }

    /// Moves a job's secrets into a file that only its owner can read.
    pub(crate) fn put_secrets(&self, job: &mut Job) -> io::Result<()> {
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
    pub(crate) fn worker_lives(&self) -> bool {
        match File::open(self.0.join("worker.lock")) {
            Ok(lock) => lock.try_lock().is_err(),
            Err(error) => error.kind() != io::ErrorKind::NotFound,
        }
    }

    pub(crate) fn status(&self) -> Status {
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

    pub(crate) fn read<T: serde::de::DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_slice(&fs::read(self.0.join(name)).ok()?).ok()
    }

    /// A reader sees the old content or the new, and never a part.
    pub(crate) fn replace(&self, name: &str, value: &impl Serialize) -> io::Result<()> {
        let draft = self.0.join(format!("{name}.draft"));
        fs::write(&draft, serde_json::to_vec(value)?)?;
        fs::rename(draft, self.0.join(name))
    }
}
