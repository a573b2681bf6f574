//! The node's HTTP API.

use std::sync::Arc;

use axum::{
    Json, Router,
    body::Body,
    extract::{Path, State},
    routing::{get, post},
};
use gpumart_market::{Demand, Listing, Miss};
use gpumart_protocol::{
    Bid, Evidence, Label, MAX_MESSAGE_BYTES, OfferId, PeerKey, ScoreBasis, Signed, Usdc, api::Page,
};
use serde::{Deserialize, Serialize};

use crate::{
    clock::now,
    http::{ApiError, Params, read_body},
    store::{Store, key_text},
};

const DEFAULT_PAGE: usize = 100;
pub(crate) const MAX_PAGE: usize = 1000;

/// An offer with its host, as the API and the CLI show it. Sizes and prices are for one card or
/// one slice.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs, reason = "the fields are those of `Offer` and `Host`")]
pub struct OfferView {
    pub id: OfferId,
    pub provider: PeerKey,
    pub gpu: Label,
    pub slice: Option<Label>,
    pub vram_mib: u64,
    pub available: u32,
    pub price_per_hour: Usdc,
    /// The price of a GPU-hour, or of a unit of the score that was ranked by.
    pub unit_cost: Usdc,
    pub min_charge: Usdc,
    pub country: Option<Label>,
    pub evidence: Evidence,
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

#[derive(Debug, Clone, Serialize)]
struct ScoreView {
    name: Label,
    value: f64,
    basis: ScoreBasis,
}

impl OfferView {
    /// Shows a listing that matched `demand`.
    pub fn new(listing: Listing<'_>, demand: &Demand) -> Self {
        let (offer, host) = (listing.offer.clone(), listing.host());
        let score = |score: gpumart_protocol::Score| ScoreView {
            name: score.name,
            value: score.millis as f64 / 1000.0,
            basis: score.basis,
        };
        Self {
            id: offer.id,
            provider: listing.announcement.signer(),
            gpu: offer.gpu,
            slice: offer.slice,
            vram_mib: offer.vram_mib,
            available: offer.available,
            price_per_hour: offer.price_per_hour,
            unit_cost: demand.unit_cost(listing.offer),
            min_charge: host.min_charge,
            country: host.country.clone(),
            evidence: offer.evidence,
            ram_mib: offer.ram_mib,
            disk_mib: offer.disk_mib,
            cpu_millis: offer.cpu_millis,
            runtimes: host.runtimes.clone(),
            internet: host.internet,
            available_until: host.available_until,
            scores: offer.scores.into_iter().map(score).collect(),
            signed: listing.announcement.base64(),
        }
    }
}

/// Ranked offers, or why there are none.
#[derive(Serialize, Deserialize)]
pub(crate) struct Matches<T> {
    #[serde(flatten)]
    pub(crate) page: Page<T>,
    pub(crate) miss: Option<Miss>,
}

/// An announcement in a list.
#[derive(Serialize, Deserialize)]
pub(crate) struct Sealed {
    pub(crate) signed: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Hosts {
    pub(crate) hosts: Vec<Sealed>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Search {
    #[serde(default)]
    q: String,
    per: Option<Label>,
    limit: Option<usize>,
    cursor: Option<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Paging {
    limit: Option<usize>,
    cursor: Option<String>,
}

pub(crate) fn router(store: Arc<Store>) -> Router {
    Router::new()
        .route("/v1/offers", get(offers))
        .route("/v1/bids", post(bid))
        .route("/v1/announcements", get(announcements))
        .route("/v1/providers/{provider}", get(provider))
        .with_state(store)
}

type Answer<T> = Result<Json<T>, ApiError>;

async fn offers(
    State(store): State<Arc<Store>>,
    Params(search): Params<Search>,
) -> Answer<Matches<OfferView>> {
    let query = search.q.parse().map_err(|error| ApiError::bad_request("bad_query", error))?;
    let demand = Demand { query, count: 1, seconds: 0, per: search.per, limit: None };
    ranked(&store, &demand, search.cursor.unwrap_or(0), search.limit, |found| {
        OfferView::new(found, &demand)
    })
    .map(Json)
}

async fn bid(
    State(store): State<Arc<Store>>,
    Params(paging): Params<Paging>,
    body: Body,
) -> Answer<Matches<OfferView>> {
    let bytes = read_body(body, MAX_MESSAGE_BYTES).await?;
    let bid = Signed::<Bid>::open(&bytes, store.network())
        .and_then(|bid| bid.check_life(now()).map(|()| bid))
        .map_err(|error| ApiError::bad_request("bad_message", error))?;
    let demand = Demand::try_from(&*bid).map_err(|e| ApiError::bad_request("bad_query", e))?;
    let skip = paging.cursor.map_or(Ok(0), |cursor| cursor.parse()).map_err(|_| bad_cursor())?;
    ranked(&store, &demand, skip, paging.limit, |found| OfferView::new(found, &demand)).map(Json)
}

pub(crate) fn ranked<T>(
    store: &Store,
    demand: &Demand,
    skip: usize,
    limit: Option<usize>,
    show: impl Fn(Listing<'_>) -> T,
) -> Result<Matches<T>, ApiError> {
    let (book, now, end) = (store.book(), now(), skip.saturating_add(page_size(limit)?));
    let found = book.matches(demand, end.saturating_add(1), now);
    let items = found.iter().take(end).skip(skip).copied().map(show);
    let page = Page { items: items.collect(), next: (found.len() > end).then(|| end.to_string()) };
    let miss = if found.is_empty() { book.explain(demand, now) } else { None };
    Ok(Matches { page, miss })
}

async fn announcements(
    State(store): State<Arc<Store>>,
    Params(paging): Params<Paging>,
) -> Answer<Page<Sealed>> {
    let host_key = |cursor: String| {
        let (provider, host) = cursor.split_once('/')?;
        Some((provider.parse().ok()?, host.parse().ok()?))
    };
    let after = paging.cursor.map(|cursor| host_key(cursor).ok_or_else(bad_cursor)).transpose()?;
    let (book, size) = (store.book(), page_size(paging.limit)?);
    let found: Vec<_> = book.announcements(after, now()).take(size).collect();
    let last = found.get(size - 1).map(|last| (last.signer(), last.host.name.clone()));
    let items = found.iter().map(|found| Sealed { signed: found.base64() }).collect();
    Ok(Json(Page { items, next: last.as_ref().map(key_text) }))
}

/// A provider's announcements, which say where it is even while it has nothing to offer.
async fn provider(State(store): State<Arc<Store>>, Path(key): Path<String>) -> Answer<Hosts> {
    let key = key.parse().map_err(|error| ApiError::bad_request("bad_parameter", error))?;
    let book = store.book();
    let hosts = book.hosts_of(key, now()).take(MAX_PAGE);
    Ok(Json(Hosts { hosts: hosts.map(|host| Sealed { signed: host.base64() }).collect() }))
}

pub(crate) fn page_size(limit: Option<usize>) -> Result<usize, ApiError> {
    let size = Some(limit.unwrap_or(DEFAULT_PAGE)).filter(|size| (1..=MAX_PAGE).contains(size));
    size.ok_or_else(|| ApiError::bad_request("bad_parameter", format!("limit is 1 to {MAX_PAGE}")))
}

fn bad_cursor() -> ApiError {
    ApiError::bad_request("bad_parameter", "the cursor is not the `next` of a page")
}
