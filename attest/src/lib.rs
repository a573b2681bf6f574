//! Verifies that hardware is what its offer claims. This crate does no I/O and reads no clock.
//!
//! [`report`] verifies the report that a chip in confidential-compute mode signs. [`challenge`]
//! sets and checks timed work for any card or slice, and has the prover without its GPU code.

pub mod challenge;
pub mod report;
