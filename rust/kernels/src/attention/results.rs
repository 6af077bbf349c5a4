//! Where tasks leave what they found.
//!
//! A column's softmax over some positions is a *part*: a reference score, the sum of the weights
//! `2^(score - reference)`, and the weighted sum of the values. A token's only part goes straight
//! to the output. Several are kept, and merged under their largest reference after the last task.

use std::marker::PhantomData;
use std::slice;

use super::schedule::Schedule;
use super::{Column, Inputs};
use crate::element::Element;
use crate::pool::{MAX_HEAD_DIM, threads_for_copy};
use crate::simd::Simd;
use crate::threads;

/// The reference of a column that has seen nothing yet. It is finite, so that a masked score
/// minus the reference is minus infinity, not NaN.
pub(super) const NO_REFERENCE: f32 = f32::MIN;

pub(super) struct Part<'a> {
    pub reference: f32,
    pub sum: f32,
    pub values: &'a mut [f32],
}

pub(super) struct Results<'a, E> {
    /// `[tokens, heads, dim]`.
    out: *mut E,
    heads: usize,
    dim: usize,
    parts: &'a [usize],
    /// For each token, how many parts of earlier tokens are kept.
    kept_before: Vec<usize>,
    /// `[kept parts, heads, 2 + dim]`: reference, sum, values. Uninitialised until `put`.
    kept: *mut f32,
    memory: Vec<f32>,
    borrow: PhantomData<&'a mut [E]>,
}

// SAFETY: threads write disjoint elements, as `put` demands and `merge` arranges.
unsafe impl<E: Element> Sync for Results<'_, E> {}

impl<'a, E: Element> Results<'a, E> {
    /// `out` has the size and alignment of the result.
    pub fn new(inputs: &Inputs, schedule: &'a Schedule, out: &'a mut [u8]) -> Self {
        let (heads, dim, parts) = (
            inputs.q.heads(),
            inputs.layer.shape.value_dim,
            &schedule.parts,
        );
        let mut kept_before = Vec::with_capacity(parts.len());
        let mut count = 0;
        for &parts in parts {
            kept_before.push(count);
            count += if parts > 1 { parts } else { 0 };
        }
        let mut memory = Vec::with_capacity(count * heads * (2 + dim));
        let (out, kept) = (out.as_mut_ptr().cast(), memory.as_mut_ptr());
        Self {
            out,
            heads,
            dim,
            parts,
            kept_before,
            kept,
            memory,
            borrow: PhantomData,
        }
    }

    /// Takes part number `index` of a column.
    ///
    /// # Safety
    /// The column and the index must be those of a task in the schedule, and be put only once.
    #[inline(always)]
    pub unsafe fn put(&self, Column { token, head, .. }: Column, index: usize, part: Part) {
        // SAFETY: the caller owns this column's output, or this part's record.
        unsafe {
            if self.parts[token] == 1 {
                return self.finish(token, head, part);
            }
            let record = self.record(token, head, index);
            record.cast::<[f32; 2]>().write([part.reference, part.sum]);
            record
                .add(2)
                .copy_from_nonoverlapping(part.values[..self.dim].as_ptr(), self.dim);
        }
    }

    /// Finishes the tokens that have several parts.
    ///
    /// # Safety
    /// Every part must have been put.
    pub unsafe fn merge<S: Simd>(self, simd: S, threads: usize) {
        if self.memory.capacity() == 0 {
            return;
        }
        let threads = threads_for_copy(self.memory.capacity() * size_of::<f32>(), threads);
        threads::for_each(threads, self.parts.len(), |(), token| {
            if self.parts[token] > 1 {
                // SAFETY: the parts are there, and only this thread has this token.
                simd.enable(
                    #[inline(always)]
                    || unsafe { self.merge_token(token) },
                );
            }
        });
    }

    #[inline(always)]
    unsafe fn merge_token(&self, token: usize) {
        let values = &mut [0.0; MAX_HEAD_DIM][..self.dim];
        for head in 0..self.heads {
            let records = (0..self.parts[token]).map(|index| {
                // SAFETY: `put` has filled the record.
                unsafe { slice::from_raw_parts(self.record(token, head, index), 2 + self.dim) }
            });
            let reference = records
                .clone()
                .fold(NO_REFERENCE, |max, record| max.max(record[0]));
            let mut sum = 0.0;
            values.fill(0.0);
            for record in records {
                let weight = (record[0] - reference).exp2();
                sum += weight * record[1];
                for (value, part) in values.iter_mut().zip(&record[2..]) {
                    *value += weight * part;
                }
            }
            // SAFETY: the caller owns this token's output.
            unsafe {
                self.finish(
                    token,
                    head,
                    Part {
                        reference,
                        sum,
                        values,
                    },
                )
            };
        }
    }

    #[inline(always)]
    unsafe fn finish(&self, token: usize, head: usize, part: Part) {
        let (values, factor) = (&mut part.values[..self.dim], part.sum.recip());
        for value in values.iter_mut() {
            *value *= factor;
        }
        let offset = (token * self.heads + head) * self.dim;
        // SAFETY: the head is within the output, and the caller owns it.
        E::narrow(values, unsafe {
            slice::from_raw_parts_mut(self.out.add(offset), self.dim)
        });
    }

    #[inline(always)]
    fn record(&self, token: usize, head: usize, index: usize) -> *mut f32 {
        self.kept
            .wrapping_add(((self.kept_before[token] + index) * self.heads + head) * (2 + self.dim))
    }
}
