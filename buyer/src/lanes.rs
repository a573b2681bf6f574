//! Connections to providers beside the buyer's main one, for what must not share its fate.

use gpumart_net::Peer;
use tokio::sync::Mutex;

/// What a request travels with.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lane {
    /// Quotes, files and output. All of those can be taken up again on a new connection.
    Main,
    /// A lease's renewals, which must not wait behind an upload.
    Payments,
    /// Commands, ssh and ports. They cannot be taken up again, so their connection outlasts a drop.
    Sessions,
}

/// Each lane has a swarm of its own, which is started at its first use.
pub(crate) struct Lanes {
    pub(crate) main: Peer,
    payments: Mutex<Option<Peer>>,
    sessions: Mutex<Option<Peer>>,
}

impl Lanes {
    pub(crate) fn new(main: Peer) -> Self {
        Self { main, payments: Mutex::default(), sessions: Mutex::default() }
    }

    fn slot(&self, lane: Lane) -> Option<&Mutex<Option<Peer>>> {
        match lane {
            Lane::Main => None,
            Lane::Payments => Some(&self.payments),
            Lane::Sessions => Some(&self.sessions),
        }
    }

    pub(crate) async fn peer(&self, lane: Lane) -> anyhow::Result<Peer> {
        let Some(slot) = self.slot(lane) else { return Ok(self.main.clone()) };
        let mut slot = slot.lock().await;
        let peer = match slot.take() {
            Some(peer) => peer,
            None => Peer::sibling(self.main.network(), lane == Lane::Sessions).await?,
        };
        Ok(slot.insert(peer).clone())
    }

    /// Has a lane's next request dial afresh. After a drop that is quicker than waiting for the old
    /// connection to resend. The streams that are open on it go on.
    pub(crate) async fn renew(&self, lane: Lane) {
        if let Some(slot) = self.slot(lane) {
            slot.lock().await.take();
        }
    }
}
