//! Pulling a job's image, and saying whose fault a failure is.

use std::{
    collections::BTreeMap,
    fs::File,
    time::{Duration, Instant},
};

use bollard::{
    auth::DockerCredentials,
    errors::Error,
    models::{CreateImageInfo, ImageConfig},
    query_parameters::CreateImageOptions,
};
use futures::StreamExt;
use gpumart_net::registry::RegistryError;
use gpumart_protocol::{EndReason, Image, Login, MIB, api::Pull};
use tokio::time::timeout;

use super::{Engine, message_of, status_of};
use crate::{
    container::{Source, cannot_pull, is_local, is_transient},
    job::Outcome,
};

/// Engine messages for a missing or forbidden image. They come with status 500 or mid-stream.
const BUYER_FAULTS: [&str; 10] = [
    "forbidden",
    "not found",
    "manifest unknown",
    "name unknown",
    "denied",
    "unauthorized",
    "authentication required",
    "no basic auth credentials",
    "no matching manifest",
    "no image found in",
];

/// Engine messages for a downloaded layer that cannot be unpacked.
const BAD_LAYERS: [&str; 10] = [
    "failed to register layer",
    "failed to extract layer",
    "applylayer",
    "applying layer",
    "unpacking failed",
    "processing tar file",
    "archive/tar",
    "gzip: invalid",
    "flate: corrupt",
    "rootfs configuration",
];
/// Engine messages for a failure of the host's disk. Some engines unpack as they fetch.
const HOST_FAULTS: [&str; 4] =
    ["no space left", "input/output error", "read-only file system", "disk quota exceeded"];
/// A failure faster than this is a refused connection, not a timeout.
const REFUSAL_TIME: Duration = Duration::from_secs(5);

/// An image that the engine has. While this lives, the cache keeps it.
pub(crate) struct Pulled {
    pub(crate) id: String,
    pub(super) digest: Option<String>,
    pub(crate) config: ImageConfig,
    pub(super) _in_use: Option<File>,
}

impl Engine {
    pub(crate) async fn pull(
        &self,
        image: &Image,
        login: Option<&Login>,
        progress: impl Fn(Pull),
    ) -> Result<Pulled, Outcome> {
        let settings = &self.config.settings;
        settings.check_registry(image).await?;
        let origin = Source { image: image.clone(), login: login.cloned() };
        for source in settings.shortcuts(image, login).await {
            match self.pull_from(&source, &origin, &progress).await {
                Err(failed) => eprintln!("{}: {}", source.image, failed.detail.unwrap_or_default()),
                pulled => return pulled,
            }
        }
        self.pull_from(&origin, &origin, &progress).await
    }

    /// Returns the name for the engine, whose plain HTTP or own CAs may reach registries we cannot.
    async fn pin(&self, source: &Source, origin: &Source) -> Result<String, RegistryError> {
        let settings = &self.config.settings;
        let cache = self.config.image_index.with_file_name("manifests");
        let began = Instant::now();
        match settings.pin(source, &cache).await {
            // A mirror has the origin's manifests, by the same digests.
            Err(RegistryError::Unreachable(_)) if source.image != origin.image => {
                let name = settings.pin(origin, &cache).await?.name;
                Ok(name.replacen(&origin.image.repository(), &source.image.repository(), 1))
            }
            // A local registry that the operator has listed cannot hold a buyer's manifest.
            Err(RegistryError::Unreachable(_))
                if began.elapsed() < REFUSAL_TIME
                    && !settings.images.is_empty()
                    && !self.config.is_podman
                    && is_local(source.image.registry()).await =>
            {
                Ok(source.image.full())
            }
            pinned => pinned.map(|it| it.name),
        }
    }

    async fn pull_from(
        &self,
        source: &Source,
        origin: &Source,
        progress: &impl Fn(Pull),
    ) -> Result<Pulled, Outcome> {
        let (image, settings) = (&origin.image, &self.config.settings);
        let fault = |reason, why: &str| cannot_pull(image, reason, why);
        let engine_fault = |error: Error| fault(EndReason::ProviderFailed, &message_of(&error));
        let name = self.pin(source, origin).await.map_err(|why| settings.unpinned(image, &why))?;
        let pull_fault = settings.blame(image);
        let size_limit = format!("this host keeps images of up to {} MiB", settings.cache_mib);
        let most_bytes = settings.cache_mib.saturating_mul(MIB);
        let earlier = self.images().await.map_err(engine_fault)?;

        let credentials = source.login.as_ref().map(|login| DockerCredentials {
            username: Some(login.username.clone()),
            password: Some(login.password.0.clone()),
            serveraddress: Some(source.image.registry().to_owned()),
            ..Default::default()
        });
        let options = CreateImageOptions { from_image: Some(name.clone()), ..Default::default() };
        let mut events = self.docker.create_image(Some(options), None, credentials);
        let (mut layers, began) = (PullProgress::default(), Instant::now());
        let deadline = Duration::from_secs(settings.pull_deadline_s);
        let longest = settings.longest_pull();
        let pulled = loop {
            let left = deadline.saturating_sub(layers.moved.unwrap_or(began).elapsed());
            match timeout(left, events.next()).await.ok().filter(|_| !left.is_zero()) {
                None => {
                    let why = format!("it made no progress for {} s", deadline.as_secs());
                    break Err(fault(pull_fault, &why));
                }
                Some(None) => break Ok(()),
                Some(Some(Err(error))) => {
                    let reason =
                        settings.excuse(image, blame(&error, &pull_fault), began.elapsed());
                    break Err(fault(reason, &message_of(&error)));
                }
                Some(Some(Ok(event))) => layers.note(event),
            }
            if layers.total().total_bytes > most_bytes {
                break Err(fault(EndReason::BadImage, &size_limit));
            } else if began.elapsed() > longest {
                break Err(fault(pull_fault, &format!("it took over {} s", longest.as_secs())));
            }
            progress(layers.total());
        };
        // An untrusted or stalled registry says nothing about this host's bandwidth.
        if settings.trusts(image) && (pulled.is_ok() || began.elapsed() > longest) {
            let time = layers.downloaded.unwrap_or(began) - began;
            self.config.record_speed(layers.total().bytes, time);
        }
        pulled?;

        let found = self.docker.inspect_image(&name).await.map_err(engine_fault)?;
        let id = found.id.unwrap_or_default();
        // With the containerd image store, only the list counts the unpacked layers.
        let listed = self.images().await.map_err(engine_fault)?.into_iter().find(|it| it.id == id);
        let bytes = listed.map(|image| image.size).max(found.size).unwrap_or(0) as u64;
        let in_use = self.mark_used(&id, bytes, earlier.iter().all(|image| image.id != id));
        let in_use =
            in_use.map_err(|error| fault(EndReason::ProviderFailed, &error.to_string()))?;
        if bytes > most_bytes {
            return Err(fault(EndReason::BadImage, &size_limit));
        }
        if origin.login.is_none() && in_use.is_some() {
            self.config.note_public(image, &id);
        }
        let digest = name.split_once('@').map(|it| it.1.to_owned());
        Ok(Pulled { id, digest, config: found.config.unwrap_or_default(), _in_use: in_use })
    }
}

/// Assigns blame for a failed pull. `pull_fault` is the reason to use if the registry failed.
fn blame(error: &Error, pull_fault: &EndReason) -> EndReason {
    let words = message_of(error).to_lowercase();
    let says = |faults: &[&str]| faults.iter().any(|fault| words.contains(fault));
    let is_answer = status_of(error).is_some() || matches!(error, Error::DockerStreamError { .. });
    let is_passing = says(&["no such host", "connection reset"]) || is_transient(&words);
    let is_refused = matches!(status_of(error), Some(400..=404)) || says(&BUYER_FAULTS);
    if !is_answer || says(&HOST_FAULTS) {
        EndReason::ProviderFailed
    } else if !is_passing && (is_refused || says(&BAD_LAYERS)) {
        EndReason::BadImage
    } else {
        pull_fault.clone()
    }
}

#[derive(Default)]
struct PullProgress {
    arrived: BTreeMap<String, Pull>,
    /// Each layer's last event. Some engines repeat events while nothing arrives.
    said: BTreeMap<String, (Option<String>, u64)>,
    moved: Option<Instant>,
    /// When bytes last arrived. Unpacking may take long after that.
    downloaded: Option<Instant>,
}

impl PullProgress {
    fn note(&mut self, event: CreateImageInfo) {
        let id = event.id.unwrap_or_default();
        let detail = event.progress_detail.unwrap_or_default();
        let [bytes, total_bytes] =
            [detail.current, detail.total].map(|n| n.unwrap_or(0).max(0) as u64);
        let layer = self.arrived.entry(id.clone()).or_default();
        match event.status.as_deref() {
            Some("Downloading") => *layer = Pull { bytes, total_bytes: total_bytes.max(bytes) },
            Some("Download complete" | "Pull complete") => layer.bytes = layer.total_bytes,
            _ => {}
        }
        let is_download = event.status.as_ref().is_some_and(|it| it.starts_with("Download"));
        let news = (event.status, bytes);
        if self.said.insert(id, news.clone()) != Some(news) {
            self.moved = Some(Instant::now());
            self.downloaded = self.moved.filter(|_| is_download).or(self.downloaded);
        }
    }

    fn total(&self) -> Pull {
        self.arrived.values().fold(Pull::default(), |all, layer| Pull {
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
        let mut layers = PullProgress::default();
        let mut note = |id: &str, status: &str, current: i64, total: i64| {
            let detail = serde_json::json!({ "current": current, "total": total });
            let event = serde_json::json!({ "id": id, "status": status, "progressDetail": detail });
            layers.note(serde_json::from_value(event).unwrap());
            let Pull { bytes, total_bytes } = layers.total();
            (bytes, total_bytes)
        };
        assert_eq!(note("a", "Downloading", 1, 10), (1, 10));
        assert_eq!(note("b", "Downloading", 5, 20), (6, 30));
        assert_eq!(note("a", "Download complete", 0, 0), (15, 30));
        assert_eq!(note("a", "Extracting", 2, 10), (15, 30));
    }

    #[test]
    fn a_403_is_a_passing_fault_only_from_a_cdn() {
        let cdn = "failed open: unexpected status from GET request to https://cdn.example/data: \
            403 Forbidden";
        for (words, is_passing) in [
            (cdn, true),
            ("failed to fetch anonymous token: unexpected status: 403 Forbidden", false),
            ("HEAD request to https://ghcr.io/v2/a/b/manifests/latest: 403 Forbidden", false),
            ("docker.io/library/app:53: not found", false),
        ] {
            assert_eq!(is_transient(words), is_passing, "{words}");
        }
    }
}
