//! What must always hold, judged by what really happened and not by what either side recorded.

use gpumart_buyer::simulation::PaymentPlan;
use gpumart_payments::{Settlement, UnsignedPayment, sample};
use gpumart_protocol::{B256, EndReason, LeaseId, Receipt, Usdc};

use crate::{host::Run, world::Sim};

/// Two of the provider's ticks, and the rounding of seconds.
const SLACK_MS: u64 = 5000;

/// The manual's formula, worked out here and not by the code under test.
fn due(sim: &Sim, seconds: u64) -> u64 {
    (sim.state().host.price.micros() * seconds).div_ceil(3600).max(10_000)
}

fn ran_s(sim: &Sim, id: LeaseId) -> Option<u64> {
    let state = sim.state();
    Some(state.host.jobs.get(&id)?.ran_ms(state.now_ms)?.div_ceil(1000))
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

    let ahead = due(sim, ran_s(sim, sample::channel(buyer).lease()).unwrap_or(0) + 60);
    let most = ahead.max(plan.first_payment().micros());
    sim.require(promise.total.micros() <= most, || format!("buyer {buyer} signed over 60 s ahead"));
}

pub(crate) fn when_a_payment_is_taken(sim: &Sim, channel: B256, total: Usdc) {
    let id = LeaseId::of_channel(channel);
    let stored = sim.state().host.ledger.get(&id).map(|entry| entry.channel.signed());
    sim.require(stored >= Some(total), || {
        format!("{id}: a payment was acknowledged before it was on disk")
    });
    let mined = sim.state().chain.peak.get(&channel).copied().unwrap_or(0);
    sim.require(mined >= total.micros(), || {
        format!("{id}: a payment was acknowledged with no deposit mined")
    });
}

pub(crate) fn at_a_launch(sim: &Sim, id: LeaseId) {
    let now_ms = sim.now_ms();
    let jobs = sim.state().host.jobs.clone();
    let Some(ours) = jobs.get(&id) else { return };
    let is_shared = jobs.values().any(|run| run.is_alive(now_ms) && run.devices == ours.devices);
    sim.require(!is_shared && ours.starts_ms.is_none(), || {
        format!("{:?} is in two leases", ours.devices)
    });
}

pub(crate) fn while_a_job_runs(sim: &Sim, id: LeaseId, run: &Run) {
    let (now_ms, paid_ms) = (sim.now_ms(), run.paid_s * 1000);
    let up_ms = sim.state().host.daemon.as_ref().map_or(0, |(_, _, since_ms)| now_ms - since_ms);
    let is_over = run.ran_ms(now_ms).unwrap_or(0) > paid_ms + (paid_ms / 10).min(60_000) + SLACK_MS;
    let had_time = up_ms > 60_000 + SLACK_MS;
    sim.require(!(run.is_alive(now_ms) && is_over && had_time), || format!("{id} ran on unpaid"));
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

        let was_launched =
            sim.state().host.jobs.get(&id).is_some_and(|run| run.starts_ms.is_some());
        let fair = ran_s(sim, id).map(|seconds| due(sim, seconds));
        let entry = sim.state().host.ledger.get(&id).cloned();
        let receipt = entry.as_ref().and_then(|entry| entry.record.receipt.as_ref());
        let receipt = receipt
            .map(|receipt| receipt.open::<Receipt>(&gpumart_protocol::sample::network()).unwrap());
        // A lease that its buyer stops before the job has started costs the minimum.
        let was_stopped =
            receipt.as_ref().map_or(has_vanished, |r| r.end_reason != EndReason::ProviderFailed);
        let most = fair.unwrap_or(if was_launched && was_stopped { due(sim, 0) } else { 0 });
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
    let free =
        daemon.map(|(leases, ..)| leases.offers().iter().map(|offer| offer.available).sum::<u32>());
    sim.require(has_vanished || free == Some(2), || {
        format!("only {free:?} cards are free at the end")
    });
}
