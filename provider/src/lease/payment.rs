//! Taking one payment for a lease. The lease's task does this, so a channel takes one at a time.

use gpumart_node::{clock, http::ApiError};
use gpumart_payments::{Answer, Authentic, Channel, Entry, Rejection};
use gpumart_protocol::{B256, EndReason, Limits, Tariff, Usdc};

use super::{Leases, Record, life::Event, status_of, task::Task};
use crate::job::Outcome;

/// A paid request.
pub(crate) struct Purchase {
    /// A digest of its route, body and payment.
    pub(crate) request: B256,
    pub(crate) payment: Authentic,
    pub(crate) seconds: u64,
    /// Whether it asks for a new lease, and not for more of this one.
    pub(crate) opens: bool,
}

/// Why a paid request failed.
pub(crate) enum Refusal {
    /// The payment is at fault, which calls for a 402.
    Payment(Rejection),
    Other(ApiError),
}

impl From<Rejection> for Refusal {
    fn from(rejection: Rejection) -> Self {
        Self::Payment(rejection)
    }
}

impl From<ApiError> for Refusal {
    fn from(error: ApiError) -> Self {
        Self::Other(error)
    }
}

impl Record {
    /// What `seconds` more would cost on a lease that has `signed` so far.
    pub(crate) fn price_of(
        &self,
        seconds: u64,
        tariff: &Tariff,
        signed: Usdc,
    ) -> Result<Usdc, ApiError> {
        let total = self.life.paid_seconds().saturating_add(seconds);
        if seconds == 0 || total > Limits::MAX_SECONDS {
            let message = format!("a lease is paid for 1 to {} seconds", Limits::MAX_SECONDS);
            return Err(ApiError::bad_request("bad_request", message));
        }
        Ok(tariff.payment(signed, total))
    }
}

impl Leases {
    /// Checks a payment's amounts, and its deposit's deadline by the clock that will judge it.
    pub(crate) async fn check(
        &self,
        payment: &Authentic,
        channel: &Channel,
        amount: Usdc,
    ) -> Result<(), Rejection> {
        let mut now = clock::now();
        if payment.has_deposit() {
            now = self.chain.time(now).await?;
        }
        payment.check(channel, amount, now)
    }
}

impl Task {
    pub(super) async fn pay(&mut self, purchase: &Purchase) -> Result<Answer, Refusal> {
        let taken = self.take(purchase).await;
        if self.entry.record.life.is_funding() {
            let why = Outcome::because(EndReason::ProviderFailed, "the first payment failed");
            self.apply(Event::End(why)).await;
        }
        taken
    }

    async fn take(&mut self, purchase: &Purchase) -> Result<Answer, Refusal> {
        let Purchase { request, ref payment, seconds, opens } = *purchase;
        let (leases, id) = (self.leases.clone(), self.terms.lease);
        if let Some(answer) = leases.ledger.answer(id, request).await.map_err(ApiError::internal)? {
            return Ok(answer);
        }
        if opens && leases.entry(id).await?.is_some() {
            return Err(Rejection::spent().into());
        }
        let Entry { channel, record, .. } = &self.entry;
        let amount = record.price_of(seconds, &self.terms.tariff(), channel.signed())?;
        leases.check(payment, channel, amount).await?;

        let mut mined = None;
        if payment.has_deposit() {
            // On disk first, so that after a crash we look for the deposit and return it.
            payment.expect_deposit(&mut self.entry.channel);
            leases.ledger.write(&self.entry, None).await.map_err(ApiError::internal)?;
            if let Some(spec) = self.new.take() {
                self.folder.create(spec).await.map_err(ApiError::internal)?;
            }
            mined = leases.sender.fund(payment, &mut self.entry.channel).await?;
        }

        // The payment counts only once it is on disk.
        let mut paid = self.entry.clone();
        payment.credit(&mut paid.channel)?;
        let effect = paid.record.life.handle(Event::Paid { seconds });
        let header = leases.payee.acknowledge(&paid.channel, amount, mined);
        let body = serde_json::to_string(&status_of(&paid)).map_err(ApiError::internal)?;
        let answer = Answer { request, header, body };
        leases.ledger.write(&paid, Some(answer.clone())).await.map_err(ApiError::internal)?;
        self.entry = paid;

        if let Err(error) = self.folder.note_paid(self.entry.record.life.paid_seconds()) {
            tracing::error!(lease = %id, "cannot tell the worker of a payment: {error}");
        }
        if opens {
            let what = self.terms.slice.as_ref().unwrap_or(&self.terms.gpu);
            tracing::info!(lease = %id, "leased {} × {what} to {}", self.terms.count, payment.channel.payer());
        }
        self.carry_out(effect);
        Ok(answer)
    }
}
