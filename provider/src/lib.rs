//! The provider's daemon, which sells a host's GPUs.
//!
//! `daemon` starts everything. `devices` finds and monitors each `card`. The `allocator` decides,
//! by `placement`, which card or MIG slice a lease gets and what is left to offer. The `announcer`
//! gossips that. `api` serves the lease API. Each
//! `lease` has a task that drives a pure state machine, takes payments and settles, through the
//! clock, ledger and chain of `system_env`. Its job is a `worker_job`, a process that runs
//! `gpumart-runtime`. `disk` budgets storage, `gas` tracks fees, and `unserved` refunds refused
//! payments. `prices`, `operator` and the `idle` job are the operator's side.
#![cfg_attr(
    not(feature = "simulation"),
    allow(unreachable_pub, reason = "the simulation uses them")
)]

mod allocator;
mod announcer;
mod api;
mod card;
mod daemon;
mod devices;
mod disk;
mod gas;
mod idle;
mod lease;
mod operator;
mod placement;
mod prices;
#[cfg(feature = "simulation")]
pub mod simulation;
mod system_env;
mod unserved;
mod worker_job;
mod writers;

pub use self::{
    daemon::{Config, Provider},
    devices::{Inventory, SimulatedCards, Supply},
    idle::supervisor::supervise_idle_job,
    operator::{
        AskingPrice, CardState, Change, ControlCommand, HostPage, MarketStatus, OpenLease, Problem,
        Report, Settings, doctor, earnings,
    },
    prices::PriceRow,
};
