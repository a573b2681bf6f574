//! A local chain that stands in for Base: USDC, the x402 escrow and Multicall3, run on revm behind
//! Ethereum's JSON-RPC.
//!
//! The contracts come from `genesis.json`, which is compiled from `solidity/`. `evm` executes
//! transactions, `chain` orders them into blocks, `journal` stores the blocks for replay after a
//! restart, and `rpc` serves clients, optionally with a public endpoint's [`Quirks`]. The chain's
//! money is worthless, and its admin key is public.

mod chain;
mod evm;
mod journal;
mod rpc;

use std::{
    path::Path,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use alloy::{
    primitives::{Address, Bytes, U256, address, keccak256},
    sol_types::SolCall,
};
use anyhow::anyhow;

pub use crate::rpc::Quirks;
use crate::{chain::SimChain, rpc::Endpoint};

/// The chain's EIP-155 id.
pub const CHAIN_ID: u64 = 31337;
/// The test USDC.
pub const TOKEN: Address = address!("0xf580c99f28035690ed5c5091f4b89c2968f684b4");
/// The name in the token's EIP-712 domain.
pub const TOKEN_NAME: &str = "USDC";
/// The version in the token's EIP-712 domain.
pub const TOKEN_VERSION: &str = "2";

const BASE_BLOCK_TIME: Duration = Duration::from_secs(2);
const GENESIS: &str = include_str!("../genesis.json");

/// The key that holds the genesis ETH, and may mint the token.
pub fn admin_key() -> [u8; 32] {
    keccak256("gpumart devnet admin").0
}

/// Encodes the admin's call to the token that mints `micros` millionths of a USDC.
pub fn mint_call(to: Address, micros: u64) -> Bytes {
    alloy::sol! { function mint(address to, uint256 amount); }
    mintCall { to, amount: U256::from(micros) }.abi_encode().into()
}

/// A running chain.
#[derive(Clone)]
pub struct DevChain {
    chain: Arc<Mutex<(SimChain, Endpoint)>>,
    block_time: Option<Duration>,
}

impl DevChain {
    /// Opens the chain that is kept in `folder`, or starts one there. With no `block_time`, each
    /// transaction is mined as it arrives.
    pub fn open(
        folder: &Path,
        block_time: Option<Duration>,
        quirks: Quirks,
    ) -> anyhow::Result<Self> {
        let chain = SimChain::open(folder, block_time.is_none() || quirks.seals_late())?;
        let block_time = block_time.or(quirks.seals_late().then_some(BASE_BLOCK_TIME));
        let endpoint = Endpoint::new(quirks, &chain);
        Ok(Self { chain: Arc::new(Mutex::new((chain, endpoint))), block_time })
    }

    /// Returns the router that serves JSON-RPC.
    pub fn router(&self) -> axum::Router {
        rpc::router(self.clone())
    }

    /// Mines a block every `block_time`. Returns only if a block cannot be written.
    pub async fn mine(self) -> anyhow::Result<()> {
        let Some(block_time) = self.block_time else { return std::future::pending().await };
        let mut ticks = tokio::time::interval(block_time);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            self.with(|chain, endpoint, now| chain.mine(now).map(|()| endpoint.seal(chain)))
                .await??;
        }
    }

    /// Runs `work` on a blocking thread, with the chain, its endpoint and the Unix time.
    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut SimChain, &mut Endpoint, u64) -> T + Send + 'static,
    ) -> anyhow::Result<T> {
        let chain = self.chain.clone();
        let run = move || {
            let (chain, endpoint) =
                &mut *chain.lock().map_err(|_| anyhow!("the chain crashed: restart it"))?;
            chain.check_durable()?;
            Ok(work(chain, endpoint, SystemTime::UNIX_EPOCH.elapsed()?.as_secs()))
        };
        tokio::task::spawn_blocking(run).await?
    }
}
