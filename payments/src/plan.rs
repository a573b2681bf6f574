//! Decides how much to sign and deposit, and when. It does no I/O and reads no clock.

use gpumart_protocol::{Limits, MAX_CLOCK_SKEW_S, Tariff, Usdc, Window};
use serde::{Deserialize, Serialize};

/// How far vouchers run ahead of the meter, which bounds what a dishonest provider can take.
const AHEAD_S: u64 = 60;
/// The minimum time that a renewal buys.
const STEP_S: u64 = 10;
/// The time that the first deposit covers. It is short because a provider can lock a deposit up.
const FIRST_DEPOSIT_S: u64 = 600;
/// The time that a kept lease's deposit covers, since a keeper cannot add to it.
const KEPT_S: u64 = 12 * 3600;
/// A refill adds this much beyond `KEPT_S`, so that a lease needs one transaction an hour.
const REFILL_S: u64 = 3600;

/// The payment schedule of one lease.
///
/// Each payment asks for all the seconds that its voucher covers. The provider has therefore always
/// taken exactly the charge for the paid time, and the next voucher depends on that time alone.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct PaymentPlan {
    /// The price.
    pub tariff: Tariff,
    /// The maximum total to sign.
    pub budget: Usdc,
    /// The job's time limit: what was asked for, or what the budget buys.
    pub job_seconds: u64,
    /// The time that the first payment buys.
    pub first_seconds: u64,
    /// When a reservation begins, in Unix seconds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub starts_at: Option<u64>,
    /// How long the job may take to stop, which is paid for as far as the budget goes.
    #[serde(default)]
    pub grace_s: u64,
    /// Whether the buyer asked for exactly this time, so that the wallet must cover all of it.
    #[serde(default)]
    pub is_fixed: bool,
    /// Whether keepers may pay for it, so that its deposit must last through the buyer's absence.
    #[serde(default)]
    pub is_kept: bool,
}

impl PaymentPlan {
    /// Plans a lease. Returns `None` if the budget buys no time, or less than `prepay_s`.
    pub fn new(tariff: Tariff, budget: Usdc, wanted_s: Option<u64>, prepay_s: u64) -> Option<Self> {
        let affordable_s = tariff.seconds_for(budget).min(Limits::MAX_SECONDS);
        let job_seconds = wanted_s.unwrap_or(u64::MAX).min(affordable_s);
        let first_seconds = covered(&tariff, AHEAD_S.max(prepay_s).min(job_seconds));
        (affordable_s >= prepay_s.max(1)).then_some(Self {
            tariff,
            budget,
            job_seconds,
            first_seconds,
            starts_at: None,
            grace_s: 0,
            is_fixed: false,
            is_kept: false,
        })
    }

    /// Adds a grace period. If the budget is what ends the job, the job is shortened to pay for it.
    pub fn with_grace(self, grace_s: u64, is_fixed: bool) -> Self {
        let affordable_s = self.tariff.seconds_for(self.budget);
        let is_covered = is_fixed && self.job_seconds.saturating_add(grace_s) <= affordable_s;
        let spare_s = if is_covered { 0 } else { grace_s.min(affordable_s / 2) };
        let job_seconds = self.job_seconds.min(affordable_s.saturating_sub(spare_s));
        let first_s = AHEAD_S.min(job_seconds.saturating_add(grace_s)).min(affordable_s);
        let first_seconds = self.first_seconds.max(covered(&self.tariff, first_s));
        Self { job_seconds, first_seconds, grace_s, is_fixed, ..self }
    }

    /// Whether the job will be ended by its budget rather than by a time limit.
    pub fn is_bound_by_budget(&self) -> bool {
        !self.is_fixed
            && self.job_seconds.saturating_add(self.grace_s) >= self.tariff.seconds_for(self.budget)
    }

    /// Plans a reservation, whose tariff has the booking fee as its minimum charge. Returns `None`
    /// unless the budget covers the whole window.
    pub fn reserve(tariff: Tariff, budget: Usdc, window: Window) -> Option<Self> {
        let plan = Self::new(tariff, budget, Some(window.seconds), 0)?;
        let (first_seconds, starts_at) = (covered(&tariff, 1), Some(window.start));
        (plan.job_seconds == window.seconds).then_some(Self { first_seconds, starts_at, ..plan })
    }

    /// Lets no more be signed than already is.
    pub fn stop_at(&mut self, signed: Usdc) {
        self.budget = signed;
        self.job_seconds = self.job_seconds.min(self.tariff.seconds_for(signed));
    }

    /// An upper bound on the time that can have been metered since `opened_at`.
    pub fn passed_s(&self, opened_at: u64, now: u64) -> u64 {
        // A provider's clock, by which a reservation begins, may run ahead of ours.
        let start = self.starts_at.unwrap_or(0).saturating_sub(MAX_CLOCK_SKEW_S);
        now.saturating_sub(opened_at.max(start))
    }

    /// The amount of the first voucher.
    pub fn first_payment(&self) -> Usdc {
        self.tariff.charge(self.first_seconds)
    }

    /// The most that the lease can cost.
    pub fn most(&self) -> Usdc {
        let seconds = self.job_seconds.saturating_add(self.grace_s);
        self.tariff.charge(seconds.min(self.tariff.seconds_for(self.budget)))
    }

    /// Returns the total number of seconds to pay up to, if a payment is due. A payer that stands
    /// in for another waits `standby_s` longer, and so pays only when the other has not.
    pub fn renewal(&self, meter: Meter, standby_s: u64) -> Option<u64> {
        let last_s = self.job_seconds.saturating_add(self.grace_s).saturating_add(meter.waited_s);
        let last_s = last_s.min(self.tariff.seconds_for(self.budget));
        let target_s = covered(&self.tariff, meter.metered_s.saturating_add(AHEAD_S).min(last_s));
        let seconds = target_s.saturating_sub(meter.paid_s);
        let ahead_s = meter.paid_s.saturating_sub(meter.metered_s);
        let is_turn =
            standby_s == 0 || ahead_s.saturating_add(STEP_S).saturating_add(standby_s) <= AHEAD_S;
        (is_turn && (seconds >= STEP_S || (seconds > 0 && target_s >= last_s))).then_some(target_s)
    }

    /// What to add to `deposited` so that it covers `signed`, or `None` if `free` is too little.
    /// Deposits double, so a long lease needs few.
    pub fn deposit(&self, deposited: Usdc, signed: Usdc, free: Usdc) -> Option<Usdc> {
        let needed = signed.saturating_sub(deposited);
        let wanted = match self.is_kept {
            true => self.tariff.charge(KEPT_S),
            false => deposited.max(self.tariff.charge(FIRST_DEPOSIT_S)),
        };
        let usable = self.most().saturating_sub(deposited);
        (needed <= free).then(|| wanted.min(usable).min(free).max(needed))
    }

    /// What to add to a kept lease's deposit, if under twelve hours of it are left. A wallet with
    /// little `free` adds nothing, since each deposit costs a transaction.
    pub fn refill(&self, deposited: Usdc, signed: Usdc, free: Usdc) -> Option<Usdc> {
        let lacking = |seconds| {
            let wanted = signed.saturating_add(self.tariff.charge(seconds));
            wanted.min(self.most()).saturating_sub(deposited)
        };
        let wanted = lacking(KEPT_S.saturating_add(REFILL_S));
        let is_due = self.is_kept && lacking(KEPT_S) > Usdc::ZERO;
        (is_due && free >= wanted.min(self.tariff.charge(FIRST_DEPOSIT_S)))
            .then(|| wanted.min(free))
    }

    /// The most of a kept lease's deposit that is ever unspent.
    pub fn most_exposed(&self) -> Usdc {
        self.tariff.charge(KEPT_S.saturating_add(REFILL_S)).min(self.most())
    }

    /// The plan with a new budget, and a new time limit if the job has one of its own.
    #[must_use]
    pub fn raised(self, budget: Usdc, wanted_s: Option<u64>) -> Self {
        let new = Self::new(self.tariff, budget, wanted_s, 0);
        let new_s = new.map_or(0, |it| it.with_grace(self.grace_s, self.is_fixed).job_seconds);
        Self { budget: budget.max(self.budget), job_seconds: new_s.max(self.job_seconds), ..self }
    }
}

/// The seconds that the charge for `seconds` buys: more, if it is rounded up or is the minimum.
fn covered(tariff: &Tariff, seconds: u64) -> u64 {
    tariff.seconds_for(tariff.charge(seconds)).min(Limits::MAX_SECONDS)
}

/// A lease's time, as far as its payer believes it.
#[derive(Debug, Clone, Copy, Default)]
pub struct Meter {
    /// The time that has been metered.
    pub metered_s: u64,
    /// The time that was metered before the job began.
    pub waited_s: u64,
    /// The time that has been paid for.
    pub paid_s: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn usdc(text: &str) -> Usdc {
        text.parse().unwrap()
    }

    fn plan(price: &str, budget: &str, wanted_s: Option<u64>) -> Option<PaymentPlan> {
        let tariff = Tariff { price_per_hour: usdc(price), count: 1, min_charge: usdc("0.01") };
        PaymentPlan::new(tariff, usdc(budget), wanted_s, 0)
    }

    #[test]
    fn a_whole_lease_stays_ahead_of_the_meter_and_within_the_budget() {
        for (price, budget, wanted_s, job_seconds) in [
            ("2.10", "10", None, 17_142),
            ("2.10", "10", Some(95), 95),
            ("0.30", "0.01", None, 120),
            ("0.000777", "0.010013", None, 46_392),
            ("98.37", "0.777777", None, 28),
        ] {
            let plan = plan(price, budget, wanted_s).unwrap();
            assert_eq!(plan.job_seconds, job_seconds);
            let mut paid_s = plan.first_seconds;
            let mut signed = plan.tariff.payment(Usdc::ZERO, paid_s);
            let (mut deposited, mut deposits) = (Usdc::ZERO, 0);
            for metered_s in 0..=job_seconds {
                let meter = Meter { metered_s, waited_s: 0, paid_s };
                if let Some(target_s) = plan.renewal(meter, 0) {
                    paid_s = target_s;
                    signed = signed.saturating_add(plan.tariff.payment(signed, target_s));
                }
                assert_eq!(signed, plan.tariff.charge(paid_s));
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
    fn the_time_to_stop_is_paid_for_within_the_budget() {
        let open = plan("36", "1", None).unwrap().with_grace(30, false);
        assert_eq!((open.job_seconds, open.most()), (70, usdc("1")));
        assert!(open.is_bound_by_budget());
        let fixed = plan("36", "1", Some(10)).unwrap().with_grace(30, true);
        assert_eq!((fixed.job_seconds, fixed.first_seconds, fixed.most()), (10, 40, usdc("0.40")));
        assert_eq!(plan("36", "1", Some(100)).unwrap().with_grace(30, true).most(), usdc("1"));
    }

    #[test]
    fn a_deposit_is_what_the_wallet_has_if_that_covers_the_voucher() {
        let plan = plan("0.30", "10", None).unwrap();
        let deposit = |free| plan.deposit(Usdc::ZERO, usdc("0.01"), usdc(free));
        let deposits = ["5", "0.02", "0.009"].map(deposit);
        assert_eq!(deposits, [Some(usdc("0.05")), Some(usdc("0.02")), None]);
    }

    #[test]
    fn a_reservation_signs_only_its_fee_and_meters_nothing_before_its_time() {
        let window = Window { start: 100_000, seconds: 120 };
        let term = Tariff { price_per_hour: usdc("36"), count: 1, min_charge: usdc("0.01") };
        let reserve = |budget| PaymentPlan::reserve(window.tariff(term, 10), usdc(budget), window);
        let plan = reserve("1.20").unwrap();
        assert_eq!((plan.first_payment(), plan.first_seconds), (usdc("0.12"), 12));
        assert_eq!([99_000, 100_040].map(|now| plan.passed_s(0, now)), [0, 100]);
        assert_eq!(reserve("1.19"), None);
    }

    #[test]
    fn a_kept_lease_has_twelve_hours_in_escrow_or_all_of_its_budget() {
        let kept = |budget| PaymentPlan { is_kept: true, ..plan("2", budget, None).unwrap() };
        let first = |budget, free| kept(budget).deposit(Usdc::ZERO, usdc("0.04"), usdc(free));
        let deposits = [first("100", "500"), first("10", "500"), first("100", "3")];
        assert_eq!(deposits, ["24", "10", "3"].map(|it| Some(usdc(it))));
        let more =
            |deposited, signed, free| kept("100").refill(usdc(deposited), usdc(signed), usdc(free));
        assert_eq!(more("24", "0.40", "500"), Some(usdc("2.40")));
        assert_eq!(more("26.40", "2.40", "500"), None);
        assert_eq!(more("99", "80", "500"), Some(usdc("1")));
        assert_eq!(more("24", "20", "0.01"), None);
    }

    #[test]
    fn a_standby_payer_waits_until_less_time_is_paid_for() {
        let plan = plan("2", "10", None).unwrap();
        let due = |metered_s, standby_s| {
            plan.renewal(Meter { metered_s, waited_s: 0, paid_s: 60 }, standby_s)
        };
        assert_eq!([due(10, 0), due(24, 15), due(25, 15)], [Some(70), None, Some(85)]);
    }
}
