//! One pass of a few columns over a tile: scores, weights, and the weighted sum of the values.
//!
//! This is all of attention's arithmetic. Each of a column's sums runs in a lane of its own, in the
//! order of the dims or of the positions, and a position that it does not see adds exactly 0. So
//! its bits depend neither on the other columns nor on how the tile is read.

use std::ops::Range;

use super::operands::{Operands, PIECE_BYTES, Vector};
use super::positions::Mask;
use super::results::{REFERENCE, SUM, VALUES};
use super::tiles::{Ahead, Dims, Source};
use super::{Scoring, TILE};
use crate::simd::{MIN_LANES, Simd, math};

/// A score may exceed its column's reference by this much, so that references seldom move.
const HEADROOM: f32 = 16.0;

/// A column's scores, and then its weights, in as many of the vectors as a tile needs.
type Scores<O> = [Vector<O>; TILE / MIN_LANES];

pub(super) struct Pass<'a, O: Operands> {
    pub operands: O,
    pub dims: Dims,
    pub scoring: Scoring<'a>,
    /// What a dot product is multiplied by, before [`Scoring::cap`].
    pub factor: f32,
    /// The positions that each column sees.
    pub masks: &'a [Mask],
    /// Each column's words.
    pub queries: &'a [Vector<O>],
    /// Each column's state.
    pub states: &'a mut [Vector<O>],
    /// For K, and for V.
    pub ahead: &'a mut [Ahead; 2],
}

impl<O: Operands> Pass<'_, O> {
    const LANES: usize = O::Simd::LANES;
    const GROUPS: usize = TILE / Self::LANES;

    /// `C` is the number of columns, and `source` has a head of the pass's dims.
    #[inline(always)]
    pub fn run<const C: usize>(mut self, source: &impl Source<O>) {
        let masks: [Mask; C] = self.masks.as_chunks().0[0];
        let seen = masks.iter().fold(0, |seen, mask| seen | mask);
        if seen == 0 {
            return;
        }
        let zero = self.operands.simd().splat(0.0);
        let (mut scores, stride) = ([[zero; TILE / MIN_LANES]; C], VALUES + 2 * self.dims.chunks);
        assert!(self.states.len() == C * stride);
        for group in (0..Self::GROUPS).step_by(2) {
            self.score(source, group, &mut scores);
        }
        for (column, scores) in scores.iter_mut().enumerate() {
            self.weigh(scores, masks[column], column * stride..(column + 1) * stride);
        }

        let end = TILE - seen.leading_zeros() as usize;
        let words = seen.trailing_zeros() as usize / O::DEPTH..end.div_ceil(O::DEPTH);
        let mut chunk = 0;
        while chunk < self.dims.chunks {
            let has_room = const { 4 * C + 5 <= O::Simd::REGISTERS };
            chunk += if has_room && chunk + 2 <= self.dims.chunks {
                self.add_values::<C, 2>(source, &scores, words.clone(), chunk)
            } else {
                self.add_values::<C, 1>(source, &scores, words.clone(), chunk)
            };
        }
    }

    /// Takes the dot products with the keys of two groups of positions.
    #[inline(always)]
    fn score<const C: usize>(
        &mut self,
        source: &impl Source<O>,
        group: usize,
        scores: &mut [Scores<O>; C],
    ) {
        let (operands, simd) = (self.operands, self.operands.simd());
        let queries = simd.lanes(self.queries);
        let (stride, pace) = (queries.len() / C, 2 * Self::LANES * PIECE_BYTES / source.passes());
        assert!(self.dims.pieces * O::PIECE_WORDS <= stride);
        let (mut dots, mut ahead) = ([[simd.splat(0.0); 2]; C], self.ahead[0]);
        for piece in 0..self.dims.pieces {
            ahead.advance(pace);
            // SAFETY: the groups are in the tile, and the piece is in the head.
            let (a, b) = unsafe { (source.keys(group, piece), source.keys(group + 1, piece)) };
            for word in 0..O::PIECE_WORDS {
                for (column, dots) in dots.iter_mut().enumerate() {
                    let index = column * stride + piece * O::PIECE_WORDS + word;
                    // SAFETY: the largest index is checked above.
                    let query = simd.splat(unsafe { *queries.get_unchecked(index) });
                    dots[0] = operands.dot(a.as_ref()[word], query, dots[0]);
                    dots[1] = operands.dot(b.as_ref()[word], query, dots[1]);
                }
            }
        }
        self.ahead[0] = ahead;
        for (scores, dots) in scores.iter_mut().zip(dots) {
            scores[group] = simd.mul(dots[0], simd.splat(self.factor));
            scores[group + 1] = simd.mul(dots[1], simd.splat(self.factor));
        }
    }

    /// Turns one column's scores into weights, as words, and adds them to its sum.
    #[inline(always)]
    fn weigh(&mut self, scores: &mut Scores<O>, mask: Mask, state: Range<usize>) {
        let (operands, simd) = (self.operands, self.operands.simd());
        let (scores, state) = (&mut scores[..Self::GROUPS], &mut self.states[state]);
        self.scoring.cap(simd, scores);
        if mask != Mask::MAX {
            for (group, score) in scores.iter_mut().enumerate() {
                *score = simd.select(mask >> (group * Self::LANES), *score, f32::NEG_INFINITY);
            }
        }
        let mut max = scores[0];
        for &score in &scores[1..] {
            max = simd.max(max, score);
        }
        if simd.any_greater(max, simd.add(state[REFERENCE], simd.splat(HEADROOM))) {
            let raised = simd.splat(simd.lanes(&[max]).iter().fold(f32::MIN, |a, &b| a.max(b)));
            let factor = math::exp2(simd, simd.sub(state[REFERENCE], raised));
            state[REFERENCE] = raised;
            for sum in &mut state[SUM..] {
                *sum = simd.mul(*sum, factor);
            }
        }
        for score in scores.iter_mut() {
            *score = math::exp2(simd, simd.sub(*score, state[REFERENCE]));
        }
        // The sum is that of the rounded weights, so that they still add up to 1 in the end.
        let ones = operands.words(&[simd.splat(1.0); 2]);
        for i in 0..Self::GROUPS / O::DEPTH {
            scores[i] = operands.words(&scores[i * O::DEPTH..]);
            state[SUM] = operands.dot(scores[i], ones, state[SUM]);
        }
    }

    /// Adds the weighted values of the `W` chunks from `first` on, and returns `W`.
    #[inline(always)]
    fn add_values<const C: usize, const W: usize>(
        &mut self,
        source: &impl Source<O>,
        weights: &[Scores<O>; C],
        words: Range<usize>,
        first: usize,
    ) -> usize {
        let (operands, simd) = (self.operands, self.operands.simd());
        let (stride, pace) =
            (self.states.len() / C, O::DEPTH * W * O::CHUNK_BYTES / source.passes());
        let stored = &mut self.states[VALUES + 2 * first..];
        let (mut sums, mut ahead) = ([[[simd.splat(0.0); 2]; W]; C], self.ahead[1]);
        for (column, sums) in sums.iter_mut().enumerate() {
            *sums = stored[column * stride..].as_chunks().0.as_chunks().0[0];
        }
        for word in words.start..words.end.min(TILE / O::DEPTH) {
            ahead.advance(pace);
            let mut values = [[simd.splat(0.0); 2]; W];
            for (chunk, values) in values.iter_mut().enumerate() {
                // SAFETY: the word is in the tile, and the chunk is in the head.
                *values = unsafe { source.values(word, first + chunk) };
            }
            for (sums, weights) in sums.iter_mut().zip(weights) {
                let weight = simd.splat(simd.lanes(weights)[word]);
                for (sum, &value) in sums.as_flattened_mut().iter_mut().zip(values.as_flattened()) {
                    *sum = operands.dot(value, weight, *sum);
                }
            }
        }
        self.ahead[1] = ahead;
        for (column, sums) in sums.into_iter().enumerate() {
            stored[column * stride..].as_chunks_mut().0.as_chunks_mut().0[0] = sums;
        }
        W
    }
}
