//! The protocols that each role speaks, and their settings.

use std::{
    num::NonZeroU32,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::anyhow;
use gpumart_protocol::MAX_MESSAGE_BYTES;
use libp2p::{
    PeerId, Stream, StreamProtocol,
    autonat::v2 as autonat,
    connection_limits::{self, ConnectionLimits},
    dcutr,
    gossipsub::{self, IdentTopic, MessageId, PeerScoreParams, TopicScoreParams},
    identify,
    identity::Keypair,
    kad::{self, store::MemoryStore},
    ping, relay,
    swarm::{NetworkBehaviour, behaviour::toggle::Toggle},
};
use sha2::{Digest, Sha256};
use tokio::sync::mpsc;

use super::{
    PeerState, Role, Topic, ip_limit::IpLimit, observed_addrs::ObservedAddrs, streams::HttpStreams,
};
use crate::network::Network;

const MAX_INBOUND_CONNECTIONS: u32 = 1024;
const MAX_PENDING_CONNECTIONS: u32 = 256;
const MAX_CONNECTIONS_PER_PEER: u32 = 8;
/// gossipsub's own first heartbeat, which builds the mesh, would come after 5 s.
const FIRST_HEARTBEAT: Duration = Duration::from_millis(100);
/// Leaves room for framing, and lets a slightly oversized message reach the check that reports it.
const MAX_GOSSIP_FRAME_BYTES: usize = 4 * MAX_MESSAGE_BYTES;
const REACHABILITY_TICK: Duration = Duration::from_millis(500);
/// Covers the longest lease, and the day for which its files are kept.
const MAX_CIRCUIT_TIME: Duration = Duration::from_secs(31 * 24 * 3600);
/// Enough to transfer a lease's whole disk twice in each direction.
const MAX_CIRCUIT_BYTES: u64 = 1 << 40;

#[derive(NetworkBehaviour)]
pub(super) struct Behaviour {
    // These two come first, so that the others never see a connection that is refused.
    limits: connection_limits::Behaviour,
    ip_limit: IpLimit,
    pub(super) gossip: gossipsub::Behaviour,
    identify: ObservedAddrs,
    ping: ping::Behaviour,
    pub(super) routing: Toggle<kad::Behaviour<MemoryStore>>,
    relay: Toggle<relay::Behaviour>,
    circuits: relay::client::Behaviour,
    punching: dcutr::Behaviour,
    dial_back: Toggle<autonat::server::Behaviour>,
    reachability: Toggle<autonat::client::Behaviour>,
    pub(super) streams: HttpStreams,
}

pub(super) fn topic_name(network: &Network, topic: Topic) -> IdentTopic {
    IdentTopic::new(format!("/gpumart/{}/{topic}", network.id))
}

/// The name of the Kademlia protocol, which only nodes speak.
pub(super) fn routing_protocol(network: &Network) -> StreamProtocol {
    StreamProtocol::try_from_owned(format!("/gpumart/{}/kad/1", network.id))
        .expect("it begins with a slash")
}

impl Behaviour {
    pub(super) fn new(
        shared: &Arc<PeerState>,
        key: &Keypair,
        role: Role,
        circuits: relay::client::Behaviour,
        inbound: mpsc::Sender<(PeerId, Stream)>,
    ) -> anyhow::Result<Self> {
        let (id, network, is_node) = (shared.id, &shared.network, role.is_node());
        let limits = ConnectionLimits::default()
            .with_max_established_incoming(Some(MAX_INBOUND_CONNECTIONS))
            .with_max_pending_incoming(Some(MAX_PENDING_CONNECTIONS))
            .with_max_established_per_peer(Some(MAX_CONNECTIONS_PER_PEER));
        let identify = identify::Config::new("/gpumart/1".to_owned(), key.public())
            .with_agent_version(concat!("gpumart/", env!("CARGO_PKG_VERSION")).to_owned())
            // Its cache would have us dial whatever addresses a peer names.
            .with_cache_size(0);
        let reachability = (role != Role::Buyer && !network.loopback_only).then(|| {
            let config = autonat::client::Config::default().with_probe_interval(REACHABILITY_TICK);
            autonat::client::Behaviour::new(rand::make_rng(), config)
        });
        Ok(Self {
            limits: connection_limits::Behaviour::new(limits),
            ip_limit: IpLimit::default(),
            gossip: gossip(shared, is_node)?,
            identify: identify::Behaviour::new(identify).into(),
            ping: ping::Behaviour::default(),
            routing: is_node.then(|| routing(network, id)).into(),
            relay: (role == Role::Node { relays: true }).then(|| relay(id)).into(),
            circuits,
            punching: dcutr::Behaviour::new(id),
            dial_back: is_node.then(autonat::server::Behaviour::default).into(),
            reachability: reachability.into(),
            streams: HttpStreams::new(inbound),
        })
    }
}

/// Our messages carry their own signatures, so envelopes are anonymous and ids are content hashes.
fn gossip(shared: &Arc<PeerState>, is_node: bool) -> anyhow::Result<gossipsub::Behaviour> {
    let (network, shared) = (&shared.network, shared.clone());
    let config = gossipsub::ConfigBuilder::default()
        .validation_mode(gossipsub::ValidationMode::Anonymous)
        .validate_messages()
        .message_id_fn(move |message| {
            // Count here, since gossipsub exposes duplicates nowhere else.
            shared.copies.fetch_add(1, Relaxed);
            MessageId::new(&Sha256::digest(&message.data))
        })
        .max_transmit_size(MAX_GOSSIP_FRAME_BYTES)
        .heartbeat_initial_delay(FIRST_HEARTBEAT)
        .build()?;
    let mut gossip = gossipsub::Behaviour::new(gossipsub::MessageAuthenticity::Anonymous, config)
        .map_err(|error| anyhow!(error))?;
    if is_node {
        let topics = Topic::ALL.map(|topic| topic_name(network, topic));
        gossip.with_peer_score(scoring(&topics), Default::default()).map_err(|why| anyhow!(why))?;
        topics.iter().try_for_each(|topic| gossip.subscribe(topic).map(drop))?;
    }
    Ok(gossip)
}

/// A market can be quiet for hours, so neither silence nor traffic affects a score. A peer is
/// ignored for a minute from its ninth forged message: gossipsub squares their count, and ignores a
/// peer below -80.
fn scoring(topics: &[IdentTopic]) -> PeerScoreParams {
    let topic = TopicScoreParams {
        topic_weight: 1.0,
        time_in_mesh_weight: 0.0,
        first_message_deliveries_weight: 0.0,
        mesh_message_deliveries_weight: 0.0,
        mesh_failure_penalty_weight: 0.0,
        invalid_message_deliveries_weight: -1.24,
        invalid_message_deliveries_decay: 0.998,
        ..TopicScoreParams::default()
    };
    PeerScoreParams {
        topics: topics.iter().map(|name| (name.hash(), topic.clone())).collect(),
        // A cluster's providers share an address, and `IpLimit` already limits each address.
        ip_colocation_factor_weight: 0.0,
        // In a flood, honest peers drop messages that they have promised too.
        behaviour_penalty_threshold: 10.0,
        slow_peer_weight: 0.0,
        // A single forgery is forgotten in four minutes.
        decay_to_zero: 0.63,
        retain_score: Duration::from_secs(600),
        ..PeerScoreParams::default()
    }
}

/// Kademlia is used only to find nodes, and stores no records.
fn routing(network: &Network, id: PeerId) -> kad::Behaviour<MemoryStore> {
    let mut config = kad::Config::new(routing_protocol(network));
    config.set_record_filtering(kad::StoreInserts::FilterBoth);
    let mut routing = kad::Behaviour::with_config(id, MemoryStore::new(id), config);
    routing.set_mode(Some(kad::Mode::Server));
    routing
}

/// libp2p's default limits suit only hole punching, but a whole lease may go through this relay.
fn relay(id: PeerId) -> relay::Behaviour {
    let burst = NonZeroU32::new(256).expect("it is not zero");
    let config = relay::Config {
        max_reservations: 512,
        max_circuits: 1024,
        max_circuits_per_peer: 256,
        max_circuit_duration: MAX_CIRCUIT_TIME,
        max_circuit_bytes: MAX_CIRCUIT_BYTES,
        reservation_rate_limiters: Vec::new(),
        circuit_src_rate_limiters: Vec::new(),
        ..relay::Config::default()
    };
    let config = (config.reservation_rate_per_ip(burst, Duration::from_secs(1)))
        .circuit_src_per_ip(burst, Duration::from_millis(100));
    relay::Behaviour::new(id, config)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ninth_forgery_has_a_peer_ignored_for_about_a_minute() {
        let name = IdentTopic::new("topic");
        let all = scoring(std::slice::from_ref(&name));
        let topic = &all.topics[&name.hash()];
        let is_ignored = |forgeries: f64, after_s: f64| {
            let decays = after_s / all.decay_interval.as_secs_f64();
            let count = forgeries * topic.invalid_message_deliveries_decay.powf(decays);
            topic.topic_weight * topic.invalid_message_deliveries_weight * count * count
                < gossipsub::PeerScoreThresholds::default().graylist_threshold
        };
        let cases = [(8.0, 0.0), (9.0, 0.0), (9.0, 50.0), (9.0, 70.0)];
        let ignored = cases.map(|(count, after_s)| is_ignored(count, after_s));
        assert_eq!(ignored, [false, true, true, false]);
    }
}
