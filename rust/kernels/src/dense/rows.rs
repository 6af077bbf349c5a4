//! Arithmetic on one row of `f32` at a time.

use std::ops::Range;

use crate::error::{Result, require};
use crate::simd::{Isa, Kernel, Simd, math};
use crate::tensor::Tensor;

/// An RMS norm.
#[derive(Clone, Debug)]
pub struct Norm {
    /// A factor for each element.
    pub weight: Vec<f32>,
    /// The number that is added to the mean square.
    pub epsilon: f32,
}

impl Norm {
    /// Normalises each row of `rows` in place.
    pub fn normalize(&self, rows: &mut [f32], isa: Isa) -> Result<()> {
        struct Normalize<'a>(&'a Norm, &'a mut [f32]);

        impl Kernel for Normalize<'_> {
            fn run<S: Simd>(self, simd: S) {
                simd.enable(
                    #[inline(always)]
                    || self.0.apply(simd, self.1),
                );
            }
        }

        let width = self.weight.len();
        require!(width > 0 && rows.len().is_multiple_of(width), "a row is {width} wide");
        isa.run(Normalize(self, rows));
        Ok(())
    }

    /// [`Norm::normalize`] within a kernel.
    #[inline(always)]
    pub(super) fn apply<S: Simd>(&self, simd: S, rows: &mut [f32]) {
        for row in rows.chunks_exact_mut(self.weight.len()) {
            let factor = (dot(simd, row, row) / row.len() as f32 + self.epsilon).sqrt().recip();
            for (x, weight) in row.iter_mut().zip(&self.weight) {
                *x = *x * factor * weight;
            }
        }
    }
}

#[inline(always)]
pub(super) fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    let (mut a, mut b) = (a.chunks_exact(2 * S::LANES), b[..a.len()].chunks_exact(2 * S::LANES));
    let mut sums = [simd.splat(0.0); 2];
    for (a, b) in a.by_ref().zip(b.by_ref()) {
        for (i, sum) in sums.iter_mut().enumerate() {
            *sum = simd.mul_add(
                vector(simd, &a[i * S::LANES..]),
                vector(simd, &b[i * S::LANES..]),
                *sum,
            );
        }
    }
    let folded = simd.fold(sums[0], sums[1]);
    let [first, second, ..] = simd.sum_folded(folded, folded);
    a.remainder().iter().zip(b.remainder()).fold(first + second, |sum, (a, b)| sum + a * b)
}

/// `to += factor * from`.
#[inline(always)]
pub(super) fn add_scaled(to: &mut [f32], factor: f32, from: &[f32]) {
    for (to, from) in to.iter_mut().zip(from) {
        *to += factor * from;
    }
}

/// Rotates element `i` of a head and element `i` of its second half by one angle.
#[inline(always)]
pub(super) fn rotate_halves(head: &mut [f32], cosines: &[f32], sines: &[f32]) {
    let (first, second) = head.split_at_mut(head.len() / 2);
    for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cosines.iter().zip(sines)) {
        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
    }
}

/// Rotates each even element of a head and the next one by one angle.
#[inline(always)]
pub(super) fn rotate_neighbours(head: &mut [f32], cosines: &[f32], sines: &[f32]) {
    for ([a, b], (cos, sin)) in head.as_chunks_mut().0.iter_mut().zip(cosines.iter().zip(sines)) {
        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
    }
}

/// Replaces each `x` by `cap * tanh(x / cap)`.
pub fn softcap(values: &mut [f32], cap: f32, isa: Isa) {
    struct Softcap<'a>(&'a mut [f32], f32);

    impl Kernel for Softcap<'_> {
        fn run<S: Simd>(self, simd: S) {
            simd.enable(
                #[inline(always)]
                || {
                    let cap = simd.splat(self.1);
                    for chunk in self.0.chunks_mut(S::LANES) {
                        let unit = math::tanh(simd, simd.div(vector(simd, chunk), cap));
                        chunk.copy_from_slice(&simd.lanes(&[simd.mul(cap, unit)])[..chunk.len()]);
                    }
                },
            );
        }
    }

    isa.run(Softcap(values, cap));
}

/// The first lanes of `from`, with zeros where it has too few.
#[inline(always)]
pub(super) fn vector<S: Simd>(simd: S, from: &[f32]) -> S::Vector {
    if from.len() >= S::LANES {
        // SAFETY: the slice is long enough.
        return unsafe { simd.load(from.as_ptr()) };
    }
    let mut padded = [simd.splat(0.0)];
    simd.lanes_mut(&mut padded)[..from.len()].copy_from_slice(from);
    padded[0]
}

/// Some tokens of a tensor, each with its heads end to end.
pub(super) fn widened(isa: Isa, tensor: Tensor, tokens: Range<usize>) -> Vec<f32> {
    struct Widen<'a>(Tensor<'a>, usize, &'a mut [f32]);

    impl Kernel for Widen<'_> {
        fn run<S: Simd>(self, simd: S) {
            let Self(tensor, first, out) = self;
            let [_, heads, dim] = tensor.shape();
            simd.enable(
                #[inline(always)]
                || {
                    for (i, out) in out.chunks_exact_mut(dim).enumerate() {
                        // SAFETY: `widened` has checked the tokens.
                        unsafe { tensor.widen_head(simd, first + i / heads, i % heads, out) };
                    }
                },
            );
        }
    }

    let [count, heads, dim] = tensor.shape();
    assert!(tokens.end <= count);
    let mut out = vec![0.0; tokens.len() * heads * dim];
    isa.run(Widen(tensor, tokens.start, &mut out));
    out
}
