//! The open connections to each peer, and which of them to use.
//!
//! A peer that is killed leaves a connection that looks alive. So when a peer connects again, each
//! of its older connections is tested by opening a stream on it.

use std::{
    collections::HashMap,
    net::IpAddr,
    time::{Duration, Instant},
};

use libp2p::{
    Multiaddr, PeerId, Stream, core::ConnectedPoint, multiaddr::Protocol, swarm::ConnectionId,
};
use tokio::sync::oneshot::{self, error::TryRecvError};

use super::streams::StreamReply;
use crate::contact::bare;

const PROOF_TIMEOUT: Duration = Duration::from_millis(1500);
/// On TCP, a new stream waits behind all that the others are sending.
const TCP_PROOF_TIMEOUT: Duration = Duration::from_secs(10);

struct Connection {
    id: ConnectionId,
    made: Instant,
    is_relayed: bool,
    is_quic: bool,
    /// The address that we dialed, if we dialed the peer directly.
    dialed: Option<Multiaddr>,
    /// Our IP address, as that peer observes it.
    seen_at: Option<IpAddr>,
    proof: Option<(Instant, oneshot::Receiver<anyhow::Result<Stream>>)>,
}

impl Connection {
    fn is_in_doubt(&mut self) -> bool {
        self.proof.take_if(|(_, stream)| !matches!(stream.try_recv(), Err(TryRecvError::Empty)));
        self.proof.is_some()
    }
}

/// Each peer's connections, oldest first.
#[derive(Default)]
pub(super) struct Links(HashMap<PeerId, Vec<Connection>>);

impl Links {
    /// Records a connection, and returns the older ones that must be tested with a stream.
    pub(super) fn add(
        &mut self,
        peer: PeerId,
        id: ConnectionId,
        end: &ConnectedPoint,
    ) -> Vec<(ConnectionId, StreamReply)> {
        let (links, made) = (self.0.entry(peer).or_default(), Instant::now());
        let (is_relayed, remote) = (end.is_relayed(), end.get_remote_address());
        // Skip relayed ones: they can be busy for longer, and close with the relay's connection.
        let older = links.iter_mut().filter(|it| !it.is_relayed && it.proof.is_none());
        let ask = |link: &mut Connection| {
            let (reply, stream) = oneshot::channel();
            link.proof = Some((made, stream));
            (link.id, reply)
        };
        let proofs = older.map(ask).collect();
        let dialed = (end.is_dialer() && !is_relayed).then(|| bare(remote.clone()));
        let is_quic = remote.iter().any(|part| part == Protocol::QuicV1);
        let link = Connection { id, made, is_relayed, is_quic, dialed, seen_at: None, proof: None };
        links.push(link);
        proofs
    }

    pub(super) fn remove(&mut self, peer: PeerId, id: ConnectionId) {
        let links = self.0.entry(peer).or_default();
        links.retain(|link| link.id != id);
        if links.is_empty() {
            self.0.remove(&peer);
        }
    }

    /// The connections that did not open their test stream in time.
    pub(super) fn dead(&mut self) -> Vec<ConnectionId> {
        let is_late = |link: &mut Connection| {
            let timeout = if link.is_quic { PROOF_TIMEOUT } else { TCP_PROOF_TIMEOUT };
            link.is_in_doubt() && link.proof.as_ref().is_some_and(|it| it.0.elapsed() > timeout)
        };
        self.0.values_mut().flatten().filter_map(|link| is_late(link).then_some(link.id)).collect()
    }

    /// The oldest direct connection that is not being tested, or else the newest of any kind.
    pub(super) fn best(&mut self, peer: PeerId) -> Option<ConnectionId> {
        let links = self.0.get_mut(&peer)?;
        let sound =
            links.iter_mut().find_map(|it| (!it.is_relayed && !it.is_in_doubt()).then_some(it.id));
        sound.or(links.last().map(|link| link.id))
    }

    /// The peers with a QUIC connection.
    pub(super) fn on_quic(&self) -> Vec<PeerId> {
        let has_quic = |links: &[Connection]| links.iter().any(|it| it.is_quic);
        self.0.iter().filter(|(_, links)| has_quic(links)).map(|(peer, _)| *peer).collect()
    }

    pub(super) fn age(&self, peer: PeerId) -> Option<Duration> {
        Some(self.0.get(&peer)?.last()?.made.elapsed())
    }

    pub(super) fn dialed(&self, peer: PeerId) -> Option<&Multiaddr> {
        self.0.get(&peer)?.iter().find_map(|link| link.dialed.as_ref())
    }

    /// Records our observed address, but trusts only a peer that we dialed.
    pub(super) fn note_seen(&mut self, peer: PeerId, id: ConnectionId, at: Option<IpAddr>) {
        let links = self.0.get_mut(&peer).into_iter().flatten();
        links.filter(|it| it.id == id && it.dialed.is_some()).for_each(|link| link.seen_at = at);
    }

    pub(super) fn seen_at(&self) -> std::collections::BTreeSet<IpAddr> {
        self.0.values().flatten().filter_map(|link| link.seen_at).collect()
    }
}
