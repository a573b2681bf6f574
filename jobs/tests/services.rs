//! A service's decisions, against a market that a test plays.

use gpumart_inference::{Scaling, Target};
use gpumart_jobs::{
    Entry, JobState, JobStatus, LeaseEnd, LeaseUse, Rules, ServiceRules, StepRules,
};
use gpumart_payments::PaymentPlan;
use gpumart_protocol::{B256, EndReason, LeaseId, Tariff, Usdc, sample};
use rand::{RngExt, SeedableRng, rngs::StdRng};

fn usdc(whole: u64) -> Usdc {
    Usdc::from_micros(whole * 1_000_000)
}

fn rules(min: u32, max: u32) -> ServiceRules {
    ServiceRules {
        scaling: Scaling {
            min,
            max,
            target: Target::Concurrency(1.0),
            up_delay_s: 0,
            down_delay_s: 0,
        },
        spare: 0,
        is_spot: false,
        base_on_demand: 0,
        falls_back: false,
        max_hourly: None,
        is_exclusive: false,
        balancing: Default::default(),
        max_requests: 1,
    }
}

/// On demand costs 2 an hour, and spot 1.
struct World {
    job: JobState,
    now: u64,
    has_spot: bool,
}

impl World {
    fn new(service: ServiceRules, budget: u64, time_s: Option<u64>) -> Self {
        let rules = Rules {
            budget: usdc(budget),
            time_s,
            service: Some(service),
            steps: vec![StepRules::default()],
            ..Rules::default()
        };
        Self { job: JobState::new(rules, 0), now: 0, has_spot: true }
    }

    fn record(&mut self, entry: Entry) {
        self.job.apply(entry, self.now);
        assert!(self.job.committed() <= self.job.rules.budget);
    }

    fn rental(&self) -> Option<Entry> {
        let (lease, provider) = (
            LeaseId::of_channel(B256::right_padding_from(&self.job.version.to_le_bytes())),
            sample::identity(1).key(),
        );
        self.job.wants(self.now).into_iter().find_map(|want| {
            let kind = Some(want.replica?.kind).filter(|it| self.has_spot || !it.is_spot)?;
            let tariff = Tariff {
                price_per_hour: usdc(2 - u64::from(kind.is_spot)),
                count: 1,
                min_charge: Usdc::ZERO,
            };
            self.job.opening(
                lease,
                provider,
                PaymentPlan::new(tariff, want.budget, want.seconds, 0)?,
                Some(kind),
                self.now,
            )
        })
    }

    fn end(&mut self, lease: &LeaseUse, reason: EndReason) {
        let seconds = (self.now - lease.opened_at).min(lease.plan.job_seconds);
        let (exit_code, charged) =
            ((reason == EndReason::Exited).then_some(1), lease.plan.tariff.charge(seconds));
        self.record(Entry::Ended {
            lease: lease.id,
            end: LeaseEnd { reason, exit_code, seconds, charged, fault: None, detail: None },
        });
    }

    fn live(&self) -> Vec<LeaseUse> {
        self.job.live().cloned().collect()
    }

    fn ready(&self) -> usize {
        self.job.replicas().filter(|it| it.is_ready).count()
    }

    fn is_too_dear(&self) -> bool {
        self.job.service.as_ref().unwrap().rules.max_hourly.is_some_and(|it| self.job.hourly() > it)
    }

    /// Lets its replicas get ready, and crash after so long.
    fn crash_after(&mut self, seconds: u64) {
        self.start_all(0);
        self.pass(seconds);
        self.live().iter().for_each(|it| self.end(it, EndReason::Exited));
        self.pass(600);
    }

    /// Does all that the service asks for now. That must come to an end, and cost it no needed replica.
    fn settle(&mut self) {
        for _ in 0..200 {
            let (service, ready) = (self.job.service.clone().unwrap(), self.ready());
            let is_done = |it: &&LeaseUse| it.is_retired || self.job.is_stopping();
            if let Some(entry) = self.job.decision(self.now).or_else(|| self.rental()) {
                let is_rental = matches!(entry, Entry::Opening { .. });
                let was_too_dear = self.is_too_dear();
                self.record(entry);
                assert!(
                    service.rules.is_exclusive
                        || was_too_dear
                        || self.ready() >= ready.min(service.target() as usize)
                );
                assert!(!is_rental || !self.is_too_dear());
                assert!(!service.rules.is_exclusive || self.job.live().count() <= 1);
            } else if let Some(lease) = self.live().iter().find(is_done) {
                self.end(lease, EndReason::Stopped);
            } else {
                return assert!(!self.is_too_dear());
            }
        }
        panic!("it never comes to rest: {} under {:?}", self.fleet(), self.job.service);
    }

    /// Lets each replica that is starting get ready, or exit if it is of the `bad` version.
    fn start_all(&mut self, bad: u32) {
        self.settle();
        while let Some(lease) = self.live().iter().find(|it| !it.is_ready) {
            match lease.replica.unwrap().version == bad {
                true => self.end(lease, EndReason::Exited),
                false => self.record(Entry::Ready { lease: lease.id }),
            }
            self.settle();
        }
    }

    fn pass(&mut self, seconds: u64) {
        self.now += seconds;
        for lease in self.live() {
            if self.now >= lease.opened_at + lease.plan.job_seconds {
                self.end(&lease, EndReason::TimeLimit);
            }
        }
    }

    /// Each replica's version, with an `s` if it is spot.
    fn fleet(&self) -> String {
        let name = |it: &LeaseUse| {
            it.replica.map(|it| format!("{}{}", it.version, if it.is_spot { "s" } else { "" }))
        };
        let mut all = Vec::from_iter(self.job.live().filter_map(name));
        all.sort();
        all.join(" ")
    }
}

#[test]
fn an_update_rolls_one_replica_at_a_time_and_a_bad_one_is_given_up() {
    let mut world = World::new(rules(3, 3), 100, None);
    world.start_all(0);
    world.record(Entry::Updated { version: 2, rules: rules(3, 3) });
    world.settle();
    assert_eq!(world.fleet(), "1 1 1 2");
    world.start_all(0);
    assert_eq!(world.fleet(), "2 2 2");

    world.record(Entry::Updated { version: 3, rules: rules(4, 4) });
    world.start_all(3);
    let service = world.job.service.clone().unwrap();
    assert_eq!(
        (&*world.fleet(), service.version, &*service.failure.unwrap().why),
        ("2 2 2", 2, "exited with 1")
    );
}

#[test]
fn a_version_that_gets_ready_and_then_crashes_is_given_up_unless_it_has_lasted() {
    let mut world = World::new(rules(1, 1), 100, None);
    (0..9).for_each(|_| world.crash_after(10));
    assert_eq!((world.job.status(), world.job.leases.len()), (JobStatus::Failed, 5));

    let mut world = World::new(rules(1, 1), 100, None);
    world.crash_after(300);
    (0..9).for_each(|_| world.crash_after(10));
    world.start_all(0);
    assert_eq!(world.fleet(), "1");
    world.crash_after(10);
    for _ in 0..9 {
        world.start_all(1);
        world.pass(600);
    }
    assert_eq!((world.job.status(), world.job.leases.len()), (JobStatus::Failed, 1 + 9 + 1 + 5));
}

#[test]
fn updates_in_quick_succession_go_back_as_far_as_a_version_that_has_lasted() {
    let mut world = World::new(rules(1, 1), 100, None);
    for (version, seconds) in [(2, 0), (3, 300), (4, 10)] {
        world.start_all(0);
        world.pass(seconds);
        world.record(Entry::Updated { version, rules: rules(1, 1) });
    }
    for fleet in ["3", "2", "2"] {
        (0..2).for_each(|_| world.crash_after(10));
        world.start_all(0);
        assert_eq!(world.fleet(), fleet);
    }
}

#[test]
fn a_lower_cap_for_an_hour_retires_replicas() {
    let mut world = World::new(rules(3, 3), 100, None);
    world.start_all(0);
    let rules = ServiceRules { max_hourly: Some(usdc(5)), ..rules(3, 3) };
    world.record(Entry::Updated { version: 1, rules });
    world.settle();
    assert_eq!(world.fleet(), "1 1");
}

#[test]
fn scaling_down_keeps_the_replica_that_has_a_request() {
    for kept in 0..3 {
        let mut world = World::new(rules(0, 3), 100, None);
        world.record(Entry::Scaled { replicas: 3, busy: Vec::new() });
        world.start_all(0);
        let busy = world.live()[kept].id;
        world.record(Entry::Scaled { replicas: 1, busy: vec![busy] });
        world.settle();
        assert_eq!(Vec::from_iter(world.live().iter().map(|it| it.id)), [busy]);
    }
}

#[test]
fn scaling_down_keeps_a_healthy_replica_and_sees_a_first_start_through() {
    let mut world = World::new(rules(0, 2), 100, None);
    for replicas in [1, 0] {
        world.record(Entry::Scaled { replicas, busy: Vec::new() });
        world.settle();
        assert_eq!(world.fleet(), "1");
    }
    world.record(Entry::Scaled { replicas: 2, busy: Vec::new() });
    world.start_all(0);
    let both = world.live();
    world.record(Entry::Unready { lease: both[0].id });
    world.record(Entry::Scaled { replicas: 1, busy: Vec::new() });
    world.settle();
    assert_eq!(Vec::from_iter(world.live().iter().map(|it| it.id)), [both[1].id]);
}

#[test]
fn a_recalled_replica_serves_until_its_replacement_is_ready() {
    let mut world = World::new(rules(1, 1), 100, None);
    world.start_all(0);
    let (old, ends_at) = (world.live()[0].id, Some(3600));
    world.record(Entry::Recalled { lease: old, ends_at });
    world.pass(2900);
    world.settle();
    assert_eq!(world.live().len(), 1);
    world.pass(200);
    world.settle();
    assert_eq!((world.live().len(), world.ready()), (2, 1));

    // The only host there is gives the replacement the same end, which must not start a loop.
    let new = world.live()[1].id;
    world.record(Entry::Recalled { lease: new, ends_at });
    world.start_all(0);
    assert_eq!(Vec::from_iter(world.live().iter().map(|it| it.id)), [new]);
}

#[test]
fn on_demand_replicas_stand_in_until_spot_ones_are_ready_again() {
    let spot = ServiceRules { is_spot: true, base_on_demand: 1, falls_back: true, ..rules(3, 3) };
    let mut world = World::new(spot, 100, None);
    world.start_all(0);
    assert_eq!(world.fleet(), "1 1s 1s");
    world.has_spot = false;
    for lease in world.live().iter().filter(|it| it.replica.unwrap().is_spot) {
        world.record(Entry::Unfit { lease: lease.id, fault: None });
    }
    world.start_all(0);
    assert_eq!(world.fleet(), "1 1 1");
    world.has_spot = true;
    world.settle();
    assert_eq!(world.fleet(), "1 1 1 1s");
    world.start_all(0);
    assert_eq!(world.fleet(), "1 1s 1s");
}

#[test]
fn a_preemption_counts_less_against_a_host_than_a_replica_does_and_a_failure_more() {
    let crowding_after = |count: u32, fault: Option<&str>| {
        let mut world = World::new(rules(count, count), 100, None);
        world.start_all(0);
        world.record(Entry::Unfit { lease: world.live()[0].id, fault: fault.map(Into::into) });
        let want = world.job.wants(world.now).remove(0);
        want.replica.unwrap().crowding[&sample::identity(1).key()]
    };
    let preemption = crowding_after(1, None);
    let replica = crowding_after(2, None) - preemption;
    assert!(0 < preemption && preemption < replica && replica < crowding_after(1, Some("hangs")));
}

#[test]
fn the_same_replicas_serve_until_the_budget_or_the_time_is_spent() {
    for (time_s, status, least_s) in
        [(None, JobStatus::Failed, 35_800), (Some(9000), JobStatus::Succeeded, 9000)]
    {
        let mut world = World::new(rules(2, 8), 40, time_s);
        while !world.job.status().is_over() {
            world.start_all(0);
            world.pass(20);
        }
        assert_eq!((world.job.status(), world.job.leases.len()), (status, 2));
        assert!(
            (least_s..least_s + 300).contains(&world.now) && world.job.version < 100,
            "{}",
            world.now
        );
    }
}

#[test]
fn whatever_happens_it_keeps_to_its_limits_and_comes_to_its_target() {
    for seed in 0..1000 {
        let mut random = StdRng::seed_from_u64(seed);
        let is_exclusive = seed % 7 == 0;
        let new_rules = |random: &mut StdRng| ServiceRules {
            is_spot: random.random(),
            base_on_demand: random.random_range(0..3),
            falls_back: true,
            spare: u32::from(!is_exclusive && random.random_ratio(1, 4)),
            max_hourly: (seed % 3 == 0).then(|| usdc(random.random_range(1..8))),
            is_exclusive,
            ..rules(random.random_range(0..2), if is_exclusive { 1 } else { 4 })
        };
        let mut world =
            World::new(new_rules(&mut random), if seed % 5 == 0 { 3 } else { 10_000 }, None);
        for _ in 0..60 {
            let (live, version) = (world.live(), world.job.service.as_ref().unwrap().newest + 1);
            let lease = live.get(random.random_range(0..=live.len()));
            match (random.random_range(0..10), lease) {
                (0, _) => world.record(Entry::Updated { version, rules: new_rules(&mut random) }),
                (1, _) => world.record(Entry::Scaled {
                    replicas: random.random_range(0..5),
                    busy: Vec::new(),
                }),
                (2, _) => world.has_spot = random.random(),
                (3, Some(lease)) => world.end(lease, EndReason::Preempted),
                (4, Some(lease)) if lease.is_ready => world.end(lease, EndReason::Exited),
                (5..8, Some(lease)) => world.record(Entry::Ready { lease: lease.id }),
                (8, Some(lease)) => world.record(Entry::Unready { lease: lease.id }),
                _ => world.pass(random.random_range(1..200)),
            }
            world.settle();
        }
        world.pass(600);
        world.start_all(0);
        let service = world.job.service.clone().unwrap();
        if seed % 3 != 0 && seed % 5 != 0 && world.job.status() != JobStatus::Failed {
            let current =
                world.job.live().filter(|it| it.replica.unwrap().version == service.version);
            assert_eq!(
                [current.count(), world.live().len()],
                [service.target() as usize; 2],
                "seed {seed}"
            );
        }
    }
}
