//! Gossips standing bids, clears them in rounds, and tells each bidder when its turn comes.

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    body::Body,
    extract::State,
    routing::{get, post},
};
use gpumart_market::{Award, BookError, Demand};
use gpumart_net::{
    Peer, Topic,
    clock::now,
    http::{ApiError, Params, read_body},
    node_api::{Told, TurnView},
};
use gpumart_protocol::{
    Label, MAX_MESSAGE_BYTES, PeerKey, Signed, StandingBid, Usdc, Want, api::Page,
};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout_at};
use utoipa::{IntoParams, ToSchema};

use crate::{
    api::{Answer, Paging, bad_message, page_size},
    store::Store,
};

const ROUND_EVERY: Duration = Duration::from_millis(200);
const MAX_WAIT_S: u64 = 60;

/// A standing bid's decoded fields, and its signed bytes for verification.
#[derive(Serialize, ToSchema)]
pub(crate) struct BidView {
    bidder: PeerKey,
    expires_at: u64,
    wants: Vec<WantView>,
    signed: String,
}

#[derive(Serialize, ToSchema)]
struct WantView {
    query: String,
    count: u32,
    seconds: u64,
    per: Option<Label>,
    limit: Option<Usdc>,
}

impl From<&Signed<StandingBid>> for BidView {
    fn from(bid: &Signed<StandingBid>) -> Self {
        let view = |want: &Want| {
            let Want { query, count, seconds, per, limit, .. } = want.clone();
            let in_query = || Demand::read(want.clone(), Default::default()).ok()?.hourly_limit();
            let limit = if per.is_none() { in_query().or(limit) } else { limit };
            WantView { query, count, seconds, per, limit }
        };
        let wants = bid.wants.iter().map(view).collect();
        Self { bidder: bid.signer(), expires_at: bid.expires_at, wants, signed: bid.base64() }
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(crate) struct BidWait {
    #[serde(default)]
    wait: u64,
}

pub(crate) fn router(peer: Peer, store: Arc<Store>) -> Router {
    let routes = Router::new().route("/v1/bids", get(list));
    routes.route("/v1/bids/standing", post(stand)).with_state((peer, store))
}

/// Clears bids for ever. It pauses longer after a slow round, so that gossip can lock the book too.
pub(crate) async fn keep_clearing(store: Arc<Store>) {
    loop {
        let (began, store) = (Instant::now(), store.clone());
        let _ = tokio::task::spawn_blocking(move || store.clear(now())).await;
        sleep(ROUND_EVERY.max(began.elapsed() * 4)).await;
    }
}

/// The standing bids.
#[utoipa::path(
    get, path = "/v1/bids", operation_id = "bids", params(Paging),
    responses((status = OK, body = Page<BidView>)),
)]
pub(crate) async fn list(
    State((_, store)): State<(Peer, Arc<Store>)>,
    Params(paging): Params<Paging>,
) -> Answer<Page<BidView>> {
    let after = paging.after(|cursor| cursor.parse::<PeerKey>().ok())?;
    let (book, size) = (store.book(), page_size(paging.limit)?);
    let items: Vec<_> = book.bids.list(after, now()).take(size).map(BidView::from).collect();
    let next = items.get(size - 1).map(|last| last.bidder.to_string());
    Ok(Json(Page { items, next }))
}

/// Files, renews or cancels a bid, and waits for its turn. The same bytes may be sent again.
#[utoipa::path(
    post, path = "/v1/bids/standing", params(BidWait),
    request_body(content = Vec<u8>, content_type = "application/octet-stream"),
    responses((status = OK, body = Told)),
)]
pub(crate) async fn stand(
    State((peer, store)): State<(Peer, Arc<Store>)>,
    Params(BidWait { wait }): Params<BidWait>,
    body: Body,
) -> Answer<Told> {
    let bytes = read_body(body, MAX_MESSAGE_BYTES).await?;
    let bid = Signed::<StandingBid>::open(&bytes, &store.network).map_err(bad_message)?;
    let bidder = bid.signer();
    match store.insert_bid(bid, now()) {
        Ok(()) => peer.publish(Topic::Bids, &bytes).await,
        Err(BookError::Replayed { offered, held }) if offered == held => {}
        Err(BookError::Query(error)) => return Err(ApiError::bad_request("bad_query", error)),
        Err(full @ BookError::TooManyBids) => return Err(ApiError::conflict("busy", full)),
        Err(refusal) => return Err(bad_message(refusal)),
    }
    let deadline = Instant::now() + Duration::from_secs(wait.min(MAX_WAIT_S));
    let view = |it: &Award| TurnView { offer: it.offer, provider: it.host.0, until: it.until };
    loop {
        let cleared = store.cleared.notified();
        let turn = store.book().bids.award(bidder, now()).map(view);
        if turn.is_some() || timeout_at(deadline, cleared).await.is_err() {
            return Ok(Json(Told { turn }));
        }
    }
}
