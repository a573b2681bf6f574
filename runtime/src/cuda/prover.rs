//! Runs a challenge on a real card or slice: cuBLAS for the products, and `kernels.c` for the rest.

use anyhow::Context;
use gpumart_attest::challenge::{Challenge, Compute, Device, Memory, Seed};
use gpumart_protocol::Label;

use super::{
    blas::Blas,
    driver::{self, CudaCard, Function},
};

const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");
const BLOCK_THREADS: u64 = 256;
/// The rows that go through the chain together. Their sums take 256 MiB at most.
const BATCH_ROWS: u64 = 4096;
/// The segments per launch, few enough not to trip a desktop's GPU watchdog.
const BATCH_SEGMENTS: u64 = 1 << 16;

pub(crate) struct Gpu {
    card: CudaCard,
    fill: Function,
    narrow: Function,
    digest: Function,
    grow: Function,
    hop: Function,
    blas: Blas,
    /// Its `buffers` are the weights or the memory, two scratch buffers, and the results.
    prepared: Option<Challenge>,
    buffers: Vec<u64>,
}

impl Gpu {
    pub(crate) fn open(uuids: &[Label]) -> anyhow::Result<Vec<Self>> {
        let ptx = std::ffi::CStr::from_bytes_with_nul(PTX.as_bytes())?;
        let open = |card: CudaCard| {
            Ok(Self {
                fill: card.load(ptx, c"challenge_fill")?,
                narrow: card.load(ptx, c"challenge_narrow")?,
                digest: card.load(ptx, c"challenge_digest")?,
                grow: card.load(ptx, c"challenge_grow")?,
                hop: card.load(ptx, c"challenge_hop")?,
                blas: Blas::open(card)?,
                card,
                prepared: None,
                buffers: Vec::new(),
            })
        };
        driver::open(uuids)?.into_iter().map(open).collect()
    }

    /// Each kernel takes the number of its threads first.
    fn launch(&self, kernel: Function, threads: u64, arguments: &[u64]) -> anyhow::Result<()> {
        let blocks = u32::try_from(threads.div_ceil(BLOCK_THREADS))?;
        let mut packed: Vec<u8> =
            [threads].iter().chain(arguments).flat_map(|it| it.to_le_bytes()).collect();
        Ok(self.card.launch(kernel, [blocks, 1, 1, BLOCK_THREADS as u32, 1, 1, 0], &mut packed)?)
    }

    fn buffers(&self) -> anyhow::Result<[u64; 4]> {
        self.buffers[..].try_into().context("nothing was prepared")
    }

    fn multiply(&self, task: Compute, seed: Seed) -> anyhow::Result<()> {
        let ([weights, rows, sums, results], width) = (self.buffers()?, task.width);
        let layer = |at: u64| (weights + at * width * width, Compute::layer_keys(seed, at));
        let layers = Vec::from_iter((0..task.depth).map(layer));
        for (matrix, (key, _)) in &layers {
            self.launch(self.fill, width * width / 8, &[*matrix, *key, 0])?;
        }
        for first in (0..task.rows).step_by(BATCH_ROWS as usize) {
            let count = BATCH_ROWS.min(task.rows - first);
            let arguments = [rows, Compute::rows_key(seed), first * width / 8];
            self.launch(self.fill, count * width / 8, &arguments)?;
            for (matrix, (_, salt)) in &layers {
                self.blas.multiply(rows, *matrix, sums, count, width)?;
                self.launch(self.narrow, count * width / 4, &[rows, sums, width, (*salt).into()])?;
            }
            self.launch(self.digest, count, &[results + first * 8, rows, width / 8])?;
        }
        Ok(())
    }

    fn walk(&self, task: Memory, seed: Seed) -> anyhow::Result<()> {
        let [memory, mut before, mut after, results] = self.buffers()?;
        let threads = task.walkers * Memory::LANES;
        self.launch(self.fill, threads, &[before, Memory::walkers_key(seed), 0])?;
        for _ in 0..task.hops {
            self.launch(self.hop, threads, &[after, before, memory, task.pages()])?;
            std::mem::swap(&mut before, &mut after);
        }
        self.launch(self.digest, task.walkers, &[results, before, Memory::LANES])
    }
}

impl Device for Gpu {
    fn prepare(&mut self, task: Challenge, filled: Seed) -> anyhow::Result<()> {
        self.prepared = None;
        self.buffers.drain(..).try_for_each(|address| self.card.free(address))?;
        let sizes = match task {
            Challenge::Compute(it) => {
                [it.weight_bytes(), BATCH_ROWS * it.width, 4 * BATCH_ROWS * it.width]
            }
            Challenge::Memory(it) => {
                [it.bytes(), it.walkers * Memory::LANES * 8, it.walkers * Memory::LANES * 8]
            }
        };
        for bytes in sizes.into_iter().chain([task.results() * 8]) {
            let address = self.card.alloc(bytes);
            self.buffers.push(address.with_context(|| format!("cannot allocate {bytes} bytes"))?);
        }
        match task {
            // cuBLAS loads its kernels at their first use, which must not be timed.
            Challenge::Compute(task) => {
                let [weights, rows, sums, _] = self.buffers()?;
                for count in [task.rows.min(BATCH_ROWS), task.rows % BATCH_ROWS] {
                    self.blas.multiply(rows, weights, sums, count, task.width)?;
                }
            }
            Challenge::Memory(task) => {
                let (memory, key) = (self.buffers()?[0], Memory::segments_key(filled));
                for first in (0..task.segments).step_by(BATCH_SEGMENTS as usize) {
                    let count = BATCH_SEGMENTS.min(task.segments - first);
                    self.launch(self.grow, count, &[memory, key, first])?;
                }
            }
        }
        self.card.wait()?;
        self.prepared = Some(task);
        Ok(())
    }

    fn run(&mut self, seed: Seed) -> anyhow::Result<Vec<u64>> {
        let task = self.prepared.context("nothing was prepared")?;
        match task {
            Challenge::Compute(task) => self.multiply(task, seed)?,
            Challenge::Memory(task) => self.walk(task, seed)?,
        }
        let mut bytes = vec![0; task.results() as usize * 8];
        self.card.read(self.buffers()?[3], &mut bytes)?;
        Ok(bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect())
    }
}

#[cfg(test)]
mod tests {
    use sha2::{Digest, Sha256};

    #[test]
    fn the_ptx_was_built_from_the_kernels_as_they_are() {
        let digest = Sha256::digest(include_str!("kernels.c"));
        let digits: String = digest.iter().map(|byte| format!("{byte:02x}")).collect();
        assert!(super::PTX.lines().next().unwrap().ends_with(&digits), "run scripts/build-kernels");
    }
}
