//! What a buyer asks the market for.

use serde::{Deserialize, Serialize};

use crate::{
    Invalid, Label, Message, MessageError, Usdc, require,
    signed::{check_life, limit_life},
};

/// A request for matches. It holds nothing and promises nothing.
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
    /// The longest life.
    pub const MAX_LIFE_S: u64 = 24 * 3600;

    /// Checks that the bid holds at `now`.
    pub fn check_life(&self, now: u64) -> Result<(), MessageError> {
        check_life(self.issued_at, self.expires_at, now)
    }
}

impl Message for Bid {
    const KIND: u8 = 2;

    fn validate(&self) -> Result<(), Invalid> {
        limit_life(self.issued_at, self.expires_at, Self::MAX_LIFE_S)?;
        require(self.count > 0, || "it asks for no cards".to_owned())
    }
}
