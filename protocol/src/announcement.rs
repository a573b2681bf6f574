//! Defines the announcement, in which a provider describes one host and its offers.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    Addition, Address, Invalid, Label, Message, MessageError, OfferId, Tariff, Usdc, require,
    signed::{check_lifetime, check_validity},
};

const MAX_OFFERS: usize = 64;
const MAX_SCORES: usize = 16;

/// A host and its current offers. An announcement with no offers withdraws the earlier ones.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Announcement {
    /// Of two announcements for one host, the one with the higher number wins.
    pub sequence: u64,
    /// In Unix seconds.
    pub issued_at: u64,
    /// In Unix seconds.
    pub expires_at: u64,
    /// The host.
    pub host: Host,
    /// One offer for each shape that is available. The offers share the host's cards.
    pub offers: Vec<Offer>,
}

/// A provider's machine. Nothing here is checked: it is the provider's signed claim.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    /// A name that is unique among the provider's hosts.
    pub name: Label,
    /// The libp2p multiaddresses of its lease API.
    pub addresses: Vec<Label>,
    /// Whether it is reached through a relay.
    pub relayed: bool,
    /// Its CPU architecture, such as `x86_64`.
    pub arch: Label,
    /// Its GPU driver's version.
    pub driver: Option<Label>,
    /// The newest CUDA version that the driver supports.
    pub cuda: Option<Label>,
    /// An ISO 3166 code of two capitals.
    pub country: Option<Label>,
    /// Its network's speed.
    pub network_mbps: Option<u32>,
    /// Whether jobs reach the internet.
    pub internet: bool,
    /// The kinds of job that it runs, such as `wasm`.
    pub runtimes: Vec<Label>,
    /// When it leaves the market, in Unix seconds.
    pub available_until: Option<u64>,
    /// How long it keeps an ended lease's logs and files.
    pub keep_files_s: u64,
    /// The least that a lease costs.
    pub min_charge: Usdc,
    /// Who is paid.
    pub pay_to: Address,
}

/// Whole cards of one model, or MIG slices of one profile. Sizes and price are for one of them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    /// An id that stays the same across announcements.
    pub id: OfferId,
    /// Such as `nvidia`.
    pub vendor: Label,
    /// The model with its variant, such as `H100 SXM`.
    pub gpu: Label,
    /// The MIG profile, such as `1g.10gb`, or none for whole cards.
    pub slice: Option<Label>,
    /// GPU memory.
    pub vram_mib: u64,
    /// How many are free.
    pub available: u32,
    /// Its share of the host's processors, in thousandths of one.
    pub cpu_millis: u32,
    /// Its share of the host's memory.
    pub ram_mib: u64,
    /// Its share of the host's disk.
    pub disk_mib: u64,
    /// What links the cards, such as `nvlink`.
    pub interconnect: Option<Label>,
    /// Benchmark results.
    pub scores: Vec<Score>,
    /// What an hour costs.
    pub price_per_hour: Usdc,
    /// The evidence that the hardware exists.
    pub evidence: Evidence,
}

/// A benchmark result. An hour of a card that scores 200 is 200 units.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Score {
    /// Such as `tflops`.
    pub name: Label,
    /// The result in thousandths, above zero.
    pub millis: u64,
    /// Where the figure comes from.
    pub basis: ScoreBasis,
}

/// Where a provider says that a score comes from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ScoreBasis {
    /// The provider's own claim.
    Declared,
    /// The maker's published figure.
    DataSheet,
}

/// The evidence that an offer can claim for its hardware. Higher levels need a verifier's verdict.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Evidence {
    /// The card is simulated.
    Simulated,
    /// Reported by NVML, and signed by the provider.
    Reported,
}

impl Announcement {
    /// The maximum lifetime, which bounds how long a dead host stays in a book.
    pub const MAX_LIFETIME_S: u64 = 600;

    /// Checks that the announcement is valid at `now`.
    pub fn check_validity(&self, now: u64) -> Result<(), MessageError> {
        check_validity(self.issued_at, self.expires_at, now)
    }
}

impl Host {
    /// The most addresses that a host may list, and so that a buyer dials.
    pub const MAX_ADDRESSES: usize = 16;
}

impl Offer {
    /// Checks the rules that hold for an offer wherever it is listed.
    pub fn validate(&self) -> Result<(), Invalid> {
        let Self { id, available, scores, .. } = self;
        require(*available > 0, || format!("offer {id} has nothing available"))?;
        let scored = scores.iter().all(|score| score.millis > 0);
        require(scored && scores.len() <= MAX_SCORES, || {
            format!("offer {id} has a score of zero, or more than {MAX_SCORES} scores")
        })
    }

    /// The most that one lease can take. Slices cannot talk to each other, so a lease gets one.
    pub fn max_count(&self) -> u32 {
        if self.slice.is_some() { self.available.min(1) } else { self.available }
    }

    /// The score of this name, in any letter case.
    #[inline]
    pub fn score(&self, name: &str) -> Option<&Score> {
        self.scores.iter().find(|it| *it.name == *name || it.name.eq_ignore_ascii_case(name))
    }

    /// The price of `count` of these on `host`.
    pub fn tariff(&self, host: &Host, count: u32) -> Tariff {
        Tariff { price_per_hour: self.price_per_hour, count, min_charge: host.min_charge }
    }
}

impl Message for Announcement {
    const KIND: u8 = 1;

    fn validate(&self) -> Result<(), Invalid> {
        let Self { host, offers, .. } = self;
        check_lifetime(self.issued_at, self.expires_at, Self::MAX_LIFETIME_S)?;
        require(host.addresses.len() <= Host::MAX_ADDRESSES, || {
            format!("it has more than {} addresses", Host::MAX_ADDRESSES)
        })?;
        require(host.min_charge <= Tariff::MAX_MIN_CHARGE, || {
            format!("its minimum charge of {} is over {}", host.min_charge, Tariff::MAX_MIN_CHARGE)
        })?;
        let is_code = |code: &str| code.len() == 2 && code.bytes().all(|c| c.is_ascii_uppercase());
        require(host.country.as_deref().is_none_or(is_code), || "its country is not two capitals")?;
        require(offers.len() <= MAX_OFFERS, || format!("it has more than {MAX_OFFERS} offers"))?;
        let mut ids = BTreeSet::new();
        offers.iter().try_for_each(|offer| {
            require(ids.insert(offer.id), || format!("it lists offer {} twice", offer.id))?;
            offer.validate()
        })
    }
}

/// Further details of the cards in each of a host's offers.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OfferDetails(pub Vec<(OfferId, Details)>);

impl Addition for OfferDetails {
    type Of = Announcement;
    const TAG: u16 = 2;
}

/// A card's details from its driver. A field is null if the driver does not report it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Details {
    /// Such as `9.0`.
    pub compute_capability: Option<Label>,
    /// The newest PCIe generation that the card and its slot share.
    pub pcie_generation: Option<u8>,
    /// The maximum number of PCIe lanes.
    pub pcie_lanes: Option<u8>,
    /// Whether its memory corrects errors.
    pub ecc: Option<bool>,
    /// Whether it is in confidential-compute mode.
    pub confidential: Option<bool>,
}
