//! The routes that show the feed: its events, and its trades.

use std::{convert::Infallible, sync::Arc};

use axum::{
    Json,
    extract::State,
    http::StatusCode,
    response::{
        IntoResponse,
        sse::{Event, KeepAlive, Sse},
    },
};
use futures::stream;
use gpumart_protocol::{Label, PeerKey, api::Page};
use serde::Deserialize;
use tokio::sync::broadcast::error::RecvError;
use utoipa::IntoParams;

use super::Explorer;
use crate::{
    api::{Answer, page_size},
    feed::TradeView,
    http::{ApiError, Params},
};

const MAX_LISTENERS: usize = 256;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct Filter {
    provider: Option<PeerKey>,
    /// As `/v1/prices` names it.
    gpu: Option<Label>,
    limit: Option<usize>,
    cursor: Option<u64>,
}

/// The latest trades that providers have reported, newest first. They name no buyer.
#[utoipa::path(get, path = "/v1/trades", params(Filter), responses((status = OK, body = Page<TradeView>)))]
pub(super) async fn trades(
    State(explorer): State<Arc<Explorer>>,
    Params(filter): Params<Filter>,
) -> Answer<Page<TradeView>> {
    let (tape, size) = (explorer.store.feed.tape(), page_size(filter.limit)?);
    let mut found =
        tape.trades.range(..=filter.cursor.unwrap_or(u64::MAX)).rev().filter(|(_, it)| {
            filter.provider.is_none_or(|key| key == it.provider)
                && filter.gpu.as_ref().is_none_or(|gpu| *gpu == it.gpu)
        });
    let items = found.by_ref().take(size).map(|(_, trade)| trade.clone()).collect();
    Ok(Json(Page { items, next: found.next().map(|(place, _)| place.to_string()) }))
}

/// Server-sent events from now on: `host`, `trade`, `bid`, `verdict`, `capacity`, and `lagged` if some were missed.
#[utoipa::path(get, path = "/v1/events", responses((status = OK, body = String, content_type = "text/event-stream")))]
pub(super) async fn events(
    State(explorer): State<Arc<Explorer>>,
) -> Result<impl IntoResponse, ApiError> {
    let feed = &explorer.store.feed;
    if feed.listeners() >= MAX_LISTENERS {
        let message = format!("this node has its {MAX_LISTENERS} listeners");
        return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "busy", message));
    }
    let events = stream::unfold(feed.listen(), async |mut events| {
        let event = match events.recv().await {
            Ok(event) => event,
            Err(RecvError::Lagged(_)) => Event::default().event("lagged").data("{}"),
            Err(RecvError::Closed) => return None,
        };
        Some((Ok::<_, Infallible>(event), events))
    });
    // nginx would hold them back.
    Ok(([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::default())))
}
