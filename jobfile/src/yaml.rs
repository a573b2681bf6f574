//! Parses YAML into a tree of strings with line numbers. Scalars stay as typed, so `1.10` stays.

use std::fmt::Display;

use anyhow::{Context, anyhow, bail};
use gpumart_protocol::printable;
use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, SeqAccess, Visitor},
};
use serde_saphyr::{Error as YamlError, Spanned};

const MAX_DEPTH: usize = 32;
/// Counts values with aliases expanded, since a few lines of aliases can expand to billions.
const MAX_NODES: usize = 100_000;
const MAX_TEXT_BYTES: usize = 8 << 20;
const MIN_SIMILARITY: f64 = 0.8;

#[derive(Clone)]
pub(crate) struct Yaml {
    /// The keys that lead to it, such as `resources.cpus`.
    pub(crate) key: String,
    pub(crate) line: usize,
    value: Value,
}

impl PartialEq for Yaml {
    fn eq(&self, other: &Self) -> bool {
        self.text().ok().zip(other.text().ok()).map_or(self.value == other.value, |(a, b)| a == b)
    }
}

#[derive(Clone, PartialEq)]
enum Value {
    Null,
    Text(String),
    /// A number or a boolean, as it was typed.
    Bare(String),
    List(Vec<Yaml>),
    Map(Vec<(String, Yaml)>),
}

/// A map whose keys are all known.
#[derive(Clone, Copy)]
pub(crate) struct Fields<'a>(&'a [(String, Yaml)]);

impl<'a> Fields<'a> {
    /// Like `get`, for a key that means something even with no value.
    pub(crate) fn named(&self, key: &str) -> Option<&'a Yaml> {
        self.0.iter().find(|(name, _)| name == key).map(|(_, node)| node)
    }

    /// A key with no value counts as left out.
    pub(crate) fn get(&self, key: &str) -> Option<&'a Yaml> {
        self.0.iter().find(|(name, node)| name == key && !node.is_null()).map(|(_, node)| node)
    }

    pub(crate) fn read<T, E: Display>(
        &self,
        key: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> anyhow::Result<Option<T>> {
        self.get(key).map(|node| node.read(parse)).transpose()
    }

    pub(crate) fn flag(&self, key: &str) -> anyhow::Result<Option<bool>> {
        self.read(key, |text| match &*text.to_ascii_lowercase() {
            "true" | "yes" | "on" => Ok(true),
            "false" | "no" | "off" => Ok(false),
            _ => Err("write true or false"),
        })
    }

    /// A key that is left out is empty.
    pub(crate) fn text(&self, key: &str) -> anyhow::Result<&'a str> {
        self.get(key).map_or(Ok(""), Yaml::text)
    }

    pub(crate) fn items(&self, key: &str) -> &'a [Yaml] {
        self.get(key).map_or(&[], Yaml::items)
    }

    pub(crate) fn entries(&self, key: &str) -> anyhow::Result<&'a [(String, Yaml)]> {
        self.get(key).map_or(Ok(&[]), Yaml::entries)
    }

    pub(crate) fn fields(&self, key: &str, known: &[&str]) -> anyhow::Result<Self> {
        self.get(key).map_or(Ok(Self(&[])), |node| node.fields(known))
    }
}

impl Yaml {
    pub(crate) fn fault(&self, why: impl Display) -> anyhow::Error {
        match &*self.key {
            "" => anyhow!("line {}: {why:#}", self.line),
            key => anyhow!("line {}: `{key}`: {why:#}", self.line),
        }
    }

    pub(crate) fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    pub(crate) fn is_map(&self) -> bool {
        matches!(self.value, Value::Map(_))
    }

    pub(crate) fn is_list(&self) -> bool {
        matches!(self.value, Value::List(_))
    }

    pub(crate) fn text(&self) -> anyhow::Result<&str> {
        match &self.value {
            Value::Text(text) | Value::Bare(text) => Ok(text),
            Value::Null => Ok(""),
            _ => Err(self.fault("it takes one value, and not a list or a map")),
        }
    }

    pub(crate) fn read<T, E: Display>(
        &self,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> anyhow::Result<T> {
        parse(self.text()?.trim()).map_err(|why| self.fault(why))
    }

    pub(crate) fn to_json(&self) -> serde_json::Value {
        match &self.value {
            Value::Null => serde_json::Value::Null,
            Value::Text(text) => text.clone().into(),
            Value::Bare(text) => text.to_ascii_lowercase().parse().unwrap_or(text.clone().into()),
            Value::List(items) => items.iter().map(Self::to_json).collect(),
            Value::Map(entries) => entries.iter().map(|(key, it)| (key, it.to_json())).collect(),
        }
    }

    pub(crate) fn items(&self) -> &[Yaml] {
        match &self.value {
            Value::List(items) => items,
            Value::Null => &[],
            _ => std::slice::from_ref(self),
        }
    }

    pub(crate) fn entries(&self) -> anyhow::Result<&[(String, Yaml)]> {
        match &self.value {
            Value::Map(entries) => Ok(entries),
            Value::Null => Ok(&[]),
            _ => Err(self.fault("it takes lines of `KEY: VALUE`")),
        }
    }

    pub(crate) fn fields(&self, known: &[&str]) -> anyhow::Result<Fields<'_>> {
        let entries = self.entries()?;
        let Some((key, node)) = entries.iter().find(|(key, _)| !known.contains(&&**key)) else {
            return Ok(Fields(entries));
        };
        let likeness =
            |known: &str| strsim::jaro_winkler(&key.to_lowercase(), &known.to_lowercase());
        let nearest = known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
        let hint = match nearest.filter(|nearest| likeness(nearest) >= MIN_SIMILARITY) {
            Some(nearest) => format!("did you mean `{nearest}`?"),
            None => format!("the keys here are {}", known.join(", ")),
        };
        bail!("line {}: there is no key `{}`; {hint}", node.line, node.key)
    }
}

/// Returns a file's documents, of which there is at least one.
pub(crate) fn parse(text: &str) -> anyhow::Result<Vec<Yaml>> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    // Text copied from a web page may have non-breaking spaces in place of spaces.
    match parse_exactly(&text) {
        Ok(documents) if documents.iter().all(Yaml::is_map) => Ok(documents),
        first => parse_exactly(&text.replace('\u{a0}', " ")).or(first),
    }
}

fn parse_exactly(text: &str) -> anyhow::Result<Vec<Yaml>> {
    let budget = serde_saphyr::budget! {
        max_depth: MAX_DEPTH,
        max_nodes: MAX_NODES,
        max_total_scalar_bytes: MAX_TEXT_BYTES,
        enforce_alias_anchor_ratio: false
    };
    let options = serde_saphyr::options! {
        budget: budget,
        with_snippet: false,
        strict_indentation: false,
        non_finite_float_policy: serde_saphyr::NonFiniteFloatPolicy::PassThrough
    };
    let documents: Vec<Spanned<Raw>> =
        serde_saphyr::from_multiple_with_options(text, options).map_err(explain)?;
    let documents = documents.into_iter().map(|it| Yaml::of(it, String::new(), text));
    let mut documents = documents.collect::<anyhow::Result<Vec<_>>>()?;
    documents.retain(|it| !it.is_null());
    anyhow::ensure!(!documents.is_empty(), "it is empty");
    Ok(documents)
}

fn explain(error: YamlError) -> anyhow::Error {
    let mut cause = &error;
    while let YamlError::AliasError { error, .. } = cause {
        cause = error;
    }
    let why = match cause {
        YamlError::DuplicateMappingKey { key: Some(key), .. } => {
            format!("`{}`: it is given twice", printable(key))
        }
        YamlError::Budget { .. } => "it is too large or too deep, with its aliases".into(),
        YamlError::RecursiveReferencesRequireWeakTypes { .. } => "an alias refers to itself".into(),
        other => format!("it is not YAML: {}", printable(&other.to_string())),
    };
    anyhow!("line {}: {why}", error.location().map_or(1, |it| it.line()))
}

impl Yaml {
    fn of(raw: Spanned<Raw>, key: String, source: &str) -> anyhow::Result<Self> {
        let (line, span) = (raw.referenced.line() as usize, raw.defined.span());
        let entry = |(name, raw): (Spanned<String>, _)| {
            let key = format!("{key}.{}", printable(&name.value));
            let node = Self::of(raw, key.trim_start_matches('.').to_owned(), source)?;
            Ok((name.value, Self { line: name.referenced.line() as usize, ..node }))
        };
        let item = |raw| Self::of(raw, key.clone(), source);
        let value = match raw.value {
            Raw::Null => Value::Null,
            Raw::Text(text) if text.contains(char::REPLACEMENT_CHARACTER) => {
                bail!("line {line}: it is not UTF-8: save the file as UTF-8")
            }
            Raw::Text(text) => Value::Text(text),
            Raw::Typed => {
                let bytes = span.byte_offset().zip(span.byte_len());
                let typed = bytes.and_then(|(at, n)| source.get(at as usize..(at + n) as usize));
                Value::Bare(typed.context("a value cannot be found")?.into())
            }
            Raw::List(items) => Value::List(items.into_iter().map(item).collect::<Result<_, _>>()?),
            Raw::Map(entries) => {
                Value::Map(entries.into_iter().map(entry).collect::<anyhow::Result<_>>()?)
            }
        };
        Ok(Self { key, line, value })
    }
}

enum Raw {
    Null,
    Text(String),
    /// A number or a boolean, whose text is taken from the source.
    Typed,
    List(Vec<Spanned<Raw>>),
    Map(Vec<(Spanned<String>, Spanned<Raw>)>),
}

impl<'de> Deserialize<'de> for Raw {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(Self::Null)
    }
}

impl<'de> Visitor<'de> for Raw {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("any value")
    }
    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(Self::Null)
    }
    fn visit_str<E>(self, text: &str) -> Result<Self, E> {
        Ok(Self::Text(text.into()))
    }
    fn visit_bool<E>(self, _: bool) -> Result<Self, E> {
        Ok(Self::Typed)
    }
    fn visit_i64<E>(self, _: i64) -> Result<Self, E> {
        Ok(Self::Typed)
    }
    fn visit_u64<E>(self, _: u64) -> Result<Self, E> {
        Ok(Self::Typed)
    }
    fn visit_f64<E>(self, _: f64) -> Result<Self, E> {
        Ok(Self::Typed)
    }
    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        let items = std::iter::from_fn(|| items.next_element().transpose());
        items.collect::<Result<_, _>>().map(Self::List)
    }
    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Self::Map)
    }
}
