//! A buyer's wallet, ledger and place on the network.

use anyhow::{Context, bail};
use gpumart_node::{Home, Multiaddr, Network, Peer, Role};
use gpumart_payments::{Chain, Entry, Ledger, Secret, Wallet};
use gpumart_protocol::{Document, Identity, Label, LeaseId, PeerKey, Tariff, printable};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

/// What the ledger keeps of a lease, beside its channel.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) name: Option<Label>,
    pub(crate) provider: PeerKey,
    pub(crate) addresses: Vec<Multiaddr>,
    pub(crate) gpu: Label,
    pub(crate) slice: Option<Label>,
    pub(crate) tariff: Tariff,
    /// `None` for a payment that was refused, or whose answer never came.
    pub(crate) token: Option<String>,
    pub(crate) terms: Option<Document>,
    pub(crate) receipt: Option<Document>,
}

pub(crate) type Lease = Entry<Record>;

/// A buyer's end of the network. Its key is new each time, so its bids cannot be linked by it.
pub(crate) struct Visitor {
    pub(crate) peer: Peer,
    pub(crate) identity: Identity,
}

impl Visitor {
    pub(crate) async fn join(network: &Network) -> anyhow::Result<Self> {
        let key = Secret::random();
        let (peer, _) = Peer::start(network, &key, Role::Buyer, &[]).await?;
        Ok(Self { peer, identity: Identity::from_seed(key.bytes()) })
    }
}

pub(crate) struct Buyer {
    pub(crate) visitor: Visitor,
    pub(crate) wallet: Wallet,
    pub(crate) ledger: Ledger,
    chain: OnceCell<Chain>,
}

impl Buyer {
    pub(crate) async fn open(home: &Home, network: &Network) -> anyhow::Result<Self> {
        let folder = home.folder("buyer")?;
        let secret = Secret::load_or_create(&folder.join("wallet.key"))?;
        Ok(Self {
            wallet: Wallet::new(secret, network.require_chain()?),
            ledger: Ledger::open(&folder.join("ledger.sqlite"), &network.id)?,
            visitor: Visitor::join(network).await?,
            chain: OnceCell::new(),
        })
    }

    pub(crate) fn network(&self) -> &Network {
        self.visitor.peer.network()
    }

    /// The chain, which is connected to when it is first needed.
    pub(crate) async fn chain(&self) -> anyhow::Result<&Chain> {
        let spec = self.network().require_chain()?;
        Ok(self.chain.get_or_try_init(|| Chain::connect(spec)).await?)
    }

    /// The lease as the ledger has it now. Another command may have written it since.
    pub(crate) async fn reload(&self, id: LeaseId) -> anyhow::Result<Lease> {
        self.ledger.get(id).await?.with_context(|| format!("lease {id} has left the ledger"))
    }

    /// The newest lease of this name, or the one whose id begins so.
    pub(crate) async fn find(&self, wanted: &str) -> anyhow::Result<Lease> {
        let mut leases: Vec<Lease> = self.ledger.list(0).await?;
        leases.retain(|lease| lease.record.token.is_some());
        if let Some(named) = leases.iter().rfind(|l| l.record.name.as_deref() == Some(wanted)) {
            return Ok(named.clone());
        }
        let prefix = wanted.to_ascii_lowercase();
        leases.retain(|lease| lease.channel.lease().to_string().starts_with(&prefix));
        match (leases.pop(), leases.len()) {
            (Some(lease), 0) if !wanted.is_empty() => Ok(lease),
            (Some(_), 1..) => bail!("`{wanted}` begins more than one lease's id: type more of it"),
            _ => {
                bail!("you have no lease `{}`\n  `gpumart ps --all` lists them", printable(wanted))
            }
        }
    }
}
