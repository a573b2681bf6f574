//! Runs a job as a worker process, which the daemon starts and then only watches.

use std::{
    fs::{self, File},
    io,
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::Path,
    process::Stdio,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU32, Ordering},
    },
};

use gpumart_guest::{
    disk_quota,
    workdir::{WorkDir, free_bytes},
};
use gpumart_net::{http::ApiError, socket};
use gpumart_protocol::{EndReason, LeaseId, MIB, Sales, Units};
use gpumart_runtime::{
    Capabilities, RuntimeConfig, WorkerTask,
    job::{JobFolder, Outcome, Spec, Status},
};
use rustix::process::{Pid, Signal, kill_process};
use tokio::{process::Child, sync::Notify};

use crate::{devices::Devices, lease::JobProcess};

/// Pods outlive their worker, so a daemon restarts a dead worker up to this many times.
const MAX_RESPAWNS: u32 = 5;
/// Long enough for a job to install what it needs, and then to reach its first CUDA call.
const EARLY_MS: u64 = 300_000;

#[derive(Clone)]
pub(crate) struct WorkerJob {
    pub(crate) lease: LeaseId,
    pub(crate) folder: JobFolder,
    pub(crate) config: Arc<RuntimeConfig>,
    pub(crate) devices: Arc<dyn Devices>,
    respawns: Arc<AtomicU32>,
    /// Whether the CUDA check of a failed job has begun, and once it is done, any failure.
    recheck: Arc<(AtomicBool, OnceLock<Option<String>>)>,
    /// Notified when a worker that this daemon started has exited.
    exits: Arc<Notify>,
}

impl WorkerJob {
    pub(crate) fn new(
        lease: LeaseId,
        leases: &Path,
        config: Arc<RuntimeConfig>,
        devices: Arc<dyn Devices>,
    ) -> Self {
        let (respawns, recheck, exits) = Default::default();
        let folder = JobFolder::of(leases, lease);
        Self { lease, folder, config, devices, respawns, recheck, exits }
    }

    /// Decides how the lease ends. A job that fails early may have found no CUDA, so CUDA is tried
    /// on its hardware. Returns `None` while that check runs.
    fn final_outcome(&self, outcome: Outcome, ran_ms: Option<u64>) -> Option<Outcome> {
        let has_failed = outcome.exit_code.is_some_and(|code| code != 0)
            && matches!(outcome.reason, EndReason::Exited | EndReason::Trapped);
        if (has_failed || outcome.reason == EndReason::ProviderFailed)
            && free_bytes(self.folder.path()).is_ok_and(|free| free < MIB)
        {
            let full = Outcome::because(EndReason::ProviderFailed, "the host's disk is full");
            return Some(Outcome { is_void: ran_ms < Some(EARLY_MS), ..full });
        }
        if !has_failed || ran_ms >= Some(EARLY_MS) {
            return Some(outcome);
        }
        let (has_begun, verdict) = &*self.recheck;
        if !has_begun.swap(true, Ordering::Relaxed) {
            let Self { config, folder, devices, recheck, exits, .. } = self.clone();
            std::thread::spawn(move || {
                let why = folder.spec().ok().and_then(|it| devices.diagnose(&config, it.hardware));
                recheck.1.set(why).inspect(|()| exits.notify_one())
            });
        }
        let Some(why) = verdict.get()? else { return Some(outcome) };
        let why = format!("CUDA does not start on this host: {why}");
        Some(Outcome { is_void: true, ..Outcome::because(EndReason::HardwareFault, &why) })
    }

    fn spawn(&self, task: Option<WorkerTask>) -> io::Result<()> {
        // The worker inherits the lock as its standard input, so it is held with no gap.
        let lock = File::create(self.folder.join("worker.lock"))?;
        lock.try_lock()?;
        let mut worker =
            self.config.command(&self.folder, task)?.stdin(lock).stdout(Stdio::null()).spawn()?;
        let exits = self.exits.clone();
        tokio::spawn(async move {
            let _ = worker.wait().await;
            exits.notify_one();
        });
        Ok(())
    }

    /// Restarts a remote job's dead worker, and returns whether it did.
    fn respawn(&self) -> bool {
        let is_due = self.folder.config().is_ok_and(|config| config.is_remote())
            && !self.folder.stop_requested();
        is_due
            && self.respawns.fetch_add(1, Ordering::Relaxed) < MAX_RESPAWNS
            && self.spawn(None).is_ok()
    }

    /// Starts a prover for the lease's devices, which speaks on `stream`.
    pub(crate) fn prove(&self, stream: UnixStream) -> io::Result<Child> {
        let stream = OwnedFd::from(stream);
        let mut command = self.config.command(&self.folder, Some(WorkerTask::Prove))?;
        command.stdin(stream.try_clone()?).stdout(stream).kill_on_drop(true).spawn()
    }

    /// The capabilities of the job's runtime, or `None` for a volume or if this host lacks it.
    pub(crate) fn capabilities(&self) -> Result<Option<Capabilities>, ApiError> {
        let Spec { job, is_volume, .. } = self.folder.spec().map_err(ApiError::internal)?;
        Ok(self.config.select(&job).filter(|_| !is_volume).map(|runtime| runtime.capabilities()))
    }
}

impl JobProcess for WorkerJob {
    async fn create(&self, mut spec: Spec) -> io::Result<()> {
        let (folder, lease) = (self.folder.clone(), self.lease);
        let create = move || {
            fs::create_dir_all(folder.work())?;
            // A quota would keep another lease's folder from being moved into a volume.
            match spec.is_volume {
                true => drop(File::create(folder.volume())?),
                false => disk_quota::create(&folder.work(), lease),
            }
            File::create(folder.log())?;
            File::create(folder.stdin())?;
            if !spec.job.stdin {
                File::create(folder.stdin_end())?;
            }
            folder.put_secrets(&mut spec.job)?;
            folder.replace("spec.json", &spec)
        };
        tokio::task::spawn_blocking(create).await?
    }

    fn is_prepared(&self) -> bool {
        self.folder.join("paid").exists()
    }

    async fn equip(&self) -> io::Result<()> {
        let Self { lease, folder, devices, .. } = self.clone();
        let make = move |spec: &mut Spec| {
            spec.hardware.files = devices.device_files(&spec.hardware.devices);
            let Some((place, profile)) = &spec.hardware.slice else { return Ok(()) };
            let no_slice = |why| io::Error::new(io::ErrorKind::ResourceBusy, why);
            spec.hardware.instance =
                devices.create_slice(lease, place, profile).map_err(no_slice)?;
            Ok(())
        };
        let equip = move || folder.change_spec(make)?;
        tokio::task::spawn_blocking(equip).await?
    }

    fn warn(&self) -> io::Result<()> {
        let path = Sales::NOTICE_FILE.parse().map_err(io::Error::other)?;
        WorkDir::open(&self.folder.work())?.reopen(&path).map(drop)
    }

    fn units(&self) -> Option<Units> {
        self.folder.status().units
    }

    fn launch(&self) -> io::Result<()> {
        if self.folder.volume().exists() {
            return Ok(());
        }
        self.folder.replace("site.json", &*self.config)?;
        self.spawn(None)
    }

    fn utilization(&self) -> Option<u8> {
        gpumart_protocol::api::Reading::mean_utilization(&self.devices.readings(self.lease)?)
    }

    fn memory_used_mib(&self) -> Option<u64> {
        self.devices.readings(self.lease)?.iter().filter_map(|it| it.memory_used_mib).max()
    }

    fn observe(&self) -> (Option<u64>, Option<Outcome>) {
        if let Ok(made) = fs::metadata(self.folder.volume()).and_then(|it| it.modified()) {
            let is_over = self.folder.stop_requested() || self.folder.deleted().exists();
            let age = made.elapsed().unwrap_or_default();
            return (Some(age.as_millis() as u64), is_over.then(|| EndReason::Stopped.into()));
        }
        // Check the lock first, since a worker writes its last status before it releases the lock.
        let (alive, status) = (self.folder.worker_lives(), self.folder.status());
        let ran_ms = status.ran_ms;
        if alive || (status.outcome.is_none() && self.respawn()) {
            return (ran_ms, None);
        }
        let lost = || Outcome::because(EndReason::ProviderFailed, "the job's worker died");
        let outcome = Some(status.outcome.clone().unwrap_or_else(lost));
        if !self.folder.container().exists() {
            return (ran_ms, outcome.and_then(|outcome| self.final_outcome(outcome, ran_ms)));
        }
        // The device is free only once the container is gone. If this fails, the next poll retries.
        let noted = self.folder.write_status(&Status { outcome, ..status });
        let _ = noted.and_then(|()| self.spawn(Some(WorkerTask::Clear)));
        (ran_ms, None)
    }

    async fn exited(&self) {
        self.exits.notified().await;
    }

    fn is_remote(&self) -> bool {
        self.config.is_remote() && !self.folder.volume().exists()
    }

    fn request_stop(&self) -> io::Result<()> {
        File::create(self.folder.join("stop"))?;
        let wake = self.folder.wake();
        tokio::spawn(async move { socket::connect(&wake).await.map(drop) });
        Ok(())
    }

    /// While the lock is held and the job has no outcome, the status's pid is still the worker's.
    fn kill(&self) {
        let status = self.folder.status();
        let is_due = status.outcome.is_none() && self.folder.worker_lives();
        if let Some(pid) = Pid::from_raw(status.pid.max(0)).filter(|_| is_due) {
            let _ = kill_process(pid, Signal::KILL);
        }
    }

    fn note_paid(&self, seconds: u64) -> io::Result<()> {
        self.folder.replace("paid", &seconds)
    }

    fn note_limit(&self, seconds: u64) -> io::Result<()> {
        self.folder.replace("limit", &seconds)
    }

    fn close(&self) {
        let Self { folder, devices, .. } = self.clone();
        let _ = fs::remove_file(folder.secrets());
        tokio::task::spawn_blocking(move || {
            devices.tidy();
            disk_quota::enforce(&folder.work(), &[], None);
            let _ = File::create(folder.stdin());
            [folder.shares(), folder.drafts()].map(fs::remove_dir_all)
        });
        if self.folder.deleted().exists() {
            let files = JobFolder::at(self.folder.work());
            tokio::spawn(async move { files.remove().await });
        }
    }
}
