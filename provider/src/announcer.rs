//! Gossips each host's offers to the market.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use gpumart_net::{PeerEvent, Topic, clock};
use gpumart_protocol::{Additions, Host, Identity, Label, MessageError, Sales, Signed};
use gpumart_seller::{Visibility, visibility::REPEAT_EVERY};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep, sleep_until},
};

use crate::allocator::{Allocator, HostOffers};

/// Spaces out announcements, so that a burst of leases does not make one each.
const PAUSE: Duration = Duration::from_millis(50);
/// Announcements between two pauses. A node drops a peer's gossip once 512 messages wait.
const BATCH: usize = 16;
/// Withdrawals are not repeated, so after this many the sender waits for a node to confirm them.
const MAX_UNCONFIRMED: usize = 256;
/// The total for those waits, since Kubernetes kills a daemon 30 s after asking it to stop.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(10);

/// The last announcement of a host.
struct Announced {
    host_offers: HostOffers,
    at: Instant,
    /// When to repeat it.
    due: Instant,
}

pub(crate) struct Announcer {
    pub(crate) visibility: Arc<Visibility>,
    identity: Identity,
    /// What all hosts have in common. If the allocator has no host, this one is announced, so that
    /// the buyers of open leases can still find their provider.
    common: Host,
    allocator: watch::Receiver<Allocator>,
    announced: BTreeMap<Label, Announced>,
    /// The hosts that have changed since their last announcement.
    changed: Vec<Label>,
    /// The runtimes of `common` that are working.
    runtimes: Vec<Label>,
}

impl Announcer {
    pub(crate) fn new(
        visibility: Arc<Visibility>,
        identity: Identity,
        common: Host,
        allocator: watch::Receiver<Allocator>,
    ) -> Self {
        let (announced, changed, runtimes) = Default::default();
        let mut announcer =
            Self { visibility, identity, common, allocator, announced, changed, runtimes };
        announcer.refresh();
        announcer
    }

    /// Announces when offers or addresses change, when a node connects, and before expiry.
    pub(crate) async fn run(&mut self, mut events: mpsc::Receiver<PeerEvent>) {
        let mut reach = self.visibility.peer.reach();
        loop {
            let due = self.announced.values().map(|announced| announced.due).min();
            let due = due.filter(|_| self.changed.is_empty()).unwrap_or_else(Instant::now);
            tokio::select! {
                Ok(()) = self.allocator.changed() => {
                    let began = Instant::now();
                    self.refresh();
                    // A large cluster is slow to scan, so limit that to half of a processor.
                    sleep(began.elapsed()).await;
                }
                Ok(()) = reach.changed() => self.repeat_all(),
                () = self.visibility.reannounce.notified() => self.repeat_all(),
                Some(event) = events.recv() => match event {
                    PeerEvent::NodeConnected(_) => self.repeat_all(),
                    PeerEvent::Gossip(_) => continue,
                },
                () = sleep_until(due) => {}
            }
            if let Err(error) = self.announce_due().await {
                tracing::error!("cannot announce this host: {error}");
            }
            sleep(PAUSE).await;
        }
    }

    fn repeat_all(&mut self) {
        self.announced.values_mut().for_each(|it| it.due = it.due.min(Instant::now()));
    }

    fn is_current(&self, name: &Label) -> bool {
        let allocator = self.allocator.borrow();
        allocator.pools.has_host(name)
            || (allocator.pools.hosts().next().is_none() && *name == self.common.name)
    }

    fn refresh(&mut self) {
        let allocator = self.allocator.borrow_and_update();
        let mut names = Vec::from_iter(allocator.pools.hosts().cloned());
        let mut runtimes = self.common.runtimes.clone();
        runtimes.retain(|it| allocator.selling.runs(it));
        drop(allocator);
        names.extend(names.is_empty().then(|| self.common.name.clone()));
        let gone = self.announced.keys().filter(|name| !self.is_current(name));
        let is_changed = |name: &&Label| {
            let host_offers = self.allocator.borrow().host_offers(name, clock::now());
            self.announced.get(*name).is_none_or(|announced| announced.host_offers != host_offers)
        };
        self.changed = gone.chain(names.iter().filter(is_changed)).cloned().collect();
        if std::mem::replace(&mut self.runtimes, runtimes) != self.runtimes {
            self.repeat_all();
        }
    }

    /// Announces a batch: first the hosts that changed, then the oldest of those that are due.
    pub(crate) async fn announce_due(&mut self) -> anyhow::Result<()> {
        let mut names = self.changed.split_off(self.changed.len().saturating_sub(BATCH));
        let now = Instant::now();
        let due = self.announced.iter().filter(|it| it.1.due <= now && !names.contains(it.0));
        let mut due = Vec::from_iter(due);
        due.sort_by_key(|(_, announced)| announced.at);
        names.extend(due.into_iter().take(BATCH - names.len()).map(|(name, _)| name.clone()));
        let mut all = Ok(());
        for name in names {
            let host_offers = self.allocator.borrow().host_offers(&name, clock::now());
            all = all.and(self.announce(&name, host_offers.clone()).await);
            let announced = Announced { host_offers, at: now, due: now + REPEAT_EVERY };
            match self.is_current(&name) {
                true => self.announced.insert(name, announced),
                false => self.announced.remove(&name),
            };
        }
        all
    }

    pub(crate) async fn withdraw(&self) {
        let (visibility, mut left) = (&self.visibility, CONFIRM_TIMEOUT);
        for (count, (name, announced)) in (1..).zip(&self.announced) {
            let software = announced.host_offers.software.clone();
            let _ = self.announce(name, HostOffers { software, ..HostOffers::default() }).await;
            if count % BATCH == 0 {
                sleep(PAUSE).await;
            }
            if count % MAX_UNCONFIRMED == 0 && !left.is_zero() {
                let began = Instant::now();
                let _ = visibility.confirm(visibility.sequence(), false, left).await;
                left = left.saturating_sub(began.elapsed());
            }
        }
    }

    /// Signs and gossips an announcement. One with no offers withdraws the earlier ones.
    async fn announce(&self, name: &Label, host_offers: HostOffers) -> anyhow::Result<()> {
        let HostOffers {
            offers, mut sales, mut details, mut layout, mut trades, mut holdings, ..
        } = host_offers;
        let peer = &self.visibility.peer;
        let host = Host {
            name: name.clone(),
            driver: host_offers.software.driver,
            cuda: host_offers.software.cuda,
            min_charge: host_offers.min_charge,
            available_until: host_offers.until,
            runtimes: self.runtimes.clone(),
            ..self.common.clone()
        };
        let spot = sales.spot.iter().map(|tier| &tier.offer);
        let listed = Vec::from_iter(spot.chain(&offers).chain(&sales.reserved).map(|it| it.id));
        details.0.retain(|(id, it)| *it != Default::default() && listed.contains(id));
        let announcement = self.visibility.announcement(host, offers);
        let signed = loop {
            let more = Additions::default()
                .and(Some(&details).filter(|it| !it.0.is_empty()))
                .and(Some(&sales).filter(|it| **it != Sales::default()))
                .and(layout.as_ref())
                .and(Some(&trades).filter(|it| !it.0.is_empty()))
                .and(Some(&holdings).filter(|it| **it != Default::default()))
                .and(host_offers.paused.as_ref())
                .and(host_offers.simulated.as_ref().filter(|_| announcement.offers.is_empty()))
                .and(host_offers.storage.as_ref());
            let has_activity = layout.is_some() || !trades.0.is_empty() || !holdings.ids.is_empty();
            match Signed::sign_with(&announcement, more, &peer.network().id, &self.identity) {
                Err(MessageError::Oversized(_)) if has_activity => {
                    (layout, trades, holdings) = Default::default()
                }
                // A host with very many offers lists as many spot and reserved ones as fit.
                Err(MessageError::Oversized(_))
                    if sales.reserved.pop().is_some() || sales.spot.pop().is_some() => {}
                signed => break signed?,
            }
        };
        peer.publish(Topic::Announcements, signed.bytes()).await;
        Ok(())
    }
}
