//! Selling a host's GPUs.
//!
//! `inventory` finds the cards, and `stock` decides which card or MIG slice a lease gets and what
//! is left to offer; `announcer` gossips that. `api` is the lease API. Each lease has a task in
//! `lease`, which drives a pure state machine, takes the payments and settles, in the
//! surroundings that `machine` gives it. Its job runs in a
//! [`worker`] process, which outlives the daemon: the two speak only through the files of `job`.
#![cfg_attr(
    not(feature = "simulation"),
    allow(unreachable_pub, reason = "the simulation uses them")
)]

mod announcer;
mod api;
mod daemon;
mod earnings;
mod gas;
mod inventory;
mod job;
mod lease;
mod machine;
#[cfg(feature = "simulation")]
pub mod simulation;
mod stock;
mod workdir;
pub mod worker;

pub use daemon::{Config, Provider};
pub use earnings::earnings;
pub use inventory::{Inventory, SimulatedCards};
