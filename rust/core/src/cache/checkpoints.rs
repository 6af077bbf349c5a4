//! Choosing a sequence's checkpoints when it opens, and keeping them while it runs and when it
//! closes.

use std::cmp::Ordering;
use std::mem::{replace, take};

use super::Cache;
use crate::aux_blocks::AuxId;
use crate::checkpoint::{Checkpoint, Checkpoints, PromptMatch, before_header};
use crate::tier::Memory::Device;
use crate::tier::Space::States;
use crate::tree::{NodeId, PrefixMatch};
use crate::{Result, Retention, Sequence, SequenceId, Token};

impl Cache {
    /// The next position at which a step should end, so that the recurrent state there gets a
    /// snapshot.
    pub fn next_snapshot(&self, id: SequenceId) -> Result<Option<usize>> {
        let sequence = self.sequence(id)?;
        Ok(self.snapshot_after(sequence, sequence.computed))
    }

    /// Makes a sequence keep a snapshot at a position where its prompt branches from other prompts.
    pub fn set_branch_point(&mut self, id: SequenceId, position: usize) -> Result<()> {
        self.sequence(id)?;
        let checkpoints = &mut self.sequences[id].checkpoints;
        if position > checkpoints.branch {
            (checkpoints.branch, checkpoints.branch_kind) = (position, Checkpoint::Rewrite);
        }
        Ok(())
    }

    /// Makes a sequence keep a checkpoint at a position from which a later turn will rewrite its
    /// prompt. The position may lie inside its prefix hit.
    pub fn set_rewrite_point(&mut self, id: SequenceId, position: usize) -> Result<()> {
        let known = self.sequence(id)?.tokens.len();
        self.sequences[id].checkpoints.rewrite_point = position.min(known);
        Ok(())
    }

    /// The first position after `start` at which a step should end.
    pub(super) fn snapshot_after(&self, sequence: &Sequence, start: usize) -> Option<usize> {
        if !self.tree.layout.has_state || !self.is_public(sequence) {
            return None;
        }
        let (checkpoints, block) = (&sequence.checkpoints, self.config.tokens_per_block);
        // A further step costs more than computing less than a block again.
        let ahead = (start + 1).max(checkpoints.resumed + block)..sequence.tokens.len();
        let boundaries = checkpoints.boundaries(block).map(|(boundary, _)| boundary);
        boundaries.filter(|boundary| ahead.contains(boundary)).min()
    }

    /// Whether the state of a sequence's oldest open step, which ends at `end`, may be kept as a
    /// snapshot when the step commits.
    pub(super) fn may_keep_snapshot(&self, sequence: &Sequence, end: usize) -> bool {
        let (block, prompt_end) =
            (self.config.tokens_per_block, sequence.checkpoints.prompt_tokens);
        let passes_boundary = end > prompt_end && sequence.computed < end - end % block;
        self.is_public(sequence)
            && (end.is_multiple_of(block) || end == prompt_end || passes_boundary)
    }

    /// Returns the checkpoints of a prompt that resumes at `resumed`, and supersedes those of a
    /// branch that it replaces. No node may have been split since the lookup.
    pub(super) fn choose_checkpoints(
        &mut self,
        tokens: &[Token],
        retention: &Retention,
        found: PrefixMatch,
        resumed: usize,
    ) -> Checkpoints {
        let (tree, block) = (&mut self.tree, self.config.tokens_per_block);
        if tree.layout.is_plain() {
            return Checkpoints::default();
        }
        let (branches, checkpoint) =
            (tree.branches(found, tokens), tree.checkpoint_at(found.node, resumed));
        let prompt_match =
            PromptMatch { resumed, checkpoint, matched: found.end, branches: branches.len() };
        if prompt_match.replaces_branch(block) {
            tree.supersede_branch(branches[0], found.end);
        }
        Checkpoints::new(
            prompt_match,
            tokens.len(),
            retention.checkpoint(tokens.len()),
            &self.config,
        )
    }

    /// Gives up the snapshots of earlier turns as soon as the next opens, so that their slots can
    /// take its own. It then marks the one that it resumes from.
    pub(super) fn supersede_earlier_turns(&mut self, id: SequenceId) {
        let sequence = &self.sequences[id];
        if self.tree.layout.has_state && sequence.checkpoints.appends {
            self.tree.supersede_path(sequence.lock.prefix_node, Checkpoint::Turn);
        }
    }

    /// Keeps an ordinary sequence's state as a snapshot, if another prompt is likely to resume
    /// there. `start` is where the step that computed the state began.
    ///
    /// A state on a block boundary is kept until the next one replaces it, since the sequence may
    /// end at any time. From the end of the prompt on, a state inside a block is kept if no step
    /// ended on that block's boundary, as happens with drafts.
    pub(super) fn keep_snapshot(&mut self, id: SequenceId, start: usize) {
        let is_public = self.is_public(&self.sequences[id]);
        let (sequence, tree) = (&mut self.sequences[id], &mut self.tree);
        let (computed, prefix_node) = (sequence.computed, sequence.lock.prefix_node);
        let (Some(&state), true) = (sequence.states.first(), is_public) else { return };
        let (checkpoints, boundary) = (&mut sequence.checkpoints, tree[prefix_node].end());
        if let Some(position) = tree
            .aux_blocks
            .get(checkpoints.unattached)
            .map(|aux| aux.index)
            .filter(|&index| index < boundary)
        {
            let unattached = take(&mut checkpoints.unattached);
            if tree.attach_snapshot(tree.ancestor_at(prefix_node, position), unattached)
                != unattached
            {
                tree.unpublish_aux(unattached);
            }
        }
        if computed == boundary {
            let snapshot = tree.attach_snapshot(prefix_node, state);
            let boundaries = checkpoints.boundaries(self.config.tokens_per_block);
            let fixed_kind = (boundaries.chain([(checkpoints.prompt_tokens, Checkpoint::Turn)]))
                .filter_map(|(position, kind)| (position == computed).then_some(kind))
                .max();
            let is_rolling = fixed_kind.is_none() && !tree.aux_blocks[snapshot].is_checkpoint();
            tree.mark(snapshot, fixed_kind.unwrap_or(Checkpoint::Turn));
            let rolling = if is_rolling { snapshot } else { AuxId::default() };
            tree.unmark(replace(&mut checkpoints.rolling, rolling), Checkpoint::Turn);
            if fixed_kind.is_some() {
                tree.save_aux(prefix_node, snapshot);
            }
            self.lock_snapshot(id, Some(snapshot));
            return;
        }
        let is_wanted = match computed.cmp(&checkpoints.prompt_tokens) {
            Ordering::Less => false,
            Ordering::Equal => start < boundary || start == 0,
            // The next step then needs another slot, which is not to cost the prompt's snapshot.
            Ordering::Greater => start < boundary && tree.available(States, Device) > 1,
        };
        if is_wanted && self.config.partial_reuse && sequence.partial_reuse {
            tree.unpublish_aux(replace(&mut checkpoints.unattached, state));
            tree.aux_blocks.edit(state, |aux| aux.public = true);
            if computed == checkpoints.prompt_tokens {
                tree.mark(state, Checkpoint::Turn);
            }
            self.lock_snapshot(id, Some(state));
        }
    }

    /// Puts the checkpoints of a closing sequence in place of those that it has got past. `last` is
    /// the deepest public node of its path.
    pub(super) fn keep_final_checkpoints(&mut self, id: SequenceId, last: NodeId) {
        if self.tree.layout.is_plain() {
            return;
        }
        self.attach_final_snapshots(id, last);
        let (checkpoints, computed) = (self.sequences[id].checkpoints, self.sequences[id].computed);
        let (tree, block) = (&mut self.tree, self.config.tokens_per_block);
        if let Some(position) = tree.aux_blocks.get(checkpoints.rolling).map(|aux| aux.index) {
            tree.save_aux(tree.ancestor_at(last, position - 1), checkpoints.rolling);
        }
        if !tree[last].public {
            return;
        }
        let end = tree[last].end().min(computed);
        if end > checkpoints.resumed && end >= checkpoints.prompt_tokens {
            let highest = if checkpoints.rewrites { Checkpoint::Rewrite } else { Checkpoint::Turn };
            tree.supersede_path(last, highest);
        }
        // The next turn may lack the answer's last tokens, such as those of a stop string.
        let ends = [end, before_header(end, block)].map(|end| (end, Checkpoint::Turn));
        let prompt_end = (checkpoints.prompt_tokens, checkpoints.prompt_end());
        let prompt_end = (!checkpoints.appends).then_some(prompt_end);
        for (position, kind) in checkpoints.in_prompt(block).chain(prompt_end).chain(ends) {
            if position <= end {
                tree.keep_checkpoint(last, position, kind);
            }
        }
    }

    /// Attaches a closing sequence's state, and its snapshot inside its last block, to their nodes.
    fn attach_final_snapshots(&mut self, id: SequenceId, last: NodeId) {
        let (sequence, tree) = (&self.sequences[id], &mut self.tree);
        let unattached = sequence.checkpoints.unattached;
        let own =
            sequence.states.first().filter(|_| sequence.beams.is_none() && !sequence.is_tainted);
        for &state in [&unattached].into_iter().chain(own) {
            let position = tree.aux_blocks.get(state).map_or(0, |aux| aux.index);
            let is_attached = (1..=tree[last].end()).contains(&position)
                && tree[last].public
                && tree.attach_snapshot(tree.ancestor_at(last, position - 1), state) == state;
            if !is_attached && state == unattached {
                tree.unpublish_aux(state);
            }
        }
    }
}
