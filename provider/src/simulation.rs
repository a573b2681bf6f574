//! What the simulation needs to run this crate's own leases in surroundings of its making.

use std::sync::Arc;

use gpumart_protocol::{Announcement, Usdc, sample};
use tokio::sync::watch;

use crate::{
    Inventory,
    inventory::Resources,
    stock::{Pricing, Stock},
};
pub use crate::{
    job::{Outcome, Spec},
    lease::{Job, Later, Lease, Leases, Order, Record, Refusal, Surroundings},
};

/// A host with no leases yet, on the sample network.
pub fn host<S: Surroundings>(
    world: S,
    inventory: &Inventory,
    price_per_hour: Usdc,
) -> Arc<Leases<S>> {
    let (identity, Announcement { host, .. }) =
        (sample::identity(1), sample::announcement(0, Vec::new()));
    let resources = Resources { cpu_millis: 8000, ram_mib: 65_536, disk_mib: 65_536 };
    let pricing = Pricing { provider: identity.key(), price_per_hour, declared: &[], resources };
    let stock = watch::Sender::new(Stock::new(inventory, &pricing));
    Arc::new(Leases {
        world,
        network: sample::network(),
        host,
        policy: Default::default(),
        identity,
        stock,
        live: Default::default(),
    })
}
