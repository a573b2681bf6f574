//! Defines a lease's ledger entry, and its statement for reports.

use std::collections::BTreeMap;

use gpumart_protocol::{Label, Tenant, Usage, Usdc};

use crate::{Channel, Settlement};

/// How long a settlement must stay unchanged to be considered safe from a chain reorganisation.
pub const FINALITY_S: u64 = 30;

/// One lease in a ledger.
#[derive(Debug, Clone, PartialEq)]
pub struct LedgerEntry<R> {
    /// When the lease began, in Unix seconds.
    pub opened_at: u64,
    /// Its channel.
    pub channel: Channel,
    /// The buyer's or the provider's own data about the lease.
    pub record: R,
    /// Its outcome, once the chain has one.
    pub settled: Option<Settled>,
}

/// A lease's outcome.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Settled {
    /// When it was first seen, in Unix seconds.
    pub at: u64,
    /// The amounts.
    pub money: Settlement,
    /// Whether it was seen again [`FINALITY_S`] later. It then never changes.
    pub is_final: bool,
}

impl<R> LedgerEntry<R> {
    /// Updates the outcome from the chain. A change restarts the wait for finality.
    pub fn observe(&mut self, money: Option<Settlement>, now: u64) {
        let same = self.settled.filter(|old| Some(old.money) == money);
        let at = same.map_or(now, |old| old.at);
        let is_final = now >= at.saturating_add(FINALITY_S);
        self.settled = money.map(|money| Settled { at, money, is_final });
    }

    /// Gains what another copy of the lease has. See [`Ledger::merge`](crate::Ledger::merge).
    pub(crate) fn catch_up(&mut self, other: Self, record: fn(&mut R, R) -> bool) {
        let is_final = other.is_final();
        let is_later =
            record(&mut self.record, other.record) | (other.channel.floor > self.channel.floor);
        // A transfer that the other has not seen may still be mined, after its outcome.
        let has_news = self.channel.catch_up(other.channel);
        if is_later && !has_news && !is_final {
            self.settled = other.settled;
        }
    }

    /// Its statement as a tab, if it is settled and its deposit was ever taken.
    pub fn tab_statement(
        &self,
        party: String,
        tenant: Option<Tenant>,
        tokens: (Label, Usage),
    ) -> Option<Statement> {
        let charged = self.settled.filter(|it| it.money.deposited > Usdc::ZERO)?.money.charged;
        let (opened_at, (gpu, slice, labels, seconds, gas_wei)) =
            (self.opened_at, Default::default());
        Some(Statement {
            opened_at,
            party,
            tenant,
            gpu,
            tokens: Some(tokens),
            slice,
            labels,
            seconds,
            charged,
            gas_wei,
        })
    }

    /// Whether the outcome is final, so that the chain needs no more polling.
    pub fn is_final(&self) -> bool {
        self.settled.is_some_and(|settled| settled.is_final)
    }
}

/// A settled lease or tab, for a report of costs or earnings.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Statement {
    /// When the lease began, in Unix seconds.
    pub opened_at: u64,
    /// The provider, or the payer.
    pub party: String,
    /// The tenant that held the lease, on a private network.
    pub tenant: Option<Tenant>,
    /// The GPU model. A tab has none.
    pub gpu: Option<Label>,
    /// A tab's model, and the tokens that were bought.
    pub tokens: Option<(Label, Usage)>,
    /// The MIG profile, if it was a slice.
    pub slice: Option<Label>,
    /// The buyer's labels.
    pub labels: BTreeMap<Label, Label>,
    /// The metered time, if a receipt states it.
    pub seconds: u64,
    /// The amount paid to the provider.
    pub charged: Usdc,
    /// What this side paid in gas for it.
    pub gas_wei: u128,
}
