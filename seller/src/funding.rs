//! Sends a payment's transfer to the chain, checks that it stays there, and closes its channel.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, ensure};
use gpumart_payments::{
    ChainError, Channel, Close, FINALITY_S, OnChainState, Rejection, Settlement, Transfer,
    TransferDryRun, VerifiedPayment, x402::Scheme,
};
use gpumart_protocol::{B256, Backoff, EndReason, LeaseId, Usdc};

use crate::SellerEnv;

/// How long to keep asking the chain about a transfer that has been sent.
const READ_TIMEOUT: Duration = Duration::from_secs(120);
const BACKOFF: Backoff = Backoff::new(1000, 5000);
const READ_POLL: Duration = Duration::from_secs(1);
/// This is much shorter than a deposit's authorization and the escrow's withdrawal delay.
const AUDIT_EVERY: Duration = Duration::from_secs(15);
/// Added to a read's wait for a block, this gives a transfer ten seconds to be sealed.
const SEALED_AFTER: Duration = Duration::from_millis(2500);
const RESEND_TIMEOUT: Duration = Duration::from_millis(7500);

/// Why a channel pays for nothing more.
#[derive(Debug)]
pub struct Lapse(pub EndReason, pub &'static str);

/// Checks a payment's amounts, and dry-runs its transfer if that is new.
pub async fn verify(
    env: &impl SellerEnv,
    payment: &VerifiedPayment,
    channel: &Channel,
    amount: Usdc,
) -> Result<Option<TransferDryRun>, Rejection> {
    let Some(transfer) = payment.new_transfer(channel) else {
        return payment.check(channel, amount, env.now()).map(|()| None);
    };
    let dry_run = env.dry_run_transfer(payment, transfer).await;
    let dry_run = dry_run.map_err(|why| Rejection::chain_unreadable(channel.scheme(), &why))?;
    payment.check(channel, amount, env.now().max(dry_run.holdings.time))?;
    dry_run.refusal.clone().map_or(Ok(()), Err)?;
    check_usable(channel, &dry_run.holdings).map(|()| Some(dry_run))
}

/// Gets a transfer mined, and credits the channel. One that was unsent at its dry run counts
/// from our own first receipt. Otherwise the chain's state decides, since anyone may send it,
/// and it can land after a timeout.
pub async fn mine(
    env: &impl SellerEnv,
    channel: &mut Channel,
    transfer: &Transfer,
    is_unsent: bool,
) -> Result<Option<B256>, Rejection> {
    let is_pending = |held: &OnChainState| held.pending.iter().any(|it| it.salt == transfer.salt);
    let mut hash = None;
    if is_unsent || is_pending(&read_retrying(env, channel).await?) {
        let sent = env.relay(channel, transfer, is_unsent).await;
        channel.note_sent(&sent);
        if let (Ok(mined), true) = (&sent, is_unsent) {
            channel.credit_receipt(transfer, *mined);
            return Ok(Some(mined.hash));
        }
        hash = sent.ok().map(|mined| mined.hash);
    }
    let holdings = read_retrying(env, channel).await?;
    check_usable(channel, &holdings)?;
    if is_pending(&holdings) {
        let why = "it was not mined; if it is later, it is refunded";
        return Err(Rejection::new(channel.scheme(), "deposit_transaction_failed", why));
    }
    channel.observe(&holdings);
    Ok(hash)
}

async fn read_retrying(
    env: &impl SellerEnv,
    channel: &mut Channel,
) -> Result<OnChainState, Rejection> {
    let deadline = env.uptime() + READ_TIMEOUT;
    loop {
        match read(env, channel).await {
            Err(_) if env.uptime() < deadline => env.sleep(READ_POLL).await,
            found => {
                return found.map_err(|why| Rejection::chain_unreadable(channel.scheme(), &why));
            }
        }
    }
}

async fn read(env: &impl SellerEnv, channel: &mut Channel) -> Result<OnChainState, ChainError> {
    env.holdings(channel).await.inspect(|holdings| channel.note_read(holdings))
}

/// Reads a channel after a pause, which is short while its last transfer may be unsealed.
/// Returns its state on the chain if that could be read, or why nothing more may be served. It works on a
/// copy and may be cancelled, so it raises `floor` to the block of each transfer that it resends.
pub async fn audit(
    env: &impl SellerEnv,
    mut channel: Channel,
    is_sealed: bool,
    floor: &AtomicU64,
) -> Result<Option<OnChainState>, Lapse> {
    env.sleep(if is_sealed { AUDIT_EVERY } else { SEALED_AFTER }).await;
    let holdings = match read(env, &mut channel).await {
        Ok(holdings) => holdings,
        Err(ChainError::Behind(_)) if !is_sealed => {
            let why = "the block with its payment was not sealed in time";
            return Err(Lapse(EndReason::ProviderFailed, why));
        }
        Err(_) => return Ok(None),
    };
    if holdings.withdrawal_begun_at.is_some() {
        return Err(Lapse(EndReason::Unpaid, "the payer began a withdrawal"));
    }
    let on_sent = |block| _ = floor.fetch_max(block, Relaxed);
    let restored = tokio::select! {
        biased;
        restored = restore(env, &mut channel, holdings.clone(), on_sent) => restored.ok(),
        () = env.sleep(RESEND_TIMEOUT) => None,
    };
    // The balance decides, since an authorization that its payer has cancelled counts as used.
    match restored.filter(|holdings| holdings.balance >= channel.deposited()) {
        None => Err(Lapse(EndReason::Unpaid, "the chain lost a deposit")),
        whole => Ok(whole),
    }
}

/// Resends the credited transfers that the chain has lost, if they have not expired. After each,
/// `on_sent` gets the channel's new floor.
async fn restore(
    env: &impl SellerEnv,
    channel: &mut Channel,
    holdings: OnChainState,
    on_sent: impl Fn(u64),
) -> Result<OnChainState, ChainError> {
    let mut lost = channel.lost(&holdings);
    if lost == Usdc::ZERO {
        return Ok(holdings);
    }
    for transfer in &holdings.pending {
        if lost > Usdc::ZERO {
            let sent = env.relay(channel, transfer, false).await;
            channel.note_sent(&sent);
            on_sent(channel.floor());
            lost = lost.saturating_sub(sent.map_or(Usdc::ZERO, |_| transfer.amount));
        }
    }
    read(env, channel).await
}

/// Reads a channel that is to close at `charge`, and returns what must still be sent for that.
/// Each attempt begins here, so nothing is claimed or refunded twice.
pub async fn plan_close(
    env: &impl SellerEnv,
    channel: &mut Channel,
    charge: Usdc,
) -> Result<(Option<Close>, OnChainState), ChainError> {
    let holdings = read(env, channel).await?;
    let holdings = restore(env, channel, holdings, drop).await?;
    // An `exact` lease's money moves only once, so all of it must be there.
    let is_whole = env.method(channel).refunds_unused_time() || holdings.pending.is_empty();
    Ok((channel.close(charge, &holdings).filter(|_| is_whole), holdings))
}

/// Sends what [`plan_close`] returned, and gives the channel's state then. `mined` gets the transaction.
pub async fn close(
    env: &impl SellerEnv,
    channel: &mut Channel,
    (close, holdings): (Option<Close>, OnChainState),
    mined: &mut Option<B256>,
) -> anyhow::Result<OnChainState> {
    let Some(close) = close else { return Ok(holdings) };
    let sent = env.close(channel, close, &holdings).await;
    channel.note_sent(&sent);
    *mined = Some(sent?.hash);
    Ok(read(env, channel).await?)
}

/// A closed channel's settlement, or why it has none yet.
pub fn settlement(holdings: &OnChainState) -> anyhow::Result<Settlement> {
    ensure!(holdings.pending.is_empty(), "a transfer may still be mined");
    let money = holdings.settlement();
    money.with_context(|| format!("the token refuses the refund of {}", holdings.locked()))
}

/// Spaces out the attempts to settle a channel, and logs each new reason why one fails.
#[derive(Debug, Default)]
pub struct Retries {
    failures: u32,
    last_fault: String,
}

impl Retries {
    /// The pause after an attempt. One that succeeded is repeated once, to see that it has lasted.
    pub fn pause(&mut self, lease: LeaseId, attempt: anyhow::Result<()>) -> Duration {
        let Err(error) = attempt else { return Duration::from_secs(FINALITY_S) };
        let fault = format!("{error:#}");
        if fault != self.last_fault {
            tracing::warn!(%lease, "not settled yet: {fault}");
        }
        (self.last_fault, self.failures) = (fault, self.failures + 1);
        BACKOFF.pause(self.failures - 1)
    }
}

fn check_usable(channel: &Channel, holdings: &OnChainState) -> Result<(), Rejection> {
    let scheme = channel.scheme();
    let is_reused = scheme == Scheme::BatchSettlement
        && channel.signed() == Usdc::ZERO
        && holdings.claimed > Usdc::ZERO;
    match holdings.withdrawal_begun_at {
        _ if is_reused => Err(Rejection::spent(scheme)),
        Some(_) => Err(Rejection::new(scheme, "channel_busy", "the payer is withdrawing")),
        None => Ok(()),
    }
}
