//! Checks the hardware of held leases by challenges, and by signed reports where cards give them.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow, bail, ensure};
use axum::{body::Body, http::Method};
use futures::{SinkExt, StreamExt, future::try_join_all};
use gpumart_attest::{
    challenge::{
        self, HardwareClaim, Inconclusive, MeasuredRates, ProverLink, Reply, Request, Seed,
        Verifier,
    },
    report::{self, ReportBundle, Roots, encoding},
};
use gpumart_market::Model;
use gpumart_net::{
    Network, clock,
    http::{read_json, tunnel::Duplex},
};
use gpumart_protocol::{
    B256, Evidence, Finding, Level, Offer, Sales,
    api::{AskReports, Reports},
};
use tokio::{runtime::Handle, task::spawn_blocking, time::timeout};
use tokio_util::codec::{Framed, LinesCodec};

use crate::{
    client::{LeaseClient, has_code, within},
    rent::Rented,
};

/// Large enough for the challenge openings or the reports of 64 cards.
const MAX_REPLY_BYTES: usize = 16 << 20;

/// Waits until any pre-empted spot job has left the lease's devices.
async fn handover(client: &LeaseClient) -> anyhow::Result<()> {
    let wait = async {
        while client.status(0, None).await?.waiting {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        Ok(())
    };
    within(Duration::from_secs(4 * Sales::NOTICE_S), wait).await
}

/// Returns a finding for each lease. An [`Inconclusive`] error does not count against the host.
pub(crate) async fn examine(
    leases: &[(&Rented, &LeaseClient)],
    network: &Network,
) -> anyhow::Result<Vec<Finding>> {
    let roots = roots(network)?;
    try_join_all(leases.iter().map(|(_, client)| handover(client))).await.context(Inconclusive)?;
    let reports = leases.iter().map(|(rented, client)| chips(rented, client, &roots));
    let chips = try_join_all(reports).await?;
    let all: Vec<B256> = chips.concat();
    ensure!(BTreeSet::from_iter(&all).len() == all.len(), "one chip signed for two cards");

    let exam = async |(rented, client): &(&Rented, &LeaseClient)| {
        let stream = client.tunnel(Method::GET, "/challenge", Body::empty()).await;
        let codec = LinesCodec::new_with_max_length(MAX_REPLY_BYTES);
        let lines = Framed::new(stream.context(Inconclusive)?, codec);
        anyhow::Ok(Verifier {
            link: Tunnel { lines, runtime: Handle::current(), opened: Instant::now() },
            provider: rented.terms.signer(),
            claim: HardwareClaim::of(&rented.offer),
            devices: rented.terms.devices.len(),
            secret: Seed(B256::new(rand::random())),
        })
    };
    let mut exams = try_join_all(leases.iter().map(exam)).await?;
    let rates = spawn_blocking(move || challenge::examine(&mut exams)).await??;

    let finding = |((rented, _), (chips, rates)): (&(&Rented, _), (Vec<B256>, MeasuredRates))| {
        let level = match rented.offer.evidence {
            Evidence::Simulated => Level::Simulated,
            Evidence::Reported if chips.is_empty() => Level::Challenged,
            Evidence::Reported => Level::Attested,
        };
        Finding { level, gops: rates.operations / 1_000_000_000, chips, ..rented.claimed() }
    };
    Ok(leases.iter().zip(chips.into_iter().zip(rates)).map(finding).collect())
}

/// A network that allows simulated cards also allows a test root certificate for their chips.
fn roots(network: &Network) -> anyhow::Result<Roots> {
    match std::env::var("GPUMART_TEST_DEVICE_ROOT").ok().filter(|_| network.allow_simulated) {
        Some(root) => Ok(Roots { device: root.parse().context(Inconclusive)?, ..Roots::NVIDIA }),
        None => Ok(Roots::NVIDIA),
    }
}

/// Verifies each card's signed report and returns the chip ids, or none if the cards cannot sign.
async fn chips(rented: &Rented, client: &LeaseClient, roots: &Roots) -> anyhow::Result<Vec<B256>> {
    let (offer, salt) = (&rented.offer, B256::new(rand::random()));
    if offer.slice.is_some() || offer.evidence == Evidence::Simulated {
        return Ok(Vec::new());
    }
    let body = serde_json::to_vec(&AskReports { salt })?;
    let answer = match client.call(Method::POST, "/reports", body.into()).await {
        Err(error) if has_code(&error, "not_confidential") || has_code(&error, "no_report") => {
            return Ok(Vec::new());
        }
        answer => answer.context(Inconclusive)?,
    };
    let Reports { reports } = read_json(answer, MAX_REPLY_BYTES).await.context(Inconclusive)?;
    ensure!(reports.len() == rented.terms.devices.len(), "there is not one report for each card");
    let nonce = report::nonce_for(rented.terms.signer(), salt);
    let chip = |(index, signed): (usize, &gpumart_protocol::api::SignedReport)| {
        let (report, chain) = (&signed.report[..], &encoding::pem(signed.chain.as_bytes())[..]);
        let exhibit = ReportBundle { report, chain, nonce, manifests: &[], revocations: &[] };
        let found = report::verify(&exhibit, roots, clock::now());
        if let Some(check) = found.failure() {
            bail!("the report of device {index} fails on its {}: {}", check.name, check.detail);
        }
        check_family(offer, found.family.as_deref().unwrap_or_default())?;
        found.chip.context("the report names no chip")
    };
    reports.iter().enumerate().map(chip).collect()
}

/// A report names only the chip's family, such as `GH100`. It must fit the model, if that is known.
fn check_family(offer: &Offer, family: &str) -> anyhow::Result<()> {
    let fits = match Model::claimed_by(&offer.gpu).map(|model| model.capability) {
        None => true,
        Some((9, _)) => family.starts_with("GH1"),
        Some((10, _)) => family.starts_with("GB1"),
        Some((12, _)) => family.starts_with("GB2"),
        Some(_) => false,
    };
    ensure!(fits, "a {family} chip signed for a card that is offered as {}", offer.gpu);
    Ok(())
}

struct Tunnel<T> {
    lines: Framed<T, LinesCodec>,
    runtime: Handle,
    opened: Instant,
}

impl<T: Duplex> ProverLink for Tunnel<T> {
    fn call(&mut self, request: &Request, limit: Duration) -> anyhow::Result<Option<Reply>> {
        let exchange = async {
            self.lines.send(serde_json::to_string(request)?).await?;
            let line = self.lines.next().await.ok_or_else(|| anyhow!("the prover hung up"))??;
            Ok(serde_json::from_str(&line)?)
        };
        self.runtime.block_on(async { timeout(limit, exchange).await }).ok().transpose()
    }

    fn now(&self) -> Duration {
        self.opened.elapsed()
    }
}
