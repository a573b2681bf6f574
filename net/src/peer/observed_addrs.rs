//! Wraps libp2p's identify, to trust its reports of our address only on connections we dialed.
//!
//! Identify proposes any address that any peer claims to see. AutoNAT keeps each one for ever and
//! has a node dial it, and hole punching keeps only the last twenty.

use std::{
    collections::HashSet,
    task::{Context, Poll, ready},
};

use libp2p::{
    Multiaddr, PeerId,
    core::{Endpoint, transport::PortUse},
    identify::{Behaviour, Event},
    swarm::{
        ConnectionDenied, ConnectionId, FromSwarm, NetworkBehaviour, THandler, THandlerInEvent,
        THandlerOutEvent, ToSwarm,
    },
};

/// Beyond this many, only the addresses that `reach` derives are proposed.
const MAX_CANDIDATES: usize = 256;

pub(super) struct ObservedAddrs {
    identify: Behaviour,
    observers: Observers,
}

#[derive(Default)]
struct Observers {
    dialed: HashSet<ConnectionId>,
    /// Whether we dialed the peer of the last identify event. Its candidates come right after that.
    is_trusted: bool,
    candidates: HashSet<Multiaddr>,
}

impl Observers {
    fn on_identified(&mut self, connection: ConnectionId) {
        self.is_trusted = self.dialed.contains(&connection);
    }

    fn admits(&mut self, address: &Multiaddr) -> bool {
        if self.is_trusted && self.candidates.len() < MAX_CANDIDATES {
            self.candidates.insert(address.clone());
        }
        self.is_trusted && self.candidates.contains(address)
    }
}

impl From<Behaviour> for ObservedAddrs {
    fn from(identify: Behaviour) -> Self {
        Self { identify, observers: Observers::default() }
    }
}

impl NetworkBehaviour for ObservedAddrs {
    type ConnectionHandler = THandler<Behaviour>;
    type ToSwarm = Event;

    fn handle_established_inbound_connection(
        &mut self,
        id: ConnectionId,
        peer: PeerId,
        own: &Multiaddr,
        from: &Multiaddr,
    ) -> Result<THandler<Self>, ConnectionDenied> {
        self.identify.handle_established_inbound_connection(id, peer, own, from)
    }

    fn handle_established_outbound_connection(
        &mut self,
        id: ConnectionId,
        peer: PeerId,
        to: &Multiaddr,
        role: Endpoint,
        port: PortUse,
    ) -> Result<THandler<Self>, ConnectionDenied> {
        self.identify.handle_established_outbound_connection(id, peer, to, role, port)
    }

    fn on_swarm_event(&mut self, event: FromSwarm<'_>) {
        let dialed = &mut self.observers.dialed;
        match event {
            FromSwarm::ConnectionEstablished(new) if new.endpoint.is_dialer() => {
                dialed.insert(new.connection_id)
            }
            FromSwarm::ConnectionClosed(closed) => dialed.remove(&closed.connection_id),
            _ => false,
        };
        self.identify.on_swarm_event(event);
    }

    fn on_connection_handler_event(
        &mut self,
        peer: PeerId,
        id: ConnectionId,
        event: THandlerOutEvent<Self>,
    ) {
        self.identify.on_connection_handler_event(peer, id, event);
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<ToSwarm<Event, THandlerInEvent<Self>>> {
        loop {
            let action = ready!(self.identify.poll(context));
            match &action {
                ToSwarm::GenerateEvent(Event::Received { connection_id, .. }) => {
                    self.observers.on_identified(*connection_id);
                }
                ToSwarm::NewExternalAddrCandidate(at) if !self.observers.admits(at) => continue,
                _ => {}
            }
            return Poll::Ready(action);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_caller_is_not_believed_and_a_node_only_so_often() {
        let (mut observers, [node, caller]) =
            (Observers::default(), [1, 2].map(ConnectionId::new_unchecked));
        observers.dialed.insert(node);
        let mut admitted = |connection| {
            observers.on_identified(connection);
            let seen = (0..1000).map(|port| format!("/ip4/192.0.2.1/tcp/{port}").parse().unwrap());
            seen.filter(|address| observers.admits(address)).count()
        };
        assert_eq!([caller, node, node, caller].map(&mut admitted), [0, 256, 256, 0]);
    }
}
