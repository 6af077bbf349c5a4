//! FP8 as E4M3: a sign, 4 bits of exponent with a bias of 7, and 3 of fraction. It has no
//! infinities, and seven set bits after the sign are NaN.
//!
//! Those seven bits, moved under the top bit of an `f16`'s exponent, are the same number over 256,
//! subnormals included. So the processor's conversion from `f16` reads FP8, and the kernels fold
//! the 256 into the layer's scales.

use half::f16;

use crate::element::Element;
use crate::simd::Simd;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Fp8(u8);

impl Fp8 {
    const MAX: f32 = 448.0;
    const MIN_NORMAL: f32 = 1.0 / 64.0;
    const NAN: u32 = 0x7f;
    /// The lowest bit of a code that has been moved into an `f16`.
    pub const HALF_LOW_BIT: i16 = 1 << 7;
    /// The top bit of an `f16`'s exponent.
    pub const HALF_TOP_BIT: i16 = 1 << 14;

    /// Rounds to nearest, ties to even. It only selects, so a loop over it is vectorised.
    #[inline(always)]
    pub fn saturating_from(value: f32) -> Self {
        /// The last place of this number is the spacing of the subnormals, so adding it rounds.
        const ROUNDER: f32 = (1 << 14) as f32;
        let size = if value.abs() < Self::MAX { value.abs() } else { Self::MAX };
        let subnormal = (size + ROUNDER).to_bits() - ROUNDER.to_bits();
        let (bits, is_odd) = (size.to_bits(), size.to_bits() >> 20 & 1);
        let normal = ((bits + (1 << 19) - 1 + is_odd) >> 20).wrapping_sub((127 - 7) << 3);
        let code = if size < Self::MIN_NORMAL { subnormal } else { normal };
        let code = if value.is_nan() { Self::NAN } else { code };
        Self((value.to_bits() >> 24 & 0x80 | code) as u8)
    }

    /// The number that a code stands for.
    pub const fn decode(code: u8) -> f32 {
        Self(code).to_half().to_f32_const() * Self::UNIT
    }

    /// Decodes to the number divided by 256. [`Simd::load_fp8`] takes the same steps.
    const fn to_half(self) -> f16 {
        // This leaves a copy of the sign in the top bit. Adding the low bit flips that copy only
        // for NaN, so the two cancel for a number, and complete the exponent of a NaN.
        let moved = (self.0 as i8 as i16) << 7;
        f16::from_bits((moved ^ (moved + Self::HALF_LOW_BIT) & Self::HALF_TOP_BIT) as u16)
    }
}

static LOADED: [f32; 256] = {
    let (mut table, mut code) = ([0.0; 256], 0);
    while code < table.len() {
        table[code] = Fp8(code as u8).to_half().to_f32_const();
        code += 1;
    }
    table
};

impl Element for Fp8 {
    const UNIT: f32 = 256.0;

    #[inline(always)]
    fn load(self) -> f32 {
        LOADED[usize::from(self.0)]
    }

    #[inline(always)]
    unsafe fn load_chunk<S: Simd>(simd: S, chunk: *const Self) -> [S::Vector; 2] {
        // SAFETY: the caller vouches for the chunk.
        unsafe { simd.load_fp8(chunk) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::{Isa, Kernel};

    fn by_definition(code: u8) -> f32 {
        let (exponent, fraction) = (i32::from(code >> 3 & 15), f32::from(code & 7) / 8.0);
        let size = match exponent {
            0 => fraction / 64.0,
            15 if code & 7 == 7 => f32::NAN,
            _ => (1.0 + fraction) * 2f32.powi(exponent - 7),
        };
        if code < 128 { size } else { -size }
    }

    struct EveryCode;

    impl Kernel for EveryCode {
        fn run<S: Simd>(self, simd: S) {
            let (codes, mut loaded) = ((0..=255).map(Fp8).collect::<Vec<_>>(), [0.0; 256]);
            // SAFETY: there are 256 codes.
            unsafe { Fp8::widen(simd, codes.as_ptr(), &mut loaded) };
            for (code, loaded) in (0..=255).zip(loaded) {
                let (actual, exact) = (loaded * Fp8::UNIT, by_definition(code));
                let is_same = actual.to_bits() == exact.to_bits();
                assert!(is_same || actual.is_nan() && exact.is_nan(), "{code:#x} is {actual}");
            }
        }
    }

    #[test]
    fn every_code_loads_exactly() {
        Isa::available().for_each(|isa| isa.run(EveryCode));
    }

    #[test]
    fn rounds_to_nearest_even_and_saturates() {
        let round = |value: f32| Fp8::saturating_from(value).0;
        for code in 0..0x7e {
            let tie = by_definition(code).midpoint(by_definition(code + 1));
            let around = [by_definition(code), tie.next_down(), tie, tie.next_up()];
            assert_eq!(around.map(round), [code, code, code + code % 2, code + 1]);
        }
        assert_eq!([465.0, f32::NEG_INFINITY, -0.0, f32::NAN].map(round), [0x7e, 0xfe, 0x80, 0x7f]);
    }
}
