//! Precomputes what a verdict proves about each of a host's listings, so that queries need not.

use std::collections::BTreeMap;

use gpumart_protocol::{Finding, Level, Offer, PeerKey, Signed, Verdict};

use crate::compute_parts;

#[derive(Debug)]
pub(crate) struct VerdictCoverage {
    pub(crate) verifier: PeerKey,
    pub(crate) expires_at: u64,
    pub(crate) has_failed: bool,
    pub(crate) has_chips: bool,
    /// For each listing that the verdict covers, its level and its measured rate.
    pub(crate) coverage: Box<[Option<(Level, u64)>]>,
}

impl VerdictCoverage {
    /// `offers` has the offer of each of the host's listings, in order.
    pub(crate) fn of(verdict: &Signed<Verdict>, offers: &[&Offer]) -> Self {
        Self {
            verifier: verdict.signer(),
            expires_at: verdict.expires_at,
            has_failed: verdict.failure.is_some(),
            has_chips: verdict.chips().next().is_some(),
            coverage: offers.iter().map(|offer| coverage(offer, offers, verdict)).collect(),
        }
    }
}

/// A verdict covers an offer only while the host lists no more of that shape than was audited at
/// once. Otherwise one real card could be audited, and seven more listed beside it.
fn coverage(offer: &Offer, offers: &[&Offer], verdict: &Verdict) -> Option<(Level, u64)> {
    let is_alike = |finding: &&Finding| {
        (&finding.gpu, finding.slice.is_some()) == (&offer.gpu, offer.slice.is_some())
            && finding.level >= Level::Challenged
    };
    let findings = || verdict.findings.iter().filter(is_alike);
    let level = findings().map(|finding| finding.level).min()?;
    let parts = |slice: &Option<_>| u128::from(compute_parts(slice.as_ref()));
    let total = |count: u32, each: u128| u128::from(count) * each;

    // The same cards are listed for each type of lease and for each spot bid, under one id.
    let mut listed = BTreeMap::<_, (u128, u128)>::new();
    for &it in offers {
        if (&it.gpu, &it.slice) == (&offer.gpu, &offer.slice) {
            let (mib, most) = listed.entry(it.id).or_default();
            if it.id != offer.id || std::ptr::eq(it, offer) {
                *mib = total(it.available, it.vram_mib.into()).max(*mib);
                *most = total(it.available, parts(&it.slice)).max(*most);
            }
        }
    }
    let listed_mib: u128 = listed.values().map(|it| it.0).sum();
    let listed_parts: u128 = listed.values().map(|it| it.1).sum();
    // Two halves of a card can have a little more memory than its largest slice.
    let is_covered = findings()
        .any(|it| it.vram_mib >= offer.vram_mib && parts(&it.slice) >= parts(&offer.slice))
        && listed_mib * 99 / 100 <= findings().map(|it| total(it.count, it.vram_mib.into())).sum()
        && listed_parts <= findings().map(|it| total(it.count, parts(&it.slice))).sum();

    let rates = findings().map(|it| u128::from(it.gops) * parts(&offer.slice) / parts(&it.slice));
    is_covered.then_some((level, u64::try_from(rates.min()?).unwrap_or(u64::MAX).max(1)))
}
