//! Runs the owner's own job on each whole card that has no lease, and clears it away for a lease.

pub(crate) mod supervisor;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io,
    path::PathBuf,
    process::Stdio,
    sync::Arc,
    time::Duration,
};

use gpumart_protocol::Label;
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

enum State {
    /// The job starts at this time.
    Due(Instant),
    /// Its supervisor, and its log.
    Running(Child, File),
}

pub(crate) struct IdleJobs {
    /// A line for `sh`.
    job: Option<String>,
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
        (executable, logs): (PathBuf, PathBuf),
        allocator: watch::Sender<Allocator>,
        devices: Arc<dyn Devices>,
    ) -> Arc<Self> {
        let (cards, stuck) = Default::default();
        Arc::new(Self { job, executable, logs, allocator, devices, cards, stuck })
    }

    pub(crate) async fn keep_running(self: Arc<Self>) {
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
                if let Err(error) = self.tend(job, card, state) {
                    tracing::warn!("the idle job on card {} {error}", card.index);
                    *state = State::Due(Instant::now() + RESTART_AFTER);
                    self.mark(&card.uuid, false);
                }
            }
        }
    }

    /// Starts the job if it is due. Fails if it cannot, or if it has ended.
    fn tend(&self, job: &str, card: &Card, state: &mut State) -> anyhow::Result<()> {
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
            State::Running(supervisor, log) => {
                if let Some(status) = supervisor.try_wait()? {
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
        command.envs([card.visibility(), ("GPUMART_CARD", card.index.to_string())]);
        let supervisor = command.stdout(log.try_clone()?).stderr(log.try_clone()?).spawn()?;
        Ok(State::Running(supervisor, log))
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
            State::Running(supervisor, _) => Some((card, supervisor)),
            State::Due(_) => None,
        });
        let stop = async |(card, mut supervisor): (&Label, Child)| {
            let clearing = async {
                // This closes its standard input, which is its signal to stop.
                let _ = supervisor.wait().await;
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
