//! Finds this home's engine, and starts it or replaces it when there is work for it.

use std::{
    ffi::OsString,
    fs::{self, File},
    os::unix::fs::FileExt,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::Context;
use axum::{body::Body, extract::Request, http::Method};
use gpumart_jobs::Error;
use gpumart_net::{
    http::{exchange, read_json},
    socket,
};
use gpumart_payments::Ledger;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    buyer::{Buyer, Lease},
    config::Config,
    lock::Lock,
    status::ServiceStatus,
};

pub(crate) const LOCK: &str = "engine.lock";
pub(crate) const SOCKET: &str = "engine.sock";
pub(crate) const LOG: &str = "engine.log";
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
const START_TIMEOUT: Duration = Duration::from_secs(20);
const START_POLL: Duration = Duration::from_millis(5);
const MAX_ANSWER_BYTES: usize = 64 * 1024;
const STATUS_POLL: Duration = Duration::from_millis(25);
/// The variables that the engine gets from the command that starts it.
const PASSED_ON: [&str; 12] = [
    "HOME",
    "PATH",
    "TMPDIR",
    "GPUMART_LOG",
    "GPUMART_LOG_FORMAT",
    "RUST_BACKTRACE",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "ALL_PROXY",
    "NO_PROXY",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
];

/// A running engine.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct EngineInfo {
    /// Its process id.
    pub pid: u32,
    /// The socket of its API.
    pub socket: PathBuf,
    /// Its log.
    pub log: PathBuf,
    /// When its executable was installed, in Unix milliseconds.
    pub installed_ms: u64,
    /// The same for each copy of one build of the executable.
    #[serde(default)]
    pub build: String,
    /// The requests that it is passing to services, which stopping it would cut off.
    #[serde(default)]
    pub open_requests: u32,
}

/// Hashes an executable's length and its two ends, where a linker puts its own id and its tables.
pub(crate) fn build_id(executable: &Path) -> std::io::Result<String> {
    let file = File::open(executable)?;
    let (bytes, mut hash) = (file.metadata()?.len(), blake3::Hasher::new());
    let mut part = vec![0; bytes.min(1 << 18) as usize];
    for start in [0, bytes - part.len() as u64] {
        file.read_exact_at(&mut part, start)?;
        hash.update(&part);
    }
    Ok(hash.update(&bytes.to_le_bytes()).finalize().to_hex()[..16].to_owned())
}

/// Unlike its modification time, a file's change time is that of its installation.
pub(crate) fn installed_ms(executable: &Path) -> u64 {
    let changed =
        |it: fs::Metadata| Duration::new(it.ctime().max(0) as u64, it.ctime_nsec() as u32);
    fs::metadata(executable).map_or(0, |it| changed(it).as_millis() as u64)
}

#[allow(unsafe_code)]
fn close_inherited_files(command: &mut tokio::process::Command) {
    // SAFETY: `fcntl` takes only numbers, and may be called between `fork` and `exec`.
    unsafe {
        command.pre_exec(|| {
            (3..1024).for_each(|file| _ = libc::fcntl(file, libc::F_SETFD, libc::FD_CLOEXEC));
            Ok(())
        });
    }
}

/// Whether a lease is open, and no job has it.
pub(crate) fn is_unowned(lease: &Lease) -> bool {
    !lease.record.is_volume
        && lease.record.job.is_none()
        && lease.settled.is_none()
        && lease.record.receipt.is_none()
}

impl Config {
    async fn call_engine(&self, method: Method, route: &str) -> anyhow::Result<EngineInfo> {
        self.ask_engine(method, route).await
    }

    async fn ask_engine<T: DeserializeOwned>(
        &self,
        method: Method,
        route: &str,
    ) -> anyhow::Result<T> {
        let ask = async {
            let stream = socket::connect(&self.jobs_folder()?.join(SOCKET)).await?;
            let request = Request::builder().method(method).uri(route).body(Body::empty())?;
            read_json(exchange(stream, request).await?, MAX_ANSWER_BYTES).await
        };
        timeout(ANSWER_TIMEOUT, ask).await.context("the engine does not answer")?
    }

    /// Waits until the engine serves a service, by its job's id, and its status passes a test.
    pub(crate) async fn await_service(
        &self,
        job: &str,
        limit: Duration,
        test: impl Fn(&ServiceStatus) -> bool,
    ) -> anyhow::Result<ServiceStatus> {
        let deadline = Instant::now() + limit;
        loop {
            match self.ask_engine(Method::GET, &format!("/v1/jobs/{job}/status")).await {
                Ok(status) if test(&status) => return Ok(status),
                _ if Instant::now() < deadline => sleep(STATUS_POLL).await,
                last => {
                    return last
                        .and(Err(anyhow::anyhow!("it takes too long")))
                        .context(format!("see {}", self.engine_log()?.display()));
                }
            }
        }
    }

    /// The file that the engine logs to.
    pub fn engine_log(&self) -> Result<PathBuf, Error> {
        Ok(self.jobs_folder()?.join(LOG))
    }

    /// The engine, if one runs and answers.
    pub async fn engine(&self) -> Option<EngineInfo> {
        self.call_engine(Method::GET, "/v1/engine").await.ok()
    }

    /// Stops the engine, and returns what it was. Its jobs stay open.
    pub async fn stop_engine(&self) -> Option<EngineInfo> {
        let engine = self.call_engine(Method::DELETE, "/v1/engine").await.ok()?;
        let deadline = Instant::now() + START_TIMEOUT;
        while self.engine().await.is_some_and(|it| it.pid == engine.pid)
            && Instant::now() < deadline
        {
            sleep(START_POLL).await;
        }
        Some(engine)
    }

    /// Has the engine look at the ledger, and returns whether one did. If none runs, or an older
    /// executable's does and has no request open, it starts one and does not wait for that.
    pub(crate) async fn wake_engine(&self) -> anyhow::Result<bool> {
        let executable = self.require_executable()?;
        match self.call_engine(Method::POST, "/v1/engine/wake").await {
            Ok(engine) if engine.open_requests > 0 => return Ok(true),
            Ok(engine) if engine.installed_ms >= installed_ms(executable) => return Ok(true),
            Ok(engine) if build_id(executable).is_ok_and(|it| it == engine.build) => {
                return Ok(true);
            }
            Ok(_) => drop(self.stop_engine().await),
            // One that is stopped or busy holds its socket, and will look when it can.
            Err(error) if error.is::<tokio::time::error::Elapsed>() => return Ok(true),
            Err(_) => {}
        }
        let log = File::options().create(true).append(true).open(self.engine_log()?)?;
        let mut command = tokio::process::Command::new(executable);
        command.args(["engine", "run", "--until-idle"]).current_dir("/").process_group(0);
        // It outlives this command, and must not keep that one's secrets or locks.
        let is_passed = |(name, _): &(OsString, _)| {
            let name = name.to_string_lossy().to_ascii_uppercase();
            PASSED_ON.contains(&&*name) || name.starts_with("GPUMART_TEST_")
        };
        command.env_clear().envs(std::env::vars_os().filter(is_passed)).envs(self.variables());
        close_inherited_files(&mut command);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
        command.spawn().context("cannot start the engine").map(|_| false)
    }

    /// Like `wake_engine`, and waits until the engine is up or `job` has closed.
    pub(crate) async fn await_engine(&self, ledger: &Ledger, job: &str) -> anyhow::Result<()> {
        let (deadline, mut is_up) = (Instant::now() + START_TIMEOUT, self.wake_engine().await?);
        while !is_up {
            sleep(START_POLL).await;
            is_up = self.engine().await.is_some()
                || !ledger.open_jobs().await?.iter().any(|it| it == job);
            let log = self.engine_log()?;
            anyhow::ensure!(
                is_up || Instant::now() < deadline,
                "the engine has not started: see {}",
                log.display()
            );
        }
        Ok(())
    }

    async fn revive_with(&self, ledger: &Ledger) -> anyhow::Result<()> {
        let (jobs, leases) = tokio::try_join!(ledger.open_jobs(), ledger.list(u64::MAX))?;
        let has_other_work = leases.iter().any(is_unowned)
            || self.has_open_volumes()
            || !self.abandoned_tabs().await?.is_empty();
        if self.executable.is_none() || (jobs.is_empty() && !has_other_work) {
            return Ok(());
        }
        let folder = self.jobs_folder()?;
        let is_left = |job: &String| Lock::holder(&folder.join(format!("{job}.lock"))).is_none();
        if Lock::holder(&folder.join(LOCK)).is_some() || jobs.iter().any(is_left) || has_other_work
        {
            self.wake_engine().await?;
        }
        Ok(())
    }

    /// Like [`Buyer::revive_engine`], for a command that needs no wallet.
    pub async fn revive_engine(&self) -> Result<(), Error> {
        let path = self.home.path().join("buyer/ledger.sqlite");
        let revive = async { self.revive_with(&Ledger::open(&path, &self.network.id)?).await };
        if path.exists() {
            revive.await?;
        }
        Ok(())
    }
}

impl Buyer {
    /// Asks the engine what a running service is doing.
    pub async fn service_status(&self, job: &str) -> Result<ServiceStatus, Error> {
        Ok(self.config.await_service(job, START_TIMEOUT, |_| true).await?)
    }

    /// Starts the engine if a job or a lease has nothing to carry it on, as after a reboot, and
    /// replaces the engine of an older executable. With no executable, it does nothing.
    pub async fn revive_engine(&self) -> Result<(), Error> {
        Ok(self.config.revive_with(&self.ledger).await?)
    }
}
