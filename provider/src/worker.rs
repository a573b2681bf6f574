//! The process that runs one lease's job, and holds it to its limits.
//!
//! The job has a thread of its own. Whichever thread sees a reason to end records it and exits the
//! process, which stops a job that loops and one that sleeps in a WASI call alike.

mod stdio;
mod wasi;

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::Path,
    process,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use gpumart_protocol::{
    EndReason, Limits, MIB,
    log::{Frame, MAX_FRAME_BYTES, Stream},
};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::{
    job::{JobFolder, Outcome, Spec, Status},
    workdir::WorkDir,
};

const WATCH_EVERY: Duration = Duration::from_millis(20);
/// The most running time that goes unbilled if the worker is killed.
const REPORT_EVERY: Duration = Duration::from_millis(250);
/// How far past its paid time a job goes on while no daemon is there to be paid.
const ORPHAN_GRACE_S: u64 = 600;
/// The worker's own memory, mostly the compiler's, on top of the job's limit.
const OVERHEAD_BYTES: u64 = 4 << 30;
const MAX_OPEN_FILES: u64 = 1024;
/// Jobs yield the processor to the daemon, so that they cannot starve its payments.
const NICENESS: i32 = 10;
const JOB_STACK_BYTES: usize = 16 << 20;

/// Runs the job in a lease's folder to its end, and exits. Call it outside any async runtime.
pub fn run(folder: &Path) -> ! {
    let folder = JobFolder(folder.to_owned());
    let (worker, spec) = Worker::open(folder).unwrap_or_else(|error| {
        eprintln!("cannot start the worker: {error:#}");
        process::exit(1)
    });
    let disk = worker.clone();
    thread::spawn(move || disk.watch_disk());
    let job = worker.clone();
    let job = thread::Builder::new().stack_size(JOB_STACK_BYTES).spawn(move || {
        let outcome = wasi::run(&job, &spec.job);
        job.finish(job.disk_excess().unwrap_or(outcome))
    });
    worker.watch(|| job.as_ref().is_ok_and(|job| !job.is_finished()))
}

struct Worker {
    folder: JobFolder,
    work: WorkDir,
    limits: Limits,
    progress: Mutex<Progress>,
}

struct Progress {
    started: Option<Instant>,
    log: File,
    printed_bytes: u64,
}

impl Worker {
    fn open(folder: JobFolder) -> anyhow::Result<(Arc<Self>, Spec)> {
        let spec = folder.spec()?;
        confine(&spec.limits);
        let log = File::options().append(true).open(folder.log())?;
        let progress = Mutex::new(Progress { started: None, log, printed_bytes: 0 });
        let work = WorkDir::open(&folder.work())?;
        Ok((Arc::new(Self { folder, work, limits: spec.limits, progress }), spec))
    }

    fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts the meter.
    fn start(&self) {
        let mut progress = self.progress();
        progress.started = Some(Instant::now());
        let _ = self.report(&progress, None);
    }

    /// Records how the job ended, and exits. The lock is kept, so no frame is left half written.
    fn finish(&self, outcome: Outcome) -> ! {
        let progress = self.progress();
        process::exit(self.report(&progress, Some(outcome)).is_err().into())
    }

    fn report(&self, progress: &Progress, outcome: Option<Outcome>) -> io::Result<()> {
        // The moment that it takes us to notice the time limit is not the buyer's to pay for.
        let ran_ms = progress.started.map(|at| at.elapsed().as_millis() as u64);
        let ran_ms = ran_ms.map(|ms| ms.clamp(1, self.limits.seconds * 1000));
        self.folder.write_status(&Status { pid: process::id() as i32, ran_ms, outcome })
    }

    /// Logs what the job printed, up to its limit.
    fn print(&self, stream: Stream, bytes: &[u8]) {
        let mut progress = self.progress();
        let room = (self.limits.output_mib * MIB - progress.printed_bytes) as usize;
        let kept = &bytes[..bytes.len().min(room)];
        progress.printed_bytes += kept.len() as u64;
        let logged = kept.chunks(MAX_FRAME_BYTES).try_for_each(|chunk| {
            progress.log.write_all(&Frame { stream, bytes: chunk.to_vec() }.encode())
        });
        drop(progress);
        if let Err(error) = logged {
            self.finish(Outcome::because(EndReason::ProviderFailed, &format!("no log: {error}")));
        }
        if kept.len() < bytes.len() {
            let detail = format!("output is limited to {} MiB", self.limits.output_mib);
            self.finish(Outcome::because(EndReason::OutputLimit, &detail));
        }
    }

    fn watch(&self, job_lives: impl Fn() -> bool) -> ! {
        let (mut reported, mut paid_seconds) = (None::<Instant>, 0);
        loop {
            if reported.is_none_or(|at| at.elapsed() >= REPORT_EVERY) {
                // A job whose time cannot be recorded, or whose folder is gone, must not run on.
                if self.report(&self.progress(), None).is_err() {
                    process::exit(1);
                }
                reported = Some(Instant::now());
                paid_seconds = self.folder.paid_seconds().unwrap_or(paid_seconds);
            }
            let ran_s = self.progress().started.map_or(0, |at| at.elapsed().as_secs());
            if ran_s >= self.limits.seconds {
                let detail = format!("the job is limited to {} s", self.limits.seconds);
                self.finish(Outcome::because(EndReason::TimeLimit, &detail));
            } else if ran_s > paid_seconds + ORPHAN_GRACE_S {
                self.finish(Outcome::because(EndReason::Unpaid, "the provider's daemon was away"));
            } else if self.folder.stop_requested() {
                self.finish(EndReason::Stopped.into());
            } else if !job_lives() {
                self.finish(Outcome::because(EndReason::ProviderFailed, "the runtime crashed"));
            }
            thread::sleep(WATCH_EVERY);
        }
    }

    fn watch_disk(&self) {
        loop {
            let began = Instant::now();
            if let Some(outcome) = self.disk_excess() {
                self.finish(outcome);
            }
            // A large folder is slow to measure, and may take a fifth of a processor at most.
            thread::sleep(WATCH_EVERY.max(began.elapsed() * 4));
        }
    }

    fn disk_excess(&self) -> Option<Outcome> {
        let mut usage = self.work.usage();
        usage.bytes = usage.bytes.saturating_add(deleted_but_open_bytes());
        usage.excess(&self.limits).map(|why| Outcome::because(EndReason::DiskLimit, &why))
    }
}

/// A file that a job deletes and keeps open takes disk, and is in no folder.
fn deleted_but_open_bytes() -> u64 {
    let open = fs::read_dir("/dev/fd").into_iter().flatten().flatten();
    let open = open.filter_map(|fd| fs::metadata(fd.path()).ok());
    let deleted = open.filter(|metadata| metadata.is_file() && metadata.nlink() == 0);
    deleted.fold(0, |bytes, metadata| bytes.saturating_add(metadata.len()))
}

/// Bounds what wasmtime's own limits do not see, such as the compiler. A limit that the daemon
/// already has lower stays as it is.
fn confine(limits: &Limits) {
    let memory = (limits.memory_mib * MIB).saturating_add(OVERHEAD_BYTES);
    for (resource, most) in
        [(Resource::Data, memory), (Resource::Nofile, MAX_OPEN_FILES), (Resource::Core, 0)]
    {
        let _ = setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) });
    }
    let _ = rustix::process::nice(NICENESS);
}
