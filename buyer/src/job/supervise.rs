//! Runs a paid lease until it ends: its payments, its output, and stopping it.

use std::{
    cell::{Cell, RefCell},
    future::pending,
    pin::pin,
    rc::Rc,
    time::Duration,
};

use anyhow::Context;
use futures::FutureExt;
use gpumart_jobs::{Entry, Error, ErrorKind, JobState};
use gpumart_net::{http::ApiError, node_client, payer};
use gpumart_payments::PaymentPlan;
use gpumart_protocol::{
    LeaseId, Sales, Signed, Terms, Usdc,
    api::{LeaseState, LeaseStatus},
};
use tokio::{sync::watch, time::sleep};
use tokio_util::sync::CancellationToken;

use super::{
    JobRun, Role,
    bucket_checkpoint::RENEW_EVERY,
    checkpoint::Checkpoint,
    work::{Step, Work},
};
use crate::{
    buyer::{Lease, RentalRecord},
    client::{RESTART_TIMEOUT, SHORT_TIMEOUT, has_code, retry, within},
    event::{Events, Stage},
    files::{Manifest, RemoteListing},
    lock::Lock,
    payer::{WalletEnv, reopen},
    ports::Mapping,
    rent::Rented,
    session::Session,
    spec::Mode,
    stdio::{self, is_closed_pipe},
    text::recall_notice,
};

/// After a stop, how long the rest of the output may delay the receipt.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
/// Prevents a busy loop if a provider answers a long poll at once.
pub(super) const PULL_PAUSE: Duration = Duration::from_millis(20);
const RECALL_CHECK_EVERY: Duration = Duration::from_secs(5);
const WATCH_EVERY: Duration = Duration::from_secs(2);
const WRITE_BACK_EVERY: Duration = Duration::from_secs(30);
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

/// One of a job's leases, while it is served.
pub(super) struct LeaseRun<'a> {
    pub(super) job: &'a JobRun<'a>,
    pub(super) session: Session<'a>,
    /// The lease as it was when its serving began.
    pub(super) lease: Lease,
    pub(super) terms: Signed<Terms>,
    pub(super) step: usize,
    /// The version that it runs, if it is a replica and that can be read.
    version: Option<Rc<Work>>,
    /// `None` unless this process has just opened it.
    pub(super) rented: Option<Rented>,
    _lock: Option<Lock>,
    /// A sweep's leases report nothing themselves.
    pub(super) events: Events,
    pub(super) state: watch::Sender<LeaseState>,
    /// Cancelled once its job has been started, and once its keepers have been asked.
    pub(super) is_fed: CancellationToken,
    /// The job has begun, though its input may stay open for as long as it runs.
    pub(super) has_begun: CancellationToken,
    pub(super) is_kept: CancellationToken,
    /// Whether a keeper found that it had ended already.
    pub(super) was_brief: Cell<bool>,
    /// The local error for which it was stopped.
    pub(super) fault: RefCell<Option<anyhow::Error>>,
    /// Its work folder before any task, and after the last.
    pub(super) baseline: RefCell<Option<Manifest>>,
    pub(super) listing: RefCell<Option<RemoteListing>>,
}

impl<'a> LeaseRun<'a> {
    /// `Err` in the result is what was signed for a lease that was never opened.
    pub(super) async fn connect(
        job: &'a JobRun<'a>,
        id: LeaseId,
    ) -> anyhow::Result<Result<Self, Usdc>> {
        let (buyer, rented) = (job.buyer, job.rented.borrow_mut().remove(&id));
        let kind = job.journal.read(|job| job.lease(id)?.replica);
        let (version, mut lock) = (kind.and_then(|it| job.version(it.version).ok()), None);
        while rented.is_none() && lock.is_none() {
            lock = buyer.lock_lease(id)?;
            if lock.is_none() {
                sleep(PULL_PAUSE * 10).await;
            }
        }
        let Some(lease) = &mut buyer.ledger.get::<RentalRecord>(id).await? else {
            return Ok(Err(Usdc::ZERO));
        };
        if lease.record.token.is_none() {
            let session = Session::find(buyer, lease).await?;
            // Unless it is still wanted, a payment is sent again only if it has been taken.
            let is_wanted = (job.work.is_some() || version.is_some())
                && !job.journal.read(JobState::is_stopping);
            let is_sent =
                is_wanted || session.holdings(&lease.channel).await?.locked() > Usdc::ZERO;
            if !is_sent || reopen(&session, lease).await.is_err() {
                return Ok(Err(lease.channel.signed()));
            }
            session.forget_request();
        }
        let session = match rented {
            Some(_) => Session::new(buyer, lease)?,
            None => Session::find(buyer, lease).await?,
        };
        let (is_sweep, step) = job
            .journal
            .read(|job| (job.rules.sweep.is_some(), job.lease(id).map_or(0, |it| it.step)));
        let (is_fed, has_begun, is_kept, was_brief, fault, baseline, listing) = Default::default();
        Ok(Ok(Self {
            job,
            session,
            terms: buyer.terms(lease)?,
            lease: lease.clone(),
            step,
            version,
            rented,
            _lock: lock,
            events: if is_sweep { Events::muted() } else { job.events.clone() },
            state: watch::Sender::new(LeaseState::Held),
            is_fed,
            has_begun,
            is_kept,
            was_brief,
            fault,
            baseline,
            listing,
        }))
    }

    pub(super) fn work(&self) -> Option<(&Work, &Step)> {
        self.version.as_deref().or(self.job.work).map(|work| (work, &work.steps[self.step]))
    }

    pub(super) async fn plan_snapshots(&self) -> anyhow::Result<()> {
        self.job.plan_snapshots(&self.session, self.lease.record.plan.is_kept).await
    }

    pub(super) fn checkpoint(&self) -> Option<&'a Checkpoint> {
        let (work, step) = self.work()?;
        self.job.checkpoint.as_ref().filter(|_| work.has_checkpoint(step))
    }

    /// An error means that the lease may not have ended.
    pub(super) async fn supervise(&self) -> anyhow::Result<()> {
        let id = self.session.id;
        let message =
            format!("lease {id} may still run and cost money; end it with `gpumart down {id}`");
        self.run().await.context(Error { kind: ErrorKind::LeaseLost, message })
    }

    async fn run(&self) -> anyhow::Result<()> {
        let (job, mut lease) = (self.job, self.lease.clone());
        let prints = job.role == Role::Attending && job.journal.header().rules.sweep.is_none();
        let mut output = pin!(self.print_output());
        let mut printed = (!prints).then_some(Ok(()));
        let printing = async {
            if !prints || printed.insert((&mut output).await).is_ok() {
                pending::<()>().await;
            }
        };
        let feeding = async {
            self.feed().await?;
            self.is_fed.cancel();
            if job.role == Role::Detaching {
                if self.lease.record.plan.is_kept {
                    self.is_kept.cancelled().await;
                }
                job.handover.cancel();
            }
            pending::<anyhow::Result<()>>().await
        };
        let mut ended = false;
        tokio::select! {
            // This order reports the start before any event that follows it.
            biased;
            Err(error) = feeding => {
                // A broken link is not the job's end: the upload goes on once it is back.
                if job.role == Role::Unattended && !self.answers().await {
                    return Err(error);
                }
                // Its host may take long to settle, as with a full disk.
                self.events.notice("failed", format!("{error:#}"));
                self.fault.replace(Some(error));
            }
            paid = self.pay(&mut lease) => {
                paid?;
                if job.role == Role::Detaching && !job.stopper.is_stopped() && !self.never_served().await? {
                    job.handover.cancel();
                    job.stopper.stopped().await;
                }
                ended = true;
            }
            () = printing => {}
            () = job.ports.serve(&self.session.client) => {}
            gone = self.guard() => return Err(gone),
            () = self.keep_writing_back() => {}
            () = Box::pin(self.watch_for_recall()) => {}
            () = Box::pin(self.until_unneeded()) => {}
            () = job.stopper.stopped() => {}
        }
        if !ended {
            let printing = async {
                if printed.is_none() {
                    printed = Some((&mut output).await);
                }
                pending().await
            };
            tokio::select! {
                stopped = self.stop(&mut lease) => stopped?,
                never = printing => never,
            }
        }
        self.state.send_replace(LeaseState::Ended);
        let given_up = job.stopper.stopped().then(|()| sleep(DRAIN_TIMEOUT));
        let printed = match printed {
            Some(printed) => printed,
            None => tokio::select! {
                printed = output => printed,
                () = given_up => Ok(()),
            },
        };
        if let Some(error) = printed.err().filter(|error| !is_closed_pipe(error)) {
            self.fault.borrow_mut().get_or_insert(error);
        }
        Ok(())
    }

    /// Pays until the lease has ended, by whatever plan the journal has for it.
    async fn pay(&self, lease: &mut Lease) -> anyhow::Result<()> {
        let (journal, id) = (&self.job.journal, self.session.id);
        let planned = |job: &JobState| job.lease(id).map(|it| it.plan);
        loop {
            let plan: PaymentPlan = journal.read(planned).context("the lease is not the job's")?;
            if std::mem::replace(&mut lease.record.plan, plan) != plan {
                self.session.buyer.store(lease).await?;
            }
            tokio::select! {
                biased;
                paid = payer::until_ended(&self.session, lease, |now| _ = self.state.send_replace(now)) => return paid,
                () = journal.until(|job| planned(job) != Some(plan)) => {}
            }
        }
    }

    /// Ends the lease, and pays for the time that its job takes to save its work.
    async fn stop(&self, lease: &mut Lease) -> anyhow::Result<()> {
        let _ = self.session.cancel();
        let grace_s = lease.record.plan.grace_s;
        let ending = async { retry(SHORT_TIMEOUT, || self.session.client.end()).await.map(drop) };
        let paying = async {
            if grace_s > 0 { payer::until_ended(&self.session, lease, drop).await } else { Ok(()) }
        };
        let notifying = async {
            sleep(WATCH_EVERY).await;
            if grace_s > 0 {
                let text = format!("the job has {grace_s} s to save its work");
                self.events.notice("stopping", text);
            }
            pending().await
        };
        tokio::select! {
            both = async { tokio::try_join!(ending, paying) } => both.map(drop),
            never = notifying => never,
        }
    }

    /// Writes the job's changes back to its buckets, and renews its checkpoint's URLs, for ever.
    async fn keep_writing_back(&self) {
        self.has_begun.cancelled().await;
        let every = self.work().map_or(WRITE_BACK_EVERY, |(work, _)| work.spec.checkpoint_every());
        let has_mounts = self.session.written_back().is_ok_and(|it| !it.is_empty());
        let has_checkpoint = self.job.journal.header().checkpoint_to.is_some();
        let write_back = async || self.session.write_back(&self.terms, false).await;
        tokio::join!(
            self.repeat(has_mounts.then_some(every.min(WRITE_BACK_EVERY)), write_back),
            self.repeat(has_checkpoint.then_some(every.min(RENEW_EVERY)), async || self
                .plan_snapshots()
                .await),
        );
    }

    /// Does something after each pause, if there is one, and reports a failure that lasts.
    async fn repeat(&self, pause: Option<Duration>, act: impl AsyncFn() -> anyhow::Result<()>) {
        let (Some(pause), mut failures) = (pause, 0) else { return pending().await };
        loop {
            sleep(pause).await;
            let done = act().await;
            failures = if done.is_ok() { 0 } else { failures + 1 };
            if let (Err(error), 2) = (done, failures) {
                self.job.events.notice("note", format!("{error:#}"));
            }
        }
    }

    /// Keeps recording when the host's owner plans to end the lease. It never returns.
    async fn watch_for_recall(&self) {
        let (lease, journal) = (self.session.id, &self.job.journal);
        let mut told = journal.read(|job| job.lease(lease)?.recalled_at);
        loop {
            sleep(RECALL_CHECK_EVERY).await;
            let status = within(SHORT_TIMEOUT, self.session.client.status(0, None)).await.ok();
            let news = status.filter(|it| it.state != LeaseState::Ended && it.ends_at != told);
            let Some(LeaseStatus { ends_at, .. }) = news else { continue };
            told = ends_at;
            let _ = journal.record(Entry::Recalled { lease, ends_at }).await;
            self.events.notice("notice", recall_notice(ends_at));
        }
    }

    /// Pulls checkpoints periodically. Returns only once the provider has been silent too long.
    async fn guard(&self) -> anyhow::Error {
        let Some(patience) = self.job.journal.header().patience_s.map(Duration::from_secs) else {
            return pending().await;
        };
        let client = &self.session.client;
        let pull = async {
            let Some((checkpoint, (work, _))) = self.checkpoint().zip(self.work()) else {
                return pending().await;
            };
            let every = work.spec.checkpoint_every();
            // Until the upload is done, the work folder has no state to save.
            while self.session.sent().is_none() {
                sleep(PULL_PAUSE.max(every / 10)).await;
            }
            // A process that takes a job over may have slept through many pulls.
            let (mut pause, mut failures) =
                (if self.rented.is_some() { every } else { every / 10 }, 0);
            loop {
                sleep(pause).await;
                let pulled = checkpoint.pull(&self.session, &self.terms.limits, None).await;
                (pause, failures) = match &pulled {
                    Ok(()) => (every, 0),
                    Err(_) => (every / 2, failures + 1),
                };
                // One failure is normal, since a pull can overlap with a save.
                if let (Err(error), 2) = (pulled, failures) {
                    tracing::warn!("the checkpoint was not fetched: {error:#}");
                }
            }
        };
        let watch = async {
            let mut is_reported = false;
            loop {
                match within(patience, retry(patience, || client.status(0, None))).await {
                    Ok(status) if status.preempted && !is_reported => {
                        is_reported = true;
                        let why = format!("pre-empted: the job has {} s to save", Sales::NOTICE_S);
                        self.events.notice("notice", why);
                        self.note_preemption().await;
                    }
                    Ok(_) => sleep(WATCH_EVERY).await,
                    Err(error) => return error,
                }
            }
        };
        tokio::select! {
            never = pull => never,
            gone = watch => gone,
        }
    }

    pub(super) async fn answers(&self) -> bool {
        within(SHORT_TIMEOUT, retry(SHORT_TIMEOUT, || self.session.client.status(0, None)))
            .await
            .is_ok()
    }

    /// Whether the provider is silent while the nodes answer, which rules out a local network fault.
    /// One that has shut this buyer out, as after a revocation, is as good as gone.
    pub(super) async fn is_gone(&self) -> bool {
        let status = within(PROBE_TIMEOUT, self.session.client.status(0, None)).await;
        let is_shut_out = |it: &ApiError| matches!(it.status.as_u16(), 401 | 403);
        if let Some(error) = status.err().filter(|it| it.downcast_ref().is_some_and(is_shut_out)) {
            if has_code(&error, "membership_revoked") {
                let _ = self.job.journal.record(Entry::Failed { error: error.into() }).await;
            }
            return true;
        }
        let nodes = || {
            within(
                PROBE_TIMEOUT,
                node_client::provider(&self.session.buyer.market.peer, self.terms.signer()),
            )
        };
        // The link may come or go meanwhile, as when a machine wakes, so the nodes are asked twice.
        nodes().await.is_ok() && !self.answers().await && nodes().await.is_ok()
    }

    /// Whether a container, waiting lease or verified lease ended before its job ran.
    async fn never_served(&self) -> anyhow::Result<bool> {
        let is_verified = self.job.work.is_some_and(|it| it.spec.verify.is_some());
        let was_waiting = self.rented.as_ref().is_some_and(|it| it.was_waiting);
        if self.lease.record.image.is_none() && !is_verified && !was_waiting {
            return Ok(false);
        }
        Ok(self.job.journal.header().rules.is_box || self.status(0, None).await?.seconds == 0)
    }

    pub(super) async fn status(
        &self,
        wait_s: u64,
        past: Option<LeaseState>,
    ) -> anyhow::Result<LeaseStatus> {
        retry(RESTART_TIMEOUT, || self.session.client.status(wait_s, past)).await
    }

    async fn print_output(&self) -> anyhow::Result<()> {
        let (job, mut state) = (self.job, self.state.subscribe());
        let has_ended =
            *state.wait_for(|state| *state >= LeaseState::Running).await? == LeaseState::Ended;
        let (lease, offset) = &job.printed;
        if lease.replace(Some(self.session.id)) != Some(self.session.id) {
            offset.set(0);
        }
        if !(has_ended && self.never_served().await?) {
            let devices = Vec::from_iter(self.terms.devices.iter().map(|it| &**it));
            self.events.begin(Stage::Running, format!("on {}", devices.join(", ")));
            for Mapping { local, port } in job.ports.mappings() {
                self.events.notice("port", format!("{local} leads to port {port}"));
            }
        }
        let print = async |frame| match job.work.is_some_and(|it| it.spec.mode == Mode::Trial) {
            true => Ok(()),
            false => self.events.output(frame).await,
        };
        stdio::read_log(&self.session.client, offset, true, RESTART_TIMEOUT, print).await
    }
}
