//! Reads a channel's state from the chain.

use gpumart_protocol::Usdc;

use super::{
    Chain,
    read::{CallResults, call},
};
use crate::{
    ChainError, Channel, OnChainState,
    abi::{ESCROW, Escrow, Multicall, Token},
    channel::Payout,
    x402::Scheme,
};

impl Chain {
    /// Reads a channel and its transfers at a single block, no older than [`Channel::floor`].
    pub async fn holdings(&self, channel: &Channel) -> Result<OnChainState, ChainError> {
        let is_used =
            |owner, nonce| call(self.spec().token, &Token::authorizationStateCall { owner, nonce });
        let payouts = [Payout::Forward, Payout::Refund];
        let mut calls = Vec::from(escrow_calls(channel));
        let nonces = channel.transfers.iter().map(|it| it.nonce(channel));
        calls.extend(nonces.map(|nonce| is_used(channel.payer(), nonce)));
        if channel.scheme == Scheme::Exact {
            calls.extend(payouts.map(|it| is_used(channel.config.receiver, it.nonce(channel))));
        }
        let mut reading = self.read(channel.floor, calls, None).await?;

        let mut holdings = escrow_state(&mut reading)?;
        for transfer in &channel.transfers {
            if !reading.next::<Token::authorizationStateCall>()? {
                let may_come = holdings.time < transfer.valid_before;
                holdings.pending.extend(may_come.then(|| transfer.clone()));
                continue;
            }
            if channel.scheme == Scheme::Exact {
                if !transfer.is_proved && !self.was_paid(channel, transfer, holdings.block).await? {
                    continue;
                }
                holdings.proved.push(transfer.salt);
            }
            holdings.used = holdings.used.saturating_add(transfer.amount);
        }
        if channel.scheme == Scheme::Exact {
            let is_forwarded = reading.next::<Token::authorizationStateCall>()?;
            let is_refunded = reading.next::<Token::authorizationStateCall>()?;
            let kept = channel.kept.unwrap_or(Usdc::MAX).min(holdings.used);
            holdings.balance = if is_refunded { kept } else { holdings.used };
            let is_with_provider = is_forwarded || channel.forwards_to().is_none();
            holdings.claimed = if is_with_provider { kept } else { Usdc::ZERO };
        }
        Ok(holdings)
    }
}

pub(super) fn escrow_calls(&Channel { id, .. }: &Channel) -> [Multicall::Call; 3] {
    [
        call(ESCROW, &Escrow::channelsCall { id }),
        call(ESCROW, &Escrow::pendingWithdrawalsCall { id }),
        call(ESCROW, &Escrow::refundNonceCall { id }),
    ]
}

/// Decodes the results of [`escrow_calls`].
pub(super) fn escrow_state(reading: &mut CallResults) -> Result<OnChainState, ChainError> {
    let totals = reading.next::<Escrow::channelsCall>()?;
    let withdrawal = reading.next::<Escrow::pendingWithdrawalsCall>()?;
    let amount = |micros| Usdc::checked(micros).unwrap_or(Usdc::MAX);
    Ok(OnChainState {
        balance: amount(totals.balance),
        claimed: amount(totals.totalClaimed),
        refund_nonce: reading.next::<Escrow::refundNonceCall>()?,
        withdrawal_begun_at: (withdrawal.amount > 0).then(|| withdrawal.initiatedAt.to()),
        block: reading.block,
        time: reading.time,
        ..OnChainState::default()
    })
}
