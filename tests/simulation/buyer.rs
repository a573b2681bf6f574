//! A buyer's surroundings, the network to its provider, and what its user does after a crash.

use std::{future::pending, pin::pin, sync::Arc, time::Duration};

use alloy::primitives::keccak256;
use anyhow::{Context, anyhow, bail};
use futures::future::select;
use gpumart_buyer::{
    simulation as payer,
    simulation::{Lease, RentalRecord, WalletEnv},
};
use gpumart_net::{
    http::ApiError,
    payer::{PayerEnv, until_ended},
};
use gpumart_payments::{
    Channel, LedgerEntry, OnChainState, PaidResponse, PaymentPlan, Transfer, UnsignedPayment,
    Withdrawal, sample,
};
use gpumart_protocol::{
    B256, Job, Label, OfferId, RequestedLimits, Usdc, Wasm,
    api::{CreateLease, LeaseState, LeaseStatus},
};
use gpumart_provider::simulation::{self, Leases, PayError};

use crate::{
    chain::Call,
    host::{self, Daemon},
    order::Order,
    rules,
    world::{Bug, CALM_MS, EPOCH, Process, Sim},
};

/// What a buyer has on disk, and what it asked for.
#[derive(Default)]
pub(crate) struct Books {
    pub(crate) lease: Option<Lease>,
    pub(crate) order: Order,
    /// Whether it has asked to end the hold.
    pub(crate) has_uploaded: bool,
}

#[derive(Clone)]
struct Buyer {
    sim: Sim,
    number: u8,
    process: Process,
    offer: OfferId,
    order: Order,
    plan: PaymentPlan,
    skew_s: u64,
}

/// One buyer's life: `run`, then after each crash `attach`, `down` or nothing, and at last `reclaim`.
pub(crate) async fn live(sim: Sim, number: u8) {
    sim.sleep_ms(sim.between(1, 60_000)).await;
    let daemon = sim.state().host.daemon.clone();
    let mut offers = daemon.map(|(leases, ..)| leases.offers()).unwrap_or_default();
    if sim.is_varied && !offers.is_empty() {
        offers.truncate(sim.between(1, offers.len() as u64) as usize);
    }
    let Some(offer) = offers.pop() else { return };
    // Long enough for another buyer to take the last card.
    sim.sleep_ms(sim.between(1, 20_000)).await;
    let order = Order::draw(&sim, &offer);
    let tariff = order.tariff();
    let budget = tariff.charge(if sim.one_in(4) { sim.between(1, 200) } else { 5000 });
    let prepay_s = if sim.one_in(10) { tariff.seconds_for(budget).min(300) } else { 0 };
    let plan = match order.reserve {
        Some(window) => PaymentPlan::reserve(tariff, tariff.charge(5000), window),
        None => {
            PaymentPlan::new(tariff, budget, sim.one_in(4).then(|| sim.between(1, 200)), prepay_s)
        }
    };
    let buyer = Buyer {
        number,
        process: Process::default(),
        offer: offer.id,
        order: order.clone(),
        plan: plan.unwrap(),
        skew_s: sim.between(0, 60),
        sim: sim.clone(),
    };
    sim.state().buyers.insert(number, Books { order, ..Books::default() });

    let mut ended = buyer.command(Buyer::run).await;
    while !ended && buyer.stored().is_some() && sim.now_ms() < CALM_MS && !sim.one_in(4) {
        sim.sleep_ms(sim.between(0, 40_000)).await;
        ended = if sim.one_in(4) {
            buyer.command(Buyer::down).await
        } else {
            buyer.command(Buyer::attach).await
        };
    }
    sim.sleep_ms(CALM_MS.saturating_sub(sim.now_ms())).await;
    while buyer.stored().is_some_and(|lease| !lease.is_final()) {
        sim.sleep_ms(100_000).await;
        buyer.command(Buyer::reclaim).await;
    }
}

impl Buyer {
    /// Runs a command in a process of its own, which may be killed, and says whether it succeeded.
    async fn command<F: Future<Output = anyhow::Result<()>> + Send + 'static>(
        &self,
        command: impl FnOnce(Self) -> F,
    ) -> bool {
        let (process, sim) = (Process::default(), self.sim.clone());
        let done =
            process.spawn(&self.sim, command(Self { process: process.clone(), ..self.clone() }));
        if sim.mishap(2) {
            self.sim.spawn(async move {
                sim.sleep_ms(sim.between(0, 60_000)).await;
                process.crash();
            });
        }
        let done = done.await;
        self.sim.tell(|| format!("buyer {}'s command: {done:?}", self.number));
        matches!(done, Some(Ok(())))
    }

    fn stored(&self) -> Option<Lease> {
        self.sim.state().buyers[&self.number].lease.clone()
    }

    async fn run(self) -> anyhow::Result<()> {
        let record = RentalRecord {
            opened_uptime_s: None,
            answer_ms: 0,
            name: None,
            job: None,
            labels: Default::default(),
            provider: gpumart_protocol::sample::identity(1).key(),
            addresses: Vec::new(),
            gpu: Label::lossy("H100"),
            slice: None,
            plan: self.plan,
            image: None,
            is_in_cluster: false,
            is_volume: false,
            voucher_key: None,
            token: None,
            terms: None,
            receipt: None,
        };
        let mut lease = LedgerEntry {
            opened_at: self.now(),
            channel: sample::channel(self.number),
            record,
            settled: None,
        };
        // A wallet that is short at first makes top-ups come early.
        let free = if self.sim.one_in(2) { self.plan.first_payment() } else { Usdc::MAX };
        let deposit = self.plan.deposit(Usdc::ZERO, self.plan.first_payment(), free).unwrap();
        payer::open(&self, &mut lease, deposit).await?;
        self.supervise(&mut lease).await?;
        payer::reconcile(&self, &mut lease).await.map(drop)
    }

    async fn attach(self) -> anyhow::Result<()> {
        let mut lease = self.stored().unwrap();
        let holdings = payer::reconcile(&self, &mut lease).await?;
        if lease.record.token.is_none() {
            anyhow::ensure!(holdings.locked() > Usdc::ZERO, "it was never opened");
            payer::reopen(&self, &mut lease).await?;
        }
        self.supervise(&mut lease).await
    }

    /// Pays until the lease ends, and meanwhile uploads and starts a held one.
    async fn supervise(&self, lease: &mut Lease) -> anyhow::Result<()> {
        let upload = async {
            if let Some(upload_ms) = self.order.upload_ms {
                self.sim.sleep_ms(upload_ms).await;
                self.sim.state().buyers.get_mut(&self.number).unwrap().has_uploaded = true;
                // As the route does, this answers once the hold has ended.
                let start = |mut lease: simulation::Lease<_>| async move {
                    lease.start().await;
                    drop(lease.status.wait_for(|it| it.state > LeaseState::Held).await);
                };
                while self.on_lease(start).await.is_err() {
                    self.sim.sleep_ms(1000).await;
                }
            }
            pending().await
        };
        select(pin!(until_ended(self, lease, drop)), pin!(upload)).await.factor_first().0
    }

    /// A call that carries the lease's token.
    async fn on_lease<T: Send + 'static, F: Future<Output = T> + Send>(
        &self,
        act: impl Fn(simulation::Lease<host::Job>) -> F + Copy + Send + Sync + 'static,
    ) -> anyhow::Result<T> {
        let id = sample::channel(self.number).lease();
        self.call(move |leases| async move {
            let lease = leases.find(id).await?.context("no such lease")?;
            lease.note_call();
            Ok(act(lease).await)
        })
        .await
    }

    async fn down(self) -> anyhow::Result<()> {
        self.stored().unwrap().record.token.context("it has no token")?;
        self.on_lease(async |lease| lease.stop().await).await
    }

    async fn reclaim(self) -> anyhow::Result<()> {
        let mut lease = self.stored().unwrap();
        let holdings = payer::reconcile(&self, &mut lease).await?;
        let step = lease
            .channel
            .withdrawal(&holdings)
            .filter(|step| !matches!(step, Withdrawal::WaitUntil(_)));
        // With a provider that is up, the money must come back unasked.
        if let Some(step) = step.filter(|_| self.sim.state().host.has_vanished) {
            self.sim.note("reclaimed");
            self.sim.send(lease.channel.id(), Call::Withdraw(step)).await?;
        }
        Ok(())
    }

    /// A request to the provider. It or its answer may be lost, and it may arrive twice.
    async fn call<T, F>(
        &self,
        serve: impl Fn(Arc<Leases<Daemon>>) -> F + Clone + Send + Sync + 'static,
    ) -> anyhow::Result<T>
    where
        T: Send + 'static,
        F: Future<Output = anyhow::Result<T>> + Send + 'static,
    {
        let deliver = |delay_ms| {
            let (sim, serve) = (self.sim.clone(), serve.clone());
            async move {
                sim.sleep_ms(delay_ms).await;
                let (leases, process, _) = sim.state().host.daemon.clone()?;
                process.spawn(&sim, serve(leases)).await
            }
        };
        if self.sim.mishap(1) {
            self.sim.note("message doubled");
            let twin = deliver(self.sim.between(0, 30_000));
            self.sim.spawn(async move { drop(twin.await) });
        }
        let lost = if self.sim.mishap(1) { self.sim.between(1, 2) } else { 0 };
        let answer = if lost == 1 { None } else { deliver(self.sim.between(1, 200)).await };
        if lost > 0 {
            self.sim.note("message lost");
            self.sim.sleep_ms(self.sim.between(0, 20_000)).await;
            bail!("no answer");
        }
        answer.context("the provider is down")?
    }

    /// A paid request. `seconds` is `None` for the lease's creation.
    async fn pay(
        &self,
        channel: &Channel,
        promise: &UnsignedPayment,
        seconds: Option<u64>,
    ) -> anyhow::Result<LeaseStatus> {
        rules::when_a_payment_leaves(&self.sim, self.number, &self.plan, promise);
        self.sim.tell(|| format!("buyer {} pays for {seconds:?}: {promise:?}", self.number));
        let (payment, request) = (
            sample::verified_payment(channel, promise),
            keccak256(format!("{}{promise:?}{seconds:?}", self.number)),
        );
        let limits = RequestedLimits { seconds: Some(self.plan.job_seconds), ..Default::default() };
        let Order { count, price, upload_ms, image, is_spot, reserve } = self.order.clone();
        let job = Job {
            wasm: image.is_none().then(|| Wasm::inline(&[])),
            image,
            limits,
            ..Job::default()
        };
        let order = CreateLease {
            nodes: 1,
            offer: self.offer,
            seconds: self.plan.first_seconds,
            job,
            count,
            hold: upload_ms.is_some() && !self.sim.has(Bug::HoldIsIgnored),
            bid: is_spot.then_some(price),
            reserve,
            min_api_version: CreateLease::API_VERSION,
        };
        let (sim, total, id) = (self.sim.clone(), promise.total, channel.id());

        let answer: PaidResponse = self
            .call(move |leases| {
                let (sim, payment, order) = (sim.clone(), payment.clone(), order.clone());
                async move {
                    let answer = match seconds {
                        None => {
                            leases
                                .open(leases.order(order, B256::ZERO, None)?, payment, request)
                                .await
                        }
                        Some(seconds) => {
                            let lease = leases
                                .find(payment.channel.lease())
                                .await?
                                .context("no such lease")?;
                            leases.extend(&lease, seconds, payment, request).await
                        }
                    };
                    answer.inspect(|_| rules::when_a_payment_is_taken(&sim, id, total)).map_err(
                        |refusal| match refusal {
                            PayError::Payment(why) => {
                                anyhow!(ApiError::new(402.try_into().unwrap(), &why.code, &why))
                            }
                            PayError::Other(error) => anyhow!(error),
                        },
                    )
                }
            })
            .await
            .inspect_err(|error| {
                self.sim.tell(|| format!("buyer {} is told: {error}", self.number));
                if error.downcast_ref().is_some_and(|error: &ApiError| error.code == "sold_out") {
                    self.sim.note("sold out");
                }
            })?;
        Ok(LeaseStatus { token: Some(String::new()), ..serde_json::from_str(&answer.body)? })
    }
}

impl WalletEnv for Buyer {
    async fn chain_time(&self) -> anyhow::Result<u64> {
        Ok(self.sim.rpc().await.map(|()| self.sim.chain_now().max(self.now()))?)
    }

    async fn holdings(&self, channel: &Channel) -> anyhow::Result<OnChainState> {
        Ok(self.sim.holdings(channel).await?)
    }

    async fn free(&self, _: &Channel) -> anyhow::Result<Usdc> {
        Ok(self.sim.rpc().await.map(|()| Usdc::MAX)?)
    }

    async fn create(
        &self,
        channel: &Channel,
        promise: &UnsignedPayment,
    ) -> anyhow::Result<LeaseStatus> {
        self.pay(channel, promise, None).await
    }

    async fn committed(&self) -> anyhow::Result<Usdc> {
        Ok(Usdc::ZERO)
    }
}

impl PayerEnv for Buyer {
    type Record = RentalRecord;

    fn now(&self) -> u64 {
        EPOCH + self.sim.now_ms() / 1000 + self.skew_s - 30
    }

    async fn sleep(&self, time: Duration) {
        self.sim.sleep(time).await;
    }

    async fn write(&self, lease: &Lease) -> anyhow::Result<()> {
        if lease.record.token.is_some()
            && lease.settled.is_none()
            && self.sim.has(Bug::BuyerSignsBeforeWriting)
        {
            return Ok(());
        }
        anyhow::ensure!(
            !self.stored().is_some_and(|stored| stored.is_final()),
            "the lease is closed"
        );
        let write = |state: &mut crate::world::State| {
            state.buyers.get_mut(&self.number).unwrap().lease = Some(lease.clone())
        };
        self.sim.write("buyer", || self.process.crash(), write).await
    }

    async fn top_up(
        &self,
        lease: &Lease,
        taken: Usdc,
        total: Usdc,
    ) -> anyhow::Result<Option<Transfer>> {
        payer::top_up(self, lease, taken, total).await
    }

    async fn extend(
        &self,
        channel: &Channel,
        promise: &UnsignedPayment,
        seconds: u64,
    ) -> anyhow::Result<()> {
        self.pay(channel, promise, Some(seconds)).await.map(drop)
    }

    async fn status(&self, wait_s: u64, _: LeaseState) -> anyhow::Result<LeaseStatus> {
        self.sim.sleep_ms(wait_s * 1000).await;
        self.on_lease(async |lease| lease.status.borrow().clone()).await
    }
}
