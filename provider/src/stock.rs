//! Which lease has which card or slice, and what is left to offer. No I/O, and no clock.

use std::{cmp::Reverse, collections::BTreeMap};

use gpumart_protocol::{Label, LeaseId, Offer, OfferId, PeerKey, Score, ScoreBasis, Usdc};
use serde::{Deserialize, Serialize};

use crate::inventory::{Card, Inventory, Profile, Resources, Span};

/// The name of a daemon's one host.
pub(crate) const HOST_NAME: &str = "main";
const WHOLE_CARD: Span = Span::MAX;

/// A card, or a part of one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Place {
    card: Label,
    span: Span,
}

impl Place {
    /// As the terms name it.
    pub(crate) fn device(&self, is_slice: bool) -> Label {
        let at = if is_slice { format!("@{}", self.span.trailing_zeros()) } else { String::new() };
        Label::lossy(&format!("{}{at}", self.card))
    }
}

/// What an operator asks for a whole card, and says of it.
pub(crate) struct Pricing<'a> {
    pub(crate) provider: PeerKey,
    pub(crate) price_per_hour: Usdc,
    pub(crate) declared: &'a [Score],
    pub(crate) resources: Resources,
}

/// An offer, and every place where it could go.
#[derive(Debug)]
struct Shape {
    offer: Offer,
    places: Vec<Place>,
}

#[derive(Debug)]
pub(crate) struct Stock {
    shapes: Vec<Shape>,
    leased: BTreeMap<LeaseId, Vec<Place>>,
    /// Why gas keeps the host from selling for now.
    pub(crate) paused: Option<&'static str>,
    /// Why its operator does.
    pub(crate) closed: Option<&'static str>,
    /// Whether containers cannot start for now.
    pub(crate) is_engine_away: bool,
}

impl Stock {
    pub(crate) fn new(inventory: &Inventory, pricing: &Pricing<'_>) -> Self {
        let mut shapes: Vec<Shape> = Vec::new();
        for card in &inventory.cards {
            let whole = card.profiles.is_empty().then_some(None);
            for profile in card.profiles.iter().map(Some).chain(whole) {
                let offer = pricing.offer(inventory, card, profile);
                let spans = profile.map_or(&[WHOLE_CARD][..], |profile| &profile.placements);
                let places = spans.iter().map(|&span| Place { card: card.uuid.clone(), span });
                match shapes.iter_mut().find(|shape| shape.offer.id == offer.id) {
                    Some(shape) => shape.places.extend(places),
                    None => shapes.push(Shape { offer, places: places.collect() }),
                }
            }
        }
        Self { shapes, leased: BTreeMap::new(), paused: None, closed: None, is_engine_away: false }
    }

    /// Why nothing is sold.
    pub(crate) fn objection(&self) -> Option<&'static str> {
        self.closed.or(self.paused)
    }

    /// What can start now.
    pub(crate) fn offers(&self) -> Vec<Offer> {
        let offers = self.shapes.iter().filter_map(|shape| self.offer(shape.offer.id));
        offers.filter(|offer| offer.available > 0 && self.objection().is_none()).collect()
    }

    /// One of the host's offers, even if none of it is free.
    pub(crate) fn offer(&self, id: OfferId) -> Option<Offer> {
        let shape = self.shapes.iter().find(|shape| shape.offer.id == id)?;
        Some(Offer { available: self.free(shape).len() as u32, ..shape.offer.clone() })
    }

    /// Gives `lease` all `count` of an offer, or nothing.
    pub(crate) fn take(&mut self, lease: LeaseId, id: OfferId, count: u32) -> Option<Vec<Place>> {
        let mut free = self.free(self.shapes.iter().find(|shape| shape.offer.id == id)?);
        // Fill the fullest card, at the place that blocks the least.
        free.sort_by_cached_key(|place| {
            let used = self.used(&place.card);
            Reverse((used.count_ones(), self.room(&place.card, used | place.span)))
        });
        let places: Vec<Place> = free.get(..count as usize)?.iter().copied().cloned().collect();
        self.restore(lease, places.clone());
        Some(places)
    }

    /// Notes the places of a lease that began before a restart.
    pub(crate) fn restore(&mut self, lease: LeaseId, places: Vec<Place>) {
        self.leased.insert(lease, places);
    }

    /// Frees a lease's places, and says whether it had any.
    pub(crate) fn release(&mut self, lease: LeaseId) -> bool {
        self.leased.remove(&lease).is_some()
    }

    /// One profile's placements never overlap each other, so all of these can be taken together.
    fn free<'a>(&self, shape: &'a Shape) -> Vec<&'a Place> {
        shape.places.iter().filter(|place| self.used(&place.card) & place.span == 0).collect()
    }

    fn used(&self, card: &Label) -> Span {
        let on_card = self.leased.values().flatten().filter(|place| place.card == *card);
        on_card.fold(0, |used, place| used | place.span)
    }

    /// How much could still go on a card: each possible slice, weighed by its size.
    fn room(&self, card: &Label, used: Span) -> u32 {
        let places = self.shapes.iter().flat_map(|shape| &shape.places);
        let open = places.filter(|place| place.card == *card && place.span & used == 0);
        open.map(|place| place.span.count_ones()).sum()
    }
}

impl Pricing<'_> {
    /// A slice has its share of the card's compute in price, scores and the host's resources.
    fn offer(&self, inventory: &Inventory, card: &Card, profile: Option<&Profile>) -> Offer {
        let whole = u64::from(card.profiles.iter().map(|p| p.compute).max().unwrap_or(1));
        let parts = u64::from(profile.map_or(1, |profile| profile.compute));
        let share = |of_card: u64| (of_card.saturating_mul(parts) / whole).max(1);
        let host_share = |of_host: u64| share(of_host / inventory.cards.len() as u64);

        let name = Label::lossy("tflops");
        let data_sheet =
            card.gflops.map(|millis| Score { name, millis, basis: ScoreBasis::DataSheet });
        let data_sheet =
            data_sheet.filter(|ours| self.declared.iter().all(|s| s.name != ours.name));
        let scores = data_sheet.into_iter().chain(self.declared.iter().cloned());

        let slice = profile.map(|profile| profile.name.clone());
        let vram_mib = profile.map_or(card.vram_mib, |profile| profile.vram_mib);
        let shape = format!("{}/{}/{vram_mib}", card.model, slice.as_deref().unwrap_or_default());
        Offer {
            id: OfferId::derive(self.provider, HOST_NAME, &shape),
            vendor: Label::lossy("nvidia"),
            gpu: card.model.clone(),
            slice,
            vram_mib,
            available: 0,
            cpu_millis: host_share(self.resources.cpu_millis) as u32,
            ram_mib: host_share(self.resources.ram_mib),
            disk_mib: host_share(self.resources.disk_mib),
            interconnect: None,
            scores: scores.map(|score| Score { millis: share(score.millis), ..score }).collect(),
            price_per_hour: self.price_per_hour.share(parts, whole),
            evidence: inventory.evidence,
        }
    }
}

#[cfg(test)]
mod tests;
