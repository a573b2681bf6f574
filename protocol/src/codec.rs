//! Encodes and decodes all binary messages: bincode 2, canonical and with bounded allocation.
//!
//! Integers are little-endian varints. A struct is its fields in order, so a released struct can
//! never change: it grows through [`Extension`](crate::Extension)s.

use bincode::config::{self, Config};
use serde::{Serialize, de::DeserializeOwned};

use crate::{Invalid, printable};

pub(crate) const VERSION: u8 = 1;
/// The largest signed message. A host with 64 offers fits.
pub const MAX_MESSAGE_BYTES: usize = 16 * 1024;
/// bincode counts a varint at its width in memory, up to 8 bytes for each byte read.
const ALLOCATION_LIMIT_BYTES: usize = 8 * MAX_MESSAGE_BYTES;

/// Why a message was refused.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum MessageError {
    #[error("the message is oversized: {0} bytes, and the limit is {MAX_MESSAGE_BYTES}")]
    Oversized(usize),
    #[error("the message is malformed: {0}")]
    Malformed(String),
    #[error("the message has format version {0}, and this gpumart reads {VERSION}")]
    UnknownVersion(u8),
    #[error("the message is of kind {found}, not {expected}")]
    OtherKind { found: u8, expected: u8 },
    #[error("the message is forged: its signature is not its signer's, or is for another network")]
    Forged,
    #[error("the message needs extension {0}, which this gpumart does not know")]
    UnknownExtension(u16),
    #[error("the message is invalid: {0}")]
    Invalid(#[from] Invalid),
    #[error("the message expired {0} s ago")]
    Expired(u64),
    #[error("the message is dated {0} s in the future: its signer's clock or ours is wrong")]
    FutureDated(u64),
}

/// Without a limit, bincode allocates whatever length a peer writes.
fn format() -> impl Config {
    config::standard().with_limit::<ALLOCATION_LIMIT_BYTES>()
}

pub(crate) fn encode<T: Serialize>(value: &T) -> Vec<u8> {
    bincode::serde::encode_to_vec(value, format()).expect("our types have a binary form")
}

/// Accepts only [`encode`]'s output. bincode alone would allow padded integers and trailing bytes.
pub(crate) fn decode<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Result<T, MessageError> {
    let (value, _) = bincode::serde::decode_from_slice(bytes, format())
        .map_err(|error| MessageError::Malformed(printable(&error.to_string())))?;
    if encode(&value) != bytes {
        return Err(MessageError::Malformed("its encoding is not canonical".to_owned()));
    }
    Ok(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refuses_padding_trailing_bytes_and_absurd_lengths() {
        assert_eq!(decode::<u64>(&[5]), Ok(5));
        assert!(decode::<u64>(&[251, 5, 0]).is_err());
        assert!(decode::<u64>(&[5, 0]).is_err());
        assert!(decode::<String>(&[253, 255, 255, 255, 255, 255, 255, 255, 127]).is_err());
    }
}
