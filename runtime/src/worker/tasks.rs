//! Tracks the tasks of a job that runs once for each: which is next, and how the last one ended.

use std::time::{Duration, Instant};

use gpumart_protocol::{
    EndReason, Job,
    api::{TaskRequest, TaskStatus},
    log::Stream,
};

use super::{RunState, Worker};
use crate::job::Outcome;

pub(super) struct RunningTask {
    status: TaskStatus,
    began: Instant,
    limit: Duration,
}

fn unrecorded(error: std::io::Error) -> Outcome {
    Outcome::provider_failed(&format!("cannot record a task: {error}"))
}

impl Worker {
    /// Starts the next task, if the buyer has sent one. An error ends the lease, as it does once
    /// the lease has had no task `since` that time, and no transfer, for its idle limit.
    pub(crate) fn next_task(
        &self,
        job: &Job,
        since: Instant,
    ) -> Result<Option<TaskRequest>, Outcome> {
        let last = self.folder.task_status();
        if last.number > 0 && last.exit_code.is_none() {
            return Err(Outcome::provider_failed("a task was cut off"));
        }
        let Some(task) = self
            .folder
            .task()
            .filter(|it| it.number > last.number && self.stopping.get().is_none())
        else {
            let idle_s = job.idle_seconds.unwrap_or(0);
            let idle = since.elapsed().min(self.folder.since_transfer().unwrap_or(Duration::MAX));
            let why =
                || Outcome::because(EndReason::Idle, &format!("it had no task for {idle_s} s"));
            return if idle.as_secs() < idle_s { Ok(None) } else { Err(why()) };
        };
        let mut progress = self.progress.lock();
        let log_offset = self.log.metadata().map_err(unrecorded)?.len();
        let status = TaskStatus { number: task.number, log_offset, ..TaskStatus::default() };
        self.folder.put_task_status(&status).map_err(unrecorded)?;
        let limit = task.seconds.map_or(Duration::MAX, Duration::from_secs);
        progress.task = Some(RunningTask { status, began: Instant::now(), limit });
        Ok(Some(task))
    }

    /// Records a task's exit code, unless the lease's end is what made it exit.
    pub(crate) fn end_task(&self, exit_code: i32) -> Result<(), Outcome> {
        if let Some((why, _)) = self.stopping.get() {
            return Err(why.clone());
        }
        self.record_task(&mut self.progress.lock(), exit_code)
    }

    fn record_task(&self, progress: &mut RunState, exit_code: i32) -> Result<(), Outcome> {
        let Some(RunningTask { status, began, .. }) = progress.task.take() else { return Ok(()) };
        for stream in [Stream::Stdout, Stream::Stderr] {
            let held = progress.mask.release(stream);
            self.append(progress, stream, &held).map_err(unrecorded)?;
        }
        let (exit_code, ms) = (Some(exit_code), began.elapsed().as_millis() as u64);
        self.folder.put_task_status(&TaskStatus { exit_code, ms, ..status }).map_err(unrecorded)
    }

    /// Ends the lease if its task is overdue, since only that ends all of the task's processes.
    /// Returns the time that the task has left.
    pub(super) fn enforce_task_limit(&self) -> Duration {
        let mut progress = self.progress.lock();
        let task = progress.task.as_ref().filter(|_| self.stopping.get().is_none());
        let Some(&RunningTask { began, limit, .. }) = task else { return Duration::MAX };
        if let Some(left) = limit.checked_sub(began.elapsed()) {
            return left;
        }
        let detail = format!("a task is limited to {} s", limit.as_secs());
        let why = Outcome::because(EndReason::TimeLimit, &detail);
        // The stop comes first, so that the buyer's next task does not start on this lease.
        self.stopping.get_or_init(|| (why.clone(), Instant::now()));
        let _ = self.record_task(&mut progress, TaskStatus::TIMED_OUT);
        drop(progress);
        self.stop(why);
        Duration::ZERO
    }
}
