//! Stores each host's newest announcement, and keeps the index and the verdicts in step with it.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
};

use gpumart_protocol::{Announcement, Evidence, Label, MAX_CLOCK_SKEW_S, PeerKey, Signed, Verdict};

use crate::{
    Bids, VerdictKey, Verdicts,
    error::{BookError, MAX_HOSTS_PER_PROVIDER},
    host::{HostEntry, HostKey},
    index::Index,
};

/// Enough to make room for the largest announcement by evicting the smallest ones.
const MAX_EVICTIONS: usize = 512;
/// The extra bytes that each score is charged for its row in the index.
const SCORE_BYTES: usize = 48;

/// The offers, bids and verdicts that one peer knows of. The default book has room for no host.
#[derive(Debug, Default)]
pub struct Book {
    /// The bids that wait for capacity.
    pub bids: Bids,
    verdicts: Verdicts,
    /// Each host's position in `slots`, which is how the index refers to it.
    hosts: BTreeMap<HostKey, u32>,
    slots: Vec<Option<Box<HostEntry>>>,
    free_slots: Vec<u32>,
    pub(crate) index: Index,
    hosts_per_provider: BTreeMap<PeerKey, usize>,
    bytes: usize,
    max_bytes: usize,
    max_hosts: usize,
    /// Providers that have answered a quote request. Their hosts rank first and may evict others.
    pub(crate) established: BTreeSet<PeerKey>,
    /// The slots of the hosts whose provider is not established.
    unestablished: BTreeSet<u32>,
    /// The slots of the hosts that sell tokens.
    pub(crate) token_hosts: BTreeSet<u32>,
    /// The hosts evicted since the last [`Self::forget_expired`].
    evicted: Vec<HostKey>,
    allow_simulated: bool,
}

fn charged_bytes(host: &HostEntry) -> usize {
    let scores: usize = host.listings().map(|listing| listing.offer.scores.len()).sum();
    host.announcement.bytes().len() + scores * SCORE_BYTES
}

impl Book {
    /// Creates an empty book with no limit on hosts or bytes.
    pub fn new(allow_simulated: bool) -> Self {
        Self::bounded(allow_simulated, usize::MAX, usize::MAX)
    }

    /// Creates an empty book with limits on its hosts and on the bytes of their announcements.
    pub fn bounded(allow_simulated: bool, max_hosts: usize, max_bytes: usize) -> Self {
        Self { allow_simulated, max_hosts, max_bytes, ..Self::default() }
    }

    /// Inserts an announcement, replacing the host's older one.
    pub fn insert(&mut self, new: Signed<Announcement>, now: u64) -> Result<(), BookError> {
        new.check_validity(now)?;
        self.restore(new)
    }

    /// Inserts an announcement that was stored before a restart. It may have expired, and then
    /// serves only to reject replays of older ones.
    pub fn restore(&mut self, new: Signed<Announcement>) -> Result<(), BookError> {
        let (key, mut new) = ((new.signer(), new.host.name.clone()), Box::new(HostEntry::new(new)));
        let simulated = new.listings().any(|it| it.offer.evidence == Evidence::Simulated)
            || new.tokens.as_ref().is_some_and(|it| it.simulated);
        if simulated && !self.allow_simulated {
            return Err(BookError::Simulated);
        }
        let slot = self.hosts.get(&key).copied();
        let (old, offered) = (slot.map(|slot| self.host(slot)), new.announcement.sequence);
        if let Some(held) = old.map(|old| old.announcement.sequence).filter(|it| *it >= offered) {
            return Err(BookError::Replayed { offered, held });
        }
        let (old_bytes, is_new) = (old.map_or(0, charged_bytes), old.is_none());
        if is_new && self.hosts_per_provider.get(&key.0) >= Some(&MAX_HOSTS_PER_PROVIDER) {
            return Err(BookError::Full);
        }
        new.is_established = self.established.contains(&key.0);
        new.kinds = new.shapes().into_iter().map(|shape| self.index.kind(shape)).collect();
        if !self.index.has_room(&new) || !self.make_room(&new, old_bytes, is_new) {
            return Err(BookError::Full);
        }
        self.bytes = self.bytes - old_bytes + charged_bytes(&new);
        new.set_verdicts(self.verdicts.on(&key));
        let slot = slot.unwrap_or_else(|| self.add_slot(key));
        if is_new && !new.is_established {
            self.unestablished.insert(slot);
        }
        match new.tokens {
            Some(_) => self.token_hosts.insert(slot),
            None => self.token_hosts.remove(&slot),
        };
        let held = &mut self.slots[slot as usize];
        self.index.replace(slot, held.as_deref(), Some(&new));
        *held = Some(new);
        Ok(())
    }

    fn make_room(&mut self, new: &HostEntry, old_bytes: usize, is_new: bool) -> bool {
        for _ in 0..MAX_EVICTIONS {
            if self.bytes - old_bytes + charged_bytes(new) <= self.max_bytes
                && self.hosts.len() + usize::from(is_new) <= self.max_hosts
            {
                return true;
            }
            let Some(&slot) = self.unestablished.last().filter(|_| new.is_established) else {
                break;
            };
            let key = self.remove(slot);
            self.evicted.push(key);
        }
        false
    }

    fn remove(&mut self, slot: u32) -> HostKey {
        let host = self.slots[slot as usize].take().expect("only a held host's slot is named");
        let key = (host.announcement.signer(), host.announcement.host.name.clone());
        self.index.replace(slot, Some(&host), None);
        self.bytes -= charged_bytes(&host);
        match self.hosts_per_provider.get_mut(&key.0) {
            Some(hosts) if *hosts > 1 => *hosts -= 1,
            _ => drop(self.hosts_per_provider.remove(&key.0)),
        }
        self.hosts.remove(&key);
        self.unestablished.remove(&slot);
        self.token_hosts.remove(&slot);
        self.free_slots.push(slot);
        key
    }

    /// Records whether a provider has answered a quote request. The record goes with its last host.
    pub fn establish(&mut self, provider: PeerKey, has_answered: bool) {
        let set = &mut self.established;
        if !(if has_answered { set.insert(provider) } else { set.remove(&provider) }) {
            return;
        }
        for slot in Vec::from_iter(self.slots_of(provider)) {
            let Some(host) = &mut self.slots[slot as usize] else { continue };
            host.is_established = has_answered;
            if has_answered {
                self.unestablished.remove(&slot);
            } else {
                self.unestablished.insert(slot);
            }
            self.index.update_sketches(slot, host);
        }
    }

    /// How many hosts are stored, including expired ones.
    pub fn host_count(&self) -> usize {
        self.hosts.len()
    }

    /// Whether a provider has answered a quote request.
    pub fn is_established(&self, provider: PeerKey) -> bool {
        self.established.contains(&provider)
    }

    fn slots_of(&self, provider: PeerKey) -> impl Iterator<Item = u32> {
        // No label sorts before a single space.
        let hosts = self.hosts.range((provider, Label::lossy(" "))..);
        hosts.take_while(move |((key, _), _)| *key == provider).map(|(_, slot)| *slot)
    }

    /// One host's newest announcement, even if it has expired.
    pub fn announcement(&self, key: &HostKey) -> Option<&Signed<Announcement>> {
        Some(&self.host(self.slot(key)?).announcement)
    }

    fn add_slot(&mut self, key: HostKey) -> u32 {
        let slot = self.free_slots.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() as u32 - 1
        });
        *self.hosts_per_provider.entry(key.0).or_default() += 1;
        self.hosts.insert(key, slot);
        slot
    }

    pub(crate) fn host(&self, slot: u32) -> &HostEntry {
        self.slots[slot as usize].as_deref().expect("only a held host's slot is named")
    }

    pub(crate) fn slot(&self, key: &HostKey) -> Option<u32> {
        self.hosts.get(key).copied()
    }

    /// What verifiers have said of its hosts.
    pub fn verdicts(&self) -> &Verdicts {
        &self.verdicts
    }

    /// Inserts a verdict, replacing its verifier's older one on that host. Returns those evicted.
    pub fn insert_verdict(
        &mut self,
        new: Signed<Verdict>,
        now: u64,
    ) -> Result<Vec<VerdictKey>, BookError> {
        new.check_validity(now)?;
        self.restore_verdict(new)
    }

    /// Like [`Self::insert_verdict`], for one stored before a restart, even if it has expired.
    pub fn restore_verdict(&mut self, new: Signed<Verdict>) -> Result<Vec<VerdictKey>, BookError> {
        let key = Verdicts::key(&new);
        let evicted = self.verdicts.insert(new)?;
        evicted.iter().chain([&key]).for_each(|key| self.renew_audit(key));
        Ok(evicted)
    }

    /// Drops the verdicts that need not be remembered any more, and returns them.
    pub fn forget_verdicts(&mut self, now: u64) -> Vec<VerdictKey> {
        let gone = self.verdicts.forget_expired(now);
        gone.iter().for_each(|key| self.renew_audit(key));
        gone
    }

    fn renew_audit(&mut self, key: &VerdictKey) {
        let Some(slot) = self.slot(&key.1) else { return };
        let Some(host) = &mut self.slots[slot as usize] else { return };
        host.set_verdict(key.0, self.verdicts.get(key));
        self.index.update_sketches(slot, host);
    }

    /// Drops the hosts that need not be remembered any more. Returns them and the evicted hosts.
    ///
    /// An announcement stops matching at its expiry, but stays until all older ones must have
    /// expired too. Otherwise one of those could be replayed to undo a withdrawal.
    pub fn forget_expired(&mut self, now: u64) -> Vec<HostKey> {
        let (memory_s, mut old) = (Announcement::MAX_LIFETIME_S + MAX_CLOCK_SKEW_S, Vec::new());
        for (slot, held) in (0..).zip(&mut self.slots) {
            let Some(host) = held.as_mut().filter(|it| it.announcement.expires_at <= now) else {
                continue;
            };
            self.index.replace(slot, Some(host), None);
            host.kinds = Box::default();
            if host.announcement.issued_at.saturating_add(memory_s) <= now {
                old.push(slot);
            }
        }
        let mut keys = std::mem::take(&mut self.evicted);
        keys.extend(old.into_iter().map(|slot| self.remove(slot)));
        self.established.retain(|provider| self.hosts_per_provider.contains_key(provider));
        keys
    }

    /// The unexpired announcements of the hosts that follow `after`, withdrawals included.
    pub fn announcements(
        &self,
        after: Option<HostKey>,
        now: u64,
    ) -> impl Iterator<Item = &Signed<Announcement>> {
        self.hosts_after(after, now).map(|host| &host.announcement)
    }

    pub(crate) fn hosts_after(
        &self,
        after: Option<HostKey>,
        now: u64,
    ) -> impl Iterator<Item = &HostEntry> {
        let range = (after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        let held = self.hosts.range(range).map(|(_, slot)| self.host(*slot));
        held.filter(move |held| held.announcement.expires_at > now)
    }

    /// One provider's unexpired announcements.
    pub fn hosts_of(
        &self,
        provider: PeerKey,
        now: u64,
    ) -> impl Iterator<Item = &Signed<Announcement>> {
        let hosts = self.slots_of(provider).map(|slot| &self.host(slot).announcement);
        hosts.filter(move |held| held.expires_at > now)
    }

    /// Whether a host's newest announcement says that it has stopped.
    pub fn has_withdrawn(&self, host: &HostKey) -> bool {
        self.hosts.get(host).is_some_and(|slot| self.host(*slot).has_withdrawn())
    }

    #[cfg(test)]
    pub(crate) fn hosts(&self) -> impl Iterator<Item = &HostEntry> {
        self.slots.iter().flatten().map(|host| &**host)
    }
}

#[cfg(test)]
mod tests {
    use gpumart_protocol::sample::{self, NOW};

    use super::*;

    fn priced(seed: u8, sequence: u64, price: &str) -> Signed<Announcement> {
        let offers = vec![sample::offer("H100 SXM", None, price)];
        sample::signed(seed, &sample::announcement(sequence, offers))
    }

    fn prices(book: &Book, now: u64) -> Vec<String> {
        let found = book.matches(&crate::Demand::default(), 9, now);
        found.iter().map(|listing| listing.offer.price_per_hour.to_string()).collect()
    }

    #[test]
    fn a_newer_announcement_replaces_and_an_older_one_is_a_replay() {
        let mut book = Book::new(false);
        book.insert(priced(1, 1, "3"), NOW).unwrap();
        book.insert(priced(1, 2, "2"), NOW).unwrap();
        for offered in [1, 2] {
            let refusal = book.insert(priced(1, offered, "1"), NOW);
            assert_eq!(refusal, Err(BookError::Replayed { offered, held: 2 }));
        }
        assert_eq!(prices(&book, NOW), ["2.00"]);
    }

    #[test]
    fn an_offer_stops_at_its_expiry() {
        let mut book = Book::new(false);
        book.insert(priced(1, 1, "3"), NOW).unwrap();
        assert_eq!((prices(&book, NOW + 89).len(), prices(&book, NOW + 90).len()), (1, 0));
        let late = book.insert(priced(2, 1, "3"), NOW + 95);
        assert_eq!(late, Err(gpumart_protocol::MessageError::Expired(5).into()));
    }

    #[test]
    fn a_replay_cannot_undo_a_withdrawal_that_has_expired() {
        let mut long_lived = (*priced(1, 1, "3")).clone();
        long_lived.expires_at = NOW + Announcement::MAX_LIFETIME_S;
        let long_lived = sample::signed(1, &long_lived);

        let mut book = Book::new(false);
        book.insert(sample::signed(1, &sample::announcement(2, vec![])), NOW).unwrap();
        for now in NOW..NOW + 700 {
            book.forget_expired(now);
            assert!(book.insert(long_lived.clone(), now).is_err(), "after {} s", now - NOW);
        }
        assert_eq!((book.hosts.len(), book.hosts_per_provider.len(), book.bytes), (0, 0, 0));
    }

    #[test]
    fn a_full_book_refuses_new_hosts_and_still_takes_updates() {
        let mut book = Book { max_bytes: priced(1, 1, "3").bytes().len(), ..Book::new(false) };
        book.insert(priced(1, 1, "3"), NOW).unwrap();
        assert_eq!(book.insert(priced(2, 1, "3"), NOW), Err(BookError::Full));
        book.insert(priced(1, 2, "2"), NOW).unwrap();
    }

    #[test]
    fn a_provider_that_answers_ranks_first_and_no_flood_pushes_it_out() {
        let mut book = Book::bounded(false, 4, usize::MAX);
        let key = |seed| sample::identity(seed).key();
        book.insert(priced(1, 1, "3"), NOW).unwrap();
        book.establish(key(1), true);
        let taken = (10..99).filter(|seed| book.insert(priced(*seed, 1, "1"), NOW).is_ok()).count();
        assert_eq!((taken, prices(&book, NOW).join(" ")), (3, "3.00 1.00 1.00 1.00".to_owned()));

        book.establish(key(2), true);
        book.insert(priced(2, 1, "2"), NOW).unwrap();
        assert_eq!(prices(&book, NOW), ["2.00", "3.00", "1.00", "1.00"]);
        assert_eq!(book.forget_expired(NOW).len(), 1);
        book.establish(key(1), false);
        assert_eq!(prices(&book, NOW), ["2.00", "1.00", "1.00", "3.00"]);
    }

    #[test]
    fn simulated_cards_need_a_network_that_allows_them() {
        let mut message = (*priced(1, 1, "3")).clone();
        message.offers[0].evidence = Evidence::Simulated;
        let signed = sample::signed(1, &message);
        assert_eq!(Book::new(false).insert(signed.clone(), NOW), Err(BookError::Simulated));
        assert_eq!(Book::new(true).insert(signed, NOW), Ok(()));
    }
}
