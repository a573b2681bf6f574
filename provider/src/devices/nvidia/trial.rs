//! Temporary slices that are made for a check, and belong to no lease.

use std::sync::Arc;

use anyhow::anyhow;
use gpumart_protocol::{B256, LeaseId};
use gpumart_runtime::job::Instance;

use super::{NvidiaDevices, slices};
use crate::{card::Card, devices::nvml::GpuInstance};

/// A slice for a check. Once it is dropped, the next `tidy` destroys it.
pub(crate) struct TrialSlice {
    nvidia: Arc<NvidiaDevices>,
    id: LeaseId,
    pub(crate) instance: Instance,
}

impl Drop for TrialSlice {
    fn drop(&mut self) {
        self.nvidia.trials.lock().remove(&self.id);
    }
}

impl NvidiaDevices {
    /// Makes the smallest slice at a place that the driver shows as free, if there is one.
    pub(crate) fn trial_on(self: &Arc<Self>, card: &Card) -> anyhow::Result<Option<TrialSlice>> {
        let mut slices = self.slices.lock();
        let device = self.driver.device(&card.uuid)?;
        let used = GpuInstance::all(&device)?.iter().fold(0, |used, instance| used | instance.span);
        let Some(profile) = card.profiles.first() else { return Ok(None) };
        let free = profile.placements.iter().find(|span| *span & used == 0);
        let Some(&span) = free else { return Ok(None) };
        let id = LeaseId::of_channel(B256::new(rand::random()));
        let made = slices.make(&self.driver, card, id, (&profile.name, span), self.timeouts.retry);
        let instance = made.map_err(|it| anyhow!("cannot make a slice to try: {}", it.why))?;
        self.trials.lock().insert(id);
        Ok(Some(TrialSlice { nvidia: self.clone(), id, instance }))
    }

    pub(super) fn borrow_slice(self: &Arc<Self>, card: &Card) -> anyhow::Result<TrialSlice> {
        let device = self.driver.device(&card.uuid)?;
        let describe =
            |it: &GpuInstance<'_>| slices::describe(&self.driver, card, &device, it.id).ok();
        let instance = GpuInstance::all(&device)?.iter().find_map(describe);
        let instance = instance.ok_or_else(|| anyhow!("no card has room for a slice to try"))?;
        Ok(TrialSlice { nvidia: self.clone(), id: LeaseId::of_channel(B256::ZERO), instance })
    }
}
