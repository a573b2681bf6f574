//! Defines a listing, which is one offer as a buyer sees it, and its kind of hardware.

use std::fmt;

use gpumart_protocol::{
    Announcement, Details, Gap, Host, Label, Offer, OfferDetails, Signed, Usdc,
};
use serde::Serialize;
use utoipa::ToSchema;

use crate::{Model, Rate, Standing, name::GpuName};

/// How a listing is sold.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs)]
pub enum LeaseType {
    OnDemand,
    Spot,
    Reserved,
}

impl LeaseType {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::OnDemand => "on-demand",
            Self::Spot => "spot",
            Self::Reserved => "reserved",
        }
    }
}

impl fmt::Display for LeaseType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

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
        let (sale, standing) = (&Sale::PLAIN, Standing::of(offer));
        Self {
            announcement,
            offer,
            sale,
            standing,
            reliability: None,
            is_established: false,
            rate: Rate::HOUR,
        }
    }

    /// The driver's details of the offer's cards.
    pub fn details(&self) -> Details {
        let OfferDetails(all) = self.announcement.addition().unwrap_or_default();
        all.into_iter().find(|(id, _)| *id == self.offer.id).map(|(_, it)| it).unwrap_or_default()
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

/// The offer properties by which the index groups listings.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct OfferShape {
    pub(crate) lease_type: LeaseType,
    pub(crate) vram_mib: u64,
    pub(crate) gpu: Label,
    pub(crate) slice: Option<Label>,
    pub(crate) vendor: Label,
    capability: Option<Label>,
    pub(crate) confidential: bool,
}

impl OfferShape {
    pub(crate) fn of(offer: &Offer, lease_type: LeaseType, details: Option<&Details>) -> Self {
        Self {
            lease_type,
            vram_mib: offer.vram_mib,
            gpu: offer.gpu.clone(),
            slice: offer.slice.clone(),
            vendor: offer.vendor.clone(),
            capability: details.and_then(|it| it.compute_capability.clone()),
            confidential: details.is_some_and(|it| it.confidential == Some(true)),
        }
    }
}

/// A [`OfferShape`], with the values that are slow to derive from it.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct OfferKind {
    pub(crate) shape: OfferShape,
    pub(crate) name: GpuName,
    /// From the catalogue's data sheet.
    pub(crate) gflops: Option<u64>,
    pub(crate) memory_gbs: Option<u64>,
    /// As Vast.ai writes it: 860 for 8.6.
    pub(crate) capability: Option<u64>,
}

impl From<OfferShape> for OfferKind {
    fn from(shape: OfferShape) -> Self {
        let (model, slice) = (Model::claimed_by(&shape.gpu), shape.slice.as_ref());
        let reported = shape.capability.as_ref().and_then(|text| text.split_once('.'));
        let reported = reported.and_then(|(a, b)| a.parse().ok().zip(b.parse().ok()));
        let capability: Option<(u8, u8)> = reported.or(model.map(|model| model.capability));
        let mut name = GpuName::held(&shape.gpu);
        // Some models come in several sizes under one name.
        if slice.is_none() && !shape.gpu.to_ascii_lowercase().ends_with("gb") {
            name.add_memory(shape.vram_mib);
        }
        Self {
            name,
            gflops: model.map(|model| model.share(model.gflops, slice)),
            memory_gbs: model.map(|model| model.share(model.memory_gbs, slice)),
            capability: capability.map(|(a, b)| u64::from(a) * 100 + u64::from(b) * 10),
            shape,
        }
    }
}
