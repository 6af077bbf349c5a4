//! Where tasks leave what they found.
//!
//! A column's softmax over some positions is a *part*: a reference score, the sum of the weights
//! `2^(score - reference)`, and the weighted sum of the values. A column's only part goes straight
//! to the output. Several are kept and counted, and the thread that brings the last one merges them
//! under their largest reference. So no thread waits, and the result does not depend on their order.

use std::marker::PhantomData;
use std::slice;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::schedule::Schedule;
use super::{Column, Inputs};
use crate::element::Element;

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
    /// Reference, sum and values, by token, head and part. Uninitialised until `put`.
    records: *mut f32,
    /// At the index of a column's first record, how many of its parts have been put.
    arrived: Vec<AtomicUsize>,
    _memory: (Vec<f32>, PhantomData<&'a mut [E]>),
}

// SAFETY: each record and each head of the output has one writer, and `arrived` orders a record's
// write before its read.
unsafe impl<E: Element> Sync for Results<'_, E> {}

impl<'a, E: Element> Results<'a, E> {
    /// `out` has the size and alignment of the result.
    pub fn new(inputs: &Inputs, schedule: &'a Schedule, out: &'a mut [u8]) -> Self {
        let (heads, dim) = (inputs.q.heads(), inputs.layer.shape.value_dim);
        let mut kept_before = Vec::with_capacity(schedule.parts.len());
        let mut kept = 0;
        for &parts in &schedule.parts {
            kept_before.push(kept);
            kept += if parts > 1 { parts } else { 0 };
        }
        let mut records = Vec::with_capacity(kept * heads * (2 + dim));
        Self {
            out: out.as_mut_ptr().cast(),
            heads,
            dim,
            parts: &schedule.parts,
            kept_before,
            records: records.as_mut_ptr(),
            arrived: (0..kept * heads).map(|_| AtomicUsize::new(0)).collect(),
            _memory: (records, PhantomData),
        }
    }

    /// Takes part number `index` of a column.
    ///
    /// # Safety
    /// The column and the index must be those of a task in the schedule, and be put only once.
    #[inline(always)]
    pub unsafe fn put(&self, Column { token, head, .. }: Column, index: usize, part: Part) {
        let (parts, values, mut sum) = (self.parts[token], &mut part.values[..self.dim], part.sum);
        if parts > 1 {
            let (first, size) = (self.kept_before[token] * self.heads + head * parts, 2 + self.dim);
            // SAFETY: the column has `parts` records from `first` on, and this one is the caller's.
            unsafe {
                let record = self.records.add((first + index) * size);
                record.cast::<[f32; 2]>().write([part.reference, sum]);
                record.add(2).copy_from_nonoverlapping(values.as_ptr(), self.dim);
            }
            if self.arrived[first].fetch_add(1, Ordering::AcqRel) + 1 < parts {
                return;
            }
            // SAFETY: all the column's records have been written.
            sum = merge(
                unsafe { slice::from_raw_parts(self.records.add(first * size), parts * size) },
                values,
            );
        }
        let factor = sum.recip();
        for value in values.iter_mut() {
            *value *= factor;
        }
        let offset = (token * self.heads + head) * self.dim;
        // SAFETY: the head is within the output, and only a column's last part gets here.
        E::narrow(values, unsafe { slice::from_raw_parts_mut(self.out.add(offset), self.dim) });
    }
}

/// Adds up the records' values in `values`, and returns the sum of their weights.
#[inline(always)]
fn merge(records: &[f32], values: &mut [f32]) -> f32 {
    let records = records.chunks_exact(2 + values.len());
    let reference = records.clone().fold(NO_REFERENCE, |max, record| max.max(record[0]));
    let mut sum = 0.0;
    values.fill(0.0);
    for record in records {
        let factor = (record[0] - reference).exp2();
        sum += factor * record[1];
        for (value, part) in values.iter_mut().zip(&record[2..]) {
            *value += factor * part;
        }
    }
    sum
}
