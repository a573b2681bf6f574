//! Explains why no offer meets a demand, and finds the nearest offers.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use gpumart_protocol::{Paused, Usdc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    Book, Demand, Listing,
    query::{Condition, Field},
};

/// How many other values an explanation names.
const MAX_ALTERNATIVES: usize = 8;
const MAX_PAUSE_REASONS: usize = 3;

/// Why a demand matched nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Miss {
    /// The condition that removed the last offers, or none if the book has no offers.
    pub condition: Option<String>,
    /// How many offers met all conditions before it, up to [`Self::MAX_COUNTED`].
    pub offers: usize,
    /// The values that those offers have instead.
    pub instead: Vec<String>,
    /// The lowest limit that would match, if the limit was what failed.
    pub limit: Option<Usdc>,
    /// The reasons that providers give for pausing sales on running hosts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub paused: Vec<String>,
}

impl Miss {
    /// An explanation looks at no more offers than this, the best first.
    pub const MAX_COUNTED: usize = 1000;
    /// The most near misses that come with an explanation.
    pub const MAX_NEAREST: usize = 3;
}

/// One test that an offer must pass.
#[derive(Clone, Copy)]
enum DemandRule<'a> {
    Condition(&'a Condition),
    Count,
    Duration,
    Scored,
    Limit,
}

impl Demand {
    /// Lists the rules with `type` first, since it widens the search and the others narrow it.
    fn rules(&self) -> Vec<DemandRule<'_>> {
        let mut conditions = Vec::from_iter(&self.query.conditions);
        conditions.sort_by_key(|condition| condition.name.field != Field::Type);
        let others =
            [DemandRule::Count, DemandRule::Duration, DemandRule::Scored, DemandRule::Limit];
        conditions.into_iter().map(DemandRule::Condition).chain(others).collect()
    }

    /// A demand with only some of this one's rules.
    fn with<'a>(&self, rules: impl IntoIterator<Item = &'a DemandRule<'a>>) -> Self {
        let (trust, mut preferences) = (self.trust.clone(), self.preferences.clone());
        let measured = std::mem::take(&mut preferences.measured);
        let mut some = Self { trust, preferences, ..Self::default() };
        let mut conditions = Vec::new();
        for rule in rules {
            match *rule {
                DemandRule::Condition(condition) => conditions.push(condition),
                DemandRule::Count => some.count = self.count,
                DemandRule::Duration => some.seconds = self.seconds,
                DemandRule::Scored => {
                    (some.per, some.preferences.measured) = (self.per.clone(), measured.clone());
                }
                DemandRule::Limit => some.limit = self.limit,
            }
        }
        let fitted = conditions.into_iter().map(|it| it.for_count(self.count, some.count));
        some.query.conditions = fitted.collect();
        some
    }

    fn miss(&self, rule: DemandRule<'_>, left: &[Listing<'_>], now: u64) -> Miss {
        let cheapest = left.iter().map(Listing::unit_cost).min();
        let (condition, instead): (String, Vec<String>) = match rule {
            DemandRule::Condition(Condition { name, text, .. }) => {
                let values = left.iter().flat_map(|it| name.values(it, self.count, now));
                let mut values = Vec::from_iter(values.collect::<BTreeSet<_>>());
                if !matches!(name.field, Field::Price | Field::MinBid) {
                    values.reverse();
                }
                (text.clone(), values.into_iter().map(|(_, value)| value).collect())
            }
            DemandRule::Count => {
                let most = left.iter().map(|it| it.offer.max_count()).max().unwrap_or_default();
                (format!("{} cards in one lease", self.count), vec![format!("{most} at most")])
            }
            DemandRule::Duration => {
                (format!("a host that stays for {} s", self.seconds), Vec::new())
            }
            DemandRule::Scored => {
                let scores = left.iter().flat_map(|it| &it.offer.scores).map(|it| &*it.name);
                let mut names: BTreeSet<_> = scores.map(str::to_owned).collect();
                names.retain(|name| !name.eq_ignore_ascii_case(crate::CHECKED_SCORE));
                let per = self.per.as_deref().unwrap_or_default();
                (format!("a `{per}` score"), names.into_iter().collect())
            }
            DemandRule::Limit => {
                let (limit, unit) = (self.limit.unwrap_or_default(), self.per.as_deref());
                let instead = cheapest.iter().map(|cost| format!("{cost} at best")).collect();
                (format!("a price of {limit} or less per {}-hour", unit.unwrap_or("GPU")), instead)
            }
        };
        Miss {
            condition: Some(condition),
            offers: left.len(),
            instead: instead.into_iter().take(MAX_ALTERNATIVES).collect(),
            limit: cheapest.filter(|_| matches!(rule, DemandRule::Limit)),
            paused: Vec::new(),
        }
    }
}

impl Book {
    /// Why nothing meets `demand`, and the offers that come nearest. `None` if something does.
    pub fn explain(&self, demand: &Demand, now: u64) -> Option<(Miss, Vec<Listing<'_>>)> {
        // A `duration` can hold for the count that is asked for, and fail for one card.
        if !self.matches(demand, 1, now).is_empty() {
            return None;
        }
        let rules = demand.rules();
        let fails = |last: &usize| self.matches(&demand.with(&rules[..=*last]), 1, now).is_empty();
        let failed = (0..rules.len()).find(fails)?;
        let left = self.matches(&demand.with(&rules[..failed]), Miss::MAX_COUNTED, now);
        let paused = self.reasons_for_pausing(now);
        if left.is_empty() {
            return Some((Miss { paused, ..Miss::default() }, left));
        }
        let others = demand.with(rules[..failed].iter().chain(&rules[failed + 1..]));
        let mut nearest = self.matches(&others, Miss::MAX_NEAREST, now);
        if nearest.is_empty() {
            nearest.extend(left.iter().take(Miss::MAX_NEAREST));
        }
        Some((Miss { paused, ..demand.miss(rules[failed], &left, now) }, nearest))
    }

    /// Returns the reasons that paused hosts give, most common first.
    fn reasons_for_pausing(&self, now: u64) -> Vec<String> {
        let idle =
            self.announcements(None, now).take(Miss::MAX_COUNTED).filter(|it| it.offers.is_empty());
        let mut counts = BTreeMap::<String, usize>::new();
        for Paused(why) in idle.filter_map(|host| host.addition()) {
            *counts.entry(why.to_string()).or_default() += 1;
        }
        let mut counts = Vec::from_iter(counts);
        counts.sort_by_key(|(_, hosts)| Reverse(*hosts));
        counts.into_iter().take(MAX_PAUSE_REASONS).map(|(why, _)| why).collect()
    }
}
