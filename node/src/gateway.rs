//! Serves programs that speak only HTTP: quotes, x402's catalogue, [`forward`]ed lease and tab calls, and
//! shared [`services`].

mod forward;
mod services;

use std::sync::{Arc, OnceLock};

use axum::{
    Json, Router,
    body::Body,
    extract::State,
    http::{HeaderMap, StatusCode},
    routing::{any, get, post},
};
use gpumart_market::{Demand, HardwareSpec, Listing, OfferView};
use gpumart_net::{
    Contact, Peer,
    clock::{self, now},
    http::{ApiError, Params, base_url, read_body},
    node_api::{GatewayLocation, Matches},
};
use gpumart_payments::x402;
use gpumart_protocol::{Label, Offer, PeerKey, Preferences, Usdc};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::OnceCell;
use utoipa::{IntoParams, ToSchema};

pub(crate) use self::services::Services;
use crate::{
    api::{Answer, page_size, ranked, run_scan},
    store::Store,
};

const MAX_QUOTE_BYTES: usize = 8 * 1024;
const DEFAULT_QUOTES: usize = 10;
/// Each resource in the catalogue is priced for a first payment of this long.
const ADVERTISED_S: u64 = 60;

#[derive(Clone)]
pub(crate) struct Gateway {
    peer: Peer,
    /// A second swarm for long or large calls, so that payments never wait behind them.
    bulk: Arc<OnceCell<Peer>>,
    store: Arc<Store>,
}

impl Gateway {
    pub(crate) fn new(peer: Peer, store: Arc<Store>) -> Self {
        Self { peer, bulk: Arc::default(), store }
    }

    async fn bulk(&self) -> Result<&Peer, ApiError> {
        let start =
            async || Peer::sibling(self.peer.network(), false).await.map_err(ApiError::internal);
        self.bulk.get_or_try_init(start).await
    }

    /// Only a provider in the book is ever dialled.
    fn contact(&self, provider: PeerKey) -> Result<Contact, ApiError> {
        let book = self.store.book();
        let newest = book.hosts_of(provider, now()).max_by_key(|it| it.sequence);
        let unknown =
            || ApiError::new(StatusCode::NOT_FOUND, "no_such_provider", "it is not in the book");
        newest.map(Contact::of).ok_or_else(unknown)
    }
}

pub(crate) fn router(gateway: Gateway) -> Router {
    Router::new()
        .route("/v1/quotes", post(quotes))
        .route("/discovery/resources", get(catalogue))
        .route("/v1/providers/{provider}/v1/leases", any(forward::lease_call))
        .route("/v1/providers/{provider}/v1/leases/{*rest}", any(forward::lease_call))
        .route("/v1/providers/{provider}/v1/tabs/{*rest}", any(forward::tab_call))
        .route("/v1/providers/{provider}/v1/shares/{*rest}", any(forward::share_call))
        .with_state(gateway)
}

pub(crate) fn location_router(url: Arc<OnceLock<url::Url>>) -> Router {
    let tell = async move || Json(GatewayLocation { url: url.get().cloned() });
    Router::new().route("/v1/gateway", get(tell))
}

pub(crate) fn provider_url(headers: &HeaderMap, provider: PeerKey) -> String {
    format!("{}/v1/providers/{provider}", base_url(headers))
}

fn lease_url(headers: &HeaderMap, provider: PeerKey) -> String {
    provider_url(headers, provider) + "/v1/leases"
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
struct Wanted {
    #[serde(alias = "q")]
    query: String,
    gpu: Option<String>,
    slice: Option<String>,
    vram: Option<String>,
    count: Option<u32>,
    seconds: u64,
    per: Option<Label>,
    max_price: Option<String>,
    allow_declared: bool,
    limit: Option<usize>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Quote {
    #[serde(flatten)]
    offer: OfferView,
    lease_url: String,
}

/// The best offers, each with the `lease_url` at which it is rented.
#[utoipa::path(
    post, path = "/v1/quotes", request_body = Wanted,
    responses((status = OK, body = Matches<Quote>)),
)]
pub(crate) async fn quotes(
    State(gateway): State<Gateway>,
    headers: HeaderMap,
    body: Body,
) -> Answer<Matches<Quote>> {
    let body = read_body(body, MAX_QUOTE_BYTES).await?;
    let wanted: Wanted = serde_json::from_slice(if body.is_empty() { b"{}" } else { &body })
        .map_err(|error| ApiError::bad_request("bad_request", error))?;
    let Wanted { query, gpu, slice, vram, count, seconds, per, max_price, .. } = wanted;
    let limit = max_price.as_deref().map(Usdc::parse_price).transpose();
    let limit = limit.map_err(|error| ApiError::bad_request("bad_request", error))?;
    let [gpu, slice, vram] = [&gpu, &slice, &vram].map(Option::as_deref);
    let hardware = HardwareSpec { gpu, slice, vram, query: &query };
    let (query, named) = hardware.read(false).map_err(|e| ApiError::bad_request("bad_query", e))?;
    let count = count.unwrap_or(named).max(1);
    let preferences = Preferences { allow_declared: wanted.allow_declared, ..Default::default() };
    let demand = Demand { query, count, seconds, per, limit, trust: Vec::new(), preferences };
    let quote = |listing: Listing<'_>| Quote {
        offer: OfferView::new(listing),
        lease_url: lease_url(&headers, listing.announcement.signer()),
    };
    let mut found =
        ranked(&gateway.store, &demand, None, 0, wanted.limit.or(Some(DEFAULT_QUOTES)), quote)?;
    found.next = None;
    Ok(Json(found))
}

/// The filters of x402's discovery API.
#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct DiscoveryParams {
    #[serde(rename = "type")]
    kind: Option<String>,
    scheme: Option<String>,
    network: Option<String>,
    #[param(value_type = Option<String>)]
    pay_to: Option<gpumart_protocol::Address>,
    /// The gateway supports no extensions, so asking for one finds nothing.
    extensions: Option<String>,
    limit: Option<usize>,
    offset: usize,
}

/// The offers in x402's discovery format.
#[utoipa::path(
    get, path = "/discovery/resources", params(DiscoveryParams),
    responses((status = OK, body = Object)),
)]
pub(crate) async fn catalogue(
    State(gateway): State<Gateway>,
    headers: HeaderMap,
    Params(browse): Params<DiscoveryParams>,
) -> Answer<Value> {
    run_scan(move || browse_all(&gateway, &headers, &browse)).await?
}

fn browse_all(gateway: &Gateway, headers: &HeaderMap, browse: &DiscoveryParams) -> Answer<Value> {
    let (limit, offset, book) = (page_size(browse.limit)?, browse.offset, gateway.store.book());
    let chain = gateway.peer.network().chain.as_ref().filter(|chain| {
        let is = |filter: &Option<String>, ours: &[&str]| {
            filter.as_deref().is_none_or(|f| ours.contains(&f))
        };
        is(&browse.kind, &["http"])
            && is(&browse.extensions, &[])
            && is(&browse.scheme, &x402::Scheme::ALL.map(x402::Scheme::name))
            && is(&browse.network, &[&chain.caip2()])
    });
    let demand = Demand::default();
    let mut found = chain.map_or(Vec::new(), |_| book.matches(&demand, usize::MAX, now()));
    found.retain(|listing| browse.pay_to.is_none_or(|pay_to| listing.host().pay_to == pay_to));

    let item = |listing: &Listing<'_>| {
        let (offer, host) = (listing.offer, listing.host());
        let amount = offer.tariff(host, 1).charge(ADVERTISED_S);
        let Offer { id, gpu, evidence, price_per_hour, .. } = offer;
        let slice = offer.slice.as_deref().unwrap_or("card");
        let description = format!(
            "{gpu} {slice} ({evidence}), at {price_per_hour} USDC an hour. \
             POST {{\"offer\": \"{id}\", \"seconds\": {ADVERTISED_S}, \"job\": …}}"
        );
        json!({
            "x402Version": 2,
            "type": "http",
            "resource": lease_url(headers, listing.announcement.signer()),
            "accepts": chain.map(|chain| x402::advertise(chain, host.pay_to, amount)),
            "lastUpdated": clock::format_time(listing.announcement.issued_at),
            "description": description,
            "mimeType": "application/json",
            "metadata": OfferView::new(*listing),
        })
    };
    let items: Vec<Value> = found.iter().skip(offset).take(limit).map(item).collect();
    let pagination = json!({ "limit": limit, "offset": offset, "total": found.len() });
    Ok(Json(json!({ "x402Version": 2, "items": items, "pagination": pagination })))
}
