//! Lists the token offers in the book.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::State,
    http::{HeaderMap, header},
    response::IntoResponse,
    routing::get,
};
use gpumart_market::{TokenDemand, TokenListing, TokenOfferView};
use gpumart_net::{
    clock::now,
    http::{ApiError, Params},
    node_api::Matches,
};
use gpumart_protocol::{B256, Signed, Usdc};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{
    api::{page_size, run_scan, verifiers},
    gateway::provider_url,
    store::Store,
};

pub(crate) fn router(store: Arc<Store>) -> Router {
    Router::new().route("/v1/token-offers", get(list)).with_state(store)
}

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct TokenParams {
    /// A model's name, or `NAME@REVISION`.
    model: Option<String>,
    /// Conditions on `country`, `region`, `provider` and `verified`.
    q: String,
    /// The quantizations that will do, with commas between them.
    quantization: String,
    /// The shortest context.
    context: u64,
    /// The most USDC for a million tokens.
    max_price: Option<Usdc>,
    trust: String,
    limit: Option<usize>,
    cursor: usize,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct TokenQuote {
    #[serde(flatten)]
    offer: TokenOfferView,
    /// An OpenAI base URL that names a new tab with this seller. Keep it secret once it has paid.
    base_url: String,
}

/// The token offers that pass the filters, best first.
#[utoipa::path(
    get, path = "/v1/token-offers", operation_id = "token_offers", params(TokenParams),
    responses((status = OK, body = Matches<TokenQuote>)),
)]
pub(crate) async fn list(
    State(store): State<Arc<Store>>,
    headers: HeaderMap,
    Params(asked): Params<TokenParams>,
) -> Result<impl IntoResponse, ApiError> {
    let mut demand =
        TokenDemand::with_query(&asked.q).map_err(|why| ApiError::bad_request("bad_query", why))?;
    demand.quantizations = asked
        .quantization
        .split(',')
        .map(str::trim)
        .filter(|it| !it.is_empty())
        .map(Into::into)
        .collect();
    (demand.model, demand.context, demand.max_price) =
        (asked.model, asked.context, asked.max_price);
    demand.trust = verifiers(&asked.trust)?;
    let end = asked.cursor.saturating_add(page_size(asked.limit)?);
    let quote = move |it: &TokenListing| {
        let (seller, tab) =
            (provider_url(&headers, it.announcement.signer()), B256::new(rand::random()));
        TokenQuote { offer: it.into(), base_url: format!("{seller}/v1/tabs/{tab:x}/v1") }
    };
    let find = move || {
        let book = store.book();
        let found = book.token_offers(&demand, now());
        let shown = || found.iter().take(end).skip(asked.cursor);
        let verdicts = shown()
            .flat_map(|it| book.verdicts().relevant_to(&it.announcement, &demand.trust, now()));
        Matches {
            items: shown().map(quote).collect(),
            next: (found.len() > end).then(|| end.to_string()),
            verdicts: verdicts.map(Signed::base64).collect(),
            miss: None,
            nearest: Vec::new(),
        }
    };
    // Two clients that got one answer from a cache would share a tab.
    Ok(([(header::CACHE_CONTROL, "no-store")], Json(run_scan(find).await?)))
}
