//! Finds the best few listings for a demand.
//!
//! A row's sort key bounds its rank, since verdicts and a bad record only make a rank worse. The
//! search always reads the `SortedRows` with the best bound, and ends when no row can beat the
//! results.

mod best;

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, binary_heap::PeekMut},
};

pub(crate) use self::best::RankedListing;
use self::best::TopK;
use crate::{
    Book, Demand, Listing,
    demand::{RankKey, cost, size},
    index::{ColumnFilter, IndexRow, Partition, RowBlock, ViewKey},
    kind::OfferKind,
    query::Literal,
    score::RateSource,
};

/// For more countries than this, filtering all listings is faster than merging each country's.
const MAX_COUNTRY_VIEWS: usize = 4;
/// How many blocks a cursor filters in a row before the other cursors are reconsidered.
const MAX_RUN: usize = 8;

/// A read position in one `SortedRows`.
struct RowCursor<'a> {
    /// The remaining blocks. The first is being read.
    blocks: &'a [RowBlock],
    /// A mask of the first block's unread rows that passed the filters. Zero before it is filtered.
    passed: u64,
    kind: &'a OfferKind,
    source: RateSource<'a>,
    class: u8,
    /// If the rows are sorted by price, an upper bound on their rate.
    millis: Option<u64>,
}

impl<'a> RowCursor<'a> {
    fn row(&self) -> Option<&'a IndexRow> {
        let block = self.blocks.first()?;
        match self.passed {
            0 => Some(&block.first),
            passed => block.rows.get(passed.trailing_zeros() as usize),
        }
    }
}

struct TopKSearch<'a, 'b> {
    book: &'a Book,
    demand: &'b Demand,
    filters: Vec<ColumnFilter>,
    /// A little above the limit, since costs are rounded.
    most_cost: u64,
    least_price: u64,
    most_price: u64,
    now: u64,
    best: TopK<'a>,
}

/// Packs a rank's class and cost into one word. The class takes the cost's unused sign bit.
fn packed_bound(class: u8, cost: u64) -> u64 {
    if class > 1 { u64::MAX } else { u64::from(class) << 63 | cost }
}

impl<'a, 'b> TopKSearch<'a, 'b> {
    /// The best rank that a cursor's remaining rows could have, or `None` if none can be a result.
    fn bound(&self, cursor: &RowCursor<'_>) -> Option<RankKey> {
        let row = cursor.row()?;
        let rank = RankKey {
            class: cursor.class,
            cost: cursor.millis.map_or(row.cost, |millis| cost(row.price, millis)),
            price: row.price,
            price_tiebreak: row.price_tiebreak,
            size: size(cursor.kind.shape.vram_mib, cursor.kind.shape.slice.as_ref()),
            // Equal rows are sorted by id, which says nothing of a bidder's own shuffle.
            tiebreak: if self.demand.preferences.spread == 0 { row.id } else { 0 },
        };
        let is_over_limit =
            rank.cost > self.most_cost || (cursor.millis.is_some() && row.price > self.most_price);
        (!is_over_limit && rank <= self.best.cutoff).then_some(rank)
    }

    /// Checks a cursor's rows until their bound is worse than `runner_up`, and returns that bound.
    fn read(
        &mut self,
        cursor: &mut RowCursor<'_>,
        runner_up: u64,
        skips: &impl Fn(u32) -> bool,
    ) -> Option<u64> {
        loop {
            let bound = self.bound(cursor)?;
            if packed_bound(bound.class, bound.cost) > runner_up {
                return Some(packed_bound(bound.class, bound.cost));
            }
            if cursor.passed == 0 {
                let mut run = cursor.blocks.iter().take(MAX_RUN);
                let hit =
                    run.find_map(|it| Some(it.pass_mask(&self.filters)).filter(|rows| *rows != 0));
                let filtered = cursor.blocks.len().min(MAX_RUN) - run.len();
                cursor.blocks = &cursor.blocks[filtered - usize::from(hit.is_some())..];
                cursor.passed = hit.unwrap_or(0);
                continue;
            }
            let row = cursor.row()?;
            let (slot, number) = (row.slot(), row.number());
            if row.price >= self.least_price
                && (RankKey { tiebreak: self.demand.tiebreak(row.id), ..bound }) <= self.best.cutoff
                && !skips(slot)
            {
                let (verdicts, host) = (self.book.verdicts(), self.book.host(slot));
                let RowCursor { kind, source, .. } = *cursor;
                let found = self.demand.evaluate(verdicts, host, number, kind, source, self.now);
                if let Some((rank, listing)) = found {
                    self.best.keep(RankedListing { rank, listing, slot, number: number as u8 });
                }
            }
            cursor.passed &= cursor.passed - 1;
            cursor.blocks = &cursor.blocks[usize::from(cursor.passed == 0)..];
        }
    }

    fn cursors(&self) -> Vec<RowCursor<'b>>
    where
        'a: 'b,
    {
        let (demand, index, mut all) = (self.demand, &self.book.index, Vec::new());
        let (source, measured) = demand.source();
        let mut add = |view: &'b [Partition]| {
            let admitted = view.iter().filter(|it| demand.admits(&it.kind));
            for Partition { kind, basis, sorted_rows } in admitted {
                let source = source.for_kind(measured, kind);
                // A verdict's rate depends on who is trusted, so no rows are sorted by it.
                let is_by_score = matches!(source, RateSource::Offer(_));
                if is_by_score == basis.is_some() && sorted_rows.may_pass(&self.filters) {
                    let millis = (!is_by_score).then(|| source.most_millis(kind));
                    let (blocks, class) = (sorted_rows.blocks(), demand.class(*basis));
                    let is_cheap =
                        |it: &RowBlock| !is_by_score && it.first.price < self.least_price;
                    let blocks = match self.least_price {
                        0 => blocks,
                        _ => &blocks[blocks.partition_point(is_cheap).saturating_sub(1)..],
                    };
                    all.reserve(if all.is_empty() { view.len() } else { 0 });
                    all.push(RowCursor { blocks, passed: 0, kind, source, class, millis });
                }
            }
        };
        if let RateSource::Offer(score) = source {
            add(index.view(&ViewKey::Score(score.to_ascii_lowercase())));
            if measured.is_empty() {
                return all;
            }
        }
        match demand.query.countries().filter(|all| all.len() <= MAX_COUNTRY_VIEWS) {
            None => add(index.view(&ViewKey::Price)),
            Some(countries) => {
                for (at, country) in countries.iter().enumerate() {
                    if let Literal::Word(code) = country
                        && !countries[..at].contains(country)
                    {
                        add(index.view(&ViewKey::Country(code.clone())));
                    }
                }
            }
        }
        all
    }
}

impl Book {
    /// Returns up to `most` offers that meet `demand`, best first.
    pub fn matches(&self, demand: &Demand, most: usize, now: u64) -> Vec<Listing<'_>> {
        self.search(demand, most, now, |_| false).iter().map(|it| it.listing).collect()
    }

    /// Like [`Self::matches`], but leaves out the hosts whose slot `skips` returns `true` for.
    pub(crate) fn search(
        &self,
        demand: &Demand,
        most: usize,
        now: u64,
        skips: impl Fn(u32) -> bool,
    ) -> Vec<RankedListing<'_>> {
        if self.established.is_empty() {
            return self.search_among(None, demand, most, now, &skips);
        }
        // Fake providers with cheap offers cost nothing to make, so unestablished ones come last.
        let mut found = self.search_among(Some(true), demand, most, now, &skips);
        found.extend(self.search_among(Some(false), demand, most - found.len(), now, &skips));
        found
    }

    fn search_among(
        &self,
        is_established: Option<bool>,
        demand: &Demand,
        most: usize,
        now: u64,
        skips: &impl Fn(u32) -> bool,
    ) -> Vec<RankedListing<'_>> {
        if most == 0 {
            return Vec::new();
        }
        let mut filters = ColumnFilter::all(demand);
        filters.extend(is_established.map(ColumnFilter::established));
        let (least_price, most_price) = demand.prices();
        let mut search = TopKSearch {
            book: self,
            demand,
            filters,
            most_cost: demand.limit.map_or(u64::MAX, |limit| cost(limit.micros() + 1, 1000)),
            least_price,
            most_price,
            now,
            best: TopK::new(most),
        };
        let mut cursors = search.cursors();
        let mut queue = Vec::with_capacity(cursors.len());
        queue.extend(cursors.iter().enumerate().filter_map(|(at, cursor)| {
            search.bound(cursor).map(|bound| Reverse((packed_bound(bound.class, bound.cost), at)))
        }));
        let mut queue = BinaryHeap::from(queue);
        let mut next = queue.pop();
        while let Some(Reverse((next_bound, at))) = next
            && next_bound <= packed_bound(search.best.cutoff.class, search.best.cutoff.cost)
        {
            let runner_up = queue.peek().map_or(u64::MAX, |Reverse((runner_up, _))| *runner_up);
            next = match (search.read(&mut cursors[at], runner_up, skips), queue.peek_mut()) {
                (Some(next_bound), Some(mut top)) => {
                    Some(std::mem::replace(&mut *top, Reverse((next_bound, at))))
                }
                (_, top) => top.map(PeekMut::pop),
            };
        }
        search.best.into_sorted()
    }
}
