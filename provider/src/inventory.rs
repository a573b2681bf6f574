//! What a host has: its cards, and the processors, memory and disk that go with them.

mod catalogue;
mod nvml;

use std::{path::Path, str::FromStr};

use anyhow::{Context, ensure};
use gpumart_protocol::{Evidence, Label, MIB, printable};

use self::catalogue::Model;

/// The most cards of one host.
const MAX_CARDS: u32 = 64;

/// A GPU.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Card {
    pub(crate) uuid: Label,
    /// The N of its `/dev/nvidiaN`.
    pub(crate) minor: Option<u32>,
    pub(crate) model: Label,
    pub(crate) vram_mib: u64,
    /// Dense FP16 tensor throughput from its data sheet, if we know the model.
    pub(crate) gflops: Option<u64>,
    /// Empty unless it is in MIG mode.
    pub(crate) profiles: Vec<Profile>,
}

/// A size of MIG slice.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Profile {
    pub(crate) name: Label,
    pub(crate) vram_mib: u64,
    /// How many of the card's compute slices it has.
    pub(crate) compute: u32,
    /// Each place where it can go.
    pub(crate) placements: Vec<Span>,
}

/// A set of a card's memory slices, a bit for each. Slices whose spans are apart can coexist.
pub(crate) type Span = u8;

fn span(start: u32, size: u32) -> Span {
    (start..start.saturating_add(size).min(Span::BITS)).fold(0, |span, bit| span | 1 << bit)
}

/// A host's cards.
#[derive(Debug, Clone)]
pub struct Inventory {
    pub(crate) cards: Vec<Card>,
    pub(crate) evidence: Evidence,
    pub(crate) driver: Option<Label>,
    pub(crate) cuda: Option<Label>,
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
        let model = catalogue::typed_as(name).with_context(|| {
            format!("cannot simulate `{}`; the models are {}", printable(name), catalogue::names())
        })?;
        Ok(Self { model, count })
    }
}

impl Inventory {
    /// The cards that NVML reports.
    pub fn from_nvml() -> anyhow::Result<Self> {
        nvml::read()
    }

    /// Cards that do not exist, in MIG mode if `mig`.
    pub fn simulated(groups: &[SimulatedCards], mig: bool) -> anyhow::Result<Self> {
        let mut cards = Vec::new();
        for SimulatedCards { model, count } in groups {
            let profiles = if mig { model.profiles() } else { Vec::new() };
            ensure!(!mig || !profiles.is_empty(), "the {} has no MIG mode", model.name);
            for _ in 0..*count {
                cards.push(Card {
                    uuid: Label::lossy(&format!("GPU-simulated-{}", cards.len())),
                    minor: None,
                    model: Label::lossy(model.name),
                    vram_mib: model.vram_mib,
                    gflops: Some(model.gflops),
                    profiles: profiles.clone(),
                });
            }
        }
        ensure!(cards.len() <= MAX_CARDS as usize, "a host has at most {MAX_CARDS} cards");
        Ok(Self { cards, evidence: Evidence::Simulated, driver: None, cuda: None })
    }
}

/// What the host's leases may use between them.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Resources {
    pub(crate) cpu_millis: u64,
    pub(crate) ram_mib: u64,
    pub(crate) disk_mib: u64,
}

impl Resources {
    /// A quarter of the memory stays with the host. So does half of the free disk, which also
    /// holds the files of ended leases.
    pub(crate) fn measure(folder: &Path) -> anyhow::Result<Self> {
        #[allow(unsafe_code)]
        // SAFETY: `sysconf` takes a number and returns one.
        let [pages, page_bytes] =
            [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
        let ram_bytes = u64::try_from(pages)? * u64::try_from(page_bytes)?;
        Ok(Self {
            cpu_millis: std::thread::available_parallelism()?.get() as u64 * 1000,
            ram_mib: ram_bytes / MIB * 3 / 4,
            disk_mib: free_disk_mib(folder)? / 2,
        })
    }
}

pub(crate) fn free_disk_mib(folder: &Path) -> std::io::Result<u64> {
    let disk = rustix::fs::statvfs(folder)?;
    Ok(disk.f_bavail.saturating_mul(disk.f_frsize) / MIB)
}
