//! Where an image is pulled from, and with whose login.

use std::{collections::BTreeMap, path::Path, time::Duration};

use anyhow::{Context, bail};
use base64::{Engine, prelude::BASE64_STANDARD};
use gpumart_net::registry::Registry;
use gpumart_protocol::{Hidden, Image, Login};
use serde::Deserialize;

use super::settings::{Containers, without_scheme};

const MAX_LOGINS_BYTES: u64 = 1 << 20;
const CHECK_TIMEOUT: Duration = Duration::from_secs(20);

/// The logins in a file that `docker login` or `podman login` has written, by registry.
pub fn read_logins(file: &Path) -> anyhow::Result<BTreeMap<String, Login>> {
    #[derive(Deserialize)]
    struct File {
        #[serde(default)]
        auths: BTreeMap<String, Entry>,
    }
    #[derive(Deserialize)]
    struct Entry {
        auth: Option<String>,
        username: Option<String>,
        password: Option<String>,
    }
    let read = || {
        let text = gpumart_net::read_text(file, MAX_LOGINS_BYTES)?;
        let File { auths } = serde_json::from_str(&text)?;
        let mut logins = BTreeMap::new();
        // A browser login also stores tokens under these names, and they are not passwords.
        for (server, entry) in auths.into_iter().filter(|(server, _)| !server.ends_with("-token")) {
            let pair = match entry {
                Entry { auth: Some(auth), .. } => String::from_utf8(BASE64_STANDARD.decode(auth)?)?,
                Entry { username: Some(name), password: Some(word), .. } => {
                    format!("{name}:{word}")
                }
                _ => continue,
            };
            let (name, password) = pair.split_once(':').context("a login is not USER:PASSWORD")?;
            let host = without_scheme(&server).split('/').next().unwrap_or_default();
            let host = if host.ends_with(".docker.io") { "docker.io" } else { host };
            let login = Login { username: name.to_owned(), password: Hidden(password.to_owned()) };
            logins.insert(host.to_owned(), login);
        }
        if logins.is_empty() {
            bail!("it has no logins, and those in a credential helper cannot be read");
        }
        anyhow::Ok(logins)
    };
    read().with_context(|| format!("cannot read the logins in {}", file.display()))
}

pub(crate) struct Source {
    pub(crate) image: Image,
    pub(crate) login: Option<Login>,
}

impl Containers {
    /// Lists the sources to try before the origin: the mirrors, then the registry with the
    /// operator's login. That login only lifts a rate limit, so it is used only for public images.
    /// A buyer's own login is sent only to the origin.
    pub(crate) async fn shortcuts(&self, image: &Image, buyers: Option<&Login>) -> Vec<Source> {
        if buyers.is_some() {
            return Vec::new();
        }
        let mut images = self.copies_of(image);
        if self.login_for(image).is_some() {
            let anonymous = async { Registry::of(image, None)?.digest().await };
            if let Ok(Ok(_)) = tokio::time::timeout(CHECK_TIMEOUT, anonymous).await {
                images.push(image.clone());
            }
        }
        images.into_iter().map(|image| Source { login: self.login_for(&image), image }).collect()
    }

    fn login_for(&self, image: &Image) -> Option<Login> {
        let logins = read_logins(self.logins.as_ref()?).inspect_err(|error| eprintln!("{error:#}"));
        logins.ok()?.remove(image.registry())
    }
}

/// Engine messages for a failure of a registry, its token service, its CDN or the host's DNS. They
/// are checked first, since the rest of such a message can look like a refusal.
const TRANSIENT_FAULTS: [&str; 10] = [
    "toomanyrequests",
    "too many requests",
    "rate limit",
    "internal server error",
    "bad gateway",
    "service unavailable",
    "gateway timeout",
    "server misbehaving",
    "temporary failure",
    ":53: read",
];

/// A 403 for one of these is a registry's refusal, as on ghcr.io. Any other 403 is a CDN failure.
const REFUSED_REQUESTS: [&str; 4] =
    ["anonymous token", "oauth token", "bearer token", "/manifests/"];

/// Whether an engine's message describes a transient failure that is not the image's fault.
pub(crate) fn is_transient(words: &str) -> bool {
    let words = words.to_lowercase();
    let says = |any: &[&str]| any.iter().any(|it| words.contains(it));
    says(&TRANSIENT_FAULTS)
        || says(&["403 forbidden", "403 (forbidden)"]) && !says(&REFUSED_REQUESTS)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_login_is_read_past_a_browsers_tokens_and_a_helpers_entries() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read = |auths| {
            fs::write(&file, serde_json::json!({ "auths": auths }).to_string()).unwrap();
            read_logins(file.path())
        };
        let auth = |pair| serde_json::json!({ "auth": BASE64_STANDARD.encode(pair) });
        let logins = read(serde_json::json!({
            "https://index.docker.io/v1/": auth("me:right"),
            "https://index.docker.io/v1/refresh-token": auth("me:wrong"),
            "ghcr.io": {},
            "quay.io": { "username": "me", "password": "plain" },
        }));
        let passwords =
            logins.unwrap().into_iter().map(|(host, it)| format!("{host} {}", it.password.0));
        assert!(passwords.eq(["docker.io right", "quay.io plain"]));
        let refusal = read(serde_json::json!({ "ghcr.io": {} })).err().unwrap();
        assert!(format!("{refusal:#}").contains("credential helper"));
    }
}
