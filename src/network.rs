//! `gpumart network`.

use std::{net::IpAddr, path::PathBuf};

use anyhow::ensure;
use clap::{Subcommand, ValueEnum};
use gpumart_buyer::terminal::{note, print, print_json};
use gpumart_node::{Home, Multiaddr, Network, Node};
use gpumart_payments::ChainSpec;
use gpumart_protocol::Label;
use libp2p::multiaddr::Protocol;
use serde_json::json;

use crate::{daemon::shell_word, node::DEFAULT_PORT};

#[derive(Debug, Subcommand)]
pub(crate) enum NetworkCommand {
    /// Write the file of a new network on a real chain, with this home's node as its first
    Init {
        /// Where leases are paid
        #[arg(long)]
        chain: KnownChain,
        /// An address at which others can reach this machine
        #[arg(long, default_value = "127.0.0.1")]
        ip: Vec<IpAddr>,
        /// The network's name [default: a new one]
        #[arg(long)]
        id: Option<Label>,
        /// The file to write
        #[arg(long, value_name = "FILE", default_value = "network.toml")]
        out: PathBuf,
    },
}

#[derive(Debug, Clone, Copy, ValueEnum)]
pub(crate) enum KnownChain {
    Base,
    BaseSepolia,
}

impl KnownChain {
    fn spec(self) -> anyhow::Result<(&'static str, ChainSpec)> {
        let (name, id, rpc, token, token_name) = match self {
            Self::Base => (
                "base",
                ChainSpec::BASE_ID,
                "https://mainnet.base.org",
                "0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02913",
                "USD Coin",
            ),
            Self::BaseSepolia => (
                "base-sepolia",
                84532,
                "https://sepolia.base.org",
                "0x036CbD53842c5426634e7929541eC2318f3dCF7e",
                "USDC",
            ),
        };
        let (token_name, token_version) = (token_name.to_owned(), "2".to_owned());
        Ok((
            name,
            ChainSpec { id, rpc: rpc.parse()?, token: token.parse()?, token_name, token_version },
        ))
    }
}

impl NetworkCommand {
    pub(crate) fn run(self, home: &Home, json: bool) -> anyhow::Result<()> {
        let Self::Init { chain, ip, id, out } = self;
        ensure!(!out.exists(), "{} exists already: name another file with --out", out.display());
        let ((name, spec), peer) = (chain.spec()?, Node::id_of(home)?);
        let id =
            id.unwrap_or_else(|| Label::lossy(&format!("{name}-{:08x}", rand::random::<u32>())));
        let mut network = Network::new(id, false);
        network.chain = Some(spec);
        for ip in &ip {
            let on = |transport| Multiaddr::from(*ip).with(transport);
            let both = [
                on(Protocol::Tcp(DEFAULT_PORT)),
                on(Protocol::Udp(DEFAULT_PORT)).with(Protocol::QuicV1),
            ];
            network.peers.extend(both.map(|address| address.with(Protocol::P2p(peer))));
        }
        network.save(&out)?;

        let file = std::path::absolute(out)?;
        if ip.iter().all(IpAddr::is_loopback) {
            note("Only this machine can join, until `peers` has its public address: see --ip.");
        }
        note(&format!(
            "Start the first node with `gpumart node --network {}`, and give others the file.\ngpumart has never been run against Base itself: begin with small amounts.",
            shell_word(&file)
        ));
        if json {
            return print_json(&json!({ "network": file, "id": network.id, "peer_id": peer }));
        }
        print(&file.display().to_string())
    }
}
