//! `gpumart wallet`.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context as _, bail, ensure};
use clap::{Args, Subcommand};
use gpumart_buyer::{Buyer, Reclaim};
use gpumart_net::{
    faucet::{self, FaucetRequest},
    read_text,
};
use gpumart_payments::{Secret, Sender};
use gpumart_protocol::{Address, B256, Usdc};
use serde::Serialize;
use zeroize::Zeroizing;

use super::{Context, parse_address};
use crate::terminal::{eth, fields, note, print, print_json};

/// The largest keystore or password file.
const MAX_FILE_BYTES: u64 = 64 * 1024;

/// Show your address and balances, and move your money or your key
#[derive(Debug, Args)]
pub struct WalletCommand {
    #[command(subcommand)]
    action: Option<WalletAction>,
    /// Use this home's provider's key, which pays its gas and by default gets its earnings
    #[arg(long, global = true)]
    provider: bool,
}

#[derive(Debug, Subcommand)]
enum WalletAction {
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
    /// Take back the deposits that providers have not refunded. With no ETH, a node pays the gas
    Reclaim {
        /// Only this lease, even if its provider says that it still runs
        #[arg(conflicts_with = "since_block")]
        lease: Option<String>,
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

/// An address's balances, as read from the chain.
#[derive(Debug, Serialize)]
pub struct Balances {
    /// The address, with its EIP-55 checksum.
    pub address: String,
    /// The USDC that it can spend.
    pub free: Usdc,
    /// The USDC in its leases and tabs that is not yet claimed or refunded.
    pub escrowed: Usdc,
    /// The ETH that it has for gas.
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
        let mut rows = vec![("address", address), ("free", free), ("escrowed", escrowed)];
        rows.push(("gas", eth + " ETH"));
        rows.extend(transaction.map(|hash| ("sent in", hash.to_string())));
        rows.extend(reclaims.iter().flatten().map(|reclaim| ("reclaim", reclaim.describe())));
        if reclaims.is_some_and(|all| all.is_empty()) {
            rows.push(("reclaim", "no deposit is stranded".to_owned()));
        }
        print(&fields(rows))
    }

    /// Performs the action, and returns the balances of the address that it applied to.
    pub async fn apply(&self, context: &Context) -> anyhow::Result<Balances> {
        let role = if self.provider { "provider" } else { "buyer" };
        let key_file = context.home.folder(role)?.join("wallet.key");
        if let Some(WalletAction::Import(keystore)) = &self.action {
            self.import(context, keystore, &key_file).await?;
        }
        let secret = Secret::load_or_create(&key_file)?;
        if let Some(WalletAction::Export(keystore)) = &self.action {
            secret.export(&keystore.file, &keystore.password(true)?)?;
            note(&format!("The key is in {}.", keystore.file.display()));
        }

        let buyer = context.buyer().await?;
        let (chain, address) = (buyer.chain()?, secret.address());
        // Two commands that sent at once would take the same nonce.
        let one_at_a_time = || {
            let lock = fs::File::create(key_file.with_file_name("send.lock"))?;
            tokio::task::block_in_place(|| lock.lock().map(|()| lock))
        };
        match &self.action {
            &Some(WalletAction::Fund { amount, to }) => {
                let to = to.unwrap_or(address);
                faucet::ask(&context.network, FaucetRequest { to, amount }).await?;
                balances(&buyer, to).await
            }
            &Some(WalletAction::Send { amount, to }) => {
                let _turn = one_at_a_time()?;
                let before = balances(&buyer, address).await?;
                ensure!(amount <= before.free, "the wallet has {} USDC, not {amount}", before.free);
                let is_lost = chain.spec().is_contract(to);
                ensure!(!is_lost, "USDC that is sent to that contract is lost");
                let sent = Sender::new(chain.clone(), &secret).send_usdc(to, amount).await?;
                // The money has moved, so do not fail: the user would retry and send it twice.
                let expected = Balances { free: before.free.saturating_sub(amount), ..before };
                let after = balances(&buyer, address).await.unwrap_or(expected);
                Ok(Balances { transaction: Some(sent.hash), ..after })
            }
            Some(WalletAction::Reclaim { lease, since_block }) => {
                ensure!(!self.provider, "a provider makes no deposits");
                let _turn = one_at_a_time()?;
                let reclaims = Some(buyer.reclaim(lease.as_deref(), *since_block, note).await?);
                Ok(Balances { reclaims, ..balances(&buyer, address).await? })
            }
            _ => balances(&buyer, address).await,
        }
    }

    async fn import(
        &self,
        context: &Context,
        keystore: &Keystore,
        key_file: &Path,
    ) -> anyhow::Result<()> {
        let cannot = || format!("cannot read {}", keystore.file.display());
        let text = read_text(&keystore.file, MAX_FILE_BYTES).with_context(cannot)?;
        let new = Secret::import(&text, &keystore.password(false)?).with_context(cannot)?;
        if key_file.exists() {
            let old = Secret::load_or_create(key_file)?.address();
            if old == new.address() {
                return Ok(());
            }
            // Each lease's keys are derived from the one that is being replaced.
            ensure!(!self.provider, "this provider already has a key; import into a new home");
            let buyer = context.buyer().await?;
            for mut lease in buyer.open_leases().await? {
                buyer.recover(&mut lease).await?;
                let (id, is_settled) = (lease.channel.lease(), lease.settled.is_some());
                ensure!(is_settled, "lease {id} is not settled, and needs the current key");
            }
            if let Some(tab) = buyer.tabs(u64::MAX).await?.iter().find(|it| it.settled.is_none()) {
                bail!("tab {} is not settled, and needs the current key", tab.channel.lease());
            }
            let kept = key_file.with_file_name(format!("wallet-{old}.key"));
            fs::rename(key_file, &kept)?;
            note(&format!("The key of {old} is kept in {}.", kept.display()));
        }
        Ok(new.store(key_file)?)
    }
}

async fn balances(buyer: &Arc<Buyer>, address: Address) -> anyhow::Result<Balances> {
    let (chain, mut escrowed) = (buyer.chain()?, Usdc::ZERO);
    let tabs = buyer.tabs(u64::MAX).await?.into_iter().filter(|it| it.settled.is_none());
    let channels = buyer
        .open_leases()
        .await?
        .into_iter()
        .map(|it| it.channel)
        .chain(tabs.map(|it| it.channel));
    for channel in channels.filter(|it| it.payer() == address) {
        escrowed = escrowed.saturating_add(chain.holdings(&channel).await?.locked());
    }
    let (free, wei) = tokio::try_join!(chain.balance(address), chain.gas_balance(address))?;
    let (address, eth) = (address.to_string(), eth(wei.saturating_to()));
    Ok(Balances { address, free, escrowed, eth, transaction: None, reclaims: None })
}

impl Keystore {
    fn password(&self, is_new: bool) -> anyhow::Result<Zeroizing<String>> {
        let ask = |prompt| {
            let typed = rpassword::prompt_password(prompt).map(Zeroizing::new);
            typed.context("there is no terminal to ask for the password: see --password-file")
        };
        let password = if let Some(file) = &self.password_file {
            let text = read_text(file, MAX_FILE_BYTES)
                .with_context(|| format!("cannot read {}", file.display()));
            Zeroizing::new(Zeroizing::new(text?).lines().next().unwrap_or_default().to_owned())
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
