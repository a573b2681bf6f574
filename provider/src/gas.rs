//! Has the host's offers follow the price of gas.

use std::sync::Arc;

use gpumart_net::clock;
use gpumart_seller::{GasPolicy, GasState};

use crate::{lease::Leases, system_env::SystemEnv};

/// Sets the minimum charge, and pauses or resumes selling. Returns whether ETH is running low,
/// or `None` if the chain does not answer.
pub(crate) async fn check(policy: GasPolicy, leases: &Leases<SystemEnv>) -> Option<bool> {
    let old = {
        let selling = &leases.allocator.borrow().selling;
        GasState { min_charge: selling.min_charge.current, paused: selling.paused }
    };
    let (new, is_low) = policy.check(&leases.env.rail, old, leases.unsettled().len()).await?;
    leases.allocator.send_if_modified(|allocator| {
        if new.min_charge != old.min_charge {
            allocator.selling.min_charge.set(new.min_charge, clock::now());
        }
        (allocator.selling.paused, allocator.selling.is_gas_low) = (new.paused, is_low);
        new != old
    });
    Some(is_low)
}

pub(crate) async fn watch(policy: GasPolicy, leases: Arc<Leases<SystemEnv>>) {
    GasPolicy::watch(&leases.env.rail, || check(policy, &leases)).await;
}
