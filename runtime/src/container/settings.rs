//! An operator's settings for containers, on an engine or in a cluster.

use std::{net::Ipv4Addr, path::PathBuf, str::FromStr, time::Duration};

use anyhow::ensure;
use gpumart_protocol::{EndReason, Image, Terms};
use serde::{Deserialize, Serialize};

use super::image_policy::{self, ImagePattern};

/// The operator's settings for running containers.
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
    /// The total disk space for pulled images.
    pub cache_mib: u64,
    /// A lower limit on the cache of models than its share of the disk.
    #[serde(default)]
    pub model_cache_mib: Option<u64>,
    /// A mirror of Hugging Face's hub.
    pub hub: Option<String>,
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
    /// The timeout for a pull that makes progress. It is doubled because quotes use an estimate.
    pub(crate) fn longest_pull(&self) -> Duration {
        Duration::from_secs(self.pull_limit_s.saturating_mul(2).max(self.pull_deadline_s))
    }

    /// The image's name at each mirror, in the order to try them.
    pub(crate) fn copies_of(&self, image: &Image) -> Vec<Image> {
        self.mirrors.iter().filter_map(|mirror| mirror.copy_of(image)).collect()
    }

    pub(crate) fn trusts(&self, image: &Image) -> bool {
        image_policy::trusts(&self.images, image)
    }

    /// Assigns blame for a registry's failure. An untrusted registry may be the buyer's own, who
    /// could otherwise use it to hold cards or cancel a booking for free.
    pub(crate) fn blame(&self, image: &Image) -> EndReason {
        if self.trusts(image) { EndReason::ProviderFailed } else { EndReason::BadImage }
    }

    /// Assigns blame for a pull that failed after `time`. The buyer could have caused a failure at
    /// an untrusted registry, so that is excused only within the free startup allowance.
    pub(crate) fn excuse(&self, image: &Image, reason: EndReason, time: Duration) -> EndReason {
        let is_metered = time.as_secs() > Terms::STARTUP_ALLOWANCE_S && !self.trusts(image);
        if is_metered { EndReason::BadImage } else { reason }
    }
}

/// How jobs reach the internet.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Internet {
    /// Their name servers. The host's own are usually private, so jobs cannot reach them.
    pub dns: Vec<Ipv4Addr>,
    /// A lease's bandwidth limit in megabits per second, in each direction.
    pub mbps: Option<u32>,
}

/// A mirror, written as `[REGISTRY=]HOST[:PORT][/PATH]`. `REGISTRY` defaults to Docker Hub.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Mirror {
    registry: String,
    prefix: String,
}

impl FromStr for Mirror {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (registry, prefix) = text.split_once('=').unwrap_or(("docker.io", text));
        let [registry, prefix] = [registry, prefix].map(without_scheme);
        for name in [registry, prefix] {
            let sample: Image = format!("{name}/image").parse()?;
            let has_host = name.starts_with(sample.registry());
            ensure!(has_host, "`{name}` does not begin with a registry's host");
        }
        Ok(Self { registry: registry.to_owned(), prefix: prefix.to_owned() })
    }
}

pub(super) fn without_scheme(address: &str) -> &str {
    address.trim().split_once("://").map_or(address.trim(), |(_, rest)| rest).trim_end_matches('/')
}

impl Mirror {
    fn copy_of(&self, image: &Image) -> Option<Image> {
        let name = image.full();
        let rest = name.strip_prefix(&self.registry)?.strip_prefix('/')?;
        format!("{}/{rest}", self.prefix).parse().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mirror_stands_in_for_its_own_registry_only() {
        let cuda = "cache.lan:5000/ngc/nvidia/cuda:13";
        for (mirror, image, copy) in [
            ("https://cache.lan/", "ubuntu", Some("cache.lan/library/ubuntu:latest")),
            ("nvcr.io=cache.lan:5000/ngc", "nvcr.io/nvidia/cuda:13", Some(cuda)),
            ("cache.lan", "ghcr.io/a/b", None),
            ("nvcr.io=cache.lan", "nvcr.io.example/a", None),
        ] {
            let found = mirror.parse::<Mirror>().unwrap().copy_of(&image.parse().unwrap());
            assert_eq!(found.map(|it| it.full()).as_deref(), copy);
        }
        assert!("cache".parse::<Mirror>().is_err());
    }
}
