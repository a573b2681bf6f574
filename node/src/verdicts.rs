//! Gossips and lists verdicts. A node checks that each is signed and current, but trusts none.

use std::sync::Arc;

use axum::{Json, Router, body::Body, extract::State, routing::get};
use gpumart_market::{BookError, VerdictView, Verdicts};
use gpumart_net::{
    Peer, Topic,
    clock::now,
    http::{Params, read_body},
};
use gpumart_protocol::{MAX_MESSAGE_BYTES, Signed, Verdict, api::Page};

use crate::{
    api::{Answer, Paging, bad_message, page_size},
    store::{Store, parse_verdict_key, verdict_key_text},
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
) -> Answer<Page<VerdictView>> {
    let after = paging.after(parse_verdict_key)?;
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
) -> Answer<VerdictView> {
    let bytes = read_body(body, MAX_MESSAGE_BYTES).await?;
    let verdict = Signed::<Verdict>::open(&bytes, &store.network).map_err(bad_message)?;
    match store.insert_verdict(verdict.clone(), now()) {
        Ok(()) => peer.publish(Topic::Verdicts, &bytes).await,
        // The same verdict has already arrived by gossip from another node.
        Err(BookError::Replayed { offered, held }) if offered == held => {}
        Err(refusal) => return Err(bad_message(refusal)),
    }
    Ok(Json(VerdictView::from(&verdict)))
}
