//! Routes for a lease's devices: metrics, signed reports, and challenges.

use std::{os::unix::net::UnixStream, sync::Arc, time::Duration};

use axum::{
    Json,
    body::Body,
    extract::{Request, State},
    http::StatusCode,
    response::Response,
};
use gpumart_attest::report::nonce_for;
use gpumart_net::http::{ApiError, blocking};
use gpumart_protocol::api::{AskReports, LeaseState, Metrics, Reading, Reports};
use tokio::sync::OwnedSemaphorePermit;

use super::{ApiResult, Lease, Leases, json_body, tunnels};

/// Allows for both challenges at their slowest, plus the verifier's own work between them.
const PROVER_TIMEOUT: Duration = Duration::from_secs(600);
const PROVER_EXIT: Duration = Duration::from_secs(10);

/// The current readings of the lease's devices.
#[utoipa::path(
    get, path = "/v1/leases/{id}/metrics", security(("lease" = [])),
    params(("id" = gpumart_protocol::LeaseId, Path)),
    responses((status = OK, body = Metrics)),
)]
pub(crate) async fn metrics(lease: Lease) -> ApiResult<Json<Metrics>> {
    if lease.state() == LeaseState::Ended {
        return Err(ApiError::ended());
    }
    let unknown = || lease.terms.devices.iter().cloned().map(Reading::unknown).collect();
    let devices = lease.job.devices.readings(lease.terms.lease).unwrap_or_else(unknown);
    Ok(Json(Metrics { devices, mean_utilization: lease.status.borrow().mean_utilization }))
}

/// A signed report of each card.
#[utoipa::path(
    post, path = "/v1/leases/{id}/reports", security(("lease" = [])),
    params(("id" = gpumart_protocol::LeaseId, Path)),
    request_body = AskReports,
    responses((status = OK, body = Reports)),
)]
pub(super) async fn reports(
    State(leases): State<Arc<Leases>>,
    lease: Lease,
    body: Body,
) -> ApiResult<Json<Reports>> {
    let AskReports { salt } = json_body(body).await?;
    if lease.state() == LeaseState::Ended {
        return Err(ApiError::ended());
    }
    let turn = check_permit(&lease)?;
    let nonce = nonce_for(leases.seller.identity.key(), salt);
    blocking(move || {
        let signed = lease.job.devices.reports(&lease.terms.devices, nonce);
        drop(turn);
        let unsigned = "only a whole card in confidential-compute mode signs a report";
        let failed =
            |why| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "no_report", format!("{why:#}"));
        let reports = signed.ok_or_else(|| ApiError::conflict("not_confidential", unsigned))?;
        Ok(Json(Reports { reports: reports.map_err(failed)? }))
    })
    .await
}

/// A tunnel to a prover. It needs all of the devices' memory, so it runs only before the job.
#[utoipa::path(
    get, path = "/v1/leases/{id}/challenge", security(("lease" = [])),
    params(("id" = gpumart_protocol::LeaseId, Path)),
    responses((status = SWITCHING_PROTOCOLS, description = "With `Upgrade: tcp`, a tunnel")),
)]
pub(super) async fn challenge(mut lease: Lease, mut request: Request) -> ApiResult<Response> {
    let caller = tunnels::caller(&mut request)?;
    if lease.state() != LeaseState::Held {
        let message = "a lease takes challenges only while it is held";
        return Err(ApiError::conflict("not_held", message));
    }
    let turn = check_permit(&lease)?;
    let started = UnixStream::pair().and_then(|(near, far)| {
        near.set_nonblocking(true)?;
        Ok((tokio::net::UnixStream::from_std(near)?, lease.job.prove(far)?))
    });
    let (stream, mut prover) = started.map_err(ApiError::internal)?;
    tokio::spawn(async move {
        tokio::select! {
            _ = prover.wait() => {}
            _ = lease.status.wait_for(|status| status.state > LeaseState::Held) => {}
            () = lease.hold_ended.cancelled() => {}
            () = tokio::time::sleep(PROVER_TIMEOUT) => {}
        }
        let _ = prover.kill().await;
        drop(turn);
    });
    caller.accept(stream)
}

/// Stops any prover, and waits until the devices' memory is free for the job or the next lease.
pub(super) async fn stop_prover(lease: &Lease) {
    lease.hold_ended.cancel();
    let _ = tokio::time::timeout(PROVER_EXIT, lease.check_permit.acquire()).await;
}

/// Takes the permit to check a lease's devices. Fails while another lease may still be using them.
fn check_permit(lease: &Lease) -> ApiResult<OwnedSemaphorePermit> {
    if lease.status.borrow().waiting {
        return Err(ApiError::conflict("waiting", "the lease does not have its devices yet"));
    }
    let turn = lease.check_permit.clone().try_acquire_owned();
    turn.map_err(|_| ApiError::conflict("busy", "the lease's devices are being checked"))
}
