//! Limits what each buyer or team may use, and tracks what it does use. No I/O, and no clock.

mod rule;

use std::collections::BTreeMap;

use axum::http::StatusCode;
use gpumart_net::http::ApiError;
use gpumart_protocol::{Address, LeaseId, Tenant, Usdc};

pub use self::rule::{Rule, RuleEntry};

/// The length of a day, by which spending is limited.
pub const DAY_S: u64 = 24 * 3600;
/// Slack on the length limit, since a buyer pays ahead and a slow start is metered too.
const LENGTH_SLACK_S: u64 = 120;

/// Whom a lease or a tab is for.
#[derive(Debug, Clone, Default)]
pub struct Customer {
    /// The member, on a private network.
    pub tenant: Option<Tenant>,
    /// Unknown until it pays.
    pub payer: Option<Address>,
}

/// What one lease or tab counts for under the quotas.
#[derive(Debug, Clone)]
pub struct QuotaUse {
    /// Whose it is.
    pub customer: Customer,
    /// A slice counts as one GPU, and an ended lease has none.
    pub gpus: u32,
    /// The start and end of the time in which it holds them.
    pub time: (u64, u64),
    /// The UTC day of its last payment, and what it has spent on that day.
    pub spent: (u64, Usdc),
}

impl QuotaUse {
    fn spent_on(&self, day: u64) -> Usdc {
        if self.spent.0 == day { self.spent.1 } else { Usdc::ZERO }
    }
}

/// The rules, and what counts under them.
#[derive(Debug, Default)]
pub struct Quotas {
    /// The operator's rules.
    pub rules: Vec<Rule>,
    uses: BTreeMap<LeaseId, QuotaUse>,
}

fn refusal(whose: &str, what: String) -> ApiError {
    ApiError::new(StatusCode::FORBIDDEN, "quota", format!("{whose} may {what} at this provider"))
}

impl Quotas {
    /// Sets what a lease or a tab counts for.
    pub fn note(&mut self, lease: LeaseId, new: QuotaUse, now: u64) {
        self.uses.insert(lease, new);
        self.uses.retain(|_, it| it.gpus > 0 || it.spent_on(now / DAY_S) > Usdc::ZERO);
    }

    /// The longest lease that a customer may have, and whose limit that is.
    pub fn longest_s(&self, customer: &Customer) -> Option<(u64, String)> {
        let rules = rule::for_customer(&self.rules, customer);
        rules.filter_map(|rule| Some((rule.lease_s?, rule.whose(customer)))).min()
    }

    /// Checks that a new lease of `seconds` fits.
    pub fn check(&self, new: &QuotaUse, seconds: u64, now: u64) -> Result<(), ApiError> {
        let customer = &new.customer;
        if let Some((most_s, whose)) = self.longest_s(customer).filter(|it| seconds > it.0) {
            let mut refused = refusal(&whose, format!("lease for {most_s} s at a time"));
            refused.most_seconds = Some(most_s);
            return Err(refused);
        }
        for rule in rule::for_customer(&self.rules, customer) {
            let held = self.peak(rule, new, now);
            if let Some(most) = rule.gpus.filter(|most| held.saturating_add(new.gpus) > *most) {
                let what = format!("have {most} GPU{} at once", if most == 1 { "" } else { "s" });
                let whose =
                    format!("{} has {held}, asks for {}, and", rule.whose(customer), new.gpus);
                return Err(refusal(&whose, what));
            }
        }
        self.check_spend(customer, new.spent.1, now)
    }

    /// Checks that a lease may last for `seconds` in all, and so hold its GPUs for `time`.
    pub fn check_longer(
        &mut self,
        lease: LeaseId,
        time: (u64, u64),
        seconds: u64,
        now: u64,
    ) -> Result<(), ApiError> {
        let Some(old) = self.uses.remove(&lease) else { return Ok(()) };
        let checked =
            self.check(&QuotaUse { time, spent: (0, Usdc::ZERO), ..old.clone() }, seconds, now);
        self.uses.insert(lease, old);
        checked
    }

    /// Checks that a lease may pay `amount` more, and so have paid for `paid_s`.
    pub fn check_more(
        &self,
        lease: LeaseId,
        (paid_s, amount): (u64, Usdc),
        now: u64,
    ) -> Result<(), ApiError> {
        let Some(QuotaUse { customer, .. }) = self.uses.get(&lease) else { return Ok(()) };
        match self.longest_s(customer) {
            Some((most_s, whose)) if paid_s > most_s + LENGTH_SLACK_S => {
                Err(refusal(&whose, format!("lease for {most_s} s at a time")))
            }
            _ => self.check_spend(customer, amount, now),
        }
    }

    /// Counts a payment in progress, so that no other payment uses the same allowance meanwhile.
    pub fn spend(&mut self, lease: LeaseId, amount: Usdc, now: u64) {
        let day = now / DAY_S;
        let add = |it: &mut QuotaUse| it.spent = (day, it.spent_on(day).saturating_add(amount));
        self.uses.entry(lease).and_modify(add);
    }

    /// Checks that a customer may spend `amount` more today.
    pub fn check_spend(&self, customer: &Customer, amount: Usdc, now: u64) -> Result<(), ApiError> {
        for rule in rule::for_customer(&self.rules, customer) {
            let spent: Usdc = self.under(rule, customer).map(|it| it.spent_on(now / DAY_S)).sum();
            if let Some(most) = rule.per_day.filter(|most| spent.saturating_add(amount) > *most) {
                let whose = rule.whose(customer);
                let whose = format!("{whose} has spent {spent} today (UTC), needs {amount}, and");
                return Err(refusal(&whose, format!("spend {most} a day")));
            }
        }
        Ok(())
    }

    /// The leases that share a rule's allowance with a customer.
    fn under<'a>(
        &'a self,
        rule: &'a Rule,
        customer: &'a Customer,
    ) -> impl Iterator<Item = &'a QuotaUse> {
        self.uses.values().filter(|it| rule.is_shared(customer, &it.customer))
    }

    /// The most GPUs that others hold at once during a new lease. An overdue lease still counts.
    fn peak(&self, rule: &Rule, new: &QuotaUse, now: u64) -> u32 {
        let held = Vec::from_iter(self.under(rule, &new.customer).filter(|it| it.gpus > 0));
        let at = |moment: u64| {
            let has = |it: &&&QuotaUse| (it.time.0..it.time.1.max(now + 1)).contains(&moment);
            held.iter().filter(has).map(|it| it.gpus).sum()
        };
        let (from, until) = (new.time.0.max(now), new.time.1);
        let starts = held.iter().map(|it| it.time.0).filter(|start| (from..until).contains(start));
        starts.chain([from]).map(at).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests;
