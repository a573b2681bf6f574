//! Formats jobs, their tasks, and a sweep's progress.

use gpumart_buyer::{JobStatus, JobView, ServiceView, SweepProgress, TaskView, rough_time};
use gpumart_net::clock::{self, format_time};
use gpumart_protocol::{Usdc, printable};

use super::{
    columns_of, fitted_table, known_fields, or_dash, service::show_replicas, table,
    terminal_columns, with_head,
};

/// Keeps a live table within a small terminal.
const LEASES_SHOWN: usize = 16;

/// A cost that includes open leases is marked as an estimate.
fn cost(job: &JobView) -> String {
    if job.estimate == job.charged { job.charged.to_string() } else { format!("~{}", job.estimate) }
}

fn state(state: JobStatus, exit_code: Option<i32>) -> String {
    let code = exit_code.filter(|_| state == JobStatus::Failed);
    format!("{state}{}", code.map(|it| format!(" ({it})")).unwrap_or_default())
}

/// Cuts the middle from a task's name, if the other columns leave too little room for it.
fn shortened(name: &str, columns: Option<usize>, others: usize) -> String {
    let (room, letters) = (
        columns.unwrap_or(usize::MAX).saturating_sub(others).max(12),
        Vec::from_iter(name.chars()),
    );
    if letters.len() <= room {
        return name.to_owned();
    }
    let (start, end) = (&letters[..room / 2], &letters[letters.len() - (room - 1 - room / 2)..]);
    start.iter().chain(&['…']).chain(end).collect()
}

fn count(job: &JobView, state: JobStatus) -> usize {
    job.tasks.iter().filter(|it| it.state == state).count()
}

/// One row for each job.
pub(crate) fn show_jobs(jobs: &[JobView]) -> String {
    let head = ["JOB", "NAME", "STATE", "HARDWARE", "TASKS", "LEASES", "TIME", "CHARGED", "BUDGET"];
    let rows = jobs.iter().map(|job| {
        let tasks = format!("{}/{}", count(job, JobStatus::Succeeded), job.tasks.len());
        let time_s = job.ended_at.unwrap_or_else(clock::now).saturating_sub(job.submitted_at);
        [
            job.job.clone(),
            or_dash(job.name.as_ref()),
            state(job.state, job.exit_code),
            job.hardware.clone(),
            or_dash((!job.tasks.is_empty()).then_some(tasks)),
            job.leases.len().to_string(),
            rough_time(time_s),
            cost(job),
            job.budget.to_string(),
        ]
    });
    let table = fitted_table(with_head(head, rows), &["LEASES", "HARDWARE", "TIME"]);
    let remark = |job: &JobView| {
        Some(format!("{}: {}", job.name.as_ref().unwrap_or(&job.job), recall(job)?))
    };
    let remarks = Vec::from_iter(jobs.iter().filter_map(remark));
    if remarks.is_empty() { table } else { format!("{table}\n\n{}", remarks.join("\n")) }
}

fn recall(job: &JobView) -> Option<String> {
    job.recalled_at.map(|at| format!("a host's owner will end a lease at {}", format_time(at)))
}

/// All about one job, with a row for each of its tasks.
pub(crate) fn show_job(job: &JobView) -> String {
    let task_row = |task: &TaskView| {
        let failures = or_dash((task.failures > 0).then_some(task.failures));
        let charged = or_dash((task.charged > Usdc::ZERO).then_some(task.charged));
        [
            shortened(&task.name, terminal_columns(), 36),
            state(task.state, task.exit_code),
            failures,
            charged,
        ]
    };
    let tasks =
        table(with_head(["TASK", "STATE", "FAILURES", "CHARGED"], job.tasks.iter().map(task_row)));
    let states = [
        JobStatus::Succeeded,
        JobStatus::Failed,
        JobStatus::Cancelled,
        JobStatus::Running,
        JobStatus::Queued,
    ];
    let counts = states.map(|it| (count(job, it), it)).into_iter().filter(|it| it.0 > 0);
    let counts = Vec::from_iter(counts.map(|(count, state)| format!("{count} {state}")));
    let leases = match &job.leases[..] {
        few @ ([_] | [_, _] | [_, _, _]) => {
            Vec::from_iter(few.iter().map(ToString::to_string)).join(", ")
        }
        many => many.len().to_string(),
    };
    let service = job.service.as_ref();
    let rows = [
        ("state", Some(state(job.state, job.exit_code))),
        (
            "because",
            job.detail.as_deref().map(|it| {
                Vec::from_iter(it.lines().map(|it| printable(it.trim()))).join("\n             ")
            }),
        ),
        ("notice", recall(job)),
        ("tasks", (!counts.is_empty()).then(|| counts.join(", "))),
        ("url", service.and_then(|it| it.url.clone())),
        ("shared at", service.and_then(|it| it.shared_url.clone())),
        ("key in", service.and_then(|it| Some(it.api_key_file.as_ref()?.display().to_string()))),
        (
            "replicas",
            service
                .filter(|it| it.url.is_some())
                .map(|it| format!("{} of version {} wanted", it.target, it.version)),
        ),
        ("submitted", Some(format_time(job.submitted_at))),
        ("leases", Some(leases)),
        ("charged", Some(format!("{} of {} USDC", cost(job), job.budget))),
        ("outputs", job.out.as_ref().map(|it| it.display().to_string())),
        ("checkpoint", job.checkpoint.as_ref().map(|it| it.display().to_string())),
    ];
    let rows = known_fields(rows);
    let name = job.name.as_ref().map(|it| format!(", {it}")).unwrap_or_default();
    let about = format!("Job {}{name}\n{rows}", job.job);
    if let Some(ServiceView { replicas, failure, .. }) = service {
        let replicas = (!replicas.is_empty()).then(|| show_replicas(replicas));
        let failure = failure.as_ref().map(|it| format!("The last failure: {it}"));
        return Vec::from_iter([replicas, Some(about), failure].into_iter().flatten()).join("\n\n");
    }
    if job.tasks.is_empty() { about } else { format!("{tasks}\n\n{about}") }
}

/// What each of a sweep's leases is doing, and how far the sweep has come.
pub(crate) fn show_progress(progress: &SweepProgress) -> String {
    let SweepProgress { tasks, succeeded, failed, estimate, leases } = progress;
    let rows = leases.iter().take(LEASES_SHOWN).map(|(lease, task)| {
        let (name, time) = task
            .as_ref()
            .map(|(name, seconds)| {
                (shortened(name, columns_of(std::io::stderr()), 30), rough_time(*seconds))
            })
            .unzip();
        [lease.to_string(), or_dash(name), or_dash(time)]
    });
    let more = leases.len().checked_sub(LEASES_SHOWN).filter(|it| *it > 0);
    let more = more.map(|it| format!("\nand {it} more leases")).unwrap_or_default();
    let leases = table(with_head(["LEASE", "TASK", "TIME"], rows));
    format!(
        "\n{leases}{more}\n{succeeded} of {tasks} done, {failed} failed, about {estimate} USDC so far"
    )
}
