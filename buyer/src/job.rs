//! Takes a job from its spec to its end: the real [`JobEnv`](gpumart_jobs::JobEnv), in `env`.
//!
//! `prepare` reads and checks a spec, `search` turns it into demands, and `work` captures it. The
//! job then has a `header` and a `journal` in the ledger, and one process at a time drives it. For
//! each of its leases, `acquire` matches and pays, `feed` starts it, `supervise` runs it or its
//! `tasks`, and `conclude` saves the `outputs` and checks the receipt, or `tidy` clears up after
//! its loss. A job resumes from its `checkpoint`, or from an `earlier` lease's work folder. Any
//! process can `view` a job, `manage` it, or `attach` to it.
//!
//! A host fetches the job's remote `data` itself, and `locality` prefers one that has it. It sends
//! files to buckets for `write_back`, `bucket_outputs` and a `bucket_checkpoint`. `mounting` gives a job
//! its volumes, and `stopping` keeps a box in one. A `service` has many leases at once, by its
//! `service_plan`.

mod acquire;
mod attach;
mod bucket_checkpoint;
mod bucket_outputs;
mod checkpoint;
mod compare;
mod conclude;
mod data;
mod earlier;
mod env;
mod feed;
mod git;
mod header;
mod journal;
mod locality;
mod manage;
mod mounting;
mod output_filter;
mod outputs;
mod prepare;
mod preview;
mod search;
mod service;
mod service_plan;
mod service_view;
mod stopping;
mod supervise;
mod tasks;
mod tidy;
mod view;
mod work;
mod write_back;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    fs,
    future::pending,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use futures::FutureExt;
use gpumart_jobfile::FileNote;
use gpumart_jobs::{Entry, ErrorKind, JobState, drive};
use gpumart_market::Demand;
use gpumart_net::clock;
use gpumart_payments::{JobRow, write_private};
use gpumart_protocol::{LeaseId, Right};
use gpumart_storage::Access;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use self::{
    checkpoint::Checkpoint, header::Out, journal::COMMAND, prepare::INCLUDING, service::Service,
    work::Work,
};
pub use self::{
    compare::Trial,
    conclude::Finished,
    header::DEFAULT_OUT,
    manage::Extension,
    preview::Preview,
    service_view::{FailureView, ServiceView},
    view::{Detached, JobResult, JobView, TaskView},
};
pub(crate) use self::{
    conclude::FETCHED,
    journal::{ENGINE, Journal},
    manage::Target,
};
use crate::{
    buyer::Buyer,
    event::Events,
    files::{FileHistory, write_durably},
    handle::{Handle, Stopper},
    handoff,
    lock::Lock,
    ports::Ports,
    rent::Rented,
    session::Session,
    spec::{JobSpec, is_in_bucket},
};

/// The most jobs that a home has open on one network.
const MAX_OPEN_JOBS: usize = 1000;
/// After this long, a foreground job has the engine stand by, in case its command is killed.
const STANDBY_AFTER: Duration = Duration::from_secs(5);
const TIE_POLL: Duration = Duration::from_secs(1);
/// The file in a job's folder with the URL of `--notify`, which may hold a secret.
const NOTIFY: &str = "notify";
const HISTORY: &str = "outputs.json";

impl Buyer {
    /// Starts a job. Everything that can be known to fail is refused before anything is paid.
    pub fn submit(self: &Arc<Self>, spec: JobSpec) -> Handle<JobResult> {
        let buyer = self.clone();
        Handle::spawn(async move |events, stopper| {
            let mut work = prepare_work(spec, &buyer, &events, &stopper).await?;
            if work.plan().is_some() {
                return Box::pin(service::start(&buyer, work, events, stopper)).await;
            }
            let steps = work.steps.iter().map(|it| &it.resolved);
            let ports =
                work.spec.listen(steps).await.map_err(|why| ErrorKind::InvalidSpec.because(why))?;
            let (journal, lock) = draft(&buyer, &mut work).await?;
            let job =
                JobRun { ports, ..JobRun::submitted(&buyer, &work, journal, events, stopper)? };
            job.attend(lock).await
        })
    }

    /// Carries an open job on until nothing is left to do for it. The caller holds its `lock`.
    pub(crate) async fn carry_on(
        &self,
        id: &str,
        lock: Lock,
        events: Events,
    ) -> anyhow::Result<()> {
        let journal =
            Journal::find(self, id).await?.with_context(|| format!("there is no {id}"))?;
        let needs_work = journal
            .read(|job| job.rules.is_captured && job.service.is_none() && !job.is_finished());
        let work = needs_work.then(|| Work::load(&self.job_folder(id)?, self)).transpose();
        // Its leases are still served if its files cannot be read.
        let work = match work {
            Ok(work) => work,
            Err(error) => {
                journal.record(Entry::Barred { error: error.into() }).await.map(|()| None)?
            }
        };
        let job = JobRun::new(self, work.as_ref(), journal, events, Stopper::default())?;
        let serving = Box::pin(job.run_service()).map(Ok);
        let driving = async {
            tokio::select! {
                biased;
                never = job.cancel_when_untied() => never,
                driven = async { tokio::try_join!(drive(&job), serving) } => driven,
            }
        };
        job.journal.follow(self, driving).await?;
        job.close(lock).await
    }
}

async fn prepare_work(
    spec: JobSpec,
    buyer: &Buyer,
    events: &Events,
    stopper: &Stopper,
) -> anyhow::Result<Work> {
    let work = stopper.until_stopped(Work::prepare(spec, buyer, events)).await;
    let work = work.ok_or_else(|| ErrorKind::Stopped.because("interrupted before any payment"))?;
    let work = work.map_err(|why| ErrorKind::InvalidSpec.because(why))?;
    for step in &work.steps {
        let remarks =
            step.resolved.file.notes.iter().map(FileNote::row).chain(step.scan.remarks(INCLUDING));
        remarks.for_each(|(topic, text)| events.notice(topic, text));
    }
    buyer.network().members()?.map(|members| members.check_own(Right::Lease)).transpose()?;
    Ok(work)
}

/// Gives a job its id, and captures it if it may need its files later.
async fn draft(buyer: &Buyer, work: &mut Work) -> anyhow::Result<(Journal, Lock)> {
    let id = format!("job-{}", hex::encode(rand::random::<[u8; 6]>()));
    let name = work.name().or(work.plan().map(|_| format!("service-{}", &id[4..8])));
    let claim = match &name {
        Some(name) => Some(manage::claim_name(buyer, name).await?),
        None => None,
    };
    if let Some(name) = name.as_ref().filter(|_| work.spec.restarts.is_none()) {
        ensure!(
            !buyer.is_stopped(name)?,
            "a stopped box is named `{name}`\n  `gpumart start {name}` starts it, and `down` deletes it"
        );
    }
    let has_room = buyer.ledger.open_jobs().await?.len() < MAX_OPEN_JOBS;
    ensure!(
        has_room,
        "this home has {MAX_OPEN_JOBS} open jobs\n  one sweep can run many tasks: see --each"
    );
    if let Some(wanted) = &mut work.spec.resume {
        *wanted = buyer.find(wanted).await?.channel.lease().to_string();
    }
    let mut header = work.header()?;
    if header.rules.sweep.is_some() && work.spec.out.as_deref().is_some_and(is_in_bucket) {
        let parent = work.spec.out_parent.clone().unwrap_or(DEFAULT_OUT.into());
        header.logs = Some(std::path::absolute(parent.join(&id))?);
    }
    let lock = buyer.lock_job(&id, COMMAND)?.context("another process has this job")?;
    if header.rules.is_captured {
        let folder = buyer.job_folder(&id)?;
        buyer.clear_litter().await;
        work.capture(&first_capture(&folder, work))
            .inspect_err(|_| _ = fs::remove_dir_all(&folder))?;
    }
    let row = JobRow { id, name, submitted_at: clock::now(), header };
    Ok((Journal::draft(buyer, row, claim), lock))
}

/// The folder that a job is captured in when it is submitted.
fn first_capture(job_folder: &Path, work: &Work) -> PathBuf {
    work.plan().map_or(job_folder.into(), |_| service::version_folder(job_folder, 1))
}

/// How the process that drives a job stands to it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Role {
    /// It submitted the job, and follows it to its end.
    Attending,
    /// It submitted the job, and leaves it to the engine once that has started or is queued.
    Detaching,
    Unattended,
}

/// A job, in the process that drives it.
struct JobRun<'a> {
    buyer: &'a Buyer,
    journal: Journal,
    /// `None` if the job was not captured, and its command has gone. A service has one for each version.
    work: Option<&'a Work>,
    service: Option<Service>,
    role: Role,
    events: Events,
    stopper: Stopper,
    folder: PathBuf,
    out: Option<Out>,
    ports: Ports,
    /// The one demand that a trial is narrowed to.
    narrowed: Option<Demand>,
    checkpoint: Option<Checkpoint>,
    /// The outputs that the current step's earlier leases have left.
    history: RefCell<FileHistory>,
    /// The leases that this process has just opened, and has yet to serve.
    rented: RefCell<BTreeMap<LeaseId, Rented>>,
    /// The lease whose output is being printed, and how far that has come.
    printed: (Cell<Option<LeaseId>>, Cell<u64>),
    /// The lease whose outputs failed to be saved, and how often.
    unsaved: Cell<Option<(LeaseId, u32)>>,
    /// Cancelled once a detached job can be left to the engine.
    handover: CancellationToken,
}

impl<'a> JobRun<'a> {
    fn new(
        buyer: &'a Buyer,
        work: Option<&'a Work>,
        journal: Journal,
        events: Events,
        stopper: Stopper,
    ) -> anyhow::Result<Self> {
        let (id, mut checkpoint) = (journal.id(), None);
        let folder = buyer.job_folder(id)?;
        if let Some(work) = work.filter(|work| {
            work.spec.checkpoint_to.is_none() && work.steps.iter().any(|it| work.has_checkpoint(it))
        }) {
            let (part, store) = (
                work.spec.checkpoint.clone().and_then(|it| it.0),
                buyer.config.home.folder("buyer/checkpoints")?,
            );
            checkpoint = Some(Checkpoint::open(part, store, id, folder.join("checkpoint.json")));
        }
        let history =
            fs::read(folder.join(HISTORY)).ok().and_then(|it| serde_json::from_slice(&it).ok());
        Ok(Self {
            buyer,
            work,
            service: journal.header().rules.service.map(|_| Service::new()),
            role: Role::Unattended,
            events,
            stopper,
            folder,
            out: journal.header().out.clone(),
            ports: Ports::default(),
            narrowed: None,
            checkpoint,
            history: history.unwrap_or_default(),
            rented: RefCell::default(),
            printed: Default::default(),
            unsaved: Cell::default(),
            handover: CancellationToken::new(),
            journal,
        })
    }

    fn submitted(
        buyer: &'a Buyer,
        work: &'a Work,
        journal: Journal,
        events: Events,
        stopper: Stopper,
    ) -> anyhow::Result<Self> {
        let role = if work.spec.is_detached() { Role::Detaching } else { Role::Attending };
        Ok(Self {
            role,
            out: work.out(),
            ..Self::new(buyer, Some(work), journal, events, stopper)?
        })
    }

    /// Stores what another process would need, before the job enters the ledger.
    async fn store(&self) -> anyhow::Result<()> {
        self.stopper.commit();
        let Some(work) = self.work else { return Ok(()) };
        if self.journal.is_saved().await {
            return Ok(());
        }
        if self.journal.header().rules.is_captured {
            work.store(&first_capture(&self.folder, work))?;
        }
        if self.journal.header().rules.is_box {
            fs::create_dir_all(&self.folder)?;
            write_durably(&self.folder.join(stopping::SETTINGS), &work.settings())?;
        }
        self.store_access(work)?;
        if let Some(url) = work.spec.notify.as_ref().filter(|_| !self.folder.join(NOTIFY).exists())
        {
            fs::create_dir_all(&self.folder)?;
            write_private(&self.folder.join(NOTIFY), url.0.as_bytes())?;
        }
        Ok(())
    }

    fn store_access(&self, work: &Work) -> anyhow::Result<()> {
        if work.needs_access() {
            fs::create_dir_all(&self.folder)?;
            write_durably(&self.folder.join(data::ACCESS), &Access::from_env())?;
        }
        Ok(())
    }

    /// Drives the job for the process that submitted it, and leaves the rest to the engine.
    async fn attend(self, lock: Lock) -> anyhow::Result<JobResult> {
        let (buyer, journal) = (self.buyer, &self.journal);
        let stopping = async {
            self.stopper.stopped().await;
            // The lease must end even if the disk is full.
            if let Err(error) = journal.record(Entry::Cancelled).await {
                tracing::warn!("{error:#}");
            }
            pending().await
        };
        let handing_over = async {
            self.handover.cancelled().await;
            if self.stopper.is_stopped() {
                pending::<()>().await;
            }
        };
        let standing_by = async {
            let delay = if self.role == Role::Detaching { Duration::ZERO } else { STANDBY_AFTER };
            journal.until_saved().await;
            sleep(delay).await;
            if buyer.config.executable.is_some() {
                let _ = buyer.config.wake_engine().await;
            }
            pending().await
        };
        let tasks = view::TaskReport::new(journal, self.out.as_ref(), &self.events);
        let driving = async {
            tokio::select! {
                biased;
                () = handing_over => Ok(true),
                driven = drive(&self) => driven.map(|()| false),
                () = journal.until(|job| job.is_finished() && !job.must_notify(clock::now())) => Ok(false),
                never = tasks.keep_reporting() => never,
                never = stopping => never,
                never = self.cancel_when_untied() => never,
                never = standing_by => never,
            }
        };
        let driven = journal.follow(buyer, driving).await;
        tasks.report();
        let result = match driven {
            Ok(true) => self.detach().await.map(|it| JobResult::Detached(it.into())),
            Err(error) if !journal.read(|job| job.is_finished()) => Err(error),
            _ => view::result(buyer, journal, self.out.as_ref(), &self.events).await,
        };
        let (id, is_open) =
            (journal.id().to_owned(), journal.read(|job| !job.is_closed(clock::now())));
        if !is_open || !journal.is_saved().await {
            self.close(lock).await.unwrap_or_else(|error| tracing::warn!("{error:#}"));
            return result;
        }
        drop((self, lock));
        match &result {
            Ok(JobResult::Detached(_)) => {
                let stranded = format!("{id} is open, and nothing on this machine carries it on");
                buyer.config.await_engine(&buyer.ledger, &id).await.context(stranded)?;
            }
            _ => drop(buyer.config.wake_engine().await),
        }
        result
    }

    /// Cancels a job with a [tie](JobSpec::tie) once its owner has gone, however that came about.
    async fn cancel_when_untied<T>(&self) -> T {
        if let Some(tie) = &self.journal.header().tie {
            let cancel = |job: &JobState| (!job.is_stopping()).then_some(Entry::Cancelled);
            while Lock::holder(tie).is_some() || self.journal.record_with(cancel).await.is_err() {
                sleep(TIE_POLL).await;
            }
        }
        pending().await
    }

    async fn detach(&self) -> anyhow::Result<Detached> {
        let mut detached = view::detached(self.buyer, &self.journal, None).await?;
        let Some(work) = self.work else { return Ok(detached) };
        detached.ports.clone_from(&work.steps[0].resolved.file.ports);
        if let Some((file, id)) = work.spec.handoff.as_ref().zip(detached.lease) {
            let lease = self.buyer.reload(id).await?;
            handoff::export(&Session::new(self.buyer, &lease)?, &lease, file)?;
        }
        Ok(detached)
    }

    async fn close(&self, lock: Lock) -> anyhow::Result<()> {
        if self.journal.is_saved().await {
            self.buyer.ledger.close_job(self.journal.id(), clock::now()).await?;
        }
        let _ =
            (fs::remove_dir_all(&self.folder), fs::remove_file(self.folder.with_extension("lock")));
        drop(lock);
        Ok(())
    }
}
