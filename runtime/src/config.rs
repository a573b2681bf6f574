//! A host's settings for its workers, which each lease keeps as `site.json`.

use std::{collections::BTreeMap, env, fs::File, io, path::PathBuf};

use anyhow::Context;
use gpumart_protocol::Label;
use serde::{Deserialize, Serialize};
use tokio::process::Command;

use crate::{
    docker::DockerConfig,
    job::{JobFolder, device_list},
    kubernetes::Kubernetes,
    task::WorkerTask,
};

/// What a worker needs to know of its host.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RuntimeConfig {
    /// The executable to start workers from.
    pub worker: PathBuf,
    /// The cache of compiled programs.
    pub modules: PathBuf,
    /// The real, whole cards by UUID, each with its device node's minor number.
    pub cards: BTreeMap<Label, Option<u32>>,
    /// Where the driver's `/dev` is. Only a fake driver has it elsewhere.
    #[serde(default)]
    pub driver_root: PathBuf,
    /// The container engine, if the host offers containers.
    pub containers: Option<DockerConfig>,
    /// The cluster, if the host sells a cluster's nodes.
    pub cluster: Option<Kubernetes>,
}

impl JobFolder {
    /// Reads the host's settings as they were when the job was launched.
    pub fn config(&self) -> anyhow::Result<RuntimeConfig> {
        self.read("site.json").context("its site.json cannot be read")
    }
}

/// What a worker keeps of the daemon's environment, to find `nft` and the driver's library.
const KEPT_VARIABLES: [&str; 2] = ["PATH", "LD_LIBRARY_PATH"];

impl RuntimeConfig {
    /// Builds a worker's command. Its own process group shields it from the daemon's Ctrl-C.
    pub fn command(&self, folder: &JobFolder, task: Option<WorkerTask>) -> io::Result<Command> {
        let log = File::options().create(true).append(true).open(folder.join("worker.log"))?;
        let kept = KEPT_VARIABLES.into_iter().filter_map(|name| Some((name, env::var_os(name)?)));
        let mut command = Command::new(&self.worker);
        command.arg("worker").arg(folder.path()).args(task.map(WorkerTask::name));
        command.process_group(0).stderr(log);
        // A cluster's worker runs no job code, and a kubeconfig's login may need any variable.
        if self.is_remote() {
            return Ok(command);
        }
        command.env_clear().envs(kept).current_dir("/");
        if !matches!(task, Some(WorkerTask::Clear)) {
            let devices = folder.spec().map_err(io::Error::other)?.hardware.cuda_devices();
            // The driver must not even try the other cards, which the worker cannot open.
            command.env("CUDA_VISIBLE_DEVICES", device_list(&devices));
            command.env("CUDA_CACHE_DISABLE", "1");
        }
        Ok(command)
    }
}
