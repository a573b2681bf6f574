//! Brings a job and its volumes to one host, and attaches them to its lease.

use anyhow::{Context, bail, ensure};
use axum::{body::Bytes, http::Method};
use gpumart_jobs::ErrorKind;
use gpumart_market::Listing;
use gpumart_protocol::{Hidden, PeerKey, Usdc, printable, volume::AttachVolume};

use super::{prepare::ResolvedJob, search::Match};
use crate::{
    buyer::Buyer,
    client::{RESTART_TIMEOUT, retry},
    event::Events,
    session::Session,
    spec::JobSpec,
    volumes::{DEFAULT_SIZE_MIB, Offered, VolumeLimits},
};

/// Offers are ranked by their hardware's price, so a cheap card could otherwise hide dear storage.
const MOST_PRICE: Usdc = Usdc::from_micros(50_000);

/// A volume that a job needs.
struct Wanted {
    name: String,
    /// `None` for the disk of the box itself.
    path: Option<String>,
    size_mib: Option<u64>,
}

fn wanted(spec: &JobSpec, resolved: &ResolvedJob) -> Vec<Wanted> {
    let own = spec.name.iter().filter(|_| spec.restarts.is_some());
    let own = own.map(|name| Wanted { name: name.to_string(), path: None, size_mib: None });
    let mounted = resolved.file.volumes.iter().cloned();
    own.chain(mounted.map(|it| Wanted {
        name: it.name,
        path: Some(it.path),
        size_mib: it.size_mib,
    }))
    .collect()
}

struct Placed {
    name: String,
    /// Its provider, unless it has yet to be made.
    provider: Option<PeerKey>,
    size_mib: u64,
    limits: VolumeLimits,
    is_box: bool,
}

/// Where a job's volumes are now.
pub(super) struct Places(Vec<Placed>);

impl Places {
    /// The outer error is final. The inner one may pass: a volume is in use, or its host is away.
    pub(super) async fn find(
        buyer: &Buyer,
        spec: &JobSpec,
        resolved: &ResolvedJob,
        events: &Events,
    ) -> anyhow::Result<anyhow::Result<Self>> {
        let mut all = Vec::new();
        for Wanted { name, path, size_mib } in wanted(spec, resolved) {
            let (mut volume, is_box, shown) =
                (buyer.lock_volume(&name).await?, path.is_none(), printable(&name));
            let (status, mut place) = (volume.tend(events).await?, None);
            let is_lost = spec.restarts.is_some() && !is_box && volume.record.lease.is_none();
            ensure!(
                !is_lost,
                "its volume `{shown}` has been deleted\n  `gpumart volumes create {shown}` makes an empty one"
            );
            if volume.record.lease.is_some() || is_box {
                let (provider, old_mib) = volume.place().await?;
                ensure!(
                    volume.record.stopped.is_some() == is_box,
                    "`{shown}` is a stopped box, and no volume"
                );
                let busy = |why: String| Ok(Err(ErrorKind::NotRented.because(why)));
                match status.map(|it| it.writer) {
                    None => return busy(format!("the host of `{shown}` does not answer")),
                    Some(Some(writer)) => {
                        return busy(format!(
                            "lease {writer} is using `{shown}`, which has one writer"
                        ));
                    }
                    Some(None) => place = Some((provider, old_mib.max(size_mib.unwrap_or(0)))),
                }
            }
            let size_mib = place.map_or(size_mib.unwrap_or(DEFAULT_SIZE_MIB), |it| it.1);
            all.push(Placed {
                name,
                provider: place.map(|it| it.0),
                size_mib,
                limits: volume.record.limits,
                is_box,
            });
        }
        Ok(Ok(Self(all)))
    }

    /// The provider of the largest volume.
    pub(super) fn home(&self) -> Option<PeerKey> {
        self.0.iter().filter(|it| it.provider.is_some()).max_by_key(|it| it.size_mib)?.provider
    }

    fn away_from(&self, provider: PeerKey) -> impl Iterator<Item = &Placed> {
        self.0.iter().filter(move |it| it.provider != Some(provider))
    }

    fn check_fit(&self, listing: &Listing<'_>) -> anyhow::Result<()> {
        let mut needed_mib = 0_u64;
        for volume in self.away_from(listing.announcement.signer()) {
            let offered = Offered::by(listing.announcement)?;
            needed_mib = needed_mib.saturating_add(volume.size_mib);
            ensure!(
                offered.storage.keeps_boxes || !volume.is_box,
                "its host starts no stopped boxes"
            );
            let (free_mib, price) = (offered.storage.free_mib, offered.storage.price_per_gb_day);
            ensure!(
                needed_mib <= free_mib,
                "its host has {free_mib} MiB of storage, and {needed_mib} are needed"
            );
            ensure!(
                price <= MOST_PRICE,
                "its host asks {price} USDC a GB-day, and a job pays {MOST_PRICE} at most"
            );
            offered.check(volume.size_mib, volume.limits, Usdc::MAX)?;
        }
        Ok(())
    }

    /// Keeps the matches whose hosts have the volumes, or would take them.
    pub(super) fn narrow(&self, matches: &mut Vec<Match<'_>>) -> anyhow::Result<()> {
        let first = matches.first().map_or(Ok(()), |it| self.check_fit(&it.0));
        matches.retain(|it| self.check_fit(&it.0).is_ok());
        match first {
            Err(why) if matches.is_empty() => bail!(ErrorKind::NoMatch.because(format!(
                "no offer that matches can have the job's volumes; of the best, {why}\n  `gpumart volumes create` and `move` take any price within a --budget"
            ))),
            _ => Ok(()),
        }
    }

    /// Moves the volumes to the first match's host, before any of its hardware is paid for, and
    /// keeps only that host's matches.
    pub(super) async fn gather(
        &self,
        buyer: &Buyer,
        matches: &mut Vec<Match<'_>>,
        events: &Events,
    ) -> anyhow::Result<()> {
        let Some(host) =
            matches.first().filter(|_| self.home().is_some()).map(|it| it.0.announcement)
        else {
            return Ok(());
        };
        matches.retain(|it| it.0.announcement.signer() == host.signer());
        for Placed { name, size_mib, .. } in
            self.away_from(host.signer()).filter(|it| it.provider.is_some())
        {
            buyer.lock_volume(name).await?.move_to(&Offered::by(host)?, *size_mib, events).await?;
        }
        Ok(())
    }
}

impl Session<'_> {
    /// Attaches the job's volumes to its held lease, and first makes or enlarges those that need it.
    pub(super) async fn attach_volumes(
        &self,
        spec: &JobSpec,
        resolved: &ResolvedJob,
        events: &Events,
    ) -> anyhow::Result<()> {
        let (buyer, provider) = (self.buyer, self.buyer.reload(self.id).await?.record.provider);
        for Wanted { name, path, size_mib } in wanted(spec, resolved) {
            let attach = async {
                let mut volume = buyer.lock_volume(&name).await?;
                if volume.record.lease.is_none() && path.is_some() {
                    let offered = Offered::at(buyer, provider).await?;
                    volume
                        .create(&offered, size_mib.unwrap_or(DEFAULT_SIZE_MIB), None, events)
                        .await?;
                }
                let (at, old_mib) = volume.place().await?;
                ensure!(at == provider, "another job has moved it");
                if let Some(size_mib) = size_mib.filter(|it| *it > old_mib) {
                    volume.reopen(size_mib, events).await?;
                }
                let lease = buyer.reload(volume.record.usable()?).await?;
                let (id, token) =
                    (lease.channel.lease(), Hidden(lease.record.token.unwrap_or_default()));
                let body =
                    Bytes::from(serde_json::to_vec(&AttachVolume { volume: id, token, path })?);
                retry(RESTART_TIMEOUT, || self.client.call(Method::POST, "/attach", body.clone()))
                    .await?;
                anyhow::Ok(buyer.revive_engine().await?)
            };
            attach.await.with_context(|| format!("cannot mount `{}`", printable(&name)))?;
        }
        Ok(())
    }
}
