//! Finds hardware for an agent, and starts its jobs, boxes and services.

use std::{
    collections::BTreeMap,
    io::Write,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use gpumart_buyer::{
    Axis, ErrorKind, Event, Input, JobResult, JobSpec, Mode, ModelSpec, Selection, ServiceSpec,
    is_job_file,
};
use gpumart_net::{node_client::MAX_OFFERS, read_bytes};
use gpumart_protocol::{
    Usdc, printable,
    program::{self, Program},
};
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::call::{Answer, MAX_LISTED, ToolCall, pick};

/// An agent may forget a box, so one ends after this long unused, unless it says otherwise.
const USUAL_IDLE_S: u64 = 1800;
const OFFER_FIELDS: [&str; 12] = [
    "gpu",
    "slice",
    "vram_mib",
    "available",
    "price_per_hour",
    "min_charge",
    "country",
    "evidence",
    "flag",
    "reliability",
    "internet",
    "provider",
];
const STARTED_FIELDS: [&str; 10] =
    ["job", "lease", "name", "gpu", "slice", "count", "price_per_hour", "url", "api_key", "model"];

#[derive(Deserialize, JsonSchema)]
struct Hardware {
    /// A model and a count, such as `H100` or `A100:8`. Alone, it means whole cards
    gpu: Option<String>,
    /// A MIG profile, such as `1g.10gb`
    slice: Option<String>,
    /// The cheapest card or slice with this much memory, such as `9GB`
    vram: Option<String>,
    /// More conditions, such as `country in [DE,SE] price<2`
    query: Option<String>,
    /// The most USDC for a GPU-hour, such as `2.50`
    max_price: Option<Amount>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Search {
    #[serde(flatten)]
    hardware: Hardware,
    /// The most offers to list: 10 unless set
    limit: Option<u16>,
}

/// USDC, as text or as a number.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "an amount of USDC, such as 0.50")]
#[schemars(inline)]
enum Amount {
    Text(String),
    Number(f64),
}

impl Amount {
    fn text(self) -> String {
        match self {
            Self::Text(text) => text,
            Self::Number(number) => number.to_string(),
        }
    }
}

/// What jobs, boxes and services have in common.
#[derive(Deserialize, JsonSchema)]
struct Rental {
    /// The most USDC to spend, such as `0.50`. All of it counts until the job has ended
    budget: Amount,
    /// A name to find it by
    name: Option<String>,
    /// A container image, such as `pytorch/pytorch`
    image: Option<String>,
    /// The container's command, such as `["python", "train.py"]`, or a program's arguments
    #[serde(default)]
    args: Vec<String>,
    /// A folder to upload as /work, where the command starts
    workdir: Option<PathBuf>,
    /// Environment variables
    #[serde(default)]
    env: BTreeMap<String, String>,
    /// The names of the owner's secrets to set as variables. The host can read them
    #[serde(default)]
    secrets: Vec<String>,
    /// Whether it needs the internet, as for `pip install`
    #[serde(default)]
    internet: bool,
    /// Its time limit
    seconds: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RunJob {
    #[serde(flatten)]
    rental: Rental,
    #[serde(flatten)]
    hardware: Hardware,
    /// In place of an image, the path of a WASI program, binary or text
    program_path: Option<PathBuf>,
    /// Or that program itself, in WebAssembly's text format
    program_text: Option<String>,
    /// Its standard input
    stdin: Option<String>,
    /// Patterns for the files to bring back, as in a .gitignore. By default, all that it writes in /work
    #[serde(default)]
    outputs: Vec<String>,
    /// Makes it a sweep, with a task for each combination of these variables: `{"lr": ["1e-3", "1e-4"]}`
    #[serde(default)]
    each: BTreeMap<String, Vec<Value>>,
    /// The most leases that a sweep has at once: 4 unless set
    parallel: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RentBox {
    #[serde(flatten)]
    rental: Rental,
    #[serde(flatten)]
    hardware: Hardware,
    /// It ends after this long with no command and no work: 1800 unless set
    idle_seconds: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct StartService {
    #[serde(flatten)]
    rental: Rental,
    #[serde(flatten)]
    hardware: Hardware,
    /// In place of an image, a model's id on Hugging Face, to serve with OpenAI's API
    model: Option<String>,
    /// The port that the image's server listens on
    port: Option<u16>,
    /// The fewest replicas. With the default of 0, an idle service costs nothing
    #[serde(default)]
    min_replicas: u32,
    /// The most: 1 unless set
    max_replicas: Option<u32>,
}

fn scratch_file(bytes: &[u8]) -> anyhow::Result<NamedTempFile> {
    let mut file = NamedTempFile::new()?;
    file.write_all(bytes)?;
    Ok(file)
}

impl ToolCall {
    fn selection(
        &self,
        Hardware { gpu, slice, vram, query, max_price }: Hardware,
    ) -> anyhow::Result<(Selection, Option<String>)> {
        let max_price = max_price.map(|it| Usdc::parse_price(&it.text())).transpose()?;
        let trust = self.agent.trust.clone();
        Ok((Selection { gpu, slice, vram, max_price, trust, ..Selection::default() }, query))
    }

    pub(super) async fn search(self, Search { hardware, limit }: Search) -> Answer {
        let ((selection, query), limit) = (self.selection(hardware)?, limit.unwrap_or(10).into());
        ensure!((1..=MAX_OFFERS).contains(&limit), "limit is 1 to {MAX_OFFERS}");
        let config = self.agent.context.config();
        match selection.offers(&config, &query.unwrap_or_default(), limit, None).await {
            Err(miss) if miss.kind == ErrorKind::NoMatch => {
                Ok(json!({ "offers": [], "note": miss.message }))
            }
            offers => Ok(
                json!({ "offers": Value::from_iter(offers?.iter().map(|it| pick(it, &OFFER_FIELDS))) }),
            ),
        }
    }

    fn spec(&self, rental: Rental, hardware: Hardware, mode: Mode) -> anyhow::Result<JobSpec> {
        let (agent, (selection, query)) = (&self.agent, self.selection(hardware)?);
        let secret = |name: String| match agent.secrets.get(&name) {
            Some(value) => Ok((name, value.clone())),
            None => bail!(
                "there is no secret `{}`; this agent has {:?}, and only its owner can add one, with --secret",
                printable(&name),
                Vec::from_iter(agent.secrets.keys())
            ),
        };
        Ok(JobSpec {
            mode,
            budget: rental.budget.text().parse().context("budget")?,
            name: rental.name.map(|it| it.parse()).transpose().context("name")?,
            image: rental.image.map(|it| it.parse()).transpose()?,
            args: rental.args,
            workdir: rental.workdir.map(|it| agent.folders.readable(&it)).transpose()?,
            env: rental.env,
            secrets: rental.secrets.into_iter().map(secret).collect::<Result<_, _>>()?,
            internet: rental.internet,
            time: rental.seconds.map(Duration::from_secs),
            selection,
            query,
            labels: self.labels(),
            no_keeper: agent.no_keeper,
            out_parent: Some(agent.folders.out.clone()),
            ..JobSpec::default()
        })
    }

    /// Reads a WASI program. An agent with no folder may name one anywhere, and so learns nothing of
    /// a file that is none.
    fn read_program(&self, path: &Path) -> anyhow::Result<Vec<u8>> {
        // A job file could upload any folder, and use the owner's buckets.
        ensure!(
            !is_job_file(path),
            "job files are not run here: give an image, args and a workdir"
        );
        let read = |path: &Path| {
            ensure!(path.is_file(), "there is no file {}", path.display());
            read_bytes(path, program::MAX_BYTES)
        };
        if !self.agent.folders.given.is_empty() {
            return read(&self.agent.folders.readable(path)?);
        }
        let program = read(path).ok().filter(|it| Program::read(it).is_ok());
        program.with_context(|| format!("{} is no WASI program", path.display()))
    }

    pub(super) async fn run_job(self, job: RunJob) -> Answer {
        let program = match (job.program_path, job.program_text, &job.rental.image) {
            (Some(path), None, None) => Some(self.read_program(&path)?),
            (None, Some(text), None) => Some(text.into()),
            (None, None, Some(_)) => None,
            _ => bail!("give one of image, program_path and program_text"),
        };
        let program = program.as_deref().map(scratch_file).transpose()?;
        let stdin = job.stdin.map(|it| scratch_file(it.as_bytes())).transpose()?;
        let text = |it: Value| it.as_str().map_or_else(|| it.to_string(), Into::into);
        let axis = |(name, values): (_, Vec<_>)| Axis {
            name,
            values: values.into_iter().map(text).collect(),
        };
        let spec = JobSpec {
            file: program.as_ref().map(|it| it.path().into()),
            stdin: stdin.as_ref().map_or(Input::None, |it| Input::File(it.path().into())),
            outputs: job.outputs,
            each: job.each.into_iter().map(axis).collect(),
            parallel: job.parallel,
            ..self.spec(job.rental, job.hardware, Mode::Detached)?
        };
        self.start(spec).await
    }

    pub(super) async fn rent_box(self, asked: RentBox) -> Answer {
        let idle = Some(Duration::from_secs(asked.idle_seconds.unwrap_or(USUAL_IDLE_S)));
        self.start(JobSpec { idle, ..self.spec(asked.rental, asked.hardware, Mode::Box)? }).await
    }

    pub(super) async fn start_service(self, asked: StartService) -> Answer {
        let mut spec = self.spec(asked.rental, asked.hardware, Mode::Detached)?;
        if let Some(model) = asked.model {
            // A local folder of that name would be uploaded.
            let is_id = !model.starts_with(['.', '/', '~'])
                && !model.contains("..")
                && !Path::new(&model).exists();
            ensure!(is_id, "model must be an id on Hugging Face");
            spec.selection.model = Some(ModelSpec { model, ..ModelSpec::default() });
        }
        let replicas =
            [asked.min_replicas, asked.max_replicas.unwrap_or(asked.min_replicas.max(1))];
        spec.service = Some(ServiceSpec {
            port: asked.port,
            replicas: Some(replicas),
            ..ServiceSpec::default()
        });
        self.start(spec).await
    }

    async fn start(&self, spec: JobSpec) -> Answer {
        self.refresh_leases().await?;
        let turn = self.take_turn().await?;
        ensure!(
            spec.budget <= turn.left,
            "a budget of {} USDC is over the {} that is left, which only its owner can raise",
            spec.budget,
            turn.left
        );
        let (mut starting, mut notes) = (self.buyer.submit(spec), Vec::new());
        while let Some(event) = starting.next_event().await {
            if let Event::Notice { topic: Some(topic), text } = event
                && ["skipped", "withheld", "refused", "links"].contains(&&*topic)
                && notes.len() < MAX_LISTED
            {
                notes.push(format!("{topic}: {text}"));
            }
        }
        let ended = match starting.wait().await? {
            JobResult::Detached(started) => {
                let mut answer = pick(&started, &STARTED_FIELDS);
                (!notes.is_empty()).then(|| answer["not_uploaded"] = json!(notes));
                return Ok(answer);
            }
            JobResult::Finished(finished) => finished.receipt.lease.to_string(),
            JobResult::Tasks(job) => job.job,
        };
        drop(turn);
        self.report(self.own_job(&ended).await?, true).await
    }
}
