//! Tests the book as a whole.

mod clearing;
mod depth;
mod ranking;
mod scan;

use gpumart_protocol::{
    Additions, Announcement, PeerKey, Signed, StandingBid,
    sample::{self, NOW},
};

use crate::Demand;

fn demand(query: &str) -> Demand {
    let want = gpumart_protocol::Want { query: query.to_owned(), ..Demand::default().want() };
    Demand::read(want, Vec::new()).unwrap()
}

fn key(seed: u8) -> PeerKey {
    sample::identity(seed).key()
}

fn hosted(
    seed: u8,
    announcement: Announcement,
    more: Additions<Announcement>,
) -> Signed<Announcement> {
    Signed::unsigned(announcement, more, *key(seed).bytes())
}

fn standing(seed: u8, sequence: u64, demands: &[Demand]) -> Signed<StandingBid> {
    let wants = demands.iter().map(Demand::want).collect();
    let trust = demands.first().map(|demand| demand.trust.clone()).unwrap_or_default();
    let bid = StandingBid { sequence, issued_at: NOW, expires_at: NOW + 600, wants, trust };
    Signed::unsigned(bid, Additions::default(), *key(seed).bytes())
}
