//! Serves a read-only view of the market: its statistics, its events and a web page.
//!
//! `figures` keeps a census of the book, and `history` past prices. `feed` serves recent events,
//! `providers` the sellers, and `page` the web page. `monitor` serves the operator's metrics.

mod feed;
mod figures;
mod history;
mod monitor;
mod page;
mod providers;

use std::sync::Arc;

use axum::{
    Router,
    http::{HeaderValue, header},
    middleware::map_response,
    response::Response,
    routing::get,
};
use gpumart_net::{Peer, http::openapi, metrics};
use gpumart_protocol::{Label, PeerKey};
use parking_lot::Mutex;
use tokio::sync::watch;
use utoipa::OpenApi;

use self::{figures::Stats, history::PriceHistory};
use crate::{api, bids, gateway, nodes, store::Store, tokens, verdicts};

#[derive(OpenApi)]
#[openapi(
    info(
        title = "gpumart node",
        description = "The book, as one node has it. A provider's own document has the lease API, which is also forwarded below `/v1/providers/{provider}`."
    ),
    paths(
        api::offers,
        api::bid,
        api::announcements,
        tokens::list,
        bids::list,
        bids::stand,
        verdicts::list,
        verdicts::file,
        nodes::list,
        gateway::quotes,
        gateway::catalogue,
        providers::list,
        providers::one,
        figures::capacity,
        figures::prices,
        figures::depth,
        history::points,
        feed::trades,
        feed::events,
        monitor::scrape,
    ),
    components(schemas(Label, PeerKey))
)]
struct ApiDoc;

pub(crate) struct Explorer {
    peer: Peer,
    store: Arc<Store>,
    figures: watch::Sender<Arc<Stats>>,
    history: Mutex<PriceHistory>,
    listeners: feed::Listeners,
}

impl Explorer {
    pub(crate) fn new(peer: Peer, store: Arc<Store>) -> Arc<Self> {
        let history = PriceHistory::load(store.history.clone()).into();
        let (figures, listeners) = Default::default();
        Arc::new(Self { peer, store, figures, history, listeners })
    }

    /// The routes that are served both on libp2p and on TCP.
    pub(crate) fn router(self: &Arc<Self>) -> Router {
        Router::new()
            .route("/v1/providers", get(providers::list))
            .route("/v1/providers/{provider}", get(providers::one))
            .route("/v1/capacity", get(figures::capacity))
            .route("/v1/prices", get(figures::prices))
            .route("/v1/prices/history", get(history::points))
            .route("/v1/depth", get(figures::depth))
            .route("/v1/trades", get(feed::trades))
            .route("/v1/events", get(feed::events))
            .with_state(self.clone())
            .merge(openapi::router(ApiDoc::openapi()))
    }

    /// The routes that are served only on TCP.
    pub(crate) fn tcp_router(self: &Arc<Self>, has_book: watch::Receiver<bool>) -> Router {
        let why_unready =
            move || (!*has_book.borrow()).then_some("no other node has sent its book yet");
        let scrape = Router::new().route("/metrics", get(monitor::scrape)).with_state(self.clone());
        scrape.merge(page::router()).merge(metrics::health(why_unready))
    }
}

/// Allows any origin to read the answers. This is safe, as no browser adds a member's token itself.
pub(crate) fn for_any_origin(router: Router) -> Router {
    router.layer(map_response(async |mut answer: Response| {
        let any = HeaderValue::from_static("*");
        answer.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, any);
        answer
    }))
}
