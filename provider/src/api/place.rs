//! Where a lease's work folder is: on this machine, or while its job runs in a cluster, in its pod.

use std::{sync::Arc, time::Duration};

use axum::{
    extract::{Request, State},
    http::{HeaderValue, StatusCode, header},
    middleware::Next,
    response::Response,
};
use gpumart_node::http::{self, ApiError};
use gpumart_protocol::{
    LeaseId, Limits,
    api::{LeaseState, LeaseStatus},
};
use tokio::sync::{Mutex, watch};

use super::{Lease, Leases, tunnels::enter};
use crate::{disk::Disk, job::JobFolder, link, workdir::Uploads};

/// How long a call waits for a folder that is on its way to a pod, or back.
const MOVE_PATIENCE: Duration = Duration::from_secs(20);

/// What the routes of a work folder need of its lease.
#[derive(Clone)]
pub(crate) struct Files {
    pub(super) folder: JobFolder,
    pub(super) limits: Limits,
    pub(super) uploads: Arc<Mutex<Uploads>>,
    status: Option<watch::Receiver<LeaseStatus>>,
    disk: Option<(Arc<Disk>, LeaseId)>,
}

impl Files {
    pub(super) fn of(lease: &Lease) -> Self {
        let status = Some(lease.status.clone());
        Self {
            status,
            ..Self::in_pod(lease.job.folder.clone(), lease.terms.limits, lease.uploads.clone())
        }
    }

    pub(crate) fn in_pod(folder: JobFolder, limits: Limits, uploads: Arc<Mutex<Uploads>>) -> Self {
        Self { folder, limits, uploads, status: None, disk: None }
    }

    /// Makes room for the folder to grow to `bytes`. A lease that waits for its hardware has no disk
    /// reserved, and gets only what nobody needs.
    pub(super) async fn make_room(&self, bytes: u64) -> Result<(), ApiError> {
        let Some(((disk, id), status)) = self.disk.as_ref().zip(self.status.as_ref()) else {
            return Ok(());
        };
        let waits = status.borrow().waiting;
        if !waits {
            disk.claim(*id).await;
        } else if !disk.lend(*id, bytes).await {
            return Err(ApiError::conflict(
                "no_disk",
                "this host has no room for more until the lease has its hardware",
            ));
        }
        Ok(())
    }

    pub(super) fn state(&self) -> LeaseState {
        self.status.as_ref().map_or(LeaseState::Running, |status| status.borrow().state)
    }
}

pub(super) async fn find(
    State(leases): State<Arc<Leases>>,
    lease: Lease,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    if lease.job.site.cluster.is_some() {
        if lease.state() == LeaseState::Starting && !lease.status.borrow().waiting {
            wait_until(&lease, LeaseState::Running).await;
        }
        let is_here = |it: &LeaseStatus| {
            matches!(it.state, LeaseState::Held | LeaseState::Ended) || it.waiting
        };
        if !is_here(&lease.status.borrow()) {
            match enter(&lease, &link::Request::Pod(link::pod::Request::Files(lease.terms.limits)))
                .await
            {
                Ok(stream) => return forward(stream, request).await,
                Err(error)
                    if lease.state() == LeaseState::Starting
                        || !wait_until(&lease, LeaseState::Ended).await =>
                {
                    return Err(error);
                }
                Err(_) => {}
            }
        }
    }
    request.extensions_mut().insert(Files {
        disk: Some((leases.world.disk.clone(), lease.terms.lease)),
        ..Files::of(&lease)
    });
    Ok(next.run(request).await)
}

async fn wait_until(lease: &Lease, state: LeaseState) -> bool {
    let mut status = lease.status.clone();
    let _ = tokio::time::timeout(MOVE_PATIENCE, status.wait_for(|it| it.state >= state))
        .await
        .map(drop);
    lease.state() >= state
}

/// The job can take over the far end, so it gets no header, and sets none.
async fn forward(pod: tokio::net::UnixStream, mut request: Request) -> Result<Response, ApiError> {
    request.headers_mut().clear();
    let answer =
        http::exchange(pod, request).await.ok().filter(|it| !it.status().is_informational());
    let lost =
        || ApiError::new(StatusCode::BAD_GATEWAY, "no_answer", "the container does not answer");
    let mut answer = answer.ok_or_else(lost)?;
    let is_json =
        answer.headers().get(header::CONTENT_TYPE).is_some_and(|it| it == "application/json");
    let kind = if is_json { "application/json" } else { "application/octet-stream" };
    answer.headers_mut().clear();
    answer.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
    Ok(answer)
}
