//! A step's rows, checked once for all its layers.
//!
//! [`Step::new`] copies out every index that a kernel will follow, and checks the copy. It also
//! resolves the beams' indirection, so that the kernels know only a [`History`]: a map from
//! positions to slots.

use std::ops::Range;
use std::sync::Arc;

use crate::error::{Result, index, require};
use crate::pool::{Pool, Slot, threads_for_copy};
use crate::tensor::Tensor;
use crate::threads;

/// A matrix, stored row by row.
#[derive(Clone, Copy, Debug)]
pub struct Table<'a> {
    /// The rows, one after another.
    pub entries: &'a [i32],
    /// The length of a row.
    pub width: usize,
}

impl Table<'_> {
    fn height(&self) -> usize {
        self.entries.len().checked_div(self.width).unwrap_or(0)
    }

    /// The first `count` entries of a row.
    fn row(&self, name: &str, row: usize, count: usize) -> Result<&[i32]> {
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
    /// First row, number of rows and common tokens, of decoding rows that begin with the same blocks.
    pub shared_prefixes: &'a [[i32; 3]],
    /// Where beams find their histories.
    pub indirection: Option<Indirection<'a>>,
}

/// The slots of a row's positions, all within the pool.
#[derive(Debug)]
pub(crate) struct History {
    /// The row's own blocks, which hold the positions before `indirect_start`.
    blocks: Vec<u32>,
    /// The block of each later position.
    indirect: Vec<u32>,
    indirect_start: usize,
    log2_tokens_per_block: u32,
}

impl History {
    fn new(pool: &Pool, rows: &Rows, row: usize, len: usize) -> Result<Self> {
        let tokens_per_block = pool.tokens_per_block;
        let checked = |block: i32| Ok(index("block", block, pool.num_blocks)? as u32);
        let own = rows.block_table.row("block table", row, len.div_ceil(tokens_per_block))?;

        let (mut indirect_start, mut indirect) = (len, Vec::new());
        if let Some(Indirection { table, starts }) = &rows.indirection
            && starts[row] as usize != len
        {
            indirect_start = index("indirection start", starts[row], len)?;
            let Table { entries, width } = rows.block_table;
            let height = rows.block_table.height();
            let lineage = table.row("indirection table", row, len - indirect_start)?;
            indirect.reserve(lineage.len());
            for (position, &through) in (indirect_start..).zip(lineage) {
                let through = index("block table row", through, height)?;
                indirect.push(checked(entries[through * width + position / tokens_per_block])?);
            }
        }

        let own = &own[..indirect_start.div_ceil(tokens_per_block)];
        let mut blocks = Vec::with_capacity(own.len());
        for &block in own {
            blocks.push(checked(block)?);
        }
        Ok(Self {
            blocks,
            indirect,
            indirect_start,
            log2_tokens_per_block: tokens_per_block.ilog2(),
        })
    }

    /// The slot of `position`, and how many positions from it on lie side by side.
    #[inline(always)]
    pub fn run(&self, position: usize) -> (Slot, usize) {
        let tokens_per_block = 1 << self.log2_tokens_per_block;
        let offset = position & (tokens_per_block - 1);
        let (block, count) = match position.checked_sub(self.indirect_start) {
            Some(i) => (self.indirect[i], 1),
            None => (
                self.blocks[position >> self.log2_tokens_per_block],
                (tokens_per_block - offset).min(self.indirect_start - position),
            ),
        };
        (Slot { block: block as usize, offset }, count)
    }
}

/// Consecutive tokens of the step that read the same slots at `positions`.
#[derive(Clone, Debug)]
pub(crate) struct Segment {
    pub tokens: Range<usize>,
    pub positions: Range<usize>,
    /// A row that has these slots.
    pub row: usize,
}

/// The kernels of one step.
#[derive(Debug)]
pub struct Step {
    pub(crate) pool: Arc<Pool>,
    pub(crate) histories: Vec<History>,
    /// Each token's position in its row.
    pub(crate) positions: Vec<usize>,
    /// One for each row, then one for each shared prefix, which its rows' segments leave out.
    pub(crate) segments: Vec<Segment>,
    slots: Vec<Slot>,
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

        let mut step = Self {
            histories: Vec::with_capacity(count),
            positions: Vec::with_capacity(tokens),
            segments: Vec::with_capacity(count + rows.shared_prefixes.len()),
            slots: rows.slots.iter().map(|&slot| pool.slot(slot)).collect::<Result<_>>()?,
            pool,
        };
        for (row, &len) in rows.seq_lens.iter().enumerate() {
            let queries = starts[row + 1] - starts[row];
            require!(queries <= len, "row {row} has {queries} queries but length {len}");
            let (len, first) = (len as usize, step.positions.len());
            step.histories.push(History::new(&step.pool, rows, row, len)?);
            step.positions.extend(len - queries as usize..len);
            step.segments.push(Segment {
                tokens: first..step.positions.len(),
                positions: 0..len,
                row,
            });
        }
        for &prefix in rows.shared_prefixes {
            step.share(prefix)?;
        }
        Ok(step)
    }

    /// Moves the positions that some rows have in common to a segment of their own.
    fn share(&mut self, prefix: [i32; 3]) -> Result<()> {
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
        let blocks = ..common / self.pool.tokens_per_block;
        for row in rows.clone() {
            let (own, history) = (&mut self.segments[row], &self.histories[row]);
            require!(own.positions.start == 0, "row {row} is in two shared prefixes");
            require!(
                own.tokens.len() == 1
                    && common < own.positions.end
                    && common <= history.indirect_start,
                "shared prefix {prefix:?} must lie before the one query and the indirection of row {row}"
            );
            require!(
                history.blocks[blocks] == self.histories[first].blocks[blocks],
                "rows {first} and {row} differ within shared prefix {prefix:?}"
            );
            own.positions.start = common;
        }
        let token = self.segments[first].tokens.start;
        self.segments.push(Segment {
            tokens: token..token + count,
            positions: 0..common,
            row: first,
        });
        Ok(())
    }

    /// Stores the step's K and V in their slots.
    pub fn write(&self, layer: usize, k: Tensor, v: Tensor, threads: usize) -> Result<()> {
        let (layer, tokens) = (self.pool.layer(layer)?, self.slots.len());
        let heads = layer.shape.heads;
        k.expect("k", self.pool.dtype, [tokens, heads, layer.shape.key_dim])?;
        v.expect("v", self.pool.dtype, [tokens, heads, layer.shape.value_dim])?;

        // Threads divide the heads, so that tokens with the same slot do not race.
        let threads = threads_for_copy(tokens * layer.token_bytes(), threads);
        threads::for_each(threads, 2 * heads, |(), i| {
            let ((tensor, plane), head) =
                ([(&k, &layer.keys), (&v, &layer.values)][i / heads], i % heads);
            for (token, &slot) in self.slots.iter().enumerate() {
                // SAFETY: the tensor has the layer's shape, and the slot is in the pool.
                unsafe { tensor.copy_head(token, head, plane.at(slot, head)) };
            }
        });
        Ok(())
    }
}
