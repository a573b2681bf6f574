//! Loads the GPU models that can be named, scored and simulated from `cards.csv` and `amd.csv`. A
//! real NVIDIA card's sizes come from its driver instead.

use std::{collections::BTreeMap, sync::LazyLock};

use gpumart_protocol::Label;

use crate::name::{FORMS, GpuName};

/// A MIG profile's index and id in NVML, its compute and memory slices, and its possible starts.
type Geometry = (u32, u32, u32, u32, &'static [u32]);

/// Seven compute slices and eight memory slices, as on the A100 and later.
const SEVENTHS: &[Geometry] = &[
    (0, 19, 1, 1, &[0, 1, 2, 3, 4, 5, 6]),
    (9, 15, 1, 2, &[0, 2, 4, 6]),
    (1, 14, 2, 2, &[0, 2, 4]),
    (2, 9, 3, 4, &[0, 4]),
    (3, 5, 4, 4, &[0]),
    (4, 0, 7, 8, &[0]),
];
const QUARTERS: &[Geometry] =
    &[(0, 14, 1, 1, &[0, 1, 2, 3]), (1, 5, 2, 2, &[0, 2]), (3, 0, 4, 4, &[0])];

/// A maker of cards, as offers and queries name it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs)]
pub enum Vendor {
    Nvidia,
    Amd,
}

impl Vendor {
    /// The maker of the model that an offer names. A model that is not in the catalogue is NVIDIA's.
    pub fn of(gpu: &str) -> Self {
        Model::claimed_by(gpu).map_or(Self::Nvidia, |model| model.vendor)
    }
}

/// A model of card.
#[derive(Debug)]
pub struct Model {
    /// The model's name, including its variant.
    pub name: &'static str,
    /// Its maker.
    pub vendor: Vendor,
    /// Its memory.
    pub vram_mib: u64,
    /// Dense FP16 tensor throughput, with FP32 accumulation.
    pub gflops: u64,
    /// The int8 rate that a genuine card should reach, in billions of operations a second.
    pub int8_gops: u64,
    /// Its memory's bandwidth, in gigabytes a second.
    pub memory_gbs: u64,
    /// Its compute capability, major and minor. An AMD card has (0, 0).
    pub capability: (u8, u8),
    geometry: &'static [Geometry],
    /// For each row of the geometry: the profile's name, and its real MiB.
    slices: Vec<(&'static str, u64)>,
    /// NVML's names for it, with `|` between them.
    reported_as: &'static str,
    /// An AMD card's compute dies, and its PCI device ids with `|` between them.
    amd: Option<(u32, &'static str)>,
}

/// A size of MIG slice.
#[derive(Debug, Clone)]
pub struct SliceModel {
    /// Such as `1g.10gb`.
    pub name: String,
    /// The profile index that NVML's queries take.
    pub index: u32,
    /// The profile id that NVML takes to place and create a slice.
    pub id: u32,
    /// Its memory.
    pub vram_mib: u64,
    /// How many of the card's compute slices it has.
    pub compute: u32,
    /// How many of the card's memory slices it has.
    pub size: u32,
    /// The memory slices at which it can start.
    pub starts: &'static [u32],
}

/// Order matters: a name without a variant simulates the first variant that is listed.
static MODELS: LazyLock<Vec<Model>> = LazyLock::new(|| {
    let rows = |table: &'static str| table.lines().filter(|line| !line.starts_with('#')).skip(1);
    let nvidia = rows(include_str!("catalogue/cards.csv")).map(Model::read);
    let amd = rows(include_str!("catalogue/amd.csv")).map(Model::read_amd);
    nvidia.chain(amd).map(|model| model.expect("a test reads each row")).collect()
});
static BY_NAME: LazyLock<BTreeMap<GpuName, &Model>> = LazyLock::new(|| {
    let names = |it: &'static Model| {
        it.reported_as.split('|').chain([it.name]).map(move |name| (GpuName::parse(name), it))
    };
    MODELS.iter().flat_map(names).collect()
});
/// Each model's name with every variant word that a buyer can ask for, in the order of `MODELS`.
static OFFERED_NAMES: LazyLock<Vec<GpuName>> =
    LazyLock::new(|| MODELS.iter().map(|model| GpuName::held(model.name)).collect());

impl Model {
    fn read(row: &'static str) -> Option<Self> {
        let [name, vram_mib, fp16, int8, memory_gbs, capability, mig, reported_as] =
            Vec::from_iter(row.split(',')).try_into().ok()?;
        let slice = |text: &'static str| {
            text.split_once(':').and_then(|(name, mib)| Some((name, mib.parse().ok()?)))
        };
        let slices: Vec<_> = mig.split_whitespace().map(slice).collect::<Option<_>>()?;
        let (major, minor) = capability.split_once('.')?;
        let gflops = fp16.parse::<u64>().ok()? * 1000;
        Some(Self {
            name,
            vram_mib: vram_mib.parse().ok()?,
            gflops,
            int8_gops: int8.parse().map_or(gflops, |tops: u64| tops * 1000),
            memory_gbs: memory_gbs.parse().ok()?,
            capability: (major.parse().ok()?, minor.parse().ok()?),
            geometry: [SEVENTHS, QUARTERS, &[]].into_iter().find(|it| it.len() == slices.len())?,
            slices,
            reported_as,
            vendor: Vendor::Nvidia,
            amd: None,
        })
    }

    fn read_amd(row: &'static str) -> Option<Self> {
        let [name, vram_mib, fp16, memory_gbs, xccs, pci_ids] =
            Vec::from_iter(row.split(',')).try_into().ok()?;
        let gflops = fp16.parse::<u64>().ok()? * 1000;
        Some(Self {
            name,
            vendor: Vendor::Amd,
            vram_mib: vram_mib.parse().ok()?,
            gflops,
            int8_gops: gflops,
            memory_gbs: memory_gbs.parse().ok()?,
            capability: (0, 0),
            geometry: &[],
            slices: Vec::new(),
            reported_as: name,
            amd: Some((xccs.parse().ok()?, pci_ids)),
        })
    }

    /// Finds an AMD card by its PCI device id, such as `74a1`.
    pub fn with_pci_id(id: &str) -> Option<&'static Self> {
        let has = |ids: &str| ids.split('|').any(|it| it.eq_ignore_ascii_case(id));
        MODELS.iter().find(|model| model.amd.is_some_and(|(_, ids)| has(ids)))
    }

    /// How many compute slices or dies a whole card has.
    pub fn compute(&self) -> u32 {
        whole_compute(Some(self))
    }

    /// The whole catalogue.
    pub fn all() -> &'static [Self] {
        &MODELS
    }

    /// Finds the first model that matches a name as a person typed it.
    pub fn find(name: &str) -> Option<&'static Self> {
        let wanted = GpuName::wanted(name);
        Self::with_names().find(|(own, _)| own.is(&wanted)).map(|(_, model)| model)
    }

    /// Whether this is exactly a catalogue model's name.
    pub fn is_listed(name: &str) -> bool {
        MODELS.iter().any(|model| model.name == name)
    }

    /// Finds the model that NVML reports by this name. The variant must match exactly.
    pub fn reported_as(name: &str) -> Option<&'static Self> {
        Self::named(&GpuName::parse(name))
    }

    pub(crate) fn named(name: &GpuName) -> Option<&'static Self> {
        BY_NAME.get(name).copied()
    }

    fn with_names() -> impl Iterator<Item = (&'static GpuName, &'static Self)> + Clone {
        OFFERED_NAMES.iter().zip(MODELS.iter())
    }

    /// Finds the model whose data sheet an offer of this name is checked against: the exact model,
    /// or else the slowest of the variants that the name could stand for.
    pub fn claimed_by(name: &str) -> Option<&'static Self> {
        let read = GpuName::parse(name);
        let same_model = Self::with_names().filter(|(own, _)| own.is_same_model(&read));
        let variants = same_model.clone().filter(|(own, _)| own.is(&read));
        let least = |(_, model): &(&GpuName, &Self)| (model.gflops, model.memory_gbs);
        let nearest = || variants.min_by_key(least).or(same_model.min_by_key(least));
        Self::named(&read).or_else(|| nearest().map(|(_, model)| model))
    }

    /// Its MIG profiles, smallest first.
    pub fn slices(&self) -> Vec<SliceModel> {
        let mut all = Vec::new();
        for (row, &(name, vram_mib)) in self.geometry.iter().zip(&self.slices) {
            let (index, id, compute, size, starts) = *row;
            all.push(SliceModel { name: name.into(), index, id, vram_mib, compute, size, starts });
        }
        all
    }
}

/// How many compute slices a whole card has. A model with no known MIG profiles counts as seven.
pub(crate) fn whole_compute(model: Option<&Model>) -> u32 {
    let of = |it: &Model| it.geometry.iter().map(|row| row.2).chain(it.amd.map(|it| it.0)).max();
    model.and_then(of).unwrap_or(7)
}

/// Scales a whole card's figure by a slice's share of the card's compute.
pub fn slice_share(model: Option<&Model>, of_card: u64, slice: Option<&Label>) -> u64 {
    let whole = whole_compute(model);
    let parts = slice.map_or(whole, |_| compute_parts(slice).min(whole));
    of_card * u64::from(parts) / u64::from(whole)
}

/// The compute slices that a MIG profile's name claims: 3 for `3g.40gb`, and 1 for a whole card.
pub fn compute_parts(slice: Option<&Label>) -> u32 {
    let digits = slice.and_then(|name| name.split_once(['g', 'G']));
    digits.and_then(|(parts, _)| parts.parse().ok()).unwrap_or(1).clamp(1, 8)
}

impl GpuName {
    /// Parses a name that a buyer asks for. A driver's name for a variant selects that variant.
    pub(crate) fn wanted(text: &str) -> Self {
        let mut name = Self::parse(text);
        let listed = Model::named(&name).filter(|_| !name.variant.is_empty());
        // The kind of memory tells variants apart only in a driver's names.
        name.variant.retain(|word| !word.starts_with("hbm"));
        listed.map_or(name, |model| Self::parse(model.name))
    }

    /// Parses an offered name. A catalogue model also gets its implied form factor and memory size.
    pub(crate) fn held(text: &str) -> Self {
        let name = Self::parse(text);
        let Some(model) = Model::named(&name) else { return name };
        let mut name = Self::parse(model.name);
        if !FORMS.iter().any(|form| name.variant.contains(*form)) {
            let is_module = matches!(model.capability.0, 9 | 10);
            name.variant.insert(if is_module { "sxm" } else { "pcie" }.to_owned());
        }
        name.add_memory(model.vram_mib);
        name
    }
}

/// Whether the GPU named `held` is one that `wanted` asks for, however either is typed.
///
/// `H100` matches every H100 and `H100-SXM` one variant. `RTX 3060` does not match `RTX 3060 Ti`.
pub fn matches_model(held: &str, wanted: &str) -> bool {
    GpuName::held(held).is(&GpuName::wanted(wanted))
}

/// Whether each GPU that `one` asks for is one that `other` asks for.
pub fn is_within(one: &str, other: &str) -> bool {
    GpuName::wanted(one).is(&GpuName::wanted(other))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn nvmls_names_keep_their_variant() {
        for (reported, ours) in [
            ("NVIDIA H100 80GB HBM3", Some("H100 SXM 80GB")),
            ("NVIDIA A100-SXM4-40GB", Some("A100 SXM 40GB")),
            ("NVIDIA A100 80GB PCIe", Some("A100 PCIe 80GB")),
            ("NVIDIA GeForce RTX 4090", Some("RTX 4090")),
            ("NVIDIA H100 NVL", Some("H100 NVL")),
            ("NVIDIA GeForce RTX 3090 Ti", Some("RTX 3090 Ti")),
            ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ] {
            assert_eq!(Model::reported_as(reported).map(|model| model.name), ours, "{reported}");
        }
    }

    #[test]
    fn each_name_in_the_catalogue_is_of_one_card() {
        for model in Model::all() {
            for name in model.reported_as.split('|').chain([model.name]) {
                assert_eq!(Model::reported_as(name).map(|it| it.name), Some(model.name), "{name}");
            }
            assert_eq!(Model::find(model.name).map(|it| it.name), Some(model.name));
        }
    }

    #[test]
    fn no_spelling_of_a_model_escapes_its_data_sheet() {
        for (offered, held_to) in [
            ("H100 SXM 80GB", Some("H100 SXM 80GB")),
            ("h100-sxm5", Some("H100 SXM 80GB")),
            ("H100", Some("H100 PCIe")),
            ("NVIDIA H100 NVL", Some("H100 NVL")),
            ("rtx4090 48GB", Some("RTX 4090")),
            ("Z9 Ultra", None),
        ] {
            assert_eq!(Model::claimed_by(offered).map(|model| model.name), held_to, "{offered}");
        }
    }

    #[test]
    fn each_real_spelling_finds_its_cards_and_no_other() {
        let text = include_str!("catalogue/spellings.csv");
        let mut table = csv::ReaderBuilder::new().comment(Some(b'#')).from_reader(text.as_bytes());
        let rows = Vec::from_iter(table.records().map(Result::unwrap));
        assert!(rows.len() > 200);
        for row in rows {
            let found =
                Model::all().iter().map(|it| it.name).filter(|it| matches_model(it, &row[1]));
            let meant = row[2].split('|').filter(|it| !it.is_empty());
            assert_eq!(BTreeSet::from_iter(found), BTreeSet::from_iter(meant), "{}", &row[1]);
        }
    }

    #[test]
    fn a_name_matches_its_model_and_no_other() {
        for (held, wanted, matches) in [
            ("H100 SXM 80GB", "h100", true),
            ("H100 SXM 80GB", "H100-SXM5", true),
            ("H100 NVL", "H100-SXM", false),
            ("GH200", "H200", false),
            ("A100-SXM4-80GB", "A100-80GB", true),
            ("A100-SXM4-40GB", "A100-80GB", false),
            ("A100-SXM4-40GB", "A10", false),
            ("A100-SXM4-40GB", "A100-40G", true),
            ("A100-SXM4-80GB", "A100-40G", false),
            ("NVIDIA H200", "H200 141GB HBM3e", true),
            ("NVIDIA GB10", "DGX Spark", true),
            ("L40S", "L4", false),
            ("RTX 4090", "NVIDIA GeForce RTX_4090", true),
            ("RTX 4090", "rtx4090", true),
            ("RTX 4090", "4090", true),
            ("RTX 3060 Ti", "3060", false),
            ("NVIDIA GeForce RTX 4090", "rtx 4090", true),
            ("RTX 4090", "RTX_5090", false),
            ("GH200", "H100", false),
            ("Quadro RTX 8000", "rtx8000", true),
            ("RTX 3060 Ti", "RTX 3060", false),
        ] {
            assert_eq!(matches_model(held, wanted), matches, "{wanted} against {held}");
        }
    }
}
