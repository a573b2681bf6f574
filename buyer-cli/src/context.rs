//! The home and the network of a command.

use std::{path::PathBuf, sync::Arc};

use gpumart_buyer::{Buyer, Config};
use gpumart_net::{Home, Network};

/// What every command is run in.
#[derive(Debug, Clone)]
pub struct Context {
    /// Where keys and stores are.
    pub home: Home,
    /// Which market, with the user's own RPC address in it.
    pub network: Network,
    /// The absolute path that it was read from.
    pub network_file: PathBuf,
    /// Whether the result is to be JSON.
    pub json: bool,
}

impl Context {
    pub(crate) fn config(&self) -> Config {
        let Self { home, network, network_file, .. } = self.clone();
        Config { home, network, network_file, executable: std::env::current_exe().ok() }
    }

    /// Opens the buyer of this home.
    pub async fn buyer(&self) -> anyhow::Result<Arc<Buyer>> {
        Ok(Buyer::open(self.config()).await?)
    }
}
