//! Pulling a job's image, and keeping the pulled ones within their bound.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use bollard::{
    auth::DockerCredentials,
    errors::Error,
    models::{CreateImageInfo, ImageConfig},
    query_parameters::{CreateImageOptions, ListImagesOptions, RemoveImageOptions},
};
use futures::StreamExt;
use gpumart_protocol::{EndReason, Image, Login, MIB, api::Pull};

use super::{Engine, network::is_public, status_of, words_of};
use crate::job::Outcome;

/// How engines say that a registry has no such image, or not for this buyer. They pass on the
/// registry's words, under a status of 500 or in mid-stream.
const BUYERS_FAULTS: [&str; 10] = [
    "not found",
    "manifest unknown",
    "name unknown",
    "denied",
    "unauthorized",
    "authentication required",
    "no basic auth credentials",
    "no such host",
    "no matching manifest",
    "no image found in",
];

/// An image that the engine has. While this lives, the cache keeps it.
pub(crate) struct Pulled {
    pub(crate) id: String,
    pub(crate) config: ImageConfig,
    pub(super) _in_use: Option<File>,
}

impl Engine {
    /// The registry is asked even for a cached image, since that may be another buyer's private one.
    pub(crate) async fn pull(
        &self,
        image: &Image,
        login: Option<&Login>,
        progress: impl Fn(Pull),
    ) -> Result<Pulled, Outcome> {
        let fault =
            |reason, why: &str| Outcome::because(reason, &format!("cannot pull {image}: {why}"));
        let (bad, ours) = (|why: &str| fault(EndReason::BadImage, why), EndReason::ProviderFailed);
        let (chosen, name) = (&self.setup.chosen, image.full());
        if !chosen.trusts(image) && !chosen.local_registries && is_local(image.registry()).await {
            return Err(bad("its registry is not on the internet"));
        }
        let registrys = chosen.blame(image);
        let too_large =
            || bad(&format!("this host keeps images of up to {} MiB", chosen.cache_mib));
        let most_bytes = chosen.cache_mib.saturating_mul(MIB);
        let earlier = self
            .docker
            .list_images(Some(ListImagesOptions { all: true, ..Default::default() }))
            .await;
        let earlier = earlier.map_err(|error| fault(ours.clone(), &words_of(&error)))?;

        let credentials = login.map(|login| DockerCredentials {
            username: Some(login.username.clone()),
            password: Some(login.password.0.clone()),
            serveraddress: Some(image.registry().to_owned()),
            ..Default::default()
        });
        let options = CreateImageOptions { from_image: Some(name.clone()), ..Default::default() };
        let mut events = self.docker.create_image(Some(options), None, credentials);
        let pulling = async {
            let mut layers = Layers::default();
            while let Some(event) = events.next().await {
                let event =
                    event.map_err(|error| fault(blame(&error, &registrys), &words_of(&error)))?;
                let so_far = layers.note(event);
                if so_far.total_bytes > most_bytes {
                    return Err(too_large());
                }
                progress(so_far);
            }
            Ok(())
        };
        let deadline_s = chosen.pull_deadline_s;
        let pulled = tokio::time::timeout(Duration::from_secs(deadline_s), pulling).await;
        pulled.map_err(|_| fault(registrys.clone(), &format!("it took over {deadline_s} s")))??;

        let found = self.docker.inspect_image(&name).await;
        let found = found.map_err(|error| fault(ours.clone(), &words_of(&error)))?;
        let (id, bytes) = (found.id.unwrap_or_default(), found.size.unwrap_or(0) as u64);
        let in_use = self.note_use(&id, bytes, earlier.iter().all(|image| image.id != id));
        let in_use = in_use.map_err(|error| fault(ours, &error.to_string()))?;
        let arch = found.architecture.unwrap_or_default();
        if bytes > most_bytes {
            Err(too_large())
        } else if arch != engines_arch() {
            Err(bad(&format!("it is for {arch}, and this host is {}", engines_arch())))
        } else {
            Ok(Pulled { id, config: found.config.unwrap_or_default(), _in_use: in_use })
        }
    }

    /// An image's entry holds its size, is dated by its last use, and is locked while in use. One
    /// that the operator had already gets none, and so is never removed.
    fn note_use(&self, id: &str, bytes: u64, is_new: bool) -> io::Result<Option<File>> {
        let path = self.setup.image_index.join(id.trim_start_matches("sha256:"));
        if !is_new && !path.exists() {
            return Ok(None);
        }
        fs::write(&path, bytes.to_string())?;
        let entry = File::open(path)?;
        entry.lock_shared().map(|()| Some(entry))
    }

    /// Removes the images that were used longest ago, until the rest fit or are in use.
    pub(crate) async fn trim_images(&self) {
        let read = |entry: fs::DirEntry| {
            let bytes: u64 = fs::read_to_string(entry.path()).ok()?.parse().ok()?;
            Some((entry.metadata().ok()?.modified().ok()?, bytes, entry.path()))
        };
        let entries = fs::read_dir(&self.setup.image_index).into_iter().flatten().flatten();
        let mut entries: Vec<(SystemTime, u64, PathBuf)> = entries.filter_map(read).collect();
        entries.sort();
        let mut total: u64 = entries.iter().map(|(_, bytes, _)| bytes).sum();
        for (_, bytes, path) in entries {
            if total <= self.setup.chosen.cache_mib.saturating_mul(MIB) {
                return;
            }
            let Some(_unused) = File::open(&path).ok().filter(|entry| entry.try_lock().is_ok())
            else {
                continue;
            };
            // Podman takes a bare digest for a malformed name.
            let id = format!("sha256:{}", path.file_name().unwrap_or_default().display());
            if self.remove_image(&id).await {
                let _ = fs::remove_file(&path);
                total -= bytes;
            }
        }
    }

    /// Says whether it is gone. Nothing is forced, since that could take a container with it.
    async fn remove_image(&self, id: &str) -> bool {
        let found = self.docker.inspect_image(id).await.unwrap_or_default();
        let names = [found.repo_tags, found.repo_digests].into_iter().flatten().flatten();
        for name in names.chain([id.to_owned()]) {
            let _ = self.docker.remove_image(&name, None::<RemoveImageOptions>, None).await;
        }
        self.docker.inspect_image(id).await.is_err_and(|error| status_of(&error) == Some(404))
    }
}

fn blame(error: &Error, registrys: &EndReason) -> EndReason {
    let words = words_of(error).to_lowercase();
    let is_answer = status_of(error).is_some() || matches!(error, Error::DockerStreamError { .. });
    let is_buyers = matches!(status_of(error), Some(400..=404))
        || (is_answer && BUYERS_FAULTS.iter().any(|fault| words.contains(fault)));
    match (is_buyers, is_answer && !words.contains("no space left")) {
        (true, _) => EndReason::BadImage,
        (false, true) => registrys.clone(),
        (false, false) => EndReason::ProviderFailed,
    }
}

/// The engine pulls from the host's own network, which a buyer must not reach through it.
pub(crate) async fn is_local(registry: &str) -> bool {
    let host = registry.split(':').next().unwrap_or_default();
    let addresses = tokio::net::lookup_host((host, 443)).await;
    addresses.is_ok_and(|mut addresses| addresses.any(|address| !is_public(address.ip())))
}

pub(crate) fn engines_arch() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

/// What has arrived of each layer.
#[derive(Default)]
struct Layers(BTreeMap<String, Pull>);

impl Layers {
    fn note(&mut self, event: CreateImageInfo) -> Pull {
        let detail = event.progress_detail.unwrap_or_default();
        let [bytes, total_bytes] =
            [detail.current, detail.total].map(|n| n.unwrap_or(0).max(0) as u64);
        let layer = self.0.entry(event.id.unwrap_or_default()).or_default();
        match event.status.as_deref() {
            Some("Downloading") => *layer = Pull { bytes, total_bytes: total_bytes.max(bytes) },
            Some("Download complete" | "Pull complete") => layer.bytes = layer.total_bytes,
            _ => {}
        }
        self.0.values().fold(Pull::default(), |all, layer| Pull {
            bytes: all.bytes.saturating_add(layer.bytes),
            total_bytes: all.total_bytes.saturating_add(layer.total_bytes),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_counts_downloads_and_not_unpacking() {
        let mut layers = Layers::default();
        let mut note = |id: &str, status: &str, current: i64, total: i64| {
            let detail = serde_json::json!({ "current": current, "total": total });
            let event = serde_json::json!({ "id": id, "status": status, "progressDetail": detail });
            let Pull { bytes, total_bytes } = layers.note(serde_json::from_value(event).unwrap());
            (bytes, total_bytes)
        };
        assert_eq!(note("a", "Downloading", 1, 10), (1, 10));
        assert_eq!(note("b", "Downloading", 5, 20), (6, 30));
        assert_eq!(note("a", "Download complete", 0, 0), (15, 30));
        assert_eq!(note("a", "Extracting", 2, 10), (15, 30));
    }

    #[tokio::test]
    async fn a_registry_on_this_host_is_local_by_any_name() {
        for registry in ["localhost:5000", "127.0.0.1", "127.1:80", "10.0.0.8:5000"] {
            assert!(is_local(registry).await, "{registry}");
        }
        assert!(!is_local("1.1.1.1:5000").await);
    }
}
