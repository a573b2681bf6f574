//! How others can reach this peer: at an address that a node has dialed back, or through relays.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    time::{Duration, Instant},
};

use libp2p::{Multiaddr, PeerId, Swarm, core::transport::ListenerId, multiaddr::Protocol};
use tokio::sync::watch;

use super::{Role, behaviour::Behaviour, links::Links};
use crate::contact::{Contact, ip_of, is_relayed, outward, with_ip};

const RELAYS: usize = 3;
/// How long to avoid a node that has refused to relay, or has stopped relaying.
const RELAY_PAUSE: Duration = Duration::from_secs(5);
/// AutoNAT tests an address only once, so if it later fails, relays are also used for this long.
const DOUBT_TIME: Duration = Duration::from_secs(24 * 3600);

/// Where a peer can be dialed.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Reach {
    /// Its own sockets, in a fixed order.
    pub listening: Vec<Multiaddr>,
    /// The addresses at which a node has dialed it back.
    pub confirmed: Vec<Multiaddr>,
    /// For each relay with which it has a reservation, the addresses through that relay.
    pub relayed: Vec<Vec<Multiaddr>>,
}

impl Reach {
    /// Whether it has a confirmed or a relayed address.
    pub fn is_known(&self) -> bool {
        !(self.confirmed.is_empty() && self.relayed.is_empty())
    }

    /// The addresses to announce, the most reliable first.
    pub fn addresses(&self) -> Vec<Multiaddr> {
        let own = outward(self.listening.clone()).into_iter();
        let own = own.filter(|address| !self.confirmed.contains(address));
        self.confirmed.iter().chain(self.relayed.iter().flatten()).cloned().chain(own).collect()
    }
}

impl fmt::Display for Reach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list =
            |all: &[Multiaddr]| Vec::from_iter(all.iter().map(Multiaddr::to_string)).join(" and ");
        match (&self.confirmed[..], self.relayed.len()) {
            ([], 0) => write!(f, "only where it listens, at {}", list(&self.addresses())),
            ([], 1) => f.write_str("through 1 relay, or by hole punching"),
            ([], relays) => write!(f, "through {relays} relays, or by hole punching"),
            (confirmed, _) => write!(f, "directly, at {}", list(confirmed)),
        }
    }
}

struct Relay {
    listener: ListenerId,
    addresses: Vec<Multiaddr>,
    has_accepted: bool,
}

#[derive(Default)]
pub(super) struct ReachTracker {
    pub(super) reach: watch::Sender<Reach>,
    /// The addresses that have been proposed to AutoNAT and for hole punching.
    candidates: BTreeSet<Multiaddr>,
    confirmed: BTreeSet<Multiaddr>,
    relays: BTreeMap<PeerId, Relay>,
    ended: BTreeMap<PeerId, Instant>,
    doubted_at: Option<Instant>,
}

impl ReachTracker {
    /// Recomputes [`Reach`] after a change in our sockets, our observed addresses or the relays.
    pub(super) fn update(&mut self, swarm: &mut Swarm<Behaviour>, links: &Links, role: Role) {
        let mut listening = Vec::from_iter(swarm.listeners().filter(|it| !is_relayed(it)).cloned());
        listening.sort();
        // Assume the same port outside: most NATs preserve it, and so does port forwarding.
        let seen_at = links.seen_at();
        let outside = seen_at.iter().flat_map(|ip| {
            let is_alike =
                |it: &&Multiaddr| ip_of(it).is_some_and(|own| own.is_ipv4() == ip.is_ipv4());
            listening.iter().filter(is_alike).map(|address| with_ip(address, *ip))
        });
        let candidates = BTreeSet::from_iter(outside);
        for new in candidates.difference(&self.candidates) {
            swarm.behaviour_mut().streams.suggest(new.clone());
        }
        // A relay must advertise some external address, and its clients have dialed one of these.
        for own in outward(listening.clone()).into_iter().filter(|_| role.is_node()) {
            if swarm.external_addresses().all(|known| *known != own) {
                swarm.add_external_address(own);
            }
        }
        let is_current = |it: &&Multiaddr| ip_of(it).is_some_and(|ip| seen_at.contains(&ip));
        let confirmed = self.confirmed.iter().filter(is_current).cloned().collect();
        let relays = self.relays.values().filter(|relay| relay.has_accepted);
        let relayed = relays.map(|relay| relay.addresses.clone()).collect();
        let reach = Reach { listening, confirmed, relayed };
        self.reach.send_if_modified(|held| std::mem::replace(held, reach) != *held);
        self.candidates = candidates;
    }

    /// Keeps reservations at some of `nodes`, unless an address is confirmed and not in doubt.
    pub(super) fn keep_relays(
        &mut self,
        swarm: &mut Swarm<Behaviour>,
        links: &Links,
        nodes: &[Contact],
    ) {
        self.ended.retain(|_, at| at.elapsed() < RELAY_PAUSE);
        self.doubted_at.take_if(|at| at.elapsed() >= DOUBT_TIME);
        if !self.reach.borrow().confirmed.is_empty() && self.doubted_at.is_none() {
            let relays = std::mem::take(&mut self.relays);
            return relays.values().for_each(|relay| _ = swarm.remove_listener(relay.listener));
        }
        for Contact { peer, addresses } in nodes {
            let is_new = !self.relays.contains_key(peer) && !self.ended.contains_key(peer);
            let Some(dialed) = links.dialed(*peer).filter(|_| is_new && self.relays.len() < RELAYS)
            else {
                continue;
            };
            let through = |it: Multiaddr| it.with(Protocol::P2p(*peer)).with(Protocol::P2pCircuit);
            // Also offer the other transport, since a buyer's firewall may allow only that one.
            let others = addresses.iter().filter_map(|it| Some(with_ip(it, ip_of(dialed)?)));
            let other = others.into_iter().find(|address| address != dialed);
            let addresses = Vec::from_iter([dialed.clone()].into_iter().chain(other).map(through));
            if let Ok(listener) = swarm.listen_on(addresses[0].clone()) {
                self.relays.insert(*peer, Relay { listener, addresses, has_accepted: false });
            }
        }
    }

    pub(super) fn note_accepted(&mut self, relay: PeerId) {
        self.relays.entry(relay).and_modify(|relay| relay.has_accepted = true);
    }

    pub(super) fn note_closed(&mut self, listener: ListenerId) {
        let closed = self.relays.extract_if(.., |_, relay| relay.listener == listener);
        self.ended.extend(closed.map(|(peer, _)| (peer, Instant::now())));
    }

    pub(super) fn note_confirmed(&mut self, address: Multiaddr) {
        if self.candidates.contains(&address) {
            self.confirmed.insert(address);
        }
    }

    pub(super) fn doubt(&mut self) {
        self.doubted_at = Some(Instant::now());
    }
}
