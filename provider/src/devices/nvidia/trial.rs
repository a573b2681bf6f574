//! Slices that are made for a check, and for no lease.

use std::sync::Arc;

use anyhow::anyhow;
use gpumart_protocol::{B256, LeaseId};

use super::{Instance, Rack, lock, slices};
use crate::{inventory::Card, nvml::GpuInstance};

/// A slice that the first [`Rack::tidy`] after its drop destroys.
pub(crate) struct TrialSlice {
    rack: Arc<Rack>,
    id: LeaseId,
    pub(crate) instance: Instance,
}

impl Drop for TrialSlice {
    fn drop(&mut self) {
        lock(&self.rack.trials).remove(&self.id);
    }
}

impl Rack {
    /// The smallest slice, at a place that is free on the card itself. `None` if there is none.
    pub(crate) fn trial_on(self: &Arc<Self>, card: &Card) -> anyhow::Result<Option<TrialSlice>> {
        let mut slices = lock(&self.slices);
        let device = self.driver.device(&card.uuid)?;
        let used = GpuInstance::all(&device)?.iter().fold(0, |used, instance| used | instance.span);
        let Some(profile) = card.profiles.first() else { return Ok(None) };
        let Some(&span) = profile.placements.iter().find(|span| *span & used == 0) else {
            return Ok(None);
        };
        let id = LeaseId::of_channel(B256::new(rand::random()));
        let made = slices.make(&self.driver, card, id, (&profile.name, span), self.patience.retry);
        let instance =
            made.map_err(|failure| anyhow!("cannot make a slice to try: {}", failure.why))?;
        lock(&self.trials).insert(id);
        Ok(Some(TrialSlice { rack: self.clone(), id, instance }))
    }

    /// A slice of any card, for trying the container engine. If no place is free it is one that
    /// exists, in which nothing will be run. `None` if no card is sold in slices.
    pub(crate) fn trial_slice(self: &Arc<Self>) -> anyhow::Result<Option<TrialSlice>> {
        let mut found = Ok(None);
        for card in self.cards.iter().filter(|card| !card.is_kept && !card.profiles.is_empty()) {
            found = self
                .trial_on(card)
                .and_then(|made| made.map_or_else(|| self.borrow_slice(card), Ok))
                .map(Some);
            if found.is_ok() {
                break;
            }
        }
        found
    }

    fn borrow_slice(self: &Arc<Self>, card: &Card) -> anyhow::Result<TrialSlice> {
        let device = self.driver.device(&card.uuid)?;
        let describe =
            |it: &GpuInstance<'_>| slices::describe(&self.driver, card, &device, it.id).ok();
        let instance = GpuInstance::all(&device)?.iter().find_map(describe);
        let instance = instance.ok_or_else(|| anyhow!("no card has room for a slice to try"))?;
        Ok(TrialSlice { rack: self.clone(), id: LeaseId::of_channel(B256::ZERO), instance })
    }
}
