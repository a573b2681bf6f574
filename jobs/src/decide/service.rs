//! Works out which replicas a service should rent, retire, and give more of its budget.

use std::collections::BTreeMap;

use gpumart_protocol::{Limits, PeerKey, Tariff, Usdc};

use super::{RAISE_LEAD_S, Want};
use crate::{
    entry::{Entry, ReplicaKind, ServiceRules},
    error::{Error, ErrorKind},
    state::{JobState, LeaseUse, ServiceState},
};

/// A raise buys at least this much time, if the budget has it.
const RUNWAY_S: u64 = 600;
/// With less budget than buys this long, no replica is started.
const SHORTEST_RUN_S: u64 = 60;
/// A replica whose lease cannot be made longer is replaced this long before it ends.
const REPLACE_LEAD_S: u64 = 600;
/// A host that has failed the service counts as crowded for this long.
const SHUN_S: u64 = 600;
/// What crowds a host. Two replicas on one can die together, which is worse than a pre-emption.
const PREEMPTED_WEIGHT: u32 = 1;
const REPLICA_WEIGHT: u32 = 2;
const FAILED_WEIGHT: u32 = REPLICA_WEIGHT * ServiceRules::MAX_REPLICAS;

/// What a service wants of its next lease.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ReplicaWant {
    /// What it is to be.
    pub kind: ReplicaKind,
    /// Its place among the service's leases, from 1.
    pub number: usize,
    /// The most that it may cost for an hour.
    pub max_hourly: Option<Usdc>,
    /// How much reason there is to go elsewhere, for each provider that has any.
    pub crowding: BTreeMap<PeerKey, u32>,
}

impl LeaseUse {
    fn ends_at(&self) -> u64 {
        self.opened_at.saturating_add(self.plan.job_seconds)
    }

    fn is_expiring(&self, now: u64) -> bool {
        let lead_s = REPLACE_LEAD_S.min(self.plan.job_seconds / 2);
        let is_used_up = (self.denial.is_some() || self.plan.job_seconds >= Limits::MAX_SECONDS)
            && now.saturating_add(lead_s) >= self.ends_at();
        // One that was rented within the lead is itself a replacement, from the only host there is.
        let due = self.recalled_at.map(|at| at.saturating_sub(REPLACE_LEAD_S));
        is_used_up || due.is_some_and(|due| self.opened_at < due && due <= now)
    }

    /// Whether it is of this version, and will last.
    fn is_of(&self, version: u32, now: u64) -> bool {
        self.replica.is_some_and(|it| it.version == version) && !self.is_expiring(now)
    }

    fn is_spot(&self) -> bool {
        self.replica.is_some_and(|it| it.is_spot)
    }
}

impl ServiceRules {
    /// How many of `target` replicas are to be on demand, and how many spot.
    fn split(&self, target: u32) -> [usize; 2] {
        let on_demand = if self.is_spot { self.base_on_demand.min(target) } else { target };
        [on_demand as usize, target.saturating_sub(on_demand) as usize]
    }
}

impl JobState {
    /// The replicas that are starting or serving.
    pub fn replicas(&self) -> impl Iterator<Item = &LeaseUse> {
        self.live().filter(|it| !it.is_retired)
    }

    /// The price of an hour of its open leases.
    pub fn hourly(&self) -> Usdc {
        self.live().map(|it| it.plan.tariff.hourly()).sum()
    }

    /// When a service's time is up.
    fn deadline(&self) -> Option<u64> {
        self.rules.time_s.map(|it| self.submitted_at.saturating_add(it))
    }

    /// The number of leases that the budget is shared among. A share cannot be taken back, so some
    /// are kept for growth and for a replacement.
    fn shares(&self, ServiceState { rules, .. }: &ServiceState, target: u32) -> u64 {
        let most = rules.scaling.max.saturating_add(rules.spare);
        let replicas = most.min(target.saturating_mul(2).saturating_add(1));
        u64::from(replicas).saturating_add((!rules.is_exclusive).into())
    }

    fn can_afford_a_replica(&self) -> bool {
        let last = self.opened().next_back();
        last.is_none_or(|it| it.plan.tariff.charge(SHORTEST_RUN_S) <= self.free())
    }

    /// The kinds of replica that it lacks, of which the first that can be had is rented.
    pub(super) fn lacks(&self, service: &ServiceState, now: u64) -> Vec<ReplicaKind> {
        let (target, count) = (service.target() as usize, self.replicas().count());
        let has_room =
            if service.rules.is_exclusive { self.live.is_empty() } else { count <= target };
        if self.is_stopping() || self.bar.is_some() || !has_room || !self.can_afford_a_replica() {
            return Vec::new();
        }
        let of_version = |version: u32, rules: &ServiceRules| {
            let [on_demand, spot] = [false, true].map(|kind| {
                self.replicas().filter(|it| it.is_of(version, now) && it.is_spot() == kind).count()
            });
            let [most_on_demand, most_spot] = rules.split(service.target());
            let falls_back = rules.falls_back && on_demand.saturating_add(spot) < target;
            let kinds = [
                (on_demand < most_on_demand, false),
                (spot < most_spot, true),
                (on_demand >= most_on_demand && falls_back, false),
            ];
            kinds
                .into_iter()
                .filter(|it| it.0)
                .map(move |(_, is_spot)| ReplicaKind { version, is_spot })
        };
        // If the new version finds no host, the old one still makes up for a replica that is lost.
        let old = service
            .fallbacks
            .last()
            .into_iter()
            .filter(|_| count < target && !service.is_proven && !service.rules.is_exclusive);
        let old = old.flat_map(|(version, rules)| of_version(*version, rules));
        of_version(service.version, &service.rules).chain(old).collect()
    }

    /// The most that one more replica may cost for an hour.
    pub(super) fn hourly_room(&self, service: &ServiceState) -> Option<Usdc> {
        service.rules.max_hourly.map(|cap| cap.saturating_sub(self.hourly()))
    }

    pub(super) fn replica_wants(&self, service: &ServiceState, now: u64) -> Vec<Want> {
        let left_s = self.deadline().map(|it| it.saturating_sub(now));
        let kinds = self
            .lacks(service, now)
            .into_iter()
            .filter(|_| now >= service.paused_until && left_s != Some(0));
        let want = |kind| {
            let mut crowding = BTreeMap::<_, u32>::new();
            let shunned = service.failed_at.iter().filter(|it| now < it.1.saturating_add(SHUN_S));
            let shunned =
                shunned.map(|it| (it.0, if it.2 { PREEMPTED_WEIGHT } else { FAILED_WEIGHT }));
            let leaving = self.replicas().filter(|it| it.recalled_at.is_some());
            let shunned = shunned.chain(leaving.map(|it| (it.provider, FAILED_WEIGHT)));
            let staying = self.replicas().filter(|it| it.is_of(service.version, now));
            for (provider, weight) in staying.map(|it| (it.provider, REPLICA_WEIGHT)).chain(shunned)
            {
                crowding
                    .entry(provider)
                    .and_modify(|it| *it = it.saturating_add(weight))
                    .or_insert(weight);
            }
            let (free, shares) = (self.free(), self.shares(service, service.target()));
            let affordable =
                free.micros().checked_div(Tariff::MAX_MIN_CHARGE.micros()).unwrap_or(0);
            let spare = shares.saturating_sub(self.live.len() as u64).max(shares.min(2));
            let count = spare.min(affordable).max(1);
            let (number, max_hourly) =
                (self.leases.len().saturating_add(1), self.hourly_room(service));
            Want {
                step: 0,
                budget: free.share(1, count).min(free),
                count: count as u32,
                seconds: left_s,
                wait_s: None,
                avoided: Vec::new(),
                is_again: true,
                replica: Some(ReplicaWant { kind, number, max_hourly, crowding }),
            }
        };
        kinds.map(want).collect()
    }

    pub(super) fn service_decision(&self, service: &ServiceState, now: u64) -> Option<Entry> {
        if self.is_stopping() {
            return None;
        } else if self.deadline().is_some_and(|it| now >= it) {
            return Some(Entry::Expired);
        } else if self.live.is_empty() && self.unsettled.is_empty() && !self.can_afford_a_replica()
        {
            let message = format!("its budget of {} USDC is spent", self.rules.budget);
            return Some(Entry::Failed { error: Error { kind: ErrorKind::NotRented, message } });
        }
        let unwanted = self.surplus(service, now).or_else(|| self.over_the_cap(service));
        let retirement = unwanted.map(|it| Entry::Retired { lease: it.id });
        retirement.or_else(|| self.replicas().find_map(|it| self.raise(service, it, now)))
    }

    /// The replica to give up, if an update has lowered the cap for an hour below their price.
    fn over_the_cap(&self, service: &ServiceState) -> Option<&LeaseUse> {
        let hourly: Usdc = self.replicas().map(|it| it.plan.tariff.hourly()).sum();
        service.rules.max_hourly.filter(|cap| hourly > *cap)?;
        self.replicas().max_by_key(|it| (!it.is_ready, it.plan.tariff.hourly(), it.opened_at))
    }

    /// A replica that is not needed. One that is of an old version, or stands in for a spot one,
    /// is needed until enough of the right ones are ready.
    fn surplus(&self, service: &ServiceState, now: u64) -> Option<&LeaseUse> {
        let (target, mut room) = (service.target() as usize, service.rules.split(service.target()));
        let mut all = Vec::from_iter(self.replicas());
        all.sort_by_key(|it| {
            (!it.is_ready, !service.busy.contains(&it.id), it.plan.tariff.hourly(), it.opened_at)
        });
        let is_current = |it: &LeaseUse| it.is_of(service.version, now);
        let (mut kept, mut others): (Vec<_>, Vec<_>) = all.into_iter().partition(|it| {
            let room = &mut room[usize::from(it.is_spot())];
            is_current(it) && room.checked_sub(1).map(|left| *room = left).is_some()
        });
        others.sort_by_key(|it| !is_current(it));
        others.into_iter().find(|it| {
            let count =
                |test: &dyn Fn(&LeaseUse) -> bool| kept.iter().filter(|it| test(it)).count();
            let is_needed = match (it.ready_at.is_some(), is_current(it)) {
                // Its volume has one writer, so it has to go before the next can start.
                (_, false) if service.rules.is_exclusive => false,
                (true, _) => count(&|it| it.is_ready) < target,
                // A version's first start is seen through, so that one that cannot start is found out.
                (false, true) => count(&is_current) < target.max((!service.is_proven).into()),
                (false, false) => kept.len() < target,
            };
            kept.push(it);
            !is_needed
        })
    }

    /// Tops a replica up to its share of what is unspent, once half of that is used. The last share
    /// is kept for a replacement, until the replica is about to run out.
    fn raise(&self, service: &ServiceState, lease: &LeaseUse, now: u64) -> Option<Entry> {
        let (plan, unspent) = (lease.plan, self.rules.budget.saturating_sub(self.estimate(now)));
        let left =
            plan.budget.saturating_sub(plan.tariff.charge(plan.passed_s(lease.opened_at, now)));
        let fair = unspent.share(1, self.shares(service, service.target()).max(1));
        let (free, count) = (self.free(), self.replicas().count() as u64);
        let more = if now.saturating_add(RAISE_LEAD_S) >= lease.ends_at() {
            // Each replica that is still to be rented must be able to last as long as this one.
            let missing = u64::from(service.target()).saturating_sub(count);
            let spare = free
                .saturating_sub(left.max(plan.tariff.charge(SHORTEST_RUN_S)).share(missing, 1))
                .micros()
                .checked_div(count.saturating_add(missing))?;
            fair.max(plan.tariff.charge(RUNWAY_S))
                .saturating_sub(left)
                .min(Usdc::from_micros(spare))
        } else if left < fair.share(1, 2) {
            fair.saturating_sub(left).min(free.saturating_sub(fair))
        } else {
            Usdc::ZERO
        };
        let wanted_s = self.deadline().map(|it| it.saturating_sub(lease.opened_at));
        let raised = plan.raised(plan.budget.saturating_add(more), wanted_s);
        let is_news = lease.is_outdated || raised.job_seconds > plan.job_seconds;
        (is_news && lease.denial.is_none())
            .then_some(Entry::Raised { lease: lease.id, plan: raised })
    }
}
