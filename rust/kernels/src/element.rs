//! The types that K and V are stored in, and how each becomes `f32` vectors.
//!
//! Elements are loaded by the *chunk*: two vectors' worth. Which elements fall in which half of a
//! chunk is the type's choice. bf16 takes the even and the odd ones, since one shift or one mask
//! then widens a whole vector. A dot product does not care, as long as both sides agree.

use std::slice::from_raw_parts_mut;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::error::{Result, require};
use crate::simd::Simd;

/// The type of Q, K, V and the result, and of pages that are not FP8. Sums are always taken in
/// `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    /// IEEE single precision.
    Float32,
    /// The upper half of a `Float32`.
    BFloat16,
    /// IEEE half precision.
    Float16,
}

impl Dtype {
    /// The size of one element.
    pub fn size_bytes(self) -> usize {
        match self {
            Self::Float32 => 4,
            Self::BFloat16 | Self::Float16 => 2,
        }
    }

    /// Checks that `out` is exactly the aligned elements of `shape`.
    pub(crate) fn require_room(self, out: &[u8], shape: [usize; 3]) -> Result<()> {
        let size = self.size_bytes();
        require!(
            out.len() == shape.into_iter().fold(size, usize::saturating_mul)
                && (out.is_empty() || out.as_ptr().addr().is_multiple_of(size)),
            "the output must be {shape:?} aligned elements"
        );
        Ok(())
    }

    /// Rounds to nearest.
    ///
    /// # Safety
    /// `from.len()` aligned elements at `to` must be the caller's to write.
    #[inline(always)]
    pub(crate) unsafe fn narrow(self, from: &[f32], to: *mut u8) {
        let len = from.len();
        // SAFETY: the caller vouches for the memory.
        unsafe {
            match self {
                Self::Float32 => from_raw_parts_mut(to.cast(), len).copy_from_slice(from),
                Self::BFloat16 => {
                    for (to, &from) in from_raw_parts_mut(to.cast(), len).iter_mut().zip(from) {
                        *to = round_to_bf16(from);
                    }
                }
                Self::Float16 => {
                    from_raw_parts_mut(to.cast::<f16>(), len).convert_from_f32_slice(from)
                }
            }
        }
    }
}

/// `bf16::from_f32` without its branches, so that a loop over it becomes vector code.
#[inline(always)]
pub(crate) fn round_to_bf16(value: f32) -> bf16 {
    let bits = value.to_bits();
    let to_even = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    bf16::from_bits((if value.is_nan() { bits | 0x40_0000 } else { to_even } >> 16) as u16)
}

pub(crate) trait Element: Copy {
    /// A load gives an element's value divided by this.
    const UNIT: f32 = 1.0;

    fn load(self) -> f32;

    /// The two halves of a chunk.
    ///
    /// # Safety
    /// `2 * S::LANES` elements at `chunk` must be readable.
    unsafe fn load_chunk<S: Simd>(simd: S, chunk: *const Self) -> [S::Vector; 2];

    /// One half of a chunk, for a loop that has no register to spare for the other.
    ///
    /// # Safety
    /// As for [`Element::load_chunk`], and the chunk must be aligned as a vector.
    #[inline(always)]
    unsafe fn load_half<S: Simd>(simd: S, chunk: *const Self, half: usize) -> S::Vector {
        // SAFETY: the caller vouches for the memory.
        unsafe { Self::load_chunk(simd, chunk)[half] }
    }

    /// Puts the lanes of a chunk's halves in the order of its elements.
    #[inline(always)]
    fn in_order<S: Simd>(_: S, halves: [S::Vector; 2]) -> [S::Vector; 2] {
        halves
    }

    /// Converts `to.len()` elements.
    ///
    /// # Safety
    /// So many elements at `from` must be readable. They need no alignment.
    #[inline(always)]
    unsafe fn widen<S: Simd>(simd: S, from: *const Self, to: &mut [f32]) {
        let whole = to.len() - to.len() % (2 * S::LANES);
        // SAFETY: every read and write is below `to.len()`.
        unsafe {
            for i in (0..whole).step_by(2 * S::LANES) {
                let halves = Self::load_chunk(simd, from.add(i));
                to.as_mut_ptr()
                    .add(i)
                    .cast::<[S::Vector; 2]>()
                    .write_unaligned(Self::in_order(simd, halves));
            }
            for (i, to) in to.iter_mut().enumerate().skip(whole) {
                *to = from.add(i).read_unaligned().load();
            }
        }
    }
}

impl Element for f32 {
    #[inline(always)]
    fn load(self) -> f32 {
        self
    }

    #[inline(always)]
    unsafe fn load_chunk<S: Simd>(simd: S, chunk: *const Self) -> [S::Vector; 2] {
        // SAFETY: both halves are within the chunk.
        unsafe { [simd.load(chunk), simd.load(chunk.add(S::LANES))] }
    }
}

impl Element for f16 {
    #[inline(always)]
    fn load(self) -> f32 {
        self.into()
    }

    #[inline(always)]
    unsafe fn load_chunk<S: Simd>(simd: S, chunk: *const Self) -> [S::Vector; 2] {
        // SAFETY: both halves are within the chunk.
        unsafe { [simd.load_f16(chunk), simd.load_f16(chunk.add(S::LANES))] }
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn load(self) -> f32 {
        self.into()
    }

    #[inline(always)]
    unsafe fn load_chunk<S: Simd>(simd: S, chunk: *const Self) -> [S::Vector; 2] {
        // SAFETY: a chunk of bf16 is as large as a vector, whose loads need no alignment.
        let pairs = unsafe { simd.load(chunk.cast()) };
        let low = simd.shift_bits_left::<16>(pairs);
        let high = simd.and_bits(pairs, simd.splat(f32::from_bits(0xffff_0000)));
        if cfg!(target_endian = "little") { [low, high] } else { [high, low] }
    }

    #[inline(always)]
    unsafe fn load_half<S: Simd>(simd: S, chunk: *const Self, half: usize) -> S::Vector {
        // SAFETY: a chunk of bf16 is as large as a vector. The read is volatile so that the
        // compiler repeats it for the other half, and does not spill a sum to keep its value.
        unsafe {
            let pairs = chunk.cast::<S::Vector>().read_volatile();
            Self::load_chunk(simd, (&raw const pairs).cast())[half]
        }
    }

    #[inline(always)]
    fn in_order<S: Simd>(simd: S, [even, odd]: [S::Vector; 2]) -> [S::Vector; 2] {
        simd.interleave(even, odd)
    }
}
