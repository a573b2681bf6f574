//! Limits inbound connections per IP address. A per-peer limit is not enough, since keys are free.

use std::{
    collections::HashMap,
    convert::Infallible,
    net::IpAddr,
    task::{Context, Poll},
};

use libp2p::{
    Multiaddr, PeerId,
    core::{Endpoint, transport::PortUse},
    swarm::{ConnectionDenied, ConnectionId, FromSwarm, NetworkBehaviour, ToSwarm, dummy},
};

use crate::{contact::ip_of, subnet::subnet};

/// Enough for an office or a cluster behind one NAT. Pending connections count too.
const MAX_PER_ADDRESS: usize = 64;

#[derive(Default)]
pub(super) struct IpLimit {
    inbound: HashMap<ConnectionId, IpAddr>,
}

impl NetworkBehaviour for IpLimit {
    type ConnectionHandler = dummy::ConnectionHandler;
    type ToSwarm = Infallible;

    fn handle_pending_inbound_connection(
        &mut self,
        id: ConnectionId,
        _: &Multiaddr,
        from: &Multiaddr,
    ) -> Result<(), ConnectionDenied> {
        let Some(subnet) = ip_of(from).and_then(subnet) else { return Ok(()) };
        if self.inbound.values().filter(|held| **held == subnet).count() >= MAX_PER_ADDRESS {
            return Err(ConnectionDenied::new("its address has too many connections"));
        }
        self.inbound.insert(id, subnet);
        Ok(())
    }

    fn handle_established_inbound_connection(
        &mut self,
        _: ConnectionId,
        _: PeerId,
        _: &Multiaddr,
        _: &Multiaddr,
    ) -> Result<Self::ConnectionHandler, ConnectionDenied> {
        Ok(dummy::ConnectionHandler)
    }

    fn handle_established_outbound_connection(
        &mut self,
        _: ConnectionId,
        _: PeerId,
        _: &Multiaddr,
        _: Endpoint,
        _: PortUse,
    ) -> Result<Self::ConnectionHandler, ConnectionDenied> {
        Ok(dummy::ConnectionHandler)
    }

    fn on_swarm_event(&mut self, event: FromSwarm<'_>) {
        match event {
            FromSwarm::ConnectionClosed(closed) => self.inbound.remove(&closed.connection_id),
            FromSwarm::ListenFailure(failed) => self.inbound.remove(&failed.connection_id),
            _ => None,
        };
    }

    fn on_connection_handler_event(&mut self, _: PeerId, _: ConnectionId, event: Infallible) {
        match event {}
    }

    fn poll(&mut self, _: &mut Context<'_>) -> Poll<ToSwarm<Infallible, Infallible>> {
        Poll::Pending
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_site_gets_its_share_and_no_more() {
        let (mut ip_limit, mut ids) = (IpLimit::default(), (0..).map(ConnectionId::new_unchecked));
        let mut admitted = |address: &dyn Fn(u32) -> String| {
            let knock = |n: &u32| {
                let (id, from) = (ids.next().unwrap(), address(*n).parse::<Multiaddr>().unwrap());
                ip_limit.handle_pending_inbound_connection(id, &from, &from).is_ok()
            };
            (0..100).filter(knock).count()
        };
        assert_eq!(admitted(&|port| format!("/ip4/192.0.2.1/tcp/{port}")), 64);
        assert_eq!(admitted(&|host| format!("/ip6/2001:db8::{host}/tcp/1")), 64);
        assert_eq!(admitted(&|host| format!("/ip4/198.51.100.{host}/tcp/1")), 100);
        assert_eq!(admitted(&|port| format!("/ip4/127.0.0.1/tcp/{port}")), 100);
    }
}
