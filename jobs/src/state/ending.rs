//! What the end of a lease means for its job: success, another try, or failure.

use gpumart_protocol::{EndReason, Usdc};

use super::{JobState, LeaseUse, other};
use crate::{
    entry::{Assignment, LeaseEnd, Recovery},
    error::Error,
};

/// Limits consecutive leases that got no work done. They may be free, so a budget would not.
const MAX_FRUITLESS: u32 = 5;
/// The exit code of a task whose lease passed a limit, as a shell shows `SIGKILL`.
const KILLED: i32 = 137;

impl JobState {
    /// Takes a lease out of service, and counts whether it got any work done.
    pub(super) fn leave(&mut self, place: usize, seconds: u64, at: u64) {
        let lease = &mut self.leases[place];
        let has_worked =
            if self.rules.sweep.is_some() { !lease.runs.is_empty() } else { seconds > 0 };
        if let Some((Assignment { task: Some(task), .. }, since)) = lease.running.take() {
            lease.runs.push((task, at.saturating_sub(since).min(seconds).saturating_mul(1000)));
            self.pending.insert(task);
        }
        lease.ended_at = Some(at);
        let step = &mut self.tasks[lease.step];
        step.seconds = step.seconds.saturating_add(seconds);
        self.live.remove(&place);
        (self.refusals, self.recovers_from) = (0, None);
        self.fruitless = if has_worked { 0 } else { self.fruitless.saturating_add(1) };
        // All of a sweep's leases may be pre-empted together.
        let most =
            self.rules.sweep.map_or(MAX_FRUITLESS, |it| it.parallel.saturating_add(MAX_FRUITLESS));
        if self.fruitless >= most && self.service.is_none() {
            let what = if self.rules.sweep.is_some() { "a task did" } else { "the job began" };
            self.bar.get_or_insert(other(format!("{most} leases in a row ended before {what}")));
        }
    }

    pub(crate) fn is_good(&self, end: &LeaseEnd) -> bool {
        let is_used_up =
            self.rules.is_box && matches!(end.reason, EndReason::Idle | EndReason::TimeLimit);
        end.fault.is_none()
            && (is_used_up || (&end.reason, end.exit_code) == (&EndReason::Exited, Some(0)))
    }

    pub(super) fn end_lease(&mut self, place: usize, end: LeaseEnd, at: u64) {
        use EndReason::{BadImage, BadProgram, DiskLimit, MemoryLimit, OutputLimit, Stopped};
        if self.service.is_some() {
            self.leave(place, end.seconds, at);
            return self.cut_short(place, Some(&end), None);
        } else if self.rules.sweep.is_some() {
            // A lease's disk and log also hold what its earlier tasks wrote.
            let is_alone = self.leases[place].runs.is_empty();
            if (end.reason == MemoryLimit
                || (is_alone && matches!(end.reason, DiskLimit | OutputLimit)))
                && let Some((assignment, since)) = self.leases[place].running.take()
            {
                self.end_task(
                    place,
                    assignment,
                    KILLED,
                    at.saturating_sub(since).saturating_mul(1000),
                );
                if let Some(task) = assignment.task {
                    self.tasks[task as usize].killed_in =
                        Some((self.leases[place].id, assignment.number));
                }
            }
            self.leave(place, end.seconds, at);
            let id = self.leases[place].id;
            let unfit = || other(format!("lease {id} {}", end.describe()));
            match end.fault.clone().or(matches!(end.reason, BadProgram | BadImage).then(unfit)) {
                Some(error) => self.fail(Some(error)),
                None => self.cut_short(place, Some(&end), None),
            }
            return;
        }
        self.leave(place, end.seconds, at);
        let (step, is_good) = (self.leases[place].step, self.is_good(&end));
        let (retries, task) = (self.step_rules(step).retries, &mut self.tasks[step]);
        task.exit_code = end.exit_code;
        task.failures = task.failures.saturating_add(is_own_failure(&end).into());
        let is_retried = is_own_failure(&end) && task.failures <= retries && self.bar.is_none();
        self.is_cancelled |= end.reason == Stopped && end.fault.is_none() && !self.has_failed;
        if is_good {
            self.avoided.clear();
            self.finish_task(step as u32, end.exit_code, true);
        } else if is_retried {
            self.requeue(place);
        } else {
            self.cut_short(place, Some(&end), None);
        }
    }

    /// Decides what follows a lease that did not finish its work. A lost one has no `end`.
    pub(super) fn cut_short(&mut self, place: usize, end: Option<&LeaseEnd>, error: Option<Error>) {
        let LeaseUse { step, provider, ended_at, .. } = self.leases[place];
        if !self.rules.is_serial() {
            self.recovers_from = Some(place);
            return self.end_replica(place, end, ended_at.unwrap_or_default());
        }
        let is_hosts_fault = end.is_none_or(|it| it.reason.is_providers_fault());
        let is_cut = is_hosts_fault || end.is_some_and(was_left_unpaid);
        let never_began = end.is_some_and(|it| {
            (it.seconds, it.charged) == (0, Usdc::ZERO)
                && it.reason != EndReason::Evicted
                && it.fault.is_none()
        });
        let recovery = self.step_rules(step).recovery;
        let goes_on = match recovery {
            Recovery::Never => false,
            Recovery::IfUnstarted => is_hosts_fault && never_began && self.bar.is_none(),
            Recovery::IfFree => is_cut && self.bar.is_none(),
            Recovery::Always => is_cut,
        };
        if goes_on {
            self.avoided
                .extend((is_hosts_fault && recovery != Recovery::Always).then_some(provider));
            self.requeue(place);
        } else {
            self.finish_task(step as u32, end.and_then(|it| it.exit_code), false);
            self.error = self.error.take().or(error.clone());
            self.fail(error);
        }
    }

    fn requeue(&mut self, place: usize) {
        let step = self.leases[place].step;
        self.pending.insert(step as u32);
        self.recovers_from = Some(place);
        if self.time_left_s(step) == Some(0) {
            self.bar
                .get_or_insert(other("the job cannot resume: it has had all the time of --for"));
        }
    }
}

pub(super) fn is_own_failure(end: &LeaseEnd) -> bool {
    let has_failed = match end.reason {
        EndReason::Exited => end.exit_code != Some(0),
        EndReason::Trapped | EndReason::MemoryLimit => true,
        _ => false,
    };
    has_failed && end.fault.is_none()
}

/// Whether the lease ended because nothing paid for it or started it, as while a machine slept.
pub(crate) fn was_left_unpaid(end: &LeaseEnd) -> bool {
    matches!(end.reason, EndReason::Unpaid | EndReason::Abandoned)
}
