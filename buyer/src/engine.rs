//! The engine: the process that drives every job whose own command does not, pays for volumes, and
//! settles the tabs that a proxy has left.
//!
//! It keeps no state of its own. Each job is driven from its journal, on a thread of its own, so a
//! crash loses nothing and a slow disk holds up no other job's payments.

mod api;

use std::{
    collections::BTreeMap,
    fs::{self, File},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail};
use gpumart_jobs::Error;
use gpumart_net::{clock, raise_file_limit, server::serve_socket, socket};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    buyer::Buyer,
    config::Config,
    event::Event,
    handle::Handle,
    job::ENGINE,
    launcher::{EngineInfo, LOCK, LOG, SOCKET, build_id, installed_ms},
    lock::Lock,
    tabs::TabEnv,
};

/// How often it looks for jobs whose commands have gone.
const SCAN_EVERY: Duration = Duration::from_secs(1);
/// How long it stays with nothing open, so that a script's next job finds it running.
const LINGER: Duration = Duration::from_secs(2);
/// How long it waits for an engine that is leaving.
const LOCK_TIMEOUT: Duration = Duration::from_secs(20);
const LOCK_POLL: Duration = Duration::from_millis(20);
/// How long a job that cannot be driven is left alone.
const FAILURE_PAUSE: Duration = Duration::from_secs(30);
/// How often it asks the hosts of volumes, and how often if something is overdue.
const TEND_EVERY: [Duration; 2] = [Duration::from_secs(600), Duration::from_secs(15)];
const VOLUMES: &str = "volumes";
const MAX_LOG_BYTES: u64 = 4 << 20;

struct Engine {
    buyer: Arc<Buyer>,
    info: EngineInfo,
    stays: bool,
    woken: Notify,
    stopped: CancellationToken,
}

/// Runs this home's engine on the config's network, until it is asked to stop. One that `stays`
/// replaces any other. One that does not gives way to any other, and returns once no job is open.
/// Its jobs' threads end only with the process.
pub async fn run_engine(config: Config, stays: bool) -> Result<(), Error> {
    Ok(run(config, stays).await?)
}

async fn run(config: Config, stays: bool) -> anyhow::Result<()> {
    let (folder, deadline) = (config.jobs_folder()?, Instant::now() + LOCK_TIMEOUT);
    let lock = loop {
        match Lock::take(&folder.join(LOCK))? {
            Some(lock) => break lock,
            None if stays && config.stop_engine().await.is_some() => {}
            None if !stays && config.engine().await.is_some() => return Ok(()),
            None if Instant::now() > deadline => {
                bail!("another engine holds {}, and does not answer", folder.display())
            }
            None => sleep(LOCK_POLL).await,
        }
    };
    raise_file_limit();
    let info = EngineInfo {
        pid: std::process::id(),
        socket: folder.join(SOCKET),
        log: folder.join(LOG),
        installed_ms: installed_ms(config.require_executable()?),
        build: build_id(config.require_executable()?).unwrap_or_default(),
        open_requests: 0,
    };
    let (buyer, (woken, stopped)) = (Buyer::open(config).await?, Default::default());
    let engine = Arc::new(Engine { buyer, info, stays, woken, stopped });
    tracing::info!("the engine runs as process {}", engine.info.pid);
    let mut driving = BTreeMap::new();
    loop {
        let listener =
            socket::listen(&engine.info.socket).context("cannot make the engine's socket")?;
        let _serving = AbortOnDropHandle::new(tokio::spawn(serve_socket(
            listener,
            api::router(engine.clone()),
        )));
        let is_stopped = engine
            .stopped
            .run_until_cancelled(engine.until_idle(&lock, &mut driving))
            .await
            .is_none();
        // A command that finds no socket starts an engine, and one that found it is seen below.
        let _ = fs::remove_file(&engine.info.socket);
        let is_idle = || async {
            anyhow::Ok(
                engine.buyer.ledger.open_jobs().await?.is_empty()
                    && !engine.buyer.config.has_open_volumes()
                    && engine.buyer.config.abandoned_tabs().await?.is_empty(),
            )
        };
        if is_stopped || lock.is_deleted() || is_idle().await? {
            // The next engine must not get the lock while this process still drives its jobs.
            driving.retain(|_, it| !it.is_finished());
            if !driving.is_empty() {
                std::mem::forget(lock);
            }
            return Ok(());
        }
    }
}

type Driving = BTreeMap<String, tokio::task::JoinHandle<()>>;

impl Engine {
    async fn until_idle(&self, lock: &Lock, driving: &mut Driving) {
        let (mut busy_at, mut is_woken) = (Instant::now(), true);
        let mut tended_at = None;
        self.buyer.clear_litter().await;
        while !lock.is_deleted() && (self.stays || busy_at.elapsed() < LINGER) {
            let has_volumes = self.tend_volumes(driving, &mut tended_at);
            match self.scan(driving, is_woken).await {
                Ok(0) if !has_volumes && Arc::strong_count(&self.buyer) == 1 => {}
                Ok(_) => busy_at = Instant::now(),
                Err(error) => {
                    tracing::warn!("{error:#}");
                    busy_at = Instant::now();
                }
            }
            if fs::metadata(&self.info.log).is_ok_and(|it| it.len() > MAX_LOG_BYTES) {
                let _ = File::create(&self.info.log);
            }
            is_woken = timeout(SCAN_EVERY, self.woken.notified()).await.is_ok();
        }
    }

    /// Starts the volumes' upkeep if that is due, and returns whether any is open.
    fn tend_volumes(&self, driving: &mut Driving, tended_at: &mut Option<u64>) -> bool {
        // The wall clock also counts the time for which this machine has slept.
        let (now, mut open) = (clock::now(), self.buyer.config.volumes());
        open.retain(|it| it.is_open(now));
        let pause = TEND_EVERY[usize::from(open.iter().any(|it| it.is_unsettled(now)))];
        if !open.is_empty() && tended_at.is_none_or(|at| now.abs_diff(at) >= pause.as_secs()) {
            let buyer = self.buyer.clone();
            let tend = async move |events, _| {
                buyer.tend_volumes(&events).await;
                Ok(())
            };
            driving
                .entry(VOLUMES.into())
                .or_insert_with(|| tokio::spawn(log(VOLUMES.into(), Handle::spawn(tend))));
            *tended_at = Some(now);
        }
        !open.is_empty()
    }

    /// Settles the tabs that proxies have left. Each task holds the buyer, and so keeps the engine.
    async fn adopt_tabs(&self) -> anyhow::Result<()> {
        let Some(env) = TabEnv::find(&self.buyer)? else { return Ok(()) };
        for id in self.buyer.config.abandoned_tabs().await? {
            env.take(id).await?.map(|tab| tokio::spawn(env.clone().settle(tab)));
        }
        Ok(())
    }

    /// Takes on each open job that nothing drives, and returns how many jobs are open.
    async fn scan(&self, driving: &mut Driving, adopts: bool) -> anyhow::Result<usize> {
        driving.retain(|_, it| !it.is_finished());
        if adopts {
            self.buyer.adopt_leases().await?;
            self.adopt_tabs().await?;
        }
        let open = self.buyer.ledger.open_jobs().await?;
        for id in &open {
            if !driving.contains_key(id)
                && let Some(lock) = self.buyer.lock_job(id, ENGINE)?
            {
                driving
                    .insert(id.clone(), tokio::spawn(drive(self.buyer.clone(), id.clone(), lock)));
            }
        }
        Ok(open.len())
    }
}

async fn drive(buyer: Arc<Buyer>, id: String, lock: Lock) {
    let own = id.clone();
    log(id, Handle::spawn(async move |events, _| buyer.carry_on(&own, lock, events).await)).await;
}

async fn log(id: String, mut job: Handle<()>) {
    while let Some(event) = job.next_event().await {
        match event {
            Event::Stage { stage, detail } => tracing::info!("{id}: {stage} {detail}"),
            Event::Notice { text, .. } if !text.is_empty() => tracing::info!("{id}: {text}"),
            Event::Fault { error } => tracing::warn!("{id}: {error}"),
            _ => {}
        }
    }
    if let Err(error) = job.wait().await {
        tracing::error!("{id}: {error}");
        sleep(FAILURE_PAUSE).await;
    }
}
