//! Audits one host: rents all its free devices, checks them, and publishes the verdict.

mod model;
mod round;

use std::{cmp::Reverse, collections::BTreeMap};

use anyhow::{Context, bail, ensure};
use futures::future::join_all;
use gpumart_attest::challenge::Inconclusive;
use gpumart_jobs::ErrorKind;
use gpumart_market::{Demand, Listing, compute_parts};
use gpumart_net::{clock, node_client};
use gpumart_protocol::{
    Announcement, Finding, Identity, Job, Label, Offer, PeerKey, Signed, Usdc, Verdict, Wasm,
    printable,
};

pub use self::round::AuditTarget;
use crate::{
    budget::{Account, Budget},
    buyer::Buyer,
    client::{SHORT_TIMEOUT, retry},
    event::{AuditReport, Events, Stage},
    examine::examine,
    handle::Stopper,
    rent::{LeaseRequest, Rented, rent},
    session::Session,
};

/// A provider lets one payer hold at most this many leases.
const MAX_LEASES: usize = 32;
/// A shorter suffix of a peer id could match a provider by chance.
const MIN_SUFFIX: usize = 6;

/// The provider with this peer id, or the one of `all` whose id ends so. The command `lister` shows them.
async fn named(
    wanted: &str,
    all: impl AsyncFnOnce() -> anyhow::Result<Vec<PeerKey>>,
    lister: &str,
) -> anyhow::Result<PeerKey> {
    let end = wanted.trim().trim_start_matches(['…', '.']);
    if let Ok(provider) = end.parse() {
        return Ok(provider);
    }
    ensure!(
        end.len() >= MIN_SUFFIX,
        "a provider is its peer id, or the last {MIN_SUFFIX} or more characters of it"
    );
    let (mut found, shown) = (all().await?, printable(wanted));
    found.retain(|provider| provider.to_string().ends_with(end));
    ensure!(found.len() <= 1, "more than one provider's id ends in `{shown}`: type more of it");
    found.pop().with_context(|| {
        format!(
            "no provider with an offer has an id that ends in `{shown}`\n  see `gpumart {lister}`"
        )
    })
}

struct Auditor<'a> {
    buyer: &'a Buyer,
    verifier: Identity,
    budget: Budget,
    ttl_s: u64,
    events: Events,
    stopper: Stopper,
}

impl Auditor<'_> {
    async fn audit(&mut self, host: &Signed<Announcement>) -> anyhow::Result<AuditReport> {
        let (needed, left) = (least_cost(host), self.budget.left());
        ensure!(
            needed <= left,
            "auditing all its free devices takes {needed} USDC, and --budget has {left}"
        );
        self.events.begin(Stage::Auditing, host.signer().to_string());
        let earlier = self.earlier(host).await?;
        let leases = self.rent_all(host).await?;
        let sessions = leases.iter().map(|rented| Session::new(self.buyer, &rented.lease));
        let sessions: Vec<Session<'_>> = sessions.collect::<anyhow::Result<_>>()?;

        let devices: usize = leases.iter().map(|rented| rented.terms.devices.len()).sum();
        let checks = format!("reports, arithmetic and memory, on {devices} at once");
        self.events.begin(Stage::Checking, checks);
        let subjects: Vec<_> = leases.iter().zip(sessions.iter().map(|it| &it.client)).collect();
        let examined = self.stopper.until_stopped(examine(&subjects, self.buyer.network())).await;
        // Publish first, so that a failing host cannot delay its verdict by not settling.
        let published = match examined {
            Some(examined) => self.publish(host, &leases, examined, earlier).await,
            None => Err(ErrorKind::Stopped.because("interrupted before a verdict")),
        };
        self.events.begin(Stage::Settling, "the charge is claimed, and the rest refunded");
        let charged = join_all(sessions.iter().zip(&leases).map(settle)).await;
        let charged = charged.into_iter().fold(Usdc::ZERO, Usdc::saturating_add);
        published.map(|report| AuditReport { charged, ..report })
    }

    /// Finds this verifier's unexpired verdict on a host.
    async fn earlier(
        &self,
        host: &Signed<Announcement>,
    ) -> anyhow::Result<Option<Signed<Verdict>>> {
        let query = format!("provider={}", host.signer()).parse()?;
        let demand = Demand { query, trust: vec![self.verifier.key()], ..Demand::default() };
        let found = self.buyer.market.ask(&demand, node_client::MAX_OFFERS).await?;

        let verdicts = found.book.verdicts().relevant_to(host, &demand.trust, clock::now());
        let mut on_provider = verdicts.into_iter().filter(|it| it.provider == host.signer());
        Ok(on_provider.find(|it| it.host == host.host.name).cloned())
    }

    /// Rents one lease per model of whole cards, and one per slice, the largest first.
    async fn rent_all(&mut self, host: &Signed<Announcement>) -> anyhow::Result<Vec<Rented>> {
        let Self { buyer, budget, events, stopper, .. } = self;
        // The lease is never started, so its program need not exist.
        let mut job = Job { wasm: Some(Wasm::Path("audit.wasm".parse()?)), ..Job::default() };
        job.limits.seconds = Some(1);
        let labels = BTreeMap::from([(Label::lossy("purpose"), Label::lossy("audit"))]);
        let request =
            LeaseRequest { nodes: 1, job, labels, upload_bytes: Some(0), ..Default::default() };

        let mut offers = Vec::from_iter(&host.offers);
        offers.sort_by_key(|it| Reverse(size(it)));
        let (mut leases, mut first_fault) = (Vec::new(), None);
        for offer in offers {
            let wanted = [(Listing::new(host, offer), offer.max_count())];
            let room = (MAX_LEASES - leases.len()) as u32;
            for _ in 0..(offer.available / offer.max_count()).min(room) {
                let funds = buyer.funds().await?;
                match rent(buyer, &wanted, &request, &*budget, funds, events, stopper).await {
                    Ok(rented) => leases.push(rented),
                    Err(error) => {
                        // A slice is expected to fail when a larger slice has taken its place.
                        if offer.slice.is_none() && host.offers.len() > 1 {
                            tracing::warn!("its {} cards are left out: {error:#}", offer.gpu);
                        }
                        first_fault.get_or_insert(error);
                        break;
                    }
                }
            }
        }
        match first_fault {
            _ if !leases.is_empty() => Ok(leases),
            Some(error) => Err(error),
            None => bail!("provider {} has nothing free now", host.signer()),
        }
    }

    async fn publish(
        &self,
        host: &Signed<Announcement>,
        leases: &[Rented],
        examined: anyhow::Result<Vec<Finding>>,
        earlier: Option<Signed<Verdict>>,
    ) -> anyhow::Result<AuditReport> {
        let words = |error: anyhow::Error| Some(printable(&format!("{error:#}")));
        let claimed = || leases.iter().map(Rented::claimed).collect();
        let (findings, failure, unanswered): (Vec<_>, _, _) = match examined {
            Ok(findings) => (findings, None, None),
            Err(error) if error.is::<Inconclusive>() => (claimed(), None, words(error)),
            Err(error) => (claimed(), words(error), None),
        };
        // A host must not clear a failure by refusing the checks or by hiding the bad card, nor
        // lose a pass because fewer of its cards are free.
        let stands = |earlier: &Signed<Verdict>| match (&failure, &unanswered) {
            (Some(_), _) => false,
            (_, Some(_)) => earlier.failure.is_some(),
            _ => is_less(&findings, &earlier.findings),
        };
        let report = |verdict: &Signed<Verdict>, is_earlier| AuditReport {
            ok: verdict.failure.is_none() && unanswered.is_none(),
            unanswered: unanswered.clone(),
            earlier: is_earlier,
            charged: Usdc::ZERO,
            verdict: verdict.into(),
        };
        if let Some(verdict) = earlier.filter(stands) {
            return Ok(report(&verdict, true));
        }
        let verdict = Verdict {
            sequence: clock::now_ms(),
            issued_at: clock::now(),
            expires_at: clock::now() + self.ttl_s,
            provider: host.signer(),
            host: host.host.name.clone(),
            findings: merge(findings),
            failure,
        };
        let verdict = Signed::sign(&verdict, &self.buyer.network().id, &self.verifier)?;
        let posted = node_client::post_verdict(&self.buyer.market.peer, &verdict).await;
        posted.map(|_| report(&verdict, false)).context("cannot publish the verdict")
    }
}

/// The minimum cost of auditing a host. It can be higher if a partly leased card fits more slices.
fn least_cost(host: &Announcement) -> Usdc {
    let mut largest = BTreeMap::new();
    for offer in &host.offers {
        let kept = largest.entry((&offer.gpu, offer.slice.is_some())).or_insert(offer);
        *kept = std::cmp::max_by_key(*kept, offer, |it| size(it));
    }
    let leases = largest.into_values().flat_map(|offer| {
        let charge = offer.tariff(&host.host, offer.max_count()).charge(1);
        std::iter::repeat_n(charge, (offer.available / offer.max_count()) as usize)
    });
    leases.take(MAX_LEASES).fold(Usdc::ZERO, Usdc::saturating_add)
}

fn size(offer: &Offer) -> (u64, u32) {
    (offer.vram_mib, compute_parts(offer.slice.as_ref()))
}

/// Whether `now` has less memory of some model than `before`, allowing 1% for loss to slicing.
fn is_less(now: &[Finding], before: &[Finding]) -> bool {
    let mib = |all: &[Finding], gpu: &Label| -> u128 {
        let of_model = all.iter().filter(|it| it.gpu == *gpu);
        of_model.map(|it| u128::from(it.count) * u128::from(it.vram_mib)).sum()
    };
    before.iter().any(|it| mib(now, &it.gpu) < mib(before, &it.gpu) * 99 / 100)
}

/// Ends a lease and returns its charge, or the whole signed amount if it does not settle.
async fn settle((session, rented): (&Session<'_>, &Rented)) -> Usdc {
    let settled = async {
        retry(SHORT_TIMEOUT, || session.client.end()).await?;
        session.finish().await
    };
    settled.await.map(|receipt| receipt.charged).unwrap_or_else(|error| {
        tracing::warn!("lease {} is not settled: {error:#}", session.id);
        rented.lease.channel.signed()
    })
}

/// Merges adjacent findings for the same kind of device, keeping the slowest rate.
fn merge(mut findings: Vec<Finding>) -> Vec<Finding> {
    findings.dedup_by(|later, kept| {
        let shape = |it: &Finding| (it.gpu.clone(), it.slice.clone(), it.vram_mib, it.level);
        let is_alike = shape(later) == shape(kept);
        if is_alike {
            (kept.count, kept.gops) = (kept.count + later.count, kept.gops.min(later.gops));
            kept.chips.append(&mut later.chips);
        }
        is_alike
    });
    findings
}
