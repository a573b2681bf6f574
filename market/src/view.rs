//! Offers and verdicts as the API and the CLI show them.

use gpumart_protocol::{
    Details, Label, Level, OfferId, PeerKey, Signed, Usdc, Verdict, volume::Storage,
};
use serde::Serialize;
use utoipa::ToSchema;

use crate::{Basis, Flag, LeaseType, Listing};

/// An offer with its host. Sizes and prices are for one card or one slice.
#[derive(Debug, Clone, Serialize, ToSchema)]
#[allow(missing_docs, reason = "the fields are those of `Offer` and `Host`")]
pub struct OfferView {
    pub id: OfferId,
    pub provider: PeerKey,
    pub host: Label,
    pub gpu: Label,
    pub slice: Option<Label>,
    pub vram_mib: u64,
    pub available: u32,
    #[serde(rename = "type")]
    pub lease_type: LeaseType,
    /// How many of those available are in spot leases, which would first be given notice.
    pub preempts: u32,
    /// For a spot offer, the least bid.
    pub price_per_hour: Usdc,
    pub min_bid: Option<Usdc>,
    pub booking_percent: Option<u8>,
    /// The price of a GPU-hour, or of a unit of the score that was ranked by.
    pub unit_cost: Usdc,
    /// Where that score comes from.
    pub unit_basis: Option<Basis>,
    pub min_charge: Usdc,
    /// The price of its host's volumes, if it sells any.
    pub storage_per_gb_day: Option<Usdc>,
    pub reliability: Option<f64>,
    /// Whether a node has got through to its provider.
    pub reachable: bool,
    pub relayed: bool,
    pub country: Option<Label>,
    /// Its own word, or more if a trusted verdict says so.
    pub evidence: Level,
    pub flag: Option<Flag>,
    pub interconnect: Option<Label>,
    #[serde(flatten)]
    details: Details,
    pub ram_mib: u64,
    pub disk_mib: u64,
    pub cpu_millis: u32,
    pub runtimes: Vec<Label>,
    pub internet: bool,
    pub available_until: Option<u64>,
    scores: Vec<ScoreView>,
    /// The announcement that holds the offer, in base64.
    signed: String,
}

#[derive(Debug, Clone, Serialize, ToSchema)]
struct ScoreView {
    name: Label,
    value: f64,
    basis: Basis,
}

impl OfferView {
    /// Shows a listing that has matched.
    pub fn new(listing: Listing<'_>) -> Self {
        let (offer, host, sale) = (listing.offer.clone(), listing.host(), listing.sale);
        let is_reserved = sale.lease_type == LeaseType::Reserved;
        let score = |(name, millis, basis): (&str, u64, Basis)| ScoreView {
            name: Label::lossy(name),
            value: millis as f64 / 1000.0,
            basis,
        };
        Self {
            id: offer.id,
            provider: listing.announcement.signer(),
            host: host.name.clone(),
            gpu: offer.gpu,
            slice: offer.slice,
            vram_mib: offer.vram_mib,
            available: offer.available,
            price_per_hour: offer.price_per_hour,
            lease_type: sale.lease_type,
            preempts: sale.preempts,
            min_bid: sale.min_bid,
            booking_percent: is_reserved.then_some(sale.booking_percent),
            unit_cost: listing.unit_cost(),
            unit_basis: listing.rate.basis,
            reliability: listing.reliability.map(|millis| f64::from(millis) / 1000.0),
            reachable: listing.is_established,
            relayed: host.relayed,
            min_charge: host.min_charge,
            storage_per_gb_day: listing
                .announcement
                .addition()
                .map(|it: Storage| it.price_per_gb_day),
            country: host.country.clone(),
            evidence: listing.standing.level,
            flag: listing.standing.flag,
            interconnect: offer.interconnect,
            details: listing.details(),
            ram_mib: offer.ram_mib,
            disk_mib: offer.disk_mib,
            cpu_millis: offer.cpu_millis,
            runtimes: host.runtimes.clone(),
            internet: host.internet,
            available_until: listing.until(1),
            scores: listing.scores().into_iter().map(score).collect(),
            signed: listing.announcement.base64(),
        }
    }
}

/// A verdict's fields for reading, and its bytes for checking.
#[derive(Debug, Clone, Serialize, serde::Deserialize, ToSchema)]
#[allow(missing_docs)]
pub struct VerdictView {
    pub verifier: PeerKey,
    #[serde(flatten)]
    pub verdict: Verdict,
    /// What an audit of a token seller found.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<gpumart_protocol::ModelFinding>,
    signed: String,
}

impl From<&Signed<Verdict>> for VerdictView {
    fn from(signed: &Signed<Verdict>) -> Self {
        Self {
            verifier: signed.signer(),
            verdict: Verdict::clone(signed),
            model: signed.addition(),
            signed: signed.base64(),
        }
    }
}
