//! Which cards can run an image, and which image suits a card.

use std::{ops::Range, time::Duration};

use anyhow::Context;
use gpumart_market::{Listing, Model, Query, Vendor};
use gpumart_net::{
    Home,
    registry::{ImageInfo, Registry},
};
use gpumart_protocol::{Image, Login};

const REGISTRY_TIMEOUT: Duration = Duration::from_secs(5);
pub(crate) const DEFAULT_IMAGE_BYTES: u64 = 10_000_000_000;
/// It has CUDA, Python, pip and conda, which SkyPilot tasks assume.
pub(crate) const DEFAULT_IMAGE: &str = "pytorch/pytorch:2.5.1-cuda12.4-cudnn9-devel";

const DEFAULT_ROCM_IMAGE: &str = "rocm/pytorch:rocm7.0_ubuntu24.04_py3.12_pytorch_release_2.7.1";

/// The major and minor version of CUDA or of a compute capability.
type Version = (u32, u32);

/// Each default image, with its CPU architecture, the minimum CUDA version of the driver, and the
/// compute capabilities that it has kernels for. The first that fits is used.
const DEFAULTS: [(&str, &str, Version, Range<Version>); 6] = [
    (DEFAULT_IMAGE, "x86_64", (12, 0), (5, 0)..(10, 0)),
    ("pytorch/pytorch:2.5.1-cuda11.8-cudnn9-devel", "x86_64", (11, 0), (5, 0)..(10, 0)),
    ("pytorch/pytorch:2.11.0-cuda13.0-cudnn9-devel", "x86_64", (13, 0), (10, 3)..(11, 0)),
    ("pytorch/pytorch:2.9.1-cuda12.8-cudnn9-devel", "x86_64", (12, 8), (10, 0)..(13, 0)),
    ("nvcr.io/nvidia/pytorch:25.10-py3", "aarch64", (13, 0), (8, 0)..(13, 0)),
    ("nvcr.io/nvidia/pytorch:25.03-py3", "aarch64", (12, 0), (9, 0)..(11, 0)),
];

/// Reads the start of `12.4.1-devel` or `9.0+PTX`.
fn version(text: &str) -> Option<Version> {
    let mut parts = text.split(|it: char| !it.is_ascii_digit());
    Some((parts.next()?.parse().ok()?, parts.next()?.parse().ok()?))
}

/// Picks the default image for a listing. A detail that the host leaves out rules out no image.
pub(crate) fn default_for(listing: &Listing<'_>) -> anyhow::Result<Image> {
    let (host, gpu) = (listing.host(), &listing.offer.gpu);
    if Vendor::of(gpu) == Vendor::Amd {
        return Ok(DEFAULT_ROCM_IMAGE.parse()?);
    }
    let listed = Model::claimed_by(gpu).map(|it| (it.capability.0.into(), it.capability.1.into()));
    let capability = listing.details().compute_capability.as_deref().and_then(version).or(listed);
    let name = default_name(&host.arch, host.cuda.as_deref().and_then(version), capability);
    let cuda = host.cuda.as_deref().unwrap_or("unknown");
    let none =
        || format!("no default image runs on {gpu}, {}, CUDA {cuda}: name an --image", host.arch);
    Ok(name.with_context(none)?.parse()?)
}

/// The default image that a dry run shows for a query.
pub(crate) fn likely_default(query: &Query) -> &'static str {
    let mut vendors = Model::all().iter().filter(|it| query.allows_model(it)).map(|it| it.vendor);
    let is_amd = vendors.next() == Some(Vendor::Amd) && vendors.all(|it| it == Vendor::Amd);
    if is_amd { DEFAULT_ROCM_IMAGE } else { DEFAULT_IMAGE }
}

fn default_name(
    arch: &str,
    cuda: Option<Version>,
    capability: Option<Version>,
) -> Option<&'static str> {
    let found = DEFAULTS.into_iter().find(|(_, its_arch, least_cuda, kernels)| {
        *its_arch == arch
            && cuda.is_none_or(|it| it >= *least_cuda)
            && capability.is_none_or(|it| kernels.contains(&it))
    });
    found.map(|(name, ..)| name)
}

#[derive(Debug, Clone, Default)]
pub(crate) struct ImageNeeds {
    /// Query conditions, each with its reason.
    pub(crate) conditions: Vec<(String, String)>,
    pub(crate) bytes: Option<u64>,
}

impl ImageNeeds {
    /// Falls back on the image's tag if the registry does not answer, since a host may reach it.
    pub(crate) async fn of(image: &Image, login: Option<&Login>, home: &Home) -> Self {
        let cache = home.path().join("buyer/images");
        let asking = async { Registry::of(image, login)?.describe("amd64", &cache).await };
        let info = tokio::time::timeout(REGISTRY_TIMEOUT, asking).await.ok();
        let info = info.and_then(|it| it.inspect_err(|why| tracing::debug!("{image}: {why}")).ok());
        Self::read(image, info.as_ref())
    }

    fn read(image: &Image, info: Option<&ImageInfo>) -> Self {
        let variable = |name: &str| {
            let mut all = info?.config["Env"].as_array()?.iter().filter_map(|it| it.as_str());
            all.find_map(|it| it.strip_prefix(name)?.strip_prefix('='))
        };
        let mut conditions = Vec::new();
        if let Some(ImageInfo { archs, .. }) = info {
            let known =
                ["amd64", "arm64"].into_iter().filter(|it| archs.iter().any(|its| its == it));
            if let [only] = Vec::from_iter(known)[..] {
                conditions.push((format!("cpu_arch={only}"), format!("is built only for {only}")));
            }
        }

        let stated = variable("CUDA_VERSION").and_then(version);
        let built_with = stated.or_else(|| cuda_in_name(image));
        // Ignore the clauses for data-centre drivers, which need libraries that a host may lack.
        let required = variable("NVIDIA_REQUIRE_CUDA")
            .and_then(|it| it.split([' ', ',']).find_map(|it| version(it.strip_prefix("cuda>=")?)));
        // As in NVIDIA's runtime, `CUDA_VERSION` is the requirement if none is stated.
        let driver = required.or(stated).max(built_with.map(|(major, _)| (major, 0)));
        if let Some((major, minor)) = driver {
            let why = format!("needs a driver for CUDA {major}.{minor} or later");
            conditions.push((format!("cuda>={major}.{minor}"), why));
        }

        let named = |word| image.full().to_ascii_lowercase().contains(word);
        let has_any = |names: [&str; 2]| names.into_iter().any(|it| variable(it).is_some());
        if driver.is_none() && (named("rocm") || has_any(["ROCM_VERSION", "ROCM_PATH"])) {
            conditions.push(("gpu_arch=amd".into(), "is built for AMD's ROCm".into()));
        } else if driver.is_none()
            && (named("cuda") || has_any(["NVIDIA_VISIBLE_DEVICES", "CUDA_HOME"]))
        {
            conditions.push(("gpu_arch=nvidia".into(), "is built for NVIDIA's CUDA".into()));
        }

        let (mut least, mut below) = match built_with {
            Some((13.., _)) => (Some((7, 5)), None),
            Some((12, 8..)) | None => (None, None),
            Some((12, _) | (11, 8..)) => (None, Some(10)),
            Some((11, _)) => (None, Some(9)),
            Some(_) => (None, Some(8)),
        };
        let mut whose = match built_with {
            Some((major, minor)) => format!("has CUDA {major}.{minor}, which has"),
            None => "has".to_owned(),
        };
        if let Some(list) = variable("TORCH_CUDA_ARCH_LIST").filter(|_| built_with.is_some()) {
            let kernels = Vec::from_iter(list.split([' ', ';']).filter_map(version));
            let newest = kernels.iter().max().filter(|_| !list.contains("PTX"));
            least = least.max(kernels.iter().min().copied());
            below = below.into_iter().chain(newest.map(|(major, _)| major.saturating_add(1))).min();
            whose = "has".to_owned();
        }
        if let Some((major @ 0..100, minor @ 0..10)) = least {
            let why = format!("{whose} no kernels below compute capability {major}.{minor}");
            conditions.push((format!("compute_cap>={major}{minor}0"), why));
        }
        if let Some(major) = below {
            let why = format!("{whose} no kernels for compute capability {major}.0 or later");
            conditions.push((format!("compute_cap<{major}00"), why));
        }
        Self { conditions, bytes: info.map(|it| it.bytes) }
    }
}

/// Reads the CUDA version from `2.5.1-cuda12.4-runtime`, `v1-cu124`, or a tag of `nvidia/cuda`.
fn cuda_in_name(image: &Image) -> Option<Version> {
    let (repository, full) = (image.repository(), image.full());
    let tag = full.strip_prefix(&repository)?.strip_prefix(':')?;
    if repository.ends_with("nvidia/cuda") {
        return version(tag);
    }
    let in_word = |word: &str| match word.strip_prefix("cuda") {
        Some(rest) => version(rest),
        None => {
            let digits: u32 = word.strip_prefix("cu").filter(|it| it.len() == 3)?.parse().ok()?;
            Some((digits / 10, digits % 10))
        }
    };
    tag.split(['-', '_']).find_map(in_word)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn conditions(name: &str, archs: &[&str], env: &[&str]) -> String {
        let (digest, arch, bytes) = Default::default();
        let archs = Vec::from_iter(archs.iter().map(ToString::to_string));
        let info = ImageInfo { digest, arch, bytes, archs, config: json!({ "Env": env }) };
        let needs =
            ImageNeeds::read(&name.parse().unwrap(), Some(&info).filter(|it| !it.archs.is_empty()));
        let text = Vec::from_iter(needs.conditions.into_iter().map(|(it, _)| it)).join(" ");
        text.parse::<gpumart_market::Query>().unwrap();
        text
    }

    #[test]
    fn an_images_settings_or_its_tag_become_conditions() {
        let require = "NVIDIA_REQUIRE_CUDA=cuda>=12.4 brand=tesla,driver>=470,driver<471";
        let ngc = [
            "CUDA_VERSION=13.0.2.006",
            "NVIDIA_REQUIRE_CUDA=cuda>=9.0",
            "TORCH_CUDA_ARCH_LIST=8.0 9.0 12.0+PTX",
        ];
        let old_kernels = ["CUDA_VERSION=12.8.0", "TORCH_CUDA_ARCH_LIST=7.5;9.0"];
        let pytorch = "pytorch/pytorch:2.9.1-cuda12.8-cudnn9-runtime";
        let (amd, both) = (&["amd64"][..], &["amd64", "arm64"][..]);
        for (name, archs, env, expected) in [
            ("ubuntu", both, &[][..], ""),
            ("rocm/vllm", &[], &[], "gpu_arch=amd"),
            ("a", both, &["ROCM_PATH=/opt/rocm"], "gpu_arch=amd"),
            ("pytorch/pytorch", both, &["NVIDIA_VISIBLE_DEVICES=all"], "gpu_arch=nvidia"),
            ("a", &["arm64", "s390x"], &[], "cpu_arch=arm64"),
            ("a", both, &["CUDA_VERSION=12.4.1", require], "cuda>=12.4 compute_cap<1000"),
            ("a", both, &ngc, "cuda>=13.0 compute_cap>=800"),
            ("a", both, &old_kernels, "cuda>=12.8 compute_cap>=750 compute_cap<1000"),
            (pytorch, amd, &[], "cpu_arch=amd64 cuda>=12.0"),
            ("nvidia/cuda:11.3.1-base-ubuntu20.04", &[], &[], "cuda>=11.0 compute_cap<900"),
            ("lmsysorg/sglang:v0.5-cu130", &[], &[], "cuda>=13.0 compute_cap>=750"),
        ] {
            assert_eq!(conditions(name, archs, env), expected, "{name} {env:?}");
        }
    }

    #[test]
    fn a_dry_run_shows_the_rocm_image_only_if_each_card_that_it_allows_is_amds() {
        let is_rocm = |query: &str| likely_default(&query.parse().unwrap()) == DEFAULT_ROCM_IMAGE;
        assert_eq!(["gpu=MI300X", "gpu_arch=amd vram>=80GB"].map(is_rocm), [true; 2]);
        assert_eq!(["", "gpu in [MI210,H100]", "gpu=Z9"].map(is_rocm), [false; 3]);
    }

    #[test]
    fn the_default_image_has_kernels_for_the_card_and_runs_on_its_driver() {
        let tag = |arch, cuda, capability| {
            default_name(arch, Some(cuda), Some(capability)).map(|it| it.split_once(':').unwrap().1)
        };
        assert_eq!(default_name("x86_64", None, None), Some(DEFAULT_IMAGE));
        assert_eq!(tag("x86_64", (13, 0), (9, 0)), Some("2.5.1-cuda12.4-cudnn9-devel"));
        assert_eq!(tag("x86_64", (12, 8), (12, 0)), Some("2.9.1-cuda12.8-cudnn9-devel"));
        assert_eq!(tag("aarch64", (13, 0), (12, 1)), Some("25.10-py3"));
        assert_eq!(tag("aarch64", (12, 8), (9, 0)), Some("25.03-py3"));
        assert_eq!(tag("x86_64", (10, 2), (7, 5)), None);
    }
}
