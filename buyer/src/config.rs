//! Where a buyer keeps its state, and which market it buys on.

use std::path::{Path, PathBuf};

use anyhow::Context;
use gpumart_net::{Home, Network};

use crate::error::Error;

/// A buyer's home and network.
#[derive(Debug, Clone)]
pub struct Config {
    /// Where keys and stores are.
    pub home: Home,
    /// Which market, with the user's own RPC address in it.
    pub network: Network,
    /// The absolute path that it was read from.
    pub network_file: PathBuf,
    /// The `gpumart` executable, which pays for detached jobs. Without it, none can be started.
    pub executable: Option<PathBuf>,
}

impl Config {
    /// Reads a network file. With no `home`, it is the one that the `gpumart` command uses by default.
    pub fn load(network_file: &Path, home: Option<PathBuf>) -> Result<Self, Error> {
        let (home, mut network) = (Home::new(home)?, Network::load(network_file)?);
        network.enter(&home)?;
        let network_file =
            std::path::absolute(network_file).context("cannot find the network file")?;
        Ok(Self { home, network, network_file, executable: None })
    }

    /// The executable, set to the same home and network. An RPC address can hold a key, so it goes
    /// in the environment, where other users cannot see it.
    pub(crate) fn command(&self) -> anyhow::Result<tokio::process::Command> {
        let mut command = tokio::process::Command::new(
            self.executable
                .as_ref()
                .context("a detached job needs the `gpumart` executable, to pay for it")?,
        );
        command.env("GPUMART_HOME", self.home.path()).env("GPUMART_NETWORK", &self.network_file);
        command.envs(self.network.chain.iter().map(|chain| ("GPUMART_RPC", chain.rpc.to_string())));
        let peers = self.network.peers.iter().map(ToString::to_string);
        command.env("GPUMART_PEER", Vec::from_iter(peers).join(","));
        Ok(command)
    }
}
