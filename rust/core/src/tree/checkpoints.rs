//! Marking the aux blocks that checkpoints need, and unmarking those of superseded checkpoints.

use std::ops::Bound::{Excluded, Unbounded};

use super::{LockKind, NodeId, PrefixMatch, Tree};
use crate::Token;
use crate::aux_blocks::{AuxBlock, AuxId};
use crate::checkpoint::Checkpoint;

impl Tree {
    /// Records that a checkpoint needs an aux block, if the block still exists.
    pub fn mark(&mut self, id: AuxId, kind: Checkpoint) {
        if self.aux_blocks.get(id).is_some_and(|aux| aux.checkpoint < kind) {
            self.aux_blocks.edit(id, |aux| aux.checkpoint = kind);
        }
    }

    /// Records that no checkpoint needs an aux block, unless one above `highest` does.
    pub fn unmark(&mut self, id: AuxId, highest: Checkpoint) {
        let kinds = Checkpoint::Turn..=highest;
        if self.aux_blocks.get(id).is_some_and(|aux| kinds.contains(&aux.checkpoint)) {
            self.aux_blocks.edit(id, |aux| aux.checkpoint = Checkpoint::None);
        }
    }

    /// Makes a checkpoint of the last resumable position up to `limit` on the path to `id`. It is
    /// then as recently used as the path.
    pub fn keep_checkpoint(&mut self, id: NodeId, limit: usize, kind: Checkpoint) {
        let (position, release) =
            (self.resumable(id, 1, limit, LockKind::Pin), self.policy.releases());
        for aux in self.aux_blocks_at(id, position) {
            self.aux_blocks.edit(aux, |aux| {
                (aux.checkpoint, aux.release) = (aux.checkpoint.max(kind), release);
            });
        }
    }

    /// The kind of checkpoint at a resumable position on the path to `id`.
    pub fn checkpoint_at(&self, id: NodeId, position: usize) -> Checkpoint {
        let whole_blocks = position / self.tokens_per_block;
        let needed = self.aux_blocks_at(id, position).into_iter().map(|aux| &self.aux_blocks[aux]);
        let decisive = needed.filter(|aux| match aux.window {
            Some(_) => !self.layout.has_state && aux.index < whole_blocks,
            None => true,
        });
        decisive.map(|aux| aux.checkpoint).min().unwrap_or_default()
    }

    /// Ends the checkpoints on the path to `id`, up to the kind `highest`.
    pub fn supersede_path(&mut self, id: NodeId, highest: Checkpoint) {
        let is_marked =
            |&aux: &AuxId| self.aux_blocks.get(aux).is_some_and(AuxBlock::is_checkpoint);
        let all = self.path(id).flat_map(|id| self[id].aux_ids());
        for aux in all.filter(is_marked).collect::<Vec<_>>() {
            self.unmark(aux, highest);
        }
    }

    /// Ends the checkpoints after `position` in a branch, except those that prompts share.
    pub fn supersede_branch(&mut self, id: NodeId, position: usize) {
        let is_after = |&aux: &AuxId| {
            self.aux_blocks.get(aux).is_some_and(|aux| match aux.window {
                Some(_) => aux.index >= position / self.tokens_per_block,
                None => aux.index > position,
            })
        };
        let all = self.subtree(id).into_iter().flat_map(|id| self[id].aux_ids());
        for aux in all.filter(is_after).collect::<Vec<_>>() {
            self.unmark(aux, Checkpoint::Rewrite);
        }
    }

    /// Up to two nodes that agree with all of a prompt's match, and then go on differently.
    pub fn branches(&self, found: PrefixMatch, tokens: &[Token]) -> Vec<NodeId> {
        let (node, boundary) = (&self[found.node], found.end - found.end % self.tokens_per_block);
        // The children of a node differ within their first block.
        let parent = match node.parent {
            _ if found.end == tokens.len() => return Vec::new(),
            _ if boundary == node.end() => node,
            Some(parent) if boundary == node.start => &self[parent],
            _ => return Vec::from_iter((found.end < node.end()).then_some(found.node)),
        };
        let common = &tokens[boundary..found.end];
        let longer = parent.children.range::<[Token], _>((Excluded(common), Unbounded));
        longer.take_while(|(key, _)| key.starts_with(common)).take(2).map(|(_, &id)| id).collect()
    }

    /// The window blocks and the snapshot that a resumable position needs.
    fn aux_blocks_at(&self, id: NodeId, position: usize) -> Vec<AuxId> {
        if position == 0 {
            return Vec::new();
        }
        let (blocks, mut needed) = (position.div_ceil(self.tokens_per_block), Vec::new());
        let path = self.path_from_root(id);
        for (window, kind) in self.layout.windows.iter().enumerate() {
            needed.extend(kind.needed(position, blocks).filter_map(|index| {
                let node = self.node_at(&path, index * self.tokens_per_block)?;
                Some(self.window_block_of(node, window, index))
            }));
        }
        needed.extend(self.snapshot_at(id, position));
        needed
    }
}
