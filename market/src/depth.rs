//! Sums the standing bids by model and price, in the units of the asks: thousandths of a card, at a
//! whole card's price.

use std::{collections::BTreeMap, sync::LazyLock};

use gpumart_protocol::{Label, Usdc};

use crate::{
    Book, Census, Demand, LeaseType, Model,
    catalogue::whole_compute,
    census::{MAX_HOST_MILLIS, level},
    compute_parts,
    kind::{OfferKind, OfferShape},
    query::Field,
};

/// Everything that the catalogue's models can be sold as, apart from reservations.
static KINDS: LazyLock<Vec<OfferKind>> = LazyLock::new(|| {
    let of = |it| Model::all().iter().flat_map(move |model| OfferShape::all_of(model, it));
    [LeaseType::OnDemand, LeaseType::Spot].into_iter().flat_map(of).map(Into::into).collect()
});

/// The amount of one model that is bid at each price.
#[derive(Debug, Default)]
#[allow(missing_docs)]
pub struct BidDepth {
    pub on_demand: BTreeMap<Usdc, u64>,
    pub spot: BTreeMap<Usdc, u64>,
}

/// What a bid would rent if its limit were high enough.
struct Wanted<'a> {
    gpu: &'a Label,
    slice: Option<&'a Label>,
    lease_type: LeaseType,
}

impl Demand {
    /// The most that it pays for an hour of a card or slice, if it names that.
    pub fn hourly_limit(&self) -> Option<Usdc> {
        let in_query = Some(self.prices().1).filter(|most| *most < u64::MAX);
        let own = self.limit.filter(|_| self.per.is_none());
        own.into_iter().chain(in_query.map(Usdc::from_micros)).min()
    }

    fn at_any_price(&self) -> Self {
        let mut all = Self { limit: None, ..self.clone() };
        all.query.conditions.retain(|it| it.name.field != Field::Price);
        all
    }
}

impl Book {
    /// The standing bids that have an hourly limit, by model. Each counts once, for what it would
    /// rent at any price. If that is sold out, it counts for the smallest hardware that would do,
    /// and for hardware that `census` has before any other. A bid for one offer that has gone is left out.
    pub fn bid_depth(&self, census: &Census, now: u64) -> BTreeMap<Label, BidDepth> {
        let mut models = BTreeMap::<Label, BidDepth>::new();
        for open in self.bids.open(now) {
            let priced = open.demands.iter().filter_map(|it| Some((it, it.hourly_limit()?)));
            let priced = Vec::from_iter(priced.map(|(it, limit)| (it.at_any_price(), limit)));
            let offered = priced.iter().find_map(|it| Some((self.offered(&it.0, now)?, it)));
            let sold_out = || priced.iter().find_map(|it| Some((smallest(&it.0, census)?, it)));
            let Some((wanted, (demand, limit))) = offered.or_else(sold_out) else { continue };

            let whole = u64::from(whole_compute(Model::claimed_by(wanted.gpu)));
            let parts = wanted.slice.map_or(whole, |it| u64::from(compute_parts(Some(it))));
            let parts = parts.min(whole);
            let depth = models.entry(wanted.gpu.clone()).or_default();
            let levels = match wanted.lease_type {
                LeaseType::OnDemand => &mut depth.on_demand,
                LeaseType::Spot => &mut depth.spot,
                LeaseType::Reserved => continue,
            };
            *levels.entry(level(limit.share(whole, parts))).or_default() +=
                (u64::from(demand.count) * 1000 * parts / whole).min(MAX_HOST_MILLIS);
        }
        models
    }

    fn offered(&self, demand: &Demand, now: u64) -> Option<Wanted<'_>> {
        let best = self.matches(demand, 1, now).pop()?;
        let (gpu, slice) = (&best.offer.gpu, best.offer.slice.as_ref());
        Some(Wanted { gpu, slice, lease_type: best.sale.lease_type })
    }
}

fn smallest(demand: &Demand, census: &Census) -> Option<Wanted<'static>> {
    if demand.query.conditions.iter().any(|it| it.name.field == Field::Offer) {
        return None;
    }
    let fits = KINDS.iter().filter(|kind| demand.admits(kind)).map(|kind| &kind.shape);
    let best = fits.min_by_key(|shape| {
        let totals = census.models.get(&shape.gpu);
        let is_sold = totals.is_some_and(|it| shape.slice.is_none() || it.is_sliced);
        (totals.is_none(), !is_sold, shape.vram_mib)
    })?;
    Some(Wanted { gpu: &best.gpu, slice: best.slice.as_ref(), lease_type: best.lease_type })
}
