//! Normalises GPU names, so that people's and drivers' spellings can be compared.

use std::collections::BTreeSet;

use crate::Model;

/// Bounds the size words added to a name, since a provider can claim any amount of memory.
const MAX_SIZES: usize = 64;
/// Words that do not help to identify the card.
const NOISE: [&str; 7] = ["nvidia", "geforce", "tesla", "quadro", "q", "generation", "edition"];
/// Parts of a model's name that are written in any order.
const TAGS: [&str; 4] = ["ada", "pro", "s", "ti"];
const FORMS: [&str; 4] = ["sxm", "pcie", "nvl", "fhhl"];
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
    variant: BTreeSet<String>,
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

    /// Parses a name that a buyer asks for. A driver's name for a variant selects that variant.
    pub(crate) fn wanted(text: &str) -> Self {
        let mut name = Self::parse(text);
        let listed = Model::named(&name).filter(|_| !name.variant.is_empty());
        // The kind of memory tells variants apart only in a driver's names.
        name.variant.retain(|word| !word.starts_with("hbm"));
        listed.map_or(name, |model| Self::parse(model.name))
    }

    /// Parses an offered name. A catalogue model also gets its implied form factor and memory size.
    pub(crate) fn held(text: &str) -> Self {
        let name = Self::parse(text);
        let Some(model) = Model::named(&name) else { return name };
        let mut name = Self::parse(model.name);
        if !FORMS.iter().any(|form| name.variant.contains(*form)) {
            let is_module = matches!(model.capability.0, 9 | 10);
            name.variant.insert(if is_module { "sxm" } else { "pcie" }.to_owned());
        }
        name.add_memory(model.vram_mib);
        name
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

/// Whether the GPU named `held` is one that `wanted` asks for, however either is typed.
///
/// `H100` matches every H100 and `H100-SXM` one variant. `RTX 3060` does not match `RTX 3060 Ti`.
pub fn matches_model(held: &str, wanted: &str) -> bool {
    GpuName::held(held).is(&GpuName::wanted(wanted))
}

/// Whether each GPU that `one` asks for is one that `other` asks for.
pub fn is_within(one: &str, other: &str) -> bool {
    GpuName::wanted(one).is(&GpuName::wanted(other))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_real_spelling_finds_its_cards_and_no_other() {
        let text = include_str!("catalogue/spellings.csv");
        let mut table = csv::ReaderBuilder::new().comment(Some(b'#')).from_reader(text.as_bytes());
        let rows = Vec::from_iter(table.records().map(Result::unwrap));
        assert!(rows.len() > 200);
        for row in rows {
            let found =
                Model::all().iter().map(|it| it.name).filter(|it| matches_model(it, &row[1]));
            let meant = row[2].split('|').filter(|it| !it.is_empty());
            assert_eq!(BTreeSet::from_iter(found), BTreeSet::from_iter(meant), "{}", &row[1]);
        }
    }

    #[test]
    fn a_name_matches_its_model_and_no_other() {
        for (held, wanted, matches) in [
            ("H100 SXM 80GB", "h100", true),
            ("H100 SXM 80GB", "H100-SXM5", true),
            ("H100 NVL", "H100-SXM", false),
            ("GH200", "H200", false),
            ("A100-SXM4-80GB", "A100-80GB", true),
            ("A100-SXM4-40GB", "A100-80GB", false),
            ("A100-SXM4-40GB", "A10", false),
            ("A100-SXM4-40GB", "A100-40G", true),
            ("A100-SXM4-80GB", "A100-40G", false),
            ("NVIDIA H200", "H200 141GB HBM3e", true),
            ("NVIDIA GB10", "DGX Spark", true),
            ("L40S", "L4", false),
            ("RTX 4090", "NVIDIA GeForce RTX_4090", true),
            ("RTX 4090", "rtx4090", true),
            ("RTX 4090", "4090", true),
            ("RTX 3060 Ti", "3060", false),
            ("NVIDIA GeForce RTX 4090", "rtx 4090", true),
            ("RTX 4090", "RTX_5090", false),
            ("GH200", "H100", false),
            ("Quadro RTX 8000", "rtx8000", true),
            ("RTX 3060 Ti", "RTX 3060", false),
        ] {
            assert_eq!(matches_model(held, wanted), matches, "{wanted} against {held}");
        }
    }
}
