//! Keeps recent activity: a stream of events, and the trades that providers report.

use std::collections::{BTreeMap, VecDeque};

use axum::response::sse::Event;
use gpumart_protocol::{
    Announcement, Label, Layout, MAX_CLOCK_SKEW_S, PeerKey, Sales, Signed, TokenOffer, Trade,
    Trades, Usdc,
};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;
use tokio::sync::broadcast;
use utoipa::ToSchema;

/// A listener that falls further behind than this misses events.
const MAX_WAITING_EVENTS: usize = 1024;
const MAX_TRADES: usize = 10_000;
/// Keeps one provider from pushing out all the others' trades.
const MAX_TRADES_OF_ONE: usize = 500;

/// A lease that has ended, as its provider reports it.
#[derive(Clone, Serialize, ToSchema)]
pub(crate) struct TradeView {
    /// An id that is the same at every node, and in the event stream.
    id: String,
    at: u64,
    pub(crate) provider: PeerKey,
    host: Label,
    pub(crate) gpu: Label,
    slice: Option<Label>,
    count: u32,
    #[serde(rename = "type")]
    lease_type: Label,
    price_per_hour: Usdc,
    seconds: u64,
    /// Always true: nothing checks it, and a provider can make it up.
    self_reported: bool,
}

impl TradeView {
    fn new(provider: PeerKey, host: Label, trade: Trade) -> Self {
        Self {
            id: format!("{provider}:{}", trade.at_ms),
            at: trade.at_ms / 1000,
            provider,
            host,
            gpu: trade.gpu,
            slice: trade.slice,
            count: trade.count,
            lease_type: trade.lease_type,
            price_per_hour: trade.price_per_hour,
            seconds: trade.seconds,
            self_reported: true,
        }
    }
}

#[derive(Default)]
pub(crate) struct Tape {
    /// Keyed by order of arrival.
    pub(crate) trades: BTreeMap<u64, TradeView>,
    /// For each provider, its trades' timestamps and their keys in `trades`.
    of_each: BTreeMap<PeerKey, VecDeque<(u64, u64)>>,
    arrivals: u64,
}

impl Tape {
    /// Adds a trade, and returns whether it is new. Several announcements repeat each trade.
    fn add(&mut self, at_ms: u64, trade: &TradeView) -> bool {
        let own = self.of_each.entry(trade.provider).or_default();
        if own.iter().rev().any(|(known_ms, _)| *known_ms == at_ms) {
            return false;
        }
        self.arrivals += 1;
        own.push_back((at_ms, self.arrivals));
        self.trades.insert(self.arrivals, trade.clone());
        let oldest = self.trades.values().next().filter(|_| self.trades.len() > MAX_TRADES);
        let crowded = (own.len() > MAX_TRADES_OF_ONE).then_some(trade.provider);
        if let Some(provider) = crowded.or(oldest.map(|it| it.provider)) {
            let mut own = self.of_each.remove(&provider).unwrap_or_default();
            own.pop_front().map(|(_, place)| self.trades.remove(&place));
            self.of_each.extend((!own.is_empty()).then_some((provider, own)));
        }
        true
    }
}

pub(crate) struct Feed {
    events: broadcast::Sender<Event>,
    pub(crate) tape: Mutex<Tape>,
}

impl Default for Feed {
    fn default() -> Self {
        Self { events: broadcast::Sender::new(MAX_WAITING_EVENTS), tape: Mutex::default() }
    }
}

impl Feed {
    pub(crate) fn listen(&self) -> broadcast::Receiver<Event> {
        self.events.subscribe()
    }

    pub(crate) fn listeners(&self) -> usize {
        self.events.receiver_count()
    }

    pub(crate) fn emit<T: Serialize>(&self, name: &str, data: impl FnOnce() -> T) {
        if self.listeners() > 0
            && let Ok(event) = Event::default().event(name).json_data(data())
        {
            let _ = self.events.send(event);
        }
    }

    /// Whether an announcement is worth an event. Most only renew the previous one.
    pub(crate) fn is_news(old: Option<&Signed<Announcement>>, new: &Signed<Announcement>) -> bool {
        let more = |it: &Signed<Announcement>| {
            (it.addition::<Sales>(), it.addition::<Layout>(), it.addition::<TokenOffer>())
        };
        let is_same = |old: &Signed<Announcement>| {
            old.expires_at > new.issued_at && old.offers == new.offers && more(old) == more(new)
        };
        !old.is_some_and(is_same)
    }

    /// Emits the events for an announcement that the book has accepted. Keys cost nothing, so only
    /// an established provider's trades count.
    pub(crate) fn note(&self, new: &Signed<Announcement>, is_news: bool, is_established: bool) {
        let (provider, host) = (new.signer(), &new.host.name);
        if is_news {
            let offers = new.offers.len();
            self.emit("host", || json!({ "provider": provider, "host": host, "offers": offers }));
        }
        let Trades(trades) = is_established.then(|| new.addition()).flatten().unwrap_or_default();
        for trade in trades.into_iter().take(Trades::MAX) {
            let (at_ms, trade) = (trade.at_ms, TradeView::new(provider, host.clone(), trade));
            let is_recent = trade.at.abs_diff(new.issued_at) <= Announcement::MAX_LIFETIME_S
                && trade.at <= new.issued_at + MAX_CLOCK_SKEW_S;
            if is_recent && self.tape.lock().add(at_ms, &trade) {
                self.emit("trade", || trade);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use gpumart_protocol::sample;

    use super::*;

    #[test]
    fn a_trade_counts_once_and_no_provider_fills_the_tape() {
        let (mut tape, name) = (Tape::default(), Label::lossy("a"));
        let (gpu, lease_type, price_per_hour) = (name.clone(), name.clone(), Usdc::ZERO);
        let trade =
            Trade { at_ms: 0, gpu, slice: None, count: 1, lease_type, price_per_hour, seconds: 1 };
        let mut report = |seed, count: u64| {
            let trade = TradeView::new(sample::identity(seed).key(), name.clone(), trade.clone());
            ((0..count).filter(|at_ms| tape.add(*at_ms, &trade)).count(), tape.trades.len())
        };
        assert_eq!([report(0, 3), report(0, 4), report(1, 2000)], [(3, 3), (1, 4), (2000, 504)]);
        assert_eq!((2..30).map(|seed| report(seed, 500).1).max(), Some(MAX_TRADES));
        assert_eq!(tape.of_each.len(), MAX_TRADES / 500);
    }
}
