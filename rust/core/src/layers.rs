//! Kinds of layer, and how a cache's groups divide into them.
//!
//! A group has one block for each run of `tokens_per_block` positions. Kinds differ only in which
//! blocks a position still needs, and therefore in how much of a match can be resumed.

use std::ops::Range;

use crate::Config;

/// The kind of attention that the layers of a group have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LayerKind {
    /// Each position attends to every earlier one.
    Full,
    /// Each position attends to a sliding window or its own chunk, and to the sink tokens.
    Window(Window),
}

/// A sliding window with attention sinks, or the chunks of chunked attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// The number of positions that a query sees, including its own. It is at least 1.
    pub size: usize,
    /// The number of leading positions that every query sees as well.
    pub sink_tokens: usize,
    /// Whether the window begins at the last multiple of `size`, instead of sliding.
    pub is_chunked: bool,
}

impl Window {
    /// The first position in the window of `position`. It never falls as `position` rises.
    pub fn start(self, position: usize) -> usize {
        if self.is_chunked {
            position - position % self.size
        } else {
            (position + 1).saturating_sub(self.size)
        }
    }
}

/// The groups that have the same window. They lock and release their blocks together.
#[derive(Clone, Debug)]
pub(crate) struct WindowKind {
    window: Window,
    tokens_per_block: usize,
    pub groups: Range<usize>,
}

impl WindowKind {
    /// The blocks, by their index in the sequence, that `position` and all later ones never read.
    pub fn gap(&self, position: usize) -> Range<usize> {
        let sinks = self.window.sink_tokens.div_ceil(self.tokens_per_block);
        let start = self.window.start(position) / self.tokens_per_block;
        sinks..start.max(sinks)
    }

    /// The indices below `blocks` that `position` reads, in ascending order.
    pub fn needed(&self, position: usize, blocks: usize) -> impl Iterator<Item = usize> + use<> {
        let gap = self.gap(position);
        (0..gap.start.min(blocks)).chain(gap.end..blocks)
    }

    /// The number of blocks that `position` reads, including its own block.
    ///
    /// That number falls at each new chunk. So that no earlier position needs more, chunked
    /// attention counts the most blocks that any chunk lies in.
    pub fn span(&self, position: usize) -> usize {
        let (Window { size, is_chunked, .. }, block) = (self.window, self.tokens_per_block);
        let blocks = position / block + 1;
        if !is_chunked {
            return blocks - self.gap(position).len();
        }
        let alignment = block.min(1 << size.trailing_zeros());
        blocks.min((block - alignment + size).div_ceil(block))
    }
}

/// A cache's groups: first the full ones, and then those of each window.
#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub groups: usize,
    pub full: usize,
    pub windows: Vec<WindowKind>,
    pub has_state: bool,
}

impl Layout {
    pub fn new(config: &Config) -> Self {
        let (mut windows, mut first) = (Vec::new(), 0);
        for run in config.groups.chunk_by(|left, right| left == right) {
            if let LayerKind::Window(window) = run[0] {
                let (tokens_per_block, groups) =
                    (config.tokens_per_block, first..first + run.len());
                windows.push(WindowKind { window, tokens_per_block, groups });
            }
            first += run.len();
        }
        let full = windows.first().map_or(first, |kind| kind.groups.start);
        Self { groups: first, full, windows, has_state: config.state_slots > 0 }
    }

    /// Whether any match can be resumed from, and nothing is released before a sequence closes.
    pub fn is_plain(&self) -> bool {
        self.windows.is_empty() && !self.has_state
    }

    /// The blocks of all groups that computing `position` needs.
    pub fn blocks_at(&self, position: usize, tokens_per_block: usize) -> usize {
        let windows = self.windows.iter().map(|kind| kind.span(position) * kind.groups.len());
        (position / tokens_per_block + 1) * self.full + windows.sum::<usize>()
    }
}
