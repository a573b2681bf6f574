//! Starting and stopping a provider.

mod sweep;

use std::{fs, mem, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use gpumart_guest::{file_cache::FileCache, internet::Internet};
use gpumart_net::{
    Home, Multiaddr, Network, Peer, Role, RoleLock, clock, raise_file_limit,
    revocations::keep_syncing_revocations, server::Listener,
};
use gpumart_payments::{Ledger, Payee, Secret};
use gpumart_protocol::{
    Address, Host, Identity, Label, MIB, Offer, PeerKey, Right, Sales, Score, Usdc, volume::Storage,
};
use gpumart_runtime::{
    RuntimeConfig,
    container::{AccessPolicy, Containers},
    job::JobFolder,
};
use gpumart_seller::{GasPolicy, Visibility, connect, quota::DAY_S};
use tokio::{
    sync::oneshot,
    task::{JoinHandle, JoinSet, spawn_blocking},
};

use crate::{
    allocator::{HOST_NAME, MinCharge},
    announcer::Announcer,
    api,
    devices::{OpenSupply, Supply, SupplyOwner},
    disk::Disk,
    gas,
    idle::IdleJobs,
    lease::{KEEP_FILES_S, LeaseRecord, Leases, Seller},
    operator::{Control, EnergyMeter, Monitor, Settings, Steering, Stored},
    prices::Prices,
    system_env::SystemEnv,
};

const HOLDINGS_CHECK_EVERY: Duration = Duration::from_secs(15);
const ENGINE_CHECK_EVERY: Duration = Duration::from_secs(3);

/// The operator's settings for a provider.
#[derive(Debug, Clone)]
pub struct Config {
    /// The cards to sell.
    pub supply: Supply,
    /// The prices, and the time to leave. The kept cards are those of `supply`.
    pub settings: Settings,
    /// The time to leave as the operator typed it, or nothing.
    pub until_flag: String,
    /// A file of prices and quotas. It overrules the settings, and is read again when it changes.
    pub price_file: Option<PathBuf>,
    /// A line for `sh`, to run on each whole card that has no lease.
    pub idle_job: Option<String>,
    /// A webhook that is told of faults, low gas and lost reachability.
    pub notify: Option<reqwest::Url>,
    /// The minimum charge for a lease, and how it follows gas.
    pub gas: GasPolicy,
    /// A whole card's benchmark scores, as the operator declares them.
    pub scores: Vec<Score>,
    /// The host's country code, as two capital letters.
    pub country: Option<Label>,
    /// The address that is paid. The default is the key that pays for gas.
    pub pay_to: Option<Address>,
    /// How often to claim the metered charges of running leases.
    pub claim_every: Duration,
    /// A lower limit on the cache of uploads than its share of the disk.
    pub file_cache_mib: Option<u64>,
    /// The price of a volume's GB for a day.
    pub storage_price: Usdc,
    /// The most that volumes may take in all, if not their usual share of the disk.
    pub storage_mib: Option<u64>,
    /// Wallets that are refused leases.
    pub refused_payers: Vec<Address>,
    /// Where to listen for libp2p.
    pub listen: Vec<Multiaddr>,
    /// The executable that calls [`gpumart_runtime::run`] when given `worker FOLDER
    /// [TASK]`, [`gpumart_guest::init::run`] when given `inside [TASK]`, and
    /// [`crate::supervise_idle_job`] when given `idle-job JOB`.
    pub worker: PathBuf,
}

/// A running provider.
pub struct Provider {
    leases: Arc<Leases<SystemEnv>>,
    tasks: JoinSet<()>,
    announcing: JoinHandle<()>,
    withdraw: oneshot::Sender<()>,

    _lock: RoleLock,
}

impl Provider {
    /// Adopts the open leases, announces the host, and serves the lease API on libp2p and on
    /// `http`, if given. `metrics` is a port for monitoring only.
    pub async fn start(
        home: &Home,
        network: &Network,
        mut config: Config,
        (http, metrics): (Option<Listener>, Option<Listener>),
    ) -> anyhow::Result<Self> {
        let (id, is_simulated) = (&network.id, config.supply.is_simulated());
        ensure!(!is_simulated || network.allow_simulated, "network {id} allows no simulated GPUs");
        network.members()?.map(|members| members.check_own(Right::Sell)).transpose()?;
        raise_file_limit();
        let (folder, lock) = home.claim("provider")?;
        let peer_key = Secret::load_or_create(&folder.join("identity.key"))?;
        let secret = Secret::load_or_create(&folder.join("wallet.key"))?;
        let identity = Identity::from_seed(peer_key.bytes());

        let rail = connect(network, &secret, config.gas.max_fee_wei).await?;
        let prices = Prices::load(config.price_file.as_deref())?;
        let flags = Settings { kept: config.supply.kept(), ..config.settings.clone() };
        let settings = Stored::open(&folder, flags, &config.until_flag)?;
        config.supply.keep_only(&settings.current.kept);
        let cache = FileCache::open(home.folder("provider/cache")?);
        let cache_bytes = config.file_cache_mib.map_or(u64::MAX, |it| it.saturating_mul(MIB));
        let disk = Arc::new(Disk::open(home.folder("provider/leases")?, cache, cache_bytes));
        let sold_mib = disk.balance().sold_mib();
        let ledger = Ledger::open(&folder.join("ledger.sqlite"), &network.id)?;
        let today = ledger.list::<LeaseRecord>(clock::now() / DAY_S * DAY_S).await?;
        let owner = SupplyOwner {
            provider: identity.key(),
            declared: &config.scores,
            worker: config.worker.clone(),
            folder: &folder,
            disk_mib: sold_mib,
            has_open_leases: today.iter().any(|entry| entry.settled.is_none()),
        };
        let OpenSupply { allocator, devices, runtimes } = config.supply.open(owner).await?;
        allocator.send_modify(|allocator| {
            allocator.is_by_priority = network.ranks_by_priority();
            allocator.selling.min_charge = MinCharge::fixed(config.gas.min_charge);
        });
        let containers = runtimes.runtimes().into_iter().find_map(|it| it.container_settings());
        let pay_to = config.pay_to.unwrap_or(secret.address());
        let host = describe(&config, &runtimes, containers, pay_to);
        let policy = AccessPolicy {
            any_registry: containers.is_some_and(|it| it.any_registry),
            images: containers.map(|chosen| chosen.images.clone()).unwrap_or_default(),
            refused_payers: config.refused_payers,
        };
        // Hosts may share a wallet, and must not accept each other's quotes or tokens.
        let (secret, own) = (secret.derive("host", identity.key().to_string().as_bytes()), secret);
        let internet = host.internet.then(|| Internet::new(host.network_mbps, false));
        let paths = (config.worker.clone(), folder.join("idle"));
        let env = SystemEnv {
            idle: IdleJobs::new(
                config.idle_job,
                identity.key(),
                paths,
                allocator.clone(),
                devices.clone(),
            ),
            internet: internet.transpose().context("cannot prepare for leases' downloads")?,
            payee: Payee::new(secret.clone(), host.pay_to, network.paid_on()?).with_key(own),
            ledger,
            folder: home.folder("provider/leases")?,
            disk,
            config: Arc::new(runtimes),
            devices,
            secret,
            rail,
        };
        let keeps_boxes = env.config.containers.is_some();
        let has_claims = env.config.cluster.as_ref().is_some_and(|it| it.storage_class.is_some());
        let storage_mib = config.storage_mib.unwrap_or(env.disk.balance().storage_mib());
        let seller = Seller {
            network: id.clone(),
            host: host.clone(),
            policy,
            identity: identity.clone(),
            storage_mib,
        };
        let leases = Leases::new(env, seller, allocator);
        for entry in &today {
            leases.accounts.count(entry, &entry.record.terms.open(&network.id)?, clock::now());
        }
        let mut tasks = JoinSet::new();
        let is_private = network.owner.is_some();
        let steering = Steering::start(
            leases.clone(),
            folder.clone(),
            is_private,
            (settings, prices.clone()),
        )?;
        gas::check(config.gas, &leases).await;
        leases.adopt().await?;
        sweep::restore(&leases).await;
        let storage = Storage { price_per_gb_day: config.storage_price, free_mib: 0, keeps_boxes };
        leases.allocator.send_modify(|it| {
            it.selling.storage = (storage_mib > 0 && (keeps_boxes || has_claims)).then_some(storage)
        });
        sweep::offer_storage(&leases);
        api::resume_snapshots(&leases).await;
        let folders = leases.env.folder.clone();
        // A job that keeps only its GPU busy is not idle.
        let on_busy = move |lease| _ = fs::write(JobFolder::of(&folders, lease).active(), ".");
        let SystemEnv { devices, config: runtimes, .. } = &leases.env;
        tasks.spawn(devices.clone().monitor(runtimes.clone(), Box::new(on_busy)).await?);

        let (peer, inbox) = Peer::start(network, &peer_key, Role::Provider, &config.listen).await?;
        let (router, visibility) =
            (api::router(leases.clone()), Arc::new(Visibility::new(peer.clone(), identity.key())));
        let monitor = Monitor { leases: leases.clone(), visibility: visibility.clone() };
        tasks.spawn(inbox.streams.serve(router.clone()));
        tasks.spawn(keep_syncing_revocations(peer));
        let members = network.members()?;
        let energy = EnergyMeter::open(folder.join("energy.json"));
        tasks.spawn(energy.clone().keep_reading(devices.clone()));
        let control = Control {
            leases: leases.clone(),
            steering: steering.clone(),
            members,
            monitor: monitor.clone(),
            energy,
            gas: config.gas,
        };
        tasks.spawn(control.start(&folder)?);
        tasks.spawn(leases.env.idle.clone().keep_running());
        tasks.spawn(watch_engine(leases.clone()));
        tasks.spawn(watch_holdings(leases.clone()));
        tasks.spawn(gas::watch(config.gas, leases.clone()));
        tasks.spawn(claim_and_sweep(leases.clone(), config.claim_every, sold_mib));
        let own = leases.clone();
        tasks.spawn(async move { own.env.keep_refunding_unserved().await });
        if let Some((path, own)) = config.price_file.zip(Some(steering.clone())) {
            tasks.spawn(prices.watch(path, move |prices| own.use_file(prices)));
        }
        if let Some(listener) = http {
            let router = router.merge(monitor.router(true));
            tasks.spawn(listener.of_provider(identity.key()).serve(router));
        }
        if let Some(listener) = metrics {
            tasks.spawn(listener.open_to_all().serve(monitor.router(false)));
        }

        visibility.learn_reach().await;
        steering.follow_market(&visibility.peer, false).await;
        let mut announcer =
            Announcer::new(visibility.clone(), identity, host, leases.allocator.subscribe());
        announcer.announce_due().await.context("cannot announce this host")?;
        let (first, (withdraw, withdrawn)) = (visibility.sequence(), oneshot::channel());
        let announcing = tokio::spawn(async move {
            tokio::select! {
                () = announcer.run(inbox.events) => {}
                _ = withdrawn => {}
            }
            announcer.withdraw().await;
            announcer.visibility.confirm_withdrawal().await;
        });
        visibility.await_listing(first).await;
        tasks.spawn(async move { visibility.watch().await });
        if let Some(url) = config.notify {
            tasks.spawn(monitor.clone().keep_notifying(reqwest::Client::builder().build()?, url));
        }
        tasks.spawn(steering.keep_following_market(monitor));
        Ok(Self { leases, tasks, announcing, withdraw, _lock: lock })
    }

    /// Its peer id.
    pub fn key(&self) -> PeerKey {
        self.leases.seller.identity.key()
    }

    /// The address that is paid.
    pub fn pay_to(&self) -> Address {
        self.leases.seller.host.pay_to
    }

    /// The host's description, with only the runtimes that are working.
    pub fn host(&self) -> Host {
        let mut host = self.leases.seller.host.clone();
        host.runtimes.retain(|runtime| self.leases.allocator.borrow().selling.runs(runtime));
        host
    }

    /// Each host's on-demand offers, with its spot and reserved ones.
    pub fn offers(&self) -> Vec<(Vec<Offer>, Sales)> {
        let allocator = self.leases.allocator.borrow();
        let hosts = allocator.pools.hosts().map(|host| allocator.host_offers(host, clock::now()));
        hosts.map(|it| (it.offers, it.sales)).collect()
    }

    /// Withdraws the offers and stops serving. Jobs keep running, and the next start adopts them.
    pub async fn stop(mut self) {
        let _ = self.withdraw.send(());
        let _ = self.announcing.await;
        self.tasks.shutdown().await;
        match self.leases.unsettled().len() {
            0 => {}
            open => tracing::warn!("{open} leases are open: start again soon, to bill and settle"),
        }
    }
}

async fn claim_and_sweep(leases: Arc<Leases<SystemEnv>>, claim_every: Duration, sold_mib: u64) {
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

/// Offers containers only while the engine answers, and the toolkit's spec fits the driver.
async fn watch_engine(leases: Arc<Leases<SystemEnv>>) {
    let SystemEnv { config, devices, .. } = &leases.env;
    let Some(docker) = &config.containers else { return };
    let check = async || {
        docker.ping().await?;
        if docker.is_toolkit_stale() {
            // The toolkit fails if all cards are in MIG mode and none has an instance.
            let own = devices.clone();
            let _slice = spawn_blocking(|| own.trial_slice()).await;
            docker.toolkit().await.context("the driver has changed")?;
            tracing::info!("the driver has changed, so its spec is read and CUDA is tried again");
            devices.recheck_idle_cards();
        }
        anyhow::Ok(())
    };
    loop {
        tokio::time::sleep(ENGINE_CHECK_EVERY).await;
        let checked = check().await;
        leases.allocator.send_if_modified(|allocator| {
            match (mem::replace(&mut allocator.selling.is_engine_down, checked.is_err()), checked) {
                (false, Err(why)) => tracing::warn!("containers are not offered: {why:#}"),
                (true, Ok(_)) => tracing::info!("containers are offered again"),
                _ => return false,
            }
            true
        });
    }
}

/// Looks again whenever a lease comes or goes, so that the offers that follow it list what it brought.
async fn watch_holdings(leases: Arc<Leases<SystemEnv>>) {
    let (Some(docker), mut changes) = (&leases.env.config.containers, leases.allocator.subscribe())
    else {
        return;
    };
    loop {
        let now = docker.holdings();
        leases.allocator.send_if_modified(|it| {
            mem::replace(&mut it.selling.holdings, now) != it.selling.holdings
        });
        changes.mark_unchanged();
        let _ = tokio::time::timeout(HOLDINGS_CHECK_EVERY, changes.changed()).await;
    }
}

fn describe(
    config: &Config,
    runtimes: &RuntimeConfig,
    containers: Option<&Containers>,
    pay_to: Address,
) -> Host {
    let internet = containers.and_then(|chosen| chosen.internet.as_ref());
    let names = runtimes.runtimes().into_iter().flat_map(|it| it.names());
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
        runtimes: names.map(|it| Label::lossy(it)).collect(),
        available_until: None,
        keep_files_s: KEEP_FILES_S,
        min_charge: config.gas.min_charge,
        pay_to,
    }
}
