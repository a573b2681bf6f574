//! The tasks of a job that runs once for each. A lease runs one at a time, and remembers the last.

use std::time::{Duration, Instant};

use axum::{Json, body::Body};
use gpumart_guest::file_api::folder_error;
use gpumart_net::http::{ApiError, Params};
use gpumart_protocol::api::{LeaseState, TaskRequest, TaskStatus};
use gpumart_runtime::job::poll_pause;
use serde::Deserialize;
use tokio::time::sleep;
use utoipa::IntoParams;

use super::{ApiResult, Lease, MAX_WAIT_S, json_body};

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(default, deny_unknown_fields)]
pub(super) struct TaskQuery {
    /// Seconds to wait for the end of the task, or of the lease.
    wait: u64,
}

/// Starts the next task, unless it has been sent already.
#[utoipa::path(
    put, path = "/v1/leases/{id}/task", security(("lease" = [])), operation_id = "start_task",
    params(("id" = gpumart_protocol::LeaseId, Path), TaskQuery),
    request_body = TaskRequest,
    responses((status = OK, body = TaskStatus)),
)]
pub(super) async fn start(
    lease: Lease,
    query: Params<TaskQuery>,
    body: Body,
) -> ApiResult<Json<TaskStatus>> {
    let (task, folder): (TaskRequest, _) = (json_body(body).await?, &lease.job.folder);
    let turn = lease.uploads.lock().await;
    let sent = folder.task().map_or(0, |it| it.number);
    if task.number != sent && lease.state() != LeaseState::Ended {
        let mut job = folder.spec().map_err(ApiError::internal)?.job;
        if !job.runs_tasks {
            return Err(ApiError::conflict("no_tasks", "the job was not made with `runs_tasks`"));
        }
        job.env.extend(task.env.clone());
        job.validate().map_err(|why| ApiError::bad_request("bad_request", why))?;
        let last = folder.task_status();
        if task.number != sent + 1 || (sent > 0 && (last.number < sent || last.exit_code.is_none()))
        {
            let message = format!("the next task is number {}, once the last has ended", sent + 1);
            return Err(ApiError::conflict("bad_task", message));
        }
        folder.put_task(&task).map_err(folder_error)?;
    }
    drop(turn);
    Ok(status(lease, query).await)
}

/// The newest task that has started.
#[utoipa::path(
    get, path = "/v1/leases/{id}/task", security(("lease" = [])), operation_id = "task",
    params(("id" = gpumart_protocol::LeaseId, Path), TaskQuery),
    responses((status = OK, body = TaskStatus)),
)]
pub(super) async fn status(lease: Lease, Params(query): Params<TaskQuery>) -> Json<TaskStatus> {
    let (folder, began) = (&lease.job.folder, Instant::now());
    let (sent, wait) = (folder.task().map_or(0, |it| it.number), query.wait.min(MAX_WAIT_S));
    loop {
        // The state is read first, since a worker records its task before its lease ends.
        let (has_ended, status) = (lease.state() == LeaseState::Ended, folder.task_status());
        let is_done = status.number == sent && status.exit_code.is_some();
        if is_done || has_ended || began.elapsed() >= Duration::from_secs(wait) {
            return Json(status);
        }
        // A lease is paid for while it waits for its next task, so look more often than for a log.
        sleep(poll_pause(began) / 4).await;
    }
}
