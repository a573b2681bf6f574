//! Selling only while the provider can pay for gas, and a lease's minimum charge covers it.

use std::{sync::Arc, time::Duration};

use gpumart_protocol::Usdc;

use crate::{
    lease::Leases,
    machine::{Machine, Rail},
};

const CHECK_EVERY: Duration = Duration::from_secs(10);
/// A deposit, and a close with its pay-out.
pub(crate) const GAS_PER_LEASE: u128 = 350_000;
const WEI_PER_ETH: u128 = 1_000_000_000_000_000_000;
/// Below this many leases' gas, the operator is warned.
const LOW_LEASES: u128 = 100;

/// What the operator has said about gas.
#[derive(Debug, Clone, Copy)]
pub(crate) struct GasPolicy {
    pub(crate) max_fee_wei: u128,
    /// USDC for one ETH, or zero where gas is test money.
    pub(crate) eth_price: Usdc,
    pub(crate) min_charge: Usdc,
}

impl GasPolicy {
    /// Why not to sell. The `open` leases must still be closed, so their gas is set aside.
    fn objection(&self, price_wei: u128, balance_wei: u128, open: usize) -> Option<&'static str> {
        let lease_wei = price_wei.saturating_mul(GAS_PER_LEASE);
        let lease_micros = lease_wei.saturating_mul(self.eth_price.into()) / WEI_PER_ETH;
        if price_wei > self.max_fee_wei {
            Some("gas costs more than its cap")
        } else if lease_micros > self.min_charge.into() {
            Some("a lease's gas costs more than the minimum charge")
        } else if balance_wei < lease_wei.saturating_mul(open as u128 + 2) {
            Some("it has too little ETH for gas")
        } else {
            None
        }
    }

    /// Pauses or resumes selling. Says whether the ETH is running low, if the chain answers.
    pub(crate) async fn check(&self, leases: &Leases<Machine>) -> Option<bool> {
        let Rail { chain, sender } = leases.world.rail.as_ref()?;
        let (price_wei, balance) =
            tokio::try_join!(chain.gas_price(), chain.gas_balance(sender.address())).ok()?;
        let balance_wei = balance.saturating_to();
        let objection = self.objection(price_wei, balance_wei, leases.unsettled());
        leases.stock.send_if_modified(|stock| {
            match (std::mem::replace(&mut stock.paused, objection), objection) {
                (old, new) if old == new => return false,
                (_, Some(why)) => tracing::warn!("selling is paused: {why}"),
                (_, None) => tracing::info!("selling again"),
            }
            true
        });
        Some(balance_wei < price_wei.saturating_mul(GAS_PER_LEASE * LOW_LEASES))
    }

    pub(crate) async fn watch(self, leases: Arc<Leases<Machine>>) {
        let Some(Rail { sender, .. }) = &leases.world.rail else { return };
        let mut was_low = false;
        loop {
            let is_low = self.check(&leases).await.unwrap_or(was_low);
            if is_low && !was_low {
                tracing::warn!("gas is running low: send ETH to {}", sender.address());
            }
            was_low = is_low;
            tokio::time::sleep(CHECK_EVERY).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selling_pauses_when_gas_is_dear_or_short() {
        let [eth_price, min_charge] = ["2000", "0.07"].map(|amount| amount.parse().unwrap());
        let policy = GasPolicy { max_fee_wei: 1_000_000_000, eth_price, min_charge };
        // At 0.1 gwei, a lease's gas is 0.000035 ETH, which is 0.07 USDC.
        let (price, lease) = (100_000_000, 35_000_000_000_000);
        assert_eq!(policy.objection(price, lease * 5, 3), None);
        assert!(policy.objection(price, lease * 5, 4).unwrap().contains("too little ETH"));
        assert!(policy.objection(price + 10_000, u128::MAX, 0).unwrap().contains("minimum charge"));
        let test_money = GasPolicy { eth_price: Usdc::ZERO, ..policy };
        assert_eq!(test_money.objection(price * 10, u128::MAX, 0), None);
        assert!(test_money.objection(price * 11, u128::MAX, 0).unwrap().contains("cap"));
    }
}
