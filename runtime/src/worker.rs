//! Meters a job, logs its output, and enforces its limits.
//!
//! It runs none of the job's code: that runs in a container, or in a confined WASI process.
//! Whichever thread finds a reason to end the job records it, and stops the job.

mod counter;
mod disk;
mod mask;
mod tasks;

use std::{
    fs::File,
    io::{self, Read, Write},
    os::unix::process::CommandExt,
    process::{self, Child},
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use gpumart_guest::{link::UNPAID_GRACE, workdir::Bounds};
use gpumart_protocol::{
    EndReason, Limits, MIB,
    api::Pull,
    log::{Frame, MAX_FRAME_BYTES, Stream},
};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use self::{counter::UnitCounter, disk::DiskUse, mask::Mask, tasks::RunningTask};
use crate::{
    job::{JobFolder, Outcome, Spec, Status},
    task::{WorkerTask, exit_at_once},
};

const WATCH_EVERY: Duration = Duration::from_millis(250);
/// The longest gap between reports, which bounds the unbilled time if the worker is killed.
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
/// How long a job may run past its paid time while the daemon is down and cannot take payment.
const ORPHAN_GRACE_S: u64 = 600;
/// The daemon's own minute of credit, plus the default grace period.
const MAX_CREDIT_S: u64 = 90;
/// A job that ends this soon after its time limit is billed for the limit.
const STOP_MS: u64 = 750;
/// How long the daemon has to collect payment for time that a pod ran unobserved.
const CATCH_UP: Duration = Duration::from_secs(90);

/// How the worker and the daemon must treat the jobs of one [`Runtime`](crate::Runtime).
#[derive(Debug, Clone, Copy)]
pub struct Capabilities {
    /// The job has a guest init: it takes connections, gets a grace period, and must be cleared.
    pub has_guest: bool,
    /// The job runs on another machine and outlives its worker. Only confirmed time is metered.
    pub is_remote: bool,
    /// A later process reads the job's secrets again, so they stay on disk until the lease ends.
    pub rereads_secrets: bool,
    /// How many files and levels its work folder may have.
    pub bounds: Bounds,
}

/// The state of the process that runs one job.
pub struct Worker {
    pub(crate) folder: JobFolder,
    pub(crate) disk: DiskUse,
    pub(crate) limits: Limits,
    /// The time limit, which the buyer may have raised since the start.
    limit_s: AtomicU64,
    grace: Duration,
    capabilities: Capabilities,
    log: File,
    pub(crate) child: Mutex<Option<Child>>,
    /// The reason for a stop, and when its grace period began.
    pub(crate) stopping: OnceLock<(Outcome, Instant)>,
    pub(crate) is_stopping: CancellationToken,
    pub(crate) progress: Mutex<RunState>,
}

#[derive(Default)]
pub(crate) struct RunState {
    pub(crate) started: Option<Instant>,
    pub(crate) ended: Option<Instant>,
    pub(crate) confirmed_ms: Option<u64>,
    /// The outcome that replaces a stop's while the provider has not yet started the job.
    pub(crate) excuse: Option<Outcome>,
    pub(crate) pull: Option<Pull>,
    task: Option<RunningTask>,
    mask: Mask,
    counter: UnitCounter,
    printed_bytes: u64,
}

/// Counts the output in a log without its frames' headers, or all of the log if it is damaged.
fn logged_bytes(log: &File) -> io::Result<u64> {
    let (mut unframed, mut bytes) = (Vec::new(), 0);
    while log.take(MIB).read_to_end(&mut unframed)? > 0 {
        let Ok(frames) = Frame::drain(&mut unframed) else { return Ok(log.metadata()?.len()) };
        bytes += frames.iter().map(|frame| frame.bytes.len() as u64).sum::<u64>();
    }
    Ok(bytes)
}

impl Worker {
    pub(crate) fn open(
        folder: JobFolder,
        spec: &Spec,
        capabilities: Capabilities,
    ) -> io::Result<Self> {
        let log = File::options().read(true).append(true).open(folder.log())?;
        let mask = Mask::new(spec.job.secrets.values().map(|secret| &*secret.0));
        // A job in pods may have had an earlier worker.
        let earlier = folder.status();
        let mut progress = RunState { mask, confirmed_ms: earlier.ran_ms, ..RunState::default() };
        progress.counter.units = earlier.units;
        progress.printed_bytes = logged_bytes(&log)?.min(spec.limits.output_mib * MIB);
        Ok(Self {
            capabilities,
            disk: DiskUse::open(&folder, spec, capabilities.bounds)?,
            folder,
            limits: spec.limits,
            limit_s: spec.limits.seconds.into(),
            grace: Duration::from_secs(spec.job.grace_s()),
            log,
            child: Mutex::default(),
            is_stopping: CancellationToken::new(),
            stopping: OnceLock::new(),
            progress: Mutex::new(progress),
        })
    }

    pub(crate) fn start(&self) {
        let mut progress = self.progress.lock();
        progress.started = Some(Instant::now());
        let _ = self.report(&progress, None);
    }

    pub(crate) fn stop_meter(&self) {
        self.progress.lock().ended.get_or_insert_with(Instant::now);
    }

    /// Ends the job. A container first gets its grace period.
    pub(crate) fn stop(&self, outcome: Outcome) {
        self.stopping.get_or_init(|| (outcome.clone(), Instant::now()));
        self.is_stopping.cancel();
        if !self.capabilities.has_guest {
            self.finish(outcome);
        }
    }

    /// Whether a stopped job's grace period is over. It gets the full period only while it is paid
    /// for, or within a fifth of that, or if its cluster evicted it.
    fn is_grace_over(&self, since: Instant, metered_s: u64, paid_s: u64) -> bool {
        let progress = self.progress.lock();
        let is_metered = progress.started.is_some() && progress.ended.is_none();
        let is_paid = is_metered && metered_s <= paid_s + (paid_s / 5).min(MAX_CREDIT_S);
        let is_evicted = self.stopping.get().is_some_and(|it| it.0.reason == EndReason::Evicted);
        let grace = if is_paid || is_evicted { self.grace } else { self.grace.min(UNPAID_GRACE) };
        since.elapsed() > grace
    }

    /// Records the outcome and exits. It keeps the progress lock, so no log frame is half written.
    pub(crate) fn finish(&self, outcome: Outcome) -> ! {
        let mut progress = self.progress.lock();
        self.child.lock().iter_mut().for_each(|child| _ = child.kill());
        for stream in [Stream::Stdout, Stream::Stderr] {
            let held = progress.mask.release(stream);
            let _ = self.append(&mut progress, stream, &held);
            progress.counter.end(stream, outcome.reason == EndReason::Exited);
        }
        let outcome = self.stopping.get().map_or(outcome, |(why, _)| why.clone());
        let outcome =
            progress.excuse.take().filter(|_| self.stopping.get().is_some()).unwrap_or(outcome);
        self.leave(self.report(&progress, Some(outcome)).is_err())
    }

    /// A container's worker execs the `Clear` task, and so keeps its lock during the removal.
    fn leave(&self, failed: bool) -> ! {
        // Its device is free only once its process is gone.
        if let Some(child) = &mut *self.child.lock() {
            let _ = child.kill().and_then(|()| child.wait());
        }
        if self.capabilities.has_guest {
            let error = WorkerTask::Clear.command(&self.folder).exec();
            eprintln!("cannot remove the container: {error}");
        }
        exit_at_once(failed)
    }

    fn metered_ms(&self, progress: &RunState) -> Option<u64> {
        let now = progress.ended.unwrap_or_else(Instant::now);
        let passed_ms = progress.started.map(|at| (now - at).as_millis() as u64);
        if self.capabilities.is_remote { progress.confirmed_ms } else { passed_ms }
    }

    fn report(&self, progress: &RunState, outcome: Option<Outcome>) -> io::Result<()> {
        // The buyer does not pay for the moment that it takes us to notice the time limit.
        let (limit_ms, grace_ms) =
            (self.limit_s.load(Relaxed) * 1000, self.grace.as_millis() as u64);
        let billed = |ms: u64| {
            ms.clamp(1, if ms < limit_ms + STOP_MS { limit_ms } else { limit_ms + grace_ms })
        };
        let ran_ms = self.metered_ms(progress).map(billed);
        let (pid, pull) = (process::id() as i32, progress.pull);
        let (units, disk_bytes) = (progress.counter.units.clone(), self.disk.last_bytes());
        self.folder.write_status(&Status { pid, ran_ms, outcome, pull, units, disk_bytes })
    }

    fn append(&self, progress: &mut RunState, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        progress.counter.read(stream, bytes);
        let mut frames = bytes.chunks(MAX_FRAME_BYTES).map(|it| Frame { stream, bytes: it.into() });
        frames.try_for_each(|frame| (&self.log).write_all(&frame.encode()))
    }

    pub(crate) fn print(&self, stream: Stream, bytes: &[u8]) {
        let mut progress = self.progress.lock();
        let room = (self.limits.output_mib * MIB - progress.printed_bytes) as usize;
        let kept = &bytes[..bytes.len().min(room)];
        progress.printed_bytes += kept.len() as u64;
        let masked = progress.mask.apply(stream, kept);
        let logged = self.append(&mut progress, stream, &masked);
        drop(progress);
        if let Err(error) = logged {
            self.finish(Outcome::provider_failed(&format!("cannot write the log: {error}")));
        }
        if kept.len() < bytes.len() {
            let detail = format!("output is limited to {} MiB", self.limits.output_mib);
            self.finish(Outcome::because(EndReason::OutputLimit, &detail));
        }
    }

    pub(crate) fn watch(&self, job_lives: impl Fn() -> bool) -> ! {
        let (mut paid_seconds, mut last_paid) = (0, Instant::now());
        loop {
            // Exit if the job's time cannot be recorded or its folder is gone. The log is checked
            // because our own reports can keep a deleted folder from disappearing.
            if !self.folder.log().exists() || self.report(&self.progress.lock(), None).is_err() {
                self.leave(true);
            }
            paid_seconds = self.folder.paid_seconds().unwrap_or(paid_seconds);
            let ran = self.progress.lock().started.map_or(Duration::ZERO, |at| at.elapsed());
            self.limit_s.fetch_max(self.folder.raised_limit_s().unwrap_or(0), Relaxed);
            let limit_s = self.limit_s.load(Relaxed);
            let left = Duration::from_secs(limit_s).saturating_sub(ran);
            let task_left = self.enforce_task_limit();
            let metered_s = self.metered_ms(&self.progress.lock()).unwrap_or(0) / 1000;
            let is_unpaid = metered_s > paid_seconds + ORPHAN_GRACE_S;
            if !is_unpaid {
                last_paid = Instant::now();
            }
            if let Some((why, since)) = self.stopping.get() {
                if self.is_grace_over(*since, metered_s, paid_seconds) {
                    self.finish(why.clone());
                }
            } else if left.is_zero() {
                let detail = format!("the job is limited to {limit_s} s");
                self.stop(Outcome::because(EndReason::TimeLimit, &detail));
            } else if is_unpaid && (!self.capabilities.is_remote || last_paid.elapsed() > CATCH_UP)
            {
                self.stop(Outcome::because(EndReason::Unpaid, "the provider's daemon was away"));
            } else if self.folder.stop_requested() {
                self.stop(EndReason::Stopped.into());
            } else if !job_lives() {
                self.finish(Outcome::provider_failed("the runtime crashed"));
            }
            let is_steady = self.stopping.get().is_none() && !self.capabilities.is_remote;
            let pause =
                if is_steady { (ran / 10).clamp(WATCH_EVERY, LONGEST_PAUSE) } else { WATCH_EVERY };
            let pause = pause.min(task_left);
            thread::park_timeout(if left.is_zero() { pause } else { left.min(pause) });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frame_headers_do_not_count_as_earlier_output() {
        let log = tempfile::NamedTempFile::new().unwrap();
        let frame = Frame { stream: Stream::Stdout, bytes: b"y\n".to_vec() };
        std::fs::write(&log, frame.encode().repeat(200_000)).unwrap();
        assert_eq!(logged_bytes(log.as_file()).unwrap(), 400_000);
    }
}
