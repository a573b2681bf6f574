//! Sees a tab that takes no more calls to its end. All that this needs is in the ledger, so any
//! process can carry it on.

use std::time::Duration;

use gpumart_payments::{Channel, FINALITY_S, OnChainState};
use gpumart_protocol::{LeaseId, Usdc};
use gpumart_seller::SendFuture;

use super::tab::TabEntry;

/// How long after a tab's last call its deposit is withdrawn, if the seller has not settled it.
const WITHDRAW_AFTER_S: u64 = 1800;
const PAUSE_MS: [u64; 2] = [250, 60_000];

/// A buyer's clock, ledger and chain, and its way to a tab's seller. The simulation's injects faults.
pub trait TabPayerEnv: Send + Sync + 'static {
    /// Keeps other processes from writing a tab, until it is dropped.
    type Lock: Send;

    /// The time in Unix seconds.
    fn now(&self) -> u64;
    /// Waits for `time`.
    fn sleep(&self, time: Duration) -> impl SendFuture<()>;
    /// Runs a task for as long as the process lives.
    fn spawn(&self, task: impl SendFuture<()> + 'static);
    /// Takes a tab's lock, unless another process has it.
    fn lock(&self, tab: LeaseId) -> anyhow::Result<Option<Self::Lock>>;
    /// Puts a tab on disk.
    fn write(&self, tab: &TabEntry) -> impl SendFuture<anyhow::Result<()>>;
    /// What the wallet can deposit, and the time by which authorizations expire.
    fn funds(&self) -> impl SendFuture<anyhow::Result<(Usdc, u64)>>;
    /// What the chain holds for a tab.
    fn holdings(&self, tab: &TabEntry) -> impl SendFuture<anyhow::Result<OnChainState>>;
    /// Asks the seller to close a tab, and returns the charge that it states.
    fn close(&self, tab: &TabEntry) -> impl SendFuture<anyhow::Result<Usdc>>;
    /// Takes the next step of withdrawing a deposit without its seller.
    fn withdraw(&self, channel: &Channel) -> impl SendFuture<anyhow::Result<()>>;
}

/// Updates a tab's settlement from the chain, in memory. Returns whether that has changed.
pub async fn refresh(env: &impl TabPayerEnv, tab: &mut TabEntry) -> anyhow::Result<bool> {
    let (holdings, before) = (env.holdings(tab).await?, tab.settled);
    tab.channel.note_read(&holdings);
    tab.observe(holdings.settlement(), env.now());
    Ok(tab.settled != before)
}

/// Takes one step towards a tab's final settlement. The caller holds the tab's lock.
pub async fn advance(env: &impl TabPayerEnv, tab: &mut TabEntry) -> anyhow::Result<()> {
    let mut next = tab.clone();
    if next.record.stated_charge.is_none() && next.settled.is_none() {
        next.record.stated_charge = env.close(&next).await.ok();
    }
    if refresh(env, &mut next).await? || next.record.stated_charge != tab.record.stated_charge {
        env.write(&next).await?;
    }
    *tab = next;
    if tab.settled.is_none() && env.now() >= tab.record.active_at + WITHDRAW_AFTER_S {
        env.withdraw(&tab.channel).await?;
    }
    Ok(())
}

/// The pause after a tab's step of this number, counted from zero.
pub fn pause(tab: &TabEntry, step: u32) -> Duration {
    let [least_ms, most_ms] = PAUSE_MS;
    match tab.settled {
        Some(_) => Duration::from_secs(FINALITY_S),
        None => Duration::from_millis((least_ms << (step / 3).min(10)).min(most_ms)),
    }
}
