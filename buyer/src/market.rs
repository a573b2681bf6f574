//! Searches the market for current offers, and keeps standing bids for future ones.

use std::time::Duration;

use gpumart_market::Demand;
use gpumart_net::{Home, Network, clock, node_client};
use gpumart_protocol::{PeerKey, Signed, StandingBid};
use tokio::time::{sleep, timeout};

use crate::{buyer::MarketClient, measured, reputation, trust};

/// Long enough for a bid to survive two lost renewals in a row.
const BID_LIFE_S: u64 = 90;
/// How often a bidder renews and also searches, so that no node or flood of bids can starve it.
const LOOK_EVERY: Duration = Duration::from_secs(25);
const PAUSE: Duration = Duration::from_millis(500);
const CANCEL_PATIENCE: Duration = Duration::from_secs(3);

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

/// Strips the provider record unless a filter needs it, since nodes could link bids by it.
fn discreet(demand: &Demand) -> Demand {
    let mut told = demand.clone();
    if !demand.query.tests_reliability() {
        told.preferences.record.clear();
    }
    told
}

impl MarketClient {
    /// Asks the nodes for a demand's best offers. The buyer's bad experiences are revealed only if
    /// a provider that failed is among the best, and so may be crowding out others.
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

    /// Places or renews a standing bid. Returns the provider that a node says this bid may try, or
    /// `None` when it is time to search anyway.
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
                        tracing::warn!("no node holds the bid, so polling for offers: {error:#}");
                        sleep(LOOK_EVERY).await;
                    }
                }
            }
        };
        timeout(LOOK_EVERY, wait).await.ok()
    }

    /// Errors are ignored, since a bid that is not renewed expires soon.
    pub(crate) async fn cancel_bid(&self) {
        if let Ok(empty) = self.standing(&[]) {
            let _ = timeout(CANCEL_PATIENCE, node_client::stand(&self.peer, &empty)).await;
        }
    }
}
