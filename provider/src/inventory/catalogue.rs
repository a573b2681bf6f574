//! The models that we can name, score and simulate. A real card's sizes come from its driver.

use gpumart_market::is_model;
use gpumart_protocol::Label;

use super::{Profile, span};

/// A MIG profile's compute slices, memory slices and possible starts.
type Geometry = (u32, u32, &'static [u32]);

/// Seven compute slices and eight memory slices, as on the A100 and later.
const SEVENTHS: &[Geometry] = &[
    (1, 1, &[0, 1, 2, 3, 4, 5, 6]),
    (1, 2, &[0, 2, 4, 6]),
    (2, 2, &[0, 2, 4]),
    (3, 4, &[0, 4]),
    (4, 4, &[0]),
    (7, 8, &[0]),
];
const QUARTERS: &[Geometry] = &[(1, 1, &[0, 1, 2, 3]), (2, 2, &[0, 2]), (4, 4, &[0])];

#[derive(Debug)]
pub(super) struct Model {
    pub(super) name: &'static str,
    pub(super) vram_mib: u64,
    /// Dense FP16 tensor throughput, with FP32 accumulation.
    pub(super) gflops: u64,
    geometry: &'static [Geometry],
    /// For each row of the geometry: the GB in the profile's name, and its real MiB.
    slices: &'static [(u32, u64)],
}

const fn plain(name: &'static str, vram_mib: u64, tflops: u64) -> Model {
    Model { name, vram_mib, gflops: tflops * 1000, geometry: &[], slices: &[] }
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
        sevenths(plain("H100 SXM 80GB", 81559, 989), h100),
        sevenths(plain("H100 PCIe", 81559, 756), h100),
        sevenths(plain("H200", 143771, 989), h200),
        sevenths(plain("B200", 183359, 2250), b200),
        sevenths(plain("A100 SXM 80GB", 81920, 312), a100),
        sevenths(plain("A100 PCIe 80GB", 81920, 312), a100),
        sevenths(plain("A100 SXM 40GB", 40960, 312), a100_40),
        sevenths(plain("A100 PCIe 40GB", 40960, 312), a100_40),
        Model { geometry: QUARTERS, slices: a30, ..plain("A30", 24576, 165) },
        plain("A10", 23028, 125),
        plain("L40S", 46068, 362),
        plain("L4", 23034, 121),
        plain("T4", 15360, 65),
        plain("RTX 5090", 32607, 209),
        plain("RTX 4090", 24564, 165),
        plain("RTX 3090", 24576, 71),
    ]
};

impl Model {
    pub(super) fn profiles(&self) -> Vec<Profile> {
        let profile = |(&(compute, size, starts), &(gb, vram_mib)): (&Geometry, &(u32, u64))| {
            let placements = starts.iter().map(|start| span(*start, size)).collect();
            Profile {
                name: Label::lossy(&format!("{compute}g.{gb}gb")),
                vram_mib,
                compute,
                placements,
            }
        };
        self.geometry.iter().zip(self.slices).map(profile).collect()
    }
}

/// The model that a person means.
pub(super) fn typed_as(name: &str) -> Option<&'static Model> {
    MODELS.iter().find(|model| is_model(model.name, name.trim()))
}

/// Exactly the model that NVML names, with no variant added or lost.
pub(super) fn reported_as(name: &str) -> Option<&'static Model> {
    // NVML names the SXM H100 by its memory.
    let name = name.replace("H100 80GB HBM3", "H100 SXM 80GB");
    MODELS.iter().find(|model| is_model(model.name, &name) && is_model(&name, model.name))
}

pub(super) fn names() -> String {
    MODELS.iter().map(|model| model.name).collect::<Vec<_>>().join(", ")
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
            assert_eq!(reported_as(reported).map(|model| model.name), ours, "{reported}");
        }
    }
}
