//! The envelope of every signed message.
//!
//! ```text
//! version (1) | kind (1) | signer (32) | signature (64) | body: network, message, extensions
//! ```

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    Addition, Additions, Extension, Identity, Invalid, Label, MAX_CLOCK_SKEW_S, PeerKey,
    codec::{self, MAX_MESSAGE_BYTES, MessageError, VERSION},
    require,
};

const MAX_EXTENSIONS: usize = 16;

/// Something that peers sign.
pub trait Message: Serialize + DeserializeOwned {
    /// Tells this kind of message from the others, on the wire and under the signature.
    const KIND: u8;

    /// Checks the rules that the type cannot express.
    fn validate(&self) -> Result<(), Invalid> {
        Ok(())
    }

    /// The fields that its extensions add to its JSON form.
    fn extension_fields(_: &Signed<Self>) -> Vec<(&'static str, serde_json::Value)> {
        Vec::new()
    }
}

/// Checks that `now` is within a message's validity period, allowing for clock skew.
pub(crate) fn check_validity(
    issued_at: u64,
    expires_at: u64,
    now: u64,
) -> Result<(), MessageError> {
    if expires_at <= now {
        Err(MessageError::Expired(now - expires_at))
    } else if issued_at.saturating_sub(now) > MAX_CLOCK_SKEW_S {
        Err(MessageError::FutureDated(issued_at - now))
    } else {
        Ok(())
    }
}

/// Checks that a message's lifetime is from 1 to `max_s` seconds.
pub(crate) fn check_lifetime(issued_at: u64, expires_at: u64, max_s: u64) -> Result<(), Invalid> {
    let lifetime_s = expires_at.saturating_sub(issued_at);
    require((1..=max_s).contains(&lifetime_s), || {
        format!("it lives {lifetime_s} s, not 1 to {max_s}")
    })
}

/// A message whose signature and rules have been checked, with the exact bytes that were signed.
#[derive(Debug, Clone, PartialEq, Eq, derive_more::Deref)]
pub struct Signed<T> {
    #[deref]
    message: T,
    extensions: Vec<Extension>,
    signer: PeerKey,
    bytes: Arc<[u8]>,
}

impl<T: Message> Signed<T> {
    /// Signs `message` for one network. Fails where a peer would refuse the result.
    pub fn sign(message: &T, network: &Label, by: &Identity) -> Result<Self, MessageError> {
        Self::open(&seal(message, &[], network, by), network)
    }

    /// Like [`Self::sign`], with extensions.
    pub fn sign_with(
        message: &T,
        additions: Additions<T>,
        network: &Label,
        by: &Identity,
    ) -> Result<Self, MessageError> {
        Self::open(&seal(message, &additions.0, network, by), network)
    }

    /// A message of the right size with no signature, for benchmarks that need a million.
    #[cfg(any(test, feature = "sample"))]
    #[doc(hidden)]
    pub fn unsigned(message: T, additions: Additions<T>, signer: [u8; 32]) -> Self {
        let body = codec::encode(&(crate::sample::network(), &message, &additions.0));
        let bytes = [&[VERSION, T::KIND][..], &signer, &[0; 64], &body].concat().into();
        Self { message, extensions: additions.0, signer: PeerKey(signer), bytes }
    }

    /// Decodes the extension of type `A`, if the message has it.
    pub fn addition<A: Addition<Of = T>>(&self) -> Option<A> {
        Extension::find(&self.extensions)
    }

    /// Verifies, decodes and validates bytes from a peer.
    pub fn open(bytes: &[u8], network: &Label) -> Result<Self, MessageError> {
        if bytes.len() > MAX_MESSAGE_BYTES {
            return Err(MessageError::Oversized(bytes.len()));
        }
        let short = || MessageError::Malformed("it ends inside its header".to_owned());
        let (&[version, kind], rest) = bytes.split_first_chunk().ok_or_else(short)?;
        if version != VERSION {
            return Err(MessageError::UnknownVersion(version));
        }
        if kind != T::KIND {
            return Err(MessageError::OtherKind { found: kind, expected: T::KIND });
        }
        let (&signer, rest) = rest.split_first_chunk().ok_or_else(short)?;
        let (signature, body) = rest.split_first_chunk().ok_or_else(short)?;
        let signer = PeerKey(signer);
        if !signer.has_signed(&preimage(kind, network, body), signature) {
            return Err(MessageError::Forged);
        }

        let (named, message, extensions): (Label, T, Vec<Extension>) = codec::decode(body)?;
        require(named == *network, || format!("it names network {named}, not {network}"))?;
        require(extensions.len() <= MAX_EXTENSIONS, || {
            format!("it has more than {MAX_EXTENSIONS} extensions")
        })?;
        if let Some(unknown) = extensions.iter().find(|extension| extension.critical) {
            return Err(MessageError::UnknownExtension(unknown.tag));
        }
        message.validate()?;
        Ok(Self { message, extensions, signer, bytes: bytes.into() })
    }

    /// Like [`Self::open`], for bytes in base64, as they are inside JSON.
    pub fn open_base64(text: &str, network: &Label) -> Result<Self, MessageError> {
        let malformed = |error| MessageError::Malformed(format!("it is not base64: {error}"));
        Self::open(&BASE64_STANDARD.decode(text).map_err(malformed)?, network)
    }

    /// Who signed it.
    pub fn signer(&self) -> PeerKey {
        self.signer
    }

    /// The bytes to store and forward, extensions included.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The same bytes, to keep without a copy.
    pub fn shared_bytes(&self) -> Arc<[u8]> {
        self.bytes.clone()
    }

    /// The bytes in base64.
    pub fn base64(&self) -> String {
        BASE64_STANDARD.encode(&self.bytes)
    }

    /// The message as the lease API shows it.
    pub fn document(&self) -> Document {
        let mut fields = serde_json::to_value(&self.message).expect("our types have a JSON form");
        T::extension_fields(self).into_iter().for_each(|(name, value)| fields[name] = value);
        Document { fields, provider: self.signer, signed: self.base64() }
    }
}

fn seal<T: Message>(message: &T, more: &[Extension], network: &Label, by: &Identity) -> Vec<u8> {
    let body = codec::encode(&(network, message, more));
    let signature = by.sign(&preimage(T::KIND, network, &body));
    [&[VERSION, T::KIND][..], &by.key().0, &signature, &body].concat()
}

/// The prefix keeps a signature from being valid for another kind, network, version or protocol.
fn preimage(kind: u8, network: &str, body: &[u8]) -> Vec<u8> {
    [b"gpumart\0", &[VERSION, kind][..], network.as_bytes(), b"\0", body].concat()
}

/// A provider's signed message in JSON: its fields for reading, and its bytes for checking.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Document {
    #[serde(flatten)]
    fields: serde_json::Value,
    provider: PeerKey,
    signed: String,
}

impl Document {
    /// Verifies the signed bytes, and ignores the readable fields.
    pub fn open<T: Message>(&self, network: &Label) -> Result<Signed<T>, MessageError> {
        Signed::open_base64(&self.signed, network)
    }
}

#[cfg(test)]
mod tests;
