//! The models that we can name, score and simulate, from their data sheets. A real card's sizes
//! come from its driver.

use std::sync::LazyLock;

use gpumart_protocol::Label;

use crate::{is_model, name::Name};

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

/// A model of card.
#[derive(Debug)]
pub struct Model {
    /// With its variant.
    pub name: &'static str,
    /// Its memory.
    pub vram_mib: u64,
    /// Dense FP16 tensor throughput, with FP32 accumulation.
    pub gflops: u64,
    /// Its memory's bandwidth, in gigabytes a second.
    pub memory_gbs: u64,
    /// Its compute capability, major and minor.
    pub capability: (u8, u8),
    geometry: &'static [Geometry],
    /// For each row of the geometry: the GB in the profile's name, and its real MiB.
    slices: &'static [(u32, u64)],
}

/// A size of MIG slice.
#[derive(Debug, Clone)]
pub struct SliceModel {
    /// Such as `1g.10gb`.
    pub name: String,
    /// By which NVML is asked about it.
    pub index: u32,
    /// By which NVML places and creates it.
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

const fn plain(
    name: &'static str,
    vram_mib: u64,
    tflops: u64,
    memory_gbs: u64,
    capability: (u8, u8),
) -> Model {
    let gflops = tflops * 1000;
    Model { name, vram_mib, gflops, memory_gbs, capability, geometry: &[], slices: &[] }
}

const fn sevenths(model: Model, slices: &'static [(u32, u64); 6]) -> Model {
    Model { geometry: SEVENTHS, slices, ..model }
}

#[rustfmt::skip]
const MODELS: &[Model] = {
    let h100 = &[(10, 9984), (20, 20096), (20, 20096), (40, 40448), (40, 40448), (80, 81152)];
    let h200 = &[(18, 16384), (35, 33280), (35, 33280), (71, 71450), (71, 71450), (141, 143360)];
    let b200 = &[(23, 20992), (45, 45312), (45, 45312), (90, 91648), (90, 91648), (180, 182784)];
    let a100 = &[(10, 9728), (20, 19968), (20, 19968), (40, 40192), (40, 40192), (80, 80384)];
    let a100_40 = &[(5, 4864), (10, 9856), (10, 9856), (20, 19968), (20, 19968), (40, 40192)];
    let a30 = &[(6, 5952), (12, 11968), (24, 24000)];
    // Of a model's variants, the first is what its bare name simulates.
    &[
        sevenths(plain("H100 SXM 80GB", 81559, 989, 3350, (9, 0)), h100),
        sevenths(plain("H100 PCIe", 81559, 756, 2000, (9, 0)), h100),
        sevenths(plain("H200", 143771, 989, 4800, (9, 0)), h200),
        sevenths(plain("B200", 183359, 2250, 7700, (10, 0)), b200),
        sevenths(plain("A100 SXM 80GB", 81920, 312, 2039, (8, 0)), a100),
        sevenths(plain("A100 PCIe 80GB", 81920, 312, 1935, (8, 0)), a100),
        sevenths(plain("A100 SXM 40GB", 40960, 312, 1555, (8, 0)), a100_40),
        sevenths(plain("A100 PCIe 40GB", 40960, 312, 1555, (8, 0)), a100_40),
        Model { geometry: QUARTERS, slices: a30, ..plain("A30", 24576, 165, 933, (8, 0)) },
        plain("A10", 23028, 125, 600, (8, 6)),
        plain("L40S", 46068, 362, 864, (8, 9)),
        plain("L4", 23034, 121, 300, (8, 9)),
        plain("T4", 15360, 65, 300, (7, 5)),
        plain("RTX 5090", 32607, 209, 1792, (12, 0)),
        plain("RTX 4090", 24564, 165, 1008, (8, 9)),
        plain("RTX 3090", 24576, 71, 936, (8, 6)),
    ]
};

impl Model {
    /// The model that a person means.
    pub fn typed_as(name: &str) -> Option<&'static Self> {
        MODELS.iter().find(|model| is_model(model.name, name.trim()))
    }

    /// Whether this is a model's name, to the letter.
    pub fn is_listed(name: &str) -> bool {
        MODELS.iter().any(|model| model.name == name)
    }

    /// Exactly the model that NVML names, with no variant added or lost.
    pub fn reported_as(name: &str) -> Option<&'static Self> {
        // NVML names the SXM H100 by its memory.
        let name = Name::of(&name.replace("H100 80GB HBM3", "H100 SXM 80GB"));
        Self::named().find(|(own, _)| own.is(&name) && name.is(own)).map(|(_, model)| model)
    }

    fn named() -> impl Iterator<Item = (&'static Name, &'static Self)> + Clone {
        static NAMES: LazyLock<Vec<Name>> =
            LazyLock::new(|| MODELS.iter().map(|model| Name::of(model.name)).collect());
        NAMES.iter().zip(MODELS.iter())
    }

    /// What an offer of this name must live up to: the model itself, or else the least of the
    /// variants whose buyers it would be matched with.
    pub fn claimed_by(name: &str) -> Option<&'static Self> {
        let read = Name::of(name);
        let kin = Self::named().filter(|(own, _)| own.is_kin(&read));
        let variants = kin.clone().filter(|(own, _)| own.is(&read));
        let least = |(_, model): &(&Name, &Self)| (model.gflops, model.memory_gbs);
        let nearest = || variants.min_by_key(least).or(kin.min_by_key(least));
        Self::reported_as(name).or_else(|| nearest().map(|(_, model)| model))
    }

    /// A card's or a slice's part of a figure that goes with its compute.
    pub(crate) fn share(&self, of_card: u64, slice: Option<&Label>) -> u64 {
        let whole = self.geometry.iter().map(|row| row.2).max().unwrap_or(7);
        let parts = slice.map_or(whole, |_| compute_parts(slice).min(whole));
        of_card * u64::from(parts) / u64::from(whole)
    }

    /// The names of all.
    pub fn names() -> String {
        MODELS.iter().map(|model| model.name).collect::<Vec<_>>().join(", ")
    }

    /// Its MIG profiles, smallest first.
    pub fn slices(&self) -> Vec<SliceModel> {
        let slice = |(&(index, id, compute, size, starts), &(gb, vram_mib)): (&Geometry, &_)| {
            let name = format!("{compute}g.{gb}gb");
            SliceModel { name, index, id, vram_mib, compute, size, starts }
        };
        self.geometry.iter().zip(self.slices).map(slice).collect()
    }
}

/// The compute slices that a MIG profile's name claims: 3 for `3g.40gb`, and 1 for a whole card.
pub fn compute_parts(slice: Option<&Label>) -> u32 {
    let digits = slice.and_then(|name| name.split_once(['g', 'G']));
    digits.and_then(|(parts, _)| parts.parse().ok()).unwrap_or(1).clamp(1, 8)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nvmls_names_keep_their_variant() {
        for (reported, ours) in [
            ("NVIDIA H100 80GB HBM3", Some("H100 SXM 80GB")),
            ("NVIDIA A100-SXM4-40GB", Some("A100 SXM 40GB")),
            ("NVIDIA A100 80GB PCIe", Some("A100 PCIe 80GB")),
            ("NVIDIA GeForce RTX 4090", Some("RTX 4090")),
            ("NVIDIA H100 NVL", None),
            ("NVIDIA GeForce RTX 3090 Ti", None),
        ] {
            assert_eq!(Model::reported_as(reported).map(|model| model.name), ours, "{reported}");
        }
    }

    #[test]
    fn no_spelling_of_a_model_escapes_its_data_sheet() {
        for (offered, held_to) in [
            ("H100 SXM 80GB", Some("H100 SXM 80GB")),
            ("h100-sxm5", Some("H100 SXM 80GB")),
            ("H100", Some("H100 PCIe")),
            ("NVIDIA H100 NVL", Some("H100 PCIe")),
            ("rtx4090 48GB", Some("RTX 4090")),
            ("Z9 Ultra", None),
        ] {
            assert_eq!(Model::claimed_by(offered).map(|model| model.name), held_to, "{offered}");
        }
    }
}
