//! What a running container uses, and how it stopped.

use std::{fs, path::PathBuf, time::Duration};

use bollard::{
    models::ContainerState,
    query_parameters::{InspectContainerOptions, StatsOptions},
};
use futures::StreamExt;

use super::Container;

/// The places outside its work folder where a container writes files.
pub(crate) struct Layers {
    /// Its changes to the image, and the volumes that the image declares.
    pub(crate) folders: Vec<PathBuf>,
    /// Whether `folders` includes those changes, which requires the overlay storage driver.
    pub(crate) is_whole: bool,
    /// Its own `/proc`, which lists just its processes.
    pub(crate) processes: PathBuf,
}

impl Container<'_> {
    /// Call it before any of the image has run.
    pub(crate) async fn layers(&self) -> anyhow::Result<Layers> {
        let found = self.engine.docker.inspect_container(&self.id, None).await?;
        let pid = found.state.and_then(|it| it.pid).unwrap_or(0);
        let process = PathBuf::from(format!("/proc/{pid}"));
        // With the containerd store, only the kernel tells where the overlay writes.
        let mounts = fs::read_to_string(process.join("mountinfo")).unwrap_or_default();
        let root = mounts.lines().find(|it| it.split(' ').nth(4) == Some("/")).unwrap_or_default();
        let reported = found.graph_driver.map(|driver| driver.data).unwrap_or_default();
        let find = |(key, option)| {
            let mounted = root.split(',').find_map(|it| it.strip_prefix(option));
            let folder = reported.get(key).map(String::as_str).or(mounted);
            folder.map(PathBuf::from).filter(|it| it.is_absolute() && it.is_dir())
        };
        let [changes, copies] = [("UpperDir", "upperdir="), ("WorkDir", "workdir=")].map(find);
        let mounts = found.mounts.into_iter().flatten();
        let volumes = mounts.filter(|it| it.name.as_ref().is_some_and(|it| !it.is_empty()));
        let is_whole = changes.is_some();
        let overlay = changes.into_iter().chain(copies.map(|it| it.join("work")));
        let folders =
            overlay.chain(volumes.filter_map(|it| it.source.map(PathBuf::from))).collect();
        Ok(Layers { folders, is_whole, processes: process.join("root/proc") })
    }

    pub(crate) async fn layer_bytes(&self) -> anyhow::Result<u64> {
        let with_size = Some(InspectContainerOptions { size: true });
        let found = self.engine.docker.inspect_container(&self.id, with_size).await?;
        Ok(found.size_rw.unwrap_or(0).max(0).cast_unsigned())
    }

    pub(crate) async fn cpu_time(&self) -> Option<Duration> {
        let once = Some(StatsOptions { stream: false, one_shot: true });
        let stats = self.engine.docker.stats(&self.id, once).next().await?.ok()?;
        Some(Duration::from_nanos(stats.cpu_stats?.cpu_usage?.total_usage?))
    }

    pub(crate) async fn last_state(&self) -> Option<ContainerState> {
        self.engine.docker.wait_container(&self.id, None).next().await;
        self.engine.docker.inspect_container(&self.id, None).await.ok()?.state
    }
}
