//! What the stock tells onlookers of a host: how its cards are used, and what it has lately sold.

use gpumart_protocol::{CardUse, Layout, OfferId, Part, PartState, Trade, Trades};

use super::{Shelf, Stock, WHOLE_CARD};
use crate::{inventory::Card, placement::Span};

/// How long a trade is repeated, so that an announcement that is lost costs none.
const TRADE_LIFE_S: u64 = 100;

impl Stock {
    pub(crate) fn note_trade(&mut self, offer: OfferId, mut trade: Trade) {
        self.last_trade_ms = trade.at_ms.max(self.last_trade_ms + 1);
        trade.at_ms = self.last_trade_ms;
        if let Some(shelf) = self.homes.get(&offer).and_then(|host| self.hosts.get_mut(host)) {
            shelf.trades.push(trade);
            shelf.trades.drain(..shelf.trades.len().saturating_sub(Trades::MAX));
        }
    }

    pub(super) fn trades(shelf: &Shelf, now: u64) -> Trades {
        Trades(
            shelf
                .trades
                .iter()
                .filter(|it| it.at_ms / 1000 + TRADE_LIFE_S > now)
                .cloned()
                .collect(),
        )
    }

    /// The layouts of all its hosts.
    pub(crate) fn card_uses(&self) -> Vec<CardUse> {
        self.hosts.values().flat_map(|shelf| self.layout(shelf).0).collect()
    }

    pub(super) fn layout(&self, shelf: &Shelf) -> Layout {
        let cards = shelf.cards.iter().map(|uuid| &self.cards[uuid]).filter(|card| !card.is_kept);
        Layout(cards.map(|card| self.card_use(card)).collect())
    }

    fn card_use(&self, card: &Card) -> CardUse {
        let all = card.places().iter().fold(0, |all, (span, _)| all | span);
        let is_whole = card.places().iter().all(|(span, _)| *span == WHOLE_CARD);
        let size = if is_whole { 1 } else { Span::BITS - all.leading_zeros() } as u8;
        let (mut parts, mut leased) = (Vec::new(), 0);
        for grant in self.grants_on(&card.uuid).filter(|grant| !grant.waits) {
            for span in grant.places.iter().filter(|it| it.card == card.uuid).map(|it| it.span) {
                let (start, size) =
                    (span.trailing_zeros() as u8, size.min(span.count_ones() as u8));
                parts.push(Part {
                    start,
                    size,
                    slice: grant.slice.clone(),
                    state: PartState::Leased,
                });
                leased |= span;
            }
        }
        let is_closed = self.objection().is_some() || self.has_failed(&card.uuid);
        let withheld = if is_closed { WHOLE_CARD } else { self.withheld(&card.uuid) } & !leased;
        for start in (0..size).filter(|start| withheld >> start & 1 == 1) {
            match parts
                .last_mut()
                .filter(|it| it.state == PartState::Withheld && it.start + it.size == start)
            {
                Some(last) => last.size += 1,
                None => {
                    parts.push(Part { start, size: 1, slice: None, state: PartState::Withheld })
                }
            }
        }
        parts.sort_by_key(|part| part.start);
        let slice = card.profiles.first().filter(|_| is_whole).map(|it| it.name.clone());
        CardUse { gpu: card.model.clone(), slice, size, parts }
    }
}
