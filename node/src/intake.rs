//! Validates gossip, off the swarm's task.

use std::{
    sync::Arc,
    thread::available_parallelism,
    time::{Duration, Instant},
};

use futures::future::join_all;
use gpumart_market::BookError;
use gpumart_net::{Gossip, Peer, PeerEvent, Topic, clock::now};
use gpumart_protocol::{MessageError, Right};
use libp2p::{PeerId, gossipsub::MessageAcceptance};
use tokio::{sync::mpsc, task::spawn_blocking};

use crate::store::Store;

/// Small, since none of a batch is forwarded until all of it is checked.
const BATCH: usize = 64;
/// The most batches checked at once. More threads would only wait for the book's lock.
const MAX_THREADS: usize = 4;
/// The most refusals logged in each [`LOG_PERIOD`], so that a flood cannot fill the log.
const MAX_LOGGED_REFUSALS: u32 = 20;
const LOG_PERIOD: Duration = Duration::from_secs(10);

/// Validates gossip for ever, and sends each newly connected node to `connected`.
pub(crate) async fn keep_checking(
    peer: Peer,
    store: Arc<Store>,
    mut events: mpsc::Receiver<PeerEvent>,
    connected: mpsc::Sender<PeerId>,
) {
    let (mut arrived, mut period, mut logged) = (Vec::new(), Instant::now(), 0);
    let threads = available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    while events.recv_many(&mut arrived, threads * BATCH).await > 0 {
        let mut waiting = Vec::new();
        for event in arrived.drain(..) {
            match event {
                PeerEvent::Gossip(gossip) if may_gossip(&peer, &gossip) => waiting.push(gossip),
                // A message that is never validated is never forwarded.
                PeerEvent::Gossip(_) => {}
                PeerEvent::NodeConnected(node) => drop(connected.try_send(node)),
            }
        }
        let mut checks = Vec::new();
        while !waiting.is_empty() {
            let batch = Vec::from_iter(waiting.drain(..waiting.len().min(BATCH)));
            let store = store.clone();
            let take =
                move |it: Gossip| (store.take(it.topic, &it.bytes, Some(it.source), now()), it);
            checks.push(spawn_blocking(|| Vec::from_iter(batch.into_iter().map(take))));
        }
        let taken = Vec::from_iter(join_all(checks).await.into_iter().flatten().flatten());
        if period.elapsed() >= LOG_PERIOD {
            (period, logged) = (Instant::now(), 0);
        }
        for (taken, gossip) in &taken {
            // Do not log a duplicate, since reconciliation may have fetched the message first.
            let is_twin =
                matches!(taken, Err(BookError::Replayed { offered, held }) if offered == held);
            if let (Err(refusal), true) = (taken, logged < MAX_LOGGED_REFUSALS && !is_twin) {
                tracing::warn!("refused gossip from {}: {refusal}", gossip.source);
                logged += 1;
            }
        }
        let verdicts = taken.into_iter().map(|(taken, it)| (it, acceptance(&taken))).collect();
        peer.report_validity(verdicts).await;
    }
}

/// On a private network only nodes may forward gossip, and a provider may announce only itself.
fn may_gossip(peer: &Peer, gossip: &Gossip) -> bool {
    // A message's signer follows its version and kind, and a peer id ends in its key.
    let is_own = |signer: &[u8]| gossip.source.as_ref().digest().ends_with(signer);
    let is_own =
        gossip.topic == Topic::Announcements && gossip.bytes.get(2..34).is_some_and(is_own);
    peer.check(gossip.source, if is_own { Right::Sell } else { Right::RunNode }).is_ok()
}

/// A sender is blamed only for what no honest peer would forward. A newer format, a late arrival
/// and a full book are not its fault.
pub(crate) fn is_culpable(refusal: &BookError) -> bool {
    use MessageError::{Forged, Invalid, Malformed, Oversized};
    matches!(refusal, BookError::Message(Forged | Invalid(_) | Malformed(_) | Oversized(_)))
}

fn acceptance(taken: &Result<(), BookError>) -> MessageAcceptance {
    match taken {
        Ok(()) => MessageAcceptance::Accept,
        Err(refusal) if is_culpable(refusal) => MessageAcceptance::Reject,
        Err(_) => MessageAcceptance::Ignore,
    }
}
