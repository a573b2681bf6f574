//! Defines what is said about tokens: a seller's offer, a call's usage and price, and an audit's finding.

#![deny(clippy::arithmetic_side_effects)]

use std::iter::Sum;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Addition, Announcement, Invalid, Label, Usdc, Verdict, require};

const MILLION: u128 = 1_000_000;

/// A number of tokens of each kind.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// Those of prompts, cached or not.
    pub input: u64,
    /// How many of `input` the server had cached.
    #[serde(default)]
    pub cached: u64,
    /// Those of answers.
    pub output: u64,
}

impl Usage {
    /// The sum of two.
    #[must_use]
    pub fn plus(self, other: Self) -> Self {
        Self {
            input: self.input.saturating_add(other.input),
            cached: self.cached.saturating_add(other.cached),
            output: self.output.saturating_add(other.output),
        }
    }

    /// No more input or output than `most` has.
    #[must_use]
    pub fn at_most(self, most: Self) -> Self {
        let input = self.input.min(most.input);
        Self { input, cached: self.cached.min(input), output: self.output.min(most.output) }
    }

    /// Input and output together.
    pub fn tokens(self) -> u64 {
        self.input.saturating_add(self.output)
    }
}

impl Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), Self::plus)
    }
}

/// USDC for a million tokens of each kind.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct TokenPrices {
    /// For a prompt's.
    pub input_price: Usdc,
    /// For those of a prompt that the server had cached.
    pub cached_input_price: Usdc,
    /// For an answer's.
    pub output_price: Usdc,
}

impl TokenPrices {
    /// A buyer cannot see what was cached, so saying so must never cost it more.
    pub fn validate(&self) -> Result<(), Invalid> {
        require(
            self.cached_input_price <= self.input_price,
            || "cached input cannot cost more than input",
        )
    }

    /// What `usage` costs, in millionths of a millionth of a USDC.
    pub fn picos(&self, usage: Usage) -> u128 {
        let cached = usage.cached.min(usage.input);
        let parts = [
            (self.input_price, usage.input.saturating_sub(cached)),
            (self.cached_input_price, cached),
            (self.output_price, usage.output),
        ];
        let cost = |(price, tokens): (Usdc, u64)| u128::from(price).saturating_mul(tokens.into());
        parts.map(cost).into_iter().fold(0, u128::saturating_add)
    }

    /// The same, rounded up to USDC's unit. A tab's calls are summed first, and rounded once.
    pub fn charge(&self, usage: Usage) -> Usdc {
        Usdc::checked(self.picos(usage).div_ceil(MILLION)).unwrap_or(Usdc::MAX)
    }

    /// The price of a million tokens in the mix that offers are ranked by: three in for each one out.
    pub fn blended(&self) -> Usdc {
        self.charge(Usage { input: 750_000, cached: 0, output: 250_000 })
    }

    /// The higher of the input and output prices.
    pub fn highest(&self) -> Usdc {
        self.input_price.max(self.output_price)
    }
}

/// A model whose tokens a host sells. Nothing here is checked: it is the seller's signed claim.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct TokenOffer {
    /// Its name, which is its id on Hugging Face if it is there.
    pub model: Label,
    /// Its commit, branch or tag.
    pub revision: Option<Label>,
    /// How its weights are stored, such as `bf16` or `q4_k_m`.
    pub quantization: Option<Label>,
    /// The most tokens of one prompt with its answer.
    pub context: u64,
    /// What its tokens cost.
    pub prices: TokenPrices,
    /// How many calls it answers at once.
    pub concurrency: u32,
    /// How many more it could take when it was announced.
    pub free: u32,
    /// Whether a stand-in answers, and no model.
    pub simulated: bool,
}

impl Addition for TokenOffer {
    type Of = Announcement;
    const TAG: u16 = 17;
}

impl TokenOffer {
    /// Checks the rules that the type cannot express.
    pub fn validate(&self) -> Result<(), Invalid> {
        self.prices.validate()?;
        require((2..=1 << 26).contains(&self.context), || "a context is 2 to 67,108,864 tokens")?;
        require((1..=4096).contains(&self.concurrency), || "a concurrency is 1 to 4096")
    }

    /// Whether its weights are stored in one of these ways. With none named, any will do.
    pub fn is_stored_as(&self, wanted: &[String]) -> bool {
        let is_own = |it: &String| {
            self.quantization.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(it))
        };
        wanted.is_empty() || wanted.iter().any(is_own)
    }

    /// Whether it is the model that `wanted` names: `NAME`, or `NAME@REVISION`, in any letter case.
    pub fn is(&self, wanted: &str) -> bool {
        let is_at = |(name, revision): (&str, &str)| {
            let is_same =
                |own: &str| own == revision || (revision.len() >= 7 && own.starts_with(revision));
            self.model.eq_ignore_ascii_case(name) && self.revision.as_deref().is_some_and(is_same)
        };
        self.model.eq_ignore_ascii_case(wanted) || wanted.rsplit_once('@').is_some_and(is_at)
    }
}

/// How a seller's log-probabilities compare with those of a reference.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ModelFinding {
    /// The model that it offered.
    pub model: Label,
    /// The revision that it offered.
    pub revision: Option<Label>,
    /// The quantization that it offered.
    pub quantization: Option<Label>,
    /// The mean difference, in millionths of a nat.
    pub distance_micros: u64,
    /// What that says of its weights: `same`, `8-bit`, `4-bit` or `other model`.
    pub weights: Label,
}

impl Addition for ModelFinding {
    type Of = Verdict;
    const TAG: u16 = 18;
}

impl ModelFinding {
    /// Whether it is about this offer.
    pub fn covers(&self, offer: &TokenOffer) -> bool {
        (&self.model, &self.revision, &self.quantization)
            == (&offer.model, &offer.revision, &offer.quantization)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_calls_are_summed_before_they_are_rounded() {
        let [input_price, cached_input_price, output_price] =
            ["0.10", "0.01", "0.40"].map(|it| it.parse().unwrap());
        let prices = TokenPrices { input_price, cached_input_price, output_price };
        let call = Usage { input: 13, cached: 10, output: 2 };
        assert_eq!(prices.picos(call), 1_200_000);
        assert_eq!(prices.charge(call).micros(), 2);
        assert_eq!(prices.charge([call; 1000].into_iter().sum()).micros(), 1200);
        assert_eq!(prices.blended().to_string(), "0.175");
        let absurd = Usage { input: u64::MAX, cached: u64::MAX, output: u64::MAX };
        assert_eq!(prices.charge(absurd.plus(absurd)), Usdc::MAX);
    }
}
