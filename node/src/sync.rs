//! Set reconciliation: fetching what another node has and this one lacks, since gossip keeps no
//! history. Each node only pulls, from each that connects and from a random one at intervals.

mod summary;

use std::{
    collections::HashSet,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use axum::{
    body::{Body, Bytes},
    extract::Request,
};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, FuturesUnordered},
};
use gpumart_net::{
    Contact, Peer, Topic,
    clock::now,
    http::{ApiError, read_body},
};
use gpumart_protocol::{Announcement, MAX_MESSAGE_BYTES, Message, Right, StandingBid, Verdict};
use libp2p::PeerId;
use negentropy::Id;
use parking_lot::Mutex;
use rand::seq::IndexedRandom;
use tokio::{
    sync::{mpsc, watch},
    task::spawn_blocking,
    time::{error::Elapsed, interval, timeout},
};

pub(crate) use self::summary::Summaries;
use self::summary::{COMPARE, FETCH, MAX_FETCHED, MAX_FRAME_BYTES, id_of};
use crate::intake::is_culpable;

const EVERY: Duration = Duration::from_secs(2);
const AT_ONCE: usize = 4;
const FETCHES_AT_ONCE: usize = 3;
/// How long to wait for an answer to begin. The connection is then presumed cut, and is redialed.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// Whatever a session has not fetched by then is left for the next one.
const SESSION_TIMEOUT: Duration = Duration::from_secs(120);
/// Up to this many fetched messages are gossiped on, which heals our side of a partition at once.
const MAX_REGOSSIP: usize = 256;
const MAX_CLAIMS: usize = 1 << 18;
const CLAIM_TIME: Duration = Duration::from_secs(60);

/// The recently requested messages. They let concurrent sessions share the work, and keep each
/// session from fetching again what the book has refused.
struct Claims {
    new: HashSet<Id>,
    old: HashSet<Id>,
    since: Instant,
}

impl Claims {
    fn claim(&mut self, id: Id) -> bool {
        if self.new.len() >= MAX_CLAIMS || self.since.elapsed() >= CLAIM_TIME {
            (self.old, self.since) = (std::mem::take(&mut self.new), Instant::now());
        }
        !self.old.contains(&id) && self.new.insert(id)
    }
}

/// On drop, releases the claims on the messages that did not arrive.
struct Claimed<'a>(&'a Reconciler, HashSet<Id>);

impl Drop for Claimed<'_> {
    fn drop(&mut self) {
        let mut claims = self.0.claims.lock();
        self.1.iter().for_each(|id| _ = claims.new.remove(id) | claims.old.remove(id));
    }
}

pub(crate) struct Reconciler {
    peer: Peer,
    summaries: Arc<Summaries>,
    claims: Mutex<Claims>,
}

impl Reconciler {
    pub(crate) fn new(peer: Peer, summaries: Arc<Summaries>) -> Self {
        let claims = Claims { new: HashSet::new(), old: HashSet::new(), since: Instant::now() };
        Self { peer, summaries, claims: Mutex::new(claims) }
    }

    /// Runs for ever. `has_book` is set once some node's whole book has been fetched.
    pub(crate) async fn run(
        self,
        mut connected: mpsc::Receiver<PeerId>,
        has_book: watch::Sender<bool>,
    ) {
        let (mut sessions, mut busy) = (FuturesUnordered::new(), HashSet::new());
        let (mut ticks, mut has_pulled) = (interval(EVERY), false);
        loop {
            let node = tokio::select! {
                Some((node, is_whole)) = sessions.next() => {
                    busy.remove(&node);
                    has_pulled |= is_whole;
                    has_book.send_modify(|has| *has |= has_pulled && busy.is_empty());
                    continue;
                }
                Some(node) = connected.recv(), if busy.len() < AT_ONCE - 1 => Some(node),
                _ = ticks.tick(), if busy.len() < AT_ONCE => self.choose(&busy),
            };
            if let Some(node) = node.filter(|node| busy.insert(*node)) {
                sessions.push(self.session(node));
            }
        }
    }

    /// Anyone can pose as a node, so half of the sessions go to the nodes that we chose to dial.
    fn choose(&self, busy: &HashSet<PeerId>) -> Option<PeerId> {
        let (mut nodes, address_book) = (self.peer.neighbours(), self.peer.address_book());
        nodes.retain(|node| !busy.contains(node));
        let is_kept = |node: &PeerId| address_book.get(*node).is_some_and(|entry| entry.is_kept);
        if rand::random() && nodes.iter().any(is_kept) {
            nodes.retain(is_kept);
        }
        nodes.choose(&mut rand::rng()).copied()
    }

    async fn session(&self, peer: PeerId) -> (PeerId, bool) {
        let node = Contact { peer, addresses: Vec::new() };
        let session = async {
            self.peer.check(peer, Right::RunNode)?;
            self.pull(&node).await
        };
        let done = in_time(session).await;
        if let Err(error) = &done {
            tracing::debug!("cannot reconcile with {peer}: {error:#}");
            if error.is::<Elapsed>() {
                self.peer.disconnect(peer).await;
            }
        }
        (peer, done.is_ok())
    }

    async fn call(
        &self,
        node: &Contact,
        route: &str,
        body: Vec<u8>,
        limit: usize,
    ) -> anyhow::Result<Bytes> {
        let (sent, request) = (body.len(), Request::post(route).body(Body::from(body))?);
        let answer = timeout(ANSWER_TIMEOUT, self.peer.request(node, request)).await??;
        let answer = read_body(ApiError::check(answer).await?.into_body(), limit).await?;
        self.summaries.store.reconciled_bytes.fetch_add((sent + answer.len()) as u64, Relaxed);
        Ok(answer)
    }

    async fn pull(&self, node: &Contact) -> anyhow::Result<()> {
        let summaries = self.summaries.clone();
        let ours = spawn_blocking(move || summaries.current()).await?;
        let mut frame = Some(ours.comparison().initiate()?);
        while let Some(sent) = frame.take() {
            let theirs = self.call(node, COMPARE, sent, MAX_FRAME_BYTES).await?;
            let ours = ours.clone();
            let compare = move || {
                let (mut comparison, mut needed) = (ours.comparison(), Vec::new());
                comparison.set_initiator();
                let next = comparison.reconcile_with_ids(&theirs, &mut Vec::new(), &mut needed);
                next.map(|next| (next, needed))
            };
            let (next, needed) = spawn_blocking(compare).await??;
            let (regossip, parts) = (needed.len() <= MAX_REGOSSIP, needed.chunks(MAX_FETCHED));
            let fetches = Vec::from_iter(parts.map(|ids| self.fetch(node, ids, regossip)));
            stream::iter(fetches).buffer_unordered(FETCHES_AT_ONCE).try_collect::<()>().await?;
            frame = next;
        }
        Ok(())
    }

    async fn fetch(&self, node: &Contact, ids: &[Id], regossip: bool) -> anyhow::Result<()> {
        let unclaimed = ids.iter().copied().filter(|id| self.claims.lock().claim(*id)).collect();
        let mut claimed = Claimed(self, unclaimed);
        if claimed.1.is_empty() {
            return Ok(());
        }
        let body = claimed.1.iter().flat_map(|id| id.to_bytes()).collect();
        let mut rest = self.call(node, FETCH, body, MAX_FETCHED * (2 + MAX_MESSAGE_BYTES)).await?;
        let mut messages = Vec::new();
        while let Some(head) = rest.first_chunk::<2>() {
            let length = 2 + usize::from(u16::from_be_bytes(*head));
            let is_sound = length <= rest.len() && messages.len() < ids.len();
            ensure!(is_sound, "its messages are malformed");
            messages.push(rest.split_to(length).slice(2..));
        }
        for (message, is_news) in self.take(messages).await? {
            claimed.1.remove(&id_of(&message).context("a message has no signature")?);
            if let Some(topic) = topic_of(&message).filter(|_| is_news && regossip) {
                self.peer.publish(topic, &message).await;
            }
        }
        Ok(())
    }

    /// Returns each message with whether it was stored. Fails at one that no honest node holds.
    async fn take(&self, messages: Vec<Bytes>) -> anyhow::Result<Vec<(Bytes, bool)>> {
        let store = self.summaries.store.clone();
        let take = move |message: Bytes| match topic_of(&message)
            .map(|topic| store.take(topic, &message, None, now()))
        {
            Some(Err(refusal)) if is_culpable(&refusal) => Err(refusal.into()),
            taken => Ok((message, matches!(taken, Some(Ok(()))))),
        };
        spawn_blocking(|| messages.into_iter().map(take).collect()).await?
    }
}

/// Fails a session that runs out of time, since it has only part of the book. The error is not
/// [`Elapsed`], which would close a connection that is only slow.
async fn in_time(session: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    timeout(SESSION_TIMEOUT, session).await.ok().context("the session ran out of time")?
}

/// Returns `None` for a kind of message that only newer peers know.
fn topic_of(message: &[u8]) -> Option<Topic> {
    match *message.get(1)? {
        Announcement::KIND => Some(Topic::Announcements),
        Verdict::KIND => Some(Topic::Verdicts),
        StandingBid::KIND => Some(Topic::Bids),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_session_that_runs_out_of_time_fails_and_keeps_its_connection() {
        assert!(!in_time(std::future::pending()).await.unwrap_err().is::<Elapsed>());
    }
}
