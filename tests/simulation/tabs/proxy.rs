//! A proxy with several clients, and the engine that settles what it leaves.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, future::join_all};
use gpumart_payments::{Channel, OnChainState, Withdrawal, sample};
use gpumart_protocol::{Identity, Label, LeaseId, Usage, Usdc};
use gpumart_seller::SendFuture;
use gpumart_tokens::{
    CallError,
    buy::{self, SellerTerms, TabEntry, TabPayer, TabPayerEnv},
};

use super::{
    Spender, rules,
    seller::{self, Sent},
};
use crate::{
    chain::Call,
    world::{Bug, Process, Sim},
};

static SELLER: std::sync::LazyLock<gpumart_protocol::PeerKey> =
    std::sync::LazyLock::new(|| Identity::from_seed(&[1; 32]).key());

struct Env {
    sim: Sim,
    process: Process,
}

impl TabPayerEnv for Env {
    type Lock = ();

    fn now(&self) -> u64 {
        self.sim.chain_now()
    }

    async fn sleep(&self, time: Duration) {
        self.sim.sleep(time).await;
    }

    fn spawn(&self, task: impl SendFuture<()> + 'static) {
        drop(self.process.spawn(&self.sim, task));
    }

    fn lock(&self, _: LeaseId) -> anyhow::Result<Option<()>> {
        Ok(Some(()))
    }

    async fn write(&self, tab: &TabEntry) -> anyhow::Result<()> {
        if self.sim.has(Bug::BuyerSignsBeforeWriting) && self.sim.one_in(4) {
            return Ok(());
        }
        self.sim.sleep_ms(self.sim.between(0, 5)).await;
        let write = |state: &mut crate::world::State| {
            _ = state.tabs.bought.insert(tab.channel.lease(), tab.clone())
        };
        self.sim.write("proxy", || self.process.crash(), write).await
    }

    async fn funds(&self) -> anyhow::Result<(Usdc, u64)> {
        self.sim.rpc().await?;
        Ok((Usdc::from_micros(8_000_000), self.now()))
    }

    async fn holdings(&self, tab: &TabEntry) -> anyhow::Result<OnChainState> {
        Ok(self.sim.holdings(&tab.channel).await?)
    }

    async fn close(&self, tab: &TabEntry) -> anyhow::Result<Usdc> {
        let stated =
            seller::close(&self.sim, tab.record.name, tab.channel.lease(), tab.record.used).await;
        stated.ok_or_else(|| anyhow::anyhow!("it does not answer"))
    }

    async fn withdraw(&self, channel: &Channel) -> anyhow::Result<()> {
        let step = channel.withdrawal(&self.sim.holdings(channel).await?);
        if let Some(step) = step.filter(|it| !matches!(it, Withdrawal::WaitUntil(_))) {
            self.sim.truth(channel.lease(), |it| it.was_withdrawn = true);
            self.sim.send(channel.id(), Call::Withdraw(step)).await?;
            self.sim.note("deposit withdrawn");
        }
        Ok(())
    }
}

pub(super) async fn live(sim: Sim) {
    let budget = sim
        .charge(Usage { input: 0, cached: 0, output: sim.between(300, 12_000) })
        .max(Usdc::from_micros(sim.between(0, 30_000)));
    let number = sim.tabs(|it| {
        it.proxies.push(Spender { budget, ..Spender::default() });
        it.proxies.len() - 1
    });
    let process = Process::default();
    let payer = TabPayer::new(
        Env { sim: sim.clone(), process: process.clone() },
        budget,
        Default::default(),
        &[],
    );
    let running = process.spawn(&sim, run(sim.clone(), payer, number));
    if sim.mishap(4) {
        futures::future::select(Box::pin(running), Box::pin(sim.sleep_ms(sim.between(0, 30_000))))
            .await;
        sim.note("proxy killed");
    } else {
        running.await;
    }
    process.crash();

    // The next command starts the engine.
    loop {
        sim.sleep_ms(sim.between(0, 60_000)).await;
        let left = sim.tabs(|world| {
            let own = world.bought.iter().filter(|it| world.truths[it.0].proxy == Some(number));
            Vec::from_iter(own.map(|it| it.1.clone()).filter(|it| !it.is_final()))
        });
        let env = Env { sim: sim.clone(), process: Process::default() };
        let settling = env.process.clone().spawn(&sim, async move {
            _ = join_all(left.into_iter().map(|it| settle(&env, it))).await
        });
        if settling.await.is_some() {
            return;
        }
    }
}

async fn settle(env: &Env, mut tab: TabEntry) {
    for step in 0.. {
        let _ = buy::advance(env, &mut tab).await;
        if tab.is_final() {
            return;
        }
        env.sleep(buy::pause(&tab, step)).await;
    }
}

async fn run(sim: Sim, payer: Arc<TabPayer<Env>>, number: usize) {
    let (prices, min_charge) = sim.tabs(|it| (it.prices, it.min_charge));
    let terms = SellerTerms {
        provider: *SELLER,
        addresses: Vec::new(),
        model: Label::lossy("m"),
        prices,
        min_charge,
    };
    let checked = std::sync::atomic::AtomicU64::default();
    let client = async |calls| {
        for _ in 0..calls {
            sim.think().await;
            let has_seen = checked.load(std::sync::atomic::Ordering::Relaxed);
            match call(&sim, &payer, &terms, number).await {
                Ok(tokens) => {
                    sim.require(has_seen < 2000 || !sim.tabs(|it| it.cheats), || {
                        "a seller that inflates still gets calls".into()
                    });
                    checked.fetch_add(tokens, std::sync::atomic::Ordering::Relaxed);
                }
                Err(error) if error.is_spent() => sim.note("budget spent"),
                Err(_) => {}
            }
        }
    };
    join_all((0..sim.between(1, 5)).map(|_| client(sim.between(1, 8)))).await;
    if !sim.one_in(8) {
        payer.close_all();
    }
    for _ in 0..sim.between(0, 40) {
        sim.sleep_ms(3000).await;
    }
    if let Some(why) = payer.accusation(*SELLER) {
        sim.require(sim.tabs(|it| it.cheats), || format!("an honest seller was accused: {why}"));
        sim.note("inflater left");
    }
}

/// Returns the tokens of its answer, if it got a bill for them.
async fn call(
    sim: &Sim,
    payer: &Arc<TabPayer<Env>>,
    terms: &SellerTerms,
    number: usize,
) -> Result<u64, CallError> {
    let ceiling = sim.random_ceiling();
    let quote = |amount| async move {
        let name = sim.random_name();
        let quote = seller::quote(sim, name, ceiling)
            .await
            .ok_or_else(|| CallError::unavailable("unreachable", ""))?;
        sim.require(quote.amount == amount, || "a first quote differs from its offer".into());
        if sim.tabs(|it| it.truths.values().any(|it| it.proxy == Some(number))) {
            sim.note("tab followed by another");
        }
        Ok((name, sim.new_channel(quote.nonce, Some(number))))
    };
    let most = sim.charge(ceiling);
    sim.tabs(|world| {
        let own = &mut world.proxies[number];
        own.in_flight = own.in_flight.saturating_add(most);
        own.most_in_flight = own.most_in_flight.max(own.in_flight);
    });
    let end = || {
        sim.tabs(|it| {
            it.proxies[number].in_flight = it.proxies[number].in_flight.saturating_sub(most)
        })
    };
    let mut paid = payer.reserve(terms, ceiling, quote).await.inspect_err(|_| end())?;
    rules::when_a_payment_leaves(sim, paid.channel.lease(), &paid.promise);

    let (mut stream, mut counted) = (
        seller::call(
            sim,
            paid.name,
            sample::verified_payment(&paid.channel, &paid.promise),
            ceiling,
        ),
        Usage::default(),
    );
    paid.cut_at(counted);
    while let Some(sent) = stream.next().await {
        match sent {
            Sent::Acknowledged(_) => paid.note_funded(),
            Sent::Tokens(all) => {
                counted = all;
                paid.cut_at(counted);
            }
            Sent::Refused(is_about_payment) => {
                paid.refuse(is_about_payment);
                end();
                break;
            }
            Sent::Bill(billed) => {
                paid.bill(billed, if sim.has(Bug::BillIsNotChecked) { billed } else { counted });
                end();
                return Ok(counted.output);
            }
        }
    }
    Ok(0)
}
