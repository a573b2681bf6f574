//! Sizes the challenges and their deadlines from an offer's claims.

use std::time::Duration;

use gpumart_market::{Model, slice_share};
use gpumart_protocol::{Evidence, MIB, Offer};

use super::{Challenge, Compute, MAX_RESULTS, Memory, commit::CHUNK_RESULTS};

/// How long each task takes on a device of exactly the claimed speed.
const WORK_S: u64 = 2;
/// The allowance for the network round trip. It is fixed, as a prover could inflate a measured one.
const ROUND_TRIP_ALLOWANCE: Duration = Duration::from_millis(400);
const MAX_DEADLINE: Duration = Duration::from_secs(60);
/// Fewer rows would leave tensor cores idle.
const MIN_ROWS: u64 = 4096;
/// A deeper chain costs the verifier more, and the card the same.
const DEPTH: u64 = 4;
const SPARE_BYTES: u64 = 1536 * MIB;
const MIN_WIDTH: u64 = 256;
/// The speed required of an unknown model whose offer has no `tflops` score.
const UNSCORED_GFLOPS: u64 = 1000;
/// Gives an unknown model's bandwidth. No card in the catalogue has a higher ratio.
const FLOPS_PER_BYTE: u64 = 500;

/// What one device must be capable of.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct HardwareClaim {
    /// Int8 operations a second.
    pub operations: u64,
    /// Bytes read per second, from pages in random order.
    pub read_bytes: u64,
    /// The size of the device's memory.
    pub memory_bytes: u64,
}

impl HardwareClaim {
    /// The claim for a simulated card, which is small enough for a CPU to prove quickly.
    pub const SIMULATED: Self =
        Self { operations: 200_000_000, read_bytes: 1 << 20, memory_bytes: 16 * MIB };

    /// Derives the claim from an offer. Understating a score or size does not lower it, because the
    /// verifier's own data sheet sets the minimum.
    ///
    /// Real work falls well short of a card's peaks, so the claim is a quarter of its bandwidth and
    /// its FP16 rate, which on most cards is at most half of the int8 peak.
    pub fn of(offer: &Offer) -> Self {
        if offer.evidence == Evidence::Simulated {
            return Self::SIMULATED;
        }
        let model = Model::claimed_by(&offer.gpu);
        let share = |of_card| slice_share(model, of_card, offer.slice.as_ref());
        let scored = offer.score("tflops").map(|score| score.millis);
        // A few models are slower in int8 than in FP16, so their scores are scaled down to match.
        let gflops = match model {
            Some(model) => {
                let claimed = scored.unwrap_or(0).max(share(model.gflops));
                Some(claimed.saturating_mul(model.int8_gops) / model.gflops)
            }
            None => scored,
        };
        let flops = gflops.unwrap_or(share(UNSCORED_GFLOPS)).saturating_mul(1_000_000_000);
        let bandwidth = model.map(|model| share(model.memory_gbs * 1_000_000_000));
        // The memory that the model or slice name implies. Drivers report up to a ninth less.
        let named_mib = match &offer.slice {
            Some(slice) => slice_gb(slice).map(|gb| u64::from(gb) * 1024),
            None => model.map(|model| model.vram_mib),
        };
        Self {
            operations: flops,
            read_bytes: bandwidth.unwrap_or(flops / FLOPS_PER_BYTE) / 4,
            memory_bytes: offer.vram_mib.max(named_mib.unwrap_or(0) / 8 * 7).saturating_mul(MIB),
        }
    }

    /// Picks the widest matrices that fit, because narrowing is then the smallest part of the work.
    pub fn compute(&self) -> Compute {
        let sized = |width| {
            let task = Compute { width, depth: DEPTH, rows: 1 };
            Compute { rows: self.operations.saturating_mul(WORK_S) / task.operations(), ..task }
        };
        let widths = (MIN_WIDTH.ilog2()..=Compute::MAX_WIDTH.ilog2()).rev().map(|bits| 1 << bits);
        let fits = |it: &Compute| it.rows >= MIN_ROWS && it.weight_bytes() <= self.memory_bytes / 2;
        let task = widths.map(sized).find(fits).unwrap_or(sized(MIN_WIDTH));
        Compute { rows: in_chunks(task.rows.max(MIN_ROWS)), ..task }
    }

    /// Sizes the memory challenge to fill nearly all of the memory. It leaves a sixteenth for a
    /// desktop, and some more for the driver, cuBLAS and the walkers.
    pub fn memory(&self) -> Memory {
        let spare = self.memory_bytes / 16 + SPARE_BYTES.min(self.memory_bytes / 4);
        let segments = (self.memory_bytes - spare) / Memory::SEGMENT_BYTES;
        let hops = Memory::MAX_HOPS;
        let walkers = self.read_bytes.saturating_mul(WORK_S) / (hops * Memory::PAGE_BYTES);
        Memory { segments: segments.max(1), walkers: in_chunks(walkers), hops }
    }

    /// Allows 1.5 times the task's duration at the claimed speed, plus the network round trip.
    pub fn deadline(&self, task: &Challenge) -> Duration {
        let rate = match task {
            Challenge::Compute(_) => self.operations,
            Challenge::Memory(_) => self.read_bytes,
        };
        let seconds =
            (1.5 * task.work() as f64 / rate.max(1) as f64).min(MAX_DEADLINE.as_secs_f64());
        Duration::from_secs_f64(seconds) + ROUND_TRIP_ALLOWANCE
    }
}

/// Parses a MIG profile's memory size: 40 for `3g.40gb`.
fn slice_gb(name: &str) -> Option<u16> {
    name.to_ascii_lowercase().rsplit_once('.')?.1.strip_suffix("gb")?.parse().ok()
}

fn in_chunks(results: u64) -> u64 {
    results.clamp(1, MAX_RESULTS).next_multiple_of(CHUNK_RESULTS)
}
