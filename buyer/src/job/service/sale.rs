//! Sells a service's tokens, as `gpumart sell` would from the service's own address.

use anyhow::{Context, ensure};
use gpumart_jobfile::Sale;
use gpumart_jobs::JobState;
use gpumart_protocol::Label;
use gpumart_seller::GasPolicy;
use gpumart_tokens::{
    ModelServer, TokenizerFolder, Tokenizers,
    sell::{SellConfig, TokenSeller, open_wallet},
};
use tokio::time::sleep;

use super::{Service, TICK, read_api_key};
use crate::{
    buyer::Buyer,
    job::{JobRun, work::Work},
};

/// How many ticks pass before a seller that could not start is tried again.
const RETRY_TICKS: u32 = 5;
const MAX_CONCURRENCY: u32 = 4096;

/// What a version sells.
#[derive(PartialEq)]
struct Selling {
    model: Label,
    sale: Sale,
    quantization: Option<Label>,
    concurrency: u32,
}

impl Selling {
    fn of(work: &Work) -> anyhow::Result<Option<Self>> {
        let Some((sale, plan)) =
            work.spec.service.as_ref().and_then(|it| it.sell.clone()).zip(work.plan())
        else {
            return Ok(None);
        };
        let model = sale.model.clone().or(work
            .spec
            .selection
            .sized
            .as_ref()
            .map(|it| Label::lossy(&it.name)));
        let model = model.context("--sell needs the model's name: pass --sell-as NAME")?;
        ensure!(
            plan.rules.scaling.min > 0,
            "buyers do not wait for a replica to start, so --sell needs --replicas to be at least 1"
        );
        let quantization = work
            .spec
            .selection
            .model
            .as_ref()
            .and_then(|it| it.quantization.as_deref())
            .map(Label::lossy);
        let concurrency = plan.slots.saturating_mul(plan.rules.scaling.max).min(MAX_CONCURRENCY);
        Ok(Some(Self { model, sale, quantization, concurrency }))
    }

    fn tokenizer(&self) -> Option<TokenizerFolder> {
        self.sale.tokenizer.clone().map(|path| TokenizerFolder { model: None, path })
    }
}

/// Refuses a sale that could not begin, before any replica is paid for. It also fetches the tokenizer,
/// since the engine has none of the user's settings for the hub.
pub(super) async fn prepare(buyer: &Buyer, work: &Work) -> anyhow::Result<()> {
    let (Some(selling), home) = (Selling::of(work)?, &buyer.config.home) else { return Ok(()) };
    selling.sale.prices.validate()?;
    open_wallet(home, buyer.network(), GasPolicy::usual(buyer.network(), Default::default()))
        .await
        .context("cannot sell")?;
    Tokenizers::new(selling.tokenizer().as_slice(), home, buyer.network())?
        .of(&selling.model, false)
        .await?;
    Ok(())
}

impl JobRun<'_> {
    /// What to sell now, and the service's key.
    fn selling(&self) -> Option<(Selling, Option<String>)> {
        Some((Selling::of(&*self.current_version().ok()?).ok()??, read_api_key(&self.folder).ok()?))
    }

    async fn start_seller(
        &self,
        (selling, key): &(Selling, Option<String>),
    ) -> anyhow::Result<TokenSeller> {
        let address = self.journal.header().listen.context("it has no address")?;
        let (server, network) =
            (ModelServer::new(&address.to_string(), key.clone())?, self.buyer.network());
        let config = SellConfig {
            quantization: selling.quantization.clone(),
            concurrency: Some(selling.concurrency),
            tokenizer: selling.tokenizer(),
            ..SellConfig::new(server, selling.model.clone(), selling.sale.prices, network)
        };
        TokenSeller::start(&self.buyer.config.home, network, config).await
    }

    /// Sells from the time that a replica is ready, and returns once the service stops and its tabs are settled.
    pub(super) async fn keep_selling(&self, service: &Service) {
        let stopping = || self.journal.until(JobState::is_stopping);
        let say = |text: Option<String>| {
            if service.sale.replace(text.clone()) != text {
                text.into_iter().for_each(|it| self.events.say(format!("its tokens: {it}")));
            }
        };
        while !self.journal.read(JobState::is_stopping) {
            let (selling, mut ticks) = (self.selling(), 1);
            match &selling {
                None => say(None),
                Some(_) if !service.replicas.borrow().values().any(|it| it.is_listed) => {
                    say(Some("on sale once a replica is ready".into()))
                }
                Some(wanted) => {
                    let started = tokio::select! {
                        started = self.start_seller(wanted) => started,
                        _ = stopping() => return,
                    };
                    match started {
                        Ok(seller) => {
                            say(Some(format!(
                                "{} is on sale by {}",
                                seller.offer().model,
                                seller.key()
                            )));
                            while !self.journal.read(JobState::is_stopping)
                                && self.selling() == selling
                            {
                                let _ = tokio::time::timeout(TICK, stopping()).await;
                            }
                            seller.stop().await;
                            continue;
                        }
                        Err(error) => say(Some(format!("not on sale: {error:#}"))),
                    }
                    ticks = RETRY_TICKS;
                }
            }
            tokio::select! {
                () = sleep(TICK * ticks) => {}
                _ = stopping() => {}
            }
        }
    }
}
