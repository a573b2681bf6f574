//! Chooses the seller for a call, by its price and by what this buyer has measured of it.

use std::collections::VecDeque;

use serde::Deserialize;

/// A seller that was slow is tried again once its samples are this old.
const SAMPLE_LIFETIME_S: u64 = 300;
const MAX_SAMPLES: usize = 200;
/// A shorter answer says nothing of a seller's speed. One that is not streamed says when it began.
const SHORT_ANSWER_TOKENS: u64 = 32;
/// Sellers are compared by the time of an answer this long.
const USUAL_ANSWER_TOKENS: f64 = 256.0;

#[derive(Debug, Default)]
struct Samples(VecDeque<(u64, f64)>);

impl Samples {
    fn add(&mut self, value: f64, now: u64) {
        if self.0.len() == MAX_SAMPLES {
            self.0.pop_front();
        }
        self.0.push_back((now, value));
    }

    fn quantile(&self, share: f64, now: u64) -> Option<f64> {
        let mut recent = Vec::from_iter(
            self.0.iter().filter(|it| now < it.0 + SAMPLE_LIFETIME_S).map(|it| it.1),
        );
        let at = ((recent.len() as f64 * share).ceil() as usize).checked_sub(1)?;
        Some(*recent.select_nth_unstable_by(at, f64::total_cmp).1)
    }
}

/// A seller's recent times.
#[derive(Debug, Default)]
pub struct Speed {
    first_token_s: Samples,
    token_s: Samples,
}

impl Speed {
    /// Notes an answer of `tokens` that took `whole_s`. Only a stream shows when it began.
    pub fn note(&mut self, first_token_s: Option<f64>, whole_s: f64, tokens: u64, now: u64) {
        let is_short = tokens <= SHORT_ANSWER_TOKENS;
        if let Some(seconds) = first_token_s.or(is_short.then_some(whole_s)) {
            self.first_token_s.add(seconds, now);
        }
        if !is_short {
            self.token_s.add((whole_s - first_token_s.unwrap_or(0.0)) / tokens as f64, now);
        }
    }

    /// Its times now, for a choice.
    pub fn times(&self, now: u64) -> Times {
        Times {
            p95_s: self.first_token_s.quantile(0.95, now),
            token_s: self.token_s.quantile(0.5, now),
        }
    }
}

/// What has been measured of a seller lately.
#[derive(Debug, Clone, Copy, Default)]
pub struct Times {
    /// The time within which 95% of its answers began.
    pub p95_s: Option<f64>,
    /// The median time from one token to the next.
    pub token_s: Option<f64>,
}

/// What a caller puts first, in OpenRouter's words.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Sort {
    Price,
    Latency,
    Throughput,
}

/// Gives each seller, with its cost and its times, a score. The lowest is the best.
///
/// Unless a caller says otherwise, one that takes twice as long must be a fifth cheaper. What has
/// not been measured counts as the best that has, so that a new seller gets its turn.
pub fn scores(sellers: &[(f64, Times)], sort: Option<Sort>) -> Vec<f64> {
    let best = |of: fn(&Times) -> Option<f64>| {
        sellers.iter().filter_map(|it| of(&it.1)).reduce(f64::min).unwrap_or(0.0)
    };
    let (best_p95_s, best_token_s) = (best(|it| it.p95_s), best(|it| it.token_s));
    let score = |(cost, times): &(f64, Times)| match sort {
        Some(Sort::Price) => *cost,
        Some(Sort::Latency) => times.p95_s.unwrap_or(0.0),
        Some(Sort::Throughput) => times.token_s.unwrap_or(0.0),
        None => {
            let whole_s = times.p95_s.unwrap_or(best_p95_s)
                + USUAL_ANSWER_TOKENS * times.token_s.unwrap_or(best_token_s);
            // Differences far below a second are noise.
            cost * (whole_s + 0.25).cbrt()
        }
    };
    sellers.iter().map(score).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_seller_must_be_cheap_enough_and_is_tried_again_later() {
        let [mut slow, mut fast] = [(); 2].map(|()| Speed::default());
        for call in 0..100 {
            slow.note(Some(if call < 6 { 9.0 } else { 0.5 }), 9.0 + 2.0, 100, 0);
            fast.note(Some(0.5), 2.5, 100, 0);
        }
        assert_eq!((slow.times(0).p95_s, fast.times(0).token_s), (Some(9.0), Some(0.02)));
        let takes_slow = |cost, sort, now| {
            let scores = scores(&[(cost, slow.times(now)), (1.0, fast.times(now))], sort);
            scores[0] < scores[1]
        };
        assert!(
            !takes_slow(0.9, None, 0) && takes_slow(0.5, None, 0) && takes_slow(0.9, None, 300)
        );
        assert!(takes_slow(0.9, Some(Sort::Price), 0) && !takes_slow(0.1, Some(Sort::Latency), 0));
    }
}
