//! Moves a job to a new lease when its lease is pre-empted or fails.

use std::{path::Path, time::Duration};

use anyhow::{Context, ensure};
use gpumart_net::{clock, node_client};
use gpumart_protocol::{EndReason, Usdc};
use serde_json::{Value, json};

use super::{JobRun, checkpoint::Checkpoint, conclude::Finished};
use crate::{
    client::within,
    event::{Event, Stage},
    files::{EarlierOutput, FileHistory, manifest},
    rent::Rented,
    reputation,
    session::Session,
};

const DEFAULT_WAIT: Duration = Duration::from_secs(3600);
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
/// Limits consecutive leases on which the job never ran. They may be free, so a budget would not.
const MAX_UNSTARTED: usize = 5;

#[derive(Default)]
pub(super) struct PastLeases {
    pub(super) leases: Vec<Value>,
    cost: Usdc,
    unstarted: usize,
}

/// Whether the provider is silent while the nodes answer, which rules out a local network fault.
async fn is_gone(session: &Session<'_>, rented: &Rented) -> bool {
    let nodes = node_client::provider(&session.buyer.market.peer, rented.terms.signer());
    let provider = within(PROBE_TIMEOUT, session.client.status(0, None));
    let (provider, nodes) = tokio::join!(provider, within(PROBE_TIMEOUT, nodes));
    provider.is_err() && nodes.is_ok()
}

impl JobRun<'_> {
    pub(super) fn close(&mut self, last: Finished) -> Finished {
        let PastLeases { leases, cost, .. } = std::mem::take(&mut self.past);
        if !leases.is_empty() {
            let (count, cost) = (leases.len() + 1, cost.saturating_add(last.receipt.charged));
            self.events.say(format!("In all, {count} leases cost {cost} USDC."));
        }
        Finished { earlier: leases, ..last }
    }

    pub(super) fn report_giving_up(&self) {
        if !self.past.leases.is_empty() {
            let checkpoint = self.checkpoint.as_ref().and_then(Checkpoint::path);
            self.events.send(Event::GaveUp { earlier: self.past.leases.clone(), checkpoint });
        }
    }

    fn may_resume(&self) -> bool {
        self.checkpoint.is_some() && !self.stopper.is_stopped()
    }

    pub(super) fn history(&self) -> FileHistory {
        let sent = self.checkpoint.as_ref().map(|it| it.base.borrow().clone());
        FileHistory { sent: sent.unwrap_or_default(), earlier: self.earlier_outputs.clone() }
    }

    /// Decides whether to try other hosts after one failed to start the job. A job with a
    /// checkpoint is left to `resumes_after`.
    pub(super) fn tries_another_host(&mut self, rented: &Rented, ended: &Finished) -> bool {
        let receipt = &ended.receipt;
        let is_tied = self.spec.resume.is_some() || self.request.window.is_some();
        let goes_on = reputation::is_provider_fault(&receipt.end_reason)
            && receipt.end_reason != EndReason::Evicted
            && (receipt.seconds, receipt.charged) == (0, Usdc::ZERO)
            && !(is_tied || self.has_piped.get() || self.may_resume())
            && !self.stopper.is_stopped()
            && self.search.avoided.len() + 1 < MAX_UNSTARTED;
        if goes_on {
            self.search.avoided.push(rented.terms.signer());
            self.budget.settle(&rented.lease.record.plan, Usdc::ZERO);
            self.events.say("");
            self.events.begin(Stage::Retrying, "that host has failed, and cost nothing");
        }
        goes_on
    }

    /// Decides whether the job continues on a new lease after this one, and prepares for that.
    pub(super) async fn resumes_after(
        &mut self,
        session: &Session<'_>,
        rented: &Rented,
        ended: &mut Finished,
        out: &Path,
    ) -> anyhow::Result<bool> {
        let receipt = ended.receipt.clone();
        let reason = &receipt.end_reason;
        let is_cut_short = *reason == EndReason::Preempted || reputation::is_provider_fault(reason);
        let Some(checkpoint) = &self.checkpoint else { return Ok(false) };
        if !is_cut_short || !self.may_resume() {
            // A job that failed may have left less state than the checkpoint has.
            let outputs = manifest(ended.saved.iter().map(|it| it.entry.clone()));
            if ended.is_saved && receipt.exit_code == Some(0) {
                checkpoint.discard();
            } else if ended.is_saved {
                checkpoint.discard_if_among(&outputs);
            }
            ended.checkpoint = checkpoint.path();
            return Ok(false);
        }
        let limits = &rented.terms.limits;
        if receipt.seconds > 0
            && let Err(error) = checkpoint.pull(&session.client, limits, Some(out)).await
        {
            tracing::warn!("the job's last state was not fetched: {error:#}");
        }
        for saved in ended.saved.iter().filter(|it| it.at == Path::new(it.entry.path.as_str())) {
            let earlier =
                EarlierOutput { entry: saved.entry.clone(), lease: session.id, is_carried: false };
            self.earlier_outputs.insert(saved.entry.path.clone(), earlier);
        }
        self.past.leases.push(json!(ended.document));
        self.requeue(rented, receipt.charged, receipt.seconds).map(|()| true)
    }

    /// Gives up on a provider that does not answer. All that was signed to it counts as spent.
    pub(super) async fn abandon(
        &mut self,
        session: &Session<'_>,
        rented: &Rented,
        fault: anyhow::Error,
    ) -> anyhow::Result<()> {
        let id = session.id;
        if !self.stopper.is_stopped() && is_gone(session, rented).await {
            reputation::note_failure(&self.buyer.config.home, id);
        }
        if !self.may_resume() {
            return Err(fault);
        }
        let mut lease = self.buyer.reload(id).await?;
        let signed = lease.channel.signed();
        // The rest of the budget goes to the next lease, even if this one comes back.
        lease.record.plan.stop_at(signed);
        self.buyer.ledger.write(&lease, None).await?;

        let why = fault.root_cause();
        let rest =
            format!("it may cost {signed} USDC; `gpumart wallet reclaim {id}` frees the rest");
        self.events.notice("lost", format!("lease {id}: {why}"));
        self.events.notice("", rest);
        let provider = lease.record.provider;
        let lost =
            json!({ "lease": id, "provider": provider, "end_reason": "lost", "at_most": signed });
        self.past.leases.push(lost);
        let passed_s = clock::now().saturating_sub(lease.opened_at);
        let ran_s = passed_s.saturating_sub(self.spec.patience().as_secs());
        self.requeue(rented, signed, ran_s)
    }

    fn requeue(&mut self, rented: &Rented, cost: Usdc, seconds: u64) -> anyhow::Result<()> {
        self.past.cost = self.past.cost.saturating_add(cost);
        self.past.unstarted = if seconds == 0 { self.past.unstarted + 1 } else { 0 };
        let may_try = self.past.unstarted < MAX_UNSTARTED;
        ensure!(may_try, "{MAX_UNSTARTED} leases in a row ended before the job began");
        ensure!(
            !self.has_piped.get(),
            "the job cannot resume: its input came from a pipe, and is gone\n  \
             pass it with --stdin FILE"
        );
        if let Some(limit) = &mut self.request.job.limits.seconds {
            let left = limit.checked_sub(seconds).filter(|left| *left > 0);
            *limit = left.context("the job cannot resume: it has had all the time of --for")?;
            self.search.demands.iter_mut().for_each(|demand| demand.seconds = *limit);
        }
        self.budget.settle(&rented.lease.record.plan, cost);
        self.wait.get_or_insert(DEFAULT_WAIT);
        // Once the job has begun, a budget that covers only part of the time is still useful.
        self.request.needs_all_time = false;
        self.earlier_outputs.values_mut().for_each(|it| {
            it.is_carried = self.checkpoint.as_ref().is_some_and(|copy| copy.carries(&it.entry))
        });
        let saved = self.checkpoint.as_ref().and_then(|checkpoint| checkpoint.bytes());
        let is_held = saved.is_some() || self.request.upload_bytes.is_some();
        self.request.upload_bytes = is_held.then(|| self.scan.bytes() + saved.unwrap_or(0));

        let from = if saved.is_some() { "its checkpoint" } else { "the start, with no checkpoint" };
        let left = self.budget.left(clock::now());
        self.events.say("");
        self.events
            .begin(Stage::Resuming, format!("from {from}, with {left} USDC of the budget left"));
        Ok(())
    }
}
