//! Parses and validates the name of a container image.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Invalid, printable};

const MAX_BYTES: usize = 512;
const DEFAULT_REGISTRY: &str = "docker.io";

/// `[REGISTRY/]REPOSITORY[:TAG][@DIGEST]`, as Docker reads it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, derive_more::Display)]
#[serde(try_from = "String")]
pub struct Image(String);

struct Parts<'a> {
    registry: &'a str,
    repository: &'a str,
    tag: Option<&'a str>,
    digest: Option<&'a str>,
}

impl Image {
    /// The registry's host, with its port if it names one.
    pub fn registry(&self) -> &str {
        self.parts().registry
    }

    /// The repository with Docker's defaults filled in, such as `docker.io/library/ubuntu`. Engines
    /// are given this form, since their defaults differ.
    pub fn repository(&self) -> String {
        let Parts { registry, repository, .. } = self.parts();
        let is_official = registry == DEFAULT_REGISTRY && !repository.contains('/');
        format!("{registry}/{}{repository}", if is_official { "library/" } else { "" })
    }

    /// The repository with its digest, or else with its tag.
    pub fn full(&self) -> String {
        match self.parts() {
            Parts { digest: Some(digest), .. } => format!("{}@{digest}", self.repository()),
            Parts { tag, .. } => format!("{}:{}", self.repository(), tag.unwrap_or("latest")),
        }
    }

    fn parts(&self) -> Parts<'_> {
        fn split(text: &str, at: char) -> (&str, Option<&str>) {
            text.split_once(at).map_or((text, None), |(head, tail)| (head, Some(tail)))
        }
        let (name, digest) = split(&self.0, '@');
        let (registry, rest) = match name.split_once('/') {
            Some(("index.docker.io", rest)) => (DEFAULT_REGISTRY, rest),
            Some((host, rest)) if host.contains(['.', ':']) || host == "localhost" => (host, rest),
            _ => (DEFAULT_REGISTRY, name),
        };
        let (repository, tag) = split(rest, ':');
        Parts { registry, repository, tag, digest }
    }

    fn fault(&self) -> Option<&'static str> {
        let is_word = |word: &str, marks: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && word.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
        };
        let is_digest = |digest: &str| {
            let hex = digest.strip_prefix("sha256:").unwrap_or_default();
            hex.len() == 64 && hex.bytes().all(|digit| digit.is_ascii_hexdigit())
        };
        let Parts { registry, repository, tag, digest } = self.parts();
        let (host, port) = registry.split_once(':').unwrap_or((registry, "443"));
        if self.0.len() > MAX_BYTES {
            Some("it is too long")
        } else if self.0.contains("://") {
            Some("leave out the scheme")
        } else if !is_word(host, ".-") || port.parse::<u16>().is_err() {
            Some("its registry is not HOST or HOST:PORT")
        } else if !repository.split('/').all(|name| is_word(name, "._-")) {
            Some("write one such as ubuntu:24.04 or ghcr.io/team/model:v2")
        } else if repository.contains(|c: char| c.is_ascii_uppercase()) {
            Some("a repository's name is in lower case")
        } else if tag.is_some_and(|tag| !is_word(tag, "._-")) {
            Some("a tag has letters, digits, `.`, `_` and `-`")
        } else if digest.is_some_and(|digest| !is_digest(digest)) {
            Some("a digest is `sha256:` and 64 hex digits")
        } else {
            None
        }
    }
}

impl TryFrom<String> for Image {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        let image = Self(text.trim().to_owned());
        match image.fault() {
            Some(why) => Err(Invalid(format!("`{}` is not an image: {why}", printable(&text)))),
            None => Ok(image),
        }
    }
}

impl FromStr for Image {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        text.to_owned().try_into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_name_means_what_it_does_to_docker() {
        let digest = format!("sha256:{}", "a".repeat(64));
        for (typed, full) in [
            ("ubuntu", "docker.io/library/ubuntu:latest"),
            ("pytorch/pytorch:2.5.1", "docker.io/pytorch/pytorch:2.5.1"),
            ("localhost/a", "localhost/a:latest"),
            ("127.0.0.1:5000/a/b:C_1", "127.0.0.1:5000/a/b:C_1"),
            (&format!("a/b:v1@{digest}"), &format!("docker.io/a/b@{digest}")),
        ] {
            assert_eq!(typed.parse::<Image>().unwrap().full(), full);
        }
    }

    #[test]
    fn a_name_cannot_reach_into_the_engines_routes() {
        for text in ["", "a/../b", "a?x=1", "a b", "A", "-a", "a:", "a@b", "http://a/b", "a:b/c"] {
            assert!(text.parse::<Image>().is_err(), "{text}");
        }
    }
}
