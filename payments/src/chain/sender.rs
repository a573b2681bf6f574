//! Sending one key's transactions: nonces, fees, and what to do when one is not mined.

use std::{
    collections::BTreeSet,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use alloy::{
    consensus::{SignableTransaction, TxEip1559, TxEnvelope},
    eips::Encodable2718,
    network::TxSignerSync,
    primitives::{Address, B256, Bytes, U256},
    providers::Provider,
    signers::local::PrivateKeySigner,
};
use tokio::time::{Instant, sleep};

use super::{Chain, ChainError, request};
use crate::Secret;

/// As long as a deposit's authorization lasts.
const MINING_TIMEOUT: Duration = Duration::from_secs(120);
/// Three of Base's blocks.
const BUMP_EVERY: Duration = Duration::from_secs(6);
const FIRST_POLL: Duration = Duration::from_millis(10);
const SLOWEST_POLL: Duration = Duration::from_millis(100);
/// Transactions that are mined first can turn a cheap write into a dear one.
const SPARE_GAS: u64 = 100_000;
/// The most that is paid for a unit of gas, unless another cap is set: 10 gwei.
const DEFAULT_MAX_FEE_WEI: u128 = 10_000_000_000;
const PLAIN_TRANSFER_GAS: u64 = 21_000;

/// A transaction that succeeded.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Mined {
    /// Its hash.
    pub hash: B256,
    /// What its gas cost.
    pub fee_wei: u64,
}

/// A key that pays gas. Its transactions take their nonces one at a time, and are mined together.
pub struct Sender {
    pub(super) chain: Chain,
    key: PrivateKeySigner,
    max_fee_wei: u128,
    turn: tokio::sync::Mutex<()>,
    in_flight: Mutex<BTreeSet<u64>>,
}

/// A nonce that one call is looking after, until that call returns or is dropped.
struct Flight<'a>(&'a Sender, u64);

impl Drop for Flight<'_> {
    fn drop(&mut self) {
        self.0.in_flight().remove(&self.1);
    }
}

impl Sender {
    /// Sends with `key` on `chain`.
    pub fn new(chain: Chain, key: &Secret) -> Self {
        let (turn, in_flight) = Default::default();
        Self { chain, key: key.signer(), max_fee_wei: DEFAULT_MAX_FEE_WEI, turn, in_flight }
    }

    /// The same, with another cap on the price of gas.
    #[must_use]
    pub fn with_max_fee(self, max_fee_wei: u128) -> Self {
        Self { max_fee_wei, ..self }
    }

    /// The address that pays the gas.
    pub fn address(&self) -> Address {
        self.key.address()
    }

    /// Sends a call and waits until it is mined. One that would revert is not sent. One that is
    /// slow or lost is sent again at a higher fee, up to the cap.
    ///
    /// After an error it may still be mined, so a caller must go by the contracts' state.
    pub async fn send(&self, to: Address, wei: U256, data: Bytes) -> Result<Mined, ChainError> {
        let rpc = &self.chain.rpc;
        let (gas, fees) = tokio::try_join!(
            self.estimate(to, wei, data.clone()),
            self.chain.ask(rpc.estimate_eip1559_fees())
        )?;
        let turn = self.turn.lock().await;
        let known = self.chain.ask(rpc.get_transaction_count(self.address()).pending()).await?;
        let nonce = (known..).find(|nonce| !self.in_flight().contains(nonce)).unwrap_or(known);
        let max_fee_per_gas = fees.max_fee_per_gas.min(self.max_fee_wei);
        let transaction = TxEip1559 {
            chain_id: self.chain.spec.id,
            nonce,
            gas_limit: gas.saturating_add(SPARE_GAS),
            max_fee_per_gas,
            max_priority_fee_per_gas: fees.max_priority_fee_per_gas.min(max_fee_per_gas),
            to: to.into(),
            value: wei,
            input: data,
            ..TxEip1559::default()
        };
        self.in_flight().insert(nonce);
        let _flight = Flight(self, nonce);
        let (hash, sent) = self.broadcast(&transaction).await;
        drop(turn);
        match sent {
            Err(ChainError::Refused(why)) if why.to_lowercase().contains("insufficient funds") => {
                Err(ChainError::NoGas(self.address()))
            }
            // If the request was made twice, these are what the second is told.
            Err(ChainError::Refused(why))
                if !why.contains("already") && !why.contains("nonce too low") =>
            {
                Err(ChainError::Refused(why))
            }
            // A server that did not answer may have taken it all the same.
            _ => self.shepherd(transaction, hash).await,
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

    async fn shepherd(&self, mut transaction: TxEip1559, first: B256) -> Result<Mined, ChainError> {
        let (began, mut bumped) = (Instant::now(), Instant::now());
        let (mut hashes, mut pause, mut overtaken) = (vec![first], FIRST_POLL, false);
        while began.elapsed() < MINING_TIMEOUT {
            for &hash in &hashes {
                if let Ok(Some(receipt)) = self.chain.rpc.get_transaction_receipt(hash).await {
                    let fee = receipt.effective_gas_price.saturating_mul(receipt.gas_used.into());
                    let mined = Mined { hash, fee_wei: fee.try_into().unwrap_or(u64::MAX) };
                    let failed = || ChainError::Reverts(format!("transaction {hash} failed"));
                    return receipt.status().then_some(mined).ok_or_else(failed);
                }
            }
            if bumped.elapsed() >= BUMP_EVERY {
                bumped = Instant::now();
                match self.chain.rpc.get_transaction_count(self.address()).latest().await {
                    // Its nonce is used, and a whole wait later none of ours has a receipt.
                    Ok(next) if next > transaction.nonce && overtaken => break,
                    Ok(next) if next > transaction.nonce => overtaken = true,
                    Ok(next) => {
                        let hash = self.bump(&mut transaction, next).await;
                        hashes.extend(Some(hash).filter(|hash| !hashes.contains(hash)));
                    }
                    Err(_) => {}
                }
            }
            sleep(pause).await;
            pause = pause.saturating_mul(2).min(SLOWEST_POLL);
        }
        Err(ChainError::NotMined(first))
    }

    /// Sends a transaction again, a quarter dearer. `next` is the nonce that the chain waits for.
    async fn bump(&self, transaction: &mut TxEip1559, next: u64) -> B256 {
        let dearer = |fee: u128| fee.saturating_add(fee.div_ceil(4)).min(self.max_fee_wei);
        transaction.max_fee_per_gas = dearer(transaction.max_fee_per_gas);
        transaction.max_priority_fee_per_gas = dearer(transaction.max_priority_fee_per_gas.max(1));
        // A nonce that was given up on, here or before a restart, would block all that follow it.
        if !self.in_flight().contains(&next) {
            let (to, gas_limit) = (self.address().into(), PLAIN_TRANSFER_GAS);
            let (value, input) = Default::default();
            let filler =
                TxEip1559 { nonce: next, to, gas_limit, value, input, ..transaction.clone() };
            let _ = self.broadcast(&filler).await;
        }
        self.broadcast(transaction).await.0
    }

    async fn broadcast(&self, transaction: &TxEip1559) -> (B256, Result<(), ChainError>) {
        let mut transaction = transaction.clone();
        let signed = match self.key.sign_transaction_sync(&mut transaction) {
            Ok(signature) => TxEnvelope::from(transaction.into_signed(signature)),
            Err(error) => return (B256::ZERO, Err(ChainError::Refused(error.to_string()))),
        };
        let sent =
            self.chain.ask(self.chain.rpc.send_raw_transaction(&signed.encoded_2718())).await;
        (*signed.tx_hash(), sent.map(drop))
    }

    fn in_flight(&self) -> MutexGuard<'_, BTreeSet<u64>> {
        self.in_flight.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
