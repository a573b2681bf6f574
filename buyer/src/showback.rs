//! What stands in for the chain on a network that has none: the ledger's own record of a lease.

use gpumart_payments::OnChainState;

use crate::buyer::Lease;

/// A lease can be held for long, and its provider away. One that has no receipt this long after
/// its job's time is over is counted at all that was signed.
const RECEIPT_PATIENCE_S: u64 = 2 * 24 * 3600;

pub(crate) fn holdings(lease: &Lease, now: u64) -> OnChainState {
    let (channel, plan) = (&lease.channel, &lease.record.plan);
    if lease.record.token.is_none() {
        let pending = channel.transfers().iter().filter(|it| now < it.valid_before).cloned();
        return OnChainState { pending: pending.collect(), time: now, ..OnChainState::default() };
    }
    let is_overdue = plan.passed_s(lease.opened_at, now) > plan.job_seconds + RECEIPT_PATIENCE_S;
    match lease.settled {
        Some(settled) => OnChainState::closed_at(settled.money.charged),
        None if is_overdue => OnChainState::closed_at(channel.signed()),
        None => channel.promised(),
    }
}
