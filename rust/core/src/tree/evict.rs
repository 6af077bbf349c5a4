//! Evicting blocks to make room.
//!
//! Only idle leaves are evicted, and from their last block on, so that the rest of a prefix can
//! still be used.
//!
//! Idle aux blocks compete with the leaves. At equal priority, an aux block that no checkpoint
//! needs goes first. One that a checkpoint needs goes with its node, or once it is older than every
//! leaf.

use std::collections::HashSet;

use super::claims::timer;
use super::idle::Idle;
use super::{Node, NodeId, PrefixMatch, Tree};
use crate::aux_blocks::AuxId;
use crate::eviction::Stamp;
use crate::tier::Memory::{self, Device, Host};
use crate::tier::Space;
use crate::{BlockId, Event, Priority, Unused};

#[derive(Clone, Copy)]
enum Victim {
    Leaf(NodeId),
    AuxBlock(AuxId),
}

impl Tree {
    /// Allocates device blocks for new K and V. This advances the clock on which all blocks age.
    pub fn allocate(&mut self, count: usize) -> Vec<BlockId> {
        self.policy.count_allocation(count);
        self.make_room(Space::Blocks, Device, count);
        self.pool.take(Space::Blocks, Device, count)
    }

    /// Evicts just enough to leave `count` blocks or slots free. That many must be available.
    pub fn make_room(&mut self, space: Space, memory: Memory, count: usize) {
        while self.pool.free(space, memory) < count {
            let (victim, _) = self.victim(space, memory).expect("enough blocks are evictable");
            self.evict(victim, memory, count);
        }
    }

    /// Whether the device and the host together have `count` blocks or slots that are free or unused.
    pub fn has_unused(&self, space: Space, count: usize, unused: Unused) -> bool {
        let (mut total, mut counted) = (0, HashSet::new());
        let mut is_enough = |blocks| {
            total += blocks;
            total >= count
        };
        let is_unused = |node: &Node| {
            let is_old = |stamp: Stamp| unused.includes(node.claims.priority(), stamp.release);
            node.is_idle() && node.stamp.is_some_and(is_old)
        };
        [Device, Host].into_iter().any(|memory| {
            let leaves = self.idle.leaves(memory).unused(unused);
            is_enough(self.pool.free(space, memory))
                || self.aux_blocks.unused(space, memory, unused).any(&mut is_enough)
                || leaves.take_while(|_| space == Space::Blocks).any(|leaf| {
                    (self.path(leaf).take_while(|&id| is_unused(&self[id]) && counted.insert(id)))
                        .any(|id| is_enough(self[id].blocks.len()))
                })
        })
    }

    /// Makes room on the host by evicting blocks of at most `priority`. Returns whether that was
    /// enough.
    pub(super) fn make_host_room_by_priority(
        &mut self,
        space: Space,
        count: usize,
        priority: Priority,
    ) -> bool {
        while self.pool.free(space, Host) < count {
            if !self.evict_from_host(space, count, priority) {
                return false;
            }
        }
        true
    }

    /// Evicts one victim of at most `priority` from the host. Returns whether there was one.
    pub(super) fn evict_from_host(
        &mut self,
        space: Space,
        count: usize,
        priority: Priority,
    ) -> bool {
        let victim = self.victim(space, Host).filter(|&(_, lowest)| lowest <= priority);
        victim.map(|(victim, _)| self.evict(victim, Host, count)).is_some()
    }

    fn victim(&self, space: Space, memory: Memory) -> Option<(Victim, Priority)> {
        let leaves = self.idle.leaves(memory);
        let leaf = (space == Space::Blocks).then(|| self.policy.victim(leaves)).flatten();
        let leaf = leaf.map(|id| (Victim::Leaf(id), self[id].claims.priority()));
        let Some(id) = self.aux_blocks.lowest(space, memory) else { return leaf };
        let aux = &self.aux_blocks[id];
        let is_stale = || leaves.lowest_ends().all(|(_, leaf)| aux.release < leaf.release);
        let outlasts = |&(_, priority): &(Victim, Priority)| {
            aux.priority > priority
                || (aux.priority == priority && aux.is_checkpoint() && !is_stale())
        };
        leaf.filter(outlasts).or(Some((Victim::AuxBlock(id), aux.priority)))
    }

    /// Evicts no more of a victim's blocks than it takes to leave `count` free.
    fn evict(&mut self, victim: Victim, memory: Memory, count: usize) {
        let missing = count.saturating_sub(self.pool.free(Space::Blocks, memory));
        match (victim, memory) {
            (Victim::Leaf(id), Device) => self.demote(id, missing.div_ceil(self.layout.groups)),
            (Victim::Leaf(id), Host) => self.shorten(id, missing.div_ceil(self.layout.groups)),
            (Victim::AuxBlock(id), _) => self.evict_aux(id),
        }
    }

    /// Drops the unlocked nodes on the path to `id` from `start` on, with all their descendants.
    pub fn prune(&mut self, id: NodeId, start: usize) {
        self.split_at_token(id, start);
        let unlocked = |&id: &NodeId| !self[id].is_locked() && self[id].end() > start;
        if let Some(top) = self.path(id).take_while(unlocked).last() {
            self.drop_descendants(top);
            self.shorten(top, usize::MAX);
        }
    }

    /// Drops all descendants of a node. None of them may be locked.
    pub(super) fn drop_descendants(&mut self, id: NodeId) {
        if !self[id].children.is_empty() {
            let below = self.subtree(id).into_iter().skip(1);
            below.rev().for_each(|leaf| self.shorten(leaf, usize::MAX));
        }
    }

    /// Drops up to `blocks` blocks of each group from the end of a node without locks or children.
    pub(super) fn shorten(&mut self, id: NodeId, blocks: usize) {
        let length = self[id].length(self.tokens_per_block);
        let kept = length.saturating_sub(blocks);
        let end = self[id].start + kept * self.tokens_per_block;
        let before = self.fingerprint_at(PrefixMatch { node: id, end });
        self.emit_removed(id, kept);

        let node = &mut self.nodes[id];
        self.ghosts.add(
            before,
            &node.fingerprints[kept..],
            node.stamp.expect("an idle node has a stamp"),
        );
        let unsaved = node.unsaved.blocks.min((length - kept) as u32);
        node.unsaved.blocks -= unsaved;
        self.saving.dropped_blocks += u64::from(unsaved);
        if kept == 0 {
            return self.drop_leaf(id);
        }
        let (full, windows) = (self.layout.full, self.layout.windows.len());
        self.idle.shrink(node, (length - kept) * full);
        self.pool.give_to(node.memory, &node.blocks[kept * full..]);
        node.blocks.truncate(kept * full);
        let mut aux_blocks = node.aux_blocks[kept * windows..].to_vec();
        aux_blocks.extend(
            node.snapshots.extract_if(.., |&mut (position, _)| position > end).map(|(_, id)| id),
        );
        node.aux_blocks.truncate(kept * windows);
        node.tokens.truncate(kept * self.tokens_per_block, &mut self.spare_pieces);
        node.fingerprints.truncate(kept);
        aux_blocks.into_iter().for_each(|aux| self.unpublish_aux(aux));
    }

    /// Frees a node without locks or children. The caller has emitted its removal.
    pub(super) fn drop_leaf(&mut self, id: NodeId) {
        let parent = self.unlink(id);
        self.discard(id);
        self.free_if_unused(parent);
    }

    /// Drops all unlocked nodes, and makes the locked ones private for good.
    pub fn clear(&mut self) {
        for id in self.aux_blocks.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            self.aux_blocks.edit(id, |aux| aux.is_unsaved = false);
            self.unpublish_aux(id);
        }
        self.nodes.retain(|_, node| {
            node.make_private();
            if node.pins == 0 && (node.swap_locks == 0 || node.is_backed_up()) {
                self.pool.give_to(node.memory, &node.blocks);
                (node.memory, node.blocks) = (Host, std::mem::take(&mut node.backup));
            }
            node.is_locked()
        });
        self.timers = self.nodes.iter().filter_map(|(id, node)| timer(id, &node.claims)).collect();
        self.roots.clear();
        self.ghosts.clear();
        self.idle = Idle::default();
        self.saving.queue.clear();
        self.resets += 1;
        if !self.subscribers.is_empty() {
            self.subscribers.send(Event::Cleared);
        }
    }
}
