//! LoRA beside a matrix: each row gains `x @ down.T @ up` from its own adapter, and DoRA
//! then scales its outputs.
//!
//! Threads take whole adapters, so each factor is read once for all the rows that use it.

use super::matrix::Matrix;
use super::rows::{add_scaled, dot};
use crate::element::Dtype;
use crate::error::{Result, require};
use crate::simd::Simd;
use crate::tensor::Tensor;
use crate::threads;

/// Several adapters' factors for one linear layer, end to end along their ranks.
#[derive(Clone, Copy, Debug)]
pub struct Factors<'a> {
    /// `[ranks, 1, inputs]`.
    pub down: Tensor<'a>,
    /// `[ranks, 1, outputs]`.
    pub up: Tensor<'a>,
    /// Where each adapter's ranks begin, and where the last one's end.
    pub starts: &'a [usize],
    /// Float32 `[adapters + 1, 1, outputs]`: what DoRA multiplies each adapter's outputs by. The
    /// last row stands for no adapter, and is not read.
    pub scales: Option<Tensor<'a>>,
    /// Like `scales`: what is added after them, to undo their effect on a bias.
    pub shifts: Option<Tensor<'a>>,
}

/// The adapters of a call. The default has none.
#[derive(Clone, Copy, Debug, Default)]
pub struct Adapters<'a> {
    /// Each token's adapter, or a negative number.
    pub members: &'a [i32],
    /// The factors of each linear layer of the call, in order.
    pub factors: &'a [Option<Factors<'a>>],
}

impl Adapters<'_> {
    pub(super) fn check(&self, tokens: usize, matrices: &[&Matrix]) -> Result<()> {
        if self.factors.is_empty() {
            return Ok(());
        }
        let layers = || {
            matrices.iter().flat_map(|matrix| matrix.parts.iter().map(move |part| (matrix, part)))
        };
        require!(self.members.len() == tokens, "each of {tokens} tokens needs an adapter, or -1");
        require!(
            self.factors.len() == layers().count(),
            "each linear layer needs factors, or none"
        );
        let members =
            self.members.iter().map(|&adapter| i64::from(adapter) + 1).fold(0, i64::max) as usize;
        for ((matrix, part), factors) in layers().zip(self.factors) {
            if let Some(Factors { down, up, starts, scales, shifts }) = factors {
                require!(starts.len() > members && starts.is_sorted(), "bad starts {starts:?}");
                let ranks = starts[starts.len() - 1];
                down.expect("down", matrix.dtype, [ranks, 1, matrix.inputs])?;
                up.expect("up", matrix.dtype, [ranks, 1, part.len()])?;
                for table in [scales, shifts].into_iter().flatten() {
                    table.expect("DoRA's table", Dtype::Float32, [starts.len(), 1, part.len()])?;
                }
            }
        }
        Ok(())
    }

    /// The adapters of the tokens from `token` on, and of the linear layers from `layer` on.
    pub(super) fn from(self, token: usize, layer: usize) -> Self {
        Self {
            members: self.members.get(token..).unwrap_or_default(),
            factors: self.factors.get(layer..).unwrap_or_default(),
        }
    }

    /// The result of `matrix` plus the adapters for a block. The adapters have been checked against
    /// `matrix`.
    pub(super) fn multiply<S: Simd>(
        self,
        simd: S,
        matrix: &Matrix,
        x: &[f32],
        threads: usize,
    ) -> Vec<f32> {
        let mut y = matrix.multiply(x, threads);
        if self.factors.iter().take(matrix.parts.len()).any(Option::is_some) {
            self.add_to(simd, matrix, x, &mut y, threads);
        }
        y
    }

    /// Applies the adapters to `y`, which is the result of `matrix` for `x`.
    pub(super) fn add_to<S: Simd>(
        self,
        simd: S,
        matrix: &Matrix,
        x: &[f32],
        y: &mut [f32],
        threads: usize,
    ) {
        let rows = x.chunks_exact(matrix.inputs).zip(y.chunks_exact_mut(matrix.outputs));
        let mut rows: Vec<_> = (self.members.iter().zip(rows))
            .filter_map(|(&member, (x, y))| Some(Row { member: member.try_into().ok()?, x, y }))
            .collect();
        rows.sort_by_key(|row| row.member);
        let most = rows.len().div_ceil(threads).max(1);
        let groups = rows.chunk_by_mut(|a, b| a.member == b.member);
        let groups: Vec<_> = groups.flat_map(|group| group.chunks_mut(most)).collect();
        threads::for_each_item(threads, groups.into_iter(), |rows| {
            simd.enable(
                #[inline(always)]
                || self.add(simd, matrix, rows),
            );
        });
    }

    /// Applies one adapter to all `rows`.
    #[inline(always)]
    fn add<S: Simd>(self, simd: S, matrix: &Matrix, rows: &mut [Row]) {
        let (member, mut down_row) = (rows[0].member, vec![0.0; matrix.inputs]);
        for (part, factors) in matrix.parts.iter().zip(self.factors) {
            let Some(Factors { down, up, starts, scales, shifts }) = factors else { continue };
            let mut up_row = vec![0.0; part.len()];
            for rank in starts[member]..starts[member + 1] {
                down.prefetch_head(rank + 2, 0);
                up.prefetch_head(rank + 2, 0);
                // SAFETY: `check` has found these ranks in both.
                unsafe {
                    down.widen_head(simd, rank, 0, &mut down_row);
                    up.widen_head(simd, rank, 0, &mut up_row);
                }
                for row in rows.iter_mut() {
                    add_scaled(&mut row.y[part.clone()], dot(simd, row.x, &down_row), &up_row);
                }
            }
            if let Some(scales) = scales {
                // SAFETY: `check` has found a row for each member.
                unsafe { scales.widen_head(simd, member, 0, &mut up_row) };
                for row in rows.iter_mut() {
                    row.y[part.clone()].iter_mut().zip(&up_row).for_each(|(y, scale)| *y *= scale);
                }
            }
            if let Some(shifts) = shifts {
                // SAFETY: as for the scales.
                unsafe { shifts.widen_head(simd, member, 0, &mut up_row) };
                for row in rows.iter_mut() {
                    add_scaled(&mut row.y[part.clone()], 1.0, &up_row);
                }
            }
        }
    }
}

struct Row<'a> {
    member: usize,
    x: &'a [f32],
    y: &'a mut [f32],
}
