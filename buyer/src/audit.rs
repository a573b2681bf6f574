//! One audit: renting all that a host has free, checking it, and publishing the verdict.

mod round;

use std::{cmp::Reverse, collections::BTreeMap};

use anyhow::{Context, bail, ensure};
use futures::future::join_all;
use gpumart_attest::challenge::Inconclusive;
use gpumart_market::{Demand, Listing, compute_parts};
use gpumart_net::{clock, node_client};
use gpumart_protocol::{
    Announcement, Finding, Identity, Job, Label, Offer, Signed, Usdc, Verdict, Wasm, printable,
};

pub use self::round::AuditTarget;
use crate::{
    budget::Budget,
    buyer::Buyer,
    client::{SHORT_TIMEOUT, retry},
    error::ErrorKind,
    event::{Events, Stage},
    examine::examine,
    handle::Stopper,
    rent::{LeaseRequest, Rented, rent},
    session::Session,
};

/// As many as a provider lets one payer hold.
const MAX_LEASES: usize = 32;

/// What came of an audit.
pub(crate) struct Audited {
    pub(crate) verdict: Signed<Verdict>,
    /// Why the checks could not be made. The verdict then leaves the host its own word.
    pub(crate) unanswered: Option<String>,
    /// Whether the verdict is an earlier one, which this audit has left standing.
    pub(crate) is_earlier: bool,
    pub(crate) charged: Usdc,
}

pub(crate) struct Auditor<'a> {
    pub(crate) buyer: &'a Buyer,
    pub(crate) verifier: Identity,
    pub(crate) budget: Budget,
    pub(crate) life_s: u64,
    events: Events,
    stopper: Stopper,
}

impl Auditor<'_> {
    pub(crate) async fn audit(&mut self, host: &Signed<Announcement>) -> anyhow::Result<Audited> {
        let events = &self.events.clone();
        let (needed, left) = (least_cost(host), self.budget.left(clock::now()));
        ensure!(
            needed <= left,
            "an audit of all that it has free takes {needed} USDC, and --budget has {left}"
        );
        events.begin(Stage::Auditing, host.signer().to_string());
        let earlier = self.earlier(host).await?;
        let leases = self.rent_all(host, events).await?;
        let sessions = leases.iter().map(|rented| Session::new(self.buyer, &rented.lease));
        let sessions: Vec<Session<'_>> = sessions.collect::<anyhow::Result<_>>()?;

        let devices: usize = leases.iter().map(|rented| rented.terms.devices.len()).sum();
        events.begin(
            Stage::Checking,
            format!("reports, arithmetic and memory, on {devices} at once"),
        );
        let subjects: Vec<_> = leases.iter().zip(sessions.iter().map(|it| &it.client)).collect();
        let examined = tokio::select! {
            biased;
            () = self.stopper.stopped() => None,
            examined = examine(&subjects, self.buyer.network()) => Some(examined),
        };
        // The verdict goes out first, so that a host that fails cannot hold it up by not settling.
        let published = match examined {
            Some(examined) => self.publish(host, &leases, examined, earlier).await,
            None => Err(ErrorKind::Stopped.because("interrupted, with no verdict")),
        };
        events.begin(Stage::Settling, "the charge is claimed, and the rest refunded");
        let charged = join_all(sessions.iter().zip(&leases).map(settle)).await;
        let charged = charged.into_iter().fold(Usdc::ZERO, Usdc::saturating_add);
        published.map(|audited| Audited { charged, ..audited })
    }

    /// Our own verdict on a host, if one still holds.
    async fn earlier(
        &self,
        host: &Signed<Announcement>,
    ) -> anyhow::Result<Option<Signed<Verdict>>> {
        let (query, trust) =
            (format!("provider={}", host.signer()).parse()?, vec![self.verifier.key()]);
        let (market, demand) = (&self.buyer.market, Demand { query, trust, ..Demand::default() });
        let found =
            node_client::bid(&market.peer, &market.identity, &demand, node_client::MAX_OFFERS)
                .await?;

        let verdicts = found.book.verdicts().relevant_to(host, &demand.trust, clock::now());
        Ok(verdicts
            .into_iter()
            .find(|verdict| verdict.provider == host.signer() && verdict.host == host.host.name)
            .cloned())
    }

    /// Whole cards take one lease for each model. Slices take one each, the largest first.
    async fn rent_all(
        &mut self,
        host: &Signed<Announcement>,
        events: &Events,
    ) -> anyhow::Result<Vec<Rented>> {
        // The lease is only ever held, so its program need not exist.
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
            for _ in
                0..(offer.available / offer.max_count()).min((MAX_LEASES - leases.len()) as u32)
            {
                let funds = (&mut self.budget, self.buyer.funds().await?);
                match rent(self.buyer, &wanted, &request, funds, events, &self.stopper).await {
                    Ok(rented) => leases.push(rented),
                    Err(error) => {
                        // A slice's place is meant to have gone to a larger one.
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
    ) -> anyhow::Result<Audited> {
        let words = |error: anyhow::Error| Some(printable(&format!("{error:#}")));
        let own_word = || leases.iter().map(Rented::own_word).collect();
        let (findings, failure, unanswered): (Vec<_>, _, _) = match examined {
            Ok(findings) => (findings, None, None),
            Err(error) if error.is::<Inconclusive>() => (own_word(), None, words(error)),
            Err(error) => (own_word(), words(error), None),
        };
        // A host does not clear its name by refusing, or by hiding the card that failed. Nor does
        // it lose a pass by being busier now.
        let stands = |earlier: &Signed<Verdict>| match (&failure, &unanswered) {
            (Some(_), _) => false,
            (_, Some(_)) => earlier.failure.is_some(),
            _ => is_less(&findings, &earlier.findings),
        };
        if let Some(verdict) = earlier.filter(stands) {
            return Ok(Audited { verdict, unanswered, is_earlier: true, charged: Usdc::ZERO });
        }
        let verdict = Verdict {
            sequence: clock::now_ms(),
            issued_at: clock::now(),
            expires_at: clock::now() + self.life_s,
            provider: host.signer(),
            host: host.host.name.clone(),
            findings: merge(findings),
            failure,
        };
        let verdict = Signed::sign(&verdict, &self.buyer.network().id, &self.verifier)?;
        node_client::file(&self.buyer.market.peer, &verdict)
            .await
            .context("cannot publish the verdict")?;
        Ok(Audited { verdict, unanswered, is_earlier: false, charged: Usdc::ZERO })
    }
}

/// What an audit of a host costs at least. A card that is partly leased can take more slices.
pub(crate) fn least_cost(host: &Announcement) -> Usdc {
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

/// Whether `now` has less memory of some model than `before`, beyond what slicing loses.
fn is_less(now: &[Finding], before: &[Finding]) -> bool {
    let mib = |all: &[Finding], gpu: &Label| -> u128 {
        all.iter()
            .filter(|it| it.gpu == *gpu)
            .map(|it| u128::from(it.count) * u128::from(it.vram_mib))
            .sum()
    };
    before.iter().any(|it| mib(now, &it.gpu) < mib(before, &it.gpu) * 99 / 100)
}

/// Ends a lease, and gives its charge. If it does not settle, that is all that was signed.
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

/// One finding for each shape, at the rate of its slowest.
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
