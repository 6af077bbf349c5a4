//! How a product is divided into *passes*, each of a few rows down one panel.
//!
//! A pass has its sums in registers. If one pass takes all rows, the processor's own prefetcher
//! follows the weights faster than instructions could. Otherwise memory would idle while a panel is
//! read again, so each pass prefetches its share of the next panel.

use std::ops::Range;

use super::panels::Panels;
use crate::element::Dtype;
use crate::simd::prefetch;
use crate::threads;

/// A product with fewer weights than this for all its rows is over before other threads could help.
const MIN_PARALLEL_COST: usize = 1 << 16;

/// Aligned room for some columns of the result.
pub(super) struct Output {
    pub start: *mut u8,
    pub dtype: Dtype,
    pub columns: Range<usize>,
}

// SAFETY: each thread writes the columns of its own panels.
unsafe impl Sync for Output {}

pub(super) struct Product<'a> {
    pub panels: &'a Panels,
    pub x: &'a [f32],
    pub rows: usize,
    pub out: Output,
    pub threads: usize,
}

/// The arithmetic of a product.
pub(super) trait Passes: Sync {
    /// The most rows whose sums fit the registers, up to 8.
    const MAX_ROWS: usize;

    fn run<const R: usize, const PREFETCHES: bool>(&self, pass: Pass);
}

pub(super) struct Pass {
    pub first_row: usize,
    pub first_column: usize,
    /// The next word of the panel.
    pub weights: *const u8,
    ahead: *const u8,
    pace: usize,
}

impl Pass {
    /// Moves on by the `step_bytes` that `Product::divide` was given.
    #[inline(always)]
    pub fn advance<const PREFETCHES: bool>(&mut self, step_bytes: usize) {
        if PREFETCHES {
            prefetch(self.ahead, step_bytes / 2); // There are at least two passes.
            self.ahead = self.ahead.wrapping_add(self.pace);
        }
        self.weights = self.weights.wrapping_add(step_bytes);
    }
}

impl Product<'_> {
    /// The rows of each pass, which differ in number by one at most.
    pub fn row_ranges(&self, max_rows: usize) -> Vec<Range<usize>> {
        let (rows, passes) = (self.rows, self.rows.div_ceil(max_rows));
        (0..passes).map(|pass| rows * pass / passes..rows * (pass + 1) / passes).collect()
    }

    pub fn divide<P: Passes>(&self, passes: &P, step_bytes: usize) {
        let Self { panels, rows, out: Output { ref columns, .. }, .. } = *self;
        let first = columns.start / panels.width;
        let count = columns.end.div_ceil(panels.width) - first;
        let cost = rows * panels.inputs * columns.len();
        let threads = if cost < MIN_PARALLEL_COST { 1 } else { self.threads.max(1) };
        let ranges = self.row_ranges(P::MAX_ROWS);
        let [share_bytes, pace] =
            [panels.panel_bytes(), step_bytes].map(|bytes| bytes.div_ceil(ranges.len().max(1)));
        threads::for_each(threads, threads, |(), share| {
            for panel in first + count * share / threads..first + count * (share + 1) / threads {
                let weights = panels.panel(panel).as_ptr().cast::<u8>();
                for (index, range) in ranges.iter().enumerate() {
                    let ahead = weights.wrapping_add(panels.panel_bytes() + index * share_bytes);
                    let (first_row, first_column) = (range.start, panel * panels.width);
                    let pass = Pass { first_row, first_column, weights, ahead, pace };
                    if ranges.len() == 1 {
                        run_pass::<P, false>(passes, range.len(), pass);
                    } else {
                        run_pass::<P, true>(passes, range.len(), pass);
                    }
                }
            }
        });
    }

    /// Stores the sums of one of a pass's rows, as far as they are wanted.
    #[inline(always)]
    pub fn store(&self, pass: &Pass, row: usize, sums: &[f32]) {
        let (&Output { start, dtype, ref columns }, first) = (&self.out, pass.first_column);
        let wanted = first.max(columns.start)..columns.end.min(first + sums.len());
        let index = (pass.first_row + row) * columns.len() + wanted.start - columns.start;
        // SAFETY: these columns of this row are in the result, and belong to this pass.
        unsafe {
            let to = start.add(index * dtype.size_bytes());
            if wanted.len() == sums.len() {
                dtype.narrow(sums, to); // The compiler knows this length.
            } else {
                dtype.narrow(&sums[wanted.start - first..wanted.end - first], to);
            }
        }
    }
}

fn run_pass<P: Passes, const PREFETCHES: bool>(passes: &P, rows: usize, pass: Pass) {
    match rows {
        1 => passes.run::<1, PREFETCHES>(pass),
        2 => passes.run::<2, PREFETCHES>(pass),
        3 => passes.run::<3, PREFETCHES>(pass),
        4 if const { P::MAX_ROWS >= 4 } => passes.run::<4, PREFETCHES>(pass),
        5 if const { P::MAX_ROWS >= 5 } => passes.run::<5, PREFETCHES>(pass),
        6 if const { P::MAX_ROWS >= 6 } => passes.run::<6, PREFETCHES>(pass),
        7 if const { P::MAX_ROWS >= 7 } => passes.run::<7, PREFETCHES>(pass),
        8 if const { P::MAX_ROWS >= 8 } => passes.run::<8, PREFETCHES>(pass),
        _ => unreachable!("a pass has too many rows"),
    }
}
