//! Stores the revocations that a home has received.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Write},
    path::PathBuf,
};

use anyhow::{Context, ensure};
use gpumart_protocol::{Label, Membership, Message, PeerKey, Revocation, Signed};

use crate::clock::now;

pub(crate) const MAX_REVOKED: usize = 4096;

/// A file of the owner's signed messages, one to a line. It is append-only, so several processes
/// can share it, and a line that a crash cut short does not damage the others.
#[derive(Debug)]
pub(super) struct Log(pub(super) PathBuf);

impl Log {
    pub(super) fn read<T: Message>(&self, network: &Label) -> anyhow::Result<Vec<Signed<T>>> {
        let bytes = match fs::read(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            read => read.with_context(|| format!("cannot read {}", self.0.display()))?,
        };
        let text = String::from_utf8_lossy(&bytes);
        Ok(text.lines().filter_map(|line| Signed::open_base64(line, network).ok()).collect())
    }

    pub(super) fn append<T: Message>(&self, message: &Signed<T>) -> anyhow::Result<()> {
        let append = || {
            let mut file = File::options().append(true).create(true).open(&self.0)?;
            file.write_all(format!("\n{}", message.base64()).as_bytes())?;
            file.sync_all()
        };
        append().with_context(|| format!("cannot write {}", self.0.display()))
    }
}

#[derive(Debug)]
pub(crate) struct Revoked {
    log: Log,
    owner: PeerKey,
    /// The latest revocation of each name.
    all: BTreeMap<Label, Signed<Revocation>>,
}

impl Revoked {
    pub(super) fn load(path: PathBuf, network: &Label, owner: PeerKey) -> anyhow::Result<Self> {
        let mut revoked = Self { log: Log(path), owner, all: BTreeMap::new() };
        for revocation in revoked.log.read(network)? {
            if revoked.is_news(&revocation) {
                revoked.all.insert(revocation.name.clone(), revocation);
            }
        }
        Ok(revoked)
    }

    pub(super) fn latest_ms(&self, name: &Label) -> Option<u64> {
        self.all.get(name).map(|revocation| revocation.issued_ms)
    }

    fn is_news(&self, it: &Signed<Revocation>) -> bool {
        it.signer() == self.owner && is_live(it) && self.latest_ms(&it.name) < Some(it.issued_ms)
    }

    /// The revocation takes effect at once, even if writing it to disk fails.
    pub(crate) fn add(&mut self, revocation: Signed<Revocation>) -> anyhow::Result<()> {
        if !self.is_news(&revocation) {
            return Ok(());
        }
        self.all.retain(|_, held| is_live(held));
        ensure!(
            self.all.len() < MAX_REVOKED || self.all.contains_key(&revocation.name),
            "a network has at most {MAX_REVOKED} revoked names in a year"
        );
        let written = self.log.append(&revocation);
        self.all.insert(revocation.name.clone(), revocation);
        written
    }

    pub(crate) fn list(&self) -> impl Iterator<Item = &Signed<Revocation>> {
        self.all.values().filter(|revocation| is_live(revocation))
    }

    /// A hash of the list. Peers with the same revocations get the same hash.
    pub(crate) fn digest(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        self.list().for_each(|revocation| _ = hasher.update(revocation.bytes()));
        hasher.finalize().to_string()
    }
}

/// Whether a membership that it revokes could still be unexpired.
fn is_live(revocation: &Revocation) -> bool {
    revocation.issued_ms / 1000 + Membership::MAX_LIFETIME_S >= now()
}
