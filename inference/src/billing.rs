//! What a seller bills for a call, and how a buyer checks that.

use gpumart_protocol::Usage;

use crate::{Answer, Call, Counter};

/// A model can spell a text in more tokens than its tokenizer would, and a seller with no
/// tokenizer bills those. So a buyer allows this many more in a hundred, and a few beyond that.
const SLACK_PERCENT: u64 = 4;
const SLACK_TOKENS: u64 = 24;
/// A buyer's count of a prompt may be this many in a hundred below the seller's.
const INPUT_SLACK_PERCENT: u64 = 3;
/// An estimate from characters is between a half and four times the true count.
const MOST_PER_ESTIMATED: u64 = 2;
const ESTIMATED_PER_TOKEN: u64 = 4;
/// This much of a short chat's estimate may stand for a template that adds next to nothing.
const TEMPLATE_TOKENS: u64 = 64;

/// A seller's terms for one call.
#[derive(Debug, Clone, Copy)]
pub struct Biller {
    /// The most that it bills.
    pub ceiling: Usage,
    /// Its own count of the prompts.
    counted_input: u64,
    /// Whether the buyer has no tokenizer, and so can check a bill only against an estimate.
    is_estimated: bool,
}

impl Biller {
    /// The terms for a caller that counts nothing.
    pub fn unchecked(counter: &Counter, counted_input: u64, output: u64) -> Self {
        let input = counted_input * if counter.is_exact() { 1 } else { MOST_PER_ESTIMATED };
        Self { ceiling: Usage { input, cached: 0, output }, counted_input, is_estimated: false }
    }

    /// The terms for a buyer that states a `ceiling`, unless that is too low for the call.
    pub fn checked(
        self,
        (counter, call): (&Counter, &Call),
        ceiling: Usage,
        is_estimated: bool,
    ) -> Option<Self> {
        let least = match (is_estimated, counter.is_exact()) {
            (true, true) => Counter::default().input(call).tokens,
            (false, false) => {
                self.counted_input.saturating_sub(TEMPLATE_TOKENS) / ESTIMATED_PER_TOKEN
            }
            _ => self.counted_input,
        };
        let is_enough = ceiling.input >= least - least * INPUT_SLACK_PERCENT / 100
            && ceiling.output >= self.ceiling.output;
        is_enough.then_some(Self { ceiling: Usage { cached: 0, ..ceiling }, is_estimated, ..self })
    }

    /// The bill for what has come of an answer: the least of the server's figures, the seller's
    /// own count, and what the buyer can count. A prompt is billed once its answer has begun.
    pub fn bill(&self, counter: &Counter, call: &Call, answer: &Answer) -> Usage {
        if !answer.has_begun {
            return Usage::default();
        }
        let shown = Usage { input: self.counted_input, cached: 0, output: counter.shown(answer) };
        let mut usage = match answer.stated.filter(|_| answer.is_done) {
            Some(stated) if counter.is_exact() => {
                let usage = stated.at_most(Usage {
                    output: shown.output + counter.hidden(call, answer),
                    ..shown
                });
                // For several answers to one call, llama.cpp states the usage of only one.
                if call.choices > 1 {
                    Usage { input: shown.input, output: usage.output.max(shown.output), ..usage }
                } else {
                    usage
                }
            }
            // No buyer can count reasoning that it is not shown.
            Some(stated) if answer.outputs.values().all(|it| it.reasoning.is_empty()) => {
                Usage { output: stated.output.saturating_sub(answer.stated_reasoning), ..stated }
            }
            Some(stated) => stated,
            None if counter.is_exact() => shown,
            None => {
                Usage { output: answer.pieces.max(shown.output / ESTIMATED_PER_TOKEN), ..shown }
            }
        };
        if self.is_estimated {
            usage.output = usage.output.min(Counter::default().output(call, answer));
        }
        usage.at_most(self.ceiling)
    }
}

/// A bill that is above what the buyer has counted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("it billed {billed} {kind} tokens, where {counted} were counted")]
pub struct Inflated {
    kind: &'static str,
    billed: u64,
    counted: u64,
}

/// A buyer's running comparison of one seller's bills with its own counts.
#[derive(Debug, Clone, Copy, Default)]
pub struct BillCheck {
    billed: u64,
    counted: u64,
    /// By how many hundredths of a token the bills are above what is allowed. It never goes below
    /// zero, so that a long honest record buys no room to inflate.
    excess: u64,
}

impl BillCheck {
    /// Adds a call.
    pub fn add(&mut self, billed: Usage, counted: Usage) -> Result<(), Inflated> {
        if billed.input > counted.input {
            return Err(Inflated { kind: "input", billed: billed.input, counted: counted.input });
        }
        let allowed = counted.output.saturating_mul(100 + SLACK_PERCENT);
        *self = match self
            .excess
            .saturating_add(billed.output.saturating_mul(100))
            .saturating_sub(allowed)
        {
            0 => Self::default(),
            excess => Self {
                billed: self.billed.saturating_add(billed.output),
                counted: self.counted + counted.output,
                excess,
            },
        };
        let inflated = Inflated { kind: "output", billed: self.billed, counted: self.counted };
        if self.excess > SLACK_TOKENS * 100 { Err(inflated) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Route;

    fn usage(input: u64, output: u64) -> Usage {
        Usage { input, cached: 0, output }
    }

    #[test]
    fn a_tenth_too_much_is_caught_within_500_tokens_even_after_an_honest_million() {
        let mut check = BillCheck::default();
        (0..10_000).for_each(|_| check.add(usage(9, 100), usage(9, 100)).unwrap());
        let passed = (0..100).take_while(|_| check.add(usage(9, 55), usage(9, 50)).is_ok()).count();
        assert_eq!(passed, 8);
        let why = BillCheck::default().add(usage(11, 0), usage(10, 0)).unwrap_err();
        assert_eq!(why.to_string(), "it billed 11 input tokens, where 10 were counted");
    }

    #[test]
    fn a_few_tokens_more_now_and_then_are_no_inflation() {
        let mut check = BillCheck::default();
        for call in 0..10_000 {
            check.add(usage(9, 100 + [0, 0, 1, 0, 15][call % 5]), usage(9, 100)).unwrap();
        }
    }

    #[test]
    fn no_field_of_a_message_goes_uncounted() {
        let read = |more: &str| {
            Call::read(
                Route::Chat,
                format!(r#"{{"model": "m", "messages": [{{"role": "assistant"{more}}}]}}"#)
                    .as_bytes(),
            )
        };
        let tokens = |more: &str| Counter::default().input(&read(more).unwrap()).tokens;
        let long = "abc".repeat(1000);
        for more in [
            format!(r#", "tool_calls": [{{"\u0066unction": "{long}"}}]"#),
            format!(r#", "reasoning_content": "{long}""#),
        ] {
            assert!(tokens(&more) > tokens("") + 1000);
        }
        assert_eq!(read(r#", "x": 1e999"#).unwrap_err().code, "invalid_value");
    }

    #[test]
    fn a_stream_is_whole_only_if_it_ended_well_and_only_text_that_a_client_shows_counts() {
        let call = Call::read(
            Route::Chat,
            br#"{"model": "m", "messages": [{"role": "user"}], "stream": true}"#,
        )
        .unwrap();
        let ended = |rest: &str| {
            let mut answer = Answer::to(&call);
            answer.read_stream(
                format!(
                    "data: {}\r\n\r\n{rest}",
                    json!({"choices": [{"delta": {"content": "abc"}, "text": "padding"}]})
                )
                .as_bytes(),
            );
            answer.end_stream();
            (answer.is_done, Counter::default().shown(&answer))
        };
        assert_eq!(ended("data: {\"choices\": [{\"finish_reason\": \"length\"}]}\n\n"), (true, 1));
        assert_eq!([ended(""), ended("error: {}\n\ndata: [DONE]\n\n")], [(false, 1); 2]);
    }

    #[test]
    fn with_no_tokenizer_reasoning_is_billed_only_if_it_is_shown() {
        let call =
            Call::read(Route::Chat, br#"{"model": "m", "messages": [{"role": "user"}]}"#).unwrap();
        let billed = |reasoning: &str| {
            let (counter, mut answer) = (Counter::default(), Answer::to(&call));
            let event = json!({
                "choices": [{"delta": {"content": "Yes", "reasoning": reasoning}}],
                "usage": {"prompt_tokens": 5, "completion_tokens": 61, "completion_tokens_details": {"reasoning_tokens": 60}},
            });
            answer.read_stream(format!("data: {event}\n\ndata: [DONE]\n\n").as_bytes());
            Biller::unchecked(&counter, 4, 100).bill(&counter, &call, &answer)
        };
        assert_eq!([billed(""), billed("Hm")], [usage(5, 1), usage(5, 61)]);
    }

    #[test]
    fn with_no_tokenizer_a_cut_stream_costs_a_token_for_each_event() {
        let body = json!({"model": "m", "prompt": "abcdef", "stream": true}).to_string();
        let (call, counter) =
            (Call::read(Route::Completions, body.as_bytes()).unwrap(), Counter::default());
        let (biller, mut answer) = (Biller::unchecked(&counter, 4, 100), Answer::to(&call));
        assert_eq!(biller.bill(&counter, &call, &answer), usage(0, 0));
        answer.read_stream(
            "data: {\"choices\":[{\"text\":\" wonderful\"}]}\n\n".repeat(7).as_bytes(),
        );
        assert_eq!(biller.bill(&counter, &call, &answer), usage(4, 7));

        answer.read_stream(b"data: {\"usage\":{\"prompt_tokens\":5,\"completion_tokens\":900}}\n\ndata: [DONE]\n\n");
        assert_eq!(biller.bill(&counter, &call, &answer), usage(5, 100));
        let checked = |ceiling| biller.checked((&counter, &call), ceiling, true);
        assert_eq!(checked(usage(4, 100)).unwrap().bill(&counter, &call, &answer), usage(4, 24));
        assert!(checked(usage(3, 100)).is_none() && checked(usage(4, 99)).is_none());
    }
}
