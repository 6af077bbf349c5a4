//! Preparing a step, which allocates blocks for all of its sequences or for none.
//!
//! A sequence's blocks on the host are loaded as a part of the same reservation.
//!
//! A step may *follow* one that is still open, so that a scheduler can run ahead of the model. It
//! then begins where the open step ends, with the next chunk of the prompt or with the token that
//! the open step has yet to sample.

use std::iter::repeat_n;

use std::ops::Range;

use super::{Cache, StepId};
use crate::error::require;
use crate::metadata::Shape;
use crate::pool::take_front;
use crate::retention::Claims;
use crate::sequence::{Location, Reserved, State};
use crate::tier::Memory::Device;
use crate::tier::Space::{Blocks, States};
use crate::tree::Tree;
use crate::{BlockId, Draft, Error, RESERVED_BLOCK, Result, Sequence, SequenceId, Transfer};

/// What a step is to do for one sequence.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepPart {
    /// The sequence.
    pub id: SequenceId,
    /// How many of its uncomputed tokens get their K and V in the step, or `None` for all.
    pub count: Option<usize>,
    /// How many of those tokens, from the first on, a connector supplies the K and V of. The
    /// metadata leaves them out, and a commit counts them as a hit. The connector also supplies the
    /// recurrent state after them: the old state slot has the state before them.
    pub supplied: usize,
    /// Draft tokens after the last known token. If there are any, the step must reach that token.
    pub draft: Draft,
    /// Whether the sequence may be in one open step, as a single row without a draft.
    pub may_follow: bool,
}

impl StepPart {
    /// All the uncomputed tokens of a sequence.
    pub fn new(id: SequenceId) -> Self {
        Self { id, count: None, supplied: 0, draft: Draft::default(), may_follow: false }
    }
}

/// An open step.
#[derive(Debug, Default)]
pub(crate) struct Step {
    pub entries: Vec<Entry>,
    pub shape: Shape,
}

/// One sequence's entry in an open step.
#[derive(Debug)]
pub(crate) struct Entry {
    pub id: SequenceId,
    /// The position of its first token.
    pub start: usize,
    /// Whether an earlier step held the sequence when this one began.
    pub follows: bool,
    /// Whether the sequence holds all that the step needs, as a decode inside a block does.
    pub has_room: bool,
    /// How many of its rows reach the sequence's last known token: all or none.
    pub last_rows: usize,
    /// The tokens that get their K and V, in each beam.
    pub count: usize,
    pub supplied: usize,
    pub draft: Draft,
    /// Whether the sequence takes over its borrowed block and writes to it, instead of to a copy.
    pub takes_over: bool,
    /// The beams that were given a block for this step.
    pub new_beam_slots: Vec<usize>,
    /// For each row, the slot of its old recurrent state and the slot of its new one.
    pub states: Vec<[BlockId; 2]>,
}

/// A step that has begun.
#[derive(Debug)]
#[non_exhaustive]
pub struct Prepared {
    /// The step, which the caller must commit or abort.
    pub step: StepId,
    /// Source and destination of the blocks to copy, before the step writes anything.
    pub copies: Vec<[BlockId; 2]>,
    /// The copies between the device and the host. See [`Cache::awaited_by_step`] for when the
    /// block copies and the step may begin.
    pub transfers: Vec<Transfer>,
}

impl Cache {
    /// Reserves room for the next `counts[i]` uncomputed tokens of each sequence, or for all.
    pub fn prepare(&mut self, ids: &[SequenceId], counts: Option<&[usize]>) -> Result<Prepared> {
        let (sequences, given) = (ids.len(), counts.map_or(ids.len(), <[_]>::len));
        require!(given == sequences, "got {given} counts for {sequences} sequences");
        let part = |(index, &id)| StepPart {
            count: counts.map(|counts| counts[index]),
            ..StepPart::new(id)
        };
        self.prepare_parts(&ids.iter().enumerate().map(part).collect::<Vec<_>>())
    }

    /// Like [`prepare`](Self::prepare), with drafts, supplied tokens and overlap as well.
    pub fn prepare_parts(&mut self, parts: &[StepPart]) -> Result<Prepared> {
        require!(!parts.is_empty(), "a step needs at least one sequence");
        let step = self.steps.insert(Step::default());
        let Step { mut entries, shape } = self.mark_busy(step, parts)?;
        let with_room = entries.iter().take_while(|entry| entry.has_room).count();
        let lacking = &mut entries[with_room..];
        let (needed, load_plan) = self.demand(lacking, 0);
        self.require_room(needed).inspect_err(|_| self.unmark_busy(step, parts))?;

        // Loads come first, so that the host blocks which they free can take what the step evicts.
        let mut transfers = Vec::from_iter(self.load_to_device(&load_plan));
        let blocks = self.tree.allocate(needed[Blocks] - load_plan.total()[Blocks]);
        self.tree.make_room(States, Device, needed[States] - load_plan.total()[States]);
        let (mut blocks, mut copies) = (blocks.as_slice(), Vec::new());
        for entry in lacking.iter_mut().filter(|entry| !entry.has_room) {
            if self.tree.layout.has_state {
                self.allocate_states(entry);
            }
            let sequence = &self.sequences[entry.id];
            if sequence.beams.is_some() {
                self.allocate_beam_blocks(entry, &mut blocks, &mut copies);
            } else if !sequence.has_room(entry.end(), self.config.tokens_per_block) {
                self.allocate_slots(entry, &mut blocks, &mut copies);
            }
        }
        let new_owners = lacking.iter_mut().filter(|entry| entry.takes_over);
        new_owners.for_each(|new_owner| self.take_over_block(new_owner));
        self.update_peak();
        self.steps[step] = Step { entries, shape };
        transfers.extend(self.tree.pool.transfers.take());
        Ok(Prepared { step, copies, transfers })
    }

    /// Checks the parts, and marks all their sequences busy, or none.
    fn mark_busy(&mut self, step: StepId, parts: &[StepPart]) -> Result<Step> {
        let (mut new, mut sampler) = (Step::default(), None);
        new.entries.reserve_exact(parts.len());
        for (index, part) in parts.iter().enumerate() {
            // The constant arguments leave this call little to do.
            if self.is_plain_decode(part) {
                self.add_entry(step, &mut new, part.id, Some(1), 0, &Draft::default());
                continue;
            }
            if let Err(error) = self.check_part(step, index, part, &mut sampler) {
                self.unmark_busy(step, &parts[..index]);
                return Err(error);
            }
            self.add_entry(step, &mut new, part.id, part.count, part.supplied, &part.draft);
        }
        Ok(new)
    }

    /// Adds a part that has been checked to a new step, and marks its sequence busy.
    #[inline(always)]
    fn add_entry(
        &mut self,
        step: StepId,
        new: &mut Step,
        id: SequenceId,
        count: Option<usize>,
        supplied: usize,
        draft: &Draft,
    ) {
        let sequence = &mut self.sequences[id];
        let count = count.unwrap_or_else(|| sequence.next_tokens());
        // Told that `push` cannot grow, the compiler builds the entry in place instead of copying it.
        assert!(new.entries.len() < new.entries.capacity(), "there is room for each part");
        new.entries.push(Entry::new(id, sequence, &self.tree, count, supplied, draft.clone()));
        let entry = &new.entries[new.entries.len() - 1];
        let (end, last_row) = (entry.start + count, new.shape.last_rows as u32);
        let can_be_followed = sequence.beams.is_none() && draft.len() == 0 && supplied < count;
        new.shape.add(entry, sequence);
        sequence.reserved[usize::from(entry.follows)] =
            Some(Reserved { step, end, last_row, state_slot: 0, can_be_followed });
        sequence.state = State::Busy;
    }

    /// Whether a part computes the one uncomputed token of an idle sequence that surely fits. Most
    /// parts do, and `check_part` would find nothing wrong with them.
    fn is_plain_decode(&self, part: &StepPart) -> bool {
        let is_plain = |sequence: &Sequence| {
            sequence.state == State::Idle
                && sequence.tokens.len() == sequence.computed + 1
                && self.surely_fits(sequence)
        };
        matches!(part, StepPart { count: None | Some(1), supplied: 0, .. })
            && part.draft.len() == 0
            && self.sequences.get(part.id).is_some_and(is_plain)
    }

    /// Undoes `mark_busy`.
    fn unmark_busy(&mut self, step: StepId, parts: &[StepPart]) {
        self.steps.remove(step);
        parts.iter().for_each(|part| self.leave_newest_step(part.id));
    }

    /// Validates one part. `sampler` is the open step that samples the unknown tokens of the
    /// earlier parts.
    #[inline(never)]
    fn check_part(
        &self,
        step: StepId,
        index: usize,
        part: &StepPart,
        sampler: &mut Option<StepId>,
    ) -> Result<()> {
        let &StepPart { id, count, supplied, ref draft, may_follow } = part;
        let sequence = self.sequence(id)?;
        let earlier = sequence.newest_step();
        require!(
            earlier.is_none_or(|open| open.step != step),
            "sequence {index} is in the step twice"
        );
        sequence.require_usable(may_follow)?;
        if let Some(earlier) = earlier {
            let has_future = !sequence.lacks_token() && !sequence.is_ending;
            if sequence.reserved[1].is_some() || !earlier.can_be_followed || !has_future {
                return Err(Error::Busy);
            }
            require!(
                supplied == 0 && draft.len() == 0,
                "sequence {index} is in an open step, so it takes no draft and no supplied tokens"
            );
            require!(
                earlier.end < sequence.tokens.len()
                    || *sampler.get_or_insert(earlier.step) == earlier.step,
                "the unknown tokens of a step must all come from one open step"
            );
        }
        let pending = sequence.next_tokens();
        require!(pending > 0, "sequence {index} has no uncomputed token: append one first");
        let count = count.unwrap_or(pending);
        require!(
            (1..=pending).contains(&count),
            "the count of sequence {index} is {count}, but must be 1 to {pending}, its number of \
             uncomputed tokens"
        );
        if supplied > 0 {
            require!(
                supplied <= count.min(pending - 1),
                "sequence {index} cannot be supplied with {supplied} of {count} tokens: its last \
                 known token must be computed"
            );
        }
        if draft.len() > 0 {
            require!(sequence.beams.is_none(), "sequence {index} has beams, which take no draft");
            require!(
                count == pending,
                "sequence {index} has a draft, but its count stops short of its end"
            );
            require!(
                draft.is_chain() || !self.tree.layout.has_state,
                "sequence {index} has a tree, but with recurrent layers a draft is a chain"
            );
        }
        self.require_fit(sequence)
    }

    /// Takes a borrowed block out of the tree, so that its new owner can write to it.
    ///
    /// A public node with a swap lock has no child on the device by now, because the step has
    /// evicted all else that could leave the device.
    fn take_over_block(&mut self, new_owner: &mut Entry) {
        let node = self.sequences[new_owner.id].lock.last();
        if self.tree[node].swap_locks == 0 {
            self.tree.unpublish(node);
        } else {
            // The node continues as its host copy, so the sequence owns the device block at once.
            self.tree.detach_device_blocks(node);
            new_owner.takes_over = false;
        }
    }

    /// Extends an ordinary sequence's tables from the front of `blocks`.
    fn allocate_slots(
        &mut self,
        entry: &Entry,
        blocks: &mut &[BlockId],
        copies: &mut Vec<[BlockId; 2]>,
    ) {
        let (layout, sequence) = (&self.tree.layout, &self.sequences[entry.id]);
        let len = entry.end().div_ceil(self.config.tokens_per_block);
        let first = sequence.tables[0].len();
        // If the sequence is in an earlier step, that one has copied the borrowed block.
        let borrowed = sequence.lock.borrowed.filter(|_| !entry.follows);
        let sources =
            Vec::from_iter(borrowed.into_iter().flat_map(|node| self.tree.group_blocks(node)));
        let mut gaps = Vec::new();
        if entry.supplied > 0 {
            gaps.resize(layout.full, 0..0);
            for kind in &layout.windows {
                gaps.resize(kind.groups.end, self.skipped(sequence, kind, entry.supplied));
            }
        }
        let sequence = &mut self.sequences[entry.id];
        for (group, table) in sequence.tables.iter_mut().enumerate() {
            match sources.get(group) {
                Some(&source) if entry.takes_over => table.push(source),
                Some(&source) => copies.push([source, blocks[0]]),
                None => {}
            }
            if let Some(gap) = gaps.get(group).filter(|gap| !gap.is_empty()) {
                table.extend_from_slice(take_front(blocks, gap.start - table.len()));
                table.extend(repeat_n(RESERVED_BLOCK, gap.len()));
            }
            table.extend_from_slice(take_front(blocks, len - table.len()));
            let start = first * self.config.tokens_per_block;
            for (priority, span) in sequence.retention_map.priorities(start) {
                let [from, to] =
                    [span.start, span.end].map(|position| position / self.config.tokens_per_block);
                self.tree.pool.set_priority(&table[from.min(len)..to.min(len)], priority);
            }
        }
    }

    /// Gives each row a slot for its new recurrent state. The caller has made room for them.
    fn allocate_states(&mut self, entry: &mut Entry) {
        let (sequence, last_block) = (&self.sequences[entry.id], self.config.blocks as BlockId);
        for (row, own) in self.own_slots(sequence, entry).into_iter().enumerate() {
            let old = match sequence.reserved[0] {
                Some(earlier) if entry.follows => Some(earlier.state_slot + last_block),
                _ => sequence.states.get(row).map(|&state| self.tree.aux_blocks[state].blocks[0]),
            };
            let new = own.unwrap_or_else(|| self.tree.pool.take(States, Device, 1)[0]);
            entry.states.push([old.unwrap_or(last_block), new].map(|slot| slot - last_block));
        }
        let reserved = &mut self.sequences[entry.id].reserved[usize::from(entry.follows)];
        reserved.as_mut().expect("the sequence is in the step").state_slot = entry.states[0][1];
    }

    /// Gives each beam a block to write to, from the front of `blocks`.
    fn allocate_beam_blocks(
        &mut self,
        entry: &mut Entry,
        blocks: &mut &[BlockId],
        copies: &mut Vec<[BlockId; 2]>,
    ) {
        let sequence = &mut self.sequences[entry.id];
        let column = sequence.column(self.config.tokens_per_block);
        let inside_block = !sequence.computed.is_multiple_of(self.config.tokens_per_block);
        let claim = sequence.retention_map.span(sequence.computed).0;
        let beams = sequence.beams.as_mut().expect("the sequence has widened");
        entry.new_beam_slots = beams.missing_beam_slots(column).collect();
        for &beam_slot in &entry.new_beam_slots {
            let cell = take_front(blocks, self.config.groups.len());
            beams.put(column, beam_slot, cell);
            self.tree.pool.set_priority(cell, Claims::held(claim).priority());
            if beams.depth() == 1 && inside_block {
                let copy = |(group, &block)| [beams.block(0, 0, group), block];
                copies.extend(cell.iter().enumerate().map(copy));
            }
        }
    }
}

impl Entry {
    /// The next `count` tokens of a sequence, after those in its open steps.
    #[inline(always)]
    pub fn new(
        id: SequenceId,
        sequence: &Sequence,
        tree: &Tree,
        count: usize,
        supplied: usize,
        draft: Draft,
    ) -> Self {
        let (start, follows) = (sequence.next_position(), sequence.reserved[0].is_some());
        let last_rows = if start + count >= sequence.known_tokens() { sequence.width() } else { 0 };
        let has_room = sequence.has_room(start + count + draft.len(), tree.tokens_per_block)
            && sequence.location == Location::Device
            && sequence.lock.borrowed.is_none()
            && !tree.layout.has_state;
        let (new_beam_slots, states) = Default::default();
        Self {
            id,
            start,
            follows,
            has_room,
            last_rows,
            count,
            supplied,
            draft,
            takes_over: false,
            new_beam_slots,
            states,
        }
    }

    /// The position after the last slot that the entry fills, including its draft.
    pub fn end(&self) -> usize {
        self.start + self.count + self.draft.len()
    }

    /// The slots that the model fills, including its draft's.
    pub fn span(&self) -> Range<usize> {
        self.start + self.supplied..self.end()
    }

    /// Whether a new recurrent state goes to the slot of the old one.
    pub fn overwrites_state(&self) -> bool {
        self.states.iter().any(|[old, new]| old == new)
    }

    /// The state slots that were allocated for this step. Their ids follow the pool's `blocks`.
    pub fn new_slots(&self, blocks: usize) -> impl Iterator<Item = BlockId> {
        let taken = self.states.iter().filter(|[old, new]| old != new);
        taken.map(move |[_, new]| new + blocks as BlockId)
    }
}
