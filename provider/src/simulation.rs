//! What tests and benchmarks need to run this crate's own leases and slices in an environment of
//! their making.

use std::{path::Path, sync::Arc, time::Duration};

use gpumart_protocol::{Announcement, Job, Label, LeaseId, Offer, Tariff, Usdc, sample};
use gpumart_runtime::{
    container::AccessPolicy,
    job::{Instance, Place},
};
use tokio::sync::watch;

use crate::{
    allocator::{Allocator, Claim, Grant, MinCharge},
    card::Resources,
    devices::{
        Devices, Inventory,
        nvidia::{NvidiaDevices, SliceTimeouts},
        nvml::Driver,
    },
    lease::Seller,
    prices::Rates,
};
pub use crate::{
    lease::{JobProcess, Lease, LeaseEnv, LeaseOrder, LeaseRecord, Leases, PayError},
    placement::{Candidate, best_slice, span},
};

const CLAIM: Claim = Claim::OnDemand { until: u64::MAX, priority: u8::MAX };

/// A host with no leases yet, on the sample network. Its least spot bid is half its price.
pub fn host<E: LeaseEnv>(env: E, inventory: &Inventory, price_per_hour: Usdc) -> Arc<Leases<E>> {
    let (identity, Announcement { mut host, .. }) =
        (sample::identity(1), sample::announcement(0, Vec::new()));
    host.runtimes.push(Label::lossy(Job::CONTAINER));
    let policy = AccessPolicy { any_registry: true, ..AccessPolicy::default() };
    let seller = Seller { network: sample::network(), host, policy, identity, storage_mib: 0 };
    Leases::new(env, seller, allocator(inventory, price_per_hour))
}

fn allocator(inventory: &Inventory, price_per_hour: Usdc) -> watch::Sender<Allocator> {
    let resources = Resources { cpu_millis: 8000, ram_mib: 65_536, disk_mib: 65_536 };
    let description = inventory.describe(sample::identity(1).key(), &[], resources);
    let mut allocator = inventory.allocator(&description);
    let price = Some(price_per_hour);
    let rates = Rates { price, spot: Some(price_per_hour.share(1, 2)), reserved: price };
    allocator.pools.reprice(&rates.into());
    allocator.selling.min_charge = MinCharge::fixed(Tariff::DEFAULT_MIN_CHARGE);
    watch::Sender::new(allocator)
}

/// A daemon's allocator and cards, with no money and no threads. Its caller drives each step.
pub struct Cards {
    allocator: watch::Sender<Allocator>,
    nvidia: NvidiaDevices,
}

impl Cards {
    /// Starts as a daemon does, with the leases that its ledger has as open.
    pub fn start(library: &Path, folder: &Path, open: &[(LeaseId, Place)]) -> anyhow::Result<Self> {
        let inventory = Inventory::detect(Driver::load_from(library, library.with_file_name(""))?)?;
        let allocator = allocator(&inventory, Usdc::from_micros(1));
        let timeouts = SliceTimeouts { retry: Duration::ZERO, cooldown: Duration::ZERO };
        let nvidia = NvidiaDevices::open(&inventory, &allocator, folder, timeouts)?
            .expect("the cards are NVML's");
        for (lease, place) in open {
            let places = vec![place.clone()];
            let grant = Grant { places, slice: None, claim: CLAIM, waits: false, is_paid: true };
            allocator.send_modify(|allocator| allocator.grants.restore(*lease, grant));
        }
        nvidia.tidy();
        Ok(Self { allocator, nvidia })
    }

    /// What can start now.
    pub fn offers(&self) -> Vec<Offer> {
        self.allocator.borrow().offers(0)
    }

    /// Takes a place for an offer, and makes its slice. The lease has the place either way.
    pub fn begin(&self, lease: LeaseId, offer: &Offer) -> (Place, anyhow::Result<Instance>) {
        let mut grant = None;
        self.allocator.send_modify(|it| grant = it.take(lease, (offer.id, 1), CLAIM, 0));
        let place = grant.expect("the offer is free").places.remove(0);
        let profile = offer.slice.as_ref().expect("it is a slice");
        let made = self.nvidia.create_slice(lease, &place, profile);
        (place, made.map(|instance| instance.expect("a real card has one")))
    }

    /// Frees a lease's place. Its slice stays until the next [`tidy`](Self::tidy).
    pub fn end(&self, lease: LeaseId) {
        self.allocator.send_modify(|allocator| _ = allocator.grants.release(lease));
    }

    /// What the daemon does each second, and after each lease.
    pub fn tidy(&self) {
        self.nvidia.tidy();
    }

    /// Looks at a card's health once.
    pub fn check_health(&self, card: usize) {
        self.nvidia.check_health(&mut self.nvidia.health_check(card));
    }

    /// Why a lease must end.
    pub fn fault(&self, lease: LeaseId) -> Option<String> {
        self.allocator.borrow().fault(lease)
    }

    /// Sells a delisted card again.
    pub fn relist(&self, card: &str) -> bool {
        self.nvidia.relist(card).unwrap_or(false)
    }
}
