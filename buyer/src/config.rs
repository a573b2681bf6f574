//! Where a buyer keeps its state, and which market it buys on.

use std::path::{Path, PathBuf};

use anyhow::Context;
use gpumart_net::{Home, Network};

use crate::error::Error;

/// A buyer's home and network.
#[derive(Debug, Clone)]
pub struct Config {
    /// The folder that holds the keys and the ledger.
    pub home: Home,
    /// The network to buy on, including any RPC address that the user has set.
    pub network: Network,
    /// The absolute path of the network file.
    pub network_file: PathBuf,
    /// The `gpumart` executable, which pays for detached jobs. Without it, none can be started.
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

    /// Prepares to run the executable with the same home and network. An RPC address can contain a
    /// key, so it is passed in the environment, where other users cannot see it.
    pub(crate) fn command(&self) -> anyhow::Result<tokio::process::Command> {
        let missing = "a detached job needs the `gpumart` executable, to pay for it";
        let mut command = tokio::process::Command::new(self.executable.as_ref().context(missing)?);
        command.env("GPUMART_HOME", self.home.path()).env("GPUMART_NETWORK", &self.network_file);
        command.envs(self.network.chain.iter().map(|chain| ("GPUMART_RPC", chain.rpc.to_string())));
        let peers = self.network.peers.iter().map(ToString::to_string);
        command.env("GPUMART_PEER", Vec::from_iter(peers).join(","));
        Ok(command)
    }
}
