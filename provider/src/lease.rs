//! The host's leases: admitting new ones, finding them, and adopting them after a restart.

mod life;
mod payment;
mod settle;
mod task;

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use axum::http::StatusCode;
use gpumart_node::{clock, http::ApiError};
use gpumart_payments::{Chain, Channel, Entry, Ledger, Payee, Secret, Sender};
use gpumart_protocol::{
    Address, B256, Document, Host, Identity, Label, LeaseId, Limits, Offer, Signed, Terms,
    api::{CreateLease, LeaseState, LeaseStatus},
};
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};

pub(crate) use self::{
    life::Event,
    payment::{Purchase, Refusal},
    task::Command,
};
use self::{
    life::{Life, STARTUP_ALLOWANCE_S},
    task::Task,
};
use crate::{
    job::{JobFolder, Spec},
    stock::{Place, Stock},
    workdir::Usage,
};

/// How long an ended lease's logs and files stay.
pub(crate) const KEEP_FILES_S: u64 = 24 * 3600;
const SWEEP_EVERY: Duration = Duration::from_secs(600);
/// Leases that hold hardware and have no job running yet, for which the provider has paid gas.
const MAX_UNSTARTED: usize = 64;
const MAX_UNSTARTED_PER_PAYER: usize = 32;
/// Ended leases wait here until they are settled, which a chain that is down can hold up.
const MAX_UNSETTLED: usize = 4096;

/// What the ledger keeps of a lease, beside its channel.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Record {
    life: Life,
    places: Vec<Place>,
    terms: Document,
    receipt: Option<Document>,
}

pub(crate) fn status_of(entry: &Entry<Record>) -> LeaseStatus {
    let Record { life, terms, receipt, .. } = &entry.record;
    LeaseStatus {
        id: entry.channel.lease(),
        token: None,
        state: life.state(),
        seconds: life.seconds(),
        paid_seconds: life.paid_seconds(),
        terms: terms.clone(),
        receipt: receipt.clone(),
    }
}

/// A lease, as the API reaches it. A settled one has no task, and takes no commands.
#[derive(Clone)]
pub(crate) struct Lease {
    pub(crate) terms: Signed<Terms>,
    pub(crate) status: watch::Receiver<LeaseStatus>,
    pub(crate) commands: mpsc::Sender<Command>,
    pub(crate) folder: JobFolder,
    /// What uploads have put in the work folder. Its lock also orders writes to standard input.
    pub(crate) uploads: Arc<tokio::sync::Mutex<Option<Usage>>>,
    payer: Address,
}

impl Lease {
    pub(crate) fn state(&self) -> LeaseState {
        self.status.borrow().state
    }
}

/// A request for a lease that has been checked against its offer.
pub(crate) struct Order {
    pub(crate) request: CreateLease,
    pub(crate) request_sha256: B256,
    pub(crate) offer: Offer,
    pub(crate) limits: Limits,
}

/// What all of a host's leases share.
pub(crate) struct Leases {
    pub(crate) network: Label,
    pub(crate) host: Host,
    pub(crate) identity: Identity,
    pub(crate) secret: Secret,
    pub(crate) payee: Payee,
    pub(crate) chain: Chain,
    pub(crate) sender: Sender,
    pub(crate) ledger: Ledger,
    pub(crate) stock: watch::Sender<Stock>,
    pub(crate) folder: PathBuf,
    pub(crate) worker: PathBuf,
    /// The leases that have a task: all that are not settled.
    pub(crate) live: Mutex<BTreeMap<LeaseId, Lease>>,
}

impl Leases {
    pub(crate) fn live(&self) -> MutexGuard<'_, BTreeMap<LeaseId, Lease>> {
        self.live.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A lease's bearer token. It is derived, so it is never stored.
    pub(crate) fn token(&self, id: LeaseId) -> String {
        hex::encode(self.secret.derive("lease token", id.to_string().as_bytes()).bytes())
    }

    pub(crate) async fn entry(&self, id: LeaseId) -> Result<Option<Entry<Record>>, ApiError> {
        self.ledger.get(id).await.map_err(ApiError::internal)
    }

    pub(crate) async fn find(&self, id: LeaseId) -> Result<Option<Lease>, ApiError> {
        if let Some(lease) = self.live().get(&id) {
            return Ok(Some(lease.clone()));
        }
        let Some(entry) = self.entry(id).await? else { return Ok(None) };
        Ok(Some(self.handle(&entry).map_err(ApiError::internal)?.0))
    }

    /// Takes the hardware for an order, and starts a task that waits for its first payment. If the
    /// channel has a task already, that is the lease.
    pub(crate) fn admit(
        self: &Arc<Self>,
        order: Order,
        channel: Channel,
    ) -> Result<Lease, ApiError> {
        let (id, mut live) = (channel.lease(), self.live());
        if let Some(lease) = live.get(&id) {
            return Ok(lease.clone());
        }
        let unstarted = || live.values().filter(|lease| lease.state() < LeaseState::Running);
        if unstarted().count() >= MAX_UNSTARTED
            || unstarted().filter(|l| l.payer == channel.payer()).count() >= MAX_UNSTARTED_PER_PAYER
            || live.len() >= MAX_UNSETTLED
        {
            let message = "too many leases are waiting to start or to settle on this host";
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "busy", message));
        }

        let mut taken = None;
        self.stock.send_if_modified(|stock| {
            taken = stock.take(id, order.offer.id, order.request.count);
            taken.is_some()
        });
        let places = taken.ok_or_else(|| sold_out(&order.offer))?;
        let started = self.terms(&order, &channel, &places).and_then(|terms| {
            let life = Life::new(order.request.hold);
            let record = Record { life, places, terms, receipt: None };
            let entry = Entry { opened_at: clock::now(), channel, record, settled: None };
            self.start(entry, Some(Spec::new(order.request.job, order.limits)))
        });
        let lease = started.inspect_err(|_| self.release(id)).map_err(ApiError::internal)?;
        live.insert(id, lease.clone());
        Ok(lease)
    }

    /// Gives a task to each lease that the ledger has as unsettled.
    pub(crate) async fn adopt(self: &Arc<Self>) -> anyhow::Result<()> {
        for entry in self.ledger.list::<Record>(u64::MAX).await? {
            let id = entry.channel.lease();
            tracing::info!(lease = %id, "adopted, {}", entry.record.life.state());
            self.stock.send_modify(|stock| stock.restore(id, entry.record.places.clone()));
            let mut live = self.live();
            live.insert(id, self.start(entry, None)?);
        }
        Ok(())
    }

    /// Deletes the folders of leases that were settled long enough ago.
    pub(crate) async fn sweep_files(self: Arc<Self>) {
        loop {
            let folders = std::fs::read_dir(&self.folder).into_iter().flatten().flatten();
            let ids: Vec<LeaseId> =
                folders.filter_map(|folder| folder.file_name().to_str()?.parse().ok()).collect();
            for id in ids {
                let settled = self.entry(id).await.ok().flatten().and_then(|entry| entry.settled);
                if settled.is_some_and(|(at, _)| at + KEEP_FILES_S < clock::now()) {
                    JobFolder::of(&self.folder, id).remove().await;
                }
            }
            tokio::time::sleep(SWEEP_EVERY).await;
        }
    }

    fn release(&self, id: LeaseId) {
        self.stock.send_modify(|stock| stock.release(id));
    }

    fn start(self: &Arc<Self>, entry: Entry<Record>, new: Option<Spec>) -> anyhow::Result<Lease> {
        let (lease, status, commands) = self.handle(&entry)?;
        let (terms, folder) = (lease.terms.clone(), lease.folder.clone());
        let task =
            Task { leases: self.clone(), entry, terms, folder, status, new, stop_sent: None };
        tokio::spawn(task.run(commands));
        Ok(lease)
    }

    /// A lease's handle, and the ends of its channels that a task would hold.
    fn handle(
        &self,
        entry: &Entry<Record>,
    ) -> anyhow::Result<(Lease, watch::Sender<LeaseStatus>, mpsc::Receiver<Command>)> {
        let (status_sender, status) = watch::channel(status_of(entry));
        let (commands, command_receiver) = mpsc::channel(task::QUEUE);
        let lease = Lease {
            terms: entry.record.terms.open(&self.network)?,
            status,
            commands,
            folder: JobFolder::of(&self.folder, entry.channel.lease()),
            uploads: Arc::default(),
            payer: entry.channel.payer(),
        };
        Ok((lease, status_sender, command_receiver))
    }

    fn terms(
        &self,
        order: &Order,
        channel: &Channel,
        places: &[Place],
    ) -> anyhow::Result<Document> {
        let offer = &order.offer;
        let terms = Terms {
            lease: channel.lease(),
            issued_at: clock::now(),
            offer: offer.id,
            gpu: offer.gpu.clone(),
            slice: offer.slice.clone(),
            devices: places.iter().map(|place| place.device(offer.slice.is_some())).collect(),
            evidence: offer.evidence,
            count: order.request.count,
            price_per_hour: offer.price_per_hour,
            min_charge: self.host.min_charge,
            pay_to: self.host.pay_to,
            channel: channel.id(),
            request_sha256: order.request_sha256,
            limits: order.limits,
            startup_allowance_s: STARTUP_ALLOWANCE_S,
            keep_files_s: KEEP_FILES_S,
        };
        Ok(Signed::sign(&terms, &self.network, &self.identity)?.document())
    }
}

pub(crate) fn sold_out(offer: &Offer) -> ApiError {
    let what = offer.slice.as_ref().map_or("cards".to_owned(), |slice| format!("{slice} slices"));
    ApiError::conflict("sold_out", format!("other leases have taken this host's {what}"))
}

pub(crate) fn has_ended() -> ApiError {
    ApiError::conflict("ended", "the lease has ended")
}
