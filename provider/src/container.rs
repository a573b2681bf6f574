//! Containers, through the Docker API of Docker or Podman.
//!
//! A container is made of an `image`, the lease's devices by a `cdi` spec, the `kit` that puts this
//! executable inside as its first process, and a `network` if the provider allows the internet.
//! `sandbox` puts them together, and `probe` tries all that once before any is offered.

mod cdi;
mod image;
pub(crate) mod kit;
mod measure;
mod network;
mod probe;
mod sandbox;

use std::{net::Ipv4Addr, path::PathBuf, time::Duration};

use anyhow::Context;
use bollard::{API_DEFAULT_VERSION, Docker, errors::Error};
use gpumart_protocol::{EndReason, Image};
use serde::{Deserialize, Serialize};

pub(crate) use self::{
    image::{Pulled, engines_arch, is_local},
    network::NOT_PUBLIC,
    probe::prepare,
    sandbox::{Container, Plan},
};
use crate::policy::{ImagePattern, is_well_known};

/// For one call. Removing a large container takes long.
const CALL_TIMEOUT_S: u64 = 600;
const WATCH_EVERY: Duration = Duration::from_secs(3);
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
    /// How long a pull may take.
    pub pull_deadline_s: u64,
}

impl Containers {
    /// An operator who lists images has chosen their registries.
    pub(crate) fn trusts(&self, image: &Image) -> bool {
        !self.images.is_empty() || is_well_known(image.registry())
    }

    /// Whose fault a registry's failure is. One that is not trusted may be the buyer's own, which
    /// could hold the cards for nothing by stalling.
    pub(crate) fn blame(&self, image: &Image) -> EndReason {
        if self.trusts(image) { EndReason::ProviderFailed } else { EndReason::BadImage }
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
    /// The CDI spec of NVIDIA's toolkit for the whole host, unless the cards are simulated.
    toolkit: Option<serde_json::Value>,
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

    /// Tells `report`, for ever, whether the engine answers.
    pub(crate) async fn watch(setup: Setup, report: impl Fn(bool)) {
        loop {
            tokio::time::sleep(WATCH_EVERY).await;
            let connected = tokio::time::timeout(WATCH_TIMEOUT, Self::connect(setup.clone())).await;
            report(matches!(connected, Ok(Ok(_))));
        }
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
