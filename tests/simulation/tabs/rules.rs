//! What must hold of tabs, whatever goes wrong.

use gpumart_payments::UnsignedPayment;
use gpumart_protocol::{LeaseId, Usage, Usdc};

use crate::world::Sim;

/// The most that a buyer lets a seller's bills exceed its own count of `usage`.
fn with_slack(usage: Usage) -> Usage {
    Usage { output: usage.output * 104 / 100 + 25, ..usage }
}

pub(super) fn when_a_payment_leaves(sim: &Sim, id: LeaseId, promise: &UnsignedPayment) {
    let stored = sim.tabs(|it| it.bought.get(&id).map(|it| it.channel.clone()));
    let is_stored = stored.is_some_and(|it| {
        it.signed() >= promise.total
            && promise.deposit.iter().all(|own| it.transfers().contains(own))
    });
    sim.require(is_stored, || format!("{id}: a signature left before it was on disk"));

    let truth = sim.truth(id, |it| it.clone());
    let proxy = sim.tabs(|it| it.proxies[truth.proxy.unwrap()]);
    // So this is all that a seller could gain by claiming every voucher.
    let most = sim
        .charge(with_slack(truth.sent))
        .saturating_add(proxy.most_in_flight)
        .max(sim.tabs(|it| it.min_charge));
    sim.require(promise.total <= most, || {
        format!("{id}: {} is signed, for calls of at most {most}", promise.total)
    });
    let (exposed, budget) = sim.tabs(|world| {
        let own = world.bought.iter().filter(|it| world.truths[it.0].proxy == truth.proxy);
        let exposed: Usdc =
            own.map(|(_, it)| it.settled.map_or(it.channel.signed(), |it| it.money.charged)).sum();
        (exposed, proxy.budget)
    });
    sim.require(exposed <= budget, || {
        format!("{id}: {exposed} is signed, past the budget of {budget}")
    });
}

pub(super) fn when_tokens_leave(sim: &Sim, id: LeaseId) {
    let truth = sim.truth(id, |it| it.clone());
    let (owed, signed) =
        (sim.charge(truth.sent), sim.tabs(|it| it.sold.get(&id).map(|it| it.channel.signed())));
    sim.require(signed >= Some(owed), || {
        format!("{id}: tokens were sent that are not paid for on disk")
    });
    let mined: u64 =
        sim.state().chain.ever_mined.get(&truth.channel).map_or(0, |it| it.values().sum());
    sim.require(mined >= owed.micros(), || format!("{id}: tokens were sent with no deposit mined"));
}

pub(super) fn at_the_end(sim: &Sim) {
    let (truths, min_charge, cheats, has_vanished, budgets) = sim.tabs(|it| {
        (
            it.truths.clone(),
            it.min_charge,
            it.cheats,
            it.has_vanished,
            Vec::from_iter(it.proxies.iter().map(|it| it.budget)),
        )
    });
    let mut spent = vec![0; budgets.len()];
    for (id, truth) in truths {
        let (account, owed) = (sim.account(truth.channel), sim.charge(truth.sent));
        let (claimed, is_stranded) =
            (Usdc::from_micros(account.claimed), has_vanished && truth.proxy.is_none());
        sim.require(account.balance == account.claimed || is_stranded, || {
            format!("{id}: money is left in escrow")
        });
        sim.require(cheats || claimed <= owed.max(min_charge), || {
            format!("{id}: overcharged, {claimed} for {owed}")
        });
        let was_undone = sim.state().chain.reorgs.contains_key(&truth.channel);
        if !(truth.was_interrupted || truth.was_withdrawn || was_undone || has_vanished)
            && owed > Usdc::ZERO
        {
            sim.require(claimed >= owed.max(min_charge), || {
                format!("{id}: undercharged, {claimed} for {owed}")
            });
            sim.note("charged exactly");
        }
        let (sold, bought) = sim.tabs(|it| {
            (it.sold.get(&id).map(|it| it.settled), it.bought.get(&id).map(|it| it.settled))
        });
        for (side, settled) in [("seller", sold.filter(|_| !has_vanished)), ("buyer", bought)] {
            let is_true = settled
                .map_or(side == "buyer" || has_vanished || claimed == Usdc::ZERO, |it| {
                    it.is_some_and(|it| it.is_final && it.money.charged == claimed)
                });
            sim.require(is_true, || {
                format!("{id}: the {side}'s ledger has {settled:?}, and the chain {claimed}")
            });
        }
        truth.proxy.inspect(|proxy| spent[*proxy] += account.claimed);
    }
    for (spent, budget) in spent.into_iter().zip(budgets) {
        sim.require(spent <= budget.micros(), || {
            format!("{spent} millionths were spent, past the budget of {budget}")
        });
    }
}
