//! The [`Buyer`]: its wallet, its ledger and its connection to the network.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use anyhow::{Context, ensure};
use gpumart_balancer::Balancer;
use gpumart_jobs::Error;
use gpumart_net::{Contact, Multiaddr, Network, Peer, Role, clock, node_client};
use gpumart_payments::{Chain, JobFilter, Ledger, LedgerEntry, PaymentPlan, Rail, Secret, Wallet};
use gpumart_protocol::{
    Document, Identity, Image, Label, LeaseId, PeerKey, Signed, Terms, Usdc, printable,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    changes::Changes, client::LeaseClient, config::Config, lanes::Lanes, lock::Lock,
    status::ServiceStatus,
};

/// What the ledger keeps of a lease, beside its channel. It holds secrets, so it has no `Debug`.
#[derive(Clone, Serialize, Deserialize)]
pub struct RentalRecord {
    /// The job that it belongs to. An audit's has none.
    pub job: Option<String>,
    /// The name that the buyer gave the lease.
    pub name: Option<Label>,
    /// The labels that its cost is reported under.
    pub labels: BTreeMap<Label, Label>,
    /// The provider's key.
    pub provider: PeerKey,
    /// The provider's addresses when the lease was opened.
    pub addresses: Vec<Multiaddr>,
    /// The GPU model.
    pub gpu: Label,
    /// The MIG profile.
    pub slice: Option<Label>,
    /// The job's image, if it is a container.
    pub image: Option<Image>,
    /// Whether its job runs in a pod.
    #[serde(default)]
    pub is_in_cluster: bool,
    /// Whether it is a volume's, and so has no job.
    #[serde(default)]
    pub is_volume: bool,
    /// [`uptime_s`](gpumart_net::clock::uptime_s) at its opening, if that was on this machine.
    pub opened_uptime_s: Option<u64>,
    /// How long its provider took to give its quote.
    #[serde(default)]
    pub answer_ms: u64,
    /// How it is paid.
    pub plan: PaymentPlan,
    /// The voucher key in hex, if another wallet opened the lease and handed it over.
    pub voucher_key: Option<String>,
    /// The lease API's token. It is `None` if the first payment was refused or never answered.
    pub token: Option<String>,
    /// The signed terms.
    pub terms: Option<Document>,
    /// The signed receipt, once it has been checked.
    pub receipt: Option<Document>,
}

impl RentalRecord {
    /// The record of a lease that is about to be paid for.
    pub fn new(
        provider: PeerKey,
        addresses: Vec<Multiaddr>,
        gpu: Label,
        plan: PaymentPlan,
    ) -> Self {
        Self {
            job: None,
            name: None,
            labels: BTreeMap::new(),
            provider,
            addresses,
            gpu,
            slice: None,
            image: None,
            is_in_cluster: false,
            is_volume: false,
            opened_uptime_s: Some(clock::uptime_s()),
            answer_ms: 0,
            plan,
            voucher_key: None,
            token: None,
            terms: None,
            receipt: None,
        }
    }

    /// Gains what another process has stored. Returns whether that includes the receipt.
    fn catch_up(&mut self, stored: Self) -> bool {
        let is_later = self.receipt.is_none() && stored.receipt.is_some();
        self.job = self.job.take().or(stored.job);
        self.token = self.token.take().or(stored.token);
        self.terms = self.terms.take().or(stored.terms);
        self.receipt = self.receipt.take().or(stored.receipt);
        is_later
    }
}

impl AsMut<PaymentPlan> for RentalRecord {
    fn as_mut(&mut self) -> &mut PaymentPlan {
        &mut self.plan
    }
}

pub(crate) const REVOCATIONS_EVERY: std::time::Duration = std::time::Duration::from_secs(2);

/// A lease in the buyer's ledger.
pub type Lease = LedgerEntry<RentalRecord>;

/// A buyer's connection to the network. It uses a new key each time, so bids cannot be linked.
pub(crate) struct MarketClient {
    pub(crate) peer: Peer,
    pub(crate) identity: Identity,
    /// Keeps the revocations current, so that a revoked provider is paid no more.
    _listening: AbortOnDropHandle<()>,
}

impl MarketClient {
    pub(crate) async fn join(network: &Network) -> anyhow::Result<Self> {
        let key = Secret::random();
        let (peer, _) = Peer::start(network, &key, Role::Buyer, &[]).await?;
        let _listening = AbortOnDropHandle::new(tokio::spawn(listen_for_revocations(peer.clone())));
        Ok(Self { peer, identity: Identity::from_seed(key.bytes()), _listening })
    }
}

async fn listen_for_revocations(peer: Peer) {
    while peer.network().owner.is_some() {
        tokio::time::sleep(REVOCATIONS_EVERY).await;
        let _ = gpumart_net::revocations::sync_revocations(&peer).await;
    }
}

/// A wallet, its ledger, and a connection to the market.
///
/// Its operations need a multi-threaded tokio runtime. Those that return a
/// [`Handle`](crate::Handle) panic if they are called outside a runtime.
pub struct Buyer {
    pub(crate) market: MarketClient,
    pub(crate) lanes: Arc<Lanes>,

    pub(crate) wallet: Wallet,
    pub(crate) ledger: Ledger,
    pub(crate) changes: Changes,
    pub(crate) config: Config,
    pub(crate) rail: Rail,
    /// By their jobs' ids.
    pub(crate) services: Mutex<BTreeMap<String, Served>>,
}

/// A service whose address this process serves.
pub(crate) struct Served {
    pub(crate) status: Arc<Mutex<ServiceStatus>>,
    pub(crate) balancer: Arc<Balancer>,
}

impl Buyer {
    /// Opens the home's wallet and ledger, which are created at first use, and joins the network.
    pub async fn open(config: Config) -> Result<Arc<Self>, Error> {
        let open = async {
            let (folder, network) = (config.home.folder("buyer")?, &config.network);
            let secret = Secret::load_or_create(&folder.join("wallet.key"))?;
            let market = MarketClient::join(network).await?;
            let (rail, wallet) = (network.rail(&secret)?, Wallet::new(secret, network.paid_on()?));
            let ledger = Ledger::open(&folder.join("ledger.sqlite"), &network.id)?;
            let lanes = Arc::new(Lanes::new(market.peer.clone()));
            let changes = Changes::new(ledger.clone());
            anyhow::Ok(Arc::new(Self {
                market,
                lanes,
                wallet,
                ledger,
                changes,
                rail,
                config,
                services: Mutex::default(),
            }))
        };
        Ok(open.await?)
    }

    /// Closes every tunnel. Call it before exiting, or a host may keep them open for 100 s.
    pub async fn hang_up(&self) {
        self.lanes.hang_up().await;
    }

    pub(crate) fn network(&self) -> &Network {
        self.market.peer.network()
    }

    /// One of the network file's nodes, by its peer id.
    pub(crate) fn named_node(&self, id: &str) -> anyhow::Result<Contact> {
        let found =
            self.network().bootstrap_nodes().into_iter().find(|it| it.peer.to_string() == id);
        found.with_context(|| format!("the network file no longer names node {id}"))
    }

    /// The chain, for the operations that need one.
    pub fn chain(&self) -> anyhow::Result<&Chain> {
        self.network().require_chain()?;
        Ok(self.rail.sender()?.chain())
    }

    /// The balance that the wallet can deposit. With no chain, only a budget limits spending.
    pub(crate) async fn free(&self) -> anyhow::Result<Usdc> {
        Ok(self.rail.balance(self.wallet.address()).await?)
    }

    /// Until the lease has a token, its client can only create it.
    pub(crate) fn client_of(&self, Lease { channel, record, .. }: &Lease) -> LeaseClient {
        let contact =
            Contact { peer: record.provider.peer_id(), addresses: record.addresses.clone() };
        let client = LeaseClient::of_provider(&self.lanes, record.provider, contact);
        match record.token {
            Some(_) => client.at(&format!("/{}", channel.lease()), record.token.clone()),
            None => client.at(if record.is_volume { "/volume" } else { "" }, None),
        }
    }

    pub(crate) fn file(&self, id: LeaseId, kind: &str) -> anyhow::Result<PathBuf> {
        Ok(self.config.home.folder("buyer/leases")?.join(format!("{id}.{kind}")))
    }

    /// Takes the lock that its holder needs to open a lease, or to pay for it.
    pub(crate) fn lock_lease(&self, id: LeaseId) -> anyhow::Result<Option<Lock>> {
        Lock::take(&self.file(id, "log")?)
    }

    /// Lists the leases whose settlement is not final.
    pub async fn open_leases(&self) -> anyhow::Result<Vec<Lease>> {
        Ok(self.ledger.list(u64::MAX).await?)
    }

    /// The amount that the wallet must still deposit for open leases of a fixed length.
    pub(crate) async fn committed(&self) -> anyhow::Result<Usdc> {
        let owed = |Lease { channel, record: RentalRecord { plan, .. }, .. }: &Lease| {
            plan.most().saturating_sub(channel.authorized())
        };
        let is_live = |it: &&Lease| {
            let plan = &it.record.plan;
            let may_run = plan.passed_s(it.opened_at, clock::now())
                < plan.job_seconds + Terms::STARTUP_ALLOWANCE_S;
            plan.is_fixed
                && may_run
                && it.settled.is_none()
                && it.record.token.is_some()
                && it.channel.payer() == self.wallet.address()
        };
        Ok(self.open_leases().await?.iter().filter(is_live).map(owed).sum())
    }

    /// Writes a lease, and keeps what other processes have written since it was read.
    pub(crate) async fn store(&self, lease: &Lease) -> anyhow::Result<()> {
        Ok(self.ledger.merge(lease.clone(), RentalRecord::catch_up).await?)
    }

    /// Reads a lease from the ledger again, since another process may have changed it.
    pub(crate) async fn reload(&self, id: LeaseId) -> anyhow::Result<Lease> {
        self.ledger.get(id).await?.with_context(|| format!("lease {id} is not in the ledger"))
    }

    /// The addresses of a few nodes' HTTP gateways.
    pub async fn gateways(&self) -> anyhow::Result<Vec<url::Url>> {
        node_client::gateways(&self.market.peer).await
    }

    pub(crate) fn terms(&self, lease: &Lease) -> anyhow::Result<Signed<Terms>> {
        let terms = lease.record.terms.as_ref().context("the lease has no terms")?;
        Ok(terms.open(&self.network().id)?)
    }

    /// Finds the newest lease with this name, of this job or of this volume, or else the one whose id has this prefix.
    pub async fn find(&self, wanted: &str) -> anyhow::Result<Lease> {
        let mut leases: Vec<Lease> = self.ledger.list(0).await?;
        leases.retain(|lease| lease.record.token.is_some() || lease.settled.is_none());
        let newest =
            self.ledger.jobs::<serde::de::IgnoredAny>(JobFilter::Named(wanted)).await?.pop();
        // A volume's name counts unless a job of that name is open.
        let volume = self.config.volume(wanted)?.and_then(|it| it.lease);
        let is_open = |job: &String| {
            leases.iter().any(|it| it.record.job.as_ref() == Some(job) && it.settled.is_none())
        };
        if let Some(id) = volume.filter(|_| !newest.as_ref().is_some_and(|job| is_open(&job.id))) {
            return self.reload(id).await;
        }
        if let Some(job) = newest {
            leases.retain(|it| it.record.job.as_ref() == Some(&job.id));
            let none = format!(
                "job `{}` has had no lease\n  `gpumart jobs` shows its state",
                printable(wanted)
            );
            leases.sort_by_key(|it| it.settled.is_none() && it.record.receipt.is_none());
            return leases.pop().context(none);
        }
        if let Some(named) = leases
            .iter()
            .rfind(|it| it.record.name.as_deref() == Some(wanted) && !it.record.is_volume)
        {
            return Ok(named.clone());
        }
        let prefix = wanted.to_ascii_lowercase();
        leases.retain(|lease| lease.channel.lease().to_string().starts_with(&prefix));
        let missing = format!("you have no lease `{}`", printable(wanted));
        let found = leases.pop().filter(|_| !prefix.is_empty());
        let found = found.context(missing + "\n  `gpumart ps --all` lists them")?;
        ensure!(leases.is_empty(), "several leases' ids begin with `{wanted}`: type more of it");
        Ok(found)
    }
}
