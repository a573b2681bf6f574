//! A job as the daemon runs it: as a worker process, which it starts and then only watches.

use std::{
    fs::{self, File},
    io,
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::Path,
    process::Stdio,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU32, Ordering},
    },
};

use gpumart_protocol::{EndReason, LeaseId, MIB, Sales, Units, api::Reading};
use rustix::process::{Pid, Signal, kill_process};
use tokio::{
    process::{Child, Command},
    sync::Notify,
};

use crate::{
    disk::quota,
    job::{JobFolder, Outcome, Spec, Status, device_list},
    lease,
    rack::Rack,
    site::Site,
    socket,
    workdir::{WorkDir, free_bytes},
    worker::Task,
};

/// What a worker keeps of the daemon's environment, to find `nft` and the driver's library.
const KEPT_VARIABLES: [&str; 2] = ["PATH", "LD_LIBRARY_PATH"];
/// Pods outlive their worker, which one daemon starts again this often.
const MAX_REVIVALS: u32 = 5;
/// Long enough for a job to install what it needs, and then to reach its first CUDA call.
const EARLY_MS: u64 = 300_000;

#[derive(Debug, Clone)]
pub(crate) struct WorkerJob {
    pub(crate) lease: LeaseId,
    pub(crate) folder: JobFolder,
    pub(crate) site: Arc<Site>,
    /// `None` for simulated cards.
    pub(crate) rack: Option<Arc<Rack>>,
    revivals: Arc<AtomicU32>,
    /// Set when a check after the job begins. What it holds is set at its end, to why CUDA failed.
    recheck: Arc<OnceLock<Arc<OnceLock<Option<String>>>>>,
    /// Told when a worker that this daemon started has exited.
    exits: Arc<Notify>,
}

impl Site {
    /// A worker in a process group of its own, out of reach of the daemon's Ctrl-C.
    pub(crate) fn command(&self, folder: &JobFolder, task: Option<Task>) -> io::Result<Command> {
        let log = File::options().create(true).append(true).open(folder.0.join("worker.log"))?;
        let kept =
            KEPT_VARIABLES.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
        let mut command = Command::new(&self.worker);
        command.arg("worker").arg(&folder.0).args(task.map(Task::name));
        command.process_group(0).stderr(log);
        // A cluster's worker runs none of the job, and a kubeconfig's login can need any variable.
        if self.cluster.is_some() {
            return Ok(command);
        }
        command.env_clear().envs(kept).current_dir("/");
        if !matches!(task, Some(Task::Clear)) {
            let devices = folder.spec().map_err(io::Error::other)?.hardware.cuda_devices();
            // The driver must not even try the other cards, which the worker cannot open.
            command
                .env("CUDA_VISIBLE_DEVICES", device_list(&devices))
                .env("CUDA_CACHE_DISABLE", "1");
        }
        Ok(command)
    }
}

impl WorkerJob {
    pub(crate) fn new(
        lease: LeaseId,
        leases: &Path,
        site: Arc<Site>,
        rack: Option<Arc<Rack>>,
    ) -> Self {
        let (revivals, recheck, exits) = Default::default();
        Self { lease, folder: JobFolder::of(leases, lease), site, rack, revivals, recheck, exits }
    }

    /// A job that fails early may have found no CUDA, which is then tried on its hardware. Gives how
    /// the lease ends, or `None` while that check runs.
    fn judge(&self, outcome: Outcome, ran_ms: Option<u64>) -> Option<Outcome> {
        let has_failed = outcome.exit_code.is_some_and(|code| code != 0)
            && matches!(outcome.reason, EndReason::Exited | EndReason::Trapped);
        if (has_failed || outcome.reason == EndReason::ProviderFailed)
            && free_bytes(&self.folder.0).is_ok_and(|free| free < MIB)
        {
            return Some(Outcome {
                is_void: ran_ms < Some(EARLY_MS),
                ..Outcome::because(EndReason::ProviderFailed, "the host's disk is full")
            });
        }
        let Some(rack) = self.rack.clone().filter(|_| has_failed && ran_ms < Some(EARLY_MS)) else {
            return Some(outcome);
        };
        let verdict = self.recheck.get_or_init(|| {
            let (Self { site, folder, .. }, verdict) =
                (self.clone(), Arc::<OnceLock<_>>::default());
            let (own, exits) = (verdict.clone(), self.exits.clone());
            std::thread::spawn(move || {
                let Ok(Spec { hardware, .. }) = folder.spec() else { return own.set(None) };
                let why = site.start_cuda(&hardware, Task::Check).err();
                if let Some(why) = &why {
                    let cards =
                        hardware.slice.map_or(hardware.devices, |(place, _)| vec![place.card]);
                    cards.iter().for_each(|card| rack.doubt(card, why));
                    rack.tidy();
                }
                own.set(why).inspect(|()| exits.notify_one())
            });
            verdict
        });
        Some(verdict.get()?.as_ref().map_or(outcome, |why| Outcome {
            is_void: true,
            ..Outcome::because(
                EndReason::HardwareFault,
                &format!("CUDA does not start on this host: {why}"),
            )
        }))
    }

    fn spawn(&self, task: Option<Task>) -> io::Result<()> {
        // The worker inherits the lock as its standard input, so it is held with no gap.
        let lock = File::create(self.folder.0.join("worker.lock"))?;
        lock.try_lock()?;
        let mut worker =
            self.site.command(&self.folder, task)?.stdin(lock).stdout(Stdio::null()).spawn()?;
        let exits = self.exits.clone();
        tokio::spawn(async move {
            let _ = worker.wait().await;
            exits.notify_one();
        });
        Ok(())
    }

    /// Says whether a new worker has been tried.
    fn revive(&self) -> bool {
        let is_due = self.folder.site().is_ok_and(|site| site.cluster.is_some())
            && !self.folder.stop_requested();
        is_due
            && self.revivals.fetch_add(1, Ordering::Relaxed) < MAX_REVIVALS
            && self.spawn(None).is_ok()
    }

    /// Starts a prover for the lease's devices, which speaks on `stream`.
    pub(crate) fn prove(&self, stream: UnixStream) -> io::Result<Child> {
        let stream = OwnedFd::from(stream);
        self.site
            .command(&self.folder, Some(Task::Prove))?
            .stdin(stream.try_clone()?)
            .stdout(stream)
            .kill_on_drop(true)
            .spawn()
    }

    /// The newest figures of real devices.
    pub(crate) fn readings(&self) -> Option<Vec<Reading>> {
        self.rack.as_ref()?.readings(self.lease)
    }
}

impl lease::Job for WorkerJob {
    async fn create(&self, mut spec: Spec) -> io::Result<()> {
        let (folder, lease) = (self.folder.clone(), self.lease);
        let create = move || {
            fs::create_dir_all(folder.work())?;
            quota::create(&folder.work(), lease);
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

    async fn equip(&self) -> io::Result<()> {
        let Self { lease, folder, rack: Some(rack), .. } = self.clone() else { return Ok(()) };
        let make = move |spec: &mut Spec| {
            let Some((place, profile)) = &spec.hardware.slice else { return Ok(()) };
            let no_slice = |why| io::Error::new(io::ErrorKind::ResourceBusy, why);
            spec.hardware.instance = Some(rack.make(lease, place, profile).map_err(no_slice)?);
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
        self.folder.replace("site.json", &*self.site)?;
        self.spawn(None)
    }

    fn utilization(&self) -> Option<u8> {
        let readings = self.readings()?;
        let all: Option<usize> = readings.iter().map(|it| it.utilization.map(usize::from)).sum();
        Some(all?.checked_div(readings.len())? as u8)
    }

    fn observe(&self) -> (Option<u64>, Option<Outcome>) {
        // The lock is looked at first: a worker's last status is written before it lets go.
        let (alive, status) = (self.folder.worker_lives(), self.folder.status());
        let ran_ms = status.ran_ms;
        if alive || (status.outcome.is_none() && self.revive()) {
            return (ran_ms, None);
        }
        let lost = || Outcome::because(EndReason::ProviderFailed, "the job's worker died");
        let outcome = Some(status.outcome.clone().unwrap_or_else(lost));
        if !self.folder.container().exists() {
            return (ran_ms, outcome.and_then(|outcome| self.judge(outcome, ran_ms)));
        }
        // The device is free only once the container is gone. Should this fail, the next look tries again.
        let noted = self.folder.write_status(&Status { outcome, ..status });
        let _ = noted.and_then(|()| self.spawn(Some(Task::Clear)));
        (ran_ms, None)
    }

    async fn exited(&self) {
        self.exits.notified().await;
    }

    fn can_leap(&self) -> bool {
        self.site.cluster.is_some()
    }

    fn request_stop(&self) -> io::Result<()> {
        File::create(self.folder.0.join("stop"))?;
        let wake = self.folder.wake();
        tokio::spawn(async move { socket::connect(&wake).await.map(drop) });
        Ok(())
    }

    /// While the lock is held and the job has no outcome, the id in the status is still the worker's.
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

    fn close(&self) {
        let Self { folder, rack, .. } = self.clone();
        let _ = fs::remove_file(folder.secrets());
        tokio::task::spawn_blocking(move || {
            rack.inspect(|rack| rack.tidy());
            quota::enforce(&folder.work(), &[], None);
            let _ = File::create(folder.stdin());
            [folder.shares(), folder.drafts()].map(fs::remove_dir_all)
        });
    }
}
