//! Parses and prices the units of work that a job reports.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Invalid, Label, Usdc};

/// Frames, tokens, images or whatever else a job counts, as the job and its provider report them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Units {
    /// How many it finished in this lease.
    pub count: u64,
    /// The unit's name.
    pub name: Label,
}

impl Units {
    /// The prefix of an output line that reports units, as in `gpumart-units: 120 frames`.
    pub const PREFIX: &str = "gpumart-units:";

    /// One unit's cost in USDC, rounded up to four significant digits. It can be under a millionth.
    pub fn cost_of_each(&self, total: Usdc) -> Option<String> {
        const PLACES: usize = 18;
        let scaled = u128::from(total) * 10u128.pow(PLACES as u32 - 6);
        let exact = (self.count > 0).then(|| scaled.div_ceil(self.count.into()))?;
        let step = 10u128.pow(exact.checked_ilog10().unwrap_or(0).saturating_sub(3));
        let digits = format!("{:0>1$}", exact.next_multiple_of(step), PLACES + 1);
        let (whole, fraction) = digits.split_at(digits.len() - PLACES);
        Some(format!("{whole}.{:0<2}", fraction.trim_end_matches('0')))
    }
}

impl FromStr for Units {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (count, name) = text.trim().split_once([' ', '\t']).unwrap_or((text.trim(), "units"));
        let count = count.parse().map_err(|_| Invalid("units are a whole number".to_owned()))?;
        Ok(Self { count, name: name.trim().to_lowercase().parse()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cost_of_a_unit_keeps_four_digits_however_small() {
        for (units, total, each) in [
            ("120 frames", "0.60", Some("0.005")),
            ("3", "10", Some("3.334")),
            ("70000000 tokens", "2.10", Some("0.00000003")),
            ("5 images", "0", Some("0.00")),
            ("0 images", "1", None),
        ] {
            let cost = units.parse::<Units>().unwrap().cost_of_each(total.parse().unwrap());
            assert_eq!(cost.as_deref(), each, "{units}");
        }
    }
}
