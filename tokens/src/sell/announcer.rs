//! Keeps a seller's offer in the book while its server answers.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use gpumart_net::{PeerEvent, Topic};
use gpumart_protocol::{Additions, Host, Identity, Signed, TokenOffer};
use gpumart_seller::{Visibility, visibility::REPEAT_EVERY};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, timeout},
};

use super::{env::SystemEnv, relay::Backend, tabs::Tabs};

/// How often it looks for a change in its offer, such as the number of free slots.
const LOOK_EVERY: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(50);
/// How often a server that is down is checked, and one that is up.
const CHECK_EVERY: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(30)];

pub(super) struct Announcer {
    pub(super) visibility: Visibility,
    pub(super) identity: Identity,
    pub(super) host: Host,
    pub(super) tabs: Arc<Tabs<SystemEnv>>,
    pub(super) backend: Arc<Backend>,
}

impl Announcer {
    fn offer(&self) -> Option<TokenOffer> {
        let is_selling = self.backend.is_healthy.load(Relaxed) && self.tabs.gas().paused.is_none();
        is_selling.then(|| TokenOffer { free: self.backend.free(), ..self.backend.offer.clone() })
    }

    /// With no offer, the host is announced all the same, so that its tabs' buyers can find it.
    pub(super) async fn announce(&self) -> anyhow::Result<()> {
        let (peer, host) = (
            &self.visibility.peer,
            Host { min_charge: self.tabs.gas().min_charge, ..self.host.clone() },
        );
        let (announcement, more) = (
            self.visibility.announcement(host, Vec::new()),
            Additions::default().and(self.offer().as_ref()),
        );
        let signed = Signed::sign_with(&announcement, more, &peer.network().id, &self.identity)?;
        peer.publish(Topic::Announcements, signed.bytes()).await;
        Ok(())
    }

    /// Announces when the offer or the addresses change, when a node connects, and before expiry.
    pub(super) async fn run(&self, mut events: mpsc::Receiver<PeerEvent>) {
        let mut reach = self.visibility.peer.reach();
        loop {
            let (state, at) = (|| (self.offer(), self.tabs.gas()), Instant::now());
            let announced = state();
            let changed = async {
                while at.elapsed() < REPEAT_EVERY && state() == announced {
                    sleep(LOOK_EVERY).await;
                }
            };
            tokio::select! {
                () = changed => {}
                Ok(()) = reach.changed() => {}
                () = self.visibility.reannounce.notified() => {}
                Some(_) = events.recv() => {}
            }
            if let Err(error) = self.announce().await {
                tracing::error!("cannot announce this seller: {error}");
            }
            sleep(PAUSE).await;
        }
    }

    /// Checks the server now and then, and after each failed call.
    pub(super) async fn watch_server(&self) {
        let backend = &self.backend;
        loop {
            sleep(CHECK_EVERY[0]).await;
            if backend.is_healthy.load(Relaxed) {
                let _ = timeout(CHECK_EVERY[1], backend.failed.notified()).await;
            }
            let checked = backend.server.ping().await;
            match (backend.is_healthy.swap(checked.is_ok(), Relaxed), checked) {
                (true, Err(why)) => {
                    tracing::warn!("the offer is withdrawn until the server is back: {why:#}")
                }
                (false, Ok(())) => tracing::info!("the server is back, and so is the offer"),
                _ => continue,
            }
            self.visibility.reannounce.notify_one();
        }
    }
}
