//! Starting and stopping a provider.

mod premises;
mod sweep;

use std::{
    fs,
    path::PathBuf,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use anyhow::{Context, ensure};
use gpumart_node::{
    Home, Multiaddr, Network, Peer, Role, RoleLock, clock,
    faucet::{self, Drip},
    http::{self, Listener},
    keep_trading_revocations, raise_file_limit,
};
use gpumart_payments::{Chain, Ledger, Payee, Secret, Sender};
use gpumart_protocol::{
    Address, Evidence, Host, Identity, Job, Label, Offer, PeerKey, Right, Sales, Score, Usdc,
};
use tokio::{
    sync::oneshot,
    task::{JoinHandle, JoinSet, spawn_blocking},
};

use self::premises::Premises;
use crate::{
    Inventory, Kubernetes,
    announcer::Announcer,
    api,
    cluster::Survey,
    container::Containers,
    control::Control,
    cuda_check::Cuda,
    disk::Disk,
    gas::GasPolicy,
    job::{Hardware, JobFolder},
    lease::{KEEP_FILES_S, Leases, Record},
    listing::{self, Listing},
    machine::{Machine, Rail},
    monitor::Monitor,
    policy::Policy,
    prices::{PriceSource, Prices},
    quota::DAY_S,
    rack::{CudaCheck, Watch},
    stock::{HOST_NAME, MinCharge},
};

const WITHDRAWAL_PATIENCE: Duration = Duration::from_secs(1);
const ENGINE_CHECK_EVERY: Duration = Duration::from_secs(3);

/// What a daemon sells.
#[derive(Debug, Clone)]
pub enum Supply {
    /// Its own host's cards, with containers if they are to be offered.
    Cards(Inventory, Option<Containers>),
    /// A cluster's.
    Cluster(Kubernetes),
}

/// What an operator decides.
#[derive(Debug, Clone)]
pub struct Config {
    /// The cards to sell.
    pub supply: Supply,
    /// What to ask for them.
    pub prices: PriceSource,
    /// The least that a lease costs.
    pub min_charge: Usdc,
    /// How high that may go to cover a lease's gas.
    pub max_min_charge: Usdc,
    /// A whole card's scores, on the operator's word.
    pub scores: Vec<Score>,
    /// Two capitals.
    pub country: Option<Label>,
    /// Who is paid, if not the key that pays the gas.
    pub pay_to: Option<Address>,
    /// The most to pay for a unit of gas.
    pub max_fee_wei: u128,
    /// USDC for one ETH, by which gas is weighed against the minimum charge. Zero for test money.
    pub eth_price: Usdc,
    /// How often to claim what running leases have been metered.
    pub claim_every: Duration,
    /// Wallets that get no lease.
    pub refused_payers: Vec<Address>,
    /// When the host leaves the market, in Unix seconds.
    pub until: Option<u64>,
    /// Where to listen for libp2p.
    pub listen: Vec<Multiaddr>,
    /// The executable that calls [`worker::run`](crate::worker::run) when given `worker FOLDER
    /// [TASK]`, and [`inside::run`](crate::inside::run) when given `inside [TASK]`.
    pub worker: PathBuf,
}

/// A running provider.
pub struct Provider {
    leases: Arc<Leases<Machine>>,
    tasks: JoinSet<()>,
    announcing: JoinHandle<()>,
    withdraw: oneshot::Sender<()>,
    _watch: Option<Watch>,
    _lock: RoleLock,
}

impl Provider {
    /// Adopts the leases that were open, lists the host, and serves the lease API on libp2p, and
    /// on `http` too if there is one. `metrics` is a port for monitoring alone.
    pub async fn start(
        home: &Home,
        network: &Network,
        config: Config,
        (http, metrics): (Option<Listener>, Option<Listener>),
    ) -> anyhow::Result<Self> {
        let is_simulated =
            matches!(&config.supply, Supply::Cards(it, _) if it.evidence == Evidence::Simulated);
        ensure!(
            !is_simulated || network.allow_simulated,
            "network {} allows no simulated GPUs",
            network.id
        );
        network.members()?.map(|members| members.check_own(Right::Sell)).transpose()?;
        raise_file_limit();
        let (folder, lock) = home.claim("provider")?;
        let peer_key = Secret::load_or_create(&folder.join("identity.key"))?;
        let secret = Secret::load_or_create(&folder.join("wallet.key"))?;
        let identity = Identity::from_seed(peer_key.bytes());

        let (rail, prices) = (connect(network, &secret, &config).await?, config.prices.load()?);
        let disk = Arc::new(Disk::open(home.folder("provider/leases")?));
        let sold_mib = disk.balance().sold_mib();
        let Premises { stock, site, rack, cluster } =
            Premises::open(&config, identity.key(), &folder, &disk).await?;
        stock.send_modify(|stock| {
            stock.is_by_priority = network.is_chainless();
            stock.min_charge = MinCharge::fixed(config.min_charge);
        });
        let containers = site
            .cluster
            .as_ref()
            .map(|it| &it.containers)
            .or(site.containers.as_ref().map(|it| &it.chosen));
        let host = describe(&config, containers, config.pay_to.unwrap_or(secret.address()));
        let policy = Policy {
            any_registry: containers.is_some_and(|it| it.any_registry),
            images: containers.map(|chosen| chosen.images.clone()).unwrap_or_default(),
            refused_payers: config.refused_payers,
        };
        // Hosts may share a wallet, and must not accept each other's quotes or tokens.
        let (secret, own) = (secret.derive("host", identity.key().to_string().as_bytes()), secret);
        let world = Machine {
            payee: Payee::new(secret.clone(), host.pay_to, network.paid_on()?).with_key(own),
            ledger: Ledger::open(&folder.join("ledger.sqlite"), &network.id)?,
            folder: home.folder("provider/leases")?,
            disk,
            site: Arc::new(site),
            rack: rack.clone(),
            started: tokio::time::Instant::now(),
            secret,
            rail,
        };
        let leases = Arc::new(Leases {
            world,
            network: network.id.clone(),
            host: host.clone(),
            policy,
            identity: identity.clone(),
            stock,
            quotas: Default::default(),
            totals: Default::default(),
            live: Default::default(),
        });
        let today = leases.world.ledger.list::<Record>(clock::now() / DAY_S * DAY_S).await?;
        for entry in &today {
            leases.count(entry, &entry.record.terms.open(&network.id)?);
        }
        let mut tasks = JoinSet::new();
        if let Some(cluster) = cluster {
            let mut survey =
                Survey::start(cluster, leases.stock.clone(), identity.key(), config.scores);
            match survey.first().await {
                Err(error) if today.iter().any(|entry| entry.settled.is_none()) => {
                    tracing::warn!("starting only because leases are open: {error:#}");
                }
                first => first?,
            }
            tasks.spawn(survey.run());
        }
        let is_private = network.owner.is_some();
        reprice(&leases, &prices, is_private)?;
        let Config { max_fee_wei, eth_price, min_charge, max_min_charge, .. } = config;
        let gas = GasPolicy { max_fee_wei, eth_price, min_charge, max_min_charge };
        gas.check(&leases).await;
        leases.adopt().await?;
        sweep::restore(&leases).await;
        let folders = leases.world.folder.clone();
        // A job that keeps only its GPU busy is not idle.
        let on_busy = move |lease| _ = fs::write(JobFolder::of(&folders, lease).active(), ".");
        let check = cuda_check(leases.clone());
        let watch = spawn_blocking(|| rack.map(|rack| Watch::start(&rack, check, on_busy))).await?;

        let (peer, inbox) = Peer::start(network, &peer_key, Role::Provider, &config.listen).await?;
        let (router, listing) =
            (api::router(leases.clone()), Arc::new(Listing::new(peer.clone(), identity.key())));
        let monitor = Monitor { leases: leases.clone(), listing: listing.clone() };
        tasks.spawn(http::serve_streams(inbox.streams, router.clone()));
        tasks.spawn(keep_trading_revocations(peer));
        tasks.spawn(
            Control {
                leases: leases.clone(),
                folder,
                members: network.members()?,
                monitor: monitor.clone(),
            }
            .start()?,
        );
        tasks.spawn(watch_engine(leases.clone()));
        tasks.spawn(gas.watch(leases.clone()));
        tasks.spawn(keep_house(leases.clone(), config.claim_every, sold_mib));
        let own = leases.clone();
        tasks.spawn(async move { own.world.keep_refunding_unserved().await });
        let own = leases.clone();
        tasks.spawn(config.prices.watch(prices, move |prices| reprice(&own, prices, is_private)));
        if let Some(listener) = http {
            tasks.spawn(
                listener.of_provider(identity.key()).serve(router.merge(monitor.router(true))),
            );
        }
        if let Some(listener) = metrics {
            tasks.spawn(listener.open_to_all().serve(monitor.router(false)));
        }

        listing.learn_reach().await;
        let mut announcer =
            Announcer::new(listing.clone(), identity, host, leases.stock.subscribe());
        announcer.announce_due().await.context("cannot announce this host")?;
        let (first, (withdraw, withdrawn)) = (listing.sequence(), oneshot::channel());
        let announcing = tokio::spawn(async move {
            tokio::select! {
                () = announcer.run(inbox.events) => {}
                _ = withdrawn => {}
            }
            announcer.withdraw().await;
            let listing = announcer.listing;
            if listing.confirm(listing.sequence(), false, WITHDRAWAL_PATIENCE).await.is_err() {
                tracing::warn!("no node has the withdrawal, so the offers stay until they expire");
            }
        });
        let listed = listing.confirm(first, true, listing::PATIENCE).await;
        if let Err(error) = &listed {
            tracing::warn!("this host is not listed yet, and keeps trying: {error:#}");
        }
        listing.is_listed.store(listed.is_ok(), Ordering::Relaxed);
        tasks.spawn(async move { listing.watch().await });
        Ok(Self { leases, tasks, announcing, withdraw, _watch: watch, _lock: lock })
    }

    /// Its peer id.
    pub fn key(&self) -> PeerKey {
        self.leases.identity.key()
    }

    /// Who is paid.
    pub fn pay_to(&self) -> Address {
        self.leases.host.pay_to
    }

    /// What it says of its host.
    pub fn host(&self) -> Host {
        let mut host = self.leases.host.clone();
        host.runtimes.retain(|runtime| self.leases.stock.borrow().runs(runtime));
        host
    }

    /// What each host offers now: on demand, and otherwise.
    pub fn offers(&self) -> Vec<(Vec<Offer>, Sales)> {
        let stock = self.leases.stock.borrow();
        stock
            .hosts()
            .map(|host| stock.wares(host, clock::now()))
            .map(|it| (it.offers, it.sales))
            .collect()
    }

    /// Withdraws the offers and stops serving. Jobs go on, for the next start to adopt.
    pub async fn stop(mut self) {
        let _ = self.withdraw.send(());
        let _ = self.announcing.await;
        self.tasks.shutdown().await;
        match self.leases.unsettled() {
            0 => {}
            open => tracing::warn!("{open} leases are open: start again soon, to bill and settle"),
        }
    }
}

/// `None` on a network with no chain.
async fn connect(
    network: &Network,
    secret: &Secret,
    config: &Config,
) -> anyhow::Result<Option<Rail>> {
    if network.is_chainless() {
        return Ok(None);
    }
    let chain = Chain::connect(network.require_chain()?).await?;
    let sender = Sender::new(chain.clone(), secret).with_max_fee(config.max_fee_wei);
    if chain.gas_balance(sender.address()).await?.is_zero() {
        let drip = Drip { to: sender.address(), amount: Usdc::ZERO };
        faucet::ask(network, drip).await.context("this provider has no ETH to pay for gas")?;
    }
    Ok(Some(Rail { chain, sender }))
}

fn reprice(leases: &Leases<Machine>, prices: &Prices, is_private: bool) -> anyhow::Result<()> {
    if let Some(rule) = prices.quotas.iter().find(|rule| rule.needs_members() && !is_private) {
        anyhow::bail!(
            "the quota of {} needs a private network: here a buyer is a wallet, 0x…",
            rule.name()
        );
    }
    let mut remarks = Ok(Default::default());
    leases.stock.send_modify(|stock| remarks = stock.reprice(prices));
    remarks?.iter().for_each(|remark| tracing::warn!("in the prices: {remark}"));
    if std::mem::replace(&mut leases.quotas().rules, prices.quotas.clone()) != prices.quotas {
        prices.quotas.iter().for_each(|rule| tracing::info!("the quota of {rule}"));
        if prices.quotas.is_empty() {
            tracing::warn!("no quota holds any longer");
        }
    }
    Ok(())
}

async fn keep_house(leases: Arc<Leases<Machine>>, claim_every: Duration, sold_mib: u64) {
    let claim = async {
        loop {
            tokio::time::sleep(claim_every).await;
            if let Err(error) = leases.claim_metered().await {
                tracing::warn!("cannot claim for the running leases: {error:#}");
            }
        }
    };
    tokio::join!(claim, sweep::keep_checking(&leases, sold_mib));
}

/// Offers `wasm-cuda` only while CUDA starts in a confined worker.
fn cuda_check(leases: Arc<Leases<Machine>>) -> impl CudaCheck {
    move |card: &_, instance| {
        let found = leases.world.site.check_cuda(&Hardware::of_card(card, instance))?;
        if let Cuda::OnlyUnconfined(why) = &found {
            tracing::warn!("WASI jobs get no CUDA here, so `wasm-cuda` is not offered: {why}");
        }
        let lacks = matches!(found, Cuda::OnlyUnconfined(_));
        leases
            .stock
            .send_if_modified(|it| std::mem::replace(&mut it.lacks_wasm_cuda, lacks) != lacks);
        Ok(())
    }
}

/// Offers containers only while the engine answers, and the toolkit's spec fits the driver.
async fn watch_engine(leases: Arc<Leases<Machine>>) {
    let Machine { site, rack, .. } = &leases.world;
    let Some(setup) = &site.containers else { return };
    loop {
        tokio::time::sleep(ENGINE_CHECK_EVERY).await;
        let checked = setup.check(rack.as_ref()).await;
        if let (Ok(true), Some(rack)) = (&checked, rack) {
            tracing::info!("the driver has changed, so its spec is read and CUDA is tried again");
            rack.doubt_idle_cards();
        }
        leases.stock.send_if_modified(|stock| {
            match (std::mem::replace(&mut stock.is_engine_away, checked.is_err()), checked) {
                (false, Err(why)) => tracing::warn!("containers are not offered: {why:#}"),
                (true, Ok(_)) => tracing::info!("containers are offered again"),
                _ => return false,
            }
            true
        });
    }
}

fn describe(config: &Config, containers: Option<&Containers>, pay_to: Address) -> Host {
    let internet = containers.and_then(|chosen| chosen.internet.as_ref());
    let runtimes = match config.supply {
        Supply::Cluster(_) => vec![Job::CONTAINER, Job::KUBERNETES],
        Supply::Cards(..) => [Job::WASM, Job::WASM_CUDA]
            .into_iter()
            .chain(containers.map(|_| Job::CONTAINER))
            .collect(),
    };
    Host {
        name: Label::lossy(HOST_NAME),
        addresses: Vec::new(),
        relayed: false,
        arch: Label::lossy(std::env::consts::ARCH),
        driver: None,
        cuda: None,
        country: config.country.clone(),
        network_mbps: internet.and_then(|internet| internet.mbps),
        internet: internet.is_some(),
        runtimes: runtimes.into_iter().map(Label::lossy).collect(),
        available_until: config.until,
        keep_files_s: KEEP_FILES_S,
        min_charge: config.min_charge,
        pay_to,
    }
}
