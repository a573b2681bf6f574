//! Runs the owner's own job on each whole card that has no lease, and clears it away for a lease.

mod processes;
pub(crate) mod supervisor;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io,
    os::unix::process::ExitStatusExt,
    path::PathBuf,
    process::{ExitStatus, Stdio},
    sync::Arc,
    time::Duration,
};

use gpumart_protocol::{Label, PeerKey};
use tokio::{
    process::{Child, Command},
    sync::{Mutex, watch},
    task::spawn_blocking,
    time::{Instant, sleep, timeout},
};

use crate::{allocator::Allocator, card::Card, devices::Devices};

const CHECK_EVERY: Duration = Duration::from_millis(250);
/// How long a card stays empty first, so that the job does not start between a sweep's leases.
const START_AFTER: Duration = Duration::from_secs(5);
const RESTART_AFTER: Duration = Duration::from_secs(60);
/// How long the job's processes may take to go, and then the driver to free their memory.
const CLEAR_TIMEOUT: Duration = Duration::from_secs(5);
const CLEAR_POLL: Duration = Duration::from_millis(20);
const MAX_LOG_BYTES: u64 = 16 << 20;
/// The variables that tell a job its provider and its card, and by which its processes are found.
const PROVIDER: &str = "GPUMART_IDLE_PROVIDER";
const CARD: &str = "GPUMART_CARD";

enum State {
    /// The job starts at this time.
    Due(Instant),
    Running {
        supervisor: Child,
        log: File,
        index: u32,
    },
}

pub(crate) struct IdleJobs {
    /// A line for `sh`.
    job: Option<String>,
    provider: PeerKey,
    /// The executable that calls [`supervisor::supervise_idle_job`] when given `idle-job JOB`.
    executable: PathBuf,
    logs: PathBuf,
    allocator: watch::Sender<Allocator>,
    devices: Arc<dyn Devices>,
    /// A lease is granted before it takes this lock, and a job starts only under it on a card with
    /// no grant. So no job can start behind a lease's back.
    cards: Mutex<BTreeMap<Label, State>>,
    /// The cards that were still in use after their job was stopped.
    stuck: parking_lot::Mutex<BTreeSet<Label>>,
}

impl IdleJobs {
    pub(crate) fn new(
        job: Option<String>,
        provider: PeerKey,
        (executable, logs): (PathBuf, PathBuf),
        allocator: watch::Sender<Allocator>,
        devices: Arc<dyn Devices>,
    ) -> Arc<Self> {
        let (cards, stuck) = Default::default();
        Arc::new(Self { job, provider, executable, logs, allocator, devices, cards, stuck })
    }

    pub(crate) async fn keep_running(self: Arc<Self>) {
        if self.logs.exists() {
            self.kill_orphans(None).await;
        }
        let Some(job) = &self.job else { return };
        loop {
            sleep(CHECK_EVERY).await;
            let mut states = self.cards.lock().await;
            let vacant = self.allocator.borrow().vacant_cards();
            let taken = states.keys().filter(|uuid| vacant.iter().all(|it| it.uuid != **uuid));
            let taken = Vec::from_iter(taken.cloned());
            self.stop(&mut states, &taken).await;
            for card in &vacant {
                let first = State::Due(Instant::now() + START_AFTER);
                let state = states.entry(card.uuid.clone()).or_insert(first);
                if let Err(error) = self.tend(job, card, state).await {
                    tracing::warn!("the idle job on card {} {error}", card.index);
                    *state = State::Due(Instant::now() + RESTART_AFTER);
                    self.mark(&card.uuid, false);
                }
            }
        }
    }

    /// Starts the job if it is due. Fails if it cannot, or if it has ended.
    async fn tend(&self, job: &str, card: &Card, state: &mut State) -> anyhow::Result<()> {
        let path = self.logs.join(format!("{}.log", card.index));
        match state {
            State::Due(at) if *at > Instant::now() => {}
            // A lease may have been granted while another card's job was being stopped.
            State::Due(_) if self.allocator.borrow().grants.leases_on(&card.uuid) > 0 => {}
            State::Due(_) => {
                self.mark(&card.uuid, true);
                let started = self.start(job, card, &path);
                *state = started.map_err(|why| anyhow::anyhow!("cannot start: {why}"))?;
                tracing::info!("the idle job runs on card {}", card.index);
            }
            State::Running { supervisor, log, index } => {
                if let Some(status) = supervisor.try_wait()? {
                    self.clean_up_after(status, *index).await;
                    let log = path.display();
                    anyhow::bail!("has ended ({status}), and starts again in a minute: see {log}");
                } else if log.metadata()?.len() > MAX_LOG_BYTES {
                    log.set_len(0)?;
                }
            }
        }
        Ok(())
    }

    fn start(&self, job: &str, card: &Card, log: &std::path::Path) -> io::Result<State> {
        fs::create_dir_all(&self.logs)?;
        let log = File::options().create(true).append(true).open(log)?;
        let mut command = Command::new(&self.executable);
        command.args(["idle-job", "--", job]).process_group(0).stdin(Stdio::piped());
        command.env_remove("GPUMART_NOTIFY");
        command.envs([card.visibility(), (CARD, card.index.to_string())]);
        command.env(PROVIDER, self.provider.to_string());
        let supervisor = command.stdout(log.try_clone()?).stderr(log.try_clone()?).spawn()?;
        Ok(State::Running { supervisor, log, index: card.index })
    }

    /// A supervisor that was killed, as for lack of memory, has left its job running.
    async fn clean_up_after(&self, supervisor: ExitStatus, index: u32) {
        if supervisor.signal().is_some() {
            self.kill_orphans(Some(index)).await;
        }
    }

    /// Kills what is left of the job on one card, or on all.
    async fn kill_orphans(&self, index: Option<u32>) {
        let mut marks = vec![(PROVIDER, self.provider.to_string())];
        marks.extend(index.map(|it| (CARD, it.to_string())));
        if let Ok(Err(error)) = spawn_blocking(move || processes::kill_marked(&marks)).await {
            tracing::warn!("cannot look for what the idle job has left: {error}");
        }
    }

    fn mark(&self, card: &Label, is_running: bool) {
        self.allocator.send_if_modified(|allocator| {
            let marked = &mut allocator.health.idle_jobs;
            _ = if is_running { marked.insert(card.clone()) } else { marked.remove(card) };
            false
        });
    }

    /// Stops the jobs on some cards, all at once.
    async fn stop(&self, states: &mut BTreeMap<Label, State>, cards: &[Label]) {
        let running = cards.iter().filter_map(|card| match states.remove(card)? {
            State::Running { supervisor, index, .. } => Some((card, supervisor, index)),
            State::Due(_) => None,
        });
        let stop = async |(card, mut supervisor, index): (&Label, Child, u32)| {
            let clearing = async {
                // This closes its standard input, which is its signal to stop.
                if let Ok(status) = supervisor.wait().await {
                    self.clean_up_after(status, index).await;
                }
                while self.user_of(card).await.is_some() {
                    sleep(CLEAR_POLL).await;
                }
            };
            if timeout(CLEAR_TIMEOUT, clearing).await.is_err() {
                tracing::warn!("the idle job is stopped, but {card} is still in use");
                self.stuck.lock().insert(card.clone());
            }
            self.mark(card, false);
        };
        futures::future::join_all(Vec::from_iter(running).into_iter().map(stop)).await;
    }

    async fn user_of(&self, card: &Label) -> Option<String> {
        let (devices, card) = (self.devices.clone(), card.clone());
        spawn_blocking(move || devices.user_of(&card)).await.ok()?
    }

    /// Returns once nothing of the idle job is on these cards, which a lease has been granted.
    pub(crate) async fn vacate(&self, cards: &[Label]) -> io::Result<()> {
        self.stop(&mut *self.cards.lock().await, cards).await;
        for card in cards {
            let was_stuck = self.stuck.lock().contains(card);
            if was_stuck && self.user_of(card).await.is_some() {
                let why = format!("its owner's own work has not left {card}");
                return Err(io::Error::new(io::ErrorKind::ResourceBusy, why));
            }
        }
        Ok(())
    }
}
