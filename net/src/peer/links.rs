//! The open connections to each peer, and which of them to use.
//!
//! A peer that is killed leaves a connection that looks alive. So when a peer connects again, each
//! of its older connections must show that it still opens a stream.

use std::{
    collections::HashMap,
    net::IpAddr,
    time::{Duration, Instant},
};

use libp2p::{
    Multiaddr, PeerId, Stream, core::ConnectedPoint, multiaddr::Protocol, swarm::ConnectionId,
};
use tokio::sync::oneshot::{self, error::TryRecvError};

use super::streams::Reply;
use crate::contact::bare;

const PROOF_TIMEOUT: Duration = Duration::from_millis(1500);
/// On TCP, a new stream waits behind all that the others are sending.
const TCP_PROOF_TIMEOUT: Duration = Duration::from_secs(10);

struct Link {
    id: ConnectionId,
    made: Instant,
    is_relayed: bool,
    patience: Duration,
    /// If we dialed it directly, where.
    dialed: Option<Multiaddr>,
    /// Where that peer sees us.
    seen_at: Option<IpAddr>,
    proof: Option<(Instant, oneshot::Receiver<anyhow::Result<Stream>>)>,
}

impl Link {
    fn is_in_doubt(&mut self) -> bool {
        self.proof.take_if(|(_, stream)| !matches!(stream.try_recv(), Err(TryRecvError::Empty)));
        self.proof.is_some()
    }
}

/// Each peer's, oldest first.
#[derive(Default)]
pub(super) struct Links(HashMap<PeerId, Vec<Link>>);

impl Links {
    /// Gives the older connections on which a stream is to be opened.
    pub(super) fn add(
        &mut self,
        peer: PeerId,
        id: ConnectionId,
        end: &ConnectedPoint,
    ) -> Vec<(ConnectionId, Reply)> {
        let (links, made, is_relayed) =
            (self.0.entry(peer).or_default(), Instant::now(), end.is_relayed());
        // A relayed one may be busy for longer, and ends with its relay's own connection.
        let older = links.iter_mut().filter(|it| !it.is_relayed && it.proof.is_none());
        let ask = |link: &mut Link| {
            let (reply, stream) = oneshot::channel();
            link.proof = Some((made, stream));
            (link.id, reply)
        };
        let proofs = older.map(ask).collect();
        let dialed =
            (end.is_dialer() && !is_relayed).then(|| bare(end.get_remote_address().clone()));
        let is_quic = end.get_remote_address().iter().any(|part| part == Protocol::QuicV1);
        let patience = if is_quic { PROOF_TIMEOUT } else { TCP_PROOF_TIMEOUT };
        links.push(Link { id, made, is_relayed, patience, dialed, seen_at: None, proof: None });
        proofs
    }

    pub(super) fn remove(&mut self, peer: PeerId, id: ConnectionId) {
        let links = self.0.entry(peer).or_default();
        links.retain(|link| link.id != id);
        if links.is_empty() {
            self.0.remove(&peer);
        }
    }

    /// The connections whose proof is overdue.
    pub(super) fn dead(&mut self) -> Vec<ConnectionId> {
        let is_late = |link: &mut Link| {
            link.is_in_doubt()
                && link.proof.as_ref().is_some_and(|it| it.0.elapsed() > link.patience)
        };
        self.0.values_mut().flatten().filter_map(|link| is_late(link).then_some(link.id)).collect()
    }

    /// The oldest direct one that is not in doubt, or else the newest.
    pub(super) fn best(&mut self, peer: PeerId) -> Option<ConnectionId> {
        let links = self.0.get_mut(&peer)?;
        let sound =
            links.iter_mut().find_map(|it| (!it.is_relayed && !it.is_in_doubt()).then_some(it.id));
        sound.or(links.last().map(|link| link.id))
    }

    /// The age of the newest connection to a peer.
    pub(super) fn age(&self, peer: PeerId) -> Option<Duration> {
        Some(self.0.get(&peer)?.last()?.made.elapsed())
    }

    /// Where we have dialed a peer.
    pub(super) fn dialed(&self, peer: PeerId) -> Option<&Multiaddr> {
        self.0.get(&peer)?.iter().find_map(|link| link.dialed.as_ref())
    }

    /// Only a peer that we chose is believed.
    pub(super) fn note_seen(&mut self, peer: PeerId, id: ConnectionId, at: Option<IpAddr>) {
        let links = self.0.get_mut(&peer).into_iter().flatten();
        links.filter(|it| it.id == id && it.dialed.is_some()).for_each(|link| link.seen_at = at);
    }

    /// The addresses at which this machine is seen from outside.
    pub(super) fn seen_at(&self) -> std::collections::BTreeSet<IpAddr> {
        self.0.values().flatten().filter_map(|link| link.seen_at).collect()
    }
}
