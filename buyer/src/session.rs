//! Connects one lease to the ledger, the chain, its keys and its provider.

mod sent;

use std::{
    fs,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use axum::http::{Method, request::Builder};
use gpumart_net::{clock, payer::PayerEnv};
use gpumart_payments::{
    Channel, OnChainState, Secret, Transfer, UnsignedPayment, write_private,
    x402::{self, Header},
};
use gpumart_protocol::{
    B256, LeaseId, Usdc,
    api::{CreateLease, ExtendLease, LeaseState, LeaseStatus},
};

use crate::{
    buyer::{Buyer, Lease, RentalRecord},
    client::{LeaseClient, SHORT_TIMEOUT, retry},
    lanes::Lane,
    payer::{self, WalletEnv},
    showback,
};

/// Holds the body of the request that creates the lease, until that is answered.
const REQUEST: &str = "request.json";
/// Holds the time at which the buyer ended the lease, for a payer in another process.
const CANCELLED: &str = "cancelled";
const END_TIMEOUT: Duration = Duration::from_secs(3);
const START_WAIT_S: u64 = 30;
/// A paid call may wait for a deposit to be mined.
const DEPOSIT_TIMEOUT: Duration = Duration::from_secs(150);
const VOUCHER_TIMEOUT: Duration = Duration::from_secs(15);
/// For this long a payer uses the main connection, which saves a handshake at the job's start.
const SHARES_CONNECTION_FOR: Duration = Duration::from_secs(2);

/// One of a buyer's leases, with the means to call and pay its provider.
pub struct Session<'a> {
    pub(crate) buyer: &'a Buyer,
    /// The lease's id.
    pub id: LeaseId,
    /// The client for the provider's lease API.
    pub client: LeaseClient,
    pub(crate) voucher_key: Secret,
    /// The secret under which the provider caches uploads.
    pub(crate) cache_key: B256,
    min_charge: Usdc,
    began: Instant,
    /// The wall-clock time and the uptime at which the lease was opened.
    opened: Option<(u64, u64)>,
}

impl Buyer {
    /// Finds a lease by its name or id, and opens a session with its provider.
    pub async fn connect(&self, wanted: &str) -> anyhow::Result<(Lease, Session<'_>)> {
        let mut lease = self.find(wanted).await?;
        if lease.record.token.is_none() {
            self.recover(&mut lease).await?;
        }
        let id = lease.channel.lease();
        ensure!(lease.record.token.is_some(), "the provider has not opened lease {id}");
        let session = Session::find(self, &lease).await?;
        Ok((lease, session))
    }

    /// Refuses a volume, and says what to do with it instead.
    pub(crate) fn check_has_job(&self, lease: &Lease, wanted: &str) -> anyhow::Result<()> {
        let name = gpumart_protocol::printable(wanted);
        ensure!(
            !lease.record.is_volume || !self.is_stopped(wanted)?,
            "`{name}` is stopped\n  `gpumart start {name}` starts it"
        );
        ensure!(!lease.record.is_volume, "`{name}` is a volume\n  see `gpumart volumes --help`");
        Ok(())
    }

    /// Like `connect`, but waits for the job to be running, and fails if it has ended.
    pub async fn connect_running(&self, wanted: &str) -> anyhow::Result<Session<'_>> {
        let (lease, session) = self.connect(wanted).await?;
        self.check_has_job(&lease, wanted)?;
        let mut state = if lease.settled.is_some() { LeaseState::Ended } else { LeaseState::Held };
        while state < LeaseState::Running {
            let status = || session.client.status(START_WAIT_S, Some(LeaseState::Starting));
            state = retry(SHORT_TIMEOUT, status).await?.state;
        }
        ensure!(state == LeaseState::Running, "lease {} has ended", session.id);
        Ok(session)
    }
}

impl<'a> Session<'a> {
    pub(crate) fn new(buyer: &'a Buyer, lease: &Lease) -> anyhow::Result<Self> {
        let voucher_key = match &lease.record.voucher_key {
            Some(handed) => Secret::from_hex(handed).context("the lease's key is damaged")?,
            None => buyer.wallet.voucher_key(&lease.channel),
        };
        Ok(Self {
            buyer,
            id: lease.channel.lease(),
            client: buyer.client_of(lease),
            voucher_key,
            cache_key: buyer.wallet.cache_key(lease.record.provider),
            min_charge: lease.record.plan.tariff.min_charge,
            began: Instant::now(),
            opened: lease.record.opened_uptime_s.map(|uptime_s| (lease.opened_at, uptime_s)),
        })
    }

    /// Opens a session for an existing lease, whose provider may have changed its address.
    pub(crate) async fn find(buyer: &'a Buyer, lease: &Lease) -> anyhow::Result<Self> {
        let revocations = gpumart_net::revocations::sync_revocations(&buyer.market.peer);
        let _ = tokio::time::timeout(crate::buyer::REVOCATIONS_EVERY, revocations).await;
        let session = Self::new(buyer, lease)?;
        session.client.locate().await;
        Ok(session)
    }

    pub(crate) fn file(&self, kind: &str) -> anyhow::Result<PathBuf> {
        self.buyer.file(self.id, kind)
    }

    pub(crate) fn read(&self, kind: &str) -> Option<String> {
        fs::read_to_string(self.file(kind).ok()?).ok()
    }

    pub(crate) fn save_request(&self, body: &[u8]) -> anyhow::Result<()> {
        let path = self.file(REQUEST)?;
        write_private(&path, body).with_context(|| format!("cannot write {}", path.display()))
    }

    pub(crate) fn forget_request(&self) {
        let _ = self.file(REQUEST).map(fs::remove_file);
    }

    /// Stops paying for more than the job's grace period, even if the provider is unreachable.
    pub(crate) fn cancel(&self) -> anyhow::Result<()> {
        if self.cancelled_at().is_none() {
            fs::write(self.file(CANCELLED)?, self.now().to_string())?;
        }
        Ok(())
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.cancelled_at().is_some()
    }

    fn payers_lane(&self) -> Lane {
        if self.began.elapsed() < SHARES_CONNECTION_FOR { Lane::Main } else { Lane::Payments }
    }

    /// Makes a paid call. Repeating the same call costs nothing more.
    async fn pay(
        &self,
        request: Builder,
        body: Vec<u8>,
        channel: &Channel,
        promise: &UnsignedPayment,
    ) -> anyhow::Result<LeaseStatus> {
        let limit = if promise.deposit.is_some() { DEPOSIT_TIMEOUT } else { VOUCHER_TIMEOUT };
        let payment = self.buyer.wallet.sign(channel, promise, &self.voucher_key);
        let request = request.header(x402::PAYMENT_SIGNATURE, payment.encode());
        self.client.exchange(self.payers_lane(), limit, request, body.into()).await
    }
}

impl PayerEnv for Session<'_> {
    type Record = RentalRecord;

    /// Uses the uptime too, so that setting the clock back cannot make an honest meter look fast.
    fn now(&self) -> u64 {
        let steady =
            self.opened.map_or(0, |(at, uptime_s)| at + clock::uptime_s().saturating_sub(uptime_s));
        clock::now().max(steady)
    }

    fn cancelled_at(&self) -> Option<u64> {
        self.read(CANCELLED)?.parse().ok()
    }

    async fn end(&self) {
        let _ = tokio::time::timeout(END_TIMEOUT, self.client.end()).await;
    }

    async fn sleep(&self, time: Duration) {
        tokio::time::sleep(time).await;
    }

    async fn write(&self, lease: &Lease) -> anyhow::Result<()> {
        self.buyer.store(lease).await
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
        let body = serde_json::to_vec(&ExtendLease { seconds })?;
        self.pay(self.client.request(Method::POST, "/extend"), body, channel, promise).await?;
        Ok(())
    }

    async fn status(&self, wait_s: u64, past: LeaseState) -> anyhow::Result<LeaseStatus> {
        self.client.watch(self.payers_lane(), wait_s, past).await
    }
}

impl WalletEnv for Session<'_> {
    async fn chain_time(&self) -> anyhow::Result<u64> {
        Ok(self.buyer.rail.time(clock::now()).await?)
    }

    async fn holdings(&self, channel: &Channel) -> anyhow::Result<OnChainState> {
        let recorded =
            async { Ok(showback::holdings(&self.buyer.reload(self.id).await?, clock::now())) };
        self.buyer.rail.holdings(channel, recorded).await
    }

    async fn free(&self, channel: &Channel) -> anyhow::Result<Usdc> {
        let is_ours = channel.payer() == self.buyer.wallet.address();
        ensure!(is_ours, "only the wallet that opened it can top it up");
        self.buyer.free().await
    }

    async fn create(
        &self,
        channel: &Channel,
        promise: &UnsignedPayment,
    ) -> anyhow::Result<LeaseStatus> {
        let request = self.client.request(Method::POST, "");
        let request = request.header(CreateLease::MIN_CHARGE_HEADER, self.min_charge.to_string());
        self.pay(request, fs::read(self.file(REQUEST)?)?, channel, promise).await
    }

    async fn committed(&self) -> anyhow::Result<Usdc> {
        self.buyer.committed().await
    }
}
