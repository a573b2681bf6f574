//! A lease as a ledger holds it, and as a report shows it.

use std::collections::BTreeMap;

use gpumart_protocol::{Label, Tenant, Usdc};

use crate::{Channel, Settlement};

/// How long a settlement must stand before no reorganisation is expected to undo it.
pub const FINALITY_S: u64 = 30;

/// One lease. `R` is what its side keeps beside the money.
#[derive(Debug, Clone, PartialEq)]
pub struct Entry<R> {
    /// In Unix seconds.
    pub opened_at: u64,
    /// Its channel.
    pub channel: Channel,
    /// The rest.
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

impl<R> Entry<R> {
    /// Takes what the chain shows now as the outcome.
    pub fn observe(&mut self, money: Option<Settlement>, now: u64) {
        let same = self.settled.filter(|old| Some(old.money) == money);
        let at = same.map_or(now, |old| old.at);
        let is_final = now >= at.saturating_add(FINALITY_S);
        self.settled = money.map(|money| Settled { at, money, is_final });
    }

    /// Whether there is nothing left to watch.
    pub fn is_final(&self) -> bool {
        self.settled.is_some_and(|settled| settled.is_final)
    }
}

/// A settled lease, for a report of costs or earnings.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Statement {
    /// When the lease began, in Unix seconds.
    pub opened_at: u64,
    /// The provider, or the payer.
    pub party: String,
    /// Who had it, on a private network.
    pub tenant: Option<Tenant>,
    /// The model.
    pub gpu: Label,
    /// The MIG profile, if it was a slice.
    pub slice: Option<Label>,
    /// The buyer's labels.
    pub labels: BTreeMap<Label, Label>,
    /// The metered time, if a receipt says it.
    pub seconds: u64,
    /// What changed hands.
    pub charged: Usdc,
    /// What this side paid in gas for it.
    pub gas_wei: u128,
}
