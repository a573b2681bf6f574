//! Pays for one lease, from its first payment to its settlement.
//!
//! Each payment is on disk before it is signed. No other state is kept: a renewal is computed from
//! the provider's status and the local clock, so a restarted payer, or a second one on another
//! machine, simply carries on.

use std::time::Duration;

use anyhow::{Context, ensure};
use gpumart_net::http::ApiError;
use gpumart_payments::{Channel, OnChainState, Transfer, UnsignedPayment};
use gpumart_protocol::{
    Terms, Usdc,
    api::{LeaseState, LeaseStatus},
};

use crate::{
    budget::Meter,
    buyer::Lease,
    client::{RESTART_TIMEOUT_S, has_code},
};

/// How long one status request waits for a change.
const WAIT_S: u64 = 5;
/// The minimum time between status requests, and between retries.
const PAUSE: Duration = Duration::from_secs(1);
const OPEN_TIMEOUT_S: u64 = 10;
/// How long before a reservation begins its first minute is paid for.
const RESERVED_LEAD_S: u64 = 15;

/// The clock, disk, chain and provider that a payer uses for one lease. [`crate::Session`] is the
/// real one, and the simulation's injects faults. A provider's refusal is an [`ApiError`].
#[allow(async_fn_in_trait, reason = "a payer stays on one task")]
pub trait PayerEnv {
    /// The current time in Unix seconds.
    fn now(&self) -> u64;
    /// Waits for `time`.
    async fn sleep(&self, time: Duration);
    /// When its buyer ended the lease, if it has.
    fn cancelled_at(&self) -> Option<u64> {
        None
    }
    /// Asks the provider to end the lease.
    async fn end(&self) {}
    /// Puts the lease on disk.
    async fn write(&self, lease: &Lease) -> anyhow::Result<()>;
    /// The chain's time, by which authorizations expire.
    async fn chain_time(&self) -> anyhow::Result<u64>;
    /// What the chain holds for the channel.
    async fn holdings(&self, channel: &Channel) -> anyhow::Result<OnChainState>;
    /// The balance that the wallet could deposit.
    async fn free(&self, channel: &Channel) -> anyhow::Result<Usdc>;
    /// Signs a payment, and sends it with the request for the lease.
    async fn create(
        &self,
        channel: &Channel,
        promise: &UnsignedPayment,
    ) -> anyhow::Result<LeaseStatus>;
    /// Signs a payment, and sends it to buy `seconds` more.
    async fn extend(
        &self,
        channel: &Channel,
        promise: &UnsignedPayment,
        seconds: u64,
    ) -> anyhow::Result<()>;
    /// The lease's status, as soon as it is past a state, or else after `wait_s`.
    async fn status(&self, wait_s: u64, past: LeaseState) -> anyhow::Result<LeaseStatus>;
}

/// Makes a lease's first payment.
pub async fn open(
    env: &impl PayerEnv,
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
pub async fn reopen(env: &impl PayerEnv, lease: &mut Lease) -> anyhow::Result<LeaseStatus> {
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

fn is_final_answer(error: &anyhow::Error) -> bool {
    let is_lasting = |it: &ApiError| it.status.is_client_error() || it.code == "paused";
    ApiError::is_refusal(error) && error.downcast_ref().is_some_and(is_lasting)
}

/// Pays for a lease until it has ended, and calls `report` with each state that it reads.
pub async fn until_ended(
    env: &impl PayerEnv,
    lease: &mut Lease,
    report: impl Fn(LeaseState),
) -> anyhow::Result<()> {
    let (mut seen, mut wait_s, mut heard_at) = (LeaseState::Held, 0, env.now());
    let (mut meter, mut last_warning) = (Meter::default(), String::new());
    let starts_at = lease.record.plan.starts_at.unwrap_or(0);
    // Compare refusals by code, since the figures in their text change with each try.
    let mut warn = |what: String, error: &anyhow::Error| {
        let kind = error.downcast_ref().map(|it: &ApiError| it.code.clone());
        let warning = format!("{what}: {}", kind.unwrap_or_else(|| format!("{error:#}")));
        if warning != last_warning {
            tracing::warn!("{what}: {error:#}");
        }
        last_warning = warning;
    };
    loop {
        let status = match env.status(wait_s, seen).await {
            Ok(status) => status,
            Err(error) => {
                let paid_ahead_s = meter.paid_s.saturating_sub(meter.metered_s);
                let deadline = heard_at.max(starts_at) + paid_ahead_s + RESTART_TIMEOUT_S;
                if is_final_answer(&error) || env.now() > deadline {
                    return Err(error);
                }
                let what =
                    "the provider does not answer; its job may still run, so this keeps trying";
                warn(what.into(), &error);
                wait_s = 0;
                env.sleep(PAUSE).await;
                continue;
            }
        };
        let is_news = status.state > seen || wait_s == 0;
        (seen, wait_s, heard_at) = (seen.max(status.state), WAIT_S, env.now());
        report(seen);
        if seen == LeaseState::Ended {
            return Ok(());
        }

        // Trust the provider's meter only as far as the local clock confirms it.
        let passed_s = lease.record.plan.passed_s(lease.opened_at, env.now()) + 1;
        let overtime_s = passed_s.saturating_sub(Terms::STARTUP_ALLOWANCE_S);
        (meter.metered_s, meter.paid_s) = (status.seconds.min(passed_s), status.paid_seconds);
        if seen < LeaseState::Running {
            meter.metered_s = meter.metered_s.min(overtime_s);
            meter.waited_s = meter.metered_s;
        }
        if let Some(at) = env.cancelled_at() {
            let ran_s =
                meter.metered_s.saturating_sub(meter.waited_s + env.now().saturating_sub(at));
            lease.record.plan.job_seconds = lease.record.plan.job_seconds.min(ran_s);
            env.end().await;
        }
        // Until a reservation is about to begin, its booking fee is all that is signed.
        let is_early = env.now() + RESERVED_LEAD_S < starts_at && seen < LeaseState::Running;
        if !is_early
            && let Err(error) = renew(env, lease, meter).await
            && !has_code(&error, "ended")
        {
            warn(format!("cannot pay past {} s", meter.paid_s), &error);
        }
        if !is_news {
            env.sleep(PAUSE).await;
        }
    }
}

async fn renew(env: &impl PayerEnv, lease: &mut Lease, meter: Meter) -> anyhow::Result<()> {
    let plan = lease.record.plan;
    let Some(target_s) = plan.renewal(meter) else { return Ok(()) };
    let (taken, total) = (plan.tariff.charge(meter.paid_s), plan.tariff.charge(target_s));
    let deposit = top_up(env, lease, total).await?;
    // Update memory only after the write succeeds, or the next try would skip the write.
    let mut paying = lease.clone();
    let promise = paying.channel.promise(taken, total, deposit);
    env.write(&paying).await?;
    *lease = paying;
    env.extend(&lease.channel, &promise, target_s - meter.paid_s).await
}

/// The deposit that must go with a voucher for `total`.
async fn top_up(
    env: &impl PayerEnv,
    lease: &Lease,
    total: Usdc,
) -> anyhow::Result<Option<Transfer>> {
    let transfers = lease.channel.transfers();
    if transfers.first().is_some_and(|first| total <= first.amount) {
        return Ok(None);
    }
    let holdings = env.holdings(&lease.channel).await?;
    ensure!(holdings.withdrawal_begun_at.is_none(), "its deposit is being withdrawn");
    if total <= holdings.balance {
        return Ok(None);
    }
    // Resend a lost or refused deposit, since a new one could be mined in addition to it.
    if let Some(pending) = holdings.pending.last() {
        return Ok(Some(pending.clone()));
    }
    let free = env.free(&lease.channel).await?;
    let amount = lease.record.plan.deposit(holdings.balance, total, free);
    let amount = amount.with_context(|| format!("the wallet has only {free} USDC"))?;
    Ok(Some(lease.channel.authorize(amount, env.chain_time().await?)))
}

/// Updates a lease's settlement in the ledger from the chain, without asking the provider.
pub async fn reconcile(env: &impl PayerEnv, lease: &mut Lease) -> anyhow::Result<OnChainState> {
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
