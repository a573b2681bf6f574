//! Stores each verifier's newest verdict on each host, and applies the trusted ones to offers.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
};

use gpumart_protocol::{Announcement, B256, Evidence, MAX_CLOCK_SKEW_S, PeerKey, Signed, Verdict};

use crate::{BookError, Flag, HostKey, Listing, Standing, host::HostEntry};

/// The limit for all verdicts together, which fits 65,536 of the usual size.
const MAX_BYTES: usize = 64 << 20;
/// One verifier may audit a large market, but not fill the table.
const MAX_BYTES_PER_VERIFIER: usize = 16 << 20;
/// The minimum size charged per verdict, so that a failure always fits in place of a pass.
const MIN_VERDICT_BYTES: usize = 1024;
/// The most verdicts on other hosts that are returned as evidence of a shared chip.
const MAX_CHIP_CONFLICTS: usize = 4;

/// Names a verdict: its verifier, and the host.
pub type VerdictKey = (PeerKey, HostKey);

/// The verdicts that one peer knows of, from any verifier. Trust is decided per demand.
#[derive(Debug, Default)]
pub struct Verdicts {
    held: BTreeMap<VerdictKey, Signed<Verdict>>,
    by_age: BTreeSet<(u64, VerdictKey)>,
    by_host: BTreeMap<HostKey, BTreeSet<PeerKey>>,
    chips: BTreeMap<(B256, PeerKey), BTreeSet<HostKey>>,
    bytes_per_verifier: BTreeMap<PeerKey, usize>,
    bytes: usize,
}

fn charged_bytes(verdict: &Signed<Verdict>) -> usize {
    verdict.bytes().len().max(MIN_VERDICT_BYTES)
}

impl Verdicts {
    /// A verdict's key.
    pub fn key(verdict: &Signed<Verdict>) -> VerdictKey {
        (verdict.signer(), (verdict.provider, verdict.host.clone()))
    }

    /// Inserts a verdict, replacing its verifier's older one on that host, and returns those
    /// evicted. The oldest are evicted first, so that a past flood cannot keep new verdicts out.
    pub(crate) fn insert(&mut self, new: Signed<Verdict>) -> Result<Vec<VerdictKey>, BookError> {
        if new.signer() == new.provider {
            return Err(BookError::OwnVerdict);
        }
        let key = Self::key(&new);
        let old = self.held.get(&key);
        if let Some(old) = old.filter(|old| old.sequence >= new.sequence) {
            return Err(BookError::Replayed { offered: new.sequence, held: old.sequence });
        }
        let others =
            self.bytes_per_verifier.get(&key.0).unwrap_or(&0) - old.map_or(0, charged_bytes);
        if others + charged_bytes(&new) > MAX_BYTES_PER_VERIFIER {
            return Err(BookError::TooManyVerdicts);
        }
        self.remove(&key);
        let mut evicted = Vec::new();
        while self.bytes + charged_bytes(&new) > MAX_BYTES
            && let Some((_, oldest)) = self.by_age.first().cloned()
        {
            self.remove(&oldest);
            evicted.push(oldest);
        }
        for chip in new.chips() {
            self.chips.entry((chip, key.0)).or_default().insert(key.1.clone());
        }
        self.bytes += charged_bytes(&new);
        *self.bytes_per_verifier.entry(key.0).or_default() += charged_bytes(&new);
        self.by_age.insert((new.issued_at, key.clone()));
        self.by_host.entry(key.1.clone()).or_default().insert(key.0);
        self.held.insert(key, new);
        Ok(evicted)
    }

    fn remove(&mut self, key: &VerdictKey) {
        let Some(old) = self.held.remove(key) else { return };
        for chip in old.chips() {
            let hosts = self.chips.entry((chip, key.0)).or_default();
            hosts.remove(&key.1);
            if hosts.is_empty() {
                self.chips.remove(&(chip, key.0));
            }
        }
        self.by_age.remove(&(old.issued_at, key.clone()));
        let verifiers = self.by_host.entry(key.1.clone()).or_default();
        verifiers.remove(&key.0);
        if verifiers.is_empty() {
            self.by_host.remove(&key.1);
        }
        self.bytes -= charged_bytes(&old);
        let own_bytes = self.bytes_per_verifier.entry(key.0).or_default();
        *own_bytes -= charged_bytes(&old);
        if *own_bytes == 0 {
            self.bytes_per_verifier.remove(&key.0);
        }
    }

    /// Drops and returns the verdicts whose predecessors must all have expired. Until then, an
    /// expired failure keeps an earlier pass from being replayed.
    pub(crate) fn forget_expired(&mut self, now: u64) -> Vec<VerdictKey> {
        let memory_s = Verdict::MAX_LIFETIME_S + MAX_CLOCK_SKEW_S;
        let old = self.by_age.iter().take_while(|(at, _)| at.saturating_add(memory_s) <= now);
        let keys: Vec<_> = old.map(|(_, key)| key.clone()).collect();
        keys.iter().for_each(|key| self.remove(key));
        keys
    }

    /// The unexpired verdicts that follow `after`.
    pub fn list(
        &self,
        after: Option<VerdictKey>,
        now: u64,
    ) -> impl Iterator<Item = &Signed<Verdict>> {
        let range = (after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        self.held.range(range).map(|(_, held)| held).filter(move |held| held.expires_at > now)
    }

    pub(crate) fn get(&self, key: &VerdictKey) -> Option<&Signed<Verdict>> {
        self.held.get(key)
    }

    /// Every verifier's verdict on a host.
    pub fn on(&self, host: &HostKey) -> impl Iterator<Item = &Signed<Verdict>> {
        let verifiers = self.by_host.get(host).into_iter().flatten();
        verifiers.filter_map(|by| self.held.get(&(*by, host.clone())))
    }

    /// Returns the standing of one of a host's listings, given the trusted verifiers.
    pub(crate) fn standing(
        &self,
        host: &HostEntry,
        number: usize,
        trust: &[PeerKey],
        now: u64,
    ) -> Standing {
        let Listing { announcement, offer, mut standing, .. } = host.listing(number);
        let (mut best, mut has_chips) = (None, false);
        for audit in &host.audits {
            if audit.expires_at > now && trust.contains(&audit.verifier) {
                let coverage = audit.coverage[number].filter(|_| !audit.has_failed);
                standing.audits.good += u8::from(coverage.is_some());
                standing.audits.bad += u8::from(audit.has_failed);
                (best, has_chips) = (best.max(coverage), has_chips || audit.has_chips);
            }
        }
        let is_other_host = |verdict: &&Signed<Verdict>| {
            (verdict.provider, &verdict.host) != (announcement.signer(), &announcement.host.name)
        };
        if standing.audits.bad > 0 {
            standing.flag = Some(Flag::FailedAudit);
        } else if has_chips && self.relevant_to(announcement, trust, now).iter().any(is_other_host)
        {
            standing.flag = Some(Flag::SharedChip);
        } else if let Some((level, gops)) = best.filter(|_| offer.evidence != Evidence::Simulated) {
            (standing.level, standing.gops) = (level, Some(gops));
        }
        standing
    }

    /// The trusted verdicts on a host, then those on other hosts that name one of its chips.
    pub fn relevant_to(
        &self,
        announcement: &Signed<Announcement>,
        trust: &[PeerKey],
        now: u64,
    ) -> Vec<&Signed<Verdict>> {
        let host = || (announcement.signer(), announcement.host.name.clone());
        let live = |key: VerdictKey| self.held.get(&key).filter(|held| held.expires_at > now);
        let mut found: Vec<_> = trust.iter().filter_map(|by| live((*by, host()))).collect();
        let chips: BTreeSet<B256> = found.iter().flat_map(|verdict| verdict.chips()).collect();
        let chip_keys = chips.iter().flat_map(|chip| trust.iter().map(|by| (*chip, *by)));
        let conflicts = chip_keys.flat_map(|(chip, by)| {
            let hosts = self.chips.get(&(chip, by)).into_iter().flatten();
            hosts.filter(|other| **other != host()).filter_map(move |it| live((by, it.clone())))
        });
        found.extend(conflicts.take(MAX_CHIP_CONFLICTS));
        found
    }
}

#[cfg(test)]
mod tests;
