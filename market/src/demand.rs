//! Decides whether a listing meets a buyer's demand, and ranks it.

use gpumart_protocol::{Label, Measured, PeerKey, Preferences, StandingBid, Usdc, Want};

use crate::{
    Basis, LeaseType, Listing, Query, QueryError, Verdicts,
    host::HostEntry,
    kind::OfferKind,
    query::{Field, Predicate},
    score::RateSource,
};

/// A bid with its query parsed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Demand {
    /// The filter. It matches only on-demand offers unless it names a `type`.
    pub query: Query,
    /// How many cards, on one host.
    pub count: u32,
    /// How long the host must stay.
    pub seconds: u64,
    /// The unit to rank by, or none to rank per GPU-hour.
    pub per: Option<Label>,
    /// The most to pay for a GPU-hour, or for one of that unit.
    pub limit: Option<Usdc>,
    /// The verifiers whose verdicts count.
    pub trust: Vec<PeerKey>,
    /// The buyer's other ranking preferences.
    pub preferences: Preferences,
}

/// One card or slice of any kind.
impl Default for Demand {
    fn default() -> Self {
        let (query, seconds, per, limit, trust, preferences) = Default::default();
        Self { query, count: 1, seconds, per, limit, trust, preferences }
    }
}

/// The sort key of a matching listing. Lower is better, and later fields break ties.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RankKey {
    /// Declared scores come after the others, and flagged offers after all.
    pub(crate) class: u8,
    /// See [`cost`].
    pub(crate) cost: u64,
    pub(crate) price: u64,
    /// See [`price_tiebreak`].
    pub(crate) price_tiebreak: u32,
    /// See [`size`].
    pub(crate) size: u64,
    /// See [`Demand::tiebreak`].
    pub(crate) tiebreak: u64,
}

impl RankKey {
    /// No listing has this class.
    pub(crate) const WORST: Self =
        Self { class: u8::MAX, cost: 0, price: 0, price_tiebreak: 0, size: 0, tiebreak: 0 };
}

/// Returns the cost per unit as float bits, for sorting only. Limits are checked exactly.
pub(crate) fn cost(price: u64, millis: u64) -> u64 {
    (price as f64 / millis as f64).to_bits()
}

/// Sorts the least memory first, which leaves the most for other buyers. Among slices of equal
/// memory, the one with more compute (the first digit of its name) comes first.
pub(crate) fn size(vram_mib: u64, slice: Option<&Label>) -> u64 {
    vram_mib.saturating_mul(256)
        | slice.and_then(|it| it.bytes().next()).map_or(0, |digit| u64::from(!digit))
}

/// Breaks price ties: first by whether a spot job may need pre-empting, then by minimum charge.
pub(crate) fn price_tiebreak(listing: &Listing<'_>) -> u32 {
    u32::from(listing.sale.preempts > 0) << 31 | listing.host().min_charge.micros() as u32
}

impl Demand {
    /// The most verifiers that one demand can trust.
    pub const MAX_TRUSTED: usize = StandingBid::MAX_LISTED;

    /// Parses a peer's request.
    pub fn read(want: Want, trust: Vec<PeerKey>) -> Result<Self, QueryError> {
        let Want { query, count, seconds, per, limit, preferences } = want;
        let query: Query = query.parse()?;
        let count = count.max(query.min_count());
        Ok(Self { query, count, seconds, per, limit, trust, preferences })
    }

    /// Converts the demand to its wire form.
    pub fn want(&self) -> Want {
        let Self { query, count, seconds, per, limit, preferences, .. } = self.clone();
        Want { query: query.to_string(), count, seconds, per, limit, preferences }
    }

    /// Whether a listing of this kind could match.
    pub(crate) fn admits(&self, kind: &OfferKind) -> bool {
        self.query.conditions.iter().all(|it| it.allows_kind(kind, self.count))
            && (kind.shape.lease_type == LeaseType::OnDemand || self.query.tests_type())
            && (kind.shape.slice.is_none() || self.count <= 1)
    }

    /// Returns the source of rates, and the buyer's own measurements in that unit.
    pub(crate) fn source(&self) -> (RateSource<'_>, &[Measured]) {
        let measured = self.per.as_ref().map_or(&[][..], |_| &self.preferences.measured);
        (RateSource::of(self.per.as_deref()), measured)
    }

    /// Returns the lowest and the highest price per card that the query allows.
    pub(crate) fn prices(&self) -> (u64, u64) {
        self.query.on(Field::Price).fold((0, u64::MAX), |bounds, condition| {
            match (&condition.test, condition.name.scale(self.count)) {
                (&Predicate::Between(least, most), scale @ 1..) => {
                    let most = if most < u64::MAX { most / scale } else { most };
                    (bounds.0.max(least / scale), bounds.1.min(most))
                }
                _ => bounds,
            }
        })
    }

    pub(crate) fn class(&self, basis: Option<Basis>) -> u8 {
        u8::from(basis == Some(Basis::Declared) && !self.preferences.allow_declared)
    }

    /// Checks and ranks one listing, whose kind must have passed [`Self::admits`].
    #[inline]
    pub(crate) fn evaluate<'a>(
        &self,
        verdicts: &Verdicts,
        host: &'a HostEntry,
        number: usize,
        kind: &OfferKind,
        source: RateSource<'_>,
        now: u64,
    ) -> Option<(RankKey, Listing<'a>)> {
        let mut listing = host.listing(number);
        let end = now.saturating_add(self.seconds);
        if host.announcement.expires_at <= now
            || listing.offer.available < self.count
            || listing.until(self.count).is_some_and(|until| until < end)
        {
            return None;
        }
        if !host.audits.is_empty() && !self.trust.is_empty() {
            listing.standing = verdicts.standing(host, number, &self.trust, now);
        }
        listing.is_established = host.is_established;
        listing.reliability = self.reliability(&listing);
        listing.rate = source.rate(kind, listing.offer, listing.standing.gops)?;
        // Compare the cost per unit with the limit by cross-multiplying, to avoid rounding.
        let (price, millis) = (u128::from(listing.offer.price_per_hour), listing.rate.millis);
        let fits = self.limit.is_none_or(|it| price * 1000 <= u128::from(it) * u128::from(millis))
            && self.query.conditions.iter().all(|it| it.allows_listing(&listing, self.count, now));
        fits.then(|| (self.rank(&listing, listing.offer.price_per_hour), listing))
    }

    fn reliability(&self, listing: &Listing<'_>) -> Option<u16> {
        let own = self.preferences.record.get(&listing.announcement.signer());
        let (own, audits) = (own.copied().unwrap_or_default(), listing.standing.audits);
        let [good, bad] = [[own.good, audits.good], [own.bad, audits.bad]]
            .map(|[own, audited]| u32::from(own) + u32::from(audited));
        (good * 1000).checked_div(good + bad).map(|millis| millis as u16)
    }

    /// Divides the cost by the reliability, so failures raise it and a good record never lowers it.
    fn rank(&self, listing: &Listing<'_>, price: Usdc) -> RankKey {
        let price = price.micros();
        let plain = f64::from_bits(cost(price, listing.rate.millis));
        let expected = match listing.reliability {
            None | Some(1000) => plain,
            Some(0) => f64::INFINITY,
            Some(millis) => plain * (1000.0 / f64::from(millis)),
        };
        RankKey {
            class: self.class(listing.rate.basis) + 2 * u8::from(listing.standing.flag.is_some()),
            cost: expected.to_bits(),
            price,
            price_tiebreak: price_tiebreak(listing),
            size: size(listing.offer.vram_mib, listing.offer.slice.as_ref()),
            tiebreak: self.tiebreak(listing.offer.id.into()),
        }
    }

    /// The last tie-break: the offer's id, shuffled by the bidder's `spread` seed if there is one.
    pub(crate) fn tiebreak(&self, id: u64) -> u64 {
        let mix = |it: u64| (it ^ it >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        match self.preferences.spread {
            0 => id,
            seed => mix(mix(id ^ seed)),
        }
    }

    /// Returns a sort key that compares matches across demands. A spot `bid` replaces the price.
    pub fn lease_rank(&self, listing: &Listing<'_>, bid: Option<Usdc>) -> impl Ord + use<> {
        let rank = self.rank(listing, bid.unwrap_or(listing.offer.price_per_hour));
        let cards = if self.per.is_some() { 1 } else { self.count };
        let preempts = listing.offer.available.saturating_sub(listing.sale.preempts) < self.count;
        let lease_cost = f64::from_bits(rank.cost) * f64::from(cards);
        (!listing.is_established, rank.class, lease_cost.to_bits(), preempts)
    }
}
