//! Exports what the simulation needs to run this crate's payer in a simulated environment.

pub use crate::{
    budget::PaymentPlan,
    buyer::{Lease, RentalRecord},
    payer::{PayerEnv, open, reconcile, reopen, until_ended},
};
