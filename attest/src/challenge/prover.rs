//! The prover: answers a verifier's requests, using any kind of device.

use std::thread;

use anyhow::{Context, anyhow, ensure};
use gpumart_protocol::PeerKey;

use super::{
    Challenge, HardwareClaim, Memory, Reply, Request, SAMPLES, Seed,
    commit::Commitment,
    memory::{SEGMENT_WORDS, fill_segment, page_of},
};

/// A GPU or CPU that computes a challenge's results.
pub trait Device: Send {
    /// Drops any earlier task, and does all the setup that is possible before timing starts.
    fn prepare(&mut self, task: Challenge, filled: Seed) -> anyhow::Result<()>;
    /// Computes every result of the prepared task.
    fn run(&mut self, seed: Seed) -> anyhow::Result<Vec<u64>>;
}

/// Answers a verifier for all devices of a lease, which work at the same time.
pub struct Prover<D> {
    provider: PeerKey,
    devices: Vec<D>,
    committed: Vec<Commitment>,
}

impl<D: Device> Prover<D> {
    /// Creates a prover. `devices` must be in the same order as in the lease's terms.
    pub fn new(provider: PeerKey, devices: Vec<D>) -> Self {
        Self { provider, devices, committed: Vec::new() }
    }

    /// Handles one request. An error becomes [`Reply::Refused`].
    pub fn answer(&mut self, request: &Request) -> Reply {
        self.try_answer(request).unwrap_or_else(|error| Reply::Refused(format!("{error:#}")))
    }

    fn try_answer(&mut self, request: &Request) -> anyhow::Result<Reply> {
        let provider = self.provider;
        match request {
            Request::Prepare { task, seed } => {
                task.validate()?;
                self.committed.clear();
                let prepare =
                    |index, device: &mut D| device.prepare(*task, seed.for_device(provider, index));
                in_parallel(&mut self.devices, prepare).map(|_| Reply::Ready)
            }
            Request::Run { seed } => {
                self.committed = in_parallel(&mut self.devices, |index, device| {
                    Ok(Commitment::new(&device.run(seed.for_device(provider, index))?))
                })?;
                Ok(Reply::Committed(self.committed.iter().map(Commitment::root).collect()))
            }
            Request::Open { picks } => {
                let is_valid = picks.len() == self.committed.len()
                    && picks.iter().all(|picks| picks.len() <= 4 * SAMPLES);
                ensure!(is_valid, "there are too many picks, or nothing was run");
                let open = |(commitment, picks): (&Commitment, &Vec<u64>)| {
                    picks.iter().map(|pick| commitment.open(*pick)).collect()
                };
                let opened: Option<_> = self.committed.iter().zip(picks).map(open).collect();
                opened.map(Reply::Opened).context("a pick is past the last result")
            }
        }
    }
}

/// Runs `work` on each item in its own thread, and returns all results or the first error.
pub(super) fn in_parallel<T: Send, R: Send>(
    items: &mut [T],
    work: impl Fn(usize, &mut T) -> anyhow::Result<R> + Sync,
) -> anyhow::Result<Vec<R>> {
    if let [only] = items {
        return Ok(vec![work(0, only)?]);
    }
    thread::scope(|scope| {
        let work = &work;
        let start = |(index, item)| scope.spawn(move || work(index, item));
        let threads: Vec<_> = items.iter_mut().enumerate().map(start).collect();
        let ends: Vec<_> = threads.into_iter().map(|thread| thread.join()).collect();
        ends.into_iter().map(|end| end.map_err(|_| anyhow!("a thread crashed"))?).collect()
    })
}

/// A CPU device for simulated cards, and the GPU prover's reference. It accepts only small tasks.
#[derive(Default)]
pub struct Cpu {
    task: Option<Challenge>,
    segments: Vec<[u64; SEGMENT_WORDS]>,
}

impl Device for Cpu {
    fn prepare(&mut self, task: Challenge, filled: Seed) -> anyhow::Result<()> {
        *self = Self::default();
        let most = HardwareClaim::SIMULATED;
        let is_small = match task {
            Challenge::Compute(task) => task.operations() <= most.compute().operations(),
            Challenge::Memory(task) => {
                task.bytes() <= most.memory_bytes && task.read_bytes() <= most.memory().read_bytes()
            }
        };
        ensure!(is_small, "the task is too large for a simulated card");
        if let Challenge::Memory(task) = task {
            let key = Memory::segments_key(filled);
            self.segments.resize(task.segments as usize, [0; SEGMENT_WORDS]);
            (0..).zip(&mut self.segments).for_each(|(number, to)| fill_segment(key, number, to));
        }
        self.task = Some(task);
        Ok(())
    }

    fn run(&mut self, seed: Seed) -> anyhow::Result<Vec<u64>> {
        let task = self.task.context("nothing was prepared")?;
        let all = 0..task.results();
        Ok(match task {
            Challenge::Compute(task) => task.results(seed, &Vec::from_iter(all)),
            Challenge::Memory(task) => {
                let key = Memory::walkers_key(seed);
                let read = |segment, first| page_of(&self.segments[segment as usize], first);
                all.map(|walker| task.walk(key, walker, read)).collect()
            }
        })
    }
}
