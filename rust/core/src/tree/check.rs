//! The invariants of the tree.

use std::collections::HashSet;

use slotmap::SecondaryMap;

use super::{LockKind, NodeId, PrefixMatch, Tree, Waiting, timer};
use crate::aux_blocks::AuxId;
use crate::tier::Memory::{Device, Host};
use crate::{BlockId, fingerprint};

impl Tree {
    /// Panics unless the tree is consistent and locked by exactly `holders`. Returns its blocks on
    /// the device and on the host.
    pub fn check(&self, holders: impl Iterator<Item = (NodeId, LockKind)>) -> [Vec<BlockId>; 2] {
        let mut locks: SecondaryMap<_, _> = self.nodes.keys().map(|id| (id, [0; 2])).collect();
        holders.for_each(|(id, lock_kind)| locks[id][lock_kind as usize] += 1);
        for (node, parent) in self.nodes.values().filter_map(|node| Some((node, node.parent?))) {
            locks[parent][LockKind::Pin as usize] += node.pins.min(1);
            locks[parent][LockKind::Swap as usize] += node.swap_locks.min(1);
        }

        let mut blocks = [Vec::new(), Vec::new()];
        for (id, node) in &self.nodes {
            assert_eq!(
                [node.pins, node.swap_locks],
                locks[id],
                "locks count holders and held children"
            );
            self.check_node(id);
            if node.public {
                self.check_public(id);
            }
            blocks[node.memory as usize].extend_from_slice(&node.blocks);
            blocks[Host as usize].extend_from_slice(&node.backup);
        }
        for memory in [Device, Host] {
            let idle =
                || self.nodes.iter().filter(|(_, node)| node.memory == memory && node.is_idle());
            assert_eq!(self.idle.blocks(memory), idle().map(|(_, node)| node.blocks.len()).sum());
            let (leaves, queued) =
                (|| idle().filter(|(_, node)| node.is_leaf()), self.idle.leaves(memory));
            assert!(leaves().all(|(id, node)| queued.contains(id, node)));
            assert_eq!(queued.len(), leaves().count());
        }
        let own = self.nodes.iter().filter(|(_, node)| node.conversation().is_some());
        let own_leaves = own.filter(|(_, node)| node.is_evictable()).map(|(id, _)| id);
        assert_eq!(self.idle.own_leaves().collect::<HashSet<_>>(), own_leaves.collect());
        let listed: usize = self.nodes.values().map(|node| node.children.len()).sum();
        let public = self.nodes.values().filter(|node| node.public).count();
        assert_eq!(listed + self.roots.len(), public, "only live nodes are listed");
        let timers = self.nodes.iter().filter_map(|(id, node)| timer(id, &node.claims));
        assert_eq!(self.timers, timers.collect());
        self.ghosts.check();
        blocks
    }

    /// Checks the aux blocks in the same way, and adds their blocks and slots to `blocks`. The
    /// `unattached` ones need no node.
    pub fn check_aux_blocks(
        &self,
        holders: impl Iterator<Item = (AuxId, LockKind)>,
        unattached: impl Iterator<Item = AuxId>,
        blocks: &mut [Vec<BlockId>; 2],
    ) {
        let mut locks: SecondaryMap<_, _> =
            self.aux_blocks.iter().map(|(id, _)| (id, [0; 2])).collect();
        holders.for_each(|(id, lock_kind)| locks[id][lock_kind as usize] += 1);
        let attached = self.nodes.keys().flat_map(|id| self.aux_blocks_of(id));
        let reachable: HashSet<_> = attached.chain(unattached).collect();
        for (id, aux) in self.aux_blocks.iter() {
            assert_eq!([aux.pins, aux.swap_locks], locks[id]);
            assert!(if aux.public {
                reachable.contains(&id)
            } else {
                aux.pins + aux.swap_locks > 0
            });
            assert_eq!(aux.backup.is_empty(), aux.memory == Host || aux.swap_locks == 0);
            blocks[aux.memory as usize].extend(&aux.blocks);
            blocks[Host as usize].extend(&aux.backup);
        }
    }

    fn check_node(&self, id: NodeId) {
        let (node, tokens_per_block) = (&self[id], self.tokens_per_block);
        assert!(node.public || (node.is_locked() && node.children.is_empty()));
        let on_device = node.children.values().filter(|&&child| self[child].memory == Device);
        assert_eq!(node.device_children as usize, on_device.count());
        let Some(parent) = node.parent else {
            assert!(node.end() == 0 && (node.is_locked() || !node.children.is_empty()));
            return assert_eq!(self.roots.get(&node.scope) == Some(&id), node.public);
        };
        assert!(node.end() > node.start && node.start == self[parent].end());
        assert!(node.start.is_multiple_of(tokens_per_block));
        let edge = self[parent].children.get(node.tokens.key(tokens_per_block));
        assert_eq!(edge == Some(&id), node.public, "public nodes are listed");
        let tokens = node.tokens.len();
        assert!(tokens < tokens_per_block || tokens.is_multiple_of(tokens_per_block));

        assert_eq!(node.blocks.len(), node.length(tokens_per_block) * self.layout.full);
        assert_eq!(
            node.aux_blocks.len(),
            node.length(tokens_per_block) * self.layout.windows.len()
        );
        assert!(node.snapshots.is_sorted_by(|left, right| left.0 < right.0));
        assert!(
            node.snapshots
                .iter()
                .all(|(position, _)| (node.start + 1..=node.end()).contains(position))
        );
        for aux in node.aux_blocks.iter().filter_map(|&aux| self.aux_blocks.get(aux)) {
            assert_eq!(aux.public, node.public, "a lookup finds the aux blocks of public nodes");
            assert!(!aux.public || aux.priority == node.claims.priority());
        }
        assert!(node.memory == Host || self[parent].memory == Device, "paths begin on the device");
        assert!(node.memory == Host || node.public || node.pins > 0);
        let has_backup = node.memory == Device && node.swap_locks > 0;
        assert_eq!(node.backup.len(), if has_backup { node.blocks.len() } else { 0 });
        assert!(node.unsaved.blocks as usize <= tokens / tokens_per_block);
        assert!(node.unsaved.blocks == 0 || self.saving.queue.contains(&Waiting::Node(id)));
    }

    fn check_public(&self, id: NodeId) {
        let node = &self[id];
        let before = self.fingerprint_at(PrefixMatch { node: id, end: node.start });
        let tokens = node.tokens.copy(0..node.tokens.len());
        let expected = fingerprint::of_blocks(before, &tokens, self.tokens_per_block);
        assert!(expected.eq(node.fingerprints.iter().copied()));
        let digests = if self.needs_digests() { node.length(self.tokens_per_block) } else { 0 };
        assert_eq!(node.digests.len(), digests, "digests exist exactly while they are needed");
        assert!(node.claims.deadline_s().is_none_or(|deadline_s| deadline_s > self.now_s));
        let has_priority = |&block| self.pool.priority(block) == node.claims.priority();
        assert!(node.memory == Host || node.blocks.iter().all(has_priority));
    }
}
