//! Defines extensions, which add data to a frozen message. Tags are unique across message kinds.

use std::marker::PhantomData;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::codec;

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
    type Of;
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
