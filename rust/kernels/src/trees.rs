//! Draft tokens, as segments that need no mask of their own.
//!
//! A row's drafts and the new token before them read the whole tiles before them together. Each
//! then reads the rest alone, through a history in which its ancestors follow each other. So a
//! draft finds K and V at the positions where a plain decode step would.

use std::ops::Range;

use crate::attention::TILE;
use crate::error::{Result, index, require};
use crate::step::{Segment, Step};

const MAX_DRAFTS: usize = u64::BITS as usize;

/// From the place `starts[r]` on, row `r` holds draft tokens, which each continue some of those
/// before them.
#[derive(Clone, Copy, Debug)]
pub struct Trees<'a> {
    /// Each row's first draft, or its length.
    pub starts: &'a [i32],
    /// For each token, bit `j` tells whether it sees its row's draft `j`, under any window.
    pub masks: &'a [u64],
    /// For each draft, the position from which it looks at the places before the drafts.
    pub positions: &'a [i32],
}

impl Trees<'_> {
    pub(crate) fn check_lengths(&self, rows: usize, tokens: usize) -> Result<()> {
        let (starts, masks, positions) =
            (self.starts.len(), self.masks.len(), self.positions.len());
        require!(starts == rows, "{rows} rows have {starts} tree starts");
        require!(
            masks == tokens && positions == tokens,
            "{tokens} tokens have {masks} tree masks and {positions} tree positions"
        );
        Ok(())
    }

    /// The tree of a row, if it has one. The row's `tokens` lie at its last places, `queries`.
    pub(crate) fn of_row(
        &self,
        row: usize,
        tokens: Range<usize>,
        queries: Range<usize>,
    ) -> Result<Option<Tree>> {
        let start = index("tree start", self.starts[row], queries.end + 1)?;
        let drafts = queries.end - start;
        require!(drafts <= MAX_DRAFTS, "row {row} has {drafts} drafts, more than {MAX_DRAFTS}");
        let mut nodes = Vec::new();
        for (token, place) in tokens.zip(queries) {
            let mask = self.masks[token];
            if place < start {
                require!(mask == 0, "token {token} is no draft, but has the tree mask {mask:#b}");
                if place + 1 == start && drafts > 0 {
                    nodes.push(Node { token, position: place, mask });
                }
                continue;
            }
            require!(
                mask >> (place - start) == 1,
                "the tree mask {mask:#b} of token {token} must end at its own bit, {}",
                place - start
            );
            let position = self.positions[token];
            require!(
                (start as i64..=place as i64).contains(&position.into()),
                "the tree position of token {token} must be from {start} to {place}, not {position}"
            );
            nodes.push(Node { token, position: position as usize, mask });
        }
        Ok((drafts > 0).then_some(Tree { row, start, nodes }))
    }
}

/// One row's checked drafts.
pub(crate) struct Tree {
    pub row: usize,
    /// The index of the first draft token in the row.
    pub start: usize,
    /// The step's last tokens of the row: at least one.
    nodes: Vec<Node>,
}

/// A draft, or the token before the drafts.
struct Node {
    token: usize,
    position: usize,
    mask: u64,
}

impl Step {
    /// Moves a tree's tokens from their row's segment, which may become empty, to new ones.
    pub(crate) fn branch(&mut self, Tree { row, start, nodes }: Tree) {
        let window = self.pool.window;
        let tokens = nodes[0].token..self.segments[row].tokens.end;
        self.segments[row].tokens.end = tokens.start;
        let (shared, history) = (start.saturating_sub(1) / TILE * TILE, self.histories.len());
        for (i, Node { token, position, mask }) in nodes.into_iter().enumerate() {
            let drafts = (0..MAX_DRAFTS).filter(|j| mask >> j & 1 == 1).map(|j| start + j);
            let (hidden, mut end) = (window.hidden(position), start + mask.count_ones() as usize);
            // If the mask leaves out the ancestors behind the window, the others keep their places.
            let mut gap = hidden.start.saturating_sub(start)..hidden.end.saturating_sub(start);
            let omits_hidden = !gap.is_empty() && end + gap.len() == position + 1;
            if omits_hidden {
                (end, self.window_starts[token]) = (position + 1, hidden.end);
            } else {
                (gap, self.window_starts[token]) = (0..0, hidden.end.min(start));
            }
            self.histories.push(self.histories[row].continued(start, drafts, gap));
            self.positions[token] = end - 1;
            let (tokens, positions) = (token..token + 1, shared..end);
            self.segments.push(Segment { tokens, positions, history: history + i });
        }
        self.segments.push(Segment { tokens, positions: 0..shared, history: row });
    }
}
