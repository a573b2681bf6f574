//! Routes file calls to a lease's work folder, which is on this machine or in the job's pod.

use std::{fs, io::ErrorKind::DirectoryNotEmpty, path::PathBuf, sync::Arc, time::Duration};

use axum::{
    body::Body,
    extract::{Request, State},
    http::{HeaderValue, Method, StatusCode, header::CONTENT_TYPE},
    middleware::Next,
    response::Response,
};
use gpumart_guest::{
    DataFolder,
    file_api::{self, Files, FolderHolder, folder_error, not_held, run_scan},
    file_cache::BuyerCache,
    internet::Internet,
    link,
    workdir::{Bounds, WorkDir},
};
use gpumart_net::http::{self, ApiError};
use gpumart_protocol::{
    B256, Sales, WorkPath,
    api::{LeaseState, LeaseStatus, TakeWork},
};

use super::{
    ApiResult, Lease, Leases, find_other, json_body,
    tunnels::{connect_agent, no_answer},
};
use crate::{disk::Disk, system_env::SystemEnv};

/// How long a call waits for a folder that is being copied to a pod, or back.
const MOVE_TIMEOUT: Duration = Duration::from_secs(20);

/// A work folder on the daemon's own disk.
struct HostDisk {
    lease: Lease,
    disk: Arc<Disk>,
    internet: Option<Internet>,
}

#[async_trait::async_trait]
impl FolderHolder for HostDisk {
    fn state(&self) -> LeaseState {
        self.lease.state()
    }

    fn bounds(&self) -> ApiResult<Bounds> {
        bounds(&self.lease)
    }

    fn internet(&self) -> Option<Internet> {
        self.internet.clone()
    }

    fn mounted(&self, path: &WorkPath) -> Option<(PathBuf, Option<WorkPath>)> {
        let folder = &self.lease.job.folder;
        let uploads = folder.spec().ok()?.job.mounts.into_values();
        let (number, rest) =
            (0..).zip(uploads).find_map(|(at, it)| Some((at, path.below(&it)?)))?;
        Some((folder.mounts().join(u32::to_string(&number)), rest.parse().ok()))
    }

    fn cache(&self, key: B256) -> Option<BuyerCache> {
        Some(self.disk.cache.of(&self.lease.channel.payer().to_string(), key))
    }

    /// A lease that waits for its hardware has no disk reserved, so it gets only spare room.
    async fn make_room(&self, bytes: u64) -> ApiResult<()> {
        let (id, waits) = (self.lease.terms.lease, self.lease.status.borrow().waiting);
        if !waits {
            self.disk.claim(id).await;
        } else if !self.disk.lend(id, bytes).await {
            let message = "this host has no room for more until the lease has its hardware";
            return Err(ApiError::conflict("no_disk", message));
        }
        Ok(())
    }
}

fn bounds(lease: &Lease) -> ApiResult<Bounds> {
    Ok(lease.job.capabilities()?.map_or(Bounds::CONTAINER, |it| it.bounds))
}

pub(super) async fn find(
    State(leases): State<Arc<Leases>>,
    lease: Lease,
    mut request: Request,
    next: Next,
) -> ApiResult<Response> {
    let is_read = request.method() == Method::GET
        || request.uri().path().ends_with("/fetch") && request.method() == Method::POST;
    if lease.is_volume && !is_read {
        leases.check_unused(&lease.job.folder)?;
    }
    leases.stage(&lease, !is_read).await?;
    if lease.job.config.is_remote() && !lease.is_volume {
        if lease.state() == LeaseState::Starting && !lease.status.borrow().waiting {
            wait_until(&lease, LeaseState::Running).await;
        }
        let is_here = |it: &LeaseStatus| {
            matches!(it.state, LeaseState::Held | LeaseState::Ended) || it.waiting
        };
        if !is_here(&lease.status.borrow()) {
            let files = link::Request::Pod(link::pod::Request::Files(lease.terms.limits));
            match connect_agent(&lease, &files).await {
                Ok(stream) => return forward(stream, request).await,
                Err(error) if lease.state() == LeaseState::Starting => return Err(error),
                Err(error) if !wait_until(&lease, LeaseState::Ended).await => return Err(error),
                Err(_) => {}
            }
        }
    }
    request.extensions_mut().insert(files_here(&leases, lease));
    Ok(next.run(request).await)
}

pub(super) fn files_here(leases: &Leases, lease: Lease) -> Files {
    let (folder, uploads) = (DataFolder::clone(&lease.job.folder), lease.uploads.clone());
    let (limits, SystemEnv { disk, internet, .. }) = (lease.terms.limits, &leases.env);
    // A volume's price does not cover traffic.
    let internet = internet.clone().filter(|_| !lease.is_volume);
    let holder = Arc::new(HostDisk { lease, disk: disk.clone(), internet });
    Files { folder, limits, uploads, holder }
}

/// Goes on with the snapshots that an earlier daemon was taking.
pub(crate) async fn resume_snapshots(leases: &Leases) {
    for lease in leases.unsettled() {
        file_api::resume_snapshots(files_here(leases, lease)).await;
    }
}

async fn wait_until(lease: &Lease, state: LeaseState) -> bool {
    let mut status = lease.status.clone();
    let _ = tokio::time::timeout(MOVE_TIMEOUT, status.wait_for(|it| it.state >= state)).await;
    lease.state() >= state
}

/// Strips the headers in both directions, since the job can take over the pod's end.
async fn forward(pod: tokio::net::UnixStream, mut request: Request) -> ApiResult<Response> {
    request.headers_mut().clear();
    let answer = http::exchange(pod, request).await.ok();
    let mut answer = answer.filter(|it| !it.status().is_informational()).ok_or_else(no_answer)?;
    let is_json = answer.headers().get(CONTENT_TYPE).is_some_and(|it| it == "application/json");
    let kind = if is_json { "application/json" } else { "application/octet-stream" };
    answer.headers_mut().clear();
    answer.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    Ok(answer)
}

/// Moves an ended lease's work folder to a held one that has no files yet.
#[utoipa::path(
    post, path = "/v1/leases/{id}/take", security(("lease" = [])),
    params(("id" = gpumart_protocol::LeaseId, Path)),
    request_body = TakeWork,
    responses((status = NO_CONTENT)),
)]
pub(super) async fn take(
    State(leases): State<Arc<Leases>>,
    lease: Lease,
    body: Body,
) -> ApiResult<StatusCode> {
    let TakeWork { lease: id, token } = json_body(body).await?;
    let (earlier, mut uploads) =
        (find_other(&leases, id, &token).await?, lease.uploads.lock().await);
    if earlier.is_volume {
        return Err(ApiError::conflict(
            "is_volume",
            "a job mounts a volume, and does not resume it",
        ));
    }
    let (taker, note) = (lease.clone(), lease.job.folder.taken());
    if fs::read_to_string(&note).is_ok_and(|taken| taken == id.to_string()) {
        return Ok(StatusCode::NO_CONTENT);
    }
    if earlier.state() != LeaseState::Ended {
        return Err(ApiError::conflict("not_ended", format!("lease {id} has not ended")));
    }
    uploads.counted = None;
    let (_no_eviction, disk) = (leases.env.disk.evictions.lock().await, leases.env.disk.clone());
    if earlier.job.folder.trimmed().exists() {
        let message = "some of that lease's files were deleted to make room";
        return Err(ApiError::new(StatusCode::GONE, "gone", message));
    }
    run_scan(move || {
        let bounds = bounds(&taker)?;
        let usage = WorkDir::open(&earlier.job.folder.work()).map_err(folder_error)?.usage(bounds);
        if let Some(why) = usage.excess(&taker.terms.limits, bounds) {
            return Err(ApiError::oversized(why));
        }
        if taker.state() != LeaseState::Held {
            return Err(not_held());
        }
        // A rename replaces a folder only if that is empty.
        let not_empty = || ApiError::conflict("not_empty", "this lease has files already");
        match fs::rename(earlier.job.folder.work(), taker.job.folder.work()) {
            Err(error) if error.kind() == DirectoryNotEmpty => return Err(not_empty()),
            moved => moved.map_err(folder_error)?,
        }
        disk.forget(id);
        if taker.status.borrow().waiting {
            disk.restore_waiting(taker.terms.lease, usage.bytes);
        }
        // A pre-emption notice in the folder was meant for the earlier lease.
        let _ = fs::remove_file(taker.job.folder.work().join(Sales::NOTICE_FILE));
        fs::write(note, id.to_string()).map_err(folder_error)?;
        Ok(StatusCode::NO_CONTENT)
    })
    .await
}
