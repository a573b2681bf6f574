//! What must always hold, judged by what really happened and not by what either side recorded.

use gpumart_payments::{PaymentPlan, Settlement, UnsignedPayment, sample};
use gpumart_protocol::{B256, EndReason, LeaseId, Receipt, Usdc, Window};

use crate::{
    host::Run,
    order::Order,
    world::{EPOCH, Sim},
};

/// Two of the provider's ticks, and the rounding of seconds.
const SLACK_MS: u64 = 5000;

/// The manual's free start-up time, and its notice to a spot job.
const ALLOWANCE_MS: u64 = 600_000;
const NOTICE_MS: u64 = 30_000;
/// How far either side's clock is from the true time.
const SKEW_S: u64 = 30;

fn buyer_of(sim: &Sim, id: LeaseId) -> u8 {
    *sim.state().buyers.keys().find(|buyer| sample::channel(**buyer).lease() == id).unwrap()
}

pub(crate) fn order(sim: &Sim, id: LeaseId) -> Order {
    let buyer = buyer_of(sim, id);
    sim.state().buyers[&buyer].order.clone()
}

fn job(sim: &Sim, id: LeaseId) -> Run {
    sim.state().host.jobs.get(&id).cloned().unwrap_or_default()
}

fn now_s(sim: &Sim) -> u64 {
    EPOCH + sim.now_ms() / 1000
}

/// The most that may be billed so far: the job's running time, and start-up past the allowance.
fn billable_s(sim: &Sim, id: LeaseId) -> u64 {
    let (run, now_ms) = (job(sim, id), sim.now_ms());
    let ready_ms = if order(sim, id).pulls_free() { run.launched_ms } else { run.starts_ms };
    let waited_until = [ready_ms, run.closed_ms].into_iter().flatten().fold(now_ms, u64::min);
    let overtime_ms =
        run.equipped_ms.map_or(0, |at| waited_until.saturating_sub(at + ALLOWANCE_MS));
    (overtime_ms + run.ran_ms(now_ms).unwrap_or(0)).div_ceil(1000)
}

pub(crate) fn when_a_payment_leaves(
    sim: &Sim,
    buyer: u8,
    plan: &PaymentPlan,
    promise: &UnsignedPayment,
) {
    let stored = sim.state().buyers[&buyer].lease.as_ref().map(|lease| lease.channel.clone());
    let is_stored = stored.is_some_and(|channel| {
        channel.signed() >= promise.total
            && promise.deposit.iter().all(|deposit| channel.transfers().contains(deposit))
    });
    sim.require(is_stored, || format!("buyer {buyer}'s signature left before it was on disk"));
    sim.require(promise.total <= plan.budget, || format!("buyer {buyer} signed past its budget"));

    let id = sample::channel(buyer).lease();
    let order = order(sim, id);
    let is_early = order.reserve.is_some_and(|window| now_s(sim) + SKEW_S + 15 < window.start);
    sim.require(!is_early || promise.total.micros() <= order.due(0), || {
        format!("buyer {buyer} signed more than the booking fee before its time")
    });
    let ahead = order.due(billable_s(sim, id) + 60);
    let most = ahead.max(plan.first_payment().micros());
    sim.require(promise.total.micros() <= most, || format!("buyer {buyer} signed over 60 s ahead"));
}

pub(crate) fn when_a_payment_is_taken(sim: &Sim, channel: B256, total: Usdc) {
    let id = LeaseId::of_channel(channel);
    let stored = sim.state().host.ledger.get(&id).map(|entry| entry.channel.signed());
    sim.require(stored >= Some(total), || {
        format!("{id}: a payment was acknowledged before it was on disk")
    });
    let has_job = sim.state().host.jobs.contains_key(&id);
    sim.require(has_job, || format!("{id}: a payment was taken for a job that does not exist"));
    let mined = sim.state().chain.ever_mined.get(&channel).map_or(0, |all| all.values().sum());
    sim.require(mined >= total.micros(), || {
        format!("{id}: a payment was acknowledged with no deposit mined")
    });
}

pub(crate) fn at_a_launch(sim: &Sim, id: LeaseId) {
    let now_ms = sim.now_ms();
    let jobs = sim.state().host.jobs.clone();
    let Some(ours) = jobs.get(&id) else { return };
    let others = jobs.values().filter(|run| run.is_alive(now_ms)).flat_map(|run| &run.places);
    let common: Vec<u8> = others
        .flat_map(|theirs| {
            ours.places.iter().filter(|it| it.0 == theirs.0).map(|it| it.1 & theirs.1)
        })
        .collect();
    sim.require(common.iter().all(|span| *span == 0) && ours.starts_ms.is_none(), || {
        format!("{:?} is in two leases", ours.places)
    });

    sim.require(ours.equipped_ms.is_some(), || format!("{id} started without its hardware"));
    let (order, buyer) = (order(sim, id), buyer_of(sim, id));
    let has_uploaded = sim.state().buyers[&buyer].has_uploaded;
    sim.require(order.upload_ms.is_none() || has_uploaded, || {
        format!("{id} started while it was held")
    });
    sim.require(order.reserve.is_none_or(|window| now_s(sim) + SKEW_S >= window.start), || {
        format!("{id} started before its reserved time")
    });
    for (happened, what) in [
        (order.upload_ms.is_some(), "after a hold"),
        (order.image.is_some(), "an image"),
        (order.reserve.is_some(), "a reservation"),
        (order.count > 1, "two cards"),
        (!common.is_empty(), "beside another slice"),
    ] {
        happened.then(|| sim.note(&format!("launched {what}")));
    }
}

pub(crate) fn while_a_job_runs(sim: &Sim, id: LeaseId, run: &Run) {
    let (now_ms, paid_ms) = (sim.now_ms(), run.paid_s * 1000);
    let up_ms = sim.state().host.daemon.as_ref().map_or(0, |(_, _, since_ms)| now_ms - since_ms);
    let is_over = run.ran_ms(now_ms).unwrap_or(0) > paid_ms + (paid_ms / 10).min(60_000) + SLACK_MS;
    let had_time = up_ms > 60_000 + SLACK_MS;
    sim.require(!(run.is_alive(now_ms) && is_over && had_time), || format!("{id} ran on unpaid"));
    let is_past = |window: Window| now_s(sim) > window.end() + SKEW_S + SLACK_MS / 1000;
    sim.require(
        !(run.is_alive(now_ms) && had_time && order(sim, id).reserve.is_some_and(is_past)),
        || format!("{id} ran past its reserved time"),
    );
}

/// Only a spot lease is pre-empted, and a job that was running has its notice.
fn after_a_preemption(sim: &Sim, id: LeaseId) {
    sim.require(order(sim, id).is_spot, || format!("{id} was pre-empted, and is not spot"));
    let run = job(sim, id);
    let was_running = run.preempted_ms.and_then(|at| run.ran_ms(at)) > Some(SLACK_MS);
    let had_notice =
        run.warned_ms.zip(run.fate()).is_some_and(|(at, (end, _))| end >= at + NOTICE_MS);
    sim.require(had_notice || !was_running, || format!("{id} was pre-empted without notice"));
}

pub(crate) fn at_the_end(sim: &Sim) {
    let has_vanished = sim.state().host.has_vanished;
    let buyers: Vec<u8> = sim.state().buyers.keys().copied().collect();
    for buyer in buyers {
        let (channel, id) = (sample::channel(buyer).id(), sample::channel(buyer).lease());
        let account = sim.account(channel);
        let deposited: u64 = account.deposits.values().sum();
        let [deposited, charged, refunded] =
            [deposited, account.claimed, deposited - account.balance].map(Usdc::from_micros);
        let chain = Settlement { deposited, charged, refunded };
        sim.require(account.balance == account.claimed, || {
            format!("{id}: money is left in escrow")
        });

        let Some(lease) = sim.state().buyers[&buyer].lease.clone() else {
            sim.require(chain == Settlement::default(), || {
                format!("{id} is not in its buyer's ledger")
            });
            continue;
        };
        let ledger = lease.settled.filter(|settled| settled.is_final).map(|settled| settled.money);
        sim.require(ledger == Some(chain), || {
            format!("{id}: the buyer has {ledger:?}, the chain {chain:?}")
        });
        sim.require(charged <= lease.channel.signed(), || {
            format!("{id}: more was taken than was signed")
        });
        sim.require(deposited <= lease.record.plan.budget, || {
            format!("{id}: more was deposited than its budget")
        });

        let (run, order, billable_s) = (job(sim, id), order(sim, id), billable_s(sim, id));
        let ran_s = run.ran_ms(sim.now_ms()).map(|ms| ms.div_ceil(1000));
        let fair = ran_s.map(|seconds| order.due(seconds));
        let entry = sim.state().host.ledger.get(&id).cloned();
        let receipt = entry.as_ref().and_then(|entry| entry.record.receipt.as_ref());
        let receipt = receipt
            .map(|receipt| receipt.open::<Receipt>(&gpumart_protocol::sample::network()).unwrap());
        // A lease that its buyer stops before the job has started costs the minimum.
        let was_stopped =
            receipt.as_ref().map_or(has_vanished, |r| r.end_reason != EndReason::ProviderFailed);
        let was_launched = run.starts_ms.is_some();
        // So does one that was held or kept waiting, and so never launched.
        let was_kept = sim.is_varied && run.paid_s > 0;
        let is_owed = fair.is_some() || was_stopped && (was_launched || was_kept);
        let most = if is_owed { order.due(billable_s) } else { 0 };
        if charged.micros() > order.due(ran_s.unwrap_or(0)) {
            sim.note("start-up was billed");
        }
        if receipt.as_ref().is_some_and(|it| it.end_reason == EndReason::Preempted) {
            after_a_preemption(sim, id);
        }
        sim.require(charged.micros() <= most, || {
            format!("{id} was overcharged: {charged}, for {most}")
        });

        let Some(entry) = entry.filter(|_| !has_vanished) else { continue };
        let ledger = entry.settled.filter(|settled| settled.is_final).map(|settled| settled.money);
        sim.require(ledger == Some(chain), || {
            format!("{id}: the provider has {ledger:?}, the chain {chain:?}")
        });
        let signed = receipt.as_ref().map(|r| Settlement {
            deposited: r.deposited,
            charged: r.charged,
            refunded: r.refunded,
        });
        sim.require(signed == Some(chain), || {
            format!("{id}: the receipt has {signed:?}, the chain {chain:?}")
        });
        sim.note(&format!(
            "ended: {}",
            receipt.map_or("never".to_owned(), |r| r.end_reason.to_string())
        ));

        // A deposit that the chain undid, and never took again, is the provider's loss.
        let least = fair.unwrap_or(0).min(entry.channel.signed().micros()).min(deposited.micros());
        sim.require(charged.micros() >= least, || {
            format!("{id} was undercharged: {charged}, for {least}")
        });
    }

    let daemon = sim.state().host.daemon.clone();
    let free = daemon.map(|(leases, ..)| leases.offers().iter().map(|it| it.available).collect());
    let capacity = sim.state().host.capacity.clone();
    sim.require(has_vanished || free.as_ref() == Some(&capacity), || {
        format!("only {free:?} of {capacity:?} are free at the end")
    });
}
