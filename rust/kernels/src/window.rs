//! Which earlier positions a query sees.

use std::ops::Range;

/// A query sees the last `size` positions up to its own, and the first `sink_tokens`.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    /// The number of positions in the window, which is at least 1.
    pub size: usize,
    /// The number of leading positions that never leave the window.
    pub sink_tokens: usize,
    /// Whether the window begins at the last multiple of `size`, instead of sliding.
    pub is_chunked: bool,
}

impl Window {
    /// Full causal attention.
    pub const UNBOUNDED: Self = Self { size: usize::MAX, sink_tokens: 0, is_chunked: false };

    /// The earlier positions that the query at `position` does not see. Later queries see none of
    /// them either.
    #[inline(always)]
    pub(crate) fn hidden(self, position: usize) -> Range<usize> {
        let start = if self.is_chunked {
            position - position % self.size
        } else {
            (position + 1).saturating_sub(self.size)
        };
        self.sink_tokens..start.max(self.sink_tokens)
    }
}

/// The parts of `range` before and after `gap`. If the gap is empty, the second is all of it.
#[inline(always)]
pub(crate) fn around(range: Range<usize>, gap: &Range<usize>) -> [Range<usize>; 2] {
    if gap.is_empty() {
        return [0..0, range];
    }
    let clamp = |position: usize| position.clamp(range.start, range.end);
    [range.start..clamp(gap.start), clamp(gap.end)..range.end]
}
