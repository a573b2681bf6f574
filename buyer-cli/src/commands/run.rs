//! `gpumart run` and `gpumart rent`.

mod env_file;
mod flags;

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
};

use clap::Args;
use gpumart_buyer::{
    Detached, Finished, Input, JobResult, JobSpec, Mapping, Mode, Preview, is_closed_pipe,
};
use gpumart_net::Home;
use gpumart_protocol::EndReason;

pub(super) use self::flags::JobFlags;
use super::follow::follow_paid;
use crate::{
    context::Context,
    terminal::{fields, note, print, print_json},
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
    after_help = "Examples:\n  gpumart run --gpu H100 --image pytorch/pytorch:2.9.1-cuda12.8-cudnn9-runtime -- python train.py\n  gpumart run task.yaml --budget 50 -d"
)]
pub struct Run {
    /// Save the job's files here, keeping any of yours that differ [default: gpumart-out/LEASE]
    #[arg(long, value_name = "DIR", conflicts_with = "handoff")]
    out: Option<PathBuf>,
    /// The job's standard input [default: yours, if it is a pipe or a file]
    #[arg(long, value_name = "FILE")]
    stdin: Option<PathBuf>,
    /// Return once the job has started, and keep paying in the background
    #[arg(short, long, conflicts_with = "out")]
    detach: bool,
    /// Forward a local port to the container while it runs
    #[arg(short, long, value_name = "[LOCAL:]PORT", conflicts_with_all = ["detach", "handoff"])]
    port: Vec<Mapping>,
    #[command(flatten)]
    flags: JobFlags,
    #[arg(skip)]
    is_box: bool,
}

/// Rent a container to work in, with exec, ssh, cp and forward, until `down`
#[derive(Debug, Args)]
#[command(mut_arg("file", |file| file.value_name("JOB.yaml").help("A job file to run first")))]
#[command(mut_arg("args", |args| args.help("A command to run first")))]
#[command(after_help = "Example:\n  gpumart rent --gpu H100 --name box --idle 30m")]
pub struct Rent {
    #[command(flatten)]
    flags: JobFlags,
}

impl From<Rent> for Run {
    fn from(Rent { flags }: Rent) -> Self {
        Self { out: None, stdin: None, detach: true, port: Vec::new(), flags, is_box: true }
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
        let is_piped = !(self.detach || spec.handoff.is_some() || io::stdin().is_terminal());
        let stdin =
            self.stdin.map_or(if is_piped { Input::Inherit } else { Input::None }, Input::File);
        Ok(JobSpec { stdin, out: self.out, ports: self.port, ..spec })
    }

    /// Prints a preview of the job without using the network.
    pub fn show(self, home: &Home, json: bool) -> anyhow::Result<()> {
        let Preview { runnable, details, rows } = self.spec()?.preview(home)?;
        let verdict = if runnable { "This job can run." } else { "This job cannot run as it is." };
        let text = format!("{}\n{verdict} Nothing was rented.", fields(rows));
        if json { print_json(&details) } else { print(&text) }
    }

    /// Runs the job, showing its progress and receipt. Returns its result and the exit code.
    pub async fn finish(self, context: &Context) -> anyhow::Result<(JobResult, u8)> {
        let spec = self.spec()?;
        let followed = follow_paid(context.buyer().await?.submit(spec), context).await?;
        let result = followed.result?;
        let unwritten = followed.output_error.filter(|error| !is_closed_pipe(error));
        let code = match (&result, unwritten) {
            (_, Some(error)) => {
                note(&format!("error: {error:#}"));
                FAILURE_EXIT_CODE
            }
            (JobResult::Finished(finished), _) => exit_code(finished, followed.signal_code),
            (JobResult::Detached(_), _) => 0,
        };
        Ok((result, code))
    }

    /// Runs the command, and returns its exit code.
    pub async fn run(self, context: &Context) -> anyhow::Result<u8> {
        let is_box = self.is_box;
        let (result, code) = self.finish(context).await?;
        match result {
            JobResult::Finished(finished) if context.json => print_json(&finished)?,
            JobResult::Finished(_) => {}
            JobResult::Detached(detached) => {
                show_hints(&detached, is_box);
                print_detached(&detached, context)?
            }
        }
        Ok(code)
    }
}

pub(super) fn exit_code(Finished { receipt, fault, .. }: &Finished, signal_code: Option<u8>) -> u8 {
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

fn show_hints(Detached { lease, name, ports, .. }: &Detached, is_box: bool) {
    let quoted = name.as_ref().map(|name| shlex::try_quote(name).unwrap_or_default());
    let name = quoted.map_or(lease.to_string(), String::from);
    let forwards = ports.iter().map(|port| ("port", format!("gpumart forward {name} {port}")));
    let of_box = [
        ("shell", format!("gpumart ssh {name}")),
        ("files", format!("gpumart cp FILE {name}:")),
        ("end it", format!("gpumart down {name}")),
    ];
    forwards.chain(of_box.into_iter().filter(|_| is_box)).for_each(|hint| note(&fields([hint])));
}

/// Prints the result of a command that leaves its lease running in the background.
pub(super) fn print_detached(detached: &Detached, context: &Context) -> anyhow::Result<()> {
    let Detached { lease, name, most, .. } = detached;
    let name = name.as_ref().map_or(lease.to_string(), ToString::to_string);
    note(&format!("Paying in the background, up to {most} USDC. See `gpumart attach {name}`."));
    if context.json { print_json(detached) } else { print(&lease.to_string()) }
}
