//! A row's map from positions to slots, with the beams' indirection resolved.
//!
//! The map leaves out what lies behind the window, so building it takes time in proportion to the
//! window.

use std::ops::Range;

use crate::error::{Result, index};
use crate::pool::{Pool, Slot};
use crate::step::{Indirection, Rows, Table};
use crate::window::around;

/// A list, without the entries in a gap.
#[derive(Clone, Debug, Default)]
struct Sparse<T> {
    entries: Vec<T>,
    gap: Range<usize>,
}

impl<T: Copy> Sparse<T> {
    fn new(len: usize, gap: Range<usize>, entry: impl Fn(usize) -> Result<T>) -> Result<Self> {
        let kept = around(0..len, &gap);
        let mut entries = Vec::with_capacity(kept[0].len() + kept[1].len());
        for range in kept {
            for i in range {
                entries.push(entry(i)?);
            }
        }
        Ok(Self { entries, gap })
    }

    /// How many of the entries before `i` are kept.
    #[inline(always)]
    fn rank(&self, i: usize) -> usize {
        i - i.min(self.gap.end).saturating_sub(self.gap.start)
    }

    #[inline(always)]
    fn get(&self, i: usize) -> T {
        debug_assert!(!self.gap.contains(&i));
        self.entries[self.rank(i)]
    }
}

/// The slots of the positions that a row's queries see, all within the pool.
#[derive(Debug)]
pub(crate) struct History {
    /// The row's own blocks, which hold the positions before `indirect_start`.
    own: Sparse<u32>,
    /// The block of each later position, and its offset there.
    indirect: Sparse<[u32; 2]>,
    pub indirect_start: usize,
    log2_tokens_per_block: u32,
}

impl History {
    /// Builds a row's history. No query stands before `queries`, the row's last positions.
    pub fn new(pool: &Pool, rows: &Rows, row: usize, queries: Range<usize>) -> Result<Self> {
        let (tokens_per_block, len) = (pool.tokens_per_block, queries.end);
        let hidden = pool.window.hidden(queries.start);
        let checked = |block: i32| Ok(index("block", block, pool.num_blocks)? as u32);
        let own = rows.block_table.row("block table", row, len.div_ceil(tokens_per_block))?;

        let (mut indirect_start, mut indirect) = (len, Sparse::default());
        if let Some(Indirection { table, starts }) = &rows.indirection
            && starts[row] as usize != len
        {
            let start = index("indirection start", starts[row], len)?;
            let Table { entries, width } = rows.block_table;
            let height = rows.block_table.height();
            let lineage = table.row("indirection table", row, len - start)?;
            let gap = hidden.start.saturating_sub(start)..hidden.end.saturating_sub(start);
            indirect_start = start;
            indirect = Sparse::new(lineage.len(), gap, |i| {
                let through = index("block table row", lineage[i], height)?;
                let block = checked(entries[through * width + (start + i) / tokens_per_block])?;
                Ok([block, ((start + i) % tokens_per_block) as u32])
            })?;
        }

        let gap = hidden.start.div_ceil(tokens_per_block)..hidden.end / tokens_per_block;
        let own = Sparse::new(indirect_start.div_ceil(tokens_per_block), gap, |i| checked(own[i]))?;
        Ok(Self { own, indirect, indirect_start, log2_tokens_per_block: tokens_per_block.ilog2() })
    }

    /// A history that from `start` on has the slots of `positions`, one after another. They skip
    /// `gap`, which counts from `start`.
    pub fn continued(
        &self,
        start: usize,
        positions: impl Iterator<Item = usize>,
        gap: Range<usize>,
    ) -> Self {
        let slots = positions.map(|position| self.run(position).0);
        let entries = slots.map(|slot| [slot.block as u32, slot.offset as u32]).collect();
        let indirect = Sparse { entries, gap };
        Self { own: self.own.clone(), indirect, indirect_start: start, ..*self }
    }

    /// Of the row's first `count` blocks, those that it sees.
    pub fn first_blocks(&self, count: usize) -> &[u32] {
        &self.own.entries[..self.own.rank(count)]
    }

    /// The slot of `position`, and how many positions from it on lie side by side.
    #[inline(always)]
    pub fn run(&self, position: usize) -> (Slot, usize) {
        let tokens_per_block = 1 << self.log2_tokens_per_block;
        let offset = position & (tokens_per_block - 1);
        let ([block, offset], count) = match position.checked_sub(self.indirect_start) {
            Some(i) => (self.indirect.get(i), 1),
            None => (
                [self.own.get(position >> self.log2_tokens_per_block), offset as u32],
                (tokens_per_block - offset).min(self.indirect_start - position),
            ),
        };
        (Slot { block: block as usize, offset: offset as usize }, count)
    }
}
