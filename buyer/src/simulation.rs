//! What the simulation needs to run this crate's own payer in an environment of its making.

pub use crate::{
    budget::PaymentPlan,
    buyer::{Lease, RentalRecord},
    payer::{PayerEnv, open, reconcile, reopen, until_ended},
};
