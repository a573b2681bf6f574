//! Each host's offers, the places that can serve them, and their prices.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use gpumart_market::Vendor;
use gpumart_protocol::{Details, Label, Offer, OfferId, Trade, Trades};
use gpumart_runtime::job::Place;

use super::{Description, WHOLE_CARD};
use crate::{
    card::Card,
    prices::{NodeLabels, PriceRow, Prices, Rates},
};

/// An offer, and every place that could serve it.
#[derive(Debug)]
pub(super) struct Sku {
    pub(super) offer: Offer,
    pub(super) details: Details,
    pub(super) places: Vec<Place>,
    /// Its share of a card's price, as a numerator and a denominator.
    pub(super) share: (u64, u64),
    /// The offer's disk size when the daemon started.
    first_disk_mib: u64,
    pub(super) rates: Rates,
}

impl Sku {
    fn is_sold(&self, kept: &BTreeSet<Label>) -> bool {
        self.places.iter().any(|it| !kept.contains(&it.card))
    }

    /// Whether this is another host's offer that is at least as good as `first`, at equal prices.
    pub(super) fn can_join(&self, first: &Self) -> bool {
        let (ours, theirs) = (&self.offer, &first.offer);
        ours.id != theirs.id
            && (&ours.gpu, &ours.slice, self.rates) == (&theirs.gpu, &theirs.slice, first.rates)
            && ours.vram_mib >= theirs.vram_mib
            && is_about(ours.cpu_millis.into(), theirs.cpu_millis.into())
            && is_about(ours.ram_mib, theirs.ram_mib)
            && is_about(ours.disk_mib, theirs.disk_mib)
    }
}

/// Allows 2% less, since similar machines differ slightly and a node's unsold part covers that.
fn is_about(has: u64, wanted: u64) -> bool {
    has >= wanted - wanted / 50
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Software {
    pub(crate) driver: Option<Label>,
    pub(crate) cuda: Option<Label>,
}

#[derive(Debug, Default)]
pub(super) struct HostPool {
    pub(super) skus: Vec<Sku>,
    pub(super) software: Software,
    labels: NodeLabels,
    pub(super) cards: Vec<Label>,
    pub(super) trades: Vec<Trade>,
}

impl HostPool {
    fn add(&mut self, card: &Card, description: &Description<'_>) {
        let whole = card.profiles.is_empty().then_some(None);
        for profile in card.profiles.iter().map(Some).chain(whole) {
            let (offer, share) = description.offer(card, profile);
            let spans = profile.map_or(&[WHOLE_CARD][..], |profile| &profile.placements);
            let places = spans.iter().map(|&span| Place { card: card.uuid.clone(), span });
            match self.skus.iter_mut().find(|sku| sku.offer.id == offer.id) {
                Some(sku) => {
                    sku.places.extend(places);
                    sku.details = least(&sku.details, &card.details);
                }
                None => self.skus.push(Sku {
                    first_disk_mib: offer.disk_mib,
                    offer,
                    details: card.details.clone(),
                    places: places.collect(),
                    share,
                    rates: Rates::default(),
                }),
            }
        }
    }

    fn rates(&self, prices: &Prices) -> Vec<Rates> {
        self.skus.iter().map(|it| prices.rates_at(&self.labels, &it.offer, it.share)).collect()
    }

    fn reprice(&mut self, prices: &Prices) {
        let rates = self.rates(prices);
        self.skus.iter_mut().zip(rates).for_each(|(sku, rates)| sku.rates = rates);
    }
}

#[derive(Debug, Default)]
pub(crate) struct Pools {
    pub(super) hosts: BTreeMap<Label, HostPool>,
    pub(super) cards: BTreeMap<Label, Card>,
    /// The cards that their owner keeps off the market.
    pub(crate) kept: BTreeSet<Label>,
    /// The host of each offer.
    host_of: BTreeMap<OfferId, Label>,
    prices: Option<Prices>,
    last_trade_ms: u64,
}

impl Pools {
    /// Returns an offer and its rates, even if it is sold out.
    pub(crate) fn offer(&self, id: OfferId) -> Option<(Offer, Rates)> {
        self.sku(id).map(|sku| (sku.offer.clone(), sku.rates))
    }

    pub(crate) fn card_named(&self, name: &str) -> Option<Label> {
        self.cards.values().find(|card| card.is_named(name)).map(|card| card.uuid.clone())
    }

    pub(crate) fn models(&self) -> BTreeSet<Label> {
        self.cards.values().map(|card| card.model.clone()).collect()
    }

    pub(crate) fn card_count(&self) -> u64 {
        self.cards.len() as u64
    }

    pub(super) fn is_linked(&self, one: &Place, other: &Place) -> bool {
        self.cards[&one.card].links.contains(&other.card)
    }

    /// Names the interconnect: whether a fast link joins every pair of these cards, or only some.
    pub(super) fn interconnect(&self, free: &[&Place]) -> Option<Label> {
        let links = |one: &&Place| free.iter().filter(|other| self.is_linked(one, other)).count();
        let name = match self.cards[&free.first()?.card].vendor {
            Vendor::Nvidia => "nvlink",
            Vendor::Amd => "xgmi",
        };
        match free.iter().map(links).sum::<usize>() {
            0 => None,
            all if all == free.len() * (free.len() - 1) => Some(Label::lossy(name)),
            _ => Some(Label::lossy(&format!("{name}-partial"))),
        }
    }

    pub(crate) fn note_trade(&mut self, offer: OfferId, mut trade: Trade) {
        self.last_trade_ms = trade.at_ms.max(self.last_trade_ms + 1);
        trade.at_ms = self.last_trade_ms;
        if let Some(pool) = self.host_of.get(&offer).and_then(|host| self.hosts.get_mut(host)) {
            pool.trades.push(trade);
            pool.trades.drain(..pool.trades.len().saturating_sub(Trades::MAX));
        }
    }

    /// Adds a host. It replaces any host of the same name, and keeps that one's trades.
    pub(crate) fn put_host(
        &mut self,
        description: &Description<'_>,
        cards: &[Card],
        software: Software,
        labels: NodeLabels,
    ) {
        let name = &description.host;
        let trades = self.remove_host(name);
        let mut pool = HostPool { software, labels, trades, ..HostPool::default() };
        cards.iter().for_each(|card| pool.add(card, description));
        self.prices.iter().for_each(|prices| pool.reprice(prices));
        pool.cards = cards.iter().map(|card| card.uuid.clone()).collect();
        self.cards.extend(cards.iter().map(|card| (card.uuid.clone(), card.clone())));
        self.host_of.extend(pool.skus.iter().map(|sku| (sku.offer.id, name.clone())));
        self.hosts.insert(name.clone(), pool);
    }

    /// Removes a host, and returns its trades.
    pub(crate) fn remove_host(&mut self, name: &Label) -> Vec<Trade> {
        let HostPool { skus, cards, trades, .. } = self.hosts.remove(name).unwrap_or_default();
        skus.iter().for_each(|sku| _ = self.host_of.remove(&sku.offer.id));
        cards.iter().for_each(|card| _ = self.cards.remove(card));
        trades
    }

    pub(crate) fn hosts(&self) -> impl Iterator<Item = &Label> {
        self.hosts.keys()
    }

    pub(crate) fn has_host(&self, name: &Label) -> bool {
        self.hosts.contains_key(name)
    }

    pub(super) fn skus(&self) -> impl Iterator<Item = &Sku> {
        self.hosts.values().flat_map(|pool| &pool.skus)
    }

    pub(super) fn sku(&self, id: OfferId) -> Option<&Sku> {
        self.hosts[self.host_of.get(&id)?].skus.iter().find(|sku| sku.offer.id == id)
    }

    /// Scales each offer's disk, as the disk for sale has gone from `first_mib` to `now_mib`.
    pub(crate) fn scale_disk(&mut self, now_mib: u64, first_mib: u64) {
        for sku in self.hosts.values_mut().flat_map(|pool| &mut pool.skus) {
            sku.offer.disk_mib =
                (sku.first_disk_mib.saturating_mul(now_mib) / first_mib.max(1)).max(1);
        }
    }

    pub(crate) fn booking_percent(&self) -> u8 {
        self.prices.as_ref().map_or(0, |prices| prices.booking_percent)
    }

    /// Sets the prices for new leases.
    pub(crate) fn reprice(&mut self, prices: &Prices) {
        self.hosts.values_mut().for_each(|pool| pool.reprice(prices));
        self.prices = Some(prices.clone());
    }

    fn rates(&self, prices: &Prices) -> Vec<Rates> {
        self.hosts.values().flat_map(|pool| pool.rates(prices)).collect()
    }

    /// Whether any price differs between two sets of flags, despite the file.
    pub(crate) fn depends_on_flags(&self, file: &Prices, flags: [Rates; 2]) -> bool {
        let [one, other] = flags.map(|flags| {
            let mut prices = file.clone();
            (prices.flags, prices.auto) = (flags, BTreeMap::new());
            self.rates(&prices)
        });
        one != other || one.is_empty()
    }

    pub(crate) fn are_all_kept(&self) -> bool {
        !self.kept.is_empty() && !self.skus().any(|it| it.is_sold(&self.kept))
    }

    pub(crate) fn price_rows(&self) -> Vec<PriceRow> {
        let rows =
            self.skus().filter(|it| it.is_sold(&self.kept)).map(|Sku { offer, rates, .. }| {
                let Rates { price, spot: spot_price, reserved: reserved_price } = *rates;
                let (gpu, slice) = (offer.gpu.clone(), offer.slice.clone());
                PriceRow { gpu, slice, price, spot_price, reserved_price }
            });
        BTreeSet::from_iter(rows).into_iter().collect()
    }

    /// Fails if nothing could be sold at these prices, and otherwise returns any warnings.
    pub(crate) fn check(
        &self,
        prices: &Prices,
        kept: &BTreeSet<Label>,
    ) -> anyhow::Result<BTreeSet<String>> {
        let sold = self.skus().zip(self.rates(prices)).filter(|it| it.0.is_sold(kept));
        let all = Vec::from_iter(sold.map(|(sku, rates)| (&sku.offer, rates)));
        if let Some((Offer { gpu, .. }, _)) = all.first() {
            let is_priced = all.iter().any(|(_, rates)| *rates != Rates::default());
            ensure!(is_priced, "no card has a price: give one for {gpu}");
        }
        let remark = |(offer, rates): &(&Offer, Rates)| {
            let name = offer.slice.as_ref().unwrap_or(&offer.gpu);
            if *rates == Rates::default() {
                return Some(format!("{name} has no price, and is not offered"));
            }
            let is_upside_down = rates.spot? > rates.price?;
            is_upside_down.then(|| format!("{} costs more as spot than on demand", offer.gpu))
        };
        let skus = Vec::from_iter(self.skus().map(|it| (&it.offer.gpu, it.offer.slice.as_ref())));
        let unused = prices.unused(&skus).into_iter().map(|it| format!("this host has no {it}"));
        let nodes = Vec::from_iter(self.hosts.values().map(|pool| &pool.labels));
        let empty = prices.empty_pools(&nodes).map(|it| format!("no node has the labels `{it}`"));
        Ok(unused.chain(empty).chain(all.iter().filter_map(remark)).collect())
    }
}

fn least(one: &Details, other: &Details) -> Details {
    Details {
        compute_capability: one.compute_capability.clone().min(other.compute_capability.clone()),
        pcie_generation: one.pcie_generation.min(other.pcie_generation),
        pcie_lanes: one.pcie_lanes.min(other.pcie_lanes),
        ecc: one.ecc.min(other.ecc),
        confidential: one.confidential.min(other.confidential),
    }
}
