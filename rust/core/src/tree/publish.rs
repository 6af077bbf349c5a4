//! Publishing: inserting a sequence's computed blocks into the tree.
//!
//! If the tree has a block already, the tree's copy stays and the sequence's is freed. But if the
//! tree's copy is on the host, the sequence's copy replaces it, which saves a load.

use std::ops::Range;
use std::sync::Arc;

use super::run::Run;
use super::{LockKind, Node, NodeId, PrefixMatch, Tree, key};
use crate::aux_blocks::AuxId;
use crate::eviction::Stamp;
use crate::fingerprint::{self, Fingerprint};
use crate::retention::{Claims, RetentionMap};
use crate::{BlockId, Token};

/// The computed blocks that a sequence publishes, with their tokens.
#[derive(Debug)]
pub(crate) struct BlockSource<'a> {
    pub tokens: &'a [Token],
    /// The sequence's block table for each full-attention group.
    pub tables: &'a mut [Vec<BlockId>],
    pub retention_map: &'a RetentionMap,
    /// Whether the blocks have come from a store.
    pub is_saved: bool,
    /// Whether no lookup may find the blocks.
    pub is_private: bool,
}

impl BlockSource<'_> {
    /// Appends some of its blocks to a node's, as `[block * groups + group]`.
    fn copy_blocks(&self, indices: Range<usize>, blocks: &mut Run<BlockId>) {
        if let [table] = &*self.tables {
            return blocks.extend(&table[indices]);
        }
        let cells = indices.flat_map(|index| self.tables.iter().map(move |table| table[index]));
        blocks.extend(&cells.collect::<Vec<_>>());
    }
}

impl Tree {
    /// Takes over the whole blocks after `prefix_node`. Moves the caller's pin and claims to their
    /// end.
    pub fn publish(&mut self, mut prefix_node: NodeId, source: BlockSource<'_>) -> NodeId {
        let tokens_per_block = self.tokens_per_block;
        let start = self[prefix_node].end();
        let found = self.lookup(prefix_node, source.tokens);
        let known = found.end - found.end % tokens_per_block;
        if known > start && !source.is_private {
            let end = self.split_at_token(found.node, known).prefix_node;
            let on_device = self.device_tokens(end, known);
            for table in source.tables.iter() {
                let own = &table[start / tokens_per_block..on_device / tokens_per_block];
                self.pool.give_duplicates(None, own);
            }
            self.read_blocks(end, start, source.tables);
            self.lock(end, LockKind::Pin);
            self.unlock(std::mem::replace(&mut prefix_node, end), LockKind::Pin);
            for id in self.on_host(end) {
                let [first, last] =
                    [self[id].start, self[id].end()].map(|position| position / tokens_per_block);
                let mut blocks = Run::default();
                source.copy_blocks(first..last, &mut blocks);
                self.promote(id, blocks);
            }
            self.acquire_claims(end, start, source.retention_map);
        }

        // The new blocks become one node for each run that has the same claim and the same ghost.
        let is_public = self[prefix_node].public && !source.is_private;
        let fingerprints = if is_public {
            self.fingerprints_after(prefix_node, source.tokens)
        } else {
            Vec::new()
        };
        let mut fingerprints = fingerprints.as_slice();
        while self[prefix_node].end() < source.tokens.len() {
            let start = self[prefix_node].end();
            let (claim, span) = source.retention_map.span(start);
            let blocks = (span.end.min(source.tokens.len()) - start) / tokens_per_block;
            let ghost = self.ghosts.revive(&fingerprints[..blocks.min(fingerprints.len())]);
            let blocks = ghost.map_or(blocks, |(blocks, _)| blocks);
            let (claims, stamp) = (Claims::held(claim), ghost.map(|(_, stamp)| stamp));

            // A run that nobody else has used grows in place, so a long answer is one node.
            let node = &self[prefix_node];
            let is_own = node.pins == 1 && node.swap_locks == 0 && node.children.is_empty();
            let is_fresh = is_own && node.stamp.is_none() && node.public == is_public;
            let grows = is_fresh && start > 0 && stamp.is_none() && node.claims == claims;
            if !grows {
                let tokens = &source.tokens[start..];
                let child = self.attach(prefix_node, is_public.then_some(tokens), claims, stamp);
                self.unlock(std::mem::replace(&mut prefix_node, child), LockKind::Pin);
            }
            let own = fingerprints.split_off(..blocks).unwrap_or_default();
            self.fill(prefix_node, &source, start + blocks * tokens_per_block, own);
            let node = &self[prefix_node];
            let (waiting, priority) = (node.unsaved.blocks as usize, node.claims.priority());
            let unsaved = if source.is_saved && waiting == 0 { 0 } else { waiting + blocks };
            self.mark_unsaved(prefix_node, unsaved, priority);
            if !grows {
                self.supersede(prefix_node);
            }
        }
        prefix_node
    }

    /// Takes over the partial block after `prefix_node`. Moves the caller's pin and claims to its
    /// node.
    pub fn publish_partial(&mut self, prefix_node: NodeId, source: BlockSource<'_>) -> NodeId {
        let (start, found) = (self[prefix_node].end(), self.lookup(prefix_node, source.tokens));
        if found.end < source.tokens.len() {
            let fingerprints = self.fingerprints_after(prefix_node, source.tokens);
            let stamp = self.ghosts.revive(&fingerprints).map(|(_, stamp)| stamp);
            let listed = self[prefix_node].public.then_some(&source.tokens[start..]);
            let id = self.attach(
                prefix_node,
                listed,
                Claims::held(source.retention_map.span(start).0),
                stamp,
            );
            self.fill(id, &source, source.tokens.len(), &fingerprints);
            self.supersede(id);
            self.unlock(prefix_node, LockKind::Pin);
            return id;
        }
        for table in source.tables {
            self.pool.give(&[table[start / self.tokens_per_block]]);
        }
        let id = self
            .split_at_token(found.node, found.end)
            .borrowed
            .expect("the tokens end inside a block");
        self.lock(id, LockKind::Pin);
        self.unlock(prefix_node, LockKind::Pin);
        self.acquire_claims(id, start, source.retention_map);
        id
    }

    /// Takes over the partial block after `prefix_node` as a private node. Returns the node,
    /// pinned.
    pub fn share_partial(&mut self, prefix_node: NodeId, source: BlockSource<'_>) -> NodeId {
        let claims = Claims::held(source.retention_map.span(self[prefix_node].end()).0);
        let id = self.attach(prefix_node, None, claims, None);
        self.fill(id, &source, source.tokens.len(), &[]);
        id
    }

    /// Makes a pinned node private, so that one of its holders may write to it.
    pub fn unpublish(&mut self, id: NodeId) {
        if self[id].public {
            self.drop_descendants(id);
            self.aux_blocks_of(id).into_iter().for_each(|aux| self.unpublish_aux(aux));
            self.emit_removed(id, 0);
            self.unlink(id);
        }
    }

    /// Removes the blocks from such a node without freeing them, since one of its holders now owns
    /// them.
    pub fn detach_blocks(&mut self, id: NodeId) {
        self.nodes[id].blocks = Run::default();
        for &aux in self.nodes[id].aux_blocks.iter() {
            self.aux_blocks.edit(aux, |aux| aux.blocks.clear());
        }
    }

    /// The fingerprints of the blocks after `prefix_node`, or none if those blocks will be private.
    fn fingerprints_after(&self, prefix_node: NodeId, tokens: &[Token]) -> Vec<Fingerprint> {
        if !self[prefix_node].public {
            return Vec::new();
        }
        let end = self[prefix_node].end();
        let before = self.fingerprint_at(PrefixMatch { node: prefix_node, end });
        fingerprint::of_all_blocks(before, &tokens[end..], self.tokens_per_block)
    }

    /// Adds a pinned, empty child to a pinned node. It is public if it is `listed` under its
    /// tokens.
    fn attach(
        &mut self,
        parent: NodeId,
        listed: Option<&[Token]>,
        claims: Claims,
        stamp: Option<Stamp>,
    ) -> NodeId {
        let (scope, start) = (Arc::clone(&self[parent].scope), self[parent].end());
        let node = Node::new(scope, Some(parent), start, listed.is_some());
        let id = self.nodes.insert(Node { pins: 1, claims, stamp, ..node });
        let parent = &mut self.nodes[parent];
        parent.pins += 1;
        parent.device_children += u32::from(listed.is_some());
        parent
            .children
            .extend(listed.map(|tokens| (key(tokens, self.tokens_per_block).into(), id)));
        id
    }

    /// Extends a pinned node up to the position `end`, with the blocks of `source`.
    fn fill(
        &mut self,
        id: NodeId,
        source: &BlockSource<'_>,
        end: usize,
        fingerprints: &[Fingerprint],
    ) {
        let (node, tokens_per_block) = (&mut self.nodes[id], self.tokens_per_block);
        let (first, had) = (node.tokens.len() / tokens_per_block, node.blocks.len());
        let indices = node.end() / tokens_per_block..end.div_ceil(tokens_per_block);
        node.aux_blocks.extend(&vec![AuxId::default(); indices.len() * self.layout.windows.len()]);
        source.copy_blocks(indices, &mut node.blocks);
        self.pool.set_priority(&node.blocks[had..], node.claims.priority());
        node.tokens.extend(&source.tokens[node.end()..end], &mut self.spare_pieces);
        node.fingerprints.extend(fingerprints);
        self.emit_stored(id, first);
    }
}
