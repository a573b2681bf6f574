//! Finds the buyer's credentials, where each service's own tools keep them.
//!
//! No cloud's metadata service is asked. With no credentials, a bucket is read as the public does.

use std::{collections::BTreeMap, path::PathBuf, process::Stdio};

use anyhow::{Context, ensure};
use gpumart_net::{hub::Hub, read_text};
use gpumart_protocol::printable;
use ini::{Ini, ParseOption};
use serde::{Deserialize, Serialize};

use crate::location::Service;

const PREFIXES: [&str; 5] = ["AWS_", "R2_", "HF_", "GOOGLE_APPLICATION_", "CLOUDSDK_CONFIG"];
const OTHERS: [&str; 3] = ["HOME", "PATH", "XDG_CACHE_HOME"];
/// A profile with one of these gets its keys through AWS's own program.
const INDIRECT: [&str; 5] =
    ["credential_process", "login_session", "role_arn", "sso_session", "sso_start_url"];
const MAX_FILE_BYTES: u64 = 1 << 20;

/// The variables that lead to credentials. It may hold secrets, so it has no `Debug`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Access(BTreeMap<String, String>);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Keys {
    pub(crate) access_key_id: String,
    pub(crate) secret_access_key: String,
    pub(crate) session_token: Option<String>,
}

pub(crate) struct S3Settings {
    pub(crate) keys: Option<Keys>,
    pub(crate) region: Option<String>,
    pub(crate) endpoint: Option<String>,
    /// Whether a bucket's name goes before the endpoint's host, and not in the path.
    pub(crate) is_virtual_hosted: bool,
}

type Profile = BTreeMap<String, String>;

/// Reads a section of an INI file. A missing file has none.
fn section(path: &std::path::Path, names: &[&str]) -> anyhow::Result<Profile> {
    let read = || {
        let options = ParseOption { enabled_escape: false, ..ParseOption::default() };
        // A parser's message could quote a key.
        let text = read_text(path, MAX_FILE_BYTES)?;
        let lines = text
            .lines()
            .map(|it| it.find(']').filter(|_| it.starts_with('[')).map_or(it, |end| &it[..=end]));
        let file = Ini::load_from_str_opt(&Vec::from_iter(lines).join("\n"), options)
            .map_err(|error| anyhow::anyhow!("line {} is malformed", error.line))?;
        let is_named =
            |name: &str| names.contains(&&*Vec::from_iter(name.split_whitespace()).join(" "));
        let found = file
            .iter()
            .filter(|(name, _)| name.is_some_and(is_named))
            .flat_map(|(_, it)| it.iter());
        // A key with no value heads one service's settings.
        let mut service = "s3";
        let found = found.filter(|(key, value)| {
            service = if value.trim().is_empty() { key.trim() } else { service };
            service == "s3" || key.trim() != "endpoint_url"
        });
        anyhow::Ok(
            found
                .map(|(key, value)| (key.trim().to_lowercase(), value.trim().to_owned()))
                .collect(),
        )
    };
    if path.exists() {
        read().with_context(|| format!("cannot read {}", path.display()))
    } else {
        Ok(Profile::new())
    }
}

fn keys_in(profile: &Profile) -> Option<Keys> {
    Some(Keys {
        access_key_id: profile.get("aws_access_key_id")?.clone(),
        secret_access_key: profile.get("aws_secret_access_key")?.clone(),
        session_token: profile.get("aws_session_token").cloned(),
    })
}

impl Access {
    /// Takes them from this process. Relative paths are made absolute, for use by another.
    pub fn from_env() -> Self {
        let read = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            let name = name.into_string().ok().filter(|_| !value.is_empty())?;
            let is_path = ["_FILE", "_CREDENTIALS", "_PATH"].iter().any(|it| name.ends_with(it))
                && !value.as_encoded_bytes().starts_with(b"~");
            let value = if is_path { std::path::absolute(value).ok()?.into() } else { value };
            let is_wanted =
                PREFIXES.iter().any(|it| name.starts_with(it)) || OTHERS.contains(&&*name);
            is_wanted.then_some((name, value.into_string().ok()?.trim().to_owned()))
        };
        Self(std::env::vars_os().filter_map(read).collect())
    }

    fn get(&self, names: &[&str]) -> Option<String> {
        names.iter().find_map(|name| self.0.get(*name)).cloned()
    }

    /// The path that a variable names, or else `usual`, in which `~` is the home folder.
    fn path(&self, name: &str, usual: &str) -> PathBuf {
        let path = self.get(&[name]).unwrap_or(usual.into());
        let home = PathBuf::from(self.get(&["HOME"]).unwrap_or("/".into()));
        path.strip_prefix("~/").map_or(path.clone().into(), |rest| home.join(rest))
    }

    fn keys_in_variables(&self, prefix: &str) -> Option<Keys> {
        let get = |name: &str| self.get(&[&format!("{prefix}_{name}")]);
        Some(Keys {
            access_key_id: get("ACCESS_KEY_ID")?,
            secret_access_key: get("SECRET_ACCESS_KEY")?,
            session_token: get("SESSION_TOKEN"),
        })
    }

    /// The settings of any service but Google's.
    pub(crate) async fn s3_settings(&self, service: Service) -> anyhow::Result<S3Settings> {
        match service {
            Service::R2 => self.r2(),
            Service::Nebius => self.profile("nebius", "~/.aws/config", "~/.aws/credentials"),
            Service::CoreWeave => {
                self.profile("cw", "~/.coreweave/cw.config", "~/.coreweave/cw.credentials")
            }
            Service::S3 | Service::Gcs => self.s3().await,
        }
    }

    /// A profile where SkyPilot keeps it. AWS's own keys are never sent to its server.
    fn profile(&self, name: &str, config: &str, credentials: &str) -> anyhow::Result<S3Settings> {
        let mut profile = section(&self.path("", config), &[name, &format!("profile {name}")])?;
        profile.extend(section(&self.path("", credentials), &[name])?);
        let missing = || {
            format!(
                "it needs the profile `{name}`, with keys in {credentials} and an `endpoint_url` in {config}"
            )
        };
        let (keys, endpoint) =
            keys_in(&profile).zip(profile.remove("endpoint_url")).with_context(missing)?;
        Ok(S3Settings {
            is_virtual_hosted: profile.get("addressing_style").is_some_and(|it| it == "virtual"),
            keys: Some(keys),
            region: profile.remove("region"),
            endpoint: Some(endpoint),
        })
    }

    async fn s3(&self) -> anyhow::Result<S3Settings> {
        let named = self.get(&["AWS_PROFILE", "AWS_DEFAULT_PROFILE"]);
        let name = named.as_deref().unwrap_or("default");
        let mut profile = section(
            &self.path("AWS_CONFIG_FILE", "~/.aws/config"),
            &[name, &format!("profile {name}")],
        )?;
        profile.extend(section(
            &self.path("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
            &[name],
        )?);
        if let Some(services) = profile.remove("services") {
            let own = section(
                &self.path("AWS_CONFIG_FILE", "~/.aws/config"),
                &[&format!("services {services}")],
            )?;
            profile.extend(own.into_iter().filter(|it| it.0 == "endpoint_url"));
        }
        let keys = match self.keys_in_variables("AWS") {
            None if INDIRECT.iter().any(|it| profile.contains_key(*it)) => {
                Some(self.export_keys(name).await?)
            }
            None if named.is_some() && profile.is_empty() => {
                anyhow::bail!("AWS has no profile `{}`", printable(name))
            }
            keys => keys.or_else(|| keys_in(&profile)),
        };
        Ok(S3Settings {
            is_virtual_hosted: false,
            keys,
            region: self.get(&["AWS_REGION", "AWS_DEFAULT_REGION"]).or(profile.remove("region")),
            endpoint: self
                .get(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"])
                .or(profile.remove("endpoint_url")),
        })
    }

    async fn export_keys(&self, profile: &str) -> anyhow::Result<Keys> {
        let mut aws = tokio::process::Command::new("aws");
        aws.args([
            "configure",
            "export-credentials",
            "--format=process",
            &format!("--profile={profile}"),
        ]);
        let cannot =
            || format!("cannot get the keys of AWS's profile `{}` from `aws`", printable(profile));
        let output = aws
            .envs(&self.0)
            .stdin(Stdio::null())
            .kill_on_drop(true)
            .output()
            .await
            .with_context(cannot)?;
        ensure!(
            output.status.success(),
            "{}: {}",
            cannot(),
            printable(String::from_utf8_lossy(&output.stderr).trim())
        );
        serde_json::from_slice(&output.stdout).ok().with_context(cannot)
    }

    /// The files are the ones that SkyPilot reads.
    fn r2(&self) -> anyhow::Result<S3Settings> {
        let account = self
            .get(&["R2_ACCOUNT_ID"])
            .or_else(|| read_text(&self.path("", "~/.cloudflare/accountid"), 256).ok());
        let account = account
            .filter(|it| it.trim().chars().all(|it| it.is_ascii_alphanumeric() || it == '.'));
        let profile = section(&self.path("", "~/.cloudflare/r2.credentials"), &["r2"])?;
        let (account, keys) = account.zip(self.keys_in_variables("R2").or_else(|| keys_in(&profile))).context(
            "R2 needs R2_ACCOUNT_ID, R2_ACCESS_KEY_ID and R2_SECRET_ACCESS_KEY, or SkyPilot's files in ~/.cloudflare",
        )?;
        let endpoint = Some(format!("https://{}.r2.cloudflarestorage.com", account.trim()));
        Ok(S3Settings {
            keys: Some(keys),
            region: Some("auto".into()),
            endpoint,
            is_virtual_hosted: false,
        })
    }

    /// The key of a Google service account. A person's own login cannot sign URLs.
    pub(crate) fn service_account(&self) -> anyhow::Result<Option<String>> {
        let usual = self
            .path("CLOUDSDK_CONFIG", "~/.config/gcloud")
            .join("application_default_credentials.json");
        let named = self
            .get(&["GOOGLE_APPLICATION_CREDENTIALS"])
            .map(|_| self.path("GOOGLE_APPLICATION_CREDENTIALS", ""));
        let Some(path) = named.or(usual.exists().then_some(usual)) else { return Ok(None) };
        let text = read_text(&path, MAX_FILE_BYTES)
            .with_context(|| format!("cannot read {}", path.display()))?;
        Ok(text.contains("\"private_key\"").then_some(text))
    }

    /// Whether there are credentials for a service.
    pub async fn has_keys(&self, service: Service) -> bool {
        match service {
            Service::Gcs => self.service_account().is_ok_and(|it| it.is_some()),
            other => self.s3_settings(other).await.is_ok_and(|it| it.keys.is_some()),
        }
    }

    /// A client of the hub, with the buyer's token if that is asked for and there is one.
    pub fn hub(&self, with_token: bool) -> anyhow::Result<Hub> {
        let cache = self.path("XDG_CACHE_HOME", "~/.cache").join("huggingface");
        let home = self.path("HF_HOME", &cache.to_string_lossy()).join("token");
        let stored = || {
            Some(
                read_text(&self.path("HF_TOKEN_PATH", &home.to_string_lossy()), 4096)
                    .ok()?
                    .trim()
                    .to_owned(),
            )
        };
        let token = with_token.then(|| self.get(&["HF_TOKEN"]).or_else(stored)).flatten();
        Hub::new(self.get(&["HF_ENDPOINT"]).as_deref(), token)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub(crate) fn access(
        home: &std::path::Path,
        files: &[(&str, &str)],
        variables: &[(&str, &str)],
    ) -> Access {
        for (name, content) in files {
            std::fs::create_dir_all(home.join(name).parent().unwrap()).unwrap();
            std::fs::write(home.join(name), content).unwrap();
        }
        let all = variables.iter().copied().chain([("HOME", home.to_str().unwrap())]);
        Access(all.map(|(name, value)| (name.into(), value.into())).collect())
    }

    #[tokio::test]
    async fn a_profile_takes_only_s3s_endpoint_from_its_services() {
        let home = tempfile::tempdir().unwrap();
        let config = "[default] # mine\nservices = m\n[services m]\ns3 =\n  endpoint_url = http://a\nsqs =\n  endpoint_url = http://b\n";
        let settings = access(home.path(), &[(".aws/config", config)], &[]).s3().await.unwrap();
        assert_eq!(settings.endpoint.unwrap(), "http://a");
    }

    #[tokio::test]
    async fn another_service_gets_only_the_keys_of_its_own_profile() {
        let home = tempfile::tempdir().unwrap();
        let files = [
            (
                ".coreweave/cw.config",
                "[profile cw]\nendpoint_url = https://cw\ns3 =\n  addressing_style = virtual",
            ),
            (
                ".coreweave/cw.credentials",
                "[cw]\naws_access_key_id = own\naws_secret_access_key = a",
            ),
        ];
        let access = access(
            home.path(),
            &files,
            &[("AWS_ACCESS_KEY_ID", "aws"), ("AWS_SECRET_ACCESS_KEY", "b")],
        );
        let found = access.s3_settings(Service::CoreWeave).await.unwrap();
        assert!(found.is_virtual_hosted && found.keys.unwrap().access_key_id == "own");
        assert!(access.has_keys(Service::S3).await && !access.has_keys(Service::Nebius).await);
    }

    #[tokio::test]
    async fn keys_come_from_variables_and_then_from_the_profile() {
        let home = tempfile::tempdir().unwrap();
        let files = [
            (
                ".aws/credentials",
                "\u{feff}# mine\r\n[default]\r\nAWS_ACCESS_KEY_ID=one\r\naws_secret_access_key = a\\b/c=\r\n",
            ),
            (
                ".aws/config",
                "[default]\ns3 =\n  max_concurrent_requests = 9\nregion = eu-north-1\n[profile  lab]\nendpoint_url = https://s3.example.org\naws_access_key_id = two\naws_secret_access_key = b\n",
            ),
        ];
        let found = async |variables: &[(&str, &str)]| {
            let S3Settings { keys, region, endpoint, .. } =
                access(home.path(), &files, variables).s3().await?;
            let keys = keys.map(|it| format!("{} {}", it.access_key_id, it.secret_access_key));
            anyhow::Ok(Vec::from_iter([keys, region, endpoint].into_iter().flatten()).join(" "))
        };
        assert_eq!(found(&[]).await.unwrap(), "one a\\b/c= eu-north-1");
        assert_eq!(found(&[("AWS_PROFILE", "lab")]).await.unwrap(), "two b https://s3.example.org");
        let own = [
            ("AWS_ACCESS_KEY_ID", "three"),
            ("AWS_SECRET_ACCESS_KEY", "c"),
            ("AWS_REGION", "us-west-2"),
        ];
        assert_eq!(found(&own).await.unwrap(), "three c us-west-2");
        assert_eq!(
            found(&[("AWS_PROFILE", "typo")]).await.unwrap_err().to_string(),
            "AWS has no profile `typo`"
        );
    }

    #[tokio::test]
    async fn a_profile_with_a_login_gets_its_keys_from_the_aws_program() {
        use std::os::unix::fs::PermissionsExt;
        let home = tempfile::tempdir().unwrap();
        let program = r#"#!/bin/sh
echo "{\"Version\": 1, \"AccessKeyId\": \"$*\", \"SecretAccessKey\": \"b\", \"SessionToken\": \"c\"}""#;
        let files = [(".aws/config", "[default]\nsso_session = work"), ("aws", program)];
        let access = access(home.path(), &files, &[("PATH", home.path().to_str().unwrap())]);
        std::fs::set_permissions(home.path().join("aws"), PermissionsExt::from_mode(0o755))
            .unwrap();
        let keys = access.s3().await.unwrap().keys.unwrap();
        assert_eq!(
            keys.access_key_id,
            "configure export-credentials --format=process --profile=default"
        );
        assert_eq!(keys.session_token.unwrap(), "c");
    }
}
