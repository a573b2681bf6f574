//! The cards of the daemon's own host: NVIDIA's, AMD's, or simulated ones.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    str::FromStr,
    sync::Arc,
};

use anyhow::{Context, anyhow, ensure};
use gpumart_market::{Model, Vendor};
use gpumart_protocol::{Evidence, Label, PeerKey, Score, printable};
use gpumart_runtime::{
    RuntimeConfig,
    container::Containers,
    docker::{self, DockerConfig},
    job::{Hardware, MAX_CARDS},
};

use super::{Devices, amd, driver_root, nvml::Driver};
use crate::{
    allocator::{Allocator, Description, HOST_NAME, Software},
    card::{Card, Profile, Resources},
    prices::NodeLabels,
};

/// The CUDA version that a simulated host reports, so that it matches any image.
const SIMULATED_CUDA: &str = "13.2";

/// A host's cards.
#[derive(Debug, Clone)]
pub struct Inventory {
    pub(crate) cards: Vec<Card>,
    pub(crate) evidence: Evidence,
    pub(crate) driver: Option<Label>,
    pub(crate) cuda: Option<Label>,
    /// Why each card that the driver counts is missing from `cards`.
    pub(crate) left_out: Vec<String>,
    pub(crate) nvml: Option<Arc<Driver>>,
    /// Where the driver's files are, if the cards are AMD's.
    pub(crate) amd_root: Option<PathBuf>,
}

/// Some cards of one model, written as `H100` or `H100:8`.
#[derive(Debug, Clone, Copy)]
pub struct SimulatedCards {
    model: &'static Model,
    count: u32,
}

impl FromStr for SimulatedCards {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (name, count) = text.split_once(':').unwrap_or((text, "1"));
        let count = count.trim().parse().ok().filter(|count| (1..=MAX_CARDS).contains(count));
        let count = count.with_context(|| format!("the count after `:` is 1 to {MAX_CARDS}"))?;
        let hint = "name a card such as H100, A100-40GB or RTX4090";
        let unknown = || format!("cannot simulate `{}`: {hint}", printable(name));
        let model = Model::find(name).with_context(unknown)?;
        Ok(Self { model, count })
    }
}

impl Inventory {
    /// The cards that NVML reports or, if there are none, AMD's.
    pub fn of_this_host() -> anyhow::Result<Self> {
        let hint = |error| anyhow!("{error}\n  with no GPU, try --simulate H100 on a devnet");
        let nvidia = Driver::load().map_err(hint).and_then(Self::detect);
        nvidia.or_else(|error| Self::of_amd().ok_or(error))
    }

    /// `None` if the host has no AMD card.
    pub(crate) fn of_amd() -> Option<Self> {
        let root = driver_root();
        let (mut cards, left_out) = amd::topology::detect(&root);
        if cards.is_empty() {
            return None;
        }
        cards.truncate(MAX_CARDS as usize);
        let version = std::fs::read_to_string(root.join("sys/module/amdgpu/version"));
        let driver = version.ok().and_then(|it| it.trim().parse().ok());
        let (evidence, amd_root) = (Evidence::Reported, Some(root));
        Some(Self { cards, evidence, driver, cuda: None, left_out, nvml: None, amd_root })
    }

    /// Fails if containers could not open the host's AMD cards.
    pub(crate) fn check_amd_nodes(&self) -> anyhow::Result<()> {
        let files = self.amd_root.as_ref().map(|root| amd::device_files(root, self.cards.iter()));
        amd::check_modes(&files.unwrap_or_default())
    }

    pub(crate) fn detect(nvml: Driver) -> anyhow::Result<Self> {
        let [driver, cuda] = nvml.versions();
        let (nvml, cards, left_out) = nvml.detect()?;
        let nvml = Some(Arc::new(nvml));
        Ok(Self {
            cards,
            evidence: Evidence::Reported,
            driver,
            cuda,
            left_out,
            nvml,
            amd_root: None,
        })
    }

    /// Keeps cards off the market, each by its index or its UUID.
    pub fn keep(mut self, names: &[String]) -> anyhow::Result<Self> {
        for name in names {
            self.card_to("keep", name)?.is_kept = true;
        }
        let is_any_sold = self.cards.iter().any(|card| !card.is_kept);
        ensure!(is_any_sold, "every card is kept, and none is left to sell");
        Ok(self)
    }

    /// Keeps every card that is in MIG mode off the market, so that no slice is made.
    #[must_use]
    pub fn keep_sliced(mut self) -> Self {
        self.cards.iter_mut().for_each(|card| card.is_kept |= !card.profiles.is_empty());
        self
    }

    /// Sells cards even while other programs use them, each by its index or its UUID.
    pub fn sell_in_use(mut self, names: &[String]) -> anyhow::Result<Self> {
        for name in names {
            self.card_to("sell", name)?.is_sold_in_use = true;
        }
        Ok(self)
    }

    pub(crate) fn kept(&self) -> BTreeSet<Label> {
        self.cards.iter().filter(|card| card.is_kept).map(|card| card.uuid.clone()).collect()
    }

    fn card_to(&mut self, verb: &str, name: &str) -> anyhow::Result<&mut Card> {
        let unknown =
            || format!("cannot {verb} `{}`: no card has that index or UUID", printable(name));
        self.cards.iter_mut().find(|card| card.is_named(name)).with_context(unknown)
    }

    /// Describes what the cards have in common. They share the host's `resources` equally.
    pub(crate) fn describe<'a>(
        &self,
        provider: PeerKey,
        declared: &'a [Score],
        resources: Resources,
    ) -> Description<'a> {
        let host = Label::lossy(HOST_NAME);
        // Each of an AMD card's partitions is listed, and counts as its part of one.
        let amd = self.cards.iter().filter(|card| card.vendor == Vendor::Amd);
        let compute = amd.filter_map(|it| Some(Model::claimed_by(&it.model)?.compute())).max();
        let compute = compute.unwrap_or(1);
        let parts = |card: &Card| {
            card.profiles.first().filter(|_| !card.has_mig()).map_or(compute, |it| it.compute)
        };
        let all = self.cards.iter().map(parts).sum::<u32>();
        let resources = resources.share(compute.into(), all.into());
        Description { provider, host, declared, evidence: self.evidence, resources, compute }
    }

    pub(crate) fn allocator(&self, description: &Description<'_>) -> Allocator {
        let software = Software { driver: self.driver.clone(), cuda: self.cuda.clone() };
        let mut allocator = Allocator::default();
        allocator.pools.put_host(description, &self.cards, software, NodeLabels::new());
        allocator.pools.kept = self.kept();
        allocator.selling.lacks_wasm_cuda = self.cards.iter().any(|it| it.vendor == Vendor::Amd);
        allocator
    }

    /// Builds the settings for this host's workers. `folder` is the provider's folder.
    pub(crate) fn runtime_config(&self, worker: PathBuf, folder: &Path) -> RuntimeConfig {
        let whole = self.cards.iter().filter(|it| self.nvml.is_some() && it.profiles.is_empty());
        let cards = whole.map(|card| (card.uuid.clone(), card.minor)).collect();
        let driver_root = self.nvml.as_ref().map_or("/".into(), |driver| driver.root.clone());
        let modules = folder.join("modules");
        RuntimeConfig { worker, modules, cards, driver_root, ..Default::default() }
    }

    /// Starts a container on the whole cards and on a slice, as a lease would.
    pub(crate) async fn try_containers(
        &self,
        devices: Arc<dyn Devices>,
        chosen: Containers,
        folder: &Path,
    ) -> anyhow::Result<DockerConfig> {
        // A host that has taken all its cards back may sell one again.
        let are_all_kept = self.cards.iter().all(|card| card.is_kept);
        let sold = self.cards.iter().filter(|card| !card.is_kept || are_all_kept);
        let whole = sold.filter(|card| self.nvml.is_none() || card.profiles.is_empty());
        let whole = Vec::from_iter(whole.map(|card| card.uuid.clone()));
        self.check_amd_nodes().map_err(|why| anyhow!("{why:#}: {}", amd::OPEN_THE_NODES))?;
        let files = devices.device_files(&whole);
        let slice = tokio::task::spawn_blocking(|| devices.trial_slice()).await?;
        // A card that cannot make a slice is held back, and the whole ones are still sold.
        let slice = slice.or_else(|why| if whole.is_empty() { Err(why) } else { Ok(None) })?;
        let base = Hardware { cpu_millis: 1000, files, ..Hardware::default() };
        let trial = |devices, instance| Hardware { devices, instance, ..base.clone() };
        let mut trials = Vec::from_iter((!whole.is_empty()).then(|| trial(whole, None)));
        let instances = slice.iter().map(|it| &it.instance);
        trials.extend(instances.map(|it| trial(vec![it.uuid.clone()], Some(it.clone()))));
        docker::prepare(chosen, &trials, folder).await
    }

    /// Makes simulated cards, in MIG mode if `mig` is set.
    pub fn simulated(groups: &[SimulatedCards], mig: bool) -> anyhow::Result<Self> {
        let mut cards = Vec::new();
        for &SimulatedCards { model, count } in groups {
            let profiles: Vec<_> =
                model.slices().into_iter().filter(|_| mig).map(Profile::from).collect();
            ensure!(!mig || !profiles.is_empty(), "the {} has no MIG mode", model.name);
            for _ in 0..count {
                let (index, profiles) = (cards.len() as u32, profiles.clone());
                let uuid = format!("GPU-simulated-{index}");
                let card = Card::new(&uuid, model.name, Some(model), model.vram_mib);
                cards.push(Card { index, profiles, ..card });
            }
        }
        ensure!(cards.len() <= MAX_CARDS as usize, "a host has at most {MAX_CARDS} cards");
        let are_nvidias = |is| cards.iter().all(|card| (card.vendor == Vendor::Nvidia) == is);
        ensure!(are_nvidias(true) || are_nvidias(false), "a host sells the cards of one maker");
        let (driver, left_out, nvml, amd_root) = Default::default();
        let cuda = are_nvidias(true).then(|| Label::lossy(SIMULATED_CUDA));
        Ok(Self { cards, evidence: Evidence::Simulated, driver, cuda, left_out, nvml, amd_root })
    }
}
