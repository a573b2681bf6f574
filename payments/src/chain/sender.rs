//! Sending one key's transactions.

use std::time::Duration;

use alloy::{
    consensus::{SignableTransaction, TxEip1559, TxEnvelope},
    eips::Encodable2718,
    network::TxSignerSync,
    primitives::{Address, B256, Bytes, U256},
    providers::Provider,
    signers::local::PrivateKeySigner,
};
use tokio::{
    sync::Mutex,
    time::{sleep, timeout},
};

use super::{Chain, ChainError, request};
use crate::Secret;

/// As long as a deposit's authorization lasts.
const MINING_TIMEOUT: Duration = Duration::from_secs(120);
const FIRST_POLL: Duration = Duration::from_millis(10);
const SLOWEST_POLL: Duration = Duration::from_millis(200);
/// Transactions that are mined first can turn a cheap write into a dear one.
const SPARE_GAS: u64 = 100_000;

/// A key that pays gas. Its transactions take their nonces one at a time, and are mined together.
pub struct Sender {
    pub(super) chain: Chain,
    key: PrivateKeySigner,
    turn: Mutex<()>,
}

impl Sender {
    /// Sends with `key` on `chain`.
    pub fn new(chain: Chain, key: &Secret) -> Self {
        Self { chain, key: key.signer(), turn: Mutex::new(()) }
    }

    /// The address that pays the gas.
    pub fn address(&self) -> Address {
        self.key.address()
    }

    /// Sends a call and waits until it is mined. One that would revert is not sent.
    pub async fn send(&self, to: Address, wei: U256, data: Bytes) -> Result<B256, ChainError> {
        let Chain { rpc, spec } = &self.chain;
        let gas = self.estimate(to, wei, data.clone()).await?;
        let fees = self.chain.ask(rpc.estimate_eip1559_fees()).await?;

        let turn = self.turn.lock().await;
        let mut transaction = TxEip1559 {
            chain_id: spec.id,
            nonce: self.chain.ask(rpc.get_transaction_count(self.address()).pending()).await?,
            gas_limit: gas.saturating_add(SPARE_GAS),
            max_fee_per_gas: fees.max_fee_per_gas,
            max_priority_fee_per_gas: fees.max_priority_fee_per_gas,
            to: to.into(),
            value: wei,
            input: data,
            ..TxEip1559::default()
        };
        let signature = (self.key.sign_transaction_sync(&mut transaction))
            .map_err(|error| ChainError::Refused(error.to_string()))?;
        let signed = TxEnvelope::from(transaction.into_signed(signature));
        let hash =
            *self.chain.ask(rpc.send_raw_transaction(&signed.encoded_2718())).await?.tx_hash();
        drop(turn);

        match timeout(MINING_TIMEOUT, self.outcome(hash)).await {
            Ok(true) => Ok(hash),
            Ok(false) => Err(ChainError::Reverts(format!("transaction {hash} failed"))),
            Err(_) => Err(ChainError::NotMined(hash)),
        }
    }

    pub(super) async fn estimate(
        &self,
        to: Address,
        wei: U256,
        data: Bytes,
    ) -> Result<u64, ChainError> {
        let call = request(to, data).from(self.address()).value(wei);
        self.chain.ask(self.chain.rpc.estimate_gas(call).latest()).await
    }

    /// Whether the transaction succeeded. It is out of our hands, so a failed poll is only late.
    async fn outcome(&self, hash: B256) -> bool {
        let mut pause = FIRST_POLL;
        loop {
            if let Ok(Some(receipt)) = self.chain.rpc.get_transaction_receipt(hash).await {
                return receipt.status();
            }
            sleep(pause).await;
            pause = pause.saturating_mul(2).min(SLOWEST_POLL);
        }
    }
}
