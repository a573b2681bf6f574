//! `gpumart run` and `gpumart rent`: a lease's stages from the match to the receipt.

mod attend;
mod checkpoint;
mod compare;
mod dry;
mod earlier;
mod env_file;
mod errand;
mod flags;
mod prepare;
mod resume;
mod search;

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
};

use clap::Args;

pub use self::compare::Compare;
use self::{attend::Attended, errand::Errand, flags::Flags, prepare::Reading, resume::Trail};
use super::{
    Context,
    conclude::{DEFAULT_OUT, Finished, announce_detached, conclude},
    handoff,
};
use crate::{
    background,
    buyer::Buyer,
    ports::{Mapping, Ports},
    rent::Rented,
    session::Session,
    terminal::{facts, note},
};

/// Rent hardware, run a container or a WASI program on it, and settle
#[derive(Debug, Args)]
#[command(
    after_help = "Examples:\n  gpumart run --gpu H100 --image pytorch/pytorch:2.9.1-cuda12.8-cudnn9-runtime -- python train.py\n  gpumart run task.yaml --budget 50 -d"
)]
pub struct Run {
    /// Save the files that the job writes here, beside any of yours that differ [default: gpumart-out/LEASE]
    #[arg(long, value_name = "DIR", conflicts_with = "handoff")]
    out: Option<PathBuf>,
    /// The job's standard input [default: yours, if it is a pipe or a file]
    #[arg(long, value_name = "FILE")]
    stdin: Option<PathBuf>,
    /// Return once the job has started, and keep paying in the background
    #[arg(short, long, conflicts_with = "out")]
    detach: bool,
    /// Make a port of the container yours while it runs
    #[arg(short, long, value_name = "[LOCAL:]PORT", conflicts_with_all = ["detach", "handoff"])]
    port: Vec<Mapping>,
    #[command(flatten)]
    flags: Flags,
    #[arg(skip)]
    is_box: bool,
    /// For `compare`, which wants no input, no output and no files.
    #[arg(skip)]
    is_trial: bool,
}

/// Rent a container to work in, with exec, ssh, cp and forward, until `down`
#[derive(Debug, Args)]
#[command(mut_arg("file", |file| file.value_name("JOB.yaml").help("A job file to run first")))]
#[command(mut_arg("args", |args| args.help("A command to run first")))]
#[command(after_help = "Example:\n  gpumart rent --gpu H100 --name box --idle 30m")]
pub struct Rent {
    #[command(flatten)]
    flags: Flags,
}

impl From<Rent> for Run {
    fn from(Rent { flags }: Rent) -> Self {
        Self {
            out: None,
            stdin: None,
            detach: true,
            port: Vec::new(),
            flags,
            is_box: true,
            is_trial: false,
        }
    }
}

impl Run {
    /// Whether it is to be [shown](Self::show), and not run.
    pub fn is_dry(&self) -> bool {
        self.flags.dry_run
    }

    /// Runs the command, and gives its exit code.
    pub async fn run(self, context: &Context) -> anyhow::Result<u8> {
        match self.finish(context).await? {
            Some(finished) => finished.print(context),
            None => Ok(0),
        }
    }

    fn is_detached(&self) -> bool {
        self.detach || self.flags.handoff.is_some()
    }

    /// Whether the job goes back to the market if its lease is cut short.
    fn goes_back(&self, reading: &Reading) -> bool {
        let has_state = reading.may_be_spot || self.flags.market.checkpoint.is_some();
        has_state && !self.is_detached() && !self.is_trial
    }

    /// A pipe or a file is the job's input. A terminal is not, so that a run can go to the background.
    fn has_input(&self) -> bool {
        self.stdin.is_some() || !(self.is_detached() || self.is_trial || io::stdin().is_terminal())
    }

    /// Runs the job, with its stages and its receipt on standard error. A detached run has no
    /// receipt yet.
    pub async fn finish(&self, context: &Context) -> anyhow::Result<Option<Finished>> {
        let prepared = self.prepare(context).await?;
        let buyer = Buyer::open(&context.home, &context.network).await?;
        let mut errand = Errand::new(self, &buyer, prepared).await?;
        let mut trail = Trail::default();
        let finished = self.see_through(context, &mut errand, &mut trail).await;
        match finished {
            Ok(last) => Ok(last.map(|last| trail.close(last))),
            Err(error) => {
                trail.report(context, errand.checkpoint.as_ref());
                Err(error)
            }
        }
    }

    async fn see_through(
        &self,
        context: &Context,
        errand: &mut Errand<'_>,
        trail: &mut Trail,
    ) -> anyhow::Result<Option<Finished>> {
        let (mut out, mut unstarted) = (self.out.clone(), None);
        loop {
            let rented = match (errand.acquire().await, unstarted.take()) {
                (Ok(rented), last) => {
                    last.map(|last| trail.pass(&last)).transpose()?;
                    rented
                }
                (Err(why), None) => return Err(why),
                (Err(why), last) => {
                    errand.stages.end();
                    note(&format!("No other host can take the job: {why:#}"));
                    return Ok(last);
                }
            };
            let session = Session::new(errand.buyer, &rented.lease)?;
            // The outputs of all of a job's leases go to one folder.
            let out = out.get_or_insert_with(|| format!("{DEFAULT_OUT}/{}", session.id).into());
            match errand.attend(&session, &rented, context.json).await {
                Ok(Attended::Detached) => {
                    return self.detach(context, errand, &session, rented).await.map(|()| None);
                }
                Ok(Attended::Ended(fault)) => {
                    let mut ending = conclude(
                        &session,
                        &rented.terms,
                        (Some(out), &errand.history()),
                        &errand.stages,
                    )
                    .await?;
                    if fault.is_none() && errand.tries_another_host(&rented, &ending) {
                        unstarted = Some(ending);
                    } else if !errand
                        .resumes_after((&session, &rented), (&mut ending, out), trail)
                        .await?
                    {
                        return Ok(Some(ending.with(fault, errand.interrupted())));
                    }
                }
                Err(fault) => errand.abandon((&session, &rented), fault, trail).await?,
            }
        }
    }

    /// Leaves the payments to the background, and says how to reach the lease.
    async fn detach(
        &self,
        context: &Context,
        errand: &Errand<'_>,
        session: &Session<'_>,
        rented: Rented,
    ) -> anyhow::Result<()> {
        let Errand { buyer, reading, wish, stages, .. } = errand;
        stages.end();
        let lease = buyer.reload(session.id).await?;
        drop(rented);
        background::keep_paying(context, buyer, session.id)?;
        if let Some(file) = &self.flags.handoff {
            handoff::export(session, &lease, file)?;
        }
        let name = wish.name.as_ref().map_or(session.id.to_string(), |name| {
            shlex::try_quote(name).unwrap_or_default().into()
        });
        let mut hints = Vec::from_iter(
            reading
                .file
                .ports
                .iter()
                .map(|port| ("port", format!("gpumart forward {name} {port}"))),
        );
        if self.is_box {
            hints.extend([
                ("shell", format!("gpumart ssh {name}")),
                ("files", format!("gpumart cp FILE {name}:")),
                ("end it", format!("gpumart down {name}")),
            ]);
        }
        hints.into_iter().for_each(|hint| note(&facts([hint])));
        announce_detached(context, &lease)
    }

    /// A job file's ports take their own numbers here, or else any that are free.
    async fn listen(&self, reading: &Reading) -> anyhow::Result<Ports> {
        let mut ports = Ports::default();
        for mapping in &self.port {
            ports.listen(*mapping).await?;
        }
        let is_left = |port: &&u16| {
            !self.is_detached() && !self.is_trial && self.port.iter().all(|it| it.port != **port)
        };
        for &port in reading.file.ports.iter().filter(is_left) {
            if ports.listen(Mapping::on_loopback(port, port)).await.is_err() {
                ports.listen(Mapping::on_loopback(0, port)).await?;
            }
        }
        Ok(ports)
    }
}
