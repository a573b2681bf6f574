//! Finds token offers, and starts a proxy that buys from them.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use gpumart_jobs::{Error, ErrorKind};
use gpumart_market::{Demand, TokenDemand, TokenListing};
use gpumart_net::{clock, node_client};
use gpumart_protocol::{Label, PeerKey, Usdc};
use gpumart_tokens::{
    TokenizerFolder, Tokenizers,
    buy::{Proxy, ProxyLimits, TabPayer},
};

use crate::{
    buyer::{Buyer, MarketClient},
    config::Config,
    selection::place_conditions,
    tabs::TabEnv,
    trust,
};

/// How long a seller that has inflated a bill is avoided.
const ACCUSATION_LIFETIME_S: u64 = 7 * 24 * 3600;

/// The token offers that a buyer accepts. Each field is the flag with the same name.
#[derive(Debug, Clone, Default)]
#[allow(missing_docs)]
pub struct TokenSelection {
    pub max_price: Option<Usdc>,
    pub quantization: Vec<String>,
    pub context: Option<u64>,
    pub country: Vec<String>,
    pub region: Option<String>,
    pub verified: bool,
    pub trust: Vec<PeerKey>,
}

impl TokenSelection {
    fn demand(&self, config: &Config) -> anyhow::Result<TokenDemand> {
        let read = || {
            let mut conditions = place_conditions(&self.country, self.region.as_deref())?;
            conditions.extend(self.verified.then(|| "verified=true".into()));
            anyhow::Ok(TokenDemand::with_query(&conditions.join(" "))?)
        };
        let mut demand = read().map_err(|why| ErrorKind::InvalidSpec.because(why))?;
        let mut trusting = Demand { trust: self.trust.clone(), ..Demand::default() };
        trust::add_own(&mut trusting, &config.home)?;
        (demand.trust, demand.max_price) = (trusting.trust, self.max_price);
        (demand.quantizations, demand.context) =
            (self.quantization.clone(), self.context.unwrap_or(0));
        Ok(demand)
    }

    /// The offers of one model or of all, best first.
    pub async fn offers(
        &self,
        config: &Config,
        model: Option<&str>,
    ) -> Result<Vec<TokenListing>, Error> {
        let (mut demand, market) =
            (self.demand(config)?, MarketClient::join(&config.network).await?);
        demand.model = model.map(|it| it.trim().into());
        Ok(node_client::token_offers(&market.peer, &demand, node_client::MAX_OFFERS).await?)
    }
}

/// A proxy's settings. Each field is the flag with the same name.
#[derive(Debug, Clone, Default)]
#[allow(missing_docs)]
pub struct ProxySpec {
    pub budget: Usdc,
    pub labels: BTreeMap<Label, Label>,
    pub selection: TokenSelection,
    pub max_latency: Option<Duration>,
    pub tokenizer: Vec<TokenizerFolder>,
}

/// An OpenAI endpoint that buys with a [`Buyer`]'s wallet.
pub type TokenProxy = Arc<Proxy<TabEnv>>;

impl Buyer {
    /// Makes a proxy. End it with [`Self::stop_proxy`], or its tabs are settled only once they are idle.
    pub async fn proxy(self: &Arc<Self>, spec: ProxySpec) -> Result<TokenProxy, Error> {
        let limits = ProxyLimits {
            demand: spec.selection.demand(&self.config)?,
            max_latency: spec.max_latency,
        };
        let (tokenizers, env) = (
            Tokenizers::new(&spec.tokenizer, &self.config.home, self.network())?,
            TabEnv::open(self)?,
        );
        let earlier = env
            .ledger
            .list(clock::now() - ACCUSATION_LIFETIME_S)
            .await
            .map_err(anyhow::Error::from)?;
        let payer = TabPayer::new(env, spec.budget, spec.labels, &earlier);
        Ok(Proxy::new(payer, self.wallet.clone(), self.market.peer.clone(), limits, tokenizers))
    }

    /// Settles a proxy's tabs. Returns how many take too long, which are left to the engine.
    pub async fn stop_proxy(&self, proxy: &TokenProxy) -> Result<usize, Error> {
        let unsettled = proxy.stop().await;
        self.revive_engine().await?;
        Ok(unsettled)
    }
}
