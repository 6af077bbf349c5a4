//! Causal attention over pages, with an online softmax.
//!
//! 1. [`schedule`] cuts the step into tasks: some tokens, some KV heads, some positions. Within a
//!    KV head, each pair of a token and a query head is a *column*. All the columns of a task read
//!    the same K and V, be they grouped queries, a prompt's tokens or beams over a shared prefix.
//! 2. Each thread's [`worker`] goes through a task's positions by [`tiles`], which begin at the
//!    multiples of [`TILE`] whatever the task. A [`pass`] adds one tile to a few columns, in the
//!    [`operands`] that suit the dtype and the processor.
//! 3. [`results`] joins the parts of the columns whose positions fell in several tasks.
//!
//! Decoding, prefills, beams and drafts thus share one order of summation, and only the cuts along
//! the positions change a result's last bits. A deterministic pool makes none that do.
//!
//! Only slots that some query of the task sees are ever loaded, so the contents of other slots
//! cannot matter.

mod operands;
mod pass;
mod positions;
mod reader;
mod results;
mod schedule;
#[cfg(test)]
mod tests;
mod tiles;
mod worker;

use std::f32::consts::LOG2_E;

use half::{bf16, f16};

use crate::element::{Dtype, Element};
use crate::error::{Result, require};
use crate::fp8::Fp8;
use crate::pool::Layer;
use crate::simd::{Isa, Kernel, Simd, math};
use crate::step::Step;
use crate::tensor::Tensor;
use crate::threads;
use operands::{Floats, Operands, Widening};
use reader::Reader;
use results::Results;
use schedule::{Schedule, Task};
use worker::Worker;

/// Positions in a tile. A shared segment ends at a multiple of this.
pub(crate) const TILE: usize = positions::Mask::BITS as usize;

/// A broadcast `q` can claim any number of heads, and the result must still be allocated.
const MAX_QUERY_HEADS: usize = 1 << 14;

/// The parameters that turn queries and keys into attention weights.
#[derive(Clone, Copy, Debug)]
pub struct Scoring<'a> {
    /// The factor on the dot product of a query and a key.
    pub scale: f32,
    /// If set, a score then becomes `softcap * tanh(score / softcap)`.
    pub softcap: Option<f32>,
    /// The attention sink of each query head: one more score, which is neither scaled nor capped
    /// and has no value.
    pub sinks: Option<&'a [f32]>,
}

/// The kernels keep scores in base 2, so that a weight is one `exp2`.
impl Scoring<'_> {
    /// The factor to multiply a dot product by, so that `cap` can finish the score.
    #[inline(always)]
    fn dot_factor(self) -> f32 {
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
        let (format, tokens, heads) =
            (self.pool.layer(layer)?.format, self.positions.len(), q.heads());
        q.expect("q", self.pool.dtype, [tokens, heads, format.key_dim])?;
        require!(
            heads > 0 && heads.is_multiple_of(format.heads),
            "{heads} query heads do not divide among {} KV heads",
            format.heads
        );
        require!(heads <= MAX_QUERY_HEADS, "{heads} query heads are more than {MAX_QUERY_HEADS}");
        Ok([tokens, heads, format.value_dim])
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
        self.pool.dtype.require_room(out, self.output_shape(layer, &q)?)?;
        let Scoring { scale, softcap, sinks } = scoring;
        require!(scale.is_finite(), "scale must be finite, not {scale}");
        if let Some(softcap) = softcap {
            require!(
                softcap > 0.0 && softcap.is_finite(),
                "softcap must be positive and finite, not {softcap}"
            );
        }
        let (heads, sinks) = (q.heads(), sinks.map_or(q.heads(), <[f32]>::len));
        require!(sinks == heads, "{heads} query heads have {sinks} sinks");
        let layer = self.pool.layer(layer)?;
        let inputs = Inputs { step: self, layer, q, group: heads / layer.format.heads, scoring };
        Attend { inputs, out, threads }.dispatch(isa);
        Ok(())
    }
}

/// The checked arguments of one call.
#[derive(Clone, Copy)]
struct Inputs<'a> {
    step: &'a Step,
    layer: &'a Layer,
    q: Tensor<'a>,
    /// Query heads per KV head.
    group: usize,
    scoring: Scoring<'a>,
}

/// One query head of one token, in a task.
#[derive(Clone, Copy)]
struct Column {
    token: usize,
    head: usize,
}

impl Inputs<'_> {
    /// A task's columns: by KV head, then by token, then by query head.
    fn columns(&self, task: &Task, columns: &mut Vec<Column>) {
        columns.clear();
        for kv_head in task.kv_heads.clone() {
            for token in task.queries.tokens.clone() {
                let heads = kv_head * self.group..(kv_head + 1) * self.group;
                columns.extend(heads.map(|head| Column { token, head }));
            }
        }
    }
}

struct Attend<'a> {
    inputs: Inputs<'a>,
    out: &'a mut [u8],
    threads: usize,
}

impl Kernel for Attend<'_> {
    fn run<S: Simd>(self, simd: S) {
        let format = self.inputs.layer.format;
        match self.inputs.step.pool.dtype {
            _ if format.fp8_scales.is_some() => self.widening::<S, Fp8>(simd),
            Dtype::Float16 => self.widening::<S, f16>(simd),
            Dtype::Float32 => match Reader::direct(Floats(simd), format) {
                Some(reader) => self.run_on(reader),
                None => self.widening::<S, f32>(simd),
            },
            Dtype::BFloat16 => match Reader::direct(Widening(simd), format) {
                Some(reader) => self.run_on(reader),
                None => self.widening::<S, bf16>(simd),
            },
        }
    }
}

impl Attend<'_> {
    fn dispatch(self, isa: Isa) {
        #[cfg(target_arch = "x86_64")]
        if let (Dtype::BFloat16, Some(dot)) = (self.inputs.step.pool.dtype, isa.bf16_dot()) {
            let format = self.inputs.layer.format;
            if format.fp8_scales.is_none() {
                if let Some(reader) = Reader::direct(dot, format) {
                    return self.run_on(reader);
                }
            } else if let Some(dot) = operands::Fp8Dot::detect(dot)
                && let Some(reader) = Reader::direct(dot, format)
            {
                return self.run_on(reader);
            }
        }
        isa.run(self);
    }

    /// `E` must be what the pages hold.
    fn widening<S: Simd, E: Element>(self, simd: S) {
        let reader = Reader::widening::<E>(simd, self.inputs.layer.format);
        self.run_on(reader);
    }

    fn run_on<O: Operands>(self, reader: Reader<O>) {
        let Self { inputs, out, threads } = self;
        let Schedule { phases, parts, threads } = Schedule::new(&inputs, threads);
        let (state_len, factor) =
            (reader.dims.state_len(), reader.unit * inputs.layer.format.scales()[1]);
        let results = Results::new(reader.operands.simd(), &inputs, &parts, state_len, factor, out);
        for tasks in &phases {
            threads::for_each(threads, tasks.len(), |worker: &mut Option<_>, index| {
                let worker = worker.get_or_insert_with(|| Worker::new(reader, &inputs));
                worker.run(&tasks[index], &results);
            });
        }
    }
}
