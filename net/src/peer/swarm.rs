//! The task that owns the libp2p swarm.

use std::{num::NonZeroU8, sync::Arc, time::Duration};

use anyhow::{Context, bail};
use futures::StreamExt;
use gpumart_payments::Secret;
use libp2p::{
    Multiaddr, PeerId, Stream, Swarm,
    gossipsub::{self, IdentTopic, MessageAcceptance, MessageId, TopicHash},
    identify,
    identity::Keypair,
    kad, ping, relay,
    swarm::{self, DialError, SwarmEvent},
};
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinSet,
};

use super::{
    Gossip, PeerEvent, PeerState, Role, Topic,
    behaviour::{Behaviour, BehaviourEvent, routing_protocol, topic_name},
    links::Links,
    reach::ReachTracker,
    slots::Slots,
    streams::{StreamReply, refusal},
    transport,
};
use crate::contact::{Contact, bare, ip_of, is_relayed};

/// Longer than the pause between a buyer's payments, so that a lease keeps its connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const UPKEEP_EVERY: Duration = Duration::from_millis(250);
/// How long a connected node may take to send its subscriptions.
const SUBSCRIBE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long an unneeded connection stays open, so that the Kademlia query that made it can finish.
const SPARE_CONNECTION_TIME: Duration = Duration::from_secs(30);
const MAX_WAITING_PER_PEER: usize = 512;

pub(super) enum SwarmCommand {
    Open(Contact, StreamReply),
    Publish(Topic, Vec<u8>),
    Validated(Vec<(MessageId, PeerId, MessageAcceptance)>),
    Disconnect(PeerId),
    /// Closes the QUIC connections, and answers whether there were any.
    HangUp(oneshot::Sender<bool>),
    Doubt,
}

pub(super) struct SwarmTask {
    swarm: Swarm<Behaviour>,
    role: Role,
    shared: Arc<PeerState>,
    /// In the order of [`Topic::ALL`].
    topics: [IdentTopic; Topic::ALL.len()],
    links: Links,
    pub(super) tracker: ReachTracker,
    resolving: JoinSet<Contact>,
    waiting: Slots<MAX_WAITING_PER_PEER>,
    events: mpsc::Sender<PeerEvent>,
}

impl SwarmTask {
    pub(super) fn new(
        key: &Secret,
        role: Role,
        shared: Arc<PeerState>,
        events: mpsc::Sender<PeerEvent>,
        inbound: mpsc::Sender<(PeerId, Stream)>,
    ) -> anyhow::Result<Self> {
        let (key, network) = (Keypair::ed25519_from_bytes(*key.bytes())?, &shared.network);
        let (circuits, relayed) = relay::client::new(shared.id);
        let config = swarm::Config::with_tokio_executor()
            .with_idle_connection_timeout(IDLE_TIMEOUT)
            // Dial in parallel, so a provider's private addresses do not delay its relayed ones.
            .with_dial_concurrency_factor(NonZeroU8::new(16).expect("it is not zero"));
        let behaviour = Behaviour::new(&shared, &key, role, relayed, inbound)?;
        let transport = transport::build(&shared, &key, role, circuits)?;
        let mut swarm = Swarm::new(transport, behaviour, shared.id, config);
        // A node behind a cloud's NAT learns its public address from the network file.
        let own = network.bootstrap_nodes().into_iter().filter(|node| node.peer == shared.id);
        own.flat_map(|node| node.addresses).for_each(|address| swarm.add_external_address(address));

        let topics = Topic::ALL.map(|topic| topic_name(network, topic));
        let (links, tracker, resolving, waiting) = Default::default();
        Ok(Self { swarm, role, shared, topics, links, tracker, resolving, waiting, events })
    }

    fn topic(&self, hash: &TopicHash) -> Option<Topic> {
        Topic::ALL.into_iter().find(|topic| self.topics[*topic as usize].hash() == *hash)
    }

    /// Listens on `address`, and waits until its port is known.
    pub(super) async fn listen(&mut self, address: &Multiaddr) -> anyhow::Result<()> {
        let context = || format!("cannot listen on {address}");
        let id = self.swarm.listen_on(address.clone()).with_context(context)?;
        loop {
            match self.swarm.select_next_some().await {
                SwarmEvent::ListenerClosed { reason, .. } => bail!("{}: {reason:?}", context()),
                event @ SwarmEvent::NewListenAddr { listener_id, .. } if listener_id == id => {
                    self.on_event(event);
                    return Ok(());
                }
                event => self.on_event(event),
            }
        }
    }

    pub(super) async fn run(mut self, mut commands: mpsc::Receiver<SwarmCommand>) {
        let mut upkeep = tokio::time::interval(UPKEEP_EVERY);
        upkeep.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                command = commands.recv() => match command {
                    Some(command) => self.on_command(command),
                    None => return,
                },
                _ = upkeep.tick() => self.on_tick(),
                // The dial fails, harmlessly, if the node is already being dialed.
                Some(Ok(node)) = self.resolving.join_next() => drop(self.swarm.dial(node.dial())),
                event = self.swarm.select_next_some() => self.on_event(event),
            }
        }
    }

    fn on_tick(&mut self) {
        self.links.dead().into_iter().for_each(|id| _ = self.swarm.close_connection(id));
        if let Some(admitted) = &self.shared.admitted {
            let lapsed = admitted.lapsed(|peer| self.swarm.is_connected(peer));
            lapsed.into_iter().for_each(|peer| _ = self.swarm.disconnect_peer_id(peer));
        }
        if self.role != Role::Buyer {
            self.keep_nodes();
            self.update_reach();
        }
    }

    fn keep_nodes(&mut self) {
        let mut address_book = self.shared.address_book.lock();
        address_book.save();
        let due = address_book.due(if self.role.is_node() { 8 } else { 3 });
        due.into_iter().for_each(|node| _ = self.resolving.spawn(node.resolve()));

        let (gossip, topic) = (&self.swarm.behaviour().gossip, self.topics[0].hash());
        let subscribed = gossip.all_peers().filter(|(_, topics)| topics.contains(&&topic));
        let subscribed = Vec::from_iter(subscribed.map(|(peer, _)| *peer));
        let meshed = Vec::from_iter(gossip.all_mesh_peers().copied());
        let mut kept = Vec::new();
        for node in address_book.connected() {
            let peer = node.contact.peer;
            let Some(age) = self.links.age(peer) else { continue };
            // gossipsub sends its subscriptions only on a peer's first connection. A node that
            // still held a dead one of ours never sends them, so disconnect and dial it again.
            let is_deaf = age >= SUBSCRIBE_TIMEOUT && !subscribed.contains(&peer);
            let is_dialed = self.links.dialed(peer).is_some();
            let is_spare = is_dialed && age >= SPARE_CONNECTION_TIME && !meshed.contains(&peer);
            if if node.is_kept { is_deaf } else { is_spare } {
                let _ = self.swarm.disconnect_peer_id(peer);
            } else if node.is_kept {
                kept.push(node.contact.clone());
            }
        }
        drop(address_book);
        if self.role == Role::Provider && !self.shared.network.loopback_only {
            self.tracker.keep_relays(&mut self.swarm, &self.links, &kept);
        }
        self.shared.neighbours.send_replace(subscribed);
    }

    fn update_reach(&mut self) {
        self.tracker.update(&mut self.swarm, &self.links, self.role);
    }

    fn on_command(&mut self, command: SwarmCommand) {
        match command {
            SwarmCommand::Open(contact, reply) => match self.links.best(contact.peer) {
                Some(link) => self.swarm.behaviour_mut().streams.open(contact.peer, link, reply),
                None => {
                    self.prepare_to_punch(&contact);
                    self.swarm.behaviour_mut().streams.dial_and_open(contact, reply);
                }
            },
            SwarmCommand::Publish(topic, bytes) => {
                let topic = self.topics[topic as usize].clone();
                if let Err(error) = self.swarm.behaviour_mut().gossip.publish(topic, bytes) {
                    tracing::debug!("a message was not gossiped: {error}");
                }
            }
            SwarmCommand::Validated(verdicts) => {
                let gossip = &mut self.swarm.behaviour_mut().gossip;
                for (id, source, verdict) in verdicts {
                    gossip.report_message_validation_result(&id, &source, verdict);
                }
            }
            SwarmCommand::Disconnect(peer) => drop(self.swarm.disconnect_peer_id(peer)),
            SwarmCommand::HangUp(reply) => {
                let peers = self.links.on_quic();
                peers.iter().for_each(|peer| _ = self.swarm.disconnect_peer_id(*peer));
                let _ = reply.send(!peers.is_empty());
            }
            SwarmCommand::Doubt => self.tracker.doubt(),
        }
    }

    /// Hole punching needs a listening socket, which a buyer otherwise does not have.
    fn prepare_to_punch(&mut self, to: &Contact) {
        let is_needed = to.addresses.iter().any(is_relayed) && !self.shared.network.loopback_only;
        if is_needed && self.swarm.listeners().next().is_none() {
            let any_port = self.shared.network.default_listen(0).pop();
            let _ = any_port.map(|quic| self.swarm.listen_on(quic));
        }
    }

    fn on_event(&mut self, event: SwarmEvent<BehaviourEvent>) {
        match event {
            SwarmEvent::NewListenAddr { .. } | SwarmEvent::ExpiredListenAddr { .. } => {
                self.update_reach()
            }
            SwarmEvent::ListenerClosed { listener_id, .. } => self.tracker.note_closed(listener_id),
            SwarmEvent::ExternalAddrConfirmed { address } => {
                self.tracker.note_confirmed(bare(address))
            }
            SwarmEvent::ConnectionEstablished { peer_id, connection_id, endpoint, .. } => {
                for (older, proof) in self.links.add(peer_id, connection_id, &endpoint) {
                    self.swarm.behaviour_mut().streams.open(peer_id, older, proof);
                }
                self.shared.address_book.lock().note_connected(peer_id, true);
            }
            SwarmEvent::ConnectionClosed { peer_id, connection_id, num_established, .. } => {
                self.links.remove(peer_id, connection_id);
                self.shared.address_book.lock().note_connected(peer_id, num_established > 0);
            }
            SwarmEvent::OutgoingConnectionError { peer_id: Some(peer), error, .. } => {
                let mut address_book = self.shared.address_book.lock();
                let is_news =
                    address_book.get(peer).is_some_and(|it| it.is_bootstrap && it.failures == 0);
                match error {
                    DialError::WrongPeerId { obtained, address } if is_news => {
                        let address = bare(address);
                        tracing::warn!("the node at {address} is {obtained}, and not {peer}");
                    }
                    DialError::Transport(tries) if is_news && self.role != Role::Buyer => {
                        refusal(&tries).inspect(|why| tracing::warn!("node {peer}: {why}"));
                    }
                    _ => {}
                }
                address_book.note_failure(peer);
            }
            SwarmEvent::Behaviour(event) => self.on_protocol_event(event),
            _ => {}
        }
    }

    fn on_protocol_event(&mut self, event: BehaviourEvent) {
        use identify::Event::Received;
        use ping::Failure::Timeout;
        use relay::client::Event::ReservationReqAccepted;
        match event {
            // A machine that vanishes leaves its TCP connections open, and they block a redial.
            BehaviourEvent::Ping(ping::Event { connection, result: Err(Timeout), .. }) => {
                self.swarm.close_connection(connection);
            }
            BehaviourEvent::Identify(Received { connection_id, peer_id, info }) => {
                self.links.note_seen(peer_id, connection_id, ip_of(&info.observed_addr));
                if self.links.dialed(peer_id).is_some() {
                    self.update_reach();
                }
                let routing = routing_protocol(&self.shared.network);
                if self.role.is_node() && info.protocols.contains(&routing) {
                    self.add_route(Contact { peer: peer_id, addresses: info.listen_addrs });
                }
            }
            BehaviourEvent::Routing(kad::Event::RoutingUpdated { peer, addresses, .. }) => {
                self.learn(Contact { peer, addresses: addresses.into_vec() });
            }
            BehaviourEvent::Circuits(ReservationReqAccepted { relay_peer_id, .. }) => {
                self.tracker.note_accepted(relay_peer_id);
            }
            BehaviourEvent::Punching(punch) => match punch.result {
                Ok(_) => tracing::debug!("punched a hole to {}", punch.remote_peer_id),
                Err(error) => tracing::debug!("{} stays relayed: {error}", punch.remote_peer_id),
            },
            BehaviourEvent::Gossip(event) => self.on_gossip(event),
            _ => {}
        }
    }

    /// Tells Kademlia a node's addresses. It does not know where a node that dialed us listens.
    fn add_route(&mut self, mut node: Contact) {
        node.addresses.extend(self.links.dialed(node.peer).cloned());
        let peer = node.peer;
        self.learn(node);
        let known =
            self.shared.address_book.lock().get(peer).map(|it| it.contact.addresses.clone());
        if let Some(routing) = self.swarm.behaviour_mut().routing.as_mut() {
            known.into_iter().flatten().for_each(|address| _ = routing.add_address(&peer, address));
        }
    }

    fn learn(&mut self, node: Contact) {
        let is_connected = self.swarm.is_connected(&node.peer);
        if let Some(entry) = self.shared.address_book.lock().learn(node) {
            entry.is_connected = is_connected;
        }
    }

    /// If a queue is full, the message is never validated, and so is not forwarded either.
    fn on_gossip(&mut self, event: gossipsub::Event) {
        let event = match event {
            gossipsub::Event::Message { propagation_source: source, message_id: id, message } => {
                let place = self.topic(&message.topic).zip(self.waiting.take(source));
                let Some((topic, _slot)) = place else { return };
                PeerEvent::Gossip(Gossip { topic, id, source, bytes: message.data, _slot })
            }
            gossipsub::Event::Subscribed { peer_id, topic, .. }
                if self.topic(&topic) == Some(Topic::Announcements) =>
            {
                // A provider announces on this event, and anyone can subscribe, so skip strangers.
                if !self.role.is_node() && self.shared.address_book.lock().get(peer_id).is_none() {
                    return;
                }
                PeerEvent::NodeConnected(peer_id)
            }
            _ => return,
        };
        let _ = self.events.try_send(event);
    }
}
