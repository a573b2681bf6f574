//! The messages that move many files in one request, and a large file as the chunks that it lacks.
//!
//! A body is a series of frames: a head's length as a big-endian `u16`, its content's length as a
//! big-endian `u32`, the head in the binary format, and the content.

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use utoipa::ToSchema;

use crate::{
    B256, Invalid, WorkPath,
    api::{FileEntry, FileKind},
    codec, require,
};

/// A file of up to this size travels whole, and a larger one in chunks.
pub const SMALL_FILE_BYTES: u64 = 1 << 20;
/// The most content in a frame, which is also the largest chunk.
pub const MAX_CONTENT_BYTES: usize = 2 << 20;
/// The most frames in a request.
pub const MAX_FRAMES: usize = 4096;
/// Carries the secret, in hex, under which a buyer's content is found in the host's cache.
pub const CACHE_KEY_HEADER: &str = "gpumart-cache-key";
const PREFIX_BYTES: usize = 6;

/// The first half of the BLAKE3 hash of a chunk, or of a small file.
pub type ChunkId = [u8; 16];

/// A piece of a large file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chunk {
    /// Where it begins.
    pub offset: u64,
    /// Its length.
    pub bytes: u32,
    /// The hash of its content.
    pub id: ChunkId,
}

impl Chunk {
    /// Whether it has a valid length, and lies within a file of `file_bytes`.
    pub fn fits(&self, file_bytes: u64) -> bool {
        (1..=MAX_CONTENT_BYTES).contains(&(self.bytes as usize))
            && self.offset.checked_add(self.bytes.into()).is_some_and(|end| end <= file_bytes)
    }
}

/// One step of an upload. A file or a chunk with no content is made from what the host has.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Put {
    /// A folder, a link, or a file with its hash.
    Entry(#[serde(with = "BinaryEntry")] FileEntry),
    /// Names the large file, and gives its length, for the chunks that follow.
    Draft(WorkPath, u64),
    /// A chunk of that file.
    Chunk(Chunk),
    /// Gives a large file its name, if its chunks add up to the entry's hash.
    Commit(#[serde(with = "BinaryEntry")] FileEntry),
}

/// The binary format cannot leave out a field, as an entry's JSON does.
#[derive(Serialize, Deserialize)]
#[serde(remote = "FileEntry")]
struct BinaryEntry {
    path: WorkPath,
    kind: FileKind,
    bytes: u64,
    modified_us: u64,
    executable: bool,
    mode: Option<u32>,
    hash: Option<B256>,
    target: Option<String>,
}

/// The answer to an upload's frames.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Missing {
    /// The frames, numbered from 0, whose content the host lacks.
    pub missing: Vec<usize>,
}

/// One part of a download.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Get {
    /// A small file, unless it has this hash.
    File(WorkPath, Option<B256>),
    /// The bytes where this chunk of a file was.
    Chunk(WorkPath, Chunk),
}

/// The answer to a [`Get`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Got {
    /// The frame has the content.
    Content,
    /// The file has the hash that was given.
    Same,
    /// It cannot be read, or is not small.
    Unavailable,
}

/// The description of a large file, in the order of these variants.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Recipe {
    /// Its length.
    Length(u64),
    /// Its next chunks.
    Chunks(Vec<Chunk>),
    /// The hash of all of it.
    Hash(B256),
}

/// Appends a frame to a body.
pub fn write_frame(body: &mut Vec<u8>, head: &impl Serialize, content: &[u8]) {
    let head = codec::encode(head);
    body.extend((head.len() as u16).to_be_bytes());
    body.extend((content.len() as u32).to_be_bytes());
    body.extend(head);
    body.extend_from_slice(content);
}

/// Reads the first frame, if all of it is there. Returns its head, and where its content lies.
pub fn read_frame<T: Serialize + DeserializeOwned>(
    body: &[u8],
) -> Result<Option<(T, std::ops::Range<usize>)>, Invalid> {
    let Some(&[a, b, c, d, e, f]) = body.first_chunk() else { return Ok(None) };
    let start = PREFIX_BYTES + usize::from(u16::from_be_bytes([a, b]));
    let bytes = u32::from_be_bytes([c, d, e, f]) as usize;
    require(bytes <= MAX_CONTENT_BYTES, || format!("a frame is over {MAX_CONTENT_BYTES} bytes"))?;
    if body.len() < start + bytes {
        return Ok(None);
    }
    let head = codec::decode(&body[PREFIX_BYTES..start]).map_err(|why| Invalid(why.to_string()))?;
    Ok(Some((head, start..start + bytes)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_is_read_once_it_is_whole_and_an_oversized_one_at_once_refused() {
        let (entry, mut body) =
            (FileEntry::new("a/b".parse().unwrap(), FileKind::File, 2, 7, 0o755), Vec::new());
        write_frame(&mut body, &Put::Entry(entry.clone()), b"hi");
        assert!((0..body.len()).all(|end| matches!(read_frame::<Put>(&body[..end]), Ok(None))));
        let Ok(Some((Put::Entry(read), content))) = read_frame(&body) else { panic!() };
        assert_eq!((read, &body[content]), (entry, &b"hi"[..]));
        assert!(read_frame::<Put>(&[0, 1, 255, 0, 0, 0]).is_err());
    }
}
