//! A local chain that stands in for Base: USDC, the x402 escrow and Multicall3, run on revm behind
//! Ethereum's JSON-RPC.
//!
//! The contracts come from `genesis.json`, which `solidity/` compiles to. `evm` executes against
//! the state, `chain` orders transactions into blocks, `journal` keeps the blocks so that a restart
//! can replay them, and `rpc` answers clients. Its money is worth nothing, and its admin key is
//! public.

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

use crate::chain::Chain;

/// The chain's EIP-155 id.
pub const CHAIN_ID: u64 = 31337;
/// The test USDC.
pub const TOKEN: Address = address!("0xf580c99f28035690ed5c5091f4b89c2968f684b4");
/// The name in the token's EIP-712 domain.
pub const TOKEN_NAME: &str = "USDC";
/// The version in the token's EIP-712 domain.
pub const TOKEN_VERSION: &str = "2";

const GENESIS: &str = include_str!("../genesis.json");

/// The key that holds the genesis ETH, and may mint the token.
pub fn admin_key() -> [u8; 32] {
    keccak256("gpumart devnet admin").0
}

/// The admin's call to the token that mints `micros` millionths.
pub fn mint_call(to: Address, micros: u64) -> Bytes {
    alloy::sol! { function mint(address to, uint256 amount); }
    mintCall { to, amount: U256::from(micros) }.abi_encode().into()
}

/// A running chain.
#[derive(Clone)]
pub struct DevChain {
    chain: Arc<Mutex<Chain>>,
    block_time: Option<Duration>,
}

impl DevChain {
    /// Opens the chain that is kept in `folder`, or starts one there. With no `block_time`, each
    /// transaction is mined as it arrives.
    pub fn open(folder: &Path, block_time: Option<Duration>) -> anyhow::Result<Self> {
        let chain = Chain::open(folder, block_time.is_none())?;
        Ok(Self { chain: Arc::new(Mutex::new(chain)), block_time })
    }

    /// Its JSON-RPC server.
    pub fn router(&self) -> axum::Router {
        rpc::router(self.clone())
    }

    /// Makes a block at each block time. Returns only if a block cannot be written.
    pub async fn mine(self) -> anyhow::Result<()> {
        let Some(block_time) = self.block_time else { return std::future::pending().await };
        let mut ticks = tokio::time::interval(block_time);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            self.with(Chain::mine).await??;
        }
    }

    /// Runs `work` with the chain and the time, off the async threads.
    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Chain, u64) -> T + Send + 'static,
    ) -> anyhow::Result<T> {
        let chain = self.chain.clone();
        let run = move || {
            let mut chain = chain.lock().map_err(|_| anyhow!("the chain crashed: restart it"))?;
            chain.check_durable()?;
            Ok(work(&mut chain, SystemTime::UNIX_EPOCH.elapsed()?.as_secs()))
        };
        tokio::task::spawn_blocking(run).await?
    }
}
