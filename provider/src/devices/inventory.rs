//! What a host has: its cards, and the processors, memory and disk that go with them.

use std::{collections::BTreeSet, str::FromStr, sync::Arc};

use anyhow::{Context, anyhow, ensure};
use gpumart_market::{Model, SliceModel};
use gpumart_protocol::{Details, Evidence, Label, MIB, printable};

use crate::{
    disk::Disk,
    nvml::Driver,
    placement::{Span, span},
};

/// The most cards of one host.
pub(crate) const MAX_CARDS: u32 = 64;
/// What a simulated host says of its driver, so that it is matched with any image.
const SIMULATED_CUDA: &str = "13.2";

/// A GPU.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Card {
    /// As `nvidia-smi` numbers it.
    pub(crate) index: u32,
    pub(crate) uuid: Label,
    /// The N of its `/dev/nvidiaN`.
    pub(crate) minor: Option<u32>,
    pub(crate) model: Label,
    pub(crate) vram_mib: u64,
    /// Dense FP16 tensor throughput from its data sheet, if we know the model.
    pub(crate) gflops: Option<u64>,
    /// Empty unless it is in MIG mode.
    pub(crate) profiles: Vec<Profile>,
    pub(crate) details: Details,
    /// The cards that NVLink joins it to.
    pub(crate) links: BTreeSet<Label>,
    /// Whether its owner keeps it off the market.
    pub(crate) is_kept: bool,
    /// Whether its owner sells it even while something else uses it.
    pub(crate) is_sold_in_use: bool,
}

impl Card {
    /// Each place of each of its profiles, with that profile's compute slices.
    pub(crate) fn places(&self) -> Vec<(Span, u32)> {
        let places =
            self.profiles.iter().map(|it| it.placements.iter().map(|span| (*span, it.compute)));
        places.flatten().collect()
    }

    /// Whether the host's own kernel manages its memory, and so may fill that with the page cache.
    pub(crate) fn shares_memory(&self) -> bool {
        ["GH200", "GB200", "GB300", "GB10"].iter().any(|family| self.model.starts_with(family))
    }

    /// Whether a person means it by this index or UUID.
    pub(crate) fn is_named(&self, name: &str) -> bool {
        name.trim().parse() == Ok(self.index) || self.uuid.eq_ignore_ascii_case(name.trim())
    }
}

/// A size of MIG slice.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Profile {
    pub(crate) name: Label,
    /// The driver's.
    pub(crate) id: u32,
    pub(crate) vram_mib: u64,
    /// How many of the card's compute slices it has.
    pub(crate) compute: u32,
    /// Each place where it can go.
    pub(crate) placements: Vec<Span>,
}

impl From<SliceModel> for Profile {
    fn from(SliceModel { name, id, vram_mib, compute, size, starts, .. }: SliceModel) -> Self {
        let placements = starts.iter().map(|start| span(*start, size)).collect();
        Self { name: Label::lossy(&name), id, vram_mib, compute, placements }
    }
}

/// A host's cards.
#[derive(Debug, Clone)]
pub struct Inventory {
    pub(crate) cards: Vec<Card>,
    pub(crate) evidence: Evidence,
    pub(crate) driver: Option<Label>,
    pub(crate) cuda: Option<Label>,
    /// Why any card that the driver counts is not among them.
    pub(crate) left_out: Vec<String>,
    pub(crate) nvml: Option<Arc<Driver>>,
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
        let model = Model::typed_as(name).with_context(|| {
            format!(
                "cannot simulate `{}`: name a card such as H100, A100-40GB or RTX4090",
                printable(name)
            )
        })?;
        Ok(Self { model, count })
    }
}

impl Inventory {
    /// The cards that NVML reports.
    pub fn from_nvml() -> anyhow::Result<Self> {
        let hint = |error| anyhow!("{error}\n  with no GPU, try --simulate H100 on a devnet");
        Driver::load().map_err(hint)?.inventory()
    }

    /// Keeps cards off the market, each by its index or its UUID.
    pub fn keep(mut self, names: &[String]) -> anyhow::Result<Self> {
        for name in names {
            self.card_to("keep", name)?.is_kept = true;
        }
        ensure!(
            self.cards.iter().any(|card| !card.is_kept),
            "every card is kept, and none is left to sell"
        );
        Ok(self)
    }

    /// Keeps each card that is in MIG mode, so that no slice is made.
    #[must_use]
    pub fn keep_sliced(mut self) -> Self {
        self.cards.iter_mut().for_each(|card| card.is_kept |= !card.profiles.is_empty());
        self
    }

    /// Sells cards whatever else is using them, each by its index or its UUID.
    pub fn sell_in_use(mut self, names: &[String]) -> anyhow::Result<Self> {
        for name in names {
            self.card_to("sell", name)?.is_sold_in_use = true;
        }
        Ok(self)
    }

    fn card_to(&mut self, verb: &str, name: &str) -> anyhow::Result<&mut Card> {
        let card = self.cards.iter_mut().find(|card| card.is_named(name));
        card.with_context(|| {
            format!("cannot {verb} `{}`: no card has that index or UUID", printable(name))
        })
    }

    /// Cards that do not exist, in MIG mode if `mig`.
    pub fn simulated(groups: &[SimulatedCards], mig: bool) -> anyhow::Result<Self> {
        let mut cards = Vec::new();
        for SimulatedCards { model, count } in groups {
            let profiles: Vec<_> =
                model.slices().into_iter().filter(|_| mig).map(Profile::from).collect();
            ensure!(!mig || !profiles.is_empty(), "the {} has no MIG mode", model.name);
            for _ in 0..*count {
                cards.push(Card {
                    index: cards.len() as u32,
                    uuid: Label::lossy(&format!("GPU-simulated-{}", cards.len())),
                    minor: None,
                    model: Label::lossy(model.name),
                    vram_mib: model.vram_mib,
                    gflops: Some(model.gflops),
                    profiles: profiles.clone(),
                    details: Details::default(),
                    links: BTreeSet::new(),
                    is_kept: false,
                    is_sold_in_use: false,
                });
            }
        }
        ensure!(cards.len() <= MAX_CARDS as usize, "a host has at most {MAX_CARDS} cards");
        let ((driver, left_out, nvml), cuda) =
            (Default::default(), Some(Label::lossy(SIMULATED_CUDA)));
        Ok(Self { cards, evidence: Evidence::Simulated, driver, cuda, left_out, nvml })
    }
}

/// What the host's leases may use between them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Resources {
    pub(crate) cpu_millis: u64,
    pub(crate) ram_mib: u64,
    pub(crate) disk_mib: u64,
}

impl Resources {
    pub(crate) fn share(self, parts: u64, whole: u64) -> Self {
        let [cpu_millis, ram_mib, disk_mib] = [self.cpu_millis, self.ram_mib, self.disk_mib]
            .map(|all| all.saturating_mul(parts) / whole.max(1));
        Self { cpu_millis, ram_mib, disk_mib }
    }

    /// A quarter of the memory stays with the host.
    pub(crate) fn measure(disk: &Disk) -> anyhow::Result<Self> {
        Ok(Self {
            cpu_millis: std::thread::available_parallelism()?.get() as u64 * 1000,
            ram_mib: ram_mib()? * 3 / 4,
            disk_mib: disk.balance().sold_mib(),
        })
    }
}

pub(crate) fn ram_mib() -> anyhow::Result<u64> {
    #[allow(unsafe_code)]
    // SAFETY: `sysconf` takes a number and returns one.
    let [pages, page_bytes] =
        [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
    Ok(u64::try_from(pages)? * u64::try_from(page_bytes)? / MIB)
}
