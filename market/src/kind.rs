//! Groups offers into kinds, by their hardware and by how they are sold.

use gpumart_protocol::{Details, Label, Offer};
use serde::Serialize;
use utoipa::ToSchema;

use crate::{Model, name::GpuName, slice_share};

/// How a listing is sold.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs)]
#[derive(strum::Display, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum LeaseType {
    OnDemand,
    Spot,
    Reserved,
}

/// The offer properties by which the index groups listings.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct OfferShape {
    pub(crate) lease_type: LeaseType,
    pub(crate) vram_mib: u64,
    pub(crate) gpu: Label,
    pub(crate) slice: Option<Label>,
    pub(crate) vendor: Label,
    capability: Option<Label>,
    pub(crate) confidential: bool,
}

impl OfferShape {
    /// How a catalogue model would be offered: whole, and as each of its slices.
    pub(crate) fn all_of(model: &Model, lease_type: LeaseType) -> Vec<Self> {
        let shape = |slice, vram_mib| Self {
            lease_type,
            vram_mib,
            gpu: Label::lossy(model.name),
            slice,
            vendor: Label::lossy(&model.vendor.to_string()),
            capability: None,
            confidential: false,
        };
        let slices = model.slices().into_iter();
        let slices = slices.map(|it| shape(Some(Label::lossy(&it.name)), it.vram_mib));
        [shape(None, model.vram_mib)].into_iter().chain(slices).collect()
    }

    pub(crate) fn of(offer: &Offer, lease_type: LeaseType, details: Option<&Details>) -> Self {
        Self {
            lease_type,
            vram_mib: offer.vram_mib,
            gpu: offer.gpu.clone(),
            slice: offer.slice.clone(),
            vendor: offer.vendor.clone(),
            capability: details.and_then(|it| it.compute_capability.clone()),
            confidential: details.is_some_and(|it| it.confidential == Some(true)),
        }
    }
}

/// An [`OfferShape`], with the values that are slow to derive from it.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct OfferKind {
    pub(crate) shape: OfferShape,
    pub(crate) name: GpuName,
    /// From the catalogue's data sheet.
    pub(crate) gflops: Option<u64>,
    pub(crate) memory_gbs: Option<u64>,
    /// As Vast.ai writes it: 860 for 8.6.
    pub(crate) capability: Option<u64>,
}

impl From<OfferShape> for OfferKind {
    fn from(shape: OfferShape) -> Self {
        let (model, slice) = (Model::claimed_by(&shape.gpu), shape.slice.as_ref());
        let reported = shape.capability.as_ref().and_then(|text| text.split_once('.'));
        let reported = reported.and_then(|(a, b)| a.parse().ok().zip(b.parse().ok()));
        let capability: Option<(u8, u8)> =
            reported.or(model.map(|model| model.capability).filter(|it| *it != (0, 0)));
        let mut name = GpuName::held(&shape.gpu);
        // Some models come in several sizes under one name.
        if slice.is_none() && !shape.gpu.to_ascii_lowercase().ends_with("gb") {
            name.add_memory(shape.vram_mib);
        }
        Self {
            name,
            gflops: model.map(|it| slice_share(model, it.gflops, slice)),
            memory_gbs: model.map(|it| slice_share(model, it.memory_gbs, slice)),
            capability: capability.map(|(a, b)| u64::from(a) * 100 + u64::from(b) * 10),
            shape,
        }
    }
}
