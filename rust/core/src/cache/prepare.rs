//! The start of a step: reserving room for all of it, or for none.
//!
//! A sequence that borrows a block gets a copy to write to. But where all the holders of a block
//! are in the step, one of them, its *heir*, can write to the block itself. That is always done for
//! the partial block of forks, which nobody else can use. A cached block is given up only if the
//! step fits no other way, and that is what lets a prompt fill the pool to the last slot.

use std::cmp::Reverse;

use super::{Cache, StepId};
use crate::error::require;
use crate::retention::Claims;
use crate::sequence::State;
use crate::tree::NodeId;
use crate::{BlockId, Error, Result, Sequence, SequenceId};

/// One sequence's part in a step.
#[derive(Debug)]
pub(crate) struct Entry {
    pub id: SequenceId,
    /// The tokens to compute, in each beam.
    pub count: usize,
    /// Whether it writes to the block that it borrows.
    pub inherits: bool,
    /// The beams that were given a block for this step.
    pub new_lanes: Vec<usize>,
}

/// A step that has begun.
#[derive(Debug)]
#[non_exhaustive]
pub struct Prepared {
    /// To be committed or aborted.
    pub step: StepId,
    /// Source and destination of the blocks to copy, before the step writes anything.
    pub copies: Vec<[BlockId; 2]>,
}

impl Cache {
    /// Reserves room for the next `counts[i]` uncomputed tokens of each sequence, or for all.
    pub fn prepare(&mut self, ids: &[SequenceId], counts: Option<&[usize]>) -> Result<Prepared> {
        require!(!ids.is_empty(), "a step needs at least one sequence");
        let (sequences, given) = (ids.len(), counts.map_or(ids.len(), <[_]>::len));
        require!(given == sequences, "got {given} counts for {sequences} sequences");
        let mut entries = Vec::with_capacity(ids.len());
        let needed_blocks = (self.enlist(ids, counts, &mut entries))
            .and_then(|()| self.require_room(&mut entries))
            .inspect_err(|_| {
                for entry in &entries {
                    self.sequences[entry.id].state = State::Idle;
                }
            })?;

        let blocks = self.tree.allocate(needed_blocks);
        let (mut blocks, mut copies) = (blocks.as_slice(), Vec::new());
        for entry in &mut entries {
            if self.sequences[entry.id].beams.is_some() {
                self.furnish_beams(entry, &mut blocks, &mut copies);
            } else {
                self.furnish(entry, &mut blocks, &mut copies);
            }
        }
        self.note_peak();
        let step = self.steps.insert(entries);
        Ok(Prepared { step, copies })
    }

    /// The blocks that would remain available if the sequences computed all their known tokens in
    /// one step. It is negative if they do not fit.
    pub fn headroom(&self, ids: &[SequenceId]) -> Result<isize> {
        let entry = |&id| {
            let sequence = self.sequence(id)?;
            sequence.require_idle()?;
            Ok(Entry::new(id, sequence.pending_tokens()))
        };
        let mut entries = ids.iter().map(entry).collect::<Result<Vec<_>>>()?;
        Ok(self.tree.available_blocks() as isize - self.demand(&mut entries) as isize)
    }

    /// Checks each sequence, and marks it busy as it joins `entries`.
    fn enlist(
        &mut self,
        ids: &[SequenceId],
        counts: Option<&[usize]>,
        entries: &mut Vec<Entry>,
    ) -> Result<()> {
        for (index, &id) in ids.iter().enumerate() {
            let sequence = self.sequence(id)?;
            if let Err(error) = sequence.require_idle() {
                require!(!ids[..index].contains(&id), "sequence {index} is in the step twice");
                return Err(error);
            }
            let pending = sequence.pending_tokens();
            require!(pending > 0, "sequence {index} has no uncomputed token: append one first");
            let count = counts.map_or(pending, |counts| counts[index]);
            require!(
                (1..=pending).contains(&count),
                "the count of sequence {index} is {count}, but must be 1 to {pending}, its \
                 number of uncomputed tokens"
            );
            self.require_fit(sequence)?;
            self.sequences[id].state = State::Busy;
            entries.push(Entry::new(id, count));
        }
        Ok(())
    }

    /// Refuses a sequence whose last known token could never be computed, however small the step.
    fn require_fit(&self, sequence: &Sequence) -> Result<()> {
        let (tokens_per_block, groups) = (self.config.tokens_per_block, &self.config.groups);
        let tokens = sequence.known_tokens();
        let needed_blocks = match &sequence.beams {
            Some(beams) => {
                let held = sequence.shared_blocks * groups.len() + beams.held_blocks();
                held + sequence.missing_blocks(1, tokens_per_block)
            }
            None => (groups.iter())
                .map(|kind| kind.needed_blocks(tokens - 1, tokens_per_block).len())
                .sum(),
        };
        if needed_blocks <= self.config.blocks {
            return Ok(());
        }
        Err(Error::TooLarge {
            tokens,
            width: sequence.width(),
            needed_blocks,
            total_blocks: self.config.blocks,
            total_tokens: self.config.blocks / groups.len() * tokens_per_block,
        })
    }

    /// Returns the step's demand, if so many blocks are available.
    fn require_room(&self, entries: &mut [Entry]) -> Result<usize> {
        let (needed_blocks, available_blocks) =
            (self.demand(entries), self.tree.available_blocks());
        if needed_blocks <= available_blocks {
            return Ok(needed_blocks);
        }
        Err(Error::Full { needed_blocks, available_blocks, total_blocks: self.config.blocks })
    }

    /// Chooses the heirs, and counts the blocks that are left to allocate.
    fn demand(&self, entries: &mut [Entry]) -> usize {
        let mut blocks = 0;
        let mut borrowers: Vec<(bool, NodeId, Reverse<usize>, usize)> = Vec::new();
        for (index, entry) in entries.iter().enumerate().filter(|(_, entry)| entry.count > 0) {
            let sequence = &self.sequences[entry.id];
            blocks += sequence.missing_blocks(entry.count, self.config.tokens_per_block);
            if let Some(node) = sequence.hold.borrowed {
                borrowers.push((self.tree[node].public, node, Reverse(sequence.computed), index));
            }
        }
        // The heir is the one that has computed most of the block: it overwrites nothing that the
        // others would go back to if the step were aborted.
        borrowers.sort_unstable();
        for holders in borrowers.chunk_by(|left, right| left.1 == right.1) {
            let (public, node, _, heir) = holders[0];
            let wanted = !public || blocks > self.tree.available_blocks();
            if wanted && self.tree[node].pins as usize == holders.len() {
                entries[heir].inherits = true;
                blocks -= self.config.groups.len();
            }
        }
        blocks
    }

    /// Extends an ordinary sequence's tables from the front of `blocks`.
    fn furnish(&mut self, entry: &Entry, blocks: &mut &[BlockId], copies: &mut Vec<[BlockId; 2]>) {
        let sequence = &mut self.sequences[entry.id];
        let len = (sequence.computed + entry.count).div_ceil(self.config.tokens_per_block);
        let (borrowed, first) = (sequence.hold.borrowed, sequence.tables[0].len());
        for (group, table) in sequence.tables.iter_mut().enumerate() {
            match borrowed.map(|node| self.tree[node].groups[group].blocks[0]) {
                Some(source) if entry.inherits => table.push(source),
                Some(source) => copies.push([source, blocks[0]]),
                None => {}
            }
            table.extend_from_slice(take_front(blocks, len - table.len()));
            let start = first * self.config.tokens_per_block;
            for (priority, span) in sequence.schedule.priorities(start) {
                let [from, to] = [span.start, span.end].map(|it| it / self.config.tokens_per_block);
                self.tree.pool.label(&table[from.min(len)..to.min(len)], priority);
            }
        }
        if let Some(node) = borrowed.filter(|_| entry.inherits) {
            // If it was cached, all else that could go has been evicted, so it is a leaf by now.
            self.tree.withdraw(node);
        }
    }

    /// Gives each beam a block to write to, from the front of `blocks`.
    fn furnish_beams(
        &mut self,
        entry: &mut Entry,
        blocks: &mut &[BlockId],
        copies: &mut Vec<[BlockId; 2]>,
    ) {
        let sequence = &mut self.sequences[entry.id];
        let column = sequence.column(self.config.tokens_per_block);
        let inside_block = !sequence.computed.is_multiple_of(self.config.tokens_per_block);
        let claim = sequence.schedule.span(sequence.computed).0;
        let beams = sequence.beams.as_mut().expect("the sequence has widened");
        entry.new_lanes = beams.missing_lanes(column).collect();
        for &lane in &entry.new_lanes {
            let cell = take_front(blocks, self.config.groups.len());
            beams.put(column, lane, cell);
            self.tree.pool.label(cell, Claims::held(claim).priority());
            if beams.depth() == 1 && inside_block {
                let copy = |(group, &block)| [beams.block(0, 0, group), block];
                copies.extend(cell.iter().enumerate().map(copy));
            }
        }
    }
}

impl Entry {
    fn new(id: SequenceId, count: usize) -> Self {
        Self { id, count, inherits: false, new_lanes: Vec::new() }
    }
}

fn take_front<'a>(blocks: &mut &'a [BlockId], count: usize) -> &'a [BlockId] {
    blocks.split_off(..count).expect("the demand was counted")
}
