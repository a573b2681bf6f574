//! Takes one step of withdrawing a channel's deposit from the escrow.

use anyhow::Context;
use gpumart_net::{
    clock::format_time,
    keeper_api::{self, RelayWithdrawal},
};
use gpumart_payments::{ChainError, Channel, Secret, Withdrawal};
use gpumart_protocol::{LeaseId, Usdc};
use serde::Serialize;

use crate::buyer::Buyer;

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
