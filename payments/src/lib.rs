//! Pays for leases with x402 v2, on both the buyer's and the provider's side.
//!
//! Each lease has one [`Channel`], whose accounting does no I/O: an escrow channel in the
//! `batch-settlement` scheme, or a series of plain transfers in `exact`. A buyer's [`Wallet`] pays
//! an HTTP 402 quote, a provider's [`Payee`] verifies the payment, and [`x402`] defines their
//! messages. All of them know the chain only by its [`ChainSpec`] and its ABI. Above them,
//! [`Chain`] reads the contracts and a [`Sender`] calls them. Each side writes to its [`Ledger`]
//! before it sends or acknowledges a payment. A [`PaymentPlan`] says how much to sign, and when.
#![deny(clippy::indexing_slicing, clippy::unwrap_used, clippy::expect_used)]
#![cfg_attr(not(test), deny(clippy::arithmetic_side_effects))]

mod abi;
mod chain;
mod channel;
mod entry;
mod keystore;
mod ledger;
mod outcome;
mod payee;
mod plan;
mod rail;
#[cfg(feature = "sample")]
#[doc(hidden)]
pub mod sample;
mod secret;
mod shared;
mod signature;
mod spec;
mod verified;
mod wallet;
pub mod x402;

pub use chain::{Chain, Delegation, Sender, http_client};
pub use channel::{Channel, Close, OnChainState, Settlement, Transfer, Withdrawal};
pub use entry::{FINALITY_S, LedgerEntry, Settled, Statement};
pub use ledger::{JobFilter, JobRow, Ledger, LedgerError, PaidResponse};
pub use outcome::{ChainError, Mined};
pub use payee::Payee;
pub use plan::{Meter, PaymentPlan};
pub use rail::{PaymentMethod, Rail};
pub use secret::{KeyFileError, Secret, write_private};
pub use shared::SharedState;
pub use spec::{ChainSpec, Endpoints};
pub use verified::{Rejection, TransferDryRun, VerifiedPayment};
pub use wallet::{BadQuote, UnsignedPayment, Wallet};
