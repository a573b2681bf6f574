//! Keeping the quotas' account of each lease the same as the ledger's.

use gpumart_node::http::ApiError;
use gpumart_payments::LedgerEntry;
use gpumart_protocol::{Signed, Terms, Usdc};
use serde::{Deserialize, Serialize};

use super::{Leases, Record, Surroundings, task::Task};
use crate::{
    quota::{Customer, DAY_S, Use},
    stock::Claim,
};

/// The UTC day of a lease's last payment.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Day {
    number: u64,
    signed_before: Usdc,
}

impl Day {
    /// Call it before a payment is credited.
    pub(super) fn turn(&mut self, signed: Usdc, now: u64) {
        if self.number != now / DAY_S {
            *self = Self { number: now / DAY_S, signed_before: signed };
        }
    }
}

impl<S: Surroundings> Leases<S> {
    /// An open lease counts for all that it has signed, and a settled one for its charge.
    pub(crate) fn count(&self, entry: &LedgerEntry<Record>, terms: &Signed<Terms>) {
        let LedgerEntry { channel, record, settled, .. } = entry;
        let total = settled.map_or(channel.signed(), |settled| settled.money.charged);
        let counted = Use {
            customer: Customer { tenant: terms.addition(), payer: Some(channel.payer()) },
            gpus: if record.life.outcome().is_none() { terms.count } else { 0 },
            time: Claim::of(terms).time(),
            spent: (record.last_day.number, total.saturating_sub(record.last_day.signed_before)),
        };
        self.quotas().note(terms.lease, counted, self.world.now());
    }

    pub(crate) fn check_more(
        &self,
        entry: &LedgerEntry<Record>,
        seconds: u64,
        amount: Usdc,
    ) -> Result<(), ApiError> {
        let more = (entry.record.life.paid_seconds() + seconds, amount);
        self.quotas().check_more(entry.channel.lease(), more, self.world.now())
    }
}

impl<S: Surroundings> Task<S> {
    /// Until its first payment is taken, it counts as it was admitted.
    pub(super) fn count(&self) {
        if !self.entry.record.life.is_funding() {
            self.leases.count(&self.entry, &self.terms);
        }
    }

    /// Sets a further payment aside, until the next [`count`](Self::count).
    pub(super) fn allow(&self, seconds: u64, amount: Usdc) -> Result<(), ApiError> {
        let (lease, now) = (self.terms.lease, self.leases.world.now());
        let mut quotas = self.leases.quotas();
        quotas.check_more(lease, (self.entry.record.life.paid_seconds() + seconds, amount), now)?;
        quotas.spend(lease, amount, now);
        Ok(())
    }
}
