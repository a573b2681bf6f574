//! YAML as a tree of text that knows its lines. A scalar stays as it was typed: `1.10` is not `1.1`.

use std::{collections::HashMap, fmt::Display};

use anyhow::{anyhow, bail, ensure};
use gpumart_protocol::printable;
use saphyr_parser::{Event, Parser, ScalarStyle, StrInput};

const MAX_DEPTH: usize = 32;
/// Of all values, with aliases expanded. A few lines of them can name billions.
const MAX_WEIGHT: usize = 8 << 20;
const NODE_WEIGHT: usize = 64;
/// How alike a known key must be to be suggested.
const LEAST_LIKENESS: f64 = 0.8;

#[derive(Clone)]
pub(super) struct Node {
    /// The keys that lead to it, such as `resources.cpus`.
    pub(super) key: String,
    /// The line of its key.
    pub(super) line: usize,
    value: Value,
}

/// Where they stand makes no difference.
impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value
    }
}

#[derive(Clone, PartialEq)]
enum Value {
    Null,
    Text(String),
    List(Vec<Node>),
    Map(Vec<(String, Node)>),
}

/// A map whose keys are all known.
#[derive(Clone, Copy)]
pub(super) struct Fields<'a>(&'a [(String, Node)]);

impl<'a> Fields<'a> {
    /// A key with no value counts as left out.
    pub(super) fn get(&self, key: &str) -> Option<&'a Node> {
        self.0.iter().find(|(name, node)| name == key && !node.is_null()).map(|(_, node)| node)
    }

    pub(super) fn read<T, E: Display>(
        &self,
        key: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> anyhow::Result<Option<T>> {
        self.get(key).map(|node| node.read(parse)).transpose()
    }

    /// The items of a list that may be left out.
    pub(super) fn items(&self, key: &str) -> &'a [Node] {
        self.get(key).map_or(&[], Node::items)
    }

    pub(super) fn entries(&self, key: &str) -> anyhow::Result<&'a [(String, Node)]> {
        self.get(key).map_or(Ok(&[]), Node::entries)
    }

    pub(super) fn fields(&self, key: &str, known: &[&str]) -> anyhow::Result<Self> {
        self.get(key).map_or(Ok(Self(&[])), |node| node.fields(known))
    }
}

impl Node {
    pub(super) fn fault(&self, why: impl Display) -> anyhow::Error {
        match &*self.key {
            "" => anyhow!("line {}: {why:#}", self.line),
            key => anyhow!("line {}: `{key}`: {why:#}", self.line),
        }
    }

    pub(super) fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    pub(super) fn is_map(&self) -> bool {
        matches!(self.value, Value::Map(_))
    }

    pub(super) fn is_list(&self) -> bool {
        matches!(self.value, Value::List(_))
    }

    pub(super) fn text(&self) -> anyhow::Result<&str> {
        match &self.value {
            Value::Text(text) => Ok(text),
            Value::Null => Ok(""),
            _ => Err(self.fault("it takes one value, and not a list or a map")),
        }
    }

    pub(super) fn read<T, E: Display>(
        &self,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> anyhow::Result<T> {
        parse(self.text()?.trim()).map_err(|why| self.fault(why))
    }

    pub(super) fn is_true(&self) -> anyhow::Result<bool> {
        self.read(|text| match &*text.to_ascii_lowercase() {
            "true" | "yes" | "on" => Ok(true),
            "false" | "no" | "off" => Ok(false),
            _ => Err("write true or false"),
        })
    }

    /// One value is a list of one.
    pub(super) fn items(&self) -> &[Node] {
        match &self.value {
            Value::List(items) => items,
            Value::Null => &[],
            _ => std::slice::from_ref(self),
        }
    }

    pub(super) fn entries(&self) -> anyhow::Result<&[(String, Node)]> {
        match &self.value {
            Value::Map(entries) => Ok(entries),
            Value::Null => Ok(&[]),
            _ => Err(self.fault("it takes lines of `KEY: VALUE`")),
        }
    }

    pub(super) fn fields(&self, known: &[&str]) -> anyhow::Result<Fields<'_>> {
        let entries = self.entries()?;
        let Some((key, node)) = entries.iter().find(|(key, _)| !known.contains(&&**key)) else {
            return Ok(Fields(entries));
        };
        let likeness =
            |known: &str| strsim::jaro_winkler(&key.to_lowercase(), &known.to_lowercase());
        let nearest = known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
        let hint = match nearest.filter(|nearest| likeness(nearest) >= LEAST_LIKENESS) {
            Some(nearest) => format!("did you mean `{nearest}`?"),
            None => format!("the keys here are {}", known.join(", ")),
        };
        bail!("line {}: there is no key `{}`; {hint}", node.line, node.key)
    }
}

pub(super) fn parse(text: &str) -> anyhow::Result<Node> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    // Text that was copied from a web page may have these in place of its spaces.
    parse_exactly(&text).or_else(|error| parse_exactly(&text.replace('\u{a0}', " ")).or(Err(error)))
}

fn parse_exactly(text: &str) -> anyhow::Result<Node> {
    let mut reader =
        Reader { events: Parser::new_from_str(text), anchors: HashMap::new(), weight: 0 };
    let mut documents = Vec::new();
    loop {
        match reader.next()? {
            (Event::StreamEnd, _) => break,
            (Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd, _) => {}
            first => documents.push(reader.node(first, String::new(), 0)?),
        }
    }
    let mut documents = documents.into_iter().filter(|document| !document.is_null());
    match (documents.next(), documents.next()) {
        (Some(only), None) => Ok(only),
        (_, Some(second)) => {
            Err(second.fault("a second document begins, and a file holds one job"))
        }
        _ => bail!("it is empty"),
    }
}

struct Reader<'a> {
    events: Parser<'a, StrInput<'a>>,
    /// Each with its weight.
    anchors: HashMap<usize, (Value, usize)>,
    weight: usize,
}

impl<'a> Reader<'a> {
    fn next(&mut self) -> anyhow::Result<(Event<'a>, usize)> {
        match self.events.next() {
            Some(Ok((event, span))) => Ok((event, span.start.line())),
            Some(Err(error)) => {
                bail!("line {}: it is not YAML: {}", error.marker().line(), printable(error.info()))
            }
            None => Ok((Event::StreamEnd, 0)),
        }
    }

    fn node(
        &mut self,
        (event, line): (Event<'a>, usize),
        key: String,
        depth: usize,
    ) -> anyhow::Result<Node> {
        ensure!(depth <= MAX_DEPTH, "line {line}: it is nested too deeply");
        let before = self.weight;
        self.charge(NODE_WEIGHT + key.len(), line)?;
        let (value, anchor) = match event {
            Event::Scalar(text, style, anchor, _) => {
                let is_utf8 = !text.contains(char::REPLACEMENT_CHARACTER);
                ensure!(is_utf8, "line {line}: it is not UTF-8: save the file as that");
                self.charge(text.len(), line)?;
                let is_null = style == ScalarStyle::Plain
                    && matches!(&*text, "" | "~" | "null" | "Null" | "NULL");
                (if is_null { Value::Null } else { Value::Text(text.into_owned()) }, anchor)
            }
            Event::SequenceStart(anchor, _) => {
                let mut items = Vec::new();
                loop {
                    match self.next()? {
                        (Event::SequenceEnd, _) => break (Value::List(items), anchor),
                        first => items.push(self.node(first, key.clone(), depth + 1)?),
                    }
                }
            }
            Event::MappingStart(anchor, _) => (Value::Map(self.map(&key, depth)?), anchor),
            Event::Alias(anchor) if self.anchors.contains_key(&anchor) => {
                self.charge(self.anchors[&anchor].1, line)?;
                (self.anchors[&anchor].0.clone(), 0)
            }
            _ => bail!("line {line}: an alias refers to itself"),
        };
        if anchor != 0 {
            self.anchors.insert(anchor, (value.clone(), self.weight - before));
        }
        Ok(Node { key, line, value })
    }

    fn map(&mut self, parent: &str, depth: usize) -> anyhow::Result<Vec<(String, Node)>> {
        let (mut entries, mut merged) = (Vec::new(), Vec::new());
        let mut seen = std::collections::HashSet::new();
        loop {
            let name = match self.next()? {
                (Event::MappingEnd, _) => break,
                first => self.node(first, parent.to_owned(), depth + 1)?,
            };
            let (line, name) = (name.line, name.text()?.to_owned());
            let key = [parent, &printable(&name)].join(".").trim_start_matches('.').to_owned();
            let first = self.next()?;
            let node = Node { line, ..self.node(first, key, depth + 1)? };
            if name == "<<" {
                for other in node.items() {
                    merged.extend_from_slice(other.entries()?);
                }
            } else {
                ensure!(seen.insert(name.clone()), node.fault("it is given twice"));
                entries.push((name, node));
            }
        }
        entries.extend(merged.into_iter().filter(|(name, _)| seen.insert(name.clone())));
        Ok(entries)
    }

    fn charge(&mut self, weight: usize, line: usize) -> anyhow::Result<()> {
        self.weight += weight;
        ensure!(self.weight <= MAX_WEIGHT, "line {line}: with its aliases, it is too large");
        Ok(())
    }
}
