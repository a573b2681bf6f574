//! Finds a daemon's cards, and operates on them.
//!
//! Each kind of card implements [`Devices`]: `nvidia` (through `nvml`), `amd`, simulated cards,
//! and the nodes of a `cluster`. [`Supply::open`] is the only place that chooses among them.

pub(crate) mod amd;
mod cluster;
mod inventory;
pub(crate) mod nvidia;
pub(crate) mod nvml;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use futures::future::{BoxFuture, pending};
use gpumart_protocol::{
    B256, Evidence, Label, LeaseId, PeerKey, Score,
    api::{Reading, SignedReport},
};
use gpumart_runtime::{
    RuntimeConfig,
    container::Containers,
    job::{DeviceFile, Hardware, Instance, Place},
    kubernetes::Kubernetes,
};
use tokio::sync::watch;

pub use self::inventory::{Inventory, SimulatedCards};
use self::{
    amd::AmdDevices,
    nvidia::{NvidiaDevices, TrialSlice},
};
use crate::{allocator::Allocator, card::Resources};

/// Is called with each lease whose devices are busy.
pub(crate) type OnBusy = Box<dyn Fn(LeaseId) + Send>;

/// One kind of card. The defaults suit cards that the daemon does not touch itself. Methods that
/// are not async may block, except for `readings`.
#[async_trait]
pub(crate) trait Devices: Send + Sync {
    /// Runs the checks that must precede any sale, and returns the task that keeps the allocator
    /// current. Call it once the open leases are in the allocator.
    async fn monitor(
        self: Arc<Self>,
        _: Arc<RuntimeConfig>,
        _: OnBusy,
    ) -> anyhow::Result<BoxFuture<'static, ()>> {
        Ok(Box::pin(pending()))
    }

    /// Makes a lease's slice, at the place that the allocator has given it.
    fn create_slice(
        &self,
        _: LeaseId,
        _: &Place,
        _profile: &Label,
    ) -> anyhow::Result<Option<Instance>> {
        Ok(None)
    }

    /// The files that a container needs for these devices, if no toolkit names them.
    fn device_files(&self, _devices: &[Label]) -> Vec<DeviceFile> {
        Vec::new()
    }

    /// Finds a slice on which to try the container engine. `None` if no card is sold in slices.
    fn trial_slice(self: Arc<Self>) -> anyhow::Result<Option<TrialSlice>> {
        Ok(None)
    }

    /// Destroys the slices of ended leases, and tells the allocator what cannot be sold.
    fn tidy(&self) {}

    /// Describes what is using a whole card now, unless it is sold in use.
    fn user_of(&self, _card: &Label) -> Option<String> {
        None
    }

    /// The power that each card draws, of those that say.
    fn watts(&self) -> BTreeMap<Label, u32> {
        BTreeMap::new()
    }

    /// A lease's latest readings, if there are any.
    fn readings(&self, _: LeaseId) -> Option<Vec<Reading>> {
        None
    }

    /// A signed report of each card. `None` unless they are all in confidential-compute mode.
    fn reports(&self, _cards: &[Label], _nonce: B256) -> Option<anyhow::Result<Vec<SignedReport>>> {
        None
    }

    /// Tests the hardware of a job that failed early. If it is faulty, withholds it and says why.
    fn diagnose(&self, _: &RuntimeConfig, _: Hardware) -> Option<String> {
        None
    }

    /// Withholds each idle card until it has been checked again, as after a driver upgrade.
    fn recheck_idle_cards(&self) {}

    /// Sells a delisted card again, by its index or its UUID. Returns whether there was one.
    fn relist(&self, _card: &str) -> io::Result<bool> {
        Ok(false)
    }
}

/// The root of the driver's `/dev`, `/proc` and `/sys`. This is `/` except for a fake driver.
fn driver_root() -> PathBuf {
    std::env::var_os("GPUMART_TEST_DRIVER_ROOT").unwrap_or("/".into()).into()
}

pub(crate) struct Simulated;

impl Devices for Simulated {}

/// What a daemon sells.
#[derive(Debug, Clone)]
pub enum Supply {
    /// The host's own cards, with container settings if containers are to be offered.
    Cards(Inventory, Option<Containers>),
    /// The cards of a Kubernetes cluster.
    Cluster(Kubernetes),
}

pub(crate) struct OpenSupply {
    pub(crate) allocator: watch::Sender<Allocator>,
    pub(crate) devices: Arc<dyn Devices>,
    pub(crate) runtimes: RuntimeConfig,
}

/// The facts about the daemon that [`Supply::open`] needs.
pub(crate) struct SupplyOwner<'a> {
    pub(crate) provider: PeerKey,
    pub(crate) declared: &'a [Score],
    pub(crate) worker: PathBuf,
    pub(crate) folder: &'a Path,
    pub(crate) disk_mib: u64,
    /// With open leases, a daemon must start even if its cluster is down, so as to settle them.
    pub(crate) has_open_leases: bool,
}

impl Supply {
    pub(crate) fn kept(&self) -> BTreeSet<Label> {
        if let Self::Cards(inventory, _) = self { inventory.kept() } else { BTreeSet::new() }
    }

    pub(crate) fn keep_only(&mut self, kept: &BTreeSet<Label>) {
        if let Self::Cards(inventory, _) = self {
            inventory.cards.iter_mut().for_each(|card| card.is_kept = kept.contains(&card.uuid));
        }
    }

    pub(crate) fn is_simulated(&self) -> bool {
        matches!(self, Self::Cards(it, _) if it.evidence == Evidence::Simulated)
    }

    /// Finds the cards, and tries the runtimes. An engine that fails its trial is left out.
    pub(crate) async fn open(&self, owner: SupplyOwner<'_>) -> anyhow::Result<OpenSupply> {
        let (inventory, containers) = match self {
            Self::Cards(inventory, containers) => (inventory, containers.clone()),
            Self::Cluster(chosen) => return cluster::open(chosen.clone(), owner).await,
        };
        inventory.left_out.iter().for_each(|why| tracing::warn!("{why}"));
        let resources = Resources::measure(owner.disk_mib)?;
        let description = inventory.describe(owner.provider, owner.declared, resources);
        let allocator = watch::Sender::new(inventory.allocator(&description));
        let nvidia = NvidiaDevices::open(inventory, &allocator, owner.folder, Default::default())?;
        let devices: Arc<dyn Devices> = match (nvidia, inventory.amd_root.clone()) {
            (Some(nvidia), _) => Arc::new(nvidia),
            (_, Some(root)) => Arc::new(AmdDevices::new(root, inventory.cards.clone(), &allocator)),
            _ => Arc::new(Simulated),
        };
        let mut runtimes = inventory.runtime_config(owner.worker, owner.folder);
        if let Some(chosen) = containers {
            let tried = inventory.try_containers(devices.clone(), chosen, owner.folder).await;
            runtimes.containers =
                tried.inspect_err(|why| tracing::warn!("containers are not offered: {why:#}")).ok();
        }
        Ok(OpenSupply { allocator, devices, runtimes })
    }
}
