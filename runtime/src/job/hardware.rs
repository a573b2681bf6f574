//! Which devices of its host a lease has.

use std::path::PathBuf;

use gpumart_protocol::{Label, PeerKey};
use serde::{Deserialize, Serialize};

/// A bitmask of a card's memory slices. MIG slices with disjoint spans can coexist.
pub type Span = u8;

/// A card, or a part of one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    /// The card's UUID.
    pub card: Label,
    /// The memory slices that it covers.
    pub span: Span,
}

impl Place {
    /// Whether the two share any memory slice.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.span & other.span != 0 && self.card == other.card
    }

    /// The device's name in a lease's terms.
    pub fn device(&self, is_slice: bool) -> Label {
        let at = if is_slice { format!("@{}", self.span.trailing_zeros()) } else { String::new() };
        Label::lossy(&format!("{}{at}", self.card))
    }
}

/// A MIG instance, as a job sees it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Instance {
    /// The UUID by which CUDA knows it.
    pub uuid: Label,
    /// The device files that give access to it.
    pub nodes: Vec<DeviceFile>,
}

/// A device file.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceFile {
    /// Where a job finds it.
    pub path: PathBuf,
    /// Its path on the host.
    pub on_host: PathBuf,
}

/// A lease's share of its host.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Hardware {
    /// Its devices, as the terms name them.
    pub devices: Vec<Label>,
    /// How many of them each of its pods has.
    pub per_node: Option<usize>,
    /// The memory of each device.
    pub vram_mib: u64,
    /// Its CPU share, in thousandths of a processor.
    pub cpu_millis: u32,
    /// The provider that owns the hardware.
    pub provider: Option<PeerKey>,
    /// The place and the profile, if it is a slice.
    pub slice: Option<(Place, Label)>,
    /// The slice's MIG instance, if the card is real.
    pub instance: Option<Instance>,
    /// The device files of AMD cards. NVIDIA's come from its toolkit.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<DeviceFile>,
}

impl Hardware {
    pub(crate) fn is_simulated(&self) -> bool {
        self.devices.iter().any(|device| device.starts_with("GPU-simulated"))
    }

    pub(crate) fn cuda_devices(&self) -> Vec<Label> {
        self.instance.as_ref().map_or_else(|| self.devices.clone(), |it| vec![it.uuid.clone()])
    }
}

/// Joins device names with commas, for an environment variable.
pub fn device_list(devices: &[Label]) -> String {
    devices.iter().map(|device| &**device).collect::<Vec<_>>().join(",")
}

/// The most cards of one host.
pub const MAX_CARDS: u32 = 64;
