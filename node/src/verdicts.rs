//! Gossips and lists verdicts. A node checks that each is signed and current, but trusts none.

use std::sync::Arc;

use axum::{Json, Router, body::Body, extract::State, routing::get};
use gpumart_market::{BookError, VerdictKey, VerdictView, Verdicts};
use gpumart_net::{
    Peer, Topic,
    clock::now,
    http::{ApiError, Params, read_body},
};
use gpumart_protocol::{MAX_MESSAGE_BYTES, Signed, Verdict, api::Page};

use crate::{
    api::{Paging, bad_cursor, page_size},
    store::{Store, verdict_key_text},
};

pub(crate) fn router(peer: Peer, store: Arc<Store>) -> Router {
    Router::new().route("/v1/verdicts", get(list).post(file)).with_state((peer, store))
}

/// Every verdict that the node carries. Anyone can sign one.
#[utoipa::path(
    get, path = "/v1/verdicts", operation_id = "verdicts", params(Paging),
    responses((status = OK, body = Page<VerdictView>)),
)]
pub(crate) async fn list(
    State((_, store)): State<(Peer, Arc<Store>)>,
    Params(paging): Params<Paging>,
) -> Result<Json<Page<VerdictView>>, ApiError> {
    let key = |cursor: String| -> Option<VerdictKey> {
        let [verifier, provider, host] = cursor.splitn(3, '/').collect::<Vec<_>>()[..] else {
            return None;
        };
        Some((verifier.parse().ok()?, (provider.parse().ok()?, host.parse().ok()?)))
    };
    let after = paging.cursor.map(|cursor| key(cursor).ok_or_else(bad_cursor)).transpose()?;
    let (book, size) = (store.book(), page_size(paging.limit)?);
    let found: Vec<_> = book.verdicts().list(after, now()).take(size).collect();
    let next = found.get(size - 1).map(|last| verdict_key_text(&Verdicts::key(last)));
    Ok(Json(Page { items: found.into_iter().map(VerdictView::from).collect(), next }))
}

/// Takes a signed verdict, and gossips it.
#[utoipa::path(
    post, path = "/v1/verdicts", operation_id = "file_verdict",
    request_body(content = Vec<u8>, content_type = "application/octet-stream"),
    responses((status = OK, body = VerdictView)),
)]
pub(crate) async fn file(
    State((peer, store)): State<(Peer, Arc<Store>)>,
    body: Body,
) -> Result<Json<VerdictView>, ApiError> {
    let bytes = read_body(body, MAX_MESSAGE_BYTES).await?;
    let bad = |why: BookError| ApiError::bad_request("bad_message", why);
    let verdict =
        Signed::<Verdict>::open(&bytes, store.network()).map_err(|error| bad(error.into()))?;
    match store.insert_verdict(verdict.clone(), now()) {
        Ok(()) => peer.publish(Topic::Verdicts, &bytes).await,
        // The same verdict has already arrived by gossip from another node.
        Err(BookError::Replayed { offered, held }) if offered == held => {}
        Err(refusal) => return Err(bad(refusal)),
    }
    Ok(Json(VerdictView::from(&verdict)))
}
