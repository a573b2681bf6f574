//! The parts of the process tests that the benchmarks run on.
#![allow(dead_code, reason = "the tests use the rest")]

#[path = "../../tests/processes/anvil.rs"]
pub(crate) mod anvil;
#[path = "../../tests/processes/chain.rs"]
pub(crate) mod chain;
#[path = "../../tests/processes/harness.rs"]
pub(crate) mod harness;
#[path = "../../tests/processes/namespaces.rs"]
pub(crate) mod namespaces;
#[path = "../../tests/processes/turns.rs"]
pub(crate) mod turns;
