//! Which devices of its host a lease has.

use std::path::PathBuf;

use gpumart_protocol::{Label, PeerKey};
use serde::{Deserialize, Serialize};

/// A set of a card's memory slices, a bit for each. Slices whose spans are apart can coexist.
pub type Span = u8;

/// A card, or a part of one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    /// Its UUID.
    pub card: Label,
    /// The part.
    pub span: Span,
}

impl Place {
    pub fn overlaps(&self, other: &Self) -> bool {
        self.span & other.span != 0 && self.card == other.card
    }

    /// As the terms name it.
    pub fn device(&self, is_slice: bool) -> Label {
        let at = if is_slice { format!("@{}", self.span.trailing_zeros()) } else { String::new() };
        Label::lossy(&format!("{}{at}", self.card))
    }
}

/// A slice, as a job is given it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Instance {
    /// By which CUDA knows it.
    pub uuid: Label,
    pub nodes: Vec<DeviceFile>,
}

/// A device file.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceFile {
    /// Where a job finds it.
    pub path: PathBuf,
    pub on_host: PathBuf,
}

/// What a lease has of its host.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Hardware {
    /// As the terms name them.
    pub devices: Vec<Label>,
    /// How many of them each of its pods has.
    pub per_node: Option<usize>,
    /// Of each.
    pub vram_mib: u64,
    pub cpu_millis: u32,
    /// Whose it is.
    pub provider: Option<PeerKey>,
    /// The place and the profile, if it is a slice.
    pub slice: Option<(Place, Label)>,
    /// What was made there, on a real card.
    pub instance: Option<Instance>,
}

impl Hardware {
    pub(crate) fn is_simulated(&self) -> bool {
        self.devices.iter().any(|device| device.starts_with("GPU-simulated"))
    }

    /// The devices' UUIDs, as CUDA knows them.
    pub(crate) fn cuda_devices(&self) -> Vec<Label> {
        self.instance.as_ref().map_or_else(|| self.devices.clone(), |it| vec![it.uuid.clone()])
    }
}

/// Devices as a variable lists them.
pub fn device_list(devices: &[Label]) -> String {
    devices.iter().map(|device| &**device).collect::<Vec<_>>().join(",")
}

/// The most cards of one host.
pub const MAX_CARDS: u32 = 64;
