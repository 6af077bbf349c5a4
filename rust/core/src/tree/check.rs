//! The invariants of the tree.

use slotmap::SecondaryMap;

use super::{Found, NodeId, Tree, key, timer};
use crate::{BlockId, Tier, fingerprint};

impl Tree {
    /// Panics unless the tree is sound and pinned by exactly `holders`. Returns its blocks.
    pub fn check(&self, holders: impl Iterator<Item = NodeId>) -> Vec<BlockId> {
        let tokens_per_block = self.tokens_per_block;
        let mut pins: SecondaryMap<_, u32> = self.nodes.keys().map(|id| (id, 0)).collect();
        let pinned = self.nodes.values().filter(|node| node.pins > 0);
        for id in holders.chain(pinned.filter_map(|node| node.parent)) {
            pins[id] += 1;
        }

        let (mut blocks, mut cached_blocks, mut leaves, mut listed) = (Vec::new(), 0, 0, 0);
        for (id, node) in &self.nodes {
            assert_eq!(node.pins, pins[id], "pins count holders and pinned children");
            assert!(node.public || (node.pins > 0 && node.children.is_empty()));
            match node.parent {
                None => {
                    assert!(node.end() == 0 && (node.pins > 0 || !node.children.is_empty()));
                    assert_eq!(self.roots.get(&node.scope) == Some(&id), node.public);
                }
                Some(parent) => {
                    assert!(!node.tokens.is_empty() && node.start == self[parent].end());
                    assert!(node.start.is_multiple_of(tokens_per_block));
                    let edge = self[parent].children.get(key(&node.tokens, tokens_per_block));
                    assert_eq!(edge == Some(&id), node.public, "public nodes are listed");
                }
            }
            let tokens = node.tokens.len();
            assert!(tokens < tokens_per_block || tokens.is_multiple_of(tokens_per_block));
            for group in &node.groups {
                assert_eq!(group.tier, Tier::Device);
                assert_eq!(group.blocks.len(), node.blocks(tokens_per_block));
                blocks.extend_from_slice(&group.blocks);
            }
            if node.public {
                self.check_public(id);
            }
            assert!(!node.is_evictable() || self.leaves.contains(id, node));
            leaves += usize::from(node.is_evictable());
            listed += node.children.len();
            cached_blocks += if node.pins == 0 { node.pool_blocks() } else { 0 };
        }
        let public = self.nodes.values().filter(|node| node.public).count();
        assert_eq!(listed + self.roots.len(), public, "only live nodes are listed");
        assert_eq!(self.leaves.len(), leaves);
        assert_eq!(self.cached_blocks, cached_blocks);
        let timers = self.nodes.iter().filter_map(|(id, node)| timer(id, &node.claims));
        assert_eq!(self.timers, timers.collect());
        self.ghosts.check();
        blocks
    }

    fn check_public(&self, id: NodeId) {
        let node = &self[id];
        let before = self.fingerprint_at(Found { node: id, end: node.start });
        let expected = fingerprint::of_blocks(before, &node.tokens, self.tokens_per_block);
        assert!(expected.eq(node.fingerprints.iter().copied()));
        let digests =
            if self.subscribers.is_empty() { 0 } else { node.blocks(self.tokens_per_block) };
        assert_eq!(node.digests.len(), digests, "digests exist exactly while they are needed");
        assert!(node.claims.deadline_s().is_none_or(|deadline_s| deadline_s > self.now_s));
        let mut blocks = node.groups.iter().flat_map(|group| group.blocks.iter());
        assert!(blocks.all(|&block| self.pool.priority(block) == node.claims.priority()));
    }
}
