//! `exp2` and `tanh`, to a few units in the last place.
//!
//! Both split `x` into an integer `n` and a fraction `f` within ±1/2. `2^n` is built in the
//! exponent's bits, and `2^f` is `1 + f * slope(f)`, for a polynomial `slope`.

use std::f32::consts::{LN_2, LOG2_E};

use super::Simd;

/// A minimax fit of `(2^f - 1) / f`, highest power first.
const SLOPE: [f32; 5] = [0.001_333_353_9, 0.009_666_245, 0.055_505_004, 0.240_223_51, LN_2];
/// Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
const ROUNDER: f32 = ((3 << 22) + 127) as f32;

/// `2^n`, `f` and `slope(f)`, for `x` below 127. From -127 down, `2^n` is exactly 0.
#[inline(always)]
fn split<S: Simd>(simd: S, x: S::Vector) -> [S::Vector; 3] {
    let x = simd.max(simd.splat(-127.0), x);
    let rounded = simd.add(x, simd.splat(ROUNDER));
    let fraction = simd.sub(x, simd.sub(rounded, simd.splat(ROUNDER)));
    let mut slope = simd.splat(SLOPE[0]);
    for &coefficient in &SLOPE[1..] {
        slope = simd.mul_add(slope, fraction, simd.splat(coefficient));
    }
    [simd.shift_bits_left::<23>(rounded), fraction, slope]
}

/// `2^x`, for `x` below 127. Minus infinity gives exactly 0.
#[inline(always)]
pub(crate) fn exp2<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let [power, fraction, slope] = split(simd, x);
    simd.mul(power, simd.mul_add(fraction, slope, simd.splat(1.0)))
}

/// `m / (m + 2)`, where `m = e^2x - 1` is found without cancellation near 0.
#[inline(always)]
pub(crate) fn tanh<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let saturated = simd.min(simd.splat(40.0), simd.mul(x, simd.splat(2.0 * LOG2_E)));
    let [power, fraction, slope] = split(simd, saturated);
    let m = simd.mul_add(power, simd.mul(fraction, slope), simd.sub(power, simd.splat(1.0)));
    simd.div(m, simd.add(m, simd.splat(2.0)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::{Isa, Kernel};

    struct AgainstLibm;

    impl Kernel for AgainstLibm {
        fn run<S: Simd>(self, simd: S) {
            let exp2 = |x| simd.lanes(&[exp2(simd, simd.splat(x))])[0];
            let tanh = |x| simd.lanes(&[tanh(simd, simd.splat(x))])[0];
            let close = |actual: f32, exact: f64| (f64::from(actual) / exact - 1.0).abs() < 1e-6;
            for x in (-12_000..2_000).map(|i| i as f32 / 100.0) {
                assert!(close(exp2(x), f64::from(x).exp2()), "exp2({x})");
            }
            for x in (-2_000..2_000).map(|i| (i as f32 / 100.0).exp()).flat_map(|x| [x, -x]) {
                assert!(close(tanh(x), f64::from(x).tanh()), "tanh({x})");
            }
            assert_eq!(exp2(f32::NEG_INFINITY), 0.0);
            assert!(exp2(f32::NAN).is_nan() && tanh(f32::NAN).is_nan());
        }
    }

    #[test]
    fn agrees_with_libm() {
        Isa::available().for_each(|isa| isa.run(AgainstLibm));
    }
}
