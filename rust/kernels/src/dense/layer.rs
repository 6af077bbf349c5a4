//! A decoder layer, in the two halves around the part that mixes tokens:
//!
//! ```text
//! project:  q, k, v = input(norm(hidden));      q, k = rotate(norm(q)), rotate(norm(k))
//! finish:   hidden += norm(output(mixed));      hidden += norm(mlp(norm(hidden)))
//! ```
//!
//! Each norm, and the rotation, is optional. The mixer is attention or a short convolution, and the
//! MLP is dense or routed.

use std::sync::Arc;

use super::conv::ShortConv;
use super::experts::{ExpertFactors, Experts};
use super::for_each_block;
use super::lora::Adapters;
use super::matrix::Matrix;
use super::mlp::GatedMlp;
use super::rows::{Norm, add_scaled, rotate_halves, rotate_neighbours, widened};
use crate::element::Dtype;
use crate::error::{Result, require};
use crate::simd::{Isa, Kernel, Simd};
use crate::tensor::Tensor;

/// Experts take this many tokens at a time, so that each has enough to pay for its weights.
const MAX_ROUTED_ROWS: usize = 1024;

/// How a branch joins the residual stream: `hidden += scale * after(branch(before(hidden)))`.
#[derive(Clone, Debug)]
pub struct Residual {
    /// The norm of the branch's input.
    pub before: Option<Norm>,
    /// The norm of its output.
    pub after: Option<Norm>,
    /// The factor on its output.
    pub scale: f32,
}

impl Residual {
    #[inline(always)]
    fn input<S: Simd>(&self, simd: S, hidden: &[f32]) -> Vec<f32> {
        let mut x = hidden.to_vec();
        if let Some(norm) = &self.before {
            norm.apply(simd, &mut x);
        }
        x
    }

    #[inline(always)]
    fn add<S: Simd>(&self, simd: S, hidden: &mut [f32], mut y: Vec<f32>) {
        if let Some(norm) = &self.after {
            norm.apply(simd, &mut y);
        }
        add_scaled(hidden, self.scale, &y);
    }
}

/// Which elements of a head a layer rotates, and by which of a step's tables.
#[derive(Clone, Copy, Debug)]
pub struct Rotation {
    /// An index into the step's [`Angles`].
    pub table: usize,
    /// The number of pairs, which lie at the front of the head.
    pub pairs: usize,
    /// Whether a pair is two neighbours, and not one element of each half.
    pub is_interleaved: bool,
}

/// A rotary embedding of a step, each `[tokens, pairs]`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Angles<'a> {
    /// The cosine of each angle.
    pub cosines: &'a [f32],
    /// The sine of each angle.
    pub sines: &'a [f32],
}

/// What happens to Q and K between their projection and their scores.
#[derive(Clone, Debug)]
pub struct SelfAttention {
    /// The heads of Q, and those of K and of V.
    pub heads: [usize; 2],
    /// The norms of Q and of K. Each is as wide as one head, or as all of them.
    pub norms: [Option<Norm>; 2],
    /// The rotation of both.
    pub rotation: Option<Rotation>,
    /// The factor on a score.
    pub scale: f32,
    /// The softcap of a score.
    pub softcap: Option<f32>,
}

/// The part of a layer in which tokens see each other.
#[derive(Clone, Debug)]
pub enum Mixer {
    /// It takes Q, K and V.
    Attention(SelfAttention),
    /// It takes two gates and a value.
    Conv(ShortConv),
}

/// The second branch of a layer.
#[derive(Clone)]
pub enum FeedForward {
    /// The same for all tokens.
    Dense(GatedMlp),
    /// A few experts for each token.
    Routed(Experts),
}

/// The weights of a [`DecoderLayer`].
pub struct LayerWeights {
    /// The three inputs of the mixer, side by side.
    pub input: Arc<Matrix>,
    /// What lies between the two projections.
    pub mixer: Mixer,
    /// The projection after the mixer.
    pub output: Arc<Matrix>,
    /// The second branch.
    pub mlp: FeedForward,
    /// How the mixer's branch joins the residual stream, and how the MLP's does.
    pub residuals: [Residual; 2],
}

/// A decoder layer whose weights have been checked to fit each other.
pub struct DecoderLayer(LayerWeights);

impl DecoderLayer {
    /// Checks the shapes.
    pub fn new(weights: LayerWeights) -> Result<Self> {
        let LayerWeights { input, mixer, output, mlp, residuals } = &weights;
        match mixer {
            Mixer::Attention(SelfAttention { heads: heads @ [q, kv], norms, rotation, .. }) => {
                let dim = output.inputs.checked_div(*q).unwrap_or(0);
                let fits = |(norm, heads): (&Option<Norm>, &usize)| {
                    norm.as_ref().is_none_or(|norm| [dim, heads * dim].contains(&norm.weight.len()))
                };
                require!(
                    (1..=*q).contains(kv)
                        && [q * dim, (q + 2 * kv) * dim] == [output.inputs, input.outputs]
                        && rotation.is_none_or(|rotation| (1..=dim / 2).contains(&rotation.pairs))
                        && norms.iter().zip(heads).all(fits),
                    "the projections of attention do not fit {q} and {kv} heads"
                );
            }
            Mixer::Conv(conv) => {
                require!(
                    [output.inputs, input.outputs] == [conv.channels(), 3 * conv.channels()],
                    "the projections do not fit a convolution of {} channels",
                    conv.channels()
                );
            }
        }
        let hidden = input.inputs;
        let norms = || residuals.iter().flat_map(|each| [&each.before, &each.after]).flatten();
        require!(
            output.outputs == hidden
                && norms().all(|norm| norm.weight.len() == hidden)
                && match mlp {
                    FeedForward::Dense(mlp) => mlp.fits(hidden),
                    FeedForward::Routed(experts) => experts.fits(hidden),
                },
            "the layer's weights do not fit a hidden state of {hidden}"
        );
        Ok(Self(weights))
    }

    /// Fills `out` with each token's inputs of the mixer, end to end and in the weights' dtype.
    pub(crate) fn project(
        &self,
        hidden: &[f32],
        tables: &[Angles],
        adapters: Adapters,
        out: &mut [u8],
        threads: usize,
    ) -> Result<()> {
        let (weights, tokens) = (&self.0, self.tokens(hidden)?);
        let Matrix { inputs, outputs, dtype, isa, .. } = *weights.input;
        let (table, pairs) = match weights.mixer {
            Mixer::Attention(SelfAttention { rotation: Some(rotation), .. }) => {
                (tables.get(rotation.table).copied().unwrap_or_default(), rotation.pairs)
            }
            _ => Default::default(),
        };
        require!(
            [table.cosines.len(), table.sines.len()] == [tokens * pairs; 2],
            "each of {tokens} tokens needs {pairs} angles"
        );
        dtype.require_room(out, [tokens, 1, outputs])?;
        self.check(adapters, tokens)?;
        let row_bytes = outputs * dtype.size_bytes();
        for_each_block(out, row_bytes, threads, |first, out, threads| {
            let hidden = &hidden[first * inputs..][..out.len() / row_bytes * inputs];
            let [cosines, sines] = [table.cosines, table.sines].map(|each| &each[first * pairs..]);
            let (angles, adapters) = (Angles { cosines, sines }, adapters.from(first, 0));
            isa.run(Project { weights, hidden, angles, adapters, out, threads });
        });
        Ok(())
    }

    /// Adds the rest of the layer to `hidden`, given the `[tokens, heads, dim]` of its mixer.
    pub(crate) fn finish(
        &self,
        hidden: &mut [f32],
        mixed: Tensor,
        adapters: Adapters,
        expert_factors: &[ExpertFactors],
        threads: usize,
    ) -> Result<()> {
        let (weights, tokens) = (&self.0, self.tokens(hidden)?);
        let Matrix { outputs, dtype, isa, .. } = *weights.output;
        let ([heads, ..], dim) = self.heads();
        mixed.expect("the mixer's result", dtype, [tokens, heads, dim])?;
        self.check(adapters, tokens)?;
        let adapters = adapters.from(0, weights.input.parts.len());
        for_each_block(hidden, outputs, threads, |first, hidden, threads| {
            let mixed = &widened(isa, mixed, first..first + hidden.len() / outputs);
            isa.run(Finish { weights, hidden, mixed, adapters: adapters.from(first, 0), threads });
        });
        if let FeedForward::Routed(experts) = &weights.mlp {
            experts.check(expert_factors, adapters.members.len() == tokens)?;
            let residual = &weights.residuals[1];
            for (i, hidden) in hidden.chunks_mut(MAX_ROUTED_ROWS * outputs).enumerate() {
                let adapters = adapters.from(i * MAX_ROUTED_ROWS, weights.output.parts.len());
                isa.run(Route { experts, residual, hidden, adapters, expert_factors, threads });
            }
        }
        Ok(())
    }

    /// The heads of the mixer's three inputs, and their size.
    pub(crate) fn heads(&self) -> ([usize; 3], usize) {
        let heads = match self.0.mixer {
            Mixer::Attention(SelfAttention { heads: [q, kv], .. }) => [q, kv, kv],
            Mixer::Conv(_) => [1; 3],
        };
        (heads, self.0.output.inputs / heads[0])
    }

    pub(crate) fn mixer(&self) -> &Mixer {
        &self.0.mixer
    }

    pub(crate) fn dtype(&self) -> Dtype {
        self.0.input.dtype
    }

    pub(crate) fn isa(&self) -> Isa {
        self.0.input.isa
    }

    fn check(&self, adapters: Adapters, tokens: usize) -> Result<()> {
        let LayerWeights { input, output, mlp, .. } = &self.0;
        let (dense, gate) = match mlp {
            FeedForward::Dense(mlp) => (Some(mlp), None),
            FeedForward::Routed(experts) => (experts.shared.as_ref(), experts.shared_gate.as_ref()),
        };
        let dense = dense.into_iter().flat_map(|mlp| [&mlp.gate_up, &mlp.down]);
        let matrices = [input, output].into_iter().chain(dense).chain(gate);
        adapters.check(tokens, &matrices.map(Arc::as_ref).collect::<Vec<_>>())
    }

    pub(crate) fn tokens(&self, hidden: &[f32]) -> Result<usize> {
        let width = self.0.input.inputs;
        require!(hidden.len().is_multiple_of(width), "a hidden state is {width} wide");
        Ok(hidden.len() / width)
    }
}

/// [`DecoderLayer::project`] for a block.
struct Project<'a> {
    weights: &'a LayerWeights,
    hidden: &'a [f32],
    angles: Angles<'a>,
    adapters: Adapters<'a>,
    out: &'a mut [u8],
    threads: usize,
}

impl Kernel for Project<'_> {
    fn run<S: Simd>(self, simd: S) {
        let Self { weights, hidden, angles, adapters, out, threads } = self;
        let matrix = &weights.input;
        simd.enable(
            #[inline(always)]
            || {
                let x = weights.residuals[0].input(simd, hidden);
                let mut y = adapters.multiply(simd, matrix, &x, threads);
                if let Mixer::Attention(attention) = &weights.mixer {
                    let dim = weights.output.inputs / attention.heads[0];
                    for (token, row) in y.chunks_exact_mut(matrix.outputs).enumerate() {
                        attention.prepare(simd, row, dim, angles, token);
                    }
                }
                // SAFETY: `out` has the block's rows, and is aligned.
                unsafe { matrix.dtype.narrow(&y, out.as_mut_ptr()) };
            },
        );
    }
}

impl SelfAttention {
    /// Normalises and rotates the Q and K at the front of one token's `row`.
    #[inline(always)]
    fn prepare<S: Simd>(&self, simd: S, row: &mut [f32], dim: usize, angles: Angles, token: usize) {
        let row = &mut row[..(self.heads[0] + self.heads[1]) * dim];
        let (q, k) = row.split_at_mut(self.heads[0] * dim);
        for (norm, heads) in self.norms.iter().zip([q, k]) {
            if let Some(norm) = norm {
                norm.apply(simd, heads);
            }
        }
        let Some(Rotation { pairs, is_interleaved, .. }) = self.rotation else { return };
        let (cosines, sines) = (&angles.cosines[token * pairs..], &angles.sines[token * pairs..]);
        for head in row.chunks_exact_mut(dim) {
            if is_interleaved {
                rotate_neighbours(&mut head[..2 * pairs], cosines, sines);
            } else {
                rotate_halves(&mut head[..2 * pairs], cosines, sines);
            }
        }
    }
}

/// [`DecoderLayer::finish`] for a block, but for routed experts.
struct Finish<'a> {
    weights: &'a LayerWeights,
    hidden: &'a mut [f32],
    mixed: &'a [f32],
    adapters: Adapters<'a>,
    threads: usize,
}

impl Kernel for Finish<'_> {
    fn run<S: Simd>(self, simd: S) {
        let Self { weights, hidden, mixed, adapters, threads } = self;
        let LayerWeights { output, mlp, residuals: [first, second], .. } = weights;
        simd.enable(
            #[inline(always)]
            || {
                first.add(simd, hidden, adapters.multiply(simd, output, mixed, threads));
                if let FeedForward::Dense(mlp) = mlp {
                    let (x, adapters) =
                        (second.input(simd, hidden), adapters.from(0, output.parts.len()));
                    second.add(simd, hidden, mlp.apply(simd, &x, adapters, threads));
                }
            },
        );
    }
}

/// The second branch of a layer that has routed experts.
struct Route<'a> {
    experts: &'a Experts,
    residual: &'a Residual,
    hidden: &'a mut [f32],
    adapters: Adapters<'a>,
    expert_factors: &'a [ExpertFactors<'a>],
    threads: usize,
}

impl Kernel for Route<'_> {
    fn run<S: Simd>(self, simd: S) {
        let Self { experts, residual, hidden, adapters, expert_factors, threads } = self;
        simd.enable(
            #[inline(always)]
            || {
                let x = residual.input(simd, hidden);
                let y = experts.apply(simd, &x, adapters, expert_factors, threads);
                residual.add(simd, hidden, y);
            },
        );
    }
}
