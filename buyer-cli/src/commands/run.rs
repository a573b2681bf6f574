//! `gpumart run` and `gpumart rent`.

mod env_file;
mod flags;

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
};

use clap::Args;
use gpumart_buyer::{
    Axis, Buyer, Detached, Finished, Input, JobResult, JobSpec, JobStatus, JobView, Mapping, Mode,
    Preview, is_closed_pipe,
};
use gpumart_net::Home;
use gpumart_protocol::{EndReason, Hidden, LeaseId};

pub(super) use self::flags::JobFlags;
use super::follow::follow_paid;
use crate::{
    context::Context,
    terminal::{fields, hint, note, print, print_json, show_job},
};

/// The exit code of `run` when gpumart, and not the job, has failed.
pub const FAILURE_EXIT_CODE: u8 = 125;
/// The exit code of `timeout(1)`.
const TIME_LIMIT_EXIT_CODE: u8 = 124;
/// A shell's exit codes for a process killed by `SIGKILL` and `SIGTERM`.
const KILLED_EXIT_CODE: u8 = 137;
const STOPPED_EXIT_CODE: u8 = 143;

/// Rent hardware, run a container or a WASI program on it, and settle
#[derive(Debug, Args)]
#[command(
    after_help = "Examples:\n  gpumart run --gpu H100 --image pytorch/pytorch:2.9.1-cuda12.8-cudnn9-runtime -- python train.py\n  gpumart run task.yaml --budget 50 -d --out results\n  gpumart run task.yaml --each lr=1e-3,1e-4 --each seed=1..5 --parallel 4"
)]
pub struct Run {
    /// Save the job's files here or in a bucket, keeping any of yours that differ [default:
    /// gpumart-out/LEASE]
    #[arg(long, value_name = "DIR | URL", conflicts_with = "handoff")]
    out: Option<PathBuf>,
    /// Save only the files that match, such as 'model/' or '*.csv'; '!PATTERN' leaves some out
    #[arg(long, value_name = "GLOB", conflicts_with = "handoff")]
    outputs: Vec<String>,
    /// The job's standard input [default: yours, if it is a pipe or a file]
    #[arg(long, value_name = "FILE")]
    stdin: Option<PathBuf>,
    /// Return once the job has started or is queued. It is paid for, and its files are saved
    #[arg(short, long)]
    detach: bool,
    /// Forward a local port to the container while it runs
    #[arg(short, long, value_name = "[LOCAL:]PORT", conflicts_with_all = ["detach", "handoff"])]
    port: Vec<Mapping>,
    #[command(flatten)]
    flags: JobFlags,
    #[command(flatten)]
    unattended: UnattendedFlags,
    #[command(flatten)]
    tasks: TaskFlags,
    #[arg(skip)]
    is_box: bool,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Unattended")]
pub(super) struct UnattendedFlags {
    /// Deposit little, and pay only from this machine. The lease ends if the machine sleeps
    #[arg(long)]
    no_keeper: bool,
    /// Post the job as JSON to this address when it ends
    #[arg(long, value_name = "URL")]
    notify: Option<String>,
    /// Cancel the job once no process has this file locked
    #[arg(long, value_name = "FILE", hide = true)]
    tie: Option<PathBuf>,
}

impl UnattendedFlags {
    pub(super) fn add_to(self, spec: JobSpec) -> JobSpec {
        JobSpec {
            no_keeper: self.no_keeper,
            notify: self.notify.map(Hidden),
            tie: self.tie,
            ..spec
        }
    }
}

#[derive(Debug, Default, Args)]
#[command(next_help_heading = "Sweeps and retries")]
struct TaskFlags {
    /// Run a task for each value, such as lr=1e-3,1e-4 or seed=1..5. Several make every combination
    #[arg(long, value_name = "NAME=VALUES")]
    each: Vec<Axis>,
    /// The most leases that a sweep has at once [default: 4]
    #[arg(long, value_name = "N")]
    parallel: Option<u32>,
    /// Run the job, or a sweep's task, up to this many more times if it fails by itself
    #[arg(long, value_name = "N")]
    retries: Option<u32>,
    /// Never start the job again from the beginning, if its host fails
    #[arg(long)]
    no_restart: bool,
}

/// Rent a container to work in, with exec, ssh, cp and forward, until `down`
#[derive(Debug, Args)]
#[command(mut_arg("file", |file| file.value_name("JOB.yaml").help("A job file to run first")))]
#[command(mut_arg("args", |args| args.help("A command to run first")))]
#[command(after_help = "Example:\n  gpumart rent --gpu H100 --name box --idle 30m")]
pub struct Rent {
    #[command(flatten)]
    flags: JobFlags,
    #[command(flatten)]
    unattended: UnattendedFlags,
}

impl From<Rent> for Run {
    fn from(Rent { flags, unattended }: Rent) -> Self {
        let (port, outputs, tasks) = Default::default();
        Self {
            out: None,
            outputs,
            stdin: None,
            detach: true,
            port,
            flags,
            unattended,
            tasks,
            is_box: true,
        }
    }
}

impl Run {
    /// Whether `--dry-run` was given, so that the job is only [shown](Self::show).
    pub fn is_dry(&self) -> bool {
        self.flags.dry_run
    }

    /// Builds the job that the flags specify.
    pub fn spec(self) -> anyhow::Result<JobSpec> {
        let mode = match (self.is_box, self.detach) {
            (true, _) => Mode::Box,
            (_, true) => Mode::Detached,
            _ => Mode::Attended,
        };
        let spec = self.flags.spec(mode)?;
        // Do not read from a terminal, so that the run can be put in the background.
        let TaskFlags { each, parallel, retries, no_restart } = self.tasks;
        let is_unread = self.detach || spec.handoff.is_some() || !each.is_empty();
        let is_piped = !(is_unread || io::stdin().is_terminal());
        let stdin =
            self.stdin.map_or(if is_piped { Input::Inherit } else { Input::None }, Input::File);
        let spec = JobSpec { outputs: self.outputs, each, parallel, retries, no_restart, ..spec };
        Ok(self.unattended.add_to(JobSpec { stdin, out: self.out, ports: self.port, ..spec }))
    }

    /// Prints a preview of the job, and rents nothing.
    pub async fn show(self, home: &Home, json: bool) -> anyhow::Result<()> {
        show_preview(self.spec()?, home, json).await
    }

    /// Runs the job, showing its progress and receipt. Returns its result and the exit code.
    pub async fn finish(self, context: &Context) -> anyhow::Result<(JobResult, u8)> {
        let spec = self.spec()?;
        let buyer = context.buyer().await?;
        let followed = follow_paid(buyer.submit(spec), context).await?;
        let result = followed.result?;
        if let JobResult::Finished(finished) = &result {
            advise(&buyer, finished.receipt.lease).await;
        }
        let unwritten = followed.output_error.filter(|error| !is_closed_pipe(error));
        let code = match unwritten {
            Some(error) => {
                note(&format!("error: {error:#}"));
                FAILURE_EXIT_CODE
            }
            None => exit_code(&result, followed.signal_code),
        };
        Ok((result, code))
    }

    /// Runs the command, and returns its exit code.
    pub async fn run(self, context: &Context) -> anyhow::Result<u8> {
        let is_box = self.is_box;
        let (result, code) = self.finish(context).await?;
        if let JobResult::Detached(detached) = &result {
            show_hints(detached, is_box);
        }
        print_result(&result, context).map(|()| code)
    }
}

pub(super) async fn show_preview(mut spec: JobSpec, home: &Home, json: bool) -> anyhow::Result<()> {
    spec.selection.size_model().await?;
    let Preview { runnable, details, rows } = spec.preview(home)?;
    let verdict = if runnable { "This job is valid." } else { "This job cannot run as it is." };
    let text = format!("{}\n{verdict} Nothing was rented.", fields(rows));
    if json { print_json(&details) } else { print(&text) }
}

/// Names cheaper hardware that would have done for a lease, if there is any.
pub(super) async fn advise(buyer: &Buyer, lease: LeaseId) {
    buyer
        .cheaper_hardware(lease, None)
        .await
        .into_iter()
        .for_each(|it| note(&fields([("cheaper", it)])));
}

pub(super) fn print_result(result: &JobResult, context: &Context) -> anyhow::Result<()> {
    match result {
        JobResult::Finished(finished) if context.json => print_json(finished),
        // Its receipt was shown when its lease ended.
        JobResult::Finished(_) => Ok(()),
        JobResult::Tasks(job) if context.json => print_json(job),
        JobResult::Tasks(job) => print(&show_job(job)),
        JobResult::Detached(detached) => print_detached(detached, context),
    }
}

pub(super) fn exit_code(result: &JobResult, signal_code: Option<u8>) -> u8 {
    match result {
        JobResult::Finished(finished) => lease_exit_code(finished, signal_code),
        JobResult::Tasks(job) => tasks_exit_code(job, signal_code),
        JobResult::Detached(_) => 0,
    }
}

fn tasks_exit_code(job: &JobView, signal_code: Option<u8>) -> u8 {
    match job.state {
        JobStatus::Succeeded => 0,
        JobStatus::Cancelled => signal_code.unwrap_or(STOPPED_EXIT_CODE),
        _ if job.has_fault => FAILURE_EXIT_CODE,
        _ => 1,
    }
}

fn lease_exit_code(Finished { receipt, fault, .. }: &Finished, signal_code: Option<u8>) -> u8 {
    match (receipt.exit_code, &receipt.end_reason) {
        _ if fault.is_some() => FAILURE_EXIT_CODE,
        (None | Some(143), EndReason::Stopped) => signal_code.unwrap_or(STOPPED_EXIT_CODE),
        // A shell keeps only the low byte of a code, and 256 must not look like success.
        (Some(code), _) => (code as u8).max((code != 0).into()),
        (None, EndReason::Idle) => STOPPED_EXIT_CODE,
        (None, EndReason::TimeLimit) => TIME_LIMIT_EXIT_CODE,
        (None, EndReason::MemoryLimit | EndReason::DiskLimit | EndReason::OutputLimit) => {
            KILLED_EXIT_CODE
        }
        (None, _) => FAILURE_EXIT_CODE,
    }
}

/// The lease's id, or the job's if it has no lease or many.
fn shown_id(Detached { job, lease, has_tasks, .. }: &Detached) -> String {
    lease.filter(|_| !has_tasks).map(|it| it.to_string()).or(job.clone()).unwrap_or_default()
}

/// A word for a shell, by which other commands find the job.
pub(super) fn handle(detached: &Detached) -> String {
    let quoted = detached.name.as_ref().and_then(|name| shlex::try_quote(name).ok());
    quoted.map_or_else(|| shown_id(detached), String::from)
}

fn show_hints(detached: &Detached, is_box: bool) {
    let (name, ports) = (handle(detached), &detached.ports);
    let forwards = ports.iter().map(|port| ("port", format!("gpumart forward {name} {port}")));
    let of_box = [
        ("shell", format!("gpumart ssh {name}")),
        ("files", format!("gpumart cp FILE {name}:")),
        ("keep it", format!("gpumart stop {name}")),
        ("end it", format!("gpumart down {name}")),
    ];
    forwards.chain(of_box.into_iter().filter(|_| is_box)).for_each(|it| hint(&fields([it])));
}

/// Prints the result of a command that leaves its job to the engine.
pub(super) fn print_detached(detached: &Detached, context: &Context) -> anyhow::Result<()> {
    let Detached { lease, most, out, .. } = detached;
    out.iter().for_each(|it| note(&fields([("outputs", it.display().to_string())])));
    let doing = if lease.is_some() { "Paying in the background," } else { "Queued, to spend" };
    hint(&format!("{doing} up to {most} USDC. See `gpumart attach {}`.", handle(detached)));
    if context.json { print_json(detached) } else { print(&shown_id(detached)) }
}
