//! A host's real cards while they are being sold.
//!
//! `slices` makes and destroys each lease's MIG instance, and `device_files` finds its files.
//! `health` delists a card that fails. `cuda` withholds a card until CUDA starts on it or on a
//! `trial` slice. `threads` runs these checks and reads the devices, and `ops` implements
//! `Devices`. `boot_state` stores what must survive a restart of the daemon, but not a reboot.

mod boot_state;
mod cuda;
mod device_files;
mod health;
mod ops;
mod slices;
mod threads;
mod trial;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use gpumart_protocol::{Label, LeaseId, api::Reading};
use parking_lot::Mutex;
use tokio::sync::watch::Sender;

use self::{boot_state::BootState, cuda::Suspect, health::Fault, slices::Slices};
pub(crate) use self::{cuda::CudaCheck, trial::TrialSlice};
use super::{Devices, inventory::Inventory, nvml::Driver};
use crate::{
    allocator::{Allocator, WHOLE_CARD, Withheld},
    card::Card,
};

#[derive(Debug, Clone, Copy)]
pub(crate) struct SliceTimeouts {
    /// The pause between attempts to destroy a slice that is in a new one's way.
    pub(crate) retry: Duration,
    /// How long a card is withheld after it fails to make a slice.
    pub(crate) cooldown: Duration,
}

impl Default for SliceTimeouts {
    fn default() -> Self {
        Self { retry: Duration::from_millis(250), cooldown: Duration::from_secs(60) }
    }
}

/// The NVIDIA cards of this host. Every method but `readings` blocks.
#[derive(Debug)]
pub(crate) struct NvidiaDevices {
    driver: Arc<Driver>,
    cards: Vec<Card>,
    allocator: Sender<Allocator>,
    timeouts: SliceTimeouts,
    slices: Mutex<Slices>,
    faults: Mutex<BootState<Vec<Fault>>>,
    /// Cards that could not make a slice: since when, and why.
    cooldowns: Mutex<BTreeMap<Label, (Instant, String)>>,
    suspects: Mutex<BTreeMap<Label, Suspect>>,
    /// The made-up lease id of each trial slice.
    trials: Mutex<BTreeSet<LeaseId>>,
    /// Each ready slice's GPU instance id, for readers that must not wait for the `slices` lock.
    instances: Mutex<BTreeMap<LeaseId, u32>>,
    readings: Mutex<BTreeMap<LeaseId, Vec<Reading>>>,
    /// When each card may next be asked for a report.
    reports: Mutex<BTreeMap<Label, Instant>>,
}

impl NvidiaDevices {
    /// Returns `None` for simulated cards. Destroys no slice, as the open leases are not known yet.
    pub(crate) fn open(
        inventory: &Inventory,
        allocator: &Sender<Allocator>,
        folder: &Path,
        timeouts: SliceTimeouts,
    ) -> anyhow::Result<Option<Self>> {
        let Some(driver) = inventory.nvml.clone() else { return Ok(None) };
        allocator.send_modify(|it| it.pools.kept = inventory.kept());
        let boot = boot_state::boot_id(&driver.root);
        let nvidia = Self {
            slices: Mutex::new(Slices::open(folder, &boot)?),
            faults: Mutex::new(BootState::open(folder.join("faults.json"), &boot, Vec::clear)?),
            driver,
            cards: inventory.cards.clone(),
            allocator: allocator.clone(),
            timeouts,
            cooldowns: Mutex::default(),
            suspects: Mutex::default(),
            trials: Mutex::default(),
            instances: Mutex::default(),
            readings: Mutex::default(),
            reports: Mutex::default(),
        };
        nvidia.show_faults(&nvidia.faults.lock());
        *nvidia.instances.lock() = nvidia.slices.lock().ready();
        Ok(Some(nvidia))
    }

    fn card(&self, uuid: &Label) -> anyhow::Result<&Card> {
        self.cards.iter().find(|card| card.uuid == *uuid).with_context(|| format!("{uuid} is gone"))
    }

    fn is_leased(&self, card: &Card) -> bool {
        self.allocator.borrow().grants.leases_on(&card.uuid) > 0
    }

    fn is_kept(&self, card: &Card) -> bool {
        self.allocator.borrow().pools.kept.contains(&card.uuid)
    }

    /// Describes what other than a lease or the idle job is using a whole card.
    pub(crate) fn other_use(&self, card: &Card) -> Option<String> {
        let is_ours = || {
            self.is_leased(card) || self.allocator.borrow().health.idle_jobs.contains(&card.uuid)
        };
        // Ask again afterwards, since the driver's answer may be of a job that began meanwhile.
        (!is_ours()).then(|| self.user_of(&card.uuid))?.filter(|_| !is_ours())
    }

    fn cuda_fault(&self, card: &Card) -> Option<Withheld> {
        let why = self.suspects.lock().get(&card.uuid)?.why.clone();
        Some(Withheld { is_fault: why != cuda::UNTRIED, ..Withheld::all(why) })
    }

    fn tidy_slices(&self, card: &Card) {
        let mut slices = self.slices.lock();
        // Read this under the lock, since a lease enters the allocator before its slice is made.
        let mut open = Vec::from_iter(self.allocator.borrow().grants.leased().into_keys());
        open.extend(self.trials.lock().iter());
        let found = slices.sweep(&self.driver, card, |lease| open.contains(&lease));
        let unlisted = |why| Some(Withheld::broken(format!("its slices cannot be listed: {why}")));
        let found = found.unwrap_or_else(unlisted);
        let cooldown = self.cooldowns.lock().get(&card.uuid).cloned();
        let cooldown = cooldown.map(|(_, why)| format!("it could not make a slice: {why}"));
        self.withhold(card, cooldown.map(Withheld::broken).or(self.cuda_fault(card)).or(found));
        *self.instances.lock() = slices.ready();
        self.allocator.send_if_modified(|allocator| {
            allocator.health.vanished = slices.vanished();
            false
        });
    }

    fn withhold(&self, card: &Card, new: Option<Withheld>) {
        self.allocator.send_if_modified(|allocator| {
            let is_news = allocator.health.withheld.remove(&card.uuid) != new;
            match &new {
                _ if !is_news || allocator.pools.kept.contains(&card.uuid) => {}
                Some(new) => tracing::info!("{} is held back: {}", card.uuid, new.why),
                None => tracing::info!("{} is no longer held back", card.uuid),
            }
            allocator.health.withheld.extend(new.map(|new| (card.uuid.clone(), new)));
            is_news
        });
    }

    /// Whether the whole card has failed. A call on it could hang, and delay the other cards.
    fn is_failed(&self, uuid: &Label) -> bool {
        let allocator = self.allocator.borrow();
        allocator.health.faults.iter().any(|(at, _)| (&at.card, at.span) == (uuid, WHOLE_CARD))
    }
}
