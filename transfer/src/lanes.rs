//! Extra connections to providers, for traffic that must not stall or fail with the main one.

use gpumart_net::Peer;
use tokio::sync::Mutex;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    /// Quotes, files and output, all of which can resume on a new connection.
    Main,
    /// A lease's renewals, which must not wait behind an upload.
    Payments,
    /// Commands, ssh and ports. They cannot resume, so their connection survives an outage.
    Sessions,
}

/// Each lane has a swarm of its own, which is started at its first use.
pub struct Lanes {
    pub main: Peer,
    payments: Mutex<Option<Peer>>,
    sessions: Mutex<Option<Peer>>,
}

impl Lanes {
    pub fn new(main: Peer) -> Self {
        Self { main, payments: Mutex::default(), sessions: Mutex::default() }
    }

    fn slot(&self, lane: Lane) -> Option<&Mutex<Option<Peer>>> {
        match lane {
            Lane::Main => None,
            Lane::Payments => Some(&self.payments),
            Lane::Sessions => Some(&self.sessions),
        }
    }

    pub async fn peer(&self, lane: Lane) -> anyhow::Result<Peer> {
        let Some(slot) = self.slot(lane) else { return Ok(self.main.clone()) };
        let mut slot = slot.lock().await;
        let peer = match slot.take() {
            Some(peer) => peer,
            None => Peer::sibling(self.main.network(), lane == Lane::Sessions).await?,
        };
        Ok(slot.insert(peer).clone())
    }

    pub async fn hang_up(&self) {
        if let Some(peer) = &*self.sessions.lock().await {
            peer.hang_up().await;
        }
    }

    /// Makes a lane's next request dial again. After an outage, that is quicker than waiting for
    /// the old connection to retransmit. Streams that are open on the old one continue.
    pub async fn renew(&self, lane: Lane) {
        if let Some(slot) = self.slot(lane) {
            slot.lock().await.take();
        }
    }
}
