//! Sixteen lanes: AVX-512 F, BW, DQ and VL.

use std::arch::x86_64::*;
use std::mem::transmute;

use half::f16;

use super::{Simd, intrinsics};
use crate::fp8::Fp8;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        found.then_some(Self(()))
    }
}

/// Proves that the processor also has AVX-512 BF16.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bf16Dot {
    pub simd: Avx512,
    _detected: (),
}

impl Bf16Dot {
    pub fn detect(simd: Avx512) -> Option<Self> {
        is_x86_feature_detected!("avx512bf16").then_some(Self { simd, _detected: () })
    }

    /// As [`Simd::enable`].
    #[inline(always)]
    pub fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
        #[inline(never)]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves that the processor has the instructions.
        unsafe { enabled(body) }
    }

    /// `sum` plus, in each lane, the dot product of the pairs of bf16 that `a` and `b` have there.
    #[inline(always)]
    pub fn dot(self, a: __m512, b: __m512, sum: __m512) -> __m512 {
        // SAFETY: as above, and both types are any 64 bytes.
        unsafe {
            let [a, b] = transmute::<[__m512; 2], [__m512bh; 2]>([a, b]);
            _mm512_dpbf16_ps(sum, a, b)
        }
    }
}

// SAFETY: `__m512` is sixteen floats.
unsafe impl Simd for Avx512 {
    type Vector = __m512;
    const LANES: usize = 16;
    const REGISTERS: usize = 32;

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        #[inline(never)]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves that the processor has the instructions.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const f16) -> __m512 {
        // SAFETY: the caller vouches for the memory, and `self` for the instructions.
        unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
    }

    #[inline(always)]
    unsafe fn load_fp8(self, from: *const Fp8) -> [__m512; 2] {
        // SAFETY: the caller vouches for the memory, and `self` for the instructions.
        unsafe {
            let moved =
                _mm512_slli_epi16::<7>(_mm512_cvtepi8_epi16(_mm256_loadu_si256(from.cast())));
            let carried = _mm512_add_epi16(moved, _mm512_set1_epi16(Fp8::HALF_LOW_BIT));
            let top = _mm512_and_si512(carried, _mm512_set1_epi16(Fp8::HALF_TOP_BIT));
            let [low, high] = transmute::<__m512i, [__m256i; 2]>(_mm512_xor_si512(moved, top));
            [_mm512_cvtph_ps(low), _mm512_cvtph_ps(high)]
        }
    }

    #[inline(always)]
    unsafe fn load_quads(self, from: impl Fn(usize) -> *const u8) -> __m512 {
        // SAFETY: the caller vouches for the memory, and `self` for the instructions.
        unsafe {
            let vector = _mm512_castps128_ps512(_mm_loadu_ps(from(0).cast()));
            let vector = _mm512_insertf32x4::<1>(vector, _mm_loadu_ps(from(1).cast()));
            let vector = _mm512_insertf32x4::<2>(vector, _mm_loadu_ps(from(2).cast()));
            _mm512_insertf32x4::<3>(vector, _mm_loadu_ps(from(3).cast()))
        }
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn and_bits(a: __m512, b: __m512) -> __m512 { _mm512_and_ps(a, b) }
        fn any_greater(a: __m512, b: __m512) -> bool { _mm512_cmp_ps_mask::<_CMP_GT_OQ>(a, b) != 0 }

        fn shift_bits_left<const BITS: i32>(a: __m512) -> __m512 {
            _mm512_castsi512_ps(_mm512_sllv_epi32(_mm512_castps_si512(a), _mm512_set1_epi32(BITS)))
        }

        fn interleave(a: __m512, b: __m512) -> [__m512; 2] {
            // Indices from 16 on pick from `b`.
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [_mm512_permutex2var_ps(a, low, b), _mm512_permutex2var_ps(a, high, b)]
        }

        fn transpose_quads(rows: [__m512; 4]) -> [__m512; 4] {
            let [a, b, c, d] = rows;
            let (ab, cd) = (_mm512_unpacklo_ps(a, b), _mm512_unpacklo_ps(c, d));
            let (ab_high, cd_high) = (_mm512_unpackhi_ps(a, b), _mm512_unpackhi_ps(c, d));
            [
                _mm512_shuffle_ps::<0x44>(ab, cd),
                _mm512_shuffle_ps::<0xee>(ab, cd),
                _mm512_shuffle_ps::<0x44>(ab_high, cd_high),
                _mm512_shuffle_ps::<0xee>(ab_high, cd_high),
            ]
        }

        fn select(bits: u32, a: __m512, otherwise: f32) -> __m512 {
            _mm512_mask_blend_ps(bits as u16, _mm512_set1_ps(otherwise), a)
        }

        fn fold(a: __m512, b: __m512) -> __m512 {
            // In each four lanes: a0+a2, a1+a3, b0+b2, b1+b3.
            _mm512_add_ps(_mm512_shuffle_ps::<0x44>(a, b), _mm512_shuffle_ps::<0xee>(a, b))
        }

        fn sum_folded(ab: __m512, cd: __m512) -> [f32; 4] {
            let (even, odd) = (_mm512_shuffle_ps::<0x88>(ab, cd), _mm512_shuffle_ps::<0xdd>(ab, cd));
            let [w, x, y, z] = transmute::<__m512, [__m128; 4]>(_mm512_add_ps(even, odd));
            transmute::<__m128, [f32; 4]>(_mm_add_ps(_mm_add_ps(w, y), _mm_add_ps(x, z)))
        }
    }
}
