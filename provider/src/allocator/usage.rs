//! How much of a host is in use, for its automatic price and its idle job.

use gpumart_protocol::{Label, Signed, Tenure, Terms, Usdc};
use gpumart_runtime::job::{Place, Span};

use super::{Allocator, WHOLE_CARD};
use crate::card::Card;

impl Allocator {
    /// The share of a model's cards for sale that on-demand and reserved leases have taken. What is
    /// too small for another slice counts as taken. `None` if no such card is for sale.
    pub(crate) fn firm_use(&self, gpu: &Label) -> Option<f64> {
        let share = |card: &Card| {
            let mut spans = Vec::from_iter(card.places().into_iter().map(|it| it.0));
            spans.extend(spans.is_empty().then_some(WHOLE_CARD));
            spans.retain(|span| self.unsold(&card.uuid) & span == 0);
            let is_free = |span: &&Span| {
                let place = Place { card: card.uuid.clone(), span: **span };
                self.grants.on(&place).all(|it| it.waits || it.claim.rank().is_some())
            };
            let all = spans.iter().fold(0, |all, span| all | span).count_ones();
            let free = spans.iter().filter(is_free).fold(0, |all, span| all | span).count_ones();
            (all > 0).then(|| 1.0 - f64::from(free) / f64::from(all))
        };
        let cards = self.pools.cards.values().filter(|card| card.model == *gpu);
        let shares = Vec::from_iter(cards.filter_map(share));
        (!shares.is_empty()).then(|| shares.iter().sum::<f64>() / shares.len() as f64)
    }

    /// A lease's price, scaled to a whole card's. `None` for a spot lease.
    pub(crate) fn firm_card_price(&self, terms: &Signed<Terms>) -> Option<Usdc> {
        let (parts, whole) = self.pools.sku(terms.offer)?.share;
        (terms.addition() != Some(Tenure::Spot)).then(|| terms.price_per_hour.share(whole, parts))
    }

    /// The cards that are for sale, not in MIG mode, and have no lease. A drained host has none.
    pub(crate) fn vacant_cards(&self) -> Vec<Card> {
        let is_vacant = |card: &&Card| {
            self.selling.closed.is_none()
                && !card.has_mig()
                && self.unsold(&card.uuid) == 0
                && self.grants.leases_on(&card.uuid) == 0
        };
        self.pools.cards.values().filter(is_vacant).cloned().collect()
    }
}
