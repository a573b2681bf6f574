//! Puts an OpenAI-style server on the market.
//!
//! The `api` reads and counts each call, has the seller's [`Tabs`] take its payment, and hands it to
//! a `relay`. Each `tab` has a `task`, which settles it. The `announcer` gossips the offer.

mod announcer;
mod api;
mod env;
mod presence;
mod relay;
mod tab;
mod tabs;
mod task;

use std::{fs, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use gpumart_net::{
    Home, Multiaddr, Network, Peer, Role, RoleLock, clock, raise_file_limit,
    revocations::keep_syncing_revocations,
};
use gpumart_payments::{Ledger, Payee, Rail, Secret, Statement};
use gpumart_protocol::{Address, Host, Identity, Label, PeerKey, Right, TokenOffer, TokenPrices};
use gpumart_seller::{
    GasPolicy, GasState, Visibility, connect,
    quota::{DAY_S, Rule},
};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use self::{announcer::Announcer, env::SystemEnv, relay::Backend};
pub use self::{
    tab::SoldTab,
    tabs::{OpenCall, Quote, TabTerms, Tabs},
    task::{Refusal, TabEnv},
};
pub use crate::wire::USUAL_IDLE_S;
use crate::{
    server::ModelServer,
    tokenizer::{TokenizerFolder, Tokenizers},
};

/// Each model that a home sells has a folder here.
const SELLERS: &str = "provider/sellers";
/// For a server that does not say.
const USUAL_CONTEXT: u64 = 4096;
const USUAL_CONCURRENCY: u32 = 16;
/// At a stop, calls get this long to end, and tabs then get this long to settle.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
const SETTLE_TIMEOUT: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(50);

/// A seller's settings. Each is the `gpumart sell` flag with the same name.
#[allow(missing_docs)]
pub struct SellConfig {
    pub server: ModelServer,
    pub model: Label,
    pub served_as: Option<String>,
    pub revision: Option<Label>,
    pub quantization: Option<Label>,
    pub context: Option<u64>,
    pub concurrency: Option<u32>,
    pub prices: TokenPrices,
    pub tokenizer: Option<TokenizerFolder>,
    pub simulated: bool,
    pub idle_s: u64,
    pub quotas: Vec<Rule>,
    pub gas: GasPolicy,
    pub country: Option<Label>,
    pub pay_to: Option<Address>,
    pub listen: Vec<Multiaddr>,
}

impl SellConfig {
    /// The settings of a seller that names only these.
    pub fn new(server: ModelServer, model: Label, prices: TokenPrices, network: &Network) -> Self {
        let (
            served_as,
            revision,
            quantization,
            context,
            concurrency,
            tokenizer,
            simulated,
            quotas,
            country,
            pay_to,
        ) = Default::default();
        let (gas, listen) =
            (GasPolicy::usual(network, Default::default()), network.default_listen(0));
        Self {
            server,
            model,
            served_as,
            revision,
            quantization,
            context,
            concurrency,
            prices,
            tokenizer,
            simulated,
            idle_s: USUAL_IDLE_S,
            quotas,
            gas,
            country,
            pay_to,
            listen,
        }
    }

    /// Asks the server what the settings leave open.
    async fn backend(&self, tokenizers: &Tokenizers) -> anyhow::Result<Backend> {
        let served = self.server.find(self.served_as.as_deref().unwrap_or(&self.model)).await;
        let served = served
            .with_context(|| format!("cannot sell from the server at {}", self.server.address()))?;
        if let Some((wanted, most)) = self.context.zip(served.context) {
            ensure!(wanted <= most, "--context is {wanted}, and the server has {most}");
        }
        let offer = TokenOffer {
            model: self.model.clone(),
            revision: self.revision.clone(),
            quantization: self.quantization.clone(),
            context: self.context.or(served.context).unwrap_or(USUAL_CONTEXT),
            prices: self.prices,
            concurrency: self
                .concurrency
                .or(served.slots.and_then(|it| it.try_into().ok()))
                .unwrap_or(USUAL_CONCURRENCY),
            free: 0,
            simulated: self.simulated,
        };
        offer.validate()?;
        let name = self
            .revision
            .iter()
            .fold(self.model.to_string(), |name, revision| format!("{name}@{revision}"));
        let counter = tokenizers.of(&name, self.simulated).await?;
        let allows_estimates = tokenizers.may_estimate || !counter.is_exact();
        Ok(Backend::new(
            self.server.clone(),
            offer,
            self.served_as.clone().unwrap_or(served.id),
            (counter, allows_estimates),
        ))
    }
}

/// A running seller of one model.
pub struct TokenSeller {
    announcer: Arc<Announcer>,
    stopping: CancellationToken,
    tasks: JoinSet<()>,
    _lock: RoleLock,
}

impl TokenSeller {
    /// Takes on the ledger's open tabs, and announces the offer.
    pub async fn start(home: &Home, network: &Network, config: SellConfig) -> anyhow::Result<Self> {
        ensure!(
            !config.simulated || network.allow_simulated,
            "network {} allows no stand-ins",
            network.id
        );
        let (wallet, rail) = open_wallet(home, network, config.gas).await?;
        Rule::check_network(&config.quotas, network.owner.is_some())?;
        raise_file_limit();
        let tokenizers = Tokenizers::new(config.tokenizer.as_slice(), home, network)?;
        let role = format!(
            "{SELLERS}/{}",
            &blake3::hash(config.model.to_lowercase().as_bytes()).to_hex()[..16]
        );
        let (folder, lock) = home.claim_as(&role, &format!("seller of {}", config.model))?;
        let peer_key = Secret::load_or_create(&folder.join("identity.key"))?;
        let (identity, pay_to) =
            (Identity::from_seed(peer_key.bytes()), config.pay_to.unwrap_or(wallet.address()));
        let env = SystemEnv {
            payee: Payee::new(
                wallet.derive("host", identity.key().to_string().as_bytes()),
                pay_to,
                network.paid_on()?,
            ),
            rail,
            ledger: Ledger::open(&folder.join("ledger.sqlite"), &network.id)?,
        };
        let (backend, stored) = (
            config.backend(&tokenizers).await,
            env.ledger.list(clock::now() / DAY_S * DAY_S).await?,
        );
        let SellConfig { model, prices, idle_s, quotas, gas, country, listen, .. } = config;
        let usual_gas = GasState { min_charge: gas.min_charge, paused: None };
        let tabs = Tabs::new(env, TabTerms { model, prices, idle_s }, usual_gas, quotas, stored);
        let backend = match backend {
            Ok(backend) => Arc::new(backend),
            // A seller whose server is gone for good is still owed for its tabs.
            Err(error) => {
                settle(&tabs, SETTLE_TIMEOUT).await;
                return Err(error);
            }
        };
        check_gas(gas, &tabs).await;

        let (peer, inbox) = Peer::start(network, &peer_key, Role::Provider, &listen).await?;
        let (mut tasks, stopping) = (JoinSet::new(), CancellationToken::new());
        tasks.spawn(inbox.streams.serve(api::router(
            tabs.clone(),
            backend.clone(),
            stopping.clone(),
        )));
        tasks.spawn(keep_syncing_revocations(peer.clone()));
        let host = Host {
            name: Label::lossy("tokens"),
            addresses: Vec::new(),
            relayed: false,
            arch: Label::lossy(std::env::consts::ARCH),
            driver: None,
            cuda: None,
            country,
            network_mbps: None,
            internet: false,
            runtimes: Vec::new(),
            available_until: None,
            keep_files_s: 0,
            min_charge: gas.min_charge,
            pay_to,
        };
        let announcer = Arc::new(Announcer {
            visibility: Visibility::new(peer, identity.key()),
            identity,
            host,
            tabs,
            backend,
        });
        announcer.visibility.learn_reach().await;
        announcer.announce().await.context("cannot announce this seller")?;
        let (first, own) = (announcer.visibility.sequence(), announcer.clone());
        tasks.spawn(async move {
            let gas = GasPolicy::watch(&own.tabs.env.rail, || check_gas(gas, &own.tabs));
            tokio::join!(own.run(inbox.events), own.watch_server(), gas);
        });
        announcer.visibility.await_listing(first).await;
        let own = announcer.clone();
        tasks.spawn(async move { own.visibility.watch().await });
        Ok(Self { announcer, stopping, tasks, _lock: lock })
    }

    /// Its peer id.
    pub fn key(&self) -> PeerKey {
        self.announcer.identity.key()
    }

    /// The address that is paid.
    pub fn pay_to(&self) -> Address {
        self.announcer.host.pay_to
    }

    /// What it offers.
    pub fn offer(&self) -> &TokenOffer {
        &self.announcer.backend.offer
    }

    /// Withdraws the offer, lets calls end, and settles its tabs.
    pub async fn stop(mut self) {
        let Announcer { tabs, visibility, .. } = &*self.announcer;
        tabs.close_all();
        let _ = self.announcer.announce().await;
        visibility.confirm_withdrawal().await;
        settle(tabs, DRAIN_TIMEOUT).await;
        self.stopping.cancel();
        match settle(tabs, SETTLE_TIMEOUT).await {
            0 => {}
            open => tracing::warn!(
                "{open} tabs are not settled: start again within six hours, to be paid for them"
            ),
        }
        let _ = tabs.env.ledger.sync().await;
        self.tasks.shutdown().await;
    }
}

/// Returns the key that all of a home's sellers pay gas with, if it may sell and can pay.
pub async fn open_wallet(
    home: &Home,
    network: &Network,
    gas: GasPolicy,
) -> anyhow::Result<(Secret, Rail)> {
    network.members()?.map(|members| members.check_own(Right::Sell)).transpose()?;
    let wallet = Secret::load_or_create(&home.folder("provider")?.join("wallet.key"))?;
    connect(network, &wallet, gas.max_fee_wei).await.map(|rail| (wallet, rail))
}

/// Closes every tab, and returns how many are not settled after a while.
async fn settle(tabs: &Tabs<SystemEnv>, limit: Duration) -> usize {
    tabs.close_all();
    let settled = async {
        while tabs.unsettled() > 0 {
            sleep(POLL).await;
        }
    };
    let _ = timeout(limit, settled).await;
    tabs.unsettled()
}

/// Returns whether ETH is running low.
async fn check_gas(policy: GasPolicy, tabs: &Tabs<SystemEnv>) -> Option<bool> {
    let old = Some(tabs.gas()).filter(|it| it.paused != Some(tabs::STOPPING))?;
    let (state, is_low) = policy.check(&tabs.env.rail, old, tabs.unsettled()).await?;
    tabs.set_gas(state);
    Some(is_low)
}

/// A statement for each tab that a home has settled, or `None` if it has never sold tokens.
pub async fn earnings(home: &Home, network: &Network) -> anyhow::Result<Option<Vec<Statement>>> {
    let (folder, mut statements) = (home.path().join(SELLERS), Vec::new());
    if !folder.exists() {
        return Ok(None);
    }
    for seller in
        fs::read_dir(&folder).with_context(|| format!("cannot read {}", folder.display()))?
    {
        let path = seller?.path().join("ledger.sqlite");
        if !path.exists() {
            continue;
        }
        let ledger = Ledger::open(&path, &network.id)?;
        let gas = ledger.gas().await?;
        for entry in ledger.list::<SoldTab>(0).await? {
            let (SoldTab { model, used, tenant, .. }, party) =
                (entry.record.clone(), entry.channel.payer().to_string());
            let gas_wei = gas.get(&entry.channel.lease()).copied().unwrap_or_default();
            statements.extend(
                entry
                    .tab_statement(party, tenant, (model, used))
                    .map(|it| Statement { gas_wei, ..it }),
            );
        }
    }
    Ok(Some(statements))
}
