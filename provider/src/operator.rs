//! The operator's tools: `control` of a running daemon, `monitor`, `earnings` and [`doctor`].

mod control;
pub mod doctor;
pub(crate) mod earnings;
mod monitor;

pub(crate) use self::{control::Control, monitor::Monitor};
pub use self::{
    control::{CardState, ControlCommand, MarketStatus, OpenLease, Report},
    earnings::earnings,
};
