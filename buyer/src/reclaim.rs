//! Withdraws deposits from the escrow without the provider's help.

use anyhow::Context;
use futures::future::join_all;
use gpumart_jobs::Error;
use gpumart_net::{
    clock::{self, format_time},
    keeper_api::{self, RelayWithdrawal},
    payer::{PayerEnv, RESTART_TIMEOUT_S},
};
use gpumart_payments::{ChainError, Channel, Secret, Withdrawal};
use gpumart_protocol::{LeaseId, Terms, Usdc, api::LeaseState};
use serde::Serialize;

use crate::{
    buyer::{Buyer, Lease},
    payer,
    session::Session,
    settle::Recovered,
};

/// The progress of withdrawing one lease's deposit.
#[derive(Debug, Serialize)]
pub struct Reclaim {
    lease: LeaseId,
    amount: Usdc,
    /// When the withdrawal can be completed, in Unix seconds, or `None` if it is complete.
    ready_at: Option<u64>,
}

impl Reclaim {
    /// Describes the progress in one sentence.
    pub fn describe(&self) -> String {
        let Self { lease, amount, ready_at } = self;
        let Some(at) = ready_at else { return format!("{amount} USDC of lease {lease} is back") };
        let at = format_time(*at);
        format!("{amount} USDC of lease {lease} is being withdrawn, and can be taken from {at}")
    }
}

impl Buyer {
    /// Takes the next withdrawal step for each lease that is not being served, or for the `named`
    /// lease whatever its provider says. With `since_block`, it includes channels that are on the
    /// chain but not in the ledger. `skipped` gets the reason for each lease that is left alone.
    pub async fn reclaim(
        &self,
        named: Option<&str>,
        since_block: Option<u64>,
        skipped: impl Fn(&str),
    ) -> Result<Vec<Reclaim>, Error> {
        let (chain, address) = (self.chain()?, self.wallet.address());
        let mut leases = match named {
            Some(name) => vec![self.find(name).await?],
            None => self.open_leases().await?,
        };
        leases.retain(|lease| lease.channel.payer() == address);
        let mut unknown = match since_block {
            Some(block) => chain.channels_of(address, block).await.map_err(anyhow::Error::from)?,
            None => Vec::new(),
        };
        unknown.retain(|channel| leases.iter().all(|lease| lease.channel.id() != channel.id()));

        let known = leases.into_iter().map(|it| reclaim_lease(self, it, named.is_some(), &skipped));
        let found =
            unknown.iter().map(async |it| step(self, it, &self.wallet.voucher_key(it)).await);
        // Join them all, so that one failure does not cancel the others.
        let (known, found) = tokio::join!(join_all(known), join_all(found));
        let all = known.into_iter().chain(found).filter_map(Result::transpose);
        Ok(all.collect::<anyhow::Result<_>>()?)
    }
}

async fn reclaim_lease(
    buyer: &Buyer,
    mut lease: Lease,
    is_named: bool,
    skipped: impl Fn(&str),
) -> anyhow::Result<Option<Reclaim>> {
    let Recovered { status, holdings } = buyer.recover(&mut lease).await?;
    let (id, plan) = (lease.channel.lease(), lease.record.plan);
    let is_opening = lease.record.token.is_none() && buyer.lock_lease(id)?.is_none();
    let is_served = is_opening || status.as_ref().is_some_and(|it| it.state != LeaseState::Ended);
    if is_served && !is_named {
        skipped(&format!("Lease {id} is being served, and is left alone unless you name it."));
        return Ok(None);
    }
    // A withdrawal makes a provider end the lease, and this one may only be restarting.
    let payable = if plan.is_kept { lease.channel.authorized() } else { lease.channel.signed() };
    let paid_s = plan.tariff.seconds_for(payable).min(plan.job_seconds + plan.grace_s);
    let paid_until = plan.starts_at.unwrap_or(0).max(lease.opened_at).saturating_add(paid_s);
    let ends_by = paid_until + Terms::STARTUP_ALLOWANCE_S + RESTART_TIMEOUT_S;
    let is_untouched = holdings.is_none_or(|it| {
        it.withdrawal_begun_at.is_none()
            && it.locked() > Usdc::ZERO
            && it.time.max(clock::now()) < ends_by
    });
    let is_silent =
        status.is_none() && lease.record.token.is_some() && lease.record.receipt.is_none();
    let session = Session::new(buyer, &lease)?;
    if is_silent && is_untouched && !is_named && session.cancelled_at().is_none() {
        let until = format_time(ends_by);
        skipped(&format!(
            "The provider of lease {id} does not answer, and its job may run on until {until}.\n  \
             It is left alone until then, unless you name it."
        ));
        return Ok(None);
    }
    let reclaim = step(buyer, &lease.channel, &session.voucher_key).await?;
    payer::reconcile(&session, &mut lease).await?;
    Ok(reclaim)
}

/// Sends a step with the wallet's own ETH, or else through a node.
async fn send(
    buyer: &Buyer,
    channel: &Channel,
    key: &Secret,
    step: Withdrawal,
) -> anyhow::Result<()> {
    let (chain, address) = (buyer.chain()?, buyer.wallet.address());
    if matches!(step, Withdrawal::WaitUntil(_)) {
        return Ok(());
    }
    if channel.payer() == address && !chain.gas_balance(address).await?.is_zero() {
        match buyer.rail.sender()?.withdraw(channel, step).await {
            Err(ChainError::NoGas(_)) => {}
            sent => return Ok(sent?),
        }
    }
    let wanted = RelayWithdrawal {
        channel: channel.bare(),
        delegation: chain.delegate(channel, key).await?,
    };
    let relayed = keeper_api::relay_withdrawal(&buyer.market.peer, &wanted).await;
    relayed.with_context(|| format!("{address} has no ETH for gas, and no node would pay it"))
}

/// Takes the next step of a channel's withdrawal. `key` is its voucher key.
pub(crate) async fn step(
    buyer: &Buyer,
    channel: &Channel,
    key: &Secret,
) -> anyhow::Result<Option<Reclaim>> {
    let (chain, lease) = (buyer.chain()?, channel.lease());
    let before = chain.holdings(channel).await?;
    let Some(next) = channel.withdrawal(&before) else { return Ok(None) };
    let sent = send(buyer, channel, key, next).await;
    let after = chain.holdings(channel).await?;
    let ready_at = match channel.withdrawal(&after) {
        // The step fails if the provider settled meanwhile, but then the deposit is back too.
        None => None,
        Some(Withdrawal::WaitUntil(at)) => Some(at),
        // A deposit came late, and needs a withdrawal of its own.
        Some(_) => sent
            .map(|()| Some(after.time))
            .with_context(|| format!("cannot reclaim lease {lease}"))?,
    };
    let back = before.balance.saturating_sub(after.balance);
    Ok(Some(Reclaim { lease, amount: ready_at.map_or(back, |_| after.locked()), ready_at }))
}
