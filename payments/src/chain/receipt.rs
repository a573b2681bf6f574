//! Fetches transaction receipts, which on Base can arrive before their block is sealed.

use std::time::Duration;

use alloy::{
    primitives::{B256, U64, U128},
    rpc::types::Log,
};
use serde::Deserialize;
use serde_json::json;
use tokio::time::sleep;

use super::Chain;
use crate::ChainError;

/// Several tries are needed, because each may reach a replica that lacks the block.
const TRIES: u32 = 8;
const PAUSE: Duration = Duration::from_millis(300);

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct TxReceipt {
    block_hash: Option<B256>,
    pub(super) block_number: U64,
    pub(super) status: U64,
    gas_used: U128,
    effective_gas_price: U128,
    /// What a rollup charges for publishing the transaction.
    pub(super) l1_fee: Option<U128>,
    pub(super) logs: Vec<Log>,
}

impl TxReceipt {
    /// Whether this is only the sequencer's preconfirmation, from a block that is not yet sealed.
    pub(super) fn is_preconfirmed(&self) -> bool {
        self.block_hash.is_none_or(|hash| hash.is_zero())
    }

    pub(super) fn fee_wei(&self) -> u64 {
        let gas = self.effective_gas_price.saturating_mul(self.gas_used);
        gas.saturating_add(self.l1_fee.unwrap_or_default()).saturating_to()
    }
}

impl Chain {
    pub(super) async fn receipt(&self, hash: B256) -> Result<Option<TxReceipt>, ChainError> {
        self.rpc().ask("eth_getTransactionReceipt", json!([hash])).await
    }

    /// The receipt of a transaction that is known to be in a sealed block.
    pub(super) async fn sealed_receipt(&self, hash: B256) -> Result<TxReceipt, ChainError> {
        for _ in 0..TRIES {
            match self.receipt(hash).await? {
                Some(receipt) if !receipt.is_preconfirmed() => return Ok(receipt),
                _ => sleep(PAUSE).await,
            }
        }
        Err(ChainError::NotMined(hash))
    }
}
