//! A decoder layer as Llama, Mistral and Qwen have it, in the two halves around its attention:
//!
//! ```text
//! project:  q, k, v = qkv(norm(hidden));  q, k = rotate(norm(q)), rotate(norm(k))
//! finish:   hidden += output(attended);   hidden += down(swiglu(gate_up(norm(hidden))))
//! ```

use std::sync::Arc;

use super::for_each_block;
use super::lora::Adapters;
use super::matrix::Matrix;
use super::rows::{Norm, add_scaled, rotate, swiglu, widened};
use crate::element::Dtype;
use crate::error::{Result, require};
use crate::simd::{Isa, Kernel, Simd};
use crate::tensor::Tensor;

/// The weights of a [`DecoderLayer`].
pub struct LayerWeights {
    /// The norm before attention.
    pub attention_norm: Norm,
    /// The Q, K and V projections, as three parts.
    pub qkv: Arc<Matrix>,
    /// The norms of each head of Q, and of K.
    pub head_norms: Option<[Norm; 2]>,
    /// The projection after attention.
    pub output: Arc<Matrix>,
    /// The norm before the MLP.
    pub mlp_norm: Norm,
    /// The MLP's gate and up projections, as two parts.
    pub gate_up: Arc<Matrix>,
    /// The MLP's down projection.
    pub down: Arc<Matrix>,
    /// The size of a head, which is even.
    pub head_dim: usize,
}

/// The rotary embedding of a step, each `[tokens, head_dim / 2]`.
#[derive(Clone, Copy, Debug)]
pub struct Rotation<'a> {
    /// The cosine of each angle.
    pub cosines: &'a [f32],
    /// The sine of each angle.
    pub sines: &'a [f32],
}

/// A decoder layer whose weights have been checked to fit each other.
pub struct DecoderLayer(LayerWeights);

impl DecoderLayer {
    /// Checks the shapes.
    pub fn new(weights: LayerWeights) -> Result<Self> {
        let LayerWeights { qkv, output, gate_up, down, head_dim, .. } = &weights;
        let widths =
            |matrix: &Matrix| matrix.parts.iter().map(|part| part.len()).collect::<Vec<_>>();
        let (hidden, norms) = (qkv.inputs, [&weights.attention_norm, &weights.mlp_norm]);
        require!(
            matches!(widths(qkv)[..], [q, _, _] if q == output.inputs)
                && widths(qkv).iter().all(|width| width.is_multiple_of(*head_dim))
                && head_dim.is_multiple_of(2)
                && weights.head_norms.iter().flatten().all(|norm| norm.weight.len() == *head_dim),
            "the projections of attention do not fit heads of {head_dim}"
        );
        require!(
            [widths(output), widths(down)] == [[hidden]; 2]
                && (gate_up.inputs, widths(gate_up)) == (hidden, vec![down.inputs; 2])
                && norms.iter().all(|norm| norm.weight.len() == hidden),
            "the layer's weights do not fit a hidden state of {hidden}"
        );
        Ok(Self(weights))
    }

    /// Fills `qkv` with each token's Q, K and V, end to end and in the weights' dtype.
    pub(crate) fn project(
        &self,
        hidden: &[f32],
        rotation: Rotation,
        adapters: Adapters,
        qkv: &mut [u8],
        threads: usize,
    ) -> Result<()> {
        let (weights, tokens) = (&self.0, self.tokens(hidden)?);
        let Matrix { inputs, outputs, dtype, isa, .. } = *weights.qkv;
        let angles = weights.head_dim / 2;
        require!(
            [rotation.cosines.len(), rotation.sines.len()] == [tokens * angles; 2],
            "each of {tokens} tokens needs {angles} angles"
        );
        dtype.require_room(qkv, [tokens, 1, outputs])?;
        self.check(adapters, tokens)?;
        let row_bytes = outputs * dtype.size_bytes();
        for_each_block(qkv, row_bytes, threads, |first, qkv, threads| {
            let hidden = &hidden[first * inputs..][..qkv.len() / row_bytes * inputs];
            let [cosines, sines] =
                [rotation.cosines, rotation.sines].map(|table| &table[first * angles..]);
            let (rotation, adapters) = (Rotation { cosines, sines }, adapters.from(first, 0));
            isa.run(Project { weights, hidden, rotation, adapters, qkv, threads });
        });
        Ok(())
    }

    /// Adds the rest of the layer to `hidden`, given the `[tokens, heads, dim]` of its attention.
    pub(crate) fn finish(
        &self,
        hidden: &mut [f32],
        attended: Tensor,
        adapters: Adapters,
        threads: usize,
    ) -> Result<()> {
        let (weights, tokens) = (&self.0, self.tokens(hidden)?);
        let Matrix { inputs, outputs, dtype, isa, .. } = *weights.output;
        attended.expect(
            "attended",
            dtype,
            [tokens, inputs / weights.head_dim, weights.head_dim],
        )?;
        self.check(adapters, tokens)?;
        for_each_block(hidden, outputs, threads, |first, hidden, threads| {
            let attended = &widened(isa, attended, first..first + hidden.len() / outputs);
            let adapters = adapters.from(first, weights.qkv.parts.len());
            isa.run(Finish { weights, hidden, attended, adapters, threads });
        });
        Ok(())
    }

    /// The heads of Q, K and V, and their size.
    pub(crate) fn heads(&self) -> ([usize; 3], usize) {
        let LayerWeights { ref qkv, head_dim, .. } = self.0;
        ([0, 1, 2].map(|part| qkv.parts[part].len() / head_dim), head_dim)
    }

    pub(crate) fn dtype(&self) -> Dtype {
        self.0.qkv.dtype
    }

    pub(crate) fn isa(&self) -> Isa {
        self.0.qkv.isa
    }

    fn check(&self, adapters: Adapters, tokens: usize) -> Result<()> {
        let LayerWeights { qkv, output, gate_up, down, .. } = &self.0;
        adapters.check(tokens, &[qkv, output, gate_up, down])
    }

    pub(crate) fn tokens(&self, hidden: &[f32]) -> Result<usize> {
        let width = self.0.qkv.inputs;
        require!(hidden.len().is_multiple_of(width), "a hidden state is {width} wide");
        Ok(hidden.len() / width)
    }
}

/// [`DecoderLayer::project`] for a block.
struct Project<'a> {
    weights: &'a LayerWeights,
    hidden: &'a [f32],
    rotation: Rotation<'a>,
    adapters: Adapters<'a>,
    qkv: &'a mut [u8],
    threads: usize,
}

impl Kernel for Project<'_> {
    fn run<S: Simd>(self, simd: S) {
        let Self { weights, hidden, rotation: Rotation { cosines, sines }, adapters, qkv, threads } =
            self;
        let (matrix, angles) = (&weights.qkv, weights.head_dim / 2);
        simd.enable(
            #[inline(always)]
            || {
                let mut x = hidden.to_vec();
                weights.attention_norm.apply(simd, &mut x);
                let mut y = adapters.multiply(simd, matrix, &x, threads);
                let rotations = cosines.chunks_exact(angles).zip(sines.chunks_exact(angles));
                for (row, (cosines, sines)) in y.chunks_exact_mut(matrix.outputs).zip(rotations) {
                    for part in 0..2 {
                        let heads = &mut row[matrix.parts[part].clone()];
                        if let Some(norms) = &weights.head_norms {
                            norms[part].apply(simd, heads);
                        }
                        for head in heads.chunks_exact_mut(weights.head_dim) {
                            rotate(head, cosines, sines);
                        }
                    }
                }
                // SAFETY: `qkv` has the block's rows, and is aligned.
                unsafe { matrix.dtype.narrow(&y, qkv.as_mut_ptr()) };
            },
        );
    }
}

/// [`DecoderLayer::finish`] for a block.
struct Finish<'a> {
    weights: &'a LayerWeights,
    hidden: &'a mut [f32],
    attended: &'a [f32],
    adapters: Adapters<'a>,
    threads: usize,
}

impl Kernel for Finish<'_> {
    fn run<S: Simd>(self, simd: S) {
        let Self { weights, hidden, attended, adapters, threads } = self;
        let LayerWeights { output, mlp_norm, gate_up, down, .. } = weights;
        simd.enable(
            #[inline(always)]
            || {
                add_scaled(hidden, 1.0, &adapters.multiply(simd, output, attended, threads));
                let mut x = hidden.to_vec();
                mlp_norm.apply(simd, &mut x);
                let y = adapters.from(0, 1).multiply(simd, gate_up, &x, threads);
                let mut gated = Vec::with_capacity(y.len() / 2 + S::LANES);
                for row in y.chunks_exact(gate_up.outputs) {
                    let (gate, up) = row.split_at(down.inputs);
                    swiglu(simd, gate, up, &mut gated);
                }
                add_scaled(hidden, 1.0, &adapters.from(0, 3).multiply(simd, down, &gated, threads));
            },
        );
    }
}
