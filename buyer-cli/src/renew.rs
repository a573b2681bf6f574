//! Watching a lease, and paying for it while it is being served.

use anyhow::Context;
use gpumart_node::{clock, http::ApiError};
use gpumart_protocol::{
    Usdc,
    api::{ExtendLease, LeaseState},
};
use tokio::{
    sync::watch,
    time::{Duration, Instant, sleep_until},
};

use crate::{
    budget::Meter,
    buyer::{Buyer, Lease},
    client::{Client, RESTART_PATIENCE, SHORT_PATIENCE, retry},
    rent::{MAX_PAID_FAILURES, Rented},
};

/// How long one look at the status waits for a change.
const WAIT_S: u64 = 5;
/// A provider that does not wait as asked is not polled any faster than this.
const LEAST_PAUSE: Duration = Duration::from_secs(1);
/// The most start-up time that is free, whatever the terms say.
const STARTUP_ALLOWANCE_S: u64 = 600;

/// Pays for a lease until it has ended, and reports its state on the way.
pub(crate) async fn until_ended(
    buyer: &Buyer,
    client: &Client,
    rented: &Rented,
    state: &watch::Sender<LeaseState>,
) -> anyhow::Result<()> {
    let mut lease = rented.lease.clone();
    let mut meter = Meter { paid_s: rented.plan.first_seconds(), ..Meter::default() };
    let (mut failures, mut last_warning) = (0, String::new());
    loop {
        let (asked_at, seen) = (Instant::now(), *state.borrow());
        let look = || client.status(WAIT_S, Some(seen));
        let status = match retry(SHORT_PATIENCE, look).await {
            Err(error) if !error.is::<ApiError>() => {
                tracing::warn!("{error:#}; the job may still run, so this keeps trying");
                retry(RESTART_PATIENCE, look).await?
            }
            status => status?,
        };
        state.send_replace(status.state.max(seen));
        if status.state == LeaseState::Ended {
            return Ok(());
        }

        // The provider's meter is believed only as far as our own clock bears it out.
        let passed_s = rented.paid_at.elapsed().as_secs() + 1;
        meter.metered_s = status.seconds.min(passed_s);
        if status.state < LeaseState::Running {
            meter.metered_s = meter.metered_s.min(passed_s.saturating_sub(STARTUP_ALLOWANCE_S));
            meter.waited_s = meter.metered_s;
        }
        let due = rented.plan.renewal(lease.channel.signed(), meter);
        if let Some((seconds, amount)) = due.filter(|_| failures < MAX_PAID_FAILURES) {
            match extend(buyer, client, rented, &mut lease, seconds, amount).await {
                Ok(()) => (meter.paid_s, failures) = (meter.paid_s + seconds, 0),
                Err(error)
                    if error.downcast_ref().is_some_and(|e: &ApiError| e.code == "ended") => {}
                Err(error) => {
                    failures += usize::from(error.is::<ApiError>());
                    let warning = format!("cannot pay past {} s: {error:#}", meter.paid_s);
                    if warning != last_warning {
                        tracing::warn!("{warning}");
                        last_warning = warning;
                    }
                }
            }
        }
        if status.state <= seen {
            sleep_until(asked_at + LEAST_PAUSE).await;
        }
    }
}

async fn extend(
    buyer: &Buyer,
    client: &Client,
    rented: &Rented,
    lease: &mut Lease,
    seconds: u64,
    amount: Usdc,
) -> anyhow::Result<()> {
    let taken = lease.channel.signed();
    let (deposit, now) = top_up(buyer, rented, lease, taken.saturating_add(amount)).await?;
    let payment = buyer.wallet.pay(&mut lease.channel, amount, deposit, now);
    let body = serde_json::to_vec(&ExtendLease { seconds })?;
    let paid = async {
        buyer.ledger.write(lease, None).await?;
        retry(RESTART_PATIENCE, || client.pay("/extend", &body, &payment)).await
    };
    paid.await.map(drop).inspect_err(|_| lease.channel.rewind(taken))
}

/// The deposit that must go with a voucher for `signed`, and the time to date it by.
async fn top_up(
    buyer: &Buyer,
    rented: &Rented,
    lease: &mut Lease,
    signed: Usdc,
) -> anyhow::Result<(Usdc, u64)> {
    if signed > lease.channel.deposited() {
        let chain = buyer.chain().await?;
        let holdings = chain.holdings(&lease.channel).await?;
        lease.channel.observe(&holdings);
        let deposited = lease.channel.deposited();
        if signed > deposited {
            anyhow::ensure!(!holdings.deposit_pending, "an earlier deposit may still be mined");
            let free = chain.balance(buyer.wallet.address()).await?;
            let deposit = rented.plan.deposit(deposited, signed, free);
            let deposit = deposit.with_context(|| format!("the wallet has only {free} USDC"))?;
            return Ok((deposit, chain.time(clock::now()).await?));
        }
    }
    Ok((Usdc::ZERO, clock::now()))
}
