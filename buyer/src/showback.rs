//! Derives a channel's state from the ledger, on a network that has no chain.

use gpumart_payments::OnChainState;

use crate::buyer::Lease;

/// This is long because a lease can be held, or its provider away. A lease with no receipt this
/// long after its job's time limit is counted as costing all that was signed.
const RECEIPT_TIMEOUT_S: u64 = 2 * 24 * 3600;

pub(crate) fn holdings(lease: &Lease, now: u64) -> OnChainState {
    let (channel, plan) = (&lease.channel, &lease.record.plan);
    if lease.record.token.is_none() {
        let pending = channel.transfers().iter().filter(|it| now < it.valid_before).cloned();
        return OnChainState { pending: pending.collect(), time: now, ..OnChainState::default() };
    }
    let is_overdue = plan.passed_s(lease.opened_at, now) > plan.job_seconds + RECEIPT_TIMEOUT_S;
    match lease.settled {
        Some(settled) => OnChainState::closed_at(settled.money.charged),
        None if is_overdue => OnChainState::closed_at(channel.signed()),
        None => channel.promised(),
    }
}
