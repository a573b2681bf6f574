//! Keeps each lease's quota usage in step with the ledger.

use std::collections::BTreeMap;

use gpumart_net::http::ApiError;
use gpumart_protocol::{Signed, Terms, Usdc};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{LeaseEntry, LeaseEnv, task::LeaseTask};
use gpumart_seller::quota::{Customer, DAY_S, QuotaUse, Quotas};

/// The UTC day of a lease's last payment, and what it had signed before that day.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Day {
    number: u64,
    signed_before: Usdc,
}

impl Day {
    /// Starts a new day if the date has changed. Call it before a payment is credited.
    pub(super) fn turn(&mut self, signed: Usdc, now: u64) {
        if self.number != now / DAY_S {
            *self = Self { number: now / DAY_S, signed_before: signed };
        }
    }
}

/// What each buyer has used, and what the provider has earned since it started.
#[derive(Default)]
pub(crate) struct Accounts {
    pub(crate) quotas: Mutex<Quotas>,
    /// The number of settled leases and their total charge, by end reason.
    pub(crate) totals: Mutex<BTreeMap<String, (u64, Usdc)>>,
    /// The number of requests for a lease that the host could not serve, by error code.
    pub(crate) refused: Mutex<BTreeMap<String, u64>>,
}

impl Accounts {
    pub(crate) fn note_refusal(&self, error: &ApiError) {
        if matches!(error.status.as_u16(), 409 | 503) {
            *self.refused.lock().entry(error.code.clone()).or_default() += 1;
        }
    }

    /// An open lease counts for all that it has signed, and a settled one for its charge.
    pub(crate) fn count(&self, entry: &LeaseEntry, terms: &Signed<Terms>, now: u64) {
        let LeaseEntry { channel, record, settled, .. } = entry;
        // Quotas share out hardware.
        if record.is_volume() {
            return;
        }
        let total = settled.map_or(channel.signed(), |settled| settled.money.charged);
        let counted = QuotaUse {
            customer: Customer { tenant: terms.addition(), payer: Some(channel.payer()) },
            gpus: if record.state.outcome().is_none() { terms.count } else { 0 },
            time: record.claim(terms).time(),
            spent: (record.last_day.number, total.saturating_sub(record.last_day.signed_before)),
        };
        self.quotas.lock().note(terms.lease, counted, now);
    }

    pub(crate) fn check_more(
        &self,
        entry: &LeaseEntry,
        seconds: u64,
        amount: Usdc,
        now: u64,
    ) -> Result<(), ApiError> {
        let more = (entry.record.state.paid_seconds() + seconds, amount);
        self.quotas.lock().check_more(entry.channel.lease(), more, now)
    }
}

impl<E: LeaseEnv> LeaseTask<E> {
    /// Updates the lease's quota usage. Until its first payment, the figures from admission stand.
    pub(super) fn count(&self) {
        if !self.entry.record.state.is_funding() {
            self.leases.accounts.count(&self.entry, &self.terms, self.leases.env.now());
        }
    }

    /// Checks a further payment against the quotas, and holds it until the next `count`.
    pub(super) fn allow(&self, seconds: u64, amount: Usdc) -> Result<(), ApiError> {
        let is_leaving = self.leases.allocator.borrow().deadlines.until.is_some();
        if self.entry.record.is_volume() && (self.leases.seller.storage_mib == 0 || is_leaving) {
            return Err(ApiError::conflict("not_sold", "this host no longer sells storage"));
        }
        let (lease, now) = (self.terms.lease, self.leases.env.now());
        let paid_s = self.entry.record.state.paid_seconds() + seconds;
        let mut quotas = self.leases.accounts.quotas.lock();
        quotas.check_more(lease, (paid_s, amount), now)?;
        quotas.spend(lease, amount, now);
        Ok(())
    }
}
