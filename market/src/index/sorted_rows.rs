//! Stores sorted rows in blocks, with each row's [`Sketch`] laid out column by column.

use super::sketch::{ByteSet, COLUMNS, ColumnFilter, Sketch};

/// A column of a block is one cache line. Tests use few, so that blocks split and merge.
const BLOCK_ROWS: usize = if cfg!(test) { 8 } else { 64 };

/// A listing's sort key and location.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct IndexRow {
    /// The cost per unit, or zero if the rows are sorted by price.
    pub(crate) cost: u64,
    pub(crate) price: u64,
    pub(crate) price_tiebreak: u32,
    pub(crate) id: u64,
    /// The host's slot, with the listing's number on that host in the low byte.
    pub(super) place: u32,
}

impl IndexRow {
    pub(crate) fn slot(&self) -> u32 {
        self.place >> 8
    }

    pub(crate) fn number(&self) -> usize {
        usize::from(self.place as u8)
    }
}

#[derive(Debug)]
#[repr(align(64))]
struct Columns([[u8; BLOCK_ROWS]; COLUMNS]);

/// A run of up to `BLOCK_ROWS` rows. It is never empty.
#[derive(Debug)]
pub(crate) struct RowBlock {
    /// A copy of the first row, so that finding a block follows no pointer.
    pub(crate) first: IndexRow,
    pub(crate) rows: Vec<IndexRow>,
    columns: Box<Columns>,
}

impl RowBlock {
    fn new(first: IndexRow) -> Self {
        Self { first, rows: Vec::new(), columns: Box::new(Columns([[0; BLOCK_ROWS]; COLUMNS])) }
    }

    /// Returns a bit mask of the rows that pass every filter.
    pub(crate) fn pass_mask(&self, filters: &[ColumnFilter]) -> u64 {
        let mut passed = u64::MAX >> (64 - self.rows.len());
        for filter in filters {
            passed &= filter.pass_mask(&self.columns.0[filter.column]);
            if passed == 0 {
                break;
            }
        }
        passed
    }

    fn put(&mut self, row: IndexRow, sketch: Sketch) {
        let (found, length) = (self.rows.binary_search(&row), self.rows.len());
        let (Ok(at) | Err(at)) = found;
        if found.is_err() {
            // Doubling would leave most of a block's room unused.
            if length == self.rows.capacity() {
                self.rows.reserve_exact(BLOCK_ROWS / 8);
            }
            self.rows.insert(at, row);
            self.columns.0.iter_mut().for_each(|column| column.copy_within(at..length, at + 1));
        }
        self.columns.0.iter_mut().zip(sketch.0).for_each(|(column, byte)| column[at] = byte);
        self.first = self.rows[0];
    }

    /// Moves the rows of `other` from `from` on to the end of this block.
    fn take(&mut self, other: &mut Self, from: usize) {
        let (at, moved) = (self.rows.len(), from..other.rows.len());
        for (ours, theirs) in self.columns.0.iter_mut().zip(&other.columns.0) {
            ours[at..][..moved.len()].copy_from_slice(&theirs[moved.clone()]);
        }
        self.rows.reserve_exact(moved.len());
        self.rows.extend(other.rows.drain(moved));
        other.rows.shrink_to_fit();
    }
}

#[derive(Debug, Default)]
pub(crate) struct SortedRows {
    blocks: Vec<RowBlock>,
    /// For each column, a superset of the bytes that the rows have.
    present: [ByteSet; COLUMNS],
    /// Rows removed since `present` was last recomputed.
    removals: usize,
}

impl SortedRows {
    pub(crate) fn blocks(&self) -> &[RowBlock] {
        &self.blocks
    }

    /// Returns `false` if some filter is sure to reject every row.
    pub(crate) fn may_pass(&self, filters: &[ColumnFilter]) -> bool {
        filters.iter().all(|filter| filter.passes.intersects(&self.present[filter.column]))
    }

    fn block_of(&self, row: &IndexRow) -> usize {
        self.blocks.partition_point(|block| block.first <= *row).saturating_sub(1)
    }

    /// Adds a row, or updates the [`Sketch`] of an existing one.
    pub(super) fn put(&mut self, row: IndexRow, sketch: Sketch) {
        if self.blocks.is_empty() {
            self.blocks = vec![RowBlock::new(row)];
        }
        let at = self.block_of(&row);
        if self.blocks[at].rows.len() == BLOCK_ROWS {
            let mut upper = RowBlock::new(self.blocks[at].rows[BLOCK_ROWS / 2]);
            upper.take(&mut self.blocks[at], BLOCK_ROWS / 2);
            self.blocks.insert(at + 1, upper);
            return self.put(row, sketch);
        }
        self.blocks[at].put(row, sketch);
        self.present.iter_mut().zip(sketch.0).for_each(|(present, byte)| present.add(byte));
    }

    pub(super) fn remove(&mut self, row: &IndexRow) {
        let at = self.block_of(row);
        let block = &mut self.blocks[at];
        let place = block.rows.binary_search(row).expect("a row is removed as it was added");
        block.rows.remove(place);
        block.columns.0.iter_mut().for_each(|column| column.copy_within(place + 1.., place));
        match block.rows.first() {
            Some(first) => block.first = *first,
            None => drop(self.blocks.remove(at)),
        }
        // Merge sparse blocks, so that a search does not step through many nearly empty ones.
        let at = at.saturating_sub(1);
        if let [lower, upper, ..] = &mut self.blocks[at..]
            && lower.rows.len() + upper.rows.len() <= BLOCK_ROWS * 3 / 4
        {
            lower.take(upper, 0);
            self.blocks.remove(at + 1);
        }
        self.removals += 1;
        if self.removals >= self.blocks.len() * BLOCK_ROWS {
            self.recount();
        }
    }

    fn recount(&mut self) {
        (self.present, self.removals) = Default::default();
        for block in &self.blocks {
            for (present, column) in self.present.iter_mut().zip(&block.columns.0) {
                column[..block.rows.len()].iter().for_each(|byte| present.add(*byte));
            }
        }
    }
}
