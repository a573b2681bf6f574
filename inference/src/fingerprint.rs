//! Tells a server's weights by their log-probabilities, beside those of a reference.
//!
//! Both answer the same random prompts with one token. The prompts are new for each audit, so a
//! seller cannot learn the answers. `docs/tokens.md` has the measurements behind the thresholds.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::size::Quantization;

/// How many prompts an audit sends.
pub const PROMPTS: usize = 32;
/// The reference's likeliest tokens are compared. More are asked for, since their order may differ.
const COMPARED: usize = 5;
const ASKED: usize = 10;
const OPENINGS: [&str; 8] = [
    "Write a sentence with",
    "Tell a story about",
    "What connects",
    "Name something like",
    "Translate into French:",
    "Write a program about",
    "Continue this list:",
    "Give a title to a poem on",
];
const WORDS: &str = "anchor autumn basket bridge candle circuit copper desert doctor engine \
    feather forest garden glacier hammer harbor island jacket kitchen ladder lantern market meadow \
    mirror mountain needle ocean orchard painter pepper planet puzzle rabbit river saddle school \
    shadow silver station thunder ticket tunnel valley village violin wallet window winter";

/// A random chat that asks for one token. `pick` gives a random number below its argument.
pub fn prompt(model: &str, mut pick: impl FnMut(usize) -> usize) -> Value {
    let words = Vec::from_iter(WORDS.split_whitespace());
    let some = Vec::from_iter((0..2 + pick(4)).map(|_| words[pick(words.len())])).join(", ");
    let asked = format!("{} {some} and {}", OPENINGS[pick(OPENINGS.len())], pick(10_000));
    json!({
        "model": model,
        // Templates differ in what they say when a chat has no system message.
        "messages": [{"role": "system", "content": "You are a helpful assistant."}, {"role": "user", "content": asked}],
        "max_tokens": 1,
        "temperature": 0,
        "logprobs": true,
        "top_logprobs": ASKED,
    })
}

/// The likeliest first tokens of an answer, with their log-probabilities.
#[derive(Debug, Clone)]
pub struct Logprobs(BTreeMap<String, f64>);

impl Logprobs {
    /// Reads them from the answer to a [`prompt`], if it has enough.
    pub fn read(answer: &Value) -> Option<Self> {
        #[derive(Deserialize)]
        struct Entry {
            token: String,
            logprob: f64,
        }
        let entries = Vec::<Entry>::deserialize(
            answer.pointer("/choices/0/logprobs/content/0/top_logprobs")?,
        )
        .ok()?;
        // Tokens that are parts of a character can have the same text, and the likeliest counts.
        let all = BTreeMap::from_iter(
            entries.into_iter().rev().map(|it| (it.token, it.logprob.clamp(-30.0, 0.0))),
        );
        (all.len() >= COMPARED).then_some(Self(all))
    }

    /// The mean difference from `other`, in nats. A token that it lacks counts as its least likely.
    pub fn distance(&self, other: &Self) -> f64 {
        let (mut own, least) =
            (Vec::from_iter(&self.0), other.0.values().copied().fold(0.0, f64::min));
        own.sort_by(|one, other| other.1.total_cmp(one.1));
        let gap = |(token, own): &(&String, &f64)| match other.0.get(*token) {
            Some(theirs) => (*own - theirs).abs(),
            None => (*own - least).max(MISSING_NATS),
        };
        own[..COMPARED].iter().map(gap).sum::<f64>() / COMPARED as f64
    }
}

/// A missing token differs by at least this, or made-up figures that are all alike would pass.
const MISSING_NATS: f64 = 1.5;

/// What a mean distance says of a seller's weights, beside the reference's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub enum Weights {
    /// They are the same.
    #[strum(to_string = "same")]
    Same,
    /// They differ as 8-bit weights do, or as other hardware may.
    #[strum(to_string = "8-bit")]
    EightBit,
    /// They differ as 4-bit weights do.
    #[strum(to_string = "4-bit")]
    FourBit,
    /// They differ by more.
    #[strum(to_string = "other model")]
    OtherModel,
}

impl Weights {
    /// The class of a mean distance.
    pub fn at(distance: f64) -> Self {
        match distance {
            ..0.03 => Self::Same,
            ..0.25 => Self::EightBit,
            ..1.2 => Self::FourBit,
            _ => Self::OtherModel,
        }
    }

    /// Whether they will do for an offer of this quantization. One that names none is held to the reference.
    pub fn will_do_as(self, quantization: Option<&str>) -> bool {
        let bits =
            quantization.and_then(|it| it.parse::<Quantization>().ok()).map(|it| it.usual_bits());
        self <= if bits.is_some_and(|it| it < 8.0) { Self::FourBit } else { Self::EightBit }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn logprobs(tokens: &str, first: f64, step: f64) -> Option<Logprobs> {
        let entry = |(at, token)| json!({"token": token, "logprob": first - at as f64 * step});
        let top = Vec::from_iter(tokens.chars().enumerate().map(entry));
        Logprobs::read(&json!({"choices": [{"logprobs": {"content": [{"top_logprobs": top}]}}]}))
    }

    #[test]
    fn made_up_figures_are_another_model_and_too_few_are_none() {
        let reference = logprobs("abcdefghij", -2.0, 0.25).unwrap();
        assert_eq!(reference.distance(&logprobs("abcdefghij", -2.5, 0.25).unwrap()), 0.5);
        let made_up = reference.distance(&logprobs("klmnopqrst", -2.5, 0.0).unwrap());
        assert_eq!(Weights::at(made_up), Weights::OtherModel);
        assert!(logprobs("abcd", -1.0, 1.0).is_none());
    }

    #[test]
    fn only_an_offer_of_few_bits_may_be_far_from_the_reference() {
        let passes = |distance| {
            [None, Some("bf16"), Some("q8_0"), Some("q4_k_m")]
                .map(|it| Weights::at(distance).will_do_as(it))
        };
        assert_eq!(passes(0.08), [true; 4]);
        assert_eq!(passes(0.7), [false, false, false, true]);
        assert_eq!(passes(1.6), [false; 4]);
    }
}
