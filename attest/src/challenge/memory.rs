//! The memory challenge: random walks over a card's memory, filled with data that is slow to make.
//!
//! The memory is divided into segments. Generating one takes 16,384 sequential steps in two passes,
//! and every word depends on them. A walker hops from page to page, and must read its whole page to
//! learn the next. A prover that does not store a page must regenerate its segment, which takes 32
//! times as many steps as reading the page, or fetch it over PCIe.

use anyhow::ensure;
use serde::{Deserialize, Serialize};

use super::{GOLDEN, Seed, digest, mix, word};

pub(super) const SEGMENT_WORDS: usize = 8192;
pub(super) const PAGE_WORDS: usize = 512;
const LANES: usize = Memory::LANES as usize;
const MAX_SEGMENTS: u64 = 1 << 24;

/// The size of a memory challenge.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    /// How many segments fill the memory.
    pub segments: u64,
    /// The number of walks.
    pub walkers: u64,
    /// The number of pages that each walk reads.
    pub hops: u64,
}

impl Memory {
    /// The threads in a warp, which read a page together. A walker's state has a word for each.
    pub const LANES: u64 = 32;
    /// The size of a segment.
    pub const SEGMENT_BYTES: u64 = SEGMENT_WORDS as u64 * 8;
    pub(super) const PAGE_BYTES: u64 = PAGE_WORDS as u64 * 8;
    pub(super) const MAX_HOPS: u64 = 256;

    pub(super) fn validate(&self) -> anyhow::Result<()> {
        let is_valid = (1..=MAX_SEGMENTS).contains(&self.segments)
            && (1..=Self::MAX_HOPS).contains(&self.hops);
        ensure!(is_valid, "the number of segments or hops is not supported by this prover");
        Ok(())
    }

    /// The amount of memory that the challenge fills.
    pub fn bytes(&self) -> u64 {
        self.segments * Self::SEGMENT_BYTES
    }

    /// The number of pages that the challenge fills.
    pub fn pages(&self) -> u64 {
        self.bytes() / Self::PAGE_BYTES
    }

    pub(super) fn read_bytes(&self) -> u64 {
        self.walkers * self.hops * Self::PAGE_BYTES
    }

    /// The key of the pseudorandom stream that seeds each segment.
    pub fn segments_key(filled: Seed) -> u64 {
        filled.key("segments", 0)
    }

    /// The key of the pseudorandom stream that supplies the walkers' initial states.
    pub fn walkers_key(seed: Seed) -> u64 {
        seed.key("walkers", 0)
    }

    /// Computes one walk's result. `read` returns a page, given its segment and word offset.
    pub(super) fn walk(
        &self,
        key: u64,
        walker: u64,
        mut read: impl FnMut(u64, usize) -> [u64; PAGE_WORDS],
    ) -> u64 {
        let mut lanes: [u64; LANES] =
            std::array::from_fn(|lane| word(key, walker * Self::LANES + lane as u64));
        for _ in 0..self.hops {
            let state = mix(lanes.into_iter().fold(0, u64::wrapping_add));
            let first = below(state, self.pages()) * PAGE_WORDS as u64;
            let page = read(first / SEGMENT_WORDS as u64, first as usize % SEGMENT_WORDS);
            // The state is mixed in first, so a stored digest cannot replace reading the page.
            lanes = std::array::from_fn(|lane| state.wrapping_add(lane as u64));
            for words in page.as_chunks::<LANES>().0 {
                lanes.iter_mut().zip(words).for_each(|(lane, word)| *lane = mix(*lane ^ word));
            }
        }
        digest(lanes)
    }

    /// Computes one walk's result without stored data, by regenerating each segment that it visits.
    pub(super) fn recompute_walk(&self, filled: Seed, seed: Seed, walker: u64) -> u64 {
        let (key, mut segment) = (Self::segments_key(filled), [0; SEGMENT_WORDS]);
        self.walk(Self::walkers_key(seed), walker, |number, first| {
            fill_segment(key, number, &mut segment);
            page_of(&segment, first)
        })
    }
}

pub(super) fn page_of(segment: &[u64; SEGMENT_WORDS], first: usize) -> [u64; PAGE_WORDS] {
    std::array::from_fn(|index| segment[first + index])
}

/// Maps `x` to a number below `bound`, which must be below 2³².
fn below(x: u64, bound: u64) -> u64 {
    ((x >> 32) * bound) >> 32
}

pub(super) fn fill_segment(key: u64, number: u64, segment: &mut [u64; SEGMENT_WORDS]) {
    let mut x = word(key, number);
    segment[0] = x;
    for index in 1..SEGMENT_WORDS {
        x = mix((x ^ GOLDEN).wrapping_add(segment[below(x, index as u64) as usize]));
        segment[index] = x;
    }
    // Without this second pass, a segment's first words would be cheap to regenerate.
    for index in 0..SEGMENT_WORDS {
        let other = segment[below(x, SEGMENT_WORDS as u64) as usize];
        x = mix((x ^ segment[index]).wrapping_add(other));
        segment[index] = x;
    }
}
