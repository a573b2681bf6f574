//! The calls that attach a volume, copy one whole, and put a box's disk into one.

use std::{
    fs::{self, File},
    io,
    sync::Arc,
};

use axum::{Json, body::Body, extract::State, http::StatusCode, response::Response};
use futures::TryStreamExt;
use gpumart_guest::{
    file_api::{binary_stream, folder_error, not_held, run_scan, when_done},
    workdir::{self, WorkDir},
};
use gpumart_net::http::{ApiError, blocking};
use gpumart_protocol::{
    LeaseId, MIB,
    api::{LeaseState, TakeWork},
    volume::{AttachVolume, SavedDisk},
};
use gpumart_runtime::job::{Attached, JobFolder};
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use super::{ApiResult, Lease, Leases, find_other, json_body, place::files_here};
use crate::writers::staging;

const MAX_PER_JOB: usize = 16;
const PIPE_BYTES: usize = 256 << 10;

fn bad(why: impl ToString) -> ApiError {
    ApiError::bad_request("bad_request", why)
}

fn check_is_open(volume: &Lease) -> ApiResult<()> {
    match volume.state() {
        _ if !volume.is_volume => Err(bad("that lease is not a volume")),
        LeaseState::Starting | LeaseState::Running => Ok(()),
        _ => Err(ApiError::ended()),
    }
}

fn check_is_empty(volume: &Lease) -> ApiResult<()> {
    let is_empty = fs::read_dir(volume.job.folder.work()).map_err(folder_error)?.next().is_none();
    is_empty
        .then_some(())
        .ok_or_else(|| ApiError::conflict("not_empty", "the volume has files already"))
}

async fn used_bytes(lease: &Lease) -> ApiResult<u64> {
    let work = WorkDir::open(&lease.job.folder.work()).map_err(folder_error)?;
    run_scan(move || Ok(work.volume_bytes())).await
}

fn size_bytes(volume: &Lease) -> u64 {
    volume.terms.limits.disk_mib.saturating_mul(MIB)
}

/// A job can overshoot a little before it is stopped, and that must not add up.
fn is_far_over(volume: &Lease, bytes: u64) -> bool {
    bytes > size_bytes(volume).saturating_mul(2).saturating_add(1024 * MIB)
}

pub(super) async fn delete(leases: &Leases, volume: &Lease) -> ApiResult<()> {
    let folder = &volume.job.folder;
    if folder.path().exists() && !folder.deleted().exists() {
        leases.while_unused(folder, || File::create(folder.deleted()).map_err(folder_error))?;
    }
    leases.delete_claim(folder).await;
    if volume.state() == LeaseState::Ended {
        JobFolder::at(folder.work()).remove().await;
        leases.env.disk.forget(volume.terms.lease);
    }
    Ok(())
}

/// Gives a held lease the use of a volume, until that lease ends.
#[utoipa::path(
    post, path = "/v1/leases/{id}/attach", security(("lease" = [])),
    params(("id" = LeaseId, Path)),
    request_body = AttachVolume,
    responses((status = NO_CONTENT)),
)]
pub(super) async fn attach(
    State(leases): State<Arc<Leases>>,
    lease: Lease,
    body: Body,
) -> ApiResult<StatusCode> {
    let AttachVolume { volume: id, token, path } = json_body(body).await?;
    let volume = find_other(&leases, id, &token.0).await?;
    check_is_open(&volume)?;
    if is_far_over(&volume, used_bytes(&volume).await?) {
        return Err(ApiError::oversized(
            "the volume holds far more than its size; give it a larger one",
        ));
    }
    let _turn = staging(&volume.job.folder).await?;
    let attached = Attached { lease: id, path, size_mib: volume.terms.limits.disk_mib };
    let change = move || {
        lease.job.folder.change_spec(|spec| {
            if spec.volumes.contains(&attached) {
                return Ok(());
            } else if lease.state() != LeaseState::Held {
                return Err(not_held());
            }
            let clashes = |it: &Attached| it.lease == id || it.path == attached.path;
            if spec.volumes.len() >= MAX_PER_JOB || spec.volumes.iter().any(clashes) {
                return Err(bad(format!(
                    "a job has up to {MAX_PER_JOB} volumes, each once and at its own path"
                )));
            }
            spec.volumes.push(attached);
            spec.job
                .check_volumes(spec.volumes.iter().filter_map(|it| it.path.as_ref()))
                .map_err(bad)?;
            leases.set_writer(&volume.job.folder, lease.terms.lease)
        })
    };
    blocking(move || change().map_err(ApiError::internal)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Moves into an empty volume all of another volume, or the disk of a box that was saved and ended.
#[utoipa::path(
    post, path = "/v1/leases/{id}/fill", security(("lease" = [])),
    params(("id" = LeaseId, Path)),
    request_body = TakeWork,
    responses((status = NO_CONTENT)),
)]
pub(super) async fn fill(
    State(leases): State<Arc<Leases>>,
    volume: Lease,
    body: Body,
) -> ApiResult<StatusCode> {
    let TakeWork { lease: id, token } = json_body(body).await?;
    let (source, mut uploads) =
        (find_other(&leases, id, &token).await?, volume.uploads.lock().await);
    leases.stage(&volume, true).await?;
    leases.stage(&source, true).await?;
    let (from, to, _no_eviction) =
        (&source.job.folder, &volume.job.folder, leases.env.disk.evictions.lock().await);
    let layer = from.join(JobFolder::LAYER);
    // The note comes first, so that a move that a crash has cut short is finished by the next call.
    if !volume.is_volume || fs::read_to_string(to.taken()).ok() != Some(id.to_string()) {
        check_is_open(&volume).and_then(|()| check_is_empty(&volume))?;
        let mut bytes = used_bytes(&source).await?;
        if !source.is_volume {
            if source.state() != LeaseState::Ended {
                return Err(ApiError::conflict("not_ended", format!("lease {id} has not ended")));
            }
            bytes = bytes.saturating_add(fs::metadata(&layer).map_err(folder_error)?.len());
        }
        if from.trimmed().exists() || from.deleted().exists() || id == volume.terms.lease {
            return Err(folder_error(io::ErrorKind::NotFound.into()));
        } else if is_far_over(&volume, bytes) {
            return Err(ApiError::oversized(format!(
                "it has {} MiB, and the volume is smaller",
                bytes.div_ceil(MIB)
            )));
        }
        leases.check_unused(to).and_then(|()| leases.check_unused(from))?;
        fs::write(to.taken(), id.to_string()).map_err(folder_error)?;
    }
    let moves = match source.is_volume {
        true => vec![(from.work(), to.work())],
        false => vec![(layer, to.work().join(JobFolder::LAYER)), (from.work(), to.stopped_work())],
    };
    let move_all =
        || moves.iter().filter(|it| it.0.exists()).try_for_each(|it| fs::rename(&it.0, &it.1));
    leases.while_unused(from, || move_all().map_err(folder_error))?;
    uploads.counted = None;
    leases.env.disk.forget(id);
    Ok(StatusCode::NO_CONTENT)
}

/// Streams all of a volume, for `PUT` to another.
#[utoipa::path(
    get, path = "/v1/leases/{id}/archive", security(("lease" = [])),
    params(("id" = LeaseId, Path)),
    responses((status = OK, content_type = "application/octet-stream")),
)]
pub(super) async fn pack(State(leases): State<Arc<Leases>>, volume: Lease) -> ApiResult<Response> {
    let turn = take_turn(&leases, &volume)?;
    leases.stage(&volume, true).await?;
    let (reader, writer) = tokio::io::duplex(PIPE_BYTES);
    let (writer, work) = (SyncIoBridge::new(writer), volume.job.folder.work());
    tokio::task::spawn_blocking(move || (workdir::pack(&work, writer, u64::MAX), turn).0);
    Ok(binary_stream(ReaderStream::with_capacity(reader, PIPE_BYTES)))
}

/// Each copy takes a thread, so a volume has one at a time.
fn take_turn(leases: &Leases, volume: &Lease) -> ApiResult<impl Send + use<>> {
    check_is_open(volume).and_then(|()| leases.check_unused(&volume.job.folder))?;
    volume
        .check_permit
        .clone()
        .try_acquire_owned()
        .map_err(|_| ApiError::conflict("busy", "it is being copied"))
}

/// Fills an empty volume from such a stream. Returns the first names that the stream lacks.
#[utoipa::path(
    put, path = "/v1/leases/{id}/archive", security(("lease" = [])),
    params(("id" = LeaseId, Path)),
    request_body(content_type = "application/octet-stream"),
    responses((status = OK, body = Vec<String>)),
)]
pub(super) async fn unpack(
    State(leases): State<Arc<Leases>>,
    volume: Lease,
    body: Body,
) -> ApiResult<Json<Vec<String>>> {
    let (turn, mut uploads) =
        (take_turn(&leases, &volume)?, volume.uploads.clone().lock_owned().await);
    leases.stage(&volume, true).await?;
    check_is_empty(&volume)?;
    uploads.counted = None;
    let from =
        SyncIoBridge::new(StreamReader::new(body.into_data_stream().map_err(io::Error::other)));
    let unpack = move || {
        let (work, _held) = (volume.job.folder.work(), (turn, uploads));
        let left_out = workdir::unpack(from, &work, size_bytes(&volume))?;
        rustix::fs::syncfs(File::open(work)?)?;
        io::Result::Ok(Json(left_out))
    };
    blocking(move || unpack().map_err(|why| ApiError::bad_request("bad_upload", why))).await
}

/// Ends a box's processes, and saves its changes to its image. The box stays up.
#[utoipa::path(
    post, path = "/v1/leases/{id}/save", security(("lease" = [])),
    params(("id" = LeaseId, Path)),
    responses((status = OK, body = SavedDisk)),
)]
pub(super) async fn save(State(leases): State<Arc<Leases>>, lease: Lease) -> ApiResult<Response> {
    let is_box = lease.job.folder.spec().is_ok_and(|it| it.job.keep_alive)
        && lease.state() == LeaseState::Running;
    let Some(docker) = leases.env.config.containers.clone().filter(|_| is_box) else {
        return Err(ApiError::conflict(
            "not_a_box",
            "only a running box outside a cluster has its disk saved",
        ));
    };
    let (files, disk) = (files_here(&leases, lease.clone()), leases.env.disk.clone());
    Ok(when_done(&files, async move {
        let _turn = lease.check_permit.acquire().await;
        let has_room = |bytes| {
            let disk = disk.clone();
            async move { disk.has_spare(bytes).await && disk.make_room(bytes).await }
        };
        let saved = docker.save_disk(&lease.job.folder, has_room).await;
        saved.unwrap_or_else(|why| SavedDisk {
            failure: Some(format!("{why:#}")),
            ..SavedDisk::default()
        })
    }))
}
