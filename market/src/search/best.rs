//! Keeps the best few listings that a search has found.

use std::cmp::Ordering;

use crate::{Listing, demand::RankKey};

pub(crate) struct RankedListing<'a> {
    pub(crate) rank: RankKey,
    pub(crate) listing: Listing<'a>,
    pub(crate) slot: u32,
    pub(super) number: u8,
}

impl RankedListing<'_> {
    fn order(&self, other: &Self) -> Ordering {
        // Nothing stops two providers from using one offer id.
        let name =
            |it: &Self| (it.listing.announcement.signer(), &it.listing.host().name, it.number);
        self.rank.cmp(&other.rank).then_with(|| name(self).cmp(&name(other)))
    }
}

/// Matches arrive nearly in order, so an occasional sort costs less than a heap would.
pub(super) struct TopK<'a> {
    found: Vec<RankedListing<'a>>,
    most: usize,
    /// The rank to beat: `most` listings at least this good have been found.
    pub(super) cutoff: RankKey,
}

impl<'a> TopK<'a> {
    /// `most` must be above zero.
    pub(super) fn new(most: usize) -> Self {
        Self { found: Vec::new(), most, cutoff: RankKey::WORST }
    }

    pub(super) fn keep(&mut self, found: RankedListing<'a>) {
        if self.found.is_empty() {
            self.found.reserve_exact(self.most.min(16));
        }
        self.found.push(found);
        if self.found.len().is_multiple_of(self.most) {
            self.trim();
            self.cutoff = self.found[self.most - 1].rank;
        }
    }

    fn trim(&mut self) {
        if !self.found.is_sorted_by(|one, next| one.rank < next.rank) {
            self.found.sort_unstable_by(RankedListing::order);
        }
        self.found.truncate(self.most);
    }

    pub(super) fn into_sorted(mut self) -> Vec<RankedListing<'a>> {
        if self.found.len() != self.most {
            self.trim();
        }
        self.found
    }
}
