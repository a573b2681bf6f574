//! Runs a paid lease until it ends: uploads, input, output, payments, and stopping it.

use std::{future::pending, pin::pin, time::Duration};

use anyhow::{Context, ensure};
use axum::{body::Bytes, http::Method};
use futures::FutureExt;
use gpumart_attest::challenge::Inconclusive;
use gpumart_net::clock::format_time;
use gpumart_protocol::{
    Sales,
    api::{LeaseState, LeaseStatus},
};
use tokio::{fs::File, sync::watch, time::sleep};
use tokio_util::io::InspectReader;

use super::{JobRun, earlier::ResumeSource};
use crate::{
    buyer::Lease,
    client::{RESTART_TIMEOUT, SHORT_TIMEOUT, retry, within},
    error::{Error, ErrorKind},
    event::Stage,
    examine::examine,
    files::{Manifest, Remote},
    payer,
    ports::Mapping,
    rent::Rented,
    reputation,
    session::Session,
    spec::{Input, Mode},
    stdio::{self, is_closed_pipe},
    text::{amount, show_finding},
};

/// After a stop, how long the rest of the output may delay the receipt.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
/// Prevents a busy loop if a provider answers a long poll at once.
const PULL_PAUSE: Duration = Duration::from_millis(20);
const WATCH_EVERY: Duration = Duration::from_secs(2);

pub(super) enum LeaseEnd {
    /// The job has started, and needs nothing more from the buyer but payments.
    Detached,
    /// Holds the local error, if the lease was stopped because of one.
    Ended(Option<anyhow::Error>),
}

impl JobRun<'_> {
    /// An error means that the lease may not have ended.
    pub(super) async fn supervise(
        &mut self,
        session: &Session<'_>,
        rented: &Rented,
    ) -> anyhow::Result<LeaseEnd> {
        let (earlier, id) = (self.earlier.take(), session.id);
        let message =
            format!("lease {id} may still run and cost money; end it with `gpumart down {id}`");
        let lease = LeaseRun { job: self, session, rented, earlier };
        lease.run().await.context(Error { kind: ErrorKind::LeaseLost, message })
    }
}

struct LeaseRun<'a> {
    job: &'a JobRun<'a>,
    session: &'a Session<'a>,
    rented: &'a Rented,
    earlier: Option<ResumeSource>,
}

impl LeaseRun<'_> {
    async fn run(&self) -> anyhow::Result<LeaseEnd> {
        let (state, mut lease) = (watch::Sender::new(LeaseState::Held), self.rented.lease.clone());
        let is_detached = self.job.spec.is_detached();
        let mut output = pin!(self.print_output(state.subscribe()));
        let mut printed = is_detached.then_some(Ok(()));
        let printing = async {
            if is_detached || printed.insert((&mut output).await).is_ok() {
                pending::<()>().await;
            }
        };
        let feeding = async {
            self.feed().await?;
            if is_detached { Ok(()) } else { pending().await }
        };
        let report = |now| _ = state.send_replace(now);
        let (mut ended, mut fault) = (false, None);
        tokio::select! {
            // This order reports the start before any event that follows it.
            biased;
            fed = feeding => match fed {
                Ok(()) => return Ok(LeaseEnd::Detached),
                Err(error) => fault = Some(error),
            },
            paid = payer::until_ended(self.session, &mut lease, report) => {
                paid?;
                if is_detached && !self.never_served().await? {
                    return Ok(LeaseEnd::Detached);
                }
                ended = true;
            }
            () = printing => {}
            () = self.job.ports.serve(&self.session.client) => {}
            gone = self.guard() => return Err(gone),
            () = self.job.stopper.stopped() => {}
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
        state.send_replace(LeaseState::Ended);
        let given_up = self.job.stopper.stopped().then(|()| sleep(DRAIN_TIMEOUT));
        let printed = match printed {
            Some(printed) => printed,
            None => tokio::select! {
                printed = output => printed,
                () = given_up => Ok(()),
            },
        };
        Ok(LeaseEnd::Ended(fault.or(printed.err().filter(|error| !is_closed_pipe(error)))))
    }

    /// Ends the lease, and pays for the time that its job takes to save its work.
    async fn stop(&self, lease: &mut Lease) -> anyhow::Result<()> {
        let _ = self.session.cancel();
        let grace_s = lease.record.plan.grace_s;
        let ending = async { retry(SHORT_TIMEOUT, || self.session.client.end()).await.map(drop) };
        let paying = async {
            if grace_s > 0 { payer::until_ended(self.session, lease, drop).await } else { Ok(()) }
        };
        let notifying = async {
            sleep(WATCH_EVERY).await;
            if grace_s > 0 {
                let text = format!("the job has {grace_s} s to save its work");
                self.job.events.notice("stopping", text);
            }
            pending().await
        };
        tokio::select! {
            both = async { tokio::try_join!(ending, paying) } => both.map(drop),
            never = notifying => never,
        }
    }

    /// Pulls checkpoints periodically. Returns only once the provider has been silent too long.
    async fn guard(&self) -> anyhow::Error {
        let Some(checkpoint) = &self.job.checkpoint else { return pending().await };
        let (spec, client) = (self.job.spec, &self.session.client);
        let pull = async {
            // Until the upload is done, the work folder has no state to save.
            while self.session.sent().is_none() {
                sleep(PULL_PAUSE.max(spec.checkpoint_every() / 10)).await;
            }
            let (mut pause, mut failures) = (spec.checkpoint_every(), 0);
            loop {
                sleep(pause).await;
                let pulled = checkpoint.pull(client, &self.rented.terms.limits, None).await;
                (pause, failures) = match &pulled {
                    Ok(()) => (spec.checkpoint_every(), 0),
                    Err(_) => (spec.checkpoint_every() / 2, failures + 1),
                };
                // One failure is normal, since a pull can overlap with a save.
                if let (Err(error), 2) = (pulled, failures) {
                    tracing::warn!("the checkpoint was not fetched: {error:#}");
                }
            }
        };
        let watch = async {
            let (patience, mut is_reported) = (spec.patience(), false);
            loop {
                match within(patience, retry(patience, || client.status(0, None))).await {
                    Ok(status) if status.preempted && !is_reported => {
                        is_reported = true;
                        let why = format!("pre-empted: the job has {} s to save", Sales::NOTICE_S);
                        self.job.events.notice("notice", why);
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

    /// Whether a container, waiting lease or verified lease ended before its job ran.
    async fn never_served(&self) -> anyhow::Result<bool> {
        let JobRun { request, spec, .. } = self.job;
        if request.job.image.is_none() && spec.verify.is_none() && !self.rented.was_waiting {
            return Ok(false);
        }
        Ok(spec.mode == Mode::Box || self.status(0, None).await?.seconds == 0)
    }

    async fn status(&self, wait_s: u64, past: Option<LeaseState>) -> anyhow::Result<LeaseStatus> {
        retry(RESTART_TIMEOUT, || self.session.client.status(wait_s, past)).await
    }

    /// Fills the work folder, starts the job, and sends it its input.
    async fn feed(&self) -> anyhow::Result<()> {
        let JobRun { spec, request, resolved, has_piped, .. } = self.job;
        let (client, id) = (&self.session.client, self.session.id);
        let is_held = request.upload_bytes.is_some();
        if spec.verify.is_some() {
            let unverified = "the hardware is not verified, and no file or secret was sent";
            self.verify().await.context(unverified)?;
        }
        if let Some(secrets) = &resolved.withheld {
            let body = Bytes::from(serde_json::to_vec(secrets)?);
            retry(RESTART_TIMEOUT, || client.call(Method::PUT, "/secrets", body.clone())).await?;
        }
        let uploaded = if is_held { self.fill().await? } else { Manifest::new() };
        self.session.save_uploaded(&uploaded, resolved.workdir.as_deref())?;
        let record = &self.rented.lease.record;
        let work = record.image.as_ref().map_or("compiling".into(), |it| format!("pulling {it}"));
        let work = match record.plan.starts_at {
            Some(at) => format!("reserved from {}", format_time(at)),
            None if self.rented.was_waiting => format!("a spot job gives way, and then {work}"),
            None => work,
        };
        self.job.events.begin(Stage::Starting, format!("lease {id}: {work}"));
        if is_held {
            retry(RESTART_TIMEOUT, || client.start()).await?;
        }
        let pulls_now = request.job.image.is_some() && record.plan.starts_at.is_none();
        if pulls_now && self.follow_pull().await? == LeaseState::Ended {
            pending::<()>().await;
        }
        match &spec.stdin {
            Input::File(file) => stdio::send_input(client, File::open(file).await?).await,
            Input::Inherit => {
                let note = |read: &[u8]| has_piped.set(has_piped.get() || !read.is_empty());
                stdio::send_input(client, InspectReader::new(tokio::io::stdin(), note)).await
            }
            Input::None => Ok(()),
        }
    }

    async fn verify(&self) -> anyhow::Result<()> {
        self.job.events.begin(Stage::Checking, "reports, arithmetic and memory");
        let lease = [(self.rented, &self.session.client)];
        let findings = examine(&lease, self.session.buyer.network()).await;
        if findings.as_ref().is_err_and(|error| !error.is::<Inconclusive>()) {
            reputation::note_failure(&self.session.buyer.config.home, self.session.id);
        }
        let least = self.job.spec.selection.evidence.max(self.job.spec.verify);
        for finding in findings? {
            let asked = least.unwrap_or(finding.level);
            ensure!(finding.level >= asked, "it is {}, and not {asked}", finding.level);
            self.job.events.begin(Stage::Verified, show_finding(&finding));
        }
        Ok(())
    }

    /// Fills the work folder, and returns the entries that are not the job's own outputs.
    async fn fill(&self) -> anyhow::Result<Manifest> {
        let JobRun { scan, checkpoint, resolved, events, .. } = self.job;
        let (client, mut uploads) = (&self.session.client, scan.uploads.clone());
        let carried = checkpoint.as_ref().map(|it| it.add_to(&mut uploads)).unwrap_or_default();
        let mut present = Manifest::new();
        if let Some(earlier) = &self.earlier {
            let workdir = resolved.workdir.as_deref();
            present = earlier.take_over(client, &mut uploads, workdir, events).await?;
        }
        let mut sent = Manifest::new();
        if !uploads.is_empty() {
            let bytes = uploads.iter().map(|it| it.entry.bytes).sum();
            let files = uploads.iter().filter(|it| it.entry.kind.is_file()).count();
            let what = match carried.is_empty() {
                true => scan.describe(),
                false => format!("{}, with the checkpoint", amount(files, bytes)),
            };
            let bar = events.begin_transfer(Stage::Uploading, what, bytes);
            sent = Remote::of(client).upload(&uploads, &present, &bar).await?;
        }
        sent.retain(|path, _| !carried.contains(path));
        checkpoint.as_ref().inspect(|it| it.base.borrow_mut().extend(sent.clone()));
        if let Some(earlier) = &self.earlier {
            let left = present.values().filter(|it| !sent.contains_key(&it.path));
            let copied = left.filter_map(|it| Some((it, earlier.source_of(&it.path)?)));
            self.session.save_copied(copied)?;
        }
        present.extend(sent);
        Ok(present)
    }

    async fn follow_pull(&self) -> anyhow::Result<LeaseState> {
        loop {
            let LeaseStatus { state, pull, .. } =
                self.status(1, Some(LeaseState::Starting)).await?;
            if state > LeaseState::Starting {
                return Ok(state);
            }
            if let Some(pull) = pull.filter(|pull| pull.total_bytes > 0) {
                self.job.events.progress(pull.bytes, pull.total_bytes);
            }
            sleep(PULL_PAUSE).await;
        }
    }

    async fn print_output(&self, mut state: watch::Receiver<LeaseState>) -> anyhow::Result<()> {
        let has_ended =
            *state.wait_for(|state| *state >= LeaseState::Running).await? == LeaseState::Ended;
        if !(has_ended && self.never_served().await?) {
            let devices = Vec::from_iter(self.rented.terms.devices.iter().map(|it| &**it));
            self.job.events.begin(Stage::Running, format!("on {}", devices.join(", ")));

            for Mapping { local, port } in self.job.ports.mappings() {
                self.job.events.notice("port", format!("{local} leads to port {port}"));
            }
        }
        let print = async |frame| match self.job.spec.mode == Mode::Trial {
            true => Ok(()),
            false => self.job.events.output(frame).await,
        };
        stdio::read_log(&self.session.client, true, RESTART_TIMEOUT, print).await
    }
}
