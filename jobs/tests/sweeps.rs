//! What a sweep makes of its leases' ends, and how it shares its budget.

use gpumart_jobs::{Assignment, Entry, JobState, LeaseEnd, Rules, StepRules, SweepRules};
use gpumart_payments::PaymentPlan;
use gpumart_protocol::{B256, EndReason, LeaseId, Tariff, Usdc, sample};

/// Whether the last of `count` tasks on one lease has failed, once the lease ends for `reason`.
fn is_blamed(count: u32, reason: EndReason) -> bool {
    let (budget, lease) = (Usdc::from_micros(1_000_000), LeaseId::of_channel(B256::ZERO));
    let sweep = Some(SweepRules { tasks: count, parallel: 1, has_setup: false });
    let mut job = JobState::new(
        Rules { budget, sweep, steps: vec![StepRules::default()], ..Rules::default() },
        0,
    );
    let tariff = Tariff { price_per_hour: budget, count: 1, min_charge: Usdc::ZERO };
    let plan = PaymentPlan::new(tariff, budget, None, 0).unwrap();
    job.apply(
        Entry::Opening { lease, provider: sample::identity(1).key(), plan, replica: None },
        0,
    );
    for task in 0..count {
        job.apply(Entry::TaskEnded { lease, number: task.into(), exit_code: 0, ms: 1 }, 0);
        let assignment = Assignment { task: Some(task), number: u64::from(task) + 1 };
        job.apply(Entry::Assigned { lease, assignment }, 0);
    }
    let end = LeaseEnd {
        reason,
        exit_code: None,
        seconds: 1,
        charged: Usdc::ZERO,
        fault: None,
        detail: None,
    };
    job.apply(Entry::Ended { lease, end }, 1);
    assert_eq!(job.tasks.last().unwrap().is_done, job.want(1).is_none());
    job.tasks.last().unwrap().is_done
}

#[test]
fn a_task_is_not_blamed_for_what_earlier_ones_wrote() {
    for reason in [EndReason::OutputLimit, EndReason::DiskLimit] {
        assert!(is_blamed(1, reason.clone()) && !is_blamed(3, reason));
    }
    assert!(is_blamed(3, EndReason::MemoryLimit) && !is_blamed(1, EndReason::Preempted));
}

#[test]
fn the_last_tasks_get_the_spare_budget_before_the_machine_can_sleep() {
    let usdc = |whole: u64| Usdc::from_micros(whole * 1_000_000);
    let sweep = Some(SweepRules { tasks: 3, parallel: 3, has_setup: false });
    let rules =
        Rules { budget: usdc(9), sweep, steps: vec![StepRules::default()], ..Rules::default() };
    let tariff = Tariff { price_per_hour: usdc(1), count: 1, min_charge: Usdc::ZERO };
    let plan = PaymentPlan { is_kept: true, ..PaymentPlan::new(tariff, usdc(3), None, 0).unwrap() };
    let (mut job, leases) =
        (JobState::new(rules, 0), [1, 2, 3].map(|it| LeaseId::of_channel(B256::repeat_byte(it))));
    for (task, lease) in (0..).zip(leases) {
        job.apply(
            Entry::Opening { lease, provider: sample::identity(1).key(), plan, replica: None },
            0,
        );
        job.apply(
            Entry::Assigned { lease, assignment: Assignment { task: Some(task), number: 1 } },
            0,
        );
    }
    let (lease, reason) = (leases[0], EndReason::Stopped);
    job.apply(Entry::TaskEnded { lease, number: 1, exit_code: 0, ms: 1 }, 1);
    let end = LeaseEnd {
        reason,
        exit_code: None,
        seconds: 1,
        charged: Usdc::ZERO,
        fault: None,
        detail: None,
    };
    job.apply(Entry::Ended { lease, end }, 1);
    while let Some(entry) = job.decision(1) {
        job.apply(entry, 1);
    }
    assert_eq!(Vec::from_iter(job.live().map(|it| it.plan.budget.to_string())), ["4.50", "3.75"]);
}
