//! The lease API's routes, its bearer tokens, and the calls that read or end a lease.

mod devices;
mod paid;
mod place;
mod shares;
mod stdio;
mod tasks;
mod tunnels;
mod volumes;

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    body::Body,
    extract::{FromRequestParts, State},
    http::{StatusCode, header::AUTHORIZATION, request::Parts},
    middleware::from_fn_with_state,
    routing::{any, delete, get, post, put},
};
use gpumart_guest::file_api::{self, FileApi};
use gpumart_net::http::{ApiError, ConnPriority, Params, blocking, openapi, path_part, read_body};
use gpumart_protocol::{
    LeaseId,
    api::{JobSecrets, LeaseState, LeaseStatus, RaiseLimit, keeper_token},
};
use serde::{Deserialize, de::DeserializeOwned};
use subtle::ConstantTimeEq;
use tokio::time::timeout;
use utoipa::{IntoParams, OpenApi};

pub(crate) use self::place::resume_snapshots;
use crate::{lease, system_env::SystemEnv, worker_job::WorkerJob};

type Lease = lease::Lease<WorkerJob>;
type Leases = lease::Leases<SystemEnv>;
type ApiResult<T> = Result<T, ApiError>;

/// The longest that a call waits for a lease to change.
const MAX_WAIT_S: u64 = 60;
/// How long `start` waits for the hold to end, and `end` waits for the receipt.
const COMMAND_WAIT_S: u64 = 30;
/// Fits a command with the longest arguments allowed.
const MAX_JSON_BYTES: usize = 256 * 1024;

#[derive(OpenApi)]
#[openapi(
    info(title = "gpumart provider", description = "The lease API. It is paid by x402."),
    paths(
        paid::create,
        paid::create_volume,
        paid::extend,
        status,
        start,
        end,
        raise_limit,
        fetched,
        tasks::start,
        tasks::status,
        devices::metrics,
        devices::reports,
        devices::challenge,
        stdio::logs,
        stdio::stdin,
        place::take,
        secrets,
        tunnels::exec,
        tunnels::ssh,
        tunnels::port,
        shares::list,
        shares::create,
        shares::revoke,
        volumes::attach,
        volumes::fill,
        volumes::pack,
        volumes::save,
        volumes::unpack,
    ),
    components(schemas(gpumart_protocol::log::Stream))
)]
struct ApiDoc;

pub(crate) fn router(leases: Arc<Leases>) -> Router {
    let unserved = from_fn_with_state(leases.clone(), paid::note_unserved);
    Router::new()
        .route("/v1/leases", post(paid::create).layer(unserved.clone()))
        .route("/v1/leases/volume", post(paid::create_volume).layer(unserved.clone()))
        .route("/v1/leases/{id}", get(status).delete(end))
        .route("/v1/leases/{id}/extend", post(paid::extend).layer(unserved))
        .route("/v1/leases/{id}/start", post(start))
        .route("/v1/leases/{id}/limit", post(raise_limit))
        .route("/v1/leases/{id}/fetched", post(fetched))
        .route("/v1/leases/{id}/task", get(tasks::status).put(tasks::start))
        .route("/v1/leases/{id}/metrics", get(devices::metrics))
        .route("/v1/leases/{id}/reports", post(devices::reports))
        .route("/v1/leases/{id}/challenge", get(devices::challenge))
        .route("/v1/leases/{id}/logs", get(stdio::logs))
        .route("/v1/leases/{id}/stdin", post(stdio::stdin))
        .route("/v1/leases/{id}/secrets", put(secrets))
        .route("/v1/leases/{id}/take", post(place::take))
        .route("/v1/leases/{id}/attach", post(volumes::attach))
        .route("/v1/leases/{id}/fill", post(volumes::fill))
        .route("/v1/leases/{id}/archive", get(volumes::pack).put(volumes::unpack))
        .route("/v1/leases/{id}/save", post(volumes::save))
        .route("/v1/leases/{id}/exec", post(tunnels::exec))
        .route("/v1/leases/{id}/ssh", get(tunnels::ssh))
        .route("/v1/leases/{id}/ports/{port}", get(tunnels::port))
        .route("/v1/leases/{id}/shares", get(shares::list).post(shares::create))
        .route("/v1/leases/{id}/shares/{port}", delete(shares::revoke))
        .route("/v1/shares/{*rest}", any(shares::visit))
        .with_state(leases.clone())
        .merge(file_api::routes().route_layer(from_fn_with_state(leases, place::find)))
        .merge(openapi::router(ApiDoc::openapi().merge_from(FileApi::openapi())))
}

fn is_same_secret(shown: &str, kept: &str) -> bool {
    shown.as_bytes().ct_eq(kept.as_bytes()).into()
}

async fn json_body<T: DeserializeOwned>(body: Body) -> ApiResult<T> {
    parse_json(&read_body(body, MAX_JSON_BYTES).await?)
}

fn parse_json<T: DeserializeOwned>(bytes: &[u8]) -> ApiResult<T> {
    serde_json::from_slice(bytes).map_err(|error| ApiError::bad_request("bad_request", error))
}

/// Finds the lease that a request names. Returns whether its token is the lease's own, and not
/// the keeper token.
async fn authorize(parts: &mut Parts, leases: &Leases) -> ApiResult<(Lease, bool)> {
    let unknown = || ApiError::not_found("there is no such lease");
    let id: LeaseId = path_part(parts, "id").await?.parse().map_err(|_| unknown())?;
    let header = parts.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    let (scheme, shown) = header.and_then(|value| value.split_once(' ')).unwrap_or_default();
    let token = leases.env.token(id);
    let is_buyers = is_same_secret(shown.trim(), &token);
    let is_token = is_buyers || is_same_secret(shown.trim(), &keeper_token(&token));
    if !is_token || !scheme.eq_ignore_ascii_case("bearer") {
        let message = "this call needs the lease's token, as `Authorization: Bearer …`";
        return Err(ApiError::new(StatusCode::UNAUTHORIZED, "unauthorized", message));
    }
    let lease = leases.find(id).await?.ok_or_else(unknown)?;
    parts.extensions.get().inspect(|priority: &&ConnPriority| priority.mark_paid());
    // A keeper cannot upload, so its calls must not keep a hold from being abandoned.
    is_buyers.then(|| lease.note_call());
    Ok((lease, is_buyers))
}

/// Finds another lease of the caller's.
async fn find_other(leases: &Leases, id: LeaseId, token: &str) -> ApiResult<Lease> {
    let found =
        if is_same_secret(token, &leases.env.token(id)) { leases.find(id).await? } else { None };
    found.ok_or_else(|| ApiError::not_found("no lease has that token"))
}

/// A handler that takes a [`Lease`] is called only with that lease's token.
impl FromRequestParts<Arc<Leases>> for Lease {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, leases: &Arc<Leases>) -> ApiResult<Self> {
        let (lease, is_buyers) = authorize(parts, leases).await?;
        let message = "a keeper token can only read the status and extend";
        is_buyers
            .then_some(lease)
            .ok_or_else(|| ApiError::new(StatusCode::FORBIDDEN, "keeper_token", message))
    }
}

/// A lease whose caller has its token, or its keeper token.
struct PaidLease(Lease);

impl FromRequestParts<Arc<Leases>> for PaidLease {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, leases: &Arc<Leases>) -> ApiResult<Self> {
        Ok(Self(authorize(parts, leases).await?.0))
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct StatusQuery {
    /// Seconds to wait for the receipt.
    #[serde(default)]
    wait: u64,
    /// Ends the wait sooner, once the lease is past this state.
    past: Option<LeaseState>,
}

/// A lease's status, and once it is settled, its receipt.
#[utoipa::path(
    get, path = "/v1/leases/{id}", security(("lease" = [])),
    params(("id" = LeaseId, Path), StatusQuery),
    responses((status = OK, body = LeaseStatus)),
)]
async fn status(
    State(leases): State<Arc<Leases>>,
    PaidLease(lease): PaidLease,
    Params(wait): Params<StatusQuery>,
) -> Json<LeaseStatus> {
    let folder = lease.is_volume.then(|| lease.job.folder.clone());
    let Json(status) = await_status(lease, wait.wait.min(MAX_WAIT_S), wait.past).await;
    Json(LeaseStatus { writer: folder.and_then(|it| leases.writer_of(&it)), ..status })
}

/// Replaces the variables, secrets and registry login of a held lease's job.
#[utoipa::path(
    put, path = "/v1/leases/{id}/secrets", security(("lease" = [])),
    params(("id" = LeaseId, Path)),
    request_body = JobSecrets,
    responses((status = NO_CONTENT)),
)]
async fn secrets(lease: Lease, body: Body) -> ApiResult<StatusCode> {
    let JobSecrets { secrets, env, registry } = json_body(body).await?;
    let (folder, _turn) = (lease.job.folder.clone(), lease.uploads.lock().await);
    if lease.state() != LeaseState::Held {
        return Err(ApiError::conflict("not_held", "secrets are sent while the lease is held"));
    }
    let change = move || {
        folder.change_spec(|spec| {
            (spec.job.secrets, spec.job.env, spec.job.registry) = (secrets, env, registry);
            spec.job.validate().map_err(|why| ApiError::bad_request("bad_request", why))?;
            let _ = std::fs::remove_file(folder.secrets());
            folder.put_secrets(&mut spec.job).map_err(ApiError::internal)
        })
    };
    blocking(move || change().map_err(ApiError::internal)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Ends a lease's hold, and starts its job.
#[utoipa::path(
    post, path = "/v1/leases/{id}/start", security(("lease" = [])),
    params(("id" = LeaseId, Path)),
    responses((status = OK, body = LeaseStatus)),
)]
async fn start(State(leases): State<Arc<Leases>>, lease: Lease) -> Json<LeaseStatus> {
    leases.env.disk.claim(lease.terms.lease).await;
    devices::stop_prover(&lease).await;
    lease.start().await;
    await_status(lease, COMMAND_WAIT_S, Some(LeaseState::Held)).await
}

/// Ends the lease, and waits a little for its receipt. A volume's files are deleted.
#[utoipa::path(
    delete, path = "/v1/leases/{id}", security(("lease" = [])),
    params(("id" = LeaseId, Path)),
    responses((status = OK, body = LeaseStatus)),
)]
async fn end(State(leases): State<Arc<Leases>>, lease: Lease) -> ApiResult<Json<LeaseStatus>> {
    if lease.is_volume {
        volumes::delete(&leases, &lease).await?;
    }
    devices::stop_prover(&lease).await;
    lease.stop().await;
    Ok(await_status(lease, COMMAND_WAIT_S, None).await)
}

/// Raises the job's time limit.
#[utoipa::path(
    post, path = "/v1/leases/{id}/limit", security(("lease" = [])),
    params(("id" = LeaseId, Path)),
    request_body = RaiseLimit,
    responses((status = NO_CONTENT)),
)]
async fn raise_limit(lease: Lease, body: Body) -> ApiResult<StatusCode> {
    let RaiseLimit { seconds } = json_body(body).await?;
    lease.raise_limit(seconds).await.map(|()| StatusCode::NO_CONTENT)
}

/// Says that an ended lease's outputs are saved, so that they need not stay for seven days.
#[utoipa::path(
    post, path = "/v1/leases/{id}/fetched", security(("lease" = [])),
    params(("id" = LeaseId, Path)),
    responses((status = NO_CONTENT)),
)]
async fn fetched(lease: Lease) -> ApiResult<StatusCode> {
    if lease.state() != LeaseState::Ended {
        return Err(ApiError::conflict("not_ended", "the lease has not ended"));
    }
    std::fs::File::create(lease.job.folder.fetched()).map_err(file_api::folder_error)?;
    Ok(StatusCode::NO_CONTENT)
}

async fn await_status(
    mut lease: Lease,
    seconds: u64,
    past: Option<LeaseState>,
) -> Json<LeaseStatus> {
    let arrived = |status: &LeaseStatus| {
        status.receipt.is_some() || past.is_some_and(|past| status.state > past)
    };
    let _ = timeout(Duration::from_secs(seconds), lease.status.wait_for(arrived)).await;
    let mut status = lease.status.borrow().clone();
    if status.state == LeaseState::Starting {
        status.pull = lease.job.folder.status().pull;
    }
    Json(status)
}
