//! What must hold of a job, judged by what its hosts did and what was signed.

use std::sync::LazyLock;

use gpumart_jobs::{JobStatus, Phase};
use gpumart_protocol::{EndReason, LeaseId, PeerKey, Usdc, sample};

use super::{Scene, hosts::HostedLease};

/// A keeper that has had its plan for this long has had time to pay by it.
const STEADY_MS: u64 = 60_000;

pub(super) fn provider() -> PeerKey {
    static KEY: LazyLock<PeerKey> = LazyLock::new(|| sample::identity(1).key());
    *KEY
}

/// A voucher counts from the moment that it leaves, until its lease's escrow is empty.
pub(super) fn when_a_payment_leaves(scene: &Scene, id: LeaseId, total: Usdc) {
    let (sim, job, hosts) = (&scene.sim, scene.truth.borrow(), scene.hosts.borrow());
    sim.require(job.lease(id).is_some(), || format!("{id} was paid for with no job to own it"));
    let mut signed = scene.signed.borrow_mut();
    signed.entry(id).and_modify(|it| *it = total.max(*it)).or_insert(total);
    let at_risk = |(id, signed): (&LeaseId, &Usdc)| match hosts.get(id) {
        Some(lease) => lease.settlement(sim.now_ms()).unwrap_or(*signed),
        None => job.lease(*id).and_then(|it| it.charged).unwrap_or(*signed),
    };
    let (all, budget): (Usdc, _) = (signed.iter().map(at_risk).sum(), job.rules.budget);
    sim.require(all <= budget, || format!("{all} is signed, past the budget of {budget}"));
}

pub(super) fn when_a_task_begins(scene: &Scene, task: u32) {
    let job = scene.truth.borrow();
    scene.sim.require(!job.tasks[task as usize].is_done, || {
        format!("task {task} ran again after it had finished")
    });
    let is_in_turn =
        job.rules.sweep.is_some() || job.tasks[..task as usize].iter().all(|it| it.is_good);
    scene
        .sim
        .require(is_in_turn, || format!("step {task} ran before the one above it had succeeded"));
}

pub(super) fn when_a_folder_is_reset(scene: &Scene, id: LeaseId, lease: &HostedLease, now_ms: u64) {
    let is_busy =
        lease.run.is_some() && lease.finished(now_ms).is_none() && !lease.has_ended(now_ms);
    scene.sim.require(!is_busy, || format!("{id}: its folder was reset under a task"));
    let result =
        lease.finished(now_ms).filter(|it| it.exit_code == 0).and_then(|it| it.assignment.task);
    let is_safe = result.is_none_or(|task| scene.saved.borrow().contains_key(&task));
    scene.sim.require(is_safe, || format!("{id}: a result was lost when its folder was reset"));
}

pub(super) fn at_the_end(scene: &Scene) {
    let (sim, job, hosts, now_ms) =
        (&scene.sim, scene.truth.borrow(), scene.hosts.borrow(), scene.sim.now_ms());
    sim.require(job.is_closed(scene.now()) && job.is_finished(), || {
        format!("the job is left {}", job.status())
    });
    sim.note(&format!(
        "{} {}",
        if job.rules.sweep.is_some() { "sweep" } else { "job" },
        job.status()
    ));
    for (number, task) in (0..).zip(&job.tasks) {
        let is_saved = scene.saved.borrow().contains_key(&number);
        sim.require(!task.is_good || is_saved, || {
            format!("a result was lost: task {number} has no outputs")
        });
    }
    for (id, lease) in hosts.iter() {
        let (used, settlement) = (job.lease(*id), lease.settlement(now_ms));
        sim.require(settlement.is_some(), || format!("{id} is unowned, with money left in escrow"));
        let charged = used.and_then(|it| it.charged);
        sim.require(charged == settlement, || {
            format!("{id}: the job has {charged:?}, the chain {settlement:?}")
        });
        used.inspect(|it| {
            matches!(it.phase, Phase::Lost(_)).then(|| sim.note("lease lost")).unwrap_or_default()
        });
        lease.withdrawn_ms.inspect(|_| sim.note("deposit withdrawn"));
        sim.note(&format!("lease ended: {}", lease.fate().1));
        check_result(scene, *id, lease);
        check_keepers(scene, *id, lease);
    }
    let kept =
        scene.keepers.iter().map(|it| it.disk.borrow().values().filter(|it| !it.is_over).count());
    sim.require(kept.sum::<usize>() == 0, || "a keeper has not stopped".into());
    sim.require(job.charged() <= job.rules.budget, || {
        format!("{} was charged, past the budget", job.charged())
    });
    let (parts, has_run): (Usdc, _) =
        (job.task_costs().into_iter().sum(), job.tasks.iter().any(|it| it.exit_code.is_some()));
    sim.require(parts == job.charged() || !has_run, || {
        format!("the tasks cost {parts}, the job {}", job.charged())
    });
}

/// A result on a host that never went away is saved, and is not computed a second time. That of a
/// job's last lease is saved even if its host was away for a while.
fn check_result(scene: &Scene, id: LeaseId, lease: &HostedLease) {
    let (job, now_ms) = (scene.truth.borrow(), scene.sim.now_ms());
    let result = lease.finished(now_ms).filter(|it| it.exit_code == 0);
    let Some(task) =
        result.and_then(|it| it.assignment.task).filter(|_| job.status() != JobStatus::Cancelled)
    else {
        return;
    };
    let saved_from = scene.saved.borrow().get(&task).copied();
    let is_last =
        job.rules.sweep.is_none() && job.opened().next_back().is_some_and(|it| it.id == id);
    if lease.outage_ms.0 == u64::MAX {
        scene
            .sim
            .require(saved_from == Some(id), || format!("a result was lost: task {task} of {id}"));
    } else if is_last && !lease.vanishes() {
        scene
            .sim
            .require(saved_from.is_some(), || format!("a result was lost: {id} came back with it"));
    }
}

fn check_keepers(scene: &Scene, id: LeaseId, lease: &HostedLease) {
    let (ended_ms, reason) = lease.fate();
    let could_pay = |keeper: &super::Keeper| {
        let Some(kept) = keeper.disk.borrow().get(&id).cloned() else { return false };
        let plan = kept.lease.record.plan;
        let has_money = plan.tariff.seconds_for(plan.budget).min(plan.job_seconds) > lease.paid_s;
        has_money && keeper.crashed_ms.get().is_none() && kept.planned_ms + STEADY_MS < ended_ms
    };
    let is_cared_for = lease.outage_ms.0 > ended_ms && scene.keepers.iter().any(could_pay);
    scene.sim.require(reason != EndReason::Unpaid || !is_cared_for, || {
        format!("{id} went unpaid with a keeper up")
    });
}
