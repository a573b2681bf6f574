//! Sets timed work that only the claimed hardware can finish, and that is cheap to verify.
//!
//! A [`Challenge`] is sized from a [`HardwareClaim`]. It has many independent results: rows
//! multiplied by a chain of matrices (`compute`), or random walks over a card's memory (`memory`).
//! The [`Prover`] must commit to all of them before a deadline (`commit`). Only then does the
//! verifier (`verifier`) pick [`SAMPLES`] of them and recompute those.

mod commit;
mod compute;
mod memory;
mod prover;
mod size;
mod verifier;

use anyhow::ensure;
use gpumart_protocol::{B256, PeerKey};
use serde::{Deserialize, Serialize};

pub use self::{
    commit::Opening,
    compute::Compute,
    memory::Memory,
    prover::{Cpu, Device, Prover},
    size::HardwareClaim,
    verifier::{Inconclusive, MeasuredRates, ProverLink, Verifier, examine},
};

/// Results checked per device. A prover with half of its results right passes once in 2³² times.
pub const SAMPLES: usize = 32;
const MAX_RESULTS: u64 = 1 << 24;
/// 2⁶⁴ over the golden ratio.
const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// Work for each device of a lease.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[allow(missing_docs)]
pub enum Challenge {
    Compute(Compute),
    Memory(Memory),
}

impl Challenge {
    /// The number of results that the task produces.
    pub fn results(&self) -> u64 {
        match self {
            Self::Compute(task) => task.rows,
            Self::Memory(task) => task.walkers,
        }
    }

    /// Operations for a compute task, and bytes read for a memory task.
    pub fn work(&self) -> u64 {
        match self {
            Self::Compute(task) => task.operations(),
            Self::Memory(task) => task.read_bytes(),
        }
    }

    /// Computes the results at the indices `picks`. `filled` is the seed of the prepare step.
    pub fn compute_results(&self, filled: Seed, seed: Seed, picks: &[u64]) -> Vec<u64> {
        match self {
            Self::Compute(task) => task.results(seed, picks),
            Self::Memory(task) => {
                picks.iter().map(|it| task.recompute_walk(filled, seed, *it)).collect()
            }
        }
    }

    /// Checks the task's sizes, so that later arithmetic on them cannot overflow.
    fn validate(&self) -> anyhow::Result<()> {
        let (results, step) = (self.results(), commit::CHUNK_RESULTS);
        let is_valid = (step..=MAX_RESULTS).contains(&results) && results.is_multiple_of(step);
        ensure!(is_valid, "a task has a multiple of {step} results, up to {MAX_RESULTS}");
        match self {
            Self::Compute(task) => task.validate(),
            Self::Memory(task) => task.validate(),
        }
    }
}

/// The seed from which all of a task's pseudorandom data is generated.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seed(pub B256);

impl Seed {
    /// Derives a new seed that reveals nothing about this one.
    pub fn derive(self, purpose: &str, number: u64) -> Self {
        let material = [purpose.as_bytes(), &number.to_le_bytes()].concat();
        Self(B256::new(blake3::keyed_hash(&self.0, &material).into()))
    }

    /// Derives a per-device seed, so that no other card's or provider's answer can be reused.
    fn for_device(self, provider: PeerKey, index: usize) -> Self {
        self.derive(&format!("device of {provider}"), index as u64)
    }

    fn key(self, purpose: &str, number: u64) -> u64 {
        let Self(bytes) = self.derive(purpose, number);
        u64::from_le_bytes(std::array::from_fn(|index| bytes[index]))
    }
}

/// A verifier's request. Each request and each reply is one line of JSON.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Request {
    /// Load the libraries and fill the memory. This is not timed.
    Prepare { task: Challenge, seed: Seed },
    /// Compute the results and commit to them.
    Run { seed: Seed },
    /// Reveal the results at these indices, for each device.
    Open { picks: Vec<Vec<u64>> },
}

/// A prover's reply.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    /// The task is prepared.
    Ready,
    /// Each device's Merkle root.
    Committed(Vec<B256>),
    /// The opening of each picked result, for each device.
    Opened(Vec<Vec<Opening>>),
    /// The prover cannot run this task, for the given reason.
    Refused(String),
    /// The prover cannot run any task, for example because its host has no cuBLAS.
    Unable(String),
}

/// SplitMix64's finalizer. It need not be a cryptographic hash, because a result is only ever
/// compared with the verifier's own recomputation.
fn mix(mut x: u64) -> u64 {
    x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

/// Returns word `index` of the pseudorandom stream for `key`.
fn word(key: u64, index: u64) -> u64 {
    mix(key.wrapping_add(index.wrapping_mul(GOLDEN)))
}

fn digest(words: impl IntoIterator<Item = u64>) -> u64 {
    words.into_iter().fold(GOLDEN, |so_far, word| mix(so_far ^ word))
}

#[cfg(test)]
mod tests;
