//! Plain streams of the protocol `/http/1.1`, as a libp2p behaviour.
//!
//! libp2p-stream drops an inbound stream whenever another is waiting to be accepted, which happens
//! as soon as many buyers call. Here, inbound streams go to a queue of the caller's size.

use std::{
    collections::{HashMap, VecDeque},
    convert::Infallible,
    io,
    task::{Context, Poll},
};

use anyhow::anyhow;
use libp2p::{
    Multiaddr, PeerId, Stream, StreamProtocol, TransportError,
    core::{Endpoint, transport::PortUse, upgrade::ReadyUpgrade},
    swarm::{
        ConnectionDenied, ConnectionHandler, ConnectionHandlerEvent, ConnectionId, DialError,
        FromSwarm, NetworkBehaviour, NotifyHandler, SubstreamProtocol, ToSwarm,
        handler::ConnectionEvent,
    },
};
use tokio::sync::{mpsc, oneshot};

use super::refused::Refused;
use crate::contact::{Contact, is_relayed};

const PROTOCOL: StreamProtocol = StreamProtocol::new("/http/1.1");

pub(super) type StreamReply = oneshot::Sender<anyhow::Result<Stream>>;

pub(super) struct HttpStreams {
    inbound: mpsc::Sender<(PeerId, Stream)>,
    /// Requests for streams to peers that are being dialed.
    waiting: HashMap<PeerId, Vec<StreamReply>>,
    actions: VecDeque<ToSwarm<Infallible, StreamReply>>,
}

impl HttpStreams {
    pub(super) fn new(inbound: mpsc::Sender<(PeerId, Stream)>) -> Self {
        Self { inbound, waiting: HashMap::new(), actions: VecDeque::new() }
    }

    /// Proposes an external address to the other behaviours, which only a behaviour can do.
    pub(super) fn suggest(&mut self, address: Multiaddr) {
        self.actions.push_back(ToSwarm::NewExternalAddrCandidate(address));
    }

    pub(super) fn open(&mut self, peer_id: PeerId, connection: ConnectionId, event: StreamReply) {
        let handler = NotifyHandler::One(connection);
        self.actions.push_back(ToSwarm::NotifyHandler { peer_id, handler, event });
    }

    pub(super) fn dial_and_open(&mut self, contact: Contact, reply: StreamReply) {
        self.waiting.entry(contact.peer).or_default().push(reply);
        self.actions.push_back(ToSwarm::Dial { opts: contact.dial() });
    }

    fn handler(&mut self, peer: PeerId) -> Handler {
        let wanted = self.waiting.remove(&peer).unwrap_or_default();
        Handler { peer, inbound: self.inbound.clone(), wanted }
    }
}

impl NetworkBehaviour for HttpStreams {
    type ConnectionHandler = Handler;
    type ToSwarm = Infallible;

    fn handle_established_inbound_connection(
        &mut self,
        _: ConnectionId,
        peer: PeerId,
        _: &Multiaddr,
        _: &Multiaddr,
    ) -> Result<Handler, ConnectionDenied> {
        Ok(self.handler(peer))
    }

    fn handle_established_outbound_connection(
        &mut self,
        _: ConnectionId,
        peer: PeerId,
        _: &Multiaddr,
        _: Endpoint,
        _: PortUse,
    ) -> Result<Handler, ConnectionDenied> {
        Ok(self.handler(peer))
    }

    fn on_swarm_event(&mut self, event: FromSwarm<'_>) {
        let FromSwarm::DialFailure(failure) = event else { return };
        // An earlier dial is in progress, and its result will answer the waiting requests.
        if matches!(failure.error, DialError::DialPeerConditionFalse(_)) {
            return;
        }
        let waiting = failure.peer_id.and_then(|peer| self.waiting.remove(&peer));
        for reply in waiting.unwrap_or_default() {
            let _ = reply.send(Err(explain(failure.error)));
        }
    }

    fn on_connection_handler_event(&mut self, _: PeerId, _: ConnectionId, event: Infallible) {
        match event {}
    }

    /// Actions are added only by the task that polls the swarm, so there is nobody to wake.
    fn poll(&mut self, _: &mut Context<'_>) -> Poll<ToSwarm<Infallible, StreamReply>> {
        self.actions.pop_front().map_or(Poll::Pending, Poll::Ready)
    }
}

fn explain(error: &DialError) -> anyhow::Error {
    match error {
        DialError::Transport(tries) => {
            let addresses: Vec<_> = tries.iter().map(|(at, _)| without_peer(at)).collect();
            let silence = || anyhow!("nothing answers at {}", addresses.join(" or "));
            refusal(tries).map_or_else(silence, Refused::into_error)
        }
        DialError::WrongPeerId { .. } => anyhow!("another peer answers at its address"),
        other => anyhow!("{other}"),
    }
}

/// Finds a membership refusal, by either side, among the errors of a dial.
pub(super) fn refusal(tries: &[(Multiaddr, TransportError<io::Error>)]) -> Option<Refused> {
    tries.iter().find_map(|(_, error)| match error {
        TransportError::Other(error) => Refused::behind(error),
        TransportError::MultiaddrNotSupported(_) => None,
    })
}

fn without_peer(address: &Multiaddr) -> String {
    let text = address.to_string();
    let relay = if is_relayed(address) { "the relay " } else { "" };
    format!("{relay}{}", text.split("/p2p/").next().unwrap_or_default())
}

pub(super) struct Handler {
    peer: PeerId,
    inbound: mpsc::Sender<(PeerId, Stream)>,
    wanted: Vec<StreamReply>,
}

type Upgrade = ReadyUpgrade<StreamProtocol>;

impl ConnectionHandler for Handler {
    type FromBehaviour = StreamReply;
    type ToBehaviour = Infallible;
    type InboundProtocol = Upgrade;
    type OutboundProtocol = Upgrade;
    type InboundOpenInfo = ();
    type OutboundOpenInfo = StreamReply;

    fn listen_protocol(&self) -> SubstreamProtocol<Upgrade> {
        SubstreamProtocol::new(Upgrade::new(PROTOCOL), ())
    }

    fn poll(
        &mut self,
        _: &mut Context<'_>,
    ) -> Poll<ConnectionHandlerEvent<Upgrade, StreamReply, Infallible>> {
        self.wanted.pop().map_or(Poll::Pending, |reply| {
            let protocol = SubstreamProtocol::new(Upgrade::new(PROTOCOL), reply);
            Poll::Ready(ConnectionHandlerEvent::OutboundSubstreamRequest { protocol })
        })
    }

    fn on_behaviour_event(&mut self, reply: StreamReply) {
        self.wanted.push(reply);
    }

    fn on_connection_event(
        &mut self,
        event: ConnectionEvent<'_, Upgrade, Upgrade, (), StreamReply>,
    ) {
        // A send fails if the queue is full or the asker has gone, and the stream is then reset.
        match event {
            ConnectionEvent::FullyNegotiatedInbound(new) => {
                drop(self.inbound.try_send((self.peer, new.protocol)))
            }
            ConnectionEvent::FullyNegotiatedOutbound(new) => drop(new.info.send(Ok(new.protocol))),
            ConnectionEvent::DialUpgradeError(failed) => {
                drop(failed.info.send(Err(anyhow!("cannot open a stream: {}", failed.error))));
            }
            _ => {}
        }
    }
}
