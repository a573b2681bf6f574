//! What a buyer asks to have run.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};
use gpumart_jobfile::{ServiceSpec, VolumeMount};
use gpumart_jobs::{StepRules, SweepRules};
use gpumart_protocol::{Hidden, Image, Job, Label, Level, Login, Usdc, WorkPath, api::CreateLease};
use gpumart_storage::{BucketUrl, Location, Service};
use serde::{Deserialize, Serialize};

use crate::{
    ports::Mapping,
    selection::Selection,
    sweep::{self, Axis},
};

/// A job. Each field is the `gpumart run` flag with the same name, and overrules `file`. Its
/// serialized form holds the job's secrets.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct JobSpec {
    /// How long this process follows the job.
    pub mode: Mode,
    /// A SkyPilot task, an Akash SDL, or a WASI program.
    pub file: Option<PathBuf>,
    /// The container's command, or the program's arguments.
    pub args: Vec<String>,
    /// Environment variables.
    pub env: BTreeMap<String, String>,
    /// Environment variables whose values must not be shown.
    pub secrets: BTreeMap<String, Hidden>,
    /// The job's standard input.
    pub stdin: Input,
    /// A name by which to find the lease.
    pub name: Option<Label>,
    /// The labels to report its cost under.
    pub labels: BTreeMap<Label, Label>,
    /// The most to spend. The default of zero rents nothing.
    pub budget: Usdc,
    /// The job's time limit, as `--for` sets it.
    pub time: Option<Duration>,
    /// The time to sign for in advance, all of which a dishonest host can keep.
    pub prepay: Option<Duration>,
    /// Detaches, and writes a file here with which another machine can pay.
    pub handoff: Option<PathBuf>,
    /// The level that the hardware must pass before any file or secret is sent.
    pub verify: Option<Level>,
    /// The hardware to rent.
    pub selection: Selection,
    /// More conditions on offers, as `--where` sets them.
    pub query: Option<String>,
    /// The job's memory limit.
    pub memory_mib: Option<u64>,
    /// The limit on all that the job writes.
    pub disk_mib: Option<u64>,
    /// How long to keep a standing bid if nothing matches.
    pub wait: Option<Duration>,
    /// The price of a GPU-hour to bid for a spot lease.
    pub bid: Option<Usdc>,
    /// When a reservation begins, in Unix seconds.
    pub start: Option<u64>,
    /// The state to fetch periodically, from which the job resumes on another host.
    pub checkpoint: Option<CheckpointFolder>,
    /// The folder in a bucket that holds the checkpoint, in place of this machine.
    pub checkpoint_to: Option<String>,
    /// How often to fetch the checkpoint. The default is five minutes.
    pub checkpoint_every: Option<Duration>,
    /// How long a provider may be silent before the job moves. The default is two minutes.
    pub patience: Option<Duration>,
    /// The container image.
    pub image: Option<Image>,
    /// The login for the image's registry.
    pub registry: Option<Login>,
    /// The number of hosts.
    pub nodes: Option<u32>,
    /// A program to run in place of the image's entry point.
    pub entrypoint: Option<String>,
    /// The folder in the container to start in.
    pub cwd: Option<String>,
    /// Ends the lease after this long with no connection and no work.
    pub idle: Option<Duration>,
    /// How long the job may take to save its work after SIGTERM, which is billed.
    pub grace: Option<Duration>,
    /// Rents only a host whose jobs reach the internet.
    pub internet: bool,
    /// Lets a job file run on a host without the internet.
    pub offline: bool,
    /// Rents a card even if the image says that it cannot run there.
    pub no_image_check: bool,
    /// The ports to forward to the container.
    pub ports: Vec<Mapping>,
    /// The folder to upload. Nothing is uploaded unless this or `file` names it.
    pub workdir: Option<PathBuf>,
    /// More files and folders to upload, each with its path in the work folder.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub uploads: Vec<(PathBuf, WorkPath)>,
    /// Uploads no folder, even if `file` names one.
    pub no_upload: bool,
    /// Paths to upload even if they are ignored, or are credentials.
    pub include: Vec<PathBuf>,
    /// Uploads ignored files too, except for credentials.
    pub no_ignore: bool,
    /// Data that the host fetches, each as `URL[:PATH[:rw]]`.
    pub data: Vec<String>,
    /// Volumes to mount, each as `NAME:PATH[:SIZE]`.
    pub volumes: Vec<String>,
    /// The stopped box that this one starts again. Only [`Buyer::start`](crate::Buyer::start) sets it.
    pub restarts: Option<StoppedBox>,
    /// An ended lease whose host to rent, and whose work folder to take over.
    pub resume: Option<String>,
    /// The folder to save the outputs in, which may be in a bucket.
    pub out: Option<PathBuf>,
    /// Patterns, as in a `.gitignore`, for the outputs to save. With none, all but caches are saved.
    pub outputs: Vec<String>,
    /// With no `out`, the folder in which the job gets one of its own. It is `gpumart-out` unless set.
    pub out_parent: Option<PathBuf>,
    /// The variables of a sweep, which runs one task for each combination of their values.
    pub each: Vec<Axis>,
    /// The most leases that a sweep has at once.
    pub parallel: Option<u32>,
    /// How many times to run the job, or a task, again after it fails by itself.
    pub retries: Option<u32>,
    /// Never starts the job again on another host, once it has begun.
    pub no_restart: bool,
    /// Has only this machine pay for a detached job.
    pub no_keeper: bool,
    /// A file that the job's owner keeps locked. The job is cancelled once nothing does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tie: Option<PathBuf>,
    /// The URL to post the job's end to.
    pub notify: Option<Hidden>,
    /// Makes it a service, as `gpumart serve` does. Its mode is then `Detached`.
    pub service: Option<ServiceSpec>,
}

/// What a box was given, whether by its flags or by its file.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoppedBox {
    pub(crate) job: Job,
    pub(crate) volumes: Vec<VolumeMount>,
    /// Each kind of hardware that it may have, as a query, a count and a limit on the price.
    pub(crate) hardware: Vec<(String, u32, Option<Usdc>)>,
    /// The size of its disk.
    pub(crate) bytes: u64,
}

/// How long the submitting process follows its job.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// Until the receipt, with the job's output and files, as `run` does.
    #[default]
    Attended,
    /// Until the job has started or is queued. The engine then carries it on, as for `run -d`.
    Detached,
    /// Like `Detached`, for a container that stays up after its command, as for `rent`.
    Box,
    /// Until the receipt, with no output and no files, as `compare` does.
    Trial,
}

/// A job's standard input.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    /// It is empty.
    #[default]
    None,
    /// A file, which is read again if the job moves to another host.
    File(PathBuf),
    /// This process's standard input, which can be read only once.
    Inherit,
}

/// The part of its work folder that a job resumes with. `None` is all that it has written.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CheckpointFolder(pub Option<WorkPath>);

impl JobSpec {
    /// Refuses the values and combinations that the command line's parser refuses too.
    pub(crate) fn check_options(&self) -> anyhow::Result<()> {
        let most = CreateLease::MAX_NODES;
        ensure!(self.nodes.is_none_or(|it| (1..=most).contains(&it)), "--nodes is 1 to {most}");
        let shortest = self.checkpoint_every().min(self.patience());
        ensure!(!shortest.is_zero(), "--checkpoint-every and --patience must be above zero");
        if self.start.is_some() {
            ensure!(self.time.is_some(), "a reservation needs --start and --for");
            let is_spot = self.selection.spot || self.bid.is_some();
            ensure!(!is_spot && self.wait.is_none(), "--start takes no --spot, --bid or --wait");
            ensure!(
                self.checkpoint.is_none() && self.verify.is_none() && self.prepay.is_none(),
                "--start takes no --checkpoint, --verify or --prepay"
            );
        }
        ensure!(self.ports.is_empty() || !self.is_detached(), "a detached job takes no --port");
        let is_tied = self.mode == Mode::Box || self.handoff.is_some();
        ensure!(
            !is_tied
                || (self.out.is_none()
                    && self.checkpoint.is_none()
                    && self.retries.is_none()
                    && self.each.is_empty()),
            "a box, or a job with --handoff, takes no --out, --checkpoint, --retries or --each"
        );
        ensure!(
            self.retries <= Some(StepRules::MAX_RETRIES),
            "--retries is {} at most",
            StepRules::MAX_RETRIES
        );
        let is_single = self.start.is_some() || self.resume.is_some();
        ensure!(!is_single || self.retries.is_none(), "--retries takes no --start or --resume");
        ensure!(
            !self.no_restart || self.checkpoint.is_none(),
            "--no-restart contradicts --checkpoint"
        );
        if let Some(Hidden(url)) = &self.notify {
            let is_http =
                url::Url::parse(url).is_ok_and(|it| matches!(it.scheme(), "http" | "https"));
            ensure!(is_http, "--notify takes an http:// or https:// URL");
        }
        self.check_sweep()?;
        self.check_service()?;
        self.check_buckets()?;
        ensure!(!(self.internet && self.offline), "--offline contradicts --internet");
        ensure!(!(self.no_upload && self.workdir.is_some()), "--no-upload contradicts --workdir");
        let Selection { allow_declared, per, .. } = &self.selection;
        ensure!(!allow_declared || per.is_some(), "--allow-declared needs --per");
        Ok(())
    }

    fn check_buckets(&self) -> anyhow::Result<()> {
        self.out.as_deref().map(bucket_at).transpose().context("--out")?;
        let is_typo = |out: &Path| {
            Service::ALL.iter().any(|(_, it)| out.starts_with(format!("{it}:")))
                && !is_in_bucket(out)
        };
        ensure!(
            !self.out.as_deref().is_some_and(is_typo),
            "--out: a bucket's URL has two slashes, as in s3://BUCKET"
        );
        let Some(url) = &self.checkpoint_to else { return Ok(()) };
        url.parse::<BucketUrl>().context("--checkpoint-to")?;
        let has_folder = self.checkpoint.as_ref().is_some_and(|it| it.0.is_some());
        ensure!(has_folder, "--checkpoint-to needs --checkpoint DIR, with a folder other than `.`");
        Ok(())
    }

    fn check_service(&self) -> anyhow::Result<()> {
        let Some(service) = &self.service else { return Ok(()) };
        ensure!(
            self.mode == Mode::Detached && self.stdin == Input::None,
            "a service is in mode `detached`, and has no input"
        );
        for (flag, is_given) in [
            ("each", !self.each.is_empty()),
            ("out", self.out.is_some() || !self.outputs.is_empty()),
            ("retries", self.retries.is_some() || self.no_restart),
            ("handoff", self.handoff.is_some()),
            ("start", self.start.is_some()),
            ("resume", self.resume.is_some()),
            ("checkpoint", self.checkpoint.is_some()),
            ("idle", self.idle.is_some()),
        ] {
            ensure!(!is_given, "a service takes no --{flag}");
        }
        let key = service.api_key.as_ref().map(|it| &it.0);
        ensure!(!(service.no_api_key && key.is_some()), "--no-api-key contradicts --api-key");
        let is_word = |key: &String| !key.is_empty() && key.bytes().all(|it| it.is_ascii_graphic());
        ensure!(
            key.is_none_or(is_word),
            "an API key is one word of plain letters, digits and marks"
        );
        Ok(())
    }

    fn check_sweep(&self) -> anyhow::Result<()> {
        if self.each.is_empty() {
            ensure!(self.parallel.is_none(), "--parallel needs --each");
            return Ok(());
        }
        sweep::count(&self.each)?;
        let most = SweepRules::MAX_PARALLEL;
        ensure!(
            self.parallel.is_none_or(|it| (1..=most).contains(&it)),
            "--parallel is 1 to {most}"
        );
        let given = self
            .each
            .iter()
            .find(|it| self.env.contains_key(&it.name) || self.secrets.contains_key(&it.name));
        if let Some(Axis { name, .. }) = given {
            anyhow::bail!("--each {name} is also given by --env or --secret");
        }
        let is_plain = self.start.is_none() && self.resume.is_none() && self.checkpoint.is_none();
        ensure!(
            is_plain
                && self.ports.is_empty()
                && !self.no_restart
                && !matches!(self.stdin, Input::File(_)),
            "--each takes no --start, --resume, --checkpoint, --no-restart, --port or --stdin"
        );
        Ok(())
    }

    pub(crate) fn is_detached(&self) -> bool {
        matches!(self.mode, Mode::Detached | Mode::Box) || self.handoff.is_some()
    }

    pub(crate) fn is_attended(&self) -> bool {
        self.mode == Mode::Attended && self.handoff.is_none()
    }

    pub(crate) fn checkpoint_every(&self) -> Duration {
        self.checkpoint_every.unwrap_or(Duration::from_secs(300))
    }

    pub(crate) fn patience(&self) -> Duration {
        self.patience.unwrap_or(Duration::from_secs(120))
    }
}

/// The bucket that a folder for outputs is in, unless it is local.
pub(crate) fn bucket_at(out: &Path) -> anyhow::Result<Option<BucketUrl>> {
    out.to_str().filter(|it| Location::is_url(it)).map(str::parse).transpose()
}

pub(crate) fn is_in_bucket(out: &Path) -> bool {
    out.to_str().is_some_and(Location::is_url)
}

#[cfg(test)]
mod tests {
    use gpumart_net::Home;
    use serde_json::{from_str, json, to_string};

    use super::*;
    use gpumart_jobs::ErrorKind;

    const MINUTE: Option<Duration> = Some(Duration::from_secs(60));

    fn plain() -> JobSpec {
        JobSpec { image: Some("ubuntu".parse().unwrap()), ..JobSpec::default() }
    }

    #[test]
    fn a_spec_survives_json() {
        let spec = JobSpec {
            secrets: [("TOKEN".into(), Hidden("hunter2".into()))].into(),
            stdin: Input::File("input".into()),
            budget: "0.50".parse().unwrap(),
            time: MINUTE,
            checkpoint: Some(CheckpointFolder(Some("state".parse().unwrap()))),
            ports: vec![Mapping::on_loopback(0, 80)],
            ..plain()
        };
        let read: JobSpec = from_str(&to_string(&spec).unwrap()).unwrap();
        assert_eq!(json!(read), json!(spec));
    }

    #[test]
    fn options_that_the_command_line_refuses_are_invalid() {
        let folder = tempfile::tempdir().unwrap();
        let home = Home::new(Some(folder.path().into())).unwrap();
        let reserved = || JobSpec { start: Some(1 << 32), time: MINUTE, ..plain() };
        let detached = || JobSpec { mode: Mode::Detached, ..plain() };
        for good in [plain(), reserved(), detached()] {
            good.preview(&home).unwrap();
        }
        let spot = Selection { spot: true, ..Selection::default() };
        let declared = Selection { allow_declared: true, ..Selection::default() };
        for (bad, flag) in [
            (JobSpec { nodes: Some(0), ..plain() }, "--nodes"),
            (JobSpec { nodes: Some(CreateLease::MAX_NODES + 1), ..plain() }, "--nodes"),
            (JobSpec { patience: Some(Duration::ZERO), ..plain() }, "--patience"),
            (JobSpec { time: None, ..reserved() }, "--for"),
            (JobSpec { selection: spot, ..reserved() }, "--spot"),
            (JobSpec { bid: Some(Usdc::MAX), ..reserved() }, "--bid"),
            (JobSpec { wait: MINUTE, ..reserved() }, "--wait"),
            (JobSpec { checkpoint: Some(CheckpointFolder(None)), ..reserved() }, "--checkpoint"),
            (JobSpec { verify: Some(Level::Attested), ..reserved() }, "--verify"),
            (JobSpec { prepay: MINUTE, ..reserved() }, "--prepay"),
            (JobSpec { ports: vec![Mapping::on_loopback(0, 80)], ..detached() }, "--port"),
            (JobSpec { out: Some("a".into()), handoff: Some("b".into()), ..plain() }, "--out"),
            (JobSpec { internet: true, offline: true, ..plain() }, "--offline"),
            (JobSpec { no_upload: true, workdir: Some("a".into()), ..plain() }, "--no-upload"),
            (JobSpec { selection: declared, ..plain() }, "--per"),
        ] {
            let error = bad.preview(&home).unwrap_err();
            assert!(
                error.kind == ErrorKind::InvalidSpec && error.message.contains(flag),
                "{error}"
            );
        }
    }
}
