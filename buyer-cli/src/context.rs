//! Holds the settings that all commands share.

use std::{path::PathBuf, sync::Arc};

use gpumart_buyer::{Buyer, Config, Error};
use gpumart_net::{Home, Network};

use crate::terminal::note;

/// The home, network and output format that a command runs with.
#[derive(Debug, Clone)]
pub struct Context {
    /// The folder for keys and stores.
    pub home: Home,
    /// The network, with the user's own RPC servers and peers applied.
    pub network: Network,
    /// The absolute path of the network file.
    pub network_file: PathBuf,
    /// Whether to print the result as JSON.
    pub json: bool,
}

impl Context {
    pub(crate) fn config(&self) -> Config {
        let Self { home, network, network_file, .. } = self.clone();
        Config { home, network, network_file, executable: std::env::current_exe().ok() }
    }

    /// Opens a [`Buyer`] on this home and network, and starts the engine if it has work waiting.
    pub async fn buyer(&self) -> anyhow::Result<Arc<Buyer>> {
        let buyer = Buyer::open(self.config()).await?;
        warn_of(buyer.revive_engine().await);
        self.warn_of_lapses();
        Ok(buyer)
    }

    /// Starts the engine if it has work waiting, for a command that opens no [`Buyer`].
    pub(crate) async fn revive_engine(&self) {
        warn_of(self.config().revive_engine().await);
        self.warn_of_lapses();
    }

    fn warn_of_lapses(&self) {
        self.config().volume_warnings().iter().for_each(|it| note(&format!("warning: {it}")));
    }
}

fn warn_of(revived: Result<(), Error>) {
    if let Err(error) = revived {
        note(&format!("warning: your open jobs have no engine: {error}"));
    }
}
