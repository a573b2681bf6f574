//! `gpumart devnet`: a chain, a faucet and a first node, on loopback.

mod faucet;

use std::{
    net::{Ipv4Addr, TcpListener, UdpSocket},
    path::{self, Path, PathBuf},
    time::Duration,
};

use anyhow::ensure;
use clap::Args;
use gpumart_buyer_cli::commands::parse_duration;
use gpumart_contracts_sim::{
    CHAIN_ID, DevChain, Quirks, TOKEN, TOKEN_NAME, TOKEN_VERSION, admin_key,
};
use gpumart_net::{Home, Network, server::Listener};
use gpumart_node::{Node, NodeOptions};
use gpumart_payments::{Chain, ChainSpec, Endpoints, Secret};
use gpumart_protocol::Label;
use libp2p::{Multiaddr, multiaddr::Protocol};
use serde_json::json;
use tokio::task::JoinSet;
use url::Url;

use crate::daemon::{self, shell_quote};

/// Run a local network: a chain (or yours, with --rpc), a faucet and a first node
#[derive(Debug, Args)]
pub(crate) struct DevnetCommand {
    /// The folder for its state and its network file. Reuse it to resume that devnet
    #[arg(long)]
    dir: PathBuf,
    /// Make a block this often [default: one for each transaction]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    block_time: Option<Duration>,
    /// Have the chain answer as a public endpoint does: `base`, or a list such as flash=1,lag=0.2
    #[arg(long, value_name = "QUIRKS")]
    quirks: Option<Quirks>,
}

impl DevnetCommand {
    pub(crate) async fn run(self, rpc: Option<Endpoints>, json: bool) -> anyhow::Result<()> {
        let is_clash = rpc.is_some() && (self.block_time.is_some() || self.quirks.is_some());
        ensure!(!is_clash, "--block-time and --quirks cannot be used with --rpc");
        let mut devnet =
            Devnet::start(&self.dir, self.block_time, self.quirks.unwrap_or_default(), rpc).await?;
        let Devnet { file, rpc, http, .. } = &devnet;
        let line = json!({ "network": file, "rpc": rpc, "token": TOKEN.to_string(), "http": http });
        let banner = format!(
            "The devnet is up. Its money is not real, and its explorer is at {http}/\n\
             In each other terminal, run:\n  export GPUMART_NETWORK={}",
            shell_quote(file)
        );
        let stopped = daemon::ready(&line, &banner, json)?;
        let outcome = tokio::select! {
            () = stopped => Ok(()),
            Some(failed) = devnet.chain.join_next() => failed?,
        };
        devnet.node.stop().await;
        outcome
    }
}

/// A running devnet.
pub(crate) struct Devnet {
    pub(crate) network: Network,
    pub(crate) file: PathBuf,
    pub(crate) rpc: String,
    pub(crate) http: String,
    pub(crate) node: Node,
    /// Runs the built-in chain. It is empty if `--rpc` names another.
    chain: JoinSet<anyhow::Result<()>>,
}

impl Devnet {
    /// Starts the devnet in `dir`. One that has run there before keeps its id and, where they are
    /// free, its ports, so that the daemons that joined it find it again.
    pub(crate) async fn start(
        dir: &Path,
        block_time: Option<Duration>,
        quirks: Quirks,
        rpc: Option<Endpoints>,
    ) -> anyhow::Result<Self> {
        let home = Home::new(Some(dir.to_owned()))?;
        let file = path::absolute(dir)?.join("network.toml");
        let mut network = if file.exists() {
            Network::load(&file)?
        } else {
            Network::new(Label::lossy(&format!("devnet-{:08x}", rand::random::<u32>())), true)
        };
        let is_devnet = network.loopback_only && network.allow_simulated;
        let name = file.display();
        ensure!(is_devnet, "{name} is not a devnet's network file, and would be overwritten");

        let mut tasks = JoinSet::new();
        let rpc = match rpc {
            Some(url) => url,
            None => {
                let chain = DevChain::open(&home.folder("chain")?, block_time, quirks)?;
                let old = network.chain.as_ref().and_then(|old| old.rpc.urls().first());
                let listener = rebind(old, &network).await?;
                let (url, serving) = (listener.url.clone(), listener.serve(chain.router()));
                tasks.spawn(async move {
                    tokio::select! {
                        failed = chain.mine() => failed,
                        () = serving => Ok(()),
                    }
                });
                url.into()
            }
        };
        let (token_name, token_version) = (TOKEN_NAME.to_owned(), TOKEN_VERSION.to_owned());
        let spec =
            ChainSpec { id: CHAIN_ID, rpc: rpc.clone(), token: TOKEN, token_name, token_version };
        let faucet = faucet::router(Chain::connect(spec.clone()).await?);
        network.chain = Some(spec);

        let old = network.bootstrap_nodes().into_iter().next().map(|node| node.addresses);
        let listen = old.filter(|old| old.iter().all(is_free)).unwrap_or(network.default_listen(0));
        network.peers.clear();
        // The admin has the chain's ETH, so its key pays for the withdrawals that the node relays.
        let gas_key = home.folder("node")?.join("wallet.key");
        if !gas_key.exists() {
            Secret::from(admin_key()).store(&gas_key)?;
        }
        let mut node = Node::start(&home, &network, &listen, NodeOptions::default()).await?;
        let listener = rebind(network.faucet.as_ref(), &network).await?;
        let http = listener.origin();
        network.faucet = Some(listener.url.join(faucet::ROUTE)?);
        network.peers = node.addresses();
        node.serve(listener, faucet, None);
        network.save(&file)?;

        let rpc = rpc.to_string().trim_end_matches('/').to_owned();
        Ok(Self { network, file, rpc, http, node, chain: tasks })
    }
}

/// Listens on the port of `old`, or on any if that is taken.
async fn rebind(old: Option<&Url>, network: &Network) -> anyhow::Result<Listener> {
    match Listener::bind(&old.and_then(Url::port).unwrap_or(0).to_string(), network).await {
        Ok(listener) => Ok(listener),
        Err(_) => Listener::bind("0", network).await,
    }
}

fn is_free(address: &Multiaddr) -> bool {
    match address.iter().nth(1) {
        Some(Protocol::Tcp(port)) => TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok(),
        Some(Protocol::Udp(port)) => UdpSocket::bind((Ipv4Addr::LOCALHOST, port)).is_ok(),
        _ => false,
    }
}
