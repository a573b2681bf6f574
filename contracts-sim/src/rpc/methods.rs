//! Implements the methods that alloy, viem and web3.py call, and three that control the clock.

use alloy::{
    consensus::{Header, TxEnvelope, transaction::SignerRecoverable},
    eips::{BlockId, BlockNumberOrTag, Decodable2718},
    primitives::{B256, Bytes, U64, U256},
    rpc::types::{Filter, FilterBlockOption, Log, TransactionRequest},
    sol_types::{Revert, SolError},
};
use revm::context::result::ExecutionResult;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{INVALID_PARAMS, NO_SUCH_METHOD, REFUSED, REVERTED, RpcError, RpcResult, view};
use crate::{
    CHAIN_ID,
    chain::{Block, SimChain},
    evm::WorldState,
};

/// The suggested priority fee. A transaction is mined whatever tip it pays.
const TIP_WEI: u64 = 1_000_000;
const MAX_LOGS: usize = 10_000;
const MAX_FEE_HISTORY: u64 = 1024;

fn param<T: DeserializeOwned>(params: &[Value], index: usize) -> RpcResult<T> {
    T::deserialize(params.get(index).unwrap_or(&Value::Null))
        .map_err(|error| RpcError::new(INVALID_PARAMS, format!("parameter {index}: {error}")))
}

pub(super) fn call(chain: &mut SimChain, method: &str, params: &[Value], now: u64) -> RpcResult {
    let base_fee = chain.latest().header.base_fee_per_gas.unwrap_or_default();
    Ok(match method {
        "web3_clientVersion" => json!(concat!("gpumart-devnet/", env!("CARGO_PKG_VERSION"))),
        "net_version" => json!(CHAIN_ID.to_string()),
        "net_listening" => json!(true),
        "eth_syncing" => json!(false),
        "eth_accounts" => json!([]),
        "eth_chainId" => json!(U64::from(CHAIN_ID)),
        "eth_blockNumber" => json!(U64::from(chain.latest().header.number)),
        "eth_gasPrice" => json!(U64::from(base_fee + TIP_WEI)),
        "eth_maxPriorityFeePerGas" => json!(U64::from(TIP_WEI)),
        "eth_feeHistory" => fee_history(chain, params, base_fee)?,
        "eth_getBlockByNumber" | "eth_getBlockByHash" => {
            let full = param::<Option<bool>>(params, 1)?.unwrap_or_default();
            json!(block(chain, param(params, 0)?).map(|block| view::block(block, full)))
        }
        "eth_getTransactionByHash" => {
            let hash = param(params, 0)?;
            let mined = chain.find(hash).map(|(block, index)| view::transaction(block, index));
            json!(mined.or_else(|| chain.pooled(hash).map(view::pooled)))
        }
        "eth_getTransactionReceipt" => {
            json!(chain.find(param(params, 0)?).map(|(block, index)| view::receipt(block, index)))
        }
        "eth_getLogs" => json!(logs(chain, &param(params, 0)?)?),
        "eth_sendRawTransaction" => json!(send(chain, &param::<Bytes>(params, 0)?, now)?),
        "evm_mine" => chain.mine(now).map(|()| json!("0x0"))?,
        "evm_setNextBlockTimestamp" => {
            chain.set_next_timestamp(param::<U64>(params, 0)?.to()).map(|()| Value::Null)?
        }
        "evm_increaseTime" => {
            let seconds: u64 = param::<U64>(params, 0)?.to();
            chain.set_next_timestamp(chain.next_header(now).timestamp.saturating_add(seconds))?;
            chain.mine(now).map(|()| json!(seconds))?
        }
        _ => read_state(chain, method, params, now)?,
    })
}

/// Handles the methods that take a block as their last parameter.
fn read_state(chain: &SimChain, method: &str, params: &[Value], now: u64) -> RpcResult {
    let at = || param::<Option<BlockId>>(params, if method == "eth_getStorageAt" { 2 } else { 1 });
    let state = || {
        let block = block(chain, at()?.unwrap_or_default());
        let block = block.ok_or(RpcError::new(REFUSED, "header not found"))?;
        let mut header = block.header.inner().clone();
        let world = chain.world_at(header.number);
        let world = world.ok_or(RpcError::new(REFUSED, "that block's state is no longer kept"))?;
        // Use the next block's time at the latest block, so that deadlines pass on an idle chain.
        if header.number == chain.latest().header.number {
            header.timestamp = chain.next_header(now).timestamp;
        }
        Ok::<_, RpcError>((world, header))
    };
    Ok(match method {
        "eth_getBalance" => json!(state()?.0.account(param(params, 0)?).balance),
        "eth_getCode" => json!(state()?.0.code(param(params, 0)?)),
        "eth_getStorageAt" => {
            json!(B256::from(state()?.0.storage(param(params, 0)?, param::<U256>(params, 1)?)))
        }
        "eth_getTransactionCount" if at()?.is_some_and(|at| at.is_pending()) => {
            json!(U64::from(chain.pending_nonce(param(params, 0)?)))
        }
        "eth_getTransactionCount" => json!(U64::from(state()?.0.account(param(params, 0)?).nonce)),
        "eth_call" => json!(output(&state()?, &param(params, 0)?)?.0),
        "eth_estimateGas" => json!(U64::from(estimate(&state()?, &param(params, 0)?)?)),
        _ => return Err(RpcError::new(NO_SUCH_METHOD, format!("there is no method {method}"))),
    })
}

fn height(chain: &SimChain, tag: BlockNumberOrTag) -> u64 {
    match tag {
        BlockNumberOrTag::Number(number) => number,
        BlockNumberOrTag::Earliest => 0,
        _ => chain.latest().header.number,
    }
}

fn block(chain: &SimChain, id: BlockId) -> Option<&Block> {
    match id {
        BlockId::Hash(hash) => chain.blocks.iter().rfind(|b| b.header.hash() == hash.block_hash),
        BlockId::Number(tag) => chain.blocks.get(usize::try_from(height(chain, tag)).ok()?),
    }
}

/// This chain's base fee is constant.
fn fee_history(chain: &SimChain, params: &[Value], base_fee: u64) -> RpcResult {
    let newest = height(chain, param(params, 1)?).min(chain.latest().header.number);
    let count = param::<U64>(params, 0)?.to::<u64>().min(MAX_FEE_HISTORY).min(newest + 1);
    let percentiles = param::<Option<Vec<f64>>>(params, 2)?.unwrap_or_default().len().min(100);
    let blocks = &chain.blocks[(newest + 1 - count) as usize..=newest as usize];
    let ratio = |block: &Block| block.header.gas_used as f64 / block.header.gas_limit as f64;
    Ok(json!({
        "oldestBlock": U64::from(newest + 1 - count),
        "baseFeePerGas": vec![U64::from(base_fee); blocks.len() + 1],
        "gasUsedRatio": blocks.iter().map(ratio).collect::<Vec<_>>(),
        "reward": vec![vec![U64::from(TIP_WEI); percentiles]; blocks.len()],
    }))
}

fn logs(chain: &SimChain, filter: &Filter) -> RpcResult<Vec<Log>> {
    let [first, last] = match filter.block_option {
        FilterBlockOption::Range { from_block, to_block } => {
            [from_block, to_block].map(|tag| height(chain, tag.unwrap_or_default()))
        }
        FilterBlockOption::AtBlockHash(hash) => {
            let block = block(chain, hash.into()).ok_or(RpcError::new(REFUSED, "unknown block"))?;
            [block.header.number; 2]
        }
    };
    let blocks = chain.blocks.iter().filter(|block| (first..=last).contains(&block.header.number));
    let found = blocks.flat_map(view::logs).filter(|log| filter.matches(&log.inner));
    let found: Vec<Log> = found.take(MAX_LOGS + 1).collect();
    if found.len() > MAX_LOGS {
        return Err(RpcError::new(REFUSED, format!("more than {MAX_LOGS} logs match")));
    }
    Ok(found)
}

fn send(chain: &mut SimChain, raw: &[u8], now: u64) -> RpcResult<B256> {
    let invalid = |why: &dyn ToString| RpcError::new(INVALID_PARAMS, why.to_string());
    let transaction = TxEnvelope::decode_2718_exact(raw).map_err(|error| invalid(&error))?;
    if transaction.is_eip4844() {
        return Err(RpcError::new(REFUSED, "transaction type not supported"));
    }
    let hash = *transaction.tx_hash();
    chain.submit(transaction.try_into_recovered().map_err(|error| invalid(&error))?, now)?;
    Ok(hash)
}

/// Runs a call, and returns its output and the gas that it used.
fn output(state: &(&WorldState, Header), call: &TransactionRequest) -> RpcResult<(Bytes, u64)> {
    let (world, header) = state;
    let gas = call.gas.unwrap_or(u64::MAX).min(header.gas_limit);
    match world.call(header, call, gas)? {
        ExecutionResult::Success { output, gas, .. } => {
            Ok((output.into_data(), gas.total_gas_spent()))
        }
        ExecutionResult::Revert { output, .. } => {
            let reason = Revert::abi_decode(&output).map(|revert| format!(": {}", revert.reason));
            let message = format!("execution reverted{}", reason.unwrap_or_default());
            Err(RpcError { code: REVERTED, message, data: Some(output) })
        }
        ExecutionResult::Halt { reason, .. } => Err(RpcError::new(REFUSED, reason)),
    }
}

/// A call needs more gas than it uses, because each nested call reserves a 64th (EIP-150).
fn estimate(state: &(&WorldState, Header), call: &TransactionRequest) -> RpcResult<u64> {
    let ((world, header), (_, spent)) = (state, output(state, call)?);
    let succeeds = |gas| world.call(header, call, gas).is_ok_and(|done| done.is_success());
    let (mut gas, mut step) = (spent, spent / 32);
    while gas < header.gas_limit && !succeeds(gas) {
        gas = (gas + step).min(header.gas_limit);
        step *= 2;
    }
    Ok(gas)
}
