//! A job's log: what it printed, in order, as frames.
//!
//! ```text
//! stream (1: standard output, 2: standard error) | length (u32, big-endian) | bytes
//! ```

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Invalid, require};

/// The most bytes of output in one frame.
pub const MAX_FRAME_BYTES: usize = 64 * 1024;
const HEADER_BYTES: usize = 5;

/// One of a job's two outputs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    /// Standard output.
    Stdout = 1,
    /// Standard error.
    Stderr = 2,
}

/// A piece of output.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Frame {
    /// Where it was printed.
    pub stream: Stream,
    /// At most [`MAX_FRAME_BYTES`].
    pub bytes: Vec<u8>,
}

impl Frame {
    /// The frame as it is stored and sent.
    pub fn encode(&self) -> Vec<u8> {
        let length = self.bytes.len() as u32;
        [&[self.stream as u8][..], &length.to_be_bytes(), &self.bytes].concat()
    }

    /// How far this frame moves the offset in a log.
    pub fn encoded_len(&self) -> u64 {
        (HEADER_BYTES + self.bytes.len()) as u64
    }

    /// Takes the whole frames from the front of `buffer`, and leaves a partial one there.
    pub fn drain(buffer: &mut Vec<u8>) -> Result<Vec<Self>, Invalid> {
        let (mut frames, mut rest) = (Vec::new(), &buffer[..]);
        while let Some((&[tag, a, b, c, d], tail)) = rest.split_first_chunk() {
            let length = u32::from_be_bytes([a, b, c, d]) as usize;
            let is_frame = matches!(tag, 1 | 2) && length <= MAX_FRAME_BYTES;
            require(is_frame, || "the log is damaged, or the offset is not at a frame")?;
            let Some((bytes, tail)) = tail.split_at_checked(length) else { break };
            let stream = if tag == 1 { Stream::Stdout } else { Stream::Stderr };
            frames.push(Self { stream, bytes: bytes.to_vec() });
            rest = tail;
        }
        buffer.drain(..buffer.len() - rest.len());
        Ok(frames)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_survive_any_split() {
        let log = b"\x01\0\0\0\x03out\x02\0\0\0\x01e";
        for split in 0..log.len() {
            let mut buffer = log[..split].to_vec();
            let mut frames = Frame::drain(&mut buffer).unwrap();
            buffer.extend(&log[split..]);
            frames.extend(Frame::drain(&mut buffer).unwrap());
            assert_eq!(frames[1], Frame { stream: Stream::Stderr, bytes: b"e".to_vec() });
            assert_eq!(frames.iter().flat_map(Frame::encode).collect::<Vec<_>>(), log);
        }
        assert!(Frame::drain(&mut b"\x01\xff\xff\xff\xff".to_vec()).is_err());
    }
}
