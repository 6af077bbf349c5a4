//! A borrowed, strided view of a step's Q, K or V.

use std::marker::PhantomData;

use crate::element::Dtype;
use crate::error::{Result, require};

/// `[tokens, heads, dim]`, with any strides and any alignment.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'a> {
    data: *const u8,
    dtype: Dtype,
    shape: [usize; 3],
    strides: [isize; 3],
    memory: PhantomData<&'a [u8]>,
}

// SAFETY: a view only reads, like `&[u8]`.
unsafe impl Send for Tensor<'_> {}
// SAFETY: as above.
unsafe impl Sync for Tensor<'_> {}

impl Tensor<'_> {
    /// Views the elements at `data`. `strides` count elements.
    ///
    /// # Safety
    /// Every element within `shape` must be readable, and not written, while the view lives.
    pub unsafe fn new(
        data: *const u8,
        dtype: Dtype,
        shape: [usize; 3],
        strides: [isize; 3],
    ) -> Self {
        Self { data, dtype, shape, strides, memory: PhantomData }
    }

    /// The type of the elements.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    pub(crate) fn heads(&self) -> usize {
        self.shape[1]
    }

    pub(crate) fn expect(&self, name: &str, dtype: Dtype, shape: [usize; 3]) -> Result<()> {
        require!(self.dtype == dtype, "{name} has dtype {:?}, not {dtype:?}", self.dtype);
        require!(self.shape == shape, "{name} has shape {:?}, not {shape:?}", self.shape);
        Ok(())
    }

    /// Copies one head of one token to consecutive elements.
    ///
    /// # Safety
    /// `token` and `head` must be in range, and `to` must have room for `dim` elements.
    #[inline]
    pub(crate) unsafe fn copy_head(&self, token: usize, head: usize, to: *mut u8) {
        let (size, dim) = (self.dtype.size_bytes(), self.shape[2]);
        let [token_stride, head_stride, stride] = self.strides;
        let first = token as isize * token_stride + head as isize * head_stride;
        // SAFETY: the reads are within `shape`, and the caller vouches for `to`.
        unsafe {
            let from = self.data.offset(first * size as isize);
            if stride == 1 {
                return from.copy_to(to, dim * size);
            }
            for i in 0..dim {
                from.offset((i * size) as isize * stride).copy_to(to.add(i * size), size);
            }
        }
    }
}
