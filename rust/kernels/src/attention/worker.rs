//! Runs tasks on one thread: tile by tile, then head by head, then a few columns at a time.

use std::ops::Range;

use super::operands::{Floats, Operands, Vector};
use super::pass::Pass;
use super::positions::{Mask, mask};
use super::results::{Results, VALUES};
use super::schedule::Task;
use super::tiles::{Ahead, Dims, HALF, InPlace, Location, Packed, Rows, Source};
use super::{Column, Inputs, TILE};
use crate::element::Element;
use crate::pool::LayerFormat;
use crate::simd::{Simd, prefetch};

/// So many columns of a head read the pages in place. More have the tile packed.
const MAX_COLUMNS_IN_PLACE: usize = 4;
/// With more, their sums would not fit in registers.
const MAX_PASS_COLUMNS: usize = 6;

/// How a layer's pages become operands.
#[derive(Clone, Copy)]
pub(super) struct Reader<O: Operands> {
    pub operands: O,
    pub dims: Dims,
    /// The factor from what is loaded to what the pages hold.
    pub unit: f32,
    /// If the operands cannot be loaded from the pages, what first widens the rows.
    widen: Option<Widen<O::Simd>>,
}

/// Converts the head at an offset in each row to the start of a row of the last argument.
type Widen<S> = unsafe fn(S, &Rows, usize, usize, &mut [f32]);

impl<O: Operands> Reader<O> {
    /// The pages must hold `O::Element`.
    pub fn direct(operands: O, format: LayerFormat) -> Option<Self> {
        O::fit(format.key_dim, format.value_dim).then(|| {
            let dims = Dims::new::<O>(format.key_dim, format.value_dim);
            Self { operands, dims, unit: 1.0, widen: None }
        })
    }
}

impl<S: Simd> Reader<Floats<S>> {
    /// Reads heads of any size from pages of `E`, padded with zeros.
    pub fn widening<E: Element>(simd: S, format: LayerFormat) -> Self {
        unsafe fn widen<S: Simd, E: Element>(
            simd: S,
            rows: &Rows,
            offset: usize,
            dim: usize,
            to: &mut [f32],
        ) {
            simd.enable(
                #[inline(always)]
                || {
                    for (row, to) in rows.iter().zip(to.chunks_exact_mut(to.len() / TILE)) {
                        // SAFETY: the caller vouches for `dim` elements there.
                        unsafe { E::widen(simd, row.add(offset).cast(), &mut to[..dim]) };
                    }
                },
            );
        }
        let [key_dim, value_dim] = padded::<S>(format);
        let dims = Dims::new::<Floats<S>>(key_dim, value_dim);
        Self { operands: Floats(simd), dims, unit: E::UNIT, widen: Some(widen::<S, E>) }
    }
}

fn padded<S: Simd>(format: LayerFormat) -> [usize; 2] {
    [format.key_dim.next_multiple_of(4), format.value_dim.next_multiple_of(2 * S::LANES)]
}

/// A thread's working memory.
pub(super) struct Worker<'a, O: Operands> {
    reader: Reader<O>,
    inputs: &'a Inputs<'a>,
    columns: Vec<Column>,
    /// The positions of the present tile that each column of a head sees.
    masks: Vec<Mask>,
    /// `[column, words]`.
    queries: Vec<Vector<O>>,
    /// `[column, state]`.
    states: Vec<Vector<O>>,
    packed: Packed<O>,
    /// K and V of a tile as `[position, dim]`, if the reader widens them.
    widened: [Vec<f32>; 2],
    /// One query while it is loaded, or one result while it is stored.
    head: [Vec<Vector<O>>; 2],
}

impl<'a, O: Operands> Worker<'a, O> {
    pub fn new(reader: Reader<O>, inputs: &'a Inputs) -> Self {
        let (dims, zero) =
            (padded::<O::Simd>(inputs.layer.format), reader.operands.simd().splat(0.0));
        Self {
            reader,
            inputs,
            columns: Vec::new(),
            masks: Vec::new(),
            queries: Vec::new(),
            states: Vec::new(),
            packed: Packed::new(),
            widened: dims.map(|dim| vec![0.0; if reader.widen.is_some() { TILE * dim } else { 0 }]),
            head: dims.map(|dim| vec![zero; 2 * dim.div_ceil(O::CHUNK)]),
        }
    }

    pub fn run(&mut self, task: &Task, results: &Results<O::Simd>) {
        let (layer, positions) = (self.inputs.layer, &task.queries.positions);
        let history = &self.inputs.step.histories[task.queries.history];
        let locate = |from| Some(Location::new(layer, history, positions.next_tile(from)?));
        self.reader.operands.enable(
            #[inline(always)]
            || {
                self.begin(task, results);
                let mut next = locate(0);
                while let Some(tile) = next {
                    next = locate(tile.start + TILE);
                    let ahead = self.look_ahead(task, &tile, next.as_ref());
                    self.see(task, &tile);
                    for (i, head) in task.kv_heads.clone().enumerate() {
                        self.attend(&tile, ahead, head, i * self.masks.len());
                    }
                }
                self.end(task, results);
            },
        );
    }

    /// Loads the queries, and the states that they start from.
    #[inline(always)]
    fn begin(&mut self, task: &Task, results: &Results<O::Simd>) {
        let (operands, simd) = (self.reader.operands, self.reader.operands.simd());
        self.inputs.columns(task, &mut self.columns);
        self.queries.clear();
        self.states.clear();
        for &column in &self.columns {
            let query = &mut self.head[0];
            // SAFETY: `q` has the step's tokens, and `group` heads for each KV head.
            unsafe {
                self.inputs.q.widen_head(simd, column.token, column.head, simd.lanes_mut(query));
            }
            for floats in query.chunks_exact(O::DEPTH) {
                self.queries.push(operands.words(floats));
            }
            // SAFETY: this is the task's own column and part, and the phases run in order.
            unsafe { results.begin(column, task.part, &mut self.states) };
        }
    }

    /// Returns from where to prefetch head 0 of the next tile while this one is read. A half that
    /// is scattered or short is prefetched here instead.
    #[inline(always)]
    fn look_ahead(&self, task: &Task, tile: &Location, next: Option<&Location>) -> [Ahead; 2] {
        let mut ahead = tile.rows.each_ref().map(|rows| Ahead([rows[0], rows[HALF]]));
        let Some(next) = next else { return ahead };
        for (half, first) in [0, HALF].into_iter().enumerate() {
            if next.is_contiguous[half] {
                (ahead[0].0[half], ahead[1].0[half]) = (next.rows[0][first], next.rows[1][first]);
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

    /// Finds what each column sees of a tile.
    #[inline(always)]
    fn see(&mut self, task: &Task, tile: &Location) {
        let (step, group) = (self.inputs.step, self.inputs.group);
        self.masks.resize(task.queries.tokens.len() * group, 0);
        for (token, masks) in task.queries.tokens.clone().zip(self.masks.chunks_exact_mut(group)) {
            let hidden = step.pool.window.sink_tokens..step.window_starts[token];
            let earlier = mask(0..step.positions[token] + 1, tile.start);
            masks.fill(tile.mask & earlier & !mask(hidden, tile.start));
        }
    }

    /// Adds a tile to the columns of a KV head, which begin at `first`.
    #[inline(always)]
    fn attend(&mut self, tile: &Location, mut ahead: [Ahead; 2], head: usize, first: usize) {
        let Reader { operands, dims, widen, .. } = self.reader;
        let (layer, count) = (self.inputs.layer, self.masks.len());
        let offsets = [head * layer.keys().head_stride, head * layer.values().head_stride];
        for (Ahead(halves), offset) in ahead.iter_mut().zip(offsets) {
            *halves = halves.map(|half| half.wrapping_add(offset));
        }
        let mut source = InPlace { operands, dims, rows: &tile.rows, offsets };
        let mut widened_rows;
        if let Some(widen) = widen {
            widened_rows = tile.rows;
            let sizes = [layer.format.key_dim, layer.format.value_dim];
            for (side, plane) in [layer.keys(), layer.values()].into_iter().enumerate() {
                let to = &mut self.widened[side];
                ahead[side].advance(TILE * plane.token_stride);
                // SAFETY: the rows and the head are in the pool, and hold what the reader expects.
                unsafe { widen(operands.simd(), &tile.rows[side], offsets[side], sizes[side], to) };
                for (row, to) in widened_rows[side].iter_mut().zip(to.chunks_exact(to.len() / TILE))
                {
                    *row = to.as_ptr().cast();
                }
                ahead[side] = Ahead([widened_rows[side][0]; 2]);
            }
            (source.rows, source.offsets) = (&widened_rows, [0; 2]);
        }

        let mut columns = Columns {
            reader: &self.reader,
            inputs: self.inputs,
            masks: &self.masks,
            queries: of_columns(&mut self.queries, self.columns.len(), first..first + count),
            states: of_columns(&mut self.states, self.columns.len(), first..first + count),
            ahead,
        };
        if count <= MAX_COLUMNS_IN_PLACE {
            return match count {
                1 => columns.pass::<1>(&source),
                2 => columns.pass::<2>(&source),
                3 => columns.pass::<3>(&source),
                _ => columns.pass::<4>(&source),
            };
        }
        let passes = count.div_ceil(MAX_PASS_COLUMNS);
        self.packed.fill(&source, passes);
        for left in (1..=passes).rev() {
            match columns.masks.len().div_ceil(left) {
                3 => columns.pass::<3>(&self.packed),
                4 => columns.pass::<4>(&self.packed),
                5 => columns.pass::<5>(&self.packed),
                _ => columns.pass::<6>(&self.packed),
            }
        }
    }

    #[inline(always)]
    fn end(&mut self, task: &Task, results: &Results<O::Simd>) {
        let Reader { operands, dims, .. } = self.reader;
        let (simd, states) = (operands.simd(), self.states.chunks_exact_mut(results.state_len));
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

/// The part of `all`, which has `count` columns, that belongs to `columns`.
#[inline(always)]
fn of_columns<T>(all: &mut [T], count: usize, columns: Range<usize>) -> &mut [T] {
    let stride = all.len() / count;
    &mut all[columns.start * stride..columns.end * stride]
}

/// The columns of a head that have yet to pass over a tile.
struct Columns<'a, O: Operands> {
    reader: &'a Reader<O>,
    inputs: &'a Inputs<'a>,
    masks: &'a [Mask],
    queries: &'a [Vector<O>],
    states: &'a mut [Vector<O>],
    ahead: [Ahead; 2],
}

impl<O: Operands> Columns<'_, O> {
    /// Takes the first `C`.
    #[inline(always)]
    fn pass<const C: usize>(&mut self, source: &impl Source<O>) {
        let Reader { operands, dims, unit, .. } = *self.reader;
        let (Inputs { scoring, layer, .. }, count) = (*self.inputs, self.masks.len());
        let (queries, states) = (self.queries.len() / count, VALUES + 2 * dims.chunks);
        let pass = Pass {
            operands,
            dims,
            scoring,
            factor: scoring.dot_factor() * unit * layer.format.scales()[0],
            masks: self.masks.split_off(..C).expect("there are so many columns"),
            queries: self.queries.split_off(..C * queries).expect("each has a query"),
            states: self.states.split_off_mut(..C * states).expect("each has a state"),
            ahead: &mut self.ahead,
        };
        operands.enable(
            #[inline(always)]
            || pass.run::<C>(source),
        );
    }
}
