//! Indexes listings, so that a search reads only likely matches, best first.
//!
//! A [`ViewKey`] selects all listings or one country's, sorted by price, or those with one score,
//! sorted by cost per unit. Within it, listings of one [`OfferKind`] share a [`Partition`], so a
//! condition on the model or its memory is checked once for all. Each row of a [`SortedRows`] has a
//! [`Sketch`], one byte per common field, which lets a [`ColumnFilter`] filter 64 rows at a time.

mod sketch;
mod sorted_rows;

use std::{collections::BTreeMap, sync::Arc};

use gpumart_protocol::{Offer, Score};

use self::sketch::Sketch;
pub(crate) use self::{
    sketch::ColumnFilter,
    sorted_rows::{IndexRow, RowBlock, SortedRows},
};
use crate::{
    Basis,
    demand::{cost, price_tiebreak},
    host::HostEntry,
    kind::{OfferKind, OfferShape},
    query::NONE,
};

/// Caps memory: a [`Partition`] with one row takes 2 KB, and providers can invent models and
/// scores. Established providers may use up to twice this number.
const MAX_PARTITIONS: usize = 32_768;

/// Selects a set of listings and their sort order. Names are in lower case.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ViewKey {
    Price,
    Country(String),
    Score(String),
}

#[derive(Debug)]
pub(crate) struct Partition {
    pub(crate) kind: Arc<OfferKind>,
    /// Under [`ViewKey::Score`], the basis that all of these listings' scores share.
    pub(crate) basis: Option<Basis>,
    pub(crate) sorted_rows: Box<SortedRows>,
}

/// A listing's row in one [`Partition`].
#[derive(PartialEq)]
struct IndexEntry<'a> {
    view: ViewKey,
    kind: &'a Arc<OfferKind>,
    basis: Option<Basis>,
    row: IndexRow,
    sketch: Sketch,
}

/// Of two scores with one name, only the first counts.
fn scores(offer: &Offer) -> impl Iterator<Item = &Score> {
    offer.scores.iter().filter(|it| offer.score(&it.name).is_some_and(|it2| std::ptr::eq(*it, it2)))
}

fn entries(slot: u32, host: &HostEntry) -> Vec<IndexEntry<'_>> {
    let mut all = Vec::new();
    for (number, (kind, listing)) in host.kinds.iter().zip(host.listings()).enumerate() {
        let price = listing.offer.price_per_hour.micros();
        let sketch = Sketch::of(&listing, host);
        let (price_tiebreak, id) = (price_tiebreak(&listing), listing.offer.id.into());
        let row = IndexRow { cost: 0, price, price_tiebreak, id, place: slot << 8 | number as u32 };
        let country = listing.host().country.as_deref().unwrap_or(NONE).to_ascii_lowercase();
        let by_price = |view| IndexEntry { view, kind, basis: None, row, sketch };
        all.extend([ViewKey::Price, ViewKey::Country(country)].map(by_price));
        all.extend(scores(listing.offer).map(|score| IndexEntry {
            basis: Some(Basis::of(score, kind.gflops)),
            row: IndexRow { cost: cost(price, score.millis), ..row },
            ..by_price(ViewKey::Score(score.name.to_ascii_lowercase()))
        }));
    }
    all
}

/// Finds the position of a [`Partition`], or where to insert it.
fn place(view: &[Partition], shape: &OfferShape, basis: Option<Basis>) -> Result<usize, usize> {
    view.binary_search_by(|partition| (&partition.kind.shape, partition.basis).cmp(&(shape, basis)))
}

#[derive(Debug, Default)]
pub(crate) struct Index {
    /// Never holds an empty list or an empty [`Partition`].
    views: BTreeMap<ViewKey, Vec<Partition>>,
    partition_count: usize,
}

impl Index {
    pub(crate) fn view(&self, view: &ViewKey) -> &[Partition] {
        self.views.get(view).map_or(&[], Vec::as_slice)
    }

    /// Whether a host fits under [`MAX_PARTITIONS`]. One that needs no new partition always does.
    pub(crate) fn has_room(&self, host: &HostEntry) -> bool {
        let is_known =
            |it: &IndexEntry<'_>| place(self.view(&it.view), &it.kind.shape, it.basis).is_ok();
        self.partition_count < MAX_PARTITIONS << u8::from(host.is_established)
            || entries(0, host).iter().all(is_known)
    }

    /// Returns the kind for a new listing, sharing an existing one where possible.
    pub(crate) fn kind(&self, shape: OfferShape) -> Arc<OfferKind> {
        let all = self.view(&ViewKey::Price);
        place(all, &shape, None).map_or_else(|_| Arc::new(shape.into()), |at| all[at].kind.clone())
    }

    /// Replaces a host's rows. Most announcements only renew their offers, and change no row.
    pub(crate) fn replace(&mut self, slot: u32, old: Option<&HostEntry>, new: Option<&HostEntry>) {
        let [old, new] = [old, new].map(|host| host.map_or(Vec::new(), |it| entries(slot, it)));
        if old != new {
            old.iter().for_each(|entry| self.remove(entry));
            new.iter().for_each(|entry| self.put(entry));
        }
    }

    /// Updates each [`Sketch`] of a host after its verdicts or its `is_established` changed.
    pub(crate) fn update_sketches(&mut self, slot: u32, host: &HostEntry) {
        entries(slot, host).iter().for_each(|entry| self.put(entry));
    }

    fn put(&mut self, IndexEntry { view, kind, basis, row, sketch }: &IndexEntry<'_>) {
        let view = self.views.entry(view.clone()).or_default();
        let at = place(view, &kind.shape, *basis).unwrap_or_else(|at| {
            let (kind, basis) = (Arc::clone(kind), *basis);
            view.insert(at, Partition { kind, basis, sorted_rows: Box::default() });
            self.partition_count += 1;
            at
        });
        view[at].sorted_rows.put(*row, *sketch);
    }

    fn remove(&mut self, entry: &IndexEntry<'_>) {
        let view = self.views.get_mut(&entry.view).expect("a row is removed as it was added");
        let at = place(view, &entry.kind.shape, entry.basis).expect("a row has a partition");
        view[at].sorted_rows.remove(&entry.row);
        if view[at].sorted_rows.blocks().is_empty() {
            view.remove(at);
            self.partition_count -= 1;
        }
        if view.is_empty() {
            self.views.remove(&entry.view);
        }
    }

    #[cfg(test)]
    pub(crate) fn is_empty(&self) -> bool {
        self.views.is_empty() && self.partition_count == 0
    }
}
