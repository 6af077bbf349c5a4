//! Plain arrays, which the compiler maps to the target's base vectors: NEON on Arm, SSE2 on x86.

use std::array::from_fn;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::Simd;
use crate::element::Element;
use crate::fp8::Fp8;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable<const N: usize>;

// SAFETY: the vector is the array itself.
unsafe impl<const N: usize> Simd for Portable<N> {
    type Vector = [f32; N];
    const LANES: usize = N;
    const REGISTERS: usize = if cfg!(target_arch = "x86_64") && N < 16 { 16 } else { 32 };

    #[inline(never)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline]
    unsafe fn load_f16(self, from: *const f16) -> [f32; N] {
        let mut wide = [0.0; N];
        // SAFETY: the caller vouches for the memory.
        unsafe { from.cast::<[f16; N]>().read_unaligned() }.convert_to_f32_slice(&mut wide);
        wide
    }

    #[inline]
    unsafe fn load_fp8(self, from: *const Fp8) -> [[f32; N]; 2] {
        // SAFETY: the caller vouches for the memory.
        let codes = unsafe { &*from.cast::<[[Fp8; N]; 2]>() };
        [from_fn(|i| codes[0][i].load()), from_fn(|i| codes[1][i].load())]
    }

    #[inline]
    unsafe fn load_quads(self, from: impl Fn(usize) -> *const u8) -> [f32; N] {
        // SAFETY: the caller vouches for the memory.
        from_fn(|i| unsafe { from(i / 4).cast::<f32>().add(i % 4).read_unaligned() })
    }

    #[inline]
    fn splat(self, value: f32) -> [f32; N] {
        [value; N]
    }

    #[inline]
    fn add(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        from_fn(|i| a[i] + b[i])
    }

    #[inline]
    fn sub(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        from_fn(|i| a[i] - b[i])
    }

    #[inline]
    fn mul(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        from_fn(|i| a[i] * b[i])
    }

    #[inline]
    fn div(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        from_fn(|i| a[i] / b[i])
    }

    #[inline]
    fn mul_add(self, a: [f32; N], b: [f32; N], c: [f32; N]) -> [f32; N] {
        // Where the target has no fused instruction, `f32::mul_add` is a call into libm.
        if cfg!(target_arch = "aarch64") {
            from_fn(|i| a[i].mul_add(b[i], c[i]))
        } else {
            self.add(self.mul(a, b), c)
        }
    }

    #[inline]
    fn max(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        from_fn(|i| if a[i] > b[i] { a[i] } else { b[i] })
    }

    #[inline]
    fn min(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        from_fn(|i| if a[i] < b[i] { a[i] } else { b[i] })
    }

    #[inline]
    fn any_greater(self, a: [f32; N], b: [f32; N]) -> bool {
        (0..N).fold(false, |any, i| any | (a[i] > b[i]))
    }

    #[inline]
    fn and_bits(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        from_fn(|i| f32::from_bits(a[i].to_bits() & b[i].to_bits()))
    }

    #[inline]
    fn shift_bits_left<const BITS: i32>(self, a: [f32; N]) -> [f32; N] {
        from_fn(|i| f32::from_bits(a[i].to_bits() << BITS))
    }

    #[inline]
    fn interleave(self, a: [f32; N], b: [f32; N]) -> [[f32; N]; 2] {
        from_fn(|half| from_fn(|i| [a, b][i % 2][(half * N + i) / 2]))
    }

    #[inline]
    fn transpose_quads(self, rows: [[f32; N]; 4]) -> [[f32; N]; 4] {
        from_fn(|j| from_fn(|i| rows[i % 4][i / 4 * 4 + j]))
    }

    #[inline]
    fn select(self, bits: u32, a: [f32; N], otherwise: f32) -> [f32; N] {
        from_fn(|i| if bits >> i & 1 == 1 { a[i] } else { otherwise })
    }

    #[inline]
    fn fold(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        from_fn(|i| if i < N / 2 { a[i] + a[i + N / 2] } else { b[i - N / 2] + b[i] })
    }

    #[inline]
    fn sum_folded(self, ab: [f32; N], cd: [f32; N]) -> [f32; 4] {
        from_fn(|i| [ab, cd][i / 2][i % 2 * N / 2..][..N / 2].iter().sum())
    }
}
