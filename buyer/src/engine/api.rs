//! The engine's API: HTTP on a Unix socket, in a folder that only its user can enter.

use std::sync::Arc;

use axum::{
    Json, Router,
    body::Body,
    extract::{Path, State},
    http::StatusCode,
    routing::{get, post},
};
use gpumart_jobs::{Error, ErrorKind};
use gpumart_net::http::{ApiError, read_body};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Engine;
use crate::{
    job::{JobResult, JobView},
    launcher::EngineInfo,
    spec::JobSpec,
    status::ServiceStatus,
};

/// Fits a job's largest arguments and a sweep's longest lists.
const MAX_BODY_BYTES: usize = 16 << 20;

type Shared = State<Arc<Engine>>;
type Answer<T> = Result<Json<T>, ApiError>;

pub(super) fn router(engine: Arc<Engine>) -> Router {
    Router::new()
        .route("/v1/engine", get(info).delete(stop))
        .route("/v1/engine/wake", post(wake))
        .route("/v1/jobs", get(list).post(submit))
        .route("/v1/jobs/{name}", get(show).delete(end))
        .route("/v1/jobs/{name}/status", get(status))
        .route("/v1/jobs/{name}/extend", post(extend))
        .with_state(engine)
}

fn refusal(Error { kind, message }: Error) -> ApiError {
    let status =
        if kind == ErrorKind::InvalidSpec { StatusCode::BAD_REQUEST } else { StatusCode::CONFLICT };
    ApiError::new(status, json!(kind).as_str().unwrap_or_default(), message)
}

async fn parse<T: DeserializeOwned>(body: Body) -> Result<T, ApiError> {
    serde_json::from_slice(&read_body(body, MAX_BODY_BYTES).await?)
        .map_err(|why| ApiError::bad_request("bad_request", why))
}

async fn info(State(engine): Shared) -> Json<EngineInfo> {
    let open_requests = engine.buyer.services.lock().values().map(|it| it.balancer.open()).sum();
    Json(EngineInfo { open_requests, ..engine.info.clone() })
}

async fn wake(State(engine): Shared) -> Json<EngineInfo> {
    engine.woken.notify_one();
    info(State(engine)).await
}

async fn stop(State(engine): Shared) -> Json<EngineInfo> {
    // The answer leaves before the process does.
    let info = info(State(engine.clone())).await;
    tokio::spawn(async move {
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        engine.stopped.cancel();
    });
    info
}

async fn list(State(engine): Shared) -> Answer<Vec<JobView>> {
    engine.buyer.jobs(u64::MAX).await.map(Json).map_err(refusal)
}

async fn show(State(engine): Shared, Path(name): Path<String>) -> Answer<JobView> {
    engine.buyer.job(&name).await.map(Json).map_err(ApiError::not_found)
}

async fn status(State(engine): Shared, Path(name): Path<String>) -> Answer<ServiceStatus> {
    let served = |id: &str| Some(Json(engine.buyer.services.lock().get(id)?.status.lock().clone()));
    match served(&name) {
        Some(status) => Ok(status),
        None => {
            let id = engine.buyer.job(&name).await.map_err(ApiError::not_found)?.job;
            served(&id)
                .ok_or_else(|| ApiError::not_found("it is no service that the engine serves"))
        }
    }
}

async fn submit(State(engine): Shared, body: Body) -> Answer<Value> {
    let spec: JobSpec = parse(body).await?;
    let invalid = |why| ApiError::bad_request("invalid_spec", format!("{why:#}"));
    spec.check_for_engine().map_err(invalid)?;
    Ok(Json(match engine.buyer.submit(spec).wait().await.map_err(refusal)? {
        JobResult::Detached(detached) => json!(detached),
        JobResult::Finished(finished) => json!(finished),
        JobResult::Tasks(view) => json!(view),
    }))
}

async fn end(State(engine): Shared, Path(name): Path<String>) -> Answer<JobView> {
    let job = engine.buyer.job(&name).await.map_err(ApiError::not_found)?.job;
    engine.buyer.end(&job).await.map_err(refusal)?;
    engine.buyer.job(&job).await.map(Json).map_err(refusal)
}

async fn extend(State(engine): Shared, Path(name): Path<String>, body: Body) -> Answer<JobView> {
    let job = engine.buyer.job(&name).await.map_err(ApiError::not_found)?.job;
    engine.buyer.extend(&job, parse(body).await?).await.map(Json).map_err(refusal)
}
