//! The routes that show the feed: its events, and its trades.

use std::{
    convert::Infallible,
    net::IpAddr,
    sync::{Arc, Weak},
};

use axum::{
    Extension, Json,
    extract::State,
    http::StatusCode,
    response::{
        IntoResponse,
        sse::{Event, KeepAlive, Sse},
    },
};
use futures::stream;
use gpumart_net::{
    http::{ApiError, Params},
    server::Origin,
};
use gpumart_protocol::{Label, PeerKey, api::Page};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::broadcast::error::RecvError;
use utoipa::IntoParams;

use super::{Explorer, figures::NoParams};
use crate::{
    api::{Answer, page_size},
    feed::TradeView,
};

const MAX_LISTENERS: usize = 256;
const MAX_LISTENERS_AT_ONE_ADDRESS: usize = 8;

/// The client addresses of the open event streams. An entry lasts as long as its stream.
#[derive(Default)]
pub(super) struct Listeners(Mutex<Vec<Weak<Option<IpAddr>>>>);

impl Listeners {
    fn admit(&self, from: Option<IpAddr>) -> Option<Arc<Option<IpAddr>>> {
        let mut all = self.0.lock();
        all.retain(|it| it.strong_count() > 0);
        let same = all.iter().filter_map(Weak::upgrade).filter(|it| from.is_some() && **it == from);
        let has_room = same.count() < MAX_LISTENERS_AT_ONE_ADDRESS && all.len() < MAX_LISTENERS;
        has_room.then(|| Arc::new(from)).inspect(|place| all.push(Arc::downgrade(place)))
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct Filter {
    provider: Option<PeerKey>,
    /// A model's name from `/v1/prices`, or a short form such as `H100`.
    gpu: Option<Label>,
    limit: Option<usize>,
    #[param(value_type = Option<String>)]
    cursor: Option<u64>,
}

/// The latest trades that providers have reported, newest first. They name no buyer.
#[utoipa::path(get, path = "/v1/trades", params(Filter), responses((status = OK, body = Page<TradeView>)))]
pub(super) async fn trades(
    State(explorer): State<Arc<Explorer>>,
    Params(filter): Params<Filter>,
) -> Answer<Page<TradeView>> {
    let gpu = filter.gpu.map(|gpu| explorer.full_name(gpu));
    let (tape, size) = (explorer.store.feed.tape.lock(), page_size(filter.limit)?);
    let newest_first = tape.trades.range(..=filter.cursor.unwrap_or(u64::MAX)).rev();
    let mut found = newest_first.filter(|(_, it)| {
        filter.provider.is_none_or(|key| key == it.provider)
            && gpu.as_ref().is_none_or(|gpu| *gpu == it.gpu)
    });
    let items = found.by_ref().take(size).map(|(_, trade)| trade.clone()).collect();
    Ok(Json(Page { items, next: found.next().map(|(place, _)| place.to_string()) }))
}

/// Server-sent events from now on: `host`, `trade`, `bid`, `verdict`, `capacity`, and `lagged` if
/// some were missed.
#[utoipa::path(get, path = "/v1/events", responses((status = OK, body = String, content_type = "text/event-stream")))]
pub(super) async fn events(
    State(explorer): State<Arc<Explorer>>,
    client: Option<Extension<Origin>>,
    _: Params<NoParams>,
) -> Result<impl IntoResponse, ApiError> {
    let Some(place) = explorer.listeners.admit(client.and_then(|it| it.origin())) else {
        let (all, each) = (MAX_LISTENERS, MAX_LISTENERS_AT_ONE_ADDRESS);
        let message = format!("a node has {all} listeners at most, and {each} at one address");
        return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "busy", message));
    };
    let listener = (explorer.store.feed.listen(), place);
    let events = stream::unfold(listener, async |(mut events, place)| {
        let event = match events.recv().await {
            Ok(event) => event,
            Err(RecvError::Lagged(_)) => Event::default().event("lagged").data("{}"),
            Err(RecvError::Closed) => return None,
        };
        Some((Ok::<_, Infallible>(event), (events, place)))
    });
    // Without this header, nginx would buffer the events.
    Ok(([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::default())))
}
