//! Searches the chain's logs to confirm `exact` payments and to find a payer's channels.

use std::{ops::RangeInclusive, sync::atomic::Ordering, time::Duration};

use alloy::{
    primitives::{Address, B256, U256},
    rpc::types::{Filter, Log},
    sol_types::SolEvent,
};
use serde_json::json;
use tokio::time::sleep;

use super::Chain;
use crate::{
    ChainError, Channel, OnChainState, Transfer,
    abi::{COLLECTOR, ESCROW, Escrow, Token},
};

/// The log query ranges that public servers allow, in blocks. After a refusal, the next is used.
const LOG_RANGES: [u64; 4] = [2000, 500, 100, 10];
/// An upper bound on an authorization's lifetime, in blocks.
const AUTHORIZATION_BLOCKS: u64 = 2000;
/// How many times the newest blocks are searched for a log that must exist.
const RETRIES: u32 = 10;
const RETRY_PAUSE: Duration = Duration::from_millis(500);
const NEWEST_BLOCKS: u64 = 9;

/// What became of an authorization whose nonce is used.
enum NonceUse {
    /// This transaction paid it.
    Paid(B256),
    /// Its payer cancelled it, or used its nonce for something else.
    Void,
    /// No log for the nonce was found.
    Unknown,
}

impl Chain {
    /// Whether an `exact` transfer, whose nonce is used at block `height`, reached its payee.
    pub(super) async fn was_paid(
        &self,
        channel: &Channel,
        transfer: &Transfer,
        height: u64,
    ) -> Result<bool, ChainError> {
        if let Some(hash) = transfer.transaction
            && let Some(receipt) = self.receipt(hash).await?
            && !receipt.is_preconfirmed()
            && pays(&receipt.logs, channel, transfer)
        {
            return Ok(true);
        }
        let last = transfer.unused_at.saturating_add(AUTHORIZATION_BLOCKS);
        match self.find_nonce_use(channel, transfer, transfer.unused_at..=last.min(height)).await? {
            NonceUse::Paid(_) => Ok(true),
            // The log must be in this range, so the server that was asked lacks its block.
            NonceUse::Unknown if height <= last => Err(ChainError::NoLogs),
            NonceUse::Void | NonceUse::Unknown => Ok(false),
        }
    }

    /// Finds the recent transaction that paid an `exact` transfer whose nonce is used in `seen`.
    pub(super) async fn find_payment(
        &self,
        channel: &Channel,
        transfer: &Transfer,
        seen: &OnChainState,
    ) -> Result<Option<B256>, ChainError> {
        let last = |blocks| seen.block.saturating_sub(blocks)..=seen.block;
        let mut blocks = last(AUTHORIZATION_BLOCKS);
        for _ in 0..RETRIES {
            match self.find_nonce_use(channel, transfer, blocks).await? {
                NonceUse::Paid(hash) => return Ok(Some(hash)),
                // A lagging replica returns no logs rather than an error.
                NonceUse::Unknown if seen.time < transfer.valid_before => sleep(RETRY_PAUSE).await,
                NonceUse::Void | NonceUse::Unknown => return Ok(None),
            }
            blocks = last(NEWEST_BLOCKS);
        }
        Err(ChainError::NoLogs)
    }

    async fn find_nonce_use(
        &self,
        channel: &Channel,
        transfer: &Transfer,
        blocks: RangeInclusive<u64>,
    ) -> Result<NonceUse, ChainError> {
        let events = [
            Token::AuthorizationUsed::SIGNATURE_HASH,
            Token::AuthorizationCanceled::SIGNATURE_HASH,
        ];
        let filter = Filter::new().address(self.spec().token).event_signature(events.to_vec());
        let found = self.logs(filter.topic1(channel.payer()).topic2(transfer.salt), blocks, 1);
        let Some(hash) = found.await?.first().and_then(|log| log.transaction_hash) else {
            return Ok(NonceUse::Unknown);
        };
        let is_paid = pays(&self.sealed_receipt(hash).await?.logs, channel, transfer);
        Ok(if is_paid { NonceUse::Paid(hash) } else { NonceUse::Void })
    }

    /// The channels that `payer` has opened since a block, from the chain's logs alone.
    pub async fn channels_of(
        &self,
        payer: Address,
        since: u64,
    ) -> Result<Vec<Channel>, ChainError> {
        let filter = Filter::new().address(self.spec().token).topic1(payer).topic2(COLLECTOR);
        let filter = filter.event_signature(Token::Transfer::SIGNATURE_HASH);
        let mut channels: Vec<Channel> = Vec::new();
        for deposit in self.logs(filter, since..=self.height().await?, usize::MAX).await? {
            let receipt = self.sealed_receipt(deposit.transaction_hash.unwrap_or_default()).await?;
            for log in receipt.logs.iter().filter(|log| log.address() == ESCROW) {
                let Ok(event) = Escrow::ChannelCreated::decode_log(&log.inner) else { continue };
                let config = event.data.config.into();
                let channel = Channel::escrowed(self.spec(), config, Default::default());
                if channel.payer() == payer && !channels.contains(&channel) {
                    channels.push(channel);
                }
            }
        }
        Ok(channels)
    }

    /// Searches from the oldest block, and stops once it has `enough` logs.
    async fn logs(
        &self,
        filter: Filter,
        blocks: RangeInclusive<u64>,
        enough: usize,
    ) -> Result<Vec<Log>, ChainError> {
        let (mut logs, mut first) = (Vec::new(), *blocks.start());
        let mut step = self.0.log_range.load(Ordering::Relaxed);
        while first <= *blocks.end() && logs.len() < enough {
            let width = LOG_RANGES.get(step).copied().unwrap_or(1);
            let last = first.saturating_add(width.saturating_sub(1)).min(*blocks.end());
            let range = filter.clone().from_block(first).to_block(last);
            match self.rpc().ask::<Vec<Log>>("eth_getLogs", json!([range])).await {
                Err(ChainError::Refused(_)) if Some(&width) != LOG_RANGES.last() => {
                    step = step.saturating_add(1);
                }
                found => {
                    logs.extend(found?);
                    first = last.saturating_add(1);
                    self.0.log_range.store(step, Ordering::Relaxed);
                }
            }
        }
        Ok(logs)
    }
}

/// Whether `logs` prove that `transfer` was paid. A payer can spend the nonce on another payment,
/// so the `Transfer` log right after the nonce's `AuthorizationUsed` log must match too.
fn pays(logs: &[Log], channel: &Channel, transfer: &Transfer) -> bool {
    let owed = (channel.payer(), channel.config.receiver, U256::from(transfer.amount.micros()));
    let of_token = Vec::from_iter(logs.iter().filter(|log| log.address() == channel.config.token));
    of_token.array_windows().any(|[used, moved]| {
        Token::AuthorizationUsed::decode_log(&used.inner)
            .is_ok_and(|it| (it.owner, it.nonce) == (channel.payer(), transfer.salt))
            && Token::Transfer::decode_log(&moved.inner)
                .is_ok_and(|it| (it.from, it.to, it.value) == owed)
    })
}
