//! The lease API's routes, its bearer tokens, and the calls that read or end a lease.

mod files;
mod paid;
mod stdio;

use std::{collections::HashMap, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::{FromRequestParts, Path},
    http::{StatusCode, header::AUTHORIZATION, request::Parts},
    routing::{get, post},
};
use gpumart_node::http::{ApiError, Params};
use gpumart_protocol::{
    LeaseId,
    api::{LeaseState, LeaseStatus},
};
use serde::Deserialize;
use subtle::ConstantTimeEq;

use crate::{
    job::WorkerJob,
    lease::{self, Command, Event},
    machine::Machine,
};

type Lease = lease::Lease<WorkerJob>;
type Leases = lease::Leases<Machine>;

/// The longest that a call waits for a lease to change.
const MAX_WAIT_S: u64 = 60;
/// How long a start waits to be seen, and an end for its receipt.
const COMMAND_WAIT_S: u64 = 30;

pub(crate) fn router(leases: Arc<Leases>) -> Router {
    Router::new()
        .route("/v1/leases", post(paid::create))
        .route("/v1/leases/{id}", get(status).delete(end))
        .route("/v1/leases/{id}/extend", post(paid::extend))
        .route("/v1/leases/{id}/start", post(start))
        .route("/v1/leases/{id}/logs", get(stdio::logs))
        .route("/v1/leases/{id}/stdin", post(stdio::stdin))
        .route("/v1/leases/{id}/files", get(files::list))
        .route("/v1/leases/{id}/files/{*path}", get(files::download).put(files::upload))
        .with_state(leases)
}

/// A named part of the request's path.
async fn path_part(parts: &mut Parts, name: &str) -> Result<String, ApiError> {
    let all = Path::<HashMap<String, String>>::from_request_parts(parts, &()).await;
    let mut all = all.map_err(|error| ApiError::bad_request("bad_path", error))?;
    Ok(all.remove(name).unwrap_or_default())
}

/// A handler that takes a [`Lease`] is called only with that lease's token.
impl FromRequestParts<Arc<Leases>> for Lease {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, leases: &Arc<Leases>) -> Result<Self, ApiError> {
        let unknown =
            || ApiError::new(StatusCode::NOT_FOUND, "not_found", "there is no such lease");
        let id: LeaseId = path_part(parts, "id").await?.parse().map_err(|_| unknown())?;
        let header = parts.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        let (scheme, token) = header.and_then(|value| value.split_once(' ')).unwrap_or_default();
        let genuine: bool = token.trim().as_bytes().ct_eq(leases.world.token(id).as_bytes()).into();
        if !(genuine && scheme.eq_ignore_ascii_case("bearer")) {
            let message = "this call needs the lease's token, as `Authorization: Bearer …`";
            return Err(ApiError::new(StatusCode::UNAUTHORIZED, "unauthorized", message));
        }
        let lease = leases.find(id).await?.ok_or_else(unknown)?;
        if lease.state() == LeaseState::Held {
            let _ = lease.commands.try_send(Command::Apply(Event::Heard));
        }
        Ok(lease)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Wait {
    /// Seconds to wait for the receipt.
    #[serde(default)]
    wait: u64,
    /// Ends the wait sooner, once the lease is past this state.
    past: Option<LeaseState>,
}

async fn status(lease: Lease, Params(wait): Params<Wait>) -> Json<LeaseStatus> {
    await_status(lease, wait.wait.min(MAX_WAIT_S), wait.past).await
}

async fn start(lease: Lease) -> Json<LeaseStatus> {
    // A lease that has ended takes no command, and its status says so.
    let _ = lease.commands.send(Command::Apply(Event::Start)).await;
    await_status(lease, COMMAND_WAIT_S, Some(LeaseState::Held)).await
}

async fn end(lease: Lease) -> Json<LeaseStatus> {
    lease.stop().await;
    await_status(lease, COMMAND_WAIT_S, None).await
}

async fn await_status(
    mut lease: Lease,
    seconds: u64,
    past: Option<LeaseState>,
) -> Json<LeaseStatus> {
    let arrived = |status: &LeaseStatus| {
        status.receipt.is_some() || past.is_some_and(|past| status.state > past)
    };
    let _ =
        tokio::time::timeout(Duration::from_secs(seconds), lease.status.wait_for(arrived)).await;
    Json(lease.status.borrow().clone())
}

/// Runs file work off the async threads.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::task::spawn_blocking(work).await.map_err(ApiError::internal)?
}

fn folder_error(error: std::io::Error) -> ApiError {
    if error.kind() == std::io::ErrorKind::NotFound {
        return ApiError::new(StatusCode::GONE, "gone", "the lease's files are no longer kept");
    }
    ApiError::internal(error)
}
