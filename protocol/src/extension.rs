//! Defines extensions, which add data to a frozen message. Tags are unique across message kinds.

use std::marker::PhantomData;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use utoipa::ToSchema;

use crate::{Announcement, Label, Message, OfferId, Receipt, codec};

/// A tagged addition to a message, which a peer that does not know the tag can skip.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extension {
    /// What the value means.
    pub tag: u16,
    /// Whether a peer that does not know the tag must refuse the message.
    pub critical: bool,
    /// The value.
    pub value: Vec<u8>,
}

/// The value of an extension that this gpumart knows. None is critical.
pub trait Addition: Serialize + DeserializeOwned {
    /// The kind of message that carries it.
    type Of: Message;
    /// Its tag.
    const TAG: u16;
}

/// The extensions with which a message is to be signed.
#[derive(Debug)]
pub struct Additions<T>(pub(crate) Vec<Extension>, PhantomData<T>);

impl<T> Default for Additions<T> {
    fn default() -> Self {
        Self(Vec::new(), PhantomData)
    }
}

impl<T> Additions<T> {
    /// Adds an extension, if it is `Some`.
    #[must_use]
    pub fn and<A: Addition<Of = T>>(mut self, addition: Option<&A>) -> Self {
        self.0.extend(addition.map(Extension::of));
        self
    }
}

impl Extension {
    pub(crate) fn of<A: Addition>(addition: &A) -> Self {
        Self { tag: A::TAG, critical: false, value: codec::encode(addition) }
    }

    /// Decodes an extension. A malformed one counts as absent, as on a peer that does not know it.
    pub(crate) fn find<A: Addition>(all: &[Self]) -> Option<A> {
        codec::decode(&all.iter().find(|extension| extension.tag == A::TAG)?.value).ok()
    }
}

/// The share of a job's time in which its devices were busy, in percent, as the provider reports.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct MeanUtilization(pub u8);

impl Addition for MeanUtilization {
    type Of = Receipt;
    const TAG: u16 = 1;
}

/// Further details of the cards in each of a host's offers.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OfferDetails(pub Vec<(OfferId, Details)>);

impl Addition for OfferDetails {
    type Of = Announcement;
    const TAG: u16 = 2;
}

/// A card's details from its driver. A field is null if the driver does not report it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Details {
    /// Such as `9.0`.
    pub compute_capability: Option<Label>,
    /// The newest PCIe generation that the card and its slot share.
    pub pcie_generation: Option<u8>,
    /// The maximum number of PCIe lanes.
    pub pcie_lanes: Option<u8>,
    /// Whether its memory corrects errors.
    pub ecc: Option<bool>,
    /// Whether it is in confidential-compute mode.
    pub confidential: Option<bool>,
}
