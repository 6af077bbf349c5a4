//! One head's K and V at a tile of positions, and the two ways in which a product reads them.
//!
//! Few columns read the pages [`InPlace`]. Many first have the tile [`Packed`], so that they share
//! the work of transposing it. Both give the same vectors. For every byte that a product reads, it
//! prefetches one of the next tile, which the processor could not foresee.

use super::TILE;
use super::operands::{Operands, PIECE_BYTES, Vector};
use super::positions::Mask;
use crate::history::History;
use crate::pool::Layer;
use crate::simd::{Simd, prefetch};

/// A tile is prefetched in two halves, since each is a block of the default size.
pub(super) const HALF: usize = TILE / 2;

/// The address of each position's K, or V.
pub(super) type Rows = [*const u8; TILE];

/// Where a tile lies in the pages.
pub(super) struct Location {
    pub start: usize,
    /// The positions that the task reads. The rows of the others repeat one of these.
    pub mask: Mask,
    /// K and V of head 0.
    pub rows: [Rows; 2],
    /// Whether each half is read whole, and its positions lie side by side.
    pub is_contiguous: [bool; 2],
}

impl Location {
    #[inline(always)]
    pub fn new(layer: &Layer, history: &History, (start, mask): (usize, Mask)) -> Self {
        let planes = [layer.keys(), layer.values()];
        let (any, _) = history.run(start + mask.trailing_zeros() as usize);
        let mut rows = planes.map(|plane| [plane.at(any, 0).cast_const(); TILE]);
        let mut is_contiguous = [false; 2];
        for (half, first) in [0, HALF].into_iter().enumerate() {
            if (mask >> first).trailing_ones() as usize >= HALF
                && let (slot, HALF..) = history.run(start + first)
            {
                is_contiguous[half] = true;
                for (rows, plane) in rows.iter_mut().zip(planes) {
                    for (i, row) in rows[first..][..HALF].iter_mut().enumerate() {
                        *row = plane.at(slot, 0).wrapping_add(i * plane.token_stride);
                    }
                }
                continue;
            }
            for i in (first..first + HALF).filter(|i| mask >> i & 1 == 1) {
                let (slot, _) = history.run(start + i);
                (rows[0][i], rows[1][i]) = (planes[0].at(slot, 0), planes[1].at(slot, 0));
            }
        }
        Self { start, mask, rows, is_contiguous }
    }
}

/// The next bytes to prefetch of one head's K, or V, in both halves of a tile.
#[derive(Clone, Copy)]
pub(super) struct Ahead(pub [*const u8; 2]);

impl Ahead {
    #[inline(always)]
    pub fn advance(&mut self, bytes: usize) {
        for half in &mut self.0 {
            prefetch(*half, bytes / 2);
            *half = half.wrapping_add(bytes / 2);
        }
    }
}

/// The operands of a tile. `Dims` are the sizes that it was made for.
pub(super) trait Source<O: Operands> {
    /// How many passes share the prefetching of a tile.
    fn passes(&self) -> usize;

    /// # Safety
    /// `group` must be below `TILE / LANES`, and `piece` below `Dims::pieces`.
    unsafe fn keys(&self, group: usize, piece: usize) -> O::Piece;

    /// # Safety
    /// `word` must be below `TILE / DEPTH`, and `chunk` below `Dims::chunks`.
    unsafe fn values(&self, word: usize, chunk: usize) -> [Vector<O>; 2];
}

/// The size of a head, as the products count it.
#[derive(Clone, Copy)]
pub(super) struct Dims {
    /// The pieces of a key.
    pub pieces: usize,
    /// The chunks of a value.
    pub chunks: usize,
    /// The dim at which the last chunk begins. It may overlap the one before it.
    pub last_chunk: usize,
}

impl Dims {
    /// The sizes must [`Operands::fit`].
    pub fn new<O: Operands>(key_dim: usize, value_dim: usize) -> Self {
        assert!(O::fit(key_dim, value_dim));
        Self {
            pieces: key_dim * size_of::<O::Element>() / PIECE_BYTES,
            chunks: value_dim.div_ceil(O::CHUNK),
            last_chunk: value_dim - O::CHUNK,
        }
    }

    #[inline(always)]
    pub fn first_dim<O: Operands>(&self, chunk: usize) -> usize {
        self.last_chunk.min(chunk * O::CHUNK)
    }
}

/// Rows that have a head of `dims` at `offsets`, for K and for V.
#[derive(Clone, Copy)]
pub(super) struct InPlace<'a, O> {
    pub operands: O,
    pub dims: Dims,
    pub rows: &'a [Rows; 2],
    pub offsets: [usize; 2],
}

impl<O: Operands> Source<O> for InPlace<'_, O> {
    #[inline(always)]
    fn passes(&self) -> usize {
        1
    }

    #[inline(always)]
    unsafe fn keys(&self, group: usize, piece: usize) -> O::Piece {
        // SAFETY: the caller vouches for the indices.
        unsafe {
            let rows = self.rows[0].get_unchecked(group * O::Simd::LANES..);
            let rows = rows.get_unchecked(..O::Simd::LANES);
            self.operands.keys(rows, self.offsets[0] + piece * PIECE_BYTES)
        }
    }

    #[inline(always)]
    unsafe fn values(&self, word: usize, chunk: usize) -> [Vector<O>; 2] {
        let offset = self.offsets[1] + self.dims.first_dim::<O>(chunk) * size_of::<O::Element>();
        // SAFETY: the caller vouches for the indices.
        unsafe {
            let rows = self.rows[1].get_unchecked(word * O::DEPTH..).get_unchecked(..O::DEPTH);
            self.operands.values(rows, offset)
        }
    }
}

/// A copy of a tile's operands.
pub(super) struct Packed<O: Operands> {
    /// `[piece, group]`.
    keys: Vec<O::Piece>,
    /// `[chunk, word]`.
    values: Vec<[Vector<O>; 2]>,
    passes: usize,
}

impl<O: Operands> Packed<O> {
    const GROUPS: usize = TILE / O::Simd::LANES;
    const WORDS: usize = TILE / O::DEPTH;

    pub fn new() -> Self {
        Self { keys: Vec::new(), values: Vec::new(), passes: 1 }
    }

    #[inline(always)]
    pub fn fill(&mut self, from: &InPlace<O>, passes: usize) {
        let Dims { pieces, chunks, .. } = from.dims;
        let (keys, values) = (pieces * Self::GROUPS, chunks * Self::WORDS);
        self.passes = passes;
        self.keys.clear();
        self.values.clear();
        self.keys.reserve(keys);
        self.values.reserve(values);
        // SAFETY: the indices are within `dims`, and the loops write all that the lengths cover.
        unsafe {
            for (i, to) in self.keys.spare_capacity_mut()[..keys].iter_mut().enumerate() {
                to.write(from.keys(i % Self::GROUPS, i / Self::GROUPS));
            }
            let spare = &mut self.values.spare_capacity_mut()[..values];
            for (chunk, words) in spare.chunks_exact_mut(Self::WORDS).enumerate() {
                for (word, to) in words.iter_mut().enumerate() {
                    to.write(from.values(word, chunk));
                }
            }
            self.keys.set_len(keys);
            self.values.set_len(values);
        }
    }
}

impl<O: Operands> Source<O> for Packed<O> {
    #[inline(always)]
    fn passes(&self) -> usize {
        self.passes
    }

    #[inline(always)]
    unsafe fn keys(&self, group: usize, piece: usize) -> O::Piece {
        // SAFETY: the caller vouches for the indices.
        unsafe { *self.keys.get_unchecked(piece * Self::GROUPS + group) }
    }

    #[inline(always)]
    unsafe fn values(&self, word: usize, chunk: usize) -> [Vector<O>; 2] {
        // SAFETY: the caller vouches for the indices.
        unsafe { *self.values.get_unchecked(chunk * Self::WORDS + word) }
    }
}
