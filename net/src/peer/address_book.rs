//! The nodes that this peer knows of, and which to try next. Its file is only a cache.

use std::{
    fs,
    time::{Duration, Instant},
};

use gpumart_protocol::Backoff;
use libp2p::PeerId;
use rand::seq::SliceRandom;
use serde::{Deserialize, Serialize};

use crate::{
    contact::{Contact, bare, outward},
    file::{read_text, replace_file},
    network::Network,
};

const VERSION: u32 = 1;
const MAX_NODES: usize = 256;
const MAX_ADDRESSES: usize = 8;
const MAX_FILE_BYTES: u64 = 1 << 20;
const BACKOFF: Backoff = Backoff::new(250, 60_000);
/// Bootstrap nodes are retried sooner, since a partitioned network rejoins through them.
const BOOTSTRAP_BACKOFF: Backoff = Backoff::new(250, 2000);

/// A node in the address book.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KnownNode {
    /// Its id and addresses.
    pub contact: Contact,
    /// The number of consecutive failures.
    pub(crate) failures: u8,
    /// Whether it is a bootstrap node, named by the network file or the user.
    #[serde(skip)]
    pub(crate) is_bootstrap: bool,
    #[serde(skip)]
    pub(crate) is_connected: bool,
    /// Whether a daemon has chosen to stay connected to it.
    #[serde(skip)]
    pub is_kept: bool,
    #[serde(skip)]
    next_try: Option<Instant>,
}

impl KnownNode {
    fn new(contact: Contact, is_bootstrap: bool) -> Self {
        let (failures, is_connected, next_try) = Default::default();
        Self { contact, failures, is_bootstrap, is_connected, is_kept: is_bootstrap, next_try }
    }
}

#[derive(Serialize, Deserialize)]
struct SavedNodes {
    version: u32,
    nodes: Vec<KnownNode>,
}

/// The nodes that a peer knows of.
#[derive(Debug)]
pub struct AddressBook {
    network: Network,
    own: PeerId,
    /// The bootstrap nodes, and then the others in a random order.
    entries: Vec<KnownNode>,
    has_changed: bool,
    /// When the nodes were last asked for others.
    pub(crate) asked_at: Option<Instant>,
}

impl AddressBook {
    pub(super) fn load(network: &Network, own: PeerId) -> Self {
        let first = network.bootstrap_nodes().into_iter().filter(|node| node.peer != own);
        let entries = first.map(|node| KnownNode::new(node, true)).collect();
        let mut address_book =
            Self { network: network.clone(), own, entries, has_changed: false, asked_at: None };
        let text = network.address_book.as_ref().and_then(|it| read_text(it, MAX_FILE_BYTES).ok());
        let file = text.and_then(|text| serde_json::from_str::<SavedNodes>(&text).ok());
        let mut stored = file.filter(|it| it.version == VERSION).map_or(Vec::new(), |it| it.nodes);
        stored.shuffle(&mut rand::rng());
        for KnownNode { contact, failures, .. } in stored {
            if let Some(entry) = address_book.learn(contact) {
                entry.failures = failures;
            }
        }
        Self { has_changed: false, ..address_book }
    }

    /// The nodes, best first: the bootstrap nodes, then those that have failed least.
    pub(crate) fn nodes(&self) -> Vec<KnownNode> {
        let mut all = self.entries.clone();
        all.sort_by_key(|it| if it.is_bootstrap { 0 } else { 1 + u16::from(it.failures) });
        all
    }

    /// The connected nodes, with the bootstrap nodes first.
    pub fn connected(&self) -> impl Iterator<Item = &KnownNode> {
        self.entries.iter().filter(|entry| entry.is_connected)
    }

    /// Whether no node is known.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Looks up a node.
    pub fn get(&self, peer: PeerId) -> Option<&KnownNode> {
        self.entries.iter().find(|entry| entry.contact.peer == peer)
    }

    fn get_mut(&mut self, peer: PeerId) -> Option<&mut KnownNode> {
        self.entries.iter_mut().find(|entry| entry.contact.peer == peer)
    }

    /// Adds a node that a peer reported. That is unverified, so it replaces only a failed entry.
    pub(crate) fn learn(&mut self, Contact { peer, addresses }: Contact) -> Option<&mut KnownNode> {
        let mut addresses = outward(addresses.into_iter().map(bare).collect());
        addresses.retain(|address| self.network.check_address(address).is_ok());
        addresses.sort();
        addresses.dedup();
        addresses.truncate(MAX_ADDRESSES);
        if peer == self.own || addresses.is_empty() {
            return None;
        }
        let known = self.entries.iter().position(|entry| entry.contact.peer == peer);
        let badness = |at: &usize| (!self.entries[*at].is_bootstrap, self.entries[*at].failures);
        let worst = || (0..self.entries.len()).max_by_key(badness);
        if let Some(at) = known.or_else(|| worst().filter(|_| self.entries.len() >= MAX_NODES)) {
            let KnownNode { contact, is_bootstrap, failures, .. } = &self.entries[at];
            let is_same = contact.peer == peer && contact.addresses == addresses;
            if *is_bootstrap || *failures == 0 || is_same {
                return None;
            }
            self.entries.remove(at);
        }
        let firsts = self.entries.iter().filter(|entry| entry.is_bootstrap).count();
        let at = rand::random_range(firsts..=self.entries.len());
        self.entries.insert(at, KnownNode::new(Contact { peer, addresses }, false));
        self.has_changed = true;
        self.entries.get_mut(at)
    }

    pub(super) fn note_connected(&mut self, peer: PeerId, is_connected: bool) {
        let Some(entry) = self.get_mut(peer) else { return };
        let is_mended =
            is_connected && std::mem::take(&mut entry.failures) > 0 && !entry.is_bootstrap;
        entry.is_connected = is_connected;
        // Always pause, so that a node that disconnects at once is not redialed in a tight loop.
        entry.next_try = Some(Instant::now() + BACKOFF.pause(0));
        self.has_changed |= is_mended;
    }

    pub(crate) fn note_failure(&mut self, peer: PeerId) {
        let Some(entry) = self.get_mut(peer).filter(|entry| !entry.is_connected) else { return };
        let pause = if entry.is_bootstrap { BOOTSTRAP_BACKOFF } else { BACKOFF }
            .pause(entry.failures.into());
        (entry.next_try, entry.is_kept) = (Some(Instant::now() + pause), entry.is_bootstrap);
        let is_news = !entry.is_bootstrap && entry.failures < 8;
        entry.failures = entry.failures.saturating_add(1);
        self.has_changed |= is_news;
    }

    /// Marks nodes as kept until `wanted` are likely to answer, and returns those to dial now.
    pub(super) fn due(&mut self, wanted: usize) -> Vec<Contact> {
        let now = Instant::now();
        let is_due = |entry: &KnownNode| entry.next_try.is_none_or(|at| at <= now);
        let is_hopeful = |it: &&KnownNode| it.is_kept && (it.failures == 0 || !it.is_bootstrap);
        let lacking = wanted.saturating_sub(self.entries.iter().filter(is_hopeful).count());
        let mut spare =
            Vec::from_iter(self.entries.iter_mut().filter(|it| !it.is_kept && is_due(it)));
        spare.sort_by_key(|entry| entry.failures);
        spare.into_iter().take(lacking).for_each(|entry| entry.is_kept = true);
        let due = self.entries.iter_mut().filter(|it| it.is_kept && !it.is_connected && is_due(it));
        let dial = |entry: &mut KnownNode| {
            entry.next_try = Some(now + Duration::from_secs(2));
            entry.contact.clone()
        };
        due.map(dial).collect()
    }

    /// If processes race, the last write wins. A failed write only slows the next start.
    pub(crate) fn save(&mut self) {
        let has_changed = std::mem::take(&mut self.has_changed);
        let Some(path) = self.network.address_book.as_ref().filter(|_| has_changed) else { return };
        let nodes = self.entries.iter().filter(|entry| !entry.is_bootstrap).cloned().collect();
        let write = || {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            replace_file(path, serde_json::to_vec(&SavedNodes { version: VERSION, nodes })?)
        };
        if let Err(error) = write() {
            tracing::debug!("cannot write {}: {error}", path.display());
        }
    }
}

#[cfg(test)]
mod tests {
    use gpumart_protocol::Label;

    use super::*;
    use crate::Home;

    fn node(ip: &str) -> Contact {
        let addresses = vec![format!("/ip4/{ip}/tcp/1").parse().unwrap()];
        Contact { peer: PeerId::random(), addresses }
    }

    #[test]
    fn nodes_are_remembered_and_hearsay_replaces_only_what_has_failed() {
        let (folder, own) = (tempfile::tempdir().unwrap(), PeerId::random());
        let mut network = Network::new(Label::lossy("lab"), true);
        network.attach_home(&Home::new(Some(folder.path().into())).unwrap()).unwrap();
        let mut address_book = AddressBook::load(&network, own);
        assert!(address_book.learn(node("192.0.2.1")).is_none());
        let all = Vec::from_iter((0..MAX_NODES).map(|_| node("127.0.0.1")));
        all.iter().for_each(|it| _ = address_book.learn(it.clone()));
        assert!(address_book.learn(node("127.0.0.2")).is_none());
        assert!(address_book.learn(Contact { peer: all[0].peer, ..node("127.0.0.2") }).is_none());
        address_book.note_failure(all[0].peer);
        address_book.save();

        let mut later = AddressBook::load(&network, own);
        assert_eq!(later.nodes()[MAX_NODES - 1].contact, all[0]);
        assert_eq!(later.due(3).len(), 3);
        assert!(later.learn(node("127.0.0.2")).is_some() && later.get(all[0].peer).is_none());
        fs::write(network.address_book.as_ref().unwrap(), "{").unwrap();
        assert!(AddressBook::load(&network, own).nodes().is_empty());
    }
}
