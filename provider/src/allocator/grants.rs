//! Tracks which places each lease holds or is waiting for.

use std::collections::{BTreeMap, BTreeSet};

use gpumart_protocol::{Label, LeaseId};
use gpumart_runtime::job::Place;

use super::claim::Claim;

/// The hardware that a lease holds, or will hold.
#[derive(Debug, Clone)]
pub(crate) struct Grant {
    pub(crate) places: Vec<Place>,
    pub(crate) slice: Option<Label>,
    pub(crate) claim: Claim,
    /// Whether another lease still holds the hardware, or the start time has not come.
    pub(crate) waits: bool,
    /// Only a lease that has paid can pre-empt another.
    pub(crate) is_paid: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Grants {
    pub(super) by_lease: BTreeMap<LeaseId, Grant>,
    by_card: BTreeMap<Label, BTreeSet<LeaseId>>,
}

impl Grants {
    /// Records a grant, either new or recovered after a restart.
    pub(crate) fn restore(&mut self, lease: LeaseId, grant: Grant) {
        self.release(lease);
        for place in &grant.places {
            self.by_card.entry(place.card.clone()).or_default().insert(lease);
        }
        self.by_lease.insert(lease, grant);
    }

    pub(crate) fn note_paid(&mut self, lease: LeaseId) {
        self.by_lease.entry(lease).and_modify(|grant| grant.is_paid = true);
    }

    /// Whether a lease must give way to a paid lease that waits for the same hardware.
    pub(crate) fn must_yield(&self, lease: LeaseId, now: u64) -> bool {
        self.by_lease.get(&lease).is_some_and(|ours| {
            let mut others = ours.places.iter().flat_map(|place| self.on(place));
            others.any(|it| it.waits && it.is_paid && ours.claim.yields_to(it.claim, now))
        })
    }

    /// Gives a lease a longer claim, unless that would run into a reservation of its hardware.
    pub(crate) fn prolong(&mut self, lease: LeaseId, claim: Claim, now: u64) -> bool {
        let Some(ours) = self.by_lease.get(&lease) else { return false };
        let blocks =
            |it: &Grant| matches!(it.claim, Claim::Reserved { .. }) && it.claim.blocks(claim, now);
        if claim.rank().is_none() && ours.places.iter().flat_map(|it| self.on(it)).any(blocks) {
            return false;
        }
        self.by_lease.entry(lease).and_modify(|grant| grant.claim = claim);
        true
    }

    /// Frees a lease's places, and returns whether it had any.
    pub(crate) fn release(&mut self, lease: LeaseId) -> bool {
        let Some(Grant { places, .. }) = self.by_lease.remove(&lease) else { return false };
        for Place { card, .. } in places {
            self.by_card.entry(card).and_modify(|leases| _ = leases.remove(&lease));
        }
        true
    }

    pub(crate) fn is_granted(&self, lease: LeaseId) -> bool {
        self.by_lease.contains_key(&lease)
    }

    /// Counts the leases that hold part of a card, leaving out those that wait.
    pub(crate) fn leases_on(&self, card: &Label) -> usize {
        self.grants_on(card).filter(|grant| !grant.waits).count()
    }

    /// The places of each lease that is not waiting.
    pub(crate) fn leased(&self) -> BTreeMap<LeaseId, Vec<Place>> {
        let present = self.by_lease.iter().filter(|(_, grant)| !grant.waits);
        present.map(|(lease, grant)| (*lease, grant.places.clone())).collect()
    }

    pub(super) fn grants_on(&self, card: &Label) -> impl Iterator<Item = &Grant> {
        self.by_card.get(card).into_iter().flatten().map(|lease| &self.by_lease[lease])
    }

    pub(super) fn on(&self, place: &Place) -> impl Iterator<Item = &Grant> {
        self.grants_on(&place.card).filter(|grant| grant.places.iter().any(|it| it.overlaps(place)))
    }
}
