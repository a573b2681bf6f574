//! What an operator uses: `control` of a running daemon, its `monitor`, `earnings` and the [`doctor`].

mod control;
pub mod doctor;
pub(crate) mod earnings;
mod monitor;

pub(crate) use self::{control::Control, monitor::Monitor};
pub use self::{
    control::{CardState, Instruction, OpenLease, Report, Standing},
    earnings::earnings,
};
