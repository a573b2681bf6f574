//! Defines a listing, which is one offer as a buyer sees it.

use gpumart_protocol::{
    Announcement, Details, Gap, Host, Level, Offer, OfferDetails, Outcomes, Signed, Usdc,
};
use serde::Serialize;
use utoipa::ToSchema;

use crate::{Basis, CHECKED_SCORE, LeaseType, Model, Rate, slice_share};

/// An offer's terms of sale, from the announcement's extension.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Sale {
    /// How it is sold.
    pub lease_type: LeaseType,
    /// How many of the available cards or slices are in spot leases, which would get notice first.
    pub preempts: u32,
    /// The minimum spot bid for this shape.
    pub min_bid: Option<Usdc>,
    /// For a reservation, the share of its price that is signed at once.
    pub booking_percent: u8,
    pub(crate) gap: Option<Gap>,
}

impl Sale {
    pub(crate) const PLAIN: Self = Self {
        lease_type: LeaseType::OnDemand,
        preempts: 0,
        min_bid: None,
        booking_percent: 0,
        gap: None,
    };
}

/// A reason to distrust an offer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, ToSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
pub enum Flag {
    /// A trusted verifier's newest audit of its host failed.
    #[strum(to_string = "failed audit")]
    FailedAudit,
    /// One of its host's chips has also been attested for another host.
    #[strum(to_string = "shared chip")]
    SharedChip,
}

/// How well an offer is verified, given a set of trusted verifiers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Standing {
    /// The evidence level. A flagged offer keeps only the level that it claims itself.
    pub level: Level,
    /// Its measured rate, in billions of int8 operations a second.
    pub gops: Option<u64>,
    /// The reason to distrust it, if any.
    pub flag: Option<Flag>,
    pub(crate) audits: Outcomes,
}

impl Standing {
    /// The standing of an offer with no verdict.
    pub fn of(offer: &Offer) -> Self {
        Self { level: offer.evidence.into(), gops: None, flag: None, audits: Outcomes::default() }
    }
}

/// One offer, with the signed announcement that it came from.
#[derive(Debug, Clone, Copy)]
pub struct Listing<'a> {
    /// The announcement.
    pub announcement: &'a Signed<Announcement>,
    /// One of its offers.
    pub offer: &'a Offer,
    /// How it is sold.
    pub sale: &'a Sale,
    /// The outcome of the trusted verifiers' verdicts.
    pub standing: Standing,
    /// The success rate of the buyer's leases and trusted audits, in thousandths, if there are any.
    pub reliability: Option<u16>,
    /// Whether its provider has answered a node's request for a quote.
    pub is_established: bool,
    /// How many of the ranking unit one hour of the offer yields.
    pub rate: Rate,
}

impl<'a> Listing<'a> {
    /// Creates an on-demand listing with no verdicts applied.
    pub fn new(announcement: &'a Signed<Announcement>, offer: &'a Offer) -> Self {
        let (sale, standing, rate) = (&Sale::PLAIN, Standing::of(offer), Rate::HOUR);
        Self { announcement, offer, sale, standing, reliability: None, is_established: false, rate }
    }

    /// The driver's details of the offer's cards.
    pub fn details(&self) -> Details {
        let OfferDetails(all) = self.announcement.addition().unwrap_or_default();
        all.into_iter().find(|(id, _)| *id == self.offer.id).map(|(_, it)| it).unwrap_or_default()
    }

    /// Returns each score's name, value in thousandths, and basis.
    pub fn scores(&self) -> Vec<(&'a str, u64, Basis)> {
        let (offer, model) = (self.offer, Model::claimed_by(&self.offer.gpu));
        let gflops = model.map(|it| slice_share(model, it.gflops, offer.slice.as_ref()));
        let own = offer.scores.iter().filter(|it| !it.name.eq_ignore_ascii_case(CHECKED_SCORE));
        let own = own.map(move |score| (&*score.name, score.millis, Basis::of(score, gflops)));
        own.chain(self.standing.gops.map(|gops| (CHECKED_SCORE, gops, Basis::Checked))).collect()
    }

    /// The host that the offer is on.
    pub fn host(&self) -> &'a Host {
        &self.announcement.host
    }

    /// What a GPU-hour, or a unit of the score that was ranked by, costs. It is rounded up.
    pub fn unit_cost(&self) -> Usdc {
        self.offer.price_per_hour.share(1000, self.rate.millis)
    }

    /// When a job on `count` cards must end, because a reservation needs some of them.
    pub fn reserved_from(&self, count: u32) -> Option<u64> {
        self.sale.gap.filter(|gap| count > gap.unreserved).map(|gap| gap.until)
    }

    /// The earlier of [`Self::reserved_from`] and the time when the host leaves the market.
    pub fn until(&self, count: u32) -> Option<u64> {
        self.host().available_until.into_iter().chain(self.reserved_from(count)).min()
    }
}
