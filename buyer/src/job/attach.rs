//! Follows a job that another process drives, across its leases, to its result.

use std::{cell::Cell, future::pending, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, bail, ensure};
use futures::StreamExt;
use gpumart_jobs::{Error, ErrorKind, JobState, JobStatus, LeaseUse, Phase};
use gpumart_protocol::{
    LeaseId,
    log::{Frame, Stream},
};
use tokio::{fs::File, io::AsyncReadExt, time::sleep};
use tokio_util::io::ReaderStream;

use super::{
    conclude::{Finished, SAVED, SavedFiles, saved_log},
    header::{DEFAULT_OUT, Out, absolute, has_tasks},
    journal::{COMMAND, Journal},
    manage::Target,
    view::{self, Detached, JobResult, TaskReport},
};
use crate::{
    buyer::{Buyer, Lease},
    client::{RESTART_TIMEOUT, SHORT_TIMEOUT, within},
    event::{Events, Stage},
    files::FileHistory,
    handle::Handle,
    session::Session,
    spec::is_in_bucket,
    stdio::{self, is_closed_pipe},
    text::recall_notice,
};

const OPENING_POLL: Duration = Duration::from_millis(100);

impl Buyer {
    /// Follows a job or a lease to its end, and saves its files in `out`, or where the job does.
    /// Dropping the handle does not end the job. The engine drives it, or with no
    /// [executable](crate::Config::executable), this operation does for as long as it runs.
    pub fn attach(self: &Arc<Self>, wanted: String, out: Option<PathBuf>) -> Handle<JobResult> {
        let buyer = self.clone();
        Handle::spawn(async move |events, stopper| {
            buyer.check_not_stopped(&wanted).await?;
            let target = buyer.target(&wanted).await?;
            buyer.revive_engine().await?;
            let following = async {
                match target.followed() {
                    Some(journal) => follow_job(&buyer, journal, out, &events).await,
                    None => follow_lease(&buyer, &wanted, out, &events).await,
                }
            };
            let driving = async {
                if let Some(job) = target.job.as_ref().filter(|_| buyer.config.executable.is_none())
                    && let Some(lock) = buyer.lock_job(job.id(), COMMAND)?
                {
                    buyer.carry_on(job.id(), lock, Events::muted()).await?;
                }
                pending().await
            };
            tokio::select! {
                result = following => result,
                failed = driving => failed,
                () = stopper.stopped() => bail!(ErrorKind::Stopped.because("the job runs on")),
            }
        })
    }

    /// Makes sure that the engine has a job, and describes it.
    pub async fn detach(&self, wanted: &str) -> Result<Detached, Error> {
        let Target { job, lease } = self.target(wanted).await?;
        let Some(journal) = job else {
            let mut detached = Detached::default();
            lease.iter().for_each(|it| detached.describe(it));
            detached.name = lease.and_then(|it| Some(it.record.name?.to_string()));
            return Ok(detached);
        };
        if !journal.read(|job| job.is_closed(gpumart_net::clock::now())) {
            self.config.await_engine(&self.ledger, journal.id()).await?;
        }
        Ok(view::detached(self, &journal, lease.map(|it| it.channel.lease())).await?)
    }

    /// Waits until a job's lease has been answered, and returns it unless it never opened.
    pub(crate) async fn opened_lease(
        &self,
        journal: &Journal,
        id: LeaseId,
    ) -> anyhow::Result<Option<Lease>> {
        loop {
            let is_live =
                journal.read(|job| job.lease(id).is_some_and(|it| it.phase == Phase::Live));
            let lease: Option<Lease> = self.ledger.get(id).await?;
            match lease.filter(|it| it.record.token.is_some()) {
                None if is_live => sleep(OPENING_POLL).await,
                found => return Ok(found),
            }
        }
    }
}

impl Target {
    /// The job, unless one of its past leases was named. The id that `run -d` printed stays good.
    pub(crate) fn followed(&self) -> Option<&Journal> {
        let (journal, named) =
            (self.job.as_ref()?, self.lease.as_ref().map(|it| it.channel.lease()));
        let stands_for_job = |job: &JobState, id| {
            if job.service.is_some() {
                return false;
            }
            // An ended job's lease may hold files that the job has not saved.
            let is_unsaved = |it: &LeaseUse| {
                has_tasks(&job.rules)
                    || (matches!(it.phase, Phase::Lost(_)) && job.status() != JobStatus::Succeeded)
            };
            let first = job.opened().next().filter(|it| !(job.is_finished() && is_unsaved(it)));
            let is_first = journal.header().is_detached && first.is_some_and(|it| it.id == id);
            let is_last = job
                .opened()
                .next_back()
                .is_some_and(|it| it.id == id && !matches!(it.phase, Phase::Lost(_)));
            is_first || job.live().any(|it| it.id == id) || (is_last && !has_tasks(&job.rules))
        };
        named.is_none_or(|id| journal.read(|job| stands_for_job(job, id))).then_some(journal)
    }
}

async fn save_lease(
    session: &Session<'_>,
    lease: &Lease,
    out: Option<PathBuf>,
    events: &Events,
) -> anyhow::Result<Finished> {
    let out = out.unwrap_or_else(|| format!("{DEFAULT_OUT}/{}", session.id).into());
    let ended = session
        .conclude(&*session.buyer.terms(lease)?, Some(&out), FileHistory::default(), events)
        .await;
    Ok(Finished { job: lease.record.job.clone(), ..ended.finish(&out, None, events)? })
}

async fn follow_lease(
    buyer: &Buyer,
    wanted: &str,
    out: Option<PathBuf>,
    events: &Events,
) -> anyhow::Result<JobResult> {
    let (lease, session) = buyer.connect(wanted).await?;
    let print = async |frame| events.output(frame).await;
    stdio::read_log(&session.client, &Cell::new(0), true, RESTART_TIMEOUT, print).await?;
    Ok(JobResult::Finished(save_lease(&session, &lease, out, events).await?.into()))
}

async fn follow_job(
    buyer: &Buyer,
    journal: &Journal,
    out: Option<PathBuf>,
    events: &Events,
) -> anyhow::Result<JobResult> {
    let (header, id) = (journal.header(), journal.id());
    if header.rules.service.is_some() {
        ensure!(out.is_none(), "a service has no outputs");
        buyer.print_job_log(journal, true, events).await?;
        return Ok(JobResult::Tasks(buyer.view(journal).into()));
    }
    let own = || journal.read(|job| header.out.as_ref()?.of(id, job));
    let is_own = |path: &PathBuf| absolute(path).ok() == own();
    if has_tasks(&header.rules) {
        let place = own().unwrap_or_default();
        ensure!(
            out.as_ref().is_none_or(is_own),
            "its tasks' outputs are saved in {}",
            place.display()
        );
    }
    let tasks = TaskReport::new(journal, header.out.as_ref(), events);
    let following = async {
        tokio::select! {
            printed = print_leases(buyer, journal, events) => printed,
            never = tasks.keep_reporting() => never,
        }
    };
    journal.follow(buyer, following).await?;
    tasks.report();

    if let Some(lease) = returned_lease(buyer, journal).await {
        return follow_lease(buyer, &lease.to_string(), out.or(own()), events).await;
    }
    let shown = out.clone().map(Out::Folder).or(match &header.out {
        Some(Out::Folder(_)) => header.out.clone(),
        _ if has_tasks(&header.rules) => header.out.clone(),
        _ => Some(Out::Parent(DEFAULT_OUT.into())),
    });
    let wanted = journal.read(|job| shown.as_ref()?.of(id, job));
    let JobResult::Finished(finished) =
        view::result(buyer, journal, shown.as_ref(), events).await?
    else {
        return view::result(buyer, journal, header.out.as_ref(), events).await;
    };
    let lease = finished.receipt.lease;
    let saved = SavedFiles::load(&buyer.file(lease, SAVED)?);
    let is_there = wanted.as_ref().is_some_and(is_own)
        && finished.files.iter().all(|it| is_in_bucket(it) || it.symlink_metadata().is_ok());
    if let Some(saved) = saved.as_ref().filter(|_| is_there) {
        saved.left.iter().for_each(|it| events.notice("left", it));
        finished.report(events);
        return Ok(JobResult::Finished(finished));
    }
    if let Some(place) = own().filter(|_| {
        !is_own(&wanted.clone().unwrap_or_default()) && saved.is_some_and(|it| !it.files.is_empty())
    }) {
        events
            .notice("note", format!("the job's own copy of its outputs is in {}", place.display()));
    }
    let lease = buyer.reload(lease).await?;
    let again = save_lease(&Session::find(buyer, &lease).await?, &lease, wanted, events).await?;
    let Finished { earlier, checkpoint, .. } = *finished;
    Ok(JobResult::Finished(Finished { earlier, checkpoint, ..again }.into()))
}

/// The job's last lease, if that was lost and its host answers again.
async fn returned_lease(buyer: &Buyer, journal: &Journal) -> Option<LeaseId> {
    let id = journal.read(|job| {
        let last = job.opened().next_back().filter(|_| !has_tasks(&job.rules))?;
        matches!(last.phase, Phase::Lost(_)).then_some(last.id)
    })?;
    let session = Session::find(buyer, &buyer.reload(id).await.ok()?).await.ok()?;
    within(SHORT_TIMEOUT, session.client.status(0, None)).await.ok().map(|_| id)
}

/// Prints the saved log of each of a sweep's tasks, in the order in which they end.
async fn print_tasks(journal: &Journal, follow: bool, events: &Events) -> anyhow::Result<()> {
    let header = journal.header();
    let out = journal.read(|job| header.out.as_ref()?.of(journal.id(), job)).unwrap_or_default();
    for at in 0.. {
        journal.until(|job| !follow || job.done.len() > at || job.is_finished()).await;
        let done =
            |job: &JobState| job.done.get(at).map(|it| (*it, job.tasks[*it as usize].killed_in));
        let Some((task, cut)) = journal.read(done) else { break };
        let (path, heading) =
            (header.task_log(&out, task, cut), format!("==> {} <==\n", header.task_name(task)));
        let file =
            File::open(&path).await.with_context(|| format!("cannot read {}", path.display()))?;
        let mut pieces = ReaderStream::new(heading.as_bytes().chain(file));
        while let Some(piece) = pieces.next().await {
            events.output(Frame { stream: Stream::Stdout, bytes: piece?.into() }).await?;
        }
    }
    Ok(())
}

/// Prints the log of the job's newest lease and of each later one, until the job has finished.
async fn print_leases(buyer: &Buyer, journal: &Journal, events: &Events) -> anyhow::Result<()> {
    if journal.header().rules.sweep.is_some() {
        journal.until(JobState::is_finished).await;
        return Ok(());
    }
    let mut next = journal
        .read(|job| job.leases.iter().rposition(|it| it.phase != Phase::Refused).unwrap_or(0));
    loop {
        let (status, is_ahead) = journal.read(|job| (job.status(), job.leases.len() <= next));
        if is_ahead && matches!(status, JobStatus::Queued | JobStatus::Recovering) {
            events.notice(&status.to_string(), "the job waits for a lease");
        }
        journal.until(|job| job.leases.len() > next || job.is_finished()).await;
        let Some(id) = journal.read(|job| job.leases.get(next).map(|it| it.id)) else {
            return Ok(());
        };
        next += 1;
        let Some(lease) = buyer.opened_lease(journal, id).await? else { continue };
        if is_ahead {
            events.begin(Stage::Running, format!("lease {id}"));
        }
        let phase = |job: &JobState| job.lease(id).map(|it| it.phase.clone());
        tokio::select! {
            printed = buyer.print_log(&lease, true, events) => match printed {
                Err(error) if is_closed_pipe(&error) => return Err(error),
                Err(error) => tracing::warn!("the output of lease {id} cannot be read: {error:#}"),
                Ok(()) => {}
            },
            () = journal.until(|job| matches!(phase(job), Some(Phase::Lost(_)))) => {}
            () = report_recalls(journal, id, events) => {}
        }
        journal.until(|job| phase(job) != Some(Phase::Live)).await;
    }
}

/// Says when the host's owner will end a live lease, now and at each change. It never returns.
async fn report_recalls(journal: &Journal, id: LeaseId, events: &Events) {
    let mut told = None;
    loop {
        let news = |job: &JobState| {
            Some(job.live().find(|it| it.id == id)?.recalled_at).filter(|it| *it != told)
        };
        journal.until(|job| news(job).is_some()).await;
        if let Some(at) = journal.read(news) {
            told = at;
            events.notice("notice", recall_notice(at));
        }
    }
}

impl Buyer {
    /// Sends a lease's log as events, from the engine's copy if there is one.
    pub(crate) async fn print_log(
        &self,
        lease: &Lease,
        follow: bool,
        events: &Events,
    ) -> anyhow::Result<()> {
        self.read_log(lease, follow, async |frame| events.output(frame).await).await
    }

    pub(super) async fn read_log(
        &self,
        lease: &Lease,
        follow: bool,
        print: impl AsyncFn(Frame) -> std::io::Result<()>,
    ) -> anyhow::Result<()> {
        if let Some(path) = saved_log(self, lease.channel.lease()) {
            for frame in Frame::drain(&mut std::fs::read(path)?)? {
                print(frame).await?;
            }
            return Ok(());
        }
        let timeout =
            if follow && lease.settled.is_none() { RESTART_TIMEOUT } else { SHORT_TIMEOUT };
        stdio::read_log(
            &Session::find(self, lease).await?.client,
            &Cell::new(0),
            follow,
            timeout,
            print,
        )
        .await
    }

    /// Sends the logs of a job's leases, in order. With `follow`, it does until the job has ended.
    pub(crate) async fn print_job_log(
        &self,
        journal: &Journal,
        follow: bool,
        events: &Events,
    ) -> anyhow::Result<()> {
        if journal.header().rules.sweep.is_some() {
            return journal.follow(self, print_tasks(journal, follow, events)).await;
        } else if journal.header().rules.service.is_some() {
            return journal.follow(self, self.print_service_log(journal, follow, events)).await;
        }
        let returned = returned_lease(self, journal).await;
        let past =
            journal.read(|job| {
                Vec::from_iter(job.opened().map(|it| {
                    (it.id, matches!(it.phase, Phase::Lost(_)) && returned != Some(it.id))
                }))
            });
        for (at, (id, is_lost)) in
            past.iter().enumerate().take(past.len() - usize::from(follow && !past.is_empty()))
        {
            let lease = self.reload(*id).await?;
            match if *is_lost || lease.record.token.is_none() {
                Ok(())
            } else {
                self.print_log(&lease, false, events).await
            } {
                Err(error) if at + 1 == past.len() || is_closed_pipe(&error) => return Err(error),
                Err(error) => tracing::warn!("the output of lease {id} cannot be read: {error:#}"),
                Ok(()) => {}
            }
        }
        if follow {
            journal.follow(self, print_leases(self, journal, events)).await?;
        }
        Ok(())
    }
}
