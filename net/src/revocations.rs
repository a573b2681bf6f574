//! Spreads revocations: two peers compare digests, and exchange their lists if those differ.

use std::{sync::Arc, time::Duration};

use axum::{Json, Router, body::Body, extract::State, http::Method, routing::post};
use futures::future::join_all;
use gpumart_protocol::Signed;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use crate::{
    contact::Contact,
    fanout,
    http::{ApiError, read_body},
    members::{MAX_REVOKED, Members, REVOCATIONS_ROUTE},
    peer::Peer,
};

const EVERY: Duration = Duration::from_secs(2);
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_NODES: usize = 8;
/// The size of a revocation with the longest names, in base64.
const MAX_ITEM_BYTES: usize = 512;

#[derive(Serialize, Deserialize)]
struct List {
    digest: String,
    #[serde(default)]
    items: Vec<String>,
}

impl Members {
    fn list(&self, with_items: bool) -> List {
        let revoked = self.revoked.lock();
        let items = revoked.list().filter(|_| with_items).map(Signed::base64).collect();
        List { digest: revoked.digest(), items }
    }

    /// Merges a peer's list into ours, and returns whether the two still differ.
    async fn take(self: &Arc<Self>, theirs: List) -> bool {
        let this = self.clone();
        let take = move || {
            let items = theirs.items.iter().take(MAX_REVOKED);
            for it in items.filter_map(|text| Signed::open_base64(text, &this.network).ok()) {
                if let Err(error) = this.revoked.lock().add(it) {
                    tracing::error!("cannot store a revocation: {error:#}");
                }
            }
            this.revoked.lock().digest() != theirs.digest
        };
        tokio::task::spawn_blocking(take).await.unwrap_or(true)
    }

    async fn sync(self: &Arc<Self>, peer: &Peer, node: &Contact) -> anyhow::Result<()> {
        for with_items in [false, true] {
            let ours = serde_json::to_vec(&self.list(with_items))?;
            let theirs =
                fanout::ask_one(peer, node, Method::POST, REVOCATIONS_ROUTE, &ours).await?;
            if !self.take(theirs).await {
                return Ok(());
            }
        }
        anyhow::bail!("node {} did not accept the revocations", node.peer)
    }
}

/// Serves the route on which members exchange revocations.
pub fn router(members: Arc<Members>) -> Router {
    Router::new().route(REVOCATIONS_ROUTE, post(answer)).with_state(members)
}

async fn answer(State(members): State<Arc<Members>>, body: Body) -> Result<Json<List>, ApiError> {
    let theirs = serde_json::from_slice(&read_body(body, MAX_REVOKED * MAX_ITEM_BYTES).await?);
    let theirs = theirs.map_err(|error| ApiError::bad_request("bad_request", error))?;
    let differs = members.take(theirs).await;
    Ok(Json(members.list(differs)))
}

/// Exchanges revocations with a few nodes, and returns how many of them then have all of ours.
/// Returns 0 on an open network.
pub async fn sync_revocations(peer: &Peer) -> anyhow::Result<usize> {
    let Some(members) = peer.members() else { return Ok(0) };
    let mut nodes = peer.address_book().nodes();
    nodes.truncate(MAX_NODES);
    let trades =
        nodes.iter().map(|node| timeout(EXCHANGE_TIMEOUT, members.sync(peer, &node.contact)));
    let mut traded = Vec::from_iter(join_all(trades).await.into_iter().flatten());
    match traded.iter().flatten().count() {
        0 => traded.pop().unwrap_or(Err(anyhow::anyhow!("no node answers"))).map(|()| 0),
        count => Ok(count),
    }
}

/// Exchanges revocations with the connected nodes for ever. On an open network it returns at once.
pub async fn keep_syncing_revocations(peer: Peer) {
    while let Some(members) = peer.members() {
        let nodes = Vec::from_iter(peer.address_book().connected().map(|it| it.contact.clone()));
        let sync = |node| timeout(EXCHANGE_TIMEOUT, members.sync(&peer, node));
        join_all(nodes.iter().take(MAX_NODES).map(sync)).await;
        sleep(EVERY).await;
    }
}
