//! One tab, as its seller keeps it. It does no I/O and reads no clock.

use std::collections::BTreeMap;

use gpumart_payments::{LedgerEntry, Rejection, TransferDryRun, VerifiedPayment, x402::Scheme};
use gpumart_protocol::{B256, Label, Tenant, TokenPrices, Usage, Usdc};
use gpumart_seller::quota::{Customer, DAY_S, QuotaUse};
use serde::{Deserialize, Serialize};

use crate::wire::idle_limit_s;

/// A tab takes no calls after this long, so a seller is paid far within the withdrawal delay.
const MAX_AGE_S: u64 = 3600;
/// Each adds a call to every read of the channel.
const MAX_DEPOSITS: usize = 64;

/// What a seller's ledger keeps of a tab, beside its channel.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SoldTab {
    /// The hash of its name, which is a secret.
    pub name: B256,
    /// The model.
    pub model: Label,
    /// The prices when it was opened.
    pub prices: TokenPrices,
    /// The minimum charge then.
    pub min_charge: Usdc,
    /// The member that opened it, on a private network.
    pub tenant: Option<Tenant>,
    /// What has been delivered, of calls in flight too.
    pub used: Usage,
    /// Whether it has had a call that did not fail through the seller.
    pub owes_minimum: bool,
    /// Its charge, which is fixed when it closes.
    pub charge: Option<Usdc>,
}

#[derive(Debug, Clone, Copy)]
struct InFlight {
    ceiling: Usage,
    delivered: Usage,
}

/// A tab, with its calls in flight.
pub(super) struct TabState {
    pub(super) entry: LedgerEntry<SoldTab>,
    /// What the calls that have ended were billed for.
    finished: Usage,
    calls: BTreeMap<u64, InFlight>,
    calls_begun: u64,
    /// What a stock client has been told that it was charged. Its next voucher is this plus its quote.
    acknowledged: Usdc,
    pub(super) active_at: u64,
    /// Whether it takes no more calls.
    pub(super) is_retired: bool,
    /// Whether it was open at a restart, and so waits for the buyer's count of what was delivered.
    pub(super) is_interrupted: bool,
}

pub(super) fn refusal(fault: &str, why: impl ToString) -> Rejection {
    Rejection::new(Scheme::BatchSettlement, fault, why)
}

pub(super) fn closed() -> Rejection {
    refusal("channel_busy", "that tab is closed: pay this quote, which opens another")
}

impl TabState {
    pub(super) fn new(entry: LedgerEntry<SoldTab>, is_interrupted: bool, now: u64) -> Self {
        let (finished, (calls, calls_begun, acknowledged)) =
            (entry.record.used, Default::default());
        Self {
            entry,
            finished,
            calls,
            calls_begun,
            acknowledged,
            active_at: now,
            is_retired: is_interrupted,
            is_interrupted,
        }
    }

    /// The total that must be signed for the calls so far, and for `more`.
    pub(super) fn need(&self, more: Usage) -> Usdc {
        let most =
            self.calls.values().map(|it| it.ceiling).sum::<Usage>().plus(self.finished).plus(more);
        self.entry.record.prices.charge(most).max(self.entry.record.min_charge)
    }

    /// What to ask of a stock client for `more`, unless the deposit has no room for that.
    pub(super) fn quote(&self, more: Usage) -> Option<Usdc> {
        let deposited = self.entry.channel.deposited();
        let fits = self.need(more) <= deposited || deposited == Usdc::ZERO;
        fits.then(|| self.need(more).saturating_sub(self.acknowledged))
    }

    /// Takes a payment, and begins its call if the highest voucher and the deposit cover it.
    pub(super) fn begin(
        &mut self,
        payment: &VerifiedPayment,
        ceiling: Usage,
        now: u64,
    ) -> Result<u64, Rejection> {
        if self.is_retired {
            return Err(closed());
        }
        let (need, channel) = (self.need(ceiling), &mut self.entry.channel);
        // Each of a stock client's first calls brings a deposit. One is sent, and the others are
        // noted, so that they are refunded if anyone else sends them.
        let is_prompt = payment.transfer().is_none_or(|it| it.valid_before < now + MAX_AGE_S);
        if channel.transfers().len() < MAX_DEPOSITS && is_prompt {
            payment.expect_transfer(channel, &TransferDryRun::default());
        }
        payment.raise(channel);
        if need > channel.deposited() {
            return Err(refusal("cumulative_exceeds_balance", "the tab's deposit is used up"));
        }
        if need > channel.signed() {
            // The client has lost an answer, and so has a lower total than we thought.
            self.acknowledged =
                self.acknowledged.min(payment.total(channel).saturating_sub(payment.quoted));
            let why =
                format!("the tab's calls may cost {need}, and only {} is signed", channel.signed());
            return Err(refusal("cumulative_below_claimed", why));
        }
        (self.calls_begun, self.active_at) = (self.calls_begun + 1, now);
        self.calls.insert(self.calls_begun, InFlight { ceiling, delivered: Usage::default() });
        Ok(self.calls_begun)
    }

    /// The charge to tell a stock client of, for a voucher of `total` that paid a quote of `quoted`.
    pub(super) fn acknowledge(&mut self, total: Usdc, quoted: Usdc) -> Usdc {
        let charged = total.saturating_sub(self.acknowledged).min(quoted);
        self.acknowledged = self.acknowledged.max(total);
        charged
    }

    pub(super) fn deliver(&mut self, call: u64, usage: Usage) {
        self.calls.entry(call).and_modify(|it| it.delivered = usage.at_most(it.ceiling));
        self.entry.record.used =
            self.calls.values().map(|it| it.delivered).sum::<Usage>().plus(self.finished);
        self.entry.record.owes_minimum |= usage.tokens() > 0;
    }

    pub(super) fn end(&mut self, call: u64, is_excused: bool, now: u64) {
        self.finished =
            self.finished.plus(self.calls.remove(&call).map(|it| it.delivered).unwrap_or_default());
        self.entry.record.owes_minimum |= !is_excused;
        self.active_at = now;
    }

    /// Takes the buyer's count of the whole tab, if a restart has lost part of ours.
    pub(super) fn take_count(&mut self, counted: Usage) {
        let record = &mut self.entry.record;
        let is_more = record.prices.picos(counted) > record.prices.picos(record.used);
        if std::mem::take(&mut self.is_interrupted) && is_more && record.charge.is_none() {
            (record.used, record.owes_minimum) = (counted, true);
        }
    }

    pub(super) fn has_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    /// Whether it has been open, or idle, for long enough. Quotas count a tab for one day only.
    pub(super) fn has_expired(&self, idle_s: u64, now: u64) -> bool {
        let (record, opened_at) = (&self.entry.record, self.entry.opened_at);
        let idle_s = idle_limit_s(idle_s, record.prices.charge(record.used), record.min_charge);
        let is_idle = !self.has_calls() && now > self.active_at + idle_s;
        is_idle
            || (!self.is_interrupted
                && (now >= opened_at + MAX_AGE_S || now / DAY_S != opened_at / DAY_S))
    }

    /// Fixes its charge, and returns it.
    pub(super) fn close(&mut self) -> Usdc {
        let (record, signed) = (&mut self.entry.record, self.entry.channel.signed());
        let least = if record.owes_minimum { record.min_charge } else { Usdc::ZERO };
        *record.charge.get_or_insert(record.prices.charge(record.used).max(least).min(signed))
    }

    /// What it counts for under the quotas.
    pub(super) fn quota_use(&self) -> QuotaUse {
        let LedgerEntry { opened_at, channel, record, .. } = &self.entry;
        let customer = Customer { tenant: record.tenant.clone(), payer: Some(channel.payer()) };
        let spent = record.charge.unwrap_or_else(|| self.need(Usage::default()));
        QuotaUse { customer, gpus: 0, time: (0, 0), spent: (opened_at / DAY_S, spent) }
    }
}
