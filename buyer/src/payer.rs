//! What only a lease's buyer can do for it: open it, add to its deposit, and read its settlement.
//! The renewals are in [`gpumart_net::payer`], which keepers run too.

use std::time::Duration;

use anyhow::{Context, ensure};
use gpumart_net::payer::{PayerEnv, is_final_answer};
use gpumart_payments::{Channel, OnChainState, Transfer, UnsignedPayment};
use gpumart_protocol::{Usdc, api::LeaseStatus};

use crate::buyer::{Lease, RentalRecord};

const PAUSE: Duration = Duration::from_secs(1);
const OPEN_TIMEOUT_S: u64 = 10;
/// How much paid time passes between looks at whether a kept lease's deposit needs a refill.
const REFILL_CHECK_S: u64 = 600;

/// The chain and the wallet that a buyer uses for one lease. [`crate::Session`] is the real one.
#[allow(async_fn_in_trait, reason = "a payer stays on one task")]
pub trait WalletEnv: PayerEnv<Record = RentalRecord> {
    /// The chain's time, by which authorizations expire.
    async fn chain_time(&self) -> anyhow::Result<u64>;
    /// What the chain holds for the channel.
    async fn holdings(&self, channel: &Channel) -> anyhow::Result<OnChainState>;
    /// The balance that the wallet could deposit.
    async fn free(&self, channel: &Channel) -> anyhow::Result<Usdc>;
    /// What the wallet must keep for leases of a fixed length.
    async fn committed(&self) -> anyhow::Result<Usdc>;
    /// Signs a payment, and sends it with the request for the lease.
    async fn create(
        &self,
        channel: &Channel,
        promise: &UnsignedPayment,
    ) -> anyhow::Result<LeaseStatus>;
}

/// Makes a lease's first payment.
pub async fn open(
    env: &impl WalletEnv,
    lease: &mut Lease,
    deposit: Usdc,
) -> anyhow::Result<LeaseStatus> {
    let deposit = lease.channel.authorize(deposit, env.chain_time().await?);
    lease.channel.promise(Usdc::ZERO, lease.record.plan.first_payment(), Some(deposit));
    env.write(lease).await?;
    reopen(env, lease).await
}

/// Sends the first payment, which is already on disk, until it is answered. Sending it again costs
/// nothing more and gets the same answer.
pub async fn reopen(env: &impl WalletEnv, lease: &mut Lease) -> anyhow::Result<LeaseStatus> {
    let (total, deposit) = (lease.record.plan.first_payment(), lease.channel.transfers().first());
    let promise = UnsignedPayment { total, amount: total, deposit: deposit.cloned() };
    let mut deadline = None;
    let status = loop {
        match env.create(&lease.channel, &promise).await {
            Err(error)
                if !is_final_answer(&error)
                    && env.now() < *deadline.get_or_insert(env.now() + OPEN_TIMEOUT_S) => {}
            answer => break answer?,
        }
        env.sleep(PAUSE).await;
    };
    lease.record.token = Some(status.token.clone().context("the provider gave no token")?);
    lease.record.terms = Some(status.terms.clone());
    env.write(lease).await?;
    Ok(status)
}

/// The deposit to send with a voucher that raises the total from `taken`.
pub async fn top_up(
    env: &impl WalletEnv,
    lease: &Lease,
    taken: Usdc,
    total: Usdc,
) -> anyhow::Result<Option<Transfer>> {
    let (channel, plan) = (&lease.channel, lease.record.plan);
    let period = |amount| plan.tariff.seconds_for(amount) / REFILL_CHECK_S;
    // If keepers have been paying, this machine has just woken, and may soon sleep again.
    let may_refill = (period(taken) != period(total) || channel.signed() < taken)
        && plan
            .refill(
                channel.transfers().first().map_or(Usdc::ZERO, |it| it.amount),
                total,
                Usdc::MAX,
            )
            .is_some();
    let is_covered = channel.transfers().first().is_some_and(|first| total <= first.amount);
    if is_covered && !may_refill {
        return Ok(None);
    }
    let deposit = async {
        let holdings = env.holdings(channel).await?;
        ensure!(holdings.withdrawal_begun_at.is_none(), "its deposit is being withdrawn");
        let is_needed = total > holdings.balance;
        let is_due = may_refill && plan.refill(holdings.balance, total, Usdc::MAX).is_some();
        if !is_needed && !is_due {
            return Ok(None);
        }
        // Resend a lost or refused deposit, since a new one could be mined in addition to it.
        if let Some(pending) = holdings.pending.last() {
            return Ok(Some(pending.clone()));
        }
        let amount = match (is_needed, env.free(channel).await) {
            (true, free) => {
                let free = free?;
                let amount = plan.deposit(holdings.balance, total, free);
                amount.with_context(|| format!("the wallet has only {free} USDC"))?
            }
            (false, free) => {
                let others = if plan.is_fixed { Usdc::ZERO } else { env.committed().await? };
                let spare = free.unwrap_or_default().saturating_sub(others);
                let Some(amount) = plan.refill(holdings.balance, total, spare) else {
                    return Ok(None);
                };
                amount
            }
        };
        Ok(Some(channel.authorize(amount, env.chain_time().await?)))
    };
    // A refill that fails must not hold up a voucher that the first deposit covers.
    deposit.await.or_else(|error| if is_covered { Ok(None) } else { Err(error) })
}

/// Updates a lease's settlement in the ledger from the chain, without asking the provider.
pub async fn reconcile(env: &impl WalletEnv, lease: &mut Lease) -> anyhow::Result<OnChainState> {
    let (holdings, before) = (env.holdings(&lease.channel).await?, lease.settled);
    if !lease.is_final() {
        lease.channel.note_read(&holdings);
        lease.observe(holdings.settlement(), env.now());
    }
    if lease.settled != before {
        env.write(lease).await?;
    }
    Ok(holdings)
}
