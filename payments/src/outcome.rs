//! The result of a request to the chain: a mined transaction, or an error.

use alloy::primitives::{Address, B256};

/// A transaction that has a receipt. Its block may not be sealed yet.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Mined {
    /// Its hash.
    pub hash: B256,
    /// Its block's number.
    pub block: u64,
    /// What it cost, with the L1 fee.
    pub fee_wei: u64,
}

/// Why a read or a transaction failed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum ChainError {
    #[error("cannot reach the chain at {server}: {why}")]
    Unreachable { server: String, why: String },
    #[error("the chain refused: {0}")]
    Refused(String),
    #[error("the call reverts: {0}")]
    Reverts(String),
    #[error("transaction {} failed", .0.hash)]
    Failed(Mined),
    #[error("block {0} is not sealed, or the RPC server lacks it")]
    Behind(u64),
    #[error("the RPC server lacks the logs of a payment")]
    NoLogs,
    #[error("{0} has too little ETH to pay for gas")]
    NoGas(Address),
    #[error("transaction {0} was not mined in time, and may still be")]
    NotMined(B256),
    #[error("the chain is not the network's: {0}")]
    Unexpected(String),
}
