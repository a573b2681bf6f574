//! Where a buyer keeps its state, and which market it buys on.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use anyhow::Context;
use gpumart_jobs::Error;
use gpumart_net::{Home, Network};

/// A buyer's home and network.
#[derive(Debug, Clone)]
pub struct Config {
    /// The folder that holds the keys and the ledger.
    pub home: Home,
    /// The network to buy on, including any RPC address that the user has set.
    pub network: Network,
    /// The absolute path of the network file.
    pub network_file: PathBuf,
    /// The `gpumart` executable, which is the engine. Without it, no job can be detached.
    pub executable: Option<PathBuf>,
}

impl Config {
    /// Reads a network file. `home` defaults to the one that the `gpumart` command uses.
    pub fn load(network_file: &Path, home: Option<PathBuf>) -> Result<Self, Error> {
        let home = home.or_else(|| std::env::var_os("GPUMART_HOME").map(PathBuf::from));
        let (home, mut network) = (Home::new(home)?, Network::load(network_file)?);
        network.attach_home(&home)?;
        let network_file =
            std::path::absolute(network_file).context("cannot find the network file")?;
        Ok(Self { home, network, network_file, executable: None })
    }

    /// The folder of this network's engine and of its open jobs, which only its owner can enter.
    pub(crate) fn jobs_folder(&self) -> anyhow::Result<PathBuf> {
        self.home.folder(&format!(
            "buyer/jobs/{}",
            &blake3::hash(self.network.id.as_bytes()).to_hex()[..16]
        ))
    }

    pub(crate) fn require_executable(&self) -> anyhow::Result<&Path> {
        self.executable
            .as_deref()
            .context("a detached job needs the `gpumart` executable, as its engine")
    }

    /// The variables that give another process the same home and network. An RPC address can
    /// contain a key, so it goes in the environment, where other users cannot see it.
    pub fn variables(&self) -> Vec<(&'static str, OsString)> {
        let peers = Vec::from_iter(self.network.peers.iter().map(ToString::to_string));
        let rpc = self.network.chain.iter().map(|it| ("GPUMART_RPC", it.rpc.to_string().into()));
        let own = [
            ("GPUMART_HOME", self.home.path().into()),
            ("GPUMART_NETWORK", self.network_file.clone().into()),
            ("GPUMART_PEER", peers.join(",").into()),
        ];
        own.into_iter().chain(rpc).collect()
    }
}
