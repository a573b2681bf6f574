//! Tells an agent how its jobs stand, and ends them.

use std::{fs, os::unix::fs::FileExt, path::Path, time::Duration};

use gpumart_buyer::{Event, JobResult, JobStatus, JobView, TaskView};
use gpumart_protocol::log::Stream;
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::call::{Answer, MAX_LISTED, MAX_TEXT_BYTES, MAX_WAIT_S, ToolCall, keep_end, pick};

/// How long an ended job's last outputs are waited for.
const SAVE_TIMEOUT: Duration = Duration::from_secs(20);
const JOB_FIELDS: [&str; 8] =
    ["job", "name", "box", "state", "exit_code", "detail", "budget", "charged"];
const TASK_FIELDS: [&str; 4] = ["name", "state", "exit_code", "log"];
const RECEIPT_FIELDS: [&str; 9] = [
    "lease",
    "gpu",
    "slice",
    "seconds",
    "charged",
    "refunded",
    "exit_code",
    "end_reason",
    "detail",
];

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Watch {
    /// The id of a job or of its lease, or the job's name
    #[serde(alias = "job")]
    lease: String,
    /// How long to wait for its end: 50 at most
    #[serde(default)]
    wait_seconds: u64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct End {
    /// The id of a job or of its lease, or the job's name
    #[serde(alias = "job")]
    lease: String,
}

fn row(job: &JobView) -> Value {
    let mut row = pick(job, &JOB_FIELDS);
    (job.estimate != job.charged).then(|| row["estimate"] = json!(job.estimate));
    job.leases.last().inspect(|it| row["lease"] = json!(it));
    job.service.as_ref().inspect(|it| row["url"] = json!(it.url));
    row
}

fn failed_tasks(job: &JobView) -> impl Iterator<Item = &TaskView> {
    job.tasks.iter().filter(|it| it.state == JobStatus::Failed)
}

fn cause(job: &JobView) -> String {
    let failure = job.service.as_ref().and_then(|it| it.failure.as_ref());
    let tasks = failed_tasks(job).next().map(|first| {
        let (failed, all) = (failed_tasks(job).count(), job.tasks.len());
        format!("{failed} of its {all} tasks failed, and `stderr` has the log of {}", first.name)
    });
    let code = job.exit_code.filter(|it| *it != 0).map(|it| format!("it exited with {it}"));
    let is_new = |why: &String| job.detail.as_ref().is_none_or(|it| !it.contains(why));
    let causes = [job.detail.clone(), tasks, code, failure.map(|it| it.why.clone()).filter(is_new)];
    format!("the job has failed: {}", Vec::from_iter(causes.into_iter().flatten()).join("; "))
}

fn end_of_file(path: &Path) -> std::io::Result<Vec<u8>> {
    let file = fs::File::open(path)?;
    let bytes = file.metadata()?.len();
    let mut end = vec![0; bytes.min(MAX_TEXT_BYTES as u64) as usize];
    file.read_exact_at(&mut end, bytes.saturating_sub(MAX_TEXT_BYTES as u64)).map(|()| end)
}

impl ToolCall {
    pub(super) async fn list_jobs(self) -> Answer {
        let mut jobs = self.buyer.jobs(0).await?;
        jobs.retain(|it| self.owns(it));
        jobs.reverse();
        jobs.sort_by_key(|it| it.state.is_over());
        let (agent, rows) = (&self.agent, Value::from_iter(jobs.iter().take(MAX_LISTED).map(row)));
        let (folders, secrets) = (&agent.folders.given, Vec::from_iter(agent.secrets.keys()));
        Ok(json!({ "jobs": rows, "job_count": jobs.len(), "folders": folders, "secrets": secrets }))
    }

    pub(super) async fn watch(self, Watch { lease, wait_seconds }: Watch) -> Answer {
        let wait = Duration::from_secs(wait_seconds.min(MAX_WAIT_S));
        self.report_within(&self.own_job(&lease).await?.job, wait).await
    }

    pub(super) async fn end(self, End { lease }: End) -> Answer {
        let job = self.own_job(&lease).await?.job;
        self.buyer.end(&job).await?;
        let mut report = self.report_within(&job, SAVE_TIMEOUT).await?;
        // Ending it has worked, whatever became of the job.
        report.as_object_mut().map(|it| ["error", "stdout", "stderr"].map(|name| it.remove(name)));
        Ok(report)
    }

    async fn report_within(&self, job: &str, wait: Duration) -> Answer {
        let wait = wait.max(Duration::from_millis(200));
        match timeout(wait, self.buyer.wait_for(job)).await {
            Ok(finished) => self.report(finished?, true).await,
            Err(_) => self.report(self.own_job(job).await?, false).await,
        }
    }

    /// The job with the end of its output. One that `is_finished` also has its receipt and its files.
    pub(super) async fn report(&self, job: JobView, is_finished: bool) -> Answer {
        let mut seen = row(&job);
        if job.state.is_over() && !is_finished {
            seen["state"] = json!("saving");
        } else if job.state == JobStatus::Failed {
            seen["error"] = json!(cause(&job));
        }
        if !job.tasks.is_empty() {
            let others = job.tasks.iter().filter(|it| it.state != JobStatus::Failed);
            let listed = failed_tasks(&job).chain(others).take(MAX_LISTED);
            seen["tasks"] = listed.map(|it| pick(it, &TASK_FIELDS)).collect();
            let succeeded = job.tasks.iter().filter(|it| it.state == JobStatus::Succeeded).count();
            [seen["task_count"], seen["succeeded"], seen["out"]] =
                [json!(job.tasks.len()), json!(succeeded), json!(job.out)];
            let log = failed_tasks(&job).find_map(|it| end_of_file(it.log.as_ref()?).ok());
            log.inspect(|it| seen["stderr"] = json!(self.shown(it)));
            return Ok(seen);
        }
        let (mut logs, mut tails) =
            (self.buyer.logs(job.job.clone(), false), [Vec::new(), Vec::new()]);
        while let Some(event) = logs.next_event().await {
            let Event::Output { stream, bytes } = event else { continue };
            keep_end(&mut tails[usize::from(stream == Stream::Stderr)], &bytes);
        }
        [seen["stdout"], seen["stderr"]] = tails.map(|it| self.shown(&it).into());
        if let Err(error) = logs.wait().await {
            seen["warning"] = error.message.into();
        }
        let Some(out) = job.out.filter(|_| is_finished) else { return Ok(seen) };
        match self.buyer.attach(job.job, Some(out.clone())).wait().await {
            Ok(JobResult::Finished(finished)) => {
                let files = Vec::from_iter(finished.files.iter().take(MAX_LISTED));
                [seen["files"], seen["file_count"], seen["out"]] =
                    [json!(files), json!(finished.files.len()), json!(out)];
                seen["receipt"] = pick(&finished, &RECEIPT_FIELDS);
            }
            Ok(_) => {}
            Err(error) => seen["warning"] = error.message.into(),
        }
        Ok(seen)
    }
}
