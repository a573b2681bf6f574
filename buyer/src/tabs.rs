//! A buyer's tabs on this machine's ledger and its network's chain. `gpumart-tokens` has their rules.

use std::{fs, path::PathBuf, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use gpumart_jobs::Error;
use gpumart_net::clock;
use gpumart_payments::{Channel, Ledger, OnChainState, Statement};
use gpumart_protocol::{Label, LeaseId, Right, Tenant, Usdc};
use gpumart_seller::SendFuture;
use gpumart_tokens::buy::{self, TabEntry, TabPayerEnv};

use crate::{buyer::Buyer, config::Config, lock::Lock};

const LEDGER: &str = "ledger.sqlite";
const PROXY: &str = "proxy";
/// With no chain, a tab whose seller has not stated its charge by then costs what was counted.
const STATEMENT_TIMEOUT_S: u64 = 3600;
const REFRESHED_AT_ONCE: usize = 8;

/// The ledger, the chain and the network that a [`Buyer`]'s tabs use.
#[derive(Clone)]
pub struct TabEnv {
    buyer: Arc<Buyer>,
    pub(crate) ledger: Ledger,
}

/// A tab's lock. Its file goes with it, since a tab is never opened again.
pub struct TabLock {
    _lock: Lock,
    path: PathBuf,
}

impl Drop for TabLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

impl TabPayerEnv for TabEnv {
    type Lock = TabLock;

    fn now(&self) -> u64 {
        clock::now()
    }

    async fn sleep(&self, time: Duration) {
        tokio::time::sleep(time).await;
    }

    fn spawn(&self, task: impl SendFuture<()> + 'static) {
        tokio::spawn(task);
    }

    fn lock(&self, tab: LeaseId) -> anyhow::Result<Option<TabLock>> {
        self.lock_as(tab, PROXY)
    }

    async fn write(&self, tab: &TabEntry) -> anyhow::Result<()> {
        Ok(self.ledger.write(tab, None).await?)
    }

    async fn funds(&self) -> anyhow::Result<(Usdc, u64)> {
        let time = async { Ok(self.buyer.rail.time(clock::now()).await?) };
        let (free, committed, time) =
            tokio::try_join!(self.buyer.free(), self.buyer.committed(), time)?;
        Ok((free.saturating_sub(committed), time))
    }

    async fn holdings(
        &self,
        TabEntry { channel, record, .. }: &TabEntry,
    ) -> anyhow::Result<OnChainState> {
        let is_overdue = clock::now() > record.active_at + STATEMENT_TIMEOUT_S;
        let charge =
            record.stated_charge.or(is_overdue.then(|| record.seller.prices.charge(record.used)));
        let recorded = charge
            .map_or(channel.promised(), |it| OnChainState::closed_at(it.min(channel.signed())));
        self.buyer.rail.holdings(channel, async { Ok(recorded) }).await
    }

    async fn close(&self, tab: &TabEntry) -> anyhow::Result<Usdc> {
        buy::close_at_seller(&self.buyer.market.peer, tab).await
    }

    async fn withdraw(&self, channel: &Channel) -> anyhow::Result<()> {
        if !self.buyer.network().is_chainless() {
            crate::withdrawal::step(&self.buyer, channel, &self.buyer.wallet.voucher_key(channel))
                .await?;
        }
        Ok(())
    }
}

impl TabEnv {
    pub(crate) fn open(buyer: &Arc<Buyer>) -> anyhow::Result<Self> {
        let ledger = Ledger::open(
            &buyer.config.home.folder("buyer/tabs")?.join(LEDGER),
            &buyer.network().id,
        )?;
        Ok(Self { buyer: buyer.clone(), ledger })
    }

    /// It is `None` if this home has never had a tab.
    pub(crate) fn find(buyer: &Arc<Buyer>) -> anyhow::Result<Option<Self>> {
        Ok(buyer.config.tab_ledger()?.map(|ledger| Self { buyer: buyer.clone(), ledger }))
    }

    fn lock_as(&self, tab: LeaseId, holder: &str) -> anyhow::Result<Option<TabLock>> {
        let path = self.buyer.config.tab_lock_file(tab);
        Ok(Lock::take(&path)?
            .filter(|it| !it.is_deleted())
            .map(|it| TabLock { _lock: it.sign(holder), path }))
    }

    pub(crate) fn is_in_use(&self, tab: &TabEntry) -> bool {
        Lock::holder(&self.buyer.config.tab_lock_file(tab.channel.lease()))
            .is_some_and(|it| it == PROXY)
    }

    /// Locks a tab that no process has, and reads it again.
    pub(crate) async fn take(&self, id: LeaseId) -> anyhow::Result<Option<(TabEntry, TabLock)>> {
        let Some(lock) = self.lock_as(id, "settling")? else { return Ok(None) };
        Ok(self.ledger.get(id).await?.map(|tab| (tab, lock)))
    }

    /// Sees a tab that its proxy has left to its settlement.
    pub(crate) async fn settle(self, (mut tab, _lock): (TabEntry, TabLock)) {
        let (id, mut last_fault) = (tab.channel.lease(), String::new());
        for step in 0.. {
            let fault = buy::advance(&self, &mut tab).await.err().map(|it| format!("{it:#}"));
            if let Some(fault) = fault.filter(|it| *it != last_fault) {
                tracing::warn!("tab {id} is not settled yet: {fault}");
                last_fault = fault;
            }
            if let Some(settled) = tab.settled {
                return tracing::info!("tab {id} is settled, for {} USDC", settled.money.charged);
            }
            self.sleep(buy::pause(&tab, step)).await;
        }
    }

    async fn refreshed(&self, mut tab: TabEntry) -> anyhow::Result<TabEntry> {
        if tab.is_final() {
            return Ok(tab);
        }
        let taken = self.take(tab.channel.lease()).await?;
        taken.iter().for_each(|it| tab = it.0.clone());
        // A list is better stale than missing while the chain is away.
        if !tab.is_final() && buy::refresh(self, &mut tab).await.unwrap_or(false) && taken.is_some()
        {
            self.write(&tab).await?;
        }
        Ok(tab)
    }
}

impl Config {
    fn tab_lock_file(&self, tab: LeaseId) -> PathBuf {
        self.home.path().join(format!("buyer/tabs/{tab}.lock"))
    }

    fn tab_ledger(&self) -> anyhow::Result<Option<Ledger>> {
        let path = self.home.path().join("buyer/tabs").join(LEDGER);
        Ok(path.exists().then(|| Ledger::open(&path, &self.network.id)).transpose()?)
    }

    /// The most that the tabs with this label can cost in total.
    pub(crate) async fn tabs_under(&self, key: &Label, value: &Label) -> anyhow::Result<Usdc> {
        let Some(ledger) = self.tab_ledger()? else { return Ok(Usdc::ZERO) };
        let all: Vec<TabEntry> = ledger.list(0).await?;
        let own = all.iter().filter(|it| it.record.labels.get(key) == Some(value));
        Ok(own.map(|tab| tab.settled.map_or(tab.channel.signed(), |it| it.money.charged)).sum())
    }

    /// The tabs that are not settled, and that no process has.
    pub(crate) async fn abandoned_tabs(&self) -> anyhow::Result<Vec<LeaseId>> {
        let Some(ledger) = self.tab_ledger()? else { return Ok(Vec::new()) };
        let open: Vec<TabEntry> = ledger.list(u64::MAX).await?;
        let unsettled = open.iter().filter(|it| it.settled.is_none()).map(|it| it.channel.lease());
        Ok(unsettled.filter(|id| Lock::holder(&self.tab_lock_file(*id)).is_none()).collect())
    }
}

impl Buyer {
    /// Lists the tabs that are not final, or were settled at `since` or later, as the chain has them now.
    pub async fn tabs(self: &Arc<Self>, since: u64) -> Result<Vec<TabEntry>, Error> {
        let Some(env) = TabEnv::find(self)? else { return Ok(Vec::new()) };
        let stored = env.ledger.list(since).await.map_err(anyhow::Error::from)?;
        Ok(stream::iter(stored)
            .map(|it| env.refreshed(it))
            .buffered(REFRESHED_AT_ONCE)
            .try_collect()
            .await?)
    }

    /// A statement for each settled tab.
    pub(crate) async fn tab_costs(self: &Arc<Self>) -> Result<Vec<Statement>, Error> {
        let own = self.network().members()?.and_then(|it| it.check_own(Right::Lease).ok());
        let tenant = own.map(|it| Tenant { member: it.name, team: it.team, priority: None });
        let statement = |tab: TabEntry| {
            let seller = &tab.record.seller;
            tab.tab_statement(
                seller.provider.to_string(),
                tenant.clone(),
                (seller.model.clone(), tab.record.used),
            )
            .map(|it| Statement { labels: tab.record.labels.clone(), ..it })
        };
        Ok(self.tabs(0).await?.into_iter().filter_map(statement).collect())
    }
}
