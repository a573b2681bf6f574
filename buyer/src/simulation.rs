//! Exports what the simulation needs to run this crate's payer in a world of its own.

pub use crate::{
    buyer::{Lease, RentalRecord},
    payer::{WalletEnv, open, reconcile, reopen, top_up},
};
