//! The flags that `run` and `rent` share.

use std::{path::PathBuf, time::Duration};

use clap::Args;
use gpumart_protocol::{Image, Label, Level, Usdc, WorkPath, api::CreateLease, parse_mib};

use crate::commands::{parse_duration, parse_label, parse_moment, selection::Selection};

#[derive(Debug, Args)]
pub(super) struct Flags {
    /// A SkyPilot task or an Akash SDL, or a WASI module or component
    #[arg(value_name = "JOB.yaml | PROGRAM.wasm")]
    pub(super) file: Option<PathBuf>,
    /// The program's arguments, or as for `docker run`, the image's
    #[arg(last = true)]
    pub(super) args: Vec<String>,
    /// Set a variable for the job. With no value, yours is passed on
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    pub(super) env: Vec<String>,
    /// Like --env, but kept out of ledgers and listings, and masked in the job's log
    #[arg(long, value_name = "NAME[=VALUE]")]
    pub(super) secret: Vec<String>,
    /// Like --env, for each NAME=VALUE line of a file such as .env
    #[arg(long, value_name = "FILE")]
    pub(super) env_file: Vec<PathBuf>,
    /// Like --secret, for each line of such a file
    #[arg(long, value_name = "FILE")]
    pub(super) secret_file: Vec<PathBuf>,
    /// A name for ps, logs and down
    #[arg(long)]
    pub(super) name: Option<Label>,
    /// File the cost under this, for `gpumart costs`
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_label)]
    pub(super) label: Vec<(Label, Label)>,
    /// Like -d, and write a file with which another machine can pay: see attach
    #[arg(long, value_name = "FILE")]
    pub(super) handoff: Option<PathBuf>,
    /// Sign for this long at once, so that this machine can sleep. A dishonest host can keep it
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub(super) prepay: Option<Duration>,
    /// The most USDC to spend
    #[arg(long, value_name = "USDC", default_value = "10", allow_negative_numbers = true)]
    pub(super) budget: Usdc,
    /// The job's time limit, such as 90s or 10h, which the budget, the wallet and the host must
    /// cover [default: what the budget buys]
    #[arg(long = "for", value_name = "TIME", value_parser = parse_duration)]
    #[arg(allow_hyphen_values = true)]
    pub(super) time: Option<Duration>,
    /// Check the hardware yourself before any file or secret is sent, and end the lease if it fails,
    /// or falls short of a level such as `attested`
    #[arg(long, value_name = "LEVEL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "simulated")]
    pub(super) verify: Option<Level>,
    /// Show what was understood, and stop. It needs no network
    #[arg(long)]
    pub(super) dry_run: bool,
    #[command(flatten)]
    pub(super) market: MarketFlags,
    #[command(flatten)]
    pub(super) container: ContainerFlags,
    #[command(flatten)]
    pub(super) files: FileFlags,
    #[command(flatten)]
    pub(super) selection: Selection,
    /// The job's memory limit [default: the lease's share of its host; 4GiB for a WASI program]
    #[arg(long, value_name = "SIZE", value_parser = parse_mib)]
    pub(super) memory: Option<u64>,
    /// The limit of all that the job writes [default: its share, up to 256GiB; 1GiB for WASI]
    #[arg(long, value_name = "SIZE", value_parser = parse_mib)]
    pub(super) disk: Option<u64>,
    /// More conditions, such as 'country in [DE,SE]'
    #[arg(long = "where", value_name = "QUERY")]
    pub(super) query: Option<String>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Market")]
pub(super) struct MarketFlags {
    /// If nothing matches, leave a standing bid for this long [default: 1h for a job that resumes]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub(super) wait: Option<Duration>,
    /// Like --spot, and pay this much for a GPU-hour, which pre-empts lower bids and keeps them off
    #[arg(long, value_name = "PRICE", value_parser = Usdc::parse_price)]
    #[arg(allow_negative_numbers = true)]
    pub(super) bid: Option<Usdc>,
    /// Reserve the hardware from this time, such as 8h or 2027-01-31T18:00Z, for as long as --for
    #[arg(long, value_name = "TIME", value_parser = parse_moment, requires = "time")]
    #[arg(conflicts_with_all = ["spot", "bid", "wait", "checkpoint", "verify", "prepay"])]
    pub(super) start: Option<u64>,
    /// What of its work folder the job goes back to the market with, if its lease is pre-empted or
    /// fails. `.` is all that it has written [default for a spot job: .]
    #[arg(long, value_name = "DIR", value_parser = checkpoint_folder)]
    pub(super) checkpoint: Option<CheckpointFolder>,
    /// How often to fetch the checkpoint, in case the provider vanishes
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "5m")]
    pub(super) checkpoint_every: Duration,
    /// How long a provider may be silent before a job with a checkpoint goes elsewhere
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "2m")]
    pub(super) patience: Duration,
}

/// `None` for the work folder itself.
#[derive(Debug, Clone)]
pub(super) struct CheckpointFolder(pub(super) Option<WorkPath>);

fn checkpoint_folder(text: &str) -> anyhow::Result<CheckpointFolder> {
    let text = format!("{}/", text.trim_end_matches('/'));
    let inside = text.strip_prefix("/work/").or(text.strip_prefix("./")).unwrap_or(&text);
    Ok(CheckpointFolder(
        (!inside.is_empty()).then(|| inside.trim_end_matches('/').parse()).transpose()?,
    ))
}

/// Unlike other times, it may be zero.
fn grace(text: &str) -> anyhow::Result<Duration> {
    if matches!(text.trim(), "0" | "0s") { Ok(Duration::ZERO) } else { parse_duration(text) }
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Container")]
pub(super) struct ContainerFlags {
    /// Such as pytorch/pytorch
    #[arg(long, value_name = "REF")]
    pub(super) image: Option<Image>,
    /// Run it on this many hosts of one cluster, each with the cards of --gpu
    #[arg(long, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(CreateLease::MAX_NODES)))]
    pub(super) nodes: Option<u32>,
    /// Run this in place of the image's entry point
    #[arg(long, value_name = "PROGRAM")]
    pub(super) entrypoint: Option<String>,
    /// Where to start; `.` is the image's own folder [default: /work, if you give a command]
    #[arg(long, value_name = "DIR")]
    pub(super) cwd: Option<String>,
    /// Pull a private image as this user, with GPUMART_REGISTRY_PASSWORD. The host sees both
    #[arg(long, value_name = "NAME")]
    pub(super) registry_user: Option<String>,
    /// End the lease after this long with no connection and no work
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub(super) idle: Option<Duration>,
    /// How long the job may take to save its work after SIGTERM, which is billed [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = grace)]
    pub(super) grace: Option<Duration>,
    /// Rent only a host whose jobs reach the internet [default for a job file]
    #[arg(long)]
    pub(super) internet: bool,
    /// Let a job file run on a host without the internet
    #[arg(long, conflicts_with = "internet")]
    pub(super) offline: bool,
    /// Rent a card even if the image says that it cannot run there
    #[arg(long)]
    pub(super) no_image_check: bool,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Files")]
pub(super) struct FileFlags {
    /// Upload this folder as the work folder [default: the current one, for `run --image`]
    #[arg(long, value_name = "DIR")]
    pub(super) workdir: Option<PathBuf>,
    /// Upload no folder
    #[arg(long, conflicts_with = "workdir")]
    pub(super) no_upload: bool,
    /// Upload this part of the folder even if it is ignored, or is a credential
    #[arg(long, value_name = "PATH")]
    pub(super) include: Vec<PathBuf>,
    /// Upload what .gitignore names too, but for credentials
    #[arg(long)]
    pub(super) no_ignore: bool,
    /// Rent the host of this ended lease, and take up its work folder
    #[arg(long, value_name = "LEASE")]
    pub(super) resume: Option<String>,
}
