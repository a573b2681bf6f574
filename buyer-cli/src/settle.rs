//! The end of a lease: its receipt, checked against the chain.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use gpumart_node::clock;
use gpumart_payments::Settlement;
use gpumart_protocol::{Document, LeaseId, Receipt, Signed, Tariff, Usdc};
use tokio::time::{Instant, sleep};

use crate::{
    buyer::{Buyer, Lease},
    client::{Client, retry},
};

/// A deposit's authorization must have expired, and the close must be mined.
const RECEIPT_PATIENCE: Duration = Duration::from_secs(300);
/// How far our RPC server may lag the provider's.
const CHAIN_PATIENCE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(250);
const WAIT_S: u64 = 30;
/// Seconds are rounded up, on two clocks that may differ a little in rate.
const CLOCK_SLACK_S: u64 = 2;

/// Waits for an ended lease's receipt, checks it, and closes the lease in the ledger.
pub(crate) async fn finish(
    buyer: &Buyer,
    client: &Client,
    id: LeaseId,
) -> anyhow::Result<Signed<Receipt>> {
    let deadline = Instant::now() + RECEIPT_PATIENCE;
    loop {
        let patience = deadline.saturating_duration_since(Instant::now());
        if let Some(receipt) = retry(patience, || client.status(WAIT_S, None)).await?.receipt {
            return accept(buyer, id, receipt).await;
        }
        ensure!(!patience.is_zero(), "the provider has not settled; `gpumart ps` will check again");
        sleep(POLL).await;
    }
}

/// Checks a receipt, and closes its lease in the ledger with the chain's own figures.
pub(crate) async fn accept(
    buyer: &Buyer,
    id: LeaseId,
    document: Document,
) -> anyhow::Result<Signed<Receipt>> {
    let mut lease = buyer.reload(id).await?;
    let receipt: Signed<Receipt> = document.open(&buyer.network().id).context("bad receipt")?;
    let ours = (lease.record.provider, id, lease.channel.id());
    ensure!(
        (receipt.signer(), receipt.lease, receipt.channel) == ours,
        "the receipt is another lease's"
    );

    lease.record.receipt = Some(receipt.document());
    let deadline = Instant::now() + CHAIN_PATIENCE;
    while !close_if_settled(buyer, &mut lease).await? && Instant::now() < deadline {
        sleep(POLL).await;
    }
    let Some((at, chain)) = lease.settled else {
        bail!("the provider sent a receipt, but the escrow still holds money of lease {id}");
    };
    check(&receipt, &lease.record.tariff, chain, at.saturating_sub(lease.opened_at))?;
    Ok(receipt)
}

/// Closes a lease in the ledger if the chain shows that nothing of it is or can come in escrow.
/// Says whether it is closed.
pub(crate) async fn close_if_settled(buyer: &Buyer, lease: &mut Lease) -> anyhow::Result<bool> {
    if lease.settled.is_none() {
        let holdings = buyer.chain().await?.holdings(&lease.channel).await?;
        if holdings.locked() == Usdc::ZERO && !holdings.deposit_pending {
            lease.settled = Some((clock::now(), holdings.payers_view()));
            buyer.ledger.write(lease, None).await?;
        }
    }
    Ok(lease.settled.is_some())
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
    ensure!(
        charged <= fair,
        "the provider overcharged: it took {charged} USDC, and {fair} was due"
    );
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
