//! The compute challenge: multiplies int8 rows by a chain of square int8 matrices, exactly.
//!
//! A card multiplies all rows at once on its tensor cores. The rows are independent, so the
//! verifier multiplies only the rows that it samples.

use anyhow::ensure;
use serde::{Deserialize, Serialize};
use wide::{bytemuck, i8x16, i16x8, i16x16, i32x4};

use super::{Seed, digest, word};

/// Weight columns are generated in groups of this many, so that a row is read once per group.
const COLUMNS_AT_ONCE: usize = 8;
/// Columns are processed in tiles of this length, which stay in the L1 cache across all rows.
const TILE_LENGTH: usize = 1024;

/// The size of a compute challenge.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Compute {
    /// The length of a row, and the side of each matrix.
    pub width: u64,
    /// The number of matrices.
    pub depth: u64,
    /// The number of rows.
    pub rows: u64,
}

impl Compute {
    /// A sum of this many products of two int8 is at most 2²⁸, and so exact in an int32.
    pub(super) const MAX_WIDTH: u64 = 1 << 14;
    const MAX_DEPTH: u64 = 8;

    pub(super) fn validate(&self) -> anyhow::Result<()> {
        let is_valid = (16..=Self::MAX_WIDTH).contains(&self.width)
            && self.width.is_power_of_two()
            && (1..=Self::MAX_DEPTH).contains(&self.depth);
        ensure!(is_valid, "the matrices' width or depth is not supported by this prover");
        Ok(())
    }

    /// A multiplication and an addition count as two.
    pub(super) fn operations(&self) -> u64 {
        2 * self.rows * self.weight_bytes()
    }

    /// The total size of the matrices.
    pub fn weight_bytes(&self) -> u64 {
        self.depth * self.width * self.width
    }

    /// The key of the pseudorandom stream that supplies the input rows, one after another.
    pub fn rows_key(seed: Seed) -> u64 {
        seed.key("rows", 0)
    }

    /// The key of the stream that supplies a layer's columns, and the salt for narrowing its sums.
    pub fn layer_keys(seed: Seed, layer: u64) -> (u64, u32) {
        (seed.key("weights", layer), seed.key("salt", layer) as u32)
    }

    /// Writes row or column `number` of a stream to `to`, widened to i16 for the multiplication.
    pub(super) fn line(key: u64, number: u64, to: &mut [i16]) {
        let first = number * (to.len() / 8) as u64;
        for (index, sixteen) in (first..).step_by(2).zip(to.as_chunks_mut::<16>().0) {
            let words = [index, index + 1].map(|index| word(key, index).to_le());
            let bytes: i8x16 = bytemuck::cast(words);
            *sixteen = i16x16::from(bytes).to_array();
        }
    }

    pub(super) fn results(&self, seed: Seed, rows: &[u64]) -> Vec<u64> {
        let width = self.width as usize;
        let (mut now, mut next) = (vec![0; rows.len() * width], vec![0; rows.len() * width]);
        for (number, row) in rows.iter().zip(now.chunks_mut(width)) {
            Self::line(Self::rows_key(seed), *number, row);
        }
        let mut columns = [(); COLUMNS_AT_ONCE].map(|()| vec![0; width]);
        let mut sums = vec![[0; COLUMNS_AT_ONCE]; rows.len()];
        for layer in 0..self.depth {
            let (key, salt) = Self::layer_keys(seed, layer);
            for first in (0..width).step_by(COLUMNS_AT_ONCE) {
                for (number, column) in (first as u64..).zip(&mut columns) {
                    Self::line(key, number, column);
                }
                sums.fill([0; COLUMNS_AT_ONCE]);
                for start in (0..width).step_by(TILE_LENGTH) {
                    let piece = start..width.min(start + TILE_LENGTH);
                    let columns = columns.each_ref().map(|column| &column[piece.clone()]);
                    for (row, sums) in now.chunks(width).zip(&mut sums) {
                        let more = dots(&row[piece.clone()], columns);
                        *sums = std::array::from_fn(|index| sums[index] + more[index]);
                    }
                }
                for (to, sums) in next.chunks_mut(width).zip(&sums) {
                    for (number, sum) in (first..).zip(sums) {
                        to[number] = narrow(*sum, salt, number as u32).into();
                    }
                }
            }
            std::mem::swap(&mut now, &mut next);
        }
        now.chunks(width).map(digest_row).collect()
    }
}

/// Computes the dot product of `row` with each column. Auto-vectorized code is over twice as slow.
pub(super) fn dots<const N: usize>(row: &[i16], columns: [&[i16]; N]) -> [i32; N] {
    let row = row.as_chunks::<8>().0;
    let columns = columns.map(|column| &column.as_chunks::<8>().0[..row.len()]);
    let mut sums = [i32x4::ZERO; N];
    for (index, eight) in row.iter().enumerate() {
        for (sum, column) in sums.iter_mut().zip(columns) {
            *sum += i16x8::from_array(*eight).dot(i16x8::from_array(column[index]));
        }
    }
    sums.map(i32x4::reduce_add)
}

/// Narrows a sum to int8 by hashing all 32 bits. A plain cast is linear modulo 256, which would let
/// a prover multiply the matrices together first. Hashing the column too separates equal sums.
pub(super) fn narrow(sum: i32, salt: u32, column: u32) -> i8 {
    let mut x = (sum as u32).wrapping_add(salt).wrapping_add(column.wrapping_mul(0x9e37_79b9));
    x = (x ^ x >> 16).wrapping_mul(0x7feb_352d);
    x = (x ^ x >> 15).wrapping_mul(0x846c_a68b);
    (x >> 24) as i8
}

pub(super) fn digest_row(row: &[i16]) -> u64 {
    digest(row.as_chunks::<8>().0.iter().map(|eight| u64::from_le_bytes(eight.map(|x| x as u8))))
}
