//! Which lease has which card or slice, and what is left to offer. No I/O, and no clock.

mod activity;
mod claim;
mod description;
mod min_charge;
mod sales;
mod shelf;

use std::collections::{BTreeMap, BTreeSet};

use gpumart_protocol::{Job, Label, LeaseId, Offer, OfferId};
use serde::{Deserialize, Serialize};

use self::shelf::{Shape, Shelf};
pub(crate) use self::{
    claim::{Claim, Rank},
    description::{Description, HOST_NAME},
    min_charge::MinCharge,
    sales::Wares,
    shelf::Software,
};
use crate::{
    inventory::Card,
    placement::{self, Candidate, Span},
    prices::{Prices, Rates},
};

pub(crate) const WHOLE_CARD: Span = Span::MAX;
/// What a reservation leaves less time for than this is not offered on demand.
const LEAST_JOB_S: u64 = 60;

/// A card, or a part of one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    /// Its UUID.
    pub card: Label,
    /// The part.
    pub span: Span,
}

impl Place {
    fn overlaps(&self, other: &Self) -> bool {
        self.span & other.span != 0 && self.card == other.card
    }

    /// As the terms name it.
    pub(crate) fn device(&self, is_slice: bool) -> Label {
        let at = if is_slice { format!("@{}", self.span.trailing_zeros()) } else { String::new() };
        Label::lossy(&format!("{}{at}", self.card))
    }
}

/// A part of a card that cannot be sold for now.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Withheld {
    pub(crate) span: Span,
    pub(crate) why: String,
}

impl Withheld {
    pub(crate) fn all(why: String) -> Self {
        Self { span: WHOLE_CARD, why }
    }
}

/// What an order asks for: `count` of an offer, on each of `nodes` hosts.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Lot {
    pub(crate) offer: OfferId,
    pub(crate) count: u32,
    pub(crate) nodes: u32,
}

impl From<(OfferId, u32)> for Lot {
    fn from((offer, count): (OfferId, u32)) -> Self {
        Self { offer, count, nodes: 1 }
    }
}

/// What a lease has, or will have.
#[derive(Debug, Clone)]
pub(crate) struct Grant {
    pub(crate) places: Vec<Place>,
    pub(crate) slice: Option<Label>,
    pub(crate) claim: Claim,
    /// Whether its hardware is still another's, or its time is yet to come.
    pub(crate) waits: bool,
    /// Only a lease that has paid makes another give way.
    pub(crate) is_paid: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Stock {
    hosts: BTreeMap<Label, Shelf>,
    cards: BTreeMap<Label, Card>,
    grants: BTreeMap<LeaseId, Grant>,
    /// The host of each offer.
    homes: BTreeMap<OfferId, Label>,
    /// The leases that have a grant on each card.
    tenants: BTreeMap<Label, BTreeSet<LeaseId>>,
    prices: Option<Prices>,
    last_trade_ms: u64,
    /// Whether priority ranks spot leases, and not their bids.
    pub(crate) is_by_priority: bool,
    /// Whether its hosts come and go. A lease then outlasts its card's listing, for as long as its pod.
    pub(crate) is_cluster: bool,
    /// What others are using of each card, or what we could not free.
    pub(crate) withheld: BTreeMap<Label, Withheld>,
    /// A fault delists its whole card, and ends the leases on its place.
    pub(crate) faults: Vec<(Place, String)>,
    /// The leases whose slices are gone.
    pub(crate) vanished: Vec<LeaseId>,
    pub(crate) min_charge: MinCharge,
    /// Why gas keeps the host from selling for now.
    pub(crate) paused: Option<&'static str>,
    /// Whether other files have taken the room of the running leases, or all of it.
    pub(crate) is_disk_full: bool,
    /// Why its operator does.
    pub(crate) closed: Option<&'static str>,
    /// Whether it is a cluster whose network policies have not been shown to hold.
    pub(crate) lacks_isolation: bool,
    /// Whether CUDA starts only outside the confinement of WASI jobs.
    pub(crate) lacks_wasm_cuda: bool,
    /// Whether containers cannot start for now.
    pub(crate) is_engine_away: bool,
}

impl Stock {
    /// Why nothing is sold.
    pub(crate) fn objection(&self) -> Option<&'static str> {
        let is_blind = self.is_cluster && self.is_engine_away;
        let unproved = self.lacks_isolation.then_some("its cluster's network policy is not proved");
        self.closed
            .or(self.paused)
            .or(self.is_disk_full.then_some("its disk is full"))
            .or(is_blind.then_some("its cluster does not answer"))
            .or(unproved)
    }

    /// Whether a runtime that the host has works now.
    pub(crate) fn runs(&self, runtime: &str) -> bool {
        match runtime {
            Job::CONTAINER => !self.is_engine_away,
            Job::WASM_CUDA => !self.lacks_wasm_cuda,
            _ => true,
        }
    }

    fn shortest_lease(now: u64) -> Claim {
        Claim::on_demand(LEAST_JOB_S, now)
    }

    /// One of the shapes and its rates, even if none of it is free.
    pub(crate) fn offer(&self, id: OfferId) -> Option<(Offer, Rates)> {
        self.shape(id).map(|shape| (shape.offer.clone(), shape.rates))
    }

    /// Whether a claim could have all of a lot.
    pub(crate) fn has_room(&self, lot: Lot, claim: Claim, now: u64) -> bool {
        self.choose(lot, claim, now).is_some()
    }

    /// The longest time limit that `count` of an offer can have on demand, if a reservation sets one.
    pub(crate) fn longest_job_s(&self, id: OfferId, count: u32, now: u64) -> Option<u64> {
        let gap = self.gap(self.shape(id)?, now).filter(|gap| count > gap.unreserved)?;
        Some(gap.until.saturating_sub(now))
    }

    /// Grants `lease` all of a lot, or nothing.
    pub(crate) fn take(
        &mut self,
        lease: LeaseId,
        lot: impl Into<Lot>,
        claim: Claim,
        now: u64,
    ) -> Option<Grant> {
        let lot = lot.into();
        let (places, slice) =
            (self.choose(lot, claim, now)?, self.shape(lot.offer)?.offer.slice.clone());
        let waits = matches!(claim, Claim::Reserved { .. }) || !self.is_vacant(&places);
        let grant = Grant { places, slice, claim, waits, is_paid: false };
        self.restore(lease, grant.clone());
        Some(grant)
    }

    /// The offer's own host comes first, and then those that displace nobody. A host takes a second
    /// of the lot's `nodes` only if there are too few others.
    fn choose(&self, lot: Lot, claim: Claim, now: u64) -> Option<Vec<Place>> {
        let first = self.shape(lot.offer)?;
        let room = |shape, ceiling| self.open(shape, claim, ceiling, now).len() as u32 / lot.count;
        let mut hosts = Vec::from_iter(
            self.shapes().take_while(|_| lot.nodes > 1).filter(|it| it.can_join(first)),
        );
        hosts.sort_by_cached_key(|shape| room(shape, Some(Rank::NONE)) == 0);
        hosts.insert(0, first);
        let rooms = Vec::from_iter(hosts.iter().map(|shape| room(shape, None)));
        let rounds =
            (0..lot.nodes).flat_map(|round| (0..).zip(&rooms).filter(move |it| *it.1 > round));
        let mut seats = BTreeMap::<usize, u32>::new();
        rounds.take(lot.nodes as usize).for_each(|(host, _)| *seats.entry(host).or_default() += 1);
        let is_whole = seats.contains_key(&0) && seats.values().sum::<u32>() == lot.nodes;
        let on = |(host, seats): (usize, u32)| {
            self.choose_on(hosts[host], seats * lot.count, claim, now)
        };
        is_whole
            .then(|| seats.into_iter().map(on).collect::<Option<Vec<_>>>())?
            .map(|all| all.concat())
    }

    /// It displaces spot leases only if it must, and then the lowest.
    fn choose_on(&self, shape: &Shape, count: u32, claim: Claim, now: u64) -> Option<Vec<Place>> {
        let ceilings = [Rank::NONE].into_iter().chain(self.spot_ranks(shape));
        let mut choices = ceilings.map(|most| self.open(shape, claim, Some(most), now));
        let mut open = choices.find(|open| open.len() >= count as usize)?;
        open.sort_by_key(|place| self.on(place).filter_map(|it| it.claim.rank()).max());
        let chosen = if shape.offer.slice.is_some() {
            let places: Vec<_> = open.iter().map(|it| self.cards[&it.card].places()).collect();
            let used = |place: &Place| self.used(&place.card) & !place.span;
            let candidates: Vec<_> = (open.iter().zip(&places))
                .map(|(it, places)| Candidate { span: it.span, used: used(it), places })
                .collect();
            vec![placement::best_slice(&candidates).filter(|_| count == 1)?]
        } else {
            let is_linked = |one: usize, other: usize| self.is_linked(open[one], open[other]);
            placement::best_cards(open.len(), count as usize, is_linked)?
        };
        Some(chosen.into_iter().map(|index| open[index].clone()).collect())
    }

    /// Notes a grant: a new one, or that of a lease that began before a restart.
    pub(crate) fn restore(&mut self, lease: LeaseId, grant: Grant) {
        self.release(lease);
        for place in &grant.places {
            self.tenants.entry(place.card.clone()).or_default().insert(lease);
        }
        self.grants.insert(lease, grant);
    }

    pub(crate) fn note_paid(&mut self, lease: LeaseId) {
        self.grants.entry(lease).and_modify(|grant| grant.is_paid = true);
    }

    /// Gives a lease that waits its hardware, if its time has come and that is vacant.
    pub(crate) fn occupy(&mut self, lease: LeaseId, now: u64) -> bool {
        let is_due = |it: &Grant| it.claim.from() <= now && self.is_vacant(&it.places);
        let is_due = self.grants.get(&lease).is_some_and(is_due) && !self.must_yield(lease, now);
        self.grants.entry(lease).and_modify(|grant| grant.waits &= !is_due);
        is_due
    }

    /// Whether a lease stands in the way of one that has paid for its hardware.
    pub(crate) fn must_yield(&self, lease: LeaseId, now: u64) -> bool {
        self.grants.get(&lease).is_some_and(|ours| {
            let mut others = ours.places.iter().flat_map(|place| self.on(place));
            others.any(|it| it.waits && it.is_paid && ours.claim.yields_to(it.claim, now))
        })
    }

    /// Frees a lease's places, and says whether it had any.
    pub(crate) fn release(&mut self, lease: LeaseId) -> bool {
        let Some(Grant { places, .. }) = self.grants.remove(&lease) else { return false };
        for Place { card, .. } in places {
            self.tenants.entry(card).and_modify(|leases| _ = leases.remove(&lease));
        }
        true
    }

    pub(crate) fn card_count(&self) -> u64 {
        self.cards.len() as u64
    }

    pub(crate) fn is_granted(&self, lease: LeaseId) -> bool {
        self.grants.contains_key(&lease)
    }

    /// How many leases have some of a card now.
    pub(crate) fn leases_on(&self, card: &Label) -> usize {
        self.grants_on(card).filter(|grant| !grant.waits).count()
    }

    /// The leases that have their hardware now.
    pub(crate) fn leased(&self) -> BTreeMap<LeaseId, Vec<Place>> {
        let present = self.grants.iter().filter(|(_, grant)| !grant.waits);
        present.map(|(lease, grant)| (*lease, grant.places.clone())).collect()
    }

    /// Why a lease no longer has working hardware.
    pub(crate) fn fault(&self, lease: LeaseId) -> Option<String> {
        let grant = self.grants.get(&lease).filter(|grant| !grant.waits)?;
        grant.places.iter().find_map(|Place { card, span }| {
            let mut faults = self.faults.iter();
            match faults.find(|(at, _)| at.card == *card && at.span & span != 0) {
                Some((_, why)) => Some(format!("{card} failed: {why}")),
                None if !self.is_cluster && !self.cards.contains_key(card) => {
                    Some(format!("{card} is gone"))
                }
                None => {
                    self.vanished.contains(&lease).then(|| format!("its slice of {card} is gone"))
                }
            }
        })
    }

    /// Each card in the driver's order, and why any of it is not for sale.
    pub(crate) fn conditions(&self) -> Vec<(&Card, Option<String>)> {
        let why = |card: &Card| match self.faults.iter().find(|(at, _)| at.card == card.uuid) {
            Some((_, why)) => Some(format!("it is delisted: {why}")),
            None if card.is_kept => Some("its owner keeps it".to_owned()),
            None => self.withheld.get(&card.uuid).map(|withheld| withheld.why.clone()),
        };
        let mut all: Vec<_> = self.cards.values().map(|card| (card, why(card))).collect();
        all.sort_by_key(|(card, _)| (card.uuid.split_once('/').map(|it| it.0), card.index));
        all
    }

    /// The places that a claim could have, past spot leases ranked at most `ceiling`. One profile's
    /// placements never overlap each other, so all of these can be taken together.
    fn open<'a>(
        &self,
        shape: &'a Shape,
        claim: Claim,
        ceiling: Option<Rank>,
        now: u64,
    ) -> Vec<&'a Place> {
        let stands = |it: &Grant| {
            it.claim.blocks(claim, now) || ceiling.is_some_and(|most| it.claim.rank() > Some(most))
        };
        let is_open = |place: &&Place| {
            let is_withheld = self.withheld(&place.card) & place.span != 0;
            !is_withheld && !self.has_failed(&place.card) && !self.on(place).any(stands)
        };
        shape.places.iter().filter(is_open).collect()
    }

    fn grants_on(&self, card: &Label) -> impl Iterator<Item = &Grant> {
        self.tenants.get(card).into_iter().flatten().map(|lease| &self.grants[lease])
    }

    fn on(&self, place: &Place) -> impl Iterator<Item = &Grant> {
        self.grants_on(&place.card).filter(|grant| grant.places.iter().any(|it| it.overlaps(place)))
    }

    fn spot_ranks(&self, shape: &Shape) -> BTreeSet<Rank> {
        let grants = shape.places.iter().flat_map(|place| self.on(place));
        grants.filter_map(|grant| grant.claim.rank()).collect()
    }

    fn is_vacant(&self, places: &[Place]) -> bool {
        places.iter().all(|place| self.used(&place.card) & place.span == 0)
    }

    fn has_failed(&self, card: &Label) -> bool {
        self.faults.iter().any(|(at, _)| at.card == *card)
    }

    fn withheld(&self, card: &Label) -> Span {
        self.withheld.get(card).map_or(0, |withheld| withheld.span)
    }

    /// What of a card is in use now.
    fn used(&self, card: &Label) -> Span {
        let present = self.grants_on(card).filter(|it| !it.waits).flat_map(|it| &it.places);
        let on_card = present.filter(|place| place.card == *card);
        on_card.fold(self.withheld(card), |used, place| used | place.span)
    }

    fn is_linked(&self, one: &Place, other: &Place) -> bool {
        self.cards[&one.card].links.contains(&other.card)
    }

    /// Whether NVLink joins every two of these cards, or only some.
    fn interconnect(&self, free: &[&Place]) -> Option<Label> {
        let links = |one: &&Place| free.iter().filter(|other| self.is_linked(one, other)).count();
        match free.iter().map(links).sum::<usize>() {
            0 => None,
            all if all == free.len() * (free.len() - 1) => Some(Label::lossy("nvlink")),
            _ => Some(Label::lossy("nvlink-partial")),
        }
    }
}

#[cfg(test)]
mod tests;
