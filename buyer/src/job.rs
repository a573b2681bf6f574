//! Takes a job from its spec to its receipt.
//!
//! `prepare` reads and checks it locally, and `search` turns it into demands. Then, for each of its
//! leases, `acquire` matches and pays, `supervise` runs the lease, and `conclude` saves the
//! `outputs` and checks the receipt. `resume` decides whether the job continues elsewhere, from its
//! `checkpoint`. `earlier` takes over the work folder of an ended lease.

mod acquire;
mod checkpoint;
mod compare;
mod conclude;
mod earlier;
mod outputs;
mod prepare;
mod preview;
mod resume;
mod search;
mod supervise;

use std::{
    cell::Cell, collections::BTreeMap, future::pending, path::PathBuf, sync::Arc, time::Duration,
};

use anyhow::bail;
use gpumart_protocol::{Usdc, WorkPath};
use serde_json::json;

use self::{
    checkpoint::Checkpoint, conclude::default_out, earlier::ResumeSource, prepare::ResolvedJob,
    resume::PastLeases, search::OfferSearch, supervise::LeaseEnd,
};
pub use self::{
    compare::Trial,
    conclude::{DEFAULT_OUT, Finished},
    preview::Preview,
};
use crate::{
    background::{self, Detached, PayerLock},
    budget::Budget,
    buyer::Buyer,
    client::RESTART_TIMEOUT,
    error::ErrorKind,
    event::{Event, Events},
    files::{EarlierOutput, FileHistory, Scan},
    handle::{Handle, Stopper},
    handoff,
    ports::Ports,
    rent::{LeaseRequest, Rented},
    session::Session,
    spec::JobSpec,
    stdio,
};

/// The outcome of a submitted job.
#[derive(Debug)]
pub enum JobResult {
    /// Its last lease is settled.
    Finished(Box<Finished>),
    /// It has started, and is paid for in the background.
    Detached(Detached),
}

impl Buyer {
    /// Starts a job. Everything that can be known to fail is refused before anything is paid.
    pub fn submit(self: &Arc<Self>, spec: JobSpec) -> Handle<JobResult> {
        let buyer = self.clone();
        Handle::spawn(async move |events, stopper| {
            let mut job = JobRun::new(&spec, &buyer, events, stopper).await?;
            job.run_to_end().await.inspect_err(|_| job.report_giving_up())
        })
    }

    /// Follows a lease to its end, and saves its files in `out`. Dropping the handle does not end
    /// the lease. Unless it has a payer already, a background process pays for it, or with no
    /// [executable](crate::Config::executable), this operation does for as long as it runs.
    pub fn attach(self: &Arc<Self>, lease: String, out: Option<PathBuf>) -> Handle<Finished> {
        let buyer = self.clone();
        Handle::spawn(async move |events, stopper| {
            let (lease, session) = buyer.connect(&lease).await?;
            let mut lock = None;
            if buyer.config.executable.is_some() {
                background::keep_paying(&buyer, &lease)?;
            } else if lease.record.receipt.is_none() {
                lock = PayerLock::take(&buyer, session.id)?;
            }
            let paying = async {
                if lock.is_some()
                    && let Err(error) = buyer.pay(session.id).await
                {
                    events.send(Event::Fault { error });
                }
                pending::<()>().await;
            };
            let print = async |frame| events.output(frame).await;
            tokio::select! {
                read = stdio::read_log(&session.client, true, RESTART_TIMEOUT, print) => read?,
                () = paying => {}
                () = stopper.stopped() => bail!(ErrorKind::Stopped.because("the lease runs on")),
            }
            let terms = buyer.terms(&lease)?;
            let out = out.unwrap_or_else(|| default_out(&session));
            session.conclude(&terms, &out, FileHistory::default(), &events).await
        })
    }
}

struct JobRun<'a> {
    spec: &'a JobSpec,
    buyer: &'a Buyer,
    events: Events,
    stopper: Stopper,
    resolved: ResolvedJob,
    search: OfferSearch,
    scan: Scan,
    request: LeaseRequest,
    ports: Ports,
    budget: Budget,
    wait: Option<Duration>,
    /// Only a job that can resume on another lease has a checkpoint.
    checkpoint: Option<Checkpoint>,
    /// Whether any of this process's standard input has gone to a lease.
    has_piped: Cell<bool>,
    /// The lease whose work folder is to be taken over, and whose host must therefore be rented.
    earlier: Option<ResumeSource>,
    earlier_outputs: BTreeMap<WorkPath, EarlierOutput>,
    past: PastLeases,
    /// The wallet's balance before the newest lease.
    free: Usdc,
}

impl JobRun<'_> {
    async fn run_to_end(&mut self) -> anyhow::Result<JobResult> {
        let (mut out, mut unstarted) = (self.spec.out.clone(), None::<Finished>);
        let last = loop {
            let rented = match (self.acquire().await, unstarted.take()) {
                (Ok(rented), last) => {
                    self.past.leases.extend(last.map(|last| json!(last.document)));
                    rented
                }
                (Err(why), None) => return Err(why),
                (Err(why), Some(last)) => {
                    self.events.say(format!("No other host can take the job: {why:#}"));
                    break last;
                }
            };
            let session = Session::new(self.buyer, &rented.lease)?;
            // The outputs of all of a job's leases go to one folder.
            let out = out.get_or_insert_with(|| default_out(&session));
            match self.supervise(&session, &rented).await {
                Ok(LeaseEnd::Detached) => {
                    return self.detach(&session, rented).await.map(JobResult::Detached);
                }
                Ok(LeaseEnd::Ended(fault)) => {
                    let (terms, history) = (&rented.terms, self.history());
                    let mut ended = session.conclude(terms, out, history, &self.events).await?;
                    if fault.is_none() && self.tries_another_host(&rented, &ended) {
                        unstarted = Some(ended);
                    } else if !self.resumes_after(&session, &rented, &mut ended, out).await? {
                        break ended.with(fault, &self.events);
                    }
                }
                Err(fault) => self.abandon(&session, &rented, fault).await?,
            }
        };
        Ok(JobResult::Finished(self.close(last).into()))
    }

    async fn detach(&self, session: &Session<'_>, rented: Rented) -> anyhow::Result<Detached> {
        let lease = self.buyer.reload(session.id).await?;
        rented.lock.release()?;
        let detached = background::keep_paying(self.buyer, &lease)?;
        if let Some(file) = &self.spec.handoff {
            handoff::export(session, &lease, file)?;
        }
        Ok(Detached { ports: self.resolved.file.ports.clone(), ..detached })
    }
}
