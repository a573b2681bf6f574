//! The buyer's commands: their flags, and what they print.

mod attach;
mod audit;
mod conclude;
mod cp;
mod exec;
mod forward;
mod handoff;
mod leases;
mod mcp;
mod offers;
mod reclaim;
mod run;
mod selection;
mod ssh;
mod top;
mod values;
mod verify;
mod wallet;

use std::path::PathBuf;

pub use attach::{Attach, Pay};
pub use audit::Audit;
pub use conclude::{FAILURE_EXIT_CODE, Finished};
pub use cp::Cp;
pub use exec::Exec;
pub use forward::{Forward, Share};
use gpumart_node::{Home, Network};
pub use leases::{Down, Logs, Ps, costs};
pub use mcp::Mcp;
pub use offers::Offers;
pub use run::{Compare, Rent, Run};
pub use ssh::Ssh;
pub use top::Top;
pub use values::{parse_address, parse_duration, parse_label, parse_moment, parse_time};
pub use verify::Verify;
pub use wallet::{Balances, WalletCommand};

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
        command.envs(self.network.chain.iter().map(|chain| ("GPUMART_RPC", chain.rpc.as_str())));
        let peers = self.network.peers.iter().map(ToString::to_string);
        command.env("GPUMART_PEER", Vec::from_iter(peers).join(","));
        Ok(command)
    }
}
