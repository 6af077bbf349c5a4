//! Making room.
//!
//! Only unpinned leaves are evicted, and from the end of their run, so a prefix erodes from its
//! end and what remains of it can still be used.

use super::claims::timer;
use super::{Found, NodeId, Tree};
use crate::eviction::Leaves;
use crate::{BlockId, Event};

impl Tree {
    /// Takes blocks, and evicts as little as that needs. There must be so many available.
    pub fn allocate(&mut self, count: usize) -> Vec<BlockId> {
        self.policy.count_allocation(count);
        while let missing @ 1.. = count.saturating_sub(self.pool.allocator.free()) {
            let leaf = self.policy.victim(&self.leaves).expect("cached blocks end in a leaf");
            self.shorten(leaf, missing.div_ceil(self[leaf].groups.len()));
        }
        let mut blocks = Vec::new();
        assert!(self.pool.allocator.take(count, &mut blocks), "room was made");
        blocks
    }

    /// Evicts the unpinned nodes on the path to `id` from `start` on, and all that continues them.
    pub fn prune(&mut self, id: NodeId, start: usize) {
        self.cut(id, start);
        let unpinned = |&id: &NodeId| self[id].pins == 0 && self[id].end() > start;
        if let Some(top) = self.path(id).take_while(unpinned).last() {
            self.subtree(top).into_iter().rev().for_each(|leaf| self.shorten(leaf, usize::MAX));
        }
    }

    /// Evicts up to `blocks` blocks of each group from the end of an unpinned leaf.
    fn shorten(&mut self, id: NodeId, blocks: usize) {
        let held = self[id].blocks(self.tokens_per_block);
        let kept = held.saturating_sub(blocks);
        let end = self[id].start + kept * self.tokens_per_block;
        let before = self.fingerprint_at(Found { node: id, end });
        self.announce_removed(id, kept);

        let node = &mut self.nodes[id];
        self.ghosts.add(before, &node.fingerprints[kept..], node.stamp.expect("it was released"));
        if kept == 0 {
            return self.drop_leaf(id);
        }
        self.cached_blocks -= (held - kept) * node.groups.len();
        node.tokens.truncate(kept * self.tokens_per_block);
        node.fingerprints.truncate(kept);
        for group in &mut node.groups {
            self.pool.give(&group.blocks[kept..]);
            group.blocks.truncate(kept);
        }
    }

    /// Frees an unpinned leaf, whose removal has been announced.
    pub(super) fn drop_leaf(&mut self, id: NodeId) {
        self.cached_blocks -= self[id].pool_blocks();
        self.leaves.remove(id, &self.nodes[id]);
        let parent = self.unlink(id);
        self.discard(id);
        self.settle(parent);
    }

    /// Evicts all that is unpinned, and hides the rest from lookups for good.
    pub fn clear(&mut self) {
        self.nodes.retain(|_, node| {
            if node.pins == 0 {
                node.groups.iter().for_each(|group| self.pool.give(&group.blocks));
            }
            node.hide();
            node.pins > 0
        });
        self.timers = self.nodes.iter().filter_map(|(id, node)| timer(id, &node.claims)).collect();
        self.roots.clear();
        self.ghosts.clear();
        self.leaves = Leaves::default();
        self.cached_blocks = 0;
        if !self.subscribers.is_empty() {
            self.subscribers.send(Event::Cleared);
        }
    }
}
