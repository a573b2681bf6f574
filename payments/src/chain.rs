//! Reads the token and escrow contracts over Ethereum's JSON-RPC, the same way on every chain.

mod calls;
mod delegation;
mod dry_run;
mod holdings;
mod logs;
mod read;
mod receipt;
mod rpc;
mod sender;

use std::{
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

use alloy::{
    primitives::{Address, Bytes, U64, U128, U256},
    rpc::types::TransactionRequest,
};
use gpumart_protocol::Usdc;
use parking_lot::Mutex;
use serde_json::json;

pub use self::{delegation::Delegation, rpc::http_client, sender::Sender};
use self::{read::Head, rpc::Rpc};
use crate::{ChainError, ChainSpec, abi};

/// How long the chain's time is cached after a read.
const TIME_CACHE_TTL: Duration = Duration::from_secs(5);

/// A client of one chain.
#[derive(Clone)]
pub struct Chain(Arc<ChainClient>);

struct ChainClient {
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
        Ok(Self(Arc::new(ChainClient { spec, rpc, head, log_range })))
    }

    /// Creates a client, and [checks](Self::check) its chain.
    pub async fn connect(spec: ChainSpec) -> Result<Self, ChainError> {
        let chain = Self::new(spec)?;
        chain.check().await.map(|()| chain)
    }

    /// Verifies that the contracts are deployed, and the chain id of each server that responds.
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
        let call = read::call(self.spec().token, &abi::Token::balanceOfCall { owner });
        let balance = self.read(0, vec![call], None).await?.next::<abi::Token::balanceOfCall>()?;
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
