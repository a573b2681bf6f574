//! The home and the network of a command, and of the processes that it starts.

use std::path::PathBuf;

use gpumart_node::{Home, Network};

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
    /// This executable, set to run in the same context. An RPC address can hold a key, so it goes
    /// in the environment, where other users cannot see it.
    pub(crate) fn command(&self) -> anyhow::Result<tokio::process::Command> {
        let mut command = tokio::process::Command::new(std::env::current_exe()?);
        command.env("GPUMART_HOME", self.home.path()).env("GPUMART_NETWORK", &self.network_file);
        command.envs(self.network.chain.iter().map(|chain| ("GPUMART_RPC", chain.rpc.to_string())));
        let peers = self.network.peers.iter().map(ToString::to_string);
        command.env("GPUMART_PEER", Vec::from_iter(peers).join(","));
        Ok(command)
    }
}
