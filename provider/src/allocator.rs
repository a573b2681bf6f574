//! Tracks which lease has which card or slice, and what is left to offer. No I/O, and no clock.

mod activity;
mod claim;
mod deadlines;
mod description;
mod grants;
mod health;
mod pools;
mod sales;
mod selling;
mod usage;

use std::collections::{BTreeMap, BTreeSet};

use gpumart_protocol::{Label, LeaseId, OfferId};
use gpumart_runtime::job::{Place, Span};

pub(crate) use self::{
    claim::{Claim, Rank},
    deadlines::Deadlines,
    description::{Description, HOST_NAME},
    grants::Grant,
    health::Withheld,
    pools::Software,
    sales::HostOffers,
    selling::MinCharge,
};
use self::{
    grants::Grants,
    health::Health,
    pools::{HostPool, Pools, Sku},
    selling::Selling,
};
use crate::{
    card::Card,
    placement::{self, Candidate},
};

pub(crate) const WHOLE_CARD: Span = Span::MAX;
/// Hardware is not offered on demand if a reservation leaves less time than this for a job.
const MIN_JOB_S: u64 = 60;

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

#[derive(Debug, Default)]
pub(crate) struct Allocator {
    pub(crate) pools: Pools,
    pub(crate) grants: Grants,
    pub(crate) health: Health,
    pub(crate) selling: Selling,
    pub(crate) deadlines: Deadlines,
    /// Whether spot leases are ranked by priority instead of by bid.
    pub(crate) is_by_priority: bool,
}

impl Allocator {
    fn shortest_lease(now: u64) -> Claim {
        Claim::on_demand(MIN_JOB_S, now)
    }

    pub(crate) fn has_room(&self, lot: Lot, claim: Claim, now: u64) -> bool {
        self.choose(lot, claim, now).is_some()
    }

    /// The longest on-demand time limit for `count` of an offer, if a reservation bounds it.
    pub(crate) fn longest_job_s(&self, id: OfferId, count: u32, now: u64) -> Option<u64> {
        let gap = self.gap(self.pools.sku(id)?, now).filter(|gap| count > gap.unreserved)?;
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
        let places = self.choose(lot, claim, now)?;
        let slice = self.pools.sku(lot.offer)?.offer.slice.clone();
        let waits = matches!(claim, Claim::Reserved { .. }) || !self.is_vacant(&places);
        let grant = Grant { places, slice, claim, waits, is_paid: false };
        self.grants.restore(lease, grant.clone());
        Some(grant)
    }

    /// Picks the offer's own host first, then hosts where nothing is pre-empted. A host takes more
    /// than one of the lot's `nodes` only if there are too few hosts.
    fn choose(&self, lot: Lot, claim: Claim, now: u64) -> Option<Vec<Place>> {
        let Lot { offer, count, nodes } = lot;
        let first = self.pools.sku(offer)?;
        let room = |sku, ceiling| self.open(sku, claim, ceiling, now).len() as u32 / count;
        let others = self.pools.skus().take_while(|_| nodes > 1).filter(|it| it.can_join(first));
        let mut hosts = Vec::from_iter(others);
        hosts.sort_by_cached_key(|sku| room(sku, Some(Rank::NONE)) == 0);
        hosts.insert(0, first);
        let rooms = Vec::from_iter(hosts.iter().map(|sku| room(sku, None)));
        let rounds = (0..nodes).flat_map(|round| (0..).zip(&rooms).filter(move |it| *it.1 > round));
        let mut seats = BTreeMap::<usize, u32>::new();
        rounds.take(nodes as usize).for_each(|(host, _)| *seats.entry(host).or_default() += 1);
        if !seats.contains_key(&0) || seats.values().sum::<u32>() != nodes {
            return None;
        }
        let on = |(at, seats): (usize, u32)| self.choose_on(hosts[at], seats * count, claim, now);
        Some(seats.into_iter().map(on).collect::<Option<Vec<_>>>()?.concat())
    }

    /// Picks places on one host. Pre-empts spot leases only if it must, lowest rank first.
    fn choose_on(&self, sku: &Sku, count: u32, claim: Claim, now: u64) -> Option<Vec<Place>> {
        let ceilings = [Rank::NONE].into_iter().chain(self.spot_ranks(sku));
        let mut choices = ceilings.map(|most| self.open(sku, claim, Some(most), now));
        let mut open = choices.find(|open| open.len() >= count as usize)?;
        open.sort_by_key(|place| self.grants.on(place).filter_map(|it| it.claim.rank()).max());
        let chosen = if sku.offer.slice.is_some() {
            let places = Vec::from_iter(open.iter().map(|it| self.pools.cards[&it.card].places()));
            let used = |place: &Place| self.used(&place.card) & !place.span;
            let candidates: Vec<_> = (open.iter().zip(&places))
                .map(|(it, places)| Candidate { span: it.span, used: used(it), places })
                .collect();
            vec![placement::best_slice(&candidates).filter(|_| count == 1)?]
        } else {
            let is_linked = |one: usize, other: usize| self.pools.is_linked(open[one], open[other]);
            placement::best_cards(open.len(), count as usize, is_linked)?
        };
        Some(chosen.into_iter().map(|index| open[index].clone()).collect())
    }

    /// Gives a waiting lease its hardware, if its start time has come and the hardware is vacant.
    pub(crate) fn occupy(&mut self, lease: LeaseId, now: u64) -> bool {
        let is_due = |it: &Grant| it.claim.from() <= now && self.is_vacant(&it.places);
        let is_due = self.grants.by_lease.get(&lease).is_some_and(is_due)
            && !self.grants.must_yield(lease, now);
        self.grants.by_lease.entry(lease).and_modify(|grant| grant.waits &= !is_due);
        is_due
    }

    /// Why a lease's hardware has stopped working, if it has.
    pub(crate) fn fault(&self, lease: LeaseId) -> Option<String> {
        let grant = self.grants.by_lease.get(&lease).filter(|grant| !grant.waits)?;
        let Health { faults, vanished, cards_may_leave, .. } = &self.health;
        grant.places.iter().find_map(|place @ Place { card, .. }| {
            match faults.iter().find(|(at, _)| at.overlaps(place)) {
                Some((_, why)) => Some(format!("{card} failed: {why}")),
                None if !cards_may_leave && !self.pools.cards.contains_key(card) => {
                    Some(format!("{card} is gone"))
                }
                None => vanished.contains(&lease).then(|| format!("its slice of {card} is gone")),
            }
        })
    }

    /// Lists the cards in the driver's order, each with the reason if any of it is not for sale.
    pub(crate) fn conditions(&self) -> Vec<(&Card, Option<String>)> {
        let why = |card: &Card| match self.health.fault_on(&card.uuid) {
            Some(why) => Some(format!("it is delisted: {why}")),
            None if self.pools.kept.contains(&card.uuid) => Some("its owner keeps it".to_owned()),
            None => self.health.withheld.get(&card.uuid).map(|withheld| withheld.why.clone()),
        };
        let mut all: Vec<_> = self.pools.cards.values().map(|card| (card, why(card))).collect();
        all.sort_by_key(|(card, _)| (card.uuid.split_once('/').map(|it| it.0), card.index));
        all
    }

    /// The places that a claim could take, pre-empting spot leases ranked up to `ceiling`. One
    /// profile's placements never overlap, so all of these can be taken together.
    fn open<'a>(
        &self,
        sku: &'a Sku,
        claim: Claim,
        ceiling: Option<Rank>,
        now: u64,
    ) -> Vec<&'a Place> {
        let stands = |it: &Grant| {
            it.claim.blocks(claim, now) || ceiling.is_some_and(|most| it.claim.rank() > Some(most))
        };
        let is_open = |place: &&Place| {
            let is_withheld = self.unsold(&place.card) & place.span != 0;
            !is_withheld && !self.grants.on(place).any(stands)
        };
        sku.places.iter().filter(is_open).collect()
    }

    /// The part of a card that is not for sale.
    fn unsold(&self, card: &Label) -> Span {
        if self.pools.kept.contains(card) { WHOLE_CARD } else { self.health.unsold(card) }
    }

    fn spot_ranks(&self, sku: &Sku) -> BTreeSet<Rank> {
        let grants = sku.places.iter().flat_map(|place| self.grants.on(place));
        grants.filter_map(|grant| grant.claim.rank()).collect()
    }

    fn is_vacant(&self, places: &[Place]) -> bool {
        places.iter().all(|place| self.used(&place.card) & place.span == 0)
    }

    /// The part of a card that is leased or withheld.
    fn used(&self, card: &Label) -> Span {
        let present = self.grants.grants_on(card).filter(|it| !it.waits).flat_map(|it| &it.places);
        let on_card = present.filter(|place| place.card == *card);
        on_card.fold(self.health.withheld(card), |used, place| used | place.span)
    }
}

#[cfg(test)]
mod tests;
