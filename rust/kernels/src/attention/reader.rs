//! Whether a layer's pages are read where they lie, or are first widened to `f32`.

use super::TILE;
use super::operands::{Floats, Operands};
use super::tiles::{Dims, HALF, Rows};
use crate::element::Element;
use crate::pool::LayerFormat;
use crate::simd::{Simd, prefetch};

/// How a layer's pages become operands.
#[derive(Clone, Copy)]
pub(super) struct Reader<O: Operands> {
    pub operands: O,
    pub dims: Dims,
    /// The factor from what is loaded to what the pages hold.
    pub unit: f32,
    /// If the operands cannot be loaded from the pages, what first widens the rows.
    pub widen: Option<Widen<O::Simd>>,
}

/// Converts the head at an offset in each row to the start of a row of the last argument. The
/// others are the halves to prefetch meanwhile, and the size of the head.
type Widen<S> = unsafe fn(S, &Rows, usize, [*const u8; 2], usize, &mut [f32]);

impl<O: Operands> Reader<O> {
    /// For pages that hold `O::Element`, if their heads fit.
    pub fn direct(operands: O, format: LayerFormat) -> Option<Self> {
        O::fit(format.key_dim, format.value_dim).then(|| {
            let dims = Dims::new::<O>(format.key_dim, format.value_dim);
            Self { operands, dims, unit: 1.0, widen: None }
        })
    }
}

impl<S: Simd> Reader<Floats<S>> {
    /// Reads heads of any size from pages of `E`, padded with zeros.
    pub fn widening<E: Element>(simd: S, format: LayerFormat) -> Self {
        /// # Safety
        /// `dim` elements must be readable at `offset` in each row.
        unsafe fn widen<S: Simd, E: Element>(
            simd: S,
            rows: &Rows,
            offset: usize,
            ahead: [*const u8; 2],
            dim: usize,
            to: &mut [f32],
        ) {
            simd.enable(
                #[inline(always)]
                || {
                    let bytes = dim * size_of::<E>();
                    for (i, to) in to.chunks_exact_mut(to.len() / TILE).enumerate() {
                        prefetch(ahead[i / HALF].wrapping_add(i % HALF * bytes), bytes);
                        // SAFETY: the caller vouches for `dim` elements there.
                        unsafe { E::widen(simd, rows[i].add(offset).cast(), &mut to[..dim]) };
                    }
                },
            );
        }
        let [key_dim, value_dim] = padded::<S>(format);
        let dims = Dims::new::<Floats<S>>(key_dim, value_dim);
        Self { operands: Floats(simd), dims, unit: E::UNIT, widen: Some(widen::<S, E>) }
    }
}

/// The sizes of a key and a value, as they are widened.
pub(super) fn padded<S: Simd>(format: LayerFormat) -> [usize; 2] {
    [format.key_dim.next_multiple_of(4), format.value_dim.next_multiple_of(2 * S::LANES)]
}
