//! A file as an HTTP body, which can begin at any offset and is checked as a whole.
//!
//! The body is the file from the offset on, followed by the BLAKE3 hash of the whole file. So each
//! side reads it once, and a resumed transfer also verifies the bytes that an earlier one left.

use std::{fs::File, io, os::unix::fs::FileExt, time::Duration};

use axum::body::{Body, Bytes};
use blake3::Hasher;
use futures::{StreamExt, TryStreamExt, stream};
use gpumart_protocol::B256;
use tokio::{task::spawn_blocking, time::timeout};

/// The length of the hash at the end of a body.
pub const HASH_BYTES: u64 = blake3::OUT_LEN as u64;
const CHUNK_BYTES: u64 = 512 * 1024;
pub(super) const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// The slowest disk allowed for.
const SLOWEST_BYTES_PER_S: u64 = 20 << 20;

/// The part of a file that a body carries.
#[derive(Debug, Clone, Copy)]
pub struct FileRange {
    /// Where it begins.
    pub offset: u64,
    /// The whole file's length.
    pub end: u64,
    /// Whether the hash follows.
    pub checked: bool,
}

/// How long to wait for a peer that may first read this many bytes of its own disk.
pub fn reading_timeout(bytes: u64) -> Duration {
    STALL_TIMEOUT + Duration::from_secs(bytes / SLOWEST_BYTES_PER_S)
}

impl FileRange {
    /// How long to wait for the body's first bytes. The sender first hashes what is before them.
    pub fn start_timeout(self) -> Duration {
        reading_timeout(self.offset)
    }

    /// The body's length.
    pub fn body_bytes(self) -> u64 {
        (self.end - self.offset).saturating_add(if self.checked { HASH_BYTES } else { 0 })
    }
}

/// Whether [`receive`] failed because its file differs from the sender's, and so cannot be resumed.
pub fn is_mismatch(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::InvalidData
}

/// A position in a file, and the hash of everything before it.
struct Cursor {
    file: File,
    hasher: Hasher,
}

impl Cursor {
    async fn at(file: File, offset: u64) -> io::Result<Box<Self>> {
        let mut cursor = Box::new(Self { file, hasher: Hasher::new() });
        while cursor.position() < offset {
            (_, cursor) = cursor.read(offset).await?;
        }
        Ok(cursor)
    }

    fn position(&self) -> u64 {
        self.hasher.count()
    }

    async fn read(mut self: Box<Self>, end: u64) -> io::Result<(Bytes, Box<Self>)> {
        spawn_blocking(move || {
            let mut chunk = vec![0; CHUNK_BYTES.min(end - self.position()) as usize];
            self.file.read_exact_at(&mut chunk, self.position())?;
            self.hasher.update(&chunk);
            Ok((chunk.into(), self))
        })
        .await?
    }

    fn write(mut self: Box<Self>, chunk: &[u8]) -> io::Result<Box<Self>> {
        self.file.write_all_at(chunk, self.position())?;
        self.hasher.update(chunk);
        Ok(self)
    }
}

/// Streams a part of a file as a body. `progress` is called with each position reached.
pub fn send(file: File, part: FileRange, progress: impl Fn(u64) + Clone + Send + 'static) -> Body {
    let next = move |cursor: Option<Box<Cursor>>| {
        let progress = progress.clone();
        async move {
            let Some(cursor) = cursor else { return Ok(None) };
            progress(cursor.position());
            if cursor.position() < part.end {
                return cursor.read(part.end).await.map(|(chunk, rest)| Some((chunk, Some(rest))));
            }
            let hash = Bytes::copy_from_slice(cursor.hasher.finalize().as_bytes());
            Ok(part.checked.then_some((hash, None)))
        }
    };
    let chunks = async move {
        let cursor = Cursor::at(file, part.offset).await?;
        io::Result::Ok(stream::try_unfold(Some(cursor), next))
    };
    Body::from_stream(stream::once(chunks).try_flatten())
}

/// Writes a body into a file that already holds the bytes before the offset. It writes nothing past
/// the end, and returns the hash of the whole file.
pub async fn receive(
    body: Body,
    file: File,
    part: FileRange,
    progress: impl Fn(u64),
) -> io::Result<B256> {
    let mismatch = |why: &str| io::Error::new(io::ErrorKind::InvalidData, why);
    let cursor = Cursor::at(file, part.offset).await?;
    // One chunk is written while the next arrives.
    let mut writing = tokio::spawn(async { io::Result::Ok(cursor) });
    let (mut pieces, mut position) = (body.into_data_stream(), part.offset);
    let (mut chunk, mut hash) = (Vec::new(), Vec::new());
    let mut start_timeout = part.start_timeout();
    while let Some(piece) = timeout(start_timeout, pieces.next()).await? {
        let piece = piece.map_err(io::Error::other)?;
        let (content, rest) =
            piece.split_at((part.end - position).min(piece.len() as u64) as usize);
        (position, start_timeout) = (position + content.len() as u64, STALL_TIMEOUT);
        chunk.extend_from_slice(content);
        hash.extend_from_slice(rest);
        if position - part.offset + hash.len() as u64 > part.body_bytes() {
            return Err(mismatch("it is longer than its declared size"));
        }
        if chunk.len() as u64 >= CHUNK_BYTES || position == part.end {
            let room = (part.end - position).min(2 * CHUNK_BYTES) as usize;
            let full = std::mem::replace(&mut chunk, Vec::with_capacity(room));
            let cursor = writing.await??;
            writing = spawn_blocking(move || cursor.write(&full));
            progress(position);
        }
    }
    let cursor = writing.await??;
    if position < part.end {
        Err(mismatch("it is shorter than its declared size"))
    } else if part.checked && cursor.hasher.finalize() != hash[..] {
        Err(mismatch("its checksum is wrong"))
    } else {
        Ok(B256::new(cursor.hasher.finalize().into()))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    fn file(content: &[u8]) -> File {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(content, 0).unwrap();
        file
    }

    async fn copy(source: &[u8], draft: &[u8], listed: u64) -> io::Result<Vec<u8>> {
        let part =
            FileRange { offset: draft.len() as u64, end: source.len() as u64, checked: true };
        let (body, mut copy, mut content) = (send(file(source), part, drop), file(draft), vec![]);
        receive(body, copy.try_clone()?, FileRange { end: listed, ..part }, drop).await?;
        copy.read_to_end(&mut content).map(|_| content)
    }

    #[tokio::test]
    async fn a_transfer_resumes_at_any_offset() {
        let source: Vec<u8> = (0..1_300_000u32).map(|n| (n % 251) as u8).collect();
        for offset in [0, 1, 524_288, 1_299_999, 1_300_000] {
            assert!(copy(&source, &source[..offset], 1_300_000).await.unwrap() == source);
        }
        assert_eq!(copy(b"", b"", 0).await.unwrap(), b"");
    }

    #[tokio::test]
    async fn a_wrong_draft_or_length_is_found_out() {
        let cases = [
            ("jello", 11, "checksum"),
            ("", 10, "longer"),
            ("", 12, "checksum"),
            ("", 99, "shorter"),
        ];
        for (draft, listed, why) in cases {
            let error = copy(b"hello world", draft.as_bytes(), listed).await.unwrap_err();
            assert!(is_mismatch(&error) && error.to_string().contains(why), "{error}");
        }
    }
}
