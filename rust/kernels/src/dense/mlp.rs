//! A gated MLP: `down(activation(gate(x)) * up(x))`.

use std::f32::consts::{FRAC_2_SQRT_PI, LOG2_E, SQRT_2};
use std::sync::Arc;

use super::lora::Adapters;
use super::matrix::Matrix;
use super::rows::vector;
use crate::simd::{Simd, math};

/// Each of these is `x * sigmoid(p(x))`, for a polynomial `p`.
#[derive(Clone, Copy, Debug)]
pub enum Activation {
    /// `p(x) = x`.
    Silu,
    /// GELU's approximation by `tanh`.
    GeluTanh,
}

/// The weights of a gated MLP.
#[derive(Clone)]
pub struct GatedMlp {
    /// The gate and up projections, side by side.
    pub gate_up: Arc<Matrix>,
    /// What the gate goes through.
    pub activation: Activation,
    /// The down projection.
    pub down: Arc<Matrix>,
}

impl GatedMlp {
    pub(super) fn fits(&self, hidden: usize) -> bool {
        let Self { gate_up, down, .. } = self;
        [gate_up.inputs, gate_up.outputs, down.outputs] == [hidden, 2 * down.inputs, hidden]
    }

    /// The result for a block of rows.
    #[inline(always)]
    pub(super) fn apply<S: Simd>(
        &self,
        simd: S,
        x: &[f32],
        adapters: Adapters,
        threads: usize,
    ) -> Vec<f32> {
        let gated = self.gated(simd, &adapters.multiply(simd, &self.gate_up, x, threads));
        adapters.from(0, self.gate_up.parts.len()).multiply(simd, &self.down, &gated, threads)
    }

    /// The input of `down`, for rows of the result of `gate_up`.
    #[inline(always)]
    pub(super) fn gated<S: Simd>(&self, simd: S, rows: &[f32]) -> Vec<f32> {
        const GELU: f32 = -LOG2_E * SQRT_2 * FRAC_2_SQRT_PI;
        let mut out = Vec::with_capacity(rows.len() / 2 + S::LANES);
        for row in rows.chunks_exact(self.gate_up.outputs) {
            let (gate, up) = row.split_at(self.down.inputs);
            for (gate, up) in gate.chunks(S::LANES).zip(up.chunks(S::LANES)) {
                let (x, y) = (vector(simd, gate), vector(simd, up));
                let slope = match self.activation {
                    Activation::Silu => simd.splat(-LOG2_E),
                    Activation::GeluTanh => {
                        simd.mul_add(simd.mul(x, x), simd.splat(0.044_715 * GELU), simd.splat(GELU))
                    }
                };
                let power = simd.min(simd.splat(126.0), simd.mul(x, slope));
                let active = simd.div(x, simd.add(simd.splat(1.0), math::exp2(simd, power)));
                let end = out.len() + gate.len();
                out.extend_from_slice(simd.lanes(&[simd.mul(active, y)]));
                out.truncate(end);
            }
        }
        out
    }
}
