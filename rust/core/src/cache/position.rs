//! A sequence's position in the tree: its prefix lock, and the window blocks and state that it
//! needs there.

use std::mem::{replace, take};
use std::ops::Range;

use super::Cache;
use crate::aux_blocks::{AuxBlock, AuxId};
use crate::checkpoint::Checkpoint;
use crate::sequence::Location;
use crate::tier::Memory::{Device, Host};
use crate::tree::{LockKind, NodeId};
use crate::{BlockId, RESERVED_BLOCK, Sequence, SequenceId};

impl Cache {
    /// Whether other sequences may reuse what this one computes.
    pub(super) fn is_public(&self, sequence: &Sequence) -> bool {
        self.tree[sequence.lock.prefix_node].public && !sequence.is_tainted
    }

    /// Rolls an ordinary sequence's computed tokens back to the last resumable position up to
    /// `limit`.
    pub(super) fn roll_back(&mut self, id: SequenceId, limit: usize) {
        let sequence = &mut self.sequences[id];
        let computed = self.tree.resumable(sequence.lock.last(), 1, limit, sequence.lock_kind());
        self.tree.unpublish_aux(take(&mut sequence.checkpoints.unattached));
        if computed > sequence.shared_blocks * self.config.tokens_per_block {
            sequence.computed = computed;
            self.resume_from_snapshot(id);
            self.update_locks(id);
        } else {
            let prefix_node = sequence.lock.prefix_node;
            self.move_to(id, prefix_node, computed);
        }
    }

    /// Puts an ordinary sequence at a resumable position on the path to `node`.
    pub(super) fn move_to(&mut self, id: SequenceId, node: NodeId, computed: usize) {
        let (sequence, tree) = (&mut self.sequences[id], &mut self.tree);
        let (tokens_per_block, lock_kind) = (self.config.tokens_per_block, sequence.lock_kind());
        let shared_blocks = computed / tokens_per_block;
        let kept = shared_blocks.min(sequence.shared_blocks);
        sequence.trim(kept, sequence.shared_blocks, |own| tree.pool.give(own));
        (sequence.computed, sequence.shared_blocks) = (computed, shared_blocks);
        let lock = tree.split_at_token(node, computed);
        tree.acquire(lock, lock_kind, &sequence.retention_map);
        let old = replace(&mut sequence.lock, lock);
        sequence.tables.iter_mut().for_each(|table| table.resize(shared_blocks, RESERVED_BLOCK));
        if shared_blocks > kept {
            tree.read_blocks(lock.prefix_node, kept * tokens_per_block, &mut sequence.tables);
        }
        if sequence.location == Location::Device && tree[lock.last()].memory == Host {
            sequence.location = Location::Loading;
        }
        self.resume_from_snapshot(id);
        self.update_locks(id);
        self.tree.release(old, lock_kind, &self.sequences[id].retention_map);
    }

    /// Locks exactly the window blocks that a sequence's position needs, and writes them to its
    /// tables.
    pub(super) fn update_locks(&mut self, id: SequenceId) {
        if self.tree.layout.windows.is_empty() {
            return;
        }
        let (sequence, tree) = (&mut self.sequences[id], &mut self.tree);
        // Sink blocks lie near the root. Those that the tables still list need no walk up the path.
        let sinks = sequence.aux_blocks.iter().filter_map(|&id| {
            let (aux, window) = (&tree.aux_blocks[id], tree.aux_blocks[id].window?);
            let kind = &tree.layout.windows[window];
            let is_listed = aux.index < kind.gap(0).start.min(sequence.shared_blocks)
                && aux.memory == Device
                && aux.blocks.first() == sequence.tables[kind.groups.start].get(aux.index);
            is_listed.then_some(([window, aux.index], id))
        });
        let needed =
            tree.needed_window_blocks(sequence.lock.last(), sequence.computed, &sinks.collect());
        let lock_kind = sequence.lock_kind();
        needed.iter().for_each(|&aux| tree.lock_aux(aux, lock_kind));
        let (checkpoints, block) = (sequence.checkpoints, self.config.tokens_per_block);
        for id in replace(&mut sequence.aux_blocks, needed) {
            let aux = &tree.aux_blocks[id];
            let kind = &tree.layout.windows[aux.window.expect("the block belongs to a window")];
            if aux.index < sequence.shared_blocks {
                kind.groups
                    .clone()
                    .for_each(|group| sequence.tables[group][aux.index] = RESERVED_BLOCK);
            }
            let serves = |&(boundary, _): &(usize, _)| {
                boundary > 0
                    && aux.index * block <= boundary
                    && !kind.gap(boundary).contains(&aux.index)
            };
            let resumed = (checkpoints.resumed, Checkpoint::Turn);
            let served = checkpoints.boundaries(block).chain([resumed]).filter(serves);
            if let Some(checkpoint) = served.map(|(_, checkpoint)| checkpoint).max() {
                tree.mark(id, checkpoint);
            }
            tree.unlock_aux(id, lock_kind);
        }
        self.write_window_tables(id);
    }

    /// Writes the device blocks of a sequence's windows into its block tables.
    pub(super) fn write_window_tables(&mut self, id: SequenceId) {
        let sequence = &mut self.sequences[id];
        if sequence.is_suspended() {
            return;
        }
        for aux in sequence.aux_blocks.iter().map(|&aux| &self.tree.aux_blocks[aux]) {
            let kind =
                &self.tree.layout.windows[aux.window.expect("the block belongs to a window")];
            if aux.memory == Host {
                sequence.location = Location::Loading;
            } else if aux.index < sequence.shared_blocks {
                let tables = sequence.tables[kind.groups.clone()].iter_mut();
                tables.zip(&aux.blocks).for_each(|(table, &block)| table[aux.index] = block);
            }
        }
    }

    /// Inserts a sequence's own window blocks into the tree, on the path to `last`. They stay
    /// pinned until the next `update_locks`.
    pub(super) fn attach_window_blocks(
        &mut self,
        id: SequenceId,
        last: NodeId,
        indices: Range<usize>,
    ) {
        let (sequence, tree) = (&mut self.sequences[id], &mut self.tree);
        if tree.layout.windows.is_empty() {
            return;
        }
        let (start, mut path) = (indices.start * self.config.tokens_per_block, Vec::new());
        path.extend(tree.path(last).take_while(|&node| tree[node].end() > start));
        path.reverse();
        for window in 0..tree.layout.windows.len() {
            let tables = &mut sequence.tables[tree.layout.windows[window].groups.clone()];
            for index in indices.clone() {
                if tables[0][index] == RESERVED_BLOCK {
                    continue;
                }
                let own = tables.iter_mut().map(|table| replace(&mut table[index], RESERVED_BLOCK));
                let node = tree.node_at(&path, index * self.config.tokens_per_block);
                let node = node.expect("the blocks have been published");
                let is_new =
                    tree.aux_blocks.get(tree.window_block_of(node, window, index)).is_none();
                let aux = tree.attach_window_block(node, window, index, own.collect());
                sequence.aux_blocks.push(aux);
                if is_new {
                    tree.save_aux(node, aux);
                }
            }
        }
    }

    /// Gives an ordinary sequence the state of the snapshot at its position.
    pub(super) fn resume_from_snapshot(&mut self, id: SequenceId) {
        let (sequence, tree) = (&mut self.sequences[id], &mut self.tree);
        if !tree.layout.has_state {
            return;
        }
        let (last, computed, lock_kind) =
            (sequence.lock.last(), sequence.computed, sequence.lock_kind());
        let state = (computed > 0)
            .then(|| tree.snapshot_at(last, computed).expect("the position is resumable"));
        if let Some(state) = state {
            tree.lock_aux(state, lock_kind);
            tree.mark(state, Checkpoint::Turn);
            if sequence.location == Location::Device && tree.aux_blocks[state].memory != Device {
                sequence.location = Location::Loading;
            }
        }
        let old = replace(&mut sequence.states, Vec::from_iter(state));
        old.into_iter().for_each(|state| tree.unlock_aux(state, lock_kind));
        sequence.checkpoints.rolling = AuxId::default();
        self.lock_snapshot(id, state);
    }

    /// Locks a snapshot in place of the previous one. It is ignored unless it is the sequence's
    /// current state.
    pub(super) fn lock_snapshot(&mut self, id: SequenceId, snapshot: Option<AuxId>) {
        let (sequence, tree) = (&mut self.sequences[id], &mut self.tree);
        let lock_kind = sequence.lock_kind();
        let snapshot = snapshot.filter(|id| sequence.states.contains(id));
        snapshot.into_iter().for_each(|id| tree.lock_aux(id, lock_kind));
        replace(&mut sequence.snapshot, snapshot)
            .into_iter()
            .for_each(|id| tree.unlock_aux(id, lock_kind));
    }

    /// Makes the slots that a step has written the sequence's states, one for each row.
    pub(super) fn replace_states(&mut self, id: SequenceId, slots: &[BlockId]) {
        let (sequence, tree) = (&mut self.sequences[id], &mut self.tree);
        // A state gets a new id even in its old slot, so that no reference mistakes it for the old
        // state.
        for (&old, &slot) in sequence.states.iter().zip(slots) {
            tree.aux_blocks.edit(old, |aux| aux.blocks.retain(|&block| block != slot));
        }
        let new =
            |&slot| tree.aux_blocks.insert(AuxBlock::new(None, sequence.computed, vec![slot]));
        let new = slots.iter().map(new).collect();
        replace(&mut sequence.states, new)
            .into_iter()
            .for_each(|old| tree.unlock_aux(old, LockKind::Pin));
    }
}
