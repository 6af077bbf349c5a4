//! The innermost step of a matrix product, with FMA or with bf16 dot products.

use std::marker::PhantomData;

use crate::element::Element;
use crate::simd::Simd;

/// A row of inputs is cut into *runs* of this many.
pub(super) const RUN: usize = 32;

/// A row's sums over a panel's columns.
pub(super) type Sums<M> = [<<M as Multiplier>::Simd as Simd>::Vector; 2];

pub(super) trait Multiplier: Copy + Sync {
    type Simd: Simd;
    type Weight;
    type Input: Copy + Default + Sync;

    fn simd(self) -> Self::Simd;

    /// As [`Simd::enable`].
    fn enable<R>(self, body: impl FnOnce() -> R) -> R;

    fn input(value: f32) -> Self::Input;

    /// Adds to each row's sums its inputs `2 * pair` and `2 * pair + 1`, times their weights.
    ///
    /// # Safety
    /// Two chunks at `weights` must be readable, and aligned as vectors.
    unsafe fn add_pair<const R: usize>(
        self,
        sums: &mut [Sums<Self>; R],
        weights: *const Self::Weight,
        runs: &[[Self::Input; RUN]; R],
        pair: usize,
    );
}

/// Widens weights of `E` to `f32` as it loads them. A word of a panel may be a pair of them.
#[derive(Clone, Copy)]
pub(super) struct Widening<S, E, const IS_PAIRED: bool>(pub S, pub PhantomData<fn() -> E>);

impl<S: Simd, E: Element, const IS_PAIRED: bool> Multiplier for Widening<S, E, IS_PAIRED> {
    type Simd = S;
    type Weight = E;
    type Input = f32;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        self.0.enable(body)
    }

    #[inline(always)]
    fn input(value: f32) -> f32 {
        value
    }

    #[inline(always)]
    unsafe fn add_pair<const R: usize>(
        self,
        sums: &mut [Sums<Self>; R],
        weights: *const E,
        runs: &[[f32; RUN]; R],
        pair: usize,
    ) {
        let simd = self.0;
        for half in 0..2 {
            // SAFETY: the caller vouches for both chunks.
            let (a, b) = unsafe {
                if IS_PAIRED {
                    let second = weights.add(2 * S::LANES);
                    (E::load_half(simd, weights, half), E::load_half(simd, second, half))
                } else {
                    E::load_chunk(simd, weights.add(half * 2 * S::LANES)).into()
                }
            };
            for (sums, run) in sums.iter_mut().zip(runs) {
                let x = simd.splat(run[2 * pair + half]);
                *sums = [simd.mul_add(x, a, sums[0]), simd.mul_add(x, b, sums[1])];
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
impl Multiplier for crate::simd::Bf16Dot {
    type Simd = crate::simd::Avx512;
    type Weight = half::bf16;
    type Input = half::bf16;

    #[inline(always)]
    fn simd(self) -> Self::Simd {
        self.simd
    }

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        Self::enable(self, body)
    }

    #[inline(always)]
    fn input(value: f32) -> half::bf16 {
        crate::element::round_to_bf16(value)
    }

    #[inline(always)]
    unsafe fn add_pair<const R: usize>(
        self,
        sums: &mut [Sums<Self>; R],
        weights: *const half::bf16,
        runs: &[[half::bf16; RUN]; R],
        pair: usize,
    ) {
        let (simd, weights) = (self.simd, weights.cast::<f32>());
        // SAFETY: a chunk of bf16 is as large as a vector, and the caller vouches for both.
        let [a, b] = unsafe { [simd.load(weights), simd.load(weights.add(Self::Simd::LANES))] };
        for (sums, run) in sums.iter_mut().zip(runs) {
            // SAFETY: two bf16 are as large as a float.
            let x =
                simd.splat(unsafe { run[2 * pair..][..2].as_ptr().cast::<f32>().read_unaligned() });
            *sums = [self.dot(a, x, sums[0]), self.dot(b, x, sums[1])];
        }
    }
}
