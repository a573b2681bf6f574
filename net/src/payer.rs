//! Keeps a lease's vouchers ahead of its meter, for a buyer or for a keeper.
//!
//! Each payment is on disk before it is signed. No other state is kept: a renewal is computed from
//! the provider's status and the local clock, so a restarted payer, or a second one on another
//! machine, simply carries on.

use std::time::Duration;

use gpumart_payments::{Channel, LedgerEntry, Meter, PaymentPlan, Transfer, UnsignedPayment};
use gpumart_protocol::{
    Terms, Usdc,
    api::{LeaseState, LeaseStatus},
};

use crate::http::ApiError;

/// How long a provider may be unreachable. Its job can run for ten minutes past the paid time.
pub const RESTART_TIMEOUT_S: u64 = 660;
/// How long one status request waits for a change.
const WAIT_S: u64 = 5;
/// The minimum time between status requests, and between retries.
const PAUSE: Duration = Duration::from_secs(1);
/// How long before a reservation begins its first minute is paid for.
const RESERVED_LEAD_S: u64 = 15;
/// No status request takes this long, unless the machine sleeps.
const SLEPT_S: u64 = 60;

/// The clock, disk and provider that a payer uses for one lease. The simulation's injects faults.
/// A provider's refusal is an [`ApiError`].
#[allow(async_fn_in_trait, reason = "a payer stays on one task")]
pub trait PayerEnv {
    /// What the payer's ledger keeps of a lease.
    type Record: Clone + AsMut<PaymentPlan>;

    /// The current time in Unix seconds.
    fn now(&self) -> u64;
    /// Waits for `time`.
    async fn sleep(&self, time: Duration);
    /// How much later than the buyer it pays.
    fn standby_s(&self) -> u64 {
        0
    }
    /// When its buyer ended the lease, if it has.
    fn cancelled_at(&self) -> Option<u64> {
        None
    }
    /// Asks the provider to end the lease.
    async fn end(&self) {}
    /// Puts the lease on disk.
    async fn write(&self, lease: &LedgerEntry<Self::Record>) -> anyhow::Result<()>;
    /// The deposit to send with a voucher that raises the total from `taken`.
    async fn top_up(
        &self,
        _lease: &LedgerEntry<Self::Record>,
        _taken: Usdc,
        _total: Usdc,
    ) -> anyhow::Result<Option<Transfer>> {
        Ok(None)
    }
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

/// Whether a provider has refused a call for a reason that a retry would not mend.
pub fn is_final_answer(error: &anyhow::Error) -> bool {
    let is_lasting = |it: &ApiError| it.status.is_client_error() || it.code == "paused";
    ApiError::is_refusal(error) && error.downcast_ref().is_some_and(is_lasting)
}

/// Pays for a lease until it has ended, and calls `report` with each state that it reads.
pub async fn until_ended<E: PayerEnv>(
    env: &E,
    lease: &mut LedgerEntry<E::Record>,
    report: impl Fn(LeaseState),
) -> anyhow::Result<()> {
    let (mut seen, mut wait_s, mut heard_at) = (LeaseState::Held, 0, env.now());
    let (mut meter, mut last_warning, mut last_turn) = (Meter::default(), String::new(), heard_at);
    let starts_at = lease.record.as_mut().starts_at.unwrap_or(0);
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
        let status = env.status(wait_s, seen).await;
        // The time for which this machine slept says nothing of the provider.
        if env.now() > std::mem::replace(&mut last_turn, env.now()) + SLEPT_S {
            heard_at = env.now();
        }
        let status = match status {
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
        let passed_s = lease.record.as_mut().passed_s(lease.opened_at, env.now()) + 1;
        let overtime_s = passed_s.saturating_sub(Terms::STARTUP_ALLOWANCE_S);
        (meter.metered_s, meter.paid_s) = (status.seconds.min(passed_s), status.paid_seconds);
        if seen < LeaseState::Running {
            meter.metered_s = meter.metered_s.min(overtime_s);
            meter.waited_s = meter.metered_s;
        }
        if let Some(at) = env.cancelled_at() {
            let ran_s =
                meter.metered_s.saturating_sub(meter.waited_s + env.now().saturating_sub(at));
            let plan = lease.record.as_mut();
            plan.job_seconds = plan.job_seconds.min(ran_s);
            env.end().await;
        }
        // Until a reservation is about to begin, its booking fee is all that is signed.
        let is_early = env.now() + RESERVED_LEAD_S < starts_at && seen < LeaseState::Running;
        if !is_early
            && let Err(error) = renew(env, lease, meter).await
            && error.downcast_ref().is_none_or(|it: &ApiError| it.code != "ended")
        {
            warn(format!("cannot pay past {} s", meter.paid_s), &error);
        }
        if !is_news {
            env.sleep(PAUSE).await;
        }
    }
}

async fn renew<E: PayerEnv>(
    env: &E,
    lease: &mut LedgerEntry<E::Record>,
    meter: Meter,
) -> anyhow::Result<()> {
    let plan = *lease.record.as_mut();
    let Some(target_s) = plan.renewal(meter, env.standby_s()) else { return Ok(()) };
    pay_until(env, lease, meter.paid_s, target_s).await
}

/// Raises a lease's paid time from `paid_s` to `target_s`.
pub async fn pay_until<E: PayerEnv>(
    env: &E,
    lease: &mut LedgerEntry<E::Record>,
    paid_s: u64,
    target_s: u64,
) -> anyhow::Result<()> {
    let tariff = lease.record.as_mut().tariff;
    let (taken, total) = (tariff.charge(paid_s), tariff.charge(target_s));
    let deposit = env.top_up(lease, taken, total).await?;
    // Update memory only after the write succeeds, or the next try would skip the write.
    let mut paying = lease.clone();
    let promise = paying.channel.promise(taken, total, deposit);
    env.write(&paying).await?;
    *lease = paying;
    env.extend(&lease.channel, &promise, target_s - paid_s).await
}
