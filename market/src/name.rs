//! Normalises GPU names, so that people's and drivers' spellings can be compared.

use std::collections::BTreeSet;

/// Bounds the size words added to a name, since a provider can claim any amount of memory.
const MAX_SIZES: usize = 64;
/// Words that do not help to identify the card.
const NOISE: [&str; 10] = [
    "amd",
    "instinct",
    "oam",
    "nvidia",
    "geforce",
    "tesla",
    "quadro",
    "q",
    "generation",
    "edition",
];
/// Parts of a model's name that are written in any order.
const TAGS: [&str; 4] = ["ada", "pro", "s", "ti"];
pub(crate) const FORMS: [&str; 4] = ["sxm", "pcie", "nvl", "fhhl"];
const EDITIONS: [&str; 3] = ["server", "workstation", "max"];
const SYNONYMS: [(&str, &str); 10] = [
    ("super", "s"),
    ("sff", "s"),
    ("blackwell", "pro"),
    ("mega", "sxm"),
    ("se", "server"),
    ("mq", "max"),
    ("ws", "workstation"),
    ("wk", "workstation"),
    ("we", "workstation"),
    // Listed so that its first letters are not read as the tag `ti`.
    ("titan", "titan"),
];

/// A GPU's name in two parts: the model, and words that tell its variants apart.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct GpuName {
    model: String,
    pub(crate) variant: BTreeSet<String>,
}

impl GpuName {
    pub(crate) fn parse(text: &str) -> Self {
        let text = text.to_ascii_lowercase().replace(['_', '-'], " ");
        // Read `A100-40G` as 40 GB. `A10G` is unaffected, since its `10G` is no separate word.
        let is_size =
            |word: &str| word.strip_suffix('g').is_some_and(|it| it.parse::<u32>().is_ok());
        let spelt =
            text.split_whitespace().map(|it| it.to_owned() + if is_size(it) { "b " } else { " " });
        let text = String::from_iter(spelt).replace("dgx spark", "gb10");
        let words = words(&text);
        let (mut model, mut tags, mut variant) = (String::new(), BTreeSet::new(), BTreeSet::new());
        for &word in &words {
            let word = match word {
                // Outside the PRO series, S means SUPER or is part of the model, as in L40S.
                "s" if words.contains(&"pro") => "server",
                _ if word.starts_with("sxm") => "sxm",
                _ => SYNONYMS.iter().find(|(other, _)| *other == word).map_or(word, |it| it.1),
            };
            let is_memory = word.ends_with("gb") || word.starts_with("hbm");
            if TAGS.contains(&word) {
                tags.insert(word);
            } else if is_memory || FORMS.contains(&word) || EDITIONS.contains(&word) {
                variant.insert(word.replace(' ', ""));
            } else if !NOISE.contains(&word) {
                model.push_str(word);
            }
        }
        model.extend(tags);
        Self { model, variant }
    }

    /// Adds each size that the card could be sold as, since a driver reports up to a tenth less.
    pub(crate) fn add_memory(&mut self, mib: u64) {
        let sizes = mib.div_ceil(1024)..=mib.saturating_mul(10) / 9 / 1024;
        self.variant.extend(sizes.take(MAX_SIZES).map(|gb| format!("{gb}gb")));
    }

    /// Whether both are of one model, whatever their variants.
    pub(crate) fn is_same_model(&self, other: &Self) -> bool {
        self.model == other.model
    }

    /// Whether a GPU of this name is one that `wanted` asks for.
    pub(crate) fn is(&self, wanted: &Self) -> bool {
        // People omit these prefixes, as in `4090` and `A6000`.
        let short = || self.model.strip_prefix("rtx").or(self.model.strip_prefix("gtx"));
        (self.model == wanted.model || short() == Some(&wanted.model))
            && wanted.variant.is_subset(&self.variant)
    }
}

/// Splits a name that may have no spaces: into sizes, known words, numbers and single letters.
fn words(mut text: &str) -> Vec<&str> {
    let mut words = Vec::new();
    while let Some(first) = text.trim_start().chars().next() {
        text = text.trim_start();
        let end = |from: usize, goes_on: fn(char) -> bool| {
            text[from..].find(|it| !goes_on(it)).map_or(text.len(), |length| from + length)
        };
        let length = if first.is_ascii_digit() {
            let digits = end(0, |it| it.is_ascii_digit());
            let unit = text[digits..].trim_start().strip_prefix("gb");
            let unit = unit.filter(|rest| !rest.starts_with(|it: char| it.is_ascii_digit()));
            unit.map_or(digits, |rest| text.len() - rest.len())
        } else if text.starts_with("sxm") {
            end(3, |it| it.is_ascii_digit()).min(4)
        } else if text.starts_with("hbm") {
            end(3, char::is_alphanumeric)
        } else {
            let known = [&NOISE[..], &TAGS, &FORMS, &EDITIONS].into_iter().flatten();
            let known = known.chain(SYNONYMS.iter().map(|(word, _)| word));
            let lengths = known.filter(|word| text.starts_with(**word)).map(|word| word.len());
            lengths.max().unwrap_or(first.len_utf8())
        };
        let word;
        (word, text) = text.split_at(length);
        words.push(word);
    }
    words
}
