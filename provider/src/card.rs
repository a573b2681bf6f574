//! A GPU, its MIG profiles, and the processors, memory and disk that go with it.

use std::collections::BTreeSet;

use gpumart_market::{Model, SliceModel, Vendor};
use gpumart_protocol::{Details, Label, MIB};
use gpumart_runtime::job::{Hardware, Instance, Span};

use crate::placement::span;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Card {
    /// Its number in `nvidia-smi`.
    pub(crate) index: u32,
    pub(crate) uuid: Label,
    /// The N of its `/dev/nvidiaN` or `/dev/dri/renderDN`.
    pub(crate) minor: Option<u32>,
    pub(crate) vendor: Vendor,
    pub(crate) model: Label,
    pub(crate) vram_mib: u64,
    /// Dense FP16 tensor throughput from its data sheet, if we know the model.
    pub(crate) gflops: Option<u64>,
    /// Empty unless it is in MIG mode, or is itself a slice or a partition.
    pub(crate) profiles: Vec<Profile>,
    pub(crate) details: Details,
    /// The cards that NVLink or Infinity Fabric joins it to.
    pub(crate) links: BTreeSet<Label>,
    /// Whether its owner keeps it off the market at the start. The allocator knows of changes.
    pub(crate) is_kept: bool,
    /// Whether its owner sells it even while something else uses it.
    pub(crate) is_sold_in_use: bool,
}

impl Card {
    /// A whole card with no links or details. A `known` model's name replaces the given one.
    pub(crate) fn new(uuid: &str, name: &str, known: Option<&Model>, vram_mib: u64) -> Self {
        Self {
            index: 0,
            uuid: Label::lossy(uuid),
            minor: None,
            vendor: known.map_or(Vendor::Nvidia, |model| model.vendor),
            model: Label::lossy(known.map_or(name.trim_start_matches("NVIDIA "), |it| it.name)),
            vram_mib,
            gflops: known.map(|model| model.gflops),
            profiles: Vec::new(),
            details: Details::default(),
            links: BTreeSet::new(),
            is_kept: false,
            is_sold_in_use: false,
        }
    }

    /// An AMD card, or with fewer compute dies than its model has, one partition of it.
    pub(crate) fn amd(model: &Model, xccs: Option<u32>) -> Self {
        let partition = xccs.filter(|it| *it < model.compute()).map(|compute| {
            let vram_mib = model.vram_mib * u64::from(compute) / u64::from(model.compute());
            let name = Label::lossy(&format!("{compute}g.{}gb", vram_mib.div_ceil(1024)));
            Profile { name, id: 0, vram_mib, compute, placements: vec![Span::MAX] }
        });
        let profiles = partition.into_iter().collect();
        Self { profiles, ..Self::new(model.name, model.name, Some(model), model.vram_mib) }
    }

    pub(crate) fn has_mig(&self) -> bool {
        self.vendor == Vendor::Nvidia && !self.profiles.is_empty()
    }

    /// The variable that shows a program of the host's own only this card.
    pub(crate) fn visibility(&self) -> (&'static str, String) {
        match self.vendor {
            Vendor::Nvidia => ("CUDA_VISIBLE_DEVICES", self.uuid.to_string()),
            // A card's partitions share its UUID.
            Vendor::Amd => ("ROCR_VISIBLE_DEVICES", self.index.to_string()),
        }
    }

    /// Lists every placement of every profile, each with that profile's compute slices.
    pub(crate) fn places(&self) -> Vec<(Span, u32)> {
        let all = self.profiles.iter();
        all.flat_map(|it| it.placements.iter().map(|span| (*span, it.compute))).collect()
    }

    /// Whether the host's own kernel manages its memory, and so may fill that with the page cache.
    pub(crate) fn shares_memory(&self) -> bool {
        ["GH200", "GB200", "GB300", "GB10"].iter().any(|family| self.model.starts_with(family))
    }

    /// The hardware for a trial run: the whole card, or the given slice of it.
    pub(crate) fn trial_hardware(&self, instance: Option<Instance>) -> Hardware {
        let vram_mib = self.profiles.first().map_or(self.vram_mib, |smallest| smallest.vram_mib);
        Hardware { devices: vec![self.uuid.clone()], vram_mib, instance, ..Hardware::default() }
    }

    /// Whether `name` is this card's index or UUID.
    pub(crate) fn is_named(&self, name: &str) -> bool {
        name.trim().parse() == Ok(self.index) || self.uuid.eq_ignore_ascii_case(name.trim())
    }
}

/// A size of MIG slice.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Profile {
    pub(crate) name: Label,
    /// The driver's id for this profile.
    pub(crate) id: u32,
    pub(crate) vram_mib: u64,
    /// How many of the card's compute slices it has.
    pub(crate) compute: u32,
    /// The positions on the card where such a slice can be made.
    pub(crate) placements: Vec<Span>,
}

impl From<SliceModel> for Profile {
    fn from(SliceModel { name, id, vram_mib, compute, size, starts, .. }: SliceModel) -> Self {
        let placements = starts.iter().map(|start| span(*start, size)).collect();
        Self { name: Label::lossy(&name), id, vram_mib, compute, placements }
    }
}

/// Processors, memory and disk: for a whole host, or for a share of it.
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

    /// Measures this machine, and leaves a quarter of its memory for the host.
    pub(crate) fn measure(disk_mib: u64) -> anyhow::Result<Self> {
        Ok(Self {
            cpu_millis: std::thread::available_parallelism()?.get() as u64 * 1000,
            ram_mib: ram_mib()? * 3 / 4,
            disk_mib,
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
