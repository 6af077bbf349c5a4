//! Counting the blocks and state slots that sequences need.
//!
//! A sequence that borrows a partial block normally writes to a copy of it. But if all the holders
//! of the block are in the step, one of them can *take it over* and write to the block itself. That
//! is always done for the partial block of forks, which nobody else can use. A cached block is
//! taken over only if the step fits no other way, which lets a prompt fill the pool to the last
//! slot.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;

use super::swap::LoadPlan;
use super::{Cache, Entry, StepPart};
use crate::aux_blocks::AuxId;
use crate::layers::WindowKind;
use crate::tier::Amount;
use crate::tier::Memory::Device;
use crate::tier::Space::{Blocks, States};
use crate::tree::NodeId;
use crate::{BlockId, Draft, Error, RESERVED_BLOCK, Result, Sequence};

impl Cache {
    /// The blocks that would remain available if the parts were computed in one step. It is
    /// negative if their blocks or their states do not fit.
    ///
    /// A part that may follow counts what its sequence needs after its open steps.
    pub fn headroom(&self, parts: &[StepPart]) -> Result<isize> {
        Ok(self.left_after(self.demand(&mut self.entries(parts)?, 0).0))
    }

    /// Like [`headroom`](Self::headroom), if the parts may be computed in chunks. That takes fewer
    /// blocks when there are sliding windows.
    pub fn chunked_headroom(&self, parts: &[StepPart]) -> Result<isize> {
        let mut entries = self.entries(parts)?;
        let at_once = self.left_after(self.demand(&mut entries, 0).0);
        if entries.iter().all(|entry| entry.count <= 1) {
            return Ok(at_once);
        }
        let mut later = 0;
        for entry in entries.iter_mut().filter(|entry| entry.count > 1) {
            entry.count = 1;
            later += self.blocks_after_next(&self.sequences[entry.id]);
        }
        Ok(at_once.max(self.left_after(self.demand(&mut entries, later).0)))
    }

    /// Lowers the parts' counts, the last first, until the step fits, and ends each at its
    /// [`next_snapshot`](Self::next_snapshot). `None` if not even one computed token of each fits.
    pub fn fit(&self, parts: &[StepPart]) -> Result<Option<Vec<usize>>> {
        let mut entries = self.entries(parts)?;
        let wanted: Vec<_> = entries.iter().map(|entry| entry.count).collect();
        entries.iter_mut().for_each(|entry| entry.count = entry.count.min(entry.supplied + 1));
        let Ok(mut spare) = usize::try_from(self.left_after(self.demand(&mut entries, 0).0)) else {
            return Ok(None);
        };
        let (tokens_per_block, groups) = (self.config.tokens_per_block, self.tree.layout.groups);
        let mut counts = Vec::with_capacity(parts.len());
        for (entry, wanted) in entries.iter().zip(wanted) {
            let sequence = &self.sequences[entry.id];
            let computed = entry.start;
            let least = (computed + entry.count).div_ceil(tokens_per_block);
            let end = (computed + wanted).min((least + spare / groups) * tokens_per_block);
            let end =
                end.min(self.snapshot_after(sequence, computed + entry.supplied).unwrap_or(end));
            spare -= (end.div_ceil(tokens_per_block) - least) * groups;
            counts.push(end - computed);
        }
        Ok(Some(counts))
    }

    /// Refuses a sequence whose last known token could never be computed, however small the steps.
    #[inline]
    pub(super) fn require_fit(&self, sequence: &Sequence) -> Result<()> {
        if self.surely_fits(sequence) { Ok(()) } else { self.require_exact_fit(sequence) }
    }

    /// Most sequences fit with a block to spare even if no window slides, which is quick to check.
    pub(super) fn surely_fits(&self, sequence: &Sequence) -> bool {
        let most_slots =
            (sequence.tokens.len() + self.config.tokens_per_block) * self.tree.layout.groups;
        sequence.beams.is_none() && most_slots <= self.config.blocks * self.config.tokens_per_block
    }

    fn require_exact_fit(&self, sequence: &Sequence) -> Result<()> {
        let (layout, tokens_per_block) = (&self.tree.layout, self.config.tokens_per_block);
        let (width, total_slots) = (sequence.width(), self.config.state_slots);
        if layout.has_state && width >= total_slots {
            return Err(Error::TooWide { width, needed_slots: width + 1, total_slots });
        }
        let needed_blocks = match &sequence.beams {
            Some(beams) => {
                let aux_blocks =
                    sequence.aux_blocks.iter().map(|&aux| self.tree.aux_blocks[aux].blocks.len());
                let held = sequence.shared_blocks * layout.full + aux_blocks.sum::<usize>();
                held + beams.held_blocks() + self.missing_blocks(sequence, sequence.computed + 1, 0)
            }
            None => layout.blocks_at(self.peak_position(sequence), tokens_per_block),
        };
        let total_blocks = self.config.blocks;
        if needed_blocks <= total_blocks {
            return Ok(());
        }
        let fits = |blocks: &usize| {
            layout.blocks_at(blocks * tokens_per_block, tokens_per_block) <= total_blocks
        };
        let (mut low, mut high) = (0, total_blocks);
        while low < high {
            let middle = low.midpoint(high);
            (low, high) = if fits(&middle) { (middle + 1, high) } else { (low, middle) };
        }
        let (tokens, total_tokens) = (sequence.known_tokens(), low * tokens_per_block);
        Err(Error::TooLarge { tokens, width, needed_blocks, total_blocks, total_tokens })
    }

    pub(super) fn require_room(&self, needed: Amount) -> Result<()> {
        let [available_blocks, available_slots] =
            [Blocks, States].map(|space| self.tree.available(space, Device));
        let (needed_blocks, total_blocks) = (needed[Blocks], self.config.blocks);
        let (needed_slots, total_slots) = (needed[States], self.config.state_slots);
        if self.is_asleep {
            Err(Error::Asleep)
        } else if needed_blocks > available_blocks {
            Err(Error::Full { needed_blocks, available_blocks, total_blocks })
        } else if needed_slots > available_slots {
            Err(Error::SlotsFull { needed_slots, available_slots, total_slots, on_host: false })
        } else {
            Ok(())
        }
    }

    /// Counts the available blocks and slots that a step uses up, including its loads and `later`
    /// blocks that are set aside. It also chooses the entries that take over their borrowed block.
    pub(super) fn demand(&self, entries: &mut [Entry], later: usize) -> (Amount, LoadPlan) {
        let lacking = || entries.iter().enumerate().filter(|(_, entry)| !entry.has_room);
        let load_plan = self.plan_load(lacking().map(|(_, entry)| entry.id));
        let mut needed = load_plan.total();
        needed[Blocks] += later;
        let mut borrowers: Vec<(bool, NodeId, Reverse<usize>, usize)> = Vec::new();
        for (index, entry) in lacking().filter(|(_, entry)| entry.count > 0) {
            let sequence = &self.sequences[entry.id];
            if !sequence.has_room(entry.end(), self.config.tokens_per_block) {
                needed[Blocks] += self.missing_blocks(sequence, entry.end(), entry.supplied);
            }
            if self.tree.layout.has_state {
                needed[States] +=
                    self.own_slots(sequence, entry).iter().filter(|own| own.is_none()).count();
            }
            if let Some(node) = sequence.lock.borrowed.filter(|_| !entry.follows) {
                borrowers.push((self.tree[node].public, node, Reverse(sequence.computed), index));
            }
        }
        // The new owner is the sequence that has computed most of the block. It then overwrites
        // nothing that the others would need if the step were aborted.
        borrowers.sort_unstable();
        for holders in borrowers.chunk_by(|left, right| left.1 == right.1) {
            let (public, id, _, new_owner) = holders[0];
            let wanted = !public || needed[Blocks] > self.tree.available(Blocks, Device);
            let suspended = holders
                .iter()
                .filter(|&&(.., index)| self.sequences[entries[index].id].is_suspended());
            let (node, swap_locks) = (&self.tree[id], suspended.count());
            // Other suspended sequences can use the host copy, unless they also need window blocks.
            let has_others = node.pins as usize > holders.len() - swap_locks
                || (node.swap_locks as usize > swap_locks && !self.tree.layout.windows.is_empty())
                || load_plan.shared.contains(&id);
            // With a recurrent state, a sequence whose draft is rejected returns to the borrowed
            // block.
            let may_return = self.tree.layout.has_state
                && holders[1..].iter().any(|&(.., index)| entries[index].draft.len() > 0);
            if wanted && !has_others && !may_return {
                entries[new_owner].takes_over = true;
                needed[Blocks] -= self.tree.layout.groups;
            }
        }
        (needed, load_plan)
    }

    /// For each row, the slot of its state if the row may overwrite it. It may if no snapshot, fork
    /// or earlier row needs that state.
    pub(super) fn own_slots(&self, sequence: &Sequence, entry: &Entry) -> Vec<Option<BlockId>> {
        if entry.follows {
            let slot = sequence.reserved[0]
                .map(|earlier| earlier.state_slot + self.config.blocks as BlockId);
            return vec![slot.filter(|_| !self.may_keep_snapshot(sequence, entry.start))];
        }
        let mut rows: HashMap<AuxId, u32> = HashMap::new();
        sequence.states.iter().for_each(|&state| *rows.entry(state).or_default() += 1);
        let own = |state: &AuxId| {
            let (aux, rows) = (&self.tree.aux_blocks[*state], rows.remove(state)?);
            (!aux.public && aux.pins + aux.swap_locks == rows).then(|| aux.blocks[0])
        };
        let mut slots: Vec<_> = sequence.states.iter().map(own).collect();
        slots.resize(sequence.width(), None);
        slots
    }

    /// The new blocks of a window that a step need not allocate, because their tokens are supplied
    /// and already lie behind the window.
    pub(super) fn skipped(
        &self,
        sequence: &Sequence,
        kind: &WindowKind,
        supplied: usize,
    ) -> Range<usize> {
        let gap = kind.gap(sequence.computed + supplied);
        let start = gap.start.max(sequence.computed.div_ceil(self.config.tokens_per_block));
        start..gap.end.max(start)
    }

    /// The blocks of all groups that a sequence lacks for a step that fills the places up to `end`.
    fn missing_blocks(&self, sequence: &Sequence, end: usize, supplied: usize) -> usize {
        let (layout, tokens_per_block) = (&self.tree.layout, self.config.tokens_per_block);
        if let Some(beams) = &sequence.beams {
            return beams.missing_beam_slots(sequence.column(tokens_per_block)).count()
                * layout.groups;
        }
        let new = end.div_ceil(tokens_per_block) - sequence.tables[0].len();
        let skipped =
            |kind: &WindowKind| self.skipped(sequence, kind, supplied).len() * kind.groups.len();
        new * layout.groups - layout.windows.iter().map(skipped).sum::<usize>()
    }

    /// The most blocks that an ordinary sequence needs at any later time, beyond those of its next
    /// token.
    fn blocks_after_next(&self, sequence: &Sequence) -> usize {
        let (layout, tokens_per_block) = (&self.tree.layout, self.config.tokens_per_block);
        let (peak, shared) = (self.peak_position(sequence), sequence.shared_blocks);
        let current = sequence.next_position() / tokens_per_block;
        let new = (peak / tokens_per_block).saturating_sub(current);
        let of_window = |(window, kind): (usize, &WindowKind)| {
            // A sliding window frees only the blocks that no other sequence has locked.
            let aux_blocks = sequence.aux_blocks.iter().map(|&aux| &self.tree.aux_blocks[aux]);
            let own = aux_blocks.filter(|aux| {
                aux.window == Some(window)
                    && aux.index < shared
                    && aux.pins <= u32::from(!sequence.is_suspended())
            });
            let table = sequence.tables[kind.groups.start].get(shared..current).unwrap_or_default();
            let in_open_steps = table.iter().filter(|&&block| block != RESERVED_BLOCK).count();
            new.min(kind.span(peak).saturating_sub(own.count() + in_open_steps + 1))
                * kind.groups.len()
        };
        new * layout.full + layout.windows.iter().enumerate().map(of_window).sum::<usize>()
    }

    /// The uncomputed position that needs most blocks. The need rises only where a block begins.
    fn peak_position(&self, sequence: &Sequence) -> usize {
        let last = sequence.known_tokens().saturating_sub(1);
        (last - last % self.config.tokens_per_block).max(sequence.next_position().min(last))
    }

    fn entries(&self, parts: &[StepPart]) -> Result<Vec<Entry>> {
        let mut entries = Vec::with_capacity(parts.len());
        for &StepPart { id, count, supplied, may_follow, .. } in parts {
            let sequence = self.sequence(id)?;
            sequence.require_usable(may_follow)?;
            let count = count.unwrap_or(usize::MAX).min(sequence.next_tokens());
            let supplied = supplied.min(count.saturating_sub(1));
            entries.push(Entry::new(id, sequence, &self.tree, count, supplied, Draft::default()));
        }
        Ok(entries)
    }

    fn left_after(&self, needed: Amount) -> isize {
        let left = |space| self.tree.available(space, Device) as isize - needed[space] as isize;
        if left(States) < 0 { left(Blocks).min(-1) } else { left(Blocks) }
    }
}
