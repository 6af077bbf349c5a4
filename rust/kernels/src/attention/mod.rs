//! Causal attention over pages, with an online softmax.
//!
//! 1. [`schedule`] cuts the step into tasks: some tokens, some KV heads, some positions. Within a
//!    KV head, each pair of a token and a query head is a *column*. All the columns of a task read
//!    the same K and V, be they grouped queries, a prompt's tokens or beams over a shared prefix.
//! 2. Threads take the tasks. Few columns are bound by memory and go to [`narrow`], which streams
//!    the pages in place. Many are bound by arithmetic and go to [`wide`], a matrix product.
//! 3. [`results`] merges the parts of the columns whose positions fell in several tasks.
//!
//! Only slots in a row's history are ever loaded, so what lies in the others cannot matter.

mod narrow;
mod results;
mod schedule;
#[cfg(test)]
mod tests;
mod wide;

use std::f32::consts::LOG2_E;
use std::ops::Range;

use half::{bf16, f16};

use crate::element::{Dtype, Element};
use crate::error::{Result, require};
use crate::pool::Layer;
use crate::simd::{Isa, Kernel, Simd, math, prefetch};
use crate::step::Step;
use crate::tensor::Tensor;
use crate::threads;
use narrow::Narrow;
use results::Results;
use schedule::{Form, Schedule, Task};
use wide::Wide;

/// A broadcast `q` can claim any number of heads, and the result must still be allocated.
const MAX_QUERY_HEADS: usize = 1 << 14;

/// How a query and a key give a score.
#[derive(Clone, Copy, Debug)]
pub struct Scoring {
    /// The factor on their dot product.
    pub scale: f32,
    /// If set, a score then becomes `softcap * tanh(score / softcap)`.
    pub softcap: Option<f32>,
}

/// The kernels keep scores in base 2, so that a weight is one `exp2`.
impl Scoring {
    /// What to multiply the queries by, once, for `cap` to finish the scores.
    fn query_factor(self) -> f32 {
        self.softcap.map_or(self.scale * LOG2_E, |softcap| self.scale / softcap)
    }

    #[inline(always)]
    fn cap<S: Simd>(self, simd: S, scores: &mut [S::Vector]) {
        if let Some(softcap) = self.softcap {
            for score in scores {
                *score = simd.mul(math::tanh(simd, *score), simd.splat(softcap * LOG2_E));
            }
        }
    }
}

impl Step {
    /// The shape of the result of [`Step::attend`].
    pub fn output_shape(&self, layer: usize, q: &Tensor) -> Result<[usize; 3]> {
        let (shape, tokens, heads) =
            (self.pool.layer(layer)?.shape, self.positions.len(), q.heads());
        q.expect("q", self.pool.dtype, [tokens, heads, shape.key_dim])?;
        require!(
            heads > 0 && heads.is_multiple_of(shape.heads),
            "{heads} query heads do not divide among {} KV heads",
            shape.heads
        );
        require!(heads <= MAX_QUERY_HEADS, "{heads} query heads are more than {MAX_QUERY_HEADS}");
        Ok([tokens, heads, shape.value_dim])
    }

    /// Fills `out` with causal attention over the stored K and V, in the pool's dtype.
    pub fn attend(
        &self,
        layer: usize,
        q: Tensor,
        scoring: Scoring,
        out: &mut [u8],
        isa: Isa,
        threads: usize,
    ) -> Result<()> {
        let (shape, size) = (self.output_shape(layer, &q)?, self.pool.dtype.size_bytes());
        require!(
            out.len() == shape.into_iter().fold(size, usize::saturating_mul)
                && out.as_ptr().addr().is_multiple_of(size),
            "the output must be {shape:?} aligned elements"
        );
        let Scoring { scale, softcap } = scoring;
        require!(scale.is_finite(), "scale must be finite, not {scale}");
        if let Some(softcap) = softcap {
            require!(
                softcap > 0.0 && softcap.is_finite(),
                "softcap must be positive and finite, not {softcap}"
            );
        }
        let layer = self.pool.layer(layer)?;
        let inputs = Inputs { step: self, layer, q, group: q.heads() / layer.shape.heads, scoring };
        isa.run(Attend { inputs, out, threads });
        Ok(())
    }
}

/// The checked arguments of one call.
struct Inputs<'a> {
    step: &'a Step,
    layer: &'a Layer,
    q: Tensor<'a>,
    /// Query heads per KV head.
    group: usize,
    scoring: Scoring,
}

/// One query head of one token, in a task.
#[derive(Clone, Copy)]
struct Column {
    token: usize,
    head: usize,
    /// The first position that it does not see in this task.
    end: usize,
}

impl Inputs<'_> {
    /// A task's columns: by KV head, then by token, then by query head.
    fn columns(&self, task: &Task, columns: &mut Vec<Column>) {
        columns.clear();
        for kv_head in task.kv_heads.clone() {
            for token in task.segment.tokens.clone() {
                let end = task.segment.positions.end.min(self.step.positions[token] + 1);
                let heads = kv_head * self.group..(kv_head + 1) * self.group;
                columns.extend(heads.map(|head| Column { token, head, end }));
            }
        }
    }

    /// Asks the cache for the K and V that a task reads at `positions`.
    #[inline(always)]
    fn prefetch(&self, task: &Task, positions: Range<usize>) {
        let history = &self.step.histories[task.segment.row];
        for position in positions {
            let (slot, _) = history.run(position);
            for plane in [&self.layer.keys, &self.layer.values] {
                for head in task.kv_heads.clone() {
                    prefetch(plane.at(slot, head), plane.token_stride);
                }
            }
        }
    }

    /// Copies a column's query to the start of `to`.
    #[inline(always)]
    fn query<E: Element>(&self, column: Column, to: &mut [E]) {
        let to = &mut to[..self.layer.shape.key_dim];
        // SAFETY: `q` has the step's tokens and `group` heads for each KV head, of `key_dim` `E`s.
        unsafe { self.q.copy_head(column.token, column.head, to.as_mut_ptr().cast()) };
    }
}

struct Attend<'a> {
    inputs: Inputs<'a>,
    out: &'a mut [u8],
    threads: usize,
}

impl Kernel for Attend<'_> {
    fn run<S: Simd>(self, simd: S) {
        match self.inputs.step.pool.dtype {
            Dtype::Float32 => self.run_as::<S, f32>(simd),
            Dtype::BFloat16 => self.run_as::<S, bf16>(simd),
            Dtype::Float16 => self.run_as::<S, f16>(simd),
        }
    }
}

impl Attend<'_> {
    /// `E` must be the pool's dtype.
    fn run_as<S: Simd, E: Element>(self, simd: S) {
        let Self { inputs, out, threads } = self;
        let schedule = Schedule::new(&inputs, S::LANES, threads);
        let results = Results::<E>::new(&inputs, &schedule, out);
        let work = |(narrow, wide): &mut (Option<_>, Option<_>), index| {
            let task: &Task = &schedule.tasks[index];
            match task.form {
                Form::Narrow => {
                    narrow.get_or_insert_with(|| Narrow::new(simd, &inputs)).run(task, &results)
                }
                Form::Wide => {
                    wide.get_or_insert_with(|| Wide::new(simd, &inputs)).run(task, &results)
                }
            }
        };
        threads::for_each(schedule.threads, schedule.tasks.len(), work);
    }
}
