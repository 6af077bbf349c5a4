//! Committing and aborting steps. Neither allocates, so neither can run out of blocks.
//!
//! Steps that share a sequence commit oldest first and abort newest first. The model received the
//! later step's block tables before the earlier step committed, so that commit must not free any
//! block that the later step reads.

use std::mem::take;

use super::{Cache, Entry, Step, StepId, require_tokens};
use crate::beams::Beams;
use crate::decoder_state::BeamSlot;
use crate::error::require;
use crate::sequence::{Location, State};
use crate::tier::Memory;
use crate::tree::LockKind;
use crate::{BlockId, Error, MAX_WIDTH, Result, SequenceId, Token};

/// The tokens that were sampled for a step's *last rows*, which are the rows that reach their
/// sequence's last known token.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Next<'a> {
    /// No tokens are appended.
    Nothing,
    /// One token for each last row.
    Tokens(&'a [Token]),
    /// Any number of tokens, which widen, reorder or narrow beams.
    ///
    /// A sequence's `j`-th token becomes its beam `j`. A sequence that gets no token can only be
    /// closed.
    Children {
        /// The new tokens.
        tokens: &'a [Token],
        /// For each token, the last row that it continues, counted across the step.
        parents: &'a [usize],
    },
}

/// The result of a step's forward pass.
#[derive(Clone, Copy, Debug)]
pub struct Outcome<'a> {
    /// The sampled tokens.
    pub next: Next<'a>,
    /// The indices of the accepted draft tokens, which come before `next`. There is one list for
    /// each sequence, or none at all. The caller must have moved their K and V to consecutive
    /// slots.
    pub accepted: &'a [Vec<usize>],
    /// The sequences, by their index in the step, whose K, V or state are not finite. They keep
    /// running, but nothing that they compute from this step on is reused or stored.
    pub non_finite: &'a [usize],
}

/// The next tokens of one sequence, and the beam that each continues.
#[derive(Clone, Default)]
pub(super) struct BeamChildren {
    tokens: Vec<Token>,
    parents: Vec<BeamSlot>,
}

impl Cache {
    /// Declares the step's K and V written, publishes the blocks that it filled, and adds `next`.
    pub fn commit(&mut self, step: StepId, next: Next<'_>) -> Result<()> {
        self.commit_outcome(step, Outcome { next, accepted: &[], non_finite: &[] })
    }

    /// Like [`commit`](Self::commit), with accepted drafts and non-finite sequences as well.
    ///
    /// A row that followed another step is dropped if that step's commit gave it no token, or if
    /// its sequence has been closed. It still takes its place in `next`.
    pub fn commit_outcome(&mut self, step: StepId, outcome: Outcome<'_>) -> Result<()> {
        let all_children = self.checked_children(step, outcome)?;
        let Outcome { next, accepted, non_finite } = outcome;
        let mut entries = self.steps.remove(step).expect("the step was just found").entries;
        non_finite.iter().for_each(|&index| self.sequences[entries[index].id].is_tainted = true);
        let mut rows = 0..0;
        for (index, entry) in entries.iter_mut().enumerate() {
            rows = rows.end..rows.end + entry.last_rows;
            if let Next::Tokens(tokens) = next
                && self.decode_in_block(entry, tokens[rows.clone()].first())
            {
                continue;
            }
            self.free_duplicates(entry.id);
            if self.is_dropped(entry) {
                self.drop_row(entry);
                continue;
            }
            if self.accept(entry, accepted.get(index).map_or(&[], |path| path)) {
                self.mark_computed(entry);
            }
            match (next, all_children.get(index)) {
                _ if rows.is_empty() => {}
                (Next::Tokens(tokens), _) => {
                    self.append_children(entry.id, &tokens[rows.clone()], None)
                }
                (_, Some(children)) if children.tokens.is_empty() => {
                    self.sequences[entry.id].is_ending = true
                }
                (_, Some(children)) => {
                    self.append_children(entry.id, &children.tokens, Some(&children.parents))
                }
                (_, None) => {}
            }
            let reserved = &mut self.sequences[entry.id].reserved;
            *reserved = [reserved[1], None];
            self.end_use(entry.id);
        }
        Ok(())
    }

    /// Returns the error that [`commit_outcome`](Self::commit_outcome) would, and changes nothing.
    pub fn check_commit(&self, step: StepId, outcome: Outcome<'_>) -> Result<()> {
        self.checked_children(step, outcome).map(drop)
    }

    /// Undoes `prepare`. The blocks that it evicted stay evicted.
    pub fn abort(&mut self, step: StepId) -> Result<()> {
        self.abort_with(step, false)
    }

    /// Aborts a step whose recurrent states may have been written. A sequence whose old state was
    /// overwritten can then only be closed.
    pub fn abort_finished(&mut self, step: StepId) -> Result<()> {
        self.abort_with(step, true)
    }

    /// Aborts a step, if it is open, as soon as no later step follows it. With `has_written_states`
    /// it does so as [`abort_finished`](Self::abort_finished) does.
    pub fn abandon(&mut self, step: StepId, has_written_states: bool) {
        if self.abort_with(step, has_written_states) == Err(Error::OutOfOrder) {
            self.abandoned.push((step, has_written_states));
        }
    }

    fn abort_with(&mut self, step: StepId, has_written_states: bool) -> Result<()> {
        let is_followed = |entry: &Entry| {
            self.sequences[entry.id].reserved[1].is_some_and(|later| later.step != step)
        };
        if self.steps.get(step).ok_or(Error::StaleStep)?.entries.iter().any(is_followed) {
            return Err(Error::OutOfOrder);
        }
        for entry in self.steps.remove(step).expect("the step was just found").entries {
            let sequence = &mut self.sequences[entry.id];
            if has_written_states && entry.overwrites_state() {
                (sequence.is_tainted, sequence.is_ending) = (true, true);
            }
            if sequence.reserved[1].is_none() {
                self.free_duplicates(entry.id);
            }
            self.undo(&entry);
            self.leave_newest_step(entry.id);
        }
        for (earlier, has_written_states) in take(&mut self.abandoned) {
            self.abandon(earlier, has_written_states);
        }
        Ok(())
    }

    pub(super) fn leave_newest_step(&mut self, id: SequenceId) {
        let reserved = &mut self.sequences[id].reserved;
        reserved[usize::from(reserved[1].is_some())] = None;
        self.end_use(id);
    }

    /// Frees the duplicate blocks that were kept for a sequence's oldest open step, which is
    /// ending.
    fn free_duplicates(&mut self, id: SequenceId) {
        for duplicate in take(&mut self.sequences[id].duplicates) {
            self.tree.pool.give(&[duplicate.block]);
        }
    }

    /// Whether the row was reserved ahead of time for a sequence that has stopped since.
    fn is_dropped(&self, entry: &Entry) -> bool {
        let sequence = &self.sequences[entry.id];
        let is_closed = sequence.state == State::Closing && sequence.reserved[1].is_none();
        entry.follows && (is_closed || sequence.lacks_token())
    }

    /// Undoes a row that has been computed, and so may have overwritten the sequence's state.
    fn drop_row(&mut self, entry: &Entry) {
        self.undo(entry);
        let sequence = &mut self.sequences[entry.id];
        if entry.overwrites_state() {
            if sequence.is_ending || sequence.state == State::Closing {
                let states = take(&mut sequence.states);
                states.into_iter().for_each(|state| self.tree.unlock_aux(state, LockKind::Pin));
            } else {
                self.roll_back(entry.id, entry.start);
                self.update_peak();
            }
        }
        self.leave_newest_step(entry.id);
    }

    /// Frees what `prepare` took for one entry.
    pub(super) fn undo(&mut self, entry: &Entry) {
        let (sequence, tokens_per_block) =
            (&mut self.sequences[entry.id], self.config.tokens_per_block);
        let (column, mut unused) = (sequence.column(tokens_per_block), Vec::new());
        entry.new_slots(self.config.blocks).for_each(|slot| self.tree.pool.give(&[slot]));
        if let Some(beams) = &mut sequence.beams {
            entry
                .new_beam_slots
                .iter()
                .for_each(|&beam_slot| beams.remove(column, beam_slot, &mut unused));
        } else if entry.follows {
            let len = entry.start.div_ceil(tokens_per_block);
            sequence.trim(len, len, |blocks| unused.extend_from_slice(blocks));
        } else {
            let len = match sequence.lock.borrowed {
                Some(_) => sequence.shared_blocks,
                None => sequence.computed.div_ceil(tokens_per_block),
            };
            let owned = len + usize::from(entry.takes_over);
            sequence.trim(len, owned, |blocks| unused.extend_from_slice(blocks));
            if self.tree[sequence.lock.last()].memory == Memory::Host {
                sequence.location = Location::Loading; // The device's copy was taken over.
            }
        }
        self.tree.pool.give(&unused);
    }

    /// Validates a commit. If `next` has parents, returns each entry's children.
    fn checked_children(&self, step: StepId, outcome: Outcome<'_>) -> Result<Vec<BeamChildren>> {
        let Step { entries, shape } = self.steps.get(step).ok_or(Error::StaleStep)?;
        let is_early = |entry: &Entry| {
            entry.follows
                && self.sequences[entry.id].reserved[0].is_some_and(|oldest| oldest.step != step)
        };
        if entries.iter().any(is_early) {
            return Err(Error::OutOfOrder);
        }
        Self::check_accepted(entries, outcome.accepted)?;
        for &index in outcome.non_finite {
            require!(
                index < entries.len(),
                "there is no sequence {index} in a step of {}",
                entries.len()
            );
        }
        let all_children = Self::check_next(entries, shape.last_rows, outcome.next)?;
        for (entry, _) in
            entries.iter().zip(&all_children).filter(|(_, children)| children.tokens.len() > 1)
        {
            require!(entry.draft.len() == 0, "a sequence with a draft cannot widen");
            let is_followed = self.sequences[entry.id].reserved[1].is_some();
            require!(!is_followed, "a sequence cannot widen while a later step holds it");
        }
        Ok(all_children)
    }

    fn check_next(entries: &[Entry], rows: usize, next: Next<'_>) -> Result<Vec<BeamChildren>> {
        let (tokens, parents) = match next {
            Next::Nothing => return Ok(Vec::new()),
            Next::Tokens(tokens) => {
                require!(
                    tokens.len() == rows,
                    "got {} next tokens, but {rows} rows reach their sequence's last known token",
                    tokens.len()
                );
                return require_tokens(tokens).map(|()| Vec::new());
            }
            Next::Children { tokens, parents } => (tokens, parents),
        };
        require_tokens(tokens)?;
        require!(
            tokens.len() == parents.len(),
            "got {} parents for {} next tokens",
            parents.len(),
            tokens.len()
        );
        let owners: Vec<(usize, usize)> = (entries.iter().enumerate())
            .flat_map(|(index, entry)| (0..entry.last_rows).map(move |beam| (index, beam)))
            .collect();
        let mut all_children = vec![BeamChildren::default(); entries.len()];
        for (&token, &parent) in tokens.iter().zip(parents) {
            require!(
                parent < rows,
                "parent {parent} is out of range: {rows} rows reach their sequence's last known token"
            );
            let (index, beam) = owners[parent];
            all_children[index].tokens.push(token);
            all_children[index].parents.push(beam as BeamSlot);
        }
        let width = all_children.iter().fold(0, |width, children| children.tokens.len().max(width));
        require!(width <= MAX_WIDTH, "a width of {width} is above the limit of {MAX_WIDTH}");
        Ok(all_children)
    }

    /// The fast path of a commit, for a decode inside a block that the sequence owns. Nothing is
    /// published there and no lock changes. Returns whether the entry qualified.
    fn decode_in_block(&mut self, entry: &Entry, next: Option<&Token>) -> bool {
        let (sequence, layout) = (&mut self.sequences[entry.id], &self.tree.layout);
        let end = sequence.computed + 1;
        let is_plain = layout.windows.is_empty()
            && !layout.has_state
            && entry.draft.len() == 0
            && sequence.state == State::Busy
            && sequence.beams.is_none()
            && sequence.duplicates.is_empty()
            && sequence.lock.borrowed.is_none()
            && end == sequence.tokens.len()
            && end < (sequence.shared_blocks + 1) * self.config.tokens_per_block;
        let Some(&token) = next.filter(|_| is_plain) else { return false };
        sequence.tokens.push(token);
        (sequence.computed, sequence.reserved) = (end, [sequence.reserved[1], None]);
        if sequence.reserved[0].is_none() {
            sequence.state = State::Idle;
        }
        true
    }

    /// Marks an entry's tokens as computed, publishes full blocks, and then slides the windows.
    fn mark_computed(&mut self, entry: &Entry) {
        let sequence = &mut self.sequences[entry.id];
        let (start, shared_blocks) = (sequence.computed, sequence.shared_blocks);
        sequence.computed += entry.count;
        let (borrowed, end) = (sequence.lock.borrowed.take(), sequence.computed);
        if let Some(node) = borrowed {
            if entry.takes_over {
                self.tree.detach_blocks(node);
            }
            self.tree.unlock(node, LockKind::Pin);
        }
        let is_ordinary = sequence.beams.is_none();
        if !is_ordinary {
            self.slide_beams(entry.id, start);
        } else if end >= (shared_blocks + 1) * self.config.tokens_per_block {
            let is_followed = self.sequences[entry.id].reserved[1].is_some();
            self.tree.pool.deferred_frees = is_followed.then(Vec::new);
            self.publish(entry.id);
            self.sequences[entry.id].duplicates =
                self.tree.pool.deferred_frees.take().unwrap_or_default();
        }
        let has_slid = self.tree.layout.windows.iter().any(|kind| kind.gap(start) != kind.gap(end));
        if has_slid || borrowed.is_some() || self.sequences[entry.id].shared_blocks > shared_blocks
        {
            self.update_locks(entry.id);
        }
        if self.tree.layout.has_state {
            let slots = entry.states.iter().map(|[_, new]| new + self.config.blocks as BlockId);
            self.replace_states(entry.id, &slots.collect::<Vec<_>>());
            if is_ordinary {
                self.keep_snapshot(entry.id, start);
            }
        }
        self.count_hit(entry.id, entry.supplied);
        if !self.sequences[entry.id].duplicates.is_empty() {
            self.update_peak();
        }
    }

    /// Inserts into the tree the whole computed blocks that an ordinary sequence still owns.
    pub(super) fn publish(&mut self, id: SequenceId) {
        let (sequence, full) = (&mut self.sequences[id], self.tree.layout.full);
        let blocks = sequence.shared_blocks..sequence.computed / self.config.tokens_per_block;
        if !blocks.is_empty() {
            let (prefix_node, end) =
                (sequence.lock.prefix_node, blocks.end * self.config.tokens_per_block);
            let prefix_node = self.tree.publish(prefix_node, sequence.block_source(end, full));
            (sequence.lock.prefix_node, sequence.shared_blocks) = (prefix_node, blocks.end);
            self.attach_window_blocks(id, prefix_node, blocks);
        }
    }

    /// Frees the beams' blocks that have left their sliding window since the position `start`.
    fn slide_beams(&mut self, id: SequenceId, start: usize) {
        let (sequence, mut behind) = (&mut self.sequences[id], Vec::new());
        let beams = sequence.beams.as_mut().expect("the sequence has widened");
        for kind in &self.tree.layout.windows {
            let first = kind.gap(start).end.max(sequence.shared_blocks);
            for index in first..kind.gap(sequence.computed).end {
                beams.slide(index - sequence.shared_blocks, kind.groups.clone(), &mut behind);
            }
        }
        self.tree.pool.give(&behind);
    }

    /// Appends one token to each next beam. Without `parents`, token `b` continues beam `b`.
    fn append_children(&mut self, id: SequenceId, tokens: &[Token], parents: Option<&[BeamSlot]>) {
        let tokens_per_block = self.config.tokens_per_block;
        let sequence = &mut self.sequences[id];
        if let (None, &[token]) = (&sequence.beams, tokens) {
            return sequence.tokens.push(token);
        }
        if sequence.beams.is_none() {
            let mut partial = Vec::new();
            sequence.trim(sequence.shared_blocks, 0, |own| partial.extend_from_slice(own));
            let slot = self.decoder.take_slot(sequence.computed % tokens_per_block);
            sequence.beams = Some(Box::new(Beams::new(slot, sequence.tables.len(), partial)));
        }
        let beams = sequence.beams.as_mut().expect("the sequence has widened");
        let parents =
            parents.map_or_else(|| (0..tokens.len() as BeamSlot).collect(), <[_]>::to_vec);
        if self.tree.layout.has_state {
            let states =
                parents.iter().map(|&parent| sequence.states[usize::from(parent)]).collect();
            let old = std::mem::replace(&mut sequence.states, states);
            sequence.states.iter().for_each(|&state| self.tree.lock_aux(state, LockKind::Pin));
            old.into_iter().for_each(|state| self.tree.unlock_aux(state, LockKind::Pin));
        }
        beams.advance(&mut self.decoder, tokens, &parents);
        self.tree.pool.give(&beams.sweep(&self.decoder, tokens_per_block));
    }
}
