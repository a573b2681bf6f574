//! Gathers what only the host's page shows: each day's earnings, the market, and missed demand.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use gpumart_market::{Book, Demand};
use gpumart_net::{
    clock,
    node_client::{self, MarketPrice},
};
use gpumart_protocol::{Signed, StandingBid, Usdc, printable};
use gpumart_seller::{GasPolicy, quota::DAY_S};
use serde::{Deserialize, Serialize};

use super::{
    energy::{DAYS, EnergyMeter},
    monitor::Monitor,
};
use crate::lease::LeaseRecord;

const MAX_MISSED: usize = 20;
const MARKET_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Overview {
    /// Newest first, from today back to the first on which anything happened.
    pub(super) days: Vec<Day>,
    /// `None` if no node answers.
    pub(super) market: Option<(Vec<MarketPrice>, Vec<MissedBids>)>,
    /// How many requests for a lease were refused since the daemon started, by error code.
    pub(super) refused: BTreeMap<String, u64>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Day {
    pub(super) number: u64,
    pub(super) leases: u64,
    pub(super) earned: Usdc,
    /// At the operator's price of ETH.
    pub(super) gas: Usdc,
    pub(super) kilowatt_hours: Option<f64>,
}

/// Standing bids that ask for the same, and that this host cannot serve now.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct MissedBids {
    query: String,
    count: u32,
    bids: usize,
    /// The highest of their limits for a GPU-hour.
    limit: Option<Usdc>,
    why: String,
}

/// `own` holds only this provider's hosts.
fn missed(own: &Book, bids: &[Signed<StandingBid>], now: u64) -> Vec<MissedBids> {
    let mut groups = BTreeMap::<_, (usize, Option<Usdc>)>::new();
    for bid in bids {
        let demands = bid.wants.iter().filter_map(|it| Demand::read(it.clone(), Vec::new()).ok());
        let misses = demands.map(|it| Some((own.explain(&it, now)?.0, it)));
        // A bid that any offer here would meet is not missed.
        let first = misses.collect::<Option<Vec<_>>>().and_then(|it| it.into_iter().next());
        let Some((miss, demand)) = first else { continue };
        let why = match (miss.limit, miss.condition, miss.instead.join(", ")) {
            (Some(least), ..) => format!("Your price is {least}"),
            (_, None, _) => "Nothing of that type is free here".to_owned(),
            (_, Some(condition), has) if has.is_empty() => format!("It needs {condition}"),
            (_, Some(condition), has) => format!("It needs {condition}, and you offer {has}"),
        };
        let group = groups.entry((demand.query.to_string(), demand.count, why)).or_default();
        *group = (group.0 + 1, group.1.max(demand.limit.filter(|_| demand.per.is_none())));
    }
    let mut all = Vec::from_iter(groups.into_iter().map(|((query, count, why), (bids, limit))| {
        MissedBids { query: printable(&query), count, bids, limit, why: printable(&why) }
    }));
    all.sort_by_key(|it| Reverse((it.bids, it.limit)));
    all.truncate(MAX_MISSED);
    all
}

impl Monitor {
    pub(super) async fn overview(
        &self,
        energy: &EnergyMeter,
        gas: GasPolicy,
    ) -> anyhow::Result<Overview> {
        let market = tokio::time::timeout(MARKET_TIMEOUT, self.market()).await;
        let refused = self.leases.accounts.refused.lock().clone();
        Ok(Overview {
            days: self.days(energy, gas).await?,
            market: market.ok().and_then(Result::ok),
            refused,
        })
    }

    async fn days(&self, energy: &EnergyMeter, policy: GasPolicy) -> anyhow::Result<Vec<Day>> {
        let (ledger, today) = (&self.leases.env.ledger, clock::now() / DAY_S);
        let day = |number| Day {
            number,
            kilowatt_hours: energy.kilowatt_hours(number),
            ..Day::default()
        };
        let mut days = Vec::from_iter((0..DAYS).map(|ago| day(today - ago)));
        let gas = ledger.gas().await?;
        for entry in ledger.list::<LeaseRecord>((today + 1 - DAYS) * DAY_S).await? {
            let Some(settled) = entry.settled else { continue };
            if let Some(day) = days.iter_mut().find(|it| it.number == settled.at / DAY_S) {
                let wei = gas.get(&entry.channel.lease()).copied().unwrap_or_default();
                day.leases += 1;
                day.earned = day.earned.saturating_add(settled.money.charged);
                day.gas = day.gas.saturating_add(policy.worth(wei));
            }
        }
        let last = days.iter().rposition(|it| it.leases > 0 || it.kilowatt_hours.is_some());
        days.truncate(last.unwrap_or(0) + 1);
        Ok(days)
    }

    async fn market(&self) -> anyhow::Result<(Vec<MarketPrice>, Vec<MissedBids>)> {
        let peer = &self.visibility.peer;
        let (prices, bids, hosts) = tokio::try_join!(
            node_client::prices(peer),
            node_client::standing_bids(peer),
            node_client::hosts(peer, self.leases.seller.identity.key()),
        )?;
        let mut own = Book::new(true);
        hosts.into_iter().for_each(|host| _ = own.insert(host, clock::now()));
        let missed = tokio::task::spawn_blocking(move || missed(&own, &bids, clock::now()));
        Ok((prices, missed.await?))
    }
}
