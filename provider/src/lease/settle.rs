//! Watching a lease's money on the chain, closing its channel, and signing its receipt.
//!
//! Each attempt begins by reading the escrow, so one that a crash, a time-out or a reorganisation
//! cut short is finished by the next, and nothing is claimed or refunded twice.

use std::{sync::PoisonError, time::Duration};

use anyhow::{Context, ensure};
use gpumart_payments::{ChainError, Channel, FINALITY_S, Holdings, Settlement};
use gpumart_protocol::{
    Additions, B256, BilledTo, Document, EndReason, MeanUtilization, Receipt, Signed, Terms, Usdc,
};

use super::{Job, Leases, Surroundings, task::Task};
use crate::job::Outcome;

const FIRST_RETRY: Duration = Duration::from_millis(500);
const SLOWEST_RETRY: Duration = Duration::from_secs(5);
/// Well inside a deposit's authorization, and the escrow's withdrawal delay.
const AUDIT_EVERY: Duration = Duration::from_secs(15);

impl<S: Surroundings> Leases<S> {
    /// Returns, with the reason, once a channel can no longer pay for its lease.
    pub(super) async fn audit(&self, channel: Channel) -> Outcome {
        let mut was_short = false;
        loop {
            self.world.sleep(AUDIT_EVERY).await;
            let Ok(holdings) = self.world.holdings(&channel).await else { continue };
            if holdings.withdrawal_begun_at.is_some() {
                return Outcome::because(EndReason::Unpaid, "the payer began a withdrawal");
            }
            // One short reading may be a server that lags.
            let is_short = channel.lost(&holdings) > Usdc::ZERO;
            if is_short && was_short {
                return Outcome::because(EndReason::Unpaid, "the chain lost a deposit");
            }
            was_short = is_short;
            tokio::select! {
                biased;
                _ = self.restore(&channel, holdings) => {}
                () = self.world.sleep(AUDIT_EVERY) => {}
            }
        }
    }

    /// Sends again the deposits that were credited and that the chain has lost, if they last.
    async fn restore(&self, channel: &Channel, holdings: Holdings) -> Result<Holdings, ChainError> {
        let mut lost = channel.lost(&holdings);
        if lost == Usdc::ZERO {
            return Ok(holdings);
        }
        for transfer in &holdings.pending {
            if lost > Usdc::ZERO && self.world.relay(channel, transfer).await.is_ok() {
                lost = lost.saturating_sub(transfer.amount);
            }
        }
        self.world.holdings(channel).await
    }
}

impl<S: Surroundings> Task<S> {
    /// Tries until the lease is settled, and has stayed so.
    pub(super) async fn settle(&mut self) {
        let (mut transaction, mut retry, mut last_fault) = (None, FIRST_RETRY, String::new());
        loop {
            let pause = match self.try_settle(&mut transaction).await {
                Ok(()) if self.entry.is_final() => return,
                Ok(()) => Duration::from_secs(FINALITY_S),
                Err(error) => {
                    let fault = format!("{error:#}");
                    if fault != last_fault {
                        tracing::warn!(lease = %self.terms.lease, "not settled yet: {fault}");
                    }
                    (last_fault, retry) = (fault, (retry * 2).min(SLOWEST_RETRY));
                    retry
                }
            };
            self.leases.world.sleep(pause).await;
        }
    }

    /// Does what is left to do on the chain, and says what came of the lease's money.
    async fn close(&mut self, mined: &mut Option<B256>) -> anyhow::Result<Settlement> {
        let leases = self.leases.clone();
        let (world, channel) = (&leases.world, &self.entry.channel);
        let charge = self.entry.record.life.charge(&self.terms.tariff());
        if !world.has_chain() {
            return Ok(Settlement::counted(charge.min(channel.signed())));
        }
        let mut holdings = leases.restore(channel, world.holdings(channel).await?).await?;
        if let Some(close) = channel.close(charge, &holdings) {
            self.entry.settled = None;
            // A restart must find the same end, and so the same charge, as the one that is claimed.
            world.write(&self.entry, None).await?;
            *mined = Some(world.close(channel, close, &holdings).await?.hash);
            holdings = world.holdings(channel).await?;
        }
        ensure!(holdings.pending.is_empty(), "a transfer may still be mined");
        let money = holdings.settlement();
        money.with_context(|| format!("the token refuses the refund of {}", holdings.locked()))
    }

    async fn try_settle(&mut self, mined: &mut Option<B256>) -> anyhow::Result<()> {
        let (money, leases) = (self.close(mined).await?, self.leases.clone());
        let world = &leases.world;
        let mut settled = self.entry.clone();
        settled.observe(Some(money), world.now());
        let is_news = self.entry.settled.is_none_or(|old| old.money != money);
        if is_news {
            settled.record.receipt = Some(self.receipt(money, *mined)?);
        }
        world.write(&settled, None).await?;
        if let (None, Some(outcome)) = (&self.entry.record.receipt, settled.record.life.outcome()) {
            let mut totals = leases.totals.lock().unwrap_or_else(PoisonError::into_inner);
            let (count, charged) = totals.entry(outcome.reason.to_string()).or_default();
            (*count, *charged) = (*count + 1, charged.saturating_add(money.charged));
        }
        self.entry = settled;
        self.count();
        self.publish();
        if is_news {
            let (lease, seconds) = (self.terms.lease, self.entry.record.life.seconds());
            let outcome = self.entry.record.life.outcome();
            let reason = outcome.map(|it| it.reason.to_string());
            let detail = outcome.and_then(|it| it.detail.as_deref());
            tracing::info!(%lease, reason, detail, "settled after {seconds} s, for {} USDC", money.charged);
        }
        Ok(())
    }

    fn receipt(&self, money: Settlement, transaction: Option<B256>) -> anyhow::Result<Document> {
        let record = &self.entry.record;
        let outcome = record.life.outcome().context("the lease has not ended")?.clone();
        let Terms {
            lease,
            gpu,
            slice,
            evidence,
            count,
            price_per_hour,
            min_charge,
            scheme,
            channel,
            ..
        } = Terms::clone(&self.terms);
        let receipt = Receipt {
            lease,
            gpu,
            slice,
            evidence,
            count,
            price_per_hour,
            min_charge,
            seconds: record.life.seconds(),
            deposited: money.deposited,
            charged: money.charged,
            refunded: money.refunded,
            exit_code: outcome.exit_code,
            end_reason: outcome.reason,
            detail: outcome.detail,
            ended_at: record.ended_at.unwrap_or_default(),
            scheme,
            channel,
            transaction,
        };
        let (mean, leases) = (record.usage.mean().map(MeanUtilization), &self.leases);
        let more = Additions::default().and(mean.as_ref()).and(self.job.units().as_ref());
        let more = more.and(self.terms.addition().map(BilledTo).as_ref());
        Ok(Signed::sign_with(&receipt, more, &leases.network, &leases.identity)?.document())
    }
}
