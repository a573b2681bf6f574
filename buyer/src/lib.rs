//! The buyer, and its [`commands`].
//!
//! A `Buyer` holds the wallet and the ledger. It asks the `market`, and ranks by the `reputation` of
//! providers and by what it has `measured`. `rent` goes down the matches until a provider takes
//! its payment, `payer` keeps paying within the `budget`, and `settle` checks the receipt against
//! the chain, or where there is none, `showback`. A `session` is one lease's real surroundings, with the lease API as its `client`,
//! under `files`, `ports` and `stdio`, and a record of what it was `sent`. `jobfile` reads what people have written for other services.
//! `examine` checks a lease's hardware, for the buyer itself or for an `audit` that others `trust`.
//! Nothing that a node or a provider says is believed without a check.
#![cfg_attr(
    not(feature = "simulation"),
    allow(unreachable_pub, reason = "the simulation uses them")
)]

mod audit;
mod background;
mod budget;
mod buyer;
mod client;
pub mod commands;
mod context;
mod examine;
mod files;
mod image;
mod interrupt;
mod jobfile;
mod lanes;
mod market;
mod measured;
mod payer;
mod ports;
mod rent;
mod reputation;
mod sent;
mod session;
mod settle;
mod showback;
mod stagger;
mod stdio;
pub mod terminal;
mod trust;

/// What the simulation needs to run this crate's own payer in surroundings of its making.
#[cfg(feature = "simulation")]
pub mod simulation {
    pub use crate::{
        budget::Plan,
        buyer::{Lease, Record},
        payer::{Surroundings, open, reconcile, reopen, until_ended},
    };
}
