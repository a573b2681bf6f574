//! Keeps volumes paid and their records true, and lists, makes, extends and deletes them.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use futures::{StreamExt, stream};
use gpumart_jobfile::volume_name;
use gpumart_jobs::{Error, ErrorKind};
use gpumart_net::{clock, node_client::MAX_OFFERS};
use gpumart_protocol::{
    EndReason, LeaseId, PeerKey, Receipt, Signed, Usdc,
    api::{LeaseState, LeaseStatus},
    printable,
    volume::KEEP_LAPSED_S,
};
use serde::Serialize;

use super::{Offered, Volume, VolumeLimits};
use crate::{
    buyer::{Buyer, Lease},
    client::{SHORT_TIMEOUT, retry, within},
    event::Events,
    handle::Handle,
    selection::Selection,
    session::Session,
    settle::{Probes, Recovered},
    withdrawal,
};

const AT_ONCE: usize = 8;
const SETTLE_TIMEOUT: Duration = Duration::from_secs(40);

/// A row of `gpumart volumes`.
#[derive(Debug, Serialize)]
pub struct VolumeView {
    /// Its name.
    pub name: String,
    /// `stored`, `in_use`, `stopped` for a box's disk, `lapsed`, `gone`, or `unknown`.
    pub state: &'static str,
    /// The lease that holds its files.
    pub lease: LeaseId,
    /// That lease's provider.
    pub provider: PeerKey,
    /// The lease whose job is using it.
    pub writer: Option<LeaseId>,
    /// The most that it may hold.
    pub size_mib: u64,
    /// What it costs.
    pub price_per_day: Usdc,
    /// What it has cost so far.
    pub charged: Usdc,
    /// Its limits.
    #[serde(flatten)]
    pub limits: VolumeLimits,
    /// When it lapses unless it is renewed, in Unix seconds.
    pub paid_until: u64,
    /// How long it can be fetched for, once it has lapsed.
    pub files_until: Option<u64>,
    /// Why it could not be renewed or reached.
    pub problem: Option<String>,
}

impl Volume<'_> {
    /// Does all that is due, and returns its status if its host answers. A failure is its `problem`.
    pub(crate) async fn tend(&mut self, events: &Events) -> anyhow::Result<Option<LeaseStatus>> {
        let mut status = None;
        let kept = Box::pin(self.keep(&mut status, events)).await;
        self.record.problem = kept.err().map(|it| printable(&format!("{it:#}")));
        self.save()?;
        self.delete_discarded().await;
        Ok(status)
    }

    async fn keep(
        &mut self,
        seen: &mut Option<LeaseStatus>,
        events: &Events,
    ) -> anyhow::Result<()> {
        self.fill().await?;
        let (buyer, Some(id)) = (self.buyer, self.record.lease) else { return Ok(()) };
        let mut lease = buyer.reload(id).await?;
        *seen = buyer.recover_quickly(&mut lease, &Probes::default()).await?.status;
        if lease.settled.is_none() && buyer.receipt(&lease).is_none() {
            let status = seen.as_ref().context("its host does not answer")?;
            if status.state != LeaseState::Ended {
                return self.renew(lease, status.paid_seconds).await;
            }
            within(SETTLE_TIMEOUT, Session::find(buyer, &lease).await?.finish()).await?;
            lease = buyer.reload(id).await?;
        }
        let receipt =
            buyer.receipt(&lease).map(|it| it.open::<Receipt>(&buyer.network().id)).transpose()?;
        // Its host ends a box's volume once the box has started from it.
        if self.record.stopped.is_some()
            && receipt.as_ref().is_some_and(|it| it.end_reason == EndReason::Stopped)
        {
            return self.discard();
        }
        let (now, limits) = (clock::now(), self.record.limits);
        let is_recent = self.record.lapsed_at.is_none_or(|at| now < at + KEEP_LAPSED_S);
        if is_recent
            && Session::find(buyer, &lease)
                .await?
                .client
                .status(0, None)
                .await
                .is_ok_and(|it| it.writer.is_some())
        {
            self.record.lapsed_at = Some(now);
            anyhow::bail!("a job still uses it, and its three days begin when that ends");
        }
        self.record.paid_until = self.record.paid_until.min(now);
        let lapsed_at = *self
            .record
            .lapsed_at
            .get_or_insert(receipt.as_ref().map_or(now, |it| it.ended_at.min(now)));
        if let Some(receipt) = receipt.filter(|it| it.end_reason == EndReason::Evicted) {
            self.record.is_evicted = true;
            anyhow::bail!("its host ended it: {}", receipt.detail.as_deref().unwrap_or_default());
        }
        if now < lapsed_at + KEEP_LAPSED_S && limits.until.is_none_or(|until| now < until) {
            Box::pin(self.reopen(buyer.terms(&lease)?.limits.disk_mib, events)).await?;
            *seen = Session::new(buyer, &buyer.reload(self.record.usable()?).await?)?
                .client
                .status(0, None)
                .await
                .ok();
        }
        Ok(())
    }

    /// Waits a little for the receipt of a started box's volume. The engine does the rest.
    pub(crate) async fn forget_once_ended(&mut self) {
        let Some(id) = self.record.lease else { return };
        let settle =
            async { Session::new(self.buyer, &self.buyer.reload(id).await?)?.finish().await };
        if within(SHORT_TIMEOUT, settle).await.is_ok() {
            let _ = self.tend(&Events::muted()).await;
        }
    }

    /// Ends each discarded lease, or takes its deposit back. One that is not done stays listed.
    pub(super) async fn delete_discarded(&mut self) {
        for id in self.record.discarded.clone() {
            match Box::pin(self.buyer.delete_lease(id)).await {
                Ok(true) => self.record.discarded.retain(|it| *it != id),
                Ok(false) => {}
                Err(error) => tracing::warn!("lease {id} is not deleted yet: {error:#}"),
            }
        }
        let _ = self.save();
    }

    async fn view(&self, status: Option<LeaseStatus>) -> anyhow::Result<Option<VolumeView>> {
        let (record, Some(id)) = (&self.record, self.record.lease) else { return Ok(None) };
        let (lease, now) = (self.buyer.reload(id).await?, clock::now());
        let (tariff, writer) = (lease.record.plan.tariff, status.as_ref().and_then(|it| it.writer));
        let files_until = record.lapsed_at.map(|at| at + KEEP_LAPSED_S);
        let metered =
            tariff.charge(now.saturating_sub(lease.opened_at)).min(lease.channel.signed());
        Ok(Some(VolumeView {
            name: record.name.clone(),
            state: match files_until {
                Some(until) if until < now => "gone",
                Some(_) => "lapsed",
                None if status.is_none() => "unknown",
                None if writer.is_some() => "in_use",
                None if record.stopped.is_some() => "stopped",
                None => "stored",
            },
            lease: id,
            provider: lease.record.provider,
            writer,
            size_mib: self.buyer.terms(&lease)?.limits.disk_mib,
            price_per_day: tariff.price_per_hour.share(24, 1),
            charged: self
                .spent(Some(id))
                .await?
                .saturating_add(lease.settled.map_or(metered, |it| it.money.charged)),
            limits: record.limits,
            paid_until: record.paid_until,
            files_until,
            problem: record.problem.clone(),
        }))
    }

    /// Tends it, has the engine go on with that, and describes it.
    pub(crate) async fn report(&mut self, events: &Events) -> anyhow::Result<VolumeView> {
        let status = self.tend(events).await?;
        self.buyer.revive_engine().await?;
        self.view(status).await?.with_context(|| format!("{} is gone", self.record.title()))
    }
}

impl Buyer {
    /// Returns whether nothing more is to be done for the lease.
    async fn delete_lease(&self, id: LeaseId) -> anyhow::Result<bool> {
        let Some(mut lease): Option<Lease> = self.ledger.get(id).await? else { return Ok(true) };
        let Recovered { holdings, .. } =
            self.recover_quickly(&mut lease, &Probes::default()).await?;
        let session = Session::find(self, &lease).await?;
        if lease.record.token.is_some() && session.client.ping(SHORT_TIMEOUT).await.is_ok() {
            within(SETTLE_TIMEOUT, session.client.end()).await?;
            return within(SETTLE_TIMEOUT, session.finish()).await.map(|_| true);
        }
        if lease.settled.is_none()
            && holdings.is_some_and(|it| it.locked() > Usdc::ZERO)
            && self.chain().is_ok()
        {
            withdrawal::step(self, &lease.channel, &session.voucher_key).await?;
        }
        Ok(lease.settled.is_some() || self.chain().is_err())
    }

    /// Tends each open volume that no command is changing.
    pub(crate) async fn tend_volumes(&self, events: &Events) {
        let tend = async |name: &str| match self.try_lock_volume(name)? {
            Some(mut volume) => {
                volume.tend(events).await.map(|_| volume.record.warning(clock::now()))
            }
            None => Ok(None),
        };
        let open = self.config.volumes().into_iter().filter(|it| it.is_open(clock::now()));
        let note = async |record: super::VolumeRecord| match tend(&record.name).await {
            Ok(Some(warning)) if record.problem.is_none() => tracing::warn!("{warning}"),
            Ok(_) => {}
            Err(error) => tracing::warn!("{}: {error:#}", record.title()),
        };
        stream::iter(open).for_each_concurrent(AT_ONCE, note).await;
    }

    /// Refreshes and lists the volumes, stopped boxes among them.
    pub fn volumes(self: &Arc<Self>) -> Handle<Vec<VolumeView>> {
        let buyer = self.clone();
        Handle::spawn(async move |events, _| {
            let (buyer, events) = (&buyer, &events);
            let look = async |record: super::VolumeRecord| {
                // One that is being moved is shown as its record has it.
                match tokio::time::timeout(SHORT_TIMEOUT, buyer.lock_volume(&record.name)).await {
                    Ok(volume) => {
                        let mut volume = volume?;
                        let status = volume.tend(events).await?;
                        volume.view(status).await
                    }
                    Err(_) => Volume { buyer, record, _lock: None }.view(None).await,
                }
            };
            let all: Vec<_> =
                stream::iter(buyer.config.volumes()).map(look).buffered(AT_ONCE).collect().await;
            all.into_iter().filter_map(Result::transpose).collect()
        })
    }

    async fn find_storage(
        &self,
        (selection, query): &(Selection, String),
        size_mib: u64,
        limits: VolumeLimits,
        but: Option<PeerKey>,
    ) -> anyhow::Result<Offered> {
        let demand = selection.demand(query, false, None)?;
        let found = self.market.search(&demand, MAX_OFFERS).await?;
        let mut matches = found.book.matches(&demand, MAX_OFFERS, clock::now());
        matches.retain(|it| it.standing.flag.is_none() && Some(it.announcement.signer()) != but);
        let check = |offered: Offered| offered.check(size_mib, limits, Usdc::MAX).map(|_| offered);
        let all =
            Vec::from_iter(matches.iter().map(|it| Offered::by(it.announcement).and_then(check)));
        let why = all
            .iter()
            .find_map(|it| Some(format!("; of the best, {}", it.as_ref().err()?)))
            .unwrap_or_default();
        let none = || {
            ErrorKind::NoMatch.because(format!("no offer that matches can have the volume{why}"))
        };
        all.into_iter().flatten().next().ok_or_else(none)
    }

    /// Moves a volume to the host of the best other offer that matches and has room for it.
    pub fn move_volume(
        self: &Arc<Self>,
        name: String,
        hardware: (Selection, String),
    ) -> Handle<VolumeView> {
        let buyer = self.clone();
        Handle::spawn(async move |events, _| {
            let mut volume = buyer.lock_volume(&name).await?;
            volume.tend(&events).await?;
            let (provider, size_mib) = volume.place().await?;
            let offered = buyer
                .find_storage(&hardware, size_mib, volume.record.limits, Some(provider))
                .await?;
            volume.move_to(&offered, size_mib, &events).await?;
            volume.report(&events).await
        })
    }

    /// Makes an empty volume, on the host of the best offer that matches and has room for it.
    pub fn create_volume(
        self: &Arc<Self>,
        name: String,
        size_mib: u64,
        limits: VolumeLimits,
        hardware: (Selection, String),
    ) -> Handle<VolumeView> {
        let buyer = self.clone();
        Handle::spawn(async move |events, _| {
            volume_name(&name).map_err(|why| ErrorKind::InvalidSpec.because(why))?;
            let mut volume = buyer.lock_volume(&name).await?;
            ensure!(volume.record.lease.is_none(), "you have {} already", volume.record.title());
            let offered = buyer.find_storage(&hardware, size_mib, limits, None).await?;
            volume.record.limits = limits;
            volume.create(&offered, size_mib, None, &events).await?;
            volume.report(&events).await
        })
    }

    /// Changes a volume's limits, and raises its size. One that has just lapsed is paid for again.
    pub fn extend_volume(
        self: &Arc<Self>,
        name: String,
        (budget, until): (Option<Usdc>, Option<u64>),
        size_mib: Option<u64>,
    ) -> Handle<VolumeView> {
        let buyer = self.clone();
        Handle::spawn(async move |events, _| {
            let mut volume = buyer.lock_volume(&name).await?;
            volume.record.lease.map_or_else(|| volume.record.usable(), Ok)?;
            let limits = &mut volume.record.limits;
            *limits = VolumeLimits {
                budget: budget.unwrap_or(limits.budget),
                until: until.or(limits.until),
            };
            volume.tend(&events).await?;
            let (_, old_mib) = volume.place().await?;
            ensure!(
                size_mib.is_none_or(|it| it >= old_mib),
                "it has {old_mib} MiB, and cannot shrink"
            );
            if let Some(size_mib) = size_mib.filter(|it| *it > old_mib) {
                volume.reopen(size_mib, &events).await?;
            }
            volume.report(&events).await
        })
    }

    /// Deletes a volume's files. Returns its receipt, and fails if its host does not answer: the
    /// engine then takes the rest of its deposit back.
    pub async fn delete_volume(&self, name: &str) -> Result<Signed<Receipt>, Error> {
        let delete = async {
            let mut volume = self.lock_volume(name).await?;
            let id = volume.record.lease.map_or_else(|| volume.record.usable(), Ok)?;
            let session = Session::find(self, &self.reload(id).await?).await?;
            if let Ok(LeaseStatus { writer: Some(writer), .. }) =
                retry(SHORT_TIMEOUT, || session.client.status(0, None)).await
            {
                anyhow::bail!(
                    "lease {writer} is using {}\n  end it with `gpumart down {writer}`",
                    volume.record.title()
                );
            }
            volume.discard()?;
            volume.delete_discarded().await;
            self.revive_engine().await?;
            let unheard = "its host does not answer; the engine takes the rest of its deposit back";
            let receipt = self.receipt(&self.reload(id).await?).context(unheard)?;
            Ok(receipt.open(&self.network().id)?)
        };
        Ok(delete.await?)
    }
}
