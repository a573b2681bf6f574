//! How much to sign and deposit, and when. No I/O, and no clock.
#![cfg_attr(not(test), deny(clippy::arithmetic_side_effects))]

use gpumart_protocol::{Limits, Tariff, Usdc};

/// How far vouchers run ahead of the meter, and so what a dishonest provider can take.
const AHEAD_S: u64 = 60;
/// The least time that a renewal buys.
const STEP_S: u64 = 10;
/// What the first deposit covers. A provider can lock it, so it is small until the lease is long.
const FIRST_DEPOSIT_S: u64 = 600;

/// What a run may still sign.
#[derive(Debug)]
pub(crate) struct Budget {
    total: Usdc,
    /// Payments that opened no lease, each until it can no longer be mined.
    refused: Vec<(Usdc, u64)>,
}

impl Budget {
    pub(crate) fn new(total: Usdc) -> Self {
        Self { total, refused: Vec::new() }
    }

    pub(crate) fn left(&self, now: u64) -> Usdc {
        let live = self.refused.iter().filter(|(_, until)| *until > now);
        self.total.saturating_sub(live.map(|(amount, _)| *amount).sum())
    }

    /// A provider that refuses a payment can still send it, up to `until`.
    pub(crate) fn count_refused(&mut self, amount: Usdc, until: u64) {
        self.refused.push((amount, until));
    }

    pub(crate) fn refusals(&self) -> usize {
        self.refused.len()
    }
}

/// The payments of one lease.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Plan {
    pub(crate) tariff: Tariff,
    budget: Usdc,
    /// The job's time limit: what was asked for, or what the budget buys.
    pub(crate) job_seconds: u64,
}

impl Plan {
    /// `None` if the budget buys no time at all.
    pub(crate) fn new(tariff: Tariff, budget: Usdc, wanted_s: Option<u64>) -> Option<Self> {
        let affordable_s = tariff.seconds_for(budget).min(Limits::MAX_SECONDS);
        let job_seconds = wanted_s.unwrap_or(u64::MAX).min(affordable_s);
        (job_seconds > 0).then_some(Self { tariff, budget, job_seconds })
    }

    /// The first payment asks for all the time that the minimum charge pays for anyway.
    pub(crate) fn first_seconds(&self) -> u64 {
        AHEAD_S.max(self.tariff.seconds_for(self.tariff.min_charge)).min(self.job_seconds)
    }

    /// The seconds to buy now, and their price. `waited_s` were metered before the job began.
    pub(crate) fn renewal(&self, signed: Usdc, meter: Meter) -> Option<(u64, Usdc)> {
        let last_s = self.job_seconds.saturating_add(meter.waited_s).min(Limits::MAX_SECONDS);
        let last_s = last_s.min(self.tariff.seconds_for(self.budget));
        let target_s = meter.metered_s.saturating_add(AHEAD_S).min(last_s);
        let seconds = target_s.saturating_sub(meter.paid_s);
        let amount = self.tariff.payment(signed, target_s);
        let is_due = seconds >= STEP_S || (seconds > 0 && target_s == last_s);
        (is_due && signed.saturating_add(amount) <= self.budget).then_some((seconds, amount))
    }

    /// What to add to `deposited` so that it covers `signed`, or `None` if `free` is too little.
    /// Deposits double, so a long lease needs few.
    pub(crate) fn deposit(&self, deposited: Usdc, signed: Usdc, free: Usdc) -> Option<Usdc> {
        let needed = signed.saturating_sub(deposited);
        let wanted = deposited.max(self.tariff.charge(FIRST_DEPOSIT_S));
        let usable = self.tariff.charge(self.job_seconds).saturating_sub(deposited);
        (needed <= free).then(|| wanted.min(usable).min(free).max(needed))
    }
}

/// Where a lease's time stands.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Meter {
    pub(crate) metered_s: u64,
    pub(crate) waited_s: u64,
    pub(crate) paid_s: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn usdc(text: &str) -> Usdc {
        text.parse().unwrap()
    }

    fn plan(price: &str, budget: &str, wanted_s: Option<u64>) -> Option<Plan> {
        let tariff = Tariff { price_per_hour: usdc(price), count: 1, min_charge: usdc("0.01") };
        Plan::new(tariff, usdc(budget), wanted_s)
    }

    #[test]
    fn a_whole_lease_stays_ahead_of_the_meter_and_within_the_budget() {
        for (price, budget, wanted_s, job_seconds) in [
            ("2.10", "10", None, 17_142),
            ("2.10", "10", Some(95), 95),
            ("0.30", "0.01", None, 120),
            ("98.37", "0.777777", None, 28),
        ] {
            let plan = plan(price, budget, wanted_s).unwrap();
            assert_eq!(plan.job_seconds, job_seconds);
            let mut paid_s = plan.first_seconds();
            let mut signed = plan.tariff.payment(Usdc::ZERO, paid_s);
            let (mut deposited, mut deposits) = (Usdc::ZERO, 0);
            for metered_s in 0..=job_seconds {
                let meter = Meter { metered_s, waited_s: 0, paid_s };
                if let Some((seconds, amount)) = plan.renewal(signed, meter) {
                    (paid_s, signed) = (paid_s + seconds, signed.saturating_add(amount));
                }
                if signed > deposited {
                    let more = plan.deposit(deposited, signed, Usdc::MAX).unwrap();
                    (deposited, deposits) = (deposited.saturating_add(more), deposits + 1);
                }
                assert!(paid_s >= (metered_s + 50).min(job_seconds));
                assert!(signed <= plan.tariff.charge(metered_s + 60));
                assert!(signed <= deposited && deposited <= usdc(budget));
            }
            assert_eq!(signed, plan.tariff.charge(job_seconds));
            assert!(deposits <= 6, "{deposits} deposits");
        }
    }

    #[test]
    fn a_deposit_is_what_the_wallet_has_if_that_covers_the_voucher() {
        let plan = plan("0.30", "10", None).unwrap();
        let deposit = |free| plan.deposit(Usdc::ZERO, usdc("0.01"), usdc(free));
        assert_eq!(
            ["5", "0.02", "0.009"].map(deposit),
            [Some(usdc("0.05")), Some(usdc("0.02")), None]
        );
    }

    #[test]
    fn a_refused_payment_counts_until_it_expires() {
        let mut budget = Budget::new(usdc("0.015"));
        budget.count_refused(usdc("0.01"), 120);
        assert_eq!((budget.left(119), budget.left(120)), (usdc("0.005"), usdc("0.015")));
        assert_eq!(plan("0.30", "0.005", None), None);
    }
}
