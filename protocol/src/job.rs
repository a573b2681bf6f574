//! The work that a lease runs.

mod limits;

use std::{collections::BTreeMap, fmt};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::limits::{Limits, RequestedLimits};
use crate::{Image, Invalid, Model, WorkPath, printable, require};

/// The limit on arguments, environment and secrets together, like a small Unix's `ARG_MAX`.
const MAX_ARGUMENT_BYTES: usize = 128 * 1024;

/// A WASI program or a container, with its arguments, environment and limits.
///
/// Unset optional fields are left out of the JSON, since providers refuse fields they do not know.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Job {
    /// The program, unless there is an image.
    #[serde(skip_serializing_if = "is_default")]
    pub wasm: Option<Wasm>,
    /// The container's image, unless there is a program.
    #[serde(skip_serializing_if = "is_default")]
    pub image: Option<Image>,
    /// What to run in place of the image's entry point and its default arguments.
    #[serde(skip_serializing_if = "is_default")]
    pub command: Vec<String>,
    /// The arguments of the program, the command or the image's entry point.
    pub args: Vec<String>,
    /// A program's whole environment, or what is added to an image's.
    pub env: BTreeMap<String, String>,
    /// More variables, which are neither stored nor shown.
    #[serde(skip_serializing_if = "is_default")]
    pub secrets: BTreeMap<String, Hidden>,
    /// The login for a private image.
    #[serde(skip_serializing_if = "is_default")]
    pub registry: Option<Login>,
    /// The container's working directory, relative to the image's own. It defaults to the work
    /// folder if there is a command or an argument.
    #[serde(skip_serializing_if = "is_default")]
    pub cwd: Option<String>,
    /// Whether the container stays up after its command succeeds. With no command, it runs nothing.
    #[serde(skip_serializing_if = "is_default")]
    pub keep_alive: bool,
    /// Whether the job runs once for each task that the buyer sends, and not by itself.
    #[serde(skip_serializing_if = "is_default")]
    pub runs_tasks: bool,
    /// Ends a container that has had no connection and done no work for this long, or a lease that
    /// has had no task and no transfer.
    #[serde(skip_serializing_if = "is_default")]
    pub idle_seconds: Option<u64>,
    /// How long a container may take to save its work after `SIGTERM`. That time is billed.
    #[serde(skip_serializing_if = "is_default")]
    pub grace_seconds: Option<u64>,
    /// Absolute paths in the container, each with the upload that is to appear there.
    #[serde(skip_serializing_if = "is_default")]
    pub mounts: BTreeMap<String, WorkPath>,
    /// The models that the container reads.
    #[serde(skip_serializing_if = "is_default")]
    pub models: Vec<Model>,
    /// A second absolute path at which the container's work folder is mounted.
    #[serde(skip_serializing_if = "is_default")]
    pub work_mount: Option<String>,
    /// Whether standard input stays open for the buyer to write to. Otherwise it is empty.
    pub stdin: bool,
    /// Limits other than the defaults.
    pub limits: RequestedLimits,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Text that `Debug` does not show.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hidden(pub String);

impl fmt::Debug for Hidden {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("***")
    }
}

/// An account at the image's registry.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Login {
    /// The account's name.
    pub username: String,
    /// A password or a token.
    pub password: Hidden,
}

/// Where a job's program is.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Wasm {
    /// In the request, for a small program.
    Base64(String),
    /// In the work folder, uploaded while the lease is held.
    Path(WorkPath),
}

impl Wasm {
    /// The largest program that a request can carry.
    pub const MAX_INLINE_BYTES: usize = 512 * 1024;

    /// A program to carry in the request.
    pub fn inline(program: &[u8]) -> Self {
        Self::Base64(BASE64_STANDARD.encode(program))
    }

    /// The program, if the request carries it.
    pub fn inline_bytes(&self) -> Result<Option<Vec<u8>>, Invalid> {
        let Self::Base64(text) = self else { return Ok(None) };
        let malformed = |error| Invalid(format!("the program is not in base64: {error}"));
        let bytes = BASE64_STANDARD.decode(text).map_err(malformed)?;
        require(bytes.len() <= Self::MAX_INLINE_BYTES, || {
            format!("a program of over {} bytes must be uploaded", Self::MAX_INLINE_BYTES)
        })?;
        Ok(Some(bytes))
    }
}

impl Job {
    /// Where a container has its work folder.
    pub const WORK_FOLDER: &str = "/work";
    /// Where a SkyPilot task that runs as root has it too. Any other user gets a link in its home.
    pub const SKY_WORKDIR: &str = "/root/sky_workdir";
    /// The runtime of a WASI program.
    pub const WASM: &str = "wasm";
    /// The runtime of a WASI program that imports the CUDA interface.
    pub const WASM_CUDA: &str = "wasm-cuda";
    /// The runtime of an image.
    pub const CONTAINER: &str = "container";
    /// Listed with [`Self::CONTAINER`] if images run as non-root pods and a lease can span hosts.
    pub const KUBERNETES: &str = "kubernetes";

    /// The default for `grace_seconds`, and its maximum on a spot lease.
    pub const DEFAULT_GRACE_S: u64 = 30;
    /// The maximum for `grace_seconds`.
    pub const MAX_GRACE_S: u64 = 600;
    const MAX_MOUNTS: usize = 64;

    /// The time between `SIGTERM` and `SIGKILL`. Zero for WASI programs, which get no signals.
    pub fn grace_s(&self) -> u64 {
        self.image.as_ref().map_or(0, |_| self.grace_seconds.unwrap_or(Self::DEFAULT_GRACE_S))
    }

    /// The models that the host supplies.
    pub fn shared_models(&self) -> impl Iterator<Item = &Model> {
        self.models.iter().filter(|it| !self.mounts.contains_key(&it.path))
    }

    /// Checks that the job could also have volumes at these paths.
    pub fn check_volumes<'a>(
        &self,
        paths: impl Iterator<Item = &'a String>,
    ) -> Result<(), Invalid> {
        require(self.image.is_some(), || "only a container has volumes")?;
        let mut job = self.clone();
        for (number, path) in paths.enumerate() {
            let is_taken = self
                .work_mount
                .iter()
                .chain(self.models.iter().map(|it| &it.path))
                .any(|it| it == path);
            let is_free = job
                .mounts
                .insert(path.clone(), format!(".gpumart-volume-{number}").parse()?)
                .is_none();
            require(is_free && !is_taken, || format!("two mounts are at `{}`", printable(path)))?;
        }
        job.validate_mounts()
    }

    fn validate_mounts(&self) -> Result<(), Invalid> {
        require(self.mounts.len() <= Self::MAX_MOUNTS, || {
            format!("a job has up to {} mounts", Self::MAX_MOUNTS)
        })?;
        require(self.models.len() <= Model::MAX_PER_JOB, || {
            format!("a job has up to {} models", Model::MAX_PER_JOB)
        })?;
        for model @ Model { path, .. } in &self.models {
            model.validate()?;
            let others = self.models.iter().map(|it| &it.path).chain(self.mounts.keys());
            let inside = |it: &&String| it.strip_prefix(path).is_some_and(|it| it.starts_with('/'));
            let is_alone = others.filter(inside).count() == 0
                && self.models.iter().filter(|it| it.path == *path).count() == 1
                && self.work_mount.as_ref() != Some(path);
            require(is_alone, || format!("only the model can be at `{}`", printable(path)))?;
        }
        let models = self.models.iter().map(|it| &it.path);
        for target in self.mounts.keys().chain(&self.work_mount).chain(models) {
            let path = target.strip_prefix('/').and_then(|it| it.parse::<WorkPath>().ok());
            let top = path.as_ref().and_then(|it| it.as_str().split('/').next());
            let is_free = |top: &str| {
                !["dev", "proc", "sys", "work"].contains(&top) && !top.starts_with(".gpumart")
            };
            require(top.is_some_and(is_free), || {
                format!("nothing can be mounted at `{}`", printable(target))
            })?;
        }
        for upload in self.mounts.values() {
            let within = self.mounts.values().filter(|other| other.below(upload).is_some());
            require(within.count() == 1, || format!("`{upload}` is in two mounts"))?;
        }
        Ok(())
    }

    /// Checks that the job is a program or an image, and that its options are valid for that.
    pub fn validate(&self) -> Result<(), Invalid> {
        let has_one = self.wasm.is_some() != self.image.is_some();
        require(has_one, || "a job has either `wasm` or `image`")?;
        let of_containers = [
            ("command", !self.command.is_empty()),
            ("registry", self.registry.is_some()),
            ("cwd", self.cwd.is_some()),
            ("keep_alive", self.keep_alive),
            ("grace_seconds", self.grace_seconds.is_some()),
            ("mounts", !self.mounts.is_empty()),
            ("models", !self.models.is_empty()),
            ("work_mount", self.work_mount.is_some()),
            ("idle_seconds", self.idle_seconds.is_some() && !self.runs_tasks),
        ];
        for (key, is_set) in of_containers {
            require(!is_set || self.image.is_some(), || format!("`{key}` needs an `image`"))?;
        }
        require(self.idle_seconds != Some(0), || "`idle_seconds` must be 1 or more")?;
        let fits_tasks = self.idle_seconds.is_some() && !self.keep_alive && !self.stdin;
        require(
            !self.runs_tasks || fits_tasks,
            || "`runs_tasks` needs `idle_seconds`, and takes no `keep_alive` or `stdin`",
        )?;

        require(self.grace_s() <= Self::MAX_GRACE_S, || {
            format!("a job has at most {} s of grace", Self::MAX_GRACE_S)
        })?;
        self.validate_mounts()?;
        let names = || self.env.keys().chain(self.secrets.keys());
        let texts = || {
            let login = self.registry.iter().flat_map(|it| [&it.username, &it.password.0]);
            let values = self.env.values().chain(self.secrets.values().map(|secret| &secret.0));
            let words = self.command.iter().chain(&self.args).chain(&self.cwd);
            words.chain(names()).chain(values).chain(login)
        };
        let bytes: usize = texts().map(|text| text.len() + 1).sum();
        require(bytes <= MAX_ARGUMENT_BYTES, || {
            format!("arguments and environment take {bytes} bytes, over {MAX_ARGUMENT_BYTES}")
        })?;
        let has_nul = texts().any(|text| text.contains('\0'));
        require(!has_nul, || "an argument or variable holds a NUL byte")?;
        match names().find(|name| name.is_empty() || name.contains('=')) {
            Some(name) => Err(Invalid(format!("`{}` cannot name a variable", printable(name)))),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(json: &str) -> Result<Job, String> {
        let job: Job = serde_json::from_str(json).map_err(|error| error.to_string())?;
        job.validate().map(|()| job).map_err(|error| error.to_string())
    }

    #[test]
    fn a_job_names_the_key_that_it_cannot_honour() {
        for (json, why) in [
            (r#"{"image": "ubuntu", "privileged": true}"#, "`privileged`"),
            (r#"{"image": "ubuntu", "wasm": {"path": "a"}}"#, "either"),
            (r#"{}"#, "either"),
            (r#"{"image": "a", "runs_tasks": true}"#, "needs `idle_seconds`"),
            (r#"{"image": "a", "grace_seconds": 601}"#, "at most 600 s"),
            (r#"{"image": "a", "mounts": {"/proc/x": "a"}}"#, "nothing can be mounted"),
            (r#"{"image": "a", "mounts": {"/a/../sys": "a"}}"#, "nothing can be mounted"),
            (r#"{"image": "a", "mounts": {"/a": "a", "/b": "a/b"}}"#, "in two mounts"),
            (r#"{"wasm": {"path": "a"}, "command": ["ls"]}"#, "`command` needs an `image`"),
            (r#"{"image": "ubuntu", "secrets": {"A=": "b"}}"#, "cannot name a variable"),
        ] {
            assert!(read(json).unwrap_err().contains(why), "{json}");
        }
    }

    #[test]
    fn a_plain_wasi_job_has_only_the_keys_that_every_provider_reads() {
        let json = serde_json::to_value(read(r#"{"wasm": {"path": "a"}}"#).unwrap()).unwrap();
        let mut keys: Vec<_> = json.as_object().unwrap().keys().collect();
        keys.sort();
        assert_eq!(keys, ["args", "env", "limits", "stdin", "wasm"]);
    }

    #[test]
    fn debug_shows_no_secret() {
        let json = r#"{"image": "a", "secrets": {"K": "hunter2"},
            "registry": {"username": "u", "password": "hunter2"}}"#;
        assert!(!format!("{:?}", read(json).unwrap()).contains("hunter2"));
    }
}
