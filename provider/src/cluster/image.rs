//! What a registry says of a job's image. Kubernetes pulls it, and tells nobody its settings.

use std::time::Duration;

use bollard::models::ImageConfig;
use gpumart_protocol::{EndReason, Image, Login};
use oci_client::{
    Client, Reference,
    client::{ClientConfig, ClientProtocol},
    errors::{OciDistributionError as Error, OciErrorCode},
    secrets::RegistryAuth,
};
use serde_json::{Value, from_value};

use crate::{
    Containers,
    container::{engines_arch, is_local},
    job::Outcome,
};

const PATIENCE: Duration = Duration::from_secs(60);

/// An image by its digest, so that what runs has the settings that were read.
pub(crate) struct Pinned {
    pub(crate) name: String,
    pub(crate) config: ImageConfig,
}

/// The registry is asked with the buyer's own login, since a node may hold another's private image.
pub(crate) async fn pin(
    image: &Image,
    login: Option<&Login>,
    chosen: &Containers,
) -> Result<Pinned, Outcome> {
    let fault =
        |reason, why: &str| Outcome::because(reason, &format!("cannot pull {image}: {why}"));
    let (bad, registry) = (|why: &str| fault(EndReason::BadImage, why), image.registry());
    if !chosen.trusts(image) && !chosen.local_registries && is_local(registry).await {
        return Err(bad("its registry is not on the internet"));
    }
    let reference: Reference = image.full().parse().map_err(|_| bad("that is no image's name"))?;
    let auth = login.map_or(RegistryAuth::Anonymous, |it| {
        RegistryAuth::Basic(it.username.clone(), it.password.0.clone())
    });
    // As for Docker, a registry on loopback needs no TLS.
    let is_loopback = matches!(registry.split(':').next(), Some("localhost" | "127.0.0.1"));
    let protocol = if is_loopback { ClientProtocol::Http } else { ClientProtocol::Https };
    let client = Client::try_from(ClientConfig { protocol, ..Default::default() });
    let client = client.map_err(|error| fault(EndReason::ProviderFailed, &error.to_string()))?;

    let answer =
        tokio::time::timeout(PATIENCE, client.pull_manifest_and_config(&reference, &auth)).await;
    let answer = answer.map_err(|_| fault(chosen.blame(image), "its registry does not answer"))?;
    let (_, digest, file) = answer.map_err(|error| match error {
        Error::UnauthorizedError { .. } | Error::AuthenticationFailure(_) => {
            bad("it needs a login, or does not exist")
        }
        Error::RegistryError { envelope, .. } => {
            let is_busy = envelope.errors.iter().any(|it| it.code == OciErrorCode::Toomanyrequests);
            let words = envelope.errors.first().map_or("it is refused", |it| &it.message);
            fault(if is_busy { chosen.blame(image) } else { EndReason::BadImage }, words)
        }
        Error::ImageManifestNotFoundError(_) | Error::ServerError { code: 400..=404, .. } => {
            bad("it is not found")
        }
        other => fault(chosen.blame(image), &other.to_string()),
    })?;

    let mut file: Value =
        serde_json::from_str(&file).map_err(|_| bad("its settings cannot be read"))?;
    let arch = file["architecture"].as_str().unwrap_or("no processor");
    if arch != engines_arch() {
        return Err(bad(&format!("it is for {arch}, and this host is {}", engines_arch())));
    }
    let mut take = |key: &str| {
        file.pointer_mut(&format!("/config/{key}")).map(Value::take).unwrap_or_default()
    };
    let [env, entrypoint, cmd] = ["Env", "Entrypoint", "Cmd"].map(|key| from_value(take(key)).ok());
    let [user, working_dir] = ["User", "WorkingDir"].map(|key| from_value(take(key)).ok());
    let config = ImageConfig { env, entrypoint, cmd, user, working_dir, ..Default::default() };
    Ok(Pinned { name: format!("{}@{digest}", image.repository()), config })
}
