//! What any process can do with a job: find it, list it, raise its limits, or make one for a lease.

use std::{collections::BTreeSet, fs, time::Duration};

use anyhow::{Context, bail, ensure};
use futures::future::try_join_all;
use gpumart_jobs::{Entry, Error, ErrorKind, JobState, Rules, StepRules};
use gpumart_payments::{JobFilter, JobRow};
use gpumart_protocol::{Label, Limits, Usdc, printable};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::{
    header::Header,
    journal::Journal,
    view::{self, JobView},
};
use crate::{
    buyer::{Buyer, Lease},
    files::short_hash,
    launcher::is_unowned,
    lock::Lock,
    text::{describe, rough_time},
};

/// How long a command waits for a job's driver to catch up with what it knows.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(20);
/// How often one that waits for a job makes sure that an engine has it.
const REVIVE_EVERY: Duration = Duration::from_secs(5);
const CLAIM_POLL: Duration = Duration::from_millis(50);
/// A folder with no job is left by a command that was killed, once it is this old.
const LITTER_AGE: Duration = Duration::from_secs(60);

/// A job's new limits. Each is a total from the job's start, and none can be lowered.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Extension {
    /// The most to spend.
    pub budget: Option<Usdc>,
    /// The time limit.
    pub seconds: Option<u64>,
}

/// What a name or an id stands for: a job, a lease, or a lease of a job.
pub(crate) struct Target {
    pub(crate) job: Option<Journal>,
    /// The lease, if it was named itself.
    pub(crate) lease: Option<Lease>,
}

impl Buyer {
    pub(crate) async fn target(&self, wanted: &str) -> anyhow::Result<Target> {
        self.adopt_leases().await?;
        if let Some(job) = Journal::find(self, wanted).await? {
            return Ok(Target { job: Some(job), lease: None });
        }
        let lease = self.find(wanted).await?;
        self.check_has_job(&lease, wanted)?;
        let job = match &lease.record.job {
            Some(id) => Journal::find(self, id).await?,
            None => None,
        };
        Ok(Target { job, lease: Some(lease) })
    }

    /// Whether a name is that of a stopped box, and no job is starting or still ending it.
    pub(crate) async fn is_at_rest(&self, name: &str) -> anyhow::Result<bool> {
        let is_open = |it: Journal| !it.read(JobState::status).is_over();
        Ok(self.is_stopped(name)? && !Journal::find(self, name).await?.is_some_and(is_open))
    }

    pub(crate) async fn check_not_stopped(&self, wanted: &str) -> anyhow::Result<()> {
        let name = printable(wanted);
        ensure!(
            !self.is_at_rest(wanted).await?,
            "`{name}` is stopped\n  `gpumart start {name}` starts it"
        );
        Ok(())
    }

    /// Makes a job for each open lease that has none, and that no process is using.
    pub(crate) async fn adopt_leases(&self) -> anyhow::Result<()> {
        for lease in self.open_leases().await?.iter().filter(|it| is_unowned(it)) {
            let id = lease.channel.lease();
            let Some(_lock) = self.lock_lease(id)? else { continue };
            let (mut lease, job) = (self.reload(id).await?, format!("job-{id}"));
            if !is_unowned(&lease) {
                continue;
            }
            let (plan, record) = (lease.record.plan, &mut lease.record);
            let time_s = plan.is_fixed.then_some(plan.job_seconds);
            let header = Header {
                rules: Rules {
                    budget: plan.budget,
                    time_s,
                    steps: vec![StepRules::default()],
                    ..Rules::default()
                },
                labels: record.labels.clone(),
                hardware: describe(plan.tariff.count, &record.gpu, record.slice.as_ref()),
                is_adopted: true,
                ..Header::default()
            };
            let name = record.name.as_ref().map(ToString::to_string);
            let row = JobRow { id: job.clone(), name, submitted_at: lease.opened_at, header };
            if self.ledger.jobs::<Header>(JobFilter::Named(&job)).await?.is_empty() {
                self.ledger
                    .add_job(
                        &row,
                        &[Entry::Opening {
                            lease: id,
                            provider: record.provider,
                            plan,
                            replica: None,
                        }],
                    )
                    .await?;
            }
            record.job = Some(job);
            self.store(&lease).await?;
        }
        Ok(())
    }

    /// Deletes the files of jobs that never entered the ledger, or that closed just before a crash.
    pub(crate) async fn clear_litter(&self) {
        let Ok(open) = self.ledger.open_jobs().await.map(BTreeSet::from_iter) else { return };
        let is_old = |it: &fs::DirEntry| {
            it.metadata()
                .and_then(|it| it.modified())
                .is_ok_and(|it| it.elapsed().is_ok_and(|it| it > LITTER_AGE))
        };
        let Ok(folder) = self.config.jobs_folder() else { return };
        let all = fs::read_dir(folder).into_iter().flatten().flatten();
        for path in all.filter(is_old).map(|it| it.path()) {
            let id = path.file_stem().unwrap_or_default().to_string_lossy();
            if id.starts_with("job-") && !open.contains(&*id) && self.driver_of(&id).is_none() {
                let _ = fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path));
            }
        }
    }

    /// Loads the jobs that are open, or were closed at `since` or later.
    pub(crate) async fn journals(&self, since: u64) -> anyhow::Result<Vec<Journal>> {
        let rows = self.ledger.jobs(JobFilter::Since(since)).await?;
        let mut all = try_join_all(rows.into_iter().map(|row| Journal::load(self, row))).await?;
        // A payment that opened nothing is adopted only to be cleared up.
        all.retain(|it| !it.header().is_adopted || it.read(|job| job.opened().next().is_some()));
        Ok(all)
    }

    pub(crate) fn view(&self, journal: &Journal) -> JobView {
        view::job(self, journal, journal.header().out.as_ref())
    }

    /// Lists the jobs that are open, or were closed at `since` or later. It asks no provider.
    pub async fn jobs(&self, since: u64) -> Result<Vec<JobView>, Error> {
        self.adopt_leases().await?;
        Ok(self.journals(since).await?.iter().map(|it| self.view(it)).collect())
    }

    async fn journal(&self, wanted: &str) -> anyhow::Result<Journal> {
        let missing =
            format!("you have no job `{}`\n  `gpumart jobs --all` lists them", printable(wanted));
        self.target(wanted)
            .await
            .ok()
            .and_then(|it| it.job)
            .ok_or_else(|| ErrorKind::NotFound.because(missing))
    }

    /// Finds a job by its name or id, or by one of its leases.
    pub async fn job(&self, wanted: &str) -> Result<JobView, Error> {
        Ok(self.view(&self.journal(wanted).await?))
    }

    /// Like [`Self::job`], once the job has ended and its outputs are saved.
    pub async fn wait_for(&self, wanted: &str) -> Result<JobView, Error> {
        let journal = self.journal(wanted).await?;
        let waiting = async {
            while timeout(REVIVE_EVERY, journal.until(JobState::is_finished)).await.is_err() {
                self.revive_engine().await?;
            }
            Ok(self.view(&journal))
        };
        journal.follow(self, waiting).await
    }

    /// Raises a job's limits, and returns once its leases have them.
    pub async fn extend(&self, wanted: &str, extension: Extension) -> Result<JobView, Error> {
        self.check_not_stopped(wanted).await?;
        let journal = self.journal(wanted).await?;
        journal
            .read(|job| check(job, extension))
            .map_err(|why| ErrorKind::InvalidSpec.because(why))?;
        journal
            .record(Entry::Extended { budget: extension.budget, time_s: extension.seconds })
            .await?;
        self.revive_engine().await?;
        let is_done = |job: &JobState| job.is_stopping() || job.live().all(|it| job.is_in_step(it));
        let waiting = timeout(CATCH_UP_TIMEOUT, journal.until(is_done));
        let late = "the job has its new limits, but its host has not confirmed them yet";
        journal.follow(self, waiting).await.context(late)?;
        if let Some((id, why)) =
            journal.read(|job| job.live().find_map(|it| Some((it.id, it.denial.clone()?))))
        {
            return Err(anyhow::anyhow!(
                "the job has its new limits, but lease {id} keeps its time limit: {why}"
            )
            .into());
        }
        Ok(self.view(&journal))
    }

    /// The most that the jobs and the tabs with this label can cost in total, according to the ledger alone.
    pub async fn spent_under(&self, key: &Label, value: &Label) -> Result<Usdc, Error> {
        let spent = async {
            let of_lease = |lease: &Lease| match lease.settled {
                Some(settled) => settled.money.charged,
                None if lease.record.token.is_some() => lease.record.plan.budget,
                None => lease.channel.signed(),
            };
            let (mut leases, mut open): (Vec<Lease>, _) =
                (self.ledger.list(0).await?, self.journals(u64::MAX).await?);
            leases.retain(|it| it.record.labels.get(key) == Some(value));
            open.retain(|it| it.header().labels.get(key) == Some(value));
            // A job that may still rent counts for all of its budget, and any other for its leases.
            let is_settled = |id| {
                leases.iter().any(|it| {
                    it.channel.lease() == id && it.settled.is_some() && it.record.receipt.is_some()
                })
            };
            open.retain(|it| {
                it.read(|job| {
                    !job.status().is_over()
                        && (job.rules.is_captured
                            || !job.live().all(|it| is_settled(it.id))
                            || job.live().next().is_none())
                })
            });
            leases
                .retain(|lease| open.iter().all(|it| lease.record.job.as_deref() != Some(it.id())));
            let budgets = open.iter().map(|it| it.read(|job| job.rules.budget));
            anyhow::Ok(
                budgets
                    .chain(leases.iter().map(of_lease))
                    .chain([self.config.tabs_under(key, value).await?])
                    .sum(),
            )
        };
        Ok(spent.await?)
    }
}

fn check(job: &JobState, Extension { budget, seconds }: Extension) -> anyhow::Result<()> {
    let Rules { budget: old, time_s, .. } = job.rules;
    ensure!(budget.is_some() || seconds.is_some(), "give a new --budget, or a new --for");
    ensure!(!job.status().is_over() && !job.is_stopping(), "the job has ended");
    let total = "each is a new total, from the job's start";
    ensure!(budget.is_none_or(|it| it >= old), "its budget is {old} USDC already, and {total}");
    let Some(seconds) = seconds else { return Ok(()) };
    ensure!(seconds <= Limits::MAX_SECONDS, "--for is limited to 30 days");
    let lease = job.live().next().filter(|_| job.rules.is_serial());
    match time_s.or(lease.map(|it| it.plan.job_seconds)) {
        Some(old_s) if seconds < old_s => {
            bail!("its time limit is {} already, and {total}", rough_time(old_s))
        }
        None => bail!("the job has no time limit to raise"),
        Some(_) => {}
    }
    if let Some(lease) = lease {
        let (others, left_s) = (
            job.committed().saturating_sub(lease.plan.budget),
            seconds.saturating_sub(job.ran_s(lease.step)),
        );
        let needed = others.saturating_add(lease.plan.tariff.charge(left_s + lease.plan.grace_s));
        let budget = budget.unwrap_or(old);
        ensure!(
            needed <= budget,
            "--for {} comes to {needed} USDC, and the budget is {budget}: pass --budget {needed}",
            rough_time(seconds)
        );
    }
    Ok(())
}

/// Takes a name for a new job, after any command that is submitting one of the same name.
pub(super) async fn claim_name(buyer: &Buyer, name: &str) -> anyhow::Result<Lock> {
    let claim = lock_name(buyer, name).await?;
    check_name_is_free(buyer, name).await.map(|()| claim)
}

pub(super) async fn lock_name(buyer: &Buyer, name: &str) -> anyhow::Result<Lock> {
    // Names share a few files, so that those need no deleting.
    let path = buyer.config.jobs_folder()?.join(format!("name-{}.lock", &short_hash(name)[..3]));
    loop {
        match Lock::take(&path)? {
            Some(claim) => return Ok(claim),
            None => sleep(CLAIM_POLL).await,
        }
    }
}

async fn check_name_is_free(buyer: &Buyer, name: &str) -> anyhow::Result<()> {
    buyer.adopt_leases().await?;
    let Some(journal) = Journal::find(buyer, name).await? else { return Ok(()) };
    let is_over = |job: &JobState| job.status().is_over() || job.is_stopping();
    let live = journal.read(|job| Vec::from_iter(job.live().map(|it| it.id)));
    if journal.read(is_over) {
        return Ok(());
    }
    let is_service = journal.header().rules.service.is_some();
    ensure!(
        !is_service,
        "a service is named `{name}`\n  `serve --update` changes it, and `gpumart down {name}` ends it"
    );
    let mut have_ended = !live.is_empty();
    for id in &live {
        let Some(mut lease): Option<Lease> = buyer.ledger.get(*id).await? else { continue };
        buyer.recover(&mut lease).await?;
        have_ended &= lease.record.receipt.is_some()
            || lease.settled.is_some()
            || lease.record.token.is_none();
    }
    // Its driver has yet to learn what the provider has just said.
    if have_ended {
        let has_caught_up =
            |job: &JobState| is_over(job) || job.live().all(|it| !live.contains(&it.id));
        let _ =
            journal.follow(buyer, timeout(CATCH_UP_TIMEOUT, journal.until(has_caught_up))).await;
    }
    let what = if live.is_empty() { "a waiting job" } else { "an open lease" };
    ensure!(journal.read(is_over), "{what} is named `{name}`\n  end it with `gpumart down {name}`");
    Ok(())
}
