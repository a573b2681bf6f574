//! What a WASI job's process tells its worker.

use std::io::{self, Read, Write};

use gpumart_protocol::log::{MAX_FRAME_BYTES, Stream};

use crate::job::Outcome;

pub(super) enum JobReport {
    Started,
    Output(Stream, Vec<u8>),
    Ended(Outcome),
}

impl JobReport {
    pub(super) fn write(&self, to: &mut impl Write) -> io::Result<()> {
        let (tag, body) = match self {
            Self::Started => (0, &Vec::new()),
            Self::Output(Stream::Stdout, bytes) => (1, bytes),
            Self::Output(Stream::Stderr, bytes) => (2, bytes),
            Self::Ended(outcome) => (3, &serde_json::to_vec(outcome)?),
        };
        to.write_all(&[&[tag][..], &(body.len() as u32).to_le_bytes(), body].concat())
    }

    pub(super) fn read(from: &mut impl Read) -> Option<Self> {
        let mut head = [0; 5];
        from.read_exact(&mut head).ok()?;
        let [tag, length @ ..] = head;
        let mut body =
            vec![0; Some(u32::from_le_bytes(length) as usize).filter(|it| *it <= MAX_FRAME_BYTES)?];
        from.read_exact(&mut body).ok()?;
        match tag {
            0 => Some(Self::Started),
            1 => Some(Self::Output(Stream::Stdout, body)),
            2 => Some(Self::Output(Stream::Stderr, body)),
            _ => serde_json::from_slice(&body).ok().map(Self::Ended),
        }
    }
}
