//! One tab, as its buyer keeps it. It does no I/O and reads no clock.

use std::collections::BTreeMap;

use gpumart_net::Multiaddr;
use gpumart_payments::{LedgerEntry, Transfer, UnsignedPayment};
use gpumart_protocol::{B256, Label, PeerKey, TokenPrices, Usage, Usdc};
use serde::{Deserialize, Serialize};

use crate::wire::{USUAL_IDLE_S, idle_limit_s};

/// A little less than a seller allows, so that no call meets a closed tab.
const MAX_AGE_S: u64 = 3500;
/// How many tokens may be on their way when a stream is cut off.
const IN_TRANSIT_TOKENS: u64 = 64;
/// A deposit's authorization lasts two minutes.
const FUNDING_TIMEOUT_S: u64 = 100;

/// Who sells, and at what prices.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SellerTerms {
    /// Its key.
    pub provider: PeerKey,
    /// Where it was reached.
    pub addresses: Vec<Multiaddr>,
    /// The model.
    pub model: Label,
    /// Its prices.
    pub prices: TokenPrices,
    /// The least that a tab costs.
    pub min_charge: Usdc,
}

/// What a buyer's ledger keeps of a tab, beside its channel. Its name is a secret, so it has no `Debug`.
#[derive(Clone, Serialize, Deserialize)]
pub struct BoughtTab {
    /// The name in its base URL.
    pub name: B256,
    /// Its seller.
    pub seller: SellerTerms,
    /// The labels that its cost is reported under.
    #[serde(default)]
    pub labels: BTreeMap<Label, Label>,
    /// The bills that were accepted, and the buyer's own count of the calls that got none.
    pub used: Usage,
    /// When it last had a call, in Unix seconds.
    pub active_at: u64,
    /// What the seller has answered that it charges.
    pub stated_charge: Option<Usdc>,
    /// How the seller has cheated, if it has.
    pub accusation: Option<String>,
}

/// A tab in the buyer's ledger.
pub type TabEntry = LedgerEntry<BoughtTab>;

/// How a call has ended.
#[derive(Debug, Clone, Copy)]
pub(super) enum Ending {
    /// It costs this, which may be nothing.
    Billed(Usage),
    /// It was cut off after this much, and the seller may have sent more.
    Cut(Usage),
}

/// Whether a tab can take a call.
pub(super) enum Room {
    /// It can, once this total is signed.
    At(Usdc),
    /// It can when other calls have ended.
    Later,
    /// It never can.
    None,
}

/// A tab, with its calls in flight.
pub(super) struct TabState {
    pub(super) entry: TabEntry,
    /// It goes with every call until the seller has acknowledged one.
    pub(super) deposit: Option<Transfer>,
    capacity: Usdc,
    ceilings: Vec<Usage>,
    /// What the calls that were cut off may have cost beyond their counts.
    unknown: Usage,
    pub(super) calls_begun: u32,
    pub(super) is_retired: bool,
}

impl TabState {
    pub(super) fn new(entry: TabEntry, deposit: Transfer) -> Self {
        let (ceilings, unknown, calls_begun, is_retired) = Default::default();
        Self {
            entry,
            capacity: deposit.amount,
            deposit: Some(deposit),
            ceilings,
            unknown,
            calls_begun,
            is_retired,
        }
    }

    /// Its charge if it had `more` too.
    pub(super) fn charge(&self, more: Usage) -> Usdc {
        let BoughtTab { seller, used, .. } = &self.entry.record;
        seller.prices.charge(used.plus(more)).max(seller.min_charge)
    }

    /// The least and the most that it can cost in the end.
    pub(super) fn cost(&self) -> [Usdc; 2] {
        let signed = self.entry.channel.signed();
        self.entry
            .settled
            .map_or([self.charge(Usage::default()).min(signed), signed], |it| [it.money.charged; 2])
    }

    /// The most that an honest seller claims: if all that it sent has arrived, and if not.
    pub(super) fn fair_charges(&self) -> [Usdc; 2] {
        [
            self.unknown.at_most(Usage { output: IN_TRANSIT_TOKENS, ..Usage::default() }),
            self.unknown,
        ]
        .map(|it| self.charge(it))
    }

    pub(super) fn room_for(&self, ceiling: Usage, now: u64) -> Room {
        let total = self.charge(self.ceilings.iter().copied().sum::<Usage>().plus(ceiling));
        let is_half_used = self.charge(ceiling) > self.capacity.share(1, 2);
        match total <= self.capacity {
            _ if self.is_retired || self.has_expired(now) => Room::None,
            true => Room::At(total),
            false if self.has_calls() && !is_half_used => Room::Later,
            false => Room::None,
        }
    }

    /// Begins a call, for which [`Self::room_for`] has given `total`.
    pub(super) fn begin(&mut self, ceiling: Usage, total: Usdc, now: u64) -> UnsignedPayment {
        self.ceilings.push(ceiling);
        (self.calls_begun, self.entry.record.active_at) = (self.calls_begun.wrapping_add(1), now);
        let signed = self.entry.channel.signed();
        self.entry.channel.promise(signed, total.max(signed), self.deposit.clone())
    }

    pub(super) fn end(&mut self, ceiling: Usage, ending: Ending, now: u64) {
        self.ceilings.iter().position(|it| *it == ceiling).map(|at| self.ceilings.swap_remove(at));
        let (Ending::Billed(usage) | Ending::Cut(usage)) = ending;
        (self.entry.record.used, self.entry.record.active_at) =
            (self.entry.record.used.plus(usage), now);
        // The two sides' totals may differ from here on.
        if let Ending::Cut(_) = ending {
            let rest = Usage {
                input: ceiling.input - usage.input,
                cached: 0,
                output: ceiling.output - usage.output,
            };
            (self.unknown, self.is_retired) = (self.unknown.plus(rest), true);
        }
    }

    pub(super) fn has_calls(&self) -> bool {
        !self.ceilings.is_empty()
    }

    pub(super) fn has_expired(&self, now: u64) -> bool {
        let (BoughtTab { seller, used, active_at, .. }, opened_at) =
            (&self.entry.record, self.entry.opened_at);
        let idle_s = idle_limit_s(USUAL_IDLE_S, seller.prices.charge(*used), seller.min_charge);
        let age_s =
            if self.deposit.is_some() && !self.has_calls() { FUNDING_TIMEOUT_S } else { MAX_AGE_S };
        (!self.has_calls() && now >= active_at + idle_s) || now >= opened_at + age_s
    }
}
