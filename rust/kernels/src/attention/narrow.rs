//! Attention for few columns, as in decoding: one pass over the pages, in place.
//!
//! A vector runs along the head's dimension. For each tile of 16 positions the kernel scores all
//! heads, turns the scores into weights, and adds up all heads' values. That is the order in which
//! a block lies in memory. For every byte that it reads, it prefetches one of the next tile, which
//! the processor could not foresee.
//!
//! A head that is no whole number of chunks ends in a chunk that overlaps the one before it. The
//! query is zero in the overlap, and the overlapped values just come out twice.

use std::marker::PhantomData;
use std::ops::Range;

use super::results::{NO_REFERENCE, Part, Results};
use super::schedule::{Task, pieces};
use super::{Column, Inputs};
use crate::element::Element;
use crate::pool::{LayerShape, MAX_HEAD_DIM, Plane};
use crate::simd::{Simd, math, prefetch};
use crate::step::History;

/// Positions in a tile.
pub(super) const TILE: usize = 16;
/// A score may exceed its column's reference by this much, so that references seldom move.
const HEADROOM: f32 = 16.0;

/// Whether this kernel can take so many columns per KV head, and is the faster one.
pub(super) fn suits(shape: LayerShape, columns: usize, lanes: usize) -> bool {
    shape.key_dim.min(shape.value_dim) >= 2 * lanes && columns < 2 * lanes
}

/// Where a tile's K, or its V, lies for one head. Positions past the end repeat the last.
#[derive(Clone, Copy)]
struct Tile([*const u8; TILE]);

impl Tile {
    #[inline(always)]
    fn keys_and_values(inputs: &Inputs, history: &History, start: usize, end: usize) -> [Self; 2] {
        let (mut keys, mut values) = (
            Self([std::ptr::null(); TILE]),
            Self([std::ptr::null(); TILE]),
        );
        for i in 0..TILE {
            let slot = history.slot((start + i).min(end - 1));
            keys.0[i] = inputs.layer.keys.at(slot, 0);
            values.0[i] = inputs.layer.values.at(slot, 0);
        }
        [keys, values]
    }
}

/// One pass of some columns over one head of a tile.
#[derive(Clone, Copy)]
struct Pass<'a> {
    tile: &'a Tile,
    /// From the tile's head 0 to this head.
    head_bytes: usize,
    /// The first byte to prefetch.
    ahead: *const u8,
    column: usize,
}

/// A thread's working memory. Heads are kept as `[column, half, chunk]`.
pub(super) struct Narrow<'a, S: Simd, E> {
    simd: S,
    inputs: &'a Inputs<'a>,
    key_chunks: usize,
    value_chunks: usize,
    columns: Vec<Column>,
    queries: Vec<S::Vector>,
    /// `[column, TILE]` floats: a tile's scores, and then its weights.
    scores: Vec<S::Vector>,
    references: Vec<f32>,
    /// For each column, lanes that add up to the sum of its weights.
    sums: Vec<S::Vector>,
    values: Vec<S::Vector>,
    element: PhantomData<E>,
}

impl<'a, S: Simd, E: Element> Narrow<'a, S, E> {
    const CHUNK: usize = 2 * S::LANES;
    const HALF_BYTES: usize = S::LANES * size_of::<E>();
    const TILE_VECTORS: usize = TILE / S::LANES;
    /// A pass keeps 4 sums and 1 operand in registers for each of its columns.
    const MAX_PASS_COLUMNS: usize = if S::REGISTERS >= 32 { 4 } else { 3 };

    pub fn new(simd: S, inputs: &'a Inputs) -> Self {
        Self {
            simd,
            inputs,
            key_chunks: inputs.layer.shape.key_dim.div_ceil(Self::CHUNK),
            value_chunks: inputs.layer.shape.value_dim.div_ceil(Self::CHUNK),
            columns: Vec::new(),
            queries: Vec::new(),
            scores: Vec::new(),
            references: Vec::new(),
            sums: Vec::new(),
            values: Vec::new(),
            element: PhantomData,
        }
    }

    /// Runs a task of the schedule, which this kernel [`suits`].
    pub fn run(&mut self, task: &Task, results: &Results<E>) {
        let (simd, inputs) = (self.simd, self.inputs);
        let history = &inputs.step.histories[task.segment.row];
        let Range { start, end } = task.segment.positions;
        simd.enable(
            #[inline(always)]
            || {
                self.begin(task);
                let mut next = Tile::keys_and_values(inputs, history, start, end);
                for positions in pieces(start..end, TILE) {
                    let [keys, values] = next;
                    next = Tile::keys_and_values(inputs, history, positions.end, end);
                    simd.enable(
                        #[inline(always)]
                        || self.score_heads(task, &keys, &next[0], positions.len()),
                    );
                    self.weigh(positions.start);
                    simd.enable(
                        #[inline(always)]
                        || self.add_heads(task, &values, &next[1], positions.len()),
                    );
                }
                self.end(task, results);
            },
        );
    }

    #[inline(always)]
    fn begin(&mut self, task: &Task) {
        let (simd, dim) = (self.simd, self.inputs.layer.shape.key_dim);
        self.inputs.columns(task, &mut self.columns);
        let (columns, zero) = (self.columns.len(), simd.splat(0.0));
        refill(&mut self.scores, columns * Self::TILE_VECTORS, zero);
        refill(&mut self.references, columns, NO_REFERENCE);
        refill(&mut self.sums, columns, zero);
        refill(&mut self.values, columns * 2 * self.value_chunks, zero);

        let factor = simd.splat(self.inputs.scoring.query_factor());
        let (last, overlap) = (
            (self.key_chunks - 1) * Self::CHUNK,
            self.key_chunks * Self::CHUNK - dim,
        );
        let mut query = [E::default(); MAX_HEAD_DIM];
        self.queries.clear();
        self.queries.reserve(columns * 2 * self.key_chunks);
        for &column in &self.columns {
            self.inputs.query(column, &mut query);
            if overlap > 0 {
                query.copy_within(last..dim, last + overlap);
                query[last..last + overlap].fill(E::default());
            }
            for half in 0..2 {
                for chunk in query.chunks_exact(Self::CHUNK).take(self.key_chunks) {
                    // SAFETY: the slice is one chunk.
                    self.queries.push(
                        simd.mul(unsafe { E::load_half(simd, chunk.as_ptr(), half) }, factor),
                    );
                }
            }
        }
    }

    /// The passes over a tile, and how many columns each takes.
    #[inline(always)]
    fn passes<'t>(
        &self,
        task: &Task,
        plane: &Plane,
        tile: &'t Tile,
        next: &Tile,
    ) -> impl Iterator<Item = (Pass<'t>, usize)> + use<'t, S, E> {
        let per_head = task.segment.tokens.len() * self.inputs.group;
        let width = per_head.div_ceil(per_head.div_ceil(Self::MAX_PASS_COLUMNS));
        let (stride, next, columns) = (plane.head_stride, next.0[0], self.columns.len());
        let (mut column, mut head_end, mut head_bytes) =
            (0, per_head, task.kv_heads.start * stride);
        std::iter::from_fn(move || {
            if column == head_end {
                if column == columns {
                    return None;
                }
                (head_end, head_bytes) = (head_end + per_head, head_bytes + stride);
            }
            let pass = Pass {
                tile,
                head_bytes,
                ahead: next.wrapping_add(head_bytes),
                column,
            };
            column = head_end.min(column + width);
            Some((pass, column - pass.column))
        })
    }

    #[inline(always)]
    fn score_heads(&mut self, task: &Task, keys: &Tile, next: &Tile, count: usize) {
        for (pass, columns) in self.passes(task, &self.inputs.layer.keys, keys, next) {
            match columns {
                1 => self.score::<1>(pass, count),
                2 => self.score::<2>(pass, count),
                3 => self.score::<3>(pass, count),
                _ => self.score::<4>(pass, count),
            }
        }
    }

    /// Scores `count` positions for `C` columns, four positions at a time.
    #[inline(always)]
    fn score<const C: usize>(&mut self, pass: Pass, count: usize) {
        let (simd, chunks) = (self.simd, self.key_chunks);
        let last = self.inputs.layer.shape.key_dim - Self::CHUNK;
        let queries = self.queries[pass.column * 2 * chunks..][..C * 2 * chunks].as_ptr();
        let scores = &mut simd.lanes_mut(&mut self.scores)[pass.column * TILE..][..C * TILE];
        let mut ahead = pass.ahead;
        for (i, keys) in pass
            .tile
            .0
            .as_chunks::<4>()
            .0
            .iter()
            .enumerate()
            .take(count.div_ceil(4))
        {
            let mut dots = [[simd.splat(0.0); 4]; C];
            for half in 0..2 {
                for chunk in 0..chunks {
                    prefetch(ahead, 4 * Self::HALF_BYTES);
                    ahead = ahead.wrapping_add(4 * Self::HALF_BYTES);
                    let offset = last.min(chunk * Self::CHUNK);
                    for (position, key) in keys.iter().enumerate() {
                        // SAFETY: the slot and the head are in the pool, and the chunk in the head.
                        let key = unsafe {
                            E::load_half(
                                simd,
                                key.add(pass.head_bytes).cast::<E>().add(offset),
                                half,
                            )
                        };
                        for (column, dots) in dots.iter_mut().enumerate() {
                            // SAFETY: the slice above has `2 * chunks` vectors for each column.
                            let query =
                                unsafe { *queries.add((column * 2 + half) * chunks + chunk) };
                            dots[position] = simd.mul_add(query, key, dots[position]);
                        }
                    }
                }
            }
            for (column, dots) in dots.into_iter().enumerate() {
                scores[column * TILE + 4 * i..][..4].copy_from_slice(&simd.sum_each(dots));
            }
        }
    }

    /// Turns the scores of the tile at `start` into weights.
    #[inline(always)]
    fn weigh(&mut self, start: usize) {
        let simd = self.simd;
        self.inputs.scoring.cap(simd, &mut self.scores);
        for (i, scores) in self.scores.chunks_exact_mut(Self::TILE_VECTORS).enumerate() {
            let visible = self.columns[i].end.saturating_sub(start);
            if visible < TILE {
                simd.lanes_mut(scores)[visible..].fill(f32::NEG_INFINITY);
            }
            let (reference, sum) = (&mut self.references[i], &mut self.sums[i]);
            let mut max = scores[0];
            for &score in &scores[1..] {
                max = simd.max(max, score);
            }
            if simd.any_greater(max, simd.splat(*reference + HEADROOM)) {
                let raised = simd
                    .lanes(&[max])
                    .iter()
                    .fold(*reference, |max, &score| max.max(score));
                let factor = math::exp2(simd, simd.splat(*reference - raised));
                (*reference, *sum) = (raised, simd.mul(*sum, factor));
                for value in &mut self.values[i * 2 * self.value_chunks..][..2 * self.value_chunks]
                {
                    *value = simd.mul(*value, factor);
                }
            }
            for score in scores {
                *score = math::exp2(simd, simd.sub(*score, simd.splat(*reference)));
                *sum = simd.add(*sum, *score);
            }
        }
    }

    #[inline(always)]
    fn add_heads(&mut self, task: &Task, values: &Tile, next: &Tile, count: usize) {
        for (pass, columns) in self.passes(task, &self.inputs.layer.values, values, next) {
            match columns {
                1 => self.add::<1>(pass, count),
                2 => self.add::<2>(pass, count),
                3 => self.add::<3>(pass, count),
                _ => self.add::<4>(pass, count),
            }
        }
    }

    /// Adds the weighted values of `count` positions for `C` columns, in spans of chunks.
    #[inline(always)]
    fn add<const C: usize>(&mut self, mut pass: Pass, count: usize) {
        let dim = self.inputs.layer.shape.value_dim;
        let (whole, mut chunk) = (dim / Self::CHUNK, 0);
        while chunk < self.value_chunks {
            chunk += match whole - chunk {
                4.. => self.add_span::<C, 4>(&mut pass, count, chunk),
                2.. => self.add_span::<C, 2>(&mut pass, count, chunk),
                _ => self.add_span::<C, 1>(&mut pass, count, chunk),
            };
        }
    }

    /// Takes the `W` chunks from `first` on, and returns `W`.
    #[inline(always)]
    fn add_span<const C: usize, const W: usize>(
        &mut self,
        pass: &mut Pass,
        count: usize,
        first: usize,
    ) -> usize {
        self.add_halves::<C, W>(pass, count, first, 0);
        self.add_halves::<C, W>(pass, count, first, 1);
        W
    }

    #[inline(always)]
    fn add_halves<const C: usize, const W: usize>(
        &mut self,
        pass: &mut Pass,
        count: usize,
        first: usize,
        half: usize,
    ) {
        let (simd, chunks) = (self.simd, self.value_chunks);
        let offset = (self.inputs.layer.shape.value_dim - W * Self::CHUNK).min(first * Self::CHUNK);
        let weights = &simd.lanes(&self.scores)[pass.column * TILE..][..C * TILE];
        let stored = self.values[pass.column * 2 * chunks..][..C * 2 * chunks].as_mut_ptr();
        let stored = |column: usize| {
            stored
                .wrapping_add((column * 2 + half) * chunks + first)
                .cast::<[S::Vector; W]>()
        };

        let mut sums = [[simd.splat(0.0); W]; C];
        for (column, sums) in sums.iter_mut().enumerate() {
            // SAFETY: the span is within the column's `chunks`.
            *sums = unsafe { *stored(column) };
        }
        for (position, value) in pass.tile.0.iter().enumerate().take(count) {
            prefetch(pass.ahead, W * Self::HALF_BYTES);
            pass.ahead = pass.ahead.wrapping_add(W * Self::HALF_BYTES);
            for chunk in 0..W {
                // SAFETY: the slot and the head are in the pool, and the span in the head.
                let value = unsafe {
                    E::load_half(
                        simd,
                        value
                            .add(pass.head_bytes)
                            .cast::<E>()
                            .add(offset + chunk * Self::CHUNK),
                        half,
                    )
                };
                for (column, sums) in sums.iter_mut().enumerate() {
                    sums[chunk] = simd.mul_add(
                        simd.splat(weights[column * TILE + position]),
                        value,
                        sums[chunk],
                    );
                }
            }
        }
        for (column, sums) in sums.into_iter().enumerate() {
            // SAFETY: as above.
            unsafe { *stored(column) = sums };
        }
    }

    #[inline(always)]
    fn end(&self, task: &Task, results: &Results<E>) {
        let (simd, chunks) = (self.simd, self.value_chunks);
        let last = self.inputs.layer.shape.value_dim - Self::CHUNK;
        let mut values = [0.0; MAX_HEAD_DIM];
        for (i, halves) in self.values.chunks_exact(2 * chunks).enumerate() {
            for chunk in 0..chunks {
                let vectors = E::in_order(simd, [halves[chunk], halves[chunks + chunk]]);
                values[last.min(chunk * Self::CHUNK)..][..Self::CHUNK]
                    .copy_from_slice(simd.lanes(&vectors));
            }
            let sum = simd.sum_each([self.sums[i]; 4])[0];
            let part = Part {
                reference: self.references[i],
                sum,
                values: &mut values,
            };
            // SAFETY: this is the task's own column and part.
            unsafe { results.put(self.columns[i], task.part, part) };
        }
    }
}

/// Makes `buffer` `len` copies of `value`, in the memory that it has.
#[inline(always)]
pub(super) fn refill<T: Copy>(buffer: &mut Vec<T>, len: usize, value: T) {
    buffer.clear();
    buffer.resize(len, value);
}
