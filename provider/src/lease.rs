//! The host's leases: finding them, adopting them after a restart, and claiming for them.

mod accounts;
mod admission;
mod env;
mod handover;
mod limit;
mod payment;
mod seller;
mod settle;
mod state;
mod task;
mod usage;
mod volume;

use std::{collections::BTreeMap, sync::Arc};

use gpumart_guest::{link, workdir::Uploads};
use gpumart_net::http::ApiError;
use gpumart_payments::{Channel, LedgerEntry};
use gpumart_protocol::{
    B256, Document, EndReason, Label, LeaseId, Retention, Signed, Terms,
    api::{LeaseState, LeaseStatus},
};
use gpumart_runtime::job::{Place, Spec};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, mpsc, watch};
use tokio_util::sync::CancellationToken;

#[cfg(feature = "simulation")]
pub use self::admission::LeaseOrder;
use self::{
    accounts::{Accounts, Day},
    state::Lifecycle,
    task::LeaseTask,
    usage::Utilization,
};
pub use self::{
    env::{JobProcess, LeaseEnv},
    task::PayError,
};
pub(crate) use self::{seller::Seller, state::Event, task::Command, volume::VolumeOrder};
use crate::allocator::{Allocator, Claim, Grant};

/// How long an ended lease's logs and files are sure to stay, and how long once they are fetched.
pub(crate) const KEEP_FILES_S: u64 = 24 * 3600;
/// Caps the connections through shares, so that the buyer always has some streams left.
const MAX_SHARE_STREAMS: usize = link::MAX_STREAMS - 32;

pub(crate) type LeaseEntry = LedgerEntry<LeaseRecord>;

/// What the ledger keeps of a lease, beside its channel.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LeaseRecord {
    #[serde(rename = "life")]
    state: Lifecycle,
    places: Vec<Place>,
    /// The digest of the request that opened it. Only that request can finish opening it.
    opened_by: B256,
    ended_at: Option<u64>,
    #[serde(default)]
    usage: Utilization,
    #[serde(default)]
    last_day: Day,
    /// When the member's membership was issued, which decides whether a revocation applies.
    member_since_ms: Option<u64>,
    /// The job's time limit, if its buyer has raised it above that of the terms.
    raised_limit_s: Option<u64>,
    /// The signed terms.
    pub terms: Document,
    /// The signed receipt.
    pub receipt: Option<Document>,
}

impl LeaseRecord {
    fn new(state: Lifecycle, opened_by: B256, terms: Document) -> Self {
        let (places, ended_at, usage, last_day, member_since_ms, raised_limit_s, receipt) =
            Default::default();
        Self {
            state,
            places,
            opened_by,
            ended_at,
            usage,
            last_day,
            member_since_ms,
            raised_limit_s,
            terms,
            receipt,
        }
    }

    pub(crate) fn is_volume(&self) -> bool {
        self.state.is_volume
    }

    fn claim(&self, terms: &Signed<Terms>) -> Claim {
        Claim::of(terms, self.raised_limit_s.unwrap_or(terms.limits.seconds))
    }

    /// The bytes of its files promised to be kept, once it has ended. With no retention term, all.
    pub(crate) fn sure_bytes(&self, network: &Label) -> Option<u64> {
        self.state.outcome()?;
        let retention = self.terms.open::<Terms>(network).ok()?.addition::<Retention>();
        Some(retention.map_or(u64::MAX, |it| it.bytes(self.state.seconds())))
    }
}

fn status_of(entry: &LeaseEntry) -> LeaseStatus {
    let LeaseRecord { state, usage, terms, receipt, .. } = &entry.record;
    LeaseStatus {
        id: entry.channel.lease(),
        token: None,
        state: state.phase(),
        seconds: state.seconds(),
        paid_seconds: state.paid_seconds(),
        waiting: state.is_waiting(),
        preempted: state.has_notice(),
        ends_at: None,
        pull: None,
        writer: None,
        mean_utilization: usage.mean(),
        peak_memory_mib: usage.peak_memory_mib,
        terms: terms.clone(),
        receipt: receipt.clone(),
    }
}

/// A handle to a lease. One that has ended takes no commands.
#[derive(Clone)]
pub struct Lease<J> {
    pub(crate) terms: Arc<Signed<Terms>>,
    /// Its status, as it changes.
    pub status: watch::Receiver<LeaseStatus>,
    pub(crate) commands: mpsc::Sender<Command>,
    pub(crate) job: J,
    /// What uploads have put in the work folder. Its lock also orders writes to standard input.
    pub(crate) uploads: Arc<tokio::sync::Mutex<Uploads>>,
    /// A permit for each connection through a share.
    pub(crate) share_permits: Arc<Semaphore>,
    /// Has one permit, held during a challenge or a report on its devices.
    pub(crate) check_permit: Arc<Semaphore>,
    /// Cancelled when the buyer starts or ends the lease, which stops any prover.
    pub(crate) hold_ended: CancellationToken,
    /// Use this only for the payer and payee, since its amounts are not kept up to date.
    pub(crate) channel: Arc<Channel>,
    pub(crate) member_since_ms: Option<u64>,
    pub(crate) is_volume: bool,
}

impl<J> Lease<J> {
    pub(crate) fn state(&self) -> LeaseState {
        self.status.borrow().state
    }

    /// Notes that its buyer made a call, so that a held lease does not count as abandoned.
    pub fn note_call(&self) {
        if self.state() == LeaseState::Held {
            let _ = self.commands.try_send(Command::Apply(Event::Heartbeat));
        }
    }

    /// Ends the hold, so that the job starts.
    pub async fn start(&self) {
        let _ = self.commands.send(Command::Apply(Event::Start)).await;
    }

    /// Ends the lease on behalf of its buyer.
    pub async fn stop(&self) {
        let _ = self.commands.send(Command::Apply(Event::End(EndReason::Stopped.into()))).await;
    }
}

/// What all of a host's leases share.
pub struct Leases<E: LeaseEnv> {
    pub(crate) env: E,
    pub(crate) seller: Seller,
    pub(crate) allocator: watch::Sender<Allocator>,
    pub(crate) accounts: Accounts,
    /// The leases that have a task: all that are not final.
    pub(crate) live: Mutex<BTreeMap<LeaseId, Lease<E::Job>>>,
}

impl<E: LeaseEnv> Leases<E> {
    pub(crate) fn new(env: E, seller: Seller, allocator: watch::Sender<Allocator>) -> Arc<Self> {
        let (accounts, live) = Default::default();
        Arc::new(Self { env, seller, allocator, accounts, live })
    }

    /// The offers that can start on demand.
    #[cfg(feature = "simulation")]
    pub fn offers(&self) -> Vec<gpumart_protocol::Offer> {
        self.allocator.borrow().offers(self.env.now())
    }

    pub(crate) fn unsettled(&self) -> Vec<Lease<E::Job>> {
        let live = self.live.lock();
        live.values().filter(|lease| lease.status.borrow().receipt.is_none()).cloned().collect()
    }

    pub(crate) async fn entry(&self, id: LeaseId) -> Result<Option<LeaseEntry>, ApiError> {
        self.env.entry(id).await.map_err(ApiError::internal)
    }

    /// Looks up a lease among the live ones, and then in the ledger.
    pub async fn find(&self, id: LeaseId) -> Result<Option<Lease<E::Job>>, ApiError> {
        if let Some(lease) = self.live.lock().get(&id) {
            return Ok(Some(lease.clone()));
        }
        let Some(entry) = self.entry(id).await? else { return Ok(None) };
        Ok(Some(self.handle(&entry).map_err(ApiError::internal)?.0))
    }

    /// Starts a task for each lease that is not final in the ledger.
    pub async fn adopt(self: &Arc<Self>) -> anyhow::Result<()> {
        let entries = self.env.open_entries().await?;
        // Restore all grants first, or a waiting lease could take hardware that is still in use.
        for entry in &entries {
            let (id, record) = (entry.channel.lease(), &entry.record);
            if entry.settled.is_none() {
                tracing::info!(lease = %id, "adopted");
            }
            if record.state.outcome().is_none() && !record.is_volume() {
                let terms = record.terms.open::<Terms>(&self.seller.network)?;
                let grant = Grant {
                    slice: terms.slice.clone(),
                    places: record.places.clone(),
                    claim: record.claim(&terms).with_grace(record.state.grace_s),
                    waits: record.state.is_waiting(),
                    is_paid: !record.state.is_funding(),
                };
                self.allocator.send_modify(|allocator| allocator.grants.restore(id, grant));
            }
        }
        for entry in entries {
            let mut live = self.live.lock();
            live.insert(entry.channel.lease(), self.start(entry, None)?);
        }
        Ok(())
    }

    /// Claims the metered charges of running leases, so that a long lease never owes much.
    pub async fn claim_metered(&self) -> anyhow::Result<()> {
        let mut claims = Vec::new();
        // Use the meter in the ledger, since a claim must not exceed what a restart would charge.
        for LedgerEntry { channel, record, .. } in self.env.open_entries().await? {
            let is_running = record.state.phase() == LeaseState::Running;
            if is_running && self.env.method(&channel).claims_early() {
                let terms = record.terms.open::<Terms>(&self.seller.network)?;
                let charge = record.state.charge(&terms.tariff());
                // A channel that cannot be read now waits for the next round.
                let holdings = self.env.holdings(&channel).await.ok();
                // A volume earns so slowly that frequent claims would cost it all in gas.
                let least = terms.min_charge.share(if record.is_volume() { 20 } else { 0 }, 1);
                let holdings = holdings.filter(|it| charge.saturating_sub(it.claimed) >= least);
                let total = holdings.and_then(|holdings| channel.claim(charge, &holdings));
                claims.extend(total.map(|total| (channel, total)));
            }
        }
        self.env.claim(&claims).await;
        Ok(())
    }

    fn release(&self, id: LeaseId, sure_bytes: Option<u64>) {
        self.env.release_disk(id, sure_bytes);
        self.allocator.send_if_modified(|allocator| allocator.grants.release(id));
    }

    fn start(
        self: &Arc<Self>,
        entry: LeaseEntry,
        new: Option<Spec>,
    ) -> anyhow::Result<Lease<E::Job>> {
        let (lease, status, commands) = self.handle(&entry)?;
        let task = LeaseTask {
            leases: self.clone(),
            terms: lease.terms.clone(),
            claim: entry.record.claim(&lease.terms),
            job: lease.job.clone(),
            written_seconds: entry.record.state.seconds(),
            last_tick: self.env.uptime(),
            stop_sent: None,
            fast_until: self.env.uptime(),
            overdue_ms: 0,
            entry,
            status,
            new,
        };
        self.env.spawn(task.run(commands));
        Ok(lease)
    }

    /// A lease's handle, and the ends of its channels that a task would hold.
    fn handle(&self, entry: &LeaseEntry) -> anyhow::Result<LeaseParts<E::Job>> {
        let (status_sender, status) = watch::channel(status_of(entry));
        let (commands, command_receiver) = mpsc::channel(task::QUEUE);
        let lease = Lease {
            terms: Arc::new(entry.record.terms.open(&self.seller.network)?),
            status,
            commands,
            job: self.env.job(entry.channel.lease()),
            uploads: Arc::default(),
            share_permits: Arc::new(Semaphore::new(MAX_SHARE_STREAMS)),
            check_permit: Arc::new(Semaphore::new(1)),
            hold_ended: CancellationToken::new(),
            channel: Arc::new(entry.channel.clone()),
            member_since_ms: entry.record.member_since_ms,
            is_volume: entry.record.is_volume(),
        };
        Ok((lease, status_sender, command_receiver))
    }
}

type LeaseParts<J> = (Lease<J>, watch::Sender<LeaseStatus>, mpsc::Receiver<Command>);
