//! Measures the verifier's single-thread CPU time for challenges sized for an H100.

use std::{hint::black_box, time::Instant};

use gpumart_attest::challenge::{Challenge, Compute, HardwareClaim, SAMPLES, Seed};
use gpumart_protocol::{B256, sample};

/// The data sheet's dense int8 rate, which no real matrix multiplication reaches.
const H100_PEAK_OPERATIONS: u64 = 1_979_000_000_000_000;

fn main() {
    let claim = HardwareClaim::of(&sample::offer("H100 SXM 80GB", None, "2"));
    let one_row = Challenge::Compute(Compute { rows: 1, ..claim.compute() });
    let rows = H100_PEAK_OPERATIONS / one_row.work();
    let (compute, memory) = (Compute { rows, ..claim.compute() }, claim.memory());
    let seed = Seed(B256::repeat_byte(1));
    for (what, task) in [
        (format!("{compute:?}, a second of an H100 at its peak"), Challenge::Compute(compute)),
        (format!("{memory:?}, an H100's {} GiB", memory.bytes() >> 30), Challenge::Memory(memory)),
    ] {
        let step = task.results() / SAMPLES as u64;
        let picks: Vec<u64> = (0..SAMPLES as u64).map(|number| number * step).collect();
        let began = Instant::now();
        black_box(task.compute_results(seed, seed, &picks));
        let seconds = began.elapsed().as_secs_f64();
        println!("{what}\n  {SAMPLES} samples, 1/{step} of the results: {seconds:.2} CPU-seconds");
    }
}
