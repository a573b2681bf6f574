//! Checks that the nodes list this host and can reach it, and says why if they do not.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use anyhow::{anyhow, bail};
use gpumart_net::{Peer, clock, node_client};
use gpumart_protocol::{Announcement, Host, Offer, PeerKey};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout, timeout_at},
};

/// How long an announcement is valid.
const LIFETIME_S: u64 = 90;
/// Two announcements in a row can be lost before the offers expire.
pub const REPEAT_EVERY: Duration = Duration::from_secs(LIFETIME_S / 3 - 2);
const POLL: Duration = Duration::from_millis(20);
const NUDGE_EVERY: Duration = Duration::from_secs(2);
const WITHDRAWAL_TIMEOUT: Duration = Duration::from_secs(1);
const LIST_TIMEOUT: Duration = Duration::from_secs(10);
/// How long to wait for a node to dial us back, or to grant a relay reservation.
const REACH_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
#[error("no node has taken its announcement")]
struct NotListed;

#[derive(Debug, thiserror::Error)]
#[error("no node gets through to it, so buyers try it last. It is reachable {0}")]
struct NotReachable(gpumart_net::Reach);

/// A seller's standing with the nodes.
pub struct Visibility {
    /// Its connection to them.
    pub peer: Peer,
    key: PeerKey,
    /// The highest sequence number that this key is known to have used.
    sequence: AtomicU64,
    /// Asks for another announcement.
    pub reannounce: Notify,
    /// Whether, at the last check, a node had the announcement and could reach this host.
    pub is_listed: AtomicBool,
}

impl Visibility {
    /// That of a seller that has announced nothing yet.
    pub fn new(peer: Peer, key: PeerKey) -> Self {
        let (sequence, reannounce, is_listed) = Default::default();
        Self { peer, key, sequence, reannounce, is_listed }
    }

    /// Waits a little to learn where buyers should dial.
    pub async fn learn_reach(&self) {
        if !self.peer.network().loopback_only {
            let _ = timeout(REACH_TIMEOUT, self.peer.reach().wait_for(|it| it.is_known())).await;
        }
    }

    /// The number of its newest announcement.
    pub fn sequence(&self) -> u64 {
        self.sequence.load(Relaxed)
    }

    /// Follows the clock, so that the sequence keeps rising across restarts, even with a new disk.
    fn next_sequence(&self) -> u64 {
        self.sequence.fetch_max(clock::now_ms(), Relaxed);
        self.sequence.fetch_add(1, Relaxed) + 1
    }

    /// The next announcement of a host, with the addresses at which it can be reached now.
    pub fn announcement(&self, host: Host, offers: Vec<Offer>) -> Announcement {
        let reach = self.peer.reach().borrow().clone();
        let addresses = reach.addresses().into_iter().filter_map(|it| it.to_string().parse().ok());
        let addresses = addresses.take(Host::MAX_ADDRESSES).collect();
        Announcement {
            sequence: self.next_sequence(),
            issued_at: clock::now(),
            expires_at: clock::now() + LIFETIME_S,
            host: Host { addresses, relayed: !reach.relayed.is_empty(), ..host },
            offers,
        }
    }

    /// Waits a while for a node to list the announcement of this sequence, and warns if none does.
    pub async fn await_listing(&self, sequence: u64) {
        let listed = self.confirm(sequence, true, LIST_TIMEOUT).await;
        if let Err(error) = &listed {
            tracing::warn!("this host is not listed yet, and keeps trying: {error:#}");
        }
        self.is_listed.store(listed.is_ok(), Relaxed);
    }

    /// Waits a moment for a node to take the last announcement, which offers nothing.
    pub async fn confirm_withdrawal(&self) {
        if self.confirm(self.sequence(), false, WITHDRAWAL_TIMEOUT).await.is_err() {
            tracing::warn!("no node has the withdrawal, so the offers stay until they expire");
        }
    }

    /// Waits until a node has the announcement of this sequence, or a later one.
    pub async fn confirm(
        &self,
        mut sequence: u64,
        must_reach: bool,
        max_wait: Duration,
    ) -> anyhow::Result<()> {
        let (deadline, mut nudged) = (Instant::now() + max_wait, Instant::now());
        let mut fault = anyhow!("no node answers");
        while let Ok(answer) =
            timeout_at(deadline, self.check_listing(&mut sequence, must_reach)).await
        {
            match answer {
                Ok(()) => return Ok(()),
                Err(error) => fault = error,
            }
            if nudged.elapsed() >= NUDGE_EVERY {
                self.reannounce.notify_one();
                nudged = Instant::now();
            }
            sleep(POLL.max(nudged.elapsed() / 4)).await;
        }
        if fault.is::<NotListed>()
            && let Ok(Some(error)) =
                timeout(NUDGE_EVERY, node_client::clock_fault(&self.peer)).await
        {
            bail!("its clock is {error} a node's");
        }
        Err(fault)
    }

    async fn check_listing(&self, sequence: &mut u64, must_reach: bool) -> anyhow::Result<()> {
        let listed = node_client::provider(&self.peer, self.key).await?;
        let held = listed.newest.as_ref().map_or(0, |host| host.sequence);
        if self.sequence.fetch_max(held, Relaxed) < held {
            *sequence = held + 1;
            self.reannounce.notify_one();
            bail!(
                "the nodes have a later announcement by its key: does another host have that key?"
            );
        }
        if held < *sequence {
            return Err(NotListed.into());
        }
        if must_reach && listed.newest.is_some() && !listed.is_reachable {
            return Err(NotReachable(self.peer.reach().borrow().clone()).into());
        }
        Ok(())
    }

    /// Logs each change in how the host is reached or listed, and keeps learning of other nodes.
    pub async fn watch(&self) {
        let mut reach = self.peer.reach();
        let log_reach = async {
            loop {
                tracing::info!("this host is reachable {}", *reach.borrow_and_update());
                let _ = reach.changed().await;
                sleep(NUDGE_EVERY).await;
            }
        };
        let check = async {
            loop {
                node_client::discover(&self.peer).await;
                sleep(REPEAT_EVERY).await;
                let listed = self.confirm(self.sequence(), true, LIST_TIMEOUT).await;
                match (&listed, self.is_listed.swap(listed.is_ok(), Relaxed)) {
                    (Ok(()), false) => tracing::info!("this host is listed"),
                    (Err(error), true) => {
                        tracing::warn!("this host is not listed properly: {error:#}")
                    }
                    _ => {}
                }
                if listed.is_err_and(|error| error.is::<NotReachable>()) {
                    self.peer.doubt_reach().await;
                }
            }
        };
        tokio::join!(log_reach, check);
    }
}
