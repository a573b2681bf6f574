//! Reads job files: SkyPilot's task YAML, which is the main format, and Akash's SDL.
//!
//! Each key is honoured, or is reported in a [`FileNote`], or is unknown and so an error.
#![allow(missing_docs, reason = "most fields are named after the keys that set them")]

mod akash;
mod docker_run;
mod mounts;
mod regions;
mod script;
mod service;
mod skypilot;
#[cfg(test)]
mod tests;
mod variables;
mod volumes;
mod yaml;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use gpumart_net::read_text;
use gpumart_protocol::{Image, Label, Login, Usdc, WorkPath, parse_mib};
use serde::Serialize;

use self::{docker_run::DockerRun, mounts::FileMount, yaml::Yaml};
pub use self::{
    mounts::{DataMount, GitSource, MOUNTS, model_upload},
    service::{Sale, ServiceSpec},
    volumes::{VolumeMount, volume_name},
};

const MAX_BYTES: u64 = 1 << 20;
/// Each choice of GPU costs one query to the nodes.
const MAX_CHOICES: usize = 32;
const MAX_PORTS: usize = 64;
const MAX_STEPS: usize = 32;

/// Variables by name. One with no value must be given one on the command line.
pub type Variables = BTreeMap<String, Option<String>>;

#[derive(Debug, Default)]
pub struct JobFile {
    pub name: Option<Label>,
    /// Alternative GPUs. If there are none, any one card will do.
    pub gpus: Vec<GpuSpec>,
    /// Whether the first alternative on offer is preferred to the cheapest.
    pub ordered: bool,
    pub nodes: Option<u32>,
    pub image: Option<Image>,
    pub command: Vec<String>,
    pub args: Vec<String>,
    /// SkyPilot's `setup` and `run`, which the command wraps.
    pub scripts: Option<[String; 2]>,
    pub cwd: Option<String>,
    pub env: Variables,
    pub secrets: Variables,
    pub login: Option<Login>,
    pub workdir: Option<PathBuf>,
    /// The repository to clone, in place of a `workdir`.
    pub git: Option<GitSource>,
    /// SkyPilot's `file_mounts` as written, and the data that the command line names.
    file_mounts: Vec<FileMount>,
    /// Those that are buckets or URLs. [`Self::fill`] sets this and the next two.
    pub data: Vec<DataMount>,
    /// Those that are models, each with its path in the container unless that is the default.
    pub models: Vec<(String, Option<String>)>,
    /// The `file_mounts` that the host is to mount. [`Self::fill`] sets this.
    pub mounted: BTreeMap<String, WorkPath>,
    pub volumes: Vec<VolumeMount>,
    pub work_mount: Option<String>,
    /// Whether `$(NAME)` in the command is a variable, as for Kubernetes.
    expands_arguments: bool,
    /// The placement of a job that names no GPUs.
    place: Placement,
    /// Extra uploads, each with its path in the work folder.
    pub mounts: Vec<(PathBuf, WorkPath)>,
    /// This and the next two are minimums for each host.
    pub cpu_millis: Option<u64>,
    pub memory_mib: Option<u64>,
    pub disk_mib: Option<u64>,
    /// The maximum hourly price of the whole lease.
    pub max_hourly: Option<Usdc>,
    pub ports: Vec<u16>,
    pub labels: BTreeMap<Label, Label>,
    pub notes: Vec<FileNote>,
    /// The name of the pipeline that this is a step of.
    pub pipeline: Option<Label>,
    /// How often to start it again after it fails by itself, if it is to recover at all.
    pub retries: Option<u32>,
    /// How long a box or a sweep's lease may be idle.
    pub idle_s: Option<u64>,
    /// The number of leases, if it describes a pool for a sweep's tasks.
    pub workers: Option<u32>,
    /// How it is served, if it is, and the notes that count only then.
    pub service: ServiceSpec,
    service_notes: Vec<FileNote>,
    /// The container that its `run` starts, in place of its scripts.
    docker_run: Option<DockerRun>,
    is_served: bool,
}

/// A request for a number of cards, or for a part of one.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct GpuSpec {
    /// The model in upper case, or `None` for any.
    pub model: Option<String>,
    /// Whether the file asks for AMD's cards, with or without a model.
    pub is_amd: bool,
    /// `SXM` or `PCIE`.
    pub form: Option<String>,
    pub vram_mib: Option<u64>,
    pub count: u32,
    /// The thousandths of one card that would do.
    pub share_millis: Option<u64>,
    pub place: Placement,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Placement {
    pub is_spot: bool,
    pub country: Option<[u8; 2]>,
}

/// A key that cannot be honoured.
#[derive(Debug, Serialize)]
pub struct FileNote {
    pub key: String,
    pub line: usize,
    pub why: &'static str,
    /// Whether ignoring the key would change what the job does, so that the job is refused.
    pub refused: bool,
}

impl FileNote {
    pub fn row(&self) -> (&'static str, String) {
        let head = if self.refused { "refused" } else { "ignored" };
        (head, format!("`{}` on line {}: {}", self.key, self.line, self.why))
    }
}

impl JobFile {
    /// Reads a file's jobs: one, or the steps of a pipeline.
    pub fn load(path: &Path) -> anyhow::Result<Vec<Self>> {
        let read = read_text(path, MAX_BYTES).and_then(|text| Self::parse_all(&text));
        read.with_context(|| format!("cannot read {}", path.display()))
    }

    fn parse_all(text: &str) -> anyhow::Result<Vec<Self>> {
        let mut documents = yaml::parse(text)?;
        let has_header = documents.len() > 1 && skypilot::is_header(&documents[0]);
        let header = has_header.then(|| documents.remove(0));
        ensure!(documents.len() <= MAX_STEPS, "a pipeline has at most {MAX_STEPS} steps");
        let read = |root: &Yaml| {
            let mut file = Self::default();
            let is_akash = |(key, _): &(String, Yaml)| {
                matches!(&**key, "services" | "profiles" | "deployment")
            };
            match root.entries()?.iter().any(is_akash) {
                true if documents.len() > 1 => {
                    return Err(root.fault("an Akash file holds one job"));
                }
                true => akash::read(root, &mut file)?,
                false => skypilot::read(root, &mut file)?,
            }
            ensure!(file.gpus.len() <= MAX_CHOICES, "it names over {MAX_CHOICES} kinds of GPU");
            file.notes.sort_by_key(|note| note.line);
            Ok(file)
        };
        let mut files = documents.iter().map(read).collect::<anyhow::Result<Vec<_>>>()?;
        if let Some(header) = &header {
            skypilot::read_header(header, &mut files[0])?;
            files[0].notes.sort_by_key(|note| note.line);
        }
        Ok(files)
    }

    /// Gives a pool's file, which has no `run`, a command to run.
    pub fn set_run(&mut self, words: &[String]) -> anyhow::Result<()> {
        let run = shlex::try_join(words.iter().map(|it| &**it))?;
        self.command[skypilot::RUN_ARGUMENT].clone_from(&run);
        self.scripts.iter_mut().for_each(|[_, own]| own.clone_from(&run));
        Ok(())
    }

    /// Substitutes the variables wherever the file's own format would. Returns the names that it
    /// cannot do without, and that have no value.
    pub fn fill(
        &mut self,
        env: &mut BTreeMap<String, String>,
        secrets: &mut BTreeMap<String, String>,
    ) -> anyhow::Result<Vec<String>> {
        let all = env.clone().into_iter().chain(secrets.clone()).collect();
        let mut missing = if self.is_served { self.service.fill(&all) } else { Vec::new() };
        if let Some(run) = self.docker_run.take() {
            missing.extend(run.apply(self, env, secrets)?);
        }
        if self.expands_arguments {
            for word in self.command.iter_mut().chain(&mut self.args) {
                if let Some(name) = secrets.keys().find(|it| word.contains(&format!("$({it})"))) {
                    let harm = "would put a secret in the command, where it is stored and shown";
                    bail!("`$({name})` {harm}");
                }
                *word = akash::expand(word, |name| env.get(name));
            }
        }
        self.place_mounts(env).map(|()| missing)
    }

    /// Makes it a file that is served, with other notes than one that is run.
    pub fn serve(&mut self) {
        self.is_served = true;
        if self.scripts.is_some() {
            // Under SkyPilot, a server that `run` leaves in the background goes on serving.
            self.command[skypilot::RUN_ARGUMENT].push_str("\n\n(exit $?) && wait");
        }
        self.notes.retain(|note| note.why != service::ONE_COPY);
        self.notes.append(&mut self.service_notes);
        self.notes.sort_by_key(|note| note.line);
    }

    /// Drops the file's countries if the spec names a place, and its spot choice for a reservation.
    pub fn overrule(&mut self, has_country: bool, is_reserved: bool) {
        for place in self.gpus.iter_mut().map(|gpu| &mut gpu.place).chain([&mut self.place]) {
            place.country.take_if(|_| has_country);
            place.is_spot &= !is_reserved;
        }
        self.notes.retain(|note| !(has_country && note.why == regions::UNKNOWN));
    }

    pub fn places(&self) -> Vec<Placement> {
        let mut all = Vec::from_iter(self.gpus.is_empty().then_some(self.place));
        for place in self.gpus.iter().map(|gpu| gpu.place) {
            all.extend((!all.contains(&place)).then_some(place));
        }
        all
    }

    fn warn(&mut self, node: Option<&Yaml>, why: &'static str) {
        self.note(node, why, false);
    }

    fn refuse(&mut self, node: Option<&Yaml>, why: &'static str) {
        self.note(node, why, true);
    }

    fn note(&mut self, node: Option<&Yaml>, why: &'static str, refused: bool) {
        if let Some(Yaml { key, line, .. }) = node {
            self.notes.push(FileNote { key: key.clone(), line: *line, why, refused });
        }
    }

    fn add_gpu(&mut self, gpu: GpuSpec) {
        if !self.gpus.contains(&gpu) {
            self.gpus.push(gpu);
        }
    }

    fn add_port(&mut self, port: u16, node: &Yaml) -> anyhow::Result<()> {
        if !self.ports.contains(&port) {
            self.ports.push(port);
        }
        let fits = port > 0 && self.ports.len() <= MAX_PORTS;
        ensure!(fits, node.fault(format!("a job has up to {MAX_PORTS} ports, each above 0")));
        Ok(())
    }
}

/// Reads a card's nominal memory, which is a little above what it reports. `24Gi` is therefore read
/// as `24GB`.
fn nominal_mib(text: &str) -> anyhow::Result<u64> {
    Ok(parse_mib(&text.to_ascii_uppercase().replace("GI", "G").replace("MI", "M"))?)
}

fn model_name(text: &str) -> anyhow::Result<String> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || " _-.".contains(c);
    let is_name = !text.is_empty() && text.chars().all(is_plain);
    ensure!(is_name, "`{}` is not a GPU's name", gpumart_protocol::printable(text));
    Ok(text.to_ascii_uppercase())
}

/// Reads `4`, `0.5` or Kubernetes' `500m`.
fn cpu_millis(text: &str) -> anyhow::Result<u64> {
    let (number, scale) = text.strip_suffix('m').map_or((text, 1000.0), |millis| (millis, 1.0));
    let millis = number.trim().parse::<f64>().ok().map(|number| number * scale);
    let millis = millis.filter(|millis| (0.0..1e9).contains(millis));
    Ok(millis.context("write a number of processors, such as 4")?.ceil() as u64)
}

fn count(text: &str) -> anyhow::Result<u32> {
    let count = text.trim().trim_end_matches(".0").parse().ok();
    count.with_context(|| format!("`{}` is not a whole number", gpumart_protocol::printable(text)))
}

/// Whether a path has the extension of a SkyPilot task or an Akash SDL.
pub fn is_job_file(path: &Path) -> bool {
    let ending = path.extension().unwrap_or_default();
    ["yaml", "yml", "sdl"].iter().any(|ours| ending.eq_ignore_ascii_case(ours))
}
