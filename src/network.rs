//! `gpumart network`.

mod members;

use std::{
    net::{IpAddr, Ipv4Addr, TcpListener, UdpSocket},
    path::PathBuf,
};

use anyhow::ensure;
use clap::{Args, Subcommand, ValueEnum};
use gpumart_buyer_cli::{
    commands::Context,
    terminal::{note, print, print_json},
};
use gpumart_net::{Home, Members, Network};
use gpumart_node::Node;
use gpumart_payments::ChainSpec;
use gpumart_protocol::Label;
use libp2p::{Multiaddr, multiaddr::Protocol};
use serde_json::json;

use crate::{daemon::shell_quote, node::DEFAULT_PORT};

#[derive(Debug, Subcommand)]
pub(crate) enum NetworkCommand {
    Init(Init),
    Invite(members::Invite),
    Join(members::Join),
    /// List the memberships that you, as the owner, have given
    Members,
    Revoke(members::Revoke),
    Token(members::Token),
}

impl NetworkCommand {
    pub(crate) async fn run(
        self,
        home: &Home,
        context: impl Fn() -> anyhow::Result<Context>,
        json: bool,
    ) -> anyhow::Result<()> {
        match self {
            Self::Init(init) => init.run(home, json),
            Self::Invite(invite) => invite.run(&context()?),
            Self::Join(join) => join.run(home, json),
            Self::Members => members::list(&context()?),
            Self::Revoke(revoke) => revoke.run(&context()?).await,
            Self::Token(token) => token.run(&context()?),
        }
    }
}

/// Returns the path of the home's private network file, which is used if no other is named.
fn own_file(home: &Home) -> anyhow::Result<PathBuf> {
    Ok(home.folder("members")?.join("network.toml"))
}

pub(crate) fn joined_file(home: &Home) -> Option<PathBuf> {
    Some(home.path().join("members/network.toml")).filter(|file| file.exists())
}

/// Write the file of a new network, with this home's node as its first
#[derive(Debug, Args)]
pub(crate) struct Init {
    /// Where leases are paid. A private network may have none: costs are then recorded, not paid
    #[arg(long, required_unless_present = "private")]
    chain: Option<KnownChain>,
    /// Let in only those whom this home invites
    #[arg(long)]
    private: bool,
    /// An address at which others can reach this machine
    #[arg(long, default_value = "127.0.0.1")]
    ip: Vec<IpAddr>,
    /// For trying a private network out: keep it on loopback, and allow simulated cards
    #[arg(long, requires = "private", conflicts_with_all = ["ip", "chain"])]
    local: bool,
    /// The network's name [default: a new one]
    #[arg(long)]
    id: Option<Label>,
    /// The file to write [default: network.toml, or for a private network, one in the home]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
pub(crate) enum KnownChain {
    Base,
    BaseSepolia,
}

impl KnownChain {
    fn spec(self) -> anyhow::Result<(&'static str, ChainSpec)> {
        let (name, id, rpc) = match self {
            Self::Base => ("base", ChainSpec::BASE_ID, "https://mainnet.base.org"),
            Self::BaseSepolia => ("base-sepolia", 84532, "https://sepolia.base.org"),
        };
        let (token, token_name) = match self {
            Self::Base => ("0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02913", "USD Coin"),
            Self::BaseSepolia => ("0x036CbD53842c5426634e7929541eC2318f3dCF7e", "USDC"),
        };
        let rpc = rpc.parse::<url::Url>()?.into();
        let (token_name, token_version) = (token_name.to_owned(), "2".to_owned());
        Ok((name, ChainSpec { id, rpc, token: token.parse()?, token_name, token_version }))
    }
}

impl Init {
    fn run(self, home: &Home, json: bool) -> anyhow::Result<()> {
        let Self { chain, private, ip, local, id, out } = self;
        let is_own = private && out.is_none();
        let out = if is_own { own_file(home)? } else { out.unwrap_or("network.toml".into()) };
        ensure!(!out.exists(), "{} exists already: name another file with --out", out.display());
        let (name, spec) = chain.map(KnownChain::spec).transpose()?.unzip();
        let peer = Node::id_of(home)?;
        let id = id.unwrap_or_else(|| {
            Label::lossy(&format!("{}-{:08x}", name.unwrap_or("private"), rand::random::<u32>()))
        });
        let mut network = Network::new(id, local);
        network.chain = spec;
        network.owner = private.then(|| Members::create_owner(home, &network.id)).transpose()?;
        let any = (Ipv4Addr::LOCALHOST, 0);
        let [tcp, udp] = match local {
            true => [TcpListener::bind(any)?.local_addr()?, UdpSocket::bind(any)?.local_addr()?]
                .map(|it| it.port()),
            false => [DEFAULT_PORT; 2],
        };
        for ip in &ip {
            let on = |transport| Multiaddr::from(*ip).with(transport);
            let both = [on(Protocol::Tcp(tcp)), on(Protocol::Udp(udp)).with(Protocol::QuicV1)];
            network.peers.extend(both.map(|address| address.with(Protocol::P2p(peer))));
        }
        network.save(&out)?;

        let file = std::path::absolute(out)?;
        if !local && ip.iter().all(IpAddr::is_loopback) {
            note("Only this machine can join, until `peers` has its public address: see --ip.");
        }
        let flag =
            if is_own { String::new() } else { format!(" --network {}", shell_quote(&file)) };
        let next = match private {
            true => "let others in with `gpumart network invite`",
            false => "give others the file",
        };
        note(&format!("Start the first node with `gpumart node{flag}`, and {next}."));
        network.attach_home(home)?;
        if let Some(members) = network.members()? {
            let key = members.owner_key_file();
            note(&format!("The owner's key is {}: keep a copy of it.", key.display()));
        }
        if network.chain.is_some() {
            note("gpumart has never been run against Base itself: begin with small amounts.");
        }
        if json {
            return print_json(&json!({ "network": file, "id": network.id, "peer_id": peer }));
        }
        print(&file.display().to_string())
    }
}
