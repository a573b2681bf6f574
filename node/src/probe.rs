//! Asks providers for a quote, to tell real ones from keys whose addresses lead nowhere.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{body::Body, extract::Request, http::header::CONTENT_TYPE};
use futures::{StreamExt, stream};
use gpumart_net::{Contact, Peer, clock::now};
use gpumart_protocol::{Announcement, Signed};
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::{probe_queue::ProbeState, store::Store};

const AT_ONCE: usize = 32;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// Keeps a flood of announcements from making this node dial third parties without pause.
const PAUSE_AFTER_SILENCE: Duration = Duration::from_secs(1);
const EMPTY_MODULE: &str = "AGFzbQEAAAA=";

/// `caller` has its own key and connections, so it reaches only the providers that a buyer could.
pub(crate) async fn keep_probing(caller: Peer, store: Arc<Store>) {
    let (caller, store) = (&caller, &*store);
    let probe = |announcement: Signed<Announcement>| async move {
        let (provider, asked_at) = (announcement.signer(), Instant::now());
        let has_answered =
            matches!(timeout(ANSWER_TIMEOUT, quote(caller, &announcement)).await, Ok(Ok(())));
        caller.disconnect(provider.peer_id()).await;
        let last = store.probe_queue.queues.lock().asked.get(&provider).copied();
        let is_excused = matches!(last, Some(ProbeState::Now { has_missed: false }))
            && store.book().is_established(provider);
        if has_answered || !is_excused {
            store.establish(provider, has_answered.then_some(announcement), now());
        }
        if !has_answered {
            sleep(PAUSE_AFTER_SILENCE.saturating_sub(asked_at.elapsed())).await;
        }
        let asked = match (has_answered, is_excused) {
            (true, _) => ProbeState::Answered,
            (false, true) => ProbeState::Missed,
            (false, false) => ProbeState::Silent,
        };
        store.probe_queue.queues.lock().asked.insert(provider, asked(Instant::now()));
    };
    let probe_queue = stream::repeat(()).then(|()| store.probe_queue.next());
    probe_queue.for_each_concurrent(AT_ONCE, probe).await;
}

/// Any answer will do: a host that is sold out refuses to quote.
async fn quote(caller: &Peer, announcement: &Signed<Announcement>) -> anyhow::Result<()> {
    let offer = announcement.offers.first().map_or("0".repeat(16), |offer| offer.id.to_string());
    let order =
        json!({ "offer": offer, "seconds": 60, "job": { "wasm": { "base64": EMPTY_MODULE } } });
    let request = Request::post("/v1/leases").header(CONTENT_TYPE, "application/json");
    let request = request.body(Body::from(order.to_string()))?;
    caller.request(&Contact::of(announcement), request).await.map(drop)
}
