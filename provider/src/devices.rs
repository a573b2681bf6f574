//! Finds a daemon's cards, and operates on them.
//!
//! Each kind of card implements [`Devices`]: `nvidia` (through `nvml`), simulated cards, and the
//! nodes of a `cluster`. [`Supply::open`] is the only place that chooses among them.

mod cluster;
mod inventory;
pub(crate) mod nvidia;
pub(crate) mod nvml;

use std::{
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
    job::{Hardware, Instance, Place},
    kubernetes::Kubernetes,
};
use tokio::sync::watch;

pub use self::inventory::{Inventory, SimulatedCards};
use self::nvidia::{NvidiaDevices, TrialSlice};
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

    /// Finds a slice on which to try the container engine. `None` if no card is sold in slices.
    fn trial_slice(self: Arc<Self>) -> anyhow::Result<Option<TrialSlice>> {
        Ok(None)
    }

    /// Destroys the slices of ended leases, and tells the allocator what cannot be sold.
    fn tidy(&self) {}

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
        let devices: Arc<dyn Devices> = match nvidia {
            Some(nvidia) => Arc::new(nvidia),
            None => Arc::new(Simulated),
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
