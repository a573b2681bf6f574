//! Keeps the minimum charge above a lease's gas. Pauses selling if it cannot, or ETH runs short.

use std::time::Duration;

use gpumart_net::Network;
use gpumart_payments::Rail;
use gpumart_protocol::{Tariff, Usdc};

const CHECK_EVERY: Duration = Duration::from_secs(10);
/// The gas for a deposit, and for a close with its payout.
pub const GAS_PER_CHANNEL: u128 = 350_000;
const TRANSACTIONS_PER_LEASE: u128 = 2;
/// An older L1 fee pauses nothing, since only receipts update it and a paused host gets none.
const L1_FEE_LASTS: Duration = Duration::from_secs(600);
/// This is a guess, which an operator can correct with `--eth-price`.
const ASSUMED_ETH_PRICE: Usdc = Usdc::from_micros(3_000_000_000);
const USUAL_MAX_FEE_WEI: u128 = 10_000_000_000;
const CENT_MICROS: u128 = 10_000;
const WEI_PER_ETH: u128 = 1_000_000_000_000_000_000;
/// The operator is warned once the ETH covers fewer leases than this.
const LOW_LEASES: u128 = 100;

/// An operator's settings for gas.
#[derive(Debug, Clone, Copy)]
pub struct GasPolicy {
    /// The most to pay for a unit of gas.
    pub max_fee_wei: u128,
    /// USDC for one ETH, or zero where gas is test money.
    pub eth_price: Usdc,
    /// The least that a lease or a tab costs.
    pub min_charge: Usdc,
    /// How high that may rise to cover its gas.
    pub max_min_charge: Usdc,
}

/// What follows from the price of gas and the seller's ETH.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GasState {
    /// The minimum charge now.
    pub min_charge: Usdc,
    /// Why nothing can be sold, if that is so.
    pub paused: Option<&'static str>,
}

#[derive(Debug, Clone, Copy)]
struct Fees {
    price_wei: u128,
    /// The L1 fee for each transaction.
    l1_wei: u128,
}

impl Fees {
    fn lease_wei(self) -> u128 {
        let l1_wei = self.l1_wei.saturating_mul(TRANSACTIONS_PER_LEASE);
        self.price_wei.saturating_mul(GAS_PER_CHANNEL).saturating_add(l1_wei)
    }
}

impl GasPolicy {
    /// The settings of an operator who names none but the least charge.
    pub fn usual(network: &Network, min_charge: Usdc) -> Self {
        let eth_price = if network.is_on_base() { ASSUMED_ETH_PRICE } else { Usdc::ZERO };
        Self {
            max_fee_wei: USUAL_MAX_FEE_WEI,
            eth_price,
            min_charge,
            max_min_charge: Tariff::MAX_MIN_CHARGE,
        }
    }

    /// What an amount of ETH is worth, at the operator's price.
    pub fn worth(&self, wei: u128) -> Usdc {
        Usdc::checked(wei.saturating_mul(self.eth_price.into()) / WEI_PER_ETH).unwrap_or(Usdc::MAX)
    }

    fn lease_micros(&self, fees: Fees) -> u128 {
        fees.lease_wei().saturating_mul(self.eth_price.into()) / WEI_PER_ETH
    }

    /// A lease's gas, rounded up to a cent. The charge falls only once gas is a fifth below the
    /// next step, so that a wavering gas price does not keep changing it.
    fn min_charge(&self, fees: Fees, current: Usdc) -> Usdc {
        let step = |micros: u128| {
            let rounded = Usdc::checked(micros.next_multiple_of(CENT_MICROS)).unwrap_or(Usdc::MAX);
            rounded.clamp(self.min_charge, self.max_min_charge)
        };
        let micros = self.lease_micros(fees);
        current.clamp(step(micros), step(micros + micros / 4))
    }

    /// Why selling must pause, if it must. Gas is set aside to close the `open` leases.
    fn pause_reason(&self, fees: Fees, balance_wei: u128, open: usize) -> Option<&'static str> {
        if fees.price_wei > self.max_fee_wei {
            Some("gas costs more than its cap")
        } else if self.lease_micros(fees) > self.max_min_charge.into() {
            Some("a lease's gas costs more than the minimum charge")
        } else if balance_wei < fees.lease_wei().saturating_mul(open as u128 + 2) {
            Some("it has too little ETH for gas")
        } else {
            None
        }
    }

    /// Reads the chain for a seller with `open` channels, and logs what has changed since `old`.
    /// Returns whether ETH is running low too, or `None` if no chain answers.
    pub async fn check(&self, rail: &Rail, old: GasState, open: usize) -> Option<(GasState, bool)> {
        let sender = rail.sender().ok()?;
        let chain = sender.chain();
        let (price_wei, balance) =
            tokio::try_join!(chain.gas_price(), chain.gas_balance(sender.address())).ok()?;
        let balance_wei = balance.saturating_to();
        let (l1_wei, age) = sender.l1_fee().unwrap_or_default();
        let fees = Fees { price_wei, l1_wei };
        let known = Fees { l1_wei: if age < L1_FEE_LASTS { l1_wei } else { 0 }, ..fees };
        let new = GasState {
            min_charge: self.min_charge(fees, old.min_charge),
            paused: self.pause_reason(known, balance_wei, open),
        };
        if new.min_charge != old.min_charge {
            tracing::info!("the minimum charge follows gas, to {} USDC", new.min_charge);
        }
        match new.paused {
            same if same == old.paused => {}
            Some(why) => tracing::warn!("selling is paused: {why}"),
            None => tracing::info!("selling again"),
        }
        Some((new, balance_wei < fees.lease_wei().saturating_mul(LOW_LEASES)))
    }

    /// Keeps calling `check`, which says whether ETH is running low, and warns when it begins to.
    pub async fn watch<F: Future<Output = Option<bool>>>(rail: &Rail, check: impl Fn() -> F) {
        let Ok(sender) = rail.sender() else { return };
        let mut was_low = false;
        loop {
            let is_low = check().await.unwrap_or(was_low);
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
        let max_fee_wei = 1_000_000_000;
        let policy = GasPolicy { max_fee_wei, eth_price, min_charge, max_min_charge: min_charge };
        let fees = |price_wei| Fees { price_wei, l1_wei: 0 };
        // At 0.1 gwei, a lease's gas is 0.000035 ETH, which is 0.07 USDC.
        let (price, lease) = (100_000_000, 35_000_000_000_000);
        assert_eq!(policy.pause_reason(fees(price), lease * 5, 3), None);
        assert!(policy.pause_reason(fees(price), lease * 5, 4).unwrap().contains("too little ETH"));
        let dear = policy.pause_reason(fees(price + 10_000), u128::MAX, 0);
        assert!(dear.unwrap().contains("minimum charge"));
        let test_money = GasPolicy { eth_price: Usdc::ZERO, ..policy };
        assert_eq!(test_money.pause_reason(fees(price * 10), u128::MAX, 0), None);
        assert!(test_money.pause_reason(fees(price * 11), u128::MAX, 0).unwrap().contains("cap"));
    }

    #[test]
    fn the_minimum_charge_follows_gas_and_the_l1_fee_between_its_bounds() {
        let [eth_price, min_charge, max_min_charge] =
            ["3000", "0.01", "0.10"].map(|it| it.parse().unwrap());
        let policy = GasPolicy { max_fee_wei: u128::MAX, eth_price, min_charge, max_min_charge };
        let mut current = min_charge;
        // At 0.01 gwei a lease's gas is 0.0105 USDC, and an L1 fee of 5,000 gwei adds 0.03.
        for (milligwei, l1_gwei, expected) in [
            (5, 0, "0.01"),
            (10, 0, "0.02"),
            (9, 0, "0.02"),
            (7, 0, "0.01"),
            (10, 5000, "0.05"),
            (500, 0, "0.10"),
        ] {
            let fees = Fees { price_wei: milligwei * 1_000_000, l1_wei: l1_gwei * 1_000_000_000 };
            current = policy.min_charge(fees, current);
            assert_eq!(current.to_string(), expected, "{fees:?}");
        }
    }
}
