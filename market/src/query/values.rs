//! Parses and formats each field's values.

use gpumart_protocol::{Invalid, Level, MIB, Usdc, parse_mib};

use super::{
    condition::Literal,
    field::{Field, FieldRef, FieldValue, NONE, version},
};
use crate::name::GpuName;

const DAY_S: f64 = 86_400.0;
const EU: [&str; 27] = [
    "AT", "BE", "BG", "CY", "CZ", "DE", "DK", "EE", "ES", "FI", "FR", "GR", "HR", "HU", "IE", "IT",
    "LT", "LU", "LV", "MT", "NL", "PL", "PT", "RO", "SE", "SI", "SK",
];
const EEA_BEYOND_EU: [&str; 3] = ["IS", "LI", "NO"];
const BOOLEANS: [Field; 5] =
    [Field::Internet, Field::Confidential, Field::Verified, Field::Rentable, Field::Rented];
/// The most cards in one lease that a query can ask for.
pub(super) const MAX_COUNT: u32 = 1024;

fn decimal(text: &str, scale: f64) -> Result<u64, String> {
    let number = text.parse::<f64>().ok().filter(|number| (0.0..1e15).contains(number));
    Ok((number.ok_or("write a number, such as 8 or 0.5")? * scale).round() as u64)
}

impl Field {
    /// Reads a value of a numeric field. `None` for any other field.
    pub(super) fn number(self, text: &str) -> Option<Result<u64, String>> {
        Some(match self {
            Self::Vram | Self::Ram | Self::Disk => parse_mib(text).map_err(|e| e.to_string()),
            Self::Price | Self::MinBid => {
                Usdc::parse_price(text).map(Usdc::micros).map_err(|error| error.to_string())
            }
            Self::Count | Self::Available | Self::Preempts => {
                text.parse().map_err(|_| "write a whole number".to_owned())
            }
            Self::Cpus | Self::Flops | Self::Bandwidth | Self::Network => decimal(text, 1000.0),
            Self::Reliability => decimal(text, 1000.0).and_then(|millis| {
                (millis <= 1000).then_some(millis).ok_or("write a number from 0 to 1".to_owned())
            }),
            Self::Duration => decimal(text, DAY_S),
            // No capability is below 100 as Vast.ai writes it, so 8.6 can only mean 860.
            Self::Capability => {
                decimal(text, 100.0).map(|it| if it < 10_000 { it } else { it / 100 })
            }
            Self::Cuda | Self::Driver => {
                version(text).ok_or_else(|| "write a version, such as 12.4".to_owned())
            }
            _ => return None,
        })
    }

    /// Reads a value of any other field.
    pub(super) fn choices(self, text: &str) -> Result<Vec<Literal>, String> {
        let lower = text.to_ascii_lowercase();
        let one = |read: Result<_, Invalid>| read.map(|it| vec![it]).map_err(|e| e.to_string());
        let word = match (self, &*lower) {
            (Self::Gpu, _) => return Ok(vec![Literal::Model(GpuName::wanted(text))]),
            (Self::Provider, _) => return one(text.parse().map(Literal::Key)),
            (Self::Offer, _) => return one(text.parse().map(Literal::Id)),
            (Self::Evidence, _) => return one(text.parse().map(Literal::Level)),
            (Self::Region, "eu" | "eea") => {
                let all = EU.iter().chain(EEA_BEYOND_EU.iter().filter(|_| lower == "eea"));
                return Ok(all.map(|code| Literal::Word((*code).to_owned())).collect());
            }
            (Self::Region, _) => return Err("the regions are EU and EEA".to_owned()),
            (Self::Country, "eu") => return Err("EU is not a country: write region=EU".to_owned()),
            (Self::Country, "uk") => return Err("the United Kingdom's code is GB".to_owned()),
            (Self::Country, code) if code != NONE => {
                let is_code = code.len() == 2 && code.bytes().all(|it| it.is_ascii_alphabetic());
                is_code.then_some(code).ok_or("a country is its two-letter code, such as DE")?
            }
            (_, is) if BOOLEANS.contains(&self) => match is {
                "true" | "yes" => "true",
                "false" | "no" => "false",
                _ => return Err("write true or false".to_owned()),
            },
            (Self::Type, "on-demand" | "on_demand" | "ondemand") => "on-demand",
            (Self::Type, "spot" | "bid" | "interruptible") => "spot",
            (Self::Type, "reserved") => "reserved",
            (Self::Type, _) => return Err("the types are on-demand, spot and reserved".to_owned()),
            (Self::Arch, "amd64") => "x86_64",
            (Self::Arch, "arm64") => "aarch64",
            (_, other) => other,
        };
        Ok(vec![Literal::Word(word.to_owned())])
    }
}

impl FieldRef {
    /// Rejects a minimum far beyond any hardware, which is likely a typo or in the wrong unit.
    pub(super) fn check_plausible(self, least: u64, is_exact: bool) -> Result<(), String> {
        let (most_of_one, unit) = match self.field {
            Field::Vram => (4 << 20, "; a bare number is in GB"),
            Field::Ram | Field::Disk => (1 << 30, "; a bare number is in GB"),
            Field::Count | Field::Available | Field::Preempts => (MAX_COUNT.into(), ""),
            Field::Cpus => (10_000_000, ""),
            Field::Price | Field::MinBid => (100_000_000_000, ""),
            Field::Capability => (9990, ""),
            Field::Cuda => (100_000_000, ""),
            Field::Duration => (36_500 * DAY_S as u64, "; it is in days"),
            Field::Flops | Field::Bandwidth | Field::Network => (1_000_000_000, ""),
            _ => return Ok(()),
        };
        if (self.field, least, is_exact) == (Field::Count, 0, true) {
            return Err("a lease has at least one card".to_owned());
        }
        let is_sane = least <= most_of_one * self.scale(8);
        is_sane.then_some(()).ok_or_else(|| format!("no offer comes near that{unit}"))
    }

    /// Formats a value in query syntax, paired with a sort key.
    pub(crate) fn show(self, value: FieldValue<'_>, count: u32) -> Vec<(u64, String)> {
        let words: Vec<String> = match value {
            FieldValue::Number(None) => vec!["unknown".to_owned()],
            FieldValue::Number(Some(number)) => {
                let number = number.saturating_mul(self.scale(count));
                return vec![(number, self.show_number(number))];
            }
            FieldValue::Word(word) => vec![word.to_owned()],
            FieldValue::Words(words) => words.iter().map(ToString::to_string).collect(),
            FieldValue::Model(label, _) => vec![label.to_string()],
            FieldValue::Id(id) => vec![id.to_string()],
            FieldValue::Key(key) => vec![key.to_string()],
            FieldValue::Levels(own, reached) => {
                let levels = Level::ALL.iter().filter(|level| (own..=reached).contains(level));
                return levels.map(|level| (*level as u64, level.to_string())).collect();
            }
        };
        words.into_iter().map(|word| (0, word)).collect()
    }

    fn show_number(self, number: u64) -> String {
        match self.field {
            Field::Vram | Field::Ram | Field::Disk => {
                format!("{}MB", number.saturating_mul(MIB) / 1_000_000)
            }
            Field::Price | Field::MinBid => Usdc::from_micros(number).to_string(),
            Field::Count | Field::Available | Field::Preempts | Field::Capability => {
                number.to_string()
            }
            Field::Duration if number == u64::MAX => "no end".to_owned(),
            Field::Duration => format!("{:.2}", number as f64 / DAY_S),
            Field::Cuda => format!("{}.{}", number / 1_000_000, number / 1000 % 1000),
            Field::Driver => {
                format!("{}.{}.{:02}", number / 1_000_000, number / 1000 % 1000, number % 1000)
            }
            _ => (number as f64 / 1000.0).to_string(),
        }
    }
}
