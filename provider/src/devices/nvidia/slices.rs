//! Makes and destroys MIG instances, and tracks which ones are ours.
//!
//! An instance does not say who made it: its id and UUID follow from its place. So each step is
//! recorded before it is taken, and an instance is destroyed only if a record accounts for it.

use std::{collections::BTreeMap, path::Path, thread::sleep, time::Duration};

use anyhow::Context;
use gpumart_protocol::{Label, LeaseId};
use gpumart_runtime::job::{Instance, Span};
use nvml_wrapper::error::NvmlError;
use serde::{Deserialize, Serialize};

use super::{boot_state::BootState, device_files};
use crate::{
    allocator::Withheld,
    card::Card,
    devices::nvml::{Device, Driver, GpuInstance, explain},
};

/// How many times to try destroying a slice in a new one's way, before the new one is refused.
const DESTROY_TRIES: u32 = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum SliceStage {
    /// The GPU instance is about to be made or destroyed, so it is ours only if it holds no compute
    /// instance.
    Bare,
    /// The GPU instance with this id is ours.
    Made(u32),
    /// The GPU instance with this id is ours, and has been handed to its lease.
    Ready(u32),
    /// A reboot or another program destroyed it.
    Gone,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct SliceRecord {
    lease: LeaseId,
    card: Label,
    profile: u32,
    span: Span,
    stage: SliceStage,
}

impl SliceRecord {
    fn accounts_for(&self, instance: &GpuInstance<'_>) -> Result<bool, NvmlError> {
        Ok((self.profile, self.span) == (instance.profile, instance.span)
            && match self.stage {
                SliceStage::Bare => instance.is_empty()?,
                SliceStage::Made(id) | SliceStage::Ready(id) => id == instance.id,
                SliceStage::Gone => false,
            })
    }
}

pub(super) struct SliceError {
    pub(super) why: String,
    /// Whether the card is at fault, so that another place on it would fail too.
    pub(super) is_card_fault: bool,
}

impl From<NvmlError> for SliceError {
    fn from(error: NvmlError) -> Self {
        Self { why: explain(&error), is_card_fault: true }
    }
}

impl From<anyhow::Error> for SliceError {
    fn from(error: anyhow::Error) -> Self {
        Self { why: format!("{error:#}"), is_card_fault: true }
    }
}

#[derive(Debug)]
pub(super) struct Slices(BootState<Vec<SliceRecord>>);

impl Slices {
    pub(super) fn open(folder: &Path, boot: &str) -> anyhow::Result<Self> {
        let void =
            |all: &mut Vec<SliceRecord>| all.iter_mut().for_each(|it| it.stage = SliceStage::Gone);
        BootState::open(folder.join("slices.json"), boot, void).map(Self)
    }

    pub(super) fn ready(&self) -> BTreeMap<LeaseId, u32> {
        let id = |note: &SliceRecord| {
            if let SliceStage::Ready(id) = note.stage { Some((note.lease, id)) } else { None }
        };
        self.0.items.iter().filter_map(id).collect()
    }

    pub(super) fn vanished(&self) -> Vec<LeaseId> {
        self.0.items.iter().filter(|it| it.stage == SliceStage::Gone).map(|it| it.lease).collect()
    }

    /// Replaces the record of a slice, or deletes it if `stage` is `None`.
    fn write(&mut self, note: &SliceRecord, stage: Option<SliceStage>) -> anyhow::Result<()> {
        let records = &mut self.0.items;
        records.retain(|it| (it.lease, &it.card, it.span) != (note.lease, &note.card, note.span));
        records.extend(stage.map(|stage| SliceRecord { stage, ..note.clone() }));
        self.0.save().context("cannot record the slice")
    }

    /// Makes a new GPU instance with one compute instance. Anything that a failure leaves behind is
    /// recorded, and is swept once the lease has ended.
    pub(super) fn make(
        &mut self,
        driver: &Driver,
        card: &Card,
        lease: LeaseId,
        (profile, span): (&Label, Span),
        retry: Duration,
    ) -> Result<Instance, SliceError> {
        let profile = card.profiles.iter().find(|it| it.name == *profile);
        let profile = profile.context("the card has no such profile")?.id;
        // The place was given to this lease, so any other lease that has a slice there has ended.
        let is_elsewhere = |note: &SliceRecord| note.span & span == 0;
        for tries_left in (0..DESTROY_TRIES).rev() {
            let (stuck, others) = self.clear(driver, card, is_elsewhere)?;
            if (stuck | others) & span == 0 {
                break;
            }
            if others & span != 0 || tries_left == 0 {
                let why = "its place is taken".to_owned();
                return Err(SliceError { why, is_card_fault: false });
            }
            sleep(retry);
        }

        let device = driver.device(&card.uuid)?;
        let note =
            SliceRecord { lease, card: card.uuid.clone(), profile, span, stage: SliceStage::Bare };
        self.write(&note, Some(SliceStage::Bare))?;
        let instance = match GpuInstance::create(&device, profile, span) {
            // Another program has just taken the place, so the instance there is not ours.
            Err(error @ NvmlError::UnexpectedVariant(_)) => {
                self.write(&note, None)?;
                return Err(SliceError { why: explain(&error), is_card_fault: false });
            }
            made => made?,
        };
        self.write(&note, Some(SliceStage::Made(instance.id)))?;
        instance.fill()?;
        let described = describe(driver, card, &device, instance.id)?;
        self.write(&note, Some(SliceStage::Ready(instance.id)))?;
        Ok(described)
    }

    /// Destroys a card's slices whose leases have ended, and returns the part that stays blocked.
    pub(super) fn sweep(
        &mut self,
        driver: &Driver,
        card: &Card,
        is_open: impl Fn(LeaseId) -> bool,
    ) -> Result<Option<Withheld>, String> {
        let found = self.clear(driver, card, |note| is_open(note.lease));
        let (stuck, others) = found.map_err(|failure| failure.why)?;
        let why = match (stuck, others) {
            (0, 0) => return Ok(None),
            (0, _) => "some of it is in slices that this provider did not make",
            _ => "the slice of a lease that has ended is still in use",
        };
        Ok(Some(Withheld { span: stuck | others, why: why.to_owned(), is_fault: false }))
    }

    /// Returns the spans of our slices that could not be destroyed, and of others' slices.
    fn clear(
        &mut self,
        driver: &Driver,
        card: &Card,
        stays: impl Fn(&SliceRecord) -> bool,
    ) -> Result<(Span, Span), SliceError> {
        let device = driver.device(&card.uuid)?;
        let (mut instances, mut stuck) = (GpuInstance::all(&device)?, 0);
        let notes = Vec::from_iter(self.0.items.iter().filter(|it| it.card == card.uuid).cloned());
        for note in notes {
            let mut own = None;
            if let Some(at) = instances.iter().position(|it| it.span == note.span)
                && note.accounts_for(&instances[at])?
            {
                own = Some(instances.swap_remove(at));
            }
            match (own, stays(&note), note.stage) {
                (Some(_), true, _) | (None, true, SliceStage::Gone) => {}
                (None, true, SliceStage::Ready(_)) => self.write(&note, Some(SliceStage::Gone))?,
                (None, ..) => self.write(&note, None)?,
                (Some(instance), false, _) => {
                    if let Err(SliceError { why, .. }) = self.destroy(&note, instance) {
                        tracing::debug!(lease = %note.lease, "cannot free its slice: {why}");
                        stuck |= note.span;
                    }
                }
            }
        }
        Ok((stuck, instances.iter().fold(0, |others, instance| others | instance.span)))
    }

    fn destroy(&mut self, note: &SliceRecord, instance: GpuInstance<'_>) -> Result<(), SliceError> {
        instance.empty()?;
        // A full disk must not keep a slice alive, and the next write catches up.
        let _ = self.write(note, Some(SliceStage::Bare));
        instance.destroy()?;
        let _ = self.write(note, None);
        Ok(())
    }
}

/// Looks up the UUID and device files that a job needs to use this GPU instance.
pub(super) fn describe(
    driver: &Driver,
    card: &Card,
    device: &Device<'_>,
    id: u32,
) -> anyhow::Result<Instance> {
    let slice = GpuInstance::device_of(device, id)?;
    let minor = card.minor.context("the card has no device file")?;
    let nodes = device_files::of_slice(&driver.root, minor, id, slice.compute_id)?;
    Ok(Instance { uuid: Label::lossy(&slice.device.uuid()?), nodes })
}
