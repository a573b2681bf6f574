//! The flags that `run`, `rent` and `compare` share, and the job that they specify.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use clap::Args;
use gpumart_buyer::{CheckpointFolder, JobSpec, Mode, ServiceSpec};
use gpumart_protocol::{
    Hidden, Image, Label, Level, Login, Usdc, WorkPath, api::CreateLease, parse_mib,
};

use super::env_file;
use crate::commands::{
    parse_duration, parse_label, parse_moment,
    selection::SelectionFlags,
    values::{parse_delay, parse_variable},
};

const DEFAULT_BUDGET: Usdc = Usdc::from_micros(10_000_000);
const PASSWORD_VARIABLE: &str = "GPUMART_REGISTRY_PASSWORD";

#[derive(Debug, Args)]
pub(crate) struct JobFlags {
    /// A SkyPilot task or an Akash SDL, or a WASI module or component
    #[arg(value_name = "JOB.yaml | PROGRAM.wasm")]
    file: Option<PathBuf>,
    /// The program's arguments, or as for `docker run`, the image's
    #[arg(last = true)]
    args: Vec<String>,
    /// Set a variable for the job. With no value, yours is passed on
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// Like --env, but kept out of ledgers and listings, and masked in the job's log
    #[arg(long, value_name = "NAME[=VALUE]")]
    secret: Vec<String>,
    /// Like --env, for each NAME=VALUE line of a file such as .env
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
    /// Like --secret, for each line of such a file
    #[arg(long, value_name = "FILE")]
    secret_file: Vec<PathBuf>,
    /// A name for jobs, ps, logs, attach and down
    #[arg(long)]
    name: Option<Label>,
    /// Label the job's leases, for `gpumart ps` and `gpumart costs`
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_label)]
    label: Vec<(Label, Label)>,
    /// Like -d, and write a file with which another machine can pay: see attach
    #[arg(long, value_name = "FILE")]
    handoff: Option<PathBuf>,
    /// Pay for this long up front, so that this machine can sleep. A dishonest host can keep it
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    prepay: Option<Duration>,
    /// The most USDC to spend [default: 10]
    #[arg(long, value_name = "USDC", allow_negative_numbers = true)]
    budget: Option<Usdc>,
    /// The job's time limit, such as 90s or 10h, which the budget, the wallet and the host must
    /// cover [default: what the budget buys]
    #[arg(long = "for", value_name = "TIME", value_parser = parse_duration)]
    #[arg(allow_hyphen_values = true)]
    time: Option<Duration>,
    /// Check the hardware yourself before any file or secret is sent, and end the lease if it fails
    /// or falls short of a level such as `attested`
    #[arg(long, value_name = "LEVEL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "simulated")]
    verify: Option<Level>,
    /// Show the job as gpumart reads it, and stop. It needs no network
    #[arg(long)]
    pub(crate) dry_run: bool,
    #[command(flatten)]
    market: MarketFlags,
    #[command(flatten)]
    container: ContainerFlags,
    #[command(flatten)]
    files: FileFlags,
    #[command(flatten)]
    selection: SelectionFlags,
    /// The job's memory limit [default: the lease's share of its host; 4GiB for a WASI program]
    #[arg(long, value_name = "SIZE", value_parser = parse_mib)]
    memory: Option<u64>,
    /// The limit of all that the job writes [default: its share, up to 256GiB; 1GiB for WASI]
    #[arg(long, value_name = "SIZE", value_parser = parse_mib)]
    disk: Option<u64>,
    /// More conditions, such as 'country in [DE,SE]'
    #[arg(long = "where", value_name = "QUERY")]
    query: Option<String>,
}

impl JobFlags {
    /// Builds the job, reading the variables and the variable files that the flags name.
    pub(crate) fn spec(self, mode: Mode) -> anyhow::Result<JobSpec> {
        self.spec_of(mode, None)
    }

    /// Like `spec`, for a job that may be a service.
    pub(crate) fn spec_of(
        mut self,
        mode: Mode,
        mut service: Option<ServiceSpec>,
    ) -> anyhow::Result<JobSpec> {
        let (env, secrets) = self.variables()?;
        if let Some(service) = service.as_mut().filter(|_| self.selection.model.is_none()) {
            service.concurrency = self.selection.workload.concurrency.take();
        }
        // A service's image has its own files, unless it is given a command.
        let has_command = !self.args.is_empty() || self.container.entrypoint.is_some();
        let has_own_files = service.as_ref().is_none_or(|it| it.port.is_some() && has_command);
        // An update leaves the budget as it is, unless it names one.
        let is_update = service.as_ref().is_some_and(|it| it.update);
        let Self { market, container, files, .. } = self;
        let login = |username| {
            let missing = format!("--registry-user needs {PASSWORD_VARIABLE}");
            let password = std::env::var(PASSWORD_VARIABLE).ok().context(missing)?;
            anyhow::Ok(Login { username, password: Hidden(password) })
        };
        let uploads_here = self.file.is_none()
            && has_own_files
            && mode != Mode::Box
            && !files.no_upload
            && files.workdir.is_none();
        Ok(JobSpec {
            mode,
            file: self.file,
            args: self.args,
            env,
            secrets,
            name: self.name,
            labels: self.label.into_iter().collect(),
            service,
            budget: self.budget.unwrap_or(if is_update { Usdc::ZERO } else { DEFAULT_BUDGET }),
            time: self.time,
            prepay: self.prepay,
            handoff: self.handoff,
            verify: self.verify,
            selection: self.selection.try_into()?,
            query: self.query,
            memory_mib: self.memory,
            disk_mib: self.disk,
            wait: market.wait,
            bid: market.bid,
            start: market.start,
            checkpoint: market.checkpoint,
            checkpoint_to: market.checkpoint_to,
            checkpoint_every: Some(market.checkpoint_every),
            patience: market.patience,
            image: container.image,
            registry: container.registry_user.map(login).transpose()?,
            nodes: container.nodes,
            entrypoint: container.entrypoint,
            cwd: container.cwd,
            idle: container.idle,
            grace: container.grace,
            internet: container.internet,
            offline: container.offline,
            no_image_check: container.no_image_check,
            workdir: if uploads_here { Some(std::env::current_dir()?) } else { files.workdir },
            uploads: files.upload,
            no_upload: files.no_upload,
            include: files.include,
            no_ignore: files.no_ignore,
            data: files.data,
            volumes: files.volume,
            resume: files.resume,
            ..JobSpec::default()
        })
    }

    /// Collects variables and secrets. The last value wins, and any source makes a name secret.
    fn variables(&self) -> anyhow::Result<(BTreeMap<String, String>, BTreeMap<String, Hidden>)> {
        let mut all = Vec::new();
        for (is_secret, paths) in [(false, &self.env_file), (true, &self.secret_file)] {
            for path in paths {
                all.extend(env_file::read(path)?.into_iter().map(|it| (it, is_secret)));
            }
        }
        for (flag, texts) in [("env", &self.env), ("secret", &self.secret)] {
            for text in texts {
                let pair = parse_variable(text).with_context(|| format!("--{flag} {text}"))?;
                all.push((pair, flag == "secret"));
            }
        }
        let mut env = BTreeMap::from_iter(all.iter().map(|(pair, _)| pair.clone()));
        let secret =
            |((name, _), _): &((String, _), _)| Some((name.clone(), Hidden(env.remove(name)?)));
        let secrets = all.iter().filter(|(_, is_secret)| *is_secret).filter_map(secret).collect();
        Ok((env, secrets))
    }
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Market")]
struct MarketFlags {
    /// If nothing matches, leave a standing bid for this long [default: 1h for a job that resumes]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    wait: Option<Duration>,
    /// Like --spot, and pay this much for a GPU-hour. A higher bid pre-empts lower ones
    #[arg(long, value_name = "PRICE", value_parser = Usdc::parse_price)]
    #[arg(allow_negative_numbers = true)]
    bid: Option<Usdc>,
    /// Reserve the hardware from this time, such as 8h or 2027-01-31T18:00Z, for as long as --for
    #[arg(long, value_name = "TIME", value_parser = parse_moment, requires = "time")]
    #[arg(conflicts_with_all = ["spot", "bid", "wait", "checkpoint", "verify", "prepay"])]
    start: Option<u64>,
    /// The part of the work folder that the job resumes from on a new lease, if it is pre-empted or
    /// its lease fails. `.` is all that it has written [default for a spot job: .]
    #[arg(long, value_name = "DIR", value_parser = checkpoint_folder)]
    checkpoint: Option<CheckpointFolder>,
    /// Have the host copy that folder to this place in a bucket, even while this machine sleeps
    #[arg(long, value_name = "URL", requires = "checkpoint")]
    checkpoint_to: Option<String>,
    /// How often to fetch the checkpoint, in case the provider vanishes
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "5m")]
    checkpoint_every: Duration,
    /// How long a provider may be silent before a job with a checkpoint goes elsewhere [default: 2m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    patience: Option<Duration>,
}

fn checkpoint_folder(text: &str) -> anyhow::Result<CheckpointFolder> {
    anyhow::ensure!(
        !text.contains("://"),
        "name the job's folder here, and the bucket with --checkpoint-to"
    );
    let text = format!("{}/", text.trim_end_matches('/'));
    let inside = text.strip_prefix("/work/").or(text.strip_prefix("./")).unwrap_or(&text);
    let folder = (!inside.is_empty()).then(|| inside.trim_end_matches('/').parse());
    Ok(CheckpointFolder(folder.transpose()?))
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Container")]
struct ContainerFlags {
    /// Such as pytorch/pytorch
    #[arg(long, value_name = "REF")]
    image: Option<Image>,
    /// Run it on this many hosts of one cluster, each with the cards of --gpu
    #[arg(long, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(CreateLease::MAX_NODES)))]
    nodes: Option<u32>,
    /// Run this in place of the image's entry point
    #[arg(long, value_name = "PROGRAM")]
    entrypoint: Option<String>,
    /// Where to start; `.` is the image's own folder [default: /work, if you give a command]
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// Pull a private image as this user, with GPUMART_REGISTRY_PASSWORD. The host sees both
    #[arg(long, value_name = "NAME")]
    registry_user: Option<String>,
    /// End the lease after this long with no connection and no work
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    idle: Option<Duration>,
    /// How long the job may take to save its work after SIGTERM, which is billed [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = parse_delay)]
    grace: Option<Duration>,
    /// Rent only a host whose jobs reach the internet [default for a job file]
    #[arg(long)]
    internet: bool,
    /// Let a job file run on a host without the internet
    #[arg(long, conflicts_with = "internet")]
    offline: bool,
    /// Rent a card even if the image says that it cannot run there
    #[arg(long)]
    no_image_check: bool,
}

fn upload(text: &str) -> anyhow::Result<(PathBuf, WorkPath)> {
    let (path, to) = match text.rsplit_once(':').filter(|_| !Path::new(text).exists()) {
        Some((path, to)) => (path, to.strip_prefix("/work/").unwrap_or(to).trim_end_matches('/')),
        None => (
            text,
            Path::new(text)
                .file_name()
                .and_then(OsStr::to_str)
                .context("it has no name: write PATH:TO")?,
        ),
    };
    Ok((path.into(), to.strip_prefix("./").unwrap_or(to).parse()?))
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Files")]
struct FileFlags {
    /// Upload this folder as the work folder [default: the current one, for `run --image`]
    #[arg(long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// Upload this file or folder too, into the work folder [default TO: its own name]
    #[arg(long, value_name = "PATH[:TO]", value_parser = upload)]
    upload: Vec<(PathBuf, WorkPath)>,
    /// Upload no folder
    #[arg(long, conflicts_with = "workdir")]
    no_upload: bool,
    /// Upload this part of the folder even if it is ignored, or is a credential
    #[arg(long, value_name = "PATH")]
    include: Vec<PathBuf>,
    /// Upload what .gitignore names too, except credentials
    #[arg(long)]
    no_ignore: bool,
    /// Have the host fetch s3://, gs://, r2://, https:// or hf://MODEL[@REVISION]. PATH begins with
    /// / or ./, and :rw writes the job's changes back to a bucket [default PATH: ./NAME, or
    /// /models/NAME for a model]
    #[arg(long, value_name = "URL[:PATH[:rw]]")]
    data: Vec<String>,
    /// Mount a volume, which outlasts the lease. A new name makes one [default SIZE: 10GiB]
    #[arg(long, value_name = "NAME:PATH[:SIZE]")]
    volume: Vec<String>,
    /// Rent the host of this ended lease, and reuse its work folder
    #[arg(long, value_name = "LEASE")]
    resume: Option<String>,
}
