//! Asks a container registry about an image, without pulling it.
//!
//! Docker Hub counts each GET of a manifest against a small quota, but not a HEAD. So the digest is
//! requested each time, which also proves the right to pull, and the rest is cached under it.

use std::{fs, path::Path};

use futures::TryStreamExt;
use gpumart_protocol::{Image, Login, printable};
use oci_client::{
    Client, Reference, RegistryOperation,
    client::{ClientConfig, ClientProtocol},
    errors::{OciDistributionError, OciErrorCode},
    manifest::{ImageIndexEntry, OciManifest},
    secrets::RegistryAuth,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

const MAX_CONFIG_BYTES: usize = 4 << 20;
const MAX_CACHED: usize = 512;

/// An image, for one architecture.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ImageInfo {
    /// The digest of its manifest.
    pub digest: String,
    /// Its architecture, as registries name it: `amd64` or `arm64`.
    pub arch: String,
    /// All the architectures that it is built for.
    pub archs: Vec<String>,
    /// Its layers' size, compressed.
    pub bytes: u64,
    /// Its `Env`, `Entrypoint` and other settings.
    pub config: Value,
}

/// Why a registry has not described an image.
#[derive(Debug, thiserror::Error)]
pub enum RegistryError {
    /// There is no such image, or not for this login.
    #[error("{0}")]
    Refused(String),
    /// The registry has answered that it is failing, or limits its rate.
    #[error("{0}")]
    Failing(String),
    /// The registry did not answer.
    #[error("{0}")]
    Unreachable(String),
}

impl From<OciDistributionError> for RegistryError {
    fn from(error: OciDistributionError) -> Self {
        use OciDistributionError as Error;
        let words = printable(&error.to_string());
        let no_access = || Self::Refused("it needs a login, or does not exist".to_owned());
        match error {
            Error::UnauthorizedError { .. } => no_access(),
            // This covers every failure of the token service, so its body must tell which.
            Error::AuthenticationFailure(body) => {
                let is = |word| body.to_lowercase().contains(word);
                let is_denial = ["unauthorized", "denied", "incorrect"].into_iter().any(is);
                if is_denial { no_access() } else { Self::Failing(words) }
            }
            Error::RegistryError { envelope, .. } => {
                let errors = envelope.errors;
                let is_busy = errors.iter().any(|it| it.code == OciErrorCode::Toomanyrequests);
                let words = printable(errors.first().map_or("it is refused", |it| &it.message));
                if is_busy { Self::Failing(words) } else { Self::Refused(words) }
            }
            Error::ImageManifestNotFoundError(_) | Error::ServerError { code: 400..=404, .. } => {
                Self::Refused("it is not found".to_owned())
            }
            Error::ManifestParsingError(_)
            | Error::VersionedParsingError(_)
            | Error::UnsupportedMediaTypeError(_)
            | Error::UnsupportedSchemaVersionError(_)
            | Error::JsonError(_)
            | Error::ManifestEncodingError(_) => {
                Self::Refused(format!("its manifest cannot be read: {words}"))
            }
            Error::RequestError(cause) if cause.status().is_none() => Self::Unreachable(printable(
                &anyhow::Error::new(cause).root_cause().to_string().to_lowercase(),
            )),
            _ => Self::Failing(words),
        }
    }
}

/// A registry client for one image.
pub struct Registry {
    client: Client,
    reference: Reference,
    auth: RegistryAuth,
}

impl Registry {
    /// Makes no request. The caller must put a timeout on each later call.
    pub fn of(image: &Image, login: Option<&Login>) -> Result<Self, RegistryError> {
        let reference = image.full().parse();
        let reference =
            reference.map_err(|_| RegistryError::Refused("its name is not valid".into()))?;
        let auth = login.map_or(RegistryAuth::Anonymous, |it| {
            RegistryAuth::Basic(it.username.clone(), it.password.0.clone())
        });
        // As in Docker, a registry on loopback needs no TLS.
        let is_loopback =
            matches!(image.registry().split(':').next(), Some("localhost" | "127.0.0.1"));
        let protocol = if is_loopback { ClientProtocol::Http } else { ClientProtocol::Https };
        let config = ClientConfig { protocol, user_agent: "gpumart", ..Default::default() };
        Ok(Self { client: Client::try_from(config)?, reference, auth })
    }

    /// Resolves the image's name to its current digest.
    pub async fn digest(&self) -> Result<String, RegistryError> {
        // Authenticate first, or the client would report a token service's failure as a refusal.
        self.client.auth(&self.reference, &self.auth, RegistryOperation::Pull).await?;
        Ok(self.client.fetch_manifest_digest(&self.reference, &self.auth).await?)
    }

    /// Describes the build for `arch`, or else the first for Linux. `cache` is a folder.
    pub async fn describe(&self, arch: &str, cache: &Path) -> Result<ImageInfo, RegistryError> {
        let digest = self.digest().await?;
        // The key includes the repository, or one registry could poison another's digest.
        let (registry, repository) = (self.reference.registry(), self.reference.repository());
        let key = format!("{registry}/{repository}@{digest} {arch} with no urls");
        let file = cache.join(format!("{}.json", blake3::hash(key.as_bytes()).to_hex()));
        if let Some(known) = fs::read(&file).ok().and_then(|it| serde_json::from_slice(&it).ok()) {
            return Ok(known);
        }
        let info = self.fetch(digest, arch).await?;
        if fs::read_dir(cache).is_ok_and(|files| files.count() >= MAX_CACHED) {
            let _ = fs::remove_dir_all(cache);
        }
        // A cache that cannot be written, or that is read half written, only costs a request.
        let _ =
            fs::create_dir_all(cache).and_then(|()| fs::write(file, serde_json::to_vec(&info)?));
        Ok(info)
    }

    async fn fetch(&self, mut digest: String, arch: &str) -> Result<ImageInfo, RegistryError> {
        let bad = |why: &str| RegistryError::Refused(why.to_owned());
        let pull = async |digest: &str| {
            let pinned = self.reference.clone_with_digest(digest.to_owned());
            self.client.pull_manifest(&pinned, &self.auth).await.map(|(manifest, _)| manifest)
        };
        let (mut manifest, mut archs) = (pull(&digest).await?, Vec::new());
        if let OciManifest::ImageIndex(index) = &manifest {
            let linux = |entry: &ImageIndexEntry| {
                let platform = entry.platform.as_ref().filter(|it| it.os.to_string() == "linux")?;
                Some((platform.architecture.to_string(), entry.digest.clone()))
            };
            let builds = Vec::from_iter(index.manifests.iter().filter_map(linux));
            let build = builds.iter().find(|(its, _)| its == arch).or(builds.first());
            digest = build.ok_or_else(|| bad("it is not built for Linux"))?.1.clone();
            archs.extend(builds.into_iter().map(|(arch, _)| arch));
            manifest = pull(&digest).await?;
        }
        let OciManifest::Image(manifest) = manifest else { return Err(bad("it is not an image")) };

        // A container engine would fetch these URLs from the host's network, wherever they point.
        let files = manifest.layers.iter().chain([&manifest.config]);
        if files.flat_map(|it| &it.urls).any(|urls| !urls.is_empty()) {
            return Err(bad("its manifest names files outside its registry"));
        }
        // The manifest proved the right to pull, so any error but a 404 is a failure of the CDN.
        let failing = |error: &dyn ToString| RegistryError::Failing(printable(&error.to_string()));
        let blob = self.client.pull_blob_stream(&self.reference, &manifest.config).await;
        if let Err(OciDistributionError::RequestError(cause)) = &blob
            && cause.status().is_some_and(|it| it == 404)
        {
            return Err(bad("its config is missing"));
        }
        let (mut blob, mut text) = (blob.map_err(|error| failing(&error))?, Vec::new());
        while let Some(piece) = blob.try_next().await.map_err(|error| failing(&error))? {
            text.extend(piece);
            if text.len() > MAX_CONFIG_BYTES {
                return Err(bad("its config is oversized"));
            }
        }
        let file: Value =
            serde_json::from_slice(&text).map_err(|_| bad("its config cannot be read"))?;
        let arch = printable(file["architecture"].as_str().unwrap_or("no processor"));
        archs.extend(archs.is_empty().then(|| arch.clone()));
        let sizes = manifest.layers.iter().map(|layer| layer.size.max(0).cast_unsigned());
        let bytes = sizes.fold(0, u64::saturating_add);
        Ok(ImageInfo { digest, arch, archs, bytes, config: file["config"].clone() })
    }
}
