//! Takes payments. The lease's task does this, so a channel takes one payment at a time.

use std::sync::Arc;

use axum::http::StatusCode;
use gpumart_net::http::ApiError;
use gpumart_payments::{
    Channel, LedgerEntry, PaidResponse, PaymentMethod, Rejection, Transfer, TransferDryRun,
    VerifiedPayment, x402::Scheme,
};
use gpumart_protocol::{B256, EndReason, Tariff, Tenant, Usdc};
use gpumart_runtime::job::Outcome;
use gpumart_seller::funding;
use tokio::sync::{mpsc::error::TrySendError, oneshot};

use super::{
    Event, Lease, LeaseEnv, LeaseRecord, Leases,
    admission::{LeaseOrder, price},
    env::JobProcess,
    seller::bad,
    status_of,
    task::{Command, LeaseTask, PayError, Purchase},
};

fn check_length(scheme: Scheme, seconds: u64) -> Result<(), ApiError> {
    let why = "unused time of an `exact` payment is not refunded, so it buys 600 seconds at most";
    if scheme.can_buy(seconds) { Ok(()) } else { Err(bad(why)) }
}

fn not_recorded(error: anyhow::Error) -> ApiError {
    tracing::error!("a payment is refused: {error:#}");
    let message = "the provider cannot record the payment, and has not taken it";
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "not_recorded", message)
}

fn not_prepared(error: std::io::Error) -> ApiError {
    let code = match error.kind() {
        std::io::ErrorKind::ResourceBusy => "no_slice",
        std::io::ErrorKind::QuotaExceeded => "no_disk",
        _ => return not_recorded(error.into()),
    };
    tracing::warn!("a lease is refused: {error}");
    ApiError::conflict(code, format!("{error}; nothing was taken"))
}

impl LeaseRecord {
    /// The amount that a 402 asks for `seconds` more. With escrow it is always the same, so that a
    /// client that lost a response signs the same voucher again. Any rounding up is refunded.
    pub(crate) fn quote(
        &self,
        seconds: u64,
        tariff: &Tariff,
        channel: &Channel,
    ) -> Result<Usdc, ApiError> {
        let least = self.price(seconds, tariff, channel)?;
        let is_refunded = PaymentMethod::from(channel.scheme()).refunds_unused_time();
        let rounded_up = Tariff { min_charge: least, ..*tariff }.charge(seconds);
        Ok(if is_refunded { rounded_up } else { least })
    }

    /// The least that pays for `seconds` more.
    fn price(&self, seconds: u64, tariff: &Tariff, channel: &Channel) -> Result<Usdc, ApiError> {
        check_length(channel.scheme(), seconds)?;
        price(tariff, channel.signed(), &self.state, seconds)
    }
}

impl<E: LeaseEnv> Leases<E> {
    /// Opens a lease with its first payment. `request` is a digest of the route, body and payment.
    pub async fn open(
        self: &Arc<Self>,
        mut order: LeaseOrder,
        payment: VerifiedPayment,
        request: B256,
    ) -> Result<PaidResponse, PayError> {
        let (channel, seconds) = (payment.channel.clone(), order.request.seconds);
        if self.find(channel.lease()).await?.is_none() {
            check_length(channel.scheme(), seconds)?;
            order.check_method(self.env.method(&channel))?;
            self.check_room(&mut order, Some(channel.payer()))?;
        }
        let first = (order.amount, seconds);
        self.open_with(payment, request, first, || self.admit(order, channel, request)).await
    }

    /// Takes the first payment, of an amount for some seconds. `admit` is called once that is sound.
    pub(super) async fn open_with(
        &self,
        payment: VerifiedPayment,
        request: B256,
        (amount, seconds): (Usdc, u64),
        admit: impl FnOnce() -> Result<Lease<E::Job>, ApiError>,
    ) -> Result<PaidResponse, PayError> {
        let (channel, scheme) = (&payment.channel, payment.channel.scheme());
        let (lease, dry_run) = match self.find(channel.lease()).await? {
            Some(lease) => (lease, None),
            None => {
                self.seller.policy.check_payer(channel.payer())?;
                match funding::verify(&self.env, &payment, channel, amount).await {
                    Ok(dry_run) => (admit()?, dry_run),
                    // The same request, sent twice at once, may have used the payment meanwhile.
                    Err(refusal) => (self.find(channel.lease()).await?.ok_or(refusal)?, None),
                }
            }
        };
        let purchase = Purchase { request, payment, seconds, is_opening: true, dry_run };
        self.buy(&lease, purchase).await?.ok_or_else(|| Rejection::spent(scheme).into())
    }

    /// Adds paid time to a lease.
    pub async fn extend(
        &self,
        lease: &Lease<E::Job>,
        seconds: u64,
        payment: VerifiedPayment,
        request: B256,
    ) -> Result<PaidResponse, PayError> {
        let purchase = Purchase { request, payment, seconds, is_opening: false, dry_run: None };
        self.buy(lease, purchase).await?.ok_or_else(|| ApiError::ended().into())
    }

    /// Hands a payment to the lease's task, which finishes it even if the caller hangs up. Once the
    /// lease has ended, this returns only a response stored for the same request.
    async fn buy(
        &self,
        lease: &Lease<E::Job>,
        purchase: Purchase,
    ) -> Result<Option<PaidResponse>, PayError> {
        let ((reply, answer), request) = (oneshot::channel(), purchase.request);
        let command = Command::Pay(purchase.into(), reply);
        if let Err(TrySendError::Full(_)) = lease.commands.try_send(command) {
            let message = "too many calls are waiting for this lease";
            return Err(ApiError::conflict("busy", message).into());
        }
        if let Ok(answer) = answer.await {
            return answer.map(Some);
        }
        Ok(self.env.answer(lease.terms.lease, request).await.map_err(ApiError::internal)?)
    }
}

impl<E: LeaseEnv> LeaseTask<E> {
    pub(super) async fn pay(&mut self, purchase: &Purchase) -> Result<PaidResponse, PayError> {
        let taken = self.take(purchase).await;
        self.count();
        // If only the ledger failed, the money has moved, and the same request may come again.
        let may_repeat =
            self.entry.channel.deposited() > Usdc::ZERO && matches!(taken, Err(PayError::Other(_)));
        // Another request with the same payment may overtake the one that opened the lease.
        let LeaseRecord { state, opened_by, .. } = &self.entry.record;
        if state.is_funding() && *opened_by == purchase.request && !may_repeat {
            let why = Outcome::because(EndReason::ProviderFailed, "the first payment failed");
            self.apply(Event::End(why)).await;
        }
        taken
    }

    async fn take(&mut self, purchase: &Purchase) -> Result<PaidResponse, PayError> {
        let Purchase { request, ref payment, seconds, is_opening, .. } = *purchase;
        let (leases, id) = (self.leases.clone(), self.terms.lease);
        if let Some(answer) = leases.env.answer(id, request).await.map_err(ApiError::internal)? {
            return Ok(answer);
        }
        let LedgerEntry { channel, record, .. } = &self.entry;
        if is_opening {
            // Another lease on this channel may have opened and ended since `open` looked.
            let is_second = self.new.is_some() && leases.entry(id).await?.is_some();
            if is_second || !record.state.is_funding() || record.opened_by != request {
                return Err(Rejection::spent(channel.scheme()).into());
            }
        }
        let mut amount = record.price(seconds, &self.terms.tariff(), channel)?;
        // Our own buyer computes its vouchers from the tariff, and does not ask for a quote.
        if !is_opening && payment.total(channel) != channel.signed().saturating_add(amount) {
            amount = record.quote(seconds, &self.terms.tariff(), channel)?;
        }
        let dry_run = match is_opening {
            true => purchase.dry_run.clone(),
            false => {
                if let Err(refusal) = self.allow(seconds, amount) {
                    self.entry.record.state.handle(Event::Refused(refusal.to_string()));
                    return Err(refusal.into());
                }
                let mut channel = channel.clone();
                // A deposit may have been mined after we gave up on it.
                if payment.transfer().is_none() && payment.total(&channel) > channel.deposited() {
                    let holdings = self.tick_during(leases.env.holdings(&channel)).await;
                    let unreadable = |why| Rejection::chain_unreadable(channel.scheme(), &why);
                    let holdings = holdings.map_err(unreadable)?;
                    channel.observe(&holdings);
                    self.entry.channel = channel.clone();
                }
                self.tick_during(funding::verify(&leases.env, payment, &channel, amount)).await?
            }
        };
        let mined = match payment.transfer() {
            Some(transfer) => self.fund(payment, transfer, dry_run).await?,
            None => None,
        };
        if self.entry.record.state.outcome().is_some() {
            return Err(ApiError::ended().into());
        }

        // The payment counts only once it is on disk.
        let mut paid = self.entry.clone();
        paid.record.last_day.turn(paid.channel.signed(), leases.env.now());
        payment.credit(&mut paid.channel)?;
        let effect = paid.record.state.handle(Event::Paid { seconds });
        let header = leases.env.acknowledge(&paid.channel, amount, mined);
        let body = serde_json::to_string(&status_of(&paid)).map_err(ApiError::internal)?;
        let answer = PaidResponse { request, header, body };
        leases.env.write(&paid, Some(answer.clone())).await.map_err(not_recorded)?;
        self.entry = paid;

        self.note_paid();
        if is_opening {
            leases.allocator.send_if_modified(|allocator| {
                allocator.grants.note_paid(id);
                false
            });
            let what = self.terms.slice.as_ref().unwrap_or(&self.terms.gpu);
            let member = self.terms.addition().map(|it: Tenant| it.member.to_string());
            let whom = member.unwrap_or_else(|| payment.channel.payer().to_string());
            match self.entry.record.is_volume() {
                true => {
                    tracing::info!(lease = %id, "leased a volume of {} MiB to {whom}", self.terms.limits.disk_mib)
                }
                false => {
                    tracing::info!(lease = %id, "leased {} × {what} to {whom}", self.terms.count)
                }
            }
        }
        self.carry_out(effect);
        Ok(answer)
    }

    /// Has a payment's transfer mined, and credits the channel with what the chain then holds.
    async fn fund(
        &mut self,
        payment: &VerifiedPayment,
        transfer: &Transfer,
        dry_run: Option<TransferDryRun>,
    ) -> Result<Option<B256>, PayError> {
        let leases = self.leases.clone();
        // Write first, so that after a crash we look for the transfer and account for it.
        let mut expecting = self.entry.clone();
        dry_run.iter().for_each(|it| payment.expect_transfer(&mut expecting.channel, it));
        leases.env.write(&expecting, None).await.map_err(not_recorded)?;
        self.entry = expecting;
        if let Some(spec) = self.new.take() {
            self.job.create(spec).await.map_err(not_prepared)?;
            if !self.entry.record.state.is_waiting() {
                self.equip().await.map_err(not_prepared)?;
            }
            self.job.note_paid(0).map_err(not_prepared)?;
        }

        let mut channel = self.entry.channel.clone();
        let is_unsent = dry_run.is_some_and(|it| it.is_unsent);
        let mine = funding::mine(&leases.env, &mut channel, transfer, is_unsent);
        let mined = self.tick_during(mine).await;
        self.entry.channel = channel;
        Ok(mined?)
    }
}
