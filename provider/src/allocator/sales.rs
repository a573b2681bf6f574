//! Lists what each host offers: on demand, as spot, and by reservation.

use gpumart_protocol::{
    Evidence, Gap, Holdings, Label, Layout, Offer, OfferDetails, Paused, Sales, Simulated,
    SpotOffer, Terms, Trades, Usdc, volume::Storage,
};

use super::{Allocator, Claim, Rank, Sku, Software};

/// The most spot tiers in an announcement, which lists the lowest few and the highest.
const MAX_TIERS: usize = 4;

/// The allocator's part of a host's announcement.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct HostOffers {
    /// What can start on demand, either at once or after a spot lease's notice.
    pub(crate) offers: Vec<Offer>,
    pub(crate) sales: Sales,
    /// The details that every card behind each offer meets.
    pub(crate) details: OfferDetails,
    pub(crate) software: Software,
    /// A host that is on the market has one, even if it shows no card.
    pub(crate) layout: Option<Layout>,
    pub(crate) trades: Trades,
    pub(crate) min_charge: Usdc,
    pub(crate) paused: Option<Paused>,
    pub(crate) simulated: Option<Simulated>,
    pub(crate) holdings: Holdings,
    pub(crate) storage: Option<Storage>,
    pub(crate) until: Option<u64>,
}

impl Allocator {
    /// A host that is to leave sells no storage, since it could not keep what it is paid to.
    pub(crate) fn storage(&self) -> Option<Storage> {
        self.selling.storage.filter(|_| self.deadlines.until.is_none())
    }

    pub(crate) fn host_offers(&self, host: &Label, now: u64) -> HostOffers {
        let Some(pool) = self.pools.hosts.get(host) else { return HostOffers::default() };
        let skus = if self.selling.pause_reason().is_none() { &pool.skus[..] } else { &[] };
        let list = |it: &Sku| Some(self.list(it, Self::shortest_lease(now), it.rates.price?, now));
        let details = skus.iter().map(|it| (it.offer.id, it.details.clone()));
        let is_simulated = pool.skus.iter().any(|it| it.offer.evidence == Evidence::Simulated);
        HostOffers {
            offers: skus.iter().filter_map(list).filter(|offer| offer.available > 0).collect(),
            sales: self.sales(skus, now),
            details: OfferDetails(details.collect()),
            software: pool.software.clone(),
            layout: Some(self.layout(pool)),
            trades: Self::trades(pool, now),
            simulated: is_simulated.then_some(Simulated),
            holdings: self.selling.holdings.clone(),
            storage: self.storage(),
            until: self.deadlines.until,
            min_charge: self.selling.min_charge.current,
            paused: self.selling.pause_reason().map(|why| Paused(Label::lossy(why))),
        }
    }

    #[cfg(any(test, feature = "simulation"))]
    pub(crate) fn offers(&self, now: u64) -> Vec<Offer> {
        self.pools.hosts().flat_map(|host| self.host_offers(host, now).offers).collect()
    }

    fn list(&self, sku: &Sku, claim: Claim, price_per_hour: Usdc, now: u64) -> Offer {
        let open = self.open(sku, claim, None, now);
        let interconnect = self.pools.interconnect(&open).filter(|_| sku.offer.slice.is_none());
        Offer { available: open.len() as u32, interconnect, price_per_hour, ..sku.offer.clone() }
    }

    fn sales(&self, skus: &[Sku], now: u64) -> Sales {
        let mut sales = Sales::default();
        for sku in skus {
            sales.spot.extend(self.tiers(sku, now));
            sales.gaps.extend(self.gap(sku, now));
            // No granted claim reaches this far, so only hardware that is unfit is left out.
            let some_day = Claim::Reserved { from: u64::MAX - 1, until: u64::MAX };
            let reserved = sku.rates.reserved.map(|price| self.list(sku, some_day, price, now));
            sales.reserved.extend(reserved.filter(|offer| offer.available > 0));
        }
        sales.booking_percent =
            if sales.reserved.is_empty() { 0 } else { self.pools.booking_percent() };
        sales
    }

    fn tiers(&self, sku: &Sku, now: u64) -> Vec<SpotOffer> {
        let Some(floor) = sku.rates.spot else { return Vec::new() };
        let least = if self.is_by_priority { Rank::Priority(0) } else { Rank::Bid(floor) };
        let ranks = self.spot_ranks(sku).into_iter().map(|rank| rank.next().max(least));
        let mut tiers: Vec<SpotOffer> = Vec::new();
        for rank in [least].into_iter().chain(ranks) {
            let price = if let Rank::Bid(bid) = rank { bid } else { floor };
            let offer = self.list(sku, Claim::Spot(rank), price, now);
            let unused = self.open(sku, Claim::Spot(rank), Some(Rank::NONE), now).len() as u32;
            // A separate tier lets a buyer ask for only the hardware that needs no pre-emption.
            if tiers.is_empty() && (1..offer.available).contains(&unused) {
                let offer = Offer { available: unused, ..offer.clone() };
                tiers.push(SpotOffer { offer, preempts: 0 });
            }
            if offer.available > tiers.last().map_or(0, |tier| tier.offer.available) {
                tiers.truncate(MAX_TIERS - 1);
                tiers.push(SpotOffer { preempts: offer.available - unused, offer });
            }
        }
        tiers
    }

    pub(super) fn gap(&self, sku: &Sku, now: u64) -> Option<Gap> {
        let open = self.open(sku, Self::shortest_lease(now), None, now);
        let next =
            |place| self.grants.on(place).map(|it| it.claim.from()).filter(|it| *it > now).min();
        let starts: Vec<u64> = open.iter().filter_map(|place| next(place)).collect();
        let until = starts.iter().min()?.saturating_sub(Terms::STARTUP_ALLOWANCE_S);
        Some(Gap { offer: sku.offer.id, unreserved: (open.len() - starts.len()) as u32, until })
    }
}
