//! `gpumart wallet`.

use clap::{Args, Subcommand};
use gpumart_node::faucet::{self, Drip};
use gpumart_protocol::{Address, Usdc};
use serde::Serialize;

use super::Context;
use crate::{
    buyer::{Buyer, Record},
    terminal::{facts, print, print_json},
};

/// Show your address and balances, or get test money
#[derive(Debug, Args)]
pub struct WalletCommand {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Debug, Subcommand)]
enum Action {
    /// Get USDC, and ETH for gas, from a devnet's faucet
    Fund {
        /// How much USDC
        #[arg(allow_negative_numbers = true)]
        amount: Usdc,
        /// Another address than your own
        #[arg(long, value_name = "ADDR", value_parser = super::parse_address)]
        to: Option<Address>,
    },
}

/// An address's money, as the chain has it.
#[derive(Debug, Serialize)]
pub struct Balances {
    /// In EIP-55's mixed case.
    pub address: String,
    /// What it can spend.
    pub free: Usdc,
    /// What is in its leases' channels, and not yet claimed or refunded.
    pub escrowed: Usdc,
}

impl WalletCommand {
    /// Runs the command.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let balances = self.apply(context).await?;
        if context.json {
            return print_json(&balances);
        }
        let Balances { address, free, escrowed } = balances;
        let [free, escrowed] = [free, escrowed].map(|amount| format!("{amount} USDC"));
        print(&facts([("address", address), ("free", free), ("escrowed", escrowed)]));
        Ok(())
    }

    /// Does what was asked, and reads the balances of the address that it was about.
    pub async fn apply(&self, context: &Context) -> anyhow::Result<Balances> {
        let buyer = Buyer::open(&context.home, &context.network).await?;
        let (chain, mut address) = (buyer.chain().await?, buyer.wallet.address());
        if let Some(Action::Fund { amount, to }) = self.action {
            address = to.unwrap_or(address);
            faucet::ask(&context.network, Drip { to: address, amount }).await?;
        }
        let mut escrowed = Usdc::ZERO;
        for lease in buyer.ledger.list::<Record>(u64::MAX).await? {
            if lease.channel.payer() == address {
                escrowed = escrowed.saturating_add(chain.holdings(&lease.channel).await?.locked());
            }
        }
        Ok(Balances { address: address.to_string(), free: chain.balance(address).await?, escrowed })
    }
}
