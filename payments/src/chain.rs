//! Reading the token and the escrow over Ethereum's JSON-RPC, the same way on every chain.

pub(crate) mod abi;
mod calls;
mod holdings;
mod sender;

use std::time::Duration;

use alloy::{
    primitives::{Address, B256, Bytes, U256},
    providers::{Provider, RootProvider},
    rpc::{client::RpcClient, types::TransactionRequest},
    sol_types::{Eip712Domain, SolCall, eip712_domain},
    transports::{RpcError, TransportError, http::Http, layers::RetryBackoffLayer},
};
use gpumart_protocol::{Usdc, printable};
use serde::{Deserialize, Serialize};
use url::{Host, Url};

use self::abi::{Multicall, Token};
pub use self::sender::{Mined, Sender};
use crate::x402::Scheme;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
/// How often a request that a server turned away for its rate is made again.
const RATE_LIMIT_RETRIES: u32 = 5;
const RATE_LIMIT_PAUSE_MS: u64 = 500;

/// A chain and the token that is paid on it, as a network file names them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ChainSpec {
    /// The EIP-155 chain id.
    pub id: u64,
    /// A JSON-RPC server.
    pub rpc: Url,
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

    /// What payments name on a network that has no chain. No chain has its id, so its signatures
    /// are good on none.
    #[expect(clippy::expect_used, reason = "the address is a constant")]
    pub fn none() -> Self {
        let (token_name, token_version) = ("showback".to_owned(), "1".to_owned());
        let rpc = "none:".parse().expect("it is a URL");
        Self { id: 0, rpc, token: Address::ZERO, token_name, token_version }
    }

    /// Whether `scheme` can pay here. With no chain, nothing would stand behind a transfer.
    pub(crate) fn takes(&self, scheme: Scheme) -> bool {
        self.id != 0 || scheme == Scheme::BatchSettlement
    }

    /// The chain as x402 names it.
    pub fn caip2(&self) -> String {
        format!("eip155:{}", self.id)
    }

    /// Whether `address` is one of the contracts, from which a plain transfer never comes back.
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

/// Why the chain did not do what was asked.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum ChainError {
    #[error("cannot reach the chain at {server}: {why}")]
    Unreachable { server: String, why: String },
    #[error("the chain refused: {0}")]
    Refused(String),
    #[error("the call reverts: {0}")]
    Reverts(String),
    #[error("{0} has too little ETH to pay for gas")]
    NoGas(Address),
    #[error("transaction {0} was not mined in time, and may still be")]
    NotMined(B256),
    #[error("the chain is not the network's: {0}")]
    Unexpected(String),
}

/// An HTTP client for a server that a network file names.
pub fn http_client(url: &Url) -> reqwest::Result<reqwest::Client> {
    let mut builder = reqwest::Client::builder().timeout(REQUEST_TIMEOUT);
    let is_local = match url.host() {
        Some(Host::Ipv4(ip)) => ip.is_loopback(),
        Some(Host::Ipv6(ip)) => ip.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    };
    if is_local {
        builder = builder.no_proxy();
    }
    if url.scheme() == "http" {
        // A machine with no certificate store can still use a devnet.
        builder = builder.tls_certs_only([]);
    }
    builder.build()
}

/// A client of one chain.
#[derive(Clone)]
pub struct Chain {
    spec: ChainSpec,
    rpc: RootProvider,
}

impl Chain {
    /// Connects, and checks the chain's id and that the contracts are there.
    pub async fn connect(spec: ChainSpec) -> Result<Self, ChainError> {
        let client = http_client(&spec.rpc).map_err(|error| unreachable(&spec, &error))?;
        let transport = Http::with_client(client, spec.rpc.clone());
        let back_off = RetryBackoffLayer::new(RATE_LIMIT_RETRIES, RATE_LIMIT_PAUSE_MS, u64::MAX);
        let client = RpcClient::builder().layer(back_off).transport(transport, false);
        let chain = Self { rpc: RootProvider::new(client), spec };

        let id = chain.ask(chain.rpc.get_chain_id()).await?;
        if id != chain.spec.id {
            return Err(ChainError::Unexpected(format!("its id is {id}, not {}", chain.spec.id)));
        }
        let needed = [
            ("token", chain.spec.token),
            ("escrow", abi::ESCROW),
            ("collector", abi::COLLECTOR),
            ("Multicall3", abi::MULTICALL),
        ];
        for (name, address) in needed {
            if chain.ask(chain.rpc.get_code_at(address)).await?.is_empty() {
                return Err(ChainError::Unexpected(format!("it has no {name} at {address}")));
            }
        }
        Ok(chain)
    }

    /// What it is a client of.
    pub fn spec(&self) -> &ChainSpec {
        &self.spec
    }

    /// The USDC that `owner` can spend.
    pub async fn balance(&self, owner: Address) -> Result<Usdc, ChainError> {
        let balance = self.read(self.spec.token, &Token::balanceOfCall { owner }).await?;
        Ok(Usdc::from_micros(balance.saturating_to()))
    }

    /// The wei that `owner` has for gas.
    pub async fn gas_balance(&self, owner: Address) -> Result<U256, ChainError> {
        self.ask(self.rpc.get_balance(owner)).await
    }

    /// The time by which authorizations expire: the chain's, or ours if the chain has been idle.
    pub async fn time(&self, our_time: u64) -> Result<u64, ChainError> {
        let time = self.read(abi::MULTICALL, &Multicall::getCurrentBlockTimestampCall {}).await?;
        Ok(our_time.max(time.saturating_to()))
    }

    /// The latest block's number.
    pub async fn height(&self) -> Result<u64, ChainError> {
        self.ask(self.rpc.get_block_number()).await
    }

    /// What a unit of gas costs now, in wei.
    pub async fn gas_price(&self) -> Result<u128, ChainError> {
        self.ask(self.rpc.get_gas_price()).await
    }

    async fn read<C: SolCall>(&self, to: Address, call: &C) -> Result<C::Return, ChainError> {
        // alloy's default is the pending block, and an unmined deposit must never count.
        decode::<C>(&self.ask(self.rpc.call(request(to, call.abi_encode().into())).latest()).await?)
    }

    async fn ask<T>(
        &self,
        request: impl IntoFuture<Output = Result<T, TransportError>>,
    ) -> Result<T, ChainError> {
        request.await.map_err(|error| match error {
            RpcError::ErrorResp(reply) if reply.message.contains("revert") => {
                ChainError::Reverts(printable(&reply.to_string()))
            }
            RpcError::ErrorResp(reply) => ChainError::Refused(printable(&reply.message)),
            other => unreachable(&self.spec, &other),
        })
    }
}

fn request(to: Address, data: Bytes) -> TransactionRequest {
    TransactionRequest::default().to(to).input(data.into())
}

fn decode<C: SolCall>(result: &[u8]) -> Result<C::Return, ChainError> {
    C::abi_decode_returns(result)
        .map_err(|error| ChainError::Unexpected(format!("{} gave {error}", C::SIGNATURE)))
}

/// Names the server by its origin and the fault by its root: an RPC address often holds a key.
fn unreachable(spec: &ChainSpec, error: &(dyn std::error::Error + 'static)) -> ChainError {
    let root = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    let server = spec.rpc.origin().ascii_serialization();
    let why = printable(&root.to_string().replace(spec.rpc.as_str(), &server));
    ChainError::Unreachable { server, why }
}
