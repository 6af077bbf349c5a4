//! The pass of a few columns over a tile: scores, weights, and the weighted sum of the values.
//!
//! This is all of attention's arithmetic. Each of a column's sums runs in lanes of its own, in the
//! order of the dims or of the positions, and a position that it does not see adds exactly 0. Its
//! reference moves only between two halves of a tile. So its bits depend neither on the other
//! columns nor on how the tile is read. That takes finite values, since 0 times NaN is NaN.

use std::ops::Range;

use super::operands::{Operands, PIECE_BYTES, Vector};
use super::positions::Mask;
use super::results::{REFERENCE, SUM, VALUES};
use super::tiles::{Dims, HALF, InPlace, Packed, Values};
use super::{Scoring, TILE};
use crate::simd::{Simd, math};

/// A score may exceed its column's reference by this much, so that references seldom move.
const HEADROOM: f32 = 16.0;

/// What all the passes of a call have in common.
#[derive(Clone, Copy)]
pub(super) struct Pass<'a, O> {
    pub operands: O,
    pub dims: Dims,
    pub scoring: Scoring<'a>,
    /// What a dot product is multiplied by, before [`Scoring::cap`].
    pub factor: f32,
}

impl<O: Operands> Pass<'_, O> {
    const LANES: usize = O::Simd::LANES;
    /// The vectors of a column's scores.
    pub const GROUPS: usize = TILE / Self::LANES;

    /// Adds a whole tile to `C` columns.
    #[inline(always)]
    pub fn run<const C: usize>(
        self,
        source: &mut Packed<O>,
        masks: &[Mask; C],
        queries: &[Vector<O>],
        scores: &mut [Vector<O>],
        states: &mut [Vector<O>],
    ) {
        let seen = masks.iter().fold(0, |seen, mask| seen | mask);
        if seen == 0 {
            return;
        }
        let (scores, len) = (&mut scores[..C * Self::GROUPS], self.dims.state_len());
        let states = &mut states[..C * len];
        for pair in 0..Self::GROUPS / 2 {
            self.score_packed::<C>(source, pair, queries, scores);
        }
        let mut is_raised = false;
        for (column, &mask) in masks.iter().enumerate() {
            let scores = &mut scores[column * Self::GROUPS..][..Self::GROUPS];
            let state = &mut states[column * len..][..len];
            self.weigh(0, mask, scores, state);
            is_raised |= self.exceeds(self.finish_scores(1, mask, scores), state);
        }
        // The first half's values are added before any reference moves.
        for halves in [if is_raised { 0..1 } else { 0..0 }, usize::from(is_raised)..2] {
            if halves.end == 2 {
                for column in 0..C {
                    let scores = &mut scores[column * Self::GROUPS..][..Self::GROUPS];
                    let state = &mut states[column * len..][..len];
                    if is_raised {
                        self.raise(1, scores, state);
                    }
                    self.exponentiate(1, scores, state);
                }
            }
            self.add_values::<C>(source, halves, seen, scores, states);
        }
    }

    /// Scores one half of a tile for `C` columns.
    #[inline(always)]
    pub fn score_half<const C: usize>(
        self,
        source: &mut InPlace<O>,
        half: usize,
        queries: &[Vector<O>],
        scores: &mut [Vector<O>],
    ) {
        for group in Self::groups(half) {
            self.score_in_place::<C>(source, group, queries, scores);
        }
    }

    /// Turns one half of a column's scores into weights, and adds them to its sum.
    #[inline(always)]
    pub fn weigh(self, half: usize, mask: Mask, scores: &mut [Vector<O>], state: &mut [Vector<O>]) {
        if self.exceeds(self.finish_scores(half, mask, scores), state) {
            self.raise(half, scores, state);
        }
        self.exponentiate(half, scores, state);
    }

    /// Adds the weighted values of some halves to `C` columns, which see no position but `seen`.
    #[inline(always)]
    pub fn add_values<const C: usize>(
        self,
        source: &mut impl Values<O>,
        halves: Range<usize>,
        seen: Mask,
        weights: &[Vector<O>],
        states: &mut [Vector<O>],
    ) {
        let start = (halves.start * HALF).max(seen.trailing_zeros() as usize);
        let end = (halves.end * HALF).min(TILE - seen.leading_zeros() as usize);
        let (words, mut chunk) = (start / O::DEPTH..end.div_ceil(O::DEPTH), 0);
        while chunk < self.dims.chunks && start < end {
            let has_room = const { 4 * C + 5 <= O::Simd::REGISTERS };
            chunk += if has_room && chunk + 2 <= self.dims.chunks {
                self.add_chunks::<C, 2>(source, words.clone(), chunk, weights, states)
            } else {
                self.add_chunks::<C, 1>(source, words.clone(), chunk, weights, states)
            };
        }
    }

    #[inline(always)]
    fn groups(half: usize) -> Range<usize> {
        half * (HALF / Self::LANES)..(half + 1) * (HALF / Self::LANES)
    }

    /// Takes the dot products with the keys of a group: one vector of positions. The even and the
    /// odd words are summed apart, so that even one column has two chains to overlap.
    #[inline(always)]
    fn score_in_place<const C: usize>(
        self,
        source: &mut InPlace<O>,
        group: usize,
        queries: &[Vector<O>],
        scores: &mut [Vector<O>],
    ) {
        let (operands, simd) = (self.operands, self.operands.simd());
        let stride = self.dims.query_len::<O>() * Self::LANES;
        let queries = &simd.lanes(queries)[..C * stride];
        let scores = &mut scores[..C * Self::GROUPS];
        assert!(group < Self::GROUPS);
        let mut dots = [[simd.splat(0.0); 2]; C];
        for piece in 0..self.dims.pieces {
            source.before_turn(Self::LANES * PIECE_BYTES);
            // SAFETY: the group is in the tile, and the piece is in the head.
            let keys = unsafe { source.keys(group, piece) };
            for (word, &keys) in keys.as_ref().iter().enumerate() {
                for (column, dots) in dots.iter_mut().enumerate() {
                    let index = column * stride + piece * O::PIECE_WORDS + word;
                    // SAFETY: a query has the words of all the pieces.
                    let query = simd.splat(unsafe { *queries.get_unchecked(index) });
                    dots[word % 2] = operands.dot(keys, query, dots[word % 2]);
                }
            }
        }
        for (column, [even, odd]) in dots.into_iter().enumerate() {
            let score = simd.mul(simd.add(even, odd), simd.splat(self.factor));
            scores[column * Self::GROUPS + group] = score;
        }
    }

    /// The same sums for a pair of groups, one chain after the other.
    #[inline(always)]
    fn score_packed<const C: usize>(
        self,
        source: &mut Packed<O>,
        pair: usize,
        queries: &[Vector<O>],
        scores: &mut [Vector<O>],
    ) {
        let (operands, simd) = (self.operands, self.operands.simd());
        let stride = self.dims.query_len::<O>() * Self::LANES;
        let queries = simd.lanes(queries)[..C * stride].as_ptr();
        for chain in 0..2 {
            source.before_loop(Self::LANES * self.dims.pieces * PIECE_BYTES);
            let (mut dots, mut words) = ([[simd.splat(0.0); 2]; C], queries.wrapping_add(chain));
            for keys in source.keys(pair).chunks_exact(2) {
                let [a, b] = keys[chain];
                for (column, dots) in dots.iter_mut().enumerate() {
                    // SAFETY: a query has as many words as a key.
                    let query = simd.splat(unsafe { *words.add(column * stride) });
                    *dots = [operands.dot(a, query, dots[0]), operands.dot(b, query, dots[1])];
                }
                words = words.wrapping_add(2);
            }
            for (column, dots) in dots.into_iter().enumerate() {
                let scores = &mut scores[column * Self::GROUPS + 2 * pair..][..2];
                for (score, dot) in scores.iter_mut().zip(dots) {
                    let whole = simd.mul(simd.add(*score, dot), simd.splat(self.factor));
                    *score = if chain == 0 { dot } else { whole };
                }
            }
        }
    }

    /// Caps and masks one half of a column's scores. Returns their maximum in each lane.
    #[inline(always)]
    fn finish_scores(self, half: usize, mask: Mask, scores: &mut [Vector<O>]) -> Vector<O> {
        let simd = self.operands.simd();
        self.scoring.cap(simd, &mut scores[Self::groups(half)]);
        if mask != Mask::MAX {
            for group in Self::groups(half) {
                let bits = mask >> (group * Self::LANES);
                scores[group] = simd.select(bits, scores[group], f32::NEG_INFINITY);
            }
        }
        self.max(half, scores)
    }

    #[inline(always)]
    fn max(self, half: usize, scores: &[Vector<O>]) -> Vector<O> {
        let scores = &scores[Self::groups(half)];
        let mut max = scores[0];
        for &score in &scores[1..] {
            max = self.operands.simd().max(max, score);
        }
        max
    }

    #[inline(always)]
    fn exceeds(self, max: Vector<O>, state: &[Vector<O>]) -> bool {
        let simd = self.operands.simd();
        simd.any_greater(max, simd.add(state[REFERENCE], simd.splat(HEADROOM)))
    }

    /// Moves a column's reference to a half's largest score, if that exceeds the headroom.
    #[inline(always)]
    fn raise(self, half: usize, scores: &[Vector<O>], state: &mut [Vector<O>]) {
        let (simd, max) = (self.operands.simd(), self.max(half, scores));
        if self.exceeds(max, state) {
            let raised = simd.splat(simd.lanes(&[max]).iter().fold(f32::MIN, |a, &b| a.max(b)));
            let factor = math::exp2(simd, simd.sub(state[REFERENCE], raised));
            state[REFERENCE] = raised;
            for sum in &mut state[SUM..] {
                *sum = simd.mul(*sum, factor);
            }
        }
    }

    /// Leaves a half's weights as words, which follow those of the half before.
    #[inline(always)]
    fn exponentiate(self, half: usize, scores: &mut [Vector<O>], state: &mut [Vector<O>]) {
        let (operands, simd) = (self.operands, self.operands.simd());
        // The sum is that of the rounded weights, so that they still add up to 1 in the end.
        let (ones, count) = (operands.words(&[simd.splat(1.0); 2]), Self::LANES / O::DEPTH);
        for group in Self::groups(half) {
            let weights = math::exp2(simd, simd.sub(scores[group], state[REFERENCE]));
            let words = [operands.words(&[weights, simd.splat(0.0)])];
            state[SUM] = operands.dot(words[0], ones, state[SUM]);
            simd.lanes_mut(scores)[group * count..][..count]
                .copy_from_slice(&simd.lanes(&words)[..count]);
        }
    }

    /// Takes the `W` chunks from `first` on, and returns `W`.
    #[inline(always)]
    fn add_chunks<const C: usize, const W: usize>(
        self,
        source: &mut impl Values<O>,
        words: Range<usize>,
        first: usize,
        weights: &[Vector<O>],
        states: &mut [Vector<O>],
    ) -> usize {
        let (operands, simd, len) = (self.operands, self.operands.simd(), self.dims.state_len());
        let weights = &simd.lanes(weights)[..C * TILE];
        let stored = states[..C * len][VALUES + 2 * first..].as_mut_ptr();
        let stored = |column: usize| stored.wrapping_add(column * len).cast();
        let mut sums = [[[simd.splat(0.0); 2]; W]; C];
        for (column, sums) in sums.iter_mut().enumerate() {
            // SAFETY: the chunks are in the column's state.
            *sums = unsafe { *stored(column) };
        }
        source.before_loop(words.len() * O::DEPTH * W * O::CHUNK_BYTES);
        for word in words.start..words.end.min(TILE / O::DEPTH) {
            source.before_turn(O::DEPTH * W * O::CHUNK_BYTES);
            let mut values = [[simd.splat(0.0); 2]; W];
            for (chunk, values) in values.iter_mut().enumerate() {
                // SAFETY: the word is in the tile, and the chunk is in the head.
                *values = unsafe { source.values(word, first + chunk) };
            }
            for (column, sums) in sums.iter_mut().enumerate() {
                // SAFETY: each column has a tile of weights.
                let weight = simd.splat(unsafe { *weights.get_unchecked(column * TILE + word) });
                for (sum, &value) in sums.as_flattened_mut().iter_mut().zip(values.as_flattened()) {
                    *sum = operands.dot(value, weight, *sum);
                }
            }
        }
        for (column, sums) in sums.into_iter().enumerate() {
            // SAFETY: as above.
            unsafe { *stored(column) = sums };
        }
        W
    }
}
