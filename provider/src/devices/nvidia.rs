//! A host's real cards while they are being sold.
//!
//! `slices` makes and destroys each lease's MIG instance, whose device files are its `nodes`.
//! `health` delists a card that fails, and `cuda` holds one back until CUDA starts on it, or on a
//! `trial` slice of it. `watch` runs these beside the daemon, and reads what each lease's devices
//! are doing. What must outlast the daemon but not the boot is in a `memo`.

mod cuda;
mod health;
mod memo;
mod nodes;
mod slices;
mod trial;
mod watch;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow};
use gpumart_protocol::{
    B256, Label, LeaseId,
    api::{Reading, SignedReport},
};
use tokio::sync::watch::Sender;

pub use self::slices::Instance;
pub(crate) use self::{cuda::CudaCheck, nodes::Node, trial::TrialSlice, watch::Watch};
use self::{cuda::Doubt, health::Fault, memo::Memo, slices::Slices};
use crate::{
    Inventory,
    inventory::Card,
    nvml::{self, Driver},
    stock::{Place, Stock, WHOLE_CARD, Withheld},
};

/// A failed request for a report can wedge a card, so they are few, and fewer after a failure.
const REPORT_PAUSE: Duration = Duration::from_secs(2);
const FAILED_REPORT_PAUSE: Duration = Duration::from_secs(600);

/// How long trouble with a slice is waited out.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Patience {
    /// Between tries at destroying one that is in a new one's way.
    pub(crate) retry: Duration,
    /// How long a card that could not make one is not offered.
    pub(crate) rest: Duration,
}

impl Default for Patience {
    fn default() -> Self {
        Self { retry: Duration::from_millis(250), rest: Duration::from_secs(60) }
    }
}

/// Every method but [`readings`](Self::readings) blocks.
#[derive(Debug)]
pub(crate) struct Rack {
    driver: Arc<Driver>,
    cards: Vec<Card>,
    stock: Sender<Stock>,
    patience: Patience,
    slices: Mutex<Slices>,
    faults: Mutex<Memo<Vec<Fault>>>,
    /// Cards that could not make a slice: since when, and why.
    resting: Mutex<BTreeMap<Label, (Instant, String)>>,
    doubts: Mutex<BTreeMap<Label, Doubt>>,
    /// What stands for a lease, for each trial slice.
    trials: Mutex<BTreeSet<LeaseId>>,
    /// Each ready slice's GPU instance, for those who must not wait for `slices`.
    instances: Mutex<BTreeMap<LeaseId, u32>>,
    readings: Mutex<BTreeMap<LeaseId, Vec<Reading>>>,
    /// When each card may next be asked for a report.
    reports: Mutex<BTreeMap<Label, Instant>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Rack {
    /// `None` for simulated cards. It destroys nothing until the open leases are in the stock.
    pub(crate) fn open(
        inventory: &Inventory,
        stock: &Sender<Stock>,
        folder: &Path,
        patience: Patience,
    ) -> anyhow::Result<Option<Self>> {
        let Some(driver) = inventory.nvml.clone() else { return Ok(None) };
        let boot = memo::boot_id(&driver.root);
        let rack = Self {
            slices: Mutex::new(Slices::open(folder, &boot)?),
            faults: Mutex::new(Memo::open(folder.join("faults.json"), &boot, Vec::clear)?),
            driver,
            cards: inventory.cards.clone(),
            stock: stock.clone(),
            patience,
            resting: Mutex::default(),
            doubts: Mutex::default(),
            trials: Mutex::default(),
            instances: Mutex::default(),
            readings: Mutex::default(),
            reports: Mutex::default(),
        };
        rack.show_faults(&lock(&rack.faults));
        *lock(&rack.instances) = lock(&rack.slices).ready();
        Ok(Some(rack))
    }

    fn card(&self, uuid: &Label) -> anyhow::Result<&Card> {
        self.cards.iter().find(|card| card.uuid == *uuid).with_context(|| format!("{uuid} is gone"))
    }

    /// Makes a lease's slice, at the place that the stock has given it.
    pub(crate) fn make(
        &self,
        lease: LeaseId,
        place: &Place,
        profile: &Label,
    ) -> anyhow::Result<Instance> {
        let card = self.card(&place.card)?;
        let made = {
            let mut slices = lock(&self.slices);
            let made =
                slices.make(&self.driver, card, lease, (profile, place.span), self.patience.retry);
            *lock(&self.instances) = slices.ready();
            made
        };
        made.map_err(|failure| {
            if failure.is_the_cards {
                lock(&self.resting)
                    .insert(card.uuid.clone(), (Instant::now(), failure.why.clone()));
            }
            self.tidy();
            anyhow!("cannot make a {profile} slice: {}", failure.why)
        })
    }

    fn is_leased(&self, card: &Card) -> bool {
        self.stock.borrow().leases_on(&card.uuid) > 0
    }

    /// What, beside a lease, is using a whole card.
    pub(crate) fn other_use(&self, card: &Card) -> Option<String> {
        (!card.is_sold_in_use && !self.is_leased(card))
            .then(|| nvml::other_use(&self.driver, card))?
    }

    fn doubt_of(&self, card: &Card) -> Option<String> {
        lock(&self.doubts).get(&card.uuid).map(|doubt| doubt.why.clone())
    }

    /// Destroys our slices whose leases have ended, and tells the stock what cannot be sold.
    pub(crate) fn tidy(&self) {
        lock(&self.resting).retain(|_, (since, _)| since.elapsed() < self.patience.rest);
        for card in self.cards.iter().filter(|card| !self.is_failed(&card.uuid)) {
            if card.profiles.is_empty() {
                self.withhold(
                    card,
                    self.other_use(card).or(self.doubt_of(card)).map(Withheld::all),
                );
            } else {
                self.tidy_slices(card);
            }
        }
    }

    fn tidy_slices(&self, card: &Card) {
        let mut slices = lock(&self.slices);
        // Read under the lock: a lease is in the stock before its slice is made.
        let mut open: Vec<LeaseId> = self.stock.borrow().leased().keys().copied().collect();
        open.extend(lock(&self.trials).iter());
        let found = slices.sweep(&self.driver, card, |lease| open.contains(&lease));
        let found = found.unwrap_or_else(|why| {
            Some(Withheld::all(format!("its slices cannot be listed: {why}")))
        });
        let resting = lock(&self.resting)
            .get(&card.uuid)
            .map(|(_, why)| format!("it could not make a slice: {why}"));
        self.withhold(card, resting.or(self.doubt_of(card)).map(Withheld::all).or(found));
        *lock(&self.instances) = slices.ready();
        self.stock.send_if_modified(|stock| {
            stock.vanished = slices.vanished();
            false
        });
    }

    fn withhold(&self, card: &Card, new: Option<Withheld>) {
        self.stock.send_if_modified(|stock| {
            let is_news = stock.withheld.remove(&card.uuid) != new;
            match &new {
                _ if !is_news || card.is_kept => {}
                Some(new) => tracing::info!("{} is held back: {}", card.uuid, new.why),
                None => tracing::info!("{} is no longer held back", card.uuid),
            }
            stock.withheld.extend(new.map(|new| (card.uuid.clone(), new)));
            is_news
        });
    }

    /// Whether all of a card has failed. A call on it could hang, and hold up the other cards.
    fn is_failed(&self, uuid: &Label) -> bool {
        self.stock.borrow().faults.iter().any(|(at, _)| (&at.card, at.span) == (uuid, WHOLE_CARD))
    }

    /// A lease's newest figures, if they have been read yet.
    pub(crate) fn readings(&self, lease: LeaseId) -> Option<Vec<Reading>> {
        lock(&self.readings).get(&lease).cloned()
    }

    /// A signed report of each card. `None` unless they are all in confidential-compute mode.
    pub(crate) fn reports(
        &self,
        cards: &[Label],
        nonce: B256,
    ) -> Option<anyhow::Result<Vec<SignedReport>>> {
        let signs = |uuid| self.card(uuid).is_ok_and(|it| it.details.confidential == Some(true));
        let report = |uuid: &Label| {
            let mut due = lock(&self.reports);
            let wait = due.get(uuid).map(|at| at.saturating_duration_since(Instant::now()));
            anyhow::ensure!(
                wait <= Some(REPORT_PAUSE),
                "{uuid} has lately failed to sign a report"
            );
            std::thread::sleep(wait.unwrap_or_default());
            let report = self.driver.report(uuid, nonce);
            let pause = if report.is_ok() { REPORT_PAUSE } else { FAILED_REPORT_PAUSE };
            due.insert(uuid.clone(), Instant::now() + pause);
            report.with_context(|| format!("{uuid} signs no report"))
        };
        cards.iter().all(signs).then(|| cards.iter().map(report).collect())
    }
}
