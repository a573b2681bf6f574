//! Decides who may touch a volume's files. Its one writer is the lease that it was last attached to,
//! until that ends.

use std::{fs::File, time::Duration};

use gpumart_guest::file_api::folder_error;
use gpumart_net::http::ApiError;
use gpumart_protocol::{LeaseId, api::LeaseState};
use gpumart_runtime::job::JobFolder;
use parking_lot::Mutex;

use crate::{
    lease::{Lease, Leases},
    system_env::SystemEnv,
    worker_job::WorkerJob,
};

const WRITER: &str = "writer";
static TURN: Mutex<()> = Mutex::new(());

/// Waits for any copy out of a volume's claim, and holds off the next.
pub(crate) async fn staging(volume: &JobFolder) -> Result<File, ApiError> {
    let file = File::create(volume.join("staging.lock")).map_err(folder_error)?;
    while file.try_lock().is_err() {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(file)
}

impl Leases<SystemEnv> {
    /// A lease ends only once its container is gone.
    pub(crate) fn writer_of(&self, volume: &JobFolder) -> Option<LeaseId> {
        let is_open =
            |id: &_| self.live.lock().get(id).is_some_and(|it| it.state() != LeaseState::Ended);
        volume.read(WRITER).filter(is_open)
    }

    pub(crate) fn check_unused(&self, volume: &JobFolder) -> Result<(), ApiError> {
        let in_use =
            |id| Err(ApiError::conflict("in_use", format!("lease {id} is using the volume")));
        self.writer_of(volume).map_or(Ok(()), in_use)
    }

    /// Does something to a volume that no lease is using, and that none takes meanwhile.
    pub(crate) fn while_unused<T>(
        &self,
        volume: &JobFolder,
        act: impl FnOnce() -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        let _turn = TURN.lock();
        self.check_unused(volume).and_then(|()| act())
    }

    /// Returns whether the volume is left with no claim in a cluster.
    pub(crate) async fn delete_claim(&self, volume: &JobFolder) -> bool {
        let Some(cluster) = &self.env.config.cluster else { return true };
        cluster
            .delete_claim(volume)
            .await
            .inspect_err(|why| tracing::warn!("a claim is not deleted yet: {why:#}"))
            .is_ok()
    }

    /// Brings a volume's files to its folder, if they are in a claim. That outlasts a caller who
    /// gives up. With `is_for_good`, they may then be changed.
    pub(crate) async fn stage(
        &self,
        volume: &Lease<WorkerJob>,
        is_for_good: bool,
    ) -> Result<(), ApiError> {
        let Some(cluster) = self.env.config.cluster.clone().filter(|_| volume.is_volume) else {
            return Ok(());
        };
        let (folder, turn) = (volume.job.folder.clone(), staging(&volume.job.folder).await?);
        self.check_unused(&folder)?;
        let staged =
            tokio::spawn(async move { (cluster.stage(&folder, is_for_good).await, turn).0 });
        let cannot = |why| {
            ApiError::conflict("not_staged", format!("cannot reach the volume's claim: {why:#}"))
        };
        staged.await.map_err(ApiError::internal)?.map_err(cannot)
    }

    pub(crate) fn set_writer(&self, volume: &JobFolder, lease: LeaseId) -> Result<(), ApiError> {
        let set = || match volume.deleted().exists() {
            true => Err(ApiError::ended()),
            false => volume.replace(WRITER, &lease).map_err(ApiError::internal),
        };
        if self.writer_of(volume) == Some(lease) { Ok(()) } else { self.while_unused(volume, set) }
    }
}
