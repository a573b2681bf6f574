//! The seller's surroundings: a disk, restarts, and a model that streams.

use futures::channel::mpsc;
use gpumart_payments::{LedgerEntry, VerifiedPayment};
use gpumart_protocol::{B256, Label, LeaseId, Usage, Usdc};
use gpumart_seller::GasState;
use gpumart_tokens::sell::{Quote, Refusal, SoldTab, TabEnv, TabTerms, Tabs};

use super::rules;
use crate::{
    host::Daemon,
    world::{Bug, Sim},
};

impl TabEnv for Daemon {
    async fn write(&self, tab: &LedgerEntry<SoldTab>) -> anyhow::Result<()> {
        let mut tab = tab.clone();
        if self.sim.has(Bug::ProviderAcknowledgesBeforeWriting) && tab.record.charge.is_none() {
            tab.channel = tab.channel.bare();
        }
        self.sim.sleep_ms(self.sim.between(0, 5)).await;
        self.sim
            .write(
                "seller",
                || self.crash(),
                |state| _ = state.tabs.sold.insert(tab.channel.lease(), tab),
            )
            .await
    }

    async fn entry(&self, id: LeaseId) -> anyhow::Result<Option<LedgerEntry<SoldTab>>> {
        Ok(self.sim.tabs(|it| it.sold.get(&id).cloned()))
    }
}

pub(super) async fn live(sim: Sim) {
    let skew_s = sim.between(0, 60);
    loop {
        let (daemon, process, on_crash) = Daemon::start(&sim, skew_s);
        let (terms, gas, stored) = sim.tabs(|it| {
            let terms = TabTerms { model: Label::lossy("m"), prices: it.prices, idle_s: it.idle_s };
            (
                terms,
                GasState { min_charge: it.min_charge, paused: None },
                Vec::from_iter(it.sold.values().cloned()),
            )
        });
        let stored = if sim.has(Bug::RestartForgetsLeases) { Vec::new() } else { stored };
        let up = (Tabs::new(daemon, terms, gas, Vec::new(), stored), process.clone(), sim.now_ms());
        sim.state().tabs.daemon = Some(up);
        if sim.mishap(6) {
            futures::future::select(on_crash, Box::pin(sim.sleep_ms(sim.between(0, 40_000)))).await;
            sim.note("seller killed");
        } else {
            let _ = on_crash.await;
        }
        process.crash();
        let daemon = sim.tabs(|world| {
            for (id, _) in world.sold.iter().filter(|it| it.1.record.charge.is_none()) {
                world.truths.get_mut(id).unwrap().was_interrupted = true;
            }
            world.daemon.take()
        });
        drop(daemon);
        if sim.one_in(20) {
            return sim.tabs(|it| it.has_vanished = true);
        }
        sim.sleep_ms(sim.between(0, if sim.one_in(4) { 200_000 } else { 5000 })).await;
    }
}

/// What a seller sends on a call's stream.
pub(super) enum Sent {
    /// It costs nothing. The flag says whether the payment was at fault.
    Refused(bool),
    /// The answer's head, with the charge that a stock client is told of.
    Acknowledged(Usdc),
    /// All that has been sent so far.
    Tokens(Usage),
    Bill(Usage),
}

/// Has the seller do something, unless it is down or the request or its answer is lost.
async fn ask<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
    sim: &Sim,
    work: impl FnOnce(std::sync::Arc<Tabs<Daemon>>, u64) -> F,
) -> Option<T> {
    sim.sleep_ms(sim.between(1, 60)).await;
    let is_lost = sim.mishap(1);
    let (tabs, process, since_ms) = sim.tabs(|it| it.daemon.clone()).filter(|_| !is_lost)?;
    process.spawn(sim, work(tabs, since_ms)).await.filter(|_| !sim.mishap(1))
}

pub(super) async fn quote(sim: &Sim, name: B256, ceiling: Usage) -> Option<Quote> {
    let nonce = sim.random_name();
    ask(sim, async move |tabs, _| tabs.quote(name, ceiling, None, nonce).ok()).await?
}

pub(super) async fn close(sim: &Sim, name: B256, id: LeaseId, counted: Usage) -> Option<Usdc> {
    let own = sim.clone();
    let close = async move |tabs: std::sync::Arc<Tabs<Daemon>>, since_ms: u64| {
        let (stored, idle_s) =
            own.tabs(|it| (it.sold.get(&id).map(|it| it.record.clone()), it.idle_s));
        let is_in_time =
            own.now_ms() < since_ms + (idle_s - 1) * 1000 && own.truth(id, |it| it.was_interrupted);
        let told = if own.has(Bug::CountIsNotSent) { Usage::default() } else { counted };
        let charge = tabs.close(name, Some(id), told).await.ok()?.unwrap_or_default();
        if let Some(stored) = stored.filter(|it| is_in_time && it.charge.is_none()) {
            own.require(charge >= own.charge(counted), || {
                format!("{id}: tokens were lost in a crash")
            });
            if own.charge(counted) > own.charge(stored.used) {
                own.note("count made up for a crash");
            }
        }
        Some(charge)
    };
    ask(sim, close).await?
}

/// Sends a paid call. The stream ends early if the connection is lost or the seller dies.
pub(super) fn call(
    sim: &Sim,
    name: B256,
    payment: VerifiedPayment,
    ceiling: Usage,
) -> mpsc::UnboundedReceiver<Sent> {
    let ((stream, received), sim) = (mpsc::unbounded(), sim.clone());
    let own = sim.clone();
    sim.clone().spawn(async move {
        ask(&sim, move |tabs, _| serve(own, tabs, (name, payment, ceiling), stream)).await;
    });
    received
}

async fn serve(
    sim: Sim,
    tabs: std::sync::Arc<Tabs<Daemon>>,
    (name, payment, ceiling): (B256, VerifiedPayment, Usage),
    stream: mpsc::UnboundedSender<Sent>,
) {
    let (id, send) = (payment.channel.lease(), |sent| stream.unbounded_send(sent).is_ok());
    let mut open = match tabs.admit(name, &payment, ceiling, None).await {
        Ok(open) => open,
        Err(refusal) => {
            send(Sent::Refused(matches!(refusal, Refusal::Payment(_))));
            return;
        }
    };
    sim.sleep_ms(sim.between(0, 500)).await;
    send(Sent::Acknowledged(open.acknowledgement(&payment)()));
    if sim.mishap(1) {
        open.is_excused = true;
        drop(open);
        send(Sent::Refused(false));
        return;
    }
    let (cheats, output, pieces) =
        (sim.tabs(|it| it.cheats), sim.between(1, ceiling.output * 9 / 10), sim.between(1, 4));
    let mut sent = Usage::default();
    for piece in 1..=pieces {
        let next = Usage { input: ceiling.input, cached: 0, output: output * piece / pieces };
        if !send(Sent::Tokens(next)) {
            return;
        }
        let more =
            Usage { input: next.input - sent.input, cached: 0, output: next.output - sent.output };
        sim.truth(id, |it| it.sent = it.sent.plus(more));
        rules::when_tokens_leave(&sim, id);
        sent = next;
        open.deliver(Usage {
            output: if cheats { sent.output * 11 / 10 } else { sent.output },
            ..sent
        });
        sim.sleep_ms(sim.between(0, 900)).await;
        if sim.mishap(1) {
            return sim.note("connection lost");
        }
    }
    drop(open);
    send(Sent::Bill(Usage { output: if cheats { output * 11 / 10 } else { output }, ..sent }));
}
