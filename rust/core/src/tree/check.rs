//! The invariants of the tree.

use slotmap::SecondaryMap;

use super::node::Parent;
use super::{NodeId, Tree, key};
use crate::{BlockId, Tier};

impl Tree {
    /// Panics unless the tree is sound and pinned by exactly `holders`. Returns its blocks.
    pub fn check(&self, holders: impl Iterator<Item = NodeId>) -> Vec<BlockId> {
        let tokens_per_block = self.tokens_per_block;
        let mut pins: SecondaryMap<_, u32> = self.nodes.keys().map(|id| (id, 0)).collect();
        let pinned = self.nodes.values().filter(|node| node.pins > 0);
        for id in holders.chain(pinned.filter_map(|node| node.parent())) {
            pins[id] += 1;
        }

        let (mut blocks, mut cached_blocks, mut leaves, mut listed) = (Vec::new(), 0, 0, 0);
        for (id, node) in &self.nodes {
            assert_eq!(node.pins, pins[id], "pins count holders and pinned children");
            assert!(node.public || (node.pins > 0 && node.children.is_empty()));
            match &node.parent {
                Parent::Scope(scope) => {
                    assert!(node.end() == 0 && (node.pins > 0 || !node.children.is_empty()));
                    assert_eq!(self.roots.get(scope) == Some(&id), node.public);
                }
                &Parent::Node(parent) => {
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
                assert_eq!(group.blocks.len(), tokens.div_ceil(tokens_per_block));
                blocks.extend_from_slice(&group.blocks);
            }
            assert_eq!(self.leaves.contains(id, node), node.is_evictable());
            leaves += usize::from(node.is_evictable());
            listed += node.children.len();
            cached_blocks += if node.pins == 0 { node.pool_blocks() } else { 0 };
        }
        let public = self.nodes.values().filter(|node| node.public).count();
        assert_eq!(listed + self.roots.len(), public, "only live nodes are listed");
        assert_eq!(self.leaves.len(), leaves);
        assert_eq!(self.cached_blocks, cached_blocks);
        blocks
    }
}
