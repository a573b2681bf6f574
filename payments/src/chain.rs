//! Reads the token and escrow contracts over Ethereum's JSON-RPC, the same way on every chain.

pub(crate) mod abi;
mod calls;
mod dry_run;
mod endpoints;
mod holdings;
mod logs;
mod read;
mod receipt;
mod sender;

use std::{
    sync::{Arc, Mutex, atomic::AtomicUsize},
    time::Duration,
};

use alloy::{
    primitives::{Address, B256, Bytes, U64, U128, U256},
    rpc::types::TransactionRequest,
    sol_types::{Eip712Domain, eip712_domain},
};
use gpumart_protocol::Usdc;
use serde::{Deserialize, Serialize};
use serde_json::json;
use url::Url;

use self::{abi::Token, endpoints::Rpc, read::Head};
pub use self::{
    dry_run::TransferDryRun,
    endpoints::{Endpoints, http_client},
    sender::{Mined, Sender},
};
use crate::x402::Scheme;

/// How long the chain's time is cached after a read.
const TIME_CACHE_TTL: Duration = Duration::from_secs(5);

/// A chain and its payment token, as configured in a network file.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ChainSpec {
    /// The EIP-155 chain id.
    pub id: u64,
    /// Its JSON-RPC servers.
    pub rpc: Endpoints,
    /// USDC's address.
    pub token: Address,
    /// The name in the token's EIP-712 domain.
    pub token_name: String,
    /// The version in the token's EIP-712 domain.
    pub token_version: String,
}

impl ChainSpec {
    /// Base's chain id.
    pub const BASE_ID: u64 = 8453;

    /// The placeholder for a network without a chain. No real chain has id 0, so signatures made
    /// for it are valid nowhere else.
    #[expect(clippy::expect_used, reason = "the address is a constant")]
    pub fn none() -> Self {
        let (token_name, token_version) = ("showback".to_owned(), "1".to_owned());
        let rpc = Url::parse("none:").expect("it is a URL").into();
        Self { id: 0, rpc, token: Address::ZERO, token_name, token_version }
    }

    /// Whether `scheme` is supported. `exact` needs a real chain to back its transfers.
    pub(crate) fn supports(&self, scheme: Scheme) -> bool {
        self.id != 0 || scheme == Scheme::BatchSettlement
    }

    /// The chain's CAIP-2 id, which x402 uses.
    pub fn caip2(&self) -> String {
        format!("eip155:{}", self.id)
    }

    /// Whether `address` is one of the known contracts. Tokens transferred directly to it are lost.
    pub fn is_contract(&self, address: Address) -> bool {
        [self.token, abi::ESCROW, abi::COLLECTOR, abi::MULTICALL].contains(&address)
    }

    pub(crate) fn escrow_domain(&self) -> Eip712Domain {
        eip712_domain! {
            name: "x402 Batch Settlement",
            version: "1",
            chain_id: self.id,
            verifying_contract: abi::ESCROW,
        }
    }

    pub(crate) fn token_domain(&self) -> Eip712Domain {
        eip712_domain! {
            name: self.token_name.clone(),
            version: self.token_version.clone(),
            chain_id: self.id,
            verifying_contract: self.token,
        }
    }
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

/// A client of one chain.
#[derive(Clone)]
pub struct Chain(Arc<Shared>);

struct Shared {
    spec: ChainSpec,
    rpc: Rpc,
    head: Mutex<Option<Head>>,
    /// The index of the widest log query range that the servers are known to accept.
    log_range: AtomicUsize,
}

impl Chain {
    /// Makes no request. Each read checks the chain's id, and that the contracts are deployed.
    pub fn new(spec: ChainSpec) -> Result<Self, ChainError> {
        let (rpc, (head, log_range)) = (Rpc::new(&spec.rpc)?, Default::default());
        Ok(Self(Arc::new(Shared { spec, rpc, head, log_range })))
    }

    /// Creates a client, and [checks](Self::check) its chain.
    pub async fn connect(spec: ChainSpec) -> Result<Self, ChainError> {
        let chain = Self::new(spec)?;
        chain.check().await.map(|()| chain)
    }

    /// Verifies that the contracts are deployed, and that each server that responds has the right chain id.
    pub async fn check(&self) -> Result<(), ChainError> {
        let spec = self.spec();
        for url in spec.rpc.urls() {
            let one = Self::new(ChainSpec { rpc: url.clone().into(), ..spec.clone() })?;
            match one.rpc().ask::<U64>("eth_chainId", json!([])).await {
                Err(error) if spec.rpc.urls().len() > 1 => tracing::warn!("{error}"),
                id => one.check_id(id?.to())?,
            }
        }
        let needed = [
            ("token", spec.token),
            ("escrow", abi::ESCROW),
            ("collector", abi::COLLECTOR),
            ("Multicall3", abi::MULTICALL),
        ];
        for (name, address) in needed {
            let code: Bytes = self.rpc().ask("eth_getCode", json!([address, "latest"])).await?;
            if code.is_empty() {
                return Err(ChainError::Unexpected(format!("it has no {name} at {address}")));
            }
        }
        Ok(())
    }

    /// The chain's configuration.
    pub fn spec(&self) -> &ChainSpec {
        &self.0.spec
    }

    /// The USDC that `owner` can spend.
    pub async fn balance(&self, owner: Address) -> Result<Usdc, ChainError> {
        let call = read::call(self.spec().token, &Token::balanceOfCall { owner });
        let balance = self.read(0, vec![call], None).await?.next::<Token::balanceOfCall>()?;
        Ok(Usdc::from_micros(balance.saturating_to()))
    }

    /// The wei that `owner` has for gas.
    pub async fn gas_balance(&self, owner: Address) -> Result<U256, ChainError> {
        self.rpc().ask("eth_getBalance", json!([owner, "latest"])).await
    }

    /// The time for expiring authorizations: the chain's, or ours if the chain has been idle.
    pub async fn time(&self, our_time: u64) -> Result<u64, ChainError> {
        let time = match self.head().filter(|head| head.seen.elapsed() < TIME_CACHE_TTL) {
            Some(head) => head.time,
            None => self.read(0, Vec::new(), None).await?.time,
        };
        Ok(our_time.max(time))
    }

    /// The latest sealed block's number.
    pub async fn height(&self) -> Result<u64, ChainError> {
        Ok(self.read(0, Vec::new(), None).await?.block)
    }

    /// What a unit of gas costs now, in wei.
    pub async fn gas_price(&self) -> Result<u128, ChainError> {
        self.rpc().ask("eth_gasPrice", json!([])).await.map(|wei: U128| wei.to())
    }

    fn rpc(&self) -> &Rpc {
        &self.0.rpc
    }

    fn check_id(&self, id: u64) -> Result<(), ChainError> {
        let other = || ChainError::Unexpected(format!("its id is {id}, not {}", self.spec().id));
        (id == self.spec().id).then_some(()).ok_or_else(other)
    }
}

fn request(to: Address, data: Bytes) -> TransactionRequest {
    TransactionRequest::default().to(to).input(data.into())
}
