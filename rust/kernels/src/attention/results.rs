//! Joining the results of a column whose positions fell in several tasks.
//!
//! A column's softmax over some positions is a *state*: a reference score, the sum of the weights
//! `2^(score - reference)`, and the weighted sum of the values. If one task has all its positions,
//! the state goes straight to the output. Otherwise each task has a *part*:
//!
//! - By default parts run in any order, as in split-KV attention. They are stored and counted, and
//!   the thread that stores the last one merges them under their largest reference.
//! - In a deterministic pool there are at most two, and the second resumes the state of the first.
//!   So the bits are those of a single task.
//!
//! The reference is FlashAttention's running maximum, except that it may lag behind. A learned sink
//! joins the sum at the end, and so only once.

use std::f32::consts::LOG2_E;
use std::marker::PhantomData;
use std::slice;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Column, Inputs};
use crate::simd::{Simd, math};

/// The vector of a state that has the reference in every lane.
pub(super) const REFERENCE: usize = 0;
/// The vector whose lanes add up to the sum of the weights.
pub(super) const SUM: usize = 1;
/// The first vector of the values.
pub(super) const VALUES: usize = 2;

/// The reference of a column that has seen nothing yet. It is finite, so that a masked score
/// minus the reference is minus infinity, not NaN.
const NO_REFERENCE: f32 = f32::MIN;

pub(super) struct Results<'a, S: Simd> {
    simd: S,
    inputs: &'a Inputs<'a>,
    /// `[tokens, heads, dim]`.
    out: *mut u8,
    /// The factor from the values as they were loaded to the true values.
    value_factor: f32,
    /// The vectors in a state.
    state_len: usize,
    /// For each token, into how many parts its positions are cut.
    parts: &'a [usize],
    /// For each token, how many parts of earlier tokens are kept.
    kept_before: Vec<usize>,
    /// States by token, head and part. Each is uninitialised until its task completes.
    kept: *mut S::Vector,
    /// At the index of a column's first state, how many of its parts have been stored.
    arrived: Vec<AtomicUsize>,
    _memory: (Vec<S::Vector>, PhantomData<&'a mut [u8]>),
}

// SAFETY: each state and each head of the output has one writer. `arrived`, or the end of a phase,
// orders a state's write before its read.
unsafe impl<S: Simd> Sync for Results<'_, S> {}

impl<'a, S: Simd> Results<'a, S> {
    /// `out` has the size and alignment of the result.
    pub fn new(
        simd: S,
        inputs: &'a Inputs<'a>,
        parts: &'a [usize],
        state_len: usize,
        value_factor: f32,
        out: &'a mut [u8],
    ) -> Self {
        let heads = inputs.q.heads();
        let mut kept_before = Vec::with_capacity(parts.len());
        let mut count = 0;
        for &parts in parts {
            kept_before.push(count);
            count += if parts > 1 { parts } else { 0 };
        }
        let mut kept = Vec::with_capacity(count * heads * state_len);
        Self {
            simd,
            inputs,
            out: out.as_mut_ptr(),
            value_factor,
            state_len,
            parts,
            kept_before,
            kept: kept.as_mut_ptr(),
            arrived: (0..count * heads).map(|_| AtomicUsize::new(0)).collect(),
            _memory: (kept, PhantomData),
        }
    }

    /// Appends the state from which a part of a column starts.
    ///
    /// # Safety
    /// They must be those of a task in the schedule, and all earlier phases must have ended.
    #[inline(always)]
    pub unsafe fn begin(&self, column: Column, part: usize, states: &mut Vec<S::Vector>) {
        if self.inputs.step.pool.is_deterministic && part > 0 {
            // SAFETY: the first part has run in the phase before.
            return states.extend_from_slice(unsafe { self.stored(self.first(column), 1) });
        }
        states.push(self.simd.splat(NO_REFERENCE));
        states.resize(states.len() + self.state_len - 1, self.simd.splat(0.0));
    }

    /// Takes a part's last state. Returns whether `state` now is that of the whole column.
    ///
    /// # Safety
    /// The column and the part must be those of a task in the schedule, and be given only once.
    #[inline(always)]
    pub unsafe fn complete(&self, column: Column, part: usize, state: &mut [S::Vector]) -> bool {
        let (parts, first) = (self.parts[column.token], self.first(column));
        if parts == 1 || self.inputs.step.pool.is_deterministic && part > 0 {
            return true;
        }
        let state = &mut state[..self.state_len];
        // SAFETY: the column has `parts` states from `first` on, and this one is the caller's.
        unsafe {
            let own = self.kept.add((first + part) * self.state_len);
            own.copy_from_nonoverlapping(state.as_ptr(), self.state_len);
        }
        let is_last = self.arrived[first].fetch_add(1, Ordering::AcqRel) + 1 == parts;
        if is_last {
            // SAFETY: all the column's states have been written.
            merge(self.simd, unsafe { self.stored(first, parts) }, state);
        }
        is_last
    }

    /// Writes a column's output. `values` are those of `state`, in order.
    ///
    /// # Safety
    /// The column must be in the step, and be written only once.
    #[inline(always)]
    pub unsafe fn write(&self, column: Column, state: &[S::Vector], values: &mut [f32]) {
        let (simd, Inputs { q, layer, scoring, .. }) = (self.simd, self.inputs);
        let folded = simd.fold(state[SUM], state[SUM]);
        let [mut sum, ..] = simd.sum_folded(folded, folded);
        if let Some(sinks) = scoring.sinks {
            // If this overflows, the result is rightly 0.
            sum += (sinks[column.head] * LOG2_E - simd.lanes(&state[REFERENCE..])[0]).exp2();
        }
        let (values, factor) = (&mut values[..layer.format.value_dim], self.value_factor / sum);
        for value in values.iter_mut() {
            *value *= factor;
        }
        let offset = (column.token * q.heads() + column.head) * values.len();
        // SAFETY: the head is within the output, and is the caller's.
        unsafe { q.dtype().narrow(values, self.out.add(offset * q.dtype().size_bytes())) };
    }

    /// The index of a column's first state.
    #[inline(always)]
    fn first(&self, Column { token, head }: Column) -> usize {
        self.kept_before[token] * self.inputs.q.heads() + head * self.parts[token]
    }

    /// # Safety
    /// These states must have been written.
    #[inline(always)]
    unsafe fn stored(&self, first: usize, count: usize) -> &[S::Vector] {
        // SAFETY: the caller vouches for them.
        unsafe {
            slice::from_raw_parts(self.kept.add(first * self.state_len), count * self.state_len)
        }
    }
}

/// Adds up `parts` in `whole`.
#[inline(always)]
fn merge<S: Simd>(simd: S, parts: &[S::Vector], whole: &mut [S::Vector]) {
    whole.fill(simd.splat(0.0));
    whole[REFERENCE] = simd.splat(NO_REFERENCE);
    for part in parts.chunks_exact(whole.len()) {
        whole[REFERENCE] = simd.max(whole[REFERENCE], part[REFERENCE]);
    }
    for part in parts.chunks_exact(whole.len()) {
        let factor = math::exp2(simd, simd.sub(part[REFERENCE], whole[REFERENCE]));
        for (sum, &part) in whole[SUM..].iter_mut().zip(&part[SUM..]) {
            *sum = simd.mul_add(factor, part, *sum);
        }
    }
}
