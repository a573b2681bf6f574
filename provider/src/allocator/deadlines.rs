//! The times at which the operator wants hardware back.

use std::collections::BTreeMap;

use gpumart_protocol::{Label, LeaseId};

use super::{Allocator, Claim};

/// A booking that begins after a deadline ends this long before its start, if the deadline still stands.
const BOOKING_LEAD_S: u64 = 60;

#[derive(Debug, Default)]
pub(crate) struct Deadlines {
    /// When the host leaves the market. That ends its volumes too.
    pub(crate) until: Option<u64>,
    pub(crate) drain: Option<u64>,
    /// By card.
    pub(crate) recalls: BTreeMap<Label, u64>,
}

impl Deadlines {
    pub(crate) fn is_empty(&self) -> bool {
        self.until.is_none() && self.drain.is_none() && self.recalls.is_empty()
    }
}

impl Allocator {
    /// When the operator ends a lease, and the reason for its receipt.
    pub(crate) fn deadline(&self, lease: LeaseId) -> Option<(u64, &'static str)> {
        let Deadlines { until, drain, recalls } = &self.deadlines;
        let grant = self.grants.by_lease.get(&lease);
        let places = grant.map_or(&[][..], |it| &it.places);
        let spared = |at: u64| match grant.map(|it| it.claim) {
            Some(Claim::Reserved { from, .. }) => at.max(from.saturating_sub(BOOKING_LEAD_S)),
            _ => at,
        };
        let recall = places.iter().filter_map(|it| recalls.get(&it.card)).min();
        let all = [
            (*until, "the host has left the market, at the time that it gave"),
            (
                drain.filter(|_| !places.is_empty()).map(spared),
                "the host's announced maintenance has begun",
            ),
            (
                recall.copied().map(spared),
                "the owner has taken the card back, at the time that it gave",
            ),
        ];
        all.into_iter().filter_map(|(at, why)| Some((at?, why))).min()
    }
}
