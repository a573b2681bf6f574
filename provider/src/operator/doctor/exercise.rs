//! Exercises every GPU code path that changes no setting, on each card that nothing is using.

use std::{
    io::{BufRead, BufReader, ErrorKind, Write},
    os::unix::net::UnixStream,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};
use gpumart_attest::{
    challenge::{HardwareClaim, ProverLink, Reply, Request, Seed, Verifier, examine},
    report::{ReportBundle, Roots, encoding, verify},
};
use gpumart_net::clock;
use gpumart_protocol::{B256, Identity, Job, LeaseId, Offer, PeerKey, Wasm, log::Frame};
use gpumart_runtime::{
    has_cublas,
    job::{Hardware, Spec},
};
use tokio::task::spawn_blocking;

use super::{Diagnosis, NO_CUBLAS, TestRig};
use crate::{
    card::{Card, Resources},
    devices::{
        Simulated,
        nvml::{self, Driver, XidEvents},
    },
    disk::Disk,
    lease::JobProcess,
    worker_job::WorkerJob,
};

const SAXPY: &[u8] = include_bytes!("../../../../examples/saxpy/saxpy.wasm");
const JOB_SECONDS: u64 = 120;
const POLL: Duration = Duration::from_millis(25);
const REPORT_IT: &str = "if `nvidia-smi` and other CUDA programs work here, report this as a bug";
const TOO_SLOW: &str = "stop other work on the card, and look for a power or clock limit in \
                        `nvidia-smi -q -d PERFORMANCE`";

impl TestRig {
    /// Runs the checks, and reports each result with its card. `scratch` is an empty folder.
    pub async fn exercise(
        &self,
        scratch: &Path,
        mut report: impl FnMut(Diagnosis),
    ) -> anyhow::Result<()> {
        let driver = self.inventory.nvml.as_ref().context("the cards are simulated")?;
        let resources = Resources::measure(
            Disk::open(scratch.to_owned(), Default::default(), 0).balance().sold_mib(),
        )?;
        let description = self.inventory.describe(dummy_key(), &[], resources);
        for card in &self.inventory.cards {
            let mut report = |diagnosis: Diagnosis| report(diagnosis.of_card(card));
            report(Diagnosis::ran("telemetry", telemetry(driver, card), REPORT_IT));
            let events = driver.device(&card.uuid).and_then(XidEvents::of);
            let events = events.map(|_| "its XIDs can be watched".into()).map_err(Into::into);
            report(Diagnosis::ran("events", events, "a fault would go unseen: update the driver"));
            report(match card.details.confidential {
                Some(true) => Diagnosis::ran("report", signed_report(driver, card), REPORT_IT),
                _ => Diagnosis::skipped("report", "it is not in confidential-compute mode"),
            });

            let mut obstacle = self.obstacle(card);
            let mut slice = None;
            if obstacle.is_none() && !card.profiles.is_empty() {
                match self.nvidia.trial_on(card) {
                    Ok(Some(made)) => slice = Some(made),
                    Ok(None) => obstacle = Some("it has no room for a slice".to_owned()),
                    Err(error) => obstacle = Some(format!("{error:#}")),
                }
            }
            if let Some(why) = obstacle {
                report(Diagnosis::skipped("wasi", &why));
                report(Diagnosis::skipped("challenge", &why));
                continue;
            }
            let offer = description.offer(card, card.profiles.first()).0;
            let lease = LeaseId::of_channel(B256::new(rand::random()));
            let job = WorkerJob::new(lease, scratch, self.config.clone(), Arc::new(Simulated));
            let hardware = card.trial_hardware(slice.as_ref().map(|it| it.instance.clone()));
            report(Diagnosis::ran("wasi", run_saxpy(&job, hardware, &offer).await, REPORT_IT));
            if !has_cublas() {
                report(Diagnosis::skipped("challenge", NO_CUBLAS));
                continue;
            }
            let challenged = challenge(&job, &offer).await;
            let is_slow =
                challenged.as_ref().is_err_and(|why| format!("{why:#}").contains("deadline"));
            let remedy = if is_slow { TOO_SLOW } else { REPORT_IT };
            report(Diagnosis::ran("challenge", challenged, remedy));
        }
        Ok(())
    }
}

/// A placeholder for the provider's key.
fn dummy_key() -> PeerKey {
    Identity::from_seed(&[0; 32]).key()
}

fn telemetry(driver: &Driver, card: &Card) -> anyhow::Result<String> {
    let it = nvml::read(card.uuid.clone(), &driver.device(&card.uuid)?, None, &mut None);
    let figures = [
        (it.utilization.map(u64::from), "% busy"),
        (it.memory_used_mib, " MiB used"),
        (it.power_watts.map(u64::from), " W"),
        (it.temperature_celsius.map(u64::from), " °C"),
    ];
    ensure!(figures.iter().any(|(figure, _)| figure.is_some()), "the driver gives no figure");
    let show = |(figure, unit): (Option<u64>, _)| {
        format!("{}{unit}", figure.map_or("-".into(), |it| it.to_string()))
    };
    Ok(figures.map(show).join(", "))
}

fn signed_report(driver: &Driver, card: &Card) -> anyhow::Result<String> {
    let nonce = B256::new(rand::random());
    let signed = driver.report(&card.uuid, nonce)?;
    let chain = &encoding::pem(signed.chain.as_bytes());
    let bundle =
        ReportBundle { report: &signed.report, chain, nonce, manifests: &[], revocations: &[] };
    match verify(&bundle, &Roots::NVIDIA, clock::now()).failure() {
        Some(check) => bail!("{}: {}", check.name, check.detail),
        None => Ok("its report chains to NVIDIA's root".to_owned()),
    }
}

/// Runs the saxpy example in a confined worker, as a lease's job would run.
async fn run_saxpy(job: &WorkerJob, hardware: Hardware, offer: &Offer) -> anyhow::Result<String> {
    let mut program =
        Job { wasm: Some(Wasm::inline(SAXPY)), args: vec!["100000".into()], ..Job::default() };
    program.limits.seconds = Some(JOB_SECONDS);
    let hardware = Hardware { provider: Some(dummy_key()), ..hardware };
    let limits = program.grant(offer, 1)?;
    job.create(Spec::new(program, limits, hardware)).await?;
    job.launch()?;
    let outcome = loop {
        match job.observe() {
            (_, Some(outcome)) => break outcome,
            _ => tokio::time::sleep(POLL).await,
        }
    };
    let frames = Frame::drain(&mut std::fs::read(job.folder.log())?)?;
    let printed: Vec<u8> = frames.into_iter().flat_map(|frame| frame.bytes).collect();
    let printed = String::from_utf8_lossy(&printed).trim().to_owned();
    let detail = outcome.detail.unwrap_or_default();
    ensure!(outcome.exit_code == Some(0), "{}: {printed} {detail}", outcome.reason);
    Ok(printed)
}

/// Runs the challenges as an audit would, with this machine's processor as the verifier.
async fn challenge(job: &WorkerJob, offer: &Offer) -> anyhow::Result<String> {
    let (near, far) = UnixStream::pair()?;
    let mut prover = job.prove(far)?;
    let (link, claim) = (Pipe(BufReader::new(near), Instant::now()), HardwareClaim::of(offer));
    let secret = Seed(B256::new(rand::random()));
    let exam = Verifier { link, provider: dummy_key(), claim, devices: 1, secret };
    let examined = spawn_blocking(move || examine(&mut [exam])).await;
    let _ = prover.kill().await;
    let rates = examined??[0];
    Ok(format!(
        "the samples agree, at {:.1} TOPS against a claim of {:.1}, and {:.0} GB/s against {:.0}",
        rates.operations as f64 / 1e12,
        claim.operations as f64 / 1e12,
        rates.read_bytes as f64 / 1e9,
        claim.read_bytes as f64 / 1e9,
    ))
}

struct Pipe(BufReader<UnixStream>, Instant);

impl ProverLink for Pipe {
    fn call(&mut self, request: &Request, timeout: Duration) -> anyhow::Result<Option<Reply>> {
        let (stream, mut line) = (self.0.get_mut(), String::new());
        stream.set_read_timeout(Some(timeout))?;
        stream.write_all((serde_json::to_string(request)? + "\n").as_bytes())?;
        match self.0.read_line(&mut line) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            Ok(0) => bail!("the prover crashed"),
            read => Ok(Some(read.map(|_| serde_json::from_str(&line))??)),
        }
    }

    fn now(&self) -> Duration {
        self.1.elapsed()
    }
}
