//! A step's attention metadata, as packed arrays in FlashAttention's paged conventions.
//!
//! A step has a *row* for each ordinary sequence and for each beam, in the order of `prepare`. Its
//! tokens are those of its rows, end to end.

use std::collections::HashMap;
use std::iter::repeat_n;
use std::ops::Range;

use slotmap::SlotMap;

use crate::cache::{Entry, Step};
use crate::cascade::{self, Reader};
use crate::tree::Tree;
use crate::{BlockId, DecoderState, LayerKind, RESERVED_BLOCK, Sequence, SequenceId, Token};

/// A row-major table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Matrix {
    /// `rows * columns` entries.
    pub entries: Vec<i32>,
    /// The length of a row. It is never 0.
    pub columns: usize,
}

/// The cache indirection, through which beams find their histories.
///
/// Row `r` reads a position `p >= starts[r]` through row `table[r][p - starts[r]]` of the block
/// table, and earlier positions through its own.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Indirection {
    /// Unused entries name the row itself.
    pub table: Matrix,
    /// A beam's first unshared position, and the length of any other row.
    pub starts: Vec<i32>,
}

/// The attention masks of draft tokens. A draft lies in its row's last slots.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Trees {
    /// `[rows]`: the index in each row at which its draft begins, or else the row's length.
    pub starts: Vec<i32>,
    /// `[tokens]`: a bit for each token of its draft that a draft token sees, and 0 for the others.
    pub masks: Vec<u64>,
}

/// A step's tokens and how they divide into rows, which is the same for all layer groups.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Inputs {
    /// `[tokens]`: the model's input, with 0 for a token that is not known yet.
    pub tokens: Vec<i64>,
    /// `[tokens]`: each token's position in its sequence.
    pub positions: Vec<i64>,
    /// `[rows + 1]`: where each row's tokens begin.
    pub query_starts: Vec<i32>,
    /// `[rows]`: each row's length, the step's tokens included.
    pub seq_lens: Vec<i32>,
    /// The index of the last known token of each row that reaches it. Those are the *last rows*.
    pub last_tokens: Vec<i64>,
    /// The index of each token that an open step has yet to sample.
    pub unknown_tokens: Vec<i64>,
    /// For each unknown token, its index among the last rows of the step that samples it.
    pub source_rows: Vec<i64>,
}

/// A view of one step. A method that takes a `group` panics if the cache has no such group.
#[derive(Clone, Copy, Debug)]
pub struct AttentionMetadata<'a> {
    entries: &'a [Entry],
    sequences: &'a SlotMap<SequenceId, Sequence>,
    decoder: &'a DecoderState,
    tree: &'a Tree,
    tokens_per_block: usize,
    shape: Shape,
}

/// What a step's entries come to. It lets most steps skip passes over their sequences.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Shape {
    tokens: usize,
    rows: usize,
    /// The rows that reach their sequence's last known token.
    pub last_rows: usize,
    /// The length of the longest row.
    longest: usize,
    has_beams: bool,
    has_drafts: bool,
    has_adapters: bool,
    /// Whether any sequence does other than compute its last known token, in one row.
    is_mixed: bool,
}

impl Shape {
    #[inline(always)]
    pub fn add(&mut self, entry: &Entry, sequence: &Sequence) {
        let (width, tokens) = (sequence.width(), entry.span().len());
        self.tokens += tokens * width;
        self.rows += width;
        self.last_rows += entry.last_rows;
        self.longest = self.longest.max(entry.end());
        self.has_beams |= sequence.beams.is_some();
        self.has_drafts |= entry.draft.len() > 0;
        self.has_adapters |= sequence.has_adapter;
        self.is_mixed |= self.has_beams | (tokens != 1) | (entry.last_rows != 1);
    }
}

impl<'a> AttentionMetadata<'a> {
    pub(crate) fn new(
        step: &'a Step,
        sequences: &'a SlotMap<SequenceId, Sequence>,
        decoder: &'a DecoderState,
        tree: &'a Tree,
        tokens_per_block: usize,
    ) -> Self {
        let Step { ref entries, shape } = *step;
        Self { entries, sequences, decoder, tree, tokens_per_block, shape }
    }

    /// Each sequence, with the range of its slots that the step fills, including its draft.
    fn parts(self) -> impl Iterator<Item = (&'a Sequence, Range<usize>)> + Clone {
        self.entries.iter().map(move |entry| (&self.sequences[entry.id], entry.span()))
    }

    /// Roughly the most memory that its arrays take while they grow.
    pub fn peak_bytes(self) -> usize {
        let (Shape { tokens, rows, longest, .. }, groups) = (self.shape, self.tree.layout.groups);
        let table_bytes = rows * longest.div_ceil(self.tokens_per_block) * size_of::<i32>();
        3 * tokens * (2 + groups) * size_of::<i64>() + groups * table_bytes
    }

    /// Like `parts`, with one item for each row.
    fn rows(self) -> impl Iterator<Item = (&'a Sequence, Range<usize>)> {
        self.parts().flat_map(|part| repeat_n(part.clone(), part.0.width()))
    }

    /// The tokens and the rows, in one pass over the sequences.
    pub fn inputs(self) -> Inputs {
        if !self.shape.is_mixed {
            return self.decode_inputs();
        }
        let rows = self.shape.rows;
        let [tokens, positions] = [(); 2].map(|()| Vec::with_capacity(self.shape.tokens));
        let last_tokens = Vec::with_capacity(rows);
        let [query_starts, seq_lens] = [(); 2].map(|()| Vec::with_capacity(rows + 1));
        let mut inputs =
            Inputs { tokens, positions, query_starts, seq_lens, last_tokens, ..Inputs::default() };
        inputs.query_starts.push(0);
        let plain = |&token: &Token| i64::from(self.tree.media_ids.plain(token));
        for ((sequence, span), entry) in self.parts().zip(self.entries) {
            let (mut end, draft) = (inputs.tokens.len(), &entry.draft);
            let known = span.end - draft.len();
            if let Some(beams) = &sequence.beams {
                inputs.tokens.extend(beams.newest_tokens().iter().map(plain));
                inputs.positions.extend(repeat_n(span.start as i64, beams.width()));
            } else if let Some(tokens) = sequence.tokens.get(span.start..known) {
                if let [token] = tokens {
                    inputs.tokens.push(plain(token));
                    inputs.positions.push(span.start as i64);
                } else {
                    inputs.tokens.extend(tokens.iter().map(plain));
                    inputs.positions.extend(span.start as i64..known as i64);
                }
            } else {
                if let [Some(earlier), Some(_)] = sequence.reserved {
                    inputs.unknown_tokens.push(end as i64);
                    inputs.source_rows.push(earlier.last_row.into());
                }
                inputs.tokens.push(0);
                inputs.positions.push(span.start as i64);
            }
            for (index, token) in draft.tokens().iter().enumerate() {
                inputs.tokens.push(plain(token));
                inputs.positions.push((known + draft.depth(index)) as i64);
            }
            for _ in 0..sequence.width() {
                end += span.len();
                inputs.query_starts.push(end as i32);
                inputs.seq_lens.push(span.end as i32);
                if entry.last_rows > 0 {
                    inputs.last_tokens.push((end - draft.len() - 1) as i64);
                }
            }
        }
        inputs
    }

    /// The inputs of a step in which each sequence computes just its last known token.
    fn decode_inputs(self) -> Inputs {
        let rows = self.entries.len();
        let (mut unknown_tokens, mut source_rows) = (Vec::new(), Vec::new());
        let tokens = self.parts().enumerate().map(|(row, (sequence, span))| {
            if let Some(&token) = sequence.tokens.get(span.start) {
                return i64::from(self.tree.media_ids.plain(token));
            }
            if let [Some(earlier), Some(_)] = &sequence.reserved {
                unknown_tokens.push(row as i64);
                source_rows.push(earlier.last_row.into());
            }
            0
        });
        let tokens = tokens.collect();
        let positions = Vec::from_iter(self.entries.iter().map(|entry| entry.span().start as i64));
        Inputs {
            tokens,
            query_starts: (0..rows as i32 + 1).collect(),
            seq_lens: positions.iter().map(|&position| position as i32 + 1).collect(),
            positions,
            last_tokens: (0..rows as i64).collect(),
            unknown_tokens,
            source_rows,
        }
    }

    /// `[sequences + 1]`: where each sequence's rows begin.
    pub fn row_starts(self) -> Vec<i32> {
        let mut starts = vec![0];
        for (sequence, _) in self.parts() {
            starts.push(starts[starts.len() - 1] + sequence.width() as i32);
        }
        starts
    }

    /// Whether any sequence has a draft.
    pub fn has_drafts(self) -> bool {
        self.shape.has_drafts
    }

    /// Whether any draft is more than a chain. If not, plain causal attention is right.
    pub fn has_trees(self) -> bool {
        self.entries.iter().any(|entry| !entry.draft.is_chain())
    }

    /// The attention masks of the drafts, for one kind of layer.
    pub fn trees(self, kind: LayerKind) -> Trees {
        let (mut starts, mut masks) = (Vec::new(), Vec::new());
        for ((sequence, span), Entry { draft, .. }) in self.parts().zip(self.entries) {
            let known = span.end - draft.len();
            starts.extend(repeat_n(known as i32, sequence.width()));
            masks.extend(repeat_n(0, (known - span.start) * sequence.width()));
            masks.extend((0..draft.len()).map(|index| {
                draft.mask(index, |depth| match kind {
                    LayerKind::Full => true,
                    LayerKind::Window(window) => {
                        known + depth >= window.start(known + draft.depth(index))
                            || known + depth < window.sink_tokens
                    }
                })
            }));
        }
        Trees { starts, masks }
    }

    /// The distinct adapters in the order in which they appear, and `[tokens]`: each token's index
    /// among them, or -1. `None` if no sequence has an adapter.
    pub fn adapters(self) -> Option<(Vec<&'a [u8]>, Vec<i32>)> {
        if !self.shape.has_adapters {
            return None;
        }
        let (mut adapters, mut indices, mut ids) = (Vec::new(), HashMap::new(), Vec::new());
        for (sequence, span) in self.parts() {
            let id = self.tree[sequence.lock.prefix_node].scope.adapter.as_deref().map_or(
                -1,
                |adapter| {
                    *indices.entry(adapter).or_insert_with(|| {
                        adapters.push(adapter);
                        adapters.len() as i32 - 1
                    })
                },
            );
            ids.extend(repeat_n(id, sequence.width() * span.len()));
        }
        Some((adapters, ids))
    }

    /// `[tokens]`: where each token's K and V go.
    pub fn slots(self, group: usize) -> Vec<i64> {
        let (shift, mask) = (self.tokens_per_block.ilog2(), self.tokens_per_block - 1);
        let slot = |block: BlockId, at: usize| i64::from(block) << shift | (at & mask) as i64;
        if !self.shape.is_mixed {
            let only = |(sequence, span): (&Sequence, Range<usize>)| {
                slot(sequence.tables[group][span.start >> shift], span.start)
            };
            return self.parts().map(only).collect();
        }
        let mut slots = Vec::with_capacity(self.shape.tokens);
        for (sequence, span) in self.parts() {
            if let Some(beams) = &sequence.beams {
                let column = sequence.column(self.tokens_per_block);
                let blocks =
                    (0..beams.width()).map(|beam_slot| beams.block(column, beam_slot, group));
                slots.extend(blocks.map(|block| slot(block, span.start)));
            } else {
                slots.extend(span.map(|at| slot(sequence.tables[group][at >> shift], at)));
            }
        }
        slots
    }

    /// `[rows]`: the slot that each row reads its recurrent state from, and the slot that gets its
    /// new state. At a sequence's start the first is 0, which stands for zeros. A row may write to
    /// a slot that it or another row reads. So the caller reads all states before it writes any,
    /// and writes only once the pass has succeeded.
    pub fn state_slots(self) -> Vec<[BlockId; 2]> {
        self.entries.iter().flat_map(|entry| &entry.states).copied().collect()
    }

    /// `[rows or more, blocks]`, with the reserved block as padding and behind a window.
    ///
    /// The step's rows are followed by one for each dropped beam that may still be read.
    pub fn block_table(self, group: usize) -> Matrix {
        let columns = self.shape.longest.div_ceil(self.tokens_per_block);
        let mut blocks = Vec::with_capacity(self.shape.rows * columns);
        let mut dropped = Vec::new();
        for (sequence, _) in self.parts() {
            let shared = &sequence.tables[group];
            let Some(beams) = &sequence.beams else {
                let end = blocks.len() + columns;
                blocks.extend_from_slice(shared);
                blocks.resize(end, RESERVED_BLOCK);
                continue;
            };
            for beam_slot in 0..beams.beam_slots() {
                let table = if beam_slot < beams.width() { &mut blocks } else { &mut dropped };
                let (end, own) =
                    (table.len() + columns, 0..=sequence.column(self.tokens_per_block));
                table.extend_from_slice(shared);
                table.extend(own.map(|column| beams.block(column, beam_slot, group)));
                table.resize(end, RESERVED_BLOCK);
            }
        }
        blocks.append(&mut dropped);
        Matrix { entries: blocks.into_iter().map(|block| block as i32).collect(), columns }
    }

    /// The [`DecoderState`]'s tables, in rows of the block table. `None` if there are no beams.
    pub fn indirection(self) -> Option<Indirection> {
        if !self.shape.has_beams {
            return None;
        }
        let start = |(sequence, span): (&Sequence, Range<usize>)| match sequence.beams {
            Some(_) => sequence.shared_blocks * self.tokens_per_block,
            None => span.end,
        };
        let unshared = self.parts().map(|part| part.1.end - start(part.clone()));
        let columns = unshared.max().filter(|&columns| columns > 0)?;
        let starts: Vec<i32> = self.rows().map(|row| start(row) as i32).collect();

        let own_rows = (0..starts.len() as i32).flat_map(|row| repeat_n(row, columns));
        let mut entries: Vec<i32> = own_rows.collect();
        let (mut first_row, mut first_dropped) = (0, starts.len());
        for (sequence, _) in self.parts() {
            let width = sequence.width();
            if let Some(beams) = &sequence.beams {
                let (rows, held) =
                    (entries[first_row * columns..].chunks_mut(columns), beams.beam_slots());
                for (row, beam_slots) in rows.zip(self.decoder.rows(beams.decoder_slot)) {
                    let beam_slots =
                        row.iter_mut().zip(beam_slots.iter().copied().map(usize::from));
                    // A freed beam slot holds only positions that lie behind every window.
                    for (entry, beam_slot) in beam_slots.filter(|&(_, beam_slot)| beam_slot < held)
                    {
                        let base =
                            if beam_slot < width { first_row } else { first_dropped - width };
                        *entry = (base + beam_slot) as i32;
                    }
                }
                first_dropped += held - width;
            }
            first_row += width;
        }
        let table = Matrix { entries, columns };
        Some(Indirection { table, starts })
    }

    /// Ranges of neighbouring one-token rows that begin with the same blocks, which a kernel can
    /// read once for all of them (cascade attention). Each is a first row, a number of rows, and a
    /// number of tokens.
    ///
    /// They are the ranges that save most reads. [`Cache::cascade_order`](crate::Cache::cascade_order)
    /// makes neighbours of the right rows.
    pub fn shared_prefixes(self, group: usize) -> Vec<[i32; 3]> {
        let readers = (self.parts()).map(|(sequence, span)| {
            Reader::new(sequence, span.len(), group, self.tokens_per_block)
        });
        let in_tokens = |[first, rows, blocks]: [usize; 3]| {
            [first, rows, blocks * self.tokens_per_block].map(|value| value as i32)
        };
        cascade::ranges(readers).into_iter().map(in_tokens).collect()
    }
}
