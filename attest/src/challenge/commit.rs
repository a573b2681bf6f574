//! Commits to a list of results. BLAKE3 is a Merkle tree over chunks of 1 KiB, so the root is
//! simply the hash of the list.

use blake3::{
    CHUNK_LEN, Hasher,
    hazmat::{self, HasherExt, Mode},
};
use gpumart_protocol::B256;
use serde::{Deserialize, Serialize};

const CHUNK_BYTES: u64 = CHUNK_LEN as u64;
pub(super) const CHUNK_RESULTS: u64 = CHUNK_BYTES / 8;

/// The chunk that holds one result, with its Merkle proof.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Opening {
    #[serde(with = "hex")]
    chunk: Vec<u8>,
    /// The sibling hashes, from the root down.
    siblings: Vec<B256>,
}

/// The serialized results, which fill a whole number of chunks.
pub(super) struct Commitment(Vec<u8>);

/// A subtree's byte offset and length.
type Range = (u64, u64);

/// Lists the sibling subtrees from the root down to result `pick`. The flag marks a left sibling.
fn merkle_siblings(results: u64, pick: u64) -> Vec<(Range, bool)> {
    let (mut start, mut length, mut found) = (0, results * 8, Vec::new());
    while length > CHUNK_BYTES {
        let middle = hazmat::left_subtree_len(length);
        let (left, right) = ((start, middle), (start + middle, length - middle));
        let goes_right = pick * 8 >= right.0;
        found.push((if goes_right { left } else { right }, goes_right));
        (start, length) = if goes_right { right } else { left };
    }
    found
}

fn subtree(start: u64, bytes: &[u8]) -> hazmat::ChainingValue {
    Hasher::new().set_input_offset(start).update(bytes).finalize_non_root()
}

impl Commitment {
    pub(super) fn new(results: &[u64]) -> Self {
        Self(results.iter().flat_map(|result| result.to_le_bytes()).collect())
    }

    pub(super) fn root(&self) -> B256 {
        B256::new(blake3::hash(&self.0).into())
    }

    pub(super) fn open(&self, pick: u64) -> Option<Opening> {
        let chunk = self.0.chunks(CHUNK_LEN).nth((pick / CHUNK_RESULTS) as usize)?.to_vec();
        let hash = |((start, length), _): (Range, bool)| {
            B256::new(subtree(start, &self.0[start as usize..][..length as usize]))
        };
        let siblings =
            merkle_siblings(self.0.len() as u64 / 8, pick).into_iter().map(hash).collect();
        Some(Opening { chunk, siblings })
    }
}

impl Opening {
    /// Returns result `pick` of a list of `results` items, if the proof leads to `root`.
    pub(super) fn result(&self, root: B256, results: u64, pick: u64) -> Option<u64> {
        let path = merkle_siblings(results, pick);
        if self.chunk.len() != CHUNK_LEN || self.siblings.len() != path.len() {
            return None;
        }
        let mut hash = subtree(pick / CHUNK_RESULTS * CHUNK_BYTES, &self.chunk);
        let mut reached = blake3::hash(&self.chunk);
        for ((_, is_left), sibling) in path.iter().zip(&self.siblings).rev() {
            let (left, right) = if *is_left { (sibling.0, hash) } else { (hash, sibling.0) };
            hash = hazmat::merge_subtrees_non_root(&left, &right, Mode::Hash);
            reached = hazmat::merge_subtrees_root(&left, &right, Mode::Hash);
        }
        let bytes = self.chunk.as_chunks::<8>().0[(pick % CHUNK_RESULTS) as usize];
        (reached == root.0).then_some(u64::from_le_bytes(bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_opening_shows_its_own_result_and_no_other() {
        for chunks in [1, 2, 3, 5, 8, 13] {
            let results: Vec<u64> = (0..chunks * CHUNK_RESULTS).map(|it| it * 7).collect();
            let (commitment, count) = (Commitment::new(&results), results.len() as u64);
            let root = commitment.root();
            for pick in (0..count).step_by(61) {
                let mut opening = commitment.open(pick).unwrap();
                assert_eq!(opening.result(root, count, pick), Some(pick * 7));
                let elsewhere = (pick + CHUNK_RESULTS) % count;
                assert!(chunks == 1 || opening.result(root, count, elsewhere).is_none());
                opening.chunk[9] ^= 1;
                assert_eq!(opening.result(root, count, pick), None);
                opening.chunk.clear();
                assert_eq!(opening.result(root, count, pick), None);
            }
            assert!(commitment.open(count).is_none() && commitment.open(u64::MAX).is_none());
        }
    }
}
