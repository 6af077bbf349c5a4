//! Exact dot products of four 8-bit weights with four 8-bit inputs, in each lane.

use super::{Isa, Portable, Simd};

/// A value proves that the processor has the instructions, as with [`Simd`].
///
/// Weights are stored plus 128. No finite value is rounded to -128, and the padding of weights,
/// which is -128, meets only zeros.
pub(crate) trait ByteDot: Copy + Sync {
    type Simd: Simd;
    type Weights: Copy;
    type Sums: Copy;
    /// The rows for which there are registers, with two vectors of sums each.
    const MAX_ROWS: usize;

    fn simd(self) -> Self::Simd;

    /// As [`Simd::enable`].
    fn enable<R>(self, body: impl FnOnce() -> R) -> R;

    /// Empty sums, for inputs that add up to `correction / -128`.
    fn start(self, correction: i32) -> Self::Sums;

    /// # Safety
    /// Four bytes for each lane must be readable at `from`.
    unsafe fn load(self, from: *const u8) -> Self::Weights;

    fn add(self, sums: Self::Sums, weights: Self::Weights, inputs: &[i8; 4]) -> Self::Sums;

    fn to_floats(self, sums: Self::Sums) -> <Self::Simd as Simd>::Vector;
}

/// Work that is generic over those dot products.
pub(crate) trait ByteKernel {
    type Output;

    fn run<D: ByteDot>(self, dot: D) -> Self::Output;
}

impl Isa {
    /// AVX-512 without VNNI uses AVX2, which gives the same bits.
    pub(crate) fn run_bytes<K: ByteKernel>(self, kernel: K) -> K::Output {
        #[cfg(target_arch = "x86_64")]
        match self.0 {
            super::Proof::Avx512(simd) if is_x86_feature_detected!("avx512vnni") => {
                return kernel.run(x86::Vnni(simd));
            }
            super::Proof::Avx512(_) | super::Proof::Avx2(_) => {
                if let Some(simd) = super::avx2::Avx2::detect() {
                    return kernel.run(simd);
                }
            }
            _ => {}
        }
        kernel.run(Portable::<4>)
    }
}

impl ByteDot for Portable<4> {
    type Simd = Self;
    type Weights = [[u8; 4]; 4];
    type Sums = [i32; 4];
    const MAX_ROWS: usize = 4;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        Simd::enable(self, body)
    }

    #[inline(always)]
    fn start(self, correction: i32) -> [i32; 4] {
        [correction; 4]
    }

    #[inline(always)]
    unsafe fn load(self, from: *const u8) -> Self::Weights {
        // SAFETY: the caller vouches for the memory.
        unsafe { from.cast::<Self::Weights>().read() }
    }

    #[inline(always)]
    fn add(self, mut sums: [i32; 4], weights: Self::Weights, inputs: &[i8; 4]) -> [i32; 4] {
        for (sum, weights) in sums.iter_mut().zip(weights) {
            for (weight, &input) in weights.into_iter().zip(inputs) {
                *sum += i32::from(weight) * i32::from(input);
            }
        }
        sums
    }

    #[inline(always)]
    fn to_floats(self, sums: [i32; 4]) -> [f32; 4] {
        sums.map(|sum| sum as f32)
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::ByteDot;
    use crate::simd::avx2::Avx2;
    use crate::simd::{Avx512, Simd, intrinsics};

    #[inline(always)]
    fn word(inputs: &[i8; 4]) -> i32 {
        // SAFETY: four bytes are an integer.
        unsafe { inputs.as_ptr().cast::<i32>().read_unaligned() }
    }

    /// Proves that the processor also has AVX-512 VNNI.
    #[derive(Clone, Copy)]
    pub(super) struct Vnni(pub(super) Avx512);

    impl ByteDot for Vnni {
        type Simd = Avx512;
        type Weights = __m512i;
        type Sums = __m512i;
        const MAX_ROWS: usize = 6;

        #[inline(always)]
        fn simd(self) -> Avx512 {
            self.0
        }

        #[inline(always)]
        fn enable<R>(self, body: impl FnOnce() -> R) -> R {
            #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
            #[inline(never)]
            fn enabled<R>(body: impl FnOnce() -> R) -> R {
                body()
            }
            // SAFETY: `self` proves that the processor has the instructions.
            unsafe { enabled(body) }
        }

        #[inline(always)]
        unsafe fn load(self, from: *const u8) -> __m512i {
            // SAFETY: the caller vouches for the memory, and `self` for the instructions.
            unsafe { _mm512_loadu_si512(from.cast()) }
        }

        intrinsics! {
            fn start(correction: i32) -> __m512i { _mm512_set1_epi32(correction) }
            fn to_floats(sums: __m512i) -> __m512 { _mm512_cvtepi32_ps(sums) }

            fn add(sums: __m512i, weights: __m512i, inputs: &[i8; 4]) -> __m512i {
                _mm512_dpbusd_epi32(sums, weights, _mm512_set1_epi32(word(inputs)))
            }
        }
    }

    /// Pairs of products are first added in 16 bits, which they fit only if no factor is above 127.
    /// So the weights lose their offset, and give their signs to the inputs.
    impl ByteDot for Avx2 {
        type Simd = Self;
        /// The signed weights, and their magnitudes.
        type Weights = [__m256i; 2];
        type Sums = __m256i;
        const MAX_ROWS: usize = 4;

        #[inline(always)]
        fn simd(self) -> Self {
            self
        }

        #[inline(always)]
        fn enable<R>(self, body: impl FnOnce() -> R) -> R {
            Simd::enable(self, body)
        }

        #[inline(always)]
        unsafe fn load(self, from: *const u8) -> [__m256i; 2] {
            // SAFETY: the caller vouches for the memory, and `self` for the instructions.
            unsafe {
                let signed =
                    _mm256_xor_si256(_mm256_loadu_si256(from.cast()), _mm256_set1_epi8(-128));
                [signed, _mm256_abs_epi8(signed)]
            }
        }

        intrinsics! {
            fn start(_: i32) -> __m256i { _mm256_setzero_si256() }
            fn to_floats(sums: __m256i) -> __m256 { _mm256_cvtepi32_ps(sums) }

            fn add(sums: __m256i, weights: [__m256i; 2], inputs: &[i8; 4]) -> __m256i {
                let inputs = _mm256_sign_epi8(_mm256_set1_epi32(word(inputs)), weights[0]);
                let pairs = _mm256_maddubs_epi16(weights[1], inputs);
                _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
            }
        }
    }
}
