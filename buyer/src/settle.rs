//! Fetches a lease's receipt, checks it against the chain, and recovers interrupted leases.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use gpumart_net::{clock, payer::PayerEnv, replace_file};
use gpumart_payments::{FINALITY_S, OnChainState, Settlement};
use gpumart_protocol::{Document, PeerKey, Receipt, Signed, Tariff, Usdc, api::LeaseStatus};
use tokio::{
    sync::OnceCell,
    time::{Instant, sleep},
};

use crate::{
    buyer::{Buyer, Lease},
    client::{SHORT_TIMEOUT, retry, within},
    payer::{self, WalletEnv},
    reputation,
    session::Session,
};

/// Long enough for a deposit's authorization to expire and the channel's close to be mined.
const RECEIPT_TIMEOUT: Duration = Duration::from_secs(300);
/// How far the buyer's RPC server may lag behind the provider's.
const MAX_CHAIN_LAG: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(250);
const WAIT_S: u64 = 30;
const STATUS_TIMEOUT: Duration = Duration::from_secs(8);
const MIN_PROBE: Duration = Duration::from_millis(500);
/// Seconds are rounded up, on two clocks that may differ a little in rate.
const CLOCK_SLACK_S: u64 = 2;
/// A lease's file with a receipt that came after its row in the ledger had become final.
const LATE_RECEIPT: &str = "receipt.json";

impl Session<'_> {
    /// Waits for an ended lease's receipt, checks it, and closes the lease in the ledger.
    pub(crate) async fn finish(&self) -> anyhow::Result<Signed<Receipt>> {
        let lease = self.buyer.reload(self.id).await?;
        if let Some(checked) = self.buyer.receipt(&lease) {
            return Ok(checked.open(&self.buyer.network().id)?);
        }
        let deadline =
            Instant::now() + RECEIPT_TIMEOUT + Duration::from_secs(lease.record.plan.grace_s);
        loop {
            let time_left = deadline.saturating_duration_since(Instant::now());
            let status = retry(time_left, || self.client.status(WAIT_S, None)).await?;
            if let Some(receipt) = status.receipt {
                return self.accept(&receipt).await;
            }
            let unsettled = "the provider has not settled: see `gpumart wallet reclaim`";
            ensure!(!time_left.is_zero(), unsettled);
            sleep(POLL).await;
        }
    }

    /// Checks a receipt and stores it. The ledger records the chain's amounts even if it is false.
    async fn accept(&self, document: &Document) -> anyhow::Result<Signed<Receipt>> {
        let mut lease = self.buyer.reload(self.id).await?;
        let receipt = document.open::<Receipt>(&self.buyer.network().id).context("bad receipt")?;
        let ours = (lease.record.provider, self.id, lease.channel.id());
        let is_ours = (receipt.signer(), receipt.lease, receipt.channel) == ours;
        ensure!(is_ours, "the receipt is for another lease");

        let plan = lease.record.plan;
        let passed_s = plan.passed_s(lease.opened_at, self.now());
        let is_fair = |money| check(&receipt, &plan.tariff, money, passed_s);
        let method = self.buyer.rail.method(lease.channel.scheme());
        let checked = match method.instant_settlement(receipt.charged) {
            Some(money) => is_fair(money).inspect(|()| {
                if lease.settled.is_none() {
                    lease.observe(Some(money), clock::now())
                }
            }),
            None => self.check_on_chain(&mut lease, is_fair).await?,
        };
        checked.inspect_err(|_| reputation::note_failure(&self.buyer.config.home, self.id))?;
        lease.record.receipt = Some(receipt.document());
        match lease.is_final() {
            true => {
                replace_file(&self.file(LATE_RECEIPT)?, serde_json::to_vec(&lease.record.receipt)?)?
            }
            false => self.write(&lease).await?,
        }
        Ok(receipt)
    }

    /// Checks the chain's amounts, giving the buyer's RPC server time to catch up. The outer error
    /// means that they could not be checked, and the inner one that the check failed.
    async fn check_on_chain(
        &self,
        lease: &mut Lease,
        check: impl Fn(Settlement) -> anyhow::Result<()>,
    ) -> anyhow::Result<anyhow::Result<()>> {
        let deadline = Instant::now() + MAX_CHAIN_LAG;
        loop {
            let checked = payer::reconcile(self, lease).await.and_then(|holdings| {
                let locked = holdings.locked();
                ensure!(locked == Usdc::ZERO, "there is a receipt, but {locked} USDC is in escrow");
                Ok(check(holdings.flows()))
            });
            if matches!(checked, Ok(Ok(()))) || Instant::now() >= deadline {
                return checked;
            }
            sleep(POLL).await;
        }
    }
}

/// Caches whether each provider is reachable.
pub(crate) type Probes = parking_lot::Mutex<BTreeMap<PeerKey, Arc<OnceCell<bool>>>>;

/// What is known of a lease after [`Buyer::recover`].
#[derive(Default)]
pub struct Recovered {
    pub(crate) status: Option<LeaseStatus>,
    pub(crate) holdings: Option<OnChainState>,
}

impl Buyer {
    /// A lease's checked receipt.
    pub(crate) fn receipt(&self, lease: &Lease) -> Option<Document> {
        let late = || {
            serde_json::from_slice(
                &std::fs::read(self.file(lease.channel.lease(), LATE_RECEIPT).ok()?).ok()?,
            )
            .ok()
        };
        lease.record.receipt.clone().or_else(|| lease.is_final().then(late)?)
    }

    /// Finishes the work that a crash or an absence left undone: gets the answer to a first
    /// payment, fetches the receipt, and updates the ledger from the chain. Failures are logged.
    pub async fn recover(&self, lease: &mut Lease) -> anyhow::Result<Recovered> {
        self.recover_if(lease, async { true }).await
    }

    /// Like `recover`, but gives up quickly on a dead provider. A listing shares one `probes`.
    pub(crate) async fn recover_quickly(
        &self,
        lease: &mut Lease,
        probes: &Probes,
    ) -> anyhow::Result<Recovered> {
        let probe = probes.lock().entry(lease.record.provider).or_default().clone();
        let client = self.client_of(lease);
        let usual = Duration::from_millis(lease.record.answer_ms);
        let answers = async || {
            // Scale the timeout by how long the nodes and the quote took, to allow for slow links.
            let began = Instant::now();
            client.locate().await;
            let limit = MIN_PROBE.max(began.elapsed() * 5).max(usual * 2).min(STATUS_TIMEOUT);
            client.ping(limit).await.is_ok()
        };
        self.recover_if(lease, async { *probe.get_or_init(answers).await }).await
    }

    async fn recover_if(
        &self,
        lease: &mut Lease,
        answers: impl Future<Output = bool>,
    ) -> anyhow::Result<Recovered> {
        let (id, mut found) = (lease.channel.lease(), Recovered::default());
        let is_checked = lease.record.receipt.is_some();
        let is_fresh = lease.settled.is_some_and(|it| clock::now() < it.at + FINALITY_S);
        if lease.is_final() || (is_checked && is_fresh) {
            return Ok(found);
        }
        let answers = !is_checked && answers.await;
        let warn = |error: anyhow::Error| tracing::warn!("lease {id}: {error:#}");
        if answers
            && lease.record.token.is_none()
            && let Some(_lock) = self.lock_lease(id)?
        {
            *lease = self.reload(id).await?;
            let session = Session::find(self, lease).await?;
            // Resend only if the deposit is already mined, or a job could start for a dead run.
            let is_paid =
                session.holdings(&lease.channel).await.is_ok_and(|h| h.locked() > Usdc::ZERO);
            if is_paid && lease.record.token.is_none() {
                let _ = within(STATUS_TIMEOUT, payer::reopen(&session, lease)).await.map_err(warn);
            }
        }

        let session = Session::new(self, lease)?;
        if answers && lease.record.token.is_some() {
            session.client.locate().await;
            let asking = retry(SHORT_TIMEOUT, || session.client.status(0, None));
            found.status = within(STATUS_TIMEOUT, asking).await.map_err(warn).ok();
        }
        if let Some(receipt) = found.status.as_ref().and_then(|status| status.receipt.as_ref()) {
            let _ = session.accept(receipt).await.map_err(warn);
        }
        *lease = self.reload(id).await?;
        found.holdings = payer::reconcile(&session, lease).await.map_err(warn).ok();
        if lease.record.token.is_some() || lease.is_final() {
            session.forget_request();
        }
        Ok(found)
    }
}

fn check(
    receipt: &Receipt,
    tariff: &Tariff,
    chain: Settlement,
    passed_s: u64,
) -> anyhow::Result<()> {
    let Receipt { deposited, charged, refunded, seconds, .. } = *receipt;
    ensure!(
        (Settlement { deposited, charged, refunded }) == chain,
        "the provider's receipt is false: it says {charged} charged and {refunded} refunded, and \
         the chain says {} and {}",
        chain.charged,
        chain.refunded
    );
    let fair = tariff.charge(seconds.min(passed_s + passed_s / 1000 + CLOCK_SLACK_S));
    let is_fair = charged <= fair;
    ensure!(is_fair, "the provider overcharged: it took {charged} USDC, and {fair} was due");
    Ok(())
}

#[cfg(test)]
mod tests {
    use gpumart_protocol::sample;

    use super::*;

    #[test]
    fn a_receipt_must_fit_the_chain_the_price_and_our_clock() {
        let receipt = sample::receipt();
        let Receipt { deposited, charged, refunded, price_per_hour, min_charge, .. } = receipt;
        let tariff = Tariff { price_per_hour, count: 1, min_charge };
        let chain = Settlement { deposited, charged, refunded };
        let fault = |receipt: &Receipt, chain, passed_s| {
            check(receipt, &tariff, chain, passed_s).unwrap_err().to_string()
        };
        check(&receipt, &tariff, chain, 300).unwrap();
        assert!(fault(&receipt, Settlement { charged: deposited, ..chain }, 300).contains("false"));
        assert!(fault(&receipt, chain, 200).contains("overcharged"));
        assert!(fault(&Receipt { seconds: 299, ..receipt }, chain, 300).contains("overcharged"));
    }
}
