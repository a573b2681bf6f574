//! A tab's task: it has the deposit mined, keeps the meter on disk, and settles.

use std::{sync::atomic::AtomicU64, time::Duration};

use gpumart_payments::{Channel, LedgerEntry, Rejection, SharedState, VerifiedPayment};
use gpumart_protocol::{B256, LeaseId, Usdc};
use gpumart_seller::{SellerEnv, SendFuture, funding};
use tokio::sync::{Notify, SetOnce};

use super::tab::{SoldTab, TabState, closed};
use crate::error::CallError;

/// A crash loses at most this much of the meter, which the buyer's own count then makes up.
const SAVE_EVERY: Duration = Duration::from_secs(1);

/// A seller's clock, chain and ledger.
pub trait TabEnv: SellerEnv {
    /// Puts a tab on disk.
    fn write(&self, tab: &LedgerEntry<SoldTab>) -> impl SendFuture<anyhow::Result<()>>;

    /// Reads one.
    fn entry(&self, id: LeaseId) -> impl SendFuture<anyhow::Result<Option<LedgerEntry<SoldTab>>>>;
}

/// Why a paid call is not served.
#[derive(Debug, Clone)]
pub enum Refusal {
    /// Its payment will not do, and another may.
    Payment(Rejection),
    /// Any other reason.
    Other(CallError),
}

impl From<Rejection> for Refusal {
    fn from(rejection: Rejection) -> Self {
        Self::Payment(rejection)
    }
}

impl From<CallError> for Refusal {
    fn from(error: CallError) -> Self {
        Self::Other(error)
    }
}

pub(super) fn not_recorded(error: anyhow::Error) -> CallError {
    tracing::error!("a call is refused: {error:#}");
    CallError::unavailable("not_recorded", "the seller cannot use its ledger")
}

/// A tab that is not yet final.
pub(super) struct Tab {
    pub(super) id: LeaseId,
    pub(super) state: SharedState<TabState>,
    /// Tells its task that it may be time to close.
    pub(super) wake: Notify,
    /// The outcome of its deposit.
    pub(super) funded: SetOnce<Result<(), Refusal>>,
    /// Its charge, once that is on disk.
    pub(super) charged: SetOnce<Usdc>,
}

impl Tab {
    pub(super) fn new(state: TabState) -> Self {
        let (wake, funded, charged) = Default::default();
        Self {
            id: state.entry.channel.lease(),
            state: SharedState::new(state),
            wake,
            funded,
            charged,
        }
    }

    fn channel(&self) -> Channel {
        self.state.with(|it| it.entry.channel.clone())
    }

    pub(super) async fn save(&self, env: &impl TabEnv) -> anyhow::Result<()> {
        self.state.save(|it| it.entry.clone(), |entry| async move { env.write(&entry).await }).await
    }

    /// Has its first payment's deposit mined. No call changes the channel meanwhile.
    pub(super) async fn fund(
        &self,
        env: &impl TabEnv,
        payment: &VerifiedPayment,
    ) -> Result<(), Refusal> {
        let (mut channel, transfer) = (self.channel(), payment.transfer().ok_or_else(closed)?);
        if env.entry(self.id).await.map_err(not_recorded)?.is_some() {
            return Err(closed().into());
        }
        let dry_run = funding::verify(env, payment, &channel, payment.total(&channel))
            .await?
            .unwrap_or_default();
        // Write first, so that after a crash we look for the deposit and refund it.
        payment.expect_transfer(&mut channel, &dry_run);
        payment.raise(&mut channel);
        self.state.change(|it| it.entry.channel = channel.clone());
        self.save(env).await.map_err(not_recorded)?;
        let mined = funding::mine(env, &mut channel, transfer, dry_run.is_unsent).await;
        self.state.change(|it| (it.entry.channel, it.active_at) = (channel, env.now()));
        Ok(mined.map(drop)?)
    }

    /// Returns once it is to close. It calls `retire` when the tab is to take no more calls.
    pub(super) async fn stay_open(&self, env: &impl TabEnv, idle_s: u64, retire: impl Fn()) {
        let floor = AtomicU64::default();
        let audit = async {
            let mut is_sealed = false;
            loop {
                let audited = funding::audit(env, self.channel(), is_sealed, &floor).await;
                self.raise_floor(&floor);
                match audited {
                    Ok(holdings) => is_sealed |= holdings.is_some(),
                    Err(funding::Lapse(_, why)) => {
                        break tracing::warn!(tab = %self.id, "it takes no more calls: {why}");
                    }
                }
            }
            retire();
            std::future::pending().await
        };
        let meter = async {
            let mut was_saved = true;
            loop {
                let has_expired = self.state.with(|it| it.has_expired(idle_s, env.now()));
                if has_expired {
                    retire();
                }
                if self.state.with(|it| {
                    it.is_retired && !it.has_calls() && (has_expired || !it.is_interrupted)
                }) {
                    return;
                }
                tokio::select! {
                    biased;
                    () = self.wake.notified() => continue,
                    () = env.sleep(SAVE_EVERY) => {}
                }
                let saved = self.save(env).await;
                if let Some(error) = saved.as_ref().err().filter(|_| was_saved) {
                    tracing::warn!(tab = %self.id, "{error:#}");
                }
                was_saved = saved.is_ok();
            }
        };
        tokio::select! {
            biased;
            () = meter => {}
            () = audit => {}
        }
        self.raise_floor(&floor);
    }

    fn raise_floor(&self, floor: &AtomicU64) {
        self.state.with(|it| {
            it.entry.channel.raise_floor(floor.load(std::sync::atomic::Ordering::Relaxed))
        });
    }

    /// Claims its charge and refunds the rest. It retries until that is final.
    pub(super) async fn settle(&self, env: &impl TabEnv, charge: Usdc) {
        let (mut mined, mut retries) = (None, funding::Retries::default());
        loop {
            let attempt = self.try_settle(env, charge, &mut mined).await;
            if attempt.is_ok() && self.state.with(|it| it.entry.is_final()) {
                return;
            }
            env.sleep(retries.pause(self.id, attempt)).await;
        }
    }

    async fn try_settle(
        &self,
        env: &impl TabEnv,
        charge: Usdc,
        mined: &mut Option<B256>,
    ) -> anyhow::Result<()> {
        // Write first, so that a restart finds the same charge as the one claimed.
        self.save(env).await?;
        let _ = self.charged.set(charge);
        let mut channel = self.channel();
        let closing = async {
            if let Some(money) = env.method(&channel).instant_settlement(charge) {
                return Ok((money, false));
            }
            let plan = funding::plan_close(env, &mut channel, charge).await?;
            // A close that the chain has undone must last as long again before it is final.
            if plan.0.is_some() && self.state.change(|it| it.entry.settled.take()).is_some() {
                self.save(env).await?;
            }
            let mut holdings = funding::close(env, &mut channel, plan, mined).await?;
            // A stock client's spare deposits are watched until they expire, but nobody waits for that.
            let has_spares =
                holdings.used > Usdc::ZERO && !std::mem::take(&mut holdings.pending).is_empty();
            funding::settlement(&holdings).map(|money| (money, has_spares))
        };
        let money = closing.await;
        self.state.with(|it| it.entry.channel = channel);
        let (money, has_spares) = money?;
        let (is_news, used) = self.state.change(|it| {
            let is_news = it.entry.settled.is_none_or(|old| old.money != money);
            it.entry.observe(Some(money), env.now());
            it.entry.settled.iter_mut().for_each(|it| it.is_final &= !has_spares);
            (is_news, it.entry.record.used)
        });
        if is_news {
            tracing::info!(tab = %self.id, "settled after {} tokens in and {} out, for {} USDC", used.input, used.output, money.charged);
        }
        self.save(env).await
    }
}
