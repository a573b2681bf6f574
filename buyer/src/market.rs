//! Asking the market: for what there is now, and by a standing bid for what is to come.

use std::time::Duration;

use gpumart_market::Demand;
use gpumart_net::{Home, Network, clock, node_client};
use gpumart_protocol::{PeerKey, Signed, StandingBid};
use tokio::time::{sleep, timeout};

use crate::{buyer::MarketClient, measured, reputation, trust};

/// Two renewals in a row can be lost.
const BID_LIFE_S: u64 = 90;
/// How often a bidder renews, and looks for itself. So no node, and no flood of bids, starves it.
const LOOK_EVERY: Duration = Duration::from_secs(25);
const PAUSE: Duration = Duration::from_millis(500);
const CANCEL_PATIENCE: Duration = Duration::from_secs(3);

/// Gives demands what this home knows: whom it trusts, who has failed it, and what it has measured.
pub(crate) async fn inform(
    demands: &mut [Demand],
    home: &Home,
    network: &Network,
) -> anyhow::Result<()> {
    let record = reputation::record(home, network).await?;
    for demand in demands {
        trust::add_own(demand, home)?;
        demand.preferences.record = record.clone();
        if let Some(unit) = &demand.per {
            demand.preferences.measured = measured::load(home, unit)?;
        }
    }
    Ok(())
}

/// A record would let nodes link a buyer's bids, so it is sent only where a filter needs it.
fn discreet(demand: &Demand) -> Demand {
    let mut told = demand.clone();
    if !demand.query.tests_reliability() {
        told.preferences.record.clear();
    }
    told
}

impl MarketClient {
    /// What the nodes have for a demand. If a provider that failed us is among the best, it may be
    /// hiding others, and only then do the nodes learn of it.
    pub(crate) async fn look(
        &self,
        demand: &Demand,
        most: usize,
    ) -> anyhow::Result<node_client::BidResults> {
        let mut told = discreet(demand);
        let found = node_client::bid(&self.peer, &self.identity, &told, most).await?;
        let mut failures = demand.preferences.record.clone();
        failures.retain(|_, outcomes| outcomes.bad > 0);
        let best = found.book.matches(demand, most, clock::now());
        let may_hide = best.len() == most
            && told.preferences.record.is_empty()
            && best.iter().any(|listing| failures.contains_key(&listing.announcement.signer()));
        if !may_hide {
            return Ok(found);
        }
        told.preferences.record = failures;
        node_client::bid(&self.peer, &self.identity, &told, most).await
    }

    fn standing(&self, demands: &[Demand]) -> anyhow::Result<Signed<StandingBid>> {
        let demands = demands.iter().take(StandingBid::MAX_LISTED);
        let bid = StandingBid {
            sequence: clock::now_ms(),
            issued_at: clock::now(),
            expires_at: clock::now() + BID_LIFE_S,
            trust: demands.clone().next().map(|demand| demand.trust.clone()).unwrap_or_default(),
            wants: demands.map(|demand| discreet(demand).want()).collect(),
        };
        Ok(Signed::sign(&bid, &self.peer.network().id, &self.identity)?)
    }

    /// Leaves or renews a standing bid. Returns with the provider that a node says it is our turn
    /// at, or with none when it is time to look anyway.
    pub(crate) async fn await_turn(&self, demands: &[Demand]) -> Option<PeerKey> {
        let bid = self.standing(demands);
        let wait = async {
            loop {
                let told = match &bid {
                    Ok(bid) => node_client::stand(&self.peer, bid).await,
                    Err(error) => Err(anyhow::anyhow!("{error}")),
                };
                match told {
                    Ok(Some(provider)) => return provider,
                    Ok(None) => sleep(PAUSE).await,
                    Err(error) => {
                        tracing::warn!("no node holds the bid, so this looks by itself: {error:#}");
                        sleep(LOOK_EVERY).await;
                    }
                }
            }
        };
        timeout(LOOK_EVERY, wait).await.ok()
    }

    /// A bid whose cancellation is lost expires soon.
    pub(crate) async fn cancel_bid(&self) {
        if let Ok(empty) = self.standing(&[]) {
            let _ = timeout(CANCEL_PATIENCE, node_client::stand(&self.peer, &empty)).await;
        }
    }
}
