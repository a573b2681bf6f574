//! Reading what the chain holds for a channel, and finding channels that a ledger has lost.

use std::ops::RangeInclusive;

use alloy::{
    primitives::{Address, B256, U256},
    providers::Provider,
    rpc::types::{Filter, Log},
    sol_types::{SolCall, SolEvent},
};
use gpumart_protocol::Usdc;

use super::{
    Chain, ChainError,
    abi::{COLLECTOR, ESCROW, Escrow, MULTICALL, Multicall, Token},
    decode,
};
use crate::{Channel, Holdings, Transfer, x402::Scheme};

/// Public servers refuse a wider search for logs.
const MAX_LOG_BLOCKS: u64 = 2000;

impl Chain {
    /// Reads a channel and its transfers in one call, so that the figures agree with each other.
    pub async fn holdings(&self, channel: &Channel) -> Result<Holdings, ChainError> {
        let (id, owner) = (channel.id, channel.payer());
        let mut calls = vec![
            (MULTICALL, Multicall::getCurrentBlockTimestampCall {}.abi_encode()),
            (ESCROW, Escrow::channelsCall { id }.abi_encode()),
            (ESCROW, Escrow::pendingWithdrawalsCall { id }.abi_encode()),
            (ESCROW, Escrow::refundNonceCall { id }.abi_encode()),
        ];
        calls.extend(channel.transfers.iter().map(|transfer| {
            let state = Token::authorizationStateCall { owner, nonce: transfer.nonce(channel) };
            (self.spec.token, state.abi_encode())
        }));
        let call = |(target, data): (_, Vec<u8>)| Multicall::Call { target, data: data.into() };
        let calls = calls.into_iter().map(call).collect();
        let results = self.read(MULTICALL, &Multicall::aggregateCall { calls }).await?.results;
        let [time, totals, withdrawal, nonce, states @ ..] = &results[..] else {
            return Err(ChainError::Unexpected("Multicall3 left out results".to_owned()));
        };

        let totals = decode::<Escrow::channelsCall>(totals)?;
        let withdrawal = decode::<Escrow::pendingWithdrawalsCall>(withdrawal)?;
        let amount = |micros| Usdc::checked(micros).unwrap_or(Usdc::MAX);
        let mut holdings = Holdings {
            balance: amount(totals.balance),
            claimed: amount(totals.totalClaimed),
            refund_nonce: decode::<Escrow::refundNonceCall>(nonce)?,
            withdrawal_begun_at: (withdrawal.amount > 0).then(|| withdrawal.initiatedAt.to()),
            time: decode::<Multicall::getCurrentBlockTimestampCall>(time)?.saturating_to(),
            ..Holdings::default()
        };
        let mut used = Vec::new();
        for (transfer, state) in channel.transfers.iter().zip(states) {
            if decode::<Token::authorizationStateCall>(state)? {
                used.push(transfer);
            } else if holdings.time < transfer.valid_before {
                holdings.pending.push(transfer.clone());
            }
        }
        holdings.used = used.iter().map(|transfer| transfer.amount).sum();
        if channel.scheme == Scheme::Exact {
            let paid = self.paid(channel, &used, holdings.used).await?;
            (holdings.balance, holdings.claimed, holdings.used) = (paid, paid, paid);
        }
        Ok(holdings)
    }

    /// What an `exact` lease's `used` authorizations really paid. A payer can cancel one, or use
    /// its nonce on something else, so only a `Transfer` log proves it.
    async fn paid(
        &self,
        channel: &Channel,
        used: &[&Transfer],
        sum: Usdc,
    ) -> Result<Usdc, ChainError> {
        // Each was proved when it was credited.
        if sum == channel.deposited && used.len() == channel.transfers.len() {
            return Ok(sum);
        }
        let (height, mut paid) = (self.height().await?, Usdc::ZERO);
        for transfer in used {
            let filter = Filter::new().address(self.spec.token).topic1(channel.payer());
            let filter = filter.event_signature(Token::AuthorizationUsed::SIGNATURE_HASH);
            // An authorization expires long before this many blocks have passed.
            let last = height.min(transfer.unused_at.saturating_add(MAX_LOG_BLOCKS - 1));
            let found = self.logs(filter.topic2(transfer.salt), transfer.unused_at..=last).await?;
            let Some(authorized) = found.first() else { continue };

            let (sender, logs) = self.transaction_of(authorized).await?;
            if ![Address::ZERO, sender].contains(&channel.config.receiver_authorizer) {
                continue;
            }
            let next = logs.iter().skip_while(|log| log.log_index != authorized.log_index).nth(1);
            let next = next.filter(|log| log.address() == self.spec.token);
            let moved = next.and_then(|log| Token::Transfer::decode_log(&log.inner).ok());
            let owed =
                (channel.payer(), channel.config.receiver, U256::from(transfer.amount.micros()));
            if moved.is_some_and(|moved| (moved.from, moved.to, moved.value) == owed) {
                paid = paid.saturating_add(transfer.amount);
            }
        }
        Ok(paid)
    }

    /// The channels that `payer` has opened since a block, from the chain's logs alone.
    pub async fn channels_of(
        &self,
        payer: Address,
        since: u64,
    ) -> Result<Vec<Channel>, ChainError> {
        let filter = Filter::new().address(self.spec.token).topic1(payer).topic2(COLLECTOR);
        let filter = filter.event_signature(Token::Transfer::SIGNATURE_HASH);
        let mut channels: Vec<Channel> = Vec::new();
        for deposit in self.logs(filter, since..=self.height().await?).await? {
            let (_, logs) = self.transaction_of(&deposit).await?;
            let created = logs.iter().filter(|log| log.address() == ESCROW);
            for event in
                created.filter_map(|log| Escrow::ChannelCreated::decode_log(&log.inner).ok())
            {
                let channel =
                    Channel::escrowed(&self.spec, event.data.config.into(), Default::default());
                if channel.payer() == payer && !channels.contains(&channel) {
                    channels.push(channel);
                }
            }
        }
        Ok(channels)
    }

    async fn logs(
        &self,
        filter: Filter,
        blocks: RangeInclusive<u64>,
    ) -> Result<Vec<Log>, ChainError> {
        let mut logs = Vec::new();
        for first in blocks.clone().step_by(MAX_LOG_BLOCKS as usize) {
            let last = first.saturating_add(MAX_LOG_BLOCKS - 1).min(*blocks.end());
            let range = filter.clone().from_block(first).to_block(last);
            logs.extend(self.ask(self.rpc.get_logs(&range)).await?);
        }
        Ok(logs)
    }

    /// The sender and all logs of the transaction that made this log.
    async fn transaction_of(&self, log: &Log) -> Result<(Address, Vec<Log>), ChainError> {
        let hash: B256 = log.transaction_hash.unwrap_or_default();
        let receipt = self.ask(self.rpc.get_transaction_receipt(hash)).await?;
        let receipt = receipt.ok_or(ChainError::NotMined(hash))?;
        Ok((receipt.from, receipt.inner.logs().to_vec()))
    }
}
