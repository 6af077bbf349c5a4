//! Symmetric rounding to 8 bits, in plain loops that become vector code.

use half::bf16;

/// The scale that takes the largest magnitude to 127. It is not finite unless all values are, and
/// so neither is a product.
#[inline(always)]
pub(super) fn scale_of(values: &[f32]) -> f32 {
    // The bits of magnitudes are in their order, with NaN last. The floor keeps `1 / scale` finite.
    let floor = (128.0 * f32::MIN_POSITIVE).to_bits();
    f32::from_bits(values.iter().fold(floor, |most, each| most.max(each.abs().to_bits()))) / 127.0
}

/// Shortens a scale. Rounding it down would take the largest value out of range.
#[inline(always)]
pub(super) fn round_up_to_bf16(scale: f32) -> bf16 {
    if scale.is_nan() {
        bf16::NAN
    } else {
        bf16::from_bits(scale.to_bits().div_ceil(1 << 16) as u16)
    }
}

/// Rounds to nearest, and ties to even. The value must be in range.
#[inline(always)]
pub(super) fn round_to_int8(value: f32) -> i8 {
    /// From here on floats are whole numbers, which their low bits count.
    const SHIFT: f32 = (3 << 22) as f32;
    (value + SHIFT).to_bits() as i8
}
