//! Turns a card or a slice into an offer.

use gpumart_protocol::{Evidence, Label, Offer, OfferId, PeerKey, Score, ScoreBasis, Usdc};

use crate::card::{Card, Profile, Resources};

pub(crate) const HOST_NAME: &str = "main";

/// What all the cards of a host have in common.
pub(crate) struct Description<'a> {
    pub(crate) provider: PeerKey,
    pub(crate) host: Label,
    pub(crate) declared: &'a [Score],
    pub(crate) evidence: Evidence,
    /// One card's share of the host's resources.
    pub(crate) resources: Resources,
    /// A whole card's compute slices, for when its profiles do not show that.
    pub(crate) compute: u32,
}

impl<'a> Description<'a> {
    /// Builds the offer for a card or slice, and returns its share of the card's price. A slice's
    /// scores and resources are scaled by its share of the card's compute.
    pub(crate) fn offer(&self, card: &Card, profile: Option<&Profile>) -> (Offer, (u64, u64)) {
        let whole = card.profiles.iter().map(|it| it.compute.max(self.compute)).max().unwrap_or(1);
        let (parts, whole) = (u64::from(profile.map_or(1, |it| it.compute)), u64::from(whole));
        let share = |of_card: u64| (of_card.saturating_mul(parts) / whole).max(1);

        let name = Label::lossy("tflops");
        let gflops = card.gflops.filter(|_| self.declared.iter().all(|it| it.name != name));
        let data_sheet = gflops.map(|millis| Score { name, millis, basis: ScoreBasis::DataSheet });
        let scores = data_sheet.into_iter().chain(self.declared.iter().cloned());

        let slice = profile.map(|profile| profile.name.clone());
        let vram_mib = profile.map_or(card.vram_mib, |profile| profile.vram_mib);
        let sku = format!("{}/{}/{vram_mib}", card.model, slice.as_deref().unwrap_or_default());
        let offer = Offer {
            id: OfferId::derive(self.provider, &self.host, &sku),
            vendor: Label::lossy(&card.vendor.to_string()),
            gpu: card.model.clone(),
            slice,
            vram_mib,
            available: 0,
            cpu_millis: share(self.resources.cpu_millis) as u32,
            ram_mib: share(self.resources.ram_mib),
            disk_mib: share(self.resources.disk_mib),
            interconnect: None,
            scores: scores.map(|score| Score { millis: share(score.millis), ..score }).collect(),
            price_per_hour: Usdc::MAX,
            evidence: self.evidence,
        };
        (offer, profile.map_or((1, 1), |profile| price_share(card, profile, whole)))
    }
}

/// A slice costs its share of the card's compute. One that takes twice the room of another with the
/// same compute, as `1g.20gb` does, costs twice as much.
fn price_share(card: &Card, profile: &Profile, whole: u64) -> (u64, u64) {
    let width = |it: &Profile| u64::from(it.placements.first().map_or(1, |span| span.count_ones()));
    let leanest = card.profiles.iter().filter(|it| it.compute == profile.compute).map(width).min();
    ((u64::from(profile.compute) * width(profile) / leanest.unwrap_or(1)).min(whole), whole)
}
