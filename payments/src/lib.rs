//! Paying for leases: x402 v2's `batch-settlement` scheme, on both sides.
//!
//! One lease is one escrow [`Channel`]. A buyer's [`Wallet`] answers a 402 with a deposit and a
//! cumulative voucher, and a provider's [`Payee`] checks them; both are pure, and [`x402`] holds
//! the messages between them. The [`Chain`] client reads the escrow, a [`Sender`] funds and closes
//! channels, and each side writes to its [`Ledger`] before it sends or acknowledges a payment.
#![deny(clippy::indexing_slicing, clippy::unwrap_used, clippy::expect_used)]
#![cfg_attr(not(test), deny(clippy::arithmetic_side_effects))]

mod chain;
mod channel;
mod ledger;
mod payee;
mod secret;
mod wallet;
pub mod x402;

pub use chain::{Chain, ChainError, ChainSpec, Holdings, Sender, http_client};
pub use channel::{Channel, Settlement};
pub use ledger::{Answer, Entry, Ledger, LedgerError};
pub use payee::{Authentic, Payee, Rejection};
pub use secret::{KeyFileError, Secret};
pub use wallet::{BadQuote, Wallet};
