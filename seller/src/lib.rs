//! What every seller does, whether it leases cards or sells tokens.
//!
//! [`funding`] gets a buyer's deposit mined and closes its channel, through the clock and the chain
//! of a [`SellerEnv`]. A [`GasPolicy`] keeps the minimum charge above what that costs. [`quota`]
//! limits each buyer, and [`Visibility`] checks that the nodes list the seller.

mod env;
pub mod funding;
mod gas;
pub mod quota;
pub mod visibility;

pub use self::{
    env::{LiveSeller, SellerEnv, SendFuture, connect},
    gas::{GAS_PER_CHANNEL, GasPolicy, GasState},
    visibility::Visibility,
};
