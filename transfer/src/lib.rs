//! The buyer's connection to a lease, and the files that travel over it.
//!
//! A [`client`] calls the lease API, on one of the buyer's [`lanes`]. [`files`] lists, sends and
//! fetches folders through that. Nothing here knows of jobs or of money.
#![allow(missing_docs, reason = "only `gpumart-buyer` uses it")]

pub mod client;
pub mod files;
pub mod lanes;
pub mod progress;
pub mod text;
