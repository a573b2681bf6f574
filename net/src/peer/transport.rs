//! Builds the TCP, QUIC and relay transports, and limits them to the addresses the network allows.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use libp2p::{
    Multiaddr, PeerId, Transport, TransportError,
    core::{
        muxing::StreamMuxerBox,
        transport::{Boxed, DialOpts, ListenerId, TransportEvent, timeout::TransportTimeout},
        upgrade::Version,
    },
    identity::Keypair,
    noise, quic, relay, tcp, yamux,
};

use super::{MAX_STREAMS, PeerState, Role, SESSION_TIMEOUT};
use crate::network::Network;

const DIAL_TIMEOUT: Duration = Duration::from_secs(10);
/// A QUIC stream's flow-control window, which allows 320 Mbit/s over a round trip of 100 ms.
const STREAM_WINDOW_BYTES: u32 = 4 << 20;

type Connections = Boxed<(PeerId, StreamMuxerBox)>;
type DialError = TransportError<io::Error>;

/// How many unread streams it takes to stall a QUIC connection. Each holds its window in memory, so
/// the roles that accept connections from anyone allow fewer.
fn stalled_streams(role: Role) -> u32 {
    match role {
        Role::Node { .. } => 4,
        Role::Provider => 16,
        Role::Buyer => 128,
    }
}

pub(super) fn build(
    shared: &PeerState,
    key: &Keypair,
    role: Role,
    circuits: relay::client::Transport,
) -> anyhow::Result<Connections> {
    let mut muxer = yamux::Config::default();
    // yamux closes a connection that exceeds this, and still counts streams that have just ended.
    muxer.set_max_num_streams(2 * MAX_STREAMS);
    let streams = (circuits.or_transport(tcp::tokio::Transport::new(tcp::Config::default())))
        .upgrade(Version::V1Lazy)
        .authenticate(noise::Config::new(key)?)
        .multiplex(muxer)
        .map(|(peer, muxer), _| (peer, StreamMuxerBox::new(muxer)));

    let mut config = quic::Config::new(key);
    config.max_concurrent_stream_limit = 2 * MAX_STREAMS as u32;
    // The shorter of the two ends' timeouts applies, so a provider's matters only for sessions.
    if shared.has_sessions || role == Role::Provider {
        config.max_idle_timeout = SESSION_TIMEOUT.as_millis() as u32;
    }
    config.max_stream_data = STREAM_WINDOW_BYTES;
    config.max_connection_data = STREAM_WINDOW_BYTES * stalled_streams(role);
    let quic =
        quic::tokio::Transport::new(config).map(|(peer, it), _| (peer, StreamMuxerBox::new(it)));

    let both = streams.or_transport(quic).map(|either, _| either.into_inner()).boxed();
    let both = match shared.admitted.clone() {
        Some(admitted) => both.and_then(move |link, end| admitted.handshake(link, end)).boxed(),
        None => both,
    };
    let inner = TransportTimeout::new(both, DIAL_TIMEOUT).boxed();
    Ok(DialFilter { inner, network: shared.network.clone() }.boxed())
}

/// Filters every dial, since Kademlia, AutoNAT and hole punching dial addresses that peers supply.
struct DialFilter {
    inner: Connections,
    network: Network,
}

impl Transport for DialFilter {
    type Output = <Connections as Transport>::Output;
    type Error = io::Error;
    type ListenerUpgrade = <Connections as Transport>::ListenerUpgrade;
    type Dial = <Connections as Transport>::Dial;

    fn listen_on(&mut self, id: ListenerId, at: Multiaddr) -> Result<(), DialError> {
        self.inner.listen_on(id, at)
    }

    fn remove_listener(&mut self, id: ListenerId) -> bool {
        self.inner.remove_listener(id)
    }

    fn dial(&mut self, to: Multiaddr, how: DialOpts) -> Result<Self::Dial, DialError> {
        match self.network.may_dial(&to) {
            true => self.inner.dial(to, how),
            false => Err(TransportError::MultiaddrNotSupported(to)),
        }
    }

    fn poll(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<TransportEvent<Self::ListenerUpgrade, io::Error>> {
        Pin::new(&mut self.inner).poll(context)
    }
}
