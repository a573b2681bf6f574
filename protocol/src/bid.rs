//! Defines bids, with which a buyer asks the market for offers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    Addition, Invalid, Label, Message, MessageError, PeerKey, Signed, Usdc, require,
    signed::{check_lifetime, check_validity},
};

/// A request for matches. It reserves nothing and does not commit the buyer.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bid {
    /// In Unix seconds.
    pub issued_at: u64,
    /// In Unix seconds.
    pub expires_at: u64,
    /// The filter, in the market's query language, so that new fields need no new format.
    pub query: String,
    /// How many cards, on one host.
    pub count: u32,
    /// How long the host must stay.
    pub seconds: u64,
    /// The score to rank by, or none to rank per GPU-hour.
    pub per: Option<Label>,
    /// The most to pay for a GPU-hour, or for a unit of that score.
    pub limit: Option<Usdc>,
}

impl Bid {
    /// The maximum lifetime.
    pub const MAX_LIFETIME_S: u64 = 24 * 3600;

    /// Checks that the bid is valid at `now`.
    pub fn check_validity(&self, now: u64) -> Result<(), MessageError> {
        check_validity(self.issued_at, self.expires_at, now)
    }
}

impl Message for Bid {
    const KIND: u8 = 2;

    fn validate(&self) -> Result<(), Invalid> {
        check_lifetime(self.issued_at, self.expires_at, Self::MAX_LIFETIME_S)?;
        require(self.count > 0, || "it asks for no cards")
    }
}

/// How a bidder ranks matches. A peer that does not know this extension uses the defaults.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Preferences {
    /// A seed that shuffles equal offers, so that buyers do not all try the same one. Zero is off.
    pub spread: u64,
    /// Whether a declared score ranks equally with checked and data-sheet scores.
    pub allow_declared: bool,
    /// How the bidder's own leases went, with each provider.
    pub record: BTreeMap<PeerKey, Outcomes>,
    /// The bidder's own results for the score that it ranks by.
    pub measured: Vec<Measured>,
}

impl Addition for Preferences {
    type Of = Bid;
    const TAG: u16 = 6;
}

/// Counts of a provider's successful and failed leases or audits.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Outcomes {
    pub good: u8,
    pub bad: u8,
}

/// The buyer's own benchmark result for one kind of card or slice.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Measured {
    /// The model, as it is offered.
    pub gpu: Label,
    /// The MIG profile, or none for whole cards.
    pub slice: Option<Label>,
    /// Thousandths of a unit per hour of one card or slice.
    pub millis: u64,
}

/// What a [`Bid`] asks for, with its preferences.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the fields are a bid's")]
pub struct Want {
    pub query: String,
    pub count: u32,
    pub seconds: u64,
    pub per: Option<Label>,
    pub limit: Option<Usdc>,
    pub preferences: Preferences,
}

impl From<&Signed<Bid>> for Want {
    fn from(bid: &Signed<Bid>) -> Self {
        let Bid { query, count, seconds, per, limit, .. } = Bid::clone(bid);
        Self { query, count, seconds, per, limit, preferences: bid.addition().unwrap_or_default() }
    }
}

/// A bid that waits in the book until there is capacity. Like a [`Bid`], it commits nobody. A key
/// has one at a time, and a newer one with no `wants` cancels it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StandingBid {
    /// Of two bids by one key, the one with the higher number wins.
    pub sequence: u64,
    /// In Unix seconds.
    pub issued_at: u64,
    /// In Unix seconds.
    pub expires_at: u64,
    /// The alternatives, in order of preference.
    pub wants: Vec<Want>,
    /// The verifiers whose verdicts count.
    pub trust: Vec<PeerKey>,
}

impl StandingBid {
    /// The maximum lifetime. Bidders renew, so an abandoned bid soon expires.
    pub const MAX_LIFETIME_S: u64 = 600;
    /// The most wants, and the most verifiers.
    pub const MAX_LISTED: usize = 16;

    /// Checks that the bid is valid at `now`.
    pub fn check_validity(&self, now: u64) -> Result<(), MessageError> {
        check_validity(self.issued_at, self.expires_at, now)
    }
}

impl Message for StandingBid {
    const KIND: u8 = 6;

    fn validate(&self) -> Result<(), Invalid> {
        check_lifetime(self.issued_at, self.expires_at, Self::MAX_LIFETIME_S)?;
        require(self.wants.len().max(self.trust.len()) <= Self::MAX_LISTED, || {
            format!("it has more than {} wants or verifiers", Self::MAX_LISTED)
        })?;
        require(self.wants.iter().all(|want| want.count > 0), || "it asks for no cards")
    }
}
