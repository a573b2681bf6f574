//! `gpumart serve`.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context as _, bail, ensure};
use clap::Args;
use gpumart_buyer::{Detached, JobResult, JobSpec, Mode, ModelSpec, Sale, ServiceSpec};
use gpumart_net::Home;
use gpumart_protocol::{Hidden, Label, Usdc};
use gpumart_tokens::TokenizerFolder;
use serde_json::json;

use super::{
    follow::follow_paid,
    parse_duration,
    run::{JobFlags, UnattendedFlags, handle, show_preview},
    token_flags::PriceFlags,
    values::parse_delay,
};
use crate::{
    context::Context,
    terminal::{hint, known_fields, print, print_json},
};

/// Flags of `run` that a service does not take.
const HIDDEN_FLAGS: [&str; 7] =
    ["handoff", "start", "checkpoint", "checkpoint_to", "checkpoint_every", "idle", "resume"];

/// Serve a model or a container at one address, on replicas that are scaled and replaced
#[derive(Debug, Args)]
#[command(mut_args(|arg| if HIDDEN_FLAGS.contains(&arg.get_id().as_str()) { arg.hide(true) } else { arg }))]
#[command(mut_arg("file", |it| it.value_name("SERVICE.yaml").help("A SkyPilot task, or an Akash SDL")))]
#[command(mut_arg("args", |it| it.help("The container's command, or more flags for the server of --model")))]
#[command(mut_arg("model", |it| it.help("Serve this Hugging Face id or folder with vLLM, or this GGUF file with llama.cpp. With a file or --port, it only chooses the hardware")))]
#[command(mut_arg("concurrency", |it| it.help("The most requests that a replica takes at once [default: 32 for vLLM, 4 for llama.cpp, or else 224]")))]
#[command(mut_arg("time", |it| it.help("End the service after this long [default: when the budget is spent]")))]
#[command(mut_arg("wait", |it| it.help("Start the service even if no offer matches now")))]
#[command(mut_arg("patience", |it| it.help("How long a provider may be silent before its replica is replaced [default: 20s]")))]
#[command(
    after_help = "Examples:\n  gpumart serve --model Qwen/Qwen3-8B --replicas 0..3 --budget 50\n  gpumart serve service.yaml --secret HF_TOKEN --max-hourly 8\n  gpumart serve --image my/api:2 --port 8000 --name api --update"
)]
pub struct Serve {
    /// The port that the container's server listens on
    #[arg(short, long, value_parser = clap::value_parser!(u16).range(1..))]
    port: Option<u16>,
    /// The service's address on this machine [default: a free port on loopback]
    #[arg(long, value_name = "[HOST:]PORT")]
    listen: Option<String>,
    /// The key that clients must send [default: a random one]
    #[arg(long, value_name = "KEY", env = "GPUMART_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Let in any client that reaches the address
    #[arg(long)]
    no_api_key: bool,
    /// Make this the new version of the running service of this name, and wait until it serves
    #[arg(long)]
    update: bool,
    #[command(flatten)]
    flags: JobFlags,
    #[command(flatten)]
    replicas: ReplicaFlags,
    #[command(flatten)]
    unattended: UnattendedFlags,
    #[command(flatten)]
    sale: SaleFlags,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Selling")]
struct SaleFlags {
    /// Sell the service's tokens on the market too, while this machine is awake
    #[arg(long, requires = "input_price")]
    sell: bool,
    /// The model's name on the market [default: that of --model]
    #[arg(long, value_name = "NAME", requires = "sell")]
    sell_as: Option<Label>,
    #[command(flatten)]
    prices: PriceFlags,
    /// The folder with the model's tokenizer.json, or `none` to trust others' counts [default: that of --model, or from Hugging Face]
    #[arg(long, value_name = "DIR", requires = "sell")]
    tokenizer: Option<PathBuf>,
}

impl SaleFlags {
    fn sale(self, model: Option<&ModelSpec>) -> anyhow::Result<Option<Sale>> {
        let Some(prices) = self.prices.prices() else { return Ok(None) };
        ensure!(self.sell, "prices for tokens need --sell");
        let own = model
            .map(|it| PathBuf::from(&it.model))
            .filter(|it| it.join("tokenizer.json").exists());
        let absolute = |path: PathBuf| {
            if path.as_os_str() == TokenizerFolder::NONE {
                Ok(path)
            } else {
                std::path::absolute(path)
            }
        };
        let tokenizer = self.tokenizer.or(own).map(absolute).transpose()?;
        Ok(Some(Sale { model: self.sell_as, prices, tokenizer }))
    }
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Replicas")]
struct ReplicaFlags {
    /// A fixed number, or a range to scale in, such as 0..3 [default: 1]
    #[arg(long, value_name = "N | MIN..MAX", value_parser = replica_range)]
    replicas: Option<[u32; 2]>,
    /// Have a replica for each N open requests [default: 75% of --concurrency, or else 12]
    #[arg(long, value_name = "N")]
    target_concurrency: Option<f64>,
    /// Have one for each N requests a second instead
    #[arg(long, value_name = "N", conflicts_with = "target_concurrency")]
    target_rate: Option<f64>,
    /// How long more replicas must be needed before they are added [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = parse_delay)]
    up_delay: Option<Duration>,
    /// How long fewer must be enough before any is removed [default: 5m]
    #[arg(long, value_name = "TIME", value_parser = parse_delay)]
    down_delay: Option<Duration>,
    /// The most USDC that all replicas together may cost for an hour
    #[arg(long, value_name = "USDC", value_parser = Usdc::parse_price)]
    max_hourly: Option<Usdc>,
    /// With --spot, keep this many replicas on demand
    #[arg(long, value_name = "N")]
    on_demand: Option<u32>,
    /// With --spot, never rent on demand in place of a spot replica that cannot be had
    #[arg(long)]
    no_fallback: bool,
    /// Answer 429 while this many requests are in flight or waiting [default: 2048]
    #[arg(long, value_name = "N")]
    max_requests: Option<u32>,
    /// The path that a ready replica answers with a success [default: any answer but a 5xx at /]
    #[arg(long, value_name = "PATH")]
    probe: Option<String>,
    /// How long a replica may take to get ready, once its container runs [default: 20m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    start_timeout: Option<Duration>,
}

fn replica_range(text: &str) -> anyhow::Result<[u32; 2]> {
    let (min, max) =
        ["..", "-", ":"].iter().find_map(|it| text.split_once(it)).unwrap_or((text, text));
    let both = min.trim().parse().ok().zip(max.trim().parse().ok());
    both.map(Into::into).context("write a number, or a range such as 0..3")
}

impl Serve {
    /// Whether `--dry-run` was given, so that the service is only [shown](Self::show).
    pub fn is_dry(&self) -> bool {
        self.flags.dry_run
    }

    fn spec(self) -> anyhow::Result<JobSpec> {
        let Self {
            port,
            listen,
            api_key,
            no_api_key,
            update,
            flags,
            replicas: it,
            unattended,
            sale,
        } = self;
        let service = ServiceSpec {
            api_key: api_key.filter(|it| !it.is_empty() && !no_api_key).map(Hidden),
            replicas: it.replicas,
            target_concurrency: it.target_concurrency,
            target_rate: it.target_rate,
            up_delay: it.up_delay,
            down_delay: it.down_delay,
            max_hourly: it.max_hourly,
            on_demand: it.on_demand,
            fallback: it.no_fallback.then_some(false),
            max_requests: it.max_requests,
            probe: it.probe,
            start_timeout: it.start_timeout,
            port,
            listen,
            no_api_key,
            update,
            ..ServiceSpec::default()
        };
        let mut spec = unattended.add_to(flags.spec_of(Mode::Detached, Some(service))?);
        let sale = sale.sale(spec.selection.model.as_ref())?;
        spec.service = spec.service.map(|it| ServiceSpec { sell: sale, ..it });
        Ok(spec)
    }

    /// Prints a preview of the service, and rents nothing.
    pub async fn show(self, home: &Home, json: bool) -> anyhow::Result<()> {
        show_preview(self.spec()?, home, json).await
    }

    /// Runs the command.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let (spec, buyer) = (self.spec()?, context.buyer().await?);
        let JobResult::Detached(service) = follow_paid(buyer.submit(spec), context).await?.result?
        else {
            bail!("the service has ended")
        };
        let Detached { job, name, url, api_key, model, most, .. } = &*service;
        let base_url = url.as_ref().filter(|_| model.is_some()).map(|url| format!("{url}/v1"));
        let typed = handle(&service);
        hint(&format!(
            "\nThe engine on this machine serves it, for up to {most} USDC. Requests wait until a replica is ready.\n\
             Scaling and replacing need the engine: while this machine sleeps, only the address of\n\
             `gpumart share {typed}` works, with the replicas that it has. See `gpumart top {typed}` and `logs`.\n"
        ));
        if context.json {
            return print_json(
                &json!({ "job": job, "name": name, "url": url, "api_key": api_key, "model": model, "base_url": base_url }),
            );
        }
        let rows = [
            ("name", name),
            ("url", url),
            ("base URL", &base_url),
            ("model", model),
            ("API key", api_key),
        ];
        print(&known_fields(rows.map(|(head, value)| (head, value.clone()))))
    }
}
