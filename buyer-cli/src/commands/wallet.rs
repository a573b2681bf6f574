//! `gpumart wallet`.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, ensure};
use clap::{Args, Subcommand};
use gpumart_node::faucet::{self, Drip};
use gpumart_payments::{Secret, Sender};
use gpumart_protocol::{Address, B256, Usdc};
use serde::Serialize;
use zeroize::Zeroizing;

use super::{
    Context, parse_address,
    reclaim::{Reclaim, reclaim},
};
use crate::{
    buyer::Buyer,
    terminal::{eth, facts, note, print, print_json},
};

/// Show your address and balances, and move your money or your key
#[derive(Debug, Args)]
pub struct WalletCommand {
    #[command(subcommand)]
    action: Option<Action>,
    /// Use this home's provider's key, which pays its gas and by default gets its earnings
    #[arg(long, global = true)]
    provider: bool,
}

#[derive(Debug, Subcommand)]
enum Action {
    /// Get USDC, and ETH for gas, from a devnet's faucet
    Fund {
        /// How much USDC
        #[arg(allow_negative_numbers = true)]
        amount: Usdc,
        /// Another address than your own
        #[arg(long, value_name = "ADDR", value_parser = parse_address)]
        to: Option<Address>,
    },
    /// Send USDC. This needs a little ETH
    Send {
        /// How much USDC
        #[arg(allow_negative_numbers = true)]
        amount: Usdc,
        /// Who gets it
        #[arg(long, value_name = "ADDR", value_parser = parse_address)]
        to: Address,
    },
    /// Take back the deposits that providers have not refunded. This needs a little ETH
    Reclaim {
        /// Also search the chain from this block, for deposits that the ledger has lost
        #[arg(long, value_name = "N")]
        since_block: Option<u64>,
    },
    /// Write the key to a standard encrypted keystore
    Export(Keystore),
    /// Use the key in a standard encrypted keystore. The old key's file is kept
    Import(Keystore),
}

#[derive(Debug, Args)]
struct Keystore {
    /// The keystore
    file: PathBuf,
    /// Read the password from this file's first line [default: GPUMART_PASSWORD, or ask]
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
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
    /// What it has for gas.
    pub eth: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    transaction: Option<B256>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reclaims: Option<Vec<Reclaim>>,
}

impl WalletCommand {
    /// Runs the command.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let balances = self.apply(context).await?;
        if context.json {
            return print_json(&balances);
        }
        let Balances { address, free, escrowed, eth, transaction, reclaims } = balances;
        let [free, escrowed] = [free, escrowed].map(|amount| format!("{amount} USDC"));
        let mut rows = vec![
            ("address", address),
            ("free", free),
            ("escrowed", escrowed),
            ("gas", eth + " ETH"),
        ];
        rows.extend(transaction.map(|hash| ("sent in", hash.to_string())));
        rows.extend(reclaims.iter().flatten().map(|reclaim| ("reclaim", reclaim.describe())));
        rows.extend(
            reclaims
                .filter(Vec::is_empty)
                .map(|_| ("reclaim", "no deposit is stranded".to_owned())),
        );
        print(&facts(rows))
    }

    /// Does what was asked, and reads the balances of the address that it was about.
    pub async fn apply(&self, context: &Context) -> anyhow::Result<Balances> {
        let role = if self.provider { "provider" } else { "buyer" };
        let key_file = context.home.folder(role)?.join("wallet.key");
        if let Some(Action::Import(keystore)) = &self.action {
            self.import(context, keystore, &key_file).await?;
        }
        let secret = Secret::load_or_create(&key_file)?;
        if let Some(Action::Export(keystore)) = &self.action {
            secret.export(&keystore.file, &keystore.password(true)?)?;
            note(&format!("The key is in {}.", keystore.file.display()));
        }

        let buyer = Buyer::open(&context.home, &context.network).await?;
        let (chain, mut address) = (buyer.chain().await?, secret.address());
        let (mut transaction, mut reclaims) = (None, None);
        match self.action {
            Some(Action::Fund { amount, to }) => {
                address = to.unwrap_or(address);
                faucet::ask(&context.network, Drip { to: address, amount }).await?;
            }
            Some(Action::Send { amount, to }) => {
                let free = chain.balance(address).await?;
                ensure!(amount <= free, "the wallet has {free} USDC, not {amount}");
                ensure!(to != chain.spec().token, "USDC that is sent to the token itself is lost");
                transaction =
                    Some(Sender::new(chain.clone(), &secret).send_usdc(to, amount).await?.hash);
            }
            Some(Action::Reclaim { since_block }) => {
                ensure!(!self.provider, "a provider makes no deposits");
                reclaims = Some(reclaim(&buyer, since_block).await?);
            }
            _ => {}
        }

        let mut escrowed = Usdc::ZERO;
        for lease in
            buyer.open_leases().await?.iter().filter(|lease| lease.channel.payer() == address)
        {
            let holdings = chain.holdings(&lease.channel).await?;
            escrowed = escrowed.saturating_add(holdings.locked());
        }
        let (free, wei) = tokio::try_join!(chain.balance(address), chain.gas_balance(address))?;
        let eth = eth(wei.saturating_to());
        Ok(Balances { address: address.to_string(), free, escrowed, eth, transaction, reclaims })
    }

    async fn import(
        &self,
        context: &Context,
        keystore: &Keystore,
        key_file: &Path,
    ) -> anyhow::Result<()> {
        let new = Secret::import(&keystore.file, &keystore.password(false)?)?;
        if key_file.exists() {
            let old = Secret::load_or_create(key_file)?.address();
            if old == new.address() {
                return Ok(());
            }
            // Each lease's keys are derived from the one that is being replaced.
            ensure!(!self.provider, "this provider has a key; import into a new home");
            let buyer = Buyer::open(&context.home, &context.network).await?;
            for mut lease in buyer.open_leases().await? {
                buyer.recover(&mut lease).await?;
                let id = lease.channel.lease();
                ensure!(
                    lease.settled.is_some(),
                    "lease {id} is not settled, and needs the present key"
                );
            }
            let kept = key_file.with_file_name(format!("wallet-{old}.key"));
            fs::rename(key_file, &kept)?;
            note(&format!("The key of {old} is kept in {}.", kept.display()));
        }
        Ok(new.store(key_file)?)
    }
}

impl Keystore {
    fn password(&self, is_new: bool) -> anyhow::Result<Zeroizing<String>> {
        let ask = |prompt| {
            let typed = rpassword::prompt_password(prompt).map(Zeroizing::new);
            typed.context("there is no terminal to ask for the password: see --password-file")
        };
        let password = if let Some(file) = &self.password_file {
            let bytes =
                fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
            Zeroizing::new(
                encoding_rs::UTF_8.decode(&bytes).0.lines().next().unwrap_or_default().to_owned(),
            )
        } else if let Ok(password) = std::env::var("GPUMART_PASSWORD") {
            Zeroizing::new(password)
        } else {
            let password = ask("Password: ")?;
            ensure!(!is_new || ask("Again: ")? == password, "the passwords differ");
            password
        };
        ensure!(!is_new || !password.is_empty(), "an empty password protects nothing");
        Ok(password)
    }
}
