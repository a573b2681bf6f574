//! Defines the extensions for spot leases and reservations.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Addition, Announcement, Offer, OfferId, Tariff, Usdc};

/// What a host sells beside its on-demand offers. A shape has the same id in each.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sales {
    /// For each shape, what the floor price buys, and then what each higher bid would buy.
    pub spot: Vec<SpotOffer>,
    /// Each shape at its reservation price, with the host's full count. A quote says whether a
    /// given time is free.
    pub reserved: Vec<Offer>,
    /// The share of a reservation's price that is signed when it is made.
    pub booking_percent: u8,
    /// The on-demand offers that a reservation will cut short.
    pub gaps: Vec<Gap>,
}

impl Addition for Sales {
    type Of = Announcement;
    const TAG: u16 = 3;
}

impl Sales {
    /// A dishonest provider can keep the booking fee, so it may ask no more than this.
    pub const MAX_BOOKING_PERCENT: u8 = 25;
    /// How long a spot job runs on once it has been pre-empted.
    pub const NOTICE_S: u64 = 30;
    /// The empty file that appears in its work folder when that time begins.
    pub const NOTICE_FILE: &str = ".gpumart-preempted";
}

/// What a spot bid at one price would get.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SpotOffer {
    /// The offer, priced at the lowest bid that can take all that is `available`.
    pub offer: Offer,
    /// How many of those are now in spot leases with lower bids.
    pub preempts: u32,
}

/// An upcoming reservation on some of an offer's available cards.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gap {
    /// The offer.
    pub offer: OfferId,
    /// How many are not reserved.
    pub unreserved: u32,
    /// When a lease of more than `unreserved` must reach its job's time limit, in Unix seconds.
    pub until: u64,
}

/// The time of a reservation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Window {
    /// In Unix seconds.
    pub start: u64,
    /// Its length.
    pub seconds: u64,
}

impl Window {
    /// How far ahead a reservation can start.
    pub const HORIZON_S: u64 = 30 * 24 * 3600;

    /// When the reservation ends, in Unix seconds.
    pub fn end(&self) -> u64 {
        self.start.saturating_add(self.seconds)
    }

    /// Returns `term` with the booking fee as its minimum charge, so it counts toward the bill.
    pub fn tariff(&self, term: Tariff, booking_percent: u8) -> Tariff {
        let whole = Tariff { min_charge: Usdc::ZERO, ..term }.charge(self.seconds);
        Tariff { min_charge: whole.share(booking_percent.into(), 100).max(term.min_charge), ..term }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_booking_fee_is_its_share_of_the_term_and_at_least_the_minimum_charge() {
        let (price_per_hour, min_charge) = ("1.80".parse().unwrap(), Tariff::DEFAULT_MIN_CHARGE);
        let term = Tariff { price_per_hour, count: 2, min_charge };
        let fee = |seconds| Window { start: 0, seconds }.tariff(term, 10).min_charge.to_string();
        assert_eq!([fee(36_000), fee(10)], ["3.60", "0.01"]);
    }
}
