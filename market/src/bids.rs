//! Stores each bidder's newest standing bid and its latest award.

use std::{collections::BTreeMap, ops::Bound};

use gpumart_protocol::{MAX_CLOCK_SKEW_S, OfferId, PeerKey, Signed, StandingBid};

use crate::{BookError, Demand, HostKey};

/// The limit on open bids, since each costs a search in every clearing round.
const MAX_OPEN: usize = 4096;
/// The limit on all bids, including ended ones that are remembered to reject replays.
const MAX_REMEMBERED_BIDS: usize = 16 * MAX_OPEN;

/// A bid's turn to rent at a host. It reserves nothing: anyone may rent the offer meanwhile.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Award {
    /// Whose turn it is.
    pub bidder: PeerKey,
    /// The host that was awarded.
    pub host: HostKey,
    /// The host's best offer for the bid.
    pub offer: OfferId,
    /// When the turn ends, in Unix seconds.
    pub until: u64,
}

impl Award {
    /// How long a bidder has to pay. Meanwhile the host is not awarded to another bid.
    pub const TURN_S: u64 = 10;
}

#[derive(Debug)]
pub(crate) struct OpenBid {
    pub(crate) bid: Signed<StandingBid>,
    pub(crate) demands: Vec<Demand>,
    /// The bid's arrival order in this book. `issued_at` is not used, since it can be backdated.
    pub(crate) arrival: u64,
    /// The latest award. If the bid is still open after the award ends, the bidder did not pay.
    pub(crate) award: Option<Award>,
}

impl OpenBid {
    pub(crate) fn live_award(&self, now: u64) -> Option<&Award> {
        self.award.as_ref().filter(|award| award.until > now)
    }
}

#[derive(Debug, Clone, Copy)]
struct LastSeenBid {
    sequence: u64,
    issued_at: u64,
}

/// The standing bids that one peer knows of.
#[derive(Debug, Default)]
pub struct Bids {
    open: BTreeMap<PeerKey, OpenBid>,
    seen: BTreeMap<PeerKey, LastSeenBid>,
    arrivals: u64,
}

impl Bids {
    /// Inserts or replaces a key's bid. A renewal keeps its place in line; a changed bid loses it.
    pub fn insert(&mut self, bid: Signed<StandingBid>, now: u64) -> Result<(), BookError> {
        bid.check_validity(now)?;
        let (key, offered) = (bid.signer(), bid.sequence);
        let held = self.seen.get(&key).map(|seen| seen.sequence);
        if let Some(held) = held.filter(|held| *held >= offered) {
            return Err(BookError::Replayed { offered, held });
        }
        let demands = bid.wants.iter().map(|want| Demand::read(want.clone(), bid.trust.clone()));
        let demands: Vec<Demand> = demands.collect::<Result<_, _>>()?;
        let is_new = !demands.is_empty() && !self.open.contains_key(&key);
        if (is_new && self.open.len() >= MAX_OPEN)
            || (held.is_none() && self.seen.len() >= MAX_REMEMBERED_BIDS)
        {
            return Err(BookError::TooManyBids);
        }
        self.seen.insert(key, LastSeenBid { sequence: offered, issued_at: bid.issued_at });
        self.arrivals += 1;
        let old = self.open.remove(&key);
        if !demands.is_empty() {
            let same = old.as_ref().filter(|old| old.demands == demands);
            let arrival = same.map_or(self.arrivals, |old| old.arrival);
            let award = old.and_then(|old| old.award);
            self.open.insert(key, OpenBid { bid, demands, arrival, award });
        }
        Ok(())
    }

    /// Drops expired bids, and forgets a key once all of its earlier bids must have expired.
    pub fn forget_expired(&mut self, now: u64) {
        let memory_s = StandingBid::MAX_LIFETIME_S + MAX_CLOCK_SKEW_S;
        self.open.retain(|_, open| open.bid.expires_at > now);
        self.seen.retain(|_, seen| seen.issued_at.saturating_add(memory_s) > now);
    }

    /// Lists the open bids in key order, starting after `after`.
    pub fn list(
        &self,
        after: Option<PeerKey>,
        now: u64,
    ) -> impl Iterator<Item = &Signed<StandingBid>> {
        let range = (after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        self.open.range(range).map(|(_, it)| &it.bid).filter(move |bid| bid.expires_at > now)
    }

    pub(crate) fn open(&self, now: u64) -> impl Iterator<Item = &OpenBid> {
        self.open.values().filter(move |open| open.bid.expires_at > now)
    }

    /// Records the awards of a clearing round.
    pub fn record_awards(&mut self, awards: Vec<Award>) {
        for award in awards {
            if let Some(open) = self.open.get_mut(&award.bidder) {
                open.award = Some(award);
            }
        }
    }

    /// Returns a bidder's award, unless it has ended.
    pub fn award(&self, bidder: PeerKey, now: u64) -> Option<&Award> {
        self.open.get(&bidder)?.live_award(now)
    }
}
