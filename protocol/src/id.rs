//! Keys and ids.

use std::{fmt, str::FromStr};

use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use libp2p_identity::PeerId;
use sha2::{Digest, Sha256};

use crate::{B256, Invalid, codec, printable, text_in_json};

/// What precedes an ed25519 key in a libp2p peer id: an identity multihash of a protobuf.
const PEER_ID_PREFIX: [u8; 6] = [0x00, 0x24, 0x08, 0x01, 0x12, 0x20];

/// A peer's secret ed25519 key. It zeroes itself when dropped.
#[derive(Clone)]
pub struct Identity(SigningKey);

impl Identity {
    /// The identity with this seed.
    pub fn from_seed(seed: &[u8; 32]) -> Self {
        Self(SigningKey::from_bytes(seed))
    }

    /// Returns the public key.
    pub fn key(&self) -> PeerKey {
        PeerKey(self.0.verifying_key().to_bytes())
    }

    pub(crate) fn sign(&self, bytes: &[u8]) -> [u8; 64] {
        self.0.sign(bytes).to_bytes()
    }
}

/// A peer's public key, written as its libp2p peer id. A provider uses the same key to sign offers
/// and to authenticate its connections.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerKey(pub(crate) [u8; 32]);

text_in_json!(PeerKey([u8; 32]), |bytes| Some(PeerKey(bytes)));

impl PeerKey {
    /// The same key as libp2p names it.
    pub fn peer_id(&self) -> PeerId {
        PeerId::from_bytes(&[&PEER_ID_PREFIX[..], &self.0].concat())
            .expect("the prefix and 32 bytes are a valid multihash")
    }

    /// Its bytes.
    pub fn bytes(&self) -> &[u8; 32] {
        &self.0
    }

    pub(crate) fn has_signed(&self, bytes: &[u8], signature: &[u8; 64]) -> bool {
        VerifyingKey::from_bytes(&self.0)
            .and_then(|key| key.verify_strict(bytes, &Signature::from_bytes(signature)))
            .is_ok()
    }
}

impl fmt::Display for PeerKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.peer_id().fmt(f)
    }
}

impl FromStr for PeerKey {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let key = |id: PeerId| id.to_bytes().strip_prefix(&PEER_ID_PREFIX)?.try_into().ok();
        let key = text.parse().ok().and_then(key);
        key.map(Self).ok_or_else(|| Invalid(format!("`{}` is not a peer id", printable(text))))
    }
}

macro_rules! short_id {
    ($(#[$doc:meta])* $name:ident, $what:literal) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name([u8; 8]);

        text_in_json!($name([u8; 8]), |bytes| Some($name(bytes)));

        impl $name {
            fn from_digest(digest: [u8; 32]) -> Self {
                Self(std::array::from_fn(|index| digest[index]))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&hex::encode(self.0))
            }
        }

        impl FromStr for $name {
            type Err = Invalid;

            fn from_str(text: &str) -> Result<Self, Invalid> {
                hex::FromHex::from_hex(text).map(Self).map_err(|_| {
                    Invalid(format!("`{}` is not {}: 16 hex digits", printable(text), $what))
                })
            }
        }
    };
}

short_id!(
    /// Names one shape of hardware on one host, across announcements.
    OfferId,
    "an offer id"
);
short_id!(
    /// Names a lease.
    LeaseId,
    "a lease id"
);

impl OfferId {
    /// The id of a shape, such as a model and a MIG profile, on a provider's host.
    pub fn derive(provider: PeerKey, host: &str, shape: &str) -> Self {
        Self::from_digest(Sha256::digest(codec::encode(&(provider, host, shape))).into())
    }
}

impl From<OfferId> for u64 {
    fn from(id: OfferId) -> Self {
        Self::from_be_bytes(id.0)
    }
}

impl LeaseId {
    /// Takes the first bytes of the channel id, so that a buyer knows the lease id before it pays.
    pub fn of_channel(channel: B256) -> Self {
        Self::from_digest(channel.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_written_as_libp2p_writes_it() {
        let key = Identity::from_seed(&[7; 32]).key();
        let theirs = libp2p_identity::Keypair::ed25519_from_bytes([7; 32]).unwrap();
        assert_eq!(key.peer_id(), theirs.public().to_peer_id());
        assert_eq!(key.to_string().parse(), Ok(key));
    }
}
