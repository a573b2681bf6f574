//! The operator's tools.
//!
//! `control` takes commands for a running daemon, and answers with a `report`. `steering` puts the
//! `settings` into effect. `monitor` serves metrics, and `alerts` calls a webhook. The `page` shows
//! an `overview`, which includes the cards' `energy`. `earnings` and [`doctor`] need no daemon.

mod alerts;
mod control;
pub mod doctor;
pub(crate) mod earnings;
mod energy;
mod monitor;
mod overview;
mod page;
mod report;
mod settings;
mod steering;

pub use self::{
    alerts::Problem,
    control::ControlCommand,
    earnings::earnings,
    page::HostPage,
    report::{CardState, MarketStatus, OpenLease, Report},
    settings::{AskingPrice, Change, Settings},
};
pub(crate) use self::{
    control::Control, energy::EnergyMeter, monitor::Monitor, settings::Stored, steering::Steering,
};
