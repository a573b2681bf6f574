//! The verifier: sends each task, times it, and recomputes a sample of the results.

use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use gpumart_protocol::{B256, PeerKey, printable};

use super::{Challenge, HardwareClaim, Reply, Request, SAMPLES, Seed, prover::in_parallel};

/// Allows a slow card to load cuBLAS and generate every segment.
const PREPARE_TIMEOUT: Duration = Duration::from_secs(120);
const OPEN_TIMEOUT: Duration = Duration::from_secs(60);

/// Marks an error that is no evidence against the hardware: the connection to the prover broke, or
/// the prover cannot run any task.
#[derive(Debug, Clone, Copy, derive_more::Display)]
#[display("the check could not be completed")]
pub struct Inconclusive;

/// A connection to a prover, with the verifier's clock.
pub trait ProverLink: Send {
    /// Sends `request` and returns the reply, or `None` if `timeout` elapses first.
    fn call(&mut self, request: &Request, timeout: Duration) -> anyhow::Result<Option<Reply>>;
    /// Reads a monotonic clock.
    fn now(&self) -> Duration;
}

/// The verifier's state for one lease.
pub struct Verifier<L> {
    /// The connection to the lease's prover.
    pub link: L,
    /// The lease's provider.
    pub provider: PeerKey,
    /// The performance that each device must demonstrate.
    pub claim: HardwareClaim,
    /// The number of devices.
    pub devices: usize,
    /// The source of every seed and pick. It must be fresh, and is never sent to the prover.
    pub secret: Seed,
}

/// Lower bounds on the speed of each device of a lease, by the verifier's clock.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MeasuredRates {
    /// Int8 operations per second.
    pub operations: u64,
    /// Bytes read per second.
    pub read_bytes: u64,
}

/// Runs both challenges on all leases concurrently, so that one card cannot answer for several.
pub fn examine<L: ProverLink>(verifiers: &mut [Verifier<L>]) -> anyhow::Result<Vec<MeasuredRates>> {
    let compute = run_challenge(verifiers, |claim| Challenge::Compute(claim.compute()))?;
    let memory = run_challenge(verifiers, |claim| Challenge::Memory(claim.memory()))?;
    let rates = |(operations, read_bytes)| MeasuredRates { operations, read_bytes };
    Ok(compute.into_iter().zip(memory).map(rates).collect())
}

/// Runs one challenge on all leases, and returns each lease's work per second.
pub(super) fn run_challenge<L: ProverLink>(
    verifiers: &mut [Verifier<L>],
    size: impl Fn(&HardwareClaim) -> Challenge,
) -> anyhow::Result<Vec<u64>> {
    let tasks: Vec<Challenge> = verifiers.iter().map(|verifier| size(&verifier.claim)).collect();
    let all = (|| {
        in_parallel(verifiers, |index, verifier| verifier.prepare(tasks[index]))?;
        let runs = in_parallel(verifiers, |index, verifier| verifier.run(tasks[index]))?;
        in_parallel(verifiers, |index, verifier| verifier.check(tasks[index], &runs[index].0))?;
        let rate = |(task, (_, took)): (&Challenge, &(_, Duration))| {
            (task.work() as f64 / took.as_secs_f64().max(1e-6)) as u64
        };
        anyhow::Ok(tasks.iter().zip(&runs).map(rate).collect())
    })();
    all.with_context(|| format!("the {} challenge", tasks[0]))
}

impl<L: ProverLink> Verifier<L> {
    /// Returns the seeds for the prepare step, the run and the picks.
    fn seeds(&self, task: Challenge) -> [Seed; 3] {
        [0, 1, 2].map(|number| self.secret.derive(&task.to_string(), number))
    }

    fn call(&mut self, request: &Request, timeout: Duration) -> anyhow::Result<Option<Reply>> {
        match self.link.call(request, timeout).context(Inconclusive)? {
            Some(Reply::Refused(why)) => bail!("{}", printable(&why)),
            Some(Reply::Unable(why)) => Err(anyhow!(printable(&why)).context(Inconclusive)),
            reply => Ok(reply),
        }
    }

    fn prepare(&mut self, task: Challenge) -> anyhow::Result<()> {
        task.validate()?;
        let reply =
            self.call(&Request::Prepare { task, seed: self.seeds(task)[0] }, PREPARE_TIMEOUT)?;
        ensure!(matches!(reply, Some(Reply::Ready)), "the prover did not finish preparing");
        Ok(())
    }

    fn run(&mut self, task: Challenge) -> anyhow::Result<(Vec<B256>, Duration)> {
        let (deadline, seed) = (self.claim.deadline(&task), self.seeds(task)[1]);
        let began = self.link.now();
        let reply = self.call(&Request::Run { seed }, deadline)?;
        let took = self.link.now() - began;
        match reply.filter(|_| took <= deadline) {
            Some(Reply::Committed(roots)) if roots.len() == self.devices => Ok((roots, took)),
            Some(_) => bail!("the prover did not commit for each device"),
            None => {
                let HardwareClaim { operations, read_bytes, .. } = self.claim;
                let (thousandths, unit) = match task {
                    Challenge::Compute(_) => (operations / 1_000_000_000, "TOPS"),
                    Challenge::Memory(_) => (read_bytes / 1_000_000, "GB/s"),
                };
                let claimed = thousandths as f64 / 1e3;
                let seconds = deadline.as_secs_f64();
                bail!("it missed the deadline of {seconds:.1} s, for a claim of {claimed} {unit}")
            }
        }
    }

    fn check(&mut self, task: Challenge, roots: &[B256]) -> anyhow::Result<()> {
        let ([filled, seed, picking], provider) = (self.seeds(task), self.provider);
        let picks_of = |device| {
            let picking = picking.for_device(provider, device);
            (0..SAMPLES as u64).map(|number| picking.key("pick", number) % task.results()).collect()
        };
        let picks: Vec<Vec<u64>> = (0..self.devices).map(picks_of).collect();
        let reply = self.call(&Request::Open { picks: picks.clone() }, OPEN_TIMEOUT)?;
        let mut opened = match reply {
            Some(Reply::Opened(all)) if all.len() == self.devices => all,
            _ => bail!("the prover did not show its results"),
        };
        in_parallel(&mut opened, |device, openings| {
            let (picks, root, count) = (&picks[device], roots[device], task.results());
            let read = picks.iter().zip(&*openings);
            let shown = Vec::from_iter(read.filter_map(|(pick, it)| it.result(root, count, *pick)));
            ensure!(shown.len() == SAMPLES, "device {device} sent an invalid Merkle proof");
            let [filled, seed] = [filled, seed].map(|it| it.for_device(provider, device));
            // Rows share matrices, so they are checked together. Walks stop at the first mismatch.
            let step = if matches!(task, Challenge::Compute(_)) { SAMPLES } else { 1 };
            let mut parts = picks.chunks(step).zip(shown.chunks(step));
            let is_right =
                parts.all(|(picks, shown)| task.compute_results(filled, seed, picks) == shown);
            ensure!(is_right, "device {device} gave a wrong result");
            Ok(())
        })
        .map(drop)
    }
}
