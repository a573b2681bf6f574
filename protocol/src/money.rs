//! Exact amounts of USDC.
#![deny(clippy::arithmetic_side_effects, clippy::indexing_slicing, clippy::unwrap_used)]

use std::{fmt, iter::Sum, str::FromStr};

use crate::{printable, text_in_json};

const DECIMALS: usize = 6;
const ONE: u64 = 1_000_000;

/// An amount of USDC in whole millionths, the token's own unit. In JSON it is a decimal string.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Usdc(u64);

text_in_json!(Usdc(u64), |micros: u64| Usdc::checked(micros.into()));

impl Usdc {
    /// Nothing.
    pub const ZERO: Self = Self(0);
    /// A trillion USDC: more than exists, and small enough for SQLite's signed integers.
    pub const MAX: Self = Self(1_000_000_000_000_000_000);

    /// An amount in millionths, capped at [`Self::MAX`].
    pub const fn from_micros(micros: u64) -> Self {
        if micros > Self::MAX.0 { Self::MAX } else { Self(micros) }
    }

    /// An amount in millionths, or `None` past [`Self::MAX`].
    pub fn checked(micros: u128) -> Option<Self> {
        u64::try_from(micros).ok().map(Self).filter(|amount| *amount <= Self::MAX)
    }

    /// Reads an hourly price, with or without `/h` after it.
    pub fn parse_price(text: &str) -> Result<Self, AmountError> {
        let per_hour = text.rsplit_once('/').filter(|(_, unit)| {
            ["h", "hr", "hour"].iter().any(|hour| unit.trim().eq_ignore_ascii_case(hour))
        });
        per_hour.map_or(text, |(amount, _)| amount).parse()
    }

    /// The amount in millionths.
    pub const fn micros(self) -> u64 {
        self.0
    }

    /// The sum, capped at [`Self::MAX`], which no budget or balance reaches.
    #[must_use]
    pub const fn saturating_add(self, other: Self) -> Self {
        Self::from_micros(self.0.saturating_add(other.0))
    }

    /// The difference, or zero.
    #[must_use]
    pub const fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }

    /// `self × parts ÷ whole`, rounded up. An overflow or a `whole` of zero gives [`Self::MAX`].
    #[must_use]
    pub fn share(self, parts: u64, whole: u64) -> Self {
        let product = u128::from(self.0).saturating_mul(parts.into());
        let quotient = (whole > 0).then(|| product.div_ceil(whole.into()));
        quotient.and_then(Self::checked).unwrap_or(Self::MAX)
    }
}

impl Sum for Usdc {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::ZERO, Self::saturating_add)
    }
}

impl From<Usdc> for u128 {
    fn from(amount: Usdc) -> Self {
        amount.0.into()
    }
}

impl fmt::Display for Usdc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fraction = format!("{:06}", self.0 % ONE);
        f.pad(&format!("{}.{:0<2}", self.0 / ONE, fraction.trim_end_matches('0')))
    }
}

impl fmt::Debug for Usdc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} USDC")
    }
}

/// Why a text is not an amount.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("`{}` is not an amount of USDC: {why}", printable(text))]
pub struct AmountError {
    text: String,
    why: &'static str,
}

impl FromStr for Usdc {
    type Err = AmountError;

    /// Reads `1.50`, `$1.50`, `1.50 USDC` and `1,50`.
    fn from_str(text: &str) -> Result<Self, AmountError> {
        let refuse = |why| AmountError { text: text.to_owned(), why };
        let lower = text.to_ascii_lowercase();
        let number = lower.trim().trim_end_matches("usdc").trim_start_matches('$').trim();
        if number.starts_with('-') {
            return Err(refuse("it cannot be negative"));
        }
        let (whole, fraction) = number.split_once(['.', ',']).unwrap_or((number, ""));
        let digits = format!("{whole}{fraction}");
        if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(refuse("write a decimal number, such as 2.10"));
        }
        if number.contains(',') && fraction.len() == 3 && !whole.trim_matches('0').is_empty() {
            return Err(refuse("its comma is ambiguous; use a decimal point and no commas"));
        }
        let fraction = fraction.trim_end_matches('0');
        if fraction.len() > DECIMALS {
            return Err(refuse("USDC has six decimal places"));
        }
        let micros = format!("{whole}{fraction:0<DECIMALS$}").parse().ok();
        micros.and_then(Self::checked).ok_or_else(|| refuse("it is too large"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn reads_amounts_as_people_type_them() {
        for text in ["1.5", "1.50", "$1.50", " 1.50 USDC", "1,50", "01.500000000"] {
            assert_eq!(text.parse(), Ok(Usdc(1_500_000)), "{text}");
        }
        assert_eq!(".000001".parse(), Ok(Usdc(1)));
        assert_eq!("0,125".parse(), Ok(Usdc(125_000)));
        assert_eq!("7".parse(), Ok(Usdc(7_000_000)));
    }

    #[test]
    fn names_what_is_wrong_with_an_amount() {
        for (text, why) in [
            ("abc", "decimal number"),
            ("", "decimal number"),
            ("1e3", "decimal number"),
            ("+1", "decimal number"),
            ("1.2.3", "decimal number"),
            ("-1", "negative"),
            ("1,500", "ambiguous"),
            ("0.0000001", "six decimal places"),
            ("1000000000001", "too large"),
        ] {
            let error = text.parse::<Usdc>().unwrap_err().to_string();
            assert!(error.contains(why), "{error}");
        }
    }

    #[test]
    fn shows_cents_at_least_and_millionths_at_most() {
        let shown = [0, 300_000, 10_001, 12_000_000].map(|micros| Usdc(micros).to_string());
        assert_eq!(shown, ["0.00", "0.30", "0.010001", "12.00"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn json_keeps_every_millionth(micros in 0..=Usdc::MAX.0) {
            let json = serde_json::to_string(&Usdc(micros)).unwrap();
            prop_assert_eq!(serde_json::from_str::<Usdc>(&json).unwrap(), Usdc(micros));
        }
    }
}
