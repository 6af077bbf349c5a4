//! One head's K and V at a tile of positions, and the two ways in which a product reads them.
//!
//! Few columns read the pages [`InPlace`]. Many first have the tile [`Packed`], so that they share
//! the work of transposing it. Both give the same vectors. For every byte that a product reads, it
//! prefetches one that comes later, since the processor cannot foresee the next block.

use super::TILE;
use super::operands::{Operands, PIECE_BYTES, Vector};
use super::positions::Mask;
use super::results::VALUES;
use crate::history::History;
use crate::pool::Layer;
use crate::simd::{CACHE_LINE_BYTES, Simd, prefetch};

/// Half a tile is a block of the default size, which few columns read front to back.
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

/// The values of a tile.
pub(super) trait Values<O: Operands> {
    /// Says that a loop is about to read so many bytes.
    fn before_loop(&mut self, _bytes: usize) {}

    /// Says that one turn of the loop is about to read so many bytes.
    fn before_turn(&mut self, _bytes: usize) {}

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

    /// The vectors that hold the words of a query.
    #[inline(always)]
    pub fn query_len<O: Operands>(&self) -> usize {
        (self.pieces * O::PIECE_WORDS).div_ceil(O::Simd::LANES)
    }

    /// The vectors of a column's state.
    #[inline(always)]
    pub fn state_len(&self) -> usize {
        VALUES + 2 * self.chunks
    }

    #[inline(always)]
    pub fn first_dim<O: Operands>(&self, chunk: usize) -> usize {
        self.last_chunk.min(chunk * O::CHUNK)
    }
}

/// One head of a tile, where it lies.
#[derive(Clone, Copy)]
pub(super) struct InPlace<'a, O> {
    operands: O,
    dims: Dims,
    rows: &'a [Rows; 2],
    offsets: [usize; 2],
    /// The next byte to prefetch.
    ahead: *const u8,
    /// How much it prefetches, in eighths of what it reads.
    eighths: usize,
}

impl<'a, O: Operands> InPlace<'a, O> {
    /// # Safety
    /// A head of `dims` must be readable at `offsets` in the rows of K, and of V, while this lives.
    #[inline(always)]
    pub unsafe fn new(operands: O, dims: Dims, rows: &'a [Rows; 2], offsets: [usize; 2]) -> Self {
        Self { operands, dims, rows, offsets, ahead: rows[0][0], eighths: 8 }
    }

    /// Has it prefetch from `ahead` on, as it is read.
    #[inline(always)]
    pub fn prefetching(self, ahead: *const u8, eighths: usize) -> Self {
        Self { ahead, eighths, ..self }
    }

    /// # Safety
    /// `group` must be below `TILE / LANES`, and `piece` below `Dims::pieces`.
    #[inline(always)]
    pub unsafe fn keys(&self, group: usize, piece: usize) -> O::Piece {
        // SAFETY: the caller vouches for the indices.
        unsafe {
            let rows = self.rows[0].get_unchecked(group * O::Simd::LANES..);
            let rows = rows.get_unchecked(..O::Simd::LANES);
            self.operands.keys(rows, self.offsets[0] + piece * PIECE_BYTES)
        }
    }
}

impl<O: Operands> Values<O> for InPlace<'_, O> {
    #[inline(always)]
    fn before_turn(&mut self, bytes: usize) {
        if bytes.is_multiple_of(CACHE_LINE_BYTES) && self.eighths == 8 {
            prefetch(self.ahead, bytes);
            return self.ahead = self.ahead.wrapping_add(bytes);
        }
        // Prefetching a line twice costs as much as fetching two.
        let skipped = self.ahead.addr().wrapping_neg() % CACHE_LINE_BYTES;
        let bytes = bytes * self.eighths / 8;
        prefetch(self.ahead.wrapping_add(skipped), bytes.saturating_sub(skipped));
        self.ahead = self.ahead.wrapping_add(bytes);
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
    /// `[pair of groups, word]`.
    keys: Vec<[Vector<O>; 2]>,
    /// `[chunk, word]`.
    values: Vec<[Vector<O>; 2]>,
    /// What is left to prefetch of the next tile, as addresses and sizes. The last comes first.
    ahead: Vec<(*const u8, usize)>,
    /// What one pass prefetches of a tile, out of `WHOLE`.
    share: usize,
}

impl<O: Operands> Packed<O> {
    const PAIRS: usize = TILE / O::Simd::LANES / 2;
    const WORDS: usize = TILE / O::DEPTH;
    const WHOLE: usize = 256;

    pub fn new(operands: O, dims: Dims) -> Self {
        let zeros = [operands.simd().splat(0.0); 2];
        Self {
            keys: vec![zeros; Self::PAIRS * dims.pieces * O::PIECE_WORDS],
            values: vec![zeros; dims.chunks * Self::WORDS],
            ahead: Vec::new(),
            share: Self::WHOLE,
        }
    }

    /// Copies a tile for some passes, which together prefetch `ahead`. It has the same dims.
    #[inline(always)]
    pub fn fill(&mut self, from: &InPlace<O>, ahead: [(*const u8, usize); 4], passes: usize) {
        self.share = Self::WHOLE.div_ceil(passes);
        self.ahead.clear();
        self.ahead.extend(ahead.into_iter().rev());
        let pairs = self.keys.chunks_exact_mut(from.dims.pieces * O::PIECE_WORDS);
        for (pair, keys) in pairs.enumerate() {
            for side in 0..2 {
                for (piece, words) in keys.chunks_exact_mut(O::PIECE_WORDS).enumerate() {
                    // SAFETY: the group is in the tile, and the piece is in the head.
                    let piece = unsafe { from.keys(2 * pair + side, piece) };
                    for (to, &word) in words.iter_mut().zip(piece.as_ref()) {
                        to[side] = word;
                    }
                }
            }
        }
        for (i, to) in self.values.iter_mut().enumerate() {
            // SAFETY: the word is in the tile, and the chunk is in the head.
            *to = unsafe { from.values(i % Self::WORDS, i / Self::WORDS) };
        }
    }

    /// Each word of the keys of two groups of positions.
    #[inline(always)]
    pub fn keys(&self, pair: usize) -> &[[Vector<O>; 2]] {
        let words = self.keys.len() / Self::PAIRS;
        &self.keys[pair * words..][..words]
    }
}

impl<O: Operands> Values<O> for Packed<O> {
    #[inline(always)]
    fn before_loop(&mut self, bytes: usize) {
        let mut wanted = (bytes * self.share / Self::WHOLE).next_multiple_of(CACHE_LINE_BYTES);
        while wanted > 0
            && let Some((start, left)) = self.ahead.last_mut()
        {
            let bytes = wanted.min(*left);
            prefetch(*start, bytes);
            (*start, *left, wanted) = (start.wrapping_add(bytes), *left - bytes, wanted - bytes);
            if *left == 0 {
                self.ahead.pop();
            }
        }
    }

    #[inline(always)]
    unsafe fn values(&self, word: usize, chunk: usize) -> [Vector<O>; 2] {
        // SAFETY: the caller vouches for the indices.
        unsafe { *self.values.get_unchecked(chunk * Self::WORDS + word) }
    }
}
