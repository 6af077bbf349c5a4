//! The few vector operations that the kernels are written in, for each instruction set.
//!
//! A value of a [`Simd`] type proves that the processor has its instructions, so arithmetic is
//! safe. The operations become single instructions only when inlined into [`Simd::enable`]. That is
//! why all code that handles a vector is `#[inline(always)]`, and uses plain loops in place of
//! closures.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod bytes;
pub(crate) mod math;
mod portable;

use half::f16;

use crate::fp8::Fp8;
#[cfg(target_arch = "x86_64")]
pub(crate) use avx512::{Avx512, Bf16Dot};
pub(crate) use bytes::{ByteDot, ByteKernel};
pub(crate) use portable::Portable;

pub(crate) const CACHE_LINE_BYTES: usize = 64;

/// Vectors of `f32`.
///
/// # Safety
/// `Vector` must have the size and the valid values of `[f32; LANES]`, and at least its alignment.
pub(crate) unsafe trait Simd: Copy + Sync {
    type Vector: Copy;
    /// 4, 8 or 16.
    const LANES: usize;
    /// The number of vector registers.
    const REGISTERS: usize;

    /// Runs an `#[inline(always)]` closure in a function that may use these instructions.
    fn enable<R>(self, body: impl FnOnce() -> R) -> R;

    /// # Safety
    /// `LANES` elements at `from` must be readable.
    unsafe fn load_f16(self, from: *const f16) -> Self::Vector;

    /// Loads two vectors of FP8 numbers, each divided by 256.
    ///
    /// # Safety
    /// `2 * LANES` elements at `from` must be readable.
    unsafe fn load_fp8(self, from: *const Fp8) -> [Self::Vector; 2];

    /// Loads each *quad* of four lanes from its own address.
    ///
    /// # Safety
    /// 16 bytes must be readable at `from(i)`, for each `i` below `LANES / 4`.
    unsafe fn load_quads(self, from: impl Fn(usize) -> *const u8) -> Self::Vector;

    fn splat(self, value: f32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// `if a > b { a } else { b }`, so a NaN in `b` passes.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `if a < b { a } else { b }`.
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn any_greater(self, a: Self::Vector, b: Self::Vector) -> bool;
    fn and_bits(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn shift_bits_left<const BITS: i32>(self, a: Self::Vector) -> Self::Vector;
    /// `a[0], b[0], a[1], b[1], ...`.
    fn interleave(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2];
    /// Transposes the four vectors' first quads, their second quads, and so on.
    fn transpose_quads(self, rows: [Self::Vector; 4]) -> [Self::Vector; 4];
    /// The lanes of `a` whose bits are set, and `otherwise` in the rest.
    fn select(self, bits: u32, a: Self::Vector, otherwise: f32) -> Self::Vector;
    /// Partial sums of the lanes of `a` and of `b`, packed for `sum_folded`.
    fn fold(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The sums of the lanes of `a`, `b`, `c` and `d`, from `fold(a, b)` and `fold(c, d)`.
    fn sum_folded(self, ab: Self::Vector, cd: Self::Vector) -> [f32; 4];

    /// # Safety
    /// `LANES` elements at `from` must be readable. They need no alignment.
    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> Self::Vector {
        // SAFETY: a vector is `LANES` floats.
        unsafe { from.cast::<Self::Vector>().read_unaligned() }
    }

    #[inline(always)]
    fn lanes(self, vectors: &[Self::Vector]) -> &[f32] {
        // SAFETY: a vector is `LANES` floats.
        unsafe { std::slice::from_raw_parts(vectors.as_ptr().cast(), vectors.len() * Self::LANES) }
    }

    #[inline(always)]
    fn lanes_mut(self, vectors: &mut [Self::Vector]) -> &mut [f32] {
        let len = vectors.len() * Self::LANES;
        // SAFETY: a vector is `LANES` floats.
        unsafe { std::slice::from_raw_parts_mut(vectors.as_mut_ptr().cast(), len) }
    }
}

/// Prefetches `bytes` bytes at `start`, which may be any address, into the second-level cache.
#[inline(always)]
pub(crate) fn prefetch(start: *const u8, bytes: usize) {
    for line in 0..bytes.div_ceil(CACHE_LINE_BYTES) {
        let address = start.wrapping_add(line * CACHE_LINE_BYTES);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, and every x86-64 processor has it.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T1>(address.cast());
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a prefetch never faults.
        unsafe {
            std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        }
    }
}

/// Work that is generic over the instruction set.
pub(crate) trait Kernel {
    fn run<S: Simd>(self, simd: S);
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct Isa(Proof);

#[derive(Clone, Copy, Debug)]
enum Proof {
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    Portable(Portable<4>),
    /// The geometry of AVX-512, on any processor.
    #[cfg(test)]
    Portable16(Portable<16>),
}

impl Isa {
    /// The instruction sets that this processor has, fastest first. The portable one is always
    /// there.
    pub fn available() -> impl Iterator<Item = Self> {
        let proofs = [
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Proof::Avx512),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Proof::Avx2),
            Some(Proof::Portable(Portable)),
            #[cfg(test)]
            Some(Proof::Portable16(Portable)),
        ];
        proofs.into_iter().flatten().map(Self)
    }

    /// `avx512`, `avx2` or `portable`.
    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Proof::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Proof::Avx2(_) => "avx2",
            Proof::Portable(_) => "portable",
            #[cfg(test)]
            Proof::Portable16(_) => "portable16",
        }
    }

    /// Names all that decides the bits of a result here, besides the inputs. It is part of the keys
    /// of stored deterministic blocks.
    pub fn arithmetic(self) -> String {
        /// This grows with every change to the order or the rounding of a kernel's sums.
        const VERSION: u32 = 1;
        #[cfg(target_arch = "x86_64")]
        let dots = self.bf16_dot().map(|_| is_x86_feature_detected!("avx512vbmi"));
        #[cfg(not(target_arch = "x86_64"))]
        let dots = None;
        let extensions = dots.map_or("", |has_vbmi| if has_vbmi { " bf16 vbmi" } else { " bf16" });
        format!("{VERSION} {} {}{extensions}", std::env::consts::ARCH, self.name())
    }

    /// The dot products of bf16 pairs, if they come with this instruction set here.
    #[cfg(target_arch = "x86_64")]
    pub(crate) fn bf16_dot(self) -> Option<Bf16Dot> {
        if let Proof::Avx512(simd) = self.0 { Bf16Dot::detect(simd) } else { None }
    }

    pub(crate) fn run(self, kernel: impl Kernel) {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Proof::Avx512(simd) => kernel.run(simd),
            #[cfg(target_arch = "x86_64")]
            Proof::Avx2(simd) => kernel.run(simd),
            Proof::Portable(simd) => kernel.run(simd),
            #[cfg(test)]
            Proof::Portable16(simd) => kernel.run(simd),
        }
    }
}

/// Defines methods of [`Simd`] whose bodies are intrinsics that touch no memory.
#[cfg(target_arch = "x86_64")]
macro_rules! intrinsics {
    ($(fn $name:ident $(<const $bits:ident: i32>)? ($($arg:tt: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name $(<const $bits: i32>)? (self, $($arg: $type),*) -> $result {
            // SAFETY: `self` proves that the processor has the instructions.
            unsafe { $body }
        }
    )*};
}
#[cfg(target_arch = "x86_64")]
use intrinsics;
