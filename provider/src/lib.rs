//! Selling a host's GPUs.
//!
//! `inventory` finds the cards, and `stock` decides by `placement` which card or MIG slice a lease
//! gets and what is left to offer; `announcer` gossips that. `rack` looks after real cards, through
//! `nvml`. `api` is the lease API. Each lease has a task in `lease`, which drives a pure state
//! machine, takes the payments and settles, in the surroundings that `machine` gives it. `policy`,
//! `quota` and `control` are the operator's say in that, and `doctor` tries it all out for them.
//! `disk` reserves each lease's room, and bounds what ended leases keep.
//!
//! A lease's job runs under a [`worker`] process, which `launch` starts and which outlives the
//! daemon: the two speak only through the folder of `job`. A worker runs a WASI program itself, or
//! starts a `container` whose first process is [`inside`], and speaks to that over a `link`. A
//! daemon can sell a Kubernetes `cluster` in place of its own cards, and its workers then start
//! pods. The `site` says which of these a host has.
#![cfg_attr(
    not(feature = "simulation"),
    allow(unreachable_pub, reason = "the simulation uses them")
)]

mod announcer;
mod api;
mod cluster;
mod container;
mod control;
mod cuda_check;
mod daemon;
mod disk;
pub mod doctor;
mod earnings;
mod gas;
pub mod inside;
mod inventory;
mod job;
mod launch;
mod lease;
mod link;
mod listing;
mod machine;
mod monitor;
mod nvml;
mod placement;
mod policy;
mod prices;
mod quota;
mod rack;
#[cfg(feature = "simulation")]
pub mod simulation;
mod site;
mod socket;
mod stock;
mod unserved;
mod workdir;
pub mod worker;

pub use cluster::Kubernetes;
pub use container::{Containers, Internet, Mirror, read_logins};
pub use control::{CardState, Instruction, OpenLease, Report, Standing};
pub use daemon::{Config, Provider, Supply};
pub use earnings::earnings;
pub use inventory::{Inventory, SimulatedCards};
pub use policy::ImagePattern;
pub use prices::{PriceSource, Rates};
