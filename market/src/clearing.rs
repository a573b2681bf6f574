//! Runs a clearing round, which awards hosts to standing bids.

use std::{cmp::Reverse, collections::BTreeSet};

use gpumart_protocol::Usdc;

use crate::{Award, Book, Demand, bids::OpenBid, search::RankedListing};

impl Book {
    /// Pairs open bids with hosts: highest limit first, then oldest, with bids that missed a turn
    /// last. Each gets its best offer among the remaining hosts, at that offer's price. A host's
    /// offers share its cards, so a host is awarded to one bid at a time.
    ///
    /// This changes no state: pass the result to [`crate::Bids::record_awards`].
    pub fn clear(&self, now: u64) -> Vec<Award> {
        let turns = self.bids.open(now).filter_map(|open| open.live_award(now));
        let mut taken: BTreeSet<u32> = turns.filter_map(|award| self.slot(&award.host)).collect();
        let waiting = self.bids.open(now).filter(|open| open.live_award(now).is_none());
        let matched = waiting.filter_map(|open| Some((open, self.best(open, &taken, now)?)));
        let mut queue = Vec::from_iter(matched);
        queue.sort_by_cached_key(|(open, (demand, found))| {
            let missed_at = open.award.as_ref().map(|missed| missed.until);
            (missed_at, Reverse(hourly_limit(demand, found)), open.arrival)
        });

        let mut awards = Vec::new();
        for (open, first) in queue {
            let is_left = !taken.contains(&first.1.slot);
            let best = if is_left { Some(first) } else { self.best(open, &taken, now) };
            let Some((_, RankedListing { listing, slot, .. })) = best else { continue };
            taken.insert(slot);
            awards.push(Award {
                bidder: open.bid.signer(),
                host: (listing.announcement.signer(), listing.host().name.clone()),
                offer: listing.offer.id,
                // Add one, since part of the current second has already passed.
                until: now + Award::TURN_S + 1,
            });
        }
        awards
    }

    /// Finds a bid's best offer, but never a flagged one, which the buyer would refuse to rent.
    fn best<'a>(
        &'a self,
        open: &'a OpenBid,
        taken: &BTreeSet<u32>,
        now: u64,
    ) -> Option<(&'a Demand, RankedListing<'a>)> {
        open.demands.iter().find_map(|demand| {
            let found = self.search(demand, 1, now, |slot| taken.contains(&slot)).pop()?;
            found.listing.standing.flag.is_none().then_some((demand, found))
        })
    }
}

/// Limits in different units are compared by what they allow for an hour of the best match. A bid
/// with no limit would pay anything.
fn hourly_limit(demand: &Demand, best: &RankedListing<'_>) -> Usdc {
    let by_limit = demand.limit.map(|limit| limit.share(best.listing.rate.millis, 1000));
    by_limit.unwrap_or(Usdc::MAX).min(Usdc::from_micros(demand.prices().1))
}
