//! The buyer, and its [`commands`].
//!
//! A `Buyer` holds the wallet and the ledger. `rent` goes down the matches until a provider takes
//! its payment, `renew` keeps paying within the `budget`, and `settle` checks the receipt against
//! the chain. `client` is the lease API from this side, under `files` and `stdio`. Nothing that a
//! node or a provider says is believed without a check.

mod budget;
mod buyer;
mod client;
pub mod commands;
mod files;
mod interrupt;
mod renew;
mod rent;
mod settle;
mod stdio;
pub mod terminal;
