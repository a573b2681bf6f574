//! Closing a lease's channel, and signing its receipt.
//!
//! Each attempt begins by reading the escrow, so one that a crash, a time-out or a reorganisation
//! cut short is finished by the next, and nothing is claimed or refunded twice.

use anyhow::Context;
use gpumart_payments::Settlement;
use gpumart_protocol::{
    Additions, B256, BilledTo, Document, MeanUtilization, PeakMemory, Receipt, Signed,
};
use gpumart_seller::funding;

use super::{LeaseEnv, Seller, env::JobProcess, task::LeaseTask};

impl<E: LeaseEnv> LeaseTask<E> {
    /// Retries until the lease is settled and that is final.
    pub(super) async fn settle(&mut self) {
        let (mut transaction, mut retries) = (None, funding::Retries::default());
        loop {
            let attempt = self.try_settle(&mut transaction).await;
            if attempt.is_ok() && self.entry.is_final() {
                return;
            }
            self.leases.env.sleep(retries.pause(self.terms.lease, attempt)).await;
        }
    }

    /// Sends whatever transactions are still needed, and returns the settlement.
    async fn close(&mut self, mined: &mut Option<B256>) -> anyhow::Result<Settlement> {
        let leases = self.leases.clone();
        let (env, state) = (&leases.env, &self.entry.record.state);
        let metered = state.charge(&self.terms.tariff());
        let channel = &mut self.entry.channel;
        let method = env.method(channel);
        if let Some(settlement) = method.instant_settlement(metered.min(channel.signed())) {
            return Ok(settlement);
        }
        let charge = channel.finalize_charge(metered, state.is_providers_fault());
        let plan = funding::plan_close(env, channel, charge).await?;
        if plan.0.is_some() {
            self.entry.settled = None;
            // Write first, so that a restart finds the same end and charge as the one claimed.
            env.write(&self.entry, None).await?;
        }
        funding::settlement(&funding::close(env, &mut self.entry.channel, plan, mined).await?)
    }

    async fn try_settle(&mut self, mined: &mut Option<B256>) -> anyhow::Result<()> {
        let (money, leases) = (self.close(mined).await?, self.leases.clone());
        let env = &leases.env;
        let mut settled = self.entry.clone();
        settled.observe(Some(money), env.now());
        let is_news = self.entry.settled.is_none_or(|old| old.money != money);
        if is_news {
            settled.record.receipt = Some(self.receipt(money, *mined)?);
        }
        env.write(&settled, None).await?;
        let outcome = settled.record.state.outcome();
        if let Some(outcome) = outcome.filter(|_| self.entry.record.receipt.is_none()) {
            let mut totals = leases.accounts.totals.lock();
            let (count, charged) = totals.entry(outcome.reason.to_string()).or_default();
            (*count, *charged) = (*count + 1, charged.saturating_add(money.charged));
        }
        self.entry = settled;
        self.count();
        self.publish();
        if is_news {
            let (lease, seconds) = (self.terms.lease, self.entry.record.state.seconds());
            let outcome = self.entry.record.state.outcome();
            let reason = outcome.map(|it| it.reason.to_string());
            let detail = outcome.and_then(|it| it.detail.as_deref());
            let charged = money.charged;
            tracing::info!(%lease, reason, detail, "settled after {seconds} s, for {charged} USDC");
        }
        Ok(())
    }

    fn receipt(&self, money: Settlement, transaction: Option<B256>) -> anyhow::Result<Document> {
        let (record, terms) = (&self.entry.record, &self.terms);
        let outcome = record.state.outcome().context("the lease has not ended")?.clone();
        let receipt = Receipt {
            lease: terms.lease,
            gpu: terms.gpu.clone(),
            slice: terms.slice.clone(),
            evidence: terms.evidence,
            count: terms.count,
            price_per_hour: terms.price_per_hour,
            min_charge: terms.min_charge,
            seconds: record.state.seconds(),
            deposited: money.deposited,
            charged: money.charged,
            refunded: money.refunded,
            exit_code: outcome.exit_code,
            end_reason: outcome.reason,
            detail: outcome.detail,
            ended_at: record.ended_at.unwrap_or_default(),
            scheme: terms.scheme.clone(),
            channel: terms.channel,
            transaction,
        };
        let mean = record.usage.mean().map(MeanUtilization);
        let more = Additions::default().and(mean.as_ref()).and(self.job.units().as_ref());
        let more = more.and(self.terms.addition().map(BilledTo).as_ref());
        let more = more.and(record.usage.peak_memory_mib.map(PeakMemory).as_ref());
        let Seller { network, identity, .. } = &self.leases.seller;
        Ok(Signed::sign_with(&receipt, more, network, identity)?.document())
    }
}
