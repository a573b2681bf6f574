//! The operator's rules for which images may run and which payers are refused.

use std::str::FromStr;

use axum::http::StatusCode;
use gpumart_net::http::ApiError;
use gpumart_protocol::{Address, Image, Invalid};
use serde::{Deserialize, Serialize};

/// An engine follows a registry's redirects from inside the host's network, so by default only
/// these registries are allowed. A leading dot matches any subdomain.
const WELL_KNOWN_REGISTRIES: [&str; 12] = [
    "docker.io",
    "ghcr.io",
    "nvcr.io",
    "quay.io",
    "gcr.io",
    ".gcr.io",
    ".pkg.dev",
    "public.ecr.aws",
    "mcr.microsoft.com",
    ".azurecr.io",
    "registry.gitlab.com",
    "registry.k8s.io",
];

/// An operator who lists images has chosen their registries.
pub(crate) fn trusts(listed: &[ImagePattern], image: &Image) -> bool {
    !listed.is_empty() || is_well_known(image.registry())
}

fn is_well_known(registry: &str) -> bool {
    let is_amazons = match Vec::from_iter(registry.split('.'))[..] {
        [_, "dkr", "ecr", region, "amazonaws", "com"] => !region.starts_with("s3"),
        _ => false,
    };
    let is = |it: &&str| registry == *it || (it.starts_with('.') && registry.ends_with(it));
    is_amazons || WELL_KNOWN_REGISTRIES.iter().any(is)
}

/// Images that may run: `nvcr.io/*`, `pytorch/*`, a repository, or one version of it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ImagePattern {
    /// The prefix of a matching image's full name.
    start: String,
    exact: bool,
}

impl FromStr for ImagePattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if let Some(folder) = text.trim().strip_suffix("/*") {
            let repository = format!("{folder}/x/x").parse::<Image>()?.repository();
            let start = repository.strip_suffix("x/x").unwrap_or(&repository).to_owned();
            return Ok(Self { start, exact: false });
        }
        let image: Image = text.parse()?;
        let has_version = text.rsplit('/').next().is_some_and(|name| name.contains([':', '@']));
        Ok(Self { start: if has_version { image.full() } else { image.repository() }, exact: true })
    }
}

impl ImagePattern {
    fn admits(&self, image: &Image) -> bool {
        match self.exact {
            true => [image.full(), image.repository()].contains(&self.start),
            false => image.repository().starts_with(&self.start),
        }
    }
}

/// Which images and payers a host accepts.
#[derive(Debug, Default)]
pub struct AccessPolicy {
    /// The images that may run, or empty for any.
    pub images: Vec<ImagePattern>,
    /// Whether a buyer may name a registry that is not well known.
    pub any_registry: bool,
    /// The payers that get no lease.
    pub refused_payers: Vec<Address>,
}

impl AccessPolicy {
    /// Whether an image's registry is one that a buyer cannot slow down.
    pub fn trusts(&self, image: &Image) -> bool {
        trusts(&self.images, image)
    }

    /// Refuses an image that the operator does not allow.
    pub fn check_container(&self, image: &Image) -> Result<(), ApiError> {
        let message = match &self.images[..] {
            [] if self.any_registry || is_well_known(image.registry()) => return Ok(()),
            [] => format!("this host pulls only from well-known registries, and not {image}"),
            patterns if patterns.iter().any(|pattern| pattern.admits(image)) => return Ok(()),
            _ => format!("this host runs only some images, and not {image}"),
        };
        Err(ApiError::new(StatusCode::FORBIDDEN, "image_refused", message))
    }

    /// Refuses a payer that the operator has blocked.
    pub fn check_payer(&self, payer: Address) -> Result<(), ApiError> {
        if self.refused_payers.contains(&payer) {
            let message = format!("this host does not lease to {payer}");
            return Err(ApiError::new(StatusCode::FORBIDDEN, "payer_refused", message));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn by_default_only_well_known_registries_are_asked() {
        let admits =
            |image: &str| AccessPolicy::default().check_container(&image.parse().unwrap()).is_ok();
        let known = ["ubuntu", "eu.gcr.io/a/b", "1.dkr.ecr.eu-west-1.amazonaws.com/a"];
        assert!(known.into_iter().all(admits));
        let others =
            ["127.0.0.1:5000/a", "evilgcr.io/a", "ghcr.io:81/a", "a.dkr.ecr.s3.amazonaws.com/a"];
        assert!(!others.into_iter().any(admits));
    }

    #[test]
    fn a_pattern_admits_what_it_names_and_no_lookalike() {
        for (pattern, image, admitted) in [
            ("pytorch/*", "docker.io/pytorch/pytorch:2", true),
            ("pytorch/*", "pytorch-evil/pytorch", false),
            ("pytorch/*", "evil.io/pytorch/pytorch", false),
            ("nvcr.io/*", "nvcr.io/nvidia/cuda", true),
            ("nvcr.io/*", "nvcr.io.evil.io/nvidia/cuda", false),
            ("docker.io/*", "ubuntu", true),
            ("ubuntu", "docker.io/library/ubuntu:24.04", true),
            ("ubuntu", "ubuntu2", false),
            ("ubuntu:24.04", "ubuntu:24.04", true),
            ("ubuntu:24.04", "ubuntu:24.04.1", false),
            ("host:5000/a", "host:5000/a:v2", true),
        ] {
            let pattern: ImagePattern = pattern.parse().unwrap();
            assert_eq!(pattern.admits(&image.parse().unwrap()), admitted, "{pattern:?} {image}");
        }
    }
}
