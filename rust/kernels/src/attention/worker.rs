//! Runs tasks on one thread: tile by tile, then head by head, then a few columns at a time.

use std::ops::Range;

use super::operands::{Operands, Vector};
use super::pass::Pass;
use super::positions::{Mask, mask};
use super::reader::{Reader, padded};
use super::results::{Results, VALUES};
use super::schedule::Task;
use super::tiles::{HALF, InPlace, Location, Packed, Rows};
use super::{Column, Inputs, TILE};
use crate::simd::{CACHE_LINE_BYTES, Simd, prefetch};

/// So many columns of a head read the pages in place, in up to two passes.
const MAX_COLUMNS_IN_PLACE: usize = 8;
/// With more in one pass over a packed tile, their sums would not fit in registers.
const MAX_PACKED_COLUMNS: usize = 6;
/// In place, prefetches run this far ahead of the loads. Less does not hide the memory's latency.
const PREFETCH_DISTANCE_BYTES: usize = 8192;

/// Consecutive heads of a tile, each of which is readable and has the reader's dims. They are made
/// only from a checked step's slots, or from a worker's own memory. Pairs are of K and V.
struct Heads<'a> {
    /// Those of head 0.
    rows: &'a [Rows; 2],
    /// The halves of head 0 in the next tile.
    next: [[*const u8; 2]; 2],
    head_strides: [usize; 2],
    range: Range<usize>,
    /// The first head's first column.
    column: usize,
}

impl Heads<'_> {
    #[inline(always)]
    fn offsets(&self, i: usize) -> [usize; 2] {
        self.head_strides.map(|stride| (self.range.start + i) * stride)
    }
}

/// A thread's working memory.
pub(super) struct Worker<'a, O: Operands> {
    reader: Reader<O>,
    inputs: &'a Inputs<'a>,
    columns: Vec<Column>,
    sums: Sums<'a, O>,
    /// K and V of a tile as `[position, dim]`, if the reader widens them.
    widened: [Vec<f32>; 2],
    /// One query while it is loaded, and one result while it is stored.
    head: [Vec<Vector<O>>; 2],
}

impl<'a, O: Operands> Worker<'a, O> {
    pub fn new(reader: Reader<O>, inputs: &'a Inputs) -> Self {
        let (Reader { operands, dims, unit, widen }, format) = (reader, inputs.layer.format);
        let factor = inputs.scoring.dot_factor() * unit * format.scales()[0];
        let planes = [inputs.layer.keys(), inputs.layer.values()];
        let half_bytes = planes.map(|plane| HALF * plane.token_stride);
        let (sizes, zero) = (padded::<O::Simd>(format), operands.simd().splat(0.0));
        Self {
            reader,
            inputs,
            columns: Vec::new(),
            sums: Sums {
                pass: Pass { operands, dims, scoring: inputs.scoring, factor },
                masks: Vec::new(),
                queries: Vec::new(),
                scores: Vec::new(),
                states: Vec::new(),
                packed: Packed::new(operands, dims),
                heads_ahead: PREFETCH_DISTANCE_BYTES.div_ceil(half_bytes[0]),
                half_bytes,
            },
            widened: sizes.map(|dim| vec![0.0; if widen.is_some() { TILE * dim } else { 0 }]),
            head: sizes.map(|dim| vec![zero; 2 * dim.div_ceil(O::CHUNK)]),
        }
    }

    pub fn run(&mut self, task: &Task, results: &Results<O::Simd>) {
        let (layer, positions) = (self.inputs.layer, &task.queries.positions);
        let history = &self.inputs.step.histories[task.queries.history];
        let head_strides = [layer.keys().head_stride, layer.values().head_stride];
        self.reader.operands.enable(
            #[inline(always)]
            || {
                self.begin(task, results);
                let (mut tile, mut from) = (None::<Location>, 0);
                loop {
                    let mut next = None;
                    if let Some(found) = positions.next_tile(from) {
                        next = Some(Location::new(layer, history, found));
                        from = found.0 + TILE;
                    }
                    if let Some(tile) = &tile {
                        self.see(task, tile);
                        let next = self.look_ahead(task, tile, next.as_ref());
                        let range = task.kv_heads.clone();
                        self.attend(Heads {
                            rows: &tile.rows,
                            next,
                            head_strides,
                            range,
                            column: 0,
                        });
                    }
                    if next.is_none() {
                        break;
                    }
                    tile = next;
                }
                self.end(task, results);
            },
        );
    }

    /// Loads the queries, and the states that they start from.
    #[inline(always)]
    fn begin(&mut self, task: &Task, results: &Results<O::Simd>) {
        let (Reader { operands, dims, .. }, sums) = (self.reader, &mut self.sums);
        let (simd, query) = (operands.simd(), &mut self.head[0]);
        self.inputs.columns(task, &mut self.columns);
        sums.queries.clear();
        sums.states.clear();
        sums.scores.resize(self.columns.len() * Pass::<O>::GROUPS, simd.splat(0.0));
        for &column in &self.columns {
            // SAFETY: `q` has the step's tokens, and `group` heads for each KV head.
            unsafe {
                self.inputs.q.widen_head(simd, column.token, column.head, simd.lanes_mut(query));
            }
            for floats in query.chunks_exact(O::DEPTH).take(dims.query_len::<O>()) {
                sums.queries.push(operands.words(floats));
            }
            // SAFETY: this is the task's own column and part, and the phases run in order.
            unsafe { results.begin(column, task.part, &mut sums.states) };
        }
    }

    /// Finds what each column of a head sees of a tile.
    #[inline(always)]
    fn see(&mut self, task: &Task, tile: &Location) {
        let (step, group, masks) = (self.inputs.step, self.inputs.group, &mut self.sums.masks);
        masks.clear();
        for token in task.queries.tokens.clone() {
            let hidden = step.pool.window.sink_tokens..step.window_starts[token];
            let earlier = mask(0..step.positions[token] + 1, tile.start);
            masks.resize(masks.len() + group, tile.mask & earlier & !mask(hidden, tile.start));
        }
    }

    /// Returns [`Heads::next`]. A half that is scattered or short is prefetched here instead.
    #[inline(always)]
    fn look_ahead(
        &self,
        task: &Task,
        tile: &Location,
        next: Option<&Location>,
    ) -> [[*const u8; 2]; 2] {
        let mut ahead = [0, 1].map(|side| [tile.rows[side][0], tile.rows[side][HALF]]);
        let Some(next) = next else { return ahead };
        for (half, first) in [0, HALF].into_iter().enumerate() {
            if next.is_contiguous[half] {
                (ahead[0][half], ahead[1][half]) = (next.rows[0][first], next.rows[1][first]);
                continue;
            }
            for (plane, rows) in self.inputs.layer.stored().iter().zip(&next.rows) {
                for head in task.kv_heads.clone() {
                    for i in (first..first + HALF).filter(|i| next.mask >> i & 1 == 1) {
                        prefetch(
                            rows[i].wrapping_add(head * plane.head_stride),
                            plane.token_stride,
                        );
                    }
                }
            }
        }
        ahead
    }

    #[inline(always)]
    fn attend(&mut self, heads: Heads) {
        let Some(widen) = self.reader.widen else { return self.sums.add(&heads) };
        let (simd, layer) = (self.reader.operands.simd(), self.inputs.layer);
        let sides =
            [(layer.keys(), layer.format.key_dim), (layer.values(), layer.format.value_dim)];
        let mut rows = *heads.rows;
        for (i, head) in heads.range.enumerate() {
            for (side, (plane, dim)) in sides.into_iter().enumerate() {
                let (to, offset) = (&mut self.widened[side], head * plane.head_stride);
                let ahead = heads.next[side].map(|half| half.wrapping_add(offset));
                // SAFETY: the rows and the head are in the pool, and hold what the reader expects.
                unsafe { widen(simd, &heads.rows[side], offset, ahead, dim, to) };
                for (row, to) in rows[side].iter_mut().zip(to.chunks_exact(to.len() / TILE)) {
                    *row = to.as_ptr().cast();
                }
            }
            let (next, column) = ([[rows[0][0]; 2]; 2], i * self.sums.masks.len());
            self.sums.add(&Heads { rows: &rows, next, head_strides: [0; 2], range: 0..1, column });
        }
    }

    #[inline(always)]
    fn end(&mut self, task: &Task, results: &Results<O::Simd>) {
        let Reader { operands, dims, .. } = self.reader;
        let (simd, states) = (operands.simd(), self.sums.states.chunks_exact_mut(dims.state_len()));
        let values = simd.lanes_mut(&mut self.head[1]);
        for (&column, state) in self.columns.iter().zip(states) {
            // SAFETY: this is the task's own column and part.
            if !unsafe { results.complete(column, task.part, state) } {
                continue;
            }
            for (chunk, &halves) in state[VALUES..].as_chunks().0.iter().enumerate() {
                values[dims.first_dim::<O>(chunk)..][..O::CHUNK]
                    .copy_from_slice(simd.lanes(&operands.in_order(halves)));
            }
            // SAFETY: the column is complete, which only one task is told.
            unsafe { results.write(column, state, values) };
        }
    }
}

/// A task's columns, on their way through its tiles. The vectors are by column.
struct Sums<'a, O: Operands> {
    pass: Pass<'a, O>,
    /// The positions of the present tile that each column of a head sees.
    masks: Vec<Mask>,
    queries: Vec<Vector<O>>,
    scores: Vec<Vector<O>>,
    states: Vec<Vector<O>>,
    packed: Packed<O>,
    /// `PREFETCH_DISTANCE_BYTES`, in heads of a half.
    heads_ahead: usize,
    /// The size of one head's K, and V, in half a tile.
    half_bytes: [usize; 2],
}

/// Runs `$body` with the constant `$name` equal to `$count`.
macro_rules! with_columns {
    ($name:ident = $count:expr, in $($value:literal)|+, $body:expr) => {
        match $count {
            $($value => {
                const $name: usize = $value;
                $body
            })+
            _ => unreachable!("no pass takes so many columns"),
        }
    };
}

impl<O: Operands> Sums<'_, O> {
    #[inline(never)]
    fn add(&mut self, heads: &Heads) {
        let operands = self.pass.operands;
        if self.masks.len() > MAX_COLUMNS_IN_PLACE {
            return operands.enable(
                #[inline(always)]
                || self.add_packed(heads),
            );
        }
        let seen = self.masks.iter().fold(0, |seen, mask| seen | mask);
        for half in (0..2).filter(|half| (seen >> (half * HALF)) as u16 != 0) {
            operands.enable(
                #[inline(always)]
                || self.score_in_place(heads, half),
            );
            operands.enable(
                #[inline(always)]
                || self.add_in_place(heads, half, seen),
            );
        }
    }

    /// What to prefetch while a side of a head is read. The order is that of memory: all K, all V,
    /// the next half.
    #[inline(always)]
    fn ahead(&self, heads: &Heads, half: usize, side: usize, i: usize) -> *const u8 {
        let count = heads.range.len();
        let (mut ahead, mut plane) = (i + self.heads_ahead.min(2 * count), 2 * half + side);
        while ahead >= count {
            (ahead, plane) = (ahead - count, plane + 1);
        }
        let (half, side) = (plane / 2, plane % 2);
        let start = if half < 2 { heads.rows[side][half * HALF] } else { heads.next[side][0] };
        start.wrapping_add(heads.offsets(ahead)[side])
    }

    /// One head, for the pass whose columns begin at `first`. The head's passes together prefetch
    /// the last `eighths` of a side at `ahead`.
    #[inline(always)]
    fn in_place<'t>(
        &self,
        heads: &Heads<'t>,
        [side, i, first]: [usize; 3],
        ahead: *const u8,
        eighths: usize,
    ) -> InPlace<'t, O> {
        let own = if self.masks.len() > MAX_COLUMNS_IN_PLACE / 2 { eighths / 2 } else { eighths };
        let skipped = 8 - if first > 0 { own } else { eighths };
        let ahead = ahead.wrapping_add(self.half_bytes[side] * skipped / 8);
        let Pass { operands, dims, .. } = self.pass;
        // SAFETY: that is what `Heads` promises.
        unsafe { InPlace::new(operands, dims, heads.rows, heads.offsets(i)) }
            .prefetching(ahead, own)
    }

    /// The first column and the width of each pass over a head in place.
    #[inline(always)]
    fn passes(&self) -> impl Iterator<Item = (usize, usize)> + use<O> {
        let count = self.masks.len();
        let width = if count > MAX_COLUMNS_IN_PLACE / 2 { count.div_ceil(2) } else { count };
        [(0, width), (width, count - width)].into_iter().filter(|&(_, width)| width > 0)
    }

    #[inline(always)]
    fn score_in_place(&mut self, heads: &Heads, half: usize) {
        let (pass, groups) = (self.pass, Pass::<O>::GROUPS);
        for i in 0..heads.range.len() {
            for (first, width) in self.passes() {
                let source =
                    &mut self.in_place(heads, [0, i, first], self.ahead(heads, half, 0, i), 8);
                let column = heads.column + i * self.masks.len() + first;
                let queries = &self.queries[column * pass.dims.query_len::<O>()..];
                let scores = &mut self.scores[column * groups..];
                with_columns!(C = width, in 1 | 2 | 3 | 4, {
                    pass.score_half::<C>(source, half, queries, scores)
                });
            }
        }
    }

    #[inline(always)]
    fn add_in_place(&mut self, heads: &Heads, half: usize, seen: Mask) {
        let (pass, groups, len) = (self.pass, Pass::<O>::GROUPS, self.pass.dims.state_len());
        // Memory must be kept busy during the softmax too, unless arithmetic is the limit anyway.
        let (count, eighths) = (self.masks.len(), if size_of::<O::Element>() > 1 { 6 } else { 8 });
        let early_lines = self.half_bytes[1] * (8 - eighths) / 8 / CACHE_LINE_BYTES;
        let pace = early_lines.div_ceil(count);
        // A head's weights are found while the values of the one before it are added.
        for i in 0..=heads.range.len() {
            let column = heads.column + i * count;
            let ahead = self.ahead(heads, half, 1, i.saturating_sub(1));
            let mut lines = 0..if i > 0 { early_lines } else { 0 };
            for (column, &mask) in (column..).zip(&self.masks) {
                for line in lines.by_ref().take(pace) {
                    prefetch(ahead.wrapping_add(line * CACHE_LINE_BYTES), 1);
                }
                if i < heads.range.len() {
                    let scores = &mut self.scores[column * groups..][..groups];
                    pass.weigh(half, mask, scores, &mut self.states[column * len..][..len]);
                }
            }
            let Some(i) = i.checked_sub(1) else { continue };
            for (first, width) in self.passes() {
                let source = &mut self.in_place(heads, [1, i, first], ahead, eighths);
                let column = column - count + first;
                let weights = &self.scores[column * groups..];
                let states = &mut self.states[column * len..];
                with_columns!(C = width, in 1 | 2 | 3 | 4, {
                    pass.add_values::<C>(source, half..half + 1, seen, weights, states)
                });
            }
        }
    }

    #[inline(always)]
    fn add_packed(&mut self, heads: &Heads) {
        let (pass, count) = (self.pass, self.masks.len());
        let passes = count.div_ceil(MAX_PACKED_COLUMNS);
        for i in 0..heads.range.len() {
            let (from, offsets) =
                (self.in_place(heads, [0, i, 0], heads.rows[0][0], 0), heads.offsets(i));
            let ahead = [(0, 0), (1, 0), (0, 1), (1, 1)].map(|(side, half)| {
                (heads.next[side][half].wrapping_add(offsets[side]), self.half_bytes[side])
            });
            self.packed.fill(&from, ahead, passes);
            let mut first = 0;
            for left in (1..=passes).rev() {
                // The last passes share what is left, so that none is short.
                let width =
                    if left > 3 { MAX_PACKED_COLUMNS } else { (count - first).div_ceil(left) };
                let (masks, column) = (&self.masks[first..], heads.column + i * count + first);
                let queries = &self.queries[column * pass.dims.query_len::<O>()..];
                let states = &mut self.states[column * pass.dims.state_len()..];
                let (packed, scores) = (&mut self.packed, &mut self.scores[..]);
                with_columns!(C = width, in 4 | 5 | 6, pass.operands.enable(
                    #[inline(always)]
                    || pass.run::<C>(packed, &masks.as_chunks().0[0], queries, scores, states),
                ));
                first += width;
            }
        }
    }
}
