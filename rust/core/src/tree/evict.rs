//! Making room.
//!
//! Only unpinned leaves are evicted, and from the end of their run, so a prefix erodes from its
//! end and what remains of it can still be used.

use super::{NodeId, Tree};
use crate::eviction::Lru;

impl Tree {
    /// Evicts as little as leaves `blocks` free. There must be so many available.
    pub fn make_room(&mut self, blocks: usize) {
        while let missing @ 1.. = blocks.saturating_sub(self.allocator.free()) {
            let leaf = self.leaves.victim().expect("cached blocks end in a leaf");
            self.shorten(leaf, missing.div_ceil(self[leaf].groups.len()));
        }
    }

    /// Evicts up to `blocks` blocks of each group from the end of an unpinned leaf.
    fn shorten(&mut self, id: NodeId, blocks: usize) {
        let node = &mut self.nodes[id];
        let held = node.tokens.len().div_ceil(self.tokens_per_block);
        let kept = held.saturating_sub(blocks);
        self.cached_blocks -= (held - kept) * node.groups.len();
        if kept == 0 {
            self.leaves.remove(id, node);
            let parent = self.unlink(id);
            self.discard(id);
            self.settle(parent);
            return;
        }
        node.tokens.truncate(kept * self.tokens_per_block);
        for group in &mut node.groups {
            self.allocator.give(&group.blocks[kept..]);
            group.blocks.truncate(kept);
        }
    }

    /// Evicts all that is unpinned, and hides the rest from lookups for good.
    pub fn clear(&mut self) {
        self.nodes.retain(|_, node| {
            if node.pins == 0 {
                for group in &node.groups {
                    self.allocator.give(&group.blocks);
                }
            }
            node.public = false;
            node.children.clear();
            node.pins > 0
        });
        self.roots.clear();
        self.leaves = Lru::default();
        self.cached_blocks = 0;
    }
}
