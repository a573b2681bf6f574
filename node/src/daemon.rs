//! A node: it checks and forwards gossip, keeps the book, and serves it.

use std::{
    num::NonZeroU32,
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
    time::Duration,
};

use axum::{Router, middleware::from_fn_with_state};
use gpumart_market::BookError;
use gpumart_net::{
    Home, Network, Peer, Role, RoleLock, Topic,
    clock::now,
    raise_file_limit, revocations,
    server::{
        self,
        limit::{self, RateLimit},
    },
};
use gpumart_payments::{Chain, Secret, Sender};
use gpumart_protocol::{Address, Identity};
use libp2p::{Multiaddr, PeerId, multiaddr::Protocol};
use tokio::{
    sync::{mpsc, watch},
    task::{JoinSet, spawn_blocking},
    time::{sleep, timeout},
};

use crate::{
    api, bids,
    explorer::{self, Explorer},
    gateway::{self, Gateway, Services},
    intake,
    keeper::{DEFAULT_MAX_KEPT, Keeper},
    nodes, probe,
    store::Store,
    sync::{Reconciler, Summaries},
    tokens, verdicts, withdrawals,
};

const TIDY_EVERY: Duration = Duration::from_secs(10);
/// How long a starting node waits for another's book, before it serves what it has.
const FIRST_BOOK_TIMEOUT: Duration = Duration::from_secs(10);
/// The most newly connected nodes that can wait for reconciliation.
const MAX_NEW_NODES: usize = 64;

/// A node's counters.
#[derive(Debug, Clone, Copy)]
pub struct Counts {
    /// The hosts in its book.
    pub hosts: usize,
    /// The gossip messages that it has received or published, counting duplicates.
    pub gossip_copies: u64,
    /// The body bytes of its own reconciliation requests, and of their answers.
    pub reconciled_bytes: u64,
}

/// What a node does for others, besides serving the book.
#[derive(Debug, Clone, Copy)]
pub struct NodeOptions {
    /// Whether it relays connections for providers that cannot be dialed.
    pub relays: bool,
    /// The most leases that it pays for while their buyers are away.
    pub max_kept: usize,
}

impl Default for NodeOptions {
    fn default() -> Self {
        Self { relays: true, max_kept: DEFAULT_MAX_KEPT }
    }
}

/// A running node. It stops when this is dropped.
pub struct Node {
    peer: Peer,
    store: Arc<Store>,
    explorer: Arc<Explorer>,
    has_book: watch::Receiver<bool>,
    gateway: Arc<OnceLock<url::Url>>,
    gateway_routes: Router,
    tasks: JoinSet<()>,
    _lock: RoleLock,
}

impl Node {
    /// Joins `network`, and returns once another node's book has been fetched, if one answers.
    pub async fn start(
        home: &Home,
        network: &Network,
        listen: &[Multiaddr],
        NodeOptions { relays, max_kept }: NodeOptions,
    ) -> anyhow::Result<Self> {
        raise_file_limit();
        let (folder, lock) = home.claim("node")?;
        let key = Secret::load_or_create(&folder.join("identity.key"))?;
        let store = Arc::new(Store::open(&folder.join("book"), network)?);
        let (peer, inbox) = Peer::start(network, &key, Role::Node { relays }, listen).await?;

        let caller = Peer::sibling(&network.without_address_book(), false).await?;

        let (mut tasks, gateway) = (JoinSet::new(), Arc::<OnceLock<_>>::default());
        let summaries = Summaries::new(store.clone());
        let (connected, newcomers) = mpsc::channel(MAX_NEW_NODES);
        let mut among_peers = gateway::location_router(gateway.clone()).merge(summaries.router());
        let forwarder = Gateway::new(peer.clone(), store.clone());
        let services = Services::open(forwarder.clone(), folder.join("services"))?;
        let gateway_routes = gateway::router(forwarder).merge(services.router());
        among_peers = among_peers.merge(services.owners_router());
        let chain = network.chain.clone().map(Chain::new).transpose()?;
        if let Some(chain) = chain.clone() {
            among_peers =
                among_peers.merge(withdrawals::router(Sender::new(chain, &gas_key(home)?)));
        }
        if let Ok(spec) = network.paid_on() {
            let keeper =
                Keeper::start(&folder, &peer, store.clone(), spec, chain, max_kept).await?;
            among_peers = among_peers.merge(keeper.router());
        }
        let explorer = Explorer::new(peer.clone(), store.clone());
        tasks.spawn(explorer.clone().keep_counting());
        tasks.spawn(inbox.streams.serve(routes(&peer, &store, &explorer).merge(among_peers)));
        tasks.spawn(intake::keep_checking(peer.clone(), store.clone(), inbox.events, connected));
        tasks.spawn(probe::keep_probing(caller, store.clone()));
        tasks.spawn(bids::keep_clearing(store.clone()));
        tasks.spawn(revocations::keep_syncing_revocations(peer.clone()));
        tasks.spawn(keep_tidy(store.clone()));
        let (fetched, mut has_book) = watch::channel(peer.address_book().is_empty());
        tasks.spawn(Reconciler::new(peer.clone(), summaries).run(newcomers, fetched));

        if timeout(FIRST_BOOK_TIMEOUT, has_book.wait_for(|has| *has)).await.is_err() {
            tracing::warn!("no other node has sent its book yet; still dialing them");
        }
        Ok(Self { peer, store, explorer, has_book, gateway, gateway_routes, tasks, _lock: lock })
    }

    /// The id that the node of this home has, or will have.
    pub fn id_of(home: &Home) -> anyhow::Result<PeerId> {
        let key = Secret::load_or_create(&home.folder("node")?.join("identity.key"))?;
        Ok(Identity::from_seed(key.bytes()).key().peer_id())
    }

    /// The address whose ETH, if it has any, pays for buyers' withdrawals.
    pub fn gas_address(home: &Home) -> anyhow::Result<Address> {
        Ok(gas_key(home)?.address())
    }

    /// Its id.
    pub fn peer_id(&self) -> PeerId {
        self.peer.id()
    }

    /// Its addresses, as a network file lists them.
    pub fn addresses(&self) -> Vec<Multiaddr> {
        let named = |address: Multiaddr| address.with(Protocol::P2p(self.peer.id()));
        self.peer.addresses().into_iter().map(named).collect()
    }

    /// Its counts so far.
    pub fn counts(&self) -> Counts {
        Counts {
            hosts: self.store.book().host_count(),
            gossip_copies: self.peer.gossip_copies(),
            reconciled_bytes: self.store.reconciled_bytes.load(Relaxed),
        }
    }

    /// Checks and stores an announcement as if it had been gossiped, but does not forward it.
    pub fn take(&self, announcement: &[u8]) -> Result<(), BookError> {
        self.store.take(Topic::Announcements, announcement, None, now())
    }

    /// Serves its API on TCP too, with the page, the gateway and `more` routes beside it. `rate` is
    /// how many requests a second one address may make.
    pub fn serve(&mut self, listener: server::Listener, more: Router, rate: Option<NonZeroU32>) {
        self.gateway.get_or_init(|| listener.public_url.as_ref().unwrap_or(&listener.url).clone());
        let gateway = self.gateway_routes.clone();
        let api = explorer::for_any_origin(routes(&self.peer, &self.store, &self.explorer));
        let mut all =
            api.merge(gateway).merge(more).merge(self.explorer.tcp_router(self.has_book.clone()));
        if let Some(rate) = rate {
            all = all.layer(from_fn_with_state(RateLimit::new(rate), limit::check));
        }
        self.tasks.spawn(listener.serve(all));
    }

    /// Stops, and writes the book to disk.
    pub async fn stop(mut self) {
        self.tasks.shutdown().await;
        self.store.tidy(now());
    }
}

fn gas_key(home: &Home) -> anyhow::Result<Secret> {
    Ok(Secret::load_or_create(&home.folder("node")?.join("wallet.key"))?)
}

/// The routes that are served both on libp2p and on TCP.
fn routes(peer: &Peer, store: &Arc<Store>, explorer: &Arc<Explorer>) -> Router {
    let carried = [verdicts::router, bids::router].map(|it| it(peer.clone(), store.clone()));
    carried
        .into_iter()
        .chain(peer.members().cloned().map(revocations::router))
        .fold(api::router(store.clone()), Router::merge)
        .merge(tokens::router(store.clone()))
        .merge(nodes::router(peer.clone()))
        .merge(explorer.router())
}

async fn keep_tidy(store: Arc<Store>) {
    loop {
        sleep(TIDY_EVERY).await;
        let store = store.clone();
        let _ = spawn_blocking(move || store.tidy(now())).await;
    }
}
