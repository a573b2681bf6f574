//! Indexes listings, so that a search reads only likely matches, best first.
//!
//! A [`Rack`] selects all listings or one country's, sorted by price, or those with one score,
//! sorted by cost per unit. Within it, listings of one [`Kind`] share a [`Shelf`], so a condition
//! on the model or its memory is checked once for all. Each row of a [`Lane`] has a [`Sketch`], one
//! byte per common field, which lets a [`Sieve`] filter 64 rows at a time.

mod lane;
mod sketch;

use std::{collections::BTreeMap, sync::Arc};

use gpumart_protocol::{Offer, Score};

use self::sketch::Sketch;
pub(crate) use self::{
    lane::{Block, Lane, Row},
    sketch::Sieve,
};
use crate::{
    Basis,
    demand::{cost, friction},
    host::Host,
    listing::{Kind, Shape},
    query::NONE,
};

/// Caps memory: a [`Shelf`] with one row takes 2 KB, and providers can invent models and scores.
/// Established providers may use up to twice this number.
const MAX_SHELVES: usize = 32_768;

/// Selects a set of listings and their sort order. Names are in lower case.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rack {
    Price,
    Country(String),
    Score(String),
}

#[derive(Debug)]
pub(crate) struct Shelf {
    pub(crate) kind: Arc<Kind>,
    /// Under [`Rack::Score`], the basis that all of these listings' scores share.
    pub(crate) basis: Option<Basis>,
    pub(crate) lane: Box<Lane>,
}

/// A listing's row in one [`Shelf`].
#[derive(PartialEq)]
struct Entry<'a> {
    rack: Rack,
    kind: &'a Arc<Kind>,
    basis: Option<Basis>,
    row: Row,
    sketch: Sketch,
}

/// Of two scores with one name, only the first counts.
fn scores(offer: &Offer) -> impl Iterator<Item = &Score> {
    offer.scores.iter().filter(|it| offer.score(&it.name).is_some_and(|it2| std::ptr::eq(*it, it2)))
}

fn entries(slot: u32, host: &Host) -> Vec<Entry<'_>> {
    let mut all = Vec::new();
    for (number, (kind, listing)) in host.kinds.iter().zip(host.listings()).enumerate() {
        let price = listing.offer.price_per_hour.micros();
        let sketch = Sketch::of(&listing, host);
        let (friction, id) = (friction(&listing), listing.offer.id.into());
        let row = Row { cost: 0, price, friction, id, place: slot << 8 | number as u32 };
        let country = listing.host().country.as_deref().unwrap_or(NONE).to_ascii_lowercase();
        let by_price = |rack| Entry { rack, kind, basis: None, row, sketch };
        all.extend([Rack::Price, Rack::Country(country)].map(by_price));
        all.extend(scores(listing.offer).map(|score| Entry {
            basis: Some(Basis::of(score, kind.gflops)),
            row: Row { cost: cost(price, score.millis), ..row },
            ..by_price(Rack::Score(score.name.to_ascii_lowercase()))
        }));
    }
    all
}

/// Finds the position of a [`Shelf`], or where to insert it.
fn place(rack: &[Shelf], shape: &Shape, basis: Option<Basis>) -> Result<usize, usize> {
    rack.binary_search_by(|shelf| (&shelf.kind.shape, shelf.basis).cmp(&(shape, basis)))
}

#[derive(Debug, Default)]
pub(crate) struct Index {
    /// Never holds an empty list or an empty [`Shelf`].
    racks: BTreeMap<Rack, Vec<Shelf>>,
    shelves: usize,
}

impl Index {
    pub(crate) fn rack(&self, rack: &Rack) -> &[Shelf] {
        self.racks.get(rack).map_or(&[], Vec::as_slice)
    }

    /// Whether a host fits under [`MAX_SHELVES`]. One that needs no new [`Shelf`] always does.
    pub(crate) fn has_room(&self, host: &Host) -> bool {
        let is_known =
            |it: &Entry<'_>| place(self.rack(&it.rack), &it.kind.shape, it.basis).is_ok();
        self.shelves < MAX_SHELVES << u8::from(host.is_established)
            || entries(0, host).iter().all(is_known)
    }

    /// Returns the kind for a new listing, sharing an existing one where possible.
    pub(crate) fn kind(&self, shape: Shape) -> Arc<Kind> {
        let all = self.rack(&Rack::Price);
        place(all, &shape, None).map_or_else(|_| Arc::new(shape.into()), |at| all[at].kind.clone())
    }

    /// Replaces a host's rows. Most announcements only renew their offers, and change no row.
    pub(crate) fn replace(&mut self, slot: u32, old: Option<&Host>, new: Option<&Host>) {
        let [old, new] = [old, new].map(|host| host.map_or(Vec::new(), |it| entries(slot, it)));
        if old != new {
            old.iter().for_each(|entry| self.remove(entry));
            new.iter().for_each(|entry| self.put(entry));
        }
    }

    /// Updates each [`Sketch`] of a host after its verdicts or its `is_established` changed.
    pub(crate) fn resketch(&mut self, slot: u32, host: &Host) {
        entries(slot, host).iter().for_each(|entry| self.put(entry));
    }

    fn put(&mut self, Entry { rack, kind, basis, row, sketch }: &Entry<'_>) {
        let rack = self.racks.entry(rack.clone()).or_default();
        let at = place(rack, &kind.shape, *basis).unwrap_or_else(|at| {
            rack.insert(at, Shelf { kind: Arc::clone(kind), basis: *basis, lane: Box::default() });
            self.shelves += 1;
            at
        });
        rack[at].lane.put(*row, *sketch);
    }

    fn remove(&mut self, entry: &Entry<'_>) {
        let rack = self.racks.get_mut(&entry.rack).expect("a row is removed as it was added");
        let at = place(rack, &entry.kind.shape, entry.basis).expect("its shelf is in its rack");
        rack[at].lane.remove(&entry.row);
        if rack[at].lane.blocks().is_empty() {
            rack.remove(at);
            self.shelves -= 1;
        }
        if rack.is_empty() {
            self.racks.remove(&entry.rack);
        }
    }

    #[cfg(test)]
    pub(crate) fn is_empty(&self) -> bool {
        self.racks.is_empty() && self.shelves == 0
    }
}
