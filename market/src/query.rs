//! Parses queries: conditions that must all hold, such as `gpu=H100 vram>=24GB country in [DE,SE]`.

mod condition;
mod field;
#[cfg(test)]
mod tests;
mod values;

use std::{cmp::Reverse, fmt, str::FromStr};

use gpumart_protocol::{Label, Usdc, printable};

pub(crate) use self::{
    condition::{Condition, Literal, Predicate},
    field::{Field, FieldRef, FieldValue, NONE},
};
use crate::{
    Listing, Model,
    kind::{OfferKind, OfferShape},
    name::GpuName,
};

const MAX_QUERY_BYTES: usize = 1024;

/// Why a query is invalid. A bad condition is never silently dropped.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("cannot read the query at `{}`: {why}", printable(at))]
pub struct QueryError {
    at: String,
    why: String,
}

impl QueryError {
    pub(crate) fn new(at: &str, why: impl Into<String>) -> Self {
        Self { at: at.to_owned(), why: why.into() }
    }
}

/// A filter on offers. The empty query passes all of them.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Query {
    pub(crate) conditions: Vec<Condition>,
}

impl Query {
    /// Whether the query says which offer, MIG profile or GPU memory it wants. Only then may a
    /// buyer be given a slice.
    pub(crate) fn admits_slices(&self) -> bool {
        let fields = [Field::Slice, Field::Vram, Field::Offer];
        self.conditions.iter().any(|it| fields.contains(&it.name.field) && !it.name.is_total)
    }

    /// The conditions on a field.
    pub(crate) fn on(&self, field: Field) -> impl Iterator<Item = &Condition> {
        self.conditions.iter().filter(move |condition| condition.name.field == field)
    }

    /// The allowed countries in lower case, if a condition lists them.
    pub(crate) fn countries(&self) -> Option<&[Literal]> {
        self.on(Field::Country).find_map(|condition| match &condition.test {
            Predicate::OneOf(choices) => Some(&choices[..]),
            _ => None,
        })
    }

    /// Whether it tests `reliability`, which needs the buyer's own record of providers.
    pub fn tests_reliability(&self) -> bool {
        self.on(Field::Reliability).next().is_some()
    }

    /// Whether it names the offers, the models or the maker that it wants.
    pub fn names_hardware(&self) -> bool {
        let fields = [Field::Gpu, Field::Vendor, Field::Offer];
        let names = |it: &Condition| matches!(it.test, Predicate::OneOf(_));
        self.conditions.iter().any(|it| fields.contains(&it.name.field) && names(it))
    }

    /// Whether a model and its maker pass the conditions on those.
    pub fn allows_model(&self, model: &Model) -> bool {
        let (name, parsed) = (Label::lossy(model.name), GpuName::held(model.name));
        let vendor = model.vendor.to_string();
        self.on(Field::Gpu).all(|it| it.allows(FieldValue::Model(&name, &parsed), 1))
            && self.on(Field::Vendor).all(|it| it.allows(FieldValue::Word(&vendor), 1))
    }

    /// Whether it chooses between on-demand, spot and reserved offers.
    pub fn tests_type(&self) -> bool {
        self.on(Field::Type).next().is_some()
    }

    /// Whether the price conditions allow `price` per card in a lease of `count` cards.
    pub fn allows_price(&self, price: Usdc, count: u32) -> bool {
        self.allows_number(Field::Price, price.micros(), count)
    }

    fn allows_number(&self, field: Field, number: u64, count: u32) -> bool {
        self.on(field).all(|it| it.allows(FieldValue::Number(Some(number)), count))
    }

    /// The fewest cards that `num_gpus` allows.
    pub fn min_count(&self) -> u32 {
        let fits = |count: &u32| self.allows_number(Field::Count, (*count).into(), 1);
        (1..=values::MAX_COUNT).find(fits).unwrap_or(1)
    }

    /// Adds the conditions of `other`.
    pub fn and(&mut self, other: Self) {
        self.conditions.extend(other.conditions);
    }
}

impl FromStr for Query {
    type Err = QueryError;

    fn from_str(text: &str) -> Result<Self, QueryError> {
        if text.len() > MAX_QUERY_BYTES {
            let why = format!("a query has at most {MAX_QUERY_BYTES} bytes");
            return Err(QueryError::new(text, why));
        }
        let (mut conditions, mut rest) = (Vec::new(), text.trim());
        while !rest.is_empty() {
            let (condition, tail) = Condition::parse(rest)?;
            conditions.push(condition);
            rest = tail.trim_start();
        }
        Ok(Self { conditions })
    }
}

impl fmt::Display for Query {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let texts: Vec<&str> = self.conditions.iter().map(|condition| &*condition.text).collect();
        f.write_str(&texts.join(" "))
    }
}

/// A sort order in Vast.ai's syntax: comma-separated fields, with a trailing `-` for descending.
#[derive(Debug, Clone)]
pub struct SortOrder(Vec<(FieldRef, bool)>);

impl FromStr for SortOrder {
    type Err = QueryError;

    fn from_str(text: &str) -> Result<Self, QueryError> {
        let key = |key: &str| {
            let name = FieldRef::find(key.trim().trim_end_matches(['-', '+']));
            Ok((name.map_err(|why| QueryError::new(key, why))?, key.trim().ends_with('-')))
        };
        text.split(',').map(key).collect::<Result<_, _>>().map(Self)
    }
}

impl SortOrder {
    /// Sorts the listings for a lease of `count`. Equal ones keep their order.
    pub fn sort(&self, listings: &mut [Listing<'_>], count: u32, now: u64) {
        for &(mut name, descends) in self.0.iter().rev() {
            if name.field == Field::Count {
                name.field = Field::Available;
            }
            let key = |listing: &Listing<'_>| name.values(listing, count, now).into_iter().max();
            match descends {
                true => listings.sort_by_cached_key(|listing| Reverse(key(listing))),
                false => listings.sort_by_cached_key(key),
            }
        }
    }
}

impl FieldRef {
    /// Formats a listing's values in this field for display. It is too slow for matching.
    pub(crate) fn values(self, listing: &Listing<'_>, count: u32, now: u64) -> Vec<(u64, String)> {
        if let Some(value) = self.field.of(listing, count, now) {
            return self.show(value, count);
        }
        let shape =
            OfferShape::of(listing.offer, listing.sale.lease_type, Some(&listing.details()));
        let kind = OfferKind::from(shape);
        self.field.of_kind(&kind, count).map_or(Vec::new(), |value| self.show(value, count))
    }
}
