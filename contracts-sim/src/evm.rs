//! Holds the chain's state, and executes transactions against it with revm.

use std::collections::BTreeMap;

use alloy::{
    consensus::{Header, Transaction, TxEnvelope, TxType, transaction::Recovered},
    eips::Typed2718,
    primitives::{Address, Bytes, TxKind, U64, U256},
    rpc::types::TransactionRequest,
};
use anyhow::{Context as _, Result, anyhow};
use revm::{
    Context, DatabaseCommit, DatabaseRef, ExecuteEvm, MainBuilder, MainContext,
    context::{
        BlockEnv, CfgEnv, TxEnv,
        result::{ExecutionResult, ResultAndState},
    },
    database::InMemoryDB,
    primitives::hardfork::SpecId,
    state::{AccountInfo, Bytecode},
};
use serde::Deserialize;

use crate::CHAIN_ID;

/// The part of geth's genesis format that this chain needs.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Genesis {
    gas_limit: U64,
    base_fee_per_gas: U64,
    alloc: BTreeMap<Address, Allocation>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Allocation {
    balance: U256,
    nonce: U64,
    code: Bytes,
    storage: BTreeMap<U256, U256>,
}

/// Every account, as of one block.
#[derive(Clone, Default)]
pub(crate) struct WorldState(InMemoryDB);

impl WorldState {
    /// The state and the header of block 0.
    pub(crate) fn from_genesis(json: &str) -> Result<(Self, Header)> {
        let genesis: Genesis = serde_json::from_str(json).context("the genesis file is damaged")?;
        let mut db = InMemoryDB::default();
        for (address, Allocation { balance, nonce, code, storage }) in genesis.alloc {
            let info = AccountInfo::from_bytecode(Bytecode::new_legacy(code));
            db.insert_account_info(address, info.with_balance(balance).with_nonce(nonce.to()));
            for (slot, value) in storage {
                db.insert_account_storage(address, slot, value)?;
            }
        }
        let header = Header {
            gas_limit: genesis.gas_limit.to(),
            base_fee_per_gas: Some(genesis.base_fee_per_gas.to()),
            ..Header::default()
        };
        Ok((Self(db), header))
    }

    pub(crate) fn account(&self, address: Address) -> AccountInfo {
        let Ok(account) = self.0.basic_ref(address);
        account.unwrap_or_default()
    }

    pub(crate) fn code(&self, address: Address) -> Bytes {
        let Ok(code) = self.0.code_by_hash_ref(self.account(address).code_hash);
        code.original_bytes()
    }

    pub(crate) fn storage(&self, address: Address, slot: U256) -> U256 {
        let Ok(value) = self.0.storage_ref(address, slot);
        value
    }

    /// Runs a transaction in `block` without changing the state. An error means that the
    /// transaction is invalid; a revert is returned as `Ok`.
    pub(crate) fn trial(
        &self,
        block: &Header,
        transaction: &Recovered<TxEnvelope>,
    ) -> Result<ResultAndState> {
        let mut env = TxEnv {
            tx_type: transaction.ty(),
            caller: transaction.signer(),
            gas_limit: transaction.gas_limit(),
            gas_price: transaction.max_fee_per_gas(),
            gas_priority_fee: transaction.max_priority_fee_per_gas(),
            kind: transaction.kind(),
            value: transaction.value(),
            data: transaction.input().clone(),
            nonce: transaction.nonce(),
            chain_id: transaction.chain_id(),
            access_list: transaction.access_list().cloned().unwrap_or_default(),
            ..TxEnv::default()
        };
        env.set_signed_authorization(transaction.authorization_list().unwrap_or_default().to_vec());
        // The pool enforces nonce order, and must be able to simulate a future nonce.
        self.run(block, env, |config| config.disable_nonce_check = true)
    }

    pub(crate) fn commit(&mut self, trial: ResultAndState) -> ExecutionResult {
        self.0.commit(trial.state);
        trial.result
    }

    /// Runs an unsigned call with `gas`, as `eth_call` does: from anyone, and for no fee.
    pub(crate) fn call(
        &self,
        block: &Header,
        call: &TransactionRequest,
        gas: u64,
    ) -> Result<ExecutionResult> {
        let mut env = TxEnv {
            caller: call.from.unwrap_or_default(),
            gas_limit: gas,
            kind: call.to.unwrap_or(TxKind::Create),
            value: call.value.unwrap_or_default(),
            data: call.input.input().cloned().unwrap_or_default(),
            chain_id: Some(CHAIN_ID),
            ..TxEnv::default()
        };
        if let Some(list) = call.authorization_list.clone() {
            (env.tx_type, env.gas_priority_fee) = (TxType::Eip7702.into(), Some(0));
            env.set_signed_authorization(list);
        }
        let relax = |config: &mut CfgEnv| {
            config.disable_nonce_check = true;
            config.disable_base_fee = true;
            config.disable_eip3607 = true;
        };
        self.run(block, env, relax).map(|trial| trial.result)
    }

    fn run(&self, block: &Header, env: TxEnv, relax: fn(&mut CfgEnv)) -> Result<ResultAndState> {
        let mut config = CfgEnv::new_with_spec(SpecId::PRAGUE).with_chain_id(CHAIN_ID);
        relax(&mut config);
        let block = BlockEnv {
            number: U256::from(block.number),
            timestamp: U256::from(block.timestamp),
            gas_limit: block.gas_limit,
            basefee: block.base_fee_per_gas.unwrap_or_default(),
            ..BlockEnv::default()
        };
        let context = Context::mainnet().with_ref_db(&self.0).with_cfg(config).with_block(block);
        context.build_mainnet().transact(env).map_err(|error| anyhow!("{error}"))
    }
}
