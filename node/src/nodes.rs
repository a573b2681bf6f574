//! Tells providers and buyers of other nodes.

use axum::{Json, Router, extract::State, routing::get};
use gpumart_net::{Contact, Peer, node_api::MAX_LISTED_NODES};
use gpumart_protocol::api::Page;

pub(crate) fn router(peer: Peer) -> Router {
    Router::new().route("/v1/nodes", get(list)).with_state(peer)
}

/// Some of the nodes that it is connected to.
#[utoipa::path(
    get, path = "/v1/nodes", operation_id = "nodes",
    responses((status = OK, body = Page<Contact>)),
)]
pub(crate) async fn list(State(peer): State<Peer>) -> Json<Page<Contact>> {
    let address_book = peer.address_book();
    let nodes = address_book.connected().take(MAX_LISTED_NODES);
    Json(Page { items: nodes.map(|it| it.contact.clone()).collect(), next: None })
}
