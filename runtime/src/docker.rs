//! The runtime for containers, through the Docker API of Docker or Podman.
//!
//! `pull` brings an image into the `cache`, and `models` public weights into theirs. A `cdi` spec, derived from the `toolkit`'s, names the
//! lease's devices, and `network` gives it internet access if allowed. `sandbox` creates the
//! container, `run` and `running` run its job with its `volumes`, and `probe` tests all this at start-up.

mod cache;
mod cdi;
mod measure;
mod models;
mod mounts;
mod network;
mod probe;
mod processors;
mod pull;
mod run;
mod running;
mod sandbox;
mod toolkit;
mod volumes;

use std::{path::PathBuf, time::Duration};

use anyhow::Context;
use bollard::{API_DEFAULT_VERSION, Docker, errors::Error};
use gpumart_guest::workdir::Bounds;
use gpumart_net::http::ApiError;
use gpumart_protocol::{Image, Job};
use serde::{Deserialize, Serialize};

use self::cdi::CdiSpec;
pub use self::{probe::prepare, sandbox::HostRoot};
pub(crate) use self::{
    pull::Pulled,
    sandbox::{Container, ContainerSpec},
};
use crate::{
    container::{Containers, block_on, failed},
    job::{JobFolder, Outcome, Spec},
    runtime::Runtime,
    worker::{Capabilities, Worker},
};

/// It is long because removing a large container is slow.
const CALL_TIMEOUT_S: u64 = 600;
const WATCH_TIMEOUT: Duration = Duration::from_secs(30);

/// The operator's settings, and what was detected at start-up.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DockerConfig {
    #[serde(flatten)]
    pub(crate) settings: Containers,
    /// A folder with one file for each image that a lease pulled.
    image_index: PathBuf,
    /// The file with the CDI spec of NVIDIA's toolkit. `None` for other cards.
    toolkit_file: Option<PathBuf>,
    #[serde(default)]
    is_podman: bool,
}

#[async_trait::async_trait]
impl Runtime for DockerConfig {
    fn names(&self) -> &'static [&'static str] {
        &[Job::CONTAINER]
    }

    fn accepts(&self, job: &Job) -> bool {
        job.image.is_some()
    }

    fn capabilities(&self) -> Capabilities {
        let bounds = Bounds::CONTAINER;
        Capabilities { has_guest: true, is_remote: false, rereads_secrets: false, bounds }
    }

    fn container_settings(&self) -> Option<&Containers> {
        Some(&self.settings)
    }

    async fn check_pull(&self, image: &Image, bytes: u64) -> Result<(), ApiError> {
        self.check_pull_time(image, bytes).await
    }

    fn check_models(&self, job: &Job) -> Result<u64, ApiError> {
        self.check_models(job.shared_models())
    }

    fn run(&self, worker: &Worker, spec: &Spec) -> Result<Outcome, Outcome> {
        block_on(run::start(worker, spec, self)).map_err(failed)?
    }

    fn clear(&self, folder: &JobFolder) -> anyhow::Result<()> {
        block_on(async {
            let engine = Engine::connect(self.clone()).await?;
            engine.remove(&folder.name()).await?;
            engine.trim_images().await;
            mounts::put_back(folder);
            Ok(volumes::give_back(folder)?)
        })?
    }
}

impl DockerConfig {
    /// Checks that the engine answers.
    pub async fn ping(&self) -> anyhow::Result<()> {
        let connected = tokio::time::timeout(WATCH_TIMEOUT, Engine::connect(self.clone())).await;
        connected.ok().and_then(Result::ok).map(drop).context("the engine does not answer")
    }

    /// Whether the toolkit's CDI spec names files that are gone, as after a driver's upgrade.
    pub fn is_toolkit_stale(&self) -> bool {
        self.toolkit_file.as_ref().is_some_and(|it| toolkit::read_current(it).is_none())
    }

    /// Returns the toolkit's CDI spec, regenerated if it is stale. `None` for other cards.
    pub async fn toolkit(&self) -> anyhow::Result<Option<CdiSpec>> {
        let Some(file) = &self.toolkit_file else { return Ok(None) };
        match toolkit::read_current(file) {
            None => toolkit::generate(file).await.map(Some),
            current => Ok(current),
        }
    }
}

pub(crate) struct Engine {
    docker: Docker,
    pub(crate) config: DockerConfig,
}

impl Engine {
    pub(crate) async fn connect(config: DockerConfig) -> anyhow::Result<Self> {
        let socket = config.settings.socket.to_string_lossy();
        let docker = async {
            let docker = Docker::connect_with_unix(&socket, CALL_TIMEOUT_S, API_DEFAULT_VERSION)?;
            docker.negotiate_version().await
        };
        let docker = docker.await.with_context(|| format!("no engine answers at {socket}"))?;
        Ok(Self { docker, config })
    }
}

fn engine_name(name: &str) -> String {
    format!("gpumart-{name}")
}

fn status_of(error: &Error) -> Option<u16> {
    match error {
        Error::DockerResponseServerError { status_code, .. } => Some(*status_code),
        _ => None,
    }
}

fn message_of(error: &Error) -> String {
    match error {
        Error::DockerResponseServerError { message, .. } => message.clone(),
        Error::DockerStreamError { error } => error.clone(),
        other => other.to_string(),
    }
}

/// Treats a 404 from a removal as success.
fn ignore_404(removed: Result<(), Error>) -> Result<(), Error> {
    removed.or_else(|error| if status_of(&error) == Some(404) { Ok(()) } else { Err(error) })
}
