//! Searches the market for current offers, and keeps standing bids for future ones.

use std::time::Duration;

use gpumart_market::Demand;
use gpumart_net::{
    clock,
    node_client::{self, BidResults},
};
use gpumart_protocol::{Identity, PeerKey, Signed, StandingBid};
use tokio::time::{sleep, timeout};

use crate::{buyer::MarketClient, config::Config, measured, reputation, trust};

/// Long enough for a bid to survive two lost renewals in a row.
const BID_TTL_S: u64 = 90;
/// How often a bidder renews and also searches, so that no node or flood of bids can starve it.
const SEARCH_EVERY: Duration = Duration::from_secs(25);
const PAUSE: Duration = Duration::from_millis(500);
const CANCEL_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) async fn add_local_data(demands: &mut [Demand], config: &Config) -> anyhow::Result<()> {
    let (home, record) = (&config.home, reputation::record(config).await?);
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
fn redact(demand: &Demand) -> Demand {
    let mut sent = demand.clone();
    if !demand.query.tests_reliability() {
        sent.preferences.record.clear();
    }
    sent
}

impl MarketClient {
    /// Sends a demand to the nodes as it is.
    pub(crate) async fn ask(&self, demand: &Demand, most: usize) -> anyhow::Result<BidResults> {
        node_client::bid(&self.peer, &self.identity, demand, most).await
    }

    /// Asks the nodes for a demand's best offers. The buyer's bad experiences are revealed only if
    /// a provider that failed is among the best, and so may be crowding out others.
    pub(crate) async fn search(&self, demand: &Demand, most: usize) -> anyhow::Result<BidResults> {
        let mut sent = redact(demand);
        let found = self.ask(&sent, most).await?;
        let mut failures = demand.preferences.record.clone();
        failures.retain(|_, outcomes| outcomes.bad > 0);
        let best = found.book.matches(demand, most, clock::now());
        let may_hide = best.len() == most
            && sent.preferences.record.is_empty()
            && best.iter().any(|listing| failures.contains_key(&listing.announcement.signer()));
        if !may_hide {
            return Ok(found);
        }
        sent.preferences.record = failures;
        self.ask(&sent, most).await
    }

    /// Nodes keep one standing bid for each key, so each job has its own `bidder`.
    fn standing(
        &self,
        bidder: &Identity,
        demands: &[Demand],
    ) -> anyhow::Result<Signed<StandingBid>> {
        let demands = demands.iter().take(StandingBid::MAX_LISTED);
        let bid = StandingBid {
            sequence: clock::now_ms(),
            issued_at: clock::now(),
            expires_at: clock::now() + BID_TTL_S,
            trust: demands.clone().next().map(|demand| demand.trust.clone()).unwrap_or_default(),
            wants: demands.map(|demand| redact(demand).want()).collect(),
        };
        Ok(Signed::sign(&bid, &self.peer.network().id, bidder)?)
    }

    /// Places or renews a standing bid. Returns the provider that a node says this bid may try, or
    /// `None` when it is time to search anyway.
    pub(crate) async fn await_turn(
        &self,
        bidder: &Identity,
        demands: &[Demand],
    ) -> Option<PeerKey> {
        let bid = self.standing(bidder, demands);
        let wait = async {
            loop {
                let answer = match &bid {
                    Ok(bid) => node_client::post_standing_bid(&self.peer, bid).await,
                    Err(error) => Err(anyhow::anyhow!("{error}")),
                };
                match answer {
                    Ok(Some(provider)) => return provider,
                    Ok(None) => sleep(PAUSE).await,
                    Err(error) => {
                        tracing::warn!("no node holds the bid, so polling for offers: {error:#}");
                        sleep(SEARCH_EVERY).await;
                    }
                }
            }
        };
        timeout(SEARCH_EVERY, wait).await.ok()
    }

    /// Errors are ignored, since a bid that is not renewed expires soon.
    pub(crate) async fn cancel_bid(&self, bidder: &Identity) {
        if let Ok(empty) = self.standing(bidder, &[]) {
            let _ =
                timeout(CANCEL_TIMEOUT, node_client::post_standing_bid(&self.peer, &empty)).await;
        }
    }
}
