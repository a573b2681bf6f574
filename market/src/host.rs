//! Unpacks one host's announcement for matching.

use std::sync::Arc;

use gpumart_protocol::{
    Announcement, Label, Layout, Offer, OfferDetails, Paused, PeerKey, Sales, Signed, TokenOffer,
    Verdict,
};

use crate::{
    LeaseType::{OnDemand, Reserved, Spot},
    Listing, Sale,
    coverage::VerdictCoverage,
    kind::{OfferKind, OfferShape},
};

/// The limit on spot offers, and on reserved ones. It keeps a listing's number within a byte.
const MAX_OFFERS_PER_TYPE: usize = 64;

/// Names a host: its provider, and the name that the provider gave it.
pub type HostKey = (PeerKey, Label);

#[derive(Debug)]
pub(crate) struct HostEntry {
    pub(crate) announcement: Signed<Announcement>,
    /// The kind of each listing, while the host is in the index.
    pub(crate) kinds: Box<[Arc<OfferKind>]>,
    /// Every verifier's verdict on it.
    pub(crate) audits: Box<[VerdictCoverage]>,
    /// Whether its provider has answered a quote request.
    pub(crate) is_established: bool,
    /// The tokens that it sells.
    pub(crate) tokens: Option<Box<TokenOffer>>,
    more: Option<Box<ExtraListings>>,
}

/// The contents of the [`Sales`] extension, boxed because most hosts have none.
#[derive(Debug)]
struct ExtraListings {
    /// Spot and reserved offers, numbered after the announcement's on-demand offers.
    offers: Vec<Offer>,
    /// One for each listing.
    sales: Vec<Sale>,
}

impl ExtraListings {
    /// Skips invalid entries rather than failing, since other peers may relay the extension unread.
    fn of(announcement: &Announcement, sales: Sales) -> Self {
        let Sales { mut spot, mut reserved, booking_percent, gaps } = sales;
        spot.retain(|it| it.offer.validate().is_ok());
        spot.truncate(MAX_OFFERS_PER_TYPE);
        reserved.retain(|it| it.validate().is_ok());
        let is_fair = booking_percent <= Sales::MAX_BOOKING_PERCENT;
        reserved.truncate(if is_fair { MAX_OFFERS_PER_TYPE } else { 0 });

        let tiers = |id| spot.iter().filter(move |tier| tier.offer.id == id);
        let sale = |offer: &Offer, lease_type| Sale {
            lease_type,
            min_bid: tiers(offer.id).map(|tier| tier.offer.price_per_hour).min(),
            ..Sale::PLAIN
        };
        let on_demand = announcement.offers.iter().map(|offer| Sale {
            preempts: tiers(offer.id).map(|tier| tier.preempts).max().unwrap_or(0),
            gap: gaps.iter().find(|gap| gap.offer == offer.id).copied(),
            ..sale(offer, OnDemand)
        });
        let bids = spot.iter().map(|it| Sale { preempts: it.preempts, ..sale(&it.offer, Spot) });
        let terms = reserved.iter().map(|it| Sale { booking_percent, ..sale(it, Reserved) });
        let sales = on_demand.chain(bids).chain(terms).collect();
        Self { offers: spot.into_iter().map(|it| it.offer).chain(reserved).collect(), sales }
    }
}

impl HostEntry {
    pub(crate) fn new(announcement: Signed<Announcement>) -> Self {
        let more = announcement.addition().map(|it| Box::new(ExtraListings::of(&announcement, it)));
        let tokens =
            announcement.addition().filter(|it: &TokenOffer| it.validate().is_ok()).map(Box::new);
        let (kinds, audits) = Default::default();
        Self { announcement, kinds, audits, is_established: false, tokens, more }
    }

    pub(crate) fn len(&self) -> usize {
        self.more.as_ref().map_or(self.announcement.offers.len(), |more| more.sales.len())
    }

    /// Whether it has stopped, as opposed to being full or paused.
    pub(crate) fn has_withdrawn(&self) -> bool {
        self.len() == 0
            && self.tokens.is_none()
            && self.announcement.addition::<Layout>().is_none()
            && self.announcement.addition::<Paused>().is_none()
    }

    /// Returns a listing as its provider announced it, with no verdicts applied.
    pub(crate) fn listing(&self, number: usize) -> Listing<'_> {
        let (announcement, own) = (&self.announcement, &self.announcement.offers);
        let Some(more) = &self.more else { return Listing::new(announcement, &own[number]) };
        let offer = own.get(number).unwrap_or_else(|| &more.offers[number - own.len()]);
        Listing { sale: &more.sales[number], ..Listing::new(announcement, offer) }
    }

    pub(crate) fn listings(&self) -> impl Iterator<Item = Listing<'_>> {
        (0..self.len()).map(|number| self.listing(number))
    }

    pub(crate) fn shapes(&self) -> Vec<OfferShape> {
        let OfferDetails(all) = self.announcement.addition().unwrap_or_default();
        let shape = |Listing { offer, sale, .. }| {
            let details = all.iter().find(|(id, _)| *id == offer.id).map(|(_, it)| it);
            OfferShape::of(offer, sale.lease_type, details)
        };
        self.listings().map(shape).collect()
    }

    fn coverage(&self, verdict: &Signed<Verdict>) -> VerdictCoverage {
        VerdictCoverage::of(verdict, &Vec::from_iter(self.listings().map(|it| it.offer)))
    }

    pub(crate) fn set_verdicts<'a>(&mut self, all: impl Iterator<Item = &'a Signed<Verdict>>) {
        self.audits = all.map(|verdict| self.coverage(verdict)).collect();
    }

    /// Replaces or removes one verifier's verdict on this host.
    pub(crate) fn set_verdict(&mut self, verifier: PeerKey, verdict: Option<&Signed<Verdict>>) {
        let mut audits = std::mem::take(&mut self.audits).into_vec();
        audits.retain(|audit| audit.verifier != verifier);
        audits.extend(verdict.map(|verdict| self.coverage(verdict)));
        self.audits = audits.into();
    }
}
