//! Closing an ended lease's channel, and signing its receipt.
//!
//! Each attempt begins by reading the escrow, so one that a crash or a time-out cut short is
//! finished by the next, and nothing is claimed or refunded twice.

use std::time::Duration;

use anyhow::{Context, ensure};
use gpumart_node::clock;
use gpumart_payments::Settlement;
use gpumart_protocol::{B256, Receipt, Signed, Terms, Usdc};

use super::task::Task;

const FIRST_RETRY: Duration = Duration::from_millis(500);
const SLOWEST_RETRY: Duration = Duration::from_secs(15);

impl Task {
    /// Tries until the lease is settled.
    pub(super) async fn settle(&mut self) {
        let (ended_at, mut transaction, mut pause) = (clock::now(), None, FIRST_RETRY);
        while let Err(error) = self.try_settle(ended_at, &mut transaction).await {
            tracing::warn!(lease = %self.terms.lease, "not settled yet: {error:#}");
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(SLOWEST_RETRY);
        }
        self.publish();
    }

    async fn try_settle(&mut self, ended_at: u64, mined: &mut Option<B256>) -> anyhow::Result<()> {
        let leases = self.leases.clone();
        let before = leases.chain.holdings(&self.entry.channel).await?;
        // After the refund, the chain no longer shows what was deposited.
        self.entry.channel.observe(&before);
        leases.ledger.write(&self.entry, None).await?;

        let (channel, life) = (&self.entry.channel, &self.entry.record.life);
        let charge = life.charge(&self.terms.tariff());
        let sent = leases.sender.close(&leases.payee, channel, charge, &before).await?;
        *mined = sent.or(*mined);
        let after = leases.chain.holdings(channel).await?;
        ensure!(!before.deposit_pending, "a deposit may still be mined, and would be returned");
        ensure!(after.locked() == Usdc::ZERO, "the token refuses the refund of {}", after.locked());

        let money = channel.settlement(&after);
        let receipt = self.receipt(money, ended_at, *mined)?;
        let mut settled = self.entry.clone();
        settled.record.receipt =
            Some(Signed::sign(&receipt, &leases.network, &leases.identity)?.document());
        settled.settled = Some((clock::now(), money));
        leases.ledger.write(&settled, None).await?;
        self.entry = settled;

        let Receipt { lease, end_reason, seconds, charged, .. } = receipt;
        tracing::info!(%lease, "{end_reason} after {seconds} s, and earned {charged} USDC");
        Ok(())
    }

    fn receipt(
        &self,
        money: Settlement,
        ended_at: u64,
        transaction: Option<B256>,
    ) -> anyhow::Result<Receipt> {
        let life = &self.entry.record.life;
        let outcome = life.outcome().context("the lease has not ended")?.clone();
        let Terms {
            lease, gpu, slice, evidence, count, price_per_hour, min_charge, channel, ..
        } = Terms::clone(&self.terms);
        Ok(Receipt {
            lease,
            gpu,
            slice,
            evidence,
            count,
            price_per_hour,
            min_charge,
            seconds: life.seconds(),
            deposited: money.deposited,
            charged: money.charged,
            refunded: money.refunded,
            exit_code: outcome.exit_code,
            end_reason: outcome.reason,
            detail: outcome.detail,
            ended_at,
            channel,
            transaction,
        })
    }
}
