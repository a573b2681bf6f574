//! Finds and ranks token offers.

use gpumart_protocol::{
    Announcement, Label, ModelFinding, Outcomes, PeerKey, Signed, TokenOffer, TokenPrices, Usdc,
};
use serde::Serialize;
use utoipa::ToSchema;

use crate::{
    Book, Flag, QueryError,
    query::{Field, FieldValue, NONE, Query},
};

/// The fields of a query that a token offer has too.
const FIELDS: [Field; 4] = [Field::Country, Field::Region, Field::Provider, Field::Verified];

/// The token offers that a buyer will accept. The default takes them all.
#[derive(Debug, Clone, Default)]
pub struct TokenDemand {
    /// The model, as [`TokenOffer::is`] reads it.
    pub model: Option<String>,
    /// The quantizations that will do. With none, any will.
    pub quantizations: Vec<String>,
    /// The shortest context.
    pub context: u64,
    /// The most that a million tokens may cost, of input and of output.
    pub max_price: Option<Usdc>,
    /// The verifiers whose verdicts count.
    pub trust: Vec<PeerKey>,
    query: Query,
}

impl TokenDemand {
    /// The demand with conditions on `country`, `region`, `provider` and `verified`.
    pub fn with_query(text: &str) -> Result<Self, QueryError> {
        let query: Query = text.parse()?;
        match query.conditions.iter().find(|it| !FIELDS.contains(&it.name.field)) {
            Some(other) => Err(QueryError::new(
                &other.text,
                "a token offer has the fields country, region, provider and verified",
            )),
            None => Ok(Self { query, ..Self::default() }),
        }
    }

    /// Its conditions, as text.
    pub fn query(&self) -> String {
        self.query.to_string()
    }

    /// Whether it accepts an offer.
    pub fn allows(&self, listing: &TokenListing) -> bool {
        let (offer, country) = (&listing.offer, listing.announcement.host.country.as_deref());
        let value = |field| match field {
            Field::Provider => FieldValue::Key(listing.announcement.signer()),
            Field::Verified => {
                FieldValue::Word(if listing.is_verified() { "true" } else { "false" })
            }
            _ => FieldValue::Word(country.unwrap_or(NONE)),
        };
        self.model.as_ref().is_none_or(|it| offer.is(it))
            && offer.is_stored_as(&self.quantizations)
            && offer.context >= self.context
            && self.max_price.is_none_or(|it| offer.prices.highest() <= it)
            && self.query.conditions.iter().all(|it| it.allows(value(it.name.field), 1))
    }
}

/// A token offer, with the announcement that it came in.
#[derive(Debug, Clone)]
pub struct TokenListing {
    /// The announcement.
    pub announcement: Signed<Announcement>,
    /// The offer.
    pub offer: TokenOffer,
    /// Whether its seller has answered a node.
    pub is_established: bool,
    audits: Outcomes,
}

impl TokenListing {
    /// Whether a trusted verifier's newest audit of it failed.
    pub fn has_failed(&self) -> bool {
        self.audits.bad > 0
    }

    /// Whether a trusted verifier found the model that it offers, and none found another.
    pub fn is_verified(&self) -> bool {
        self.audits.good > 0 && !self.has_failed()
    }
}

/// A token offer's fields for reading, and its announcement's bytes for checking. Prices are USDC
/// for a million tokens.
#[derive(Debug, Clone, Serialize, ToSchema)]
#[allow(missing_docs)]
pub struct TokenOfferView {
    pub model: Label,
    pub revision: Option<Label>,
    pub quantization: Option<Label>,
    pub provider: PeerKey,
    #[serde(flatten)]
    pub prices: TokenPrices,
    /// The least that a tab costs.
    pub min_charge: Usdc,
    pub context: u64,
    pub concurrency: u32,
    pub free: u32,
    pub country: Option<Label>,
    pub simulated: bool,
    pub verified: bool,
    pub flag: Option<Flag>,
    pub reachable: bool,
    signed: String,
}

impl From<&TokenListing> for TokenOfferView {
    fn from(listing: &TokenListing) -> Self {
        let (offer, host) = (listing.offer.clone(), &listing.announcement.host);
        Self {
            model: offer.model,
            revision: offer.revision,
            quantization: offer.quantization,
            provider: listing.announcement.signer(),
            prices: offer.prices,
            min_charge: host.min_charge,
            context: offer.context,
            concurrency: offer.concurrency,
            free: offer.free,
            country: host.country.clone(),
            simulated: offer.simulated,
            verified: listing.is_verified(),
            flag: listing.has_failed().then_some(Flag::FailedAudit),
            reachable: listing.is_established,
            signed: listing.announcement.base64(),
        }
    }
}

impl Book {
    /// The token offers that meet a demand. The cheapest come first, but those that failed an
    /// audit come last, and before them those that no node has reached.
    pub fn token_offers(&self, demand: &TokenDemand, now: u64) -> Vec<TokenListing> {
        let list = |slot: &u32| {
            let host = self.host(*slot);
            let (announcement, offer) = (&host.announcement, host.tokens.as_deref()?);
            let is_wanted = demand.model.as_ref().is_none_or(|it| offer.is(it));
            (is_wanted && announcement.expires_at > now).then_some(())?;
            let mut audits = Outcomes::default();
            for verdict in self.verdicts().relevant_to(announcement, &demand.trust, now) {
                let covers = verdict.addition().is_some_and(|it: ModelFinding| it.covers(offer));
                audits.good += u8::from(covers && verdict.failure.is_none());
                audits.bad += u8::from(verdict.failure.is_some());
            }
            let (announcement, offer) = (announcement.clone(), offer.clone());
            Some(TokenListing { announcement, offer, is_established: host.is_established, audits })
        };
        let mut found =
            Vec::from_iter(self.token_hosts.iter().filter_map(list).filter(|it| demand.allows(it)));
        found.sort_by_key(|it| {
            (
                it.has_failed(),
                !it.is_established,
                it.offer.prices.blended(),
                it.announcement.signer(),
            )
        });
        found
    }
}
