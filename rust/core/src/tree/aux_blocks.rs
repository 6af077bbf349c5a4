//! Locking aux blocks, moving them between the device and the host, and attaching them to nodes.

use std::mem::{replace, take};

use super::{LockKind, NodeId, Tree};
use crate::aux_blocks::{AuxBlock, AuxId};
use crate::tier::Memory::{Device, Host};
use crate::{BlockId, Priority};

impl Tree {
    pub fn lock_aux(&mut self, id: AuxId, lock_kind: LockKind) {
        self.aux_blocks.edit(id, |aux| *lock_kind.count_of_aux(aux) += 1);
    }

    pub fn unlock_aux(&mut self, id: AuxId, lock_kind: LockKind) {
        let release = self.policy.releases();
        self.aux_blocks.edit(id, |aux| {
            *lock_kind.count_of_aux(aux) -= 1;
            aux.release = release;
        });
        self.free_aux_if_unused(id);
    }

    /// Makes an aux block private, if it still exists. It is freed with its last lock.
    pub fn unpublish_aux(&mut self, id: AuxId) {
        if self.aux_blocks.get(id).is_some() {
            self.aux_blocks.edit(id, |aux| aux.public = false);
            self.free_aux_if_unused(id);
        }
    }

    /// Attaches one window's device blocks to a block of a node. Returns the aux block, pinned.
    ///
    /// As with the node's own blocks, the tree's copy stays unless it is on the host.
    pub fn attach_window_block(
        &mut self,
        id: NodeId,
        window: usize,
        index: usize,
        own: Vec<BlockId>,
    ) -> AuxId {
        let cell = self.window_block_index(id, window, index);
        let known = self[id].aux_blocks[cell];
        let Some(memory) = self.aux_blocks.get(known).map(|aux| aux.memory) else {
            let (public, priority) = (self[id].public, self[id].claims.priority());
            self.pool.set_priority(&own, priority);
            let aux = AuxBlock { public, priority, ..AuxBlock::new(Some(window), index, own) };
            self.nodes[id].aux_blocks[cell] = self.aux_blocks.insert(aux);
            return self[id].aux_blocks[cell];
        };
        self.lock_aux(known, LockKind::Pin);
        match memory {
            Device => self.pool.give_duplicates(Some(window), &own),
            Host => self.promote_aux(known, own),
        }
        known
    }

    /// Attaches a state to the public node that has its position. Returns the snapshot at that
    /// position, which is an earlier one if the node had one.
    pub fn attach_snapshot(&mut self, id: NodeId, state: AuxId) -> AuxId {
        let (position, priority) = (self.aux_blocks[state].index, self[id].claims.priority());
        let (aux_blocks, snapshots) = (&self.aux_blocks, &mut self.nodes[id].snapshots);
        let is_there = |snapshot| aux_blocks.get(snapshot).is_some_and(|aux| aux.public);
        // Evicted snapshots are swept only when the list must grow, which amortises the pass.
        if snapshots.len() == snapshots.capacity() {
            snapshots.retain(|&(_, snapshot)| is_there(snapshot));
            snapshots.reserve(snapshots.len());
        }
        match snapshots.binary_search_by_key(&position, |&(position, _)| position) {
            Ok(at) if is_there(snapshots[at].1) => return snapshots[at].1,
            Ok(at) => snapshots[at].1 = state,
            Err(at) => snapshots.insert(at, (position, state)),
        }
        self.aux_blocks.edit(state, |aux| (aux.public, aux.priority) = (true, priority));
        state
    }

    /// The aux block of one window at a block of a node. It may have been evicted.
    pub fn window_block_of(&self, id: NodeId, window: usize, index: usize) -> AuxId {
        self[id].aux_blocks[self.window_block_index(id, window, index)]
    }

    /// The blocks of all groups, for a node of one block that is pinned together with its window
    /// blocks.
    pub fn group_blocks(&self, id: NodeId) -> impl Iterator<Item = BlockId> {
        let aux_blocks = self[id].aux_blocks.iter().flat_map(|&aux| &self.aux_blocks[aux].blocks);
        self[id].blocks.iter().chain(aux_blocks).copied()
    }

    /// Gives a pinned aux block a copy on the host, unless it has one. The caller has made room for
    /// it.
    pub fn back_up_aux(&mut self, id: AuxId) {
        let aux = &self.aux_blocks[id];
        if !aux.has_host_copy() {
            let backup = self.pool.take(aux.space(), Host, aux.blocks.len());
            self.pool.transfers.offload(&aux.blocks, &backup);
            self.aux_blocks.edit(id, |aux| aux.backup = backup);
        }
    }

    /// Frees the device copy of an aux block that has a host copy, unless it is pinned.
    pub fn free_aux_device_copy(&mut self, id: AuxId) {
        if self.aux_blocks[id].pins == 0 && self.aux_blocks[id].memory == Device {
            let blocks = self.aux_blocks.edit(id, |aux| {
                aux.memory = Host;
                replace(&mut aux.blocks, take(&mut aux.backup))
            });
            self.pool.give_to(Device, &blocks);
        }
    }

    /// Loads a pinned aux block to the device, unless it is there. The caller has made room for it.
    pub fn load_aux(&mut self, id: AuxId) {
        let aux = &self.aux_blocks[id];
        if aux.memory == Host {
            let own = self.pool.take(aux.space(), Device, aux.blocks.len());
            self.pool.transfers.load(&own, &aux.blocks);
            self.promote_aux(id, own);
        }
    }

    /// Evicts an idle aux block. It is offloaded if it is worth keeping and the host has room.
    pub(super) fn evict_aux(&mut self, id: AuxId) {
        let aux = &self.aux_blocks[id];
        let (space, count, priority) = (aux.space(), aux.blocks.len(), aux.priority);
        let is_wanted = aux.memory == Device && (aux.window.is_some() || aux.is_checkpoint());
        if aux.swap_locks > 0 {
            return self.free_aux_device_copy(id);
        }
        let has_room = is_wanted
            && priority >= self.offload_min_priority
            && self.make_host_room_by_priority(space, count, priority);
        // Making room on the host may have dropped the aux block's node.
        if has_room && self.aux_blocks.get(id).is_some() {
            self.back_up_aux(id);
            self.free_aux_device_copy(id);
        } else {
            self.unpublish_aux(id);
        }
    }

    /// The window blocks and snapshots of a node that still exist.
    pub(super) fn aux_blocks_of(&self, id: NodeId) -> Vec<AuxId> {
        self[id].aux_ids().filter(|&aux| self.aux_blocks.get(aux).is_some()).collect()
    }

    pub(super) fn set_aux_priority(&mut self, id: NodeId, priority: Priority) {
        for aux in self.aux_blocks_of(id) {
            self.aux_blocks.edit(aux, |aux| aux.priority = priority);
            if self.aux_blocks[aux].memory == Device {
                self.pool.set_priority(&self.aux_blocks[aux].blocks, priority);
            }
        }
    }

    fn window_block_index(&self, id: NodeId, window: usize, index: usize) -> usize {
        (index - self[id].start / self.tokens_per_block) * self.layout.windows.len() + window
    }

    fn promote_aux(&mut self, id: AuxId, blocks: Vec<BlockId>) {
        self.pool.set_priority(&blocks, self.aux_blocks[id].priority);
        self.aux_blocks.edit(id, |aux| {
            aux.memory = Device;
            aux.backup = replace(&mut aux.blocks, blocks);
        });
        self.free_aux_if_unused(id);
    }

    /// Frees the copies of an aux block that no lock needs any more, unless a lookup can find it.
    fn free_aux_if_unused(&mut self, id: AuxId) {
        let aux = &self.aux_blocks[id];
        let (swap_locks, is_kept) = (aux.swap_locks, aux.pins > 0 || aux.public);
        if swap_locks == 0 && !aux.backup.is_empty() {
            let backup = self.aux_blocks.edit(id, |aux| take(&mut aux.backup));
            self.pool.give_to(Host, &backup);
        }
        if !is_kept && swap_locks > 0 {
            self.free_aux_device_copy(id);
        } else if !is_kept {
            let aux = self.aux_blocks.remove(id);
            self.pool.give_to(aux.memory, &aux.blocks);
            self.saving.dropped_blocks += u64::from(aux.is_unsaved);
        }
    }
}
