//! Containers, through the Docker API of Docker or Podman.
//!
//! A container is made of an image, which a `pull` brings from a `source` into the `cache`; the lease's
//! devices, by a `cdi` spec that is cut from the `toolkit`'s; the `kit` that puts this executable
//! inside as its first process; and a `network` if the provider allows the internet.
//! `sandbox` puts them together, and `probe` tries all that once before any is offered.

mod cache;
mod cdi;
pub(crate) mod kit;
mod manifest;
mod measure;
mod network;
mod probe;
mod pull;
mod sandbox;
mod source;
mod toolkit;

use std::{net::Ipv4Addr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context;
use bollard::{API_DEFAULT_VERSION, Docker, errors::Error};
use gpumart_protocol::{EndReason, Image, Terms};
use serde::{Deserialize, Serialize};

pub use self::source::{Mirror, read_logins};
pub(crate) use self::{
    manifest::{Pinned, engines_arch},
    network::NOT_PUBLIC,
    probe::prepare,
    pull::{Pulled, is_passing_fault},
    sandbox::{Container, HostRoot, Plan},
    source::Source,
};
use crate::{
    policy::{self, ImagePattern},
    rack::Rack,
};

/// For one call. Removing a large container takes long.
const CALL_TIMEOUT_S: u64 = 600;
const WATCH_TIMEOUT: Duration = Duration::from_secs(30);

/// How an operator has containers run.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Containers {
    /// The engine's socket.
    pub socket: PathBuf,
    /// A folder in which the engine looks for CDI specs.
    pub cdi_folder: PathBuf,
    /// An OCI runtime other than the engine's default, by the engine's name for it.
    pub runtime: Option<String>,
    /// Without it, a job has only its own loopback.
    pub internet: Option<Internet>,
    /// The images that may run, or none for any.
    pub images: Vec<ImagePattern>,
    /// Whether a buyer may name a registry that is not well known.
    pub any_registry: bool,
    /// Whether any buyer may name a registry on this host or on its private network.
    pub local_registries: bool,
    /// What pulled images may take between them.
    pub cache_mib: u64,
    /// How long a pull may go without progress.
    pub pull_deadline_s: u64,
    /// An image that would take longer than this to pull gets no quote.
    #[serde(default)]
    pub pull_limit_s: u64,
    /// Where to look before an image's own registry.
    #[serde(default)]
    pub mirrors: Vec<Mirror>,
    /// A file with the operator's logins at registries.
    #[serde(default)]
    pub logins: Option<PathBuf>,
    /// Whether to run containers on an engine that makes their root the host's.
    #[serde(default)]
    pub allow_host_root: bool,
}

impl Containers {
    /// A pull that makes progress has this long, since the limit is held against an estimate.
    pub(crate) fn longest_pull(&self) -> Duration {
        Duration::from_secs(self.pull_limit_s.saturating_mul(2).max(self.pull_deadline_s))
    }

    pub(crate) fn trusts(&self, image: &Image) -> bool {
        policy::trusts(&self.images, image)
    }

    /// Whose fault a registry's failure is. One that is not trusted may be the buyer's own, which
    /// could hold the cards, or undo a booking, for nothing.
    pub(crate) fn blame(&self, image: &Image) -> EndReason {
        if self.trusts(image) { EndReason::ProviderFailed } else { EndReason::BadImage }
    }

    /// Whose fault a pull's failure is, after it has gone on for `time`. At a registry that is not trusted,
    /// the buyer could have caused it, and is excused only while the wait was free anyway.
    pub(crate) fn excuse(&self, image: &Image, reason: EndReason, time: Duration) -> EndReason {
        let is_metered = time.as_secs() > Terms::STARTUP_ALLOWANCE_S && !self.trusts(image);
        if is_metered { EndReason::BadImage } else { reason }
    }
}

/// How jobs reach the internet.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Internet {
    /// Their name servers. The host's own are mostly private, and so out of their reach.
    pub dns: Vec<Ipv4Addr>,
    /// A lease's most megabits a second, in each direction.
    pub mbps: Option<u32>,
}

/// The operator's choices, and what was found at start-up.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Setup {
    #[serde(flatten)]
    pub(crate) chosen: Containers,
    /// Has a file for each image that a lease pulled.
    image_index: PathBuf,
    /// Has the CDI spec of NVIDIA's toolkit, unless the cards are simulated.
    #[serde(default)]
    toolkit_file: Option<PathBuf>,
    #[serde(default)]
    is_podman: bool,
}

impl Setup {
    /// Checks that a container could start now. Says whether the driver has changed since the last time.
    pub(crate) async fn check(&self, rack: Option<&Arc<Rack>>) -> anyhow::Result<bool> {
        let connected = tokio::time::timeout(WATCH_TIMEOUT, Engine::connect(self.clone())).await;
        connected.ok().and_then(Result::ok).context("the engine is away")?;
        let stale = self.toolkit_file.as_ref().filter(|it| toolkit::read_current(it).is_none());
        let Some(file) = stale else { return Ok(false) };
        let _slice = probe::trial_slice(rack).await;
        toolkit::generate(file).await.context("the driver has changed").map(|_| true)
    }

    async fn toolkit(&self) -> anyhow::Result<Option<serde_json::Value>> {
        let Some(file) = &self.toolkit_file else { return Ok(None) };
        match toolkit::read_current(file) {
            None => toolkit::generate(file).await.map(Some),
            current => Ok(current),
        }
    }
}

/// A connection to the engine.
pub(crate) struct Engine {
    docker: Docker,
    pub(crate) setup: Setup,
}

impl Engine {
    pub(crate) async fn connect(setup: Setup) -> anyhow::Result<Self> {
        let socket = setup.chosen.socket.to_string_lossy();
        let docker = async {
            let docker = Docker::connect_with_unix(&socket, CALL_TIMEOUT_S, API_DEFAULT_VERSION)?;
            docker.negotiate_version().await
        };
        let docker = docker.await.with_context(|| format!("no engine answers at {socket}"))?;
        Ok(Self { docker, setup })
    }
}

/// Variables that a container's first process must not get from its image. NVIDIA's runtime would
/// hand out other cards by them, and the loader would run the image's code before the meter does.
pub(crate) fn is_withheld(name: &str) -> bool {
    is_nvidias(name) || name.starts_with("LD_") || name == "GLIBC_TUNABLES"
}

pub(crate) fn is_nvidias(name: &str) -> bool {
    name.starts_with("NVIDIA_")
}

/// What the engine calls a lease's container, and its network.
fn engines_name(name: &str) -> String {
    format!("gpumart-{name}")
}

fn status_of(error: &Error) -> Option<u16> {
    match error {
        Error::DockerResponseServerError { status_code, .. } => Some(*status_code),
        _ => None,
    }
}

/// The engine's own words.
fn words_of(error: &Error) -> String {
    match error {
        Error::DockerResponseServerError { message, .. } => message.clone(),
        Error::DockerStreamError { error } => error.clone(),
        other => other.to_string(),
    }
}

/// What is to be removed may be gone already.
fn gone(removed: Result<(), Error>) -> Result<(), Error> {
    removed.or_else(|error| if status_of(&error) == Some(404) { Ok(()) } else { Err(error) })
}
