//! A step's rows, checked once for all its layers.
//!
//! [`Step::new`] copies out every index that a kernel will follow, and checks the copy. The kernels
//! then know only each row's [`History`].

use std::mem::replace;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use crate::attention::TILE;
use crate::error::{Result, require};
use crate::history::History;
use crate::pool::{Pool, Slot};
use crate::trees::{Tree, Trees};

/// A matrix, stored row by row.
#[derive(Clone, Copy, Debug)]
pub struct Table<'a> {
    /// The rows, one after another.
    pub entries: &'a [i32],
    /// The length of a row.
    pub width: usize,
}

impl Table<'_> {
    pub(crate) fn height(&self) -> usize {
        self.entries.len().checked_div(self.width).unwrap_or(0)
    }

    /// The first `count` entries of a row.
    pub(crate) fn row(&self, name: &str, row: usize, count: usize) -> Result<&[i32]> {
        let (height, width) = (self.height(), self.width);
        require!(
            row < height && count <= width,
            "row {row} needs {count} entries of the {name}, which is {height} by {width}"
        );
        Ok(&self.entries[row * width..][..count])
    }
}

/// Row `r` reads a position `p >= starts[r]` through row `table[r][p - starts[r]]` of the block
/// table, and earlier positions through its own.
#[derive(Clone, Copy, Debug)]
pub struct Indirection<'a> {
    /// Rows of the block table.
    pub table: Table<'a>,
    /// Each row's first position that goes through `table`.
    pub starts: &'a [i32],
}

/// The sequences and beams of a step.
#[derive(Clone, Copy, Debug)]
pub struct Rows<'a> {
    /// Where each row's tokens begin in the packed batch, and where the last row's end.
    pub query_starts: &'a [i32],
    /// Each row's length. The step's tokens are its last positions.
    pub seq_lens: &'a [i32],
    /// Each row's blocks, and then those of dropped beams.
    pub block_table: Table<'a>,
    /// Where each token's K and V go.
    pub slots: &'a [i64],
    /// First row, number of rows and common tokens, of decoding rows that begin with the same
    /// blocks.
    pub shared_prefixes: &'a [[i32; 3]],
    /// The cache indirection, through which beams find their histories.
    pub indirection: Option<Indirection<'a>>,
    /// The attention masks of draft tokens.
    pub trees: Option<Trees<'a>>,
}

/// Consecutive tokens of the step that read the same slots at those of `positions` that they see.
#[derive(Clone, Debug)]
pub(crate) struct Segment {
    pub tokens: Range<usize>,
    pub positions: Range<usize>,
    /// A history that has these slots.
    pub history: usize,
}

/// The kernels of one step.
#[derive(Debug)]
pub struct Step {
    pub(crate) pool: Arc<Pool>,
    /// One history for each row, then one for each token of a tree.
    pub(crate) histories: Vec<History>,
    /// Each token's position in its own history, where a draft follows its ancestors.
    pub(crate) positions: Vec<usize>,
    /// A token does not see the positions from the sink tokens up to its entry.
    pub(crate) window_starts: Vec<usize>,
    /// The segments of the rows, then those of the shared prefixes and the trees, whose positions
    /// the rows' segments leave out. A token's own segment comes before one that it shares.
    pub(crate) segments: Vec<Segment>,
    pub(crate) slots: Vec<Slot>,
    /// For each token, whether any K or V that was written for it is NaN or infinite.
    pub(crate) non_finite: Vec<AtomicBool>,
}

impl Step {
    /// Checks `rows` against `pool`.
    pub fn new(pool: Arc<Pool>, rows: &Rows) -> Result<Self> {
        let (count, tokens, starts) = (rows.seq_lens.len(), rows.slots.len(), rows.query_starts);
        require!(starts.len() == count + 1, "{count} rows have {} query starts", starts.len());
        require!(
            starts[0] == 0 && starts.is_sorted_by(|a, b| a < b) && starts[count] as usize == tokens,
            "query starts must rise from 0 to the number of slots, {tokens}"
        );
        if let Some(Indirection { starts, .. }) = rows.indirection {
            require!(
                starts.len() == count,
                "{count} rows have {} indirection starts",
                starts.len()
            );
        }
        if let Some(trees) = rows.trees {
            trees.check_lengths(count, tokens)?;
        }

        let mut trees = Vec::new();
        let mut step = Self {
            histories: Vec::with_capacity(count),
            positions: Vec::with_capacity(tokens),
            window_starts: Vec::with_capacity(tokens),
            segments: Vec::with_capacity(count + rows.shared_prefixes.len()),
            slots: rows.slots.iter().map(|&slot| pool.slot(slot)).collect::<Result<_>>()?,
            non_finite: (0..tokens).map(|_| AtomicBool::new(false)).collect(),
            pool,
        };
        for (row, &len) in rows.seq_lens.iter().enumerate() {
            let queries = starts[row + 1] - starts[row];
            require!(queries <= len, "row {row} has {queries} queries but length {len}");
            let (len, first) = (len as usize, step.positions.len());
            let queries = len - queries as usize..len;
            let tokens = first..first + queries.len();
            let tree = match rows.trees {
                Some(trees) => trees.of_row(row, tokens.clone(), queries.clone())?,
                None => None,
            };
            let earliest = tree.as_ref().map_or(len, |tree| tree.start).min(queries.start);
            let history = History::new(&step.pool, rows, row, earliest..len)?;
            require!(
                tree.is_none() || history.indirect_start == len,
                "row {row} has drafts, and so cannot be a beam"
            );
            trees.extend(tree);
            step.histories.push(history);
            step.window_starts.extend(queries.clone().map(|p| step.pool.window.hidden(p).end));
            step.positions.extend(queries);
            step.segments.push(Segment { tokens, positions: 0..len, history: row });
        }
        let mut is_sharing = vec![false; count];
        for &prefix in rows.shared_prefixes {
            step.share(prefix, &trees, &mut is_sharing)?;
        }
        for tree in trees {
            step.branch(tree);
        }
        step.segments.retain(|segment| !segment.tokens.is_empty() && !segment.positions.is_empty());
        Ok(step)
    }

    /// Moves the whole tiles that some rows have in common to a segment of their own, unless
    /// their windows show them different parts of it, or one of them has drafts.
    fn share(&mut self, prefix: [i32; 3], trees: &[Tree], is_sharing: &mut [bool]) -> Result<()> {
        let [first, count, common] = prefix.map(|n| usize::try_from(n).unwrap_or(usize::MAX));
        let rows = first..first.saturating_add(count);
        require!(
            count >= 2 && rows.end <= self.histories.len(),
            "shared prefix {prefix:?} must name 2 or more of the {} rows",
            self.histories.len()
        );
        require!(
            common > 0 && common.is_multiple_of(self.pool.tokens_per_block),
            "shared prefix {prefix:?} must be one or more whole blocks"
        );
        for row in rows.clone() {
            let (own, history) = (&self.segments[row], &self.histories[row]);
            require!(!replace(&mut is_sharing[row], true), "row {row} is in two shared prefixes");
            require!(
                own.tokens.len() == 1
                    && common < own.positions.end
                    && common <= history.indirect_start,
                "shared prefix {prefix:?} must lie before the one query and the indirection of row {row}"
            );
        }
        let (token, end) = (self.segments[first].tokens.start, common / TILE * TILE);
        let window_starts = &self.window_starts[token..token + count];
        if window_starts.iter().any(|&start| start.min(common) != window_starts[0].min(common))
            || trees.iter().any(|tree| rows.contains(&tree.row))
        {
            return Ok(());
        }
        let blocks =
            |row: usize| self.histories[row].first_blocks(common / self.pool.tokens_per_block);
        for row in rows {
            require!(
                blocks(row) == blocks(first),
                "rows {first} and {row} differ within shared prefix {prefix:?}"
            );
            self.segments[row].positions.start = end;
        }
        self.segments.push(Segment {
            tokens: token..token + count,
            positions: 0..end,
            history: first,
        });
        Ok(())
    }
}
