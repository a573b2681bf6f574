//! The network file: which market to join, and how.

use std::{
    net::{Ipv4Addr, Ipv6Addr, UdpSocket},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, bail, ensure};
use gpumart_payments::{Chain, ChainSpec, Rail, Secret, Sender};
use gpumart_protocol::{Label, PeerKey};
use libp2p::{Multiaddr, multiaddr::Protocol};
use serde::{Deserialize, Serialize};
use url::Url;

use crate::{
    contact::{Contact, ip_of},
    file::{read_text, replace_file},
    home::Home,
    members::Members,
};

const VERSION: i64 = 1;
const MAX_FILE_BYTES: u64 = 64 * 1024;

/// The settings of one market, as its network file holds them.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Network {
    version: i64,
    /// The network's name. Every signature covers it, so a message is valid on one network only.
    pub id: Label,
    /// The key that signs memberships, if only members may take part.
    pub owner: Option<PeerKey>,
    /// The bootstrap nodes. Each address ends in `/p2p/` and the node's peer id.
    pub peers: Vec<Multiaddr>,
    /// Whether simulated cards may be offered.
    #[serde(default)]
    pub allow_simulated: bool,
    /// Whether peers listen on loopback, and dial nothing else.
    #[serde(default)]
    pub loopback_only: bool,
    /// Where to ask for test money.
    pub faucet: Option<Url>,
    /// The chain on which leases are paid.
    pub chain: Option<ChainSpec>,
    /// The file that caches the addresses of discovered nodes.
    #[serde(skip)]
    pub(crate) address_book: Option<PathBuf>,
    #[serde(skip)]
    members: Option<Arc<Members>>,
}

impl Network {
    /// A network with no peers or chain. `devnet` sets `allow_simulated` and `loopback_only`.
    pub fn new(id: Label, devnet: bool) -> Self {
        Self {
            version: VERSION,
            id,
            owner: None,
            peers: Vec::new(),
            allow_simulated: devnet,
            loopback_only: devnet,
            faucet: None,
            chain: None,
            address_book: None,
            members: None,
        }
    }

    /// Reads a network file.
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let read = read_text(path, MAX_FILE_BYTES).and_then(|text| Self::parse(&text));
        read.with_context(|| format!("cannot read the network file {}", path.display()))
    }

    fn parse(text: &str) -> anyhow::Result<Self> {
        let version = text.parse::<toml::Table>()?.get("version").and_then(|v| v.as_integer());
        if let Some(version) = version.filter(|version| *version != VERSION) {
            bail!("it has version {version}, and this gpumart reads version {VERSION}");
        }
        let network: Self = toml::from_str(text)?;
        network.validate().map(|()| network)
    }

    pub(crate) fn validate(&self) -> anyhow::Result<()> {
        self.peers.iter().try_for_each(|address| self.check_bootstrap(address))?;
        let is_sound = !(self.is_on_base() && self.allow_simulated);
        ensure!(is_sound, "a network on Base allows no simulated GPUs");
        Ok(())
    }

    /// Whether it pays on Base, with real money.
    pub fn is_on_base(&self) -> bool {
        self.chain.as_ref().is_some_and(|chain| chain.id == ChainSpec::BASE_ID)
    }

    /// Adds a bootstrap node ahead of those from the file.
    pub fn add_peer(&mut self, address: Multiaddr) -> anyhow::Result<()> {
        self.check_bootstrap(&address)?;
        self.peers.retain(|held| *held != address);
        self.peers.insert(0, address);
        Ok(())
    }

    /// Makes this network's peers use the address book and the membership stored in `home`.
    pub fn attach_home(&mut self, home: &Home) -> anyhow::Result<()> {
        let name = &blake3::hash(self.id.as_bytes()).to_hex()[..16];
        self.address_book = Some(home.path().join(format!("nodes-{name}.json")));
        let members = self.owner.map(|owner| Members::open(home, &self.id, owner));
        self.members = members.transpose()?.map(Arc::new);
        Ok(())
    }

    /// A copy whose peers do not save the nodes that they meet.
    pub fn without_address_book(&self) -> Self {
        Self { address_book: None, ..self.clone() }
    }

    /// The members, or `None` on an open network. A private one needs [`Self::attach_home`] first.
    pub fn members(&self) -> anyhow::Result<Option<Arc<Members>>> {
        let members = self.owner.map(|_| self.members.clone().ok_or(&self.id)).transpose();
        members.map_err(|id| anyhow::anyhow!("network {id} is private, and needs a member's home"))
    }

    /// Only a bootstrap node may have a DNS name, or any peer could make us look up any name.
    fn check_bootstrap(&self, address: &Multiaddr) -> anyhow::Result<()> {
        let has_id = matches!(address.iter().last(), Some(Protocol::P2p(_)));
        ensure!(has_id, "the peer {address} does not end in /p2p/ and its peer id");
        let name = match address.iter().next() {
            Some(Protocol::Dns(name) | Protocol::Dns4(name) | Protocol::Dns6(name)) => name,
            _ => return self.check_address(address),
        };
        if self.loopback_only && name != "localhost" {
            bail!("{address} is not localhost, and network {} is loopback_only", self.id);
        }
        let numeric = address.replace(0, |_| Some(Protocol::Ip4(Ipv4Addr::LOCALHOST)));
        let is_whole = numeric.is_some_and(|it| self.check_address(&it).is_ok());
        ensure!(is_whole, "{address} is not like /dns/NAME/tcp/PORT or /dns/NAME/udp/PORT/quic-v1");
        Ok(())
    }

    /// Whether a peer may dial `address`, which may lead through a relay.
    pub(crate) fn may_dial(&self, address: &Multiaddr) -> bool {
        let mut parts = address.iter();
        let direct = parts.by_ref().take_while(|part| *part != Protocol::P2pCircuit).collect();
        self.check_address(&direct).is_ok()
            && matches!(parts.collect::<Vec<_>>()[..], [] | [Protocol::P2p(_)])
    }

    /// Writes a network file atomically.
    pub fn save(&self, path: &Path) -> anyhow::Result<()> {
        let written = replace_file(path, toml::to_string_pretty(self)?);
        written.with_context(|| format!("cannot write the network file {}", path.display()))
    }

    /// Returns the chain, or an error that says why there is none.
    pub fn require_chain(&self) -> anyhow::Result<ChainSpec> {
        let id = &self.id;
        ensure!(!self.is_chainless(), "network {id} has no chain, so there is nothing to fund");
        self.chain.clone().with_context(|| format!("network {id} names no [chain] to pay on"))
    }

    /// Whether prices are only counted, as on a private network that has no chain.
    pub fn is_chainless(&self) -> bool {
        self.chain.is_none() && self.owner.is_some()
    }

    /// Builds the payment rail for `key`. It makes no request yet.
    pub fn rail(&self, key: &Secret) -> anyhow::Result<Rail> {
        if self.is_chainless() {
            return Ok(Rail::SHOWBACK);
        }
        Ok(Rail::on_chain(Sender::new(Chain::new(self.require_chain()?)?, key)))
    }

    /// Whether members' priorities decide pre-emption, since bids mean nothing without real money.
    pub fn ranks_by_priority(&self) -> bool {
        self.is_chainless()
    }

    /// The chain that payments are signed for, which is a placeholder on a chainless network.
    pub fn paid_on(&self) -> anyhow::Result<ChainSpec> {
        if self.is_chainless() { Ok(ChainSpec::none()) } else { self.require_chain() }
    }

    /// The bootstrap nodes, each with all of its addresses.
    pub fn bootstrap_nodes(&self) -> Vec<Contact> {
        let mut nodes: Vec<Contact> = Vec::new();
        for mut address in self.peers.iter().cloned() {
            let Some(Protocol::P2p(peer)) = address.pop() else { continue };
            match nodes.iter_mut().find(|node| node.peer == peer) {
                Some(node) => node.addresses.push(address),
                None => nodes.push(Contact { peer, addresses: vec![address] }),
            }
        }
        nodes
    }

    /// The default listen addresses: TCP and QUIC on `port`, or on any loopback port on a devnet.
    pub fn default_listen(&self, port: u16) -> Vec<Multiaddr> {
        let ip = if self.loopback_only { Ipv4Addr::LOCALHOST } else { Ipv4Addr::UNSPECIFIED };
        let port = if self.loopback_only { 0 } else { port };
        let on = |transport| Multiaddr::from(ip).with(transport);
        vec![on(Protocol::Tcp(port)), on(Protocol::Udp(port)).with(Protocol::QuicV1)]
    }

    /// Like [`Self::default_listen`], with IPv6 too if the machine has it.
    pub fn default_node_listen(&self, port: u16) -> Vec<Multiaddr> {
        let mut all = self.default_listen(port);
        if !self.loopback_only && UdpSocket::bind((Ipv6Addr::LOCALHOST, 0)).is_ok() {
            let any = |_: &Protocol<'_>| Some(Protocol::Ip6(Ipv6Addr::UNSPECIFIED));
            all.extend(all.clone().iter().filter_map(|address| address.replace(0, any)));
        }
        all
    }

    /// Checks that a peer of this network may dial `address`, or listen on it.
    pub fn check_address(&self, address: &Multiaddr) -> anyhow::Result<()> {
        // libp2p's transports parse an address from its end, so every part must be checked.
        let mut parts: Vec<_> = address.iter().collect();
        parts.pop_if(|last| matches!(last, Protocol::P2p(_)));
        let ([_, Protocol::Tcp(_)] | [_, Protocol::Udp(_), Protocol::QuicV1]) = parts[..] else {
            bail!("{address} is not like /ip4/IP/tcp/PORT or /ip4/IP/udp/PORT/quic-v1");
        };
        let Some(ip) = ip_of(address) else { bail!("{address} does not begin with an IP address") };
        if self.loopback_only && !ip.is_loopback() {
            bail!("{address} is not on loopback, and network {} is loopback_only", self.id);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = r#"version = 1
id = "lab"
peers = [
    "/ip4/127.0.0.1/tcp/7420/p2p/12D3KooWK99VoVxNE7XzyBwXEzW7xhK7Gpv85r9F3V3fyKSUKPH5",
    "/ip6/::1/udp/7420/quic-v1/p2p/12D3KooWK99VoVxNE7XzyBwXEzW7xhK7Gpv85r9F3V3fyKSUKPH5",
]
allow_simulated = true
loopback_only = true

[chain]
id = 31337
rpc = "http://127.0.0.1:8545"
token = "0xf580c99f28035690ed5c5091f4b89c2968f684b4"
token_name = "USDC"
token_version = "2"
"#;

    #[test]
    fn a_file_saved_on_windows_reads_like_a_clean_one() {
        let clean = Network::parse(FILE).unwrap();
        assert_eq!(clean.bootstrap_nodes().len(), 1);
        let text = format!("\u{feff}{}", FILE.replace('\n', "\r\n"));
        let utf16 = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("network.toml");
        for bytes in [text.into_bytes(), utf16] {
            std::fs::write(&path, bytes).unwrap();
            assert_eq!(format!("{:?}", Network::load(&path).unwrap()), format!("{clean:?}"));
        }
        clean.save(&path).unwrap();
        assert_eq!(format!("{:?}", Network::load(&path).unwrap()), format!("{clean:?}"));
    }

    #[test]
    fn a_relay_is_dialed_only_where_a_peer_could_be() {
        let network = Network::parse(FILE).unwrap();
        let relay = network.peers[0].to_string();
        for (address, may) in [
            (format!("{relay}/p2p-circuit"), true),
            (format!("{}/p2p-circuit", relay.replace("127.0.0.1", "192.0.2.1")), false),
            (format!("{relay}/p2p-circuit/ip4/192.0.2.1/tcp/1"), false),
            ("/dns/localhost/tcp/1".to_owned(), false),
        ] {
            assert_eq!(network.may_dial(&address.parse().unwrap()), may, "{address}");
        }
    }

    #[test]
    fn a_wrong_file_is_refused_with_the_cause() {
        for (from, to, why) in [
            ("version = 1", "version = 2\nnovel = 1", "it has version 2"),
            ("loopback_only", "loopback-only", "unknown field `loopback-only`"),
            ("id = 31337", "id = 8453", "Base allows no simulated"),
            ("/ip4/127.0.0.1", "/ip4/192.0.2.1", "loopback_only"),
            ("/ip4/127.0.0.1", "/ip4/127.0.0.1/ip4/192.0.2.1", "is not like"),
            ("/ip4/127.0.0.1", "/dns4/example.org", "is not localhost"),
            ("/ip4/127.0.0.1", "/dns/localhost/ip4/192.0.2.1", "is not like /dns"),
            ("/ip4/127.0.0.1", "/dnsaddr/localhost", "IP address"),
            ("peers = [", "peers = [\"/ip4/127.0.0.1/tcp/1\",", "does not end in /p2p/"),
        ] {
            let error = Network::parse(&FILE.replace(from, to)).unwrap_err().to_string();
            assert!(error.contains(why), "{error}");
        }
    }
}
