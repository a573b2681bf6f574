//! Clears up after a lease that was refused or lost: ends it, or withdraws its deposit.

use gpumart_jobs::{Concluded, LeaseEnd, Phase, Tidied};
use gpumart_net::clock;
use gpumart_protocol::{LeaseId, Receipt, Usdc, api::LeaseState, printable};

use super::{JobRun, supervise::LeaseRun};
use crate::{
    buyer::RentalRecord,
    client::{SHORT_TIMEOUT, within},
    session::Session,
    settle::{Probes, Recovered},
    withdrawal,
};

/// How long a silent provider has to come back and refund a deposit, before it is withdrawn.
const SILENT_S: u64 = 15;
/// The same for one that answers, or that may still be mining a payment.
const SETTLING_S: u64 = 300;

impl JobRun<'_> {
    pub(super) async fn tidy(&self, id: LeaseId, saves_outputs: bool) -> anyhow::Result<Tidied> {
        let buyer = self.buyer;
        let Some(mut lease) = buyer.ledger.get::<RentalRecord>(id).await? else {
            return Ok(Tidied::Settled(Usdc::ZERO));
        };
        let Recovered { status, holdings } =
            buyer.recover_quickly(&mut lease, &Probes::default()).await?;
        let session = Session::new(buyer, &lease)?;
        if status.as_ref().is_some_and(|it| it.state != LeaseState::Ended) {
            session.client.locate().await;
            let _ = within(SHORT_TIMEOUT, session.client.end()).await;
        }
        // Nothing else asks the provider of a lease that is final.
        if lease.is_final() && lease.record.token.is_some() && buyer.receipt(&lease).is_none() {
            session.client.locate().await;
            let _ = within(SHORT_TIMEOUT, session.finish()).await;
        }
        if let Some(receipt) = buyer.receipt(&lease) {
            let Receipt { ref end_reason, ref detail, exit_code, seconds, charged, .. } =
                *receipt.open(&buyer.network().id)?;
            if !saves_outputs {
                return Ok(Tidied::Ended(LeaseEnd {
                    reason: end_reason.clone(),
                    exit_code,
                    seconds,
                    charged,
                    fault: None,
                    detail: detail.as_deref().map(printable),
                }));
            }
            if let Ok(run) = LeaseRun::connect(self, id).await?
                && run.answers().await
                && let Concluded::Ended(end) = run.conclude().await?
            {
                return Ok(Tidied::Ended(end));
            }
        }
        if let Some(settled) = lease.settled {
            return Ok(Tidied::Settled(settled.money.charged));
        }
        let since = self
            .journal
            .read(|job| job.lease(id).map(|it| (it.ended_at, it.phase == Phase::Refused)));
        let (since, is_refused) = since.unwrap_or_default();
        let wait_s = if status.is_some() || is_refused { SETTLING_S } else { SILENT_S };
        let is_due = |chain_time: u64| chain_time.max(clock::now()) >= since.unwrap_or(0) + wait_s;
        if buyer.chain().is_err() {
            // Where no money moves, only a receipt could say less than was signed.
            let is_given_up = clock::now() >= since.unwrap_or(0) + SETTLING_S;
            let counted = if is_refused { Usdc::ZERO } else { lease.channel.signed() };
            return Ok(if is_given_up { Tidied::Settled(counted) } else { Tidied::NotYet });
        }
        if holdings.is_some_and(|it| it.locked() > Usdc::ZERO && is_due(it.time)) {
            withdrawal::step(buyer, &lease.channel, &session.voucher_key).await?;
            return Ok(Tidied::Withdrawing);
        }
        Ok(Tidied::NotYet)
    }
}
