//! Parses and evaluates one condition of a query.

use gpumart_protocol::{Level, OfferId, PeerKey};

use super::{
    QueryError,
    field::{Field, FieldRef, FieldValue},
};
use crate::{Listing, kind::OfferKind, name::GpuName};

const SIGNS: &str = "= != < <= > >= in notin";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Operator {
    Less,
    AtMost,
    AtLeast,
    More,
    OneOf,
    NoneOf,
}

/// Longer spellings come first, so that `<=` is not read as `<`.
const OPERATORS: [(&str, Operator); 17] = [
    ("<=", Operator::AtMost),
    (">=", Operator::AtLeast),
    ("==", Operator::OneOf),
    ("!=", Operator::NoneOf),
    ("<", Operator::Less),
    (">", Operator::More),
    ("=", Operator::OneOf),
    ("in", Operator::OneOf),
    ("notin", Operator::NoneOf),
    ("not in", Operator::NoneOf),
    ("nin", Operator::NoneOf),
    ("lte", Operator::AtMost),
    ("gte", Operator::AtLeast),
    ("lt", Operator::Less),
    ("gt", Operator::More),
    ("eq", Operator::OneOf),
    ("neq", Operator::NoneOf),
];

/// A value that a query names.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Literal {
    Number(u64),
    Word(String),
    Model(GpuName),
    Key(PeerKey),
    Id(OfferId),
    Level(Level),
}

impl Literal {
    fn is(&self, value: FieldValue<'_>) -> bool {
        match (self, value) {
            (Self::Number(wanted), FieldValue::Number(held)) => held == Some(*wanted),
            (Self::Word(wanted), FieldValue::Word(held)) => held.eq_ignore_ascii_case(wanted),
            (Self::Word(wanted), FieldValue::Words(held)) => {
                held.iter().any(|held| held.eq_ignore_ascii_case(wanted))
            }
            (Self::Model(wanted), FieldValue::Model(_, held)) => held.is(wanted),
            (Self::Id(wanted), FieldValue::Id(held)) => held == *wanted,
            (Self::Key(wanted), FieldValue::Key(held)) => held == *wanted,
            (Self::Level(wanted), FieldValue::Levels(own, reached)) => {
                (own..=reached).contains(wanted)
            }
            _ => false,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Predicate {
    Any,
    /// An inclusive range.
    Between(u64, u64),
    OneOf(Vec<Literal>),
    NoneOf(Vec<Literal>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Condition {
    pub(crate) name: FieldRef,
    pub(crate) test: Predicate,
    pub(crate) text: String,
}

impl Condition {
    /// Whether a kind passes. A condition on a per-listing field always passes here.
    pub(crate) fn allows_kind(&self, kind: &OfferKind, count: u32) -> bool {
        self.name.field.of_kind(kind, count).is_none_or(|value| self.allows(value, count))
    }

    /// Whether a listing passes. A condition on a per-kind field always passes here.
    pub(crate) fn allows_listing(&self, listing: &Listing<'_>, count: u32, now: u64) -> bool {
        self.name.field.of(listing, count, now).is_none_or(|value| self.allows(value, count))
    }

    pub(crate) fn allows(&self, mut value: FieldValue<'_>, count: u32) -> bool {
        if let FieldValue::Number(Some(number)) = &mut value {
            *number = number.saturating_mul(self.name.scale(count));
        }
        match (&self.test, value) {
            (Predicate::Any, _) => true,
            (Predicate::Between(least, most), FieldValue::Number(Some(it))) => {
                (*least..=*most).contains(&it)
            }
            (Predicate::Between(..), _) => false,
            (Predicate::OneOf(choices), _) => choices.iter().any(|choice| choice.is(value)),
            (Predicate::NoneOf(choices), _) => !choices.iter().any(|choice| choice.is(value)),
        }
    }

    /// Converts a condition written for `meant` cards to allow the same offers for `count` cards.
    pub(crate) fn for_count(&self, meant: u32, count: u32) -> Self {
        if meant == count {
            return self.clone();
        }
        let scale = self.name.scale(meant).max(1);
        let each = |choice: &Literal| match choice {
            Literal::Number(all) => all.is_multiple_of(scale).then(|| Literal::Number(all / scale)),
            other => Some(other.clone()),
        };
        let test = match &self.test {
            _ if self.name.field == Field::Count => {
                let holds = self.allows(FieldValue::Number(Some(meant.into())), meant);
                if holds { Predicate::Any } else { Predicate::OneOf(Vec::new()) }
            }
            Predicate::Between(least, most) => {
                let most = if *most < u64::MAX { most / scale } else { *most };
                Predicate::Between(least.div_ceil(scale), most)
            }
            Predicate::OneOf(all) => Predicate::OneOf(all.iter().filter_map(each).collect()),
            Predicate::NoneOf(all) => Predicate::NoneOf(all.iter().filter_map(each).collect()),
            Predicate::Any => Predicate::Any,
        };
        Self { name: FieldRef { is_total: false, ..self.name }, test, text: self.text.clone() }
    }

    /// Reads one condition from the front of `text`, and returns the rest too.
    pub(super) fn parse(text: &str) -> Result<(Self, &str), QueryError> {
        let (name, rest) = split_where(text, |c| !c.is_alphanumeric() && c != '_');
        let operator = split_operator(rest.trim_start());
        let values = operator.map(|(_, rest)| split_values(rest.trim_start()));
        let rest = match &values {
            Some(Ok((_, rest))) => rest,
            Some(Err(_)) => "",
            None => split_where(rest.trim_start(), char::is_whitespace).1,
        };
        let own_text = &text[..text.len() - rest.len()];
        let read = || {
            let named = FieldRef::find(name)?;
            let ((operator, _), values) =
                operator.zip(values).ok_or(format!("`{name}` needs one of {SIGNS}"))?;
            let (texts, is_quoted) = (values?.0, own_text.ends_with(['"', '\'']));
            let has_sign = |text: &str| !is_quoted && text.contains(['<', '>', '=', '!']);
            if texts.iter().any(|value| value.is_empty() || has_sign(value)) {
                return Err(format!("a value is missing, or the operator is not one of {SIGNS}"));
            }
            let test = Predicate::read(named, operator, &texts)?;
            Ok(Self { name: named, test, text: own_text.to_owned() })
        };
        read().map(|it| (it, rest)).map_err(|why: String| QueryError::new(own_text, why))
    }
}

impl Predicate {
    fn read(name: FieldRef, operator: Operator, texts: &[&str]) -> Result<Self, String> {
        let is_any = |text: &str| text == "*" || text.eq_ignore_ascii_case("any");
        if operator == Operator::OneOf && matches!(texts, [text] if is_any(text)) {
            return Ok(Self::Any);
        }
        let mut choices = Vec::new();
        for text in texts {
            match name.field.number(text).transpose()? {
                Some(number) => {
                    if matches!(operator, Operator::AtLeast | Operator::More | Operator::OneOf) {
                        name.check_plausible(number, operator == Operator::OneOf)?;
                    }
                    choices.push(Literal::Number(number));
                }
                None => choices.extend(name.field.choices(text)?),
            }
        }
        Ok(match (operator, &choices[..]) {
            (Operator::OneOf, _) => Self::OneOf(choices),
            (Operator::NoneOf, _) => Self::NoneOf(choices),
            (Operator::Less, [Literal::Number(0)]) => Self::OneOf(Vec::new()),
            (Operator::Less, [Literal::Number(it)]) => Self::Between(0, it - 1),
            (Operator::AtMost, [Literal::Number(it)]) => Self::Between(0, *it),
            (Operator::AtLeast, [Literal::Number(it)]) => Self::Between(*it, u64::MAX),
            (Operator::More, [Literal::Number(it)]) => {
                Self::Between(it.saturating_add(1), u64::MAX)
            }
            _ => return Err("< and > compare a numeric field with one number".to_owned()),
        })
    }
}

fn split_where(text: &str, ends: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(ends).unwrap_or(text.len()))
}

fn split_operator(text: &str) -> Option<(Operator, &str)> {
    OPERATORS.iter().find_map(|(sign, operator)| {
        let (head, rest) = text.split_at_checked(sign.len())?;
        let is_word = sign.starts_with(char::is_alphabetic);
        let is_whole = !is_word || rest.starts_with(|c: char| c.is_whitespace() || c == '[');
        (is_whole && head.eq_ignore_ascii_case(sign)).then_some((*operator, rest))
    })
}

/// Takes `word`, `"some words"` or `[a, b]` from the front of `text`.
fn split_values(text: &str) -> Result<(Vec<&str>, &str), String> {
    Ok(match text.chars().next() {
        Some('[') => {
            let (list, rest) = text[1..].split_once(']').ok_or("the list has no `]`")?;
            (list.split(',').map(|item| item.trim().trim_matches(['"', '\''])).collect(), rest)
        }
        Some(quote @ ('"' | '\'')) => {
            let (words, rest) = text[1..].split_once(quote).ok_or("the quote is not closed")?;
            (vec![words], rest)
        }
        _ => {
            let (word, rest) = split_where(text, char::is_whitespace);
            (vec![word], rest)
        }
    })
}
