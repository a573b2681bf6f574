//! Lists a buyer's leases, and reads their logs.

use std::{collections::BTreeMap, sync::Arc};

use futures::{StreamExt, TryStreamExt, stream};
use gpumart_jobs::{Error, JobState, JobStatus};
use gpumart_net::clock;
use gpumart_payments::{OnChainState, Statement};
use gpumart_protocol::{
    EndReason, Image, Label, LeaseId, PeerKey, Receipt, Signed, Terms, Usdc, api::LeaseState,
};
use serde::Serialize;

use crate::{
    buyer::{Buyer, Lease},
    handle::Handle,
    job::{FETCHED, Journal, Target},
    settle::{Probes, Recovered},
    text::describe,
};

/// How long before a box's end its user is warned.
pub const BOX_WARNING_S: u64 = 15 * 60;
const PROVIDERS_AT_ONCE: usize = 16;

/// A row of `gpumart ps`: a lease, or a job that waits for one and so has no hardware.
#[derive(Debug, Default, Serialize)]
pub struct LeaseRow {
    /// The lease's id.
    pub lease: Option<LeaseId>,
    /// The id of its job.
    pub job: Option<String>,
    /// The name that the buyer gave it.
    pub name: Option<String>,
    /// The labels that its cost is reported under.
    pub labels: BTreeMap<Label, Label>,
    /// The lease's state, `unknown` if its provider does not answer, or that of a waiting job.
    pub state: String,
    /// When a reservation begins, in Unix seconds.
    pub starts_at: Option<u64>,
    /// The provider's key.
    pub provider: Option<PeerKey>,
    /// The GPU model.
    pub gpu: Option<Label>,
    /// The MIG profile, for a slice.
    pub slice: Option<Label>,
    /// The job's image, if it is a container.
    pub image: Option<Image>,
    /// The number of devices.
    pub count: Option<u32>,
    /// The price of one device for an hour.
    pub price_per_hour: Option<Usdc>,
    /// The metered time, if it is known.
    pub seconds: Option<u64>,
    /// The final charge, once the lease is settled.
    pub charged: Option<Usdc>,
    /// Why the lease ended, from its receipt.
    pub end_reason: Option<EndReason>,
    /// The job's exit code, from the receipt.
    pub exit_code: Option<i32>,
    /// What pays for it on this machine: its `command`, or the `engine`.
    pub payer: Option<String>,
    /// The nodes that pay for it otherwise.
    pub keepers: Vec<String>,
    /// How long it is paid for if this machine sleeps now, in Unix seconds.
    pub paid_until: Option<u64>,
    /// When its budget, its time limit or its host's owner ends it.
    pub ends_at: Option<u64>,
    /// When its host's owner will end it, if that is announced.
    pub recalled_at: Option<u64>,
    /// How long its host may keep the outputs that nobody has fetched.
    pub files_until: Option<u64>,
    /// Its hardware, or that which a waiting job has asked for, in words.
    #[serde(skip)]
    pub hardware: String,
    /// Whether it is a box.
    #[serde(skip)]
    pub is_box: bool,
}

impl Buyer {
    /// Refreshes and lists the leases that are open, were settled at `since` or later, or still
    /// have outputs to fetch, and then the jobs that wait for a lease.
    pub async fn leases(&self, since: u64) -> Result<Vec<LeaseRow>, Error> {
        let kept_since = since.min(clock::now().saturating_sub(Terms::KEEP_UNFETCHED_S));
        let is_listed = |it: &Lease| {
            !it.is_final()
                || it.settled.is_some_and(|it| it.at >= since)
                || self.files_until(it).is_some()
        };
        let mut leases = self.ledger.list(kept_since).await.map_err(anyhow::Error::from)?;
        leases.retain(is_listed);
        let (all, journals) = (recover_all(self, leases).await?, self.journals(u64::MAX).await?);
        let by_id = BTreeMap::from_iter(journals.iter().map(|it| (it.id(), it)));
        let journal_of = |lease: &Lease| by_id.get(lease.record.job.as_deref()?).copied();
        let mut stopped = self.config.volumes();
        stopped.retain(|it| it.stopped.is_some());
        let is_shown = |it: &Lease| {
            !it.record.is_volume || stopped.iter().any(|own| own.lease == Some(it.channel.lease()))
        };
        let mut rows = Vec::from_iter(
            all.into_iter()
                .filter(|it| is_shown(&it.0))
                .map(|(lease, found)| row(self, journal_of(&lease), lease, found)),
        );
        let waits = |it: &&Journal| {
            matches!(it.read(JobState::status), JobStatus::Queued | JobStatus::Recovering)
        };
        rows.extend(journals.iter().filter(waits).map(|journal| LeaseRow {
            job: Some(journal.id().to_owned()),
            name: journal.row.name.clone(),
            labels: journal.header().labels.clone(),
            state: journal.read(JobState::status).to_string(),
            hardware: journal.header().hardware.clone(),
            ..LeaseRow::default()
        }));
        Ok(rows)
    }

    /// Refreshes one lease from its provider and the chain.
    pub async fn refresh(&self, mut lease: Lease) -> Result<LeaseRow, Error> {
        let found = self.recover_quickly(&mut lease, &Probes::default()).await?;
        Ok(row(self, None, lease, found))
    }

    /// The deadline of a settled lease's outputs, unless they are saved or it has passed.
    fn files_until(&self, lease: &Lease) -> Option<u64> {
        let has_run = lease.record.job.is_some() && receipt_of(self, lease)?.seconds > 0;
        let is_fetched = self.file(lease.channel.lease(), FETCHED).ok()?.exists();
        // A lease that was adopted may be on a host that keeps files for a day only.
        let is_adopted = lease.record.job.as_ref()?.ends_with(&lease.channel.lease().to_string());
        let keep_s =
            if is_adopted { self.terms(lease).ok()?.keep_files_s } else { Terms::KEEP_UNFETCHED_S };
        Some(lease.settled?.at + keep_s).filter(|at| has_run && !is_fetched && *at > clock::now())
    }

    /// A statement for each settled lease or tab that this wallet paid for.
    pub async fn costs(self: &Arc<Self>) -> Result<Vec<Statement>, Error> {
        let statement = |(lease, _): (Lease, _)| {
            let settled = lease.settled.filter(|_| lease.record.voucher_key.is_none())?;
            let terms = lease.record.terms.as_ref().map(|it| it.open::<Terms>(&self.network().id));
            Some(Statement {
                tenant: terms.and_then(|terms| terms.ok()?.addition()),
                opened_at: lease.opened_at,
                seconds: receipt_of(self, &lease).map_or(0, |receipt| receipt.seconds),
                party: lease.record.provider.to_string(),
                gpu: Some(lease.record.gpu),
                tokens: None,
                slice: lease.record.slice,
                labels: lease.record.labels,
                charged: settled.money.charged,
                gas_wei: 0,
            })
        };
        Ok(recover_all(self, self.ledger.list(0).await.map_err(anyhow::Error::from)?)
            .await?
            .into_iter()
            .filter_map(statement)
            .chain(self.tab_costs().await?)
            .collect())
    }

    /// Yields what a job or one lease has printed, as [`Event::Output`](crate::Event::Output).
    pub fn logs(self: &Arc<Self>, wanted: String, follow: bool) -> Handle<()> {
        let buyer = self.clone();
        Handle::spawn(async move |events, stopper| {
            let reading = async {
                match buyer.target(&wanted).await? {
                    Target { job: Some(journal), lease: None } => {
                        buyer.print_job_log(&journal, follow, &events).await
                    }
                    _ => buyer.print_log(&buyer.connect(&wanted).await?.0, follow, &events).await,
                }
            };
            stopper.until_stopped(reading).await.unwrap_or(Ok(()))
        })
    }

    /// When a box will end, unless it is no box or has ended.
    pub async fn box_end(&self, id: LeaseId) -> Option<BoxEnd> {
        let lease = self.reload(id).await.ok()?;
        let journal = Journal::find(self, lease.record.job.as_ref()?).await.ok()??;
        let (plan, recalled_at) = journal.read(|job| {
            job.live()
                .find(|it| job.rules.is_box && it.id == id)
                .map(|it| (it.plan, it.recalled_at))
        })?;
        let (deposited, passed_s) =
            (lease.channel.authorized(), plan.passed_s(lease.opened_at, clock::now()));
        let free = if deposited < plan.most() { self.free().await.ok()? } else { Usdc::ZERO };
        let all_s = plan.job_seconds.min(plan.tariff.seconds_for(deposited.saturating_add(free)));
        // The meter lags the clock by the time that the start took, so ask when the end seems near.
        let mut own_s = all_s.saturating_sub(passed_s);
        if own_s <= BOX_WARNING_S {
            own_s =
                all_s.saturating_sub(self.client_of(&lease).status(0, None).await.ok()?.seconds);
        }
        let hosts_s =
            recalled_at.map(|at| at.saturating_sub(clock::now())).filter(|it| *it < own_s);
        Some(BoxEnd { left_s: hosts_s.unwrap_or(own_s), is_by_host: hosts_s.is_some() })
    }
}

/// When a box will end.
#[derive(Debug, Clone, Copy)]
pub struct BoxEnd {
    /// The seconds until then.
    pub left_s: u64,
    /// Whether its host ends it, before its money or its time limit would.
    pub is_by_host: bool,
}

/// Refreshes leases for listing, and leaves out payments that never became a lease.
async fn recover_all(buyer: &Buyer, leases: Vec<Lease>) -> anyhow::Result<Vec<(Lease, Recovered)>> {
    let probes = Probes::default();
    let recovering = stream::iter(leases).map(|mut lease: Lease| async {
        let found = buyer.recover_quickly(&mut lease, &probes).await?;
        let money =
            found.holdings.as_ref().map(OnChainState::flows).or(lease.settled.map(|s| s.money));
        let is_lease =
            lease.record.token.is_some() || money.is_some_and(|m| m.deposited > Usdc::ZERO);
        anyhow::Ok(is_lease.then_some((lease, found)))
    });
    let all: Vec<_> = recovering.buffered(PROVIDERS_AT_ONCE).try_collect().await?;
    Ok(all.into_iter().flatten().collect())
}

fn receipt_of(buyer: &Buyer, lease: &Lease) -> Option<Signed<Receipt>> {
    buyer.receipt(lease)?.open(&buyer.network().id).ok()
}

fn row(
    buyer: &Buyer,
    journal: Option<&Journal>,
    lease: Lease,
    Recovered { status, .. }: Recovered,
) -> LeaseRow {
    let (id, receipt, files_until) =
        (lease.channel.lease(), receipt_of(buyer, &lease), buyer.files_until(&lease));
    let (record, now) = (lease.record, clock::now());
    let charged = lease.settled.map(|s| s.money.charged).or(receipt.as_ref().map(|r| r.charged));
    let state = charged.map(|_| LeaseState::Ended).or(status.as_ref().map(|status| status.state));
    let live = journal.filter(|_| state != Some(LeaseState::Ended));
    let used = live.and_then(|it| it.read(|job| job.live().find(|it| it.id == id).cloned()));
    let (plan, keepers) =
        used.as_ref().map_or((record.plan, Vec::new()), |it| (it.plan, it.keepers.clone()));
    let open = status.as_ref().filter(|_| state != Some(LeaseState::Ended) && !record.is_volume);
    let recalled_at = open.map_or(used.as_ref().and_then(|it| it.recalled_at), |it| it.ends_at);
    let when = |seconds: u64| {
        open.map(|it| {
            now.max(plan.starts_at.unwrap_or(0))
                + seconds.min(plan.job_seconds).saturating_sub(it.seconds)
        })
    };
    let kept_s =
        if keepers.is_empty() { 0 } else { plan.tariff.seconds_for(lease.channel.authorized()) };
    LeaseRow {
        lease: Some(id),
        payer: used.and(record.job.as_ref()).and_then(|it| buyer.driver_of(it)),
        job: record.job,
        name: record.name.map(|it| it.to_string()),
        labels: record.labels,
        state: match state {
            None => "unknown".into(),
            Some(LeaseState::Ended) if record.is_volume => "lapsed".into(),
            Some(_) if record.is_volume => "stopped".into(),
            Some(state) => state.to_string(),
        },
        starts_at: plan.starts_at,
        provider: Some(record.provider),
        hardware: describe(plan.tariff.count, &record.gpu, record.slice.as_ref()),
        gpu: Some(record.gpu),
        slice: record.slice,
        image: record.image,
        count: Some(plan.tariff.count),
        price_per_hour: Some(plan.tariff.price_per_hour),
        seconds: receipt
            .as_ref()
            .map(|r| r.seconds)
            .or(status.as_ref().map(|status| status.seconds)),
        charged,
        end_reason: receipt.as_ref().map(|receipt| receipt.end_reason.clone()),
        exit_code: receipt.and_then(|receipt| receipt.exit_code),
        keepers,
        paid_until: when(kept_s.max(open.map_or(0, |it| it.paid_seconds))),
        ends_at: when(u64::MAX).into_iter().chain(recalled_at).min(),
        recalled_at,
        files_until,
        is_box: journal.is_some_and(|it| it.header().rules.is_box),
    }
}
