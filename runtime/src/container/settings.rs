//! An operator's settings for containers, on an engine or in a cluster.

use std::{net::Ipv4Addr, path::PathBuf, time::Duration};

use gpumart_protocol::{EndReason, Image, Terms};
use serde::{Deserialize, Serialize};

use super::{
    image_policy::{self, ImagePattern},
    source::Mirror,
};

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
        image_policy::trusts(&self.images, image)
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
