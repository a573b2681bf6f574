//! Describes a host's cards, their MIG instances, and the faults to inject.

use std::collections::BTreeMap;

use gpumart_market::{Model, SliceModel};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::Chip;

pub(crate) type NvmlResult<T = ()> = Result<T, NvmlStatus>;

/// NVML's errors, by their codes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum NvmlStatus {
    InvalidArgument = 2,
    NotSupported = 3,
    NoPermission = 4,
    NotFound = 6,
    InsufficientSize = 7,
    Timeout = 10,
    GpuIsLost = 15,
    InUse = 19,
    InsufficientResources = 23,
    VersionMismatch = 25,
    Unknown = 999,
}

/// The fake driver's whole state.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    /// The driver's version.
    pub driver: String,
    /// 12040 for CUDA 12.4.
    pub cuda: i32,
    /// The cards, in NVML's order.
    pub cards: Vec<Card>,
    /// The pairs of cards that NVLink joins.
    pub links: Vec<(usize, usize)>,
    /// Whether the caller lacks the rights to list, make and destroy instances.
    pub unprivileged: bool,
    /// Events that have not been read.
    pub xids: Vec<Xid>,
    /// One-shot faults: the next call whose name contains the text only returns the status.
    pub refusals: Vec<(String, NvmlStatus)>,
    /// Simulates a crash of the caller. After this many more calls, one call takes effect but
    /// reports failure, and all later calls fail with no effect.
    pub calls_left: Option<i32>,
    /// How many instances have been created.
    pub made: u64,
    /// How many attestation reports have been requested.
    pub reports_asked: u32,
}

/// A GPU.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the fields are what NVML calls them")]
pub struct Card {
    pub name: String,
    pub uuid: String,
    pub minor: u32,
    pub vram_mib: u64,
    pub used_mib: u64,
    pub capability: (u8, u8),
    pub pcie_generation: u32,
    pub pcie_lanes: u32,
    /// `None` if the card has no ECC.
    pub ecc: Option<bool>,
    /// `None` if the card does not report its power.
    pub milliwatts: Option<u32>,
    pub celsius: u32,
    pub utilization: u32,
    /// The number of compute processes. Their ids count up from [`Self::FIRST_PID`].
    pub processes: u32,
    /// How many of those processes, counting from the first, also use graphics.
    pub drawing: u32,
    /// Whether the card shares the host's memory and has none of its own, like a GB10.
    pub has_no_memory: bool,
    /// Whether it is in MIG mode.
    pub mig: bool,
    pub instances: Vec<Instance>,
    /// Whether it has fallen off the bus.
    pub lost: bool,
    /// The attestation chip. A host is in confidential-compute mode if any card has one.
    pub chip: Option<Chip>,
}

/// A GPU instance.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Instance {
    /// A number that is never reused, unlike the identifiers that NVML exposes.
    pub serial: u64,
    /// NVML's id: the lowest that was free when the instance was created.
    pub id: u32,
    /// Its profile's id.
    pub profile: u32,
    /// Its first memory slice.
    pub start: u32,
    /// Its number of memory slices.
    pub size: u32,
    /// The profile of its compute instance, if it has one.
    pub compute: Option<u32>,
    /// How many more attempts to destroy it will fail with `InUse`.
    pub in_use: u32,
    /// Its memory in use.
    pub used_mib: u64,
    /// Its utilization, in percent.
    pub utilization: u32,
}

/// A critical error.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Xid {
    /// The card's index.
    pub card: usize,
    /// The Xid code.
    pub number: u64,
    /// The id of the instance that it is confined to.
    pub instance: Option<u32>,
}

impl Machine {
    /// Creates cards with these NVML names, such as `NVIDIA H100 80GB HBM3`. The first UUID is all
    /// ones, the second all twos. Minor numbers are in reverse order, as they can be on real hosts.
    pub fn of(names: &[&str]) -> Self {
        let card = |(index, name): (usize, &&str)| {
            let model = Model::reported_as(name);
            let digits = |count| format!("{:x}", index + 1).repeat(count);
            Card {
                name: (*name).to_owned(),
                uuid: format!("GPU-{}", [8, 4, 4, 4, 12].map(digits).join("-")),
                minor: (names.len() - 1 - index) as u32,
                vram_mib: model.map_or(12_288, |model| model.vram_mib),
                capability: model.map_or((8, 6), |model| model.capability),
                pcie_generation: 4,
                pcie_lanes: 16,
                celsius: 30,
                ..Card::default()
            }
        };
        let cards = names.iter().enumerate().map(card).collect();
        Self { driver: "550.90.07".to_owned(), cuda: 12_040, cards, ..Self::default() }
    }

    /// Makes a GPU instance with no compute instance, as the driver or the card's owner would.
    pub fn create(&mut self, card: usize, profile: u32, start: u32) -> NvmlResult<&mut Instance> {
        let card = &mut self.cards[card];
        let &SliceModel { size, starts, .. } = card.profile(|it| it.id == profile)?;
        if !starts.contains(&start) {
            return Err(NvmlStatus::InvalidArgument);
        }
        if card.instances.iter().any(|it| it.start < start + size && start < it.start + it.size) {
            return Err(NvmlStatus::InsufficientResources);
        }
        let id = (1..).find(|id| card.instances.iter().all(|it| it.id != *id)).unwrap_or_default();
        self.made += 1;
        let made = Instance { serial: self.made, id, profile, start, size, ..Instance::default() };
        Ok(card.instances.push_mut(made))
    }
}

impl Card {
    /// The id of the first process on a card.
    pub const FIRST_PID: u32 = 4001;

    /// Returns the model's MIG profiles, even outside MIG mode. As on real cards, the smallest also
    /// has a `+me` variant with media engines.
    pub(crate) fn profiles(&self) -> &'static [SliceModel] {
        static BY_NAME: Mutex<BTreeMap<String, &[SliceModel]>> = Mutex::new(BTreeMap::new());
        let twin =
            |it: &SliceModel| SliceModel { name: it.name.clone() + "+me", index: 7, id: 20, ..*it };
        let look_up = || {
            let model = Model::reported_as(&self.name);
            let mut profiles = model.map(Model::slices).unwrap_or_default();
            profiles.extend(profiles.first().map(twin));
            &*profiles.leak()
        };
        BY_NAME.lock().entry(self.name.clone()).or_insert_with(look_up)
    }

    pub(crate) fn profile(
        &self,
        wanted: impl Fn(&SliceModel) -> bool,
    ) -> NvmlResult<&'static SliceModel> {
        self.profiles().iter().find(|it| self.mig && wanted(it)).ok_or(NvmlStatus::NotSupported)
    }

    /// The UUID depends on the profile and placement, so an instance recreated there gets the same.
    pub fn mig_uuid(&self, instance: &Instance) -> String {
        format!("MIG-{:04x}{:04x}{}", instance.profile, instance.start, &self.uuid[12..])
    }
}
