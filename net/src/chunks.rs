//! Cuts a large file into chunks by its content, and rebuilds one from chunks that are at hand.
//!
//! An edit changes only the chunks around it, even if it shifts the rest of the file. Everything
//! here blocks.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Read, Seek},
    os::unix::fs::FileExt,
};

use fastcdc::v2020::FastCDC;
use gpumart_protocol::{
    B256,
    batch::{Chunk, ChunkId, MAX_CONTENT_BYTES},
};
use rustix::fs::{SeekFrom, seek};

/// A larger file gets larger chunks, which keeps the list of them small.
const HUGE_FILE_BYTES: u64 = 4 << 30;
const READ_BYTES: usize = 256 << 10;

/// The BLAKE3 hash of some content.
pub fn hash(content: &[u8]) -> B256 {
    B256::new(blake3::hash(content).into())
}

/// The BLAKE3 hash of a file's first `bytes`.
pub fn hash_file(mut file: &File, bytes: u64) -> io::Result<B256> {
    file.rewind()?;
    let (mut hasher, mut rest) = (blake3::Hasher::new(), file.take(bytes));
    let mut buffer = vec![0; bytes.min(READ_BYTES as u64) as usize];
    while let read @ 1.. = rest.read(&mut buffer)? {
        hasher.update(&buffer[..read]);
    }
    Ok(B256::new(hasher.finalize().into()))
}

/// The id of the content that has this hash.
pub fn id_of(hash: B256) -> ChunkId {
    std::array::from_fn(|at| hash[at])
}

/// Reads a chunk's length of a file, from `offset`.
pub fn read_at(file: &File, offset: u64, chunk: &Chunk) -> io::Result<Vec<u8>> {
    let mut content = vec![0; chunk.bytes as usize];
    file.read_exact_at(&mut content, offset).map(|()| content)
}

fn read_checked(file: &File, offset: u64, chunk: &Chunk) -> Option<Vec<u8>> {
    read_at(file, offset, chunk).ok().filter(|it| id_of(hash(it)) == chunk.id)
}

/// Cuts a file, from its start to its end.
pub struct Chunker {
    file: File,
    bytes: u64,
    average: usize,
    offset: u64,
    buffer: Vec<u8>,
    whole: blake3::Hasher,
}

impl Chunker {
    /// Starts on a file of this length.
    pub fn new(file: File, bytes: u64) -> Self {
        let average = if bytes > HUGE_FILE_BYTES { MAX_CONTENT_BYTES / 4 } else { 64 << 10 };
        Self { file, bytes, average, offset: 0, buffer: Vec::new(), whole: blake3::Hasher::new() }
    }

    /// The chunks of about the next `bytes`, or none at the end.
    pub fn cut(&mut self, bytes: u64) -> io::Result<Vec<Chunk>> {
        let (end, mut chunks) = (self.bytes.min(self.offset.saturating_add(bytes)), Vec::new());
        let (least, most) = (self.average / 2, self.average * 4);
        while self.offset < end {
            let left = self.bytes - self.offset;
            self.buffer.resize(left.min(8 * most as u64) as usize, 0);
            self.file.read_exact_at(&mut self.buffer, self.offset)?;
            let (is_last, mut used) = (left == self.buffer.len() as u64, 0);
            for cut in FastCDC::new(&self.buffer, least, self.average, most) {
                // A chunk that reaches the buffer's end may go on beyond it.
                if !is_last && cut.offset + cut.length == self.buffer.len() {
                    break;
                }
                used = cut.offset + cut.length;
                let (offset, id) =
                    (self.offset + cut.offset as u64, id_of(hash(&self.buffer[cut.offset..used])));
                chunks.push(Chunk { offset, bytes: cut.length as u32, id });
            }
            self.whole.update(&self.buffer[..used]);
            self.offset += used as u64;
        }
        Ok(chunks)
    }

    /// The hash of all that has been cut.
    pub fn hash(&self) -> B256 {
        B256::new(self.whole.finalize().into())
    }
}

/// A file that may share chunks with the one being built, such as its older version.
pub struct Basis {
    file: File,
    /// Where its chunks are. It is made only if they are not where they were.
    index: Option<HashMap<ChunkId, u64>>,
}

impl Basis {
    /// Nothing is read yet.
    pub fn new(file: File) -> Self {
        Self { file, index: None }
    }

    fn read(&self, chunk: &Chunk) -> Option<Vec<u8>> {
        let offset = self.index.as_ref().map_or(Some(&chunk.offset), |it| it.get(&chunk.id))?;
        read_checked(&self.file, *offset, chunk)
    }

    /// Cuts it as a file of `new_bytes` is cut, and reads at most twice that much.
    fn make_index(&mut self, new_bytes: u64) -> io::Result<()> {
        let index = self.index.insert(HashMap::new());
        let bytes = self.file.metadata()?.len().min(new_bytes.saturating_mul(2));
        let mut chunker = Chunker { bytes, ..Chunker::new(self.file.try_clone()?, new_bytes) };
        index.extend(chunker.cut(bytes)?.iter().map(|it| (it.id, it.offset)));
        Ok(())
    }
}

/// Writes into `draft`, which has its full length, the chunks that it, `cache` or the `bases` have.
/// Returns the places in `chunks` of the others.
pub fn assemble(
    draft: &File,
    chunks: &[Chunk],
    bases: &mut [Basis],
    mut cache: impl FnMut(&ChunkId) -> Option<Vec<u8>>,
) -> io::Result<Vec<usize>> {
    let is_written = |chunk: &Chunk| {
        seek(draft, SeekFrom::Data(chunk.offset)) == Ok(chunk.offset)
            && read_checked(draft, chunk.offset, chunk).is_some()
    };
    let mut fill = |places: Vec<usize>, bases: &[Basis]| {
        let mut missing = Vec::new();
        for (place, chunk) in places.into_iter().map(|place| (place, &chunks[place])) {
            let cached = cache(&chunk.id).filter(|it| it.len() == chunk.bytes as usize);
            match cached.or_else(|| bases.iter().find_map(|it| it.read(chunk))) {
                Some(content) => draft.write_all_at(&content, chunk.offset)?,
                None => missing.push(place),
            }
        }
        Ok(missing)
    };
    let missing = fill((0..chunks.len()).filter(|at| !is_written(&chunks[*at])).collect(), bases)?;
    if missing.len() * 2 <= chunks.len() || bases.iter().all(|it| it.index.is_some()) {
        return Ok(missing);
    }
    let bytes = draft.metadata()?.len();
    // A basis that cannot be read merely has no chunks.
    bases.iter_mut().for_each(|it| _ = it.make_index(bytes));
    fill(missing, bases)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn file_of(content: &[u8]) -> File {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(content).unwrap();
        file
    }

    /// Rebuilds `new` beside `old`, and returns how many bytes had to be supplied.
    fn sent_bytes(old: &[u8], new: &[u8]) -> usize {
        let mut chunker = Chunker::new(file_of(new), new.len() as u64);
        let (chunks, draft) = (chunker.cut(u64::MAX).unwrap(), file_of(&[]));
        draft.set_len(new.len() as u64).unwrap();
        let missing = assemble(&draft, &chunks, &mut [Basis::new(file_of(old))], |_| None).unwrap();
        for Chunk { offset, bytes, .. } in missing.iter().map(|at| chunks[*at]) {
            draft.write_all_at(&new[offset as usize..][..bytes as usize], offset).unwrap();
        }
        assert_eq!([hash_file(&draft, u64::MAX).unwrap(), chunker.hash()], [hash(new); 2]);
        assert_eq!(assemble(&draft, &chunks, &mut [], |_| None).unwrap(), [0; 0]);
        missing.iter().map(|at| chunks[*at].bytes as usize).sum()
    }

    #[test]
    fn only_the_chunks_around_an_edit_are_missing() {
        let mut old = vec![0; 12 << 20];
        blake3::Hasher::new().finalize_xof().fill(&mut old);
        let mut edited = old.clone();
        edited[5_000_000] ^= 1;
        let inserted = [&old[..100], b"more", &old[100..]].concat();
        for new in [&edited[..], &inserted, &old[77_777..], &[&old[..], b"tail"].concat()] {
            assert!((1..512 << 10).contains(&sent_bytes(&old, new)));
        }
        assert_eq!((sent_bytes(&old, &old), sent_bytes(b"other", &old)), (0, old.len()));
    }
}
