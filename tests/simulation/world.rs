//! Virtual time, seeded chance, and the tasks of processes that can crash.

use std::{
    collections::BTreeMap,
    future::pending,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use futures::{
    FutureExt,
    channel::oneshot,
    executor::LocalPool,
    future::{AbortHandle, BoxFuture, abortable},
    task::{LocalSpawnExt, SpawnExt},
};
use rand::{RngExt, SeedableRng, rngs::SmallRng};

use crate::{buyer::Books, chain::Chain, host::Host, tabs::TabWorld};

/// The chain's time at the start.
pub(crate) const EPOCH: u64 = 1_800_000_000;
/// After this nothing more goes wrong, so that everything can come to rest.
pub(crate) const CALM_MS: u64 = 900_000;

/// How often each thing happened.
pub(crate) type Tally = BTreeMap<String, u64>;

/// A fault in the accounting, to show that the rules would catch it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Bug {
    ProviderAcknowledgesBeforeWriting,
    BuyerSignsBeforeWriting,
    UnminedDepositCounts,
    StaleReadIsBelieved,
    ClaimsAllThatWasSigned,
    ClaimsOneMillionthLess,
    MeterRunsOnAfterTheJob,
    RefundIsForgotten,
    RestartForgetsLeases,
    StopIsIgnored,
    RestartForgetsASecondCard,
    HoldIsIgnored,
    ReservationStartsEarly,
    NoticeIsNotGiven,
    PullIsBilled,
    LeaseIsOpenedOffTheJournal,
    OutputsAreNotSynced,
    KeeperForgetsWhatItSigned,
    KeeperPaysTooLate,
    CountIsNotSent,
    BillIsNotChecked,
}

pub(crate) struct State {
    pub(crate) now_ms: u64,
    pub(crate) chain: Chain,
    pub(crate) host: Host,
    pub(crate) buyers: BTreeMap<u8, Books>,
    pub(crate) tabs: TabWorld,
    rng: SmallRng,
    /// Of a thousand: how often this seed's things go wrong.
    roughness: u64,
    timers: BTreeMap<(u64, u64), oneshot::Sender<()>>,
    timers_set: u64,
    starting: Vec<BoxFuture<'static, ()>>,
    tally: Tally,
    broken: Vec<String>,
}

#[derive(Clone)]
pub(crate) struct Sim {
    state: Arc<Mutex<State>>,
    bug: Option<Bug>,
    /// Without this, each lease is one whole card on demand, which runs a WASI program at once.
    pub(crate) is_varied: bool,
    tells: bool,
}

/// One run of a program. When it crashes, all of its tasks stop where they are.
#[derive(Clone, Default)]
pub(crate) struct Process(Arc<Mutex<Vec<AbortHandle>>>);

impl Process {
    /// The future ends, with `None` after a crash, when the task does.
    pub(crate) fn spawn<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &self,
        sim: &Sim,
        task: F,
    ) -> impl Future<Output = Option<T>> + use<T, F> {
        let ((task, handle), (done, result)) = (abortable(task), oneshot::channel());
        self.0.lock().unwrap().push(handle);
        sim.spawn(task.map(|value| drop(done.send(value.ok()))));
        result.map(|value| value.ok().flatten())
    }

    pub(crate) fn crash(&self) {
        self.0.lock().unwrap().drain(..).for_each(|task| task.abort());
    }
}

impl Sim {
    pub(crate) fn new(seed: u64, bug: Option<Bug>, is_varied: bool, tells: bool) -> Self {
        let mut rng = SmallRng::seed_from_u64(seed);
        let roughness = [0, 10, 30, 100][rng.random_range(0..4)];
        let (now_ms, chain, host, buyers, tabs, timers, timers_set, starting, tally, broken) =
            Default::default();
        let state = State {
            now_ms,
            chain,
            host,
            buyers,
            tabs,
            rng,
            roughness,
            timers,
            timers_set,
            starting,
            tally,
            broken,
        };
        Self { state: Arc::new(Mutex::new(state)), bug, is_varied, tells }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub(crate) fn now_ms(&self) -> u64 {
        self.state().now_ms
    }

    pub(crate) fn has(&self, bug: Bug) -> bool {
        self.bug == Some(bug)
    }

    pub(crate) fn between(&self, least: u64, most: u64) -> u64 {
        self.state().rng.random_range(least..=most)
    }

    pub(crate) fn one_in(&self, many: u64) -> bool {
        self.between(1, many) == 1
    }

    /// How long an upload or a pull takes. Some outlast the free start-up time.
    pub(crate) fn startup_ms(&self) -> u64 {
        if self.one_in(8) { self.between(590_000, 700_000) } else { self.between(0, 20_000) }
    }

    /// Whether something goes wrong now. `weight` makes it that much likelier than most things.
    pub(crate) fn mishap(&self, weight: u64) -> bool {
        let (dice, state) = (self.between(0, 999), self.state());
        state.now_ms < CALM_MS && dice < state.roughness * weight
    }

    pub(crate) fn note(&self, what: &str) {
        self.tell(|| what.to_owned());
        *self.state().tally.entry(what.to_owned()).or_default() += 1;
    }

    pub(crate) fn tell(&self, what: impl FnOnce() -> String) {
        if self.tells {
            println!("{:9.3} {}", self.now_ms() as f64 / 1000.0, what());
        }
    }

    pub(crate) fn require(&self, holds: bool, rule: impl FnOnce() -> String) {
        if !holds {
            let broken = format!("at {} ms, {}", self.now_ms(), rule());
            self.state().broken.push(broken);
        }
    }

    pub(crate) fn verdict(&self) -> Result<Tally, String> {
        // The host holds this world, which holds the host.
        let host = std::mem::take(&mut self.state().host);
        let tabs = std::mem::take(&mut self.state().tabs);
        drop((host, tabs));
        let state = self.state();
        if state.broken.is_empty() { Ok(state.tally.clone()) } else { Err(state.broken.join("; ")) }
    }

    pub(crate) async fn sleep(&self, time: Duration) {
        self.sleep_ms(time.as_millis() as u64).await;
    }

    pub(crate) async fn sleep_ms(&self, ms: u64) {
        let (wake, woken) = oneshot::channel();
        {
            let state = &mut *self.state();
            state.timers_set += 1;
            state.timers.insert((state.now_ms + ms, state.timers_set), wake);
        }
        let _ = woken.await;
    }

    /// A write to disk. The process may crash just before it or just after, or the disk be full.
    pub(crate) async fn write(
        &self,
        who: &str,
        crash: impl FnOnce(),
        write: impl FnOnce(&mut State),
    ) -> anyhow::Result<()> {
        let fate = if self.mishap(1) { self.between(1, 3) } else { 0 };
        if fate == 1 {
            self.note("write failed");
            anyhow::bail!("the disk is full");
        }
        if fate != 2 {
            write(&mut self.state());
        }
        if fate != 0 {
            self.note(&format!("{who} crashed at a write"));
            crash();
            pending::<()>().await;
        }
        Ok(())
    }

    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.state().starting.push(task.boxed());
    }

    /// Runs `first` and all that is spawned, until nothing waits for anything or it is `end_ms`.
    pub(crate) fn run(&self, end_ms: u64, first: impl Future<Output = ()> + 'static) {
        let mut pool = LocalPool::new();
        pool.spawner().spawn_local(first).unwrap();
        loop {
            pool.run_until_stalled();
            let mut state = self.state();
            if state.starting.is_empty() {
                let Some(((at, _), wake)) =
                    state.timers.pop_first().filter(|((at, _), _)| *at < end_ms)
                else {
                    return;
                };
                state.now_ms = at;
                let _ = wake.send(());
            }
            for task in state.starting.drain(..) {
                pool.spawner().spawn(task).unwrap();
            }
        }
    }
}
