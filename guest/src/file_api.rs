//! The lease API's routes for a work folder, served by the daemon or by a pod's agent.

mod batch;
mod fetch;
mod files;
mod remote;
mod snapshots;
mod transfers;

use std::{path::PathBuf, sync::Arc};

use async_trait::async_trait;
use axum::{
    Router,
    http::StatusCode,
    routing::{get, post, put},
};
use gpumart_net::http::{ApiError, blocking};
use gpumart_protocol::{B256, Limits, WorkPath, api::LeaseState};
use tokio::sync::{Mutex, Semaphore};
use utoipa::OpenApi;

pub use self::{fetch::binary_stream, remote::when_done, snapshots::resume_snapshots};
use crate::{
    file_cache::BuyerCache,
    folder::DataFolder,
    internet::Internet,
    workdir::{Bounds, Uploads},
};

/// The OpenAPI description of the [`routes`].
#[derive(OpenApi)]
#[openapi(paths(
    batch::put,
    fetch::fetch,
    fetch::recipe,
    files::list,
    files::download,
    files::upload,
    files::change,
    remote::import,
    remote::export,
    snapshots::plan,
    transfers::drafts,
    transfers::send,
    transfers::receive
))]
pub struct FileApi;

/// Builds the router. Each request must carry its lease's [`Files`] as an extension.
pub fn routes() -> Router {
    Router::new()
        .route("/v1/leases/{id}/batch", post(batch::put))
        .route("/v1/leases/{id}/fetch", post(fetch::fetch))
        .route("/v1/leases/{id}/chunks/{*path}", get(fetch::recipe))
        .route("/v1/leases/{id}/files", get(files::list))
        .route("/v1/leases/{id}/files/{*path}", get(files::download).put(files::upload))
        .route("/v1/leases/{id}/import", post(remote::import))
        .route("/v1/leases/{id}/export", post(remote::export))
        .route("/v1/leases/{id}/snapshots", put(snapshots::plan))
        .route("/v1/leases/{id}/tree", post(files::change))
        .route("/v1/leases/{id}/transfers", get(transfers::drafts))
        .route("/v1/leases/{id}/transfers/{*path}", get(transfers::send).put(transfers::receive))
}

/// One lease's work folder.
#[derive(Clone)]
pub struct Files {
    /// The lease's data folder, which contains the work folder.
    pub folder: DataFolder,
    /// The lease's limits.
    pub limits: Limits,
    /// The disk space that uploads have reserved.
    pub uploads: Arc<Mutex<Uploads>>,
    /// The host or the pod that holds it.
    pub holder: Arc<dyn FolderHolder>,
}

/// What the routes ask of the machine that holds a work folder.
#[async_trait]
pub trait FolderHolder: Send + Sync {
    /// The lease's current state.
    fn state(&self) -> LeaseState;
    /// How many files and levels the folder may have.
    fn bounds(&self) -> Result<Bounds, ApiError>;
    /// Makes room on the disk for the folder to grow to `bytes`.
    async fn make_room(&self, bytes: u64) -> Result<(), ApiError>;
    /// The lease's access to the internet, if it has any.
    fn internet(&self) -> Option<Internet>;
    /// Where the upload that holds a path is kept while it is mounted, and the rest of that path.
    fn mounted(&self, _path: &WorkPath) -> Option<(PathBuf, Option<WorkPath>)> {
        None
    }
    /// Opens the cache of the lease's buyer, if this machine has one. This blocks.
    fn cache(&self, _key: B256) -> Option<BuyerCache> {
        None
    }
}

/// Runs a scan of a whole folder. A job can make scans slow and large, so only a few run at once.
pub async fn run_scan<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    static PERMITS: Semaphore = Semaphore::const_new(4);
    let turn = PERMITS.acquire().await;
    blocking(move || (work(), turn).0).await
}

/// Converts a failure to open a lease's folder. A missing folder becomes 410 Gone.
pub fn folder_error(error: std::io::Error) -> ApiError {
    if error.kind() == std::io::ErrorKind::NotFound {
        let why = "the lease's files are no longer kept, or a later lease has taken them over";
        return ApiError::new(StatusCode::GONE, "gone", why);
    }
    ApiError::internal(error)
}

/// The error for an upload to a lease that is not in the `held` state.
pub fn not_held() -> ApiError {
    ApiError::conflict("not_held", "files can be uploaded only while the lease is held")
}
