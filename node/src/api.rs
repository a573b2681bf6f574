//! The node's HTTP API.

use std::sync::Arc;

use axum::{
    Json, Router,
    body::Body,
    extract::State,
    routing::{get, post},
};
use gpumart_market::{Demand, Listing, OfferView, SortOrder};
use gpumart_net::{
    clock::now,
    http::{ApiError, Params, read_body},
    node_api::{MAX_PAGE, Matches, Sealed},
};
use gpumart_protocol::{
    Bid, Label, MAX_MESSAGE_BYTES, PeerKey, Preferences, Signed, Want, api::Page,
};
use serde::Deserialize;
use tokio::sync::Semaphore;
use utoipa::IntoParams;

use crate::store::{Store, key_text, parse_key};

const DEFAULT_PAGE: usize = 100;
/// Any order but the index's needs all the offers at once, with the book locked, so it is capped.
const MAX_SORTED: usize = 10_000;
static SCAN_TURN: Semaphore = Semaphore::const_new(1);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(crate) struct OffersParams {
    /// Conditions, such as `gpu=H100 price<2`.
    #[serde(default)]
    q: String,
    /// The benchmark unit to rank by.
    per: Option<Label>,
    /// Fields by which to sort the best 10,000, such as `vram-,price`.
    sort: Option<String>,
    limit: Option<usize>,
    cursor: Option<usize>,
    #[serde(default)]
    allow_declared: bool,
    #[serde(default)]
    trust: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(crate) struct BidParams {
    limit: Option<usize>,
    cursor: Option<String>,
    #[serde(default)]
    trust: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(crate) struct Paging {
    pub(crate) limit: Option<usize>,
    pub(crate) cursor: Option<String>,
}

impl Paging {
    /// Reads a cursor that names the last item before its page.
    pub(crate) fn after<T>(&self, parse: fn(&str) -> Option<T>) -> Result<Option<T>, ApiError> {
        self.cursor.as_deref().map(|cursor| parse(cursor).ok_or_else(bad_cursor)).transpose()
    }
}

pub(crate) fn router(store: Arc<Store>) -> Router {
    Router::new()
        .route("/v1/offers", get(offers))
        .route("/v1/bids", post(bid))
        .route("/v1/announcements", get(announcements))
        .with_state(store)
}

pub(crate) type Answer<T> = Result<Json<T>, ApiError>;

/// The offers that pass a query, best first.
#[utoipa::path(
    get, path = "/v1/offers", params(OffersParams),
    responses((status = OK, body = Matches<OfferView>)),
)]
pub(crate) async fn offers(
    State(store): State<Arc<Store>>,
    Params(search): Params<OffersParams>,
) -> Answer<Matches<OfferView>> {
    let OffersParams { q: query, per, allow_declared, .. } = search;
    let preferences = Preferences { allow_declared, ..Preferences::default() };
    let want = Want { query, count: 1, seconds: 0, per, limit: None, preferences };
    let demand = read(want, &search.trust)?;
    let order = search.sort.map(|text| text.parse::<SortOrder>()).transpose();
    let order = order.map_err(|error| ApiError::bad_request("bad_query", error))?;
    let (skip, is_slow) =
        (search.cursor.unwrap_or(0), order.is_some() || search.cursor > Some(MAX_PAGE));
    let find = move || ranked(&store, &demand, order, skip, search.limit, OfferView::new).map(Json);
    if is_slow { run_scan(find).await? } else { find() }
}

/// Runs work that reads much of the book, one job at a time, on a blocking thread.
pub(crate) async fn run_scan<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, ApiError> {
    let turn = SCAN_TURN.acquire().await;
    tokio::task::spawn_blocking(move || (work(), turn).0).await.map_err(ApiError::internal)
}

fn read(want: Want, trust: &str) -> Result<Demand, ApiError> {
    Demand::read(want, verifiers(trust)?).map_err(|e| ApiError::bad_request("bad_query", e))
}

/// The offers that meet a signed bid. It reserves nothing.
#[utoipa::path(
    post, path = "/v1/bids", params(BidParams),
    request_body(content = Vec<u8>, content_type = "application/octet-stream"),
    responses((status = OK, body = Matches<OfferView>)),
)]
pub(crate) async fn bid(
    State(store): State<Arc<Store>>,
    Params(paging): Params<BidParams>,
    body: Body,
) -> Answer<Matches<OfferView>> {
    let bytes = read_body(body, MAX_MESSAGE_BYTES).await?;
    let bid = Signed::<Bid>::open(&bytes, &store.network).map_err(bad_message)?;
    bid.check_validity(now()).map_err(bad_message)?;
    let demand = read(Want::from(&bid), &paging.trust)?;
    let (skip, limit) = (offset(paging.cursor)?, paging.limit);
    let find = move || ranked(&store, &demand, None, skip, limit, OfferView::new).map(Json);
    if skip > MAX_PAGE { run_scan(find).await? } else { find() }
}

pub(crate) fn ranked<T>(
    store: &Store,
    demand: &Demand,
    order: Option<SortOrder>,
    skip: usize,
    limit: Option<usize>,
    show: impl Fn(Listing<'_>) -> T,
) -> Result<Matches<T>, ApiError> {
    let (book, now, end) = (store.book(), now(), skip.saturating_add(page_size(limit)?));
    let mut found =
        book.matches(demand, if order.is_some() { MAX_SORTED } else { end.saturating_add(1) }, now);
    order.inspect(|order| order.sort(&mut found, demand.count, now));
    let shown = || found.iter().take(end).skip(skip).copied();
    let explained = if found.is_empty() { book.explain(demand, now) } else { None };
    let (miss, nearest) = explained.map_or((None, Vec::new()), |(miss, near)| (Some(miss), near));
    let hosts = shown().chain(nearest.iter().copied()).map(|listing| listing.announcement);
    let verdicts = hosts.flat_map(|host| book.verdicts().relevant_to(host, &demand.trust, now));
    let verdicts = verdicts.map(Signed::base64).collect();
    let (items, next) =
        (shown().map(&show).collect(), (found.len() > end).then(|| end.to_string()));
    Ok(Matches { items, next, miss, nearest: nearest.into_iter().map(show).collect(), verdicts })
}

pub(crate) fn verifiers(list: &str) -> Result<Vec<PeerKey>, ApiError> {
    let bad = |why: String| ApiError::bad_request("bad_parameter", format!("trust: {why}"));
    let keys = list.split(',').map(str::trim).filter(|key| !key.is_empty()).map(str::parse);
    let keys = keys.collect::<Result<Vec<PeerKey>, _>>().map_err(|error| bad(error.to_string()))?;
    if keys.len() > Demand::MAX_TRUSTED {
        return Err(bad(format!("it names more than {} verifiers", Demand::MAX_TRUSTED)));
    }
    Ok(keys)
}

/// The whole book, as it was signed.
#[utoipa::path(
    get, path = "/v1/announcements", params(Paging),
    responses((status = OK, body = Page<Sealed>)),
)]
pub(crate) async fn announcements(
    State(store): State<Arc<Store>>,
    Params(paging): Params<Paging>,
) -> Answer<Page<Sealed>> {
    let after = paging.after(parse_key)?;
    let (book, size) = (store.book(), page_size(paging.limit)?);
    let found: Vec<_> = book.announcements(after, now()).take(size).collect();
    let last = found.get(size - 1).map(|last| (last.signer(), last.host.name.clone()));
    let items =
        found.iter().map(|found| Sealed { signed: found.base64(), reachable: false }).collect();
    Ok(Json(Page { items, next: last.as_ref().map(key_text) }))
}

pub(crate) fn page_size(limit: Option<usize>) -> Result<usize, ApiError> {
    let size = Some(limit.unwrap_or(DEFAULT_PAGE)).filter(|size| (1..=MAX_PAGE).contains(size));
    size.ok_or_else(|| ApiError::bad_request("bad_parameter", format!("limit is 1 to {MAX_PAGE}")))
}

/// Reads a cursor that counts the items before its page.
pub(crate) fn offset(cursor: Option<String>) -> Result<usize, ApiError> {
    cursor.map_or(Ok(0), |cursor| cursor.parse()).map_err(|_| bad_cursor())
}

pub(crate) fn bad_message(why: impl ToString) -> ApiError {
    ApiError::bad_request("bad_message", why)
}

fn bad_cursor() -> ApiError {
    ApiError::bad_request("bad_parameter", "the cursor is not the `next` of a page")
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use gpumart_protocol::sample;

    use super::*;

    #[tokio::test]
    async fn a_bid_for_a_far_page_waits_for_its_turn_to_scan() {
        let folder = tempfile::tempdir().unwrap();
        let network = gpumart_net::Network::new(sample::network(), true);
        let store = Arc::new(Store::open(folder.path(), &network).unwrap());
        let (issued_at, expires_at, query) = (now(), now() + 60, String::new());
        let any =
            Bid { issued_at, expires_at, query, count: 1, seconds: 0, per: None, limit: None };
        let page = |skip: usize| {
            let cursor = Some(skip.to_string());
            let paging = BidParams { limit: None, cursor, trust: String::new() };
            let body = Body::from(sample::signed(1, &any).bytes().to_vec());
            bid(State(store.clone()), Params(paging), body)
        };
        assert!(page(999_999_999).await.is_ok());
        let _turn = SCAN_TURN.acquire().await;
        assert!(page(MAX_PAGE).now_or_never().unwrap().is_ok());
        assert!(page(MAX_PAGE + 1).now_or_never().is_none());
    }
}
