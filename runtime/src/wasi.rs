//! The runtime for WASI programs, which runs each in a confined `process` of its own.
//!
//! A CUDA kernel is native code, so a job could take its process over. The meter, log, lock and
//! status therefore stay in the worker, which takes only the output and exit from that process.

pub(crate) mod modules;
pub(crate) mod process;
mod report;
pub(crate) mod stdio;

use std::{
    io::{self, BufReader, Read},
    process::Stdio,
    thread,
    time::Instant,
};

use gpumart_guest::workdir::Bounds;
use gpumart_protocol::{EndReason, Job, log::Stream, printable};

use self::report::JobReport;
use crate::{
    job::{Outcome, Spec, job_input, poll_pause},
    runtime::Runtime,
    task::WorkerTask,
    worker::{Capabilities, Worker},
};

const MAX_STDERR_BYTES: u64 = 64 * 1024;
/// The exit code of a task that passed the memory limit, as a shell shows `SIGKILL`.
const KILLED_EXIT_CODE: i32 = 137;

pub(crate) struct Wasi;

impl Runtime for Wasi {
    fn names(&self) -> &'static [&'static str] {
        &[Job::WASM, Job::WASM_CUDA]
    }

    fn accepts(&self, job: &Job) -> bool {
        job.image.is_none()
    }

    fn capabilities(&self) -> Capabilities {
        let bounds = Bounds::WASI;
        Capabilities { has_guest: false, is_remote: false, rereads_secrets: true, bounds }
    }

    fn run(&self, worker: &Worker, Spec { job, .. }: &Spec) -> Result<Outcome, Outcome> {
        if !job.runs_tasks {
            return run_program(worker, || worker.start());
        }
        worker.start();
        let mut since = Instant::now();
        loop {
            if worker.next_task(job, since)?.is_none() {
                thread::sleep(poll_pause(since));
                continue;
            }
            let outcome = run_program(worker, || {})?;
            // The next task gets the device only once this one's process is gone.
            if let Some(mut child) = worker.child.lock().take() {
                let _ = child.kill().and_then(|()| child.wait());
            }
            if let Some(detail) = &outcome.detail {
                worker.print(Stream::Stderr, format!("{}: {detail}\n", outcome.reason).as_bytes());
            }
            worker.end_task(outcome.exit_code.unwrap_or(KILLED_EXIT_CODE))?;
            since = Instant::now();
        }
    }
}

/// Runs the program once. An error means that it did not start, or that its runtime crashed.
fn run_program(worker: &Worker, on_start: impl Fn()) -> Result<Outcome, Outcome> {
    let crashed = || Outcome::provider_failed("the runtime crashed");
    let reports =
        spawn(worker).inspect_err(|why| eprintln!("cannot start the job's process: {why}"));
    let mut reports = BufReader::new(reports.map_err(|_| crashed())?);
    let mut has_started = false;
    loop {
        match JobReport::read(&mut reports).ok_or_else(crashed)? {
            JobReport::Started if !std::mem::replace(&mut has_started, true) => on_start(),
            JobReport::Started => return Err(crashed()),
            JobReport::Output(stream, bytes) => worker.print(stream, &bytes),
            JobReport::Ended(outcome) if has_started => return Ok(without_blaming_host(outcome)),
            JobReport::Ended(outcome) => return Err(outcome),
        }
    }
}

fn spawn(worker: &Worker) -> io::Result<impl Read + use<>> {
    let mut command = WorkerTask::Wasi.command(&worker.folder);
    command.stdin(job_input(&worker.folder, 0)?).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut slot = worker.child.lock();
    let child = slot.insert(command.spawn()?);
    let (reports, mut stderr) =
        child.stdout.take().zip(child.stderr.take()).ok_or(io::ErrorKind::BrokenPipe)?;
    worker.disk.include(Vec::new(), format!("/proc/{}", child.id()).into());
    thread::spawn(move || {
        let _ = io::copy(&mut stderr.by_ref().take(MAX_STDERR_BYTES), &mut io::stderr());
        io::copy(&mut stderr, &mut io::sink())
    });
    Ok(reports)
}

/// Once the job has run, it may control its process, so that process cannot blame the host.
fn without_blaming_host(Outcome { reason, exit_code, detail, .. }: Outcome) -> Outcome {
    let is_believed = matches!(reason, EndReason::Exited | EndReason::MemoryLimit);
    let reason = if is_believed { reason } else { EndReason::Trapped };
    Outcome { reason, exit_code, detail: detail.as_deref().map(printable), is_void: false }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_cannot_report_its_own_time_as_free() {
        let mut sent = Vec::new();
        let free = Outcome { is_void: true, ..EndReason::HardwareFault.into() };
        JobReport::Ended(free).write(&mut sent).unwrap();
        let Some(JobReport::Ended(claimed)) = JobReport::read(&mut &sent[..]) else { panic!() };
        assert_eq!(without_blaming_host(claimed), EndReason::Trapped.into());
        assert!(JobReport::read(&mut &[1, 255, 255, 255, 255, 0][..]).is_none());
    }
}
