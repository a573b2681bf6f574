//! A peer's addresses.

use std::net::IpAddr;

use gpumart_protocol::{Announcement, Signed};
use libp2p::{Multiaddr, PeerId, multiaddr::Protocol, swarm::dial_opts::DialOpts};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A peer, and where to dial it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Contact {
    /// The id that the peer must authenticate as.
    #[serde(rename = "peer_id")]
    #[schema(value_type = String)]
    pub peer: PeerId,
    /// The addresses to dial.
    #[schema(value_type = Vec<String>)]
    pub addresses: Vec<Multiaddr>,
}

impl Contact {
    /// A node closes a QUIC connection after ten idle seconds, and all circuits relayed on it.
    pub(crate) fn prefer_tcp_relays(&mut self) {
        let is_quic = |at: &Multiaddr| at.iter().any(|part| part == Protocol::QuicV1);
        if self.addresses.iter().any(|at| is_relayed(at) && !is_quic(at)) {
            self.addresses.retain(|at| !(is_relayed(at) && is_quic(at)));
        }
    }

    /// The same with only its TCP addresses, if it has any. TCP tells each side at once when the
    /// other's process dies, which QUIC learns only from ten seconds of silence.
    pub fn on_tcp(&self) -> Option<Self> {
        let mut own = self.clone();
        own.addresses.retain(|at| at.iter().any(|part| matches!(part, Protocol::Tcp(_))));
        (!own.addresses.is_empty()).then_some(own)
    }

    /// The contact of the provider that signed an announcement.
    pub fn of(announcement: &Signed<Announcement>) -> Self {
        let addresses = announcement.host.addresses.iter().filter_map(|text| text.parse().ok());
        let addresses = addresses.filter(|address| ip_of(address).is_some()).collect();
        Self { peer: announcement.signer().peer_id(), addresses }
    }

    pub(crate) fn dial(self) -> DialOpts {
        DialOpts::peer_id(self.peer).addresses(self.addresses).allocate_new_port().build()
    }

    /// Replaces each DNS name with its IP addresses, using the system's resolver.
    pub(crate) async fn resolve(mut self) -> Self {
        for address in std::mem::take(&mut self.addresses) {
            let (name, is_wanted): (_, fn(&IpAddr) -> bool) = match address.iter().next() {
                Some(Protocol::Dns(name)) => (name.into_owned(), |_| true),
                Some(Protocol::Dns4(name)) => (name.into_owned(), IpAddr::is_ipv4),
                Some(Protocol::Dns6(name)) => (name.into_owned(), IpAddr::is_ipv6),
                _ => {
                    self.addresses.push(address);
                    continue;
                }
            };
            let found = tokio::net::lookup_host((name, 0)).await.into_iter().flatten();
            let ips = Vec::from_iter(found.map(|it| it.ip()).filter(is_wanted));
            self.addresses.extend(ips.iter().map(|ip| with_ip(&address, *ip)));
            // Keep a name that did not resolve, so that the dial's error mentions it.
            self.addresses.extend(ips.is_empty().then_some(address));
        }
        self
    }
}

pub(crate) fn ip_of(address: &Multiaddr) -> Option<IpAddr> {
    match address.iter().next()? {
        Protocol::Ip4(ip) => Some(ip.into()),
        Protocol::Ip6(ip) => Some(ip.into()),
        _ => None,
    }
}

pub(crate) fn with_ip(address: &Multiaddr, ip: IpAddr) -> Multiaddr {
    [ip.into()].into_iter().chain(address.iter().skip(1)).collect()
}

pub(crate) fn is_relayed(address: &Multiaddr) -> bool {
    address.iter().any(|part| part == Protocol::P2pCircuit)
}

pub(crate) fn bare(mut address: Multiaddr) -> Multiaddr {
    if matches!(address.iter().last(), Some(Protocol::P2p(_))) {
        address.pop();
    }
    address
}

/// Drops loopback addresses, which are useless to other machines, unless there are no others.
pub(crate) fn outward(mut addresses: Vec<Multiaddr>) -> Vec<Multiaddr> {
    let is_outer = |address: &Multiaddr| ip_of(address).is_none_or(|ip| !ip.is_loopback());
    if addresses.iter().any(is_outer) {
        addresses.retain(is_outer);
    }
    addresses
}
