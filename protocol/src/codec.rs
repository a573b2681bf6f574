//! Encodes and decodes all binary messages: bincode 2, canonical and with bounded allocation.
//!
//! Integers are little-endian varints. A struct is its fields in order, so a released struct can
//! never change: it grows through [`Extension`](crate::Extension)s.

use bincode::config::{self, Config};
use serde::{Serialize, de::DeserializeOwned};

use crate::{MAX_MESSAGE_BYTES, MessageError};

/// bincode counts a varint at its width in memory, up to 8 bytes for each byte read.
const ALLOCATION_LIMIT_BYTES: usize = 8 * MAX_MESSAGE_BYTES;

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
        .map_err(|error| MessageError::Malformed(crate::printable(&error.to_string())))?;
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
