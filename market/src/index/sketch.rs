//! Summarises a listing in one byte per common field, and filters listings by those bytes.
//!
//! A [`ColumnFilter`] may pass a listing that fails its condition, but never rejects a match.

use gpumart_protocol::{Evidence, Job, Level};

use crate::{
    Demand, Listing,
    host::HostEntry,
    query::{Condition, Field, FieldValue, Literal, Predicate},
};

/// The last column says whether the provider is established.
pub(super) const COLUMNS: usize = FIELDS.len() + 1;
const FIELDS: [Field; 13] = [
    Field::Available,
    Field::Price,
    Field::Cpus,
    Field::Ram,
    Field::Disk,
    Field::Cuda,
    Field::Driver,
    Field::Country,
    Field::Interconnect,
    Field::Internet,
    Field::Provider,
    Field::Runtime,
    Field::Evidence,
];
/// Each runtime has one bit in the runtime column.
const RUNTIMES: [&str; 3] = [Job::WASM, Job::WASM_CUDA, Job::CONTAINER];
/// The evidence byte of a real card on a host with any verdict. Other cards store their own level.
const AUDITED: u8 = Level::Challenged as u8;
/// With more ranges than this, a filter looks each byte up in a set instead.
const MAX_RANGES: usize = 4;

/// Quantises a number to a byte, preserving order.
fn of_number(field: Field, number: u64) -> u8 {
    let step = match field {
        Field::Cuda if number < 8_000_000 => 0,
        Field::Cuda => (number / 1_000_000 - 8) * 16 + (number / 1000 % 1000).min(15),
        Field::Driver => number / 4_000_000,
        _ if number < 16 => number,
        // Eight steps to each doubling.
        _ => u64::from(number.ilog2() - 3) * 8 + (number >> (number.ilog2() - 3)),
    };
    step.min(255) as u8
}

fn of_word(word: &str) -> u8 {
    word.bytes().fold(0u8, |sum, it| sum.wrapping_mul(29).wrapping_add(it.to_ascii_lowercase()))
}

fn of_runtime(name: &str) -> u8 {
    RUNTIMES.iter().position(|it| it.eq_ignore_ascii_case(name)).map_or(0, |bit| 1 << bit)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Sketch(pub(super) [u8; COLUMNS]);

impl Sketch {
    pub(super) fn of(listing: &Listing<'_>, host: &HostEntry) -> Self {
        let mut all = [host.is_established.into(); COLUMNS];
        let is_audited = !host.audits.is_empty();
        let is_real = listing.offer.evidence != Evidence::Simulated;
        all[..FIELDS.len()].copy_from_slice(&FIELDS.map(|field| match field.of(listing, 1, 0) {
            Some(FieldValue::Number(number)) => of_number(field, number.unwrap_or(0)),
            Some(FieldValue::Word(word)) => of_word(word),
            Some(FieldValue::Words(list)) => list.iter().fold(0, |bits, it| bits | of_runtime(it)),
            Some(FieldValue::Key(key)) => key.bytes()[0],
            Some(FieldValue::Levels(..)) if is_audited && is_real => AUDITED,
            Some(FieldValue::Levels(own, _)) => own as u8,
            Some(FieldValue::Model(..) | FieldValue::Id(_)) | None => {
                unreachable!("a kind's fields have no column")
            }
        }));
        Self(all)
    }
}

/// A set of bytes.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct ByteSet([u64; 4]);

impl ByteSet {
    pub(super) fn add(&mut self, byte: u8) {
        self.0[usize::from(byte / 64)] |= 1 << (byte % 64);
    }

    fn add_range(&mut self, least: u8, most: u8) {
        let below = |end: u32, base: u32| !u64::MAX.unbounded_shl(end.saturating_sub(base));
        for (word, base) in self.0.iter_mut().zip([0, 64, 128, 192]) {
            *word |= below(u32::from(most) + 1, base) & !below(least.into(), base);
        }
    }

    fn has(&self, byte: u8) -> bool {
        self.0[usize::from(byte / 64)] >> (byte % 64) & 1 == 1
    }

    pub(super) fn intersects(&self, other: &Self) -> bool {
        self.0.iter().zip(other.0).fold(0, |common, (ours, theirs)| common | ours & theirs) != 0
    }
}

/// The bytes of one column that a matching listing can have.
#[derive(Debug)]
pub(crate) struct ColumnFilter {
    pub(super) column: usize,
    pub(super) passes: ByteSet,
    /// `passes` as (start, width) ranges, used if there are at most `MAX_RANGES`.
    ranges: [(u8, u8); MAX_RANGES],
    range_count: usize,
}

impl ColumnFilter {
    pub(crate) fn all(demand: &Demand) -> Vec<Self> {
        let conditions = demand.query.conditions.iter();
        let mut all = Vec::from_iter(conditions.filter_map(|it| Self::of(it, demand.count)));
        let count = of_number(Field::Available, demand.count.into());
        all.extend((count > 1).then(|| Self::new(Field::Available, [(count, 255)])).flatten());
        all
    }

    fn new(field: Field, ranges: impl IntoIterator<Item = (u8, u8)>) -> Option<Self> {
        Some(Self::on(FIELDS.iter().position(|it| *it == field)?, ranges))
    }

    /// Passes exactly the listings whose `is_established` equals `is`.
    pub(crate) fn established(is: bool) -> Self {
        Self::on(FIELDS.len(), [(is.into(), is.into())])
    }

    fn on(column: usize, ranges: impl IntoIterator<Item = (u8, u8)>) -> Self {
        let (passes, first, range_count) = Default::default();
        let mut filter = Self { column, passes, ranges: first, range_count };
        for (least, most) in ranges.into_iter().filter(|(least, most)| least <= most) {
            filter.passes.add_range(least, most);
            if let Some(range) = filter.ranges.get_mut(filter.range_count) {
                *range = (least, most - least);
            }
            filter.range_count += 1;
        }
        filter
    }

    fn of(condition: &Condition, count: u32) -> Option<Self> {
        let (field, scale) = (condition.name.field, condition.name.scale(count).max(1));
        let step = |number: u64| of_number(field, number / scale);
        let range = |choice: &Literal| match choice {
            Literal::Number(number) => (step(*number), step(*number)),
            Literal::Word(word) => (of_word(word), of_word(word)),
            Literal::Key(key) => (key.bytes()[0], key.bytes()[0]),
            Literal::Level(Level::Simulated) => (0, 0),
            Literal::Level(level) => ((*level as u8).min(AUDITED), AUDITED),
            Literal::Model(_) | Literal::Id(_) => (0, 255),
        };
        match (field, &condition.test) {
            (Field::Runtime, Predicate::OneOf(choices)) => {
                let [Literal::Word(name)] = &choices[..] else { return None };
                let bit = Some(of_runtime(name)).filter(|bit| *bit != 0)?;
                let sets = (0..1 << RUNTIMES.len()).filter(|bits| bits & bit != 0);
                Self::new(field, sets.map(|bits| (bits, bits)))
            }
            (Field::Verified, Predicate::OneOf(is)) if *is == [Literal::Word(true.to_string())] => {
                Self::new(Field::Evidence, [(AUDITED, AUDITED)])
            }
            (Field::Region, Predicate::OneOf(all)) => {
                Self::new(Field::Country, all.iter().map(range))
            }
            (_, Predicate::OneOf(choices)) => Self::new(field, choices.iter().map(range)),
            (_, Predicate::Between(least, most)) => Self::new(field, [(step(*least), step(*most))]),
            (_, Predicate::Any | Predicate::NoneOf(_)) => None,
        }
    }

    /// Returns a bit mask of the bytes that pass. The loops are written to auto-vectorize.
    pub(super) fn pass_mask<const ROWS: usize>(&self, column: &[u8; ROWS]) -> u64 {
        let mut passed = [0u8; ROWS];
        match self.ranges.get(..self.range_count) {
            Some(ranges) => {
                for &(least, width) in ranges {
                    for (passed, byte) in passed.iter_mut().zip(column) {
                        *passed |= u8::from(byte.wrapping_sub(least) <= width);
                    }
                }
            }
            None => passed = column.map(|byte| self.passes.has(byte).into()),
        }
        // The product gathers the low bits of eight bytes in its top byte.
        let gather = |bytes| u64::from_le_bytes(bytes).wrapping_mul(0x0102_0408_1020_4080) >> 56;
        passed.as_chunks().0.iter().rev().fold(0, |bits, bytes| bits << 8 | gather(*bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greater_number_never_has_a_lesser_byte() {
        let around = |it: u64| [it.saturating_sub(1), it, it.saturating_add(1)];
        let powers = (0..61).flat_map(|shift| (8..16).map(move |top| top << shift));
        let versions = (0..1200).flat_map(|it| [0, 9, 15, 16, 999].map(|m| (it * 1000 + m) * 1000));
        let mut numbers = Vec::from_iter((0..40).chain(powers).chain(versions).flat_map(around));
        numbers.sort();
        for field in [Field::Price, Field::Cuda, Field::Driver] {
            assert!(numbers.iter().map(|it| of_number(field, *it)).is_sorted(), "{field:?}");
        }
    }

    #[test]
    fn a_full_block_is_sifted_as_each_byte_would_be() {
        let column: [u8; 64] = std::array::from_fn(|row| (row * 37) as u8);
        for ranges in [1, 2, 4, 5, 9] {
            let ranges = (0..ranges).map(|it| (it * 28, it * 28 + 17));
            let filter = ColumnFilter::new(Field::Ram, ranges.clone()).unwrap();
            let passes = |byte: u8| ranges.clone().any(|(a, b)| (a..=b).contains(&byte));
            let bits = column.iter().rev().fold(0, |bits, it| bits << 1 | u64::from(passes(*it)));
            assert_eq!(filter.pass_mask(&column), bits);
        }
    }
}
