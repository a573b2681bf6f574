//! Reads job files: SkyPilot's task YAML, which is the main format, and Akash's SDL.
//!
//! Each key is honoured, or is reported in a [`FileNote`], or is unknown and so an error.

mod akash;
mod mounts;
mod regions;
mod script;
mod skypilot;
#[cfg(test)]
mod tests;
mod yaml;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use gpumart_net::read_text;
use gpumart_protocol::{Image, Label, Login, Usdc, WorkPath, parse_mib};
use serde::Serialize;

pub(crate) use self::mounts::{MOUNTS, SKY_WORKDIR};
use self::yaml::Yaml;

const MAX_BYTES: u64 = 1 << 20;
/// Each choice of GPU costs one query to the nodes.
const MAX_CHOICES: usize = 32;
const MAX_PORTS: usize = 64;

/// Variables by name. One with no value must be given one on the command line.
pub(crate) type Variables = BTreeMap<String, Option<String>>;

#[derive(Debug, Default)]
pub(crate) struct JobFile {
    pub(crate) name: Option<Label>,
    /// Alternative GPUs. If there are none, any one card will do.
    pub(crate) gpus: Vec<GpuSpec>,
    /// Whether the first alternative on offer is preferred to the cheapest.
    pub(crate) ordered: bool,
    pub(crate) nodes: Option<u32>,
    pub(crate) image: Option<Image>,
    pub(crate) command: Vec<String>,
    pub(crate) args: Vec<String>,
    /// SkyPilot's `setup` and `run`, which the command wraps.
    pub(crate) scripts: Option<[String; 2]>,
    pub(crate) cwd: Option<String>,
    pub(crate) env: Variables,
    pub(crate) secrets: Variables,
    pub(crate) login: Option<Login>,
    pub(crate) workdir: Option<PathBuf>,
    /// SkyPilot's `file_mounts` as written: each source, and its path in the container.
    file_mounts: Vec<(PathBuf, String)>,
    /// The `file_mounts` that the host is to mount. [`Self::fill`] sets this.
    pub(crate) mounted: BTreeMap<String, WorkPath>,
    pub(crate) work_mount: Option<String>,
    /// Whether `$(NAME)` in the command is a variable, as for Kubernetes.
    expands_arguments: bool,
    /// The placement of a job that names no GPUs.
    place: Placement,
    /// Extra uploads, each with its path in the work folder.
    pub(crate) mounts: Vec<(PathBuf, WorkPath)>,
    /// This and the next two are minimums for each host.
    pub(crate) cpu_millis: Option<u64>,
    pub(crate) memory_mib: Option<u64>,
    pub(crate) disk_mib: Option<u64>,
    /// The maximum hourly price of the whole lease.
    pub(crate) max_hourly: Option<Usdc>,
    pub(crate) ports: Vec<u16>,
    pub(crate) labels: BTreeMap<Label, Label>,
    pub(crate) notes: Vec<FileNote>,
}

/// A request for a number of whole cards.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct GpuSpec {
    /// The model in upper case, or `None` for any.
    pub(crate) model: Option<String>,
    /// `SXM` or `PCIE`.
    pub(crate) form: Option<String>,
    pub(crate) vram_mib: Option<u64>,
    pub(crate) count: u32,
    pub(crate) place: Placement,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Placement {
    pub(crate) is_spot: bool,
    pub(crate) country: Option<[u8; 2]>,
}

/// A key that cannot be honoured.
#[derive(Debug, Serialize)]
pub(crate) struct FileNote {
    pub(crate) key: String,
    pub(crate) line: usize,
    pub(crate) why: &'static str,
    /// Whether ignoring the key would change what the job does, so that the job is refused.
    pub(crate) refused: bool,
}

impl FileNote {
    pub(crate) fn row(&self) -> (&'static str, String) {
        let head = if self.refused { "refused" } else { "ignored" };
        (head, format!("`{}` on line {}: {}", self.key, self.line, self.why))
    }
}

impl JobFile {
    pub(crate) fn load(path: &Path) -> anyhow::Result<Self> {
        let read = read_text(path, MAX_BYTES).and_then(|text| Self::parse(&text));
        read.with_context(|| format!("cannot read {}", path.display()))
    }

    fn parse(text: &str) -> anyhow::Result<Self> {
        let (root, mut file) = (yaml::parse(text)?, Self::default());
        let is_akash =
            |(key, _): &(String, Yaml)| matches!(&**key, "services" | "profiles" | "deployment");
        match root.entries()?.iter().any(is_akash) {
            true => akash::read(&root, &mut file)?,
            false => skypilot::read(&root, &mut file)?,
        }
        ensure!(file.gpus.len() <= MAX_CHOICES, "it names over {MAX_CHOICES} kinds of GPU");
        file.notes.sort_by_key(|note| note.line);
        Ok(file)
    }

    /// Substitutes the variables wherever the file's own format would.
    pub(crate) fn fill(
        &mut self,
        env: &BTreeMap<String, String>,
        secrets: &BTreeMap<String, String>,
    ) -> anyhow::Result<()> {
        if self.expands_arguments {
            for word in self.command.iter_mut().chain(&mut self.args) {
                if let Some(name) = secrets.keys().find(|it| word.contains(&format!("$({it})"))) {
                    let harm = "would put a secret in the command, where it is stored and shown";
                    bail!("`$({name})` {harm}");
                }
                *word = akash::expand(word, |name| env.get(name));
            }
        }
        self.place_mounts(env)
    }

    /// Drops the file's countries if the spec names a place, and its spot choice for a reservation.
    pub(crate) fn overrule(&mut self, has_country: bool, is_reserved: bool) {
        for place in self.gpus.iter_mut().map(|gpu| &mut gpu.place).chain([&mut self.place]) {
            place.country.take_if(|_| has_country);
            place.is_spot &= !is_reserved;
        }
        self.notes.retain(|note| !(has_country && note.why == regions::UNKNOWN));
    }

    pub(crate) fn places(&self) -> Vec<Placement> {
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
