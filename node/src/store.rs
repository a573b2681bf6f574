//! A node's book, with a copy in sled so that a restart begins with it.
//!
//! Everything here can be fetched from peers again, so a write that fails is only logged.

use std::{
    collections::HashSet,
    fs,
    path::Path,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use anyhow::Context;
use gpumart_market::{Book, BookError, HostKey, VerdictKey, Verdicts};
use gpumart_net::{Network, Topic};
use gpumart_protocol::{Announcement, Label, Message, PeerKey, Signed, StandingBid, Verdict};
use libp2p::PeerId;
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use serde_json::json;
use tokio::sync::Notify;

use crate::{feed::Feed, probe_queue::ProbeQueue};

/// sled's default is 1 GiB, and the book is in memory anyway.
const CACHE_BYTES: u64 = 16 << 20;
const MAX_HOSTS: usize = 1 << 18;
const MAX_BYTES: usize = 128 << 20;

pub(crate) struct Store {
    pub(crate) network: Label,
    book: RwLock<Book>,
    tree: sled::Tree,
    verdicts: sled::Tree,
    /// Its keys are the established providers.
    established: sled::Tree,
    /// The hosts whose rows are out of date.
    unsaved: Mutex<HashSet<HostKey>>,
    pub(crate) probe_queue: ProbeQueue,
    pub(crate) cleared: Notify,
    pub(crate) reconciled_bytes: AtomicU64,
    /// How many messages it has accepted, and how many refused.
    pub(crate) judged: [AtomicU64; 2],
    pub(crate) feed: Feed,
    pub(crate) history: sled::Tree,
}

impl Store {
    pub(crate) fn open(path: &Path, network: &Network) -> anyhow::Result<Self> {
        let start_anew = |error: sled::Error| {
            tracing::warn!("the stored book is damaged, and is set aside: {error}");
            let aside = path.with_extension("damaged");
            let _ = fs::remove_dir_all(&aside);
            fs::rename(path, aside)?;
            Self::load(path, network)
        };
        let store = Self::load(path, network).or_else(start_anew);
        store.with_context(|| format!("cannot open the book in {}", path.display()))
    }

    fn load(path: &Path, network: &Network) -> sled::Result<Self> {
        let db = sled::Config::new().path(path).cache_capacity(CACHE_BYTES).open()?;
        let open = |name: &str| db.open_tree(format!("{name}/1/{}", network.id));
        let (tree, verdicts) = (open("announcements")?, open("verdicts")?);
        let established = open("established")?;
        let mut book = Book::bounded(network.allow_simulated, MAX_HOSTS, MAX_BYTES);
        for key in established.iter().keys() {
            if let Ok(provider) = String::from_utf8_lossy(&key?).parse() {
                book.establish(provider, true);
            }
        }
        restore(&tree, &network.id, |announcement| book.restore(announcement))?;
        restore(&verdicts, &network.id, |verdict| book.restore_verdict(verdict).map(drop))?;
        Ok(Self {
            network: network.id.clone(),
            book: RwLock::new(book),
            tree,
            verdicts,
            established,
            unsaved: Mutex::default(),
            probe_queue: ProbeQueue::default(),
            cleared: Notify::new(),
            reconciled_bytes: AtomicU64::default(),
            judged: Default::default(),
            feed: Feed::default(),
            history: open("history")?,
        })
    }

    pub(crate) fn book(&self) -> RwLockReadGuard<'_, Book> {
        self.book.read()
    }

    /// Bids are not stored: their bidders renew them.
    pub(crate) fn insert_bid(&self, new: Signed<StandingBid>, now: u64) -> Result<(), BookError> {
        let bidder = new.signer();
        self.book.write().bids.insert(new, now)?;
        self.feed.emit("bid", || json!({ "bidder": bidder }));
        Ok(())
    }

    /// Runs a clearing round, and wakes the waiting bidders if it made any award.
    pub(crate) fn clear(&self, now: u64) {
        let awards = self.book().clear(now);
        if !awards.is_empty() {
            self.book.write().bids.record_awards(awards);
            self.cleared.notify_waiters();
        }
    }

    /// Probes a provider even if the book is full, since the book makes room for one that answers.
    fn insert(
        &self,
        new: Signed<Announcement>,
        source: Option<PeerId>,
        now: u64,
    ) -> Result<(), BookError> {
        let is_established = self.book().is_established(new.signer());
        let probe = self.probe_queue.request(&new, source, is_established);
        let key = (new.signer(), new.host.name.clone());
        let mut book = self.book.write();
        let is_news = self.feed.listeners() > 0 && Feed::is_news(book.announcement(&key), &new);
        let taken = book.insert(new, now);
        if taken.is_ok() && (is_news || is_established) {
            book.announcement(&key).inspect(|new| self.feed.note(new, is_news, is_established));
        }
        drop(book);
        if let (Some(probe), Ok(()) | Err(BookError::Full)) = (probe, &taken) {
            self.probe_queue.add(probe);
        }
        taken.map(|()| _ = self.unsaved.lock().insert(key))
    }

    pub(crate) fn establish(
        &self,
        provider: PeerKey,
        answered: Option<Signed<Announcement>>,
        now: u64,
    ) {
        let (mut book, has_answered) = (self.book.write(), answered.is_some());
        let is_news = book.is_established(provider) != has_answered;
        book.establish(provider, has_answered);
        let host = answered.and_then(|announcement| {
            let key = (provider, announcement.host.name.clone());
            book.insert(announcement, now).ok().map(|()| key)
        });
        drop(book);
        self.unsaved.lock().extend(host);
        if is_news {
            log_failure(match has_answered {
                true => self.established.insert(provider.to_string(), &[]),
                false => self.established.remove(provider.to_string()),
            });
        }
    }

    pub(crate) fn insert_verdict(&self, new: Signed<Verdict>, now: u64) -> Result<(), BookError> {
        let mut book = self.book.write();
        for evicted in book.insert_verdict(new.clone(), now)? {
            log_failure(self.verdicts.remove(verdict_key_text(&evicted)));
        }
        self.feed.emit("verdict", || json!({ "provider": new.provider, "host": new.host }));
        log_failure(self.verdicts.insert(verdict_key_text(&Verdicts::key(&new)), new.bytes()));
        Ok(())
    }

    /// Verifies and stores a message. `source` is the peer that gossiped it, if any.
    pub(crate) fn take(
        &self,
        topic: Topic,
        bytes: &[u8],
        source: Option<PeerId>,
        now: u64,
    ) -> Result<(), BookError> {
        let take = || match topic {
            Topic::Announcements => self.insert(Signed::open(bytes, &self.network)?, source, now),
            Topic::Verdicts => self.insert_verdict(Signed::open(bytes, &self.network)?, now),
            Topic::Bids => self.insert_bid(Signed::open(bytes, &self.network)?, now),
        };
        let taken = take();
        self.judged[usize::from(taken.is_err())].fetch_add(1, Relaxed);
        taken
    }

    /// Forgets what has expired, and brings the stored copy up to date.
    pub(crate) fn tidy(&self, now: u64) {
        let mut book = self.book.write();
        book.bids.forget_expired(now);
        for key in book.forget_verdicts(now) {
            log_failure(self.verdicts.remove(verdict_key_text(&key)));
        }
        let gone = book.forget_expired(now);
        let lapsed =
            Vec::from_iter(gone.iter().map(|key| key.0).filter(|it| !book.is_established(*it)));
        drop(book);
        lapsed.iter().for_each(|key| log_failure(self.established.remove(key.to_string())));
        let changed = std::mem::take(&mut *self.unsaved.lock());
        for key in gone.into_iter().chain(changed) {
            let bytes = self.book().announcement(&key).map(Signed::shared_bytes);
            log_failure(match bytes {
                Some(bytes) => self.tree.insert(key_text(&key), &*bytes),
                None => self.tree.remove(key_text(&key)),
            });
        }
        log_failure(self.tree.flush());
        let book = self.book();
        self.probe_queue.tidy(|provider| book.is_established(provider));
    }
}

/// A host's key as text, in sled and in cursors.
pub(crate) fn key_text((provider, host): &HostKey) -> String {
    format!("{provider}/{host}")
}

pub(crate) fn verdict_key_text((verifier, host): &VerdictKey) -> String {
    format!("{verifier}/{}", key_text(host))
}

pub(crate) fn parse_key(text: &str) -> Option<HostKey> {
    let (provider, host) = text.split_once('/')?;
    Some((provider.parse().ok()?, host.parse().ok()?))
}

pub(crate) fn parse_verdict_key(text: &str) -> Option<VerdictKey> {
    let (verifier, host) = text.split_once('/')?;
    Some((verifier.parse().ok()?, parse_key(host)?))
}

/// Hands each row to `keep`, and deletes those that are refused.
fn restore<T: Message>(
    tree: &sled::Tree,
    network: &Label,
    mut keep: impl FnMut(Signed<T>) -> Result<(), BookError>,
) -> sled::Result<()> {
    for row in tree {
        let (key, bytes) = row?;
        if Signed::open(&bytes, network).map_err(BookError::from).and_then(&mut keep).is_err() {
            tree.remove(key)?;
        }
    }
    Ok(())
}

pub(crate) fn log_failure<T>(result: sled::Result<T>) {
    if let Err(error) = result {
        tracing::warn!("cannot write the book to disk: {error}");
    }
}
