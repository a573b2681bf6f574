//! Reads an image's manifest before the engine does, and pins the image to its digest.
//!
//! An engine fetches whatever a manifest names, from the host's network, and Podman offers root's
//! own logins to any registry. So we query the registry first, with only the buyer's login, and
//! give the engine the digest that we read.

use std::{path::Path, time::Duration};

use bollard::models::ImageConfig;
use gpumart_net::registry::{ImageInfo, Registry, RegistryError};
use gpumart_protocol::{EndReason, Image};
use serde_json::from_value;

use super::{Containers, Source, is_local};
use crate::job::Outcome;

const TIMEOUT_S: u64 = 60;

/// An image by its digest, so that what runs is what was read.
pub(crate) struct Pinned {
    pub(crate) name: String,
    pub(crate) config: ImageConfig,
}

pub(crate) fn cannot_pull(image: &Image, reason: EndReason, why: &str) -> Outcome {
    Outcome::because(reason, &format!("cannot pull {image}: {why}"))
}

impl Containers {
    /// An engine pulls from the host's own network, which a buyer must not reach through it.
    pub(crate) async fn check_registry(&self, image: &Image) -> Result<(), Outcome> {
        if !self.trusts(image) && !self.local_registries && is_local(image.registry()).await {
            let why = "its registry is not on the internet";
            return Err(cannot_pull(image, EndReason::BadImage, why));
        }
        Ok(())
    }

    /// The registry is asked each time, since the host may hold another buyer's private image.
    pub(crate) async fn pin(&self, source: &Source, cache: &Path) -> Result<Pinned, RegistryError> {
        let asking = async {
            Registry::of(&source.image, source.login.as_ref())?.describe(oci_arch(), cache).await
        };
        let limit_s = TIMEOUT_S.min(self.pull_deadline_s);
        let silent = |_| RegistryError::Unreachable(format!("it made no progress for {limit_s} s"));
        let answer = tokio::time::timeout(Duration::from_secs(limit_s), asking).await;
        let ImageInfo { digest, arch, config, .. } = answer.map_err(silent)??;
        if arch != oci_arch() {
            let why = format!("it is for {arch}, and this host is {}", oci_arch());
            return Err(RegistryError::Refused(why));
        }
        let [env, entrypoint, cmd] =
            ["Env", "Entrypoint", "Cmd"].map(|key| from_value(config[key].clone()).ok());
        let [user, working_dir] =
            ["User", "WorkingDir"].map(|key| from_value(config[key].clone()).ok());
        let config = ImageConfig { env, entrypoint, cmd, user, working_dir, ..Default::default() };
        Ok(Pinned { name: format!("{}@{digest}", source.image.repository()), config })
    }

    /// The outcome of a lease whose image could not be pinned.
    pub(crate) fn unpinned(&self, image: &Image, error: &RegistryError) -> Outcome {
        let reason = match error {
            RegistryError::Refused(_) => EndReason::BadImage,
            RegistryError::Failing(_) | RegistryError::Unreachable(_) => self.blame(image),
        };
        cannot_pull(image, reason, &error.to_string())
    }
}

/// This host's architecture, as image manifests name it.
pub fn oci_arch() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}
