//! Builds a host's public activity: how its cards are used, and its recent trades.

use gpumart_protocol::{CardUse, Layout, Part, PartState, Trades};
use gpumart_runtime::job::Span;

use super::{Allocator, HostPool, WHOLE_CARD};
use crate::card::Card;

/// How long a trade stays in announcements, so that a lost announcement does not lose it.
const TRADE_TTL_S: u64 = 100;

impl Allocator {
    pub(super) fn trades(pool: &HostPool, now: u64) -> Trades {
        let recent = pool.trades.iter().filter(|it| it.at_ms / 1000 + TRADE_TTL_S > now);
        Trades(recent.cloned().collect())
    }

    pub(crate) fn card_uses(&self) -> Vec<CardUse> {
        self.pools.hosts.values().flat_map(|pool| self.layout(pool).0).collect()
    }

    pub(super) fn layout(&self, pool: &HostPool) -> Layout {
        let cards = pool.cards.iter().map(|uuid| &self.pools.cards[uuid]);
        let is_shown = |card: &&Card| {
            !self.pools.kept.contains(&card.uuid) || self.grants.leases_on(&card.uuid) > 0
        };
        Layout(cards.filter(is_shown).map(|card| self.card_use(card)).collect())
    }

    fn card_use(&self, card: &Card) -> CardUse {
        let all = card.places().iter().fold(0, |all, (span, _)| all | span);
        let is_whole = card.places().iter().all(|(span, _)| *span == WHOLE_CARD);
        let size = if is_whole { 1 } else { Span::BITS - all.leading_zeros() } as u8;
        let (mut parts, mut leased) = (Vec::new(), 0);
        for grant in self.grants.grants_on(&card.uuid).filter(|grant| !grant.waits) {
            for span in grant.places.iter().filter(|it| it.card == card.uuid).map(|it| it.span) {
                let start = span.trailing_zeros() as u8;
                let (size, slice) = (size.min(span.count_ones() as u8), grant.slice.clone());
                parts.push(Part { start, size, slice, state: PartState::Leased });
                leased |= span;
            }
        }
        let is_closed = self.selling.pause_reason().is_some();
        let unsold = if is_closed { WHOLE_CARD } else { self.unsold(&card.uuid) } & !leased;
        let state = PartState::Withheld;
        for start in (0..size).filter(|start| unsold >> start & 1 == 1) {
            match parts.last_mut().filter(|it| it.state == state && it.start + it.size == start) {
                Some(last) => last.size += 1,
                None => parts.push(Part { start, size: 1, slice: None, state }),
            }
        }
        parts.sort_by_key(|part| part.start);
        let slice = card.profiles.first().filter(|_| is_whole).map(|it| it.name.clone());
        CardUse { gpu: card.model.clone(), slice, size, parts }
    }
}
