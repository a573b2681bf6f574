//! Sends one key's transactions: assigns nonces, sets fees, and resends those that are not mined.

use std::{
    collections::{BTreeSet, VecDeque},
    time::Duration,
};

use alloy::{
    consensus::{TxEip1559, TxEip7702, TypedTransaction},
    eips::{
        BlockNumberOrTag, Encodable2718, eip1559::Eip1559Estimation, eip7702::SignedAuthorization,
    },
    network::TxSignerSync,
    primitives::{Address, B256, Bytes, U64, U256},
    providers::utils::eip1559_default_estimator,
    rpc::types::FeeHistory,
    signers::local::PrivateKeySigner,
};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{Chain, receipt::TxReceipt, request};
use crate::{ChainError, Mined, Secret};

/// Matches the lifetime of a deposit's authorization.
const MINING_TIMEOUT: Duration = Duration::from_secs(120);
/// Three of Base's blocks.
const BUMP_EVERY: Duration = Duration::from_secs(6);
/// Base publishes a partial block this often, so a receipt cannot arrive sooner.
const FLASHBLOCK: Duration = Duration::from_millis(200);
const FIRST_POLL: Duration = Duration::from_millis(25);
const SLOWEST_POLL: Duration = Duration::from_millis(250);
/// How long fees are cached. We bid twice the base fee, which rises by at most 4% a block.
const FEE_CACHE_TTL: Duration = Duration::from_secs(30);
/// Added to each estimate, because earlier transactions can make a storage write cost more.
const SPARE_GAS: u64 = 100_000;
/// The default cap on the gas price: 10 gwei.
const DEFAULT_MAX_FEE_WEI: u128 = 10_000_000_000;
/// The L1 fee grows with call size. A larger call is a batch, so its fee is not typical of a lease.
const MAX_LEASE_CALL_BYTES: usize = 3072;
const PLAIN_TRANSFER_GAS: u64 = 21_000;
/// How many already used nonces one transaction may skip.
const MAX_NONCE_CLASHES: u32 = 64;
/// A payer is refused once this many of its transfers have failed within `FAILURE_WINDOW`.
const MAX_FAILURES: usize = 3;
const FAILURE_WINDOW: Duration = Duration::from_secs(3600);
const FAILURES_KEPT: usize = 1024;

/// Sends transactions from one key. Nonces are assigned serially, but receipts awaited in parallel.
pub struct Sender {
    pub(super) chain: Chain,
    key: PrivateKeySigner,
    max_fee_wei: u128,
    nonce_lock: tokio::sync::Mutex<()>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Every lower nonce is used, even if a lagging server says otherwise.
    nonce_floor: Option<u64>,
    in_flight: BTreeSet<u64>,
    fees: Option<(Eip1559Estimation, Instant)>,
    /// The latest L1 fee seen in a receipt, and when it was seen.
    l1_fee: Option<(u128, Instant)>,
    gives_early_receipts: bool,
    /// The payers of transfers that were mined and failed.
    failures: VecDeque<(Address, Instant)>,
}

impl State {
    /// Applies the floor again, as a transaction may have been mined while `least` was fetched.
    fn take_nonce(&mut self, least: u64) -> u64 {
        let least = least.max(self.nonce_floor.unwrap_or(0));
        (least..).find(|it| self.in_flight.insert(*it)).unwrap_or(least)
    }
}

/// A transaction, whose nonce and fees change until it is mined.
struct Draft {
    call: TxEip1559,
    delegation: Option<SignedAuthorization>,
}

impl Draft {
    fn typed(&self) -> TypedTransaction {
        let Some(delegation) = self.delegation.clone() else { return self.call.clone().into() };
        let call = self.call.clone();
        TypedTransaction::from(TxEip7702 {
            chain_id: call.chain_id,
            nonce: call.nonce,
            gas_limit: call.gas_limit,
            max_fee_per_gas: call.max_fee_per_gas,
            max_priority_fee_per_gas: call.max_priority_fee_per_gas,
            to: call.to.into_to().unwrap_or_default(),
            value: call.value,
            access_list: call.access_list,
            authorization_list: vec![delegation],
            input: call.input,
        })
    }
}

/// Keeps a nonce in `in_flight` until the call that uses it returns or is cancelled.
struct NonceGuard<'a>(&'a Sender, u64);

impl Drop for NonceGuard<'_> {
    fn drop(&mut self) {
        self.0.state.lock().in_flight.remove(&self.1);
    }
}

impl Sender {
    /// Sends with `key` on `chain`.
    pub fn new(chain: Chain, key: &Secret) -> Self {
        let (nonce_lock, state) = Default::default();
        Self { chain, key: key.signer(), max_fee_wei: DEFAULT_MAX_FEE_WEI, nonce_lock, state }
    }

    /// Sets the cap on the gas price.
    #[must_use]
    pub fn with_max_fee(self, max_fee_wei: u128) -> Self {
        Self { max_fee_wei, ..self }
    }

    /// The address that pays the gas.
    pub fn address(&self) -> Address {
        self.key.address()
    }

    /// The chain that it sends to.
    pub fn chain(&self) -> &Chain {
        &self.chain
    }

    /// The L1 fee of its latest transaction in wei, and how long ago that was.
    pub fn l1_fee(&self) -> Option<(u128, Duration)> {
        self.state.lock().l1_fee.map(|(wei, at)| (wei, at.elapsed()))
    }

    /// Sends a call, and waits until every later read will reflect it. A call that would revert is
    /// not sent. A slow or lost transaction is resent at a higher fee, up to the cap.
    ///
    /// The transaction may still be mined after an error, so check the contracts' state.
    pub async fn send(&self, to: Address, wei: U256, data: Bytes) -> Result<Mined, ChainError> {
        let (gas, _) = tokio::try_join!(self.estimate(to, wei, &data, None), self.fees())?;
        let (mined, receipt) = self.transact(to, wei, data, gas).await?;
        self.await_seal(mined, &receipt).await
    }

    pub(super) async fn await_seal(
        &self,
        mined: Mined,
        receipt: &TxReceipt,
    ) -> Result<Mined, ChainError> {
        // A rollup seals blocks on a timer, and its public replicas can lag by one block.
        if receipt.l1_fee.is_some() || receipt.is_preconfirmed() {
            let _ = self.chain.read(mined.block, Vec::new(), None).await;
            let sealed = self.chain.head().map_or(0, |head| head.block).max(mined.block);
            let _ = self.chain.read(sealed.saturating_add(1), Vec::new(), None).await;
        }
        if receipt.is_preconfirmed() {
            let sealed = self.chain.sealed_receipt(mined.hash).await;
            outcome(mined.hash, &sealed.map_err(|_| ChainError::NotMined(mined.hash))?)?;
        }
        Ok(mined)
    }

    /// Simulates a call at `block`, sends it, and returns at its first receipt.
    pub(super) async fn send_at(
        &self,
        block: Option<u64>,
        to: Address,
        data: Bytes,
    ) -> Result<Mined, ChainError> {
        let (gas, _) = tokio::try_join!(self.estimate(to, U256::ZERO, &data, block), self.fees())?;
        Ok(self.transact(to, U256::ZERO, data, gas).await?.0)
    }

    async fn estimate(
        &self,
        to: Address,
        wei: U256,
        data: &Bytes,
        block: Option<u64>,
    ) -> Result<u64, ChainError> {
        let call = request(to, data.clone()).from(self.address()).value(wei);
        let at = block.map_or(BlockNumberOrTag::Latest, BlockNumberOrTag::Number);
        let gas: U64 = self.chain.rpc().ask("eth_estimateGas", json!([call, at])).await?;
        Ok(gas.to::<u64>().saturating_add(SPARE_GAS))
    }

    pub(super) async fn fees(&self) -> Result<Eip1559Estimation, ChainError> {
        let cached = self.state.lock().fees;
        if let Some((fees, _)) = cached.filter(|(_, at)| at.elapsed() < FEE_CACHE_TTL) {
            return Ok(fees);
        }
        let history: FeeHistory =
            self.chain.rpc().ask("eth_feeHistory", json!(["0xa", "latest", [20]])).await?;
        let base_fee = history.next_block_base_fee().unwrap_or_default();
        let fees = eip1559_default_estimator(base_fee, &history.reward.unwrap_or_default());
        self.state.lock().fees = Some((fees, Instant::now()));
        Ok(fees)
    }

    /// Sends a call without simulating it first.
    pub(super) async fn transact(
        &self,
        to: Address,
        value: U256,
        input: Bytes,
        gas_limit: u64,
    ) -> Result<(Mined, TxReceipt), ChainError> {
        let call = TxEip1559 { gas_limit, to: to.into(), value, input, ..TxEip1559::default() };
        self.transact_with(call, None).await
    }

    /// Like `transact`, in an EIP-7702 transaction if there is a `delegation`.
    pub(super) async fn transact_with(
        &self,
        call: TxEip1559,
        delegation: Option<SignedAuthorization>,
    ) -> Result<(Mined, TxReceipt), ChainError> {
        let fees = self.fees().await?;
        let max_fee_per_gas = fees.max_fee_per_gas.min(self.max_fee_wei);
        let call = TxEip1559 {
            chain_id: self.chain.spec().id,
            max_fee_per_gas,
            max_priority_fee_per_gas: fees.max_priority_fee_per_gas.min(max_fee_per_gas),
            ..call
        };
        let mut transaction = Draft { call, delegation };
        let (hash, _flight) = self.submit(&mut transaction).await?;
        let (hash, receipt) = self.await_receipt(&mut transaction, hash).await?;
        let mut state = self.state.lock();
        state.nonce_floor = state.nonce_floor.max(Some(transaction.call.nonce.saturating_add(1)));
        let l1_fee =
            receipt.l1_fee.filter(|_| transaction.call.input.len() <= MAX_LEASE_CALL_BYTES);
        state.l1_fee = l1_fee.map(|wei| (wei.to(), Instant::now())).or(state.l1_fee);
        state.gives_early_receipts |= receipt.is_preconfirmed();
        drop(state);
        Ok((outcome(hash, &receipt)?, receipt))
    }

    /// Assigns a free nonce to a transaction, and broadcasts it.
    async fn submit(&self, transaction: &mut Draft) -> Result<(B256, NonceGuard<'_>), ChainError> {
        let _turn = self.nonce_lock.lock().await;
        let known = self.state.lock().nonce_floor;
        let mut least = match known {
            Some(floor) => floor,
            None => self.next_nonce("pending").await?,
        };
        for _ in 0..MAX_NONCE_CLASHES {
            let nonce = self.state.lock().take_nonce(least);
            let flight = NonceGuard(self, nonce);
            transaction.call.nonce = nonce;
            let (hash, sent, is_repeat) = self.broadcast(transaction).await;
            // A server that did not respond may still have accepted the transaction.
            let Err(ChainError::Refused(why)) = sent else { return Ok((hash, flight)) };
            let has = |words| why.to_lowercase().contains(words);
            let is_taken = has("nonce too low") || has("replacement");
            if has("already") || is_taken && is_repeat {
                return Ok((hash, flight));
            } else if has("insufficient funds") {
                return Err(ChainError::NoGas(self.address()));
            } else if !is_taken {
                // The base fee may have risen above our bid.
                self.state.lock().fees = None;
                return Err(ChainError::Refused(why));
            }
            // Another process has used this key, or the count came from a server that lags.
            least = self.next_nonce("pending").await?.max(nonce.saturating_add(1));
        }
        Err(ChainError::Refused("every nonce tried was already in use".to_owned()))
    }

    async fn next_nonce(&self, at: &str) -> Result<u64, ChainError> {
        let count = self.chain.rpc().ask("eth_getTransactionCount", json!([self.address(), at]));
        count.await.map(|count: U64| count.to())
    }

    /// Clears the cached nonce, as the chain may have dropped a transaction after its receipt.
    pub(super) fn forget_nonces(&self) {
        self.state.lock().nonce_floor = None;
    }

    async fn await_receipt(
        &self,
        transaction: &mut Draft,
        first: B256,
    ) -> Result<(B256, TxReceipt), ChainError> {
        let (began, mut bumped) = (Instant::now(), Instant::now());
        let (mut hashes, mut pause, mut overtaken) = (vec![first], FIRST_POLL, false);
        if self.state.lock().gives_early_receipts {
            sleep(FLASHBLOCK).await;
        }
        while began.elapsed() < MINING_TIMEOUT {
            for &hash in &hashes {
                if let Ok(Some(receipt)) = self.chain.receipt(hash).await {
                    return Ok((hash, receipt));
                }
            }
            if bumped.elapsed() >= BUMP_EVERY {
                bumped = Instant::now();
                match self.next_nonce("latest").await {
                    // Give up: the nonce was used a whole interval ago, and we have no receipt.
                    Ok(next) if next > transaction.call.nonce && overtaken => break,
                    Ok(next) if next > transaction.call.nonce => overtaken = true,
                    Ok(next) => {
                        let hash = self.bump(transaction, next).await;
                        hashes.extend(Some(hash).filter(|hash| !hashes.contains(hash)));
                    }
                    Err(_) => {}
                }
            }
            sleep(pause).await;
            pause = pause.saturating_mul(2).min(SLOWEST_POLL);
        }
        self.forget_nonces();
        Err(ChainError::NotMined(first))
    }

    /// Resends a transaction with fees 25% higher. `next` is the nonce that the chain expects next.
    async fn bump(&self, transaction: &mut Draft, next: u64) -> B256 {
        let raised = |fee: u128| fee.saturating_add(fee.div_ceil(4)).min(self.max_fee_wei);
        transaction.call.max_fee_per_gas = raised(transaction.call.max_fee_per_gas);
        transaction.call.max_priority_fee_per_gas =
            raised(transaction.call.max_priority_fee_per_gas.max(1));
        // Fill a nonce abandoned here or before a restart, or it would block all later ones.
        if !self.state.lock().in_flight.contains(&next) {
            let (to, gas_limit) = (self.address().into(), PLAIN_TRANSFER_GAS);
            let (value, input) = Default::default();
            let filler =
                TxEip1559 { nonce: next, to, gas_limit, value, input, ..transaction.call.clone() };
            let _ = self.broadcast(&Draft { call: filler, delegation: None }).await;
        }
        self.broadcast(transaction).await.0
    }

    /// Returns the hash, the server's response, and whether an earlier attempt may have arrived.
    async fn broadcast(&self, transaction: &Draft) -> (B256, Result<B256, ChainError>, bool) {
        let mut transaction = transaction.typed();
        let signed = match self.key.sign_transaction_sync(&mut transaction) {
            Ok(signature) => transaction.into_envelope(signature),
            Err(error) => return (B256::ZERO, Err(ChainError::Refused(error.to_string())), false),
        };
        let raw = json!([Bytes::from(signed.encoded_2718())]);
        let (sent, is_repeat) =
            self.chain.rpc().ask_reporting_repeat("eth_sendRawTransaction", raw).await;
        (*signed.tx_hash(), sent, is_repeat)
    }

    pub(super) fn note_failure(&self, payer: Address) {
        let failures = &mut self.state.lock().failures;
        failures.truncate(FAILURES_KEPT);
        failures.push_front((payer, Instant::now()));
    }

    /// A smart wallet can pass simulation and then fail the real transfer, at no cost to itself. So
    /// can a key that has delegated to code, or that authorizes its balance many times at once.
    pub(super) fn has_too_many_failures(&self, payer: Address) -> bool {
        let counts =
            |(who, at): &&(Address, Instant)| *who == payer && at.elapsed() < FAILURE_WINDOW;
        self.state.lock().failures.iter().filter(counts).count() >= MAX_FAILURES
    }
}

fn outcome(hash: B256, receipt: &TxReceipt) -> Result<Mined, ChainError> {
    let mined = Mined { hash, block: receipt.block_number.to(), fee_wei: receipt.fee_wei() };
    if receipt.status.is_zero() { Err(ChainError::Failed(mined)) } else { Ok(mined) }
}
