//! A command in a running container, and the packets that carry its streams.
//!
//! ```text
//! kind (1) | length (u32, big-endian) | bytes
//! ```

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Invalid, log::Stream};

/// The most bytes in one packet.
pub const MAX_PACKET_BYTES: usize = 64 * 1024;

/// A command that is silent for this long sends output with no bytes.
pub const HEARTBEAT: Duration = Duration::from_secs(3);

/// What to run.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Exec {
    /// A program and its arguments, or nothing for a shell.
    pub command: Vec<String>,
    /// Added to the job's environment.
    pub env: BTreeMap<String, String>,
    /// The size of a terminal to run it in, in place of pipes.
    pub terminal: Option<TerminalSize>,
}

/// A terminal's size, in characters.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = TerminalSize)]
#[allow(missing_docs)]
pub struct TerminalSize {
    pub columns: u16,
    pub rows: u16,
}

/// One packet between a command and its caller.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Packet {
    /// Kind 0: input. With no bytes, it is the end of the input.
    Input(Vec<u8>),
    /// Kinds 1 and 2: output.
    Output(Stream, Vec<u8>),
    /// Kind 3: columns, then rows, in two bytes each.
    Resize(TerminalSize),
    /// Kind 4: the exit code as a shell shows it, in one byte.
    Exit(u8),
}

impl Packet {
    /// The packet as it is sent.
    pub fn encode(&self) -> Vec<u8> {
        let (kind, bytes) = match self {
            Self::Input(bytes) => (0, &bytes[..]),
            Self::Output(stream, bytes) => (*stream as u8, &bytes[..]),
            Self::Resize(TerminalSize { columns, rows }) => {
                (3, &[columns.to_be_bytes(), rows.to_be_bytes()].concat()[..])
            }
            Self::Exit(code) => (4, &[*code][..]),
        };
        [&[kind][..], &(bytes.len() as u32).to_be_bytes(), bytes].concat()
    }

    /// Decodes a packet from its kind and its payload.
    pub fn decode(kind: u8, bytes: Vec<u8>) -> Result<Self, Invalid> {
        Ok(match (kind, &bytes[..]) {
            (0, _) => Self::Input(bytes),
            (1, _) => Self::Output(Stream::Stdout, bytes),
            (2, _) => Self::Output(Stream::Stderr, bytes),
            (3, &[a, b, c, d]) => Self::Resize(TerminalSize {
                columns: u16::from_be_bytes([a, b]),
                rows: u16::from_be_bytes([c, d]),
            }),
            (4, &[code]) => Self::Exit(code),
            _ => return Err(Invalid(format!("a packet of kind {kind} is unknown or malformed"))),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_packet_has_its_documented_bytes() {
        let size = TerminalSize { columns: 258, rows: 3 };
        for (packet, bytes) in [
            (Packet::Input(Vec::new()), &b"\0\0\0\0\0"[..]),
            (Packet::Output(Stream::Stderr, b"no".to_vec()), b"\x02\0\0\0\x02no"),
            (Packet::Resize(size), b"\x03\0\0\0\x04\x01\x02\0\x03"),
            (Packet::Exit(137), b"\x04\0\0\0\x01\x89"),
        ] {
            assert_eq!(packet.encode(), bytes);
            assert_eq!(Packet::decode(bytes[0], bytes[5..].to_vec()), Ok(packet));
        }
        assert!(Packet::decode(4, Vec::new()).is_err());
    }
}
