//! Eight lanes: AVX2 with FMA and F16C.

use std::arch::x86_64::*;
use std::mem::transmute;

use half::f16;

use super::{Simd, intrinsics};
use crate::fp8::Fp8;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        found.then_some(Self(()))
    }
}

// SAFETY: `__m256` is eight floats.
unsafe impl Simd for Avx2 {
    type Vector = __m256;
    const LANES: usize = 8;
    const REGISTERS: usize = 16;

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves that the processor has the instructions.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const f16) -> __m256 {
        // SAFETY: the caller vouches for the memory, and `self` for the instructions.
        unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
    }

    #[inline(always)]
    unsafe fn load_fp8(self, from: *const Fp8) -> [__m256; 2] {
        // SAFETY: the caller vouches for the memory, and `self` for the instructions.
        unsafe {
            let moved = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())));
            let carried = _mm256_add_epi16(moved, _mm256_set1_epi16(Fp8::HALF_LOW_BIT));
            let top = _mm256_and_si256(carried, _mm256_set1_epi16(Fp8::HALF_TOP_BIT));
            let [low, high] = transmute::<__m256i, [__m128i; 2]>(_mm256_xor_si256(moved, top));
            [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)]
        }
    }

    #[inline(always)]
    unsafe fn load_quads(self, from: impl Fn(usize) -> *const u8) -> __m256 {
        // SAFETY: the caller vouches for the memory, and `self` for the instructions.
        unsafe { _mm256_loadu2_m128(from(1).cast(), from(0).cast()) }
    }

    intrinsics! {
        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn sub(a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn min(a: __m256, b: __m256) -> __m256 { _mm256_min_ps(a, b) }
        fn and_bits(a: __m256, b: __m256) -> __m256 { _mm256_and_ps(a, b) }

        fn any_greater(a: __m256, b: __m256) -> bool {
            _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_GT_OQ>(a, b)) != 0
        }

        fn shift_bits_left<const BITS: i32>(a: __m256) -> __m256 {
            _mm256_castsi256_ps(_mm256_slli_epi32::<BITS>(_mm256_castps_si256(a)))
        }

        fn interleave(a: __m256, b: __m256) -> [__m256; 2] {
            let (low, high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            [_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)]
        }

        fn transpose_quads(rows: [__m256; 4]) -> [__m256; 4] {
            let [a, b, c, d] = rows;
            let (ab, cd) = (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d));
            let (ab_high, cd_high) = (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d));
            [
                _mm256_shuffle_ps::<0x44>(ab, cd),
                _mm256_shuffle_ps::<0xee>(ab, cd),
                _mm256_shuffle_ps::<0x44>(ab_high, cd_high),
                _mm256_shuffle_ps::<0xee>(ab_high, cd_high),
            ]
        }

        fn select(bits: u32, a: __m256, otherwise: f32) -> __m256 {
            let shifts = _mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24);
            let signs = _mm256_sllv_epi32(_mm256_set1_epi32(bits as i32), shifts);
            _mm256_blendv_ps(_mm256_set1_ps(otherwise), a, _mm256_castsi256_ps(signs))
        }

        fn fold(a: __m256, b: __m256) -> __m256 {
            // In each four lanes: a0+a2, a1+a3, b2+b0, b3+b1.
            _mm256_add_ps(_mm256_blend_ps::<0xcc>(a, b), _mm256_shuffle_ps::<0x4e>(a, b))
        }

        fn sum_folded(ab: __m256, cd: __m256) -> [f32; 4] {
            let abcd = _mm256_hadd_ps(ab, cd);
            let sums = _mm_add_ps(_mm256_castps256_ps128(abcd), _mm256_extractf128_ps::<1>(abcd));
            transmute::<__m128, [f32; 4]>(sums)
        }
    }
}
