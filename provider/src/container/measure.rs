//! What a running container uses, and how it stopped.

use std::{fs, path::Path, time::Duration};

use bollard::{
    models::ContainerState,
    query_parameters::{InspectContainerOptions, StatsOptions},
};
use futures::StreamExt;

use super::Container;
use crate::workdir::{Bounds, WorkDir, deleted_but_open_bytes};

impl Container<'_> {
    /// What it has on disk beside the files of its work folder: its changes to the image, the
    /// volumes that the image declares, and files that it has deleted and keeps open.
    pub(crate) async fn disk_bytes(&self) -> anyhow::Result<u64> {
        let inspect = |size| {
            self.engine.docker.inspect_container(&self.id, Some(InspectContainerOptions { size }))
        };
        let found = inspect(false).await?;
        // The engine's own measure misses blocks that a file's length does not show.
        let layer = found.graph_driver.and_then(|mut driver| driver.data.remove("UpperDir"));
        let layer = layer.filter(|folder| Path::new(folder).is_dir());
        let by_engine = if layer.is_none() { inspect(true).await?.size_rw } else { None };
        let volumes = found.mounts.into_iter().flatten();
        let volumes = volumes.filter(|mount| mount.name.as_ref().is_some_and(|it| !it.is_empty()));
        let folders = volumes.filter_map(|mount| mount.source).chain(layer);
        let pid = found.state.and_then(|state| state.pid).filter(|pid| *pid > 0);
        let measure = move || {
            let in_folders =
                folders.filter_map(|it| WorkDir::open(it.as_ref()).ok()).map(|folder| {
                    let usage = folder.usage(Bounds::CONTAINER);
                    if usage.is_whole(Bounds::CONTAINER) { usage.bytes } else { u64::MAX }
                });
            // Its own /proc lists just its processes.
            let processes = pid.and_then(|pid| fs::read_dir(format!("/proc/{pid}/root/proc")).ok());
            let processes = processes.into_iter().flatten().flatten();
            let tables =
                processes.flat_map(|it| ["fd", "map_files"].map(|table| it.path().join(table)));
            in_folders.fold(deleted_but_open_bytes(tables), u64::saturating_add)
        };
        let measured = tokio::task::spawn_blocking(measure).await?;
        Ok(measured.saturating_add(by_engine.unwrap_or(0).max(0) as u64))
    }

    /// The processor time that it has used.
    pub(crate) async fn cpu_time(&self) -> Option<Duration> {
        let once = Some(StatsOptions { stream: false, one_shot: true });
        let stats = self.engine.docker.stats(&self.id, once).next().await?.ok()?;
        Some(Duration::from_nanos(stats.cpu_stats?.cpu_usage?.total_usage?))
    }

    /// Its state, once it has stopped.
    pub(crate) async fn last_state(&self) -> Option<ContainerState> {
        self.engine.docker.wait_container(&self.id, None).next().await;
        self.engine.docker.inspect_container(&self.id, None).await.ok()?.state
    }
}
