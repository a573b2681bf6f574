//! Starts a service, or gives a running one a new version. The engine does all the renting.

use std::{fs, net::SocketAddr, path::Path, time::Duration};

use anyhow::{Context, bail, ensure};
use gpumart_jobs::{Entry, ErrorKind, JobState, ReplicaKind, ReplicaWant, ServiceRules, Want};
use gpumart_net::{Network, replace_file, server::Listener};
use gpumart_protocol::Usdc;
use tokio::time::timeout;

use super::{read_api_key, version_folder};
use crate::{
    buyer::Buyer,
    event::{Events, Stage},
    handle::Stopper,
    job::{
        JobRun, draft,
        journal::Journal,
        manage::{Extension, lock_name},
        service_view::{self, API_KEY, shortfall},
        view::{self, JobResult},
        work::Work,
    },
    text::new_api_key,
};

/// Below the ports that outgoing connections are given, so that none takes it between two engines.
const PORTS: std::ops::Range<u16> = 20_000..32_000;
const PORT_TRIES: usize = 20;
const LISTEN_TIMEOUT: Duration = Duration::from_secs(30);
const REPORT_EVERY: Duration = Duration::from_secs(1);

pub(in crate::job) async fn start(
    buyer: &Buyer,
    mut work: Work,
    events: Events,
    stopper: Stopper,
) -> anyhow::Result<JobResult> {
    let asked = work.spec.service.clone().unwrap_or_default();
    super::sale::prepare(buyer, &work).await.map_err(|why| ErrorKind::InvalidSpec.because(why))?;
    if asked.update {
        return update(buyer, work, events, stopper).await;
    }
    let address = free_address(asked.listen.as_deref(), buyer.network()).await;
    let address = address.map_err(|why| ErrorKind::InvalidSpec.because(why))?;
    let (mut journal, lock) = draft(buyer, &mut work).await?;
    journal.row.header.listen = Some(address);
    let job = JobRun::submitted(buyer, &work, journal, events, stopper)?;
    let saved = async {
        job.check_market(&work, work.spec.budget, Usdc::ZERO).await?;
        job.store().await?;
        ensure!(
            !job.stopper.is_stopped(),
            ErrorKind::Stopped.because("interrupted before any payment")
        );
        store_api_key(&job.folder, stated_api_key(&work).unwrap_or_else(|| Some(new_api_key())))?;
        job.journal.save().await
    };
    if let Err(error) = saved.await {
        return job.close(lock).await.and(Err(error));
    }
    drop(lock);
    let listening = async {
        buyer.config.await_engine(&buyer.ledger, job.journal.id()).await?;
        buyer.config.await_service(job.journal.id(), LISTEN_TIMEOUT, |_| true).await
    };
    if let Err(error) = listening.await {
        job.journal.record(Entry::Cancelled).await?;
        return Err(
            error.context(format!("the service cannot listen on {address}, and is cancelled"))
        );
    }
    describe(buyer, &job.journal, &work).await
}

async fn free_address(wanted: Option<&str>, network: &Network) -> anyhow::Result<SocketAddr> {
    let mut tries = 0;
    loop {
        let port = rand::random_range(PORTS).to_string();
        match Listener::bind(wanted.filter(|it| *it != "0").unwrap_or(&port), network).await {
            Err(_) if wanted.is_none() && tries < PORT_TRIES => tries += 1,
            bound => return bound?.url.socket_addrs(|| None)?.pop().context("it has no address"),
        }
    }
}

/// The key that the job names, or `Some(None)` if it says that there is to be none.
fn stated_api_key(work: &Work) -> Option<Option<String>> {
    let asked = work.spec.service.as_ref()?;
    let key = asked.api_key.as_ref().map(|it| &*it.0).or(work.plan()?.probe.bearer());
    if asked.no_api_key { Some(None) } else { key.map(|it| Some(it.into())) }
}

/// A service with no key has an empty file, so that a file that is missing opens it to nobody.
fn store_api_key(job_folder: &Path, key: Option<String>) -> anyhow::Result<()> {
    let path = job_folder.join(API_KEY);
    replace_file(&path, key.unwrap_or_default())?;
    Ok(crate::files::sync_files(&[path])?)
}

async fn describe(buyer: &Buyer, journal: &Journal, work: &Work) -> anyhow::Result<JobResult> {
    let mut detached = view::detached(buyer, journal, None).await?;
    detached.api_key = read_api_key(&buyer.job_folder(journal.id())?)?;
    detached.model = work.spec.served_model().map(|it| it.name.clone());
    Ok(JobResult::Detached(detached.into()))
}

impl JobRun<'_> {
    /// Refuses a version that no offer could run, beside leases that cost `hourly` already.
    async fn check_market(&self, work: &Work, budget: Usdc, hourly: Usdc) -> anyhow::Result<()> {
        let rules = work.service_rules().context("it is no service")?;
        let ServiceRules { is_spot, base_on_demand, falls_back, max_hourly, .. } = rules;
        let want = |is_spot| {
            let (kind, max_hourly) = (
                ReplicaKind { version: 0, is_spot },
                max_hourly.map(|it| it.saturating_sub(hourly)),
            );
            let replica =
                Some(ReplicaWant { kind, number: 1, max_hourly, crowding: Default::default() });
            Want {
                step: 0,
                budget,
                count: 1,
                seconds: None,
                wait_s: None,
                avoided: Vec::new(),
                is_again: true,
                replica,
            }
        };
        let checked = match self.check_offers(work, &want(is_spot)).await {
            Err(_) if is_spot && (falls_back || base_on_demand > 0) => {
                self.check_offers(work, &want(false)).await
            }
            checked => checked,
        };
        match checked {
            Err(miss) if ErrorKind::NoMatch.is_of(&miss) && work.spec.wait.is_some() => {
                self.events.notice("queued", format!("it waits for a host: {miss:#}"));
                Ok(())
            }
            checked => checked,
        }
    }
}

async fn update(
    buyer: &Buyer,
    mut work: Work,
    events: Events,
    stopper: Stopper,
) -> anyhow::Result<JobResult> {
    let name = work.name().context("--update needs the service's --name")?;
    let claim = lock_name(buyer, &name).await?;
    let journal = buyer.open_service(&name).await?;
    let (state, hourly, free) = journal.read(|job| {
        (job.service.clone(), job.hourly(), job.rules.budget.saturating_sub(job.charged()))
    });
    let (state, rules) = state.zip(work.service_rules()).context("it is no service")?;
    let cheapest = journal.read(|job| job.replicas().map(|it| it.plan.tariff.hourly()).min());
    if let Some((price, _)) = cheapest.zip(rules.max_hourly).filter(|(price, cap)| price > cap) {
        bail!("--max-hourly would leave no replica: the cheapest costs {price} USDC an hour");
    }
    let port = journal.header().listen.map(|it| it.port().to_string());
    let asked = work.spec.service.as_ref().and_then(|it| it.listen.as_ref());
    ensure!(
        asked.is_none_or(|it| it.rsplit(':').next() == port.as_deref()),
        "an update cannot change --listen"
    );
    let job = JobRun::new(buyer, None, journal, events, stopper)?;
    let is_same = job.version(state.version)?.runs_as(&work);
    let version = if is_same { state.version } else { state.newest + 1 };
    // The one replica of a service with volumes leaves its card to the next.
    let inherits_card = rules.is_exclusive && hourly > Usdc::ZERO;
    if !is_same && !inherits_card {
        let checked = job.check_market(&work, free.max(work.spec.budget), hourly).await;
        checked.map_err(|why| {
            why.context("an update starts a new replica before it ends an old one")
        })?;
    }
    let budget = Some(work.spec.budget).filter(|it| *it > Usdc::ZERO);
    let extension = Extension { budget, seconds: work.spec.time.map(|it| it.as_secs()) };
    if extension.budget.is_some() || extension.seconds.is_some() {
        buyer.extend(job.journal.id(), extension).await?;
    }
    if !is_same {
        let folder = version_folder(&job.folder, version);
        let _ = fs::remove_dir_all(&folder);
        work.capture(&folder).and_then(|()| work.store(&folder))?;
    }
    job.store_access(&work)?;
    stated_api_key(&work).map(|key| store_api_key(&job.folder, key)).transpose()?;
    job.journal.record(Entry::Updated { version, rules }).await?;
    drop(claim);
    buyer.revive_engine().await?;
    match is_same {
        true => {
            job.events.notice("updated", "its replicas run the same as before, and stay".to_owned())
        }
        false => job.journal.follow(buyer, job.follow_roll(version)).await?,
    }
    describe(buyer, &job.journal, &work).await
}

impl JobRun<'_> {
    /// Returns once only `version` serves, and fails if that is given up.
    async fn follow_roll(&self, version: u32) -> anyhow::Result<()> {
        let mut told = String::new();
        loop {
            let state = self.journal.read(JobState::clone);
            let service = state.service.as_ref().context("it is no service")?;
            let is_new =
                |it: &&gpumart_jobs::LeaseUse| it.replica.is_some_and(|it| it.version == version);
            let ready = state.replicas().filter(is_new).filter(|it| it.is_ready).count();
            let is_logged = |lease| state.live().all(|it| it.id != lease);
            if service.newest > version {
                bail!("a later update has replaced this one");
            } else if service.version != version || state.is_stopping() {
                let failure =
                    service_view::failure(self.buyer, &state).filter(|it| it.version == version);
                match failure {
                    Some(it) if !is_logged(it.lease) => {}
                    Some(it) if !state.is_stopping() => bail!(
                        "version {version} is given up, and version {} serves on\n  {it}",
                        service.version
                    ),
                    Some(it) => bail!("the service has failed\n  {it}"),
                    None => bail!("the service has ended"),
                }
            } else if state.replicas().all(|it| is_new(&it)) && (ready > 0 || service.target() == 0)
            {
                return Ok(());
            }
            let waits = shortfall(&self.folder, &state).map(|why| format!("; it waits: {why}"));
            let now = format!(
                "version {version}: {ready} of {} ready{}",
                service.target(),
                waits.unwrap_or_default()
            );
            if std::mem::replace(&mut told, now) != told {
                self.events.begin(Stage::Updating, told.clone());
            }
            let changed =
                timeout(REPORT_EVERY, self.journal.until(|job| job.version != state.version));
            let stopped = || ErrorKind::Stopped.because("the update goes on; see `gpumart jobs`");
            let _ = self.stopper.until_stopped(changed).await.ok_or_else(stopped)?;
        }
    }
}
