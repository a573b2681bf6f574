//! Defines the extensions that report a host's card use and recent sales. They are informational:
//! nothing checks them, and no buyer's choice depends on them.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Addition, Announcement, Label, Usdc};

/// The use of each of a host's cards.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout(pub Vec<CardUse>);

impl Addition for Layout {
    type Of = Announcement;
    const TAG: u16 = 9;
}

/// A card's use. Any memory slice that no part covers is free.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct CardUse {
    /// Its model.
    pub gpu: Label,
    /// The MIG profile, if this device is a slice that a cluster has made and not a whole card.
    pub slice: Option<Label>,
    /// Its number of memory slices, or 1 if it is sold undivided.
    pub size: u8,
    /// The parts that are not free.
    pub parts: Vec<Part>,
}

impl CardUse {
    /// How many of its memory slices are in a state.
    pub fn size_in(&self, state: PartState) -> u64 {
        self.parts.iter().filter(|it| it.state == state).map(|it| u64::from(it.size)).sum()
    }
}

/// Some of a card's memory slices.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Part {
    /// The first memory slice.
    pub start: u8,
    /// The number of memory slices.
    pub size: u8,
    /// The MIG profile that a lease has made of them.
    pub slice: Option<Label>,
    /// Why they are not free.
    pub state: PartState,
}

/// Why a part is not free.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum PartState {
    /// A lease has it.
    Leased,
    /// It is not for sale now.
    Withheld,
}

/// A host's latest leases that have ended, oldest first.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trades(pub Vec<Trade>);

impl Trades {
    /// The most that count in one announcement.
    pub const MAX: usize = 8;
}

impl Addition for Trades {
    type Of = Announcement;
    const TAG: u16 = 10;
}

/// A lease that has run. It names neither its buyer nor its channel.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trade {
    /// When it ended, in Unix milliseconds. Unique among one provider's trades.
    pub at_ms: u64,
    /// The model.
    pub gpu: Label,
    /// The MIG profile, or none for whole cards.
    pub slice: Option<Label>,
    /// How many cards.
    pub count: u32,
    /// `on-demand`, `spot` or `reserved`.
    pub lease_type: Label,
    /// For one card or one slice.
    pub price_per_hour: Usdc,
    /// The metered time.
    pub seconds: u64,
}

/// Marks a host whose cards are simulated, which its offers cannot say while it has none.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Simulated;

impl Addition for Simulated {
    type Of = Announcement;
    const TAG: u16 = 19;
}

/// The provider's reason for pausing sales on a running host.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Paused(pub Label);

impl Addition for Paused {
    type Of = Announcement;
    const TAG: u16 = 11;
}
